//! Where a node's time went.

use jiff::Timestamp;
use nodeagent_engine::Action;
use serde::{Deserialize, Serialize};

use super::{
    plans::upkeep::{ACTIVATE, DOWNLOAD},
    record::begins_turn,
    report::Report,
    steps::{
        baseline::Baseline,
        node::{Cordon, Drain, Uncordon},
        read_back::ReadBack,
        token::DeleteToken,
        under_pods::{CheckPods, Mark, Unmark},
        verify::Verify,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    /// While the node serves.
    Prepare,
    Drain,
    Change,
    /// A reboot, or the restart of stale services.
    Restart,
    Verify,
    Undo,
    Gate,
}

/// Milliseconds, in the order in which they passed.
pub type Spent = Vec<(Activity, u64)>;

/// Adds the time from the end of `spent`, which began at `start`, until `end`.
pub fn spend(spent: &mut Spent, activity: Activity, start: Timestamp, end: Timestamp) {
    let whole = u64::try_from(end.duration_since(start).as_millis()).unwrap_or(0);
    let millis = whole.saturating_sub(spent.iter().map(|(_, millis)| millis).sum());
    match spent.last_mut() {
        Some((last, earlier)) if *last == activity => *earlier += millis,
        _ => spent.extend((millis > 0).then_some((activity, millis))),
    }
}

impl Report {
    /// Adds its steps to those of a turn that began at `start`.
    pub(crate) fn spend(&self, spent: &mut Spent, start: Timestamp) {
        let cordon = self.progress.steps.iter().position(|step| begins_turn(&step.id));
        let serves_throughout = !self.plan.steps.iter().any(|step| begins_turn(&step.id));
        for (at, step) in self.progress.steps.iter().enumerate() {
            let activity = match &*step.id {
                id if id.starts_with("undo:") => Activity::Undo,
                Cordon::NAME | Drain::NAME => Activity::Drain,
                Baseline::NAME | DOWNLOAD | Mark::NAME => Activity::Prepare,
                CheckPods::NAME | Unmark::NAME => Activity::Verify,
                _ if !serves_throughout && cordon.is_none_or(|cordon| at < cordon) => Activity::Prepare,
                ACTIVATE | "reboot" => Activity::Restart,
                Verify::NAME | ReadBack::NAME | Uncordon::NAME | DeleteToken::NAME => Activity::Verify,
                _ => Activity::Change,
            };
            if at == 0 && spent.is_empty() {
                spend(spent, Activity::Prepare, start, step.started);
            }
            spend(spent, activity, start, step.ended.unwrap_or(step.started));
        }
    }
}
