//! The API, and host operations as plans over `nodeagent-host`.

mod agent;
mod api;
mod audit;
mod config;
mod doctor;
mod drift;
mod install;
#[cfg_attr(unix, path = "install_paths/linux.rs")]
#[cfg_attr(windows, path = "install_paths/windows.rs")]
mod install_paths;
mod kubelet_base;
mod metrics;
mod migration;
mod patching;
mod plans;
mod recovery;
mod server;
mod state;
mod status;
mod steps;
mod trust;
mod uninstall;
mod update;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use agent::Agent;
pub use api::{Access, Caller, openapi, router, routes};
pub use audit::AuditLog;
pub use config::{Config, Limits};
pub use doctor::{bundle, diagnose, scrub};
pub use install::{BINARY, Installation};
#[cfg(windows)]
pub use nodeagent_host::windows::wrapper::run as run_kubelet;
pub use nodeagent_host::{
    Host,
    etcd::verify as verify_snapshot,
    os::{hostname, is_admin},
    runtime::image,
    services::GUARD_COMMAND,
    windows::kubelet::WRAPPER_COMMAND,
};
pub use server::{as_guard, listen_locally, listen_with_tls, serve};
pub use state::RestorePoint;
pub use steps::{Machine, STEP_NAMES, can_read};
pub use uninstall::Removal;
pub use update::{Guard, Order};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
