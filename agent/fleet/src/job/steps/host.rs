//! The steps of an upgrade that an agent carries out.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_proto::{Context, Discovery, Effect, Intent, OperationRequest, Side, State, Strategy, Upgrade};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{HOST_DEADLINE, on_host::verdict};
use crate::{
    cluster::nodes::Summary,
    job::{context::JobContext, record::Produces},
};

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub node: String,
    pub address: Option<String>,
}

impl Action for Snapshot {
    type Context = JobContext;
    const NAME: &'static str = "snapshot";

    fn summary(&self) -> String {
        format!("Take a verified etcd snapshot on {}", self.node)
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        HOST_DEADLINE
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let agent = context.agents.client(&self.node, self.address.as_deref())?;
        let take = async {
            let mut ended = context.run_on(&agent, Self::NAME, &Intent::EtcdSnapshot {}.into(), notes).await?;
            verdict(&ended, &self.node)?;
            let output = ended.progress.steps.pop().map(|step| step.output).unwrap_or_default();
            let snapshot = serde_json::from_value(output).context("reading what was taken")?;
            Ok(json!(Taken { node: self.node.clone(), snapshot }))
        };
        take.await.map_err(|stop| match stop {
            Stop::Failed(problem) | Stop::Refused(problem) => {
                Stop::Refused(problem.during(format!("on {}", self.node)).remedy("fix that, or add --no-snapshot"))
            }
            interrupted => interrupted,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Taken {
    pub node: String,
    pub snapshot: nodeagent_proto::Snapshot,
}

impl Produces for Snapshot {
    type Output = Taken;
}

#[derive(Serialize, Deserialize)]
pub struct Prepare {
    pub upgrade: Upgrade,
    pub strategy: Strategy,
    pub discovery: Discovery,
    pub switches_repository: bool,
    pub ignore_findings: Vec<String>,
    /// Names of kubeadm's checks.
    #[serde(default)]
    pub ignored_checks: Vec<String>,
    #[serde(default)]
    pub conflicts: Option<Side>,
}

impl Action for Prepare {
    type Context = JobContext;
    const NAME: &'static str = "prepare";

    fn summary(&self) -> String {
        let switch = if self.switches_repository { "switch the repository, " } else { "" };
        format!("Download {}, save a restore point, {switch}install kubeadm", self.upgrade.version)
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        HOST_DEADLINE
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let intent = Intent::PrepareUpgrade {
            upgrade: self.upgrade.clone(),
            strategy: self.strategy,
            discovery: Some(self.discovery.clone()),
        };
        let request = OperationRequest {
            ignore_findings: self.ignore_findings.clone(),
            ignore_preflight_errors: self.ignored_checks.clone(),
            kubelet_config_conflicts: self.conflicts,
            ..intent.into()
        };
        verdict(
            &context.run_on_node(Self::NAME, request, self.strategy == Strategy::Rejoin, notes).await?,
            &context.node,
        )
    }
}

#[derive(Serialize, Deserialize)]
pub struct Replace {
    pub upgrade: Upgrade,
    /// Absent for an upgrade in place.
    pub rejoin: Option<Discovery>,
    pub clean_network: bool,
    /// Names of kubeadm's checks.
    #[serde(default)]
    pub ignored_checks: Vec<String>,
}

impl Action for Replace {
    type Context = JobContext;
    const NAME: &'static str = "replace";

    fn summary(&self) -> String {
        let clean = if self.clean_network { "clean its network, " } else { "" };
        match self.rejoin {
            Some(_) => format!("Reset the node, {clean}install kubelet {}, join again", self.upgrade.version),
            None => format!("Run kubeadm upgrade node, install kubelet {}, restart it", self.upgrade.version),
        }
    }

    fn effect(&self) -> Effect {
        if self.rejoin.is_some() { Effect::Destroys } else { Effect::Disrupts }
    }

    fn deadline(&self) -> Duration {
        HOST_DEADLINE
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        context.drain_unless_begun(Self::NAME, notes).await?;
        let upgrade = self.upgrade.clone();
        let intent = match self.rejoin.clone() {
            None => Intent::UpgradeInPlace { upgrade },
            Some(discovery) => {
                let pod_cidrs = Summary::of(&context.record.get().await.node).pod_cidrs;
                Intent::Rejoin { upgrade, discovery, clean_network: self.clean_network, pod_cidrs }
            }
        };
        let request = OperationRequest { ignore_preflight_errors: self.ignored_checks.clone(), ..intent.into() };
        let ended = context.run_on_node(Self::NAME, request, self.rejoin.is_some(), notes).await?;
        // A rejoin has cleaned away the network of any other range.
        if let (Intent::Rejoin { pod_cidrs, .. }, State::Succeeded) = (&ended.intent, ended.progress.state) {
            context.record.amend(|record| record.facts.pod_cidrs.clone_from(pod_cidrs)).await;
        }
        verdict(&ended, &context.node)
    }
}

#[derive(Serialize, Deserialize)]
pub struct RestoreHost {}

impl Action for RestoreHost {
    type Context = JobContext;
    const NAME: &'static str = "restore";

    fn summary(&self) -> String {
        "Put back the earlier packages, holds, repository, credentials and settings".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        HOST_DEADLINE
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        context.drain_unless_begun(Self::NAME, notes).await?;
        let restore_point = Some(context.record.get().await.restore_point.clone());
        verdict(
            &context.run_on_node(Self::NAME, Intent::Rollback { restore_point }.into(), false, notes).await?,
            &context.node,
        )
    }
}
