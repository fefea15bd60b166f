//! Upgrades over several minors. The control plane begins at 1.32.3, and the workers at 1.31.4.

use nodeagent_fleet::{
    job::{
        self, JobSpec,
        plans::{Goal, Rollback, Upgrade},
    },
    rollout::{self, Local, Pace, Planned, Request, Selection},
};
use nodeagent_proto::{Result, Strategy};
use serde_json::{Value, json};

use crate::{
    controller_world::World,
    fleet::{Fleet, drive, kill, stages, upgrade},
    formats::fixture,
    job_world::run_as_the_cli,
};

async fn plan(fleet: &Fleet, selection: Selection, version: &str, strategy: Option<Strategy>) -> Result<Planned> {
    let goal = Goal { version: version.parse().unwrap(), strategy, recreate_node: false, clean_network: false };
    let work = JobSpec { kind: Upgrade { no_snapshot: true, ..Upgrade::to(goal) }.into(), ..upgrade() };
    let request = Request { selection, work, pace: Pace::default(), local: Local::default() };
    Box::pin(rollout::plan(&fleet.cluster, &fleet.agents, request)).await
}

/// Each kubelet's versions, in the order in which the cluster saw them.
fn history(fleet: &Fleet) -> String {
    let mut seen = Vec::new();
    for node in fleet.objects.history("nodes") {
        let entry =
            format!("{} {}", node["metadata"]["name"], node["status"]["nodeInfo"]["kubeletVersion"]).replace('"', "");
        seen.extend((!seen.contains(&entry)).then_some(entry));
    }
    seen.retain(|entry| !["v1.31.4", "v1.32.3", "null"].iter().any(|old| entry.ends_with(old)));
    seen.join(", ")
}

#[test]
fn workers_are_drained_once_wherever_the_driver_dies() {
    run_as_the_cli(async || {
        for cue in [
            "never",
            "Verify a fresh heartbeat at 1.33.4",
            "stops at 1.33.4 is there",
            "downloading",
            "Download 1.34.3",
            "Reset the node",
        ] {
            let fleet = Fleet::of(2).await;
            let planned = plan(&fleet, Selection::All, "1.34", None).await.unwrap();
            assert_eq!(planned.whole.title, "upgrade to 1.34.3 by way of 1.33.4, on all nodes");
            assert!(planned.rollout.targets[0].work.ends_with("to 1.33.4, then to 1.34.3"));
            let id = planned.rollout.header.id.clone();
            if kill(planned, move |said| said.contains(cue)).await {
                fleet
                    .objects
                    .all("leases")
                    .iter()
                    .for_each(|it| fleet.objects.delete("leases", it["metadata"]["name"].as_str().unwrap()));
                let rest = plan(&fleet, Selection::All, "1.34", None).await.unwrap();
                assert_eq!(rest.rollout.header.id, id);
                drive(rest, |_| false, async |_| ()).await.unwrap().outcome().unwrap();
            } else {
                assert_eq!(cue, "never");
            }
            assert_eq!(history(&fleet), "cp v1.33.4, cp v1.34.3, w1 v1.34.3, w2 v1.34.3", "{cue}");
            assert_eq!(["cp", "w1", "w2"].map(|node| fleet.cordons(node)), [2, 1, 1], "{cue}");
        }
    });
}

#[test]
fn a_worker_stops_only_where_it_would_fall_too_far_behind() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(2).await;
        let run = async |selection, version| {
            drive(plan(&fleet, selection, version, None).await.unwrap(), |_| false, async |_| ())
                .await
                .unwrap()
                .outcome()
                .unwrap()
        };
        run(Selection::Names(vec!["w2".into()]), "1.32.3").await;
        let without_w1 = plan(&fleet, Selection::Names(vec!["cp".into(), "w2".into()]), "1.35", None).await.unwrap();
        assert!(without_w1.check_runnable().unwrap_err().1.detail.ends_with("three minors behind 1.35.1: w1"));
        run(Selection::All, "1.35").await;
        assert_eq!(history(&fleet), "cp v1.33.4, cp v1.34.3, w1 v1.34.3, cp v1.35.1, w1 v1.35.1, w2 v1.35.1");
    });
}

#[test]
fn what_would_fail_at_the_last_stop_is_refused_before_the_first() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(1).await;
        let blocker = async |version| {
            let planned = plan(&fleet, Selection::All, version, None).await.unwrap();
            planned.check_runnable().err().map(|(_, problem)| problem.detail).unwrap_or_default()
        };
        let in_place = plan(&fleet, Selection::All, "1.34", Some(Strategy::InPlace)).await.err().unwrap();
        assert!(in_place.remedy.unwrap().contains("--strategy auto"));
        assert!(blocker("1.34.99").await.contains("not offered"));
        let config = |runtime| json!({"metadata": {"name": "kubeadm-config"}, "data": {"apiServer": {"extraArgs": {"runtime-config": runtime}}}});
        fleet.objects.apply("configmaps", config("networking.k8s.io/v1alpha1=true"));
        assert_eq!(blocker("1.33").await, "");
        assert!(blocker("1.34").await.contains("kube-apiserver 1.34 would not start"));
        assert_eq!(history(&fleet), "");
    });
}

#[test]
fn no_control_plane_moves_once_a_worker_has_failed_the_trial_of_the_last_kubelet() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(2).await;
        let mut planned = plan(&fleet, Selection::All, "1.34", None).await.unwrap();
        planned.rollout.header.pace.max_failures = 1;
        fleet.workers[1].parts().kubelet_objects = true;
        let ended = drive(planned, |_| false, async |_| ()).await.unwrap();
        assert!(ended.outcome().unwrap_err().1.detail.contains("would not start"));
        assert_eq!((&*stages(&ended), &*history(&fleet)), ("cp waiting, w1 waiting, w2 refused", ""));
    });
}

#[test]
fn a_control_plane_in_flight_is_finished_though_someone_has_cordoned_a_worker_since() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(2).await;
        let planned = plan(&fleet, Selection::All, "1.34", None).await.unwrap();
        assert!(kill(planned, |said| said.contains("Verify a fresh heartbeat at 1.33.4")).await);
        fleet.objects.cordon("w1");
        let rest = plan(&fleet, Selection::All, "1.34", None).await.unwrap();
        let ended = drive(rest, |_| false, async |_| ()).await.unwrap();
        assert_eq!((&*stages(&ended), &*history(&fleet)), ("cp done, w1 waiting, w2 waiting", "cp v1.33.4"));
        assert!(ended.outcome().unwrap_err().1.detail.contains("w2 cannot start"));
        assert_ne!(fleet.objects.get("nodes", "cp").unwrap()["spec"]["unschedulable"], true);
        assert!(plan(&fleet, Selection::All, "1.34", None).await.unwrap().check_runnable().is_err());
    });
}

#[test]
fn a_static_pods_empty_dir_is_not_given_up_for_a_minor_unasked() {
    run_as_the_cli(async || {
        let fleet = Fleet::of(1).await;
        let metadata =
            json!({"name": "log-w1", "namespace": "default", "annotations": {"kubernetes.io/config.mirror": "1"}});
        let spec = json!({"nodeName": "w1", "containers": [], "volumes": [{"name": "buffer", "emptyDir": {}}]});
        fleet.objects.apply("pods", json!({"metadata": metadata, "spec": spec}));
        let refusal = plan(&fleet, Selection::All, "1.34", None).await.unwrap().check_runnable().unwrap_err().1;
        assert!(
            refusal.detail.contains("default/log-w1") && refusal.remedy.unwrap().contains("--delete-emptydir-data")
        );
        plan(&fleet, Selection::Names(vec!["w1".into()]), "1.31.9", None).await.unwrap().check_runnable().unwrap();

        let pod = fleet.objects.get("pods", "log-w1").unwrap();
        fleet.objects.delete("pods", "log-w1");
        fleet.run(upgrade(), Pace::default(), Local::default()).await.outcome().unwrap();
        fleet.objects.apply("pods", pod);
        let back = JobSpec { kind: Rollback::default().into(), ..upgrade() };
        let job = Box::pin(job::plan(&fleet.cluster, &fleet.agents, "w1", &back, &Default::default())).await.unwrap();
        assert!(job.plan().check_runnable().unwrap_err().detail.contains("default/log-w1"));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_that_may_rejoin_takes_the_path_too_with_one_pool_or_two() {
    let workers = json!([{"name": "workers", "selector": {"matchLabels": {"zone": "1"}}}]);
    for (pools, phases) in [(json!([]), "Succeeded"), (workers, "Succeeded Succeeded")] {
        let mut world = World::of(1, "").await;
        world.may_rejoin = true;
        nodeagent_pki::Recipient::generate_in(&world.fleet.control_plane.paths.agent_identity()).unwrap();
        world.restart().await;
        world.declare(json!({"kubernetes": {"version": "1.34"}, "pools": pools}));
        world.settle().await;
        assert_eq!(history(&world.fleet), "cp v1.33.4, cp v1.34.3, w1 v1.34.3", "{}", world.condition("Stalled"));
        assert_eq!((&*world.phases(), world.cordons("w1")), (phases, 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_a_policys_pool_only_the_worker_that_must_stops_on_the_way() {
    let mut world = World::of(2, "").await;
    world.may_rejoin = true;
    nodeagent_pki::Recipient::generate_in(&world.fleet.control_plane.paths.agent_identity()).unwrap();
    world.restart().await;
    let ahead = plan(&world.fleet, Selection::Names(vec!["w2".into()]), "1.32.3", None).await.unwrap();
    Box::pin(drive(ahead, |_| false, async |_| ())).await.unwrap();
    let workers = json!({"matchExpressions": [{"key": "zone", "operator": "Exists"}]});
    world.declare(json!({"kubernetes": {"version": "1.35"}, "pools": [{"name": "workers", "selector": workers}]}));
    for _ in 0..4 {
        world.after("1m").await;
    }
    assert_eq!(history(&world.fleet), "cp v1.33.4, cp v1.34.3, w1 v1.34.3, cp v1.35.1, w1 v1.35.1, w2 v1.35.1");
}

#[test]
fn a_stored_path_opens_whole() {
    run_as_the_cli(async || {
        let (fleet, text) =
            (Fleet::of(2).await, std::fs::read_to_string(fixture("../path-v2/configmaps.json")).unwrap());
        let maps: Vec<Value> = serde_json::from_str(&text).unwrap();
        maps.iter().for_each(|map| fleet.objects.apply("configmaps", map.clone()));
        let found = rollout::find(&fleet.cluster, None).await.unwrap();
        assert_eq!(found.header.job().upgrade().unwrap().goal.version.to_string(), "1.33.4");
        assert_eq!(
            Vec::from_iter(found.targets.iter().map(|it| (it.is_for_later, it.later_stops))),
            [(false, 1), (true, 0), (true, 0)]
        );
    });
}
