//! The one router behind both listeners.

mod access;
mod backup;
mod call;
mod control_plane;
mod identity;
mod image;
mod kept_backups;
mod limits;
mod machine;
mod openapi;
mod operations;
mod oversight;
mod problems;
mod restore;
mod route;
mod upkeep;
mod upload;

use std::{collections::BTreeMap, sync::Arc};

pub use access::{Access, Caller};
use axum::{Router, extract::DefaultBodyLimit, middleware::from_fn_with_state};
pub use call::Call;
pub use limits::{Gates, Pool};
use nodeagent_proto as proto;
pub use openapi::openapi;
use problems::Reply;
use route::Route;
use tower::ServiceBuilder;

use crate::Agent;

/// A route cannot exist without its role. Plans and operations also need the role of their intent.
pub fn routes() -> Vec<Route> {
    [machine_routes(), upkeep_routes(), control_plane_routes(), controller_routes(), operation_routes(), agent_routes()]
        .into_iter()
        .flatten()
        .collect()
}

fn machine_routes() -> Vec<Route> {
    use Access::{Admin, Operator, Status, Viewer};
    vec![
        Route::new("GET /v1/status", Status, machine::status)
            .named("get_status", "The machine's status")
            .gives::<proto::Status>(),
        Route::new("POST /v1/doctor", Viewer, machine::doctor)
            .named("diagnose", "What is wrong with the machine; checking a join takes the admin role")
            .takes::<proto::DoctorRequest>()
            .gives::<proto::Diagnosis>()
            .heavy(),
        Route::new("GET /v1/bundle", Operator, machine::bundle)
            .named("get_bundle", "Logs and settings by file name, without secrets")
            .gives::<BTreeMap<String, String>>()
            .heavy(),
        Route::new("GET /v1/containers", Viewer, machine::running_containers)
            .named("list_containers", "The ids of running containers")
            .gives::<Vec<String>>()
            .heavy(),
        Route::new("GET /v1/logs/{unit}", Operator, machine::logs)
            .named("get_logs", "A log, as far as it may leave the node")
            .with::<proto::LogSource>("path", "unit")
            .with::<u32>("query", "lines")
            .with::<bool>("query", "follow")
            .with::<bool>("query", "journal")
            .streams(),
        Route::new("POST /v1/probes", Operator, machine::probe)
            .named("probe", "Whether an address answers an ICMP echo from the node")
            .takes::<proto::Probe>()
            .gives::<proto::ProbeResult>()
            .streams(),
        Route::new("GET /v1/snapshots/{name}", Operator, machine::verify_snapshot)
            .named("verify_snapshot", "A kept etcd snapshot, verified")
            .with::<String>("path", "name")
            .gives::<proto::Snapshot>()
            .heavy(),
        Route::new("GET /v1/snapshots/{name}/backup", Operator, backup::download)
            .named("download_backup", "A kept snapshot and /etc/kubernetes, as a tar that is encrypted with age")
            .with::<String>("path", "name")
            .with::<String>("query", "sha256")
            .answers::<openapi::Bytes>(200, "application/octet-stream")
            .streams(),
        Route::new("GET /v1/snapshots/{name}/file", Admin, machine::download_snapshot)
            .named("download_snapshot", "A kept etcd snapshot's bytes")
            .with::<String>("path", "name")
            .answers::<openapi::Bytes>(200, "application/octet-stream")
            .streams(),
        Route::new("GET /v1/control-plane/files", Admin, control_plane::files)
            .named("get_control_plane_files", "A control plane's keys, kubeconfigs and static pods, in base64 by path")
            .gives::<BTreeMap<String, String>>()
            .heavy(),
        Route::new("GET /v1/repository", Operator, machine::repository)
            .named("get_repository", "The machine's Kubernetes repository, and its public key")
            .gives::<proto::Repository>(),
        Route::new("GET /v1/blueprint", Admin, machine::blueprint)
            .named("get_blueprint", "What a new node needs to be like this one, with its mirrors' passwords")
            .gives::<proto::Blueprint>()
            .heavy(),
    ]
}

fn upkeep_routes() -> Vec<Route> {
    use Access::{Admin, Operator, Viewer};
    vec![
        Route::new("GET /v1/os/updates", Viewer, upkeep::updates)
            .named("get_os_updates", "Pending updates by fresh lists, kernels, stale services, and why a reboot is due")
            .gives::<proto::OsUpdates>()
            .heavy(),
        Route::new("POST /v1/os/preview", Operator, upkeep::preview)
            .named("preview_patch", "What a patch would install and remove")
            .takes::<proto::Patching>()
            .gives::<proto::PatchPreview>()
            .heavy(),
        Route::new("POST /v1/settings/drift", Viewer, upkeep::drift)
            .named("get_drift", "What applying these settings would change; for an admin, the kubelet tries them too")
            .takes::<proto::Wanted>()
            .gives::<proto::Drift>()
            .heavy(),
        Route::new("POST /v1/settings/read-back", Admin, upkeep::read_back)
            .named("read_settings_back", "Each setting that was applied and is not in effect")
            .takes::<proto::ReadBack>()
            .gives::<Vec<String>>()
            .heavy(),
    ]
}

fn control_plane_routes() -> Vec<Route> {
    use Access::{Admin, Viewer};
    vec![
        Route::new("GET /v1/control-plane/shared", Admin, control_plane::shared)
            .named("get_shared_files", "The keys and files that a new control plane needs, in base64 by path")
            .with::<bool>("query", "names_only")
            .gives::<proto::SecretFiles>()
            .heavy(),
        Route::new("GET /v1/control-plane/kubeconfig", Admin, control_plane::kubeconfig)
            .named("get_admin_kubeconfig", "A control plane's admin.conf")
            .gives::<String>(),
        Route::new("GET /v1/etcd", Viewer, control_plane::etcd)
            .named("get_etcd", "etcd's members, sizes and alarms, with or without a quorum")
            .gives::<proto::Etcd>()
            .heavy(),
        Route::new("PUT /v1/etcd/sent/{sha256}", Admin, restore::receive)
            .named("send_snapshot", "Keep a snapshot for a restore, and say what that would lose")
            .with::<String>("path", "sha256")
            .with::<u64>("query", "bytes")
            .takes_bytes()
            .gives::<proto::RestorePreview>()
            .heavy()
            .changes(),
        Route::new("DELETE /v1/etcd/sent/{sha256}", Admin, restore::discard)
            .named("discard_snapshot", "Delete that snapshot, and data that was prepared from it and never used")
            .with::<String>("path", "sha256")
            .changes(),
    ]
}

fn controller_routes() -> Vec<Route> {
    use Access::Operator;
    let placed = |route: Route| {
        ["cluster", "series", "name"].into_iter().fold(route, |route, part| route.with::<String>("path", part))
    };
    vec![
        Route::new("PUT /v1/controller-image", Operator, image::import)
            .named("import_controller_image", "Give containerd an image of the agent's own program, unless it has that")
            .gives::<proto::Upload>()
            .heavy()
            .changes(),
        Route::new("DELETE /v1/controller-image", Operator, image::remove)
            .named("remove_controller_image", "Remove that image")
            .changes(),
        Route::new("GET /v1/backups", Operator, kept_backups::list)
            .named("list_kept_backups", "The places of the encrypted backups that this node keeps")
            .gives::<Vec<String>>(),
        placed(Route::new("PUT /v1/backups/{cluster}/{series}/{name}", Operator, kept_backups::receive))
            .named("keep_backup", "Keep an encrypted backup of this size and checksum")
            .with::<String>("query", "sha256")
            .with::<u64>("query", "bytes")
            .takes_bytes()
            .gives::<proto::Upload>()
            .heavy()
            .changes(),
        placed(Route::new("GET /v1/backups/{cluster}/{series}/{name}", Operator, kept_backups::send))
            .named("get_kept_backup", "Its bytes")
            .answers::<openapi::Bytes>(200, "application/octet-stream")
            .streams(),
        placed(Route::new("DELETE /v1/backups/{cluster}/{series}/{name}", Operator, kept_backups::delete))
            .named("delete_kept_backup", "Delete it")
            .changes(),
    ]
}

fn operation_routes() -> Vec<Route> {
    use Access::{Operator, Viewer};
    vec![
        Route::new("POST /v1/plans", Operator, operations::plan)
            .named("plan", "What a request would do; needs its intent's role, and changes nothing")
            .takes::<proto::OperationRequest>()
            .gives::<proto::Plan>()
            .heavy(),
        Route::new("PUT /v1/claim", Operator, operations::claim)
            .named("claim", "Refuse requests with an older epoch of this rollout from now on")
            .takes::<proto::Claim>()
            .gives::<proto::Claim>()
            .changes(),
        Route::new("POST /v1/operations", Operator, operations::submit)
            .named("submit_operation", "Start an operation; needs its intent's role")
            .with::<String>("header", "Idempotency-Key")
            .takes::<proto::OperationRequest>()
            .answers::<proto::Operation>(202, "application/json")
            .changes(),
        Route::new("GET /v1/operations", Viewer, operations::list)
            .named("list_operations", "Operations, newest first, or the one with this idempotency key")
            .with::<u32>("query", "limit")
            .with::<String>("query", "key")
            .gives::<Vec<proto::Operation>>()
            .heavy(),
        Route::new("GET /v1/operations/{id}", Viewer, operations::show)
            .named("get_operation", "One operation")
            .with::<String>("path", "id")
            .gives::<proto::Operation>(),
        Route::new("GET /v1/operations/{id}/events", Viewer, operations::events)
            .named("stream_events", "Server-sent events, each an Event, until the operation ends or parks")
            .with::<String>("path", "id")
            .with::<u32>("header", "Last-Event-ID")
            .answers::<openapi::StreamedEvent>(200, "text/event-stream")
            .streams(),
        Route::new("POST /v1/operations/{id}/resume", Operator, operations::resume)
            .named("resume_operation", "Carry on with a parked operation; needs its intent's role")
            .with::<String>("path", "id")
            .gives::<proto::Operation>()
            .changes(),
        Route::new("POST /v1/operations/{id}/cancel", Operator, operations::cancel)
            .named("cancel_operation", "Stop an operation after its current step; needs its intent's role")
            .with::<String>("path", "id")
            .gives::<proto::Operation>()
            .changes(),
    ]
}

fn agent_routes() -> Vec<Route> {
    use Access::{Admin, Operator, Viewer};
    vec![
        Route::new("GET /v1/identity", Viewer, identity::show)
            .named("get_identity", "The agent's certificate, roots and revocations")
            .gives::<proto::PublicIdentity>(),
        Route::new("POST /v1/identity/key", Admin, identity::request_key)
            .named("request_key", "A signing request for a new key, the same until it is granted a certificate")
            .gives::<proto::KeyRequest>()
            .changes(),
        Route::new("PUT /v1/identity", Admin, identity::grant)
            .named("grant_identity", "Replace the agent's roots, and perhaps its certificate")
            .takes::<proto::Grant>()
            .gives::<proto::PublicIdentity>()
            .changes(),
        Route::new("POST /v1/revocations", Admin, identity::revoke)
            .named("revoke", "Refuse these certificates from now on, on open connections too")
            .takes::<proto::Revocations>()
            .gives::<proto::Revocations>()
            .changes(),
        Route::new("GET /v1/backup-key", Viewer, backup::show_key)
            .named("get_backup_key", "The public key that backups are encrypted to")
            .gives::<proto::BackupKey>(),
        Route::new("PUT /v1/backup-key", Admin, backup::set_key)
            .named("set_backup_key", "Encrypt backups to this public key from now on")
            .takes::<proto::BackupKey>()
            .gives::<proto::BackupKey>()
            .changes(),
        Route::new("PUT /v1/agent/{sha256}", Admin, upload::receive)
            .named("upload_agent", "Keep a program with this checksum, for a self-update")
            .with::<String>("path", "sha256")
            .takes_bytes()
            .gives::<proto::Upload>()
            .heavy()
            .changes(),
        Route::new("GET /v1/audit", Viewer, oversight::audit)
            .named("get_audit", "The newest changes and denials, and the verdict on the whole log")
            .with::<u32>("query", "limit")
            .with::<jiff::Timestamp>("query", "since")
            .with::<proto::DeedKind>("query", "deed")
            .gives::<proto::Audit>()
            .heavy(),
        Route::new("POST /v1/audit/deeds", Operator, oversight::record_deed)
            .named("record_deed", "Put what the caller has done without an agent, such as a cordon, into the audit")
            .takes::<proto::Deed>()
            .gives::<proto::Deed>()
            .changes(),
        Route::new("GET /v1/openapi.json", Viewer, oversight::describe)
            .named("get_openapi", "This document")
            .gives::<BTreeMap<String, serde_json::Value>>(),
        Route::new("GET /metrics", Viewer, oversight::metrics).named("get_metrics", "Prometheus metrics"),
        Route::new("GET /healthz", Viewer, oversight::alive).named("get_health", "Whether the agent answers"),
        Route::new("GET /readyz", Viewer, oversight::ready)
            .named("get_readiness", "Whether its journal and audit log can be used; 503 if not"),
    ]
}

/// Expects each request to carry an `Arc<Caller>` extension, which the listener sets.
pub fn router(agent: Arc<Agent>) -> Router {
    let guarded =
        routes().into_iter().fold(Router::new(), |router, route| router.route(route.path, route.guarded(&agent)));
    let around = ServiceBuilder::new()
        .layer(from_fn_with_state(agent.clone(), call::attend))
        .layer(from_fn_with_state(agent.clone(), limits::pace))
        .layer(DefaultBodyLimit::disable());
    guarded.layer(around).with_state(agent)
}
