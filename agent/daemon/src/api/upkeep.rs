//! Routes that look at the system's updates and the node's settings.

use std::sync::Arc;

use axum::{Extension, Json, extract::State};
use nodeagent_host::settings::Transition;
use nodeagent_proto::{Code, Drift, OsUpdates, PatchPreview, Patching, Problem, ReadBack, Wanted};
use serde_json::Value;

use super::{Access, Call, Reply};
use crate::{Agent, patching};

pub async fn updates(State(agent): State<Arc<Agent>>) -> Reply<Json<OsUpdates>> {
    let updates = patching::updates(&agent.host).await?;
    agent.metrics.listed(&updates);
    Ok(Json(updates))
}

pub async fn preview(State(agent): State<Arc<Agent>>, Json(patching): Json<Patching>) -> Reply<Json<PatchPreview>> {
    Ok(Json(patching::preview(&agent.host, &agent.state, &patching).await?))
}

pub async fn drift(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    Json(wanted): Json<Wanted>,
) -> Reply<Json<Drift>> {
    // A trial runs a program as root on the caller's text.
    let with_trial = call.caller.require(Access::Admin).is_ok();
    Ok(Json(crate::drift::draft(&agent.host, &wanted, with_trial).await?.drift))
}

pub async fn read_back(State(agent): State<Arc<Agent>>, Json(asked): Json<ReadBack>) -> Reply<Json<Vec<String>>> {
    let missing = || Problem::new(Code::NotFound, format!("no settings were applied under {}", asked.restore_point));
    let transition = Transition::read(&agent.state.settings_point(Some(&asked.restore_point))?)?.ok_or_else(missing)?;
    Ok(Json(transition.read_back(&agent.host.paths, asked.running_kubelet.map(Value::Object).as_ref())))
}
