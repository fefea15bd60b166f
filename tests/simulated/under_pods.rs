//! Patches that replace the kubelet under running pods.

use std::collections::BTreeSet;

use nodeagent_fleet::{
    job::{
        JobSpec,
        plans::{Goal, Restart, Sparing, Upgrade},
    },
    rollout::{Local, Pace},
};
use nodeagent_proto::{ServiceAction, Strategy, Unit};
use serde_json::{Value, json};

use crate::{
    controller_world::World,
    fleet::{Fleet, drive, gated, kill, pace, reboot, stages, upgrade},
    job_world::run_as_the_cli,
};

fn no_drain(version: &str) -> JobSpec {
    let goal = Goal {
        version: version.parse().unwrap(),
        strategy: Some(Strategy::InPlace),
        recreate_node: false,
        clean_network: false,
    };
    let mut spec = JobSpec { kind: Upgrade { sparing: Sparing::OrRefuse, ..Upgrade::to(goal) }.into(), ..upgrade() };
    spec.disruption.drain.timeout_seconds = 60;
    spec
}

/// A Service with one probed pod on each of these nodes.
fn serve(fleet: &Fleet, name: &str, spec: Value, nodes: &[&str]) {
    let mut endpoints = Vec::new();
    for node in nodes {
        let (pod, container) = (
            format!("{name}-{node}"),
            json!({"name": "it", "readinessProbe": {"periodSeconds": 1, "timeoutSeconds": 0}}),
        );
        let metadata = json!({"name": pod, "namespace": "default"});
        fleet
            .objects
            .apply("pods", json!({"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}}));
        endpoints.push(json!({"addresses": [], "nodeName": node, "targetRef": {"name": pod}}));
    }
    let metadata = json!({"name": name, "namespace": "default", "labels": {"kubernetes.io/service-name": name}});
    fleet.objects.apply("services", json!({"metadata": metadata, "spec": spec}));
    fleet.objects.apply("endpointslices", json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints}));
}

/// The sets of nodes that jobs had at one time.
fn marked_together(fleet: &Fleet) -> Vec<BTreeSet<String>> {
    let mut marked = BTreeSet::new();
    let after = |node: Value| {
        let name = node["metadata"]["name"].as_str().unwrap().to_owned();
        marked.remove(&name);
        marked.extend(node["metadata"]["annotations"]["nodeagent/job"].is_string().then_some(name));
        marked.clone()
    };
    fleet.objects.history("nodes").into_iter().map(after).collect()
}

#[test]
fn no_service_has_all_its_nodes_restart_at_once_whatever_the_limit() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(4).await;
        serve(&fleet, "a", json!({}), &["w1", "w2"]);
        serve(&fleet, "b", json!({}), &["w3", "w4"]);
        let ended = fleet.run(no_drain("1.31.9"), pace(json!({"max_unavailable": "4"})), Local::default()).await;
        assert_eq!(stages(&ended), "w1 done, w2 done, w3 done, w4 done");
        let together = marked_together(&fleet);
        assert!(together.iter().any(|nodes| nodes.len() == 2), "{together:?}");
        for pair in [["w1", "w2"], ["w3", "w4"]] {
            assert!(!together.iter().any(|nodes| pair.iter().all(|node| nodes.contains(*node))), "{together:?}");
        }
        assert!(fleet.cordoned_together().is_empty() && together.last().unwrap().is_empty());
        assert_eq!(fleet.objects.all("pods").len(), 4);
    });
}

#[test]
fn a_node_is_drained_where_a_restart_would_cost_an_endpoint_or_a_pod_and_a_minor_is_refused() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(5).await;
        serve(&fleet, "alone", json!({}), &["w1"]);
        serve(&fleet, "local", json!({"externalTrafficPolicy": "Local"}), &["w2", "cp"]);
        serve(&fleet, "moved", json!({}), &["w3", "w5"]);
        fleet
            .objects
            .apply("pods", json!({"metadata": {"name": "moved-w3"}, "spec": {"nodeSelector": {"disk": "gone"}}}));
        fleet.workers[3].parts().cluster_settings = Some(json!({"cpuManagerPolicy": "static"}));
        let mut work = no_drain("1.31.9");
        if let nodeagent_fleet::job::JobKind::Upgrade(upgrade) = &mut work.kind {
            upgrade.kubelet_config_conflicts = Some(nodeagent_proto::Side::Cluster);
        }
        let planned = fleet.plan(work, Pace::default(), Local::default()).await.unwrap();
        for (node, why) in
            [("w1", "default/alone"), ("w2", "default/local"), ("w3", "default/moved-w3"), ("w4", "cpuManagerPolicy")]
        {
            let plan = &planned.plans[node];
            assert!(
                plan.step("drain").is_some()
                    && plan.warnings.iter().any(|it| it.contains("all the same") && it.contains(why)),
                "{plan:?}"
            );
        }
        assert!(planned.plans["w5"].step("drain").is_none() && planned.plans["w5"].title.ends_with("with no drain"));
        let minor = fleet.plan(no_drain("1.32.3"), Pace::default(), Local::default()).await.unwrap();
        assert!(minor.check_runnable().unwrap_err().1.detail.contains("demands a drain"));
    });
}

#[test]
fn a_node_that_is_cordoned_or_left_marked_covers_for_none() {
    run_as_the_cli(async || {
        for change in
            [json!({"spec": {"unschedulable": true}}), json!({"metadata": {"annotations": {"nodeagent/job": "{}"}}})]
        {
            let fleet = Fleet::of(1).await;
            serve(&fleet, "a", json!({}), &["w1", "cp"]);
            let mut node = json!({"metadata": {"name": "cp"}});
            json_patch::merge(&mut node, &change);
            fleet.objects.apply("nodes", node);
            let planned = fleet.plan(no_drain("1.31.9"), Pace::default(), Local::default()).await.unwrap();
            assert!(planned.plans["w1"].step("drain").is_some(), "{change}");
        }
    });
}

#[test]
fn a_canary_is_taken_back_under_its_pods_and_an_abort_finishes_a_marked_node() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(2).await;
        serve(&fleet, "a", json!({}), &["w1", "cp"]);
        let limits = pace(json!({"canary": "1", "gate_seconds": 1}));
        let ended = fleet.run(no_drain("1.31.9"), limits, gated("test -z $NODEAGENT_NODE")).await;
        assert_eq!((&*stages(&ended), fleet.cordons("w1")), ("w1 rolled-back, w2 waiting", 0));

        let fleet = Fleet::of(2).await;
        let planned = fleet.plan(no_drain("1.31.9"), Pace::default(), Local::default()).await.unwrap();
        assert!(kill(planned, |said| said.contains("Run kubeadm upgrade node")).await);
        fleet.objects.cordon("w2");
        let ended = drive(fleet.abort().await, |_| false, async |_| ()).await.unwrap();
        assert_eq!(stages(&ended), "w1 done, w2 waiting");
        assert!(marked_together(&fleet).last().unwrap().is_empty());
    });
}

#[test]
fn a_label_that_goes_meanwhile_stops_the_restart_and_a_pod_that_is_turned_away_stops_the_rollout() {
    run_as_the_cli(async || {
        let job = json!({"metadata": {"name": "job", "namespace": "default"}, "spec": {"nodeName": "w1", "containers": [], "restartPolicy": "Never", "nodeSelector": {"zone": "1"}}});
        let relabel = ("nodes", json!({"metadata": {"name": "w1", "labels": {"zone": "2"}}}));
        let turn_away =
            ("pods", json!({"metadata": {"name": "job"}, "status": {"phase": "Failed", "reason": "OutOfmemory"}}));
        for (cue, (resource, change), expected, why) in [
            ("Check that a probe pod", relabel, "w1 rolled-back, w2 waiting", "no longer suit default/job"),
            (
                "Run kubeadm upgrade node",
                turn_away,
                "w1 failed, w2 waiting",
                "have not outlived the kubelet's restart: default/job",
            ),
        ] {
            let fleet = Fleet::of(2).await;
            fleet.objects.apply("pods", job.clone());
            let planned = fleet.plan(no_drain("1.31.9"), Pace::default(), Local::default()).await.unwrap();
            let ended = drive(planned, move |said| said.contains(cue), async |_| fleet.objects.apply(resource, change))
                .await
                .unwrap();
            assert_eq!(stages(&ended), expected);
            assert!(ended.outcome().unwrap_err().1.detail.contains(why));
        }
    });
}

#[test]
fn a_pod_that_was_turned_away_counts_once_it_is_deleted_and_one_that_ran_out_of_time_does_not() {
    run_as_the_cli(async || {
        for (reason, is_deleted, expected) in [
            ("OutOfmemory", true, "w1 failed, w2 waiting"),
            ("Unhealthy", true, "w1 done, w2 done"),
            ("DeadlineExceeded", false, "w1 done, w2 done"),
        ] {
            let fleet = Fleet::of(2).await;
            let metadata = json!({"name": "db-0", "namespace": "default"});
            fleet.objects.apply("pods", json!({"metadata": metadata, "spec": {"nodeName": "w1", "containers": []}}));
            let pod = json!({"uid": fleet.objects.get("pods", "db-0").unwrap()["metadata"]["uid"]});
            let end = async |_: &_| {
                let event = json!({"metadata": metadata, "involvedObject": pod, "type": "Warning", "reason": reason});
                fleet.objects.apply("events", event);
                fleet
                    .objects
                    .apply("pods", json!({"metadata": metadata, "status": {"phase": "Failed", "reason": reason}}));
                if is_deleted {
                    fleet.objects.delete("pods", "db-0");
                }
            };
            let planned = fleet.plan(no_drain("1.31.9"), Pace::default(), Local::default()).await.unwrap();
            let ended = drive(planned, |said| said.contains("Run kubeadm upgrade node"), end).await.unwrap();
            assert_eq!(stages(&ended), expected, "{reason}");
        }
    });
}

#[test]
fn a_pod_that_was_turned_away_is_reported_once_though_the_driver_dies_first() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(2).await;
        let (objects, metadata) = (fleet.objects.clone(), json!({"name": "db", "namespace": "default"}));
        objects.apply("pods", json!({"metadata": metadata, "spec": {"nodeName": "w1", "containers": []}}));
        let is_cue = move |said: &str| {
            if said.contains("Run kubeadm upgrade node") {
                objects
                    .apply("pods", json!({"metadata": metadata, "status": {"phase": "Failed", "reason": "OutOfcpu"}}));
            }
            said.contains("has ended these pods")
        };
        assert!(kill(fleet.plan(no_drain("1.31.9"), Pace::default(), Local::default()).await.unwrap(), is_cue).await);
        for expected in ["w1 failed, w2 waiting", "w1 skipped, w2 done"] {
            assert_eq!(stages(&fleet.run(no_drain("1.31.9"), Pace::default(), Local::default()).await), expected);
        }
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_restarts_for_a_patch_and_drains_for_a_minor() {
    let world = World::of(1, "").await;
    for (version, cordons) in [("1.32.2", 1), ("1.32.3", 1)] {
        world.declare(json!({"kubernetes": {"version": version, "patchDisruption": "Restart"}}));
        world.after("1m").await;
        assert_eq!((&*world.versions(), world.cordons("w1")), (version, cordons), "{}", world.condition("Stalled"));
    }
}

/// A pod that serves, in a container that the runtime will not list afterwards.
fn run_once(fleet: &Fleet, name: &str, node: &str) {
    let container = json!({"name": "it", "image": "", "imageID": "", "ready": true, "restartCount": 0, "containerID": "c://old", "state": {"running": {}}});
    let metadata = json!({"name": name, "namespace": "default"});
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [container]});
    fleet
        .objects
        .apply("pods", json!({"metadata": metadata, "spec": {"nodeName": node, "containers": []}, "status": status}));
}

#[test]
fn a_container_may_restart_by_chance_but_not_on_a_second_node_of_its_workload() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(4).await;
        for (pod, node) in [("web-a", "w1"), ("db-0", "w2"), ("web-b", "w3")] {
            run_once(&fleet, pod, node);
        }
        let ended = fleet.run(no_drain("1.31.9"), Pace::default(), Local::default()).await;
        assert_eq!(stages(&ended), "w1 done, w2 done, w3 failed, w4 waiting");
        assert!(ended.outcome().unwrap_err().1.detail.ends_with("default/web-b, default/web-a"));
    });
}

#[test]
fn a_static_pod_that_a_new_kubelet_would_end_is_refused_with_a_drain_or_without() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(1).await;
        let metadata =
            json!({"name": "db-w1", "namespace": "default", "annotations": {"kubernetes.io/config.mirror": "1"}});
        let spec = json!({"nodeName": "w1", "nodeSelector": {"tier": "db"}, "containers": []});
        fleet.objects.apply("pods", json!({"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}));
        let restart = |unit| JobSpec { kind: Restart { unit }.into(), ..upgrade() };
        let is_refused = async |tier, work| {
            fleet.objects.apply("nodes", json!({"metadata": {"name": "w1", "labels": {"tier": tier}}}));
            let planned = fleet.plan(work, Pace::default(), Local::default()).await.unwrap();
            let refusal = planned.check_runnable().err().map(|(_, problem)| problem.detail);
            refusal.inspect(|why| assert!(why.contains("default/db-w1"), "{why}")).is_some()
        };
        for work in [no_drain("1.31.9"), upgrade(), reboot(), restart(Unit::Kubelet)] {
            assert!(is_refused("web", work.clone()).await);
            assert!(!is_refused("db", work).await);
        }
        assert!(!is_refused("web", restart(Unit::Containerd)).await);

        fleet.workers[0].host().services.act(Unit::Kubelet, ServiceAction::Stop).await.unwrap();
        let status = json!({"conditions": [{"type": "Ready", "status": "False"}]});
        fleet.objects.apply("nodes", json!({"metadata": {"name": "w1"}, "status": status}));
        assert!(!is_refused("web", reboot()).await);
    });
}

#[test]
fn a_full_node_is_drained() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(1).await;
        (0..1000).for_each(|pod| run_once(&fleet, &format!("web-{pod}"), "w1"));
        for (room, drains) in [("1001", false), ("1k", true), ("110", true)] {
            fleet
                .objects
                .apply("nodes", json!({"metadata": {"name": "w1"}, "status": {"allocatable": {"pods": room}}}));
            let planned = fleet.plan(no_drain("1.31.9"), Pace::default(), Local::default()).await.unwrap();
            assert_eq!(planned.plans["w1"].step("drain").is_some(), drains);
        }
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_stays_stopped_after_harm_though_the_node_is_well() {
    let world = World::of(2, "").await;
    world.declare(json!({"kubernetes": {"version": "1.32.2"}}));
    world.after("1m").await;
    for (pod, node) in [("web-a", "w1"), ("db-0", "w1"), ("web-b", "w2"), ("db-1", "w2")] {
        run_once(&world.fleet, pod, node);
    }
    world.declare(json!({"kubernetes": {"version": "1.32.3", "patchDisruption": "Restart"}}));
    for _ in 0..3 {
        world.after("11m").await;
    }
    assert_eq!(world.versions(), "1.32.3 1.32.2");
    assert!(world.condition("Stalled").contains("have not outlived"), "{}", world.condition("Stalled"));
}
