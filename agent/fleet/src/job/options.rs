//! What a job is told besides its kind.

use nodeagent_proto::{Problem, Result, Version, VersionRequest};
use serde::{Deserialize, Serialize};

use crate::{drain, etcd::shelf::Shelf};

const A_DAY: u64 = 24 * 3600;

/// How carefully a node is taken out and put back.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DisruptionOptions {
    pub drain: drain::Options,
    pub verify_seconds: u64,
    pub no_probe: bool,
}

impl DisruptionOptions {
    /// As a job uses them: it leaves DaemonSets' pods in place, and no others.
    pub(crate) fn checked(&self) -> Result<Self> {
        if self.drain.pod_selector.is_some() {
            return Err(Problem::invalid(
                "--pod-selector would leave pods on a node that is taken down",
                "leave it out",
            ));
        }
        Ok(Self {
            drain: drain::Options { ignore_daemonsets: true, ..self.drain.clone() },
            verify_seconds: self.verify_seconds.min(A_DAY),
            no_probe: self.no_probe,
        })
    }
}

/// What belongs to the driver, and so is not stored.
#[derive(Clone, Debug, Default)]
pub struct PlanContext {
    /// Where a control plane's backup is copied to.
    pub backups: Option<Shelf>,
    /// How long load balancers get to let go of the node. By default that depends on whether the cluster has any.
    pub balancer_seconds: Option<u64>,
    pub rollout: Option<RolloutContext>,
}

impl PlanContext {
    pub(super) fn later_versions(&self) -> Vec<VersionRequest> {
        self.rollout.iter().flat_map(|rollout| &rollout.later_versions).map(|version| (*version).into()).collect()
    }
}

/// What a rollout tells its jobs. It paces them itself, and takes one etcd snapshot for all its workers.
#[derive(Clone, Debug, Default)]
pub struct RolloutContext {
    pub id: String,
    /// The version that the control planes will have by this node's turn.
    pub apiserver: Option<Version>,
    /// What the node takes after this job, for a preview.
    pub later_versions: Vec<Version>,
    /// Its first preview is behind it.
    pub is_under_way: bool,
    /// The node is only to be prepared. What the gate goes by is counted at its turn.
    pub is_ahead_of_its_turn: bool,
}
