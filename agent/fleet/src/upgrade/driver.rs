//! Running a job: the Lease, the claim on the agent, the record, and the final report.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Node;
use nodeagent_client::{Client, ROLLED_BACK};
use nodeagent_engine::{Executor, Journal, Notes, StepResult, Stop};
use nodeagent_proto::{Change, Claim, Code, Plan, Problem, Progress, Result, State, Step, StepState};
use serde::Serialize;

use super::{
    earlier::{CHORE, INHERITED},
    record::{Record, StoredRecord, object_name},
    steps,
};
use crate::{
    Agents, Cluster, Observer,
    lease::{Holder, Lease},
    nodes::Summary,
};

/// Work on one node that has been planned, or found unfinished.
pub struct Job {
    pub(super) cluster: Cluster,
    pub(super) agents: Agents,
    pub(super) record: Record,
    /// The attempt that was stored when this was planned.
    pub(super) found: Option<String>,
    pub(super) backups: Option<PathBuf>,
}

/// What the steps work with.
pub struct Driver {
    pub(super) cluster: Cluster,
    pub(super) agents: Agents,
    pub(super) agent: Client,
    pub(super) node: String,
    pub(super) claim: Claim,
    pub(super) record: Arc<StoredRecord>,
    pub(super) backups: Option<PathBuf>,
}

/// A job whose Lease is held.
pub struct Session {
    pub(super) driver: Driver,
    lease: Lease,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub plan: Plan,
    #[serde(flatten)]
    pub progress: Progress,
    pub before: Summary,
    pub after: Option<Summary>,
    /// From the cordon until it was lifted.
    pub cordoned_seconds: Option<f64>,
}

impl Job {
    /// `earlier` is the record that this one replaces.
    pub(super) fn new(cluster: &Cluster, agents: &Agents, record: Record, earlier: Option<&Record>) -> Self {
        let found = earlier.map(|earlier| earlier.attempt.clone());
        Self { cluster: cluster.clone(), agents: agents.clone(), record, found, backups: None }
    }

    pub(super) fn resuming(cluster: &Cluster, agents: &Agents, record: Record) -> Self {
        Self::new(cluster, agents, record.clone(), Some(&record))
    }

    /// Kept with the plan, for whoever finishes it. The first value stays.
    pub(crate) fn note_fact(&mut self, name: &str, value: String) {
        self.record.plan.facts.entry(name.into()).or_insert(value);
    }

    pub fn plan(&self) -> &Plan {
        &self.record.plan
    }

    /// How far an earlier driver got.
    pub fn progress(&self) -> Progress {
        self.record.progress()
    }

    /// Takes the Lease, waiting out a dead driver's, and stores the job under a new epoch.
    pub async fn begin(self, observer: Observer) -> Result<Session> {
        let holder = Holder::new(&self.agents);
        self.begin_as(&holder, observer).await
    }

    pub(crate) async fn begin_as(self, holder: &Holder, observer: Observer) -> Result<Session> {
        self.record.plan.check_runnable()?;
        let notify = observer.clone();
        let notes = Notes::new(move |text| notify(&Change::Note { step: String::new(), text: text.to_owned() }));
        let waiting = notes.clone();
        let cluster = self.cluster.patient(move |text| waiting.say(text));
        cluster.ensure_namespace().await?;
        let name = object_name(&self.record.before.name);
        let lease = Lease::acquire(&cluster, &name, "this node", holder, |text| notes.say(text)).await?;
        match self.take_over(cluster.fenced(lease.fence.clone()), observer, &notes).await {
            Ok(driver) => Ok(Session { driver, lease }),
            Err(problem) => {
                lease.release().await;
                Err(problem)
            }
        }
    }

    async fn take_over(self, cluster: Cluster, observer: Observer, notes: &Notes) -> Result<Driver> {
        let node = self.record.before.name.clone();
        let (stored, resource_version) = Record::load(&cluster, &node).await?.unzip();
        if stored.as_ref().map(|stored| &stored.attempt) != self.found.as_ref() {
            let problem =
                Problem::new(Code::PlanChanged, "another command has worked on this node since the plan was shown");
            return Err(problem.remedy("run the same command again"));
        }
        let epoch = stored.as_ref().map_or(0, |stored| stored.epoch) + 1;
        let facts = self.record.plan.facts.clone();
        let mut record =
            Record { epoch, ..stored.filter(|stored| stored.attempt == self.record.attempt).unwrap_or(self.record) };
        record.plan.facts.extend(facts);
        let (agent, claim) =
            (self.agents.client(&node, record.before.address.as_deref())?, Claim { rollout: record.id.clone(), epoch });
        let record = Arc::new(StoredRecord::new(cluster.clone(), record, resource_version.flatten(), observer));
        agent.patiently(&|problem| notes.say(format!("waiting: {problem}")), || agent.claim(&claim)).await?;
        record.update(|_| {}).await?;
        Ok(Driver { cluster, agents: self.agents, agent, node, claim, record, backups: self.backups })
    }
}

#[async_trait]
impl Executor for Driver {
    async fn execute(&self, step: &Step, notes: &Notes) -> StepResult {
        match steps::run_step(step, self, notes).await {
            // None of these is a verdict on the node, so none starts a rollback.
            Err(Stop::Failed(problem)) if matches!(problem.code, Code::Unreachable | Code::Superseded) => {
                Err(Stop::Interrupted(problem))
            }
            outcome => outcome,
        }
    }
}

impl Session {
    pub fn journal(&self) -> Arc<dyn Journal> {
        self.driver.record.clone()
    }

    pub fn executor(&self) -> &Driver {
        &self.driver
    }

    /// Runs the job to its end. After an error it is unfinished, and the same command carries on with it.
    pub async fn run(&self) -> Result<Report> {
        let report = self.run_and_keep_record().await?;
        Record::forget_spent(&self.driver.cluster, &self.driver.node).await.map(|()| report)
    }

    /// For a rollout, whose next driver must find out how the job ended.
    pub(crate) async fn run_and_keep_record(&self) -> Result<Report> {
        let Driver { cluster, node, record, .. } = &self.driver;
        let stored = record.get().await;
        let beginning = if stored.events.is_empty() || stored.is_ahead_of_its_turn() { "Started" } else { "Resumed" };
        let Record { plan, before, goal, .. } = stored;
        let verb = plan.facts.get(CHORE).and_then(|chore| chore.split(' ').next()?.split_at_checked(1));
        let kind = match verb {
            Some((initial, rest)) => initial.to_uppercase() + rest,
            None => if goal.is_some() { "Upgrade" } else { "Rollback" }.into(),
        };
        let text = format!("{}, by {}", plan.title, self.driver.agents.identity.principal.name);
        cluster.announce(node, &format!("{kind}{beginning}"), &text, None).await;
        let progress = self.while_held(nodeagent_engine::run(&plan, self.journal(), &self.driver)).await?;
        cluster.announce(node, &format!("{kind}{:?}", progress.state), &text, progress.problem.as_ref()).await;
        let after = cluster.get::<Node>(&cluster.all(), node).await?.as_ref().map(Summary::of);
        let began = progress.step("cordon").map(|step| step.started);
        let ended = progress.step("uncordon").or(progress.step("undo:uncordon")).and_then(|step| step.ended);
        let cordoned_seconds = began.zip(ended).map(|(began, ended)| ended.duration_since(began).as_secs_f64());
        Ok(Report { plan, progress, before, after, cordoned_seconds })
    }

    pub(super) async fn while_held<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            lost = self.lease.fence.lost() => Err(lost),
        }
    }

    /// Lets the next driver start at once.
    pub async fn release(self) {
        self.lease.release().await;
    }
}

impl Report {
    /// Success, or what failed, how that left the node, and what to do.
    pub fn outcome(&self) -> Result<()> {
        let Some(problem) = self.progress.problem.clone() else { return Ok(()) };
        let (node, is_cordoned) = (&self.before.name, self.after.as_ref().is_none_or(|after| after.cordoned));
        let cordon = if is_cordoned { "stays cordoned" } else { "is not cordoned" };
        let first = problem.remedy.as_ref().map(|remedy| format!("{remedy}; then ")).unwrap_or_default();
        let is_chore = self.plan.facts.contains_key(CHORE);
        let (other_way, to_finish) = match (is_chore, self.before.is_control_plane()) {
            (true, _) => (format!("`nodeagent uncordon {node}` to give up"), "the same command again".to_owned()),
            (_, true)
                if !self.plan.facts.contains_key(INHERITED)
                    && self.progress.step("replace").is_none_or(|step| step.state == StepState::Refused) =>
            {
                ("leave it: its control plane is untouched".into(), String::new())
            }
            (_, true) => ("restore the cluster, as docs/control-planes.md shows".into(), String::new()),
            _ => (
                format!("`nodeagent rollback {node}`"),
                format!("`nodeagent rollback {node}`, which finishes the restore and lifts the cordon"),
            ),
        };
        Err(match (self.progress.state, &self.progress.undo_problem) {
            (State::Refused, _) if problem.state.as_deref() == Some(ROLLED_BACK) => problem,
            (State::Refused, _) => problem.state("nothing was changed"),
            (State::RolledBack, _) => {
                let version = self
                    .after
                    .as_ref()
                    .and_then(|after| after.kubelet_version)
                    .filter(|_| !is_chore)
                    .map(|version| format!(" to {version}"));
                problem.state(format!(
                    "rolled back{}, and {}",
                    version.unwrap_or_default(),
                    match (is_cordoned, self.after.as_ref().is_some_and(|after| after.ready)) {
                        (true, _) => "still cordoned as before",
                        (false, true) => "serving",
                        (false, false) => "not cordoned, but NotReady",
                    }
                ))
            }
            (_, Some(worse)) => {
                problem.state(format!("it could not be restored, and {cordon}: {worse}")).remedy(format!(
                    "{}; then run {to_finish}",
                    worse.remedy.clone().unwrap_or_else(|| format!(
                        "find the cause with `nodeagent status {node}` and `nodeagent logs kubelet {node}`"
                    ))
                ))
            }
            _ => problem
                .state(format!("left as it was when that happened, and {cordon}"))
                .remedy(format!("{first}run the same command to try again, or {other_way}")),
        })
    }
}
