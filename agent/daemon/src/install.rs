//! Putting the running binary, its unit and an identity in place.

use std::path::Path;

use nodeagent_host::{Paths, files, services};
use nodeagent_pki::{Identity, NodeKey, Role};
use nodeagent_proto::{AuditChain, Code, Context, Grant, Offer, Problem, Result, VERSION, Version};

use crate::{AuditLog, Caller, config::Config, state::StateDir};

pub const BINARY: &str = "/usr/local/bin/nodeagent";
pub(crate) const UNIT_FILE: &str = "/etc/systemd/system/nodeagent.service";
const UNIT: &str = include_str!("../../../systemd/nodeagent.service");

pub struct Installation {
    paths: Paths,
    installed: Option<Identity>,
    new: Option<Identity>,
}

pub(crate) fn check_is_root_under_systemd() -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Problem::new(Code::Forbidden, "this needs root").remedy("run it with sudo"));
    }
    if !sd_notify::booted().unwrap_or(false) {
        return Err(Problem::blocked("this machine does not run systemd", "use a node that does"));
    }
    Ok(())
}

/// For what root does to the agent itself, which a broken audit log must not prevent.
pub(crate) fn record(paths: &Paths, request: &str, result: String) {
    let entry = Caller::local(0, std::process::id().try_into().ok()).did(request.into(), result);
    AuditLog::at(StateDir::of(paths).audit()).note(AuditChain::Changes, entry);
}

impl Installation {
    /// Checks all that can be checked, changing nothing. `new` may be an enrolment token's.
    pub fn prepare(mut new: Option<Identity>) -> Result<Self> {
        let paths = Paths::at("/");
        let installed = Identity::load(&paths.agent_identity()).ok();
        // cloud-init may run again long after the machine has enrolled. A token made since then is meant.
        let began = |identity: &Identity| identity.facts().ok().map(|facts| facts.not_before);
        let is_enrolled = |token: &mut Identity| {
            let node = token.principal.peer(Role::Node, &token.principal.name);
            token.principal.role == Role::Enrolling
                && installed.as_ref().is_some_and(|own| own.principal == node && began(token) <= began(own))
        };
        new.take_if(is_enrolled);
        new.as_ref().map_or(Ok(()), Identity::check_can_serve)?;
        check_is_root_under_systemd()?;
        Config::load(&paths.agent_config())?;
        Ok(Self { paths, installed, new })
    }

    /// Makes a key, and takes the identity that `ask` is granted for it.
    pub fn exchange(self, ask: impl FnOnce(&Offer) -> Result<Grant>) -> Result<Self> {
        let (key, installed) = (NodeKey::generate()?, self.installed.as_ref());
        let said = std::process::Command::new(BINARY).arg("--version").output().ok();
        let version = said.and_then(|said| Version::within(&String::from_utf8_lossy(&said.stdout)));
        let grant = ask(&Offer { request: key.request()?, installed: installed.map(Identity::public), version })?;
        Ok(Self { new: Some(Identity::granted(&grant, installed, Some(&key))?), ..self })
    }

    /// What the agent will answer to on the network.
    pub fn identity(&self) -> Option<&Identity> {
        self.new.as_ref().or(self.installed.as_ref())
    }

    pub fn steps(&self) -> Vec<String> {
        let identity = self.new.as_ref().map(|identity| {
            format!("Put the identity of {} in {}", identity.principal.name, self.paths.agent_identity().display())
        });
        let rest = [
            format!("Copy this program to {BINARY}"),
            format!("Write {UNIT_FILE}"),
            "Enable and start nodeagent.service".into(),
        ];
        identity.into_iter().chain(rest).collect()
    }

    pub async fn run(&self) -> Result<()> {
        StateDir::of(&self.paths).create()?;
        let identity = self.identity().map_or("no identity".into(), Identity::describe);
        record(&self.paths, "nodeagent install", format!("accepted: {VERSION}, as {identity}"));
        let files_of = |identity: &Identity| (identity.public().ca, identity.public().certificate);
        if let Some(same) = self.new.as_ref().filter(|new| Some(files_of(new)) == self.installed.as_ref().map(files_of))
        {
            // An outside CA's tool may own the other files.
            same.revoked.add_to(&self.paths.agent_identity())?;
        } else if let Some(identity) = &self.new {
            files::make_dir(self.paths.agent_config().parent().unwrap_or(self.paths.root()), 0o755)?;
            identity.save(&self.paths.agent_identity())?;
            NodeKey::discard_from(&self.paths.agent_identity())?;
        }
        files::write(Path::new(BINARY), std::fs::read("/proc/self/exe").context("reading this program")?, 0o755)?;
        files::write(Path::new(UNIT_FILE), UNIT, 0o644)?;
        services::start_agent().await
    }
}
