//! Patches and settings, as steps that are added to a job's own. So with an upgrade they share its drain, and one reboot.

use nodeagent_proto::{
    Disruption, Effect, Intent, OperationRequest, PatchSet, Patching, Problem, RebootAnswer, Rebooting, Result, Wanted,
};
use serde::{Deserialize, Serialize};

use super::reboot::plan_shield;
use crate::{
    job::{
        draft::Draft,
        envelope::{Ending, Impact, Steps},
        steps::{operate::Operate, read_back::ReadBack},
    },
    settings::Configure,
};

/// The ids of its steps.
pub const DOWNLOAD: &str = "download-updates";
pub const PATCH: &str = "patch";
pub const CONFIGURE: &str = "configure";
pub const ACTIVATE: &str = "activate";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    pub all_updates: bool,
    /// The rollout keeps them: they would not fit a Node's marks.
    #[serde(skip)]
    pub fixed: Option<PatchSet>,
}

impl Patch {
    pub(crate) fn under(&self, restore_point: &str) -> Patching {
        Patching { restore_point: restore_point.into(), all_updates: self.all_updates, fixed: self.fixed.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Upkeep {
    pub patch: Option<Patch>,
    pub configure: Option<Configure>,
    pub no_reboot: bool,
    /// How long the node has to come back.
    pub reboot_seconds: u64,
    pub ignore_findings: Vec<String>,
}

/// What one node turns out to need.
#[derive(Default)]
struct Due {
    installs: bool,
    /// A reboot, or the restart of stale services.
    activates: bool,
    settings: Option<(Wanted, Disruption)>,
    restarts_kubelet: bool,
}

pub(super) fn restore_patches(restore_point: Option<&str>) -> Operate {
    let intent = Intent::RestorePatches { restore_point: restore_point.map(Into::into) };
    Operate::new("restore-patches", "Put back the earlier packages", Effect::Disrupts, intent)
}

pub(super) fn restore_settings(restore_point: Option<&str>) -> Operate {
    let intent = Intent::RestoreSettings { restore_point: restore_point.map(Into::into) };
    Operate::new("restore-settings", "Put back the earlier settings", Effect::Disrupts, intent)
}

impl Upkeep {
    pub fn is_empty(&self) -> bool {
        self.patch.is_none() && self.configure.is_none()
    }

    /// Whether two commands ask for the same end.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let gist = |it: &Self| {
            (it.patch.as_ref().map(|patch| patch.all_updates), it.configure.as_ref().map(|own| own.pool.clone()))
        };
        gist(self) == gist(other)
    }

    /// Such as `install security updates`.
    pub(super) fn titles(&self) -> Vec<String> {
        let patch = self
            .patch
            .as_ref()
            .map(|it| format!("install {} updates", if it.all_updates { "all" } else { "security" }));
        patch.into_iter().chain(self.configure.as_ref().map(|_| "apply settings".into())).collect()
    }

    /// As flags of another command.
    pub(super) fn flags(&self, with_patch: bool) -> String {
        let all = self.patch.as_ref().is_some_and(|patch| patch.all_updates);
        let settings = self
            .configure
            .as_ref()
            .map(|it| if it.pool.is_some() { " -f THE-FILE-THAT-IT-BEGAN-WITH" } else { " --apply-config" });
        let flags =
            [(with_patch && self.patch.is_some()).then_some(" --os-patch"), all.then_some(" --all-updates"), settings];
        flags.into_iter().flatten().collect()
    }

    pub(super) fn activate(&self, name: &str, reboot: Rebooting, patch: Option<&str>) -> Operate {
        let (reboot, intent) = (if self.no_reboot { Rebooting::Never } else { reboot }, patch.map(Into::into));
        let summary = match reboot {
            Rebooting::Never => "Restart the services that run replaced code",
            Rebooting::Always => "Reboot, and wait for a new boot id",
            _ => "Reboot if that is needed, and else restart the services that run replaced code",
        };
        Operate {
            ignore_findings: self.ignore_findings.clone(),
            absence_seconds: Some(self.reboot_seconds.clamp(1, 24 * 3600)),
            ..Operate::new(name, summary, Effect::Disrupts, Intent::Activate { reboot, restore_point: intent })
        }
    }

    async fn plan_patch(
        &self,
        patch: &Patch,
        point: &str,
        draft: &mut Draft,
        steps: &mut Steps,
        due: &mut Due,
    ) -> Result<()> {
        let patching = patch.under(point);
        let preview = draft.agent()?.preview_patch(&patching).await?;
        let (plan, is_due) = (draft.plan(), preview.reboot.answer == RebootAnswer::Required);
        plan.blockers.extend(preview.blockers);
        plan.warnings.extend(preview.left_out.iter().map(|why| format!("Not updated: {why}")));
        let (removed, installed): (Vec<_>, Vec<_>) = preview.changes.iter().partition(|change| change.to.is_none());
        for (lead, changes, remarks) in
            [("It installs", installed, &mut plan.notes), ("It removes", removed, &mut plan.warnings)]
        {
            let changes: Vec<_> = changes.iter().map(ToString::to_string).collect();
            remarks.extend((!changes.is_empty()).then(|| format!("{lead} {}", changes.join(", "))));
        }
        if !preview.stale_services.is_empty() {
            plan.notes.push(format!("These run replaced code already: {}", preview.stale_services.join(", ")));
        }
        due.installs = !preview.changes.is_empty();
        due.activates = due.installs || !preview.stale_services.is_empty() || (is_due && !self.no_reboot);
        match (preview.reboot.answer, self.no_reboot) {
            (RebootAnswer::NotRequired, _) => {}
            (RebootAnswer::Required, false) => plan.notes.push(format!("It needs a reboot: {}", preview.reboot.reason)),
            (RebootAnswer::Required, true) => {
                plan.warnings.push(format!("It is left in need of a reboot: {}", preview.reboot.reason))
            }
            (_, false) if due.installs => {
                plan.warnings.push(format!("It is rebooted, since it may need to be: {}", preview.reboot.reason))
            }
            _ => plan.warnings.push(format!("It is not rebooted, and may need to be: {}", preview.reboot.reason)),
        }
        if due.installs && !preview.is_staged {
            let fixed = patching.fixed.clone().unwrap_or(PatchSet([(preview.platform, preview.changes)].into()));
            let intent = Intent::StagePatches { patching: Patching { fixed: Some(fixed), ..patching } };
            let summary = "Download and verify the updates, and save the packages that they replace";
            steps.operate_while_serving(Operate::new(DOWNLOAD, summary, Effect::None, intent));
        }
        Ok(())
    }

    async fn plan_settings(&self, configure: &Configure, point: &str, draft: &mut Draft, due: &mut Due) -> Result<()> {
        let (wanted, overridden) = configure.wanted(&draft.cluster, &draft.node).await?;
        let agent = draft.agent()?;
        let drift = agent.drift(&wanted).await?;
        draft.plan().warnings.extend(overridden);
        if !drift.local.is_empty() {
            draft.plan().notes.push(format!("These were set on the node, and stay: {}", drift.local.join(", ")));
        }
        if drift.differences.is_empty() || !drift.blockers.is_empty() {
            draft.plan().warnings.extend(drift.warnings);
            draft.plan().blockers.extend(drift.blockers);
            return Ok(());
        }
        let intent =
            Intent::ApplySettings { wanted: wanted.clone(), restore_point: point.into(), up_to: Disruption::Reboot };
        draft.take_remarks(
            &agent.plan(&OperationRequest { ignore_findings: self.ignore_findings.clone(), ..intent.into() }).await?,
        );
        if drift.needs() == Disruption::Reboot && self.no_reboot {
            draft.plan().blockers.push(Problem::blocked("the settings need a reboot", "leave out --no-reboot"));
        }
        (due.restarts_kubelet, due.settings) = (drift.restarts_kubelet, Some((wanted, drift.needs())));
        Ok(())
    }

    /// Whatever would keep the node from coming back refuses the job now, though a patch may turn out to need no reboot.
    async fn check_can_reboot(&self, draft: &mut Draft) -> Result<()> {
        plan_shield(draft, &self.ignore_findings).await?;
        let request = OperationRequest { ignore_findings: self.ignore_findings.clone(), ..Intent::Reboot {}.into() };
        let mut on_host = draft.agent()?.plan(&request).await?;
        for blocker in &mut on_host.blockers {
            blocker.remedy = Some(format!("{}; or add --no-reboot", blocker.remedy.as_deref().unwrap_or("fix that")));
        }
        on_host.warnings.retain(|warning| !draft.record.plan.warnings.contains(warning));
        draft.take_remarks(&on_host);
        Ok(())
    }

    /// Adds what the node needs to `steps`, and returns that in words.
    pub(super) async fn plan(&self, draft: &mut Draft, steps: &mut Steps) -> Result<Vec<String>> {
        if self.is_empty() {
            return Ok(Vec::new());
        }
        if draft.host().await?.system.is_windows() {
            let what = if self.patch.is_some() { "Patching Windows is" } else { "Settings for Windows are" };
            draft.plan().notes.push(format!("{what} not supported"));
            return Ok(Vec::new());
        }
        // A rollout's id, so that its downloads are found at each node's turn.
        let point = &draft.record.facts.rollout.clone().unwrap_or(draft.record.id.clone());
        let (mut due, is_upgraded) = (Due::default(), steps.impact > Impact::None);
        if let Some(patch) = &self.patch {
            self.plan_patch(patch, point, draft, steps, &mut due).await?;
        }
        if let Some(configure) = &self.configure {
            self.plan_settings(configure, point, draft, &mut due).await?;
        }
        let needs = due.settings.as_ref().map(|(_, needs)| *needs);
        let (must_reboot, patched) = (needs == Some(Disruption::Reboot), Some(&**point));
        let may_reboot = !self.no_reboot && (must_reboot || due.activates);
        if may_reboot {
            self.check_can_reboot(draft).await?;
        }
        steps.impact = steps.impact.max(match needs {
            _ if may_reboot => Impact::StopsPods,
            _ if due.activates || needs == Some(Disruption::Drain) => Impact::Drains,
            Some(_) => Impact::TouchesNetwork,
            None => return Ok(Vec::new()),
        });
        if !is_upgraded {
            let restarts = due.activates || due.restarts_kubelet || must_reboot;
            let version = if restarts { draft.installed_version().await? } else { draft.running_version()? };
            steps.ending = if restarts { Ending::At(version) } else { Ending::AsBefore };
            steps.version_if_undone = Some(version);
        }
        // Where an upgrade has no way back, the agent still undoes a part that fails, but the job undoes no other.
        let undoes = steps.version_if_undone.is_some();
        if let Some((wanted, needs)) = due.settings.clone() {
            let up_to = if steps.impact >= Impact::Drains { needs.max(Disruption::Drain) } else { needs };
            steps.operate(configure(wanted, point, up_to, &self.ignore_findings));
            steps.undo_first(undoes.then_some(CONFIGURE), restore_settings(Some(point)));
        }
        if due.installs {
            let intent = Intent::InstallPatches { restore_point: point.clone() };
            steps.operate(Operate::new(
                PATCH,
                "Install the updates, keeping local configuration",
                Effect::Disrupts,
                intent,
            ));
            steps.undo_first(undoes.then_some(PATCH), restore_patches(Some(point)));
        }
        if due.activates || must_reboot {
            let mode = if due.installs { Rebooting::UnlessNeedless } else { Rebooting::IfRequired };
            steps.operate(self.activate(ACTIVATE, if must_reboot { Rebooting::Always } else { mode }, patched));
            steps.undo_last(
                (undoes && must_reboot).then_some(ACTIVATE),
                self.activate("reboot-back", Rebooting::Always, None),
            );
            steps.undo_last(
                (undoes && due.installs).then_some(PATCH),
                self.activate("activate-back", Rebooting::IfRequired, patched),
            );
        }
        if needs.is_some() {
            steps.then(ReadBack::plan(draft, point, due.restarts_kubelet || must_reboot).await);
        }
        let patch =
            due.activates.then(|| if due.installs { "install updates" } else { "restart what is stale" }.to_owned());
        let settings = needs.map(|needs| match needs {
            Disruption::None => "apply settings with no disruption".into(),
            needs => format!("apply settings with a {needs}"),
        });
        Ok(patch.into_iter().chain(settings).collect())
    }
}

pub(super) fn configure(wanted: Wanted, point: &str, up_to: Disruption, ignored: &[String]) -> Operate {
    let (summary, effect) = match up_to {
        Disruption::None => ("Apply the settings", Effect::Changes),
        _ => ("Apply the settings, and restart what must read them", Effect::Disrupts),
    };
    let intent = Intent::ApplySettings { wanted, restore_point: point.into(), up_to };
    Operate { ignore_findings: ignored.into(), ..Operate::new(CONFIGURE, summary, effect, intent) }
}
