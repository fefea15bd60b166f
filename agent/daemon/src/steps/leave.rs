//! Erasing the cluster's keys from a machine that has left it for good.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Paths, control_plane, files,
    owned::{self, Part},
};
use nodeagent_proto::{Effect, Result};
use serde::{Deserialize, Serialize};

use super::{DONE, MINUTE, Machine};

/// The keys that the manifests under `paths` name: those in `/etc/kubernetes`, and those that other software may share.
pub fn named_keys(paths: &Paths) -> (Vec<PathBuf>, Vec<PathBuf>) {
    control_plane::named_keys(paths).into_iter().partition(|key| paths.join(key).starts_with(paths.kubernetes()))
}

/// A CNI keeps its credentials beside its configuration. The files stay, empty, since the backup lists them.
fn empty_credentials(dir: &Path) -> Result<()> {
    for path in files::list(dir)?.iter().filter(|path| !path.is_symlink()) {
        if path.is_dir() {
            empty_credentials(path)?;
        } else if ["kubeconfig", "key", "token"].iter().any(|word| files::name_of(path).contains(word)) {
            files::rewrite(path, "")?;
        }
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct EraseKeys {}

impl Action for EraseKeys {
    type Context = Machine;
    const NAME: &'static str = "erase-keys";

    fn summary(&self) -> String {
        "Erase the cluster's keys and etcd's data from every backup on this machine".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, Machine { host, state, .. }: &Machine, _: &Notes) -> StepResult {
        let backups = |kind: &str| files::list(&state.backups().join(kind));
        for backup in backups("files")?.into_iter().map(|dir| host.paths.copy_at(dir)) {
            // The manifests are gone from the machine by now, so only their copies still name these.
            for key in named_keys(&backup).0 {
                [&host.paths, &backup].iter().try_for_each(|root| files::remove(&root.join(&key)))?;
            }
            owned::remove(&backup, &owned::KEYS)?;
            // It may be a link to the live directory.
            if !backup.cni_configs().is_symlink() {
                empty_credentials(&backup.cni_configs())?;
            }
        }
        backups("fixes")?.iter().try_for_each(|backup| files::remove(&backup.join("bootstrap-kubelet.conf")))?;
        backups("network")?.iter().try_for_each(|backup| empty_credentials(&backup.join("files")))?;
        [state.snapshots(), state.restore_points(), state.settings_points(), host.paths.sent_snapshots()]
            .iter()
            .try_for_each(|dir| files::remove(dir))?;
        owned::remove(&host.paths, &[Part::KubeadmBackups])?;
        files::sync(&host.paths.agent_state())?;
        DONE
    }
}
