//! Running the part of a job that comes before its cordon, ahead of the node's turn, and taking that back.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_engine::{Action, Journal, run_until};
use nodeagent_proto::{Change, Effect, Intent, Problem, Progress, Result};

use super::{Job, Options, Record, Session, Setting, earlier::AHEAD, plan::plan_afresh, steps::node::Cordon, token};
use crate::{Agents, Cluster, nodes};

/// After this, its trial of the probe and its restore point no longer speak for the node.
const GOOD_FOR: SignedDuration = SignedDuration::from_mins(15);

impl Record {
    pub(super) fn is_ahead_of_its_turn(&self) -> bool {
        self.plan.facts.contains_key(AHEAD) && self.progress().step(Cordon::NAME).is_none()
    }

    /// One that has failed is for a retry or a rollback to clear up, as any other.
    pub(crate) fn is_left_prepared(&self) -> bool {
        self.is_ahead_of_its_turn() && (self.progress().state.is_active() || self.is_spent())
    }

    /// What a job goes by, without the names that each plan makes up.
    fn gist(&self) -> impl PartialEq {
        let steps = self.plan.steps.iter().map(|step| (&step.id, &step.action[&step.id]["daemonsets"]));
        (&self.plan.title, steps.collect::<Vec<_>>(), &self.node.metadata, &self.node.spec)
    }
}

impl Job {
    /// `None` unless this is a first attempt with something to do.
    pub(crate) fn ahead_of_its_turn(mut self) -> Option<Self> {
        self.note_fact(AHEAD, "true".into());
        (self.found.is_none() && self.plan().step(Cordon::NAME).is_some()).then_some(self)
    }

    /// The node's job, if that was begun ahead and its turn has not come. That of a node which has left is deleted.
    pub(crate) async fn find_prepared(cluster: &Cluster, agents: &Agents, node: &str) -> Result<Option<Self>> {
        let prepared = Record::load(cluster, node).await?.filter(|(record, _)| record.is_ahead_of_its_turn());
        let Some((record, resource_version)) = prepared else { return Ok(None) };
        if cluster.get::<Node>(&cluster.all(), node).await?.is_some_and(|live| live.uid() == record.node.uid()) {
            return Ok(Some(Self::resuming(cluster, agents, record)));
        }
        // It expires by itself, and only a rejoin has one.
        let _ = token::delete(cluster, &record.token_id).await;
        Record::forget(cluster, node, resource_version).await.map(|()| None)
    }

    /// Whether planning it now, with every check, comes to the same job.
    pub(crate) async fn still_holds(&self, options: &Options, setting: &Setting) -> bool {
        let plan_again = async {
            let node = nodes::get(&self.cluster, &self.record.before.name).await?;
            let draft = Record::draft(&node, self.record.goal.clone(), None);
            let job = Self::new(&self.cluster, &self.agents, draft, None);
            let again = Box::pin(plan_afresh(job, &node, None, options, setting)).await?;
            again.plan().check_runnable().map(|()| again.record)
        };
        self.record.events.first().is_some_and(|first| Timestamp::now().duration_since(first.at) < GOOD_FOR)
            && plan_again.await.is_ok_and(|again| again.gist() == self.record.gist())
    }
}

impl Session {
    /// Runs the job up to its cordon.
    pub(crate) async fn prepare(&self) -> Result<Progress> {
        let plan = self.driver.record.get().await.plan;
        let before_cordon = run_until(&plan, self.journal(), &self.driver, |step| step.id == Cordon::NAME);
        self.while_held(before_cordon).await
    }

    pub(crate) async fn take_back(&self) -> Result<Progress> {
        // What is half prepared may have no restore point yet.
        if self.prepare().await?.state.is_active() {
            let restore_point = Some(self.driver.record.get().await.restore_point);
            if self.driver.agent.plan(&Intent::Rollback { restore_point }.into()).await?.effect() >= Effect::Disrupts {
                return Err(Problem::failed("its kubelet has been changed since, and putting that back takes a drain"));
            }
            let by = self.driver.agents.identity.principal.name.clone();
            self.driver.record.record(Change::CancelRequested { by }).await?;
        }
        self.prepare().await
    }
}
