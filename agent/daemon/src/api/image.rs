//! Giving the runtime the controller's image. It holds the agent's own program, so a caller chooses nothing.

use std::{path::PathBuf, sync::Arc};

use axum::{Extension, Json, extract::State};
use nodeagent_host::runtime::image::{Program, Store};
use nodeagent_proto::{Code, Context, Problem, Upload};
use tokio::sync::{Mutex, OnceCell};

use super::{Call, Reply};
use crate::{Agent, steps::update};

static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
static OWN_SHA256: OnceCell<String> = OnceCell::const_new();

pub async fn import(State(agent): State<Arc<Agent>>, Extension(call): Extension<Arc<Call>>) -> Reply<Json<Upload>> {
    let (store, _alone) = (Store::of(&agent.host.paths)?, ONE_AT_A_TIME.lock().await);
    // What runs, even if its file has been replaced.
    let file = PathBuf::from(format!("/proc/{}/exe", std::process::id()));
    let sha256 = OWN_SHA256.get_or_try_init(|| update::sha256(&file)).await?.clone();
    if !store.has(&sha256).await? {
        // This program may be on trial in an update, or the runtime about to restart.
        if agent.is_running() {
            return Err(Problem::new(Code::Busy, "an operation is running")
                .remedy("try again once it has ended")
                .into());
        }
        call.record_change(&agent.audit, None, "accepted")?;
        store.import(Program::of_this_machine(&file).await?, &sha256, &agent.host.paths.agent_cache()).await?;
    }
    Ok(Json(Upload { sha256, bytes: file.metadata().context("measuring the agent")?.len() }))
}

pub async fn remove(State(agent): State<Arc<Agent>>, Extension(call): Extension<Arc<Call>>) -> Reply<&'static str> {
    let (store, _alone) = (Store::of(&agent.host.paths)?, ONE_AT_A_TIME.lock().await);
    call.record_change(&agent.audit, None, "accepted")?;
    store.remove().await?;
    Ok("ok\n")
}
