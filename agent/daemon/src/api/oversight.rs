//! Routes about the agent itself: audit, metrics, health, and its own description.

use std::sync::{Arc, LazyLock};

use axum::{
    Json,
    extract::{Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use nodeagent_host::files;
use nodeagent_proto::Audit;
use serde::Deserialize;

use super::{Reply, problems::ApiError};
use crate::Agent;

#[derive(Deserialize)]
pub struct AuditOptions {
    limit: Option<u32>,
}

pub async fn audit(State(agent): State<Arc<Agent>>, Query(options): Query<AuditOptions>) -> Reply<Json<Audit>> {
    Ok(Json(files::blocking(move || agent.audit.read(options.limit.unwrap_or(20))).await?))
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
