//! Rebooting. The step begins in one life of the agent, and ends in the next.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_host::{boot, files};
use nodeagent_proto::{Effect, Problem};
use serde::{Deserialize, Serialize};

use super::{DONE, MINUTE, Machine, POLL};

#[derive(Serialize, Deserialize)]
pub struct Reboot {
    /// Of the boot that is to end.
    pub boot_id: String,
}

impl Action for Reboot {
    type Context = Machine;
    const NAME: &'static str = "reboot";

    fn summary(&self) -> String {
        if cfg!(windows) { "Reboot" } else { "Reboot through logind" }.into()
    }

    fn effect(&self) -> Effect {
        // So that an agent that was stopped for days does not reboot a serving node when it starts.
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 30
    }

    async fn run(&self, Machine { host, stopping, .. }: &Machine, notes: &Notes) -> StepResult {
        let has_booted = || boot::id(&host.paths) != self.boot_id;
        if !has_booted() {
            host.services.reboot().await?;
            notes.say("shutting down");
        }
        while !has_booted() {
            if stopping.run_until_cancelled(tokio::time::sleep(POLL * 5)).await.is_none() {
                return Err(Stop::Interrupted(Problem::failed("the node is shutting down")));
            }
        }
        DONE
    }
}

/// Ends the boot in which an undo has run, whose id no plan can know.
#[derive(Serialize, Deserialize)]
pub struct RebootAgain {
    /// While this one lasts, nothing new has come into use.
    pub first_boot_id: String,
}

impl Action for RebootAgain {
    type Context = Machine;
    const NAME: &'static str = "reboot-again";

    fn summary(&self) -> String {
        "Reboot into what was put back".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 30
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let file = machine.state.work().join(format!("boot-after-{}", self.first_boot_id));
        let boot_id = files::read_text(&file)?.unwrap_or_else(|| boot::id(&machine.host.paths));
        if boot_id == self.first_boot_id {
            return DONE;
        }
        files::write(&file, &boot_id, 0o600)?;
        Reboot { boot_id }.run(machine, notes).await
    }
}
