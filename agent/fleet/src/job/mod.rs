//! One node's work: an upgrade, a rollback, a reboot, an add, a removal.
//!
//! # The life of a job
//!
//! 1. [`plan`] looks for what an earlier command left, and resumes that or asks the job's [`Kind`] for its own steps.
//!    It changes nothing.
//! 2. The envelope puts around those steps what every job needs: try the probe, mark, cordon, wait for load balancers,
//!    drain, wait for volumes, *the job's own steps*, verify, return.
//! 3. [`Job::begin`] takes the node's Lease and the cluster's disruption budget, and stores the [`Record`].
//! 4. [`Session::run`] runs the steps, and records each start and end. So the same command, from any machine, finds the
//!    job again and finishes it.
//!
//! Others may act between any two steps. A Node that was deleted is made whole from the record, a record that was
//! deleted is made up from the Node's marks and the agent's journal, and the record of another machine is dropped.
//!
//! # A step
//!
//! A step is an [`Action`](nodeagent_engine::Action) on a [`JobContext`]. It may be cut off anywhere and run again, so it
//! looks first and does only what is missing. Its fields are stored with the plan.
//!
//! ```
//! use std::time::Duration;
//!
//! use nodeagent_engine::{Action, Notes, StepResult};
//! use nodeagent_fleet::job::{Impact, JobContext, Steps};
//! use nodeagent_proto::Effect;
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! struct AwaitUptime {
//!     seconds: u64,
//! }
//!
//! impl Action for AwaitUptime {
//!     type Context = JobContext;
//!     const NAME: &'static str = "await-uptime";
//!
//!     fn summary(&self) -> String {
//!         format!("Wait until the node has been up for {} s", self.seconds)
//!     }
//!
//!     fn effect(&self) -> Effect {
//!         Effect::None
//!     }
//!
//!     fn deadline(&self) -> Duration {
//!         Duration::from_secs(self.seconds + 600)
//!     }
//!
//!     // A second run is safe: it goes by the node's uptime, and not by how long it has waited.
//!     async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
//!         while context.host(notes).await?.system.uptime_seconds < self.seconds {
//!             notes.say("it has only just booted");
//!             tokio::time::sleep(Duration::from_secs(1)).await;
//!         }
//!         Ok(serde_json::Value::Null)
//!     }
//! }
//!
//! let mut steps = Steps::new(Impact::Drains);
//! steps.then(AwaitUptime { seconds: 60 });
//! ```

mod budget;
mod context;
mod cover;
mod draft;
mod envelope;
mod family;
mod host_facts;
mod kind;
mod lost;
mod mark;
mod migration;
mod options;
pub mod plans;
mod prestage;
mod record;
mod report;
mod resume;
mod run;
mod spec;
mod spent;
mod steps;
mod store;
mod unfinished;
mod workloads;

pub(crate) use budget::Budget;
pub use context::JobContext;
pub use draft::Draft;
pub use envelope::{Impact, Steps};
pub use family::Family;
pub use host_facts::HostFacts;
pub use kind::Kind;
pub(crate) use lost::{check_none_is_lost, check_none_is_lost_beside};
pub use options::{DisruptionOptions, PlanContext, RolloutContext};
pub use plans::JobKind;
pub use record::{DRAIN, Facts, Record};
pub use report::{Outcome, Report};
pub use resume::plan;
pub use run::{Job, Session};
pub use spec::JobSpec;
pub(crate) use spent::spend;
pub use spent::{Activity, Spent};
pub use steps::{STEP_NAMES, can_read};
pub(crate) use steps::{
    node::{Cordon, Uncordon},
    under_pods::Mark,
};
pub use store::{Observer, load, parse as parse_record};
pub(crate) use store::{forget, forget_if_ended_cleanly, load_if_listed, object_name};
pub use unfinished::abandoned;
pub(crate) use unfinished::check_has_no_job;
pub(crate) use workloads::{Workload, first_short};
