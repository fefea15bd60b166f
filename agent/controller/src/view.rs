//! What the controller knows: the resources as it last read them, and what it has found out since it began to lead.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use nodeagent_fleet::rollout::{self as engine, Calendar, NodePhase, RolloutMeta};
use nodeagent_proto::{Problem, Result, Severity, Version};

use crate::{
    nodes::Nodes,
    resources::{
        Counts, NodeProblem, Phase, PlanSummary, Policy, PolicySpec, RESTORED, Rollout, SUPERSEDED, Why, explain, why,
    },
};

/// The label that says what a Rollout of the policy is for.
pub const WORK: &str = "nodeagent.internal/work";
pub const REPAIR: &str = "repair";
/// How many nodes had failed when the policy ended the Rollout.
pub const KNOWN_FAILURES: &str = "nodeagent.internal/known-failures";

/// A Rollout, with the engine's record of it if it has begun and not ended.
#[derive(Clone)]
pub struct Seen {
    pub resource: Rollout,
    pub stored: Option<Arc<engine::Rollout>>,
}

impl Seen {
    pub fn phase(&self) -> Phase {
        self.resource.status.phase
    }

    pub fn is_repair(&self) -> bool {
        self.owner().is_some() && self.resource.label(WORK) == Some(REPAIR)
    }

    pub fn is_superseded(&self) -> bool {
        self.is_superseded_with(self.resource.status.counts.failed)
    }

    /// A node that fails after the policy has ended its Rollout is news to whoever edited that, so the Rollout stands again.
    pub fn is_superseded_with(&self, failures: usize) -> bool {
        let known = self.resource.annotation(KNOWN_FAILURES).and_then(|count| count.parse().ok());
        self.resource.annotation(SUPERSEDED).is_some() && known.is_none_or(|known: usize| failures <= known)
    }

    /// The uid of the policy that has made it.
    pub fn owner(&self) -> Option<&str> {
        let mut owners = self.resource.metadata.owner_references.iter().flatten();
        owners.find(|owner| owner.kind == "MaintenancePolicy").map(|owner| &*owner.uid)
    }

    pub fn has_nodes_in_flight(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| stored.count(NodePhase::is_busy) > 0)
    }
}

#[derive(Clone, Default)]
pub struct View {
    pub policy: Option<Policy>,
    /// Oldest first.
    pub rollouts: Vec<Seen>,
    /// The engine's rollouts that were made for a resource, whether or not that is still there.
    pub headers: Vec<RolloutMeta>,
    /// The id of etcd's last restore, which begins with its time.
    pub restore: Option<String>,
}

impl View {
    /// The id of a restore that has put back a resource of this age.
    pub fn restored_since(&self, created: Timestamp) -> Option<&str> {
        self.restore.as_deref().filter(|id| *id > &*created.strftime("%Y%m%dT%H%M%SZ").to_string())
    }

    /// The policy, unless it does nothing for now. That has a reason, if there is a policy at all.
    pub fn active_policy(&self) -> Result<(&Policy, &PolicySpec), Why> {
        let policy = self.policy.as_ref().ok_or_else(|| why("NoPolicy", "its policy has been deleted"))?;
        let spec = policy.spec.as_ref().map_err(|problem| why("Invalid", explain(problem)))?;
        if let Some(id) = self.restored_since(policy.created()).filter(|id| policy.annotation(RESTORED) != Some(id)) {
            let command = format!("kubectl annotate maintenancepolicy default --overwrite {RESTORED}={id}");
            return Err(why(
                "Restored",
                format!("suspended, since etcd has been restored; check the policy, then run `{command}`"),
            ));
        }
        if spec.suspend { Err(why("Suspended", "the policy is suspended")) } else { Ok((policy, spec)) }
    }

    /// Those that the present policy has made.
    pub fn own(&self) -> impl DoubleEndedIterator<Item = &Seen> {
        self.rollouts
            .iter()
            .filter(|seen| seen.owner().is_some() && seen.owner() == self.policy.as_ref().map(Policy::uid))
    }

    /// Why this Rollout may start no node at that time. The policy's freezes hold for every Rollout.
    pub fn hold(&self, uid: &str, now: Timestamp) -> Option<Why> {
        let Some(seen) = self.rollouts.iter().find(|seen| seen.resource.uid() == uid) else {
            return Some(why("Deleted", "its resource has been deleted"));
        };
        let (spec, policy) = (seen.resource.spec.as_ref(), self.policy.as_ref().map(|it| it.spec.as_ref()).transpose());
        let (Ok(spec), Ok(policy)) = (spec, policy) else {
            return Some(why("Invalid", "it or the policy cannot be read"));
        };
        if seen.owner().is_some() {
            match self.active_policy() {
                Err(why) => return Some(why),
                Ok((policy, _)) if Some(policy.uid()) != seen.owner() => {
                    return Some(why("NoPolicy", "its policy has been deleted"));
                }
                Ok(_) => {}
            }
            let is_in_the_way =
                |other: &&Seen| other.phase() == Phase::Failed && !other.is_repair() && other.resource.uid() != uid;
            // Two that have failed must not keep each other from being tried again.
            let is_retried = seen.stored.as_ref().is_some_and(|it| it.header.is_retry_due);
            if let Some(failed) = self.own().find(is_in_the_way).filter(|_| !seen.is_repair() && !is_retried) {
                return Some(why("OtherRolloutFailed", format!("Rollout {} has failed", failed.resource.name())));
            }
        }
        let calendar = Calendar { windows: &spec.windows, freezes: policy.map_or(&[], |policy| &policy.freezes) };
        calendar
            .closed(now)
            .map(|text| why(if calendar.freeze_at(now).is_some() { "Frozen" } else { "OutsideWindow" }, text))
    }
}

/// What came of the last look at a Rollout's nodes, where that did not begin it.
#[derive(Clone)]
pub enum Verdict {
    Planned,
    /// Its plan is not the one that was approved.
    Unapproved,
    NothingToDo,
    /// Every node that is left cannot go now.
    Deferred,
    Gated(String),
    /// It passes by itself.
    Delayed(Problem),
    Blocked(Problem),
    /// The engine's record says the rest.
    Driven,
}

#[derive(Clone, Default)]
pub struct Preview {
    pub plan: PlanSummary,
    pub counts: Counts,
    pub deferred: Vec<NodeProblem>,
    pub due: BTreeSet<String>,
}

#[derive(Clone)]
pub struct Attempt {
    /// Of all that it went by. Any change ends its back-off.
    pub inputs: String,
    pub verdict: Verdict,
    pub preview: Option<Arc<Preview>>,
    pub backoff: Backoff,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    tries: u32,
    pub until: Timestamp,
}

impl Backoff {
    /// Twice as long each time.
    pub fn longer(self, now: Timestamp, first: SignedDuration, most: SignedDuration) -> Self {
        Self { tries: self.tries + 1, until: now + (first * (1 << self.tries.min(16))).min(most) }
    }
}

#[derive(Clone, Debug)]
pub struct Symptom {
    pub id: String,
    pub severity: Severity,
    pub is_fixable: bool,
    /// Every check since then has found it.
    pub since: Timestamp,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub symptoms: Vec<Symptom>,
    /// Some part could not be looked at.
    pub is_partial: bool,
    pub is_operating: bool,
    pub earliest_expiry: Option<Timestamp>,
    /// Of the certificates that a renewal replaces.
    pub renewable_expiry: Option<Timestamp>,
}

impl Health {
    pub fn errors(&self) -> impl Iterator<Item = &Symptom> {
        self.symptoms.iter().filter(|symptom| symptom.severity == Severity::Error)
    }
}

/// What a node's repositories have for it. `None` is nothing, or is not known.
#[derive(Clone, Debug, Default)]
pub struct Offers {
    /// What a patch would do, as a digest.
    pub patch: Option<String>,
    pub containerd: Option<String>,
    pub updates: Option<usize>,
    pub security_updates: Option<usize>,
    /// How many of its settings differ from those that are declared.
    pub drift: Option<usize>,
    /// Why what the policy asks about could not be found out.
    pub problem: Option<Problem>,
}

#[derive(Clone, Debug)]
pub struct Dated<T> {
    pub at: Timestamp,
    pub value: T,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub health: Option<Dated<Result<Health>>>,
    pub offers: Option<Dated<Offers>>,
    /// Rises whenever work on the node outdates these, so that an answer from before it is dropped.
    pub round: u32,
}

impl Facts {
    pub fn health(&self) -> Option<&Health> {
        self.health.as_ref()?.value.as_ref().ok()
    }

    pub fn is_unreachable(&self) -> bool {
        self.health.as_ref().is_some_and(|health| health.value.is_err())
    }
}

#[derive(Default)]
pub struct Memory {
    /// `None` until the first reconcile.
    pub view: Option<Arc<View>>,
    pub reconciled: Option<Timestamp>,
    pub nodes: Arc<Nodes>,
    pub has_listed_nodes: bool,
    pub facts: BTreeMap<String, Facts>,
    /// Of the policy that the offers were asked for.
    pub offers_for: String,
    /// The newest patch of the declared minor, if any node is offered one.
    pub newest_patch: Option<Dated<Option<Version>>>,
    pub restore: Option<String>,
    /// By the kind whose CRD is not served.
    pub missing_since: BTreeMap<&'static str, Timestamp>,
    /// Nodes that a job has left out of service, with since when that is known, and the way out.
    pub left_out: BTreeMap<String, (Timestamp, String)>,
    /// By the Rollout's uid.
    pub attempts: BTreeMap<String, Attempt>,
    /// The uid of the one that is being driven.
    pub driving: Option<String>,
    /// Short work that a rollout makes way for, between two nodes.
    pub is_urgent: bool,
    /// Ids of aborted rollouts that have nothing left to put back.
    pub wound_down: BTreeSet<String>,
    /// By what it is that waits.
    pub backoffs: BTreeMap<&'static str, Backoff>,
    /// What goes wrong beside the rollouts, by the reason that the policy's `Degraded` gives.
    pub troubles: BTreeMap<&'static str, String>,
    /// When each node's certificates may be seen to again, and why that failed.
    pub renewals: BTreeMap<String, (Backoff, Option<Problem>)>,
    /// `None` until the shelf has been looked at.
    pub last_backup: Option<Option<Timestamp>>,
}

impl Memory {
    /// Has the node looked at afresh.
    pub fn outdate(&mut self, node: &str) {
        let facts = self.facts.entry(node.into()).or_default();
        *facts = Facts { round: facts.round + 1, ..Facts::default() };
    }

    pub fn is_waiting(&self, what: &str, now: Timestamp) -> bool {
        self.backoffs.get(what).is_some_and(|backoff| now < backoff.until)
    }

    pub fn forget(&mut self, what: &str) {
        self.troubles.remove(what);
        self.backoffs.remove(what);
    }

    /// Keeps a failure as a trouble and backs off, or clears both.
    pub fn note(&mut self, what: &'static str, outcome: Result<()>, now: Timestamp, most: SignedDuration) {
        let Err(problem) = outcome else { return self.forget(what) };
        tracing::warn!("{what}: {}", explain(&problem));
        let backoff = self.backoffs.entry(what).or_default();
        *backoff = backoff.longer(now, SignedDuration::from_secs(15), most);
        // What passes by itself is a trouble only if it does not.
        if problem.code.retry() != nodeagent_proto::Retry::Soon || backoff.tries > 5 {
            self.troubles.insert(what, explain(&problem));
        }
    }
}
