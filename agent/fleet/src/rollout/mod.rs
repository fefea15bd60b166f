//! The same job on many nodes, paced so that the cluster keeps serving.
//!
//! A rollout is a header and its frozen targets, kept in the cluster. One Lease elects its driver, which starts each
//! node's job when the limits allow, and counts the node as unavailable until the gate has passed after it.

mod ahead;
mod drive;
mod gate;
mod order;
mod pace;
mod schedule;
mod sights;
mod state;
mod steer;
mod store;
mod survey;
mod turn;
mod window;
mod work;
mod workloads;

pub use ahead::has_prepared;
pub use drive::{Drive, Notice};
pub use gate::{Check, Gate, Header as HttpHeader};
pub use pace::{Amount, Canary, GroupLimit, Pace};
pub use state::{Header, Phase, Rollout, Stage, Target};
pub use steer::{abort, check_is_left_alone, driver, find, is_within_reach, list, pause, unpause, watch};
pub use survey::{Local, Planned, Request, Selection, plan, plan_resume, plan_wind_down};
pub use window::Window;
pub use work::Work;

/// One for the whole cluster, so that two rollouts never add up to more than either's limit.
const LEASE: &str = "rollout";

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
