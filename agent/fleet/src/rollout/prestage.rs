//! Preparing the next workers while those before them drain. A prepared node serves as before and is still waiting;
//! if its turn is not about to come after all, it is put back as it was.

use std::sync::Arc;

use futures::channel::oneshot;
use nodeagent_engine::on_heap;
use nodeagent_proto::{Change, Problem, Progress, Result, State};

use super::{
    event::Event,
    runner::{Ran, RolloutRunner},
    status::{NodePhase, Rollout},
};
use crate::{
    Cluster, for_each,
    job::{self, Job, JobSpec, Session},
    lock,
};

const AT_ONCE: usize = 32;

/// What a node's turn finds of its preparation.
pub(super) enum Prestaged {
    /// There was none, or it has been put back.
    No,
    Stands(Box<Job>),
    /// It is outdated, and could not be put back.
    Stuck(Problem),
}

/// Dropped when its node's preparing has ended.
pub(super) type Preparing = oneshot::Sender<()>;

/// A patch has only its probe to try by then.
fn is_prepared_ahead(spec: &JobSpec) -> bool {
    spec.upgrade()
        .map_or(spec.kind.upkeep().is_some_and(|upkeep| upkeep.patch.is_some()), |options| !options.no_rollback)
}

impl RolloutRunner {
    /// One for each node that is out. None follows a canary or a control plane, whose failure must touch no other.
    pub(super) fn due_for_preparing(&self) -> Vec<(usize, Preparing)> {
        if !is_prepared_ahead(&self.spec()) {
            return Vec::new();
        }
        let (targets, in_flight) = (&lock(&self.rollout).targets, &mut *lock(&self.in_flight));
        let out = in_flight.out_of_service.iter().filter(|at| !targets[**at].goes_alone()).count();
        let is_due = |at: &usize| {
            targets[*at].is_waiting_now() && !targets[*at].goes_alone() && !in_flight.prestaged.contains_key(at)
        };
        let due: Vec<_> =
            (0..targets.len()).filter(is_due).take(out.saturating_sub(in_flight.prestaged.len())).collect();
        let begin = |at| {
            let (preparing, ended) = oneshot::channel();
            in_flight.prestaged.insert(at, ended);
            (at, preparing)
        };
        due.into_iter().map(begin).collect()
    }

    /// Returns once nothing else is working on the node.
    async fn finish_preparing(&self, at: usize) {
        let ended = lock(&self.in_flight).prestaged.remove(&at);
        if let Some(ended) = ended {
            let _ = ended.await;
        }
    }

    /// A part that could not run shows as a failure.
    async fn run_aside(
        &self,
        node: &str,
        job: Job,
        part: impl AsyncFnOnce(&Session) -> Result<Progress>,
    ) -> Result<Progress> {
        let (plan, listener, name) = (job.plan().clone(), self.listener.clone(), node.to_owned());
        let observer = move |change: &Change| {
            if let Change::StepStarted { step } = change {
                listener(&Event::StepStarted {
                    node: name.clone(),
                    step: step.clone(),
                    label: plan.label(step),
                    is_before_its_turn: true,
                });
            }
        };
        let progress = match self.with_session(job, Arc::new(observer), part).await? {
            Ran::Through(Ok(progress)) => progress,
            Ran::Through(Err(problem)) | Ran::NotBegun(problem) => {
                Progress { state: State::Failed, problem: Some(problem), ..Progress::default() }
            }
        };
        if !progress.state.is_active() {
            job::forget_if_ended_cleanly(&self.cluster, node).await?;
        }
        Ok(progress)
    }

    /// What goes wrong here is no verdict on the node: its turn tries again.
    pub(super) async fn prepare(&self, at: usize, _preparing: Preparing) -> Result<()> {
        let node = &lock(&self.rollout).targets[at].name.clone();
        let mut context = self.context.clone();
        context.rollout.iter_mut().for_each(|rollout| rollout.is_ahead_of_its_turn = true);
        let planned = job::plan(&self.cluster, &self.agents, node, &self.spec(), &context).await;
        let Some(job) = planned.ok().and_then(Job::prestaged) else { return Ok(()) };
        if let Some(problem) = self.run_aside(node, job, Session::prepare).await?.problem {
            self.notes_of(node).say(format!("it could not be prepared before its turn: {problem}"));
        }
        Ok(())
    }

    async fn find_prepared(&self, at: usize) -> Result<Option<Job>> {
        self.finish_preparing(at).await;
        let node = &lock(&self.rollout).targets[at].name.clone();
        Job::find_prestaged(&self.cluster, &self.agents, node, &self.spec()).await
    }

    /// Returns why the node could not be put back.
    async fn take_back(&self, at: usize, job: Job) -> Result<Option<Problem>> {
        let node = &lock(&self.rollout).targets[at].name.clone();
        let why = match on_heap(|| self.run_aside(node, job, Session::take_back)).await? {
            Progress { state: State::RolledBack | State::Refused, .. } => return Ok(None),
            ended => ended.undo_problem.or(ended.problem).unwrap_or(Problem::failed("it failed")),
        };
        let why = why.during("taking back its preparation").state("it is serving, and may have the new kubeadm");
        Ok(Some(why.remedy(format!("run `nodeagent rollback {node}`"))))
    }

    /// At its turn, a prepared node passes every check again, or is put back and so planned afresh.
    pub(super) async fn check_prestaged(&self, at: usize) -> Result<Prestaged> {
        let Some(mut job) = self.find_prepared(at).await?.filter(|job| job.progress().state.is_active()) else {
            return Ok(Prestaged::No);
        };
        if let Some(again) = job.planned_again(&self.spec(), &self.context).await {
            job.count_workloads_as(again);
            return Ok(Prestaged::Stands(Box::new(job)));
        }
        Ok(self.take_back(at, job).await?.map_or(Prestaged::No, Prestaged::Stuck))
    }

    pub(super) async fn take_back_each(&self, places: &[usize]) -> Result<()> {
        let take_back = async |at: &usize| {
            let Some(job) = self.find_prepared(*at).await? else { return Ok(()) };
            let Some(why) = self.take_back(*at, job).await? else { return Ok(()) };
            self.end_turn(*at, NodePhase::Failed, Some(why)).await
        };
        for_each(places, AT_ONCE, take_back).await.into_iter().collect()
    }

    pub(super) async fn take_back_prepared(&self) -> Result<()> {
        let mut begun: Vec<_> = lock(&self.in_flight).prestaged.keys().copied().collect();
        begun.retain(|at| lock(&self.rollout).targets[*at].stage == NodePhase::Waiting);
        self.take_back_each(&begun).await
    }

    /// An earlier driver may have died with nodes prepared, and their plans may be days old.
    pub(super) async fn take_back_inherited(&self) -> Result<()> {
        let rollout = self.view();
        if rollout.header.epoch == 1 {
            return Ok(());
        }
        self.take_back_each(&prepared(&self.cluster, &rollout).await?).await
    }
}

/// The places of the waiting nodes that a driver has left prepared.
pub(super) async fn prepared(cluster: &Cluster, rollout: &Rollout) -> Result<Vec<usize>> {
    // One that has left the cluster since is skipped.
    let may_be = |at: &usize| {
        is_prepared_ahead(&rollout.header.work)
            && matches!(rollout.targets[*at].stage, NodePhase::Waiting | NodePhase::Skipped)
    };
    let look = async |at: &usize| {
        let record = job::load(cluster, &rollout.targets[*at].name).await?;
        let is_own = |id: &String| *id == rollout.header.id;
        let record = record.filter(|(it, _)| it.is_left_prepared() && it.facts.rollout.as_ref().is_none_or(is_own));
        Ok(record.map(|_| *at))
    };
    let places: Vec<_> = (0..rollout.targets.len()).filter(may_be).collect();
    for_each(&places, AT_ONCE, look).await.into_iter().filter_map(Result::transpose).collect()
}
