//! The little that the controller must know of every Node.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use kube::ResourceExt;
use nodeagent_fleet::{
    cluster::{
        marks,
        nodes::{CONTROL_PLANE, Node, Summary},
    },
    inventory::Remembered,
};
use nodeagent_proto::Version;
use serde::{Deserialize, Serialize};

use crate::resources::{Remedy, Why, why};

pub const REPAIR_NOTE: &str = "nodeagent/repair";
pub const PLANNED: &str = "MaintenancePlanned";
pub const IN_PROGRESS: &str = "MaintenanceInProgress";
pub const DRAINING: &str = "DrainInProgress";
pub const DRAINED: &str = "Drained";
pub const PROBLEM: &str = "NodeagentProblem";
pub const CONDITIONS: [&str; 5] = [PLANNED, IN_PROGRESS, DRAINING, DRAINED, PROBLEM];

/// A node's last repair. It is written beforehand, so that the cool-down outlasts the controller.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepairNote {
    pub version: u32,
    pub remedy: Remedy,
    pub at: Timestamp,
    /// Since the node was last well for a day.
    pub tries: u32,
    /// It has been seen well since.
    pub has_helped: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub address: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub is_ready: bool,
    pub is_cordoned: bool,
    /// A job has it, or has left it.
    pub is_marked: bool,
    /// Someone has said that it is out on purpose.
    pub is_taken_out: bool,
    pub is_control_plane: bool,
    /// By more than the control plane's own taint.
    pub is_tainted: bool,
    pub version: Option<Version>,
    pub containerd: Option<Version>,
    /// Ours that are true.
    pub conditions: BTreeMap<String, Why>,
    pub repair: Option<RepairNote>,
}

pub type Nodes = BTreeMap<String, Arc<NodeView>>;

impl NodeView {
    pub fn of(node: &Node) -> Self {
        let summary = Summary::of(node);
        let all = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let ours = all.filter(|it| it.status == "True" && CONDITIONS.contains(&&*it.type_));
        let text = |text: &Option<String>| text.clone().unwrap_or_default();
        Self {
            is_ready: summary.ready,
            is_cordoned: summary.cordoned,
            is_marked: marks::has(node),
            is_taken_out: summary.absence.is_some(),
            is_control_plane: summary.is_control_plane(),
            is_tainted: summary
                .taints
                .iter()
                .any(|it| !it.starts_with(CONTROL_PLANE) && !it.ends_with(":PreferNoSchedule")),
            version: summary.kubelet_version,
            containerd: summary.runtime.strip_prefix("containerd://").and_then(Version::within),
            conditions: ours.map(|it| (it.type_.clone(), why(&text(&it.reason), text(&it.message)))).collect(),
            repair: node.annotations().get(REPAIR_NOTE).and_then(|note| serde_json::from_str(note).ok()),
            name: summary.name,
            address: summary.address,
            labels: summary.labels,
        }
    }

    pub fn remembered(&self) -> Remembered {
        Remembered { name: self.name.clone(), address: self.address.clone(), labels: self.labels.clone() }
    }
}
