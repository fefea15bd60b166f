//! Carrying the kubelet's settings through an upgrade.

use std::{path::PathBuf, time::Duration};

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Host, Paths, files, kubeadm,
    kubelet::{self, Merge},
    minors, owned,
};
use nodeagent_proto::{Effect, Problem, Result, Side, Version};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DONE, MINUTE, Machine, patiently, through_outage};

const SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

impl Machine {
    /// Runs a part of an upgrade that writes the kubelet's credentials or settings, and records what it changes.
    /// It is given those files as they would be without the upgrade.
    pub(super) async fn recording<T, F: Future<Output = Result<T>>>(&self, work: impl FnOnce(Paths) -> F) -> Result<T> {
        let point = self.state.latest_restore_point()?.ok_or_else(|| Problem::failed("the restore point is gone"))?;
        point.changes(&self.host.paths).open()?;
        let outcome = work(point.files()).await;
        // kubeadm outlives an agent that stops, and what it goes on to write is still ours.
        let closed = if self.stopping.is_cancelled() { Ok(()) } else { point.changes(&self.host.paths).close() };
        outcome.and_then(|value| closed.map(|()| value))
    }

    pub(super) fn write_patches(&self, settings: &Value) -> Result<PathBuf> {
        let dir = self.state.work().join("patches");
        kubeadm::write_patches(&dir, settings).map(|()| dir)
    }
}

/// `files` are the machine's, or a copy of them.
pub fn open_merge(host: &Host, files: &Paths, cluster: Option<&Value>, local_settings: bool) -> Result<Merge> {
    let mut merge = Merge::open(files, cluster)?.with_pool(&host.paths)?;
    merge.settle();
    if !local_settings {
        merge.drop_local();
    }
    Ok(merge)
}

pub fn drop_retired_flag(paths: &Paths, kubelet: Option<Version>) -> Result<()> {
    if kubelet.is_some_and(|version| minors::has_removed_flag(version.series(), kubelet::RETIRED_FLAG)) {
        kubelet::drop_flag(paths, kubelet::RETIRED_FLAG)?;
    }
    Ok(())
}

/// What kubeadm leaves undone when it has written the kubelet's configuration.
pub fn finish_config(paths: &Paths, version: Version, merge: &Merge) -> Result<()> {
    drop_retired_flag(paths, Some(version))?;
    owned::sync(paths).and_then(|()| merge.record_applied(paths))
}

/// From 1.34 kubeadm moves the runtime's socket from this annotation into `instance-config.yaml`. With neither, as
/// once that upgrade has been undone, every later `kubeadm upgrade` fails.
pub async fn mend_socket_annotation(host: &Host, kubeadm: Option<Version>, notes: &Notes) -> Result<()> {
    if kubeadm.is_some_and(|version| version.series() >= (1, 34)) && host.paths.kubelet_instance_config().exists() {
        return Ok(());
    }
    let Some(member) = kubelet::membership(&host.paths)? else { return Ok(()) };
    let node = host.apiserver.node(&member.node_name).await?;
    if !node.is_null() && node["metadata"]["annotations"][SOCKET_ANNOTATION].is_null() {
        host.apiserver.annotate(&node, SOCKET_ANNOTATION, &kubelet::cri_socket(&host.paths)).await?;
        notes.say(format!("put back the Node's annotation {SOCKET_ANNOTATION}"));
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct RecordBase {
    pub winner: Option<Side>,
}

impl Action for RecordBase {
    type Context = Machine;
    const NAME: &'static str = "record-base";

    fn summary(&self) -> String {
        "Record which kubelet settings are local".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE
    }

    async fn run(&self, Machine { host, state, .. }: &Machine, _: &Notes) -> StepResult {
        let files = state.kubelet_files(&host.paths)?;
        // A rejoin may be the cure for a kubelet that the cluster no longer lets in.
        let mut merge =
            Merge::open(&files, host.apiserver.kubelet_config().await.ok().as_ref())?.with_pool(&host.paths)?;
        merge.choose(self.winner);
        merge.record(&files)?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct KeepSettings {
    pub restore_point: Option<String>,
}

impl Action for KeepSettings {
    type Context = Machine;
    const NAME: &'static str = "keep-settings";

    fn summary(&self) -> String {
        "Bring the restore point up to date with the kubelet's settings and credentials".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let Some(name) = &self.restore_point else { return DONE };
        // Waited for here, while the kubelet is still whole, and not between a reset and a join.
        let lock_is_free = || async {
            machine.host.packages.check().await.ok().flatten().map_or(Ok(()), |holder| {
                Err(Problem::blocked(format!("{holder} holds the package manager's lock"), "let it finish"))
            })
        };
        patiently(MINUTE * 5, notes, lock_is_free).await?;
        machine.recording(|_| async { Ok(()) }).await?;
        files::write(&machine.state.restore_point(name)?.touched(), "", 0o600)?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct UpgradeConfig {
    pub version: Version,
    pub local_settings: bool,
    #[serde(default)]
    pub ignored: Vec<String>,
}

impl Action for UpgradeConfig {
    type Context = Machine;
    const NAME: &'static str = "upgrade-config";

    fn summary(&self) -> String {
        "Run kubeadm upgrade node".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 15
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let host = &machine.host;
        // Each try is recorded by itself, so that an edit during a long outage is not taken for ours.
        let attempt = || async {
            let cluster = host.apiserver.kubelet_config().await?;
            let upgrade = |before: Paths| async move {
                let merge = open_merge(host, &before, Some(&cluster), self.local_settings)?;
                host.kubeadm.upgrade_node(&machine.write_patches(&merge.patch())?, &self.ignored).await?;
                finish_config(&host.paths, self.version, &merge)
            };
            machine.recording(upgrade).await
        };
        through_outage(notes, attempt).await?;
        DONE
    }
}
