//! The simulated machine's state, and what it does by itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use nodeagent_host::{
    Host, Paths, boot,
    etcd::{Member, data},
    files, kubelet,
    packages::KUBERNETES,
    runtime::Run,
    windows::Facts,
};
use nodeagent_proto::{Package, Version, kubelet_version};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{SimulatedCluster, control_plane::ETCD_DATA, lock};
use crate::exhaust::Observation;

const STATIC_POD: &str = "etc/kubernetes/manifests/local.yaml";
const CLIENT_PEM: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

#[derive(Default)]
pub struct Parts {
    pub packages: Vec<Package>,
    pub repository: (u32, u32),
    /// A package that comes with the newer kubeadm.
    pub dependency: Option<Package>,
    pub cluster_version: Option<Version>,
    /// Laid over the cluster's kubelet configuration.
    pub cluster_settings: Option<Value>,
    /// The checks that kubeadm was last told to pass over.
    pub ignored_checks: Vec<String>,
    /// Makes this check of kubeadm's fail.
    pub failing_check: Option<String>,
    /// The running kubelet's version and start.
    pub kubelet: Option<(Version, Timestamp)>,
    pub kubelet_enabled: bool,
    /// Makes every trial of a kubelet fail.
    pub kubelet_objects: bool,
    pub pod_runs: bool,
    /// Makes the runtime refuse the next removal.
    pub container_is_starting: bool,
    pub volume_is_mounted: bool,
    pub volume_was_deleted: bool,
    /// Rules and links that no running pod would write again.
    pub stale_network: bool,
    pub dpkg_was_interrupted: bool,
    pub cri_is_off: bool,
    pub cgroup_driver: Option<String>,
    pub clock_ahead: jiff::SignedDuration,
    pub environment: BTreeMap<String, String>,
    pub log: Vec<String>,
    /// The iptables back ends that have our chains.
    pub backends: BTreeSet<String>,
    /// A `cni0` among them has an address from some other range.
    pub links: BTreeSet<String>,
    pub containerd: Option<Package>,
    pub staged_containerd: Option<String>,
    pub running_containerd: Option<String>,
    pub lacks_repository: bool,
    pub key_has_expired: bool,
    /// Makes the kubelet's package fail to install.
    pub install_fails: bool,
    pub reboots: u32,
    pub images: BTreeSet<String>,
    pub control_plane_runs: bool,
    /// How many more looks at its pods find new containers.
    pub control_plane_restarts: Option<u32>,
    pub etcd_members: Vec<Member>,
    pub etcd_alarms: Vec<String>,
    /// What a defragmentation would give back.
    pub etcd_unused_bytes: u64,
    pub static_runs: Vec<Run>,
    /// How long the runtime takes to answer.
    pub runtime_delay: std::time::Duration,
    pub kubelet_restarts: u32,
    pub windows: Option<Facts>,
    pub lacks_kubelet_service: bool,
    pub has_wins: bool,
    pub has_firewall_rule: bool,
    /// The content of the agent's program when it last restarted.
    pub running_agent: Option<String>,
    pub has_guard: bool,
    /// The system's other packages, and the versions that its repositories have, oldest first.
    pub system: BTreeMap<String, String>,
    pub offered: BTreeMap<String, Vec<String>>,
    pub has_stale_service: bool,
}

pub struct SimulatedMachine {
    pub name: String,
    pub paths: Paths,
    pub(super) cluster: Arc<SimulatedCluster>,
    pub(super) this: Weak<Self>,
    parts: Mutex<Parts>,
    _dir: TempDir,
}

pub(super) fn write(path: &Path, content: impl AsRef<[u8]>) {
    files::write(path, content, 0o600).expect("writing a simulated machine's file");
}

impl SimulatedMachine {
    /// With packages held at `version`, and in no cluster.
    pub fn new(name: &str, version: &str, cluster: &Arc<SimulatedCluster>) -> Arc<Self> {
        // In memory where that can be had: a run syncs hundreds of files.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).expect("making a directory");
        let package =
            |name: &str| Package { name: name.into(), version: format!("{version}-1.1"), held: true, intact: true };
        let parts = Parts {
            packages: KUBERNETES.map(package).into(),
            repository: Version::within(version).expect("a version").series(),
            kubelet_enabled: true,
            containerd: Some(Package { name: "containerd".into(), version: "1.7.1".into(), held: false, intact: true }),
            running_containerd: Some("1.7.1".into()),
            running_agent: Some("old".into()),
            system: ["openssl", "vim"].map(|name| (name.into(), "1".into())).into(),
            offered: ["openssl", "libssl", "vim"].map(|name| (name.into(), vec!["2".into()])).into(),
            ..Parts::default()
        };
        let paths = Paths::at(dir.path());
        write(&paths.join("etc/machine-id"), name);
        write(&paths.join("proc/sys/kernel/random/boot_id"), "boot");
        write(&paths.join(Self::AGENT), "old");
        Arc::new_cyclic(|this| Self {
            name: name.into(),
            paths,
            cluster: cluster.clone(),
            this: this.clone(),
            parts: Mutex::new(parts),
            _dir: dir,
        })
    }

    /// A serving worker with a volume, a static pod, and a setting and a flag of its own.
    pub fn worker(name: &str, version: &str, cluster: &Arc<SimulatedCluster>) -> Arc<Self> {
        let machine = Self::new(name, version, cluster);
        write(&machine.paths.join(STATIC_POD), "kind: Pod");
        machine.write_joined_files(&json!({"maxPods": 57}), "--node-ip=192.0.2.11");
        machine.parts().stale_network = true;
        machine.start_kubelet();
        machine.annotate_socket();
        machine
    }

    /// As an image boots: no repository, no runtime, and the kernel's own settings.
    pub fn bare(name: &str, cluster: &Arc<SimulatedCluster>) -> Arc<Self> {
        let machine = Self::new(name, "1.31.4", cluster);
        machine.write("proc/sys/net/ipv4/ip_forward", "0");
        let mut parts = machine.parts();
        (parts.containerd, parts.running_containerd, parts.lacks_repository) = (None, None, true);
        drop(parts);
        machine
    }

    pub fn host(self: &Arc<Self>) -> Host {
        Host {
            paths: self.paths.clone(),
            services: self.clone(),
            packages: self.clone(),
            kubeadm: self.clone(),
            kubelet: self.clone(),
            runtime: self.clone(),
            mounts: self.clone(),
            network: self.clone(),
            apiserver: self.clone(),
            etcd: self.clone(),
        }
    }

    pub fn parts(&self) -> MutexGuard<'_, Parts> {
        lock(&self.parts)
    }

    pub(super) fn volume(&self) -> PathBuf {
        self.paths.kubelet_dir().join("pods/app/volume")
    }

    /// The volume's data shows in the pod's directory only while it is mounted.
    pub(super) fn set_mounted(&self, parts: &mut Parts, is_mounted: bool) {
        let data = self.volume().join("data");
        parts.volume_was_deleted |= parts.volume_is_mounted && !data.exists();
        parts.volume_is_mounted = is_mounted;
        if is_mounted { write(&data, "") } else { files::remove(&data).expect("unmounting") }
    }

    pub(super) fn clusters_config(&self) -> Value {
        let mut config = SimulatedCluster::kubelet_config();
        self.parts().cluster_settings.iter().for_each(|settings| json_patch::merge(&mut config, settings));
        config
    }

    pub(super) fn write_config(&self, local_settings: &Value) {
        let mut config = self.clusters_config();
        json_patch::merge(&mut config, local_settings);
        write(&self.paths.kubelet_config(), config.to_string());
    }

    /// With a new key each time, as a real join has.
    pub fn write_joined_files(&self, local_settings: &Value, flags: &str) {
        write(&self.paths.cluster_ca(), &self.cluster.ca);
        write(
            &self.paths.join(CLIENT_PEM),
            super::cluster::certificate(&format!("system:node:{}", self.name)).join(""),
        );
        let kubeconfig = json!({
            "clusters": [{"cluster": {"server": "https://192.0.2.10:6443", "certificate-authority": "/etc/kubernetes/pki/ca.crt"}}],
            "users": [{"user": {"client-certificate": CLIENT_PEM, "client-key": CLIENT_PEM}}],
        });
        write(&self.paths.kubeconfig(), kubeconfig.to_string());
        write(&self.paths.kubelet_flags(), format!("KUBELET_KUBEADM_ARGS=\"{flags}\"\n"));
        self.write_config(local_settings);
    }

    /// Has the file hold a certificate with its key that ends in so many days, of a year's life.
    pub fn write_certificate(&self, file: &str, days_left: i64) {
        let day = |days: i64| {
            std::time::SystemTime::from(Timestamp::now() + jiff::SignedDuration::from_hours(24 * days)).into()
        };
        let (key, mut params) = (
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("making a key"),
            rcgen::CertificateParams::default(),
        );
        params.distinguished_name.push(rcgen::DnType::CommonName, format!("system:node:{}", self.name));
        (params.not_before, params.not_after) = (day(days_left - 365), day(days_left));
        let pem = params.self_signed(&key).expect("signing").pem() + &key.serialize_pem();
        let kubeconfig = || json!({"users": [{"user": {"client-certificate-data": BASE64_STANDARD.encode(&pem)}}]});
        self.write(file, &if file.ends_with(".conf") { kubeconfig().to_string() } else { pem.clone() });
    }

    /// As kubeadm does at the end of a join.
    pub(super) fn annotate_socket(&self) {
        let annotations = json!({"kubeadm.alpha.kubernetes.io/cri-socket": kubelet::containerd_socket()});
        self.cluster.apply("nodes", json!({"metadata": {"name": self.name, "annotations": annotations}}));
    }

    /// It stays up only with credentials and a configuration, and then starts its pod and mounts the volume.
    pub(super) fn start_kubelet(&self) {
        let mut parts = self.parts();
        let has_files =
            kubelet::membership(&self.paths).is_ok_and(|found| found.is_some()) && self.paths.kubelet_config().exists();
        if let Some(version) = kubelet_version(&parts.packages)
            .filter(|_| has_files && parts.kubelet.is_none() && !parts.lacks_kubelet_service)
        {
            (parts.kubelet, parts.pod_runs) = (Some((version, Timestamp::now())), true);
            self.set_mounted(&mut parts, true);
            parts.control_plane_runs = kubelet::is_control_plane(&self.paths);
            self.cluster.set_kubelet(&self.name, Some((version, boot::id(&self.paths))));
        }
    }

    pub(super) fn stop_kubelet(&self) {
        self.parts().kubelet = None;
        self.cluster.set_kubelet(&self.name, None);
    }

    pub fn cut_power(&self) {
        self.stop_kubelet();
        let mut parts = self.parts();
        (parts.pod_runs, parts.control_plane_runs) = (false, false);
        self.set_mounted(&mut parts, false);
        parts.running_containerd = parts.containerd.as_ref().map(|package| package.version.clone());
        if parts.kubelet_enabled {
            drop(parts);
            self.start_kubelet();
        }
    }

    pub fn observe(&self) -> Observation {
        let (parts, text) = (self.parts(), |path: PathBuf| fs::read_to_string(path).ok());
        let member = kubelet::membership(&self.paths).map(|member| member.map(|member| member.node_name));
        let seen = [
            ("packages", format!("{:?} and {:?} from {:?}", parts.packages, parts.dependency, parts.repository)),
            ("kubelet", format!("{:?}, enabled {}", parts.kubelet.map(|(version, _)| version), parts.kubelet_enabled)),
            ("membership", format!("{member:?}")),
            ("faults", format!("{:?}", (parts.dpkg_was_interrupted, parts.cri_is_off, &parts.backends, &parts.links))),
            ("containerd", format!("{:?}", (&parts.containerd, &parts.running_containerd, &parts.cgroup_driver))),
            (
                "prerequisites",
                format!(
                    "{:?}",
                    (
                        parts.lacks_repository,
                        [boot::FORWARDING, boot::BRIDGE_NETFILTER].map(|key| boot::sysctl(&self.paths, key))
                    )
                ),
            ),
            ("services", format!("{:?}", (parts.lacks_kubelet_service, parts.has_wins, parts.has_guard))),
            ("agent", format!("{:?}", (&parts.running_agent, text(self.paths.join(Self::AGENT))))),
            ("C:/k", format!("{:?}", files::list(&self.paths.join("k")).map(|all| all.len()))),
            ("system", format!("{:?}", parts.system)),
            (
                "sysctl",
                format!(
                    "{:?}",
                    (boot::sysctl(&self.paths, "vm.swappiness"), boot::sysctl_at_boot(&self.paths, "vm.swappiness"))
                ),
            ),
            ("rebooted", (parts.reboots > 0).to_string()),
            (
                "control plane",
                format!("{:?}", (parts.control_plane_runs, self.apiserver_version(), &parts.etcd_members)),
            ),
            (
                "etcd's data",
                format!("{:?}", (text(self.paths.join(ETCD_DATA)), &parts.etcd_alarms, parts.etcd_unused_bytes)),
            ),
            ("restore", format!("{:?}", data::progress(&self.paths))),
            ("CA's key", self.paths.pki().join("ca.key").exists().to_string()),
            ("pod", parts.pod_runs.to_string()),
            (
                "volume deleted",
                (parts.volume_was_deleted || (parts.volume_is_mounted && !self.volume().exists())).to_string(),
            ),
            ("static pod", format!("{:?}", text(self.paths.join(STATIC_POD)))),
            ("settings", format!("{:?}", files::read_yaml(&self.paths.kubelet_config()).ok())),
            ("flags", format!("{:?}", text(self.paths.kubelet_flags()))),
        ];
        seen.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub fn write(&self, file: &str, text: &str) {
        write(&self.paths.join(file), text);
    }
}
