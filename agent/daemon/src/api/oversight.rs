//! Routes about the agent itself: audit, metrics, health, and its own description.

use std::sync::{Arc, LazyLock};

use axum::{
    Extension, Json,
    extract::{Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use nodeagent_host::files;
use nodeagent_proto::{Audit, AuditRecord, Deed, DeedKind, Problem, check_node_name};
use serde::Deserialize;
use serde_json::json;

use super::{Call, Reply, problems::ApiError};
use crate::Agent;

#[derive(Deserialize)]
pub struct AuditOptions {
    limit: Option<u32>,
    since: Option<jiff::Timestamp>,
    deed: Option<String>,
}

/// A record's unknown kind reads as `other`, but here that would hide a typing error.
fn known_kind(name: String) -> Result<DeedKind, Problem> {
    let kind = serde_json::from_value(json!(name)).ok().filter(|kind: &DeedKind| json!(kind) == name);
    kind.ok_or_else(|| Problem::invalid(format!("{name:?} is no kind of deed"), "see /v1/openapi.json"))
}

pub async fn audit(State(agent): State<Arc<Agent>>, Query(options): Query<AuditOptions>) -> Reply<Json<Audit>> {
    let AuditOptions { limit, since, deed } = options;
    let deed = deed.map(known_kind).transpose()?;
    let is_wanted = move |record: &AuditRecord| {
        since.is_none_or(|since| record.at >= since)
            && (deed.is_none() || record.entry.deed.as_ref().map(|it| it.kind) == deed)
    };
    Ok(Json(files::blocking(move || agent.audit.read_some(limit.unwrap_or(20), is_wanted)).await?))
}

pub async fn record_deed(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    Json(deed): Json<Deed>,
) -> Reply<Json<Deed>> {
    check_node_name(&deed.node)?;
    call.record_deed(&agent.audit, deed.clone())?;
    Ok(Json(deed))
}

pub async fn describe() -> impl IntoResponse {
    static DOCUMENT: LazyLock<String> = LazyLock::new(super::openapi);
    ([(CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

pub async fn metrics(State(agent): State<Arc<Agent>>) -> Reply<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], agent.metrics.render(&agent.status().await)?))
}

pub async fn alive() -> &'static str {
    "ok\n"
}

pub async fn ready(State(agent): State<Arc<Agent>>) -> Reply<&'static str> {
    let usable = agent.current().and_then(|_| agent.audit.check());
    usable.map(|()| "ok\n").map_err(|problem| ApiError(StatusCode::SERVICE_UNAVAILABLE, problem))
}
