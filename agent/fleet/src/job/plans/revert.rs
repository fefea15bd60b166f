//! Taking back a canary's patches and settings, which went well as far as the node itself can tell.

use nodeagent_proto::{Rebooting, Result};
use serde::{Deserialize, Serialize};

use super::upkeep::{ACTIVATE, Upkeep, restore_patches, restore_settings};
use crate::job::{
    draft::Draft,
    envelope::{Ending, Impact, Steps},
    host_facts::HostFacts,
    kind::Kind,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revert {
    pub upkeep: Upkeep,
}

impl Kind for Revert {
    const NAME: &'static str = "revert";

    fn title(&self) -> String {
        "take back patches and settings".into()
    }

    fn command(&self, _: &str) -> String {
        "rollouts resume".into()
    }

    async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
        let (point, mut steps, mut reboot) = (draft.record.facts.rollout.clone(), Steps::none(), Rebooting::IfRequired);
        draft.record.plan.title = format!("{}, on {}", self.title(), draft.name);
        let patches = self.upkeep.patch.as_ref().map(|_| restore_patches(point.as_deref()));
        for operate in
            patches.into_iter().chain(self.upkeep.configure.as_ref().map(|_| restore_settings(point.as_deref())))
        {
            let on_host = draft.agent()?.plan(&operate.intent.clone().into()).await?;
            if HostFacts::of(&on_host).needs_reboot {
                reboot = Rebooting::Always;
            }
            if !on_host.steps.is_empty() {
                steps.operate(operate).impact = Impact::StopsPods;
            }
        }
        if steps.impact > Impact::None {
            if self.upkeep.patch.is_some() || reboot == Rebooting::Always {
                steps.operate(self.upkeep.activate(ACTIVATE, reboot, point.as_deref()));
            }
            (steps.ending, steps.may_be_sick) = (Ending::At(draft.installed_version().await?), true);
        }
        Ok(steps)
    }

    fn examples() -> Vec<Self> {
        vec![Self { upkeep: super::maintain::example(true) }]
    }

    fn is_same(&self, _: &Self) -> bool {
        true
    }
}
