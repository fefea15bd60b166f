//! Wire types of the nodeagent API. Plans and events are stored too, so their JSON only ever grows.

mod audit;
mod blueprint;
mod etcd;
mod finding;
mod identity;
mod intent;
mod join;
mod log_source;
mod operation;
mod os;
mod plan;
mod problem;
pub mod quantity;
mod redact;
mod schema;
mod settings;
mod status;
mod text;
mod version;

pub use audit::{Audit, AuditChain, AuditEntry, AuditRecord, ChainState, Deed, DeedKind};
pub use blueprint::{Blueprint, Repository, Route, is_proxy_variable};
pub use etcd::{
    Etcd, EtcdMember, Losses, Objects, Restore, RestorePreview, RestoreProgress, RestoreStage, is_backup_name,
};
pub use finding::{Diagnosis, DoctorRequest, Finding, IntendedJoin, Severity, id};
pub use identity::{BackupKey, Grant, KeyRequest, Offer, PublicIdentity, Revocation, Revocations, Serial};
pub use intent::{
    Claim, Discovery, Intent, OperationRequest, Overrides, SecretFiles, ServiceAction, Side, Strategy, Unit, Upgrade,
};
pub use join::{JoinLine, Token};
pub use log_source::LogSource;
pub use operation::{Change, Event, Operation, Progress, State, StepProgress, StepState};
pub use os::{OsUpdates, PackageChange, PatchPreview, PatchSet, Patching, Rebooting, Undone, Update};
pub use plan::{Effect, PLAN_VERSION, Plan, Step};
pub use problem::{Code, Context, Problem, ProblemDocument, Result, Retry, causes};
pub use redact::{REDACTED, has_quotation, is_plain_value, redact, redact_flags, redact_quotation};
pub use settings::{Difference, Disruption, Drift, REBOOTING_KUBELET_SETTINGS, ReadBack, Registry, Settings, Wanted};
pub use status::*;
pub use text::{check_node_name, printable, without_bom};
pub use version::{Version, VersionRequest};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What an agent makes of its own program. No registry has this name.
pub const CONTROLLER_IMAGE: &str = "nodeagent.internal/controller:local";
pub const DEFAULT_PORT: u16 = 10280;
/// Only administrators can make a pipe with that prefix, so nobody can pose as the agent.
pub const LOCAL_SOCKET: &str =
    if cfg!(windows) { r"\\.\pipe\ProtectedPrefix\Administrators\nodeagent" } else { "/run/nodeagent.sock" };
