//! Keeping the cluster's encrypted backups on this node, for a cluster that has no other place for them.

use std::{path::PathBuf, sync::Arc};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Path, Query, State},
    http::header::CONTENT_TYPE,
    response::IntoResponse,
};
use nodeagent_host::files;
use nodeagent_proto::{Code, Context, Problem, Result, Unit, Upload, is_backup_name};
use serde::Deserialize;

use super::{Call, Reply, upload};
use crate::{Agent, doctor::eviction_percent};

/// A cluster's directory, a series in it, and a file.
type Place = Path<(String, String, String)>;

fn file_at(agent: &Agent, Path((cluster, series, name)): Place) -> Result<PathBuf> {
    let is_plain = |dir: &str| {
        (1..=64).contains(&dir.len())
            && !dir.starts_with('.')
            && dir.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
    };
    if !is_plain(&cluster) || !is_plain(&series) || !is_backup_name(&name) {
        return Err(Problem::invalid("that is not the place of a backup", "give CLUSTER/SERIES/TIME-ID-NODE.tar.age"));
    }
    Ok(agent.state.kept_backups().join(cluster).join(series).join(name))
}

pub async fn list(State(agent): State<Arc<Agent>>) -> Reply<Json<Vec<String>>> {
    let mut found = Vec::new();
    for cluster in files::list(&agent.state.kept_backups())? {
        for series in files::list(&cluster)? {
            let names = files::list(&series)?.into_iter().map(|file| files::name_of(&file));
            let place = |name| format!("{}/{}/{name}", files::name_of(&cluster), files::name_of(&series));
            found.extend(names.filter(|name| is_backup_name(name)).map(place));
        }
    }
    Ok(Json(found))
}

#[derive(Deserialize)]
pub struct Announced {
    sha256: String,
    bytes: u64,
}

/// Backups must never be what makes the kubelet evict pods, so they leave twice its threshold free.
async fn check_has_room(agent: &Agent, bytes: u64) -> Result<()> {
    let (paths, dir) = (&agent.host.paths, agent.state.kept_backups());
    let config = async { agent.host.launch(Unit::Kubelet).await?.kubelet_config(paths) }.await.unwrap_or_default();
    let reserve = (files::disk_space(&dir)?.0 / 50 * eviction_percent(&config)).max(256 << 20);
    files::check_space(&[(dir, bytes.saturating_add(reserve))])
        .map_err(|problem| problem.remedy("free space there, keep fewer backups, or keep them in a bucket"))
}

pub async fn receive(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    place: Place,
    Query(announced): Query<Announced>,
    body: Body,
) -> Reply<Json<Upload>> {
    let file = file_at(&agent, place)?;
    check_has_room(&agent, announced.bytes).await?;
    call.record_change(&agent.audit, None, "accepted")?;
    // Apart, where the next upload clears away what a cut has left.
    let arrived = agent.host.paths.agent_state().join("arriving").join(files::name_of(&file));
    let upload = upload::keep(&agent, body, &arrived, &announced.sha256, announced.bytes).await?;
    files::make_dir(&file.with_file_name(""), 0o700).and_then(|()| files::rename(&arrived, &file))?;
    Ok(Json(upload))
}

pub async fn send(State(agent): State<Arc<Agent>>, place: Place) -> Reply<impl IntoResponse> {
    let path = file_at(&agent, place)?;
    if !path.exists() {
        return Err(Problem::new(Code::NotFound, "this node does not keep that backup").into());
    }
    let file = tokio::fs::File::open(path).await.context("opening the backup")?;
    let chunks = tokio_util::io::ReaderStream::with_capacity(file, 1 << 16);
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(chunks)))
}

pub async fn delete(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    place: Place,
) -> Reply<&'static str> {
    let file = file_at(&agent, place)?;
    if file.exists() {
        call.record_change(&agent.audit, None, "accepted")?;
        files::remove(&file)?;
    }
    Ok("ok\n")
}
