//! Routes that show and change whom the agent trusts.

use std::sync::Arc;

use axum::{Extension, Json, extract::State};
use nodeagent_pki::Identity;
use nodeagent_proto::{Grant, KeyRequest, PublicIdentity, Revocations};

use super::{Call, Reply};
use crate::Agent;

pub async fn show(State(agent): State<Arc<Agent>>) -> Reply<Json<PublicIdentity>> {
    Ok(Json(agent.trust.require()?.identity.public()))
}

pub async fn request_key(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
) -> Reply<Json<KeyRequest>> {
    let request = agent.trust.request_key(|| call.record_change(&agent.audit, None, "accepted"))?;
    Ok(Json(KeyRequest { request }))
}

pub async fn grant(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    Json(grant): Json<Grant>,
) -> Reply<Json<PublicIdentity>> {
    let record = |next: &Identity| call.record_change(&agent.audit, None, format!("accepted: {}", next.describe()));
    Ok(Json(agent.trust.accept(&grant, &call.caller.chain, record)?.identity.public()))
}

/// Answers with those that were new to it.
pub async fn revoke(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    Json(Revocations { mut revoked }): Json<Revocations>,
) -> Reply<Json<Revocations>> {
    let known = agent.trust.require()?;
    revoked.retain(|revocation| !known.identity.revoked.contains(&revocation.serial));
    if !revoked.is_empty() {
        call.is_about(&revoked);
        let record =
            |_: &Identity| call.record_change(&agent.audit, None, format!("accepted: {} revoked", revoked.len()));
        agent.trust.revoke(&revoked, &call.caller.chain, record)?;
    }
    Ok(Json(Revocations { revoked }))
}
