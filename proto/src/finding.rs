//! What doctor finds.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Code, Discovery, Problem, Token, Unavailable, redact};

macro_rules! ids {
    ($($name:ident = $id:literal,)*) => {
        /// Every finding's id. Programs match on these, so none is ever renamed.
        pub mod id {
            $(pub const $name: &str = $id;)*
            pub const ALL: &[&str] = &[$($id),*];
        }
    };
}

ids! {
    JOIN_LEFTOVERS = "join-leftovers",
    JOIN_UNFINISHED = "join-unfinished",
    PORT_IN_USE = "port-in-use",
    NODE_NAME_TAKEN = "node-name-taken",
    TOKEN_INVALID = "token-invalid",
    CA_HASH_MISMATCH = "ca-hash-mismatch",
    APISERVER_UNREACHABLE = "apiserver-unreachable",
    PROXY_INTERCEPTS = "proxy-intercepts",
    CLOCK_SKEW = "clock-skew",
    KUBELET_CERTIFICATE_EXPIRED = "kubelet-certificate-expired",
    IDENTITY_EXPIRING = "identity-expiring",
    REVOCATIONS_LAGGING = "revocations-lagging",
    NODE_MISSING = "node-missing",
    RUNTIME_DOWN = "runtime-down",
    RUNTIME_FROZEN = "runtime-frozen",
    CRI_DISABLED = "cri-disabled",
    CRI_FAILED_TO_LOAD = "cri-failed-to-load",
    RUNTIME_AMBIGUOUS = "runtime-ambiguous",
    CGROUP_DRIVER_MISMATCH = "cgroup-driver-mismatch",
    IMAGE_PULL_FAILING = "image-pull-failing",
    KUBELET_CRASHING = "kubelet-crashing",
    KUBELET_STOPPED = "kubelet-stopped",
    KUBELET_DISABLED = "kubelet-disabled",
    KUBELET_CANNOT_START = "kubelet-cannot-start",
    RUNTIME_CANNOT_START = "runtime-cannot-start",
    PROGRAM_NOT_PACKAGED = "program-not-packaged",
    RUNTIME_NOT_PACKAGED = "runtime-not-packaged",
    CHECKPOINT_STALE = "checkpoint-stale",
    NODE_NAME_CHANGES = "node-name-changes",
    STATIC_POD_DUPLICATE = "static-pod-duplicate",
    STATIC_POD_CANNOT_START = "static-pod-cannot-start",
    CGROUP_V1 = "cgroup-v1",
    RUNTIME_TOO_OLD = "runtime-too-old",
    ETCD_TOO_OLD = "etcd-too-old",
    REMOVED_API_IN_USE = "removed-api-in-use",
    SWAP_ON = "swap-on",
    SWAP_AT_BOOT = "swap-at-boot",
    FORWARDING_OFF = "forwarding-off",
    FORWARDING_OFF_AT_BOOT = "forwarding-off-at-boot",
    BRIDGE_NETFILTER_OFF = "bridge-netfilter-off",
    BRIDGE_NETFILTER_OFF_AT_BOOT = "bridge-netfilter-off-at-boot",
    DISK_LOW = "disk-low",
    VERSION_SKEW = "version-skew",
    HOLDS_MISSING = "holds-missing",
    DPKG_BROKEN = "dpkg-broken",
    DPKG_LOCKED = "dpkg-locked",
    PACKAGE_BROKEN = "package-broken",
    CNI_NOT_INITIALIZED = "cni-not-initialized",
    CNI_STALE_CONFIG = "cni-stale-config",
    CNI_PLUGIN_MISSING = "cni-plugin-missing",
    BRIDGE_ADDRESS_STALE = "bridge-address-stale",
    IPAM_LEASES_LEAKED = "ipam-leases-leaked",
    CNI_RIVAL_LINKS = "cni-rival-links",
    IPTABLES_SPLIT = "iptables-split",
    APISERVER_UNHEALTHY = "apiserver-unhealthy",
    STATIC_POD_DOWN = "static-pod-down",
    ETCD_NO_QUORUM = "etcd-no-quorum",
    ETCD_SUPERSEDED = "etcd-superseded",
    ETCD_MEMBER_DOWN = "etcd-member-down",
    ETCD_ALARM = "etcd-alarm",
    ETCD_NEARLY_FULL = "etcd-nearly-full",
    RESTORE_UNFINISHED = "restore-unfinished",
    CERTIFICATE_EXPIRED = "certificate-expired",
    CERTIFICATE_EXPIRING = "certificate-expiring",
    CERTIFICATE_NOT_LOADED = "certificate-not-loaded",
    KUBELET_UNHEALTHY = "kubelet-unhealthy",
    INODES_LOW = "inodes-low",
    DISK_READ_ONLY = "disk-read-only",
    KERNEL_TABLE_FULL = "kernel-table-full",
    RESOLVER_UNUSABLE = "resolver-unusable",
    ADDRESS_WRONG = "address-wrong",
    NODE_OVERLOADED = "node-overloaded",
    AUTOMATIC_UPDATES = "automatic-updates",
    KUBELET_UNREACHABLE = "kubelet-unreachable",
    NODE_TWIN = "node-twin",
    AGENT_UNREACHABLE = "agent-unreachable",
    NODE_CONDITION = "node-condition",
    JOB_ABANDONED = "job-abandoned",
    ABSENCE_OVERDUE = "absence-overdue",
    KURED_RUNNING = "kured-running",
    POD_STUCK = "pod-stuck",
    MACHINE_UNSHIELDED = "machine-unshielded",
    WINDOWS_UNSUPPORTED = "windows-unsupported",
    WINDOWS_UNPATCHED = "windows-unpatched",
    MACHINE_TOO_SMALL = "machine-too-small",
    CONTAINERS_FEATURE_MISSING = "containers-feature-missing",
    TIME_SYNC_OFF = "time-sync-off",
    REBOOT_PENDING = "reboot-pending",
    PKI_LINK_MISSING = "pki-link-missing",
    ADAPTER_MISMATCH = "adapter-mismatch",
    NODE_NAME_FIXED = "node-name-fixed",
    FLANNEL_UNFIT_FOR_WINDOWS = "flannel-unfit-for-windows",
    DAEMONSET_LACKS_OS_SELECTOR = "daemonset-lacks-os-selector",
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// Breaks the node now, or will break its join.
    Error,
    /// Will break it later, or may.
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub id: String,
    pub severity: Severity,
    pub evidence: String,
    pub remedy: String,
    /// Whether the `fix` operation cures it.
    pub fixable: bool,
}

impl Finding {
    pub fn new(id: &str, severity: Severity, evidence: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self {
            id: id.into(),
            severity,
            evidence: redact(evidence.as_ref()),
            remedy: redact(remedy.as_ref()),
            fixable: false,
        }
    }

    /// The finding that a problem stands for, if any.
    pub fn of(problem: &Problem) -> Option<Self> {
        let id = problem.finding.as_deref()?;
        Some(Self::new(id, Severity::Error, &problem.detail, problem.remedy.as_deref().unwrap_or_default()))
    }

    pub fn into_blocker(self) -> Problem {
        let shortcut = if self.fixable { "; `nodeagent doctor --fix` does that" } else { "" };
        Problem::new(Code::Blocked, self.evidence).remedy(self.remedy + shortcut).finding(&self.id)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Diagnosis {
    /// The name that the machine has in its cluster, if it has joined one.
    pub node_name: Option<String>,
    /// Errors first.
    pub findings: Vec<Finding>,
    /// What could not be looked at, and why.
    pub unchecked: Vec<Unavailable>,
    /// Who has taken the node out, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub absence: Option<String>,
    /// What that absence accounts for, and so is no finding.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expected: Vec<Finding>,
}

/// A join to check the machine for.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IntendedJoin {
    pub discovery: Discovery,
    pub token: Token,
    #[serde(default)]
    pub node_name: Option<String>,
    #[serde(default)]
    pub cri_socket: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DoctorRequest {
    pub join: Option<IntendedJoin>,
    /// Proxy variables of a shell on the machine, in which someone would run kubeadm.
    pub shell: BTreeMap<String, String>,
}
