//! The steps of jobs, as their driver sees them.

pub mod backup;
pub mod baseline;
pub mod create_node;
pub mod daemon_pods;
pub mod delete_node;
pub mod host;
pub mod node;
pub mod on_host;
pub mod operate;
pub mod probe;
pub mod read_back;
pub mod recreate_node;
pub mod refresh;
pub mod runs;
pub mod static_pods;
pub mod token;
pub mod under_pods;
pub mod verify;

use std::time::Duration;

use nodeagent_engine::{StepResult, actions};

use super::context::JobContext;

actions!(JobContext:
    backup::CopyBackup,
    baseline::Baseline,
    create_node::CreateNode,
    delete_node::DeleteNode,
    host::Prepare,
    host::Replace,
    host::RestoreHost,
    host::Snapshot,
    node::Cordon,
    node::Drain,
    node::Uncordon,
    operate::Operate,
    read_back::ReadBack,
    recreate_node::RecreateNode,
    refresh::Refresh,
    token::DeleteToken,
    token::MintToken,
    under_pods::CheckPods,
    under_pods::Mark,
    under_pods::Unmark,
    verify::Verify,
);

/// For a step that only calls the apiserver. It is longer than any wait for an outage, which interrupts a job
/// where a missed deadline would fail it.
const CALLS: Duration = Duration::from_secs(20 * 60);
/// For a host operation, whose own steps have the real deadlines.
const HOST_DEADLINE: Duration = Duration::from_secs(4 * 3600);
const DONE: StepResult = Ok(serde_json::Value::Null);
