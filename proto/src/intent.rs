//! What callers ask for. The API takes intent, never steps or command lines.

use std::{collections::BTreeMap, fmt, net::IpAddr, str::FromStr, sync::LazyLock};

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Blueprint, Disruption, Patching, Problem, Rebooting, Restore, RestoreStage, Result, Token, VersionRequest, Wanted,
    text::pattern,
};

/// The units that may be controlled: an allow-list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    Kubelet,
    Containerd,
}

impl Unit {
    pub const ALL: [Self; 2] = [Self::Kubelet, Self::Containerd];
}

impl FromStr for Unit {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim_end_matches(".service");
        Self::ALL.into_iter().find(|unit| unit.to_string() == name).ok_or_else(|| {
            Problem::invalid(format!("only kubelet and containerd are managed, not {text:?}"), "name one of those two")
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ServiceAction {
    Start,
    Stop,
    Restart,
    Enable,
    Disable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    InPlace,
    Rejoin,
}

/// Whose value a kubelet setting takes where the node and the cluster have both changed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    Node,
    Cluster,
}

macro_rules! display_as_on_the_wire {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_on_the_wire!(
    Unit,
    ServiceAction,
    Strategy,
    crate::State,
    crate::NodeRole,
    crate::AuditChain,
    crate::Code,
    crate::LogSource,
    crate::DeedKind,
    crate::Severity,
    Disruption
);

/// How a node finds its cluster, and how it knows that it found the right one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Discovery {
    /// `HOST:PORT` of the apiserver.
    pub endpoint: String,
    /// `sha256:` and the hash of the cluster CA's public key.
    pub ca_cert_hashes: Vec<String>,
}

const FRESH_LINE: &str = "`kubeadm token create --print-join-command` on a control plane prints the right one";

impl Discovery {
    pub fn check_endpoint(endpoint: &str) -> Result<()> {
        static ENDPOINT: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"^(?:\[([0-9A-Fa-f:.]+)\]|[A-Za-z0-9][-A-Za-z0-9._]*):([0-9]+)$"));
        let is_endpoint = ENDPOINT.captures(endpoint).is_some_and(|parts| {
            parts.get(1).is_none_or(|ip| ip.as_str().parse::<IpAddr>().is_ok())
                && parts[2].parse::<u16>().is_ok_and(|port| port > 0)
        });
        let invalid = || Problem::invalid(format!("the endpoint {endpoint:?} is not HOST:PORT"), FRESH_LINE);
        is_endpoint.then_some(()).ok_or_else(invalid)
    }

    pub fn check(&self) -> Result<()> {
        static HASH: LazyLock<Regex> = LazyLock::new(|| pattern("^sha256:[0-9a-f]{64}$"));
        Self::check_endpoint(&self.endpoint)?;
        if self.ca_cert_hashes.is_empty() {
            return Err(Problem::invalid("no --discovery-token-ca-cert-hash identifies the cluster", FRESH_LINE));
        }
        match self.ca_cert_hashes.iter().find(|hash| !HASH.is_match(hash)) {
            Some(hash) => {
                Err(Problem::invalid(format!("the CA hash {hash:?} is not sha256: and 64 hex digits"), FRESH_LINE))
            }
            None => Ok(()),
        }
    }
}

/// What the preparing and the replacing half of an upgrade share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upgrade {
    pub version: VersionRequest,
    /// The caller's name for the saved earlier state: letters, digits and '-'.
    pub restore_point: String,
    /// Leave a failed node as it is.
    #[serde(default)]
    pub no_rollback: bool,
    /// Take the cluster's kubelet configuration as it is, dropping local settings.
    #[serde(default)]
    pub cluster_kubelet_config: bool,
}

/// Objections to a control plane's upgrade that the caller has overruled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Overrides {
    /// Go on although kubeadm would drop edits of the static pods.
    pub discard_manifest_edits: bool,
    /// Names of kubeadm's own checks, such as `CoreDNSUnsupportedPlugins`.
    pub ignore_preflight_errors: Vec<String>,
}

/// Holds no secret, so it can be journalled and shown whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
#[allow(clippy::large_enum_variant, reason = "a request holds one")]
pub enum Intent {
    Service {
        action: ServiceAction,
        unit: Unit,
    },
    PinPackages {
        version: VersionRequest,
    },
    UnpinPackages {},
    Reset {},
    /// A reset for good: it also erases the cluster's keys and etcd snapshots from the agent's own backups.
    Leave {},
    CleanNetwork {},
    /// Puts back the rules and files of a network backup, by default the latest.
    RestoreNetwork {
        #[serde(default)]
        backup: Option<String>,
    },
    /// Applies the safe remedy of each finding that has one.
    Fix {},
    /// Needs the request's token.
    Join {
        discovery: Discovery,
        #[serde(default)]
        node_name: Option<String>,
        #[serde(default)]
        cri_socket: Option<String>,
    },
    EtcdSnapshot {},
    /// All of an upgrade that can happen while the node serves.
    PrepareUpgrade {
        upgrade: Upgrade,
        strategy: Strategy,
        /// With the request's token, proves from the node that a rejoin would be let in.
        #[serde(default)]
        discovery: Option<Discovery>,
    },
    UpgradeInPlace {
        upgrade: Upgrade,
    },
    /// Resets and joins the same cluster again. Needs the request's token.
    Rejoin {
        upgrade: Upgrade,
        discovery: Discovery,
        #[serde(default)]
        clean_network: bool,
        /// The Node's ranges: state left from other ranges is cleaned away.
        #[serde(default)]
        pod_cidrs: Vec<String>,
    },
    /// Returns to a restore point, by default the latest.
    Rollback {
        #[serde(default)]
        restore_point: Option<String>,
    },
    /// Downloads packages for a later upgrade, and tries the new kubelet's flags. Changes nothing else.
    StagePackages {
        version: VersionRequest,
        #[serde(default)]
        cluster_kubelet_config: bool,
    },
    /// As `prepare-upgrade`, for a control plane: it also checks etcd and pulls the images.
    PrepareControlPlane {
        upgrade: Upgrade,
        #[serde(default)]
        discovery: Option<Discovery>,
        #[serde(default)]
        overrides: Overrides,
    },
    /// `kubeadm upgrade apply` on the first control plane and `upgrade node` on the others, then the kubelet.
    UpgradeControlPlane {
        upgrade: Upgrade,
        #[serde(default)]
        overrides: Overrides,
    },
    /// Ends after the boot, once the node's services are healthy.
    Reboot {},
    /// Downloads containerd for a later pin.
    StageRuntime {
        version: String,
    },
    /// Installs, holds and restarts containerd.
    PinRuntime {
        version: String,
        /// Keeps the earlier package under this name.
        #[serde(default)]
        restore_point: Option<String>,
    },
    UnpinRuntime {},
    RestoreRuntime {
        restore_point: String,
    },
    /// Gives a machine that has not joined what a node needs, short of the Kubernetes packages.
    Provision {
        #[serde(default)]
        blueprint: Blueprint,
    },
    /// Removes another control plane's etcd member, which must be dead.
    RemoveEtcdMember {
        name: String,
    },
    /// On Windows, for a program that is already in place.
    CreateService {
        unit: Unit,
    },
    /// On Windows. Its program stays.
    DeleteService {
        unit: Unit,
    },
    /// Replaces the agent with an uploaded program, and goes back if that does not come up healthy.
    SelfUpdate {
        sha256: String,
        #[serde(default)]
        allow_downgrade: bool,
    },
    /// Renews a control plane's certificates, restarts what must load them, and waits until it serves.
    RenewCertificates {},
    /// Renews those of a worker's kubelet that it has failed to renew itself. Its client certificate needs the request's token.
    RenewKubelet {
        /// `HOST:PORT` of the apiserver, if not the one that the kubelet uses.
        #[serde(default)]
        endpoint: Option<String>,
    },
    /// Gives back the unused space of one etcd member.
    DefragmentEtcd {
        name: String,
        /// Then lifts NOSPACE, if every member has room.
        #[serde(default)]
        clear_alarm: bool,
    },
    /// The request's `files` may hold earlier manifests of the control plane to go back to.
    RestoreEtcd {
        restore: Restore,
        stage: RestoreStage,
    },
    /// Needs the request's token, and its `files` as another control plane shares them.
    JoinControlPlane {
        discovery: Discovery,
        #[serde(default)]
        node_name: Option<String>,
        /// Another control plane. This one advertises the address from which it reaches that.
        #[serde(default)]
        neighbour: Option<IpAddr>,
    },
    /// Downloads the operating system's updates, and saves the packages that they replace. Changes nothing else.
    StagePatches {
        patching: Patching,
    },
    /// Installs what was staged, with no repository. It puts that back if it fails.
    InstallPatches {
        restore_point: String,
    },
    /// By default the latest.
    RestorePatches {
        #[serde(default)]
        restore_point: Option<String>,
    },
    /// Refused if the change would need more than `up_to`. It restarts what must be, and leaves a reboot to the caller.
    ApplySettings {
        wanted: Wanted,
        restore_point: String,
        up_to: Disruption,
    },
    /// By default the latest.
    RestoreSettings {
        #[serde(default)]
        restore_point: Option<String>,
    },
    /// Reboots, or else restarts the stale services.
    Activate {
        reboot: Rebooting,
        /// Of a patch or settings, which it puts back if the node is then cut off, or a service that ran has failed.
        #[serde(default)]
        restore_point: Option<String>,
    },
}

impl Intent {
    /// Its `kind` on the wire.
    pub fn kind(&self) -> String {
        serde_json::json!(self)["kind"].as_str().unwrap_or_default().to_owned()
    }

    /// As it may be shown and stored.
    pub fn reduced(&self) -> Self {
        let mut intent = self.clone();
        if let Self::Provision { blueprint } = &mut intent {
            *blueprint = blueprint.reduced();
        }
        intent
    }
}

/// A driver's right to change a node. An agent refuses epochs older than the newest it has seen for that rollout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub rollout: String,
    pub epoch: u32,
}

/// Contents in base64, by absolute path. They are never journalled, audited or printed.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct SecretFiles(pub BTreeMap<String, String>);

impl SecretFiles {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for SecretFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OperationRequest {
    pub intent: Intent,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<Token>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// The digest of a previewed plan: the request is refused if its steps would now differ.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_digest: Option<String>,
    /// Ids of findings that are not to block a join or an upgrade, and that a fix leaves alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore_findings: Vec<String>,
    /// Names of kubeadm's own checks that are not to block a worker's upgrade. Send them with both of its halves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore_preflight_errors: Vec<String>,
    /// For preparing an upgrade: who wins where node and cluster have both changed a kubelet setting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet_config_conflicts: Option<Side>,
    /// For preparing an upgrade: the versions that the node is to take after it. What would fail at any of them blocks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_versions: Vec<VersionRequest>,
    /// For a join: give the kubelet `--cloud-provider=external`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external_cloud: bool,
    /// For a join: what the kubelet goes by afterwards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route: Option<crate::Route>,
    /// For a control plane's join or restore.
    #[serde(default, skip_serializing_if = "SecretFiles::is_empty")]
    pub files: SecretFiles,
}

impl From<Intent> for OperationRequest {
    fn from(intent: Intent) -> Self {
        Self {
            intent,
            token: None,
            claim: None,
            plan_digest: None,
            ignore_findings: Vec::new(),
            ignore_preflight_errors: Vec::new(),
            kubelet_config_conflicts: None,
            later_versions: Vec::new(),
            external_cloud: false,
            route: None,
            files: SecretFiles::default(),
        }
    }
}
