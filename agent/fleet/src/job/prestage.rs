//! Running the part of a job that comes before its cordon, ahead of the node's turn, and taking that back.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_engine::{Action, Journal, on_heap, run_until};
use nodeagent_proto::{Change, Effect, Intent, Problem, Progress, Result};

use super::{
    options::PlanContext,
    record::{Record, begins_turn},
    resume::plan_after,
    run::{Job, Session},
    spec::JobSpec,
    steps::{node::Cordon, refresh::Refresh, verify::Verify},
    store,
};
use crate::{Agents, Cluster, cluster::token};

/// After this, its trial of the probe and its restore point no longer speak for the node.
const GOOD_FOR: SignedDuration = SignedDuration::from_mins(15);

impl Record {
    /// Begun ahead, and its turn has not come.
    pub(super) fn is_prestaged(&self) -> bool {
        self.facts.is_prestaged && !self.has_had_its_turn()
    }

    /// One that has failed is for a retry or a rollback to clear up, as any other.
    pub(crate) fn is_left_prepared(&self) -> bool {
        self.is_prestaged() && (self.progress().state.is_active() || self.ended_cleanly())
    }

    /// What a job goes by, without the names that each plan makes up.
    fn gist(&self) -> impl PartialEq {
        let steps: Vec<_> = self.plan.steps.iter().map(|step| &step.id).collect();
        let verified = self.step::<Verify>().map(|verify| verify.daemon_pods.daemonsets);
        let refreshed = self.step::<Refresh>().map(|refresh| refresh.daemonsets);
        (&self.plan.title, steps, verified, refreshed, &self.node.metadata, &self.node.spec)
    }
}

impl Job {
    /// `None` unless this is a first attempt with something to do.
    pub(crate) fn prestaged(mut self) -> Option<Self> {
        self.record.facts.is_prestaged = true;
        (self.found.is_none() && !self.record.facts.follows_failure && self.still_serves()).then_some(self)
    }

    /// The node's job, if that was begun ahead and its turn has not come. That of a node which has left is deleted.
    pub(crate) async fn find_prestaged(
        cluster: &Cluster,
        agents: &Agents,
        node: &str,
        spec: &JobSpec,
    ) -> Result<Option<Self>> {
        let prepared = store::load(cluster, node).await?.filter(|(record, _)| record.is_prestaged());
        let Some((record, resource_version)) = prepared else { return Ok(None) };
        if cluster.get::<Node>(&cluster.all(), node).await?.is_some_and(|live| live.uid() == record.node.uid()) {
            let (found, options) = (Some(record.attempt.clone()), spec.disruption.checked()?);
            return Ok(Some(Self {
                cluster: cluster.clone(),
                agents: agents.clone(),
                backups: None,
                record,
                found,
                options,
            }));
        }
        // It expires by itself, and only a rejoin has one.
        let _ = token::delete(cluster, &record.token_id).await;
        store::forget(cluster, node, resource_version).await.map(|()| None)
    }

    /// If planning it now, with every check, comes to the same job: that plan.
    pub(crate) async fn planned_again(&self, spec: &JobSpec, context: &PlanContext) -> Option<Self> {
        self.record.events.first().filter(|first| Timestamp::now().duration_since(first.at) < GOOD_FOR)?;
        let again = on_heap(|| plan_after(None, &self.cluster, &self.agents, &self.record.before.name, spec, context))
            .await
            .ok()?;
        (again.plan().blockers.is_empty() && again.record.gist() == self.record.gist()).then_some(again)
    }

    /// Takes from a later plan of the same job what the gate goes by.
    pub(crate) fn count_workloads_as(&mut self, later: Self) {
        self.record.facts.workloads = later.record.facts.workloads;
    }
}

impl Session {
    /// Runs the job up to its cordon.
    pub(crate) async fn prepare(&self) -> Result<Progress> {
        let record = self.context.record.get().await;
        self.while_held(run_until(&record.plan, self.journal(), &self.context, |step| begins_turn(&step.id))).await
    }

    pub(crate) async fn take_back(&self) -> Result<Progress> {
        // What is half prepared may have no restore point yet.
        let (is_active, record) = (self.prepare().await?.state.is_active(), self.context.record.get().await);
        let mut prepared = record.plan.steps.iter().take_while(|step| !begins_turn(&step.id));
        if is_active && prepared.all(|step| step.effect == Effect::None) {
            let (step, problem) = (Cordon::NAME.into(), Problem::failed("its turn has not come"));
            self.context.record.record(Change::StepFailed { step, problem, refused: true }).await?;
        } else if is_active {
            let restore_point = Some(record.restore_point.clone());
            if self.context.agent.plan(&Intent::Rollback { restore_point }.into()).await?.effect() >= Effect::Disrupts {
                return Err(Problem::failed("its kubelet has been changed since, and putting that back takes a drain"));
            }
            let by = self.context.agents.identity.principal.name.clone();
            self.context.record.record(Change::CancelRequested { by }).await?;
        }
        self.prepare().await
    }
}
