//! Updating the agent. A switch begins in one life of the agent, and ends in another.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_host::files;
use nodeagent_proto::{Effect, Problem, Result, VERSION, Version};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{DONE, MINUTE, Machine, POLL, patiently};
use crate::update::{Order, beside, uploaded};

const NUDGE_EVERY: Duration = Duration::from_secs(15);

async fn copy(from: &Path, to: &Path) -> Result<()> {
    let (from, to) = (from.to_owned(), to.to_owned());
    files::blocking(move || files::replace_program(&from, &to)).await
}

pub async fn sha256(file: &Path) -> Result<String> {
    let file = file.to_owned();
    files::blocking(move || files::sha256(&file)).await
}

impl Machine {
    fn next_agent(&self) -> PathBuf {
        self.state.work().join("agent-next")
    }

    fn earlier_agent(&self) -> PathBuf {
        self.state.work().join("agent-before")
    }

    /// Sees the standing order through, if there is one, and returns its fault.
    async fn await_guard(&self, program: &Path, notes: &Notes) -> Result<Option<String>, Stop> {
        let (service, guard) = (self.host.services.own()?, beside(program, "guard"));
        let mut nudged: Option<tokio::time::Instant> = None;
        let fault = loop {
            match Order::read(&self.host.paths)? {
                Some(order) if !order.is_over => {}
                order => break order.and_then(|order| order.fault),
            }
            // Again and again, since an earlier update's guard may only just have been ending.
            if nudged.is_none_or(|at| at.elapsed() > NUDGE_EVERY) {
                nudged = Some(tokio::time::Instant::now());
                let started = service.start_guard(&guard).await;
                notes.say(started.map_or_else(|problem| problem.detail, |()| "waiting for the guard's verdict".into()));
            }
            if self.stopping.run_until_cancelled(tokio::time::sleep(POLL)).await.is_none() {
                return Err(Stop::Interrupted(Problem::failed("the agent is restarting")));
            }
        };
        service.remove_guard().await?;
        // Windows keeps it for as long as it runs.
        let _ = patiently(MINUTE / 6, notes, || async { files::remove(&guard) }).await;
        files::remove_replaced(program);
        Ok(fault)
    }

    async fn switch_agent(&self, program: &Path, new: &Path, name: Option<String>, notes: &Notes) -> StepResult {
        if Order::read(&self.host.paths)?.is_none_or(|order| order.new != new) {
            // Always the agent that is known to work, which is also what the guard goes back to.
            copy(&self.earlier_agent(), &beside(program, "guard")).await?;
            Order::new(program, new, name).write(&self.host.paths)?;
        }
        self.await_guard(program, notes).await?.map_or(DONE, |why| {
            let problem = Problem::failed(format!("the new agent did not come back healthy: {why}"));
            Err(problem.remedy("read the agent's log on the node, and try another build").into())
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct TryAgent {
    pub program: PathBuf,
    pub sha256: String,
    pub allow_downgrade: bool,
}

impl Action for TryAgent {
    type Context = Machine;
    const NAME: &'static str = "try-agent";

    fn summary(&self) -> String {
        "Check the new program's SHA-256, and that it runs here".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        let (upload, next, trial) =
            (uploaded(&machine.host.paths, &self.sha256)?, machine.next_agent(), beside(&self.program, "trial"));
        if upload.exists() {
            copy(&upload, &next).await?;
            files::remove(&upload)?;
        }
        if sha256(&next).await.ok().as_ref() != Some(&self.sha256) {
            let remedy = format!("send it with PUT /v1/agent/{}, as `nodeagent self-update` does", self.sha256);
            return Err(Problem::blocked("the agent has not been sent that program", remedy).into());
        }
        // Room for it, and for the guard.
        let size = next.metadata().map_or(0, |file| file.len());
        files::check_space(&[(self.program.clone(), size * 3), (next.clone(), size)])?;
        copy(&next, &trial).await?;
        let version = machine.host.services.own()?.version_of(&trial).await;
        files::remove(&trial)?;
        let version = version.map_err(|problem| {
            Problem::blocked(
                format!("the new program does not run here: {problem}"),
                "give --binary a release's static build",
            )
        })?;
        if Some(version) < Version::within(VERSION) && !self.allow_downgrade {
            let detail = format!("the agent is at {VERSION}, and the new program is only {version}");
            return Err(Problem::blocked(detail, "add --allow-downgrade if that is meant").into());
        }
        copy(&self.program, &machine.earlier_agent()).await?;
        Ok(json!({"version": version}))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReplaceAgent {
    pub program: PathBuf,
    pub name: Option<String>,
}

impl Action for ReplaceAgent {
    type Context = Machine;
    const NAME: &'static str = "replace-agent";

    fn summary(&self) -> String {
        format!(
            "Replace {} and restart it, under a guard that puts it back unless it is healthy",
            self.program.display()
        )
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        machine.switch_agent(&self.program, &machine.next_agent(), self.name.clone(), notes).await
    }
}

#[derive(Serialize, Deserialize)]
pub struct RestoreAgent(pub ReplaceAgent);

impl Action for RestoreAgent {
    type Context = Machine;
    const NAME: &'static str = "restore-agent";

    fn summary(&self) -> String {
        "Make sure that the earlier agent is back".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (ReplaceAgent { program, name }, earlier) = (&self.0, machine.earlier_agent());
        // After a cancel, the new agent gets here while the guard is still watching it.
        machine.await_guard(program, notes).await?;
        if sha256(program).await? == sha256(&earlier).await? {
            return DONE;
        }
        machine.switch_agent(program, &earlier, name.clone(), notes).await
    }
}
