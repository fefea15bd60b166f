//! Carrying the node's own kubelet settings through an upgrade.

use std::{path::PathBuf, time::Duration};

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{Host, Paths, archive, files, kubeadm, kubelet, services::Argument};
use nodeagent_proto::{Effect, Problem, Result, Unit, Version};
use serde::{Deserialize, Serialize};

use super::{DONE, MINUTE, Machine, patiently, through_outage};

/// kubeadm wrote this flag for years, and kubelets from 1.35 refuse it.
const RETIRED_FLAG: &str = "pod-infra-container-image";

impl Machine {
    /// The node's files as [`KeepSettings`] found them.
    pub(super) fn kept(&self) -> Paths {
        Paths::at(self.state.work().join("kept"))
    }

    pub(super) fn write_patches(&self, local_settings: bool) -> Result<PathBuf> {
        let dir = self.state.work().join("patches");
        let settings = if local_settings { kubelet::local_config(&self.kept())? } else { serde_json::json!({}) };
        kubeadm::write_patches(&dir, &settings).map(|()| dir)
    }
}

#[derive(Serialize, Deserialize)]
pub struct CheckKubeletFlags {
    pub version: String,
    /// Whether the feature gates in the node's own configuration carry over.
    pub local_settings: bool,
}

impl Action for CheckKubeletFlags {
    type Context = Machine;
    const NAME: &'static str = "check-flags";

    fn summary(&self) -> String {
        "Check this node's kubelet flags against the new kubelet".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, Machine { host, state, .. }: &Machine, _: &Notes) -> StepResult {
        host.services.reload(Unit::Kubelet).await?;
        let mut arguments = host.services.arguments(Unit::Kubelet).await?;
        let kubeadms_file = host.paths.kubelet_flags().display().to_string();
        arguments
            .retain(|found| !(found.source == kubeadms_file && found.text.starts_with(&format!("--{RETIRED_FLAG}="))));
        let config = kubelet::local_config(&host.paths)?;
        let gates = config["featureGates"].as_object().filter(|_| self.local_settings).into_iter().flatten();
        let source = host.paths.kubelet_config().display().to_string();
        arguments.extend(
            gates.map(|(gate, on)| Argument { text: format!("--feature-gates={gate}={on}"), source: source.clone() }),
        );
        let scratch = state.work().join("kubelet");
        let binary = host.packages.staged_kubelet(&self.version, &scratch).await?;
        let objection = host
            .kubelet
            .objection(&binary, &arguments.iter().map(|found| found.text.clone()).collect::<Vec<_>>())
            .await?;
        files::remove(&scratch)?;
        let Some(objection) = objection else { return DONE };
        let names_it =
            |flag: &str| objection.split(|c: char| c.is_whitespace() || "\"\\".contains(c)).any(|word| word == flag);
        let culprit = arguments.iter().find(|found| match found.text.strip_prefix("--feature-gates=") {
            Some(gates) => gates.split([',', '=']).any(names_it),
            None => found.text.starts_with('-') && found.text.split('=').next().is_some_and(names_it),
        });
        let remedy = match culprit {
            Some(found) => format!("remove {} from {}, then run the same command again", found.text, found.source),
            None => "correct the kubelet's flags, then run the same command again".into(),
        };
        Err(Problem::blocked(
            format!("kubelet {} would not start with this node's flags: {objection}", self.version),
            remedy,
        )
        .into())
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
        "Set aside static pods, and local kubelet settings and flags".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, kept) = (&machine.host, machine.kept());
        // Waited for here, while the kubelet is still whole, and not between a reset and a join.
        let lock_is_free = || async {
            let holder = host.packages.check().await.ok().flatten().filter(|_| self.restore_point.is_some());
            holder.map_or(Ok(()), |holder| {
                Err(Problem::blocked(format!("{holder} holds the package manager's lock"), "let it finish"))
            })
        };
        patiently(MINUTE * 5, notes, lock_is_free).await?;
        let point = self.restore_point.as_deref().map(|name| machine.state.restore_point(name)).transpose()?;
        if !kept.root().exists() {
            // After a failed attempt that was left as it was, the node's settings are only in the restore point.
            let earlier = point.as_ref().filter(|_| !host.paths.kubelet_config().exists()).map(|point| point.files());
            let source = earlier.as_ref().unwrap_or(&host.paths);
            files::build_dir(kept.root(), async |dir| archive::capture(source, &host.mounts.all()?, &Paths::at(dir)))
                .await?;
        }
        point.map_or(Ok(()), |point| files::write(&point.touched(), "", 0o600))?;
        DONE
    }
}

/// What kubeadm leaves undone when it has written the kubelet's configuration.
pub fn finish_config(host: &Host, version: Version) -> Result<()> {
    if version.series() >= (1, 35) {
        kubelet::drop_flag(&host.paths, RETIRED_FLAG)?;
    }
    archive::sync(&host.paths, &host.mounts.all()?)
}

#[derive(Serialize, Deserialize)]
pub struct UpgradeConfig {
    pub version: Version,
    pub local_settings: bool,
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
        let (host, patches) = (&machine.host, machine.write_patches(self.local_settings)?);
        through_outage(notes, || host.kubeadm.upgrade_node(&patches)).await?;
        finish_config(host, self.version)?;
        DONE
    }
}
