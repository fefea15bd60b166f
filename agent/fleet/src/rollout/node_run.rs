//! One node's turn in a rollout: its job, and then the gate. The job's record stays until the turn's end is stored, so
//! a driver that takes over finds out how far it got.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use nodeagent_engine::{Action, Notes, on_heap};
use nodeagent_proto::{Change, Code, Problem, Result};
use tokio::time::{Instant, sleep, timeout};

use super::{
    control::GATE,
    event::Event,
    prestage::Prestaged,
    runner::{Ran, RolloutRunner},
    status::{NodePhase, Phase, Target},
};
use crate::{
    Cluster,
    cluster::nodes::{self, Summary},
    job::{
        self, Cordon, Job, JobKind, JobSpec, Mark, Observer, Outcome, Report, Session, Uncordon, Workload,
        plans::{Revert, Rollback},
    },
    lock,
};

/// Even a short wait lets one round of checks finish.
const SHORTEST_ROUND: Duration = Duration::from_secs(15);
/// For an operator to make a pod in place of one that was evicted, if it means to.
const OPERATOR_LIMIT: Duration = Duration::from_secs(30);

/// Where a node's job leaves its turn.
enum Turn {
    NothingToDo,
    /// With what it has put back, if that was its work.
    Done(Vec<Workload>, Option<String>),
    /// It has done its work, but at the cost of pods.
    Harmed(Problem),
    Failed(NodePhase, Problem),
}

/// kubeadm replaces kube-proxy everywhere after the last control plane. Until a node's new one runs, that node keeps
/// sending requests to pods that a drain has taken away.
async fn proxy_is_being_replaced(cluster: &Cluster) -> Result<bool> {
    let Some(set) = cluster.get::<DaemonSet>(&cluster.within("kube-system"), "kube-proxy").await? else {
        return Ok(false);
    };
    let (status, strategy) = (set.status.unwrap_or_default(), set.spec.and_then(|spec| spec.update_strategy?.type_));
    let settled = status.updated_number_scheduled.min(status.number_available).unwrap_or(0);
    let is_behind = status.observed_generation < set.metadata.generation || settled < status.desired_number_scheduled;
    Ok(is_behind && strategy.as_deref() != Some("OnDelete"))
}

impl RolloutRunner {
    /// Shows what a node is doing now.
    fn show_step(&self, at: usize) -> impl Fn(&str, String) + Send + Sync + use<> {
        let (rollout, listener) = (self.rollout.clone(), self.listener.clone());
        move |step, label| {
            let node = {
                let target = &mut lock(&rollout).targets[at];
                target.step = Some(label.clone());
                target.name.clone()
            };
            listener(&Event::StepStarted { node, step: step.into(), label, is_before_its_turn: false });
        }
    }

    pub(super) fn notes_of(&self, node: &str) -> Notes {
        let (listener, node) = (self.listener.clone(), node.to_owned());
        Notes::new(move |text| listener(&Event::Note { node: Some(node.clone()), text: text.into() }))
    }

    pub(super) async fn with_session<T>(
        &self,
        job: Job,
        observer: Observer,
        work: impl AsyncFnOnce(&Session) -> T,
    ) -> Result<Ran<T>> {
        let ran = match on_heap(|| job.begin_within(self.budget.clone(), observer)).await {
            Ok(session) => {
                // On the heap, or a thread's usual 2 MiB of stack would not do for a debug build.
                let ran = on_heap(|| work(&session)).await;
                session.release().await;
                Ran::Through(ran)
            }
            Err(problem) => Ran::NotBegun(problem),
        };
        // Whatever came of losing the Lease or the apiserver is no verdict on the node.
        self.cluster.confirm_lease().await.map(|()| ran)
    }

    async fn run_job(&self, at: usize, node: &str, job: Job) -> Result<Turn> {
        let (plan, show, notes) = (job.plan().clone(), self.show_step(at), self.notes_of(node));
        let (is_new, unfinished) = (job.progress().steps.is_empty(), job.unfinished());
        let (in_flight, has_moved) = (self.in_flight.clone(), self.has_moved.clone());
        if job.has_node_out() {
            lock(&in_flight).out_of_service.insert(at);
        }
        let observer = move |change: &Change| match change {
            Change::StepStarted { step } => {
                if step == Cordon::NAME || step == Mark::NAME {
                    lock(&in_flight).out_of_service.insert(at);
                    lock(&in_flight).returned.extend((step == Mark::NAME).then_some(at));
                    has_moved.notify_one();
                }
                show(step, plan.label(step));
            }
            Change::StepFinished { step, .. } if step == Uncordon::NAME => drop(lock(&in_flight).returned.insert(at)),
            Change::Note { text, .. } => notes.say(text),
            _ => {}
        };
        Ok(match self.with_session(job, Arc::new(observer), Session::run_and_keep_record).await? {
            Ran::Through(Ok(report)) => {
                if let Target { started: Some(start), spent, .. } = &mut lock(&self.rollout).targets[at] {
                    report.spend(spent, *start);
                }
                let harm = {
                    let targets = &mut lock(&self.rollout).targets;
                    // It may have been through here under an earlier driver.
                    targets[at].restarted_pods.clear();
                    let earlier: Vec<_> = targets.iter().flat_map(|target| target.restarted_pods.clone()).collect();
                    targets[at].restarted_pods = report.restarted_pods();
                    let harm = report.harm_after(&earlier);
                    targets[at].has_harmed_pods = harm.is_some();
                    harm
                };
                match (self.conclude(node, report).await?, harm) {
                    (Turn::Done(..), Some(harm)) => Turn::Harmed(harm),
                    (turn, _) => turn,
                }
            }
            Ran::Through(Err(problem)) => Turn::Failed(NodePhase::Failed, unfinished(problem)),
            Ran::NotBegun(problem) => {
                Turn::Failed(if is_new { NodePhase::Refused } else { NodePhase::Failed }, problem)
            }
        })
    }

    async fn conclude(&self, node: &str, report: Report) -> Result<Turn> {
        if let Some(file) = report.backup() {
            self.note_backup(format!("etcd snapshot and keys of {node} in {file}")).await?;
        }
        report.fates_of_pods().iter().for_each(|line| self.notes_of(node).say(line));
        let turn = match (report.result(), report.outcome()) {
            (Ok(()), _) => Turn::Done(report.facts.workloads.clone(), report.what_was_undone()),
            (Err(problem), _) if self.header().is_unattended() && report.was_only_held_up() => {
                // Nothing is left to clear up, and the next try must not take it for a failure.
                job::forget(&self.cluster, node, None).await?;
                Turn::Failed(NodePhase::Deferred, problem)
            }
            (Err(problem), Outcome::Refused) => Turn::Failed(NodePhase::Refused, problem),
            (Err(problem), Outcome::RolledBack) => Turn::Failed(NodePhase::RolledBack, problem),
            (Err(problem), _) => Turn::Failed(NodePhase::Failed, problem),
        };
        lock(&self.reports).push(report);
        Ok(turn)
    }

    /// Returns why not, if the workloads are not back or a check does not pass within `limit`.
    pub(super) async fn wait_for_gate(
        &self,
        node: &str,
        mut moved: Vec<Workload>,
        limit: Duration,
        notes: &Notes,
    ) -> Result<Option<String>> {
        let started = Instant::now();
        loop {
            let why =
                match job::first_short(&self.cluster, &mut moved, started.elapsed() < OPERATOR_LIMIT.min(limit / 2))
                    .await?
                {
                    Some(short) => short.into(),
                    None => {
                        match timeout(
                            limit.saturating_sub(started.elapsed()).max(SHORTEST_ROUND),
                            self.gate.ask(&self.cluster, node),
                        )
                        .await
                        {
                            Ok(Ok(())) => return Ok(None),
                            Ok(Err(objection)) => objection,
                            Err(_) => "a check of the gate does not end".to_owned().into(),
                        }
                    }
                };
            notes.say(format!("waiting: {}{}{}", why.why, if why.output.is_empty() { "" } else { ": " }, why.output));
            if started.elapsed() >= limit {
                return Ok(Some(why.why));
            }
            sleep((started.elapsed() / 4).clamp(Duration::from_millis(250), Duration::from_secs(5))).await;
        }
    }

    async fn pass_gate(&self, at: usize, target: &Target, moved: &[Workload]) -> Result<Option<String>> {
        let (pace, show, notes) = (self.header().pace, self.show_step(at), self.notes_of(&target.name));
        let wait = || self.wait_for_gate(&target.name, moved.to_vec(), Duration::from_secs(pace.gate_seconds), &notes);
        show("gate", GATE.into());
        // Not a condition, since a node that is down would hold it up for good.
        let patience = Instant::now() + Duration::from_secs(pace.gate_seconds);
        while target.control_plane
            && self.spec().upgrade().is_some()
            && Instant::now() < patience
            && proxy_is_being_replaced(&self.cluster).await?
        {
            notes.say("waiting for the new kube-proxy to run on every node");
            sleep(Duration::from_millis(500)).await;
        }
        let objection = wait().await?;
        if objection.is_some() || !target.canary || pace.canary_seconds == 0 {
            return Ok(objection);
        }
        show("gate", format!("[gate] Let the canary serve for {} s", pace.canary_seconds));
        let since = Instant::now();
        while since.elapsed().as_secs() < pace.canary_seconds && self.phase().await? != Phase::Aborted {
            sleep(Duration::from_secs(1)).await;
        }
        if !nodes::get(&self.cluster, &target.name).await.is_ok_and(|node| Summary::of(&node).ready) {
            return Ok(Some("the node is no longer Ready".into()));
        }
        wait().await
    }

    async fn do_job(&self, at: usize, node: &str) -> Result<Turn> {
        self.show_step(at)("check", "Check the node again".into());
        let absence = lock(&self.cache)
            .states
            .get(node)
            .filter(|state| !state.holds_quorum)
            .and_then(|state| state.absence.clone());
        if let Some(absence) = absence.filter(|_| self.header().selector.is_some()) {
            // It has been taken out since the preview. Only a job that has begun to change it goes on.
            if job::load(&self.cluster, node).await?.is_none_or(|(record, _)| record.is_left_prepared()) {
                self.take_back_each(&[at]).await?;
                lock(&self.rollout).targets[at].work = absence.to_string();
                return Ok(Turn::NothingToDo);
            }
        }
        let planned = match on_heap(|| self.check_prestaged(at)).await? {
            Prestaged::Stands(job) => Ok(*job),
            Prestaged::Stuck(problem) => return Ok(Turn::Failed(NodePhase::Failed, problem)),
            Prestaged::No => job::plan(&self.cluster, &self.agents, node, &self.spec(), &self.context).await,
        };
        match planned.and_then(|job| job.plan().check_runnable().map(|()| job)) {
            Ok(job) if job.plan().steps.is_empty() => Ok(Turn::NothingToDo),
            Ok(job) => self.run_job(at, node, job).await,
            // The autoscaler may have removed it meanwhile.
            Err(_) if self.cluster.get::<nodes::Node>(&self.cluster.all(), node).await?.is_none() => {
                Ok(Turn::NothingToDo)
            }
            Err(problem) => Ok(Turn::Failed(NodePhase::Refused, problem)),
        }
    }

    /// The jobs that take a canary's work back, in order.
    fn ways_back(&self) -> Vec<JobKind> {
        let spec = self.spec();
        let revert = spec.kind.upkeep().map(|upkeep| Revert { upkeep: upkeep.clone() }.into());
        let all =
            revert.into_iter().chain(spec.upgrade().map(|it| Rollback { spares_pods: !it.sparing.is_never() }.into()));
        all.filter(|_| spec.upgrade().is_none_or(|options| !options.no_rollback)).collect()
    }

    /// Takes back a canary's work, which went well as far as the node itself can tell.
    async fn roll_back(&self, at: usize, node: &str, why: Problem) -> Result<()> {
        let mut state = "rolled back, and serving".to_owned();
        // An earlier driver may have got as far as the second.
        let stored = job::load(&self.cluster, node).await?.and_then(|(record, _)| JobKind::of(&record));
        let mut ways = self.ways_back();
        ways.retain(|way| !matches!(stored, Some(JobKind::Rollback(_))) || matches!(way, JobKind::Rollback(_)));
        for way in ways {
            job::forget_if_ended_cleanly(&self.cluster, node).await?;
            let (remedy, way) = (matches!(way, JobKind::Rollback(_)), JobSpec::new(way, self.spec().disruption));
            let turn = match job::plan(&self.cluster, &self.agents, node, &way, &self.context).await {
                Ok(job) if job.plan().steps.is_empty() => Turn::NothingToDo,
                Ok(job) => self.run_job(at, node, job).await?,
                Err(problem) => Turn::Failed(NodePhase::Failed, problem),
            };
            match turn {
                Turn::Failed(_, worse) => {
                    let left = worse.state.as_ref().map(|state| format!("; {state}")).unwrap_or_default();
                    let next = if remedy {
                        format!("run `nodeagent rollback {node}`")
                    } else {
                        format!("see `nodeagent doctor {node}`")
                    };
                    let why = why.state(format!("it could not be rolled back: {worse}{left}")).remedy(next);
                    self.end_turn(at, NodePhase::Failed, Some(why)).await?;
                    return job::forget_if_ended_cleanly(&self.cluster, node).await;
                }
                Turn::Harmed(harm) => state = format!("{state}; {}", harm.detail),
                Turn::Done(_, Some(undone)) => state = format!("{state}; {undone}"),
                _ => {}
            }
        }
        self.end_turn(at, NodePhase::RolledBack, Some(why.state(state))).await?;
        job::forget_if_ended_cleanly(&self.cluster, node).await
    }

    pub(super) async fn end_turn(&self, at: usize, stage: NodePhase, problem: Option<Problem>) -> Result<()> {
        let is_deferred =
            stage == NodePhase::Deferred || (stage == NodePhase::Refused && self.header().is_unattended());
        let (stage, ended) = (if is_deferred { NodePhase::Deferred } else { stage }, Some(Timestamp::now()));
        if !stage.is_settled() || lock(&self.rollout).targets[at].goes_alone() {
            self.cluster.forget();
        }
        lock(&self.in_flight).out_of_service.remove(&at);
        lock(&self.in_flight).returned.remove(&at);
        self.update(&[at], |target| {
            let was_deferred = target.was_deferred || is_deferred;
            *target = Target { stage, problem: problem.clone(), ended, was_deferred, step: None, ..target.clone() }
        })
        .await?;
        let target = lock(&self.rollout).targets[at].clone();
        (self.listener)(&Event::NodeEnded { seconds: target.seconds(), node: target.name, phase: stage, problem });
        Ok(())
    }

    pub(super) async fn take_turn(&self, at: usize) -> Result<()> {
        let target = lock(&self.rollout).targets[at].clone();
        let node = &target.name;
        if let (NodePhase::RollingBack, Some(why)) = (target.stage, &target.problem) {
            return on_heap(|| self.roll_back(at, node, why.clone())).await;
        }
        match on_heap(|| self.do_job(at, node)).await? {
            // Its record stays: the plan may have ended well, and the Node been deleted afterwards.
            Turn::Failed(NodePhase::Failed, problem) => {
                return self.end_turn(at, NodePhase::Failed, Some(problem)).await;
            }
            Turn::Harmed(harm) => self.end_turn(at, NodePhase::Failed, Some(harm)).await?,
            Turn::Failed(stage, problem) => self.end_turn(at, stage, Some(problem)).await?,
            Turn::NothingToDo => self.end_turn(at, NodePhase::Skipped, None).await?,
            Turn::Done(moved, _) => {
                let objection = self.pass_gate(at, &target, &moved).await?;
                if let Target { started: Some(start), spent, .. } = &mut lock(&self.rollout).targets[at] {
                    job::spend(spent, job::Activity::Gate, *start, Timestamp::now());
                }
                let Some(why) = objection else {
                    self.end_turn(at, NodePhase::Done, None).await?;
                    return job::forget_if_ended_cleanly(&self.cluster, node).await;
                };
                let why = Problem::new(Code::Timeout, format!("the gate did not pass after it: {why}"));
                if target.canary && !self.ways_back().is_empty() {
                    self.update(&[at], |target| {
                        (target.stage, target.problem) = (NodePhase::RollingBack, Some(why.clone()))
                    })
                    .await?;
                    return on_heap(|| self.roll_back(at, node, why)).await;
                }
                // Its record stays, so that a resumed rollout asks only the gate again.
                let kept = if self.spec().kind.upkeep().is_some() { "; nothing was put back" } else { "" };
                let why = why.state(format!("its own job succeeded, and it is serving{kept}"));
                return self.end_turn(at, NodePhase::Failed, Some(why)).await;
            }
        }
        job::forget_if_ended_cleanly(&self.cluster, node).await
    }
}
