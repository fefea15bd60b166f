//! What an agent reports about its machine.

use std::net::IpAddr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{State, Unit, Version};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Status {
    /// Absent when no daemon answered.
    pub agent: Option<AgentInfo>,
    pub system: System,
    pub packages: Vec<Package>,
    /// The kubelet that runs, where that is not the file which its package has in place.
    pub running_kubelet: Option<Program>,
    /// containerd's, as a package or a plain program.
    pub runtime_package: Option<Package>,
    pub services: Vec<Service>,
    /// Present on an RKE2 or k3s host, where both `services` are its one unit.
    pub distribution: Option<Distribution>,
    pub runtime: Option<Runtime>,
    /// Absent when the machine is in no cluster, or `unavailable` names it.
    pub membership: Option<Membership>,
    /// `NAMESPACE/NAME` of each pod in `/etc/kubernetes/manifests` of which no container runs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stopped_static_pods: Vec<String>,
    pub certificates: Vec<Certificate>,
    pub operation: Option<CurrentOperation>,
    /// The parts that could not be read, and why.
    pub unavailable: Vec<Unavailable>,
}

impl Status {
    /// Why a part could not be read, if it could not.
    pub fn why_unavailable(&self, part: &str) -> Option<&str> {
        self.unavailable.iter().find(|missing| missing.part == part).map(|missing| &*missing.reason)
    }

    pub fn service(&self, unit: Unit) -> Option<&Service> {
        self.services.iter().find(|service| service.unit == unit)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AgentInfo {
    pub version: String,
    /// The name in its certificate; absent while it serves only locally.
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct System {
    pub hostname: String,
    pub os: String,
    pub kernel: String,
    pub architecture: String,
    pub boot_id: String,
    /// Differs after the machine is installed afresh.
    pub machine_id: Option<String>,
    pub uptime_seconds: u64,
    pub cpus: usize,
    pub load: f64,
    pub memory_bytes: u64,
    pub memory_available_bytes: u64,
    /// Of the file system that holds `/var/lib`.
    pub disk_bytes: u64,
    pub disk_available_bytes: u64,
    /// False also where that is not known, which `reboot` tells apart.
    pub reboot_required: bool,
    pub reboot: Option<RebootNeed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RebootNeed {
    pub answer: RebootAnswer,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RebootAnswer {
    Required,
    NotRequired,
    /// The package manager has been asked, and a later status will have its answer.
    Pending,
    #[serde(other)]
    Unknown,
}

impl RebootAnswer {
    pub fn is_known(self) -> bool {
        matches!(self, Self::Required | Self::NotRequired)
    }

    pub fn because(self, reason: impl std::fmt::Display) -> RebootNeed {
        RebootNeed { answer: self, reason: reason.to_string() }
    }
}

impl System {
    pub fn is_windows(&self) -> bool {
        self.os.starts_with("Windows")
    }
}

/// A file that an agent has been sent, or its own program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Upload {
    pub sha256: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub held: bool,
    /// False when an installation was cut off or failed.
    pub intact: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Program {
    pub path: String,
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Service {
    pub unit: Unit,
    pub installed: bool,
    /// As the service manager words it, such as `active (running)`.
    pub state: String,
    pub running: bool,
    /// It has exited by itself, and has failed or waits to be started again.
    #[serde(default)]
    pub crashed: bool,
    pub enabled: bool,
    pub pid: Option<u32>,
    pub since: Option<Timestamp>,
    /// Automatic restarts since it was last started on purpose.
    pub restarts: u32,
}

/// A distribution that runs the kubelet and containerd inside a unit of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Distribution {
    /// `RKE2` or `k3s`.
    pub name: String,
    pub unit: String,
    /// The state of `rancher-system-agent`, where that is installed.
    pub system_agent: Option<String>,
}

impl Distribution {
    pub const UNITS: [&str; 4] = ["rke2-server", "rke2-agent", "k3s", "k3s-agent"];
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Runtime {
    pub name: String,
    pub version: String,
    pub socket: String,
    pub ready: bool,
    pub network_ready: bool,
    /// The runtime's reasons for what is not ready.
    pub messages: Vec<String>,
    pub sandbox_image: Option<String>,
    /// This and the rest are known only of containerd.
    #[serde(default)]
    pub cgroup_driver: Option<String>,
    #[serde(default)]
    pub cni_plugin_dirs: Vec<String>,
    #[serde(default)]
    pub cni_config_dir: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NodeRole {
    Worker,
    ControlPlane,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Membership {
    pub node_name: String,
    pub role: NodeRole,
    pub server: String,
    pub ca_cert_hashes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Certificate {
    pub name: String,
    pub expires: Timestamp,
    /// A renewal would replace it now, and at least a third of its life has passed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub worn: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CurrentOperation {
    pub id: String,
    pub title: String,
    pub caller: String,
    pub state: State,
    pub step: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unavailable {
    pub part: String,
    pub reason: String,
}

/// An etcd snapshot. Every figure is read from the file itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    pub path: String,
    pub bytes: u64,
    /// Of the whole file, as `sha256sum` prints it.
    pub sha256: String,
    pub revision: i64,
    /// Keys that exist at that revision.
    pub keys: u64,
}

/// Asks an agent whether an address answers an ICMP echo.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    pub address: IpAddr,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProbeResult {
    pub reachable: bool,
}

/// The version of the kubelet among `packages`.
pub fn kubelet_version(packages: &[Package]) -> Option<Version> {
    packages.iter().find(|package| package.name == "kubelet").and_then(|package| Version::within(&package.version))
}
