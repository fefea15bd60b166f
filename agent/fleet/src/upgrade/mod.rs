//! Upgrading one worker, and rolling it back.
//!
//! A [`Job`] is planned without changing anything. Running it stores its plan and events in the node's record, so
//! that the same command, from any machine, finds the job again and finishes it.

mod care;
mod driver;
mod earlier;
mod plan;
mod record;
mod rollback;
mod steps;
mod token;
mod versions;

pub use driver::{Driver, Job, Report, Session};
use nodeagent_proto::{Strategy, VersionRequest};
pub use plan::plan_upgrade;
pub use record::Record;
pub use rollback::plan_rollback;
use serde::{Deserialize, Serialize};
pub use steps::{STEP_NAMES, can_read};

use crate::drain;

/// What makes two upgrade commands the same job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Goal {
    pub version: VersionRequest,
    /// `None` picks by the size of the hop.
    pub strategy: Option<Strategy>,
    pub recreate_node: bool,
    pub clean_network: bool,
}

/// How carefully a node is taken out and put back.
#[derive(Clone, Debug)]
pub struct Care {
    pub drain: drain::Options,
    pub verify_seconds: u64,
    pub no_probe: bool,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub goal: Goal,
    pub care: Care,
    pub no_snapshot: bool,
    pub no_rollback: bool,
    pub cluster_kubelet_config: bool,
    /// Go through with it even if the node is healthy at that version.
    pub again: bool,
    /// Ids of findings that are not to block it.
    pub ignore_findings: Vec<String>,
}

impl std::fmt::Display for Goal {
    /// As flags of `nodeagent upgrade`.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "--to {} --strategy {}",
            self.version,
            self.strategy.map_or("auto".into(), |strategy| strategy.to_string())
        )?;
        let flags = [(self.recreate_node, " --recreate-node"), (self.clean_network, " --clean-network")];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, flag)| f.write_str(flag))
    }
}
