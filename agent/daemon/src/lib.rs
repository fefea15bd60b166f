//! The API, and host operations as plans over `nodeagent-host`.

mod agent;
mod api;
mod config;
mod doctor;
mod install;
mod plans;
mod recovery;
mod server;
mod state;
mod steps;

pub use agent::Agent;
pub use api::{Access, Caller, router, routes};
pub use config::Config;
pub use doctor::{bundle, diagnose, scrub};
pub use install::Installation;
pub use nodeagent_host::{Host, etcd::verify as verify_snapshot};
pub use server::{listen_locally, listen_with_tls, serve};
pub use state::RestorePoint;
pub use steps::{Machine, STEP_NAMES, can_read};
