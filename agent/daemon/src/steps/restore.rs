//! Saving the node's earlier state, and returning to it.

use std::{path::PathBuf, time::Duration};

use jiff::Timestamp;
use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{Host, Paths, archive, files, kubelet::Credentials};
use nodeagent_proto::{Effect, Problem, Result, ServiceAction, Unit};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    DONE, MINUTE, Machine,
    packages::INSTALL_DEADLINE,
    reset::back_up_files,
    service::{set_kubelet_enabled, start_kubelet, stop_kubelet},
};
use crate::state::{Header, RESTORE_POINT_VERSION, RestorePoint};

async fn save(host: &Host, point: &RestorePoint, version: &str, with_files: bool) -> Result<()> {
    // An existing one is from before an earlier attempt, which is the state worth returning to.
    if point.header()?.is_some() {
        return Ok(());
    }
    files::build_dir(&point.0, async |dir| {
        let draft = RestorePoint(dir.to_owned());
        files::make_dir(&draft.packages(), 0o700)?;
        host.packages.save(version, &draft.packages()).await?;
        if with_files {
            archive::capture(&host.paths, &host.mounts.all()?, &draft.files())?;
        }
        let kubelet_enabled = host.services.state(Unit::Kubelet).await?.enabled;
        let header = Header { version: RESTORE_POINT_VERSION, saved: Timestamp::now(), kubelet_enabled };
        files::write(&draft.header_file(), json!(header).to_string(), 0o600)
    })
    .await
}

impl Machine {
    /// A named restore point, or the one that lasts only as long as this operation.
    fn point(&self, name: Option<&str>) -> Result<RestorePoint> {
        name.map_or_else(|| Ok(RestorePoint(self.state.work().join("before"))), |name| self.state.restore_point(name))
    }
}

#[derive(Serialize, Deserialize)]
pub struct SaveRestorePoint {
    pub name: String,
    pub version: String,
}

impl Action for SaveRestorePoint {
    type Context = Machine;
    const NAME: &'static str = "save";

    fn summary(&self) -> String {
        "Save the current packages, holds, repository, credentials and settings".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        let point = machine.point(Some(&self.name))?;
        save(&machine.host, &point, &self.version, true).await?;
        files::remove_siblings(&point.0)?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct SavePackages {
    pub version: String,
}

impl Action for SavePackages {
    type Context = Machine;
    const NAME: &'static str = "save-packages";

    fn summary(&self) -> String {
        "Save the current packages, holds and repository".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        save(&machine.host, &machine.point(None)?, &self.version, false).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct RestorePackages {
    pub restore_point: Option<String>,
}

impl Action for RestorePackages {
    type Context = Machine;
    const NAME: &'static str = "restore-packages";

    fn summary(&self) -> String {
        "Put back the earlier packages, holds and repository".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        INSTALL_DEADLINE
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, point) = (&machine.host, machine.point(self.restore_point.as_deref())?);
        let header = point
            .header()?
            .ok_or_else(|| Problem::failed(format!("the restore point {} is gone", point.0.display())))?;
        host.packages.restore(&point.packages(), &|text| notes.say(text)).await?;
        if host.services.state(Unit::Kubelet).await?.installed {
            set_kubelet_enabled(host, header.kubelet_enabled).await?;
        }
        host.packages.discard_staged()?;
        DONE
    }
}

/// The archived files that a rollback would write, relative to the root.
pub fn files_to_restore(saved: &Paths, live: &Paths) -> Result<Vec<PathBuf>> {
    let is_valid = |paths: &Paths| {
        let facts = Credentials::read(paths).ok().flatten().and_then(|credentials| credentials.facts().ok());
        facts.is_some_and(|facts| facts.not_after > Timestamp::now())
    };
    // Long after an upgrade, the saved certificate may have expired. The current one is for the same node.
    let keep_credentials = !is_valid(saved) && is_valid(live);
    let mut entries = archive::differences(saved, live)?;
    entries.retain(|entry| {
        let path = live.join(entry);
        let is_credential = path == live.kubeconfig() || files::name_of(&path).starts_with("kubelet-client");
        // A CNI file that exists was written by a pod that is still running.
        let is_live_cni_file = path.starts_with(live.cni_configs()) && path.exists();
        !(is_live_cni_file || (keep_credentials && is_credential))
    });
    Ok(entries)
}

#[derive(Serialize, Deserialize)]
pub struct RestoreKubelet {
    pub restore_point: String,
}

impl Action for RestoreKubelet {
    type Context = Machine;
    const NAME: &'static str = "restore-kubelet";

    fn summary(&self) -> String {
        "Put back the earlier credentials and settings, and wait for a healthy kubelet".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, point) = (&machine.host, machine.point(Some(&self.restore_point))?);
        let (saved, live) = (point.files(), &host.paths);
        let added = [Paths::bootstrap_kubeconfig, Paths::kubelet_instance_config];
        let added: Vec<_> = added
            .iter()
            .filter(|path| !path(&saved).exists())
            .map(|path| path(live))
            .filter(|path| path.exists())
            .collect();
        super::windows::mend_layout(host)?;
        let runs_the_old_binary =
            host.services.state(Unit::Kubelet).await?.pid.is_some_and(|pid| host.kubelet.runs_installed_binary(pid));
        if !(runs_the_old_binary && added.is_empty() && files_to_restore(&saved, live)?.is_empty()) {
            stop_kubelet(host).await?;
            back_up_files(machine).await?;
            added.iter().try_for_each(|path| files::remove(path))?;
            archive::restore(&saved, live, &files_to_restore(&saved, live)?)?;
        }
        start_kubelet(host, ServiceAction::Start, notes).await?;
        files::remove(&point.touched())?;
        DONE
    }
}
