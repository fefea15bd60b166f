//! The care of control planes: certificates and etcd. None of it needs an apiserver, since it may be what brings that back.
//!
//! So none of it is a job, with a record in the cluster. Each command looks at the agents, and does what is missing.

mod backup;
mod certificates;
mod defragment;
mod login;
mod members;
mod operate;
mod restore;
mod way_back;

pub use backup::{BackedUp, Backup};
pub use certificates::{Renewal, Renewed};
pub use defragment::Defragmentation;
pub use members::{ControlPlanes, Member};
pub use operate::{Event, Observer, Outline, operate, within_budget};
pub use restore::{Restoration, RestoreOptions, Restored};
