//! A small cluster of real agents on simulated machines, set up for one job on the node `w1`.

use std::sync::{Arc, Mutex};

use nodeagent_daemon::Limits;
use nodeagent_fleet::{
    Agents, Cluster, drain,
    job::{self, DisruptionOptions, Family, Job, JobKind, JobSpec, PlanContext, Report},
};
use nodeagent_pki::{Authority, Role};
use nodeagent_proto::{Plan, Progress, Result};
use nodeagent_tests::{
    exhaust::{Faults, Observation, World},
    simulated::{RunningAgent, SimulatedCluster, SimulatedMachine},
};
use serde_json::json;

/// A job, and what it is run on.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub kind: JobKind,
    pub on_control_plane: bool,
}

/// Every kind's own examples, so that a new kind is tested without a line here.
pub fn scenarios() -> Vec<Scenario> {
    let on_workers = JobKind::examples().into_iter().map(|kind| Scenario { kind, on_control_plane: false });
    on_workers.chain([Scenario { kind: example("upgrade"), on_control_plane: true }]).collect()
}

pub fn example(name: &str) -> JobKind {
    JobKind::examples().into_iter().find(|kind| kind.name() == name).unwrap()
}

pub fn options() -> DisruptionOptions {
    DisruptionOptions {
        drain: drain::Options { force: true, timeout_seconds: 2, ..Default::default() },
        verify_seconds: 12,
        no_probe: false,
    }
}

/// With the stack that the CLI's main thread has. A debug build's futures outgrow a test's own.
pub fn run_as_the_cli(test: impl AsyncFnOnce() + Send + 'static) {
    let run = || tokio::runtime::Runtime::new().unwrap().block_on(test());
    std::thread::Builder::new().stack_size(8 << 20).spawn(run).unwrap().join().unwrap();
}

pub struct JobWorld {
    pub scenario: Scenario,
    pub options: Mutex<DisruptionOptions>,
    pub objects: Arc<SimulatedCluster>,
    pub cluster: Cluster,
    pub agents: Agents,
    authority: Authority,
    w1: Mutex<(Arc<SimulatedMachine>, Option<RunningAgent>)>,
    running: (tokio::task::JoinHandle<()>, [RunningAgent; 2]),
}

impl Drop for JobWorld {
    fn drop(&mut self) {
        self.running.0.abort();
    }
}

impl Scenario {
    pub fn of(name: &str) -> Self {
        Self { kind: example(name), on_control_plane: false }
    }

    fn machine(&self, objects: &Arc<SimulatedCluster>) -> Arc<SimulatedMachine> {
        match (self.kind.family(), self.on_control_plane) {
            (Family::Join, _) => SimulatedMachine::bare("w1", objects),
            (_, true) => SimulatedMachine::control_plane("w1", "1.31.4", objects),
            _ => SimulatedMachine::worker("w1", "1.31.4", objects),
        }
    }
}

impl JobWorld {
    pub async fn new(scenario: &Scenario) -> Self {
        let (objects, authority) = (SimulatedCluster::new(), Authority::generate().unwrap());
        let (cp, w2) =
            (SimulatedMachine::worker("cp", "1.32.3", &objects), SimulatedMachine::worker("w2", "1.32.3", &objects));
        let w1 = scenario.machine(&objects);
        objects.apply(
            "nodes",
            json!({"metadata": {"name": "cp", "labels": {"node-role.kubernetes.io/control-plane": ""}}}),
        );
        if scenario.kind.family() == Family::Join {
            [&cp, &w2].iter().for_each(|model| model.parts().cgroup_driver = Some("systemd".into()));
        } else {
            let metadata = json!({"name": "w1", "labels": {"team": "edge"}, "annotations": {"rack": "r7"}});
            let spec = json!({"podCIDRs": ["10.244.1.0/24"], "taints": [{"key": "gateway", "effect": "NoSchedule"}]});
            objects.apply("nodes", json!({"metadata": metadata, "spec": spec}));
            objects.apply("pods", json!({"metadata": {"name": "app", "namespace": "default"}, "spec": {"nodeName": "w1", "containers": []}}));
            objects.add_drifted_daemonset(&["w1"]);
        }
        let others = [RunningAgent::start(&cp, &authority).await, RunningAgent::start(&w2, &authority).await];
        let own = RunningAgent::start(&w1, &authority).await;
        let addresses = [("cp", &others[0]), ("w2", &others[1]), ("w1", &own)]
            .map(|(name, agent)| (name.into(), agent.address.clone()));
        let needs_admin = scenario.on_control_plane
            || matches!(scenario.kind.family(), Family::Join | Family::Leave)
            || json!(scenario.kind).to_string().contains("\"configure\":{");
        let identity =
            authority.issue_user("tester", if needs_admin { Role::Admin } else { Role::Operator }, 1).unwrap();
        let mut agents = Agents::new(identity).at(addresses.into(), None);
        agents.identity.backup_key = nodeagent_pki::Recipient::load(&crate::backups::fixture("")).unwrap();
        let (cluster, server) = objects.serve().await;
        let (scenario, options, w1) = (scenario.clone(), Mutex::new(options()), Mutex::new((w1, Some(own))));
        let world = Self { scenario, options, objects, cluster, agents, authority, w1, running: (server, others) };
        if let JobKind::Rollback(_) = world.scenario.kind {
            let rejoin = JobKind::examples().into_iter().filter(|kind| kind.name() == "upgrade").nth(1).unwrap();
            world.run("w1", &rejoin).await.unwrap().unwrap().result().unwrap();
        }
        if let JobKind::Revert(_) = world.scenario.kind {
            world.run("w1", &example("maintain")).await.unwrap().unwrap().result().unwrap();
        }
        world
    }

    pub fn become_admin(&mut self) {
        self.agents.identity = self.authority.issue_user("admin", Role::Admin, 1).unwrap();
    }

    pub fn w1(&self) -> Arc<SimulatedMachine> {
        self.w1.lock().unwrap().0.clone()
    }

    /// Another machine takes the name and the address, as the first was before the job.
    pub async fn replace_machine(&self) {
        let address = self.agents.addresses["w1"].to_string().parse().unwrap();
        drop(self.w1.lock().unwrap().1.take());
        while std::net::TcpListener::bind(address).is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        let machine = self.scenario.machine(&self.objects);
        machine.write("etc/machine-id", "installed afresh");
        let agent = RunningAgent::start_at(
            &machine,
            &self.authority.issue_node("w1", &[]).unwrap(),
            Limits::default(),
            address,
        )
        .await;
        *self.w1.lock().unwrap() = (machine, Some(agent));
    }

    pub async fn plan(&self, node: &str, kind: &JobKind) -> Result<Job> {
        let spec = JobSpec::new(kind.clone(), self.options.lock().unwrap().clone());
        let backups = Some(nodeagent_fleet::etcd::shelf::Shelf::Folder(self.w1().paths.join("operator")));
        let context = PlanContext { backups, ..PlanContext::default() };
        job::plan(&self.cluster, &self.agents, node, &spec, &context).await
    }

    /// As a command does. `None` if there is nothing to do.
    pub async fn run(&self, node: &str, kind: &JobKind) -> Result<Option<Report>> {
        let job = self.plan(node, kind).await?;
        job.plan().check_runnable()?;
        if job.plan().steps.is_empty() {
            return Ok(None);
        }
        let session = job.begin(Arc::new(|_| {})).await?;
        let report = Box::pin(session.run()).await;
        session.release().await;
        report.map(Some)
    }
}

impl World for JobWorld {
    async fn command(&self, faults: &Faults) -> Result<(Plan, Progress)> {
        let job = self.plan("w1", &self.scenario.kind).await?;
        let plan = job.plan().clone();
        let session = job.begin(Arc::new(|_| {})).await?;
        let outcome = faults.run(&plan, session.journal(), session.executor()).await;
        if outcome.is_ok() {
            // The plan has ended, so this only clears up after it.
            Box::pin(session.run()).await?;
        }
        // A dead driver's Lease would take ten seconds to run out; the lab's sweep waits for that.
        session.release().await;
        outcome
    }

    fn cut_power(&self) {
        self.w1().cut_power();
    }

    fn observe(&self) -> Observation {
        let mut seen: Observation = self.w1().observe().into_iter().chain(self.objects.observe("w1")).collect();
        // Which kubelet runs after a pin depends on whether anything has restarted it since.
        if let JobKind::Pin(_) = self.scenario.kind {
            seen.retain(|key, _| !["kubelet", "node"].contains(&&**key));
        }
        seen
    }
}
