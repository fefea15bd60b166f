//! Upgrading a control plane, and taking one out of its cluster.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::{
    add_ons::{self, AddOn, Choice},
    control_plane::{StaticPod, describe_lost, is_patched, lines_lost, manifest},
    etcd, files, minors, static_pods,
};
use nodeagent_proto::{
    Discovery, Overrides, Plan, Problem, RestoreStage, Result, ServiceAction, Strategy, Unit, Upgrade, Version,
    VersionRequest, check_node_name, id,
};

use super::{Planner, membership::Departure};
use crate::steps::{
    control_plane::{CheckUpgrade, Dismantle, PullImages, UpgradeControlPlane},
    etcd::{CheckQuorum, LeaveEtcd, RemoveMember, TakeSnapshot},
    next_start::CheckUpgradeNode,
    service::ControlService,
    settings::KeepSettings,
    settling::AwaitControlPlane,
};

/// This node's apiserver, and what kubeadm last took the whole cluster to.
#[derive(Clone, Copy)]
struct Versions {
    running: Version,
    cluster: Version,
}

impl Versions {
    fn check_target(self, target: Version) -> Result<()> {
        let Self { running, cluster } = self;
        if running < cluster && target != cluster {
            let detail =
                format!("the upgrade of the control planes to {cluster} is unfinished: this one runs {running}");
            return Err(Problem::blocked(detail, format!("finish it first, with --to {cluster}")));
        }
        if target < running {
            let detail = format!("the control plane runs {running}, and cannot go back to {target}");
            return Err(Problem::blocked(detail, "leave the control planes out"));
        }
        Ok(())
    }
}

impl Planner<'_> {
    async fn control_plane_versions(&self, upgrade: &Upgrade) -> Result<Versions> {
        let running = StaticPod::read(&self.host.paths, "kube-apiserver")?.and_then(|pod| pod.version());
        let running = running.ok_or_else(|| {
            Problem::blocked(
                "this node has no kube-apiserver manifest that names a version",
                "name a kubeadm control plane",
            )
        })?;
        running.check_control_plane_hop(upgrade.version.series())?;
        let config = self.host.apiserver.cluster_config().await?;
        let cluster = config["kubernetesVersion"].as_str().and_then(Version::within).ok_or_else(|| {
            Problem::blocked("kube-system/kubeadm-config names no version", "only kubeadm clusters can be upgraded")
        })?;
        Ok(Versions { running, cluster })
    }

    fn has_etcd_member(&self) -> bool {
        manifest(&self.host.paths, "etcd").exists()
    }

    /// Whether the machine has a member of any kind, or an apiserver that uses an external etcd.
    pub(super) fn reaches_etcd(&self) -> bool {
        !matches!(etcd::Access::find(&self.host.paths), Ok(None))
    }

    /// For whatever restarts this node's part of the control plane.
    pub(super) async fn check_quorum(&self, plan: &mut Plan) {
        if !self.reaches_etcd() {
            return plan.warnings.push("The apiserver's manifest names no etcd, so its health is not checked".into());
        }
        let Some(members) = plan.require(self.host.etcd.members().await) else { return };
        match plan.require(etcd::check_can_restart(&members)) {
            Some(true) if !members.iter().any(|member| member.is_own) => {
                plan.notes.push("etcd runs elsewhere, and has its quorum".into())
            }
            Some(true) => plan.notes.push("etcd keeps its quorum while this member restarts".into()),
            Some(false) => plan.warnings.push(
                "etcd cannot spare this member, so the cluster's API is away while it restarts; running pods go on"
                    .into(),
            ),
            None => {}
        }
    }

    /// kubeadm writes the static pods afresh, from the cluster's configuration.
    async fn manifest_edits(&self, versions: Versions) -> Result<Vec<String>> {
        // Another minor of kubeadm has other probes and the like, so there only flags and volumes tell of an edit.
        let (wrote, kubeadm) =
            (versions.running.min(versions.cluster).series(), self.host.kubeadm.version().await?.series());
        let is_edit = |line: &str| {
            !line.contains(": image: ")
                && !minors::is_dropped_mount(wrote, kubeadm, line)
                && (wrote == kubeadm || [": --", "path: ", "Path: "].iter().any(|it| line.contains(it)))
        };
        let mut lost = lines_lost(&self.host.kubeadm.manifest_diff(versions.running).await?);
        lost.retain(|line| is_edit(line));
        if let Some(pod) = StaticPod::read(&self.host.paths, "etcd")? {
            lost.extend(etcd::edits(&pod, &self.host.apiserver.cluster_config().await?));
        }
        lost.retain(|line| !is_patched(&self.host.paths, line));
        Ok(lost.iter().map(|line| describe_lost(line)).collect())
    }

    async fn check_manifest_edits(&self, plan: &mut Plan, versions: Versions, discard: bool) {
        if self.host.paths.kubeadm_patches().is_dir() {
            plan.notes.push("kubeadm applies the patches in /etc/kubernetes/patches".into());
        }
        let (detail, way_out) = match self.manifest_edits(versions).await {
            Ok(lines) if lines.is_empty() => return,
            Ok(lines) => (
                format!("kubeadm drops these lines of the static pods:\n{}", lines[..lines.len().min(20)].join("\n")),
                "put them in kube-system/kubeadm-config or in /etc/kubernetes/patches",
            ),
            Err(problem) => {
                (format!("kubeadm drops edits of the static pods, and cannot list them: {problem}"), "fix that")
            }
        };
        match discard {
            true => plan.warnings.push(detail),
            false => {
                plan.blockers.push(Problem::blocked(detail, format!("{way_out}, or add --discard-manifest-edits")))
            }
        }
    }

    async fn check_add_ons(&self, plan: &mut Plan, version: Version, discard: bool) {
        for (add_on, choice) in plan.require(add_ons::chosen(self.host).await).into_iter().flatten() {
            let name = add_on.name();
            match (choice, add_ons::can_be_skipped(version)) {
                (Choice::Deleted, true) => plan.notes.push(format!("{name} has been deleted, and stays so")),
                (Choice::Edited(by), true) if add_on == AddOn::KubeProxy => plan.notes.push(format!(
                    "{name} keeps what {by} has changed, and only a plain tag of its image moves to v{version}"
                )),
                (Choice::Edited(by), true) => plan.warnings.push(format!(
                    "{name} keeps what {by} has changed, and so its version; with a corednsdeployment patch in /etc/kubernetes/patches, kubeadm upgrades it"
                )),
                (Choice::Deleted, false) => plan.blockers.push(Problem::blocked(
                    format!("{name} has been deleted, and kubeadm {version} cannot be kept from bringing it back"),
                    format!("delete its ConfigMap too, with `kubectl -n kube-system delete configmap {name}`"),
                )),
                (Choice::Edited(by), false) => {
                    let detail = format!("kubeadm {version} drops what {by} has changed in {name}");
                    match discard {
                        true => plan.warnings.push(detail),
                        false => plan.blockers.push(Problem::blocked(
                            detail,
                            "save it, add --discard-manifest-edits, and apply your changes again afterwards",
                        )),
                    }
                }
            }
        }
    }

    /// kubeadm would find out only when the new pod has not started for five minutes.
    async fn check_next_manifests(&self, plan: &mut Plan) -> Result<()> {
        if self.ignored_findings.iter().any(|ignored| ignored == id::STATIC_POD_CANNOT_START) {
            return Ok(());
        }
        let config = self.host.apiserver.cluster_config().await?;
        for (section, path) in static_pods::missing_for(&self.host.paths, &config) {
            let detail = format!("{section} in kube-system/kubeadm-config needs {}, which is missing", path.display());
            let problem = Problem::blocked(detail, "put it on this node, or take it out of that configuration");
            plan.blockers.push(problem.finding(id::STATIC_POD_CANNOT_START));
        }
        Ok(())
    }

    /// kubeadm upgrades only an etcd that is its own. One that does not answer has its blocker already.
    async fn check_etcd_versions(&self, plan: &mut Plan, version: Version) -> Result<()> {
        if self.has_etcd_member()
            && let Ok(members) = self.host.etcd.members().await
        {
            let config = self.host.apiserver.cluster_config().await?;
            let tag = config["etcd"]["local"]["imageTag"].as_str().and_then(Version::within);
            let mut path = [version.series()].into_iter().chain(self.later_versions.iter().map(VersionRequest::series));
            self.require_unless_ignored(plan, path.try_for_each(|series| minors::check_etcd(series, tag, &members)));
        }
        Ok(())
    }

    pub(super) async fn prepare_control_plane(
        &self,
        upgrade: &Upgrade,
        discovery: Option<&Discovery>,
        overrides: &Overrides,
    ) -> Result<Plan> {
        let versions = self.control_plane_versions(upgrade).await?;
        let mut plan = self.prepare(upgrade, Strategy::InPlace, discovery, false).await?;
        let exact = plan.facts.get("package_version").cloned().unwrap_or_default();
        let version = Version::within(&exact).ok_or_else(|| Problem::failed("the package has no version"))?;
        versions.check_target(version)?;
        plan.facts.insert("control_plane_version".into(), versions.running.min(versions.cluster).to_string());
        self.check_quorum(&mut plan).await;
        self.check_manifest_edits(&mut plan, versions, overrides.discard_manifest_edits).await;
        self.check_add_ons(&mut plan, version, overrides.discard_manifest_edits).await;
        self.check_next_manifests(&mut plan).await?;
        self.check_etcd_versions(&mut plan, version).await?;
        let last = self.later_versions.last().map_or(version.series(), VersionRequest::series);
        if last > versions.running.series() {
            self.check_removed_options(&mut plan, last).await?;
            self.check_removed_apis(&mut plan, last).await;
        }
        if self.has_etcd_member()
            && let Some(bytes) = plan.require(self.host.etcd.size().await)
        {
            // Our snapshot, and kubeadm's copy of the data directory with its log.
            let needs = [(self.state.snapshots(), bytes), (self.host.paths.kubernetes(), bytes + (512 << 20))];
            plan.require(files::check_space(&needs));
        }
        plan.then(PullImages { version });
        let ignored = self.ignored_checks(upgrade, overrides)?;
        if versions.cluster == version {
            plan.then(CheckUpgradeNode { version: exact, ignored });
        } else {
            plan.then(CheckUpgrade { version, ignored });
        }
        Ok(plan)
    }

    /// It has no undo: a newer apiserver may already have written what an older one cannot read.
    pub(super) async fn upgrade_control_plane(&self, upgrade: &Upgrade, overrides: &Overrides) -> Result<Plan> {
        let versions = self.control_plane_versions(upgrade).await?;
        let (exact, version) = self.prepared_version(upgrade).await?;
        versions.check_target(version)?;
        let mut plan = Plan::new(format!("upgrade the control plane to {version}"));
        if self.reaches_etcd() {
            plan.then(CheckQuorum {});
        }
        let (is_first, local_settings) = (versions.cluster != version, !upgrade.cluster_kubelet_config);
        plan.then(KeepSettings { restore_point: Some(upgrade.restore_point.clone()) })
            .then(UpgradeControlPlane {
                version,
                is_first,
                local_settings,
                ignored: self.ignored_checks(upgrade, overrides)?,
            })
            .then(self.install_step(exact).await?)
            .then(ControlService { action: ServiceAction::Restart, unit: Unit::Kubelet })
            .then(AwaitControlPlane {});
        Ok(plan)
    }

    pub(super) async fn remove_member(&self, name: &str) -> Result<Plan> {
        check_node_name(name)?;
        let mut plan = Plan::new(format!("remove the etcd member {name}"));
        if !self.has_etcd_member() {
            plan.warnings.push("etcd is not kubeadm's, so no member is removed".into());
            return Ok(plan);
        }
        let members = self.host.etcd.members().await?;
        if etcd::find_dead(&members, name)?.is_some() {
            plan.then(TakeSnapshot {}).then(RemoveMember { name: name.into() });
        } else {
            let names: Vec<_> = members.iter().map(|member| &*member.name).collect();
            plan.warnings.push(format!("etcd has no member {name}, only {}", names.join(", ")));
        }
        Ok(plan)
    }

    async fn check_is_not_the_endpoint(&self, plan: &mut Plan) -> Result<()> {
        let Some(own) = StaticPod::read(&self.host.paths, "kube-apiserver")?.and_then(|pod| pod.address()) else {
            return Ok(());
        };
        let config = self.host.apiserver.cluster_config().await.unwrap_or_default();
        let endpoint = config["controlPlaneEndpoint"].as_str().unwrap_or_default();
        let addresses: Vec<_> = match tokio::net::lookup_host(endpoint).await {
            Ok(found) => found.collect(),
            Err(_) => tokio::net::lookup_host((endpoint, own.port())).await.into_iter().flatten().collect(),
        };
        if addresses.is_empty() {
            plan.warnings.push("The cluster's endpoint is not known, so make sure that it is not this node".into());
        } else if addresses.iter().all(|address| address.ip() == own.ip()) {
            plan.blockers.push(Problem::blocked(
                format!("the cluster's endpoint {endpoint} is this control plane's own address"),
                "move the endpoint to a load balancer or another control plane first",
            ));
        }
        Ok(())
    }

    /// The steps after which a control plane can be reset as a worker is.
    pub(super) async fn leave_control_plane(
        &self,
        plan: &mut Plan,
        cri_socket: &str,
        departure: Departure,
    ) -> Result<()> {
        if !self.has_etcd_member() {
            let detail = "this control plane's etcd is not kubeadm's, so nothing shows that it is not the last one";
            return Err(Problem::blocked(detail, "reset it with kubeadm"));
        }
        match etcd::data::progress(&self.host.paths)? {
            Some(progress) if progress.stage == RestoreStage::Replace => {
                return Err(Problem::blocked(
                    "a restore is unfinished",
                    "run that `nodeagent etcd restore` again first",
                ));
            }
            Some(progress) => plan.warnings.push(format!("What a restore has kept in {} is erased too", progress.kept)),
            None => {}
        }
        let members = self.host.etcd.members().await?;
        let others: Vec<_> = members.iter().filter(|member| !member.is_own).map(|member| &*member.name).collect();
        plan.facts.insert("control_plane".into(), "true".into());
        if let Some(own) = members.iter().find(|member| member.is_own) {
            etcd::check_can_leave(&members)?;
            // A snapshot here would be erased with all else, so a removal takes one on a member that stays.
            if own.is_healthy && departure == Departure::MayReturn {
                plan.then(TakeSnapshot {});
            }
            plan.then(LeaveEtcd {});
        }
        plan.warnings.push(format!("This is a control plane. etcd goes on with {}", others.join(", ")));
        self.check_is_not_the_endpoint(plan).await?;
        plan.then(Dismantle { cri_socket: cri_socket.into() });
        Ok(())
    }
}
