//! Applying settings.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::{files, kubelet, settings::Transition};
use nodeagent_proto::{Disruption, Plan, Problem, Result, Wanted};

use super::{Planner, packages::undo_changes};
use crate::{
    doctor::Purpose,
    drift,
    steps::{
        configure::{AwaitComponents, RestoreSettings, SaveSettings, WriteSettings},
        etcd::CheckQuorum,
        settling::AwaitControlPlane,
    },
};

impl Planner<'_> {
    pub(super) async fn apply_settings(&self, wanted: &Wanted, name: &str, up_to: Disruption) -> Result<Plan> {
        self.state.settings_point(Some(name))?;
        let draft = drift::draft(self.host, wanted, true).await?;
        let (drift, transition, restore_point) = (draft.drift, draft.transition, || name.to_owned());
        let settings: Vec<_> = drift.differences.iter().map(|difference| &*difference.setting).collect();
        let mut plan = Plan::new(format!(
            "apply settings: {}",
            if settings.is_empty() { "none".into() } else { settings.join(", ") }
        ));
        plan.notes.extend(drift.differences.iter().map(ToString::to_string));
        if drift.needs() > up_to {
            let detail = format!("the settings now need a {}, which was not planned", drift.needs());
            plan.blockers.push(Problem::blocked(detail, "run the same command again"));
        }
        (plan.warnings, plan.blockers) = (drift.warnings, [drift.blockers, plan.blockers].concat());
        if drift.differences.is_empty() {
            return Ok(plan);
        }
        for unit in &transition.restarts {
            self.examine(&mut plan, Purpose::Restart(*unit)).await;
        }
        plan.then(SaveSettings {
            wanted: wanted.clone(),
            restore_point: restore_point(),
            differences: drift.differences,
        });
        if transition.components.iter().any(|component| ["etcd", "kube-apiserver"].contains(&&**component)) {
            self.check_quorum(&mut plan).await;
            if self.reaches_etcd() {
                plan.then(CheckQuorum {});
            }
        }
        // A restarted kubelet or runtime gets round to the static pods only after it has reported healthy.
        let touches_static_pods = !transition.components.is_empty()
            || (!transition.restarts.is_empty() && kubelet::is_control_plane(&self.host.paths));
        plan.then(WriteSettings { restore_point: restore_point(), restarts: transition.restarts });
        if !transition.components.is_empty() || !transition.names.is_empty() {
            plan.then(AwaitComponents { restore_point: restore_point() });
        }
        if touches_static_pods {
            plan.then(AwaitControlPlane {});
        }
        self.keep_in_reach(&mut plan).await;
        undo_changes(&mut plan, RestoreSettings { restore_point: restore_point() });
        Ok(plan)
    }

    pub(super) fn restore_settings(&self, name: Option<&str>) -> Result<Plan> {
        let (dir, mut plan) = (self.state.settings_point(name)?, Plan::new("put back the earlier settings"));
        if let Some(transition) = Transition::read(&dir)?.filter(|transition| transition.began.is_some()) {
            plan.facts.insert("needs_reboot".into(), (transition.needs() == Disruption::Reboot).to_string());
            plan.then(RestoreSettings { restore_point: files::name_of(&dir) });
        }
        Ok(plan)
    }
}
