//! The controller over a simulated fleet, on a clock that the test sets.

use std::sync::{Arc, Mutex};

use jiff::{SignedDuration, Timestamp};
use nodeagent_controller::{Controller, Settings};
use serde_json::{Value, json};

use crate::{doctor::equip, fleet::Fleet};

pub struct World {
    pub fleet: Fleet,
    pub settings: String,
    pub may_rejoin: bool,
    pub now: Arc<Mutex<Timestamp>>,
    pub controller: Controller,
}

fn leader(fleet: &Fleet, settings: &str, may_rejoin: bool, now: &Arc<Mutex<Timestamp>>) -> Controller {
    let (now, settings) = (now.clone(), Settings::parse(settings).unwrap());
    Controller::new(
        fleet.cluster.clone(),
        fleet.agents.clone(),
        settings,
        may_rejoin,
        Arc::new(move || *now.lock().unwrap()),
    )
}

/// The reason and message of a condition that is true, or else nothing.
pub fn holding(object: &Value, kind: &str) -> String {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    let found = all.find(|it| it["type"] == kind && it["status"] == "True");
    found.map_or(String::new(), |it| format!("{}: {}", it["reason"].as_str().unwrap(), it["message"].as_str().unwrap()))
}

impl World {
    /// It is noon on a Monday.
    pub async fn of(workers: usize, settings: &str) -> Self {
        let (fleet, now) = (Fleet::of(workers).await, Arc::new(Mutex::new("2030-01-07T12:00Z".parse().unwrap())));
        fleet.workers.iter().chain([&fleet.control_plane]).for_each(|machine| equip(machine, &fleet.objects));
        Self {
            controller: leader(&fleet, settings, false, &now),
            may_rejoin: false,
            fleet,
            settings: settings.into(),
            now,
        }
    }

    /// A new leader, which remembers nothing.
    pub async fn restart(&mut self) {
        self.controller.release().await;
        self.controller = leader(&self.fleet, &self.settings, self.may_rejoin, &self.now);
    }

    pub fn now(&self) -> Timestamp {
        *self.now.lock().unwrap()
    }

    pub async fn settle(&self) {
        Box::pin(self.controller.settle()).await.unwrap();
    }

    pub async fn after(&self, time: &str) {
        *self.now.lock().unwrap() += time.parse::<SignedDuration>().unwrap();
        self.settle().await;
    }

    /// Merges this into the policy.
    pub fn declare(&self, spec: Value) {
        self.fleet.objects.apply("maintenancepolicies", json!({"metadata": {"name": "default"}, "spec": spec}));
    }

    pub fn condition(&self, kind: &str) -> String {
        holding(&self.fleet.objects.get("maintenancepolicies", "default").unwrap(), kind)
    }

    /// Of every Rollout, by name.
    pub fn phases(&self) -> String {
        let all = self.fleet.objects.all("rollouts");
        all.iter().map(|it| it["status"]["phase"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    /// Of the workers' kubelets.
    pub fn versions(&self) -> String {
        let versions = self.fleet.workers.iter().map(|worker| worker.parts().kubelet.unwrap().0.to_string());
        versions.collect::<Vec<_>>().join(" ")
    }

    pub fn cordons(&self, node: &str) -> usize {
        self.fleet.cordons(node)
    }

    pub fn cordoned(&self) -> Vec<Value> {
        let all = self.fleet.objects.all("nodes").into_iter().filter(|it| it["spec"]["unschedulable"] == true);
        all.map(|it| it["metadata"]["name"].clone()).collect()
    }

    /// Returns as soon as some node is cordoned.
    pub async fn until_cordon(&self) {
        for number in self.fleet.objects.writes().. {
            let (resource, object) = self.fleet.objects.write_number(number).await;
            if resource == "nodes" && object["spec"]["unschedulable"] == true {
                return;
            }
        }
    }

    /// Puts a pod on the node, under a budget that allows so many evictions.
    pub fn guard(&self, node: &str, allowed: u32) {
        let owner =
            json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "db", "uid": "db", "controller": true}]);
        let metadata = json!({"name": "db", "namespace": "default", "labels": {"app": "db"}, "ownerReferences": owner});
        let budget = json!({
            "metadata": {"name": "db", "namespace": "default"},
            "spec": {"selector": {"matchLabels": {"app": "db"}}},
            "status": {"disruptionsAllowed": allowed, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 2},
        });
        self.fleet.objects.apply("pods", json!({"metadata": metadata, "spec": {"nodeName": node, "containers": []}}));
        self.fleet.objects.apply("poddisruptionbudgets", budget);
    }

    /// As `nodeagent drain` notes it, or takes that back.
    pub fn take_out(&self, node: &str, is_out: bool) {
        let note = is_out.then(|| json!({"version": 1, "by": "alice", "since": Timestamp::now()}).to_string());
        let metadata = json!({"name": node, "annotations": {"nodeagent/absence": note}});
        self.fleet
            .objects
            .apply("nodes", json!({"metadata": metadata, "spec": {"unschedulable": is_out.then_some(true)}}));
    }
}
