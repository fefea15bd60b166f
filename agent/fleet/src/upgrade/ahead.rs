//! Running the part of a job that comes before its cordon, ahead of the node's turn, and taking that back.

use nodeagent_engine::{Action, Journal, run_until};
use nodeagent_proto::{Change, Progress, Result};

use super::{Job, Record, Session, earlier::AHEAD, steps::node::Cordon};
use crate::{Agents, Cluster};

impl Record {
    pub(super) fn is_ahead_of_its_turn(&self) -> bool {
        self.plan.facts.contains_key(AHEAD) && self.progress().step(Cordon::NAME).is_none()
    }

    /// One that has failed is for a retry or a rollback to clear up, as any other.
    pub(crate) fn is_left_prepared(&self) -> bool {
        self.is_ahead_of_its_turn() && (self.progress().state.is_active() || self.is_spent())
    }
}

impl Job {
    /// `None` unless this is a first attempt with something to do.
    pub(crate) fn ahead_of_its_turn(mut self) -> Option<Self> {
        self.note_fact(AHEAD, "true".into());
        (self.found.is_none() && self.plan().step(Cordon::NAME).is_some()).then_some(self)
    }

    /// The node's job, if that was begun ahead and its turn has not come.
    pub(crate) async fn find_prepared(cluster: &Cluster, agents: &Agents, node: &str) -> Result<Option<Self>> {
        let prepared = Record::load(cluster, node).await?.filter(|(record, _)| record.is_ahead_of_its_turn());
        Ok(prepared.map(|(record, _)| Self::resuming(cluster, agents, record)))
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
            let by = self.driver.agents.identity.principal.name.clone();
            self.driver.record.record(Change::CancelRequested { by }).await?;
        }
        self.prepare().await
    }
}
