//! The simulated agent's own service. Its guard is the real one, and a program that says "broken" never answers.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use nodeagent_daemon::Guard;
use nodeagent_host::{files, services::OwnService};
use nodeagent_proto::{CurrentOperation, Problem, Result, State, Status, Version};

use super::SimulatedMachine;

impl SimulatedMachine {
    pub const AGENT: &str = "usr/local/bin/nodeagent";

    fn agent_status(&self) -> Result<Status> {
        if self.parts().running_agent.as_deref() == Some("broken") {
            return Err(Problem::failed("it does not answer"));
        }
        let (id, title, caller) = Default::default();
        let operation = CurrentOperation { id, title, caller, state: State::Running, step: None };
        Ok(Status { operation: Some(operation), ..Status::default() })
    }
}

#[async_trait]
impl OwnService for SimulatedMachine {
    async fn program(&self) -> Result<PathBuf> {
        Ok(self.paths.join(Self::AGENT))
    }

    fn is_packaged(&self) -> bool {
        false
    }

    async fn restart(&self) -> Result<()> {
        self.parts().running_agent = files::read_text(&self.paths.join(Self::AGENT))?;
        Ok(())
    }

    async fn start_guard(&self, _: &Path) -> Result<()> {
        self.parts().has_guard = true;
        let machine = self.this.upgrade().expect("the machine is alive");
        let (host, status) = (machine.host(), move || std::future::ready(machine.agent_status()));
        Guard { host: &host, status, steady: Duration::ZERO, limit: Duration::from_millis(300) }.run().await
    }

    async fn remove_guard(&self) -> Result<()> {
        self.parts().has_guard = false;
        Ok(())
    }

    async fn version_of(&self, program: &Path) -> Result<Version> {
        let text = files::read_text(program)?.unwrap_or_default();
        Version::within(&text)
            .or(Version::within("99.0.0"))
            .filter(|_| text != "garbage")
            .ok_or(Problem::failed("no program"))
    }
}
