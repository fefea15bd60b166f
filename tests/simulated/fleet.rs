//! A cluster of real agents on simulated machines, and ways to drive, steer and kill a rollout over it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use nodeagent_fleet::{
    Agents, Cluster,
    job::JobSpec,
    rollout::{self, Check, Gate, Local, Pace, Planned, Request, Rollout, Selection},
};
use nodeagent_pki::{Authority, Role};
use nodeagent_proto::Result;
use nodeagent_tests::simulated::{RunningAgent, SimulatedCluster, SimulatedMachine};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::job_world::{example, options};

pub struct Fleet {
    pub objects: Arc<SimulatedCluster>,
    pub control_plane: Arc<SimulatedMachine>,
    pub workers: Vec<Arc<SimulatedMachine>>,
    pub cluster: Cluster,
    pub agents: Agents,
    pub running: Vec<RunningAgent>,
}

pub fn spec(name: &str) -> JobSpec {
    let mut disruption = options();
    (disruption.drain.timeout_seconds, disruption.verify_seconds) = (0, 20);
    JobSpec::new(example(name), disruption)
}

pub fn upgrade() -> JobSpec {
    spec("upgrade")
}

pub fn reboot() -> JobSpec {
    spec("reboot")
}

pub fn pace(settings: Value) -> Pace {
    serde_json::from_value(settings).unwrap()
}

pub fn gated(command: &str) -> Local {
    Local { gate: Gate(vec![Check::Command(command.into())]), ..Local::default() }
}

pub fn stages(rollout: &Rollout) -> String {
    let stages: BTreeSet<_> =
        rollout.targets.iter().map(|target| format!("{} {}", target.name, target.stage)).collect();
    stages.into_iter().collect::<Vec<_>>().join(", ")
}

impl Fleet {
    /// Workers `w1` and on at 1.31.4, the odd ones in zone `1` and the even ones in zone `0`.
    pub async fn of(workers: usize) -> Self {
        let (objects, authority) = (SimulatedCluster::new(), Authority::generate().unwrap());
        let mut machines = vec![SimulatedMachine::control_plane("cp", "1.32.3", &objects)];
        for number in 1..=workers {
            let name = format!("w{number}");
            machines.push(SimulatedMachine::worker(&name, "1.31.4", &objects));
            objects.apply("nodes", json!({"metadata": {"name": name, "labels": {"zone": (number % 2).to_string()}}}));
        }
        let (mut running, mut addresses) = (Vec::new(), BTreeMap::new());
        for machine in &machines {
            let agent = RunningAgent::start(machine, &authority).await;
            addresses.insert(machine.name.clone(), agent.address.clone());
            running.push(agent);
        }
        let agents = Agents::new(authority.issue_user("tester", Role::Operator, 1).unwrap()).at(addresses, None);
        let control_plane = machines.remove(0);
        Self { cluster: objects.serve().await.0, objects, control_plane, workers: machines, agents, running }
    }

    pub async fn plan(&self, work: JobSpec, pace: Pace, local: Local) -> Result<Planned> {
        let request = Request { selection: Selection::Labels("zone".into()), work, pace, local };
        Box::pin(rollout::plan(&self.cluster, &self.agents, request)).await
    }

    pub async fn run(&self, work: JobSpec, pace: Pace, local: Local) -> Rollout {
        drive(self.plan(work, pace, local).await.unwrap(), |_| false, async |_| ()).await.unwrap()
    }

    /// Aborts the latest rollout, whose driver has died with something left to end.
    pub async fn abort(&self) -> Planned {
        let id = rollout::find(&self.cluster, None).await.unwrap().header.id;
        let aborted = rollout::abort(&self.cluster, &id, "colleague").await.unwrap();
        match rollout::wind_down(&self.cluster, Ok(self.agents.clone()), &aborted, None).await.unwrap() {
            rollout::WindDown::Planned(planned) => *planned,
            _ => panic!("nothing is left to end"),
        }
    }

    /// The sets of nodes that were cordoned together.
    pub fn cordoned_together(&self) -> BTreeSet<Vec<String>> {
        self.objects.cordoned_together(|_| true)
    }

    /// How often the node has been cordoned.
    pub fn cordons(&self, node: &str) -> usize {
        let own = self.objects.history("nodes").into_iter().filter(|it| it["metadata"]["name"] == node);
        let states: Vec<_> = own.map(|it| it["spec"]["unschedulable"] == true).collect();
        states.windows(2).filter(|pair| pair == &[false, true]).count()
    }

    pub fn reboots(&self) -> Vec<u32> {
        self.workers.iter().map(|worker| worker.parts().reboots).collect()
    }
}

/// Drives to the end, and does `meanwhile` once the driver has said something that `is_cue`.
pub async fn drive(
    planned: Planned,
    is_cue: impl Fn(&str) -> bool + Send + Sync + 'static,
    meanwhile: impl AsyncFnOnce(&str),
) -> Result<Rollout> {
    let (cue, id) = (Arc::new(Notify::new()), planned.rollout.header.id.clone());
    let prompter = cue.clone();
    let drive = planned
        .begin(Arc::new(move |event| {
            if is_cue(&event.to_string()) {
                prompter.notify_one()
            }
        }))
        .await?;
    let beside = async {
        cue.notified().await;
        meanwhile(&id).await;
        std::future::pending().await
    };
    let ended = tokio::select! { ended = drive.run() => ended, never = beside => never };
    drive.release().await;
    ended
}

/// Drops the driver as it says something that `is_cue`. Says whether it got that far.
pub async fn kill(planned: Planned, is_cue: impl Fn(&str) -> bool + Send + Sync + 'static) -> bool {
    let cue = Arc::new(Notify::new());
    let prompter = cue.clone();
    let drive = planned
        .begin(Arc::new(move |event| {
            if is_cue(&event.to_string()) {
                prompter.notify_one()
            }
        }))
        .await
        .unwrap();
    let was_killed = tokio::select! { biased; () = cue.notified() => true, _ = drive.run() => false };
    // That spares the next driver ten seconds. The node's Lease is left as a crash leaves it.
    drive.release().await;
    was_killed
}
