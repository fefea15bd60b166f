//! A patch's three parts: downloading while the node serves, installing once it is drained, and bringing that into use.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::{
    boot, files, kubelet,
    patches::{self, Stage},
    settings::Transition,
};
use nodeagent_proto::{Patching, Plan, Problem, RebootAnswer, Rebooting, Result};

use super::{Planner, packages::undo_changes};
use crate::{
    patching,
    steps::{
        configure::RestoreSettings,
        etcd::CheckQuorum,
        patches::{CheckPatched, CheckReach, InstallPatches, RestartServices, RestorePatches, StagePatches},
        reboot::RebootAgain,
        settling::AwaitControlPlane,
    },
};

impl Planner<'_> {
    /// Only what the node can do now is asked of it afterwards.
    pub(super) async fn keep_in_reach(&self, plan: &mut Plan) {
        if self.host.apiserver.version().await.is_ok() {
            plan.then(CheckReach {});
        }
    }

    pub(super) async fn stage_patches(&self, patching: &Patching) -> Result<Plan> {
        let mut plan = Plan::new("download the system's updates");
        if self.host.services.windows().is_some() {
            return Ok(plan);
        }
        let (choice, is_staged) = patching::resolve(self.host, self.state, patching).await?;
        if !is_staged && !choice.changes.is_empty() {
            plan.then(StagePatches { restore_point: patching.restore_point.clone(), choice });
        }
        Ok(plan)
    }

    pub(super) async fn install_patches(&self, name: &str) -> Result<Plan> {
        let (point, patcher) = (self.state.patch_point(Some(name))?, self.host.packages.patcher()?);
        let unstaged = || {
            Problem::blocked(format!("no updates are downloaded under {name}"), "run the stage-patches operation first")
        };
        let staged =
            point.read()?.filter(|it| !matches!(it.stage, Stage::Restoring | Stage::Restored)).ok_or_else(unstaged)?;
        let changes: Vec<_> = staged.choice.changes.iter().map(ToString::to_string).collect();
        let mut plan = Plan::new(format!("patch {}", changes.join(", ")));
        if staged.stage == Stage::Staged {
            self.check_database(&mut plan).await;
            plan.require(point.check_still_fits(patcher).await);
            plan.require(patches::check_room(&self.host.paths, &staged.choice.changes, 0, 0));
        }
        // A package's script may restart the network, or etcd itself.
        if self.reaches_etcd() {
            plan.then(CheckQuorum {});
        }
        plan.then(InstallPatches { restore_point: name.into() });
        self.keep_in_reach(&mut plan).await;
        undo_changes(&mut plan, RestorePatches { restore_point: name.into() });
        Ok(plan)
    }

    pub(super) fn restore_patches(&self, name: Option<&str>) -> Result<Plan> {
        let (point, mut plan) = (self.state.patch_point(name)?, Plan::new("put back the packages of before the patch"));
        if point.read()?.is_some_and(|transaction| transaction.stage != Stage::Staged) {
            plan.then(RestorePatches { restore_point: files::name_of(&point.0) });
        }
        Ok(plan)
    }

    pub(super) async fn activate(&self, reboot: Rebooting, patch: Option<&str>) -> Result<Plan> {
        let host = self.host;
        let transaction = patch.map(|name| self.state.patch_point(Some(name))?.read()).transpose()?.flatten();
        let installed = transaction.as_ref().filter(|it| it.stage == Stage::Installed);
        let (is_patched, has_kernel) =
            (installed.is_some(), installed.is_some_and(|it| it.choice.changes.iter().any(patches::is_kernel)));
        let (ran, daemons) = (transaction.map(|it| it.services).unwrap_or_default(), host.services.daemons().await?);
        let need = patching::reboot_need(host, &daemons).await;
        let reboots = match reboot {
            Rebooting::Never => false,
            Rebooting::IfRequired => need.answer == RebootAnswer::Required,
            Rebooting::UnlessNeedless => need.answer != RebootAnswer::NotRequired,
            Rebooting::Always => true,
        };
        let mut plan = if reboots { self.reboot().await? } else { Plan::new("restart the stale services") };
        if reboots && reboot != Rebooting::Always {
            plan.title = format!("reboot, since {}", need.reason);
        }
        let is_due = |it: &nodeagent_host::services::Daemon| {
            (it.is_stale && !it.needs_reboot()) || (it.has_failed && ran.contains(&it.unit))
        };
        let mut units: Vec<_> = daemons.iter().filter(|it| !reboots && is_due(it)).map(|it| it.unit.clone()).collect();
        // A package's script may stop a service, and none start it again.
        for stopped in ran.iter().filter(|unit| !reboots && daemons.iter().all(|it| it.unit != **unit)) {
            units.extend(host.services.is_enabled_and_idle(stopped).await?.then(|| stopped.clone()));
        }
        if !units.is_empty() {
            let touches_pods =
                units.iter().any(|unit| ["kubelet", "containerd", "etcd"].iter().any(|it| unit.starts_with(it)));
            if self.reaches_etcd() {
                plan.then(CheckQuorum {});
            }
            plan.then(RestartServices { units: units.clone() });
            if touches_pods && kubelet::is_control_plane(&host.paths) {
                plan.then(AwaitControlPlane {});
            }
        }
        let is_disrupted = !plan.steps.is_empty();
        if is_disrupted {
            self.keep_in_reach(&mut plan).await;
        }
        if !ran.is_empty() {
            plan.then(CheckPatched { units: ran.into_iter().collect(), new_kernel: has_kernel && reboots });
        }
        // What cuts the node off only now would keep its driver from asking for the undo.
        let Some(name) = patch.filter(|_| is_disrupted) else { return Ok(plan) };
        if is_patched {
            undo_changes(&mut plan, RestorePatches { restore_point: name.into() });
        }
        if reboots
            && Transition::read(&self.state.settings_point(patch)?)?
                .is_some_and(|it| it.began.is_some() && it.undone.is_none())
        {
            undo_changes(&mut plan, RestoreSettings { restore_point: name.into() });
        }
        match (plan.undo.is_empty(), reboots) {
            (true, _) => {}
            (false, true) => undo_changes(&mut plan, RebootAgain { first_boot_id: boot::id(&host.paths) }),
            (false, false) => undo_changes(&mut plan, RestartServices { units }),
        }
        Ok(plan)
    }
}
