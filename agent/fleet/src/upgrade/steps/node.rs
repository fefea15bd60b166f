//! Steps on the Node object.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_proto::{Code, Effect, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CALLS, DONE};
use crate::{
    cordon,
    drain::{self, rules::full_name, stranded},
    marks,
    nodes::Summary,
    upgrade::{Driver, earlier::INHERITED, record::essentials},
};

/// Tells a Node that we created from one that a restarted kubelet registered bare.
const RECREATED_BY: &str = "nodeagent/recreated-by";
/// In a drain's output.
const CONTROLLERS: &str = "controllers";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cordon {
    /// How long load balancers get to stop sending to the node.
    pub balancer_seconds: u64,
}

impl Action for Cordon {
    type Context = Driver;
    const NAME: &'static str = "cordon";

    fn summary(&self) -> String {
        let wait =
            if self.balancer_seconds > 0 { format!(", which get {} s", self.balancer_seconds) } else { String::new() };
        format!("Cordon the node, and take it out of load balancers{wait}")
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        CALLS + Duration::from_secs(self.balancer_seconds)
    }

    async fn run(&self, driver: &Driver, _: &Notes) -> StepResult {
        cordon::take_out(&driver.cluster, &driver.node, &driver.claim.rollout).await?;
        // Kubernetes does not say when a balancer has let go.
        tokio::time::sleep(Duration::from_secs(self.balancer_seconds)).await;
        DONE
    }
}

impl Driver {
    pub(super) async fn drain(&self, options: &drain::Options, notes: &Notes) -> Result<Vec<Pod>> {
        drain::drain_as(&self.cluster, &self.node, &self.claim.rollout, options, notes).await
    }

    /// While the kubelet is untouched, a node that was healthy can serve again at once, with or without a rollback.
    pub(super) async fn put_back_untouched(&self) -> Result<()> {
        if !self.record.get().await.plan.facts.contains_key(INHERITED) {
            cordon::put_back(&self.cluster, &self.node, &self.claim.rollout).await?;
        }
        Ok(())
    }

    /// A CSI driver lets go of a volume only after its pod has gone, and a reset would leave it attached. Those of
    /// DaemonSets never go, so the wait is bounded.
    pub(super) async fn wait_for_volumes(&self, notes: &Notes) -> Result<()> {
        for _ in 0..120 {
            let node = crate::nodes::get(&self.cluster, &self.node).await?;
            let in_use = node.status.as_ref().and_then(|status| status.volumes_in_use.as_ref());
            let Some(volume) = in_use.and_then(|all| all.first()).filter(|_| Summary::of(&node).ready) else { break };
            notes.say(format!("waiting up to a minute for the kubelet to release {volume}"));
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// Gives a Node that is not the saved one whatever it lacks of that one's labels, annotations and taints.
    pub(super) async fn make_record_whole(&self) -> Result<()> {
        let saved = marks::without(&self.record.get().await.node);
        let restore = |node: &Node| {
            let (mut labels, mut annotations) = (saved.labels().clone(), saved.annotations().clone());
            labels.retain(|key, _| !node.labels().contains_key(key));
            annotations.retain(|key, _| !node.annotations().contains_key(key) && !key.starts_with("nodeagent/"));
            let taints_of = |node: &Node| node.spec.clone().and_then(|spec| spec.taints).unwrap_or_default();
            let (present, mut missing) = (taints_of(node), taints_of(&saved));
            missing.retain(|taint| {
                !taint.key.starts_with("node.kubernetes.io/")
                    && !present.iter().any(|has| (&has.key, &has.effect) == (&taint.key, &taint.effect))
            });
            let is_whole =
                node.uid() == saved.uid() || (labels.is_empty() && annotations.is_empty() && missing.is_empty());
            (!is_whole).then(|| json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": {"taints": ([present, missing].concat())}}))
        };
        cordon::edit(&self.cluster, &self.node, restore).await.map(drop)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Drain {
    pub options: drain::Options,
}

impl Action for Drain {
    type Context = Driver;
    const NAME: &'static str = "drain";

    fn summary(&self) -> String {
        if self.options.disable_eviction {
            "Delete its pods"
        } else {
            "Evict its pods, within their disruption budgets"
        }
        .into()
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        CALLS + self.options.limit()
    }

    async fn run(&self, driver: &Driver, notes: &Notes) -> StepResult {
        match driver.drain(&self.options, notes).await {
            Ok(removed) => {
                let names: Vec<_> = removed.iter().map(full_name).collect();
                Ok(json!({"pods": names, CONTROLLERS: stranded::controllers(&removed)}))
            }
            Err(problem) => {
                if !matches!(problem.code, Code::Unreachable | Code::Superseded) {
                    driver.put_back_untouched().await?;
                }
                Err(problem.into())
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct RecreateNode {
    /// False to create the Node only if the saved one is gone.
    pub replace: bool,
}

impl RecreateNode {
    async fn create(driver: &Driver, notes: &Notes) -> Result<()> {
        let (cluster, api, options) = (&driver.cluster, driver.cluster.all::<Node>(), PostParams::default());
        let mut node = driver.record.get().await.node;
        node.metadata.uid = None;
        node.annotations_mut().insert(RECREATED_BY.into(), driver.claim.rollout.clone());
        // The apiserver accepts a range that another node has been given in the meantime.
        let ranges = Summary::of(&node).pod_cidrs;
        let others = crate::nodes::list(cluster, None).await?;
        let is_taken = others
            .iter()
            .map(Summary::of)
            .any(|other| other.name != driver.node && other.pod_cidrs.iter().any(|range| ranges.contains(range)));
        let spec = node.spec.get_or_insert_default();
        spec.taints
            .get_or_insert_default()
            .retain(|taint| !["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].contains(&&*taint.key));
        if is_taken {
            notes.say(format!(
                "another node now has {}, so this one gets a new range and a clean network",
                ranges.join(", ")
            ));
            (spec.pod_cidr, spec.pod_cidrs) = (None, None);
        }
        cluster.ensure("creating the Node", &[409], || api.create(&options, &node)).await
    }
}

impl Action for RecreateNode {
    type Context = Driver;
    const NAME: &'static str = "recreate-node";

    fn summary(&self) -> String {
        if self.replace {
            "Delete the Node, and create it again from its saved record"
        } else {
            "Create the Node from its saved record, if it is gone"
        }
        .into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        CALLS
    }

    async fn run(&self, driver: &Driver, notes: &Notes) -> StepResult {
        let (cluster, api, saved) = (&driver.cluster, driver.cluster.all::<Node>(), driver.record.get().await.node);
        loop {
            let Some(node) = cluster.get(&api, &driver.node).await? else {
                Self::create(driver, notes).await?;
                continue;
            };
            let is_original = node.uid() == saved.uid();
            if node.annotations().get(RECREATED_BY) == Some(&driver.claim.rollout) || (is_original && !self.replace) {
                // A range that was given up is replaced by the controller a moment later, and the rejoin must know it.
                if Summary::of(&node).pod_cidrs.is_empty() && !Summary::of(&saved).pod_cidrs.is_empty() {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
                return DONE;
            }
            if node.metadata.deletion_timestamp.is_some() {
                notes.say(format!("waiting for finalizers: {}", node.finalizers().join(", ")));
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
            if is_original {
                if cordon::take_out(cluster, &driver.node, &driver.claim.rollout).await? {
                    continue;
                }
                driver.record.update(|record| record.node = essentials(&node)).await?;
            }
            // Only the very version that was saved is deleted, so no edit is lost.
            let options = DeleteParams::default()
                .preconditions(Preconditions { uid: node.uid(), resource_version: node.resource_version() });
            cluster.ensure("deleting the Node", &[404, 409], || api.delete(&driver.node, &options)).await?;
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Uncordon {}

impl Action for Uncordon {
    type Context = Driver;
    const NAME: &'static str = "uncordon";

    fn summary(&self) -> String {
        "Lift our cordon".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        CALLS
    }

    async fn run(&self, Driver { cluster, node, claim, record, .. }: &Driver, notes: &Notes) -> StepResult {
        cordon::put_back(cluster, node, &claim.rollout).await?;
        let unmark = |node: &Node| {
            node.annotations()
                .contains_key(RECREATED_BY)
                .then(|| json!({"metadata": {"annotations": {RECREATED_BY: null}}}))
        };
        cordon::edit(cluster, node, unmark).await?;
        let moved = record.get().await.progress().step(Drain::NAME).map(|drain| drain.output[CONTROLLERS].clone());
        let moved = moved.and_then(|moved| serde_json::from_value(moved).ok()).unwrap_or_default();
        // It only saves seconds, and must not undo an upgrade.
        if let Err(problem) = stranded::renew(cluster, node, &moved, notes).await {
            notes.say(format!("pods that wait for this node are left to the scheduler: {problem}"));
        }
        DONE
    }
}
