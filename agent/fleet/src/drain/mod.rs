//! Draining, by kubectl's rules. Unlike kubectl it refuses before the cordon a drain that cannot end, lets a Job finish
//! that an eviction would fail, retries a budget four times a second, and after a timeout lifts the cordon that it set.

mod attachments;
mod budgets;
mod empty;
mod evict;
mod jobs;
mod preview;
mod rules;
mod stopping;
pub(crate) mod stranded;

use std::time::Duration;

pub use budgets::Circumstances;
pub(crate) use empty::empty;
pub(crate) use evict::remove;
use nodeagent_engine::Notes;
use nodeagent_proto::{Code, Problem, Result};
pub use preview::preview;
pub(crate) use preview::preview_of;
use serde::{Deserialize, Serialize};
pub(crate) use stopping::Stopping;

use crate::{
    Cluster,
    cluster::{absence::Absence, cordon, pods::full_name},
    random_name,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub force: bool,
    pub ignore_daemonsets: bool,
    pub delete_emptydir_data: bool,
    pub disable_eviction: bool,
    /// Try a budget that looks hopeless. One that an operator steers is always tried.
    pub wait_for_budgets: bool,
    /// By default each pod's own.
    pub grace_period_seconds: Option<u32>,
    /// 0 is no limit.
    pub timeout_seconds: u64,
    pub pod_selector: Option<String>,
    /// 0 is never.
    pub skip_wait_for_delete_seconds: u64,
}

impl Options {
    /// With what a command that resumes the job allows besides, as a refusal may have advised.
    pub(crate) fn and(self, later: &Self) -> Self {
        Self {
            force: self.force || later.force,
            delete_emptydir_data: self.delete_emptydir_data || later.delete_emptydir_data,
            disable_eviction: self.disable_eviction || later.disable_eviction,
            grace_period_seconds: later.grace_period_seconds.or(self.grace_period_seconds),
            timeout_seconds: if later.limit() > self.limit() { later.timeout_seconds } else { self.timeout_seconds },
            skip_wait_for_delete_seconds: self.skip_wait_for_delete_seconds.max(later.skip_wait_for_delete_seconds),
            ..self
        }
    }

    pub(crate) fn limit(&self) -> Duration {
        const A_YEAR: u64 = 365 * 24 * 3600;
        Duration::from_secs(if self.timeout_seconds == 0 { A_YEAR } else { self.timeout_seconds.min(A_YEAR) })
    }
}

/// Drains for the operator: the cordons that it leaves are theirs. As in kubectl, every node is cordoned before the
/// first eviction, so that no pod moves twice.
pub async fn drain(
    cluster: &Cluster,
    nodes: &[String],
    options: &Options,
    why: Option<&Absence>,
    say: impl Fn(&str) + Send + Sync + 'static,
    on_drained: impl Fn(&str, Vec<String>),
) -> Result<()> {
    let (owner, notes) = (format!("drain-{}", random_name(8)), Notes::new(say));
    let waiting = notes.clone();
    let cluster = &cluster.patient(move |text| waiting.say(text));
    let drain_all = async {
        for node in nodes {
            cordon::cordon_as(cluster, node, &owner, why).await?;
        }
        for node in nodes {
            let emptied = empty::evict_all(cluster, node, options, &notes).await;
            let reason = if emptied.is_ok() { "Drained" } else { "DrainFailed" };
            cluster.announce(node, reason, "drain with nodeagent", emptied.as_ref().err()).await;
            let removed = emptied.map_err(|problem| problem.during(node))?;
            cordon::hand_over(cluster, node, &owner).await?;
            on_drained(node, removed.iter().map(full_name).collect());
        }
        Ok::<_, Problem>(())
    };
    match drain_all.await {
        Ok(()) => Ok(()),
        Err(problem) if problem.code == Code::Unreachable => Err(problem.state("it may still be cordoned")),
        Err(problem) => {
            let mut lifted = false;
            for node in nodes {
                lifted |= cordon::lift_own(cluster, node, &owner).await?;
            }
            Err(problem.state(if lifted { "our cordon was lifted" } else { "its cordon was left as it was" }))
        }
    }
}
