//! The controller: it keeps a cluster as its `MaintenancePolicy` declares, and runs the `Rollout`s that the policy or any
//! orchestrator makes. It drives the same rollouts as the command line, through `nodeagent-fleet`.
//!
//! The leader goes round one loop. [`Controller::reconcile`] reads the resources, lets the policy make and end Rollouts,
//! and writes every status. Then it does one piece of disruptive work, and keeps reconciling meanwhile. Looking at the
//! agents, backups, the Nodes' conditions and the webhook go on beside that.
//!
//! It may die at any moment. Whatever must outlast it is in the cluster: a rollout's progress and failures in the
//! engine's own store, and a repair's last try on its Node. All that is in memory can be found out again.

mod backups;
mod certificates;
mod conditions;
mod controller;
mod driver;
mod homes;
pub mod install;
mod leader;
mod metrics;
mod nodes;
mod policy;
mod process;
mod reconcile;
mod repair;
mod resources;
mod rollout_status;
mod settings;
mod survey;
pub mod uninstall;
mod view;
mod webhook;

pub use controller::{Clock, Controller};
pub use process::{Options, run};
pub use resources::active_freeze;
pub use settings::Settings;
use sha2::{Digest, Sha256};

/// Short, and the same in every release.
fn digest(value: &serde_json::Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..8])
}
