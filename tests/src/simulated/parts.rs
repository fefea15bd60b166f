//! The simulated machine's services, kubeadm, runtime and the rest. Each is as unforgiving as the worst real one.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use futures::{StreamExt, stream::BoxStream};
use jiff::Timestamp;
use nodeagent_host::{
    Say,
    add_ons::AddOn,
    apiserver::{Admission, ApiServer, BoundPod},
    certificates,
    control_plane::COMPONENTS,
    etcd::Member,
    files,
    kubeadm::Kubeadm,
    kubelet::Kubelet,
    mounts::Mounts,
    network::{Configs, Network},
    runtime::{Pod, Run, Runtime, Task, containerd},
    services::{Argument, Daemon, OwnService, Services},
    windows::{WINS, Windows},
};
use nodeagent_proto::{
    self as proto, Discovery, Problem, Result, Service, ServiceAction, Token, Unit, Version, kubelet_version,
};
use serde_json::Value;

use super::{SimulatedMachine, cluster::certificate, control_plane::ETCD_DATA, machine::write};

#[async_trait]
impl Services for SimulatedMachine {
    async fn state(&self, unit: Unit) -> Result<Service> {
        let parts = self.parts();
        let (since, enabled) = (parts.kubelet.map(|(_, since)| since), parts.kubelet_enabled);
        let since = if unit == Unit::Kubelet { since } else { Some(Timestamp::UNIX_EPOCH) };
        let running = since.is_some();
        let state = if running { "active (running)" } else { "inactive (dead)" }.into();
        let installed = if unit == Unit::Kubelet { !parts.lacks_kubelet_service } else { parts.containerd.is_some() };
        Ok(Service {
            unit,
            installed,
            state,
            running,
            crashed: false,
            enabled,
            pid: running.then_some(1),
            since,
            restarts: parts.kubelet_restarts,
        })
    }

    async fn act(&self, unit: Unit, action: ServiceAction) -> Result<()> {
        if unit == Unit::Containerd {
            let (mut parts, config) =
                (self.parts(), files::read_text(&self.paths.containerd_config())?.unwrap_or_default());
            parts.cri_is_off = containerd::cri_is_disabled(&self.paths);
            parts.running_containerd = parts.containerd.as_ref().map(|package| package.version.clone());
            parts.cgroup_driver =
                config.contains("SystemdCgroup = true").then(|| "systemd".into()).or(parts.cgroup_driver.take());
            return Ok(());
        }
        match action {
            ServiceAction::Start => self.start_kubelet(),
            ServiceAction::Stop => self.stop_kubelet(),
            ServiceAction::Restart => {
                self.stop_kubelet();
                self.start_kubelet();
            }
            ServiceAction::Enable | ServiceAction::Disable => {
                self.parts().kubelet_enabled = action == ServiceAction::Enable
            }
        }
        Ok(())
    }

    async fn reload(&self, _: Unit) -> Result<()> {
        Ok(())
    }

    async fn environment(&self, _: Unit) -> Result<BTreeMap<String, String>> {
        Ok(self.parts().environment.clone())
    }

    async fn arguments(&self, _: Unit) -> Result<Vec<Argument>> {
        Ok(Vec::new())
    }

    async fn logs(&self, _: Unit, _: u32, _: bool) -> Result<BoxStream<'static, String>> {
        Ok(futures::stream::iter(self.parts().log.clone()).boxed())
    }

    async fn wait_for_jobs(&self, _: Say<'_>) -> Result<()> {
        Ok(())
    }

    async fn stop_jobs(&self) -> Result<()> {
        Ok(())
    }

    async fn check_can_reboot(&self) -> Result<()> {
        Ok(())
    }

    async fn reboot(&self) -> Result<()> {
        self.parts().reboots += 1;
        self.write("proc/sys/kernel/random/boot_id", &format!("boot-{}", self.parts().reboots));
        self.cut_power();
        Ok(())
    }

    async fn state_by_name(&self, unit: &str) -> Result<Option<String>> {
        let exists =
            if unit == WINS { self.parts().has_wins } else { unit == "kubelet" && !self.parts().lacks_kubelet_service };
        Ok(exists.then(|| "running".into()))
    }

    fn windows(&self) -> Option<&dyn Windows> {
        self.parts().windows.is_some().then_some(self)
    }

    fn own(&self) -> Result<&dyn OwnService> {
        Ok(self)
    }

    async fn daemons(&self) -> Result<Vec<Daemon>> {
        Ok(vec![Daemon {
            unit: "ssh.service".into(),
            has_failed: false,
            refuses_restart: false,
            is_stale: self.parts().has_stale_service,
        }])
    }

    async fn restart_by_name(&self, _: &str) -> Result<()> {
        self.parts().has_stale_service = false;
        Ok(())
    }

    async fn load_module(&self, _: &str) -> Result<()> {
        self.write("proc/sys/net/bridge/bridge-nf-call-iptables", "1");
        Ok(())
    }
}

fn read_patch(dir: &Path) -> Result<Value> {
    Ok(files::read_json(&dir.join("kubeletconfiguration+merge.json"))?.unwrap_or_default())
}

impl SimulatedMachine {
    fn run_checks(&self, ignored: &[String]) -> Result<()> {
        let mut parts = self.parts();
        parts.ignored_checks = ignored.into();
        let failing = parts.failing_check.as_ref().filter(|check| !ignored.contains(check));
        failing.map_or(Ok(()), |check| Err(Problem::failed(format!("kubeadm failed: [ERROR {check}]"))))
    }
}

#[async_trait]
impl Kubeadm for SimulatedMachine {
    async fn version(&self) -> Result<Version> {
        Version::within(&self.parts().packages[0].version).ok_or_else(|| Problem::failed("no kubeadm"))
    }

    async fn check_join(&self, _: &Path, ignored: &[String]) -> Result<()> {
        self.run_checks(ignored)
    }

    async fn check_upgrade_node(&self, _: &Path, ignored: &[String]) -> Result<()> {
        self.run_checks(ignored)
    }

    async fn join(&self, config: &Path, receipt: &Path, ignored: &[String]) -> Result<()> {
        self.run_checks(ignored)?;
        if self.paths.kubeconfig().exists() || self.paths.cluster_ca().exists() || self.cluster.is_ready(&self.name) {
            return Err(Problem::failed("kubeadm refuses leftovers, and the name of a Ready node"));
        }
        let config: Value = files::read_json(config)?.unwrap_or_default();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let flags = config["nodeRegistration"]["kubeletExtraArgs"].as_array().into_iter().flatten();
        let flags: Vec<_> = flags.map(|flag| format!("--{}={}", text(&flag["name"]), text(&flag["value"]))).collect();
        self.write_joined_files(&read_patch(text(&config["patches"]["directory"]).as_ref())?, &flags.join(" "));
        self.start_kubelet();
        self.annotate_socket();
        write(receipt, "");
        Ok(())
    }

    async fn upgrade_node(&self, patches: &Path, ignored: &[String]) -> Result<()> {
        self.run_checks(ignored)?;
        self.write_config(&read_patch(patches)?);
        Ok(())
    }

    async fn check_upgrade(&self, _: Version, _: &[String]) -> Result<()> {
        Ok(())
    }

    async fn upgrade_control_plane(
        &self,
        first: Option<Version>,
        patches: &Path,
        ignored: &[String],
        _: &[AddOn],
    ) -> Result<()> {
        let version =
            first.map_or(self.cluster_config().await?["kubernetesVersion"].clone(), |first| first.to_string().into());
        let version =
            version.as_str().filter(|version| self.parts().images.contains(&format!("kube-apiserver:v{version}")));
        self.run_control_plane(version.ok_or_else(|| Problem::failed("the images were not pulled"))?, first.is_some());
        self.upgrade_node(patches, ignored).await
    }

    async fn images(&self, config: &Path) -> Result<Vec<String>> {
        let config: Value = files::read_json(config)?.unwrap_or_default();
        Ok(vec![format!("kube-apiserver:{}", config["kubernetesVersion"].as_str().unwrap_or_default())])
    }

    async fn join_control_plane(&self, _: &Path, receipt: &Path, ignored: &[String]) -> Result<()> {
        self.run_checks(ignored)?;
        if self.paths.kubeconfig().exists() || !self.paths.pki().join("ca.key").exists() {
            return Err(Problem::failed("kubeadm refuses leftovers, and needs the CA's key"));
        }
        self.write_joined_files(&serde_json::json!({}), "");
        self.write(ETCD_DATA, "");
        self.run_control_plane("1.31.4", false);
        let own = Member { name: self.name.clone(), is_own: true, is_healthy: true, votes: true, version: None };
        self.parts().etcd_members.push(own);
        self.start_kubelet();
        let labels = serde_json::json!({"node-role.kubernetes.io/control-plane": ""});
        self.cluster.apply("nodes", serde_json::json!({"metadata": {"name": self.name, "labels": labels}}));
        write(receipt, "");
        Ok(())
    }

    async fn renew_certificates(&self, _: &Path) -> Result<()> {
        certificates::renewable(&self.paths)
            .iter()
            .for_each(|file| self.write_certificate(&self.paths.show(file), 365));
        Ok(())
    }

    async fn issue_for_kubelet(&self, _: &Path, node: &str) -> Result<String> {
        Ok(certificate(&format!("system:node:{node}")).join(""))
    }

    async fn manifest_diff(&self, _: Version) -> Result<String> {
        Ok(String::new())
    }
}

#[async_trait]
impl Kubelet for SimulatedMachine {
    async fn check_health(&self) -> Result<()> {
        self.parts().kubelet.map(drop).ok_or_else(|| Problem::failed("the kubelet is not running"))
    }

    fn runs_installed_binary(&self, _: u32) -> bool {
        let parts = self.parts();
        parts.kubelet.map(|(version, _)| version) == kubelet_version(&parts.packages)
    }

    async fn objection(&self, _: &Path, _: &[String]) -> Result<Option<String>> {
        Ok(self.parts().kubelet_objects.then(|| "unknown flag".into()))
    }
}

#[async_trait]
impl Runtime for SimulatedMachine {
    async fn status(&self, socket: &str) -> Result<proto::Runtime> {
        if self.parts().cri_is_off || self.parts().running_containerd.is_none() {
            return Err(Problem::failed("unknown service runtime.v1.RuntimeService"));
        }
        Ok(proto::Runtime {
            name: "simulated".into(),
            version: "1".into(),
            socket: socket.into(),
            ready: true,
            network_ready: true,
            messages: Vec::new(),
            sandbox_image: Some("pause".into()),
            cgroup_driver: self.parts().cgroup_driver.clone(),
            cni_plugin_dirs: vec!["/opt/cni/bin".into()],
            cni_config_dir: None,
        })
    }

    async fn pods(&self, _: &str) -> Result<Vec<Pod>> {
        let pod = Pod {
            id: "1".into(),
            name: "default/app".into(),
            is_control_plane: false,
            is_static: false,
            is_up: true,
            running_containers: vec!["1".into()],
        };
        let mut parts = self.parts();
        parts.control_plane_restarts = parts.control_plane_restarts.map(|left| left.saturating_sub(1));
        let component = |name| Pod {
            name: format!("kube-system/{name}-{}", self.name),
            is_control_plane: true,
            running_containers: vec![parts.control_plane_restarts.unwrap_or(1).to_string()],
            ..pod.clone()
        };
        let control_plane = COMPONENTS.map(component).into_iter().filter(|_| parts.control_plane_runs);
        Ok(control_plane.chain(parts.pod_runs.then_some(pod)).collect())
    }

    async fn objection(&self, _: &Path, config: &Path) -> Result<Option<String>> {
        Ok(files::read_text(config)?.filter(|text| text.contains("= [\n")).map(|_| "unterminated array".into()))
    }

    async fn status_within(&self, socket: &str, limit: Duration) -> Result<proto::Runtime> {
        let delay = self.parts().runtime_delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay.min(limit)).await;
        }
        if delay > limit { Err(Problem::new(proto::Code::Timeout, "no answer")) } else { self.status(socket).await }
    }

    async fn static_runs(&self, _: &str) -> Result<Vec<Run>> {
        Ok(self.parts().static_runs.clone())
    }

    /// Its image has only etcdctl.
    async fn run_task(&self, _: &str, task: &Task) -> Result<()> {
        let dir = task.command.iter().find_map(|word| word.strip_prefix("--data-dir=")).map(Path::new);
        match dir.filter(|dir| !dir.exists() && self.parts().kubelet.is_none()) {
            _ if task.command[0] != "etcdctl" => Err(Problem::new(proto::Code::NotFound, "no such program")),
            Some(dir) => files::write(&dir.join("member/db"), "restored", 0o600),
            None => Err(Problem::failed("the directory exists, or the kubelet has removed the pod")),
        }
    }

    fn settling_time(&self) -> Duration {
        self.parts().control_plane_restarts.map_or(Duration::ZERO, |_| Duration::from_millis(10))
    }

    async fn ensure_image(&self, _: &str, image: &str) -> Result<()> {
        self.parts().images.insert(image.into());
        Ok(())
    }

    async fn remove_pod(&self, _: &str, pod: &Pod) -> Result<()> {
        let mut parts = self.parts();
        if pod.is_control_plane {
            parts.control_plane_runs = parts.kubelet.is_some();
            return Ok(());
        }
        if std::mem::take(&mut parts.container_is_starting) {
            return Err(Problem::failed("container is in starting state, can't be removed"));
        }
        parts.pod_runs = parts.kubelet.is_some();
        Ok(())
    }
}

#[async_trait]
impl Mounts for SimulatedMachine {
    fn all(&self) -> Result<Vec<PathBuf>> {
        Ok(self.parts().volume_is_mounted.then(|| self.volume()).into_iter().collect())
    }

    async fn unmount(&self, _: &Path) -> Result<()> {
        let mut parts = self.parts();
        if parts.pod_runs {
            return Err(Problem::failed("the volume is busy"));
        }
        self.set_mounted(&mut parts, false);
        Ok(())
    }
}

#[async_trait]
impl Network for SimulatedMachine {
    async fn leftovers(&self, _: Configs) -> Result<Vec<String>> {
        let parts = self.parts();
        Ok((parts.stale_network || parts.pod_runs).then(|| "rules".into()).into_iter().collect())
    }

    fn needs_reboot(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn back_up(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    async fn restore(&self, _: &Path) -> Result<()> {
        self.parts().stale_network = true;
        Ok(())
    }

    async fn chains_by_backend(&self) -> Result<Vec<(String, BTreeSet<String>)>> {
        Ok(self.parts().backends.iter().map(|backend| (backend.clone(), ["KUBE-SERVICES".into()].into())).collect())
    }

    async fn clean_backend(&self, backend: &str) -> Result<()> {
        self.parts().backends.remove(backend);
        Ok(())
    }

    fn links(&self) -> Result<BTreeSet<String>> {
        Ok(self.parts().links.clone())
    }

    async fn remove_link(&self, link: &str) -> Result<()> {
        self.parts().links.remove(link);
        Ok(())
    }

    async fn clean(&self, _: Configs) -> Result<()> {
        self.parts().stale_network = false;
        Ok(())
    }

    fn bridge_addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(self.parts().links.contains("cni0").then_some([10, 244, 99, 1].into()).into_iter().collect())
    }

    async fn answers_echo(&self, _: IpAddr) -> Result<bool> {
        Ok(true)
    }
}

#[async_trait]
impl ApiServer for SimulatedMachine {
    async fn prove(&self, _: &Discovery, token: &Token, node: &str) -> Result<Admission> {
        if !self.cluster.knows_token(token) {
            return Err(Problem::blocked("the cluster has no such token", "make one"));
        }
        Ok(Admission { cluster_version: None, name_is_ready: self.cluster.is_ready(node) })
    }

    async fn certify(&self, _: Option<&str>, token: &Token, _: &str) -> Result<String> {
        let [signed, _] = certificate(&format!("system:node:{}", self.name));
        self.cluster.knows_token(token).then_some(signed).ok_or_else(|| Problem::failed("no such token"))
    }

    async fn mark_not_ready(&self, node: &str) -> Result<()> {
        self.cluster.mark_not_ready(node);
        Ok(())
    }

    async fn annotate(&self, _: &Value, key: &str, value: &str) -> Result<()> {
        self.cluster.apply("nodes", serde_json::json!({"metadata": {"name": self.name, "annotations": {key: value}}}));
        Ok(())
    }

    async fn kubelet_config(&self) -> Result<Value> {
        Ok(self.clusters_config())
    }

    async fn read_as_admin(&self, path: &str) -> Result<Value> {
        let mut words = path.rsplit('/');
        Ok(words
            .next()
            .zip(words.next())
            .and_then(|(name, resource)| self.cluster.get(resource, name))
            .unwrap_or_default())
    }

    async fn cluster_config(&self) -> Result<Value> {
        Ok(self.cluster.get("configmaps", "kubeadm-config").unwrap_or_default()["data"].clone())
    }

    async fn version(&self) -> Result<Option<Version>> {
        Ok(self.parts().cluster_version.or(Version::within("1.32.3")))
    }

    async fn clock(&self, _: &str) -> Result<Option<Timestamp>> {
        Ok(Some(Timestamp::now() - self.parts().clock_ahead))
    }

    async fn node(&self, name: &str) -> Result<Value> {
        Ok(self.cluster.get("nodes", name).unwrap_or_default())
    }

    /// Its one pod is the CNI's.
    async fn pods(&self, _: &str) -> Result<Vec<BoundPod>> {
        let (name, daemonset) = ("default/app".into(), Some("network".into()));
        Ok(vec![BoundPod { name, daemonset, uses_host_network: true, writes_cni_config: true, is_running: true }])
    }
}
