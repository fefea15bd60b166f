//! Patching a node, applying its settings, or both.

use nodeagent_proto::{Result, Settings};
use serde::{Deserialize, Serialize};

use super::upkeep::{Patch, Upkeep};
use crate::{
    job::{draft::Draft, envelope::Steps, kind::Kind},
    settings::{Configure, Members, Pool},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Maintain {
    pub upkeep: Upkeep,
}

/// For the exhaustive tests.
pub(super) fn example(patch: bool) -> Upkeep {
    let settings = Settings { kubelet: [("maxPods".into(), 200.into())].into_iter().collect(), ..Settings::default() };
    let configure = Configure { pool: Some(Pool { members: Members::All, settings }), ..Configure::default() };
    Upkeep { patch: patch.then(Patch::default), configure: Some(configure), reboot_seconds: 20, ..Upkeep::default() }
}

impl Kind for Maintain {
    const NAME: &'static str = "maintain";

    fn title(&self) -> String {
        self.upkeep.titles().join(" and ")
    }

    fn command(&self, node: &str) -> String {
        match self.upkeep.patch {
            Some(_) => format!("os patch {node}{}", self.upkeep.flags(false)),
            None => format!("config apply {node}{}", self.upkeep.flags(false).replace(" --apply-config", "")),
        }
    }

    async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
        let mut steps = Steps::none();
        let work = self.upkeep.plan(draft, &mut steps).await?;
        draft.record.plan.title =
            format!("{}, on {}", if work.is_empty() { self.title() } else { work.join(" and ") }, draft.name);
        if work.is_empty() && draft.plan().blockers.is_empty() && !draft.host().await?.system.is_windows() {
            let what = if self.upkeep.patch.is_some() {
                "nothing to install or restart"
            } else {
                "its settings are as wanted"
            };
            draft.plan().notes.push(what.into());
        }
        Ok(steps)
    }

    fn examples() -> Vec<Self> {
        [true, false].map(|patch| Self { upkeep: example(patch) }).into()
    }

    fn is_same(&self, other: &Self) -> bool {
        self.upkeep.is_same(&other.upkeep)
    }

    fn spares_control_planes(&self) -> bool {
        self.upkeep.patch.is_some()
    }
}
