//! What a job's steps work with.

use std::{sync::Arc, time::Duration};

use nodeagent_client::Client;
use nodeagent_engine::Notes;
use nodeagent_proto::{Claim, Code, Problem, Result, Status};

use super::{budget::Budget, options::DisruptionOptions, store::StoredRecord};
use crate::{Agents, Cluster, etcd::shelf::Shelf};

/// A running job's ways to its node. Both are fenced: once another driver has taken over, neither the apiserver nor the
/// agent is sent another change.
pub struct JobContext {
    pub(super) cluster: Cluster,
    pub(super) agents: Agents,
    pub(super) agent: Client,
    pub(super) node: String,
    pub(super) claim: Claim,
    pub(super) record: Arc<StoredRecord>,
    pub(super) budget: Arc<Budget>,
    pub(super) backups: Option<Shelf>,
    /// Of the command that drives it now, which may allow more than the one that planned it.
    pub(super) options: DisruptionOptions,
}

pub fn waiting(notes: &Notes) -> impl Fn(&Problem) + Sync {
    move |problem| notes.say(format!("waiting: {problem}"))
}

impl JobContext {
    /// The machine's status, waiting out an outage. Fails if the machine is not the one that the job was planned for.
    pub async fn host(&self, notes: &Notes) -> Result<Status> {
        let host = self.agent.patiently(&waiting(notes), || self.agent.status()).await?;
        self.check_machine(&host).await.map(|()| host)
    }

    /// For the end of a job, which an agent that has gone silent must not hold up.
    pub(super) async fn check_machine_if_it_answers(&self) -> Result<()> {
        match tokio::time::timeout(Duration::from_secs(2), self.agent.status()).await {
            Ok(Ok(host)) => self.check_machine(&host).await,
            _ => Ok(()),
        }
    }

    pub(super) async fn check_machine(&self, host: &Status) -> Result<()> {
        let planned_for = self.record.get().await.facts.machine_id.clone();
        if planned_for.zip(host.system.machine_id.as_ref()).is_some_and(|(then, now)| then != *now) {
            let detail = format!("the machine behind {} has been replaced since this job began", self.node);
            return Err(
                Problem::new(Code::Superseded, detail).remedy("run the same command, which plans for the new machine")
            );
        }
        Ok(())
    }
}
