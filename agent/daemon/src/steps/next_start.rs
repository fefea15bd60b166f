//! Asking the next kubelet, kubeadm and containerd whether they would work here, before anything is changed.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Host, boot, files,
    kubelet::{self, Flag},
    launch::{Launch, setting},
    runtime::migration::Migration,
    services::Argument,
};
use nodeagent_proto::{Code, Effect, Problem, Result, Unit, Version, id};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    DONE, MINUTE, Machine,
    settings::{mend_socket_annotation, open_merge},
    through_outage,
};

pub const OVERRULE: &str = "fix that, or overrule a check with --ignore-preflight-errors NAME";

/// The flag or feature gate that an objection names. Of a flag's value only a number or a yes or no is quoted.
fn culprit(objection: &str, launch: &Launch, config: &Value, config_file: &str) -> Option<Argument> {
    let is_named = |word: &str| objection.split(|c: char| c.is_whitespace() || "\"\\".contains(c)).any(|it| it == word);
    let gates = config["featureGates"].as_object().into_iter().flatten();
    let gates =
        gates.map(|(gate, on)| Argument { text: format!("--feature-gates={gate}={on}"), source: config_file.into() });
    launch.arguments.iter().cloned().chain(gates).find_map(|found| {
        let (name, value) = found.text.split_once('=').unwrap_or((&found.text, "true"));
        if name == "--feature-gates" {
            return value.split([',', '=']).any(is_named).then(|| found.clone());
        }
        let is_plain = value.parse::<bool>().is_ok() || value.parse::<u32>().is_ok();
        let text = if is_plain { found.text.clone() } else { name.to_owned() };
        (name.starts_with('-') && is_named(name)).then(|| Argument { text, source: found.source.clone() })
    })
}

/// Fails if the kubelet among the packages in `packages` would not start here. `config` is what kubeadm's
/// configuration file would hold by then, if that changes.
pub async fn try_kubelet(
    host: &Host,
    packages: &Path,
    version: &str,
    config: Option<&str>,
    scratch: &Path,
) -> Result<()> {
    let (paths, mut launch) = (&host.paths, host.launch(Unit::Kubelet).await?.without_retired_flag(&host.paths)?);
    let (own_file, trial_file) = (launch.kubelet_config_file(paths), scratch.join("config.yaml"));
    let binary = host.packages.program(packages, "kubelet", scratch).await?.unwrap_or(launch.program.clone());
    if let Some(config) = config.filter(|_| own_file == paths.kubelet_config()) {
        files::write(&trial_file, config, 0o600)?;
        if Flag::last(&launch.flags(), "config").is_some() {
            launch
                .arguments
                .push(Argument { text: format!("--config={}", trial_file.display()), source: String::new() });
        }
    }
    let file = if trial_file.exists() { &trial_file } else { &own_file };
    let settings = launch.with_drop_ins(paths, files::read_yaml(file).ok().flatten().unwrap_or_default())?;
    let objection = host.kubelet.objection(&binary, &launch.words()).await?;
    let Some(objection) = objection.or_else(|| kubelet::obstacle(paths, &launch.flags(), &settings)) else {
        return Ok(());
    };
    let shown_file = paths.show(&own_file);
    let objection = objection.replace(&trial_file.display().to_string(), &shown_file);
    let remedy = match culprit(&objection, &launch, &settings, &shown_file) {
        Some(found) => format!("remove {} from {}", found.text, found.source),
        None => format!("correct that in the kubelet's flags, {shown_file} or kube-system/kubelet-config"),
    };
    let detail = format!("kubelet {version} would not start with this node's flags and settings: {objection}");
    Err(Problem::blocked(detail, format!("{remedy}, then run the same command again"))
        .finding(id::KUBELET_CANNOT_START))
}

/// A setting that arrives from the cluster may forbid the swap that the node runs with.
pub fn check_swap(host: &Host, launch: &Launch, merged: Value) -> Result<()> {
    let (paths, flags) = (&host.paths, launch.flags());
    let allows =
        |config: &Value| setting(&flags, config, "fail-swap-on", "/failSwapOn").is_some_and(|it| it == "false");
    let is_allowed_now = launch.kubelet_config(paths).is_ok_and(|config| allows(&config));
    if is_allowed_now && !allows(&launch.with_drop_ins(paths, merged)?) && !boot::active_swap(paths).is_empty() {
        let detail = "swap is on, and the kubelet's new configuration no longer has failSwapOn: false";
        return Err(Problem::blocked(detail, "turn swap off, or keep that setting").finding(id::SWAP_ON));
    }
    Ok(())
}

impl Machine {
    fn scratch(&self) -> Result<PathBuf> {
        let dir = self.state.work().join("trial");
        files::remove(&dir).map(|()| dir)
    }
}

#[derive(Serialize, Deserialize)]
pub struct CheckKubelet {
    pub version: String,
    /// Whether the node's own settings carry over.
    pub local_settings: bool,
    /// For a pin, which leaves the configuration as it is.
    #[serde(default)]
    pub keeps_config: bool,
}

impl Action for CheckKubelet {
    type Context = Machine;
    const NAME: &'static str = "check-flags";

    fn summary(&self) -> String {
        "Check this node's flags and settings against the new kubelet".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, mut config) = (&machine.host, None);
        let launch = match host.launch(Unit::Kubelet).await {
            // A wrapper hides the flags of a kubelet that is down, which this upgrade may be the cure for.
            Err(problem) if problem.code == Code::Blocked => {
                notes.say(format!("not checked: {}", problem.detail));
                return DONE;
            }
            launch => launch?,
        };
        if !self.keeps_config && launch.kubelet_config_file(&host.paths) == host.paths.kubelet_config() {
            let cluster = host.apiserver.kubelet_config().await.ok();
            let merge =
                open_merge(host, &machine.state.kubelet_files(&host.paths)?, cluster.as_ref(), self.local_settings)?;
            check_swap(host, &launch, merge.result())?;
            config = Some(merge.result().to_string());
        }
        let (staged, scratch) = (host.packages.staged(&self.version), machine.scratch()?);
        let verdict = try_kubelet(host, &staged, &self.version, config.as_deref(), &scratch).await;
        verdict.and(files::remove(&scratch))?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct CheckUpgradeNode {
    pub version: String,
    pub ignored: Vec<String>,
}

impl Action for CheckUpgradeNode {
    type Context = Machine;
    const NAME: &'static str = "check-upgrade-node";

    fn summary(&self) -> String {
        "Run the new kubeadm's checks of the node".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, scratch) = (&machine.host, machine.scratch()?);
        let program = host.packages.program(&host.packages.staged(&self.version), "kubeadm", &scratch).await?;
        let program = program.unwrap_or("kubeadm".into());
        through_outage(notes, || mend_socket_annotation(host, Version::within(&self.version), notes)).await?;
        let verdict = through_outage(notes, || host.kubeadm.check_upgrade_node(&program, &self.ignored)).await;
        verdict.map_err(|problem| problem.remedy(OVERRULE)).and(files::remove(&scratch))?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct CheckRuntime {
    pub version: String,
}

impl Action for CheckRuntime {
    type Context = Machine;
    const NAME: &'static str = "check-runtime";

    fn summary(&self) -> String {
        "Check this node's configuration against the new containerd".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        let (host, scratch) = (&machine.host, machine.scratch()?);
        let (launch, staged) = (host.launch(Unit::Containerd).await?, host.packages.runtime()?.staged(&self.version));
        let config = launch.containerd_config(&host.paths);
        let program = host.packages.program(&staged, "containerd", &scratch).await?.unwrap_or(launch.program);
        let migration =
            Version::within(&self.version).map(|to| Migration::plan(&host.paths, &config, to)).transpose()?;
        let migrated = migration.as_ref().and_then(Migration::config);
        let tried = if migrated.is_some() { scratch.join("config.toml") } else { config.clone() };
        migrated.map_or(Ok(()), |text| files::write(&tried, text, 0o600))?;
        let objection = host.runtime.objection(&program, &tried).await?;
        files::remove(&scratch)?;
        let Some(objection) = objection else { return DONE };
        let remedy = format!("correct {}, or choose another version", host.paths.show(&config));
        let detail = format!("containerd {} would not start: {objection}", self.version);
        Err(Problem::blocked(detail, remedy).finding(id::RUNTIME_CANNOT_START).into())
    }
}
