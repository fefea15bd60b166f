//! Patching the operating system, and bringing the new code into use.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::patches::Choice;
use nodeagent_proto::{Effect, Problem, RebootAnswer, ServiceAction};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    DONE, MINUTE, Machine, patiently,
    service::{start_kubelet, start_runtime},
};
use crate::patching::reboot_need;

#[derive(Serialize, Deserialize)]
pub struct StagePatches {
    pub restore_point: String,
    pub choice: Choice,
}

impl Action for StagePatches {
    type Context = Machine;
    const NAME: &'static str = "stage-patches";

    fn summary(&self) -> String {
        "Download and verify the updates, and save the packages that they replace".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 90
    }

    async fn run(&self, Machine { host, state, .. }: &Machine, notes: &Notes) -> StepResult {
        let point = state.patch_point(Some(&self.restore_point))?;
        let not_kept = point.stage(host.packages.patcher()?, &self.choice).await?;
        if !not_kept.is_empty() {
            notes.say(format!("these could not be put back after a failure: {}", not_kept.join(", ")));
        }
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct InstallPatches {
    pub restore_point: String,
}

impl Action for InstallPatches {
    type Context = Machine;
    const NAME: &'static str = "install-patches";

    fn summary(&self) -> String {
        "Install the downloaded updates".into()
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        MINUTE * 90
    }

    async fn run(&self, Machine { host, state, .. }: &Machine, notes: &Notes) -> StepResult {
        let running =
            host.services.daemons().await?.into_iter().filter(|it| !it.has_failed).map(|it| it.unit).collect();
        let point = state.patch_point(Some(&self.restore_point))?;
        point.install(host.packages.patcher()?, running, &|text| notes.say(text)).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct RestorePatches {
    pub restore_point: String,
}

impl Action for RestorePatches {
    type Context = Machine;
    const NAME: &'static str = "restore-patches";

    fn summary(&self) -> String {
        "Put back the earlier packages".into()
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        MINUTE * 90
    }

    async fn run(&self, Machine { host, state, .. }: &Machine, notes: &Notes) -> StepResult {
        let point = state.patch_point(Some(&self.restore_point))?;
        let undone = point.restore(host.packages.patcher()?, &host.running_kernel(), &|text| notes.say(text)).await?;
        host.packages.check().await.map_err(|problem| problem.during(undone.to_string()))?;
        Ok(json!(undone))
    }
}

#[derive(Serialize, Deserialize)]
pub struct RestartServices {
    pub units: Vec<String>,
}

impl Action for RestartServices {
    type Context = Machine;
    const NAME: &'static str = "restart-services";

    fn summary(&self) -> String {
        format!("Restart {}", self.units.join(", "))
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        MINUTE * 30
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        for unit in &self.units {
            match &**unit {
                "containerd.service" => start_runtime(host, ServiceAction::Restart, notes).await,
                "kubelet.service" => start_kubelet(host, ServiceAction::Restart, notes).await,
                _ => host.services.restart_by_name(unit).await,
            }?;
        }
        DONE
    }
}

/// Packages' scripts pass over a service that does not come back.
#[derive(Serialize, Deserialize)]
pub struct CheckPatched {
    pub units: Vec<String>,
    /// A boot loader may be set to start another.
    pub new_kernel: bool,
}

impl Action for CheckPatched {
    type Context = Machine;
    const NAME: &'static str = "check-patched";

    fn summary(&self) -> String {
        format!(
            "Check that {}no service which ran before has failed",
            if self.new_kernel { "the new kernel runs, and that " } else { "" }
        )
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let none_has_failed = || async {
            let all = host.services.daemons().await?.into_iter();
            let failed: Vec<_> =
                all.filter(|it| it.has_failed && self.units.contains(&it.unit)).map(|it| it.unit).collect();
            let problem =
                || Problem::failed(format!("these services ran before, and have failed: {}", failed.join(", ")));
            failed.is_empty().then_some(()).ok_or_else(problem)
        };
        // One that was started a moment ago has yet to fail, and one that restarts by itself may yet recover.
        tokio::time::sleep(super::POLL * 4).await;
        patiently(MINUTE / 4, notes, none_has_failed).await?;
        if self.new_kernel {
            let need = reboot_need(host, &[]).await;
            if need.answer == RebootAnswer::Required {
                return Err(Problem::failed(format!("after the reboot, {}", need.reason))
                    .remedy("check its boot loader's default")
                    .into());
            }
        }
        DONE
    }
}

/// A change that cuts the node off also keeps its driver from asking for the undo.
#[derive(Serialize, Deserialize)]
pub struct CheckReach {}

impl Action for CheckReach {
    type Context = Machine;
    const NAME: &'static str = "check-reach";

    fn summary(&self) -> String {
        "Check that the node still reaches its apiserver".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        patiently(MINUTE, notes, || host.apiserver.version()).await?;
        DONE
    }
}
