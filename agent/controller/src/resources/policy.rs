//! `MaintenancePolicy`: standing intent. A section that is left out is off.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use nodeagent_fleet::rollout::{Freeze, Window};
use nodeagent_proto::VersionRequest;
use serde::{Deserialize, Serialize};

use super::{Conditions, Containerd, DrainSpec, Duration, GateSpec, Os, PaceSpec, Resource, Spec};

pub type Policy = Resource<PolicySpec>;

/// Its value is the id of the restore that a person has acknowledged.
pub const RESTORED: &str = "nodeagent.internal/restored";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicySpec {
    pub kubernetes: Option<Kubernetes>,
    pub containerd: Option<Containerd>,
    pub os: Option<Os>,
    pub certificates: Option<Certificates>,
    pub etcd: Option<Etcd>,
    pub repair: Option<Repair>,
    pub approval: Approval,
    pub windows: Vec<Window>,
    pub freezes: Vec<Freeze>,
    pub pace: PaceSpec,
    pub drain: DrainSpec,
    pub pools: Vec<Pool>,
    pub gates: Vec<GateSpec>,
    pub suspend: bool,
}

impl Spec for PolicySpec {
    const KIND: &'static str = "MaintenancePolicy";
    const PLURAL: &'static str = "maintenancepolicies";
    type Status = PolicyStatus;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PatchDisruption {
    Drain,
    /// Of the kubelet, under running pods.
    Restart,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Kubernetes {
    pub version: VersionRequest,
    pub patch_disruption: Option<PatchDisruption>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Certificates {
    pub renew_before: Duration,
}

impl Default for Certificates {
    fn default() -> Self {
        Self { renew_before: Duration(SignedDuration::from_hours(720)) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Etcd {
    pub backup_every: Duration,
    pub keep: usize,
}

impl Default for Etcd {
    fn default() -> Self {
        Self { backup_every: Duration(SignedDuration::from_hours(12)), keep: 14 }
    }
}

/// In rising order of disruption.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Remedy {
    Fix,
    Reboot,
    Rejoin,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Repair {
    pub after: Duration,
    pub up_to: Remedy,
    pub max_unhealthy: IntOrString,
    pub cool_down: Duration,
}

impl Default for Repair {
    fn default() -> Self {
        Self {
            after: Duration(SignedDuration::from_mins(5)),
            up_to: Remedy::Fix,
            max_unhealthy: IntOrString::String("20%".into()),
            cool_down: Duration(SignedDuration::from_mins(30)),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Consent {
    #[default]
    Automatic,
    Manual,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Approval {
    pub minor: Consent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    pub selector: LabelSelector,
    #[serde(default)]
    pub pace: PaceSpec,
    /// With none, the policy's.
    #[serde(default)]
    pub windows: Vec<Window>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeCounts {
    pub total: usize,
    pub current: usize,
    pub outdated: usize,
    pub failed: usize,
    /// Whose agent does not answer, or that have none.
    pub unreachable: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyStatus {
    pub observed_generation: Option<i64>,
    pub conditions: Conditions,
    pub nodes: NodeCounts,
    pub active_rollout: Option<String>,
    /// None while it is open.
    pub next_window: Option<Timestamp>,
    pub last_backup: Option<Timestamp>,
    pub earliest_certificate_expiry: Option<Timestamp>,
}
