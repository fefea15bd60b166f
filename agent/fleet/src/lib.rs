//! The cluster side of nodeagent. It reaches a node only through `nodeagent-client`, and keeps its state in the
//! cluster, so it needs no server of its own.
//!
//! A [`job`] is one node's work, and a [`rollout`] paces the same job over many nodes. Both are planned without changing
//! anything, and both report what happens as typed events: nothing here prints.

pub mod adopt;
mod agents;
pub mod cluster;
pub mod control_planes;
pub mod daemonsets;
pub mod deeds;
pub mod describe;
pub mod diagnose;
pub mod drain;
pub mod edit;
pub mod etcd;
mod fan_out;
pub mod inventory;
pub mod job;
mod liveness;
pub mod machines;
pub mod operations;
pub mod removal;
pub mod report;
pub mod rollout;
pub mod scheduling;
pub mod self_update;
pub mod settings;
pub mod skew;
pub mod trust;
mod windows;

pub use agents::Agents;
pub use cluster::Cluster;
pub use fan_out::{Mirror, ask_each, ask_each_sparingly, for_each};

/// Holds node records, rollouts, Leases and probe pods.
pub const NAMESPACE: &str = "nodeagent-system";
/// Apart from [`NAMESPACE`], where whoever may start a pod could mount the controller's identity.
pub const CONTROLLER_NAMESPACE: &str = "nodeagent-controller";

pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Lower-case letters and digits, which suit Kubernetes names and bootstrap tokens alike.
fn random_name(length: usize) -> String {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";
    (0..length).map(|_| char::from(ALPHABET[rand::random_range(..ALPHABET.len())])).collect()
}
