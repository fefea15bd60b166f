//! What only a Windows node needs.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Host, files,
    windows::{Windows, layout},
};
use nodeagent_proto::{Effect, Problem, Result, Unit};
use serde::{Deserialize, Serialize};

use super::{DONE, MINUTE, Machine, patiently};

pub fn windows(host: &Host) -> Result<&dyn Windows> {
    host.services
        .windows()
        .ok_or_else(|| Problem::blocked("that is for Windows", "on Linux, a unit comes and goes with its package"))
}

/// A reset takes the link away, so whatever brings a kubelet back calls this.
pub fn mend_layout(host: &Host) -> Result<()> {
    host.services.windows().map_or(Ok(()), |_| layout::make_dirs_and_link(&host.paths))
}

#[derive(Serialize, Deserialize)]
pub struct MakeLayout {}

impl Action for MakeLayout {
    type Context = Machine;
    const NAME: &'static str = "make-layout";

    fn summary(&self) -> String {
        "Make the kubelet's directories, and its link to pki".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 2
    }

    async fn run(&self, Machine { host, .. }: &Machine, _: &Notes) -> StepResult {
        mend_layout(host)?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct CreateService {
    pub unit: Unit,
}

impl Action for CreateService {
    type Context = Machine;
    const NAME: &'static str = "create-service";

    fn summary(&self) -> String {
        format!("Create the service {}", self.unit)
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, Machine { host, .. }: &Machine, _: &Notes) -> StepResult {
        windows(host)?.create_service(self.unit).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct DeleteService {
    pub name: String,
}

impl Action for DeleteService {
    type Context = Machine;
    const NAME: &'static str = "delete-service";

    fn summary(&self) -> String {
        format!("Stop and delete the service {}", self.name)
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, Machine { host, .. }: &Machine, _: &Notes) -> StepResult {
        windows(host)?.delete_service(&self.name).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct FirewallRule {
    pub is_wanted: bool,
}

impl Action for FirewallRule {
    type Context = Machine;
    const NAME: &'static str = "firewall-rule";

    fn summary(&self) -> String {
        format!("{} the firewall rule kubelet, for TCP 10250", if self.is_wanted { "Add" } else { "Remove" })
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, Machine { host, .. }: &Machine, _: &Notes) -> StepResult {
        windows(host)?.set_firewall_rule(self.is_wanted).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct RemoveOwnFiles {}

impl Action for RemoveOwnFiles {
    type Context = Machine;
    const NAME: &'static str = "remove-own-files";

    fn summary(&self) -> String {
        r"Remove Kubernetes' own files from C:\etc, C:\run, C:\var, C:\opt and C:\k".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let remove = || {
            let paths = host.paths.clone();
            files::blocking(move || layout::remove_owned(&paths))
        };
        // A program's file stays locked for a moment after it has ended.
        patiently(MINUTE / 2, notes, remove).await?;
        DONE
    }
}
