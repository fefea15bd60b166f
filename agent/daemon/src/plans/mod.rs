//! From intent to plan. Planning looks at the machine and changes nothing; what is known to fail becomes a blocker.

mod certificates;
mod configure;
mod control_plane;
mod etcd;
mod fix;
mod membership;
mod needs;
mod network;
mod packages;
mod patches;
mod provision;
mod readiness;
mod reboot;
mod rollback;
mod runtime;
mod settings;
mod update;
mod upgrade;
mod windows;

use membership::Departure;
pub use membership::socket_url;
pub use needs::LEAVE_CGROUP_V1;
use nodeagent_engine::PlanBuilder;
use nodeagent_host::{Host, distribution::Installed, files, kubelet};
use nodeagent_proto::{
    DoctorRequest, Intent, OperationRequest, Plan, Problem, Result, ServiceAction, Side, Token, Unit, VersionRequest,
};

use crate::{
    doctor::{Evidence, Purpose, preflight},
    state::StateDir,
    steps::{etcd::TakeSnapshot, service::ControlService},
};

pub struct Planner<'a> {
    pub host: &'a Host,
    pub state: &'a StateDir,
    /// The name in the agent's certificate.
    pub agent_name: Option<&'a str>,
    pub ignored_findings: &'a [String],
    /// Names of kubeadm's checks.
    pub ignored_checks: &'a [String],
    /// Who wins where node and cluster have both changed a kubelet setting.
    pub conflicts: Option<Side>,
    /// What the node is to take after the upgrade that is planned.
    pub later_versions: &'a [VersionRequest],
}

fn token(request: &OperationRequest) -> Result<&Token> {
    request
        .token
        .as_ref()
        .ok_or_else(|| Problem::invalid("this operation needs a bootstrap token", "send one as `token`"))
}

pub async fn make(planner: &Planner<'_>, request: &OperationRequest) -> Result<Plan> {
    let suits_any_host = matches!(
        request.intent,
        Intent::Service { .. }
            | Intent::Fix {}
            | Intent::Reboot {}
            | Intent::SelfUpdate { .. }
            | Intent::StagePatches { .. }
            | Intent::InstallPatches { .. }
            | Intent::RestorePatches { .. }
            | Intent::ApplySettings { .. }
            | Intent::RestoreSettings { .. }
            | Intent::Activate { .. }
    );
    if let Some(distribution) = Installed::find(&planner.host.paths).filter(|_| !suits_any_host) {
        return Err(distribution.refusal());
    }
    match &request.intent {
        Intent::Service { action, unit } => planner.service(*action, *unit).await,
        Intent::EtcdSnapshot {} => planner.snapshot().await,
        Intent::PinPackages { version } => planner.pin(version).await,
        Intent::UnpinPackages {} => planner.unpin().await,
        Intent::Reset {} => planner.reset(Departure::MayReturn).await,
        Intent::Leave {} => planner.reset(Departure::ForGood).await,
        Intent::CleanNetwork {} => planner.clean_network().await,
        Intent::RestoreNetwork { backup } => planner.restore_network(backup.as_deref()),
        Intent::Fix {} => Ok(planner.fix().await),
        Intent::Join { discovery, node_name, cri_socket } => {
            planner.join(discovery, token(request)?, node_name.as_deref(), cri_socket.as_deref(), request).await
        }
        Intent::PrepareUpgrade { upgrade, strategy, discovery } => {
            planner.check_is_worker()?;
            let provable = discovery.as_ref().filter(|_| request.token.is_some());
            planner.prepare(upgrade, *strategy, discovery.as_ref(), provable.is_some()).await
        }
        Intent::UpgradeInPlace { upgrade } => planner.upgrade_in_place(upgrade).await,
        Intent::Rejoin { upgrade, discovery, clean_network, pod_cidrs } => {
            token(request)?;
            planner.rejoin(upgrade, discovery, *clean_network, pod_cidrs).await
        }
        Intent::Rollback { restore_point } => planner.rollback(restore_point.as_deref()).await,
        Intent::StagePackages { version, cluster_kubelet_config } => {
            planner.stage(version, !cluster_kubelet_config).await
        }
        Intent::PrepareControlPlane { upgrade, discovery, overrides } => {
            planner.prepare_control_plane(upgrade, discovery.as_ref(), overrides).await
        }
        Intent::UpgradeControlPlane { upgrade, overrides } => planner.upgrade_control_plane(upgrade, overrides).await,
        Intent::Reboot {} => planner.reboot().await,
        Intent::StageRuntime { version } => planner.stage_runtime(version).await,
        Intent::PinRuntime { version, restore_point } => planner.pin_runtime(version, restore_point.as_deref()).await,
        Intent::UnpinRuntime {} => planner.unpin_runtime().await,
        Intent::RestoreRuntime { restore_point } => planner.restore_runtime(restore_point),
        Intent::Provision { blueprint } => planner.provision(blueprint).await,
        Intent::RemoveEtcdMember { name } => planner.remove_member(name).await,
        Intent::CreateService { unit } => planner.create_service(*unit).await,
        Intent::DeleteService { unit } => planner.delete_service(*unit).await,
        Intent::SelfUpdate { sha256, allow_downgrade } => planner.self_update(sha256, *allow_downgrade).await,
        Intent::StagePatches { patching } => planner.stage_patches(patching).await,
        Intent::InstallPatches { restore_point } => planner.install_patches(restore_point).await,
        Intent::RestorePatches { restore_point } => planner.restore_patches(restore_point.as_deref()),
        Intent::Activate { reboot, restore_point } => planner.activate(*reboot, restore_point.as_deref()).await,
        Intent::ApplySettings { wanted, restore_point, up_to } => {
            planner.apply_settings(wanted, restore_point, *up_to).await
        }
        Intent::RestoreSettings { restore_point } => planner.restore_settings(restore_point.as_deref()),
        Intent::RenewCertificates {} => planner.renew_certificates().await,
        Intent::RenewKubelet { endpoint } => planner.renew_kubelet(endpoint.as_deref()).await,
        Intent::DefragmentEtcd { name, clear_alarm } => planner.defragment(name, *clear_alarm).await,
        Intent::RestoreEtcd { restore, stage } => planner.restore_etcd(restore, *stage, &request.files).await,
        Intent::JoinControlPlane { discovery, node_name, neighbour } => {
            planner.join_control_plane(discovery, node_name.as_deref(), *neighbour, request).await
        }
    }
}

impl Planner<'_> {
    /// Has doctor's findings block or warn, as suits the purpose.
    async fn examine(&self, plan: &mut Plan, purpose: Purpose) -> Evidence {
        let evidence = Evidence::gather(self.host, &DoctorRequest::default(), self.agent_name).await;
        preflight(plan, &evidence, purpose, self.ignored_findings);
        evidence
    }

    /// Whether the kubelet would come back, with no word from the cluster.
    async fn examine_kubelet(&self, plan: &mut Plan, cured: Option<&str>) {
        let evidence = Evidence::gather_without_cluster(self.host).await;
        let ignored: Vec<_> = self.ignored_findings.iter().cloned().chain(cured.map(Into::into)).collect();
        preflight(plan, &evidence, Purpose::Restart(Unit::Kubelet), &ignored);
        plan.warnings.retain(|warning| cured.is_none_or(|id| !warning.contains(id)));
    }

    async fn service(&self, action: ServiceAction, unit: Unit) -> Result<Plan> {
        let mut plan = Plan::new(format!("{action} {unit}"));
        let paths = &self.host.paths;
        let service = self.host.services.state(unit).await?;
        if !service.installed {
            let remedy =
                self.host.services.windows().map_or("install its package first", |_| "see `nodeagent service create`");
            plan.blockers.push(Problem::blocked(format!("{unit} is not installed"), remedy));
        } else if let Some(found) = Installed::find(paths).filter(|found| found.runs(unit)) {
            plan.title = format!("{action} {}", found.unit);
            let more = if found.is_server() { " and the node's control plane" } else { "" };
            plan.warnings
                .push(format!("One unit, {}, runs the kubelet, containerd{more}, so this applies to all", found.unit));
        } else if unit == Unit::Kubelet && matches!(action, ServiceAction::Start | ServiceAction::Restart) {
            plan.require(self.host.runtime.check_ready(&kubelet::cri_socket(paths)).await);
        }
        // One that is down has nothing to lose.
        if action == ServiceAction::Restart && service.running {
            self.examine(&mut plan, Purpose::Restart(unit)).await;
        }
        if action == ServiceAction::Stop && !matches!(kubelet::membership(paths), Ok(None)) {
            plan.warnings.push("The node will go NotReady, and after five minutes its pods will be evicted".into());
        }
        plan.then(ControlService { action, unit });
        self.mind_dependents(&mut plan, action, unit)?;
        Ok(plan)
    }

    async fn snapshot(&self) -> Result<Plan> {
        let mut plan = Plan::new("take an etcd snapshot");
        if let Some(bytes) = plan.require(self.host.etcd.size().await) {
            // etcd usually shares this disk, and must never be the one to fill it.
            plan.require(files::check_space(&[(self.state.snapshots(), bytes * 2 + (64 << 20))]));
        }
        plan.then(TakeSnapshot {});
        Ok(plan)
    }
}
