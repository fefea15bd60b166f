//! Putting the running binary, its unit and an identity in place.

use std::path::Path;

use nodeagent_host::{Paths, files, services};
use nodeagent_pki::Identity;
use nodeagent_proto::{Code, Context, Problem, Result};

use crate::config::Config;

const BINARY: &str = "/usr/local/bin/nodeagent";
const UNIT_FILE: &str = "/etc/systemd/system/nodeagent.service";
const UNIT: &str = include_str!("../../../systemd/nodeagent.service");

pub struct Installation {
    paths: Paths,
    new_identity: Option<Identity>,
    /// The name that the agent will answer to on the network.
    pub name: Option<String>,
}

impl Installation {
    /// Checks all that can be checked, changing nothing.
    pub fn prepare(identity: Option<&Path>) -> Result<Self> {
        let paths = Paths::at("/");
        let new_identity = identity.map(Identity::load).transpose()?;
        new_identity.as_ref().map_or(Ok(()), Identity::check_can_serve)?;
        if !nix::unistd::geteuid().is_root() {
            return Err(Problem::new(Code::Forbidden, "installing needs root").remedy("run it with sudo"));
        }
        if !sd_notify::booted().unwrap_or(false) {
            return Err(Problem::blocked("this machine does not run systemd", "install on a node that does"));
        }
        Config::load(&paths.agent_config())?;
        let name =
            new_identity.clone().or_else(|| Identity::load(&paths.agent_identity()).ok()).map(|own| own.principal.name);
        Ok(Self { paths, new_identity, name })
    }

    pub fn steps(&self) -> Vec<String> {
        let identity = self.new_identity.as_ref().map(|identity| {
            format!("Copy the identity of {} to {}", identity.principal.name, self.paths.agent_identity().display())
        });
        let rest = [
            format!("Copy this program to {BINARY}"),
            format!("Write {UNIT_FILE}"),
            "Enable and start nodeagent.service".into(),
        ];
        identity.into_iter().chain(rest).collect()
    }

    pub async fn run(&self) -> Result<()> {
        if let Some(identity) = &self.new_identity {
            files::make_dir(self.paths.agent_config().parent().unwrap_or(self.paths.root()), 0o755)?;
            identity.save(&self.paths.agent_identity())?;
        }
        files::write(Path::new(BINARY), std::fs::read("/proc/self/exe").context("reading this program")?, 0o755)?;
        files::write(Path::new(UNIT_FILE), UNIT, 0o644)?;
        services::start_agent().await
    }
}
