//! Who has taken a node out, why, and until when. It is a note on the Node, and counts only while that cordon stands.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_proto::{Problem, Result};
use serde::{Deserialize, Serialize};

pub const NOTE: &str = "nodeagent/absence";
const FORMAT_VERSION: u32 = 1;
const REASON_LIMIT: usize = 200;
/// For the cluster to taint a cordoned node, and for two clocks to differ.
const SLACK: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Absence {
    version: u32,
    pub by: String,
    pub since: Timestamp,
    pub reason: Option<String>,
    pub until: Option<Timestamp>,
}

impl Absence {
    /// `None` with neither a reason nor an end.
    pub fn declare(by: String, reason: Option<&str>, until: Option<Timestamp>) -> Result<Option<Self>> {
        let reason = reason.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
        if reason.as_ref().is_some_and(|text| text.is_empty() || text.chars().count() > REASON_LIMIT) {
            return Err(Problem::invalid(
                format!("the reason is empty, or over {REASON_LIMIT} characters"),
                "say it in a few words",
            ));
        }
        if let Some(past) = until.filter(|until| *until <= Timestamp::now()) {
            return Err(Problem::invalid(
                format!("--until {past:.0} is not in the future"),
                "give a later time, or a duration",
            ));
        }
        Ok((reason.is_some() || until.is_some()).then(|| Self {
            version: FORMAT_VERSION,
            by,
            since: Timestamp::now(),
            reason,
            until,
        }))
    }

    /// `kubectl uncordon` leaves the note, which must not speak for next month's cordon.
    pub fn of(node: &Node) -> Option<Self> {
        let spec = node.spec.as_ref().filter(|spec| spec.unschedulable == Some(true))?;
        let absence: Self = serde_json::from_str(node.annotations().get(NOTE)?).ok()?;
        let taint = spec.taints.iter().flatten().find(|taint| taint.key == "node.kubernetes.io/unschedulable");
        let cordoned = taint.and_then(|taint| taint.time_added.as_ref());
        cordoned.is_none_or(|at| at.0.duration_since(absence.since) < SLACK).then_some(absence)
    }

    /// A later end alone leaves the reason as it was.
    pub(super) fn after(&self, earlier: Option<Self>) -> Self {
        Self { reason: self.reason.clone().or(earlier.and_then(|it| it.reason)), ..self.clone() }
    }

    pub fn is_overdue(&self) -> bool {
        self.until.is_some_and(|until| until < Timestamp::now())
    }
}

impl std::fmt::Display for Absence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "taken out by {}", self.by)?;
        if let Some(until) = self.until {
            write!(
                f,
                "{} {}",
                if self.is_overdue() { ", OVERDUE since" } else { " until" },
                until.strftime("%Y-%m-%d %H:%M UTC")
            )?;
        }
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stored_note_speaks_only_for_the_cordon_that_it_came_with() {
        let note = include_str!("../../../../tests/fixtures/upkeep-v1/absence.json");
        let read = |is_cordoned: bool, tainted: &str| {
            let taint =
                json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule", "timeAdded": tainted});
            let node = json!({"metadata": {"annotations": {NOTE: note}}, "spec": {"unschedulable": is_cordoned, "taints": [taint]}});
            Absence::of(&serde_json::from_value(node).unwrap()).map(|absence| absence.to_string())
        };
        let said = "taken out by alice, OVERDUE since 2026-01-02 09:00 UTC: new disk";
        assert_eq!(read(true, "2026-01-01T09:00:01Z").as_deref(), Some(said));
        assert_eq!([read(false, "2026-01-01T09:00:01Z"), read(true, "2026-02-01T09:00:00Z")], [None, None]);
    }
}
