//! What the controller does, and leaves undone, with nobody watching.

use std::sync::{Arc, Mutex};

use axum::{Json, Router, routing::any};
use k8s_openapi::api::core::v1::Secret;
use nodeagent_host::etcd::data::Note;
use nodeagent_proto::Restore;
use serde_json::{Value, json};

use crate::{
    controller_world::{World, holding},
    doctor::sicken,
    fleet::{kill, reboot},
    formats::{fixture, is_within},
};

const OLD: &str = "1.31.4 1.31.4 1.31.4";
const NEW: &str = "1.32.3 1.32.3 1.32.3";

/// A loopback server that answers 200, and what has been posted to it.
async fn listener() -> (String, Arc<Mutex<Vec<Value>>>) {
    let (socket, heard) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (url, keep) = (format!("http://{}/", socket.local_addr().unwrap()), heard.clone());
    let routes = Router::new()
        .route("/", any(async move |body: Option<Json<Value>>| keep.lock().unwrap().extend(body.map(|it| it.0))));
    tokio::spawn(async move { axum::serve(socket, routes).await });
    (url, heard)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_pool_waits_out_the_freeze_and_its_own_window_and_then_nothing_is_written() {
    let mut world = World::of(3, "").await;
    world.declare(json!({
        "kubernetes": {"version": "1.32"},
        "windows": ["Mon,Wed 10:00-14:00 UTC"],
        "freezes": [{"from": "2030-01-07T00:00:00Z", "until": "2030-01-08T00:00:00Z"}],
        "pools": [{"name": "even", "selector": {"matchLabels": {"zone": "0"}}, "windows": ["Thu 10:00-14:00 UTC"]}],
    }));
    for (time, reason, versions) in
        [("0s", "Frozen", OLD), ("24h", "OutsideWindow", OLD), ("24h", "OutsideWindow", "1.32.3 1.31.4 1.32.3")]
    {
        world.after(time).await;
        assert_has(&world.condition("Reconciling"), reason);
        assert_eq!(world.versions(), versions);
    }
    assert_has(&holding(&world.fleet.objects.get("nodes", "w2").unwrap(), "MaintenancePlanned"), "kubernetes-even");
    world.declare(json!({"windows": null}));
    world.after("24h").await;
    assert_eq!((&*world.versions(), &*world.phases()), (NEW, "Succeeded Succeeded"));
    assert_has(&world.condition("Ready"), "UpToDate");
    assert_eq!(world.condition("Degraded"), "");

    let writes = world.fleet.objects.writes();
    world.after("3h").await;
    world.restart().await;
    world.after("3h").await;
    assert_eq!(world.fleet.objects.writes(), writes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_is_told_once_and_outlasts_a_restart_and_a_silent_mirror_until_the_policy_is_corrected() {
    let (url, heard) = listener().await;
    let mut world = World::of(3, &format!("webhook: {{url: '{url}'}}")).await;
    world.declare(json!({"kubernetes": {"version": "1.32.2"}, "pace": {"canary": 1}}));
    world.settle().await;
    world.fleet.workers[0].parts().install_fails = true;
    world.declare(json!({"kubernetes": {"version": "1.32"}}));
    world.after("1m").await;
    assert_has(&world.condition("Stalled"), "dpkg failed");
    let cordons = world.cordons("w1");

    world.fleet.workers[0].parts().install_fails = false;
    for is_silent in [true, false] {
        let machines = world.fleet.workers.iter().chain([&world.fleet.control_plane]);
        machines.for_each(|machine| machine.parts().lacks_repository = is_silent);
        world.restart().await;
        world.after("24h").await;
        assert_eq!((&*world.phases(), world.cordons("w1"), world.cordons("w2")), ("Succeeded Failed", cordons, 1));
        assert_eq!(world.condition("Degraded").contains("UpdatesUnknown"), is_silent);
    }
    assert_eq!(heard.lock().unwrap().iter().map(|it| &it["reason"]).collect::<Vec<_>>(), ["NodeFailed"]);

    world.declare(json!({"kubernetes": {"version": "1.32.3"}}));
    world.after("1m").await;
    assert_eq!((&*world.versions(), &*world.condition("Stalled"), world.cordoned()), (NEW, "", vec![]));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edit_is_no_answer_to_a_failure_that_comes_after_it() {
    let world = World::of(2, "").await;
    world.fleet.workers[0].parts().install_fails = true;
    world.guard("w1", 0);
    world.declare(json!({"kubernetes": {"version": "1.32"}, "pace": {"canary": 1}}));
    let edit = async {
        world.until_cordon().await;
        world.declare(json!({"pace": {"maxUnavailable": 2}}));
        while world.fleet.objects.all("rollouts")[0]["spec"]["state"] != "Abort" {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        world.fleet.objects.delete("pods", "db");
    };
    tokio::join!(world.settle(), edit);
    world.after("24h").await;
    assert_has(&world.condition("Stalled"), "dpkg failed");
    assert_eq!((&*world.phases(), world.cordons("w1"), world.cordons("w2")), ("Aborted", 1, 0));

    world.fleet.workers[0].parts().install_fails = false;
    world.declare(json!({"pace": {"maxUnavailable": 1}}));
    world.after("1m").await;
    assert_eq!(world.versions(), "1.32.3 1.32.3");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_whose_drain_is_blocked_serves_again_while_the_others_go_on() {
    let world = World::of(3, "").await;
    world.guard("w1", 0);
    world.declare(json!({"kubernetes": {"version": "1.32"}, "drain": {"timeout": "1s"}, "pace": {"canary": 1}}));
    world.settle().await;
    world.after("1h").await;
    assert_eq!((&*world.versions(), &*world.phases(), world.cordoned()), ("1.31.4 1.32.3 1.32.3", "Deferred", vec![]));
    assert_has(&world.condition("Reconciling"), "w1");
    world.fleet.objects.delete("pods", "db");
    world.after("4h").await;
    assert_eq!((&*world.versions(), &*world.phases()), (NEW, "Succeeded"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gate_that_the_settings_lose_strands_no_node_and_starts_none() {
    let (url, _) = listener().await;
    let mut world = World::of(2, &format!("gates: {{shop: {{url: '{url}'}}}}")).await;
    world.declare(json!({"kubernetes": {"version": "1.32"}, "gates": [{"named": "shop"}]}));
    tokio::select! { () = world.settle() => panic!("no node was cordoned"), () = world.until_cordon() => {} }
    world.settings.clear();
    world.restart().await;
    world.settle().await;
    world.after("1h").await;
    assert_has(&world.condition("Stalled"), "no gate shop");
    assert_eq!((&*world.versions(), world.cordoned()), ("1.32.3 1.31.4", vec![]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_node_in_flight_is_finished_after_the_crds_are_deleted() {
    let mut world = World::of(2, "").await;
    world.declare(json!({"kubernetes": {"version": "1.32"}}));
    tokio::select! { () = world.settle() => panic!("no node was cordoned"), () = world.until_cordon() => {} }
    world.fleet.objects.delete_crds();
    world.restart().await;
    for _ in 0..2 {
        Box::pin(world.controller.settle()).await.unwrap_err();
        *world.now.lock().unwrap() += jiff::SignedDuration::from_secs(30);
    }
    world.settle().await;
    assert_eq!((&*world.versions(), world.cordoned()), ("1.32.3 1.31.4", vec![]));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_person_has_left_unfinished_is_theirs_and_is_not_passed_over_in_silence() {
    let world = World::of(2, "").await;
    world.guard("w1", 0);
    let planned = world.fleet.plan(reboot(), Default::default(), Default::default()).await.unwrap();
    assert!(kill(planned, |text| text.contains("Drain") || text.contains("Evict")).await);
    tokio::time::sleep(std::time::Duration::from_secs(12)).await;
    world.declare(json!({"os": {}}));
    world.settle().await;
    world.after("1m").await;
    assert_has(&world.condition("Stalled"), "is interrupted, by tester");
    assert_has(&world.condition("Degraded"), "NodeLeftOut: w1: the job");
    assert_eq!((world.cordoned(), world.cordons("w2")), (vec![json!("w1")], 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rollout_begins_only_with_the_plan_that_was_approved() {
    let world = World::of(2, "").await;
    let edit = |name: &str, spec: Value| {
        world.fleet.objects.apply("rollouts", json!({"metadata": {"name": name}, "spec": spec}))
    };
    let digest = || world.fleet.objects.get("rollouts", "a").unwrap()["status"]["plan"]["digest"].clone();
    let reboot = |zone: &str| json!({"selector": {"matchLabels": {"zone": zone}}, "changes": {"reboot": "Always"}});
    edit("a", reboot("1"));
    edit("a", json!({"state": "Plan"}));
    edit("mistyped", reboot("I"));
    world.settle().await;
    assert_eq!(world.phases(), "AwaitingApproval Blocked");

    world.fleet.objects.apply("nodes", json!({"metadata": {"name": "w2", "labels": {"zone": "1"}}}));
    edit("a", json!({"state": "Run", "approvedPlan": digest()}));
    world.after("1m").await;
    assert_eq!((&*world.phases(), world.fleet.reboots()), ("AwaitingApproval Blocked", vec![0, 0]));
    edit("a", json!({"approvedPlan": digest()}));
    world.after("1m").await;
    assert_eq!((&*world.phases(), world.fleet.reboots()), ("Succeeded Blocked", vec![1, 1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn repair_waits_for_a_finding_to_last_and_leaves_an_epidemic_and_a_node_that_was_taken_out() {
    let world = World::of(3, "").await;
    let is_sick = |at: usize| world.fleet.workers[at].paths.join("etc/cni/net.d/05-old.conf").exists();
    let break_cni = |at: usize| world.fleet.workers[at].write("etc/cni/net.d/05-old.conf", "{");
    world.declare(json!({"repair": {"maxUnhealthy": 1}}));
    sicken(&world.fleet.workers[0], &world.fleet.objects, false);
    break_cni(1);
    world.settle().await;
    world.after("1h").await;
    assert_has(&world.condition("Degraded"), "2 nodes are sick at once");
    assert!(is_sick(0) && is_sick(1));
    assert_has(&holding(&world.fleet.objects.get("nodes", "w2").unwrap(), "NodeagentProblem"), "cni-stale-config");

    world.take_out("w2", true);
    world.after("1m").await;
    assert!(!is_sick(0) && is_sick(1));

    break_cni(2);
    for (time, stays_sick) in [("1m", true), ("4m", true), ("1m", false)] {
        world.after(time).await;
        assert_eq!(is_sick(2), stays_sick);
    }
    world.after("1m").await;
    break_cni(2);
    for (time, stays_sick) in [("1m", true), ("27m", true), ("2m", false)] {
        world.after(time).await;
        assert_eq!(is_sick(2), stays_sick, "in its cool-down");
    }
    assert_eq!((&*world.phases(), &*world.condition("Degraded")), ("", ""));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_suspends_the_policy_until_a_person_has_looked() {
    let mut world = World::of(3, "").await;
    world.declare(json!({"kubernetes": {"version": "1.32"}, "windows": ["Tue 10:00-14:00 UTC"]}));
    world.settle().await;
    let id = format!("{}-abcd", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"));
    let restore = Restore { id: id.clone(), sha256: String::new(), members: Default::default(), bump: 0 };
    Note::write(&world.fleet.control_plane.paths, &restore, true).unwrap();
    world.fleet.control_plane.write("var/lib/etcd/member/restored-by-nodeagent", &id);
    world.restart().await;
    world.after("24h").await;
    assert_has(&world.condition("Stalled"), &format!("nodeagent.internal/restored={id}"));
    assert_eq!((&*world.versions(), &*world.phases()), (OLD, "Aborted"));

    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let metadata = json!({"name": "default", "annotations": {"nodeagent.internal/restored": id}});
    world.fleet.objects.apply("maintenancepolicies", json!({"metadata": metadata}));
    world.after("1m").await;
    assert_eq!((&*world.versions(), &*world.condition("Stalled")), (NEW, ""));
}

/// From a lab whose canary had just failed.
#[tokio::test(flavor = "multi_thread")]
async fn what_the_controller_stored_opens_and_its_failure_still_stands() {
    let read = |name: &str| std::fs::read_to_string(fixture("../controller-v1").join(name)).unwrap();
    let (world, stored) = (World::of(2, "").await, serde_json::from_str::<Value>(&read("objects.json")).unwrap());
    for (resource, objects) in stored.as_object().unwrap() {
        objects.as_array().unwrap().iter().for_each(|object| world.fleet.objects.apply(resource, object.clone()));
    }
    world.after("1h").await;
    assert_has(&world.condition("Stalled"), "NodeFailed: Rollout kubernetes-");
    assert_eq!((&*world.phases(), world.cordons("w1")), ("Failed Waiting", 0));
    let rollout = nodeagent_fleet::rollout::find(&world.fleet.cluster, None).await.unwrap();
    let record = |name: &str| {
        let found = world.fleet.objects.get("configmaps", name).unwrap();
        serde_json::from_str::<Value>(found["data"]["rollout.json"].as_str().unwrap()).unwrap()
    };
    let (id, mut header) = (&rollout.header.id, json!(rollout.header));
    header["version"] = json!(2);
    assert!(is_within(&record(&format!("rollout.{id}")), &header), "{header}");
    assert!(is_within(&record(&format!("rollout.{id}.0"))["targets"], &json!(rollout.targets)));

    let secret = |name| serde_json::from_value::<Secret>(world.fleet.objects.get("secrets", name).unwrap()).unwrap();
    assert_eq!(
        nodeagent_fleet::trust::controller::parse(&secret("nodeagent-identity")).unwrap().principal.name,
        "controller"
    );
    let settings = secret("nodeagent-settings").data.unwrap().remove("settings.yaml").unwrap().0;
    nodeagent_controller::Settings::parse(str::from_utf8(&settings).unwrap()).unwrap();

    // Its repair has helped, so the next one is the safe fix again, and the second.
    world
        .fleet
        .objects
        .apply("nodes", json!({"metadata": {"name": "w2", "annotations": {"nodeagent/repair": read("repair.json")}}}));
    world.fleet.workers[1].write("etc/cni/net.d/05-old.conf", "{");
    world.declare(json!({"repair": {}}));
    world.after("1m").await;
    world.after("5m").await;
    let note = world.fleet.objects.get("nodes", "w2").unwrap()["metadata"]["annotations"]["nodeagent/repair"].take();
    assert_has(note.as_str().unwrap(), r#""remedy":"Fix","tries":2"#);
}
