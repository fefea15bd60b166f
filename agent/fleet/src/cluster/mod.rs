//! The apiserver, and the Kubernetes objects that the rest of this crate works with.

pub mod absence;
mod client;
pub mod cordon;
mod credential_plugin;
mod events;
mod fence;
mod known_as;
mod kubeconfig;
pub(crate) mod lease;
pub(crate) mod marks;
mod namespace;
pub(crate) mod node_deletion;
pub mod nodes;
pub(crate) mod pods;
pub(crate) mod selector;
pub(crate) mod token;
pub(crate) mod watch;

pub use client::Cluster;
pub(crate) use client::{Object, is_denial, refusal};
pub(crate) use fence::Fence;
pub use known_as::KnownAs;
