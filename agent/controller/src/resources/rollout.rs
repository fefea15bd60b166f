//! `Rollout`: one run, made by the policy or by any orchestrator.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use nodeagent_fleet::{
    job::{
        JobKind, JobSpec,
        plans::{Goal, Maintain, Patch, PinRuntime, Reboot, Sparing, Upgrade, Upkeep},
    },
    rollout::{Selection, Window},
};
use nodeagent_proto::{Problem, Result, Strategy, VersionRequest};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Conditions, Containerd, DrainSpec, GateSpec, Os, OsReboot, PaceSpec, PatchDisruption, Resource, Spec, Updates,
    selector,
};

pub type Rollout = Resource<RolloutSpec>;

/// Why the policy has ended a Rollout of its own. One that a person has aborted has no such annotation.
pub const SUPERSEDED: &str = "nodeagent.internal/superseded";
const REBOOT_SECONDS: u64 = 20 * 60;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Plan,
    #[default]
    Run,
    Pause,
    Abort,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutSpec {
    pub selector: Option<LabelSelector>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<LabelSelector>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    pub changes: Changes,
    pub pace: PaceSpec,
    pub drain: DrainSpec,
    pub windows: Vec<Window>,
    pub gates: Vec<GateSpec>,
    pub state: State,
    pub approved_plan: Option<String>,
}

impl Spec for RolloutSpec {
    const KIND: &'static str = "Rollout";
    const PLURAL: &'static str = "rollouts";
    type Status = RolloutStatus;
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    pub kubernetes: Option<KubernetesChange>,
    pub containerd: Option<Containerd>,
    pub os: Option<Os>,
    pub reboot: Option<RebootChange>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubernetesChange {
    pub version: VersionRequest,
    pub patch_disruption: Option<PatchDisruption>,
    /// Reset the node and join it again, even if it has that version.
    #[serde(default)]
    pub rejoin: bool,
    /// Leave the workers that can wait for one more minor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub passing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RebootChange {
    Always,
    IfRequired,
}

impl Changes {
    fn kind(&self, may_rejoin: bool) -> Result<JobKind> {
        let upkeep = self.os.map(|os| Upkeep {
            patch: Some(Patch { all_updates: os.updates == Updates::All, fixed: None }),
            no_reboot: os.reboot == OsReboot::Never,
            reboot_seconds: REBOOT_SECONDS,
            ..Upkeep::default()
        });
        Ok(match (&self.kubernetes, &self.containerd, upkeep, self.reboot) {
            (Some(KubernetesChange { rejoin: true, .. }), ..) if !may_rejoin => {
                return Err(Problem::blocked(
                    "a rejoin takes a bootstrap token, which the controller may not make",
                    "run `nodeagent controller install --allow-rejoin`",
                ));
            }
            (Some(KubernetesChange { version, rejoin, passing, patch_disruption }), None, upkeep, None) => {
                let strategy =
                    if *rejoin { Some(Strategy::Rejoin) } else { (!may_rejoin).then_some(Strategy::InPlace) };
                let goal = Goal { version: version.clone(), strategy, recreate_node: false, clean_network: *rejoin };
                let spares = *patch_disruption == Some(PatchDisruption::Restart) && !rejoin;
                let sparing = if spares { Sparing::InPatches } else { Sparing::Never };
                Upgrade {
                    again: *rejoin,
                    sparing,
                    is_passing: *passing,
                    upkeep: upkeep.unwrap_or_default(),
                    ..Upgrade::to(goal)
                }
                .into()
            }
            (None, Some(Containerd { version }), None, None) => PinRuntime { version: version.to_string() }.into(),
            (None, None, Some(upkeep), None) => Maintain { upkeep }.into(),
            (None, None, None, Some(when)) => Reboot {
                if_required: when == RebootChange::IfRequired,
                seconds: REBOOT_SECONDS,
                ignore_findings: Vec::new(),
            }
            .into(),
            _ => return Err(Problem::invalid("those changes do not go together", "make a Rollout for each")),
        })
    }
}

impl RolloutSpec {
    pub fn job(&self, may_rejoin: bool) -> Result<JobSpec> {
        Ok(JobSpec::new(self.changes.kind(may_rejoin)?, self.drain.options()))
    }

    pub fn selection(&self) -> Result<Selection> {
        let text = |given| selector(given).map(|it| it.to_string());
        match &self.selector {
            Some(given) => Ok(Selection::Rest {
                selector: text(given)?,
                except: self.except.iter().map(text).collect::<Result<_>>()?,
            }),
            None if self.nodes.is_empty() => Err(Problem::invalid("it names no nodes", "give selector or nodes")),
            None => Ok(Selection::Names(self.nodes.clone())),
        }
    }
}

impl Rollout {
    /// Of the engine's rollout. It follows from the resource, so no crash can lose the link between the two.
    pub fn id(&self) -> String {
        crate::digest(&json!(self.uid()))[..8].into()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It has not been planned yet.
    #[default]
    Pending,
    AwaitingApproval,
    /// For a window, the end of a freeze, a gate or its turn.
    Waiting,
    Running,
    Paused,
    /// Only nodes that could not go are left, and they are tried again.
    Deferred,
    /// Its plan is refused. That is looked at again, too.
    Blocked,
    /// It waits for a person.
    Failed,
    Succeeded,
    Aborted,
}

impl Phase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Aborted)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanSummary {
    pub digest: String,
    /// The kinds of work that its nodes get, in order, each with its first node.
    pub path: Vec<String>,
    pub drains: usize,
    /// At most: a patch reboots only where that turns out to be needed.
    pub reboots: usize,
    pub blockers: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub total: usize,
    pub done: usize,
    pub skipped: usize,
    pub active: usize,
    pub waiting: usize,
    pub deferred: usize,
    pub failed: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeProblem {
    pub node: String,
    pub message: String,
}

/// Its lists hold the first few; `nodeagent rollouts show ID` has all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    pub observed_generation: Option<i64>,
    pub conditions: Conditions,
    pub phase: Phase,
    /// Set once it has begun.
    pub id: Option<String>,
    pub plan: Option<PlanSummary>,
    pub counts: Counts,
    pub active: Vec<String>,
    pub deferred: Vec<NodeProblem>,
    pub failures: Vec<NodeProblem>,
}
