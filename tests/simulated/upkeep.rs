//! Patches, settings and absences, over real agents on simulated machines.

use std::fs;

use nodeagent_fleet::{
    job::{
        JobSpec,
        plans::{Maintain, Patch, Upkeep},
    },
    rollout::{Local, Pace},
    settings::Pools,
};
use nodeagent_host::{
    Paths,
    patches::{Point, Stage, choose},
    settings::{Applied, Transition},
};
use nodeagent_proto::{Code, PackageChange};
use nodeagent_tests::simulated::{SimulatedCluster, SimulatedMachine};
use serde_json::{Value, json};

use crate::{
    fleet::{Fleet, gated, pace, reboot, stages},
    formats::{fixture, is_within},
};

fn patch() -> JobSpec {
    let upkeep = Upkeep { patch: Some(Patch::default()), reboot_seconds: 20, ..Upkeep::default() };
    JobSpec::new(Maintain { upkeep }, reboot().disruption)
}

fn offer(machine: &SimulatedMachine, name: &str, versions: &[&str]) {
    machine.parts().offered.insert(name.into(), versions.iter().map(|version| (*version).into()).collect());
}

fn listed(changes: &[PackageChange]) -> String {
    changes.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

#[tokio::test]
async fn an_update_that_needs_a_held_package_keeps_back_no_other_and_fixed_versions_bind_dependencies_too() {
    let machine = SimulatedMachine::worker("w1", "1.32.3", &SimulatedCluster::new());
    for name in ["held", "tied"] {
        machine.parts().system.insert(name.into(), "1".into());
        offer(&machine, name, &["2"]);
    }
    let first = choose(&*machine, false, None).await.unwrap();
    assert_eq!(listed(&first.changes), "libssl 2 (new), openssl 1 to 2");
    assert_eq!(first.left_out, ["held 1 to 2: it is held", "tied 1 to 2: it would move held, which is held"]);
    assert!(listed(&choose(&*machine, true, None).await.unwrap().changes).ends_with("vim 1 to 2"));

    ["openssl", "libssl"].iter().for_each(|name| offer(&machine, name, &["2", "3"]));
    assert_eq!(choose(&*machine, false, Some(&first.changes)).await.unwrap().changes, first.changes);
    offer(&machine, "openssl", &["3"]);
    let refusal = choose(&*machine, false, Some(&first.changes)).await.unwrap_err();
    assert!(refusal.detail.contains("the rollout's openssl 1 to 2 cannot be had"), "{refusal}");
    offer(&machine, "openssl", &["1"]);
    let refusal = choose(&*machine, false, Some(&first.changes)).await.unwrap_err();
    assert!(refusal.detail.contains("other nodes get openssl 1 to 2"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resumed_patch_keeps_its_versions_and_a_node_with_nothing_to_do_is_not_drained() {
    let fleet = Fleet::of(3).await;
    fleet.workers[2].parts().system.remove("openssl");
    // Slow enough for the second to be prepared, and then put back.
    let limits = || pace(json!({"gate_seconds": 0, "balancer_seconds": 2}));
    let stopped = fleet.run(patch(), limits(), gated("test \"$NODEAGENT_NODE\" != w1")).await;
    assert_eq!(stages(&stopped), "w1 failed, w2 waiting, w3 skipped");
    assert!(fleet.objects.get("configmaps", "node.w2").is_none());
    assert!(stopped.outcome().unwrap_err().1.state.unwrap().contains("nothing was put back"));
    // The downloads would hold it to the old versions all by themselves.
    fs::remove_dir_all(fleet.workers[1].paths.agent_state().join("patches")).unwrap();
    fleet.workers.iter().for_each(|worker| offer(worker, "openssl", &["2", "3"]));
    assert_eq!(stages(&fleet.run(patch(), limits(), gated("true")).await), "w1 done, w2 done, w3 skipped");
    assert_eq!([0, 1].map(|at| fleet.workers[at].parts().system["openssl"].clone()), ["2", "2"]);
    assert!(fleet.cordoned_together().iter().all(|names| !names.contains(&"w3".into())));
    assert_eq!(fleet.reboots(), [0, 0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_canary_that_fails_the_gate_gets_its_packages_back() {
    let fleet = Fleet::of(2).await;
    let before = fleet.workers[0].parts().system.clone();
    let limits = pace(json!({"gate_seconds": 0, "canary": "w1"}));
    let stopped = fleet.run(patch(), limits, gated("test -z \"$NODEAGENT_NODE\"")).await;
    assert_eq!(stages(&stopped), "w1 rolled-back, w2 waiting");
    assert!(fleet.workers.iter().all(|worker| worker.parts().system == before));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_someone_took_out_is_passed_over_and_counts_only_once_it_is_overdue() {
    let fleet = Fleet::of(2).await;
    let take_out = |hours: i64| {
        let until = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(hours);
        let note = json!({"version": 1, "by": "alice", "since": jiff::Timestamp::now(), "until": until}).to_string();
        let metadata = json!({"name": "w1", "annotations": {"nodeagent/absence": note}});
        fleet.objects.apply("nodes", json!({"metadata": metadata, "spec": {"unschedulable": true}}));
    };
    take_out(1);
    assert_eq!(stages(&fleet.run(reboot(), Pace::default(), Local::default()).await), "w1 skipped, w2 done");

    take_out(-1);
    let planned = fleet.plan(reboot(), Pace::default(), Local::default()).await.unwrap();
    assert!(planned.whole.warnings.concat().contains("w1 counts as unavailable: it was taken out by alice, OVERDUE"));
    assert!(planned.check_runnable().unwrap_err().1.detail.contains("w2 cannot start"));
    assert_eq!(fleet.reboots(), [0, 1]);
}

#[test]
fn what_patches_and_settings_stored_opens_whole_and_newer_pools_are_refused() {
    let (paths, dir) = (Paths::at(fixture("../upkeep-v1/node")), fixture("../upkeep-v1"));
    let stored = |file| serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap();
    let assert_whole = |file, mut read: Value| {
        read["version"] = json!(1);
        assert!(is_within(&stored(file), &read), "{read}");
    };
    let transaction = Point(dir.clone()).read().unwrap().unwrap();
    assert_eq!(transaction.stage, Stage::Installed);
    assert_whole(dir.join("transaction.json"), json!(transaction));
    assert_whole(dir.join("transition.json"), json!(Transition::read(&dir).unwrap().unwrap()));
    assert_whole(paths.applied_settings(), json!(Applied::read(&paths).unwrap()));

    let mut pools = stored(dir.join("pools.json"));
    assert_whole(dir.join("pools.json"), json!(Pools::parse(&pools.to_string()).unwrap()));
    pools["version"] = json!(2);
    assert_eq!(Pools::parse(&pools.to_string()).unwrap_err().code, Code::Storage);
}
