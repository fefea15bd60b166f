//! Preparing the next workers while those before them drain. A prepared node serves as before and is still waiting;
//! if its turn is not about to come after all, it is put back as it was.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::channel::oneshot;
use nodeagent_proto::{Change, Problem, Progress, Result, State};

use super::{Drive, Rollout, Stage};
use crate::{
    Cluster, for_each, lock,
    upgrade::{Job, Record, Session},
};

const AT_ONCE: usize = 32;

/// By place among the targets.
#[derive(Default)]
pub(super) struct Ahead {
    /// Nodes in flight that have got as far as their cordon.
    pub out_of_service: BTreeSet<usize>,
    /// Waiting nodes that may have been prepared. Each receiver is woken when the preparing has ended.
    begun: BTreeMap<usize, oneshot::Receiver<()>>,
}

/// Dropped when its node's preparing has ended.
pub(super) type Preparing = oneshot::Sender<()>;

impl Drive {
    /// One for each node that is out. None follows a canary or a control plane, whose failure must touch no other.
    pub(super) fn due_for_preparing(&self) -> Vec<(usize, Preparing)> {
        if self.work.upgrade().is_none_or(|options| options.no_rollback) {
            return Vec::new();
        }
        let (targets, ahead) = (&lock(&self.rollout).targets, &mut *lock(&self.ahead));
        let out = ahead.out_of_service.iter().filter(|at| !targets[**at].goes_alone()).count();
        let is_due = |at: &usize| {
            targets[*at].stage == Stage::Waiting && !targets[*at].goes_alone() && !ahead.begun.contains_key(at)
        };
        let due: Vec<_> = (0..targets.len()).filter(is_due).take(out.saturating_sub(ahead.begun.len())).collect();
        let begin = |at| {
            let (preparing, ended) = oneshot::channel();
            ahead.begun.insert(at, ended);
            (at, preparing)
        };
        due.into_iter().map(begin).collect()
    }

    /// Returns once nothing else is working on the node.
    async fn finish_preparing(&self, at: usize) {
        let ended = lock(&self.ahead).begun.remove(&at);
        if let Some(ended) = ended {
            let _ = ended.await;
        }
    }

    /// The outer error ends the whole drive.
    async fn run_aside(
        &self,
        node: &str,
        job: Job,
        part: impl AsyncFnOnce(&Session) -> Result<Progress>,
    ) -> Result<Result<Progress>> {
        let (plan, notes) = (job.plan().clone(), self.notes_of(node));
        let observer = move |change: &Change| {
            if let Change::StepStarted { step } = change {
                notes.say(format!("before its turn: {}", plan.label(step)));
            }
        };
        let ran = self.with_session(job, Arc::new(observer), part).await?.and_then(|ran| ran);
        Record::forget_spent(&self.cluster, node).await.map(|()| ran)
    }

    /// What goes wrong here is no verdict on the node: its turn tries again.
    pub(super) async fn prepare(&self, at: usize, _preparing: Preparing) -> Result<()> {
        let node = &lock(&self.rollout).targets[at].name.clone();
        let planned = self.work.plan(&self.cluster, &self.agents, node, &self.setting).await;
        let Some(job) = planned.ok().and_then(Job::ahead_of_its_turn) else { return Ok(()) };
        if let Some(problem) = self.run_aside(node, job, Session::prepare).await?.map_or_else(Some, |ran| ran.problem) {
            self.notes_of(node).say(format!("it could not be prepared before its turn: {problem}"));
        }
        Ok(())
    }

    async fn find_prepared(&self, at: usize) -> Result<Option<Job>> {
        self.finish_preparing(at).await;
        let node = &lock(&self.rollout).targets[at].name.clone();
        Job::find_prepared(&self.cluster, &self.agents, node).await
    }

    /// Returns why the node could not be put back.
    async fn take_back(&self, at: usize, job: Job) -> Result<Option<Problem>> {
        let node = &lock(&self.rollout).targets[at].name.clone();
        let why = match Box::pin(self.run_aside(node, job, Session::take_back)).await? {
            Ok(Progress { state: State::RolledBack | State::Refused, .. }) => return Ok(None),
            Ok(ended) => ended.undo_problem.or(ended.problem).unwrap_or(Problem::failed("it failed")),
            Err(problem) => problem,
        };
        let why = why.during("taking back its preparation").state("it is serving, and may have the new kubeadm");
        Ok(Some(why.remedy(format!("run `nodeagent rollback {node}`"))))
    }

    /// At its turn, a prepared node passes every check again, or is put back and so planned afresh.
    pub(super) async fn take_back_if_outdated(&self, at: usize) -> Result<Option<Problem>> {
        let Some((job, options)) = self.find_prepared(at).await?.zip(self.work.upgrade()) else { return Ok(None) };
        if !job.progress().state.is_active() || job.still_holds(options, &self.work.within(&self.setting)).await {
            return Ok(None);
        }
        self.take_back(at, job).await
    }

    async fn take_back_each(&self, places: &[usize]) -> Result<()> {
        let take_back = async |at: &usize| {
            let Some(job) = self.find_prepared(*at).await? else { return Ok(()) };
            let Some(why) = self.take_back(*at, job).await? else { return Ok(()) };
            self.end_turn(*at, Stage::Failed, Some(why)).await
        };
        for_each(places, AT_ONCE, take_back).await.into_iter().collect()
    }

    pub(super) async fn take_back_prepared(&self) -> Result<()> {
        let mut begun: Vec<_> = lock(&self.ahead).begun.keys().copied().collect();
        begun.retain(|at| lock(&self.rollout).targets[*at].stage == Stage::Waiting);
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

async fn prepared(cluster: &Cluster, rollout: &Rollout) -> Result<Vec<usize>> {
    // One that has left the cluster since is skipped.
    let may_be = |at: &usize| {
        rollout.header.work.upgrade().is_some() && matches!(rollout.targets[*at].stage, Stage::Waiting | Stage::Skipped)
    };
    let look = async |at: &usize| {
        let record = Record::load(cluster, &rollout.targets[*at].name).await?;
        Ok(record.filter(|(record, _)| record.is_left_prepared()).map(|_| *at))
    };
    let places: Vec<_> = (0..rollout.targets.len()).filter(may_be).collect();
    for_each(&places, AT_ONCE, look).await.into_iter().filter_map(Result::transpose).collect()
}

/// Whether a driver has left a waiting node prepared, which the next driver takes back.
pub async fn has_prepared(cluster: &Cluster, rollout: &Rollout) -> Result<bool> {
    Ok(!prepared(cluster, rollout).await?.is_empty())
}
