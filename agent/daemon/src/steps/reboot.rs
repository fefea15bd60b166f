//! Rebooting. The step begins in one life of the agent, and ends in the next.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_host::boot;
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
