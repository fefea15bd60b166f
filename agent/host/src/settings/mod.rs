//! Bringing a node to its settings. Each part compares what is wanted with what is there, and adds to one
//! [`Transition`], which is shown, stored before the first write, carried out, read back and undone.

mod applied;
mod control_plane;
mod kernel;
mod kubelet;
mod manifest_text;
mod registries;
mod transition;

use std::path::Path;

pub use applied::Applied;
pub use control_plane::learn_origins;
pub use kubelet::changes_that_need_a_drain;
use nodeagent_proto::{Context, Difference, Disruption, Drift, Problem, Result, Unit, Wanted};
pub(crate) use registries::is_ours as is_our_registry;
pub use transition::Transition;

use self::transition::FileChange;
use crate::{Host, distribution::Installed, files};

/// The first line of each file that is wholly ours.
const MARK: &str = "# Written by `nodeagent config apply`, which replaces any edit.\n";

pub struct Draft<'a> {
    host: &'a Host,
    wanted: &'a Wanted,
    /// As it will be afterwards.
    applied: Applied,
    pub drift: Drift,
    pub transition: Transition,
}

/// An edit must not change what it does not mean to, so nothing is decoded.
fn text_of(file: &Path) -> Result<Option<String>> {
    files::read(file)?.map(String::from_utf8).transpose().context(format!("reading {}", file.display()))
}

impl<'a> Draft<'a> {
    /// Changes nothing.
    pub async fn make(host: &'a Host, wanted: &'a Wanted) -> Result<Self> {
        wanted.settings.check()?;
        let applied = Applied::read(&host.paths)?;
        let mut draft = Self { host, wanted, applied, drift: Drift::default(), transition: Transition::default() };
        if host.services.windows().is_some() {
            draft.drift.warnings.push("Settings are not supported on Windows".into());
            return Ok(draft);
        }
        draft.plan_kernel().await?;
        if let Some(distribution) = Installed::find(&host.paths) {
            let has_more = !wanted.settings.kubelet.is_empty() || !wanted.settings.registries.is_empty();
            draft.drift.blockers.extend(has_more.then(|| distribution.refusal()));
        } else {
            draft.plan_registries().await?;
            draft.plan_kubelet().await?;
            draft.plan_control_plane().await?;
        }
        draft.keep_own(&host.paths.applied_settings(), Some(draft.applied.to_json()))?;
        if draft.drift.needs() == Disruption::Reboot {
            draft.transition.restarts.clear();
        }
        draft.drift.restarts_kubelet = draft.transition.restarts.contains(&Unit::Kubelet);
        draft.transition.differences.clone_from(&draft.drift.differences);
        Ok(draft)
    }

    fn differs(&mut self, setting: String, from: impl ToString, to: impl ToString, needs: Disruption) {
        self.drift.differences.push(Difference { setting, from: from.to_string(), to: to.to_string(), needs });
    }

    fn block(&mut self, detail: String, remedy: impl std::fmt::Display) {
        self.drift.blockers.push(Problem::blocked(detail, remedy));
    }

    fn restart(&mut self, unit: Unit) {
        if !self.transition.restarts.contains(&unit) {
            self.transition.restarts.push(unit);
        }
    }

    /// `None` removes the file.
    fn replace(&mut self, file: &Path, after: Option<String>) -> Result<()> {
        let change = FileChange::of(&self.host.paths, file, after)?;
        self.transition.files.extend((change.before != change.after).then_some(change));
        Ok(())
    }

    /// For the agent's own state, which an undo puts back whatever has been learnt since.
    fn keep_own(&mut self, file: &Path, after: Option<String>) -> Result<()> {
        self.transition.files.push(FileChange { is_state: true, ..FileChange::of(&self.host.paths, file, after)? });
        Ok(())
    }

    /// What a file of ours holds below its mark. Someone else's file of that name blocks.
    fn own_text(&mut self, file: &Path) -> Result<String> {
        let text = text_of(file)?;
        if text.as_ref().is_some_and(|text| !text.starts_with(MARK)) {
            let shown = self.host.paths.show(file);
            self.block(format!("{shown} was not written by nodeagent, and stays as it is"), "move it away first");
        }
        Ok(text.unwrap_or_default().strip_prefix(MARK).unwrap_or_default().into())
    }

    fn replace_own(&mut self, file: &Path, text: &str) -> Result<()> {
        self.replace(file, (!text.is_empty()).then(|| format!("{MARK}{text}")))
    }
}
