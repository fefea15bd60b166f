//! The same job on many nodes, paced so that the cluster keeps serving.
//!
//! A rollout is its [`RolloutMeta`] and its targets, kept in the cluster. It is previewed as [`Planned`], and run by a
//! [`RolloutRunner`], which one Lease elects. The runner starts each node's job when the limits allow, and counts the node
//! as unavailable until the gate has passed after it. It holds the cluster's disruption budget only while it has nodes
//! to start or in flight, so a rollout that waits for its window, or is paused, is in nobody's way.
//!
//! [`plan_start`], [`plan_take_over`] and [`plan_retry`] are apart, since only a person may decide to try a failure again.
//! [`plan`] picks among them as the same command, run again, should.
//!
//! An upgrade over several minors has a path. Its nodes go to one stop, and then all are planned again for the next.
//!
//! One that the controller drives for a resource is *unattended*: a worker that cannot go now is deferred while the
//! others go on, no node goes back to an older version, and its runner returns where a command's would wait.

mod aim;
mod control;
mod event;
mod freeze;
mod gate;
mod node_cache;
mod node_run;
mod object_gate;
mod order;
mod pace;
mod pacing;
mod path;
mod prestage;
mod preview;
mod request;
mod runner;
mod scheduler;
mod selection;
mod status;
mod store;
mod window;

pub use control::{
    CONTROLLER_LEASE, abort, driver, find, headers, is_within_reach, list, pause, stored, unpause, watch,
};
pub use event::{Event, Listener};
pub use freeze::{Calendar, Freeze};
pub use gate::{Check, Gate, Header as HttpHeader};
pub use object_gate::ObjectCheck;
pub use pace::{Amount, Canary, GroupLimit, Pace};
pub use preview::{Hold, Local, Planned};
pub use request::{
    Request, Resumption, WindDown, is_one_worker, plan, plan_for_resource, plan_retry, plan_start, plan_take_over,
    resume, wind_down,
};
pub use runner::RolloutRunner;
pub use selection::Selection;
pub use status::{NodePhase, Phase, Rollout, RolloutMeta, Target};
pub use window::Window;

/// For types that are stored as the text that people type.
macro_rules! stored_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}
stored_as_text!(Amount, Canary, GroupLimit, Window);
