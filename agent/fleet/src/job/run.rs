//! Running a job: the Leases, the claim on the agent, the record, and the end.

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_engine::{Action, Executor, Journal, Notes, StepResult, Stop, on_heap};
use nodeagent_proto::{Change, Claim, Code, Intent, PatchSet, Plan, Problem, Progress, Result, State, Step};
use tracing::Instrument;

use super::{
    budget::Budget,
    context::{JobContext, waiting},
    family::Family,
    lost,
    options::DisruptionOptions,
    plans::{JobKind, upkeep},
    record::{Record, parameters, undo_id},
    report::Report,
    steps::{self, baseline::Baseline, node::Cordon, operate::Operate, verify::Verify},
    store::{self, Observer, StoredRecord},
};
use crate::{
    Agents, Cluster,
    cluster::{
        cordon,
        lease::{Holder, Lease},
        marks,
        nodes::Summary,
    },
    etcd::shelf::Shelf,
    machines::shield,
};

/// Work on one node that has been planned, or found unfinished. It holds nothing, and may be dropped unused.
pub struct Job {
    pub(super) cluster: Cluster,
    pub(super) agents: Agents,
    pub(super) record: Record,
    /// The attempt that was stored when this was planned.
    pub(super) found: Option<String>,
    pub(super) backups: Option<Shelf>,
    pub(super) options: DisruptionOptions,
}

/// A job whose Leases are held. Dropping it, or any of its futures, is as safe as a crash: the job is then unfinished,
/// and its Leases run out in ten seconds. [`Session::release`] saves the next driver that wait.
pub struct Session {
    pub(super) context: JobContext,
    lease: Lease,
}

impl Job {
    pub fn plan(&self) -> &Plan {
        &self.record.plan
    }

    /// How far an earlier driver got.
    pub fn progress(&self) -> Progress {
        self.record.progress()
    }

    /// Whether the node has yet to be cordoned or marked for it.
    pub fn still_serves(&self) -> bool {
        self.record.has_a_turn() && !self.record.has_had_its_turn()
    }

    /// The versions that it would download.
    pub(crate) fn patches(&self) -> Option<PatchSet> {
        match parameters::<Operate>(&self.record.plan, upkeep::DOWNLOAD)?.intent {
            Intent::StagePatches { patching } => patching.fixed,
            _ => None,
        }
    }

    pub(crate) fn has_node_out(&self) -> bool {
        self.record.has_begun::<Cordon>() && self.progress().state.is_active()
    }

    /// What an interrupted job has left, and how to go on.
    pub fn unfinished(&self) -> impl Fn(Problem) -> Problem + use<> {
        let node = self.record.before.name.clone();
        let is_upgrade = JobKind::of(&self.record).is_some_and(|kind| kind.family() == Family::Upgrade);
        let way_back =
            if is_upgrade { format!(", and `nodeagent rollback {node}` undoes it all") } else { String::new() };
        let cordon = if self.record.step::<Cordon>().is_some() { ", and the node may stay cordoned" } else { "" };
        move |problem| {
            let remedy = match problem.remedy.as_ref().filter(|_| problem.code != Code::Unreachable) {
                _ if problem.code == Code::Superseded => return problem,
                Some(own) => format!("{own}; then run the same command"),
                None => format!(
                    "run the same command to finish; `nodeagent operations watch {node}` follows the node{way_back}"
                ),
            };
            problem.remedy(remedy).state(format!(
                "unfinished{cordon}; an operation that has begun on the node goes on by itself, and the rest waits for this command"
            ))
        }
    }

    /// Takes the node's Lease and the cluster's disruption budget, and stores the job under a new epoch. It waits out a
    /// dead driver, and waits for a job that has another node out. After an error nothing has been changed.
    pub async fn begin(self, observer: Observer) -> Result<Session> {
        let budget = Arc::new(Budget::new(Holder::for_one_node(&self.agents.identity.principal.name)));
        let begun = on_heap(|| self.begin_within(budget.clone(), observer)).await;
        if begun.is_err() {
            budget.release().await;
        }
        begun
    }

    pub(crate) async fn begin_within(self, budget: Arc<Budget>, observer: Observer) -> Result<Session> {
        self.record.plan.check_runnable()?;
        let notify = observer.clone();
        let notes = Notes::new(move |text| notify(&Change::Note { step: String::new(), text: text.to_owned() }));
        let cluster = self.cluster.forgetting().patient({
            let notes = notes.clone();
            move |text| notes.say(text)
        });
        let name = store::object_name(&self.record.before.name);
        let lease = Lease::acquire(&cluster, &name, "this node", budget.holder(), |text| notes.say(text)).await?;
        Budget::free_from_dead_holder(&lease).await;
        match self.take_over(cluster.fenced(lease.fence.clone()), budget, observer, &notes).await {
            Ok(context) => Ok(Session { context, lease }),
            Err(problem) => {
                lease.release().await;
                Err(problem)
            }
        }
    }

    async fn take_over(
        self,
        cluster: Cluster,
        budget: Arc<Budget>,
        observer: Observer,
        notes: &Notes,
    ) -> Result<JobContext> {
        let node = self.record.before.name.clone();
        let may_take_out = self.record.has_a_turn() && self.progress().state.is_active();
        if may_take_out && budget.holder().is_brief {
            let live = cluster.get::<Node>(&cluster.all(), &node).await?;
            budget.take_for(&cluster, live.as_ref().unwrap_or(&self.record.node), notes).await?;
            lost::check_none_is_lost_beside(&cluster, live.as_ref()).await?;
        }
        let (stored, resource_version) = store::load(&cluster, &node).await?.unzip();
        if stored.as_ref().map(|stored| &stored.attempt) != self.found.as_ref() {
            let problem =
                Problem::new(Code::PlanChanged, "another command has worked on this node since the plan was shown");
            return Err(problem.remedy("run the same command again"));
        }
        let epoch = stored.as_ref().map_or(0, |stored| stored.epoch).max(self.record.epoch).saturating_add(1);
        let workloads = self.record.facts.workloads.clone();
        let mut record =
            Record { epoch, ..stored.filter(|stored| stored.attempt == self.record.attempt).unwrap_or(self.record) };
        record.facts.workloads = workloads;
        let agent = self.agents.client(&node, record.before.address.as_deref())?;
        let claim = Claim { rollout: record.id.clone(), epoch };
        let record = Arc::new(StoredRecord::new(cluster.clone(), record, resource_version.flatten(), observer));
        agent.patiently(&waiting(notes), || agent.claim(&claim)).await?;
        record.update(|_| {}).await?;
        let Self { agents, backups, options, .. } = self;
        Ok(JobContext { cluster, agents, agent, node, claim, record, budget, backups, options })
    }
}

#[async_trait]
impl Executor for JobContext {
    async fn execute(&self, step: &Step, notes: &Notes) -> StepResult {
        match steps::run_step(step, self, notes).instrument(tracing::info_span!("step", id = step.id)).await {
            // None of these is a verdict on the node, so none starts a rollback.
            Err(Stop::Failed(problem)) if matches!(problem.code, Code::Unreachable | Code::Superseded) => {
                Err(Stop::Interrupted(problem))
            }
            outcome => outcome,
        }
    }
}

impl Session {
    /// For tests that run the plan with faults of their own, as is [`Self::executor`].
    pub fn journal(&self) -> Arc<dyn Journal> {
        self.context.record.clone()
    }

    pub fn executor(&self) -> &JobContext {
        &self.context
    }

    /// Runs the job to its end. After an error it is unfinished, and the same command carries on with it.
    pub async fn run(&self) -> Result<Report> {
        let report = self.run_and_keep_record().await?;
        store::forget_if_ended_cleanly(&self.context.cluster, &self.context.node).await.map(|()| report)
    }

    /// For a rollout, whose next driver must find out how the job ended.
    pub(crate) async fn run_and_keep_record(&self) -> Result<Report> {
        let JobContext { cluster, node, record, agents, .. } = &self.context;
        let stored = record.get().await;
        let beginning = if stored.events.is_empty() || stored.is_prestaged() { "Started" } else { "Resumed" };
        let kind = JobKind::of(&stored).map_or("Job".into(), |kind| kind.event_prefix());
        let text = format!("{}, by {}", stored.plan.title, agents.identity.principal.name);
        cluster.announce(node, &format!("{kind}{beginning}"), &text, None).await;
        let whole = async {
            let progress = nodeagent_engine::run(&stored.plan, self.journal(), &self.context).await?;
            on_heap(|| self.leave_whole()).await.map(|after| (progress, after))
        };
        let (progress, after) = self.while_held(whole.instrument(tracing::info_span!("job", node, kind))).await?;
        cluster.announce(node, &format!("{kind}{:?}", progress.state), &text, progress.problem.as_ref()).await;
        Ok(Report::new(Record::clone(&*record.get().await), after.as_ref().map(Summary::of)))
    }

    /// The Node may have been deleted when no step was left to notice. A job that ends cleanly leaves it whole, and with
    /// no marks. Returns it as it is then.
    async fn leave_whole(&self) -> Result<Option<Node>> {
        let JobContext { cluster, node, claim, .. } = &self.context;
        let (record, api) = (self.context.record.get().await, cluster.all::<Node>());
        let (live, ()) = tokio::try_join!(cluster.get(&api, node), self.context.check_machine_if_it_answers())?;
        let is_whole = live.as_ref().is_some_and(|live| live.uid() == record.node.uid() && !marks::has(live));
        let stays =
            record.node.uid().is_some() && JobKind::of(&record).is_some_and(|kind| kind.family() != Family::Leave);
        if is_whole || !stays || !record.ended_cleanly() {
            return Ok(live);
        }
        let journal = self.journal();
        let notes = Notes::new(move |text| journal.note("", text));
        let verify = match record.progress().state {
            State::Succeeded => record.step::<Verify>(),
            _ => parameters(&record.plan, &undo_id::<Verify>())
                .or(record.step::<Baseline>().and_then(Baseline::into_verify)),
        };
        self.context.restore_node(&notes).await?;
        if let Some(verify) = verify {
            verify.run(&self.context, &notes).await.map_err(Stop::into_problem)?;
        }
        if let Some(machine) = &record.facts.shielded_machine {
            shield::lower(cluster, machine).await?;
        }
        cordon::put_back(cluster, node, &claim.rollout).await?;
        cluster.get(&api, node).await
    }

    pub(super) async fn while_held<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            lost = self.lease.fence.lost() => Err(lost),
        }
    }

    /// Lets the next driver start at once.
    pub async fn release(self) {
        self.context.budget.stopping.release(&self.context.node);
        self.context.budget.cover.release(&self.context.node);
        self.lease.release().await;
        if self.context.budget.holder().is_brief {
            self.context.budget.release().await;
        }
    }
}
