//! The agent's own service, and its guard's.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use nodeagent_proto::{Context, Problem, Result};

use super::{powershell::set_firewall_rule, scm::Named, services::Scm};
use crate::{
    command::Command,
    services::{GUARD_COMMAND, OwnService},
};

pub const AGENT: &str = "nodeagent";
pub const GUARD: &str = "nodeagent-update";

pub fn is_installed() -> bool {
    Named(AGENT).state().is_ok_and(|state| state.is_some())
}

/// The MSI writes that key.
pub fn is_packaged() -> bool {
    windows_registry::LOCAL_MACHINE.open(r"SOFTWARE\nodeagent").is_ok_and(|key| key.get_type("Installer").is_ok())
}

/// The port may differ from that of an earlier installation.
pub async fn open_port(port: u16) -> Result<()> {
    set_firewall_rule(AGENT, None).await?;
    set_firewall_rule(AGENT, Some(port)).await
}

/// It says that it runs only once it serves.
pub async fn start_agent(program: &Path) -> Result<()> {
    Named(AGENT).create(program, "serve", None).await?;
    Named(AGENT).set_starts_at_boot(true)?;
    Named(AGENT).restart().await
}

pub async fn stop_agent() -> Result<()> {
    Named(AGENT).stop().await
}

pub async fn forget_agent() -> Result<()> {
    set_firewall_rule(AGENT, None).await?;
    Named(AGENT).delete().await
}

/// For a service that the MSI made, which cannot say so itself.
pub fn restart_agent_when_it_dies() -> Result<()> {
    Named(AGENT).restart_when_it_dies()
}

#[async_trait]
impl OwnService for Scm {
    async fn program(&self) -> Result<PathBuf> {
        if Named(AGENT).pid()? != Some(std::process::id()) {
            return Err(Problem::blocked("this agent is not run as its service", "run `nodeagent install` there"));
        }
        std::env::current_exe().context("finding this program")
    }

    fn is_packaged(&self) -> bool {
        is_packaged()
    }

    /// A service that hangs, or is still starting, takes no request to stop.
    async fn restart(&self) -> Result<()> {
        let stopped = tokio::time::timeout(Duration::from_secs(20), Named(AGENT).stop()).await;
        if let (Err(_) | Ok(Err(_)), Some(pid)) = (stopped, Named(AGENT).pid()?) {
            Command::new("taskkill", ["/f", "/pid", &pid.to_string()]).output().await?;
        }
        Named(AGENT).start().await
    }

    async fn start_guard(&self, program: &Path) -> Result<()> {
        Named(GUARD).create(program, GUARD_COMMAND, None).await?;
        Named(GUARD).start().await
    }

    /// Windows keeps a deleted service until it has stopped.
    async fn remove_guard(&self) -> Result<()> {
        if Named(GUARD).state()?.is_some() {
            Command::new("sc", ["delete", GUARD]).output().await?;
        }
        Ok(())
    }
}
