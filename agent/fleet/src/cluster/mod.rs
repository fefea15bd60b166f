//! The apiserver, and the Kubernetes objects that the rest of this crate works with.

pub mod absence;
pub(crate) mod admission;
mod client;
pub mod cordon;
mod credential_plugin;
mod events;
mod fence;
mod known_as;
mod kubeconfig;
pub mod lease;
pub mod marks;
mod memory;
mod namespace;
pub(crate) mod node_deletion;
pub mod nodes;
pub(crate) mod pods;
pub mod selector;
pub(crate) mod token;
mod tries;
pub mod watch;

pub use client::{Cluster, Object, refusal};
pub use fence::Fence;
pub use known_as::KnownAs;
pub(crate) use tries::is_denial;
