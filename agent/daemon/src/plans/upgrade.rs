//! The host's two halves of a worker's upgrade: preparing while it serves, and replacing once it is drained.

use ipnet::IpNet;
use nodeagent_engine::PlanBuilder;
use nodeagent_host::{Paths, files, kubelet, minors, network::Configs, os, settings};
use nodeagent_proto::{
    Discovery, Membership, Overrides, Plan, Problem, Result, ServiceAction, Strategy, Unit, Upgrade, Version,
};

use super::{
    Planner,
    packages::{undo_changes, update_repository},
};
use crate::{
    doctor::Purpose,
    steps::{
        bridge::SettleBridge,
        join::{CheckJoin, Join, ProveToken},
        network::CleanNetwork,
        next_start::{CheckKubelet, CheckUpgradeNode},
        packages::{Download, InstallTools},
        reset::{OF_A_JOIN, Reset, check_foreign_mounts},
        restore::{RestoreKubelet, RestorePackages, SaveRestorePoint},
        service::ControlService,
        settings::{KeepSettings, RecordBase, UpgradeConfig},
    },
};

/// Keeps only the pins of the node's own CA. That is what makes a rejoin safe for the operator role.
fn same_cluster(discovery: &Discovery, member: &Membership) -> Result<Discovery> {
    discovery.check()?;
    let mut discovery = discovery.clone();
    discovery.ca_cert_hashes.retain(|hash| member.ca_cert_hashes.contains(hash));
    if discovery.ca_cert_hashes.is_empty() {
        let detail = format!("this node belongs to another cluster, at {}", member.server);
        return Err(Problem::blocked(detail, "check --context and --kubeconfig"));
    }
    Ok(discovery)
}

fn add_rollback(plan: &mut Plan, upgrade: &Upgrade) {
    if !upgrade.no_rollback {
        undo_changes(plan, RestorePackages { restore_point: Some(upgrade.restore_point.clone()) });
        undo_changes(plan, RestoreKubelet { restore_point: upgrade.restore_point.clone() });
    }
}

impl Planner<'_> {
    /// Who the node is, and where its files are: on the machine, or only in the restore point after a failed rejoin.
    fn member(&self, upgrade: &Upgrade, strategy: Strategy) -> Result<(Membership, Paths)> {
        let saved = self.state.restore_point(&upgrade.restore_point)?.files();
        let live = kubelet::membership(&self.host.paths);
        match (live, kubelet::membership(&saved)) {
            (Ok(Some(member)), _) => Ok((member, self.host.paths.clone())),
            (_, Ok(Some(member))) if strategy == Strategy::Rejoin => Ok((member, saved)),
            (_, Ok(Some(_))) => Err(Problem::blocked(
                "a failed rejoin left this node reset",
                "use --strategy rejoin, or `nodeagent rollback`",
            )),
            (Err(problem), _) => Err(problem),
            (Ok(None), _) => Err(Problem::blocked(
                "this machine has not joined a cluster",
                "use `nodeagent packages pin`, then `nodeagent join`",
            )),
        }
    }

    /// Nothing shows what an edited file held before, so any of them may cost a running pod its place.
    async fn risks_of_a_restart(&self) -> Vec<String> {
        let (host, paths) = (self.host, &self.host.paths);
        let (Ok(kubelet), Ok(launch)) = tokio::join!(host.services.state(Unit::Kubelet), host.launch(Unit::Kubelet))
        else {
            return Vec::new();
        };
        let edited = kubelet.since.into_iter().flat_map(|at| launch.edited_since(paths, at));
        let flags = kubelet.pid.into_iter().flat_map(|pid| launch.flags_unlike(paths, pid));
        let edits = edited.map(|file| paths.show(&file)).chain(flags.map(|name| format!("--{name}")));
        let gate =
            minors::gate_that_forgets_readiness(&launch.flags(), &launch.kubelet_config(paths).unwrap_or_default());
        edits.map(|what| format!("an edit of {what} since it started")).chain(gate.map(Into::into)).collect()
    }

    pub(super) async fn prepare(
        &self,
        upgrade: &Upgrade,
        strategy: Strategy,
        discovery: Option<&Discovery>,
        prove: bool,
    ) -> Result<Plan> {
        let (member, files) = self.member(upgrade, strategy)?;
        let discovery = discovery.map(|discovery| same_cluster(discovery, &member)).transpose()?;
        let mut plan = Plan::new(format!("prepare to upgrade to {}", upgrade.version));
        plan.facts.insert("node_name".into(), member.node_name.clone());
        let resolution = self.resolve(&mut plan, &upgrade.version).await?;
        if !upgrade.no_rollback && self.state.restore_point(&upgrade.restore_point)?.header()?.is_none() {
            plan.require(self.host.packages.check_can_save(&resolution.changes).await);
        }
        let purpose = if strategy == Strategy::Rejoin { Purpose::Rejoin } else { Purpose::InPlace };
        let (evidence, cluster) = tokio::join!(self.examine(&mut plan, purpose), self.host.apiserver.kubelet_config());
        let merged = self.plan_merge(&mut plan, upgrade, &cluster)?;
        let now = files::read_yaml(&files.kubelet_config()).ok().flatten();
        let harsh = now.zip(merged.as_ref()).map(|(now, then)| settings::changes_that_need_a_drain(&now, then));
        let harsh = [harsh.unwrap_or_default(), self.risks_of_a_restart().await].concat();
        plan.facts.insert("settings_that_need_a_drain".into(), harsh.join(", "));
        self.check_later_versions(&mut plan).await?;
        // What one minor needs, every later one needs too.
        let last = self.later_versions.last().unwrap_or(&upgrade.version);
        self.check_needs(&mut plan, last.series(), merged).await?;
        let names = files::list(&self.host.paths.manifests())?.into_iter().map(|path| files::name_of(&path));
        let static_pods: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        if !static_pods.is_empty() {
            plan.notes.push(format!("These static pods stay on the node, and may restart: {}", static_pods.join(", ")));
        }
        plan.facts
            .extend(evidence.package_version("kubelet").map(|version| ("kubelet_version".into(), version.to_string())));
        let discovery = discovery.filter(|_| prove && strategy == Strategy::Rejoin);
        if strategy == Strategy::Rejoin {
            plan.require(check_foreign_mounts(self.host, &OF_A_JOIN));
            plan.notes.push("DaemonSet pods restart, and keep their emptyDir volumes".into());
            if self.bridge_is_stale(&evidence.pod_ranges().iter().map(ToString::to_string).collect::<Vec<_>>())? {
                plan.facts.insert("stale_network".into(), "true".into());
                plan.notes.push("cni0 does not fit the Node's podCIDR, so the network is cleaned too".into());
            }
            if let Some(discovery) = discovery.clone() {
                plan.then(ProveToken { discovery, node_name: member.node_name.clone() });
            }
        } else {
            // kubeadm upgrade node reads the cluster's settings as the kubelet.
            let remedy = "if its certificate has expired, use --strategy rejoin";
            plan.require(cluster.map_err(|problem| problem.during("as the kubelet").remedy(remedy)));
        }
        let (version, ignored) = (|| resolution.version.clone(), self.ignored_checks(upgrade, &Overrides::default())?);
        let local_settings = !upgrade.cluster_kubelet_config;
        plan.then(RecordBase { winner: self.conflicts }).then(Download { version: version() }).then(CheckKubelet {
            version: version(),
            local_settings,
            keeps_config: false,
        });
        // A control plane's checks need its new images, so they come later.
        if strategy == Strategy::InPlace && !kubelet::is_control_plane(&self.host.paths) {
            let check = |kubeadm| minors::check_upgrade_node(kubeadm, &member.node_name, &os::hostname());
            plan.require(Version::within(&version()).map_or(Ok(()), check));
            plan.then(CheckUpgradeNode { version: version(), ignored: ignored.clone() });
        }
        plan.then(SaveRestorePoint { name: upgrade.restore_point.clone(), version: version() });
        update_repository(&mut plan, &upgrade.version, &resolution);
        plan.then(InstallTools { version: version() });
        if let Some(discovery) = discovery {
            plan.then(CheckJoin {
                discovery,
                node_name: member.node_name,
                cri_socket: kubelet::cri_socket(&files),
                ignored,
            });
        }
        if !upgrade.no_rollback {
            undo_changes(&mut plan, RestorePackages { restore_point: Some(upgrade.restore_point.clone()) });
        }
        Ok(plan)
    }

    /// The exact version that preparing installed kubeadm at.
    pub(super) async fn prepared_version(&self, upgrade: &Upgrade) -> Result<(String, Version)> {
        let is_saved = self.state.restore_point(&upgrade.restore_point)?.header()?.is_some();
        let kubeadm = self.host.packages.installed().await?.into_iter().find(|package| package.name == "kubeadm");
        let exact =
            kubeadm.map(|package| package.version).filter(|version| is_saved && upgrade.version.matches(version));
        exact.and_then(|exact| Version::within(&exact).map(|version| (exact, version))).ok_or_else(|| {
            let detail = format!(
                "the node has not been prepared for {} under restore point {}",
                upgrade.version, upgrade.restore_point
            );
            Problem::blocked(detail, "run the prepare-upgrade operation first")
        })
    }

    pub(super) async fn upgrade_in_place(&self, upgrade: &Upgrade) -> Result<Plan> {
        self.check_is_worker()?;
        self.member(upgrade, Strategy::InPlace)?;
        let (exact, version) = self.prepared_version(upgrade).await?;
        let mut plan = Plan::new(format!("upgrade in place to {version}"));
        plan.then(KeepSettings { restore_point: Some(upgrade.restore_point.clone()) })
            .then(UpgradeConfig {
                version,
                local_settings: !upgrade.cluster_kubelet_config,
                ignored: self.ignored_checks(upgrade, &Overrides::default())?,
            })
            .then(self.install_step(exact).await?)
            .then(ControlService { action: ServiceAction::Restart, unit: Unit::Kubelet });
        add_rollback(&mut plan, upgrade);
        Ok(plan)
    }

    /// The bridge keeps its address when the Node's range changes, and then no new pod can start.
    fn bridge_is_stale(&self, pod_cidrs: &[String]) -> Result<bool> {
        let not_a_range = |text: &String| {
            Problem::invalid(format!("{text:?} is not an address range"), "send the Node's spec.podCIDRs")
        };
        let ranges =
            pod_cidrs.iter().map(|text| text.parse().map_err(|_| not_a_range(text))).collect::<Result<Vec<IpNet>>>()?;
        let is_outside = |address| !ranges.iter().any(|range| range.contains(address));
        Ok(!ranges.is_empty() && self.host.network.bridge_addresses()?.iter().any(is_outside))
    }

    pub(super) async fn rejoin(
        &self,
        upgrade: &Upgrade,
        discovery: &Discovery,
        clean: bool,
        pod_cidrs: &[String],
    ) -> Result<Plan> {
        self.check_is_worker()?;
        let (member, files) = self.member(upgrade, Strategy::Rejoin)?;
        let discovery = same_cluster(discovery, &member)?;
        let (exact, version) = self.prepared_version(upgrade).await?;
        let (node_name, cri_socket) = (member.node_name, kubelet::cri_socket(&files));
        let mut plan = Plan::new(format!("rejoin at {version}"));
        let proof = || ProveToken { discovery: discovery.clone(), node_name: node_name.clone() };
        plan.then(proof()).then(KeepSettings { restore_point: Some(upgrade.restore_point.clone()) }).then(Reset {
            cri_socket: cri_socket.clone(),
            restart_if_refused: false,
            way_back: Some(proof()),
        });
        let cleans = clean || self.bridge_is_stale(pod_cidrs)?;
        if cleans {
            plan.then(CleanNetwork {
                configs: Configs::Rewritten,
                cri_socket: Some(cri_socket.clone()),
                restart_if_failed: false,
            });
        }
        let local_settings = !upgrade.cluster_kubelet_config;
        plan.then(self.install_step(exact).await?).then(Join {
            discovery,
            node_name,
            cri_socket,
            local_flags: true,
            local_settings,
            enable: false,
            external_cloud: false,
            route: None,
            ignored: self.ignored_checks(upgrade, &Overrides::default())?,
        });
        if cleans && self.host.services.windows().is_none() {
            plan.then(SettleBridge {});
        }
        add_rollback(&mut plan, upgrade);
        Ok(plan)
    }
}
