//! The steps that host plans are made of. A new one is a type that implements `Action`, and a line in the list.

pub mod bridge;
pub mod certificates;
pub mod configure;
pub mod control_plane;
pub mod defragment;
pub mod etcd;
pub mod etcd_restore;
pub mod join;
pub mod join_control_plane;
pub mod leave;
pub mod network;
pub mod next_start;
pub mod packages;
pub mod patches;
pub mod pod_network;
pub mod provision;
pub mod reboot;
pub mod remedies;
pub mod reset;
pub mod restore;
pub mod runtime;
pub mod service;
pub mod settings;
pub mod settling;
pub mod update;
pub mod windows;

use std::{path::Path, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use nodeagent_engine::{Executor, Notes, StepResult, Stop, actions};
use nodeagent_host::{Host, files};
use nodeagent_proto::{Code, Effect, Problem, Result, SecretFiles, Step, Token};
use tokio_util::sync::CancellationToken;

use crate::state::{KEPT_BACKUPS, StateDir};

actions!(Machine:
    certificates::RenewCertificates,
    certificates::ReloadCertificates,
    certificates::RenewKubelet,
    configure::SaveSettings,
    configure::WriteSettings,
    configure::AwaitComponents,
    configure::RestoreSettings,
    control_plane::PullImages,
    control_plane::CheckUpgrade,
    control_plane::UpgradeControlPlane,
    control_plane::Dismantle,
    defragment::Compact,
    defragment::Defragment,
    defragment::ClearAlarm,
    etcd::TakeSnapshot,
    etcd::CheckQuorum,
    etcd::LeaveEtcd,
    etcd::RemoveMember,
    etcd_restore::BuildData,
    etcd_restore::ReplaceData,
    etcd_restore::AwaitServing,
    etcd_restore::FinishRestore,
    join::ProveToken,
    join::CheckJoin,
    join::Join,
    join::AbandonJoin,
    join_control_plane::JoinControlPlane,
    join_control_plane::AbandonControlPlane,
    leave::EraseKeys,
    network::CleanNetwork,
    network::RestoreNetwork,
    next_start::CheckKubelet,
    next_start::CheckUpgradeNode,
    next_start::CheckRuntime,
    packages::Download,
    packages::RenewKey,
    packages::SwitchRepository,
    packages::InstallTools,
    packages::Install,
    packages::Unhold,
    patches::StagePatches,
    patches::InstallPatches,
    patches::RestorePatches,
    patches::RestartServices,
    patches::CheckPatched,
    patches::CheckReach,
    bridge::SettleBridge,
    pod_network::RemoveLinks,
    pod_network::CleanBackend,
    pod_network::ReleaseLeases,
    pod_network::RestartPods,
    pod_network::AwaitNetwork,
    provision::AddRepository,
    provision::LoadModule,
    provision::ConfigureRuntime,
    provision::LayRoute,
    provision::SetSource,
    provision::InstallRelease,
    provision::WriteUnit,
    reboot::Reboot,
    reboot::RebootAgain,
    remedies::RepairPackages,
    remedies::Hold,
    remedies::EnableSysctl,
    remedies::EnableCri,
    remedies::RemoveFile,
    reset::BackUp,
    reset::Reset,
    reset::CheckClean,
    restore::SaveRestorePoint,
    restore::SavePackages,
    restore::RestorePackages,
    restore::RestoreKubelet,
    runtime::DownloadRuntime,
    runtime::SaveRuntime,
    runtime::MigrateRuntime,
    runtime::InstallRuntime,
    runtime::HoldRuntime,
    runtime::RestoreRuntime,
    service::ControlService,
    settings::RecordBase,
    settings::KeepSettings,
    settling::AwaitControlPlane,
    settings::UpgradeConfig,
    update::TryAgent,
    update::ReplaceAgent,
    update::RestoreAgent,
    windows::MakeLayout,
    windows::CreateService,
    windows::DeleteService,
    windows::FirewallRule,
    windows::RemoveOwnFiles,
);

const MINUTE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
const DONE: StepResult = Ok(serde_json::Value::Null);

/// What a step works on: the machine, and one operation's place in the state directory.
pub struct Machine {
    host: Host,
    state: StateDir,
    /// Names this operation's backups and snapshots, and sorts by age.
    stamp: String,
    stopping: CancellationToken,
}

impl Machine {
    pub fn new(host: Host, operation: &str, created: Timestamp, stopping: CancellationToken) -> Self {
        let stamp = format!("{}-{operation}", created.strftime("%Y%m%dT%H%M%SZ"));
        Self { state: StateDir::of(&host.paths), host, stamp, stopping }
    }

    fn token(&self) -> Result<Token> {
        files::read_text(&self.state.token())?.ok_or_else(|| Problem::failed("the operation's token is gone"))?.parse()
    }

    fn secret_files(&self) -> Result<SecretFiles> {
        Ok(files::read_json(&self.state.secret_files())?.unwrap_or_default())
    }

    /// Makes this operation's backup of one kind, once: a second run would copy what the first had already changed.
    async fn back_up(&self, kind: &str, fill: impl AsyncFnOnce(&Path) -> Result<()>) -> Result<std::path::PathBuf> {
        let all = self.state.backups().join(kind);
        let dir = all.join(&self.stamp);
        if !dir.exists() {
            files::build_dir(&dir, fill).await?;
        }
        files::prune(&all, KEPT_BACKUPS).map(|()| dir)
    }
}

#[async_trait]
impl Executor for Machine {
    async fn execute(&self, step: &Step, notes: &Notes) -> StepResult {
        if self.stopping.is_cancelled() {
            return Err(Stop::Interrupted(Problem::failed("the agent is stopping")));
        }
        if step.effect > Effect::None {
            self.host.services.wait_for_jobs(&|text| notes.say(text)).await.map_err(Stop::Interrupted)?;
        }
        match run_step(step, self, notes).await {
            // A shutdown kills jobs and takes D-Bus away. That is no verdict on the step.
            Err(Stop::Failed(problem)) if self.stopping.is_cancelled() => Err(Stop::Interrupted(problem)),
            Err(Stop::Failed(problem)) => Err(Stop::Failed(crate::doctor::translate(problem))),
            outcome => outcome,
        }
    }
}

/// Repeats `check` until it passes or `limit` is up, and returns its last answer.
async fn patiently<T, F: Future<Output = Result<T>>>(
    limit: Duration,
    notes: &Notes,
    check: impl Fn() -> F,
) -> Result<T> {
    let started = tokio::time::Instant::now();
    loop {
        match check().await {
            Err(problem) if started.elapsed() < limit => {
                if started.elapsed() > Duration::from_secs(2) {
                    notes.say(format!("waiting: {problem}"));
                }
                tokio::time::sleep((started.elapsed() / 4).clamp(POLL, Duration::from_secs(1))).await;
            }
            answer => return answer,
        }
    }
}

/// Repeats a call for as long as the apiserver is out of reach. The step's deadline bounds the wait.
async fn through_outage<T, F: Future<Output = Result<T>>>(notes: &Notes, call: impl Fn() -> F) -> Result<T> {
    const SIGNS: [&str; 6] =
        ["dial tcp", "connection reset", "i/o timeout", "Client.Timeout", "TLS handshake timeout", ": EOF"];
    loop {
        match call().await {
            Err(problem)
                if problem.code == Code::Unreachable || SIGNS.iter().any(|sign| problem.detail.contains(sign)) =>
            {
                notes.say(format!("will try again: {problem}"));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            answer => return answer,
        }
    }
}
