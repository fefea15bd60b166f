//! Installing, holding and restarting containerd.

use nodeagent_proto::{Effect, Intent, Result};
use serde::{Deserialize, Serialize};

use crate::job::{
    draft::Draft,
    envelope::{Impact, Steps},
    kind::Kind,
    steps::operate::Operate,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PinRuntime {
    pub version: String,
}

impl Kind for PinRuntime {
    const NAME: &'static str = "pin-runtime";

    fn title(&self) -> String {
        format!("pin containerd at {}", self.version)
    }

    fn command(&self, node: &str) -> String {
        format!("packages pin --containerd {} {node}", self.version)
    }

    async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
        // A failed try has saved the package that is worth going back to.
        if let Some(failed) = draft.earlier.as_ref().filter(|earlier| Self::of(earlier).as_ref() == Some(self)) {
            draft.record.restore_point.clone_from(&failed.restore_point);
        }
        let restore_point = draft.record.restore_point.clone();
        let intent = Intent::PinRuntime { version: self.version.clone(), restore_point: Some(restore_point.clone()) };
        let on_host = draft.ask_agent_to_plan(&intent).await?;
        let mut steps = Steps::none();
        if !on_host.steps.is_empty() {
            steps.operate(Operate::as_planned("pin", intent, &on_host));
        }
        if on_host.effect() >= Effect::Disrupts {
            let restore = Intent::RestoreRuntime { restore_point };
            steps.undo("pin", Operate::new("restore", "Put back the earlier containerd", Effect::Disrupts, restore));
            (steps.impact, steps.version_if_undone) = (Impact::Drains, Some(draft.running_version()?));
        }
        Ok(steps)
    }

    fn examples() -> Vec<Self> {
        vec![Self { version: "1.7.2".into() }]
    }

    fn is_same(&self, other: &Self) -> bool {
        self == other
    }

    fn spares_control_planes(&self) -> bool {
        true
    }

    fn staging(&self) -> Option<Intent> {
        Some(Intent::StageRuntime { version: self.version.clone() })
    }
}
