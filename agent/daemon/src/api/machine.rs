//! Routes that look at the machine.

use std::{collections::BTreeMap, convert::Infallible, path::PathBuf, sync::Arc};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Path, Query, State},
    http::header::CONTENT_TYPE,
    response::IntoResponse,
};
use futures::StreamExt;
use nodeagent_host::{etcd, files, kubelet};
use nodeagent_proto::{
    Blueprint, Code, Context, Diagnosis, DoctorRequest, LogSource, Probe, ProbeResult, Problem, Repository, Result,
    Snapshot, Status, Unavailable, Unit, check_node_name,
};
use serde::Deserialize;

use super::{Access, Call, Reply};
use crate::Agent;

pub async fn status(State(agent): State<Arc<Agent>>) -> Json<Status> {
    Json(agent.status().await)
}

pub async fn doctor(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    Json(mut request): Json<DoctorRequest>,
) -> Reply<Json<Diagnosis>> {
    if let Some(join) = &mut request.join {
        // The node calls whatever endpoint is named, as it would for the join itself.
        call.caller.require(Access::Admin)?;
        join.discovery.check()?;
        join.node_name.as_deref().map_or(Ok(()), check_node_name)?;
        join.cri_socket = join.cri_socket.as_deref().map(crate::plans::socket_url).transpose()?;
    }
    let mut diagnosis = crate::diagnose(&agent.host, &request, agent.name().as_deref()).await;
    if request.join.is_none() && request.shell.is_empty() {
        agent.metrics.found(&diagnosis.findings);
    }
    if agent.is_running() {
        let reason = "one is running, and findings may be its doing".into();
        diagnosis.unchecked.push(Unavailable { part: "the operation".into(), reason });
    }
    Ok(Json(diagnosis))
}

pub async fn bundle(State(agent): State<Arc<Agent>>) -> Json<BTreeMap<String, String>> {
    Json(crate::bundle(&agent.host).await)
}

/// The runtime's own word on what runs: a pod's status in the cluster can be stale.
pub async fn running_containers(State(agent): State<Arc<Agent>>) -> Reply<Json<Vec<String>>> {
    let pods = agent.host.runtime.pods(&kubelet::cri_socket(&agent.host.paths)).await?;
    Ok(Json(pods.into_iter().flat_map(|pod| pod.running_containers).collect()))
}

#[derive(Deserialize)]
pub struct LogOptions {
    lines: Option<u32>,
    #[serde(default)]
    follow: bool,
    /// On RKE2 and k3s, the journal of their unit in place of the program's own file.
    #[serde(default)]
    journal: bool,
}

pub async fn logs(
    State(agent): State<Arc<Agent>>,
    Path(source): Path<LogSource>,
    Query(options): Query<LogOptions>,
) -> Reply<impl IntoResponse> {
    let (host, count) = (&agent.host, options.lines.unwrap_or(100));
    let lines = match source {
        LogSource::Kubelet if options.journal => host.services.logs(Unit::Kubelet, count, options.follow).await?,
        LogSource::Containerd if options.journal => host.services.logs(Unit::Containerd, count, options.follow).await?,
        _ => host.log_of(source, count, options.follow).await?,
    };
    let lines = lines
        .map(|line| Ok::<_, Infallible>(crate::scrub(&line) + "\n"))
        .take_until(agent.stopping.clone().cancelled_owned());
    Ok(([(CONTENT_TYPE, "text/plain; charset=utf-8")], Body::from_stream(lines)))
}

pub async fn probe(State(agent): State<Arc<Agent>>, Json(probe): Json<Probe>) -> Reply<Json<ProbeResult>> {
    Ok(Json(ProbeResult { reachable: agent.host.network.answers_echo(probe.address).await? }))
}

/// The name is only ever compared with what the directory lists, so it cannot lead out of it.
pub(super) fn stored_snapshot(agent: &Agent, name: &str) -> Result<PathBuf> {
    let stored = files::list(&agent.state.snapshots())?;
    stored.iter().find(|path| files::name_of(path) == name).cloned().ok_or_else(|| {
        let names: Vec<_> = stored.iter().map(|path| files::name_of(path)).collect();
        let remedy = if names.is_empty() {
            "take one with `nodeagent etcd snapshot`".into()
        } else {
            format!("it has {}", names.join(", "))
        };
        Problem::new(Code::NotFound, format!("this node has no snapshot {name:?}")).remedy(remedy)
    })
}

pub async fn verify_snapshot(State(agent): State<Arc<Agent>>, Path(name): Path<String>) -> Reply<Json<Snapshot>> {
    let path = stored_snapshot(&agent, &name)?;
    Ok(Json(files::blocking(move || etcd::verify(&path)).await?))
}

/// It changes nothing, but hands over every Secret of the cluster, so the audit keeps it among the changes.
pub async fn download_snapshot(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    Path(name): Path<String>,
) -> Reply<impl IntoResponse> {
    let file = tokio::fs::File::open(stored_snapshot(&agent, &name)?).await.context("opening the snapshot")?;
    call.record_change(&agent.audit, None, "accepted")?;
    Ok((
        [(CONTENT_TYPE, "application/octet-stream")],
        Body::from_stream(tokio_util::io::ReaderStream::with_capacity(file, 1 << 16)),
    ))
}

pub async fn repository(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
) -> Reply<Json<Repository>> {
    let repository = agent.host.packages.repository()?;
    Ok(Json(if call.caller.require(Access::Admin).is_ok() { repository } else { repository.reduced() }))
}

pub async fn blueprint(State(agent): State<Arc<Agent>>) -> Reply<Json<Blueprint>> {
    Ok(Json(agent.host.blueprint().await?))
}
