//! Months of one policy, with seeded faults and other actors. A witness of every write judges it by rules of its own.
//!
//! `NODEAGENT_ALL_FAULTS` makes it a whole year, and `NODEAGENT_SEED` another one.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use jiff::{SignedDuration, Timestamp};
use nodeagent_fleet::rollout::{self, Local};
use nodeagent_host::files;
use nodeagent_tests::simulated::SimulatedCluster;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::{
    controller_world::World,
    fleet::{drive, pace, reboot},
};

const WORKERS: usize = 4;
const LIMIT: usize = 2;
/// What each job adds to the clock, so that windows close and freezes begin in the middle of rollouts.
const JOB: SignedDuration = SignedDuration::from_mins(50);
const CUT_FILE: &str = "etc/cni/net.d/05-cut.conf";
const FREEZES: [[&str; 2]; 3] = [
    ["2030-01-14T23:00:00Z", "2030-01-20T00:00:00Z"],
    ["2030-06-01T22:00:00Z", "2030-06-20T22:30:00Z"],
    ["2030-11-25T00:00:00Z", "2030-12-27T00:00:00Z"],
];

fn is_frozen(at: Timestamp) -> bool {
    FREEZES.iter().any(|[from, until]| (from.parse().unwrap()..until.parse::<Timestamp>().unwrap()).contains(&at))
}

fn is_open(at: Timestamp) -> bool {
    !is_frozen(at) && !(2..22).contains(&at.in_tz("Europe/Berlin").unwrap().hour())
}

#[derive(Default)]
struct Witness {
    writes: AtomicUsize,
    /// Of the controller's jobs, when each cordoned its node.
    cordons: Mutex<Vec<Timestamp>>,
    repairs: Mutex<BTreeSet<Timestamp>>,
    /// Every set of nodes that jobs had cordoned together.
    together: Mutex<BTreeSet<BTreeSet<String>>>,
}

impl Witness {
    async fn watch(self: Arc<Self>, objects: Arc<SimulatedCluster>, now: Arc<Mutex<Timestamp>>) {
        let (mut out, mut unattended, mut jobs) = (BTreeSet::new(), BTreeSet::new(), json!({}));
        loop {
            let (resource, object) = objects.write_number(self.writes.load(SeqCst)).await;
            let (name, notes) =
                (object["metadata"]["name"].as_str().unwrap_or_default(), &object["metadata"]["annotations"]);
            let read =
                |text: &Value| text.as_str().and_then(|it| serde_json::from_str::<Value>(it).ok()).unwrap_or_default();
            let header = read(&object["data"]["rollout.json"]);
            unattended.extend(header["resource"].is_string().then(|| header["id"].to_string()));
            if let Some(node) = name.strip_prefix("node.") {
                jobs[node] = read(&object["data"]["record.json"])["facts"]["rollout"].clone();
            }
            if resource == "nodes" {
                self.repairs
                    .lock()
                    .unwrap()
                    .extend(read(&notes["nodeagent/repair"])["at"].as_str().map(|at| at.parse::<Timestamp>().unwrap()));
                if object["spec"]["unschedulable"] != true || !notes["nodeagent/absence"].is_null() {
                    *now.lock().unwrap() += JOB * i32::from(out.remove(name));
                } else if out.insert(name.to_owned()) {
                    self.together.lock().unwrap().insert(out.clone());
                    self.cordons
                        .lock()
                        .unwrap()
                        .extend(unattended.contains(&jobs[name].to_string()).then(|| *now.lock().unwrap()));
                }
            }
            self.writes.fetch_add(1, SeqCst);
        }
    }
}

/// It may be refused, or stop. They then give up.
async fn reboot_by_hand(world: &World) -> bool {
    let limits = pace(json!({"max_unavailable": LIMIT.to_string()}));
    let Ok(planned) = world.fleet.plan(reboot(), limits, Local::default()).await else { return false };
    let id = planned.rollout.header.id.clone();
    let has_succeeded = drive(planned, |_| false, async |_| ()).await.is_ok_and(|ended| ended.outcome().is_ok());
    if !has_succeeded {
        drop(rollout::abort(&world.fleet.cluster, &id, "colleague").await);
    }
    has_succeeded
}

/// Faults pile up in a long freeze, and with so many the controller leaves them all to a person.
fn answer_held_repairs(world: &World) {
    if world.condition("Degraded").starts_with("RepairHeld") {
        world.fleet.workers.iter().for_each(|worker| files::remove(&worker.paths.join(CUT_FILE)).unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_limit_window_or_freeze_is_ever_broken_and_all_work_is_done() {
    let days = if std::env::var_os("NODEAGENT_ALL_FAULTS").is_some() { 365 } else { 16 };
    let seed = std::env::var("NODEAGENT_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut world, mut dice) =
        (World::of(WORKERS, "{checkEvery: 12h, updatesEvery: 24h}").await, StdRng::seed_from_u64(seed));
    let (witness, objects) = (Arc::new(Witness::default()), world.fleet.objects.clone());
    tokio::spawn(witness.clone().watch(objects.clone(), world.now.clone()));
    world.declare(json!({
        "kubernetes": {"version": "1.32.2"},
        "os": {},
        "repair": {"upTo": "Reboot", "maxUnhealthy": 2},
        "windows": ["22:00-02:00 Europe/Berlin"],
        "freezes": FREEZES.map(|[from, until]| json!({"from": from, "until": until})),
        "pace": {"maxUnavailable": LIMIT, "maxPer": {"zone": 1}, "canary": 1},
        "drain": {"timeout": "1s"},
    }));
    let (start, machines) =
        (world.now(), Vec::from_iter(world.fleet.workers.iter().chain([&world.fleet.control_plane]).cloned()));
    let (mut newest, mut kills, mut by_hand, mut away) = (String::from("2"), 0, 0, None);
    while world.now() < start + SignedDuration::from_hours(24 * days) {
        while witness.writes.load(SeqCst) < objects.writes() {
            tokio::task::yield_now().await;
        }
        *world.now.lock().unwrap() += SignedDuration::from_mins(dice.random_range(10..600));
        let (day, victim) =
            (world.now().duration_since(start).as_hours() / 24, &machines[dice.random_range(0..WORKERS)]);
        if day > 0 && day % 7 == 0 {
            newest = format!("3.{day:03}");
            machines
                .iter()
                .for_each(|machine| drop(machine.parts().offered.insert("openssl".into(), vec![newest.clone()])));
        }
        if day == days / 2 {
            world.declare(json!({"kubernetes": {"version": "1.32"}}));
        }
        answer_held_repairs(&world);
        let is_quiet = world.cordoned().is_empty();
        match dice.random_range(0..40) {
            0 => objects.restart_apiserver(),
            1 => objects.throttle(3),
            2 | 3 => victim.write(CUT_FILE, "{"),
            4 if objects.get("pods", "db").is_none() => world.guard(&victim.name, 0),
            5..9 => objects.delete("pods", "db"),
            9 if is_quiet => world.take_out(away.insert(victim.name.clone()), true),
            10..14 => away.take().iter().for_each(|name| world.take_out(name, false)),
            14 => world.restart().await,
            _ => {}
        }
        let (deadline, has_company) =
            (objects.writes() + dice.random_range(10..600).min(40 + 200 * kills), dice.random_ratio(1, 50));
        let person = async { has_company && objects.get("pods", "db").is_none() && reboot_by_hand(&world).await };
        let controller = async {
            let is_killed = tokio::select! {
                // An error is the apiserver's restart, and the next pass goes on.
                _ = Box::pin(world.controller.settle()) => false,
                _ = objects.write_number(deadline), if is_open(world.now()) => true,
            };
            world.controller.release().await;
            is_killed
        };
        let (is_killed, has_rebooted) = tokio::join!(controller, Box::pin(person));
        by_hand += usize::from(has_rebooted);
        if is_killed {
            kills += 1;
            world.restart().await;
        }
    }
    away.iter().for_each(|name| world.take_out(name, false));
    objects.delete("pods", "db");
    for _ in 0..36 {
        *world.now.lock().unwrap() += SignedDuration::from_hours(2);
        answer_held_repairs(&world);
        drop(Box::pin(world.controller.settle()).await);
    }

    let (cordons, repairs) = (witness.cordons.lock().unwrap().clone(), witness.repairs.lock().unwrap().clone());
    println!(
        "{days} days: {} drains, {} repairs, {kills} kills, {by_hand} rollouts by hand",
        cordons.len(),
        repairs.len()
    );
    assert!(cordons.len() >= 2 * WORKERS && !repairs.is_empty() && kills > 0);
    // The other job in flight may end between a node's start and its cordon.
    let late: Vec<_> = cordons.iter().filter(|at| !is_open(**at) && !is_open(**at - JOB)).collect();
    assert!(late.is_empty() && !repairs.iter().copied().any(is_frozen), "{late:?}");
    let together = witness.together.lock().unwrap().clone();
    assert_eq!(together.iter().map(BTreeSet::len).max(), Some(LIMIT), "{together:?}");
    assert!(together.iter().all(|out| out.len() == 1 || !out.contains("cp")), "{together:?}");
    assert_eq!((&*world.condition("Stalled"), &*world.condition("Degraded"), world.cordoned()), ("", "", vec![]));
    assert_eq!(world.versions(), ["1.32.3"; WORKERS].join(" "));
    assert!(machines.iter().all(|machine| machine.parts().system["openssl"] == newest), "{}", world.phases());
}
