//! Arguments of the commands that work through the cluster.

use clap::{Args, ValueEnum};
use nodeagent_proto::VersionRequest;

use super::{ChangingNodes, Consent, Preflight, RebootFlags, RolloutFlags, SettingsFlags, seconds, selector};

#[derive(Args)]
#[command(next_help_heading = "Drain")]
pub struct DrainFlags {
    /// Also remove pods that nothing would recreate
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", default_value_t, hide_default_value = true, hide_possible_values = true, value_name = "BOOL")]
    pub force: bool,
    /// Leave DaemonSet pods in place; every command but drain always does
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", default_value_t, hide_default_value = true, hide_possible_values = true, value_name = "BOOL")]
    pub ignore_daemonsets: bool,
    /// Also remove pods whose emptyDir data would be lost
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", default_value_t, hide_default_value = true, hide_possible_values = true, value_name = "BOOL")]
    pub delete_emptydir_data: bool,
    /// Delete pods instead of evicting them, ignoring disruption budgets
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", default_value_t, hide_default_value = true, hide_possible_values = true, value_name = "BOOL")]
    pub disable_eviction: bool,
    /// Wait for a disruption budget that allows nothing, instead of refusing
    #[arg(long)]
    pub wait_for_budgets: bool,
    /// Time for each pod to end; negative uses the pod's own
    #[arg(long, value_name = "SECONDS", default_value_t = -1, allow_negative_numbers = true)]
    pub grace_period: i32,
    /// How long the drain may take; 0 is no limit
    #[arg(long, visible_alias = "drain-timeout", value_name = "DURATION", default_value = "10m", value_parser = seconds)]
    pub timeout: u64,
    /// Only the pods with these labels
    #[arg(long, value_name = "SELECTOR", value_parser = selector)]
    pub pod_selector: Option<String>,
    /// Stop waiting for a pod that is this long overdue to terminate
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    pub skip_wait_for_delete_timeout: u64,
}

#[derive(Args)]
pub struct Why {
    /// Why the nodes are out; lists, doctor and rollouts show it, and expect their absence
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// When they are due back, after which that is reported; nothing lifts the cordon by itself
    #[arg(long, value_name = "TIME|DURATION", value_parser = super::moment::until)]
    pub until: Option<jiff::Timestamp>,
}

#[derive(Args)]
pub struct DisruptionFlags {
    #[command(flatten)]
    pub verify: VerifyFlags,
    #[command(flatten)]
    pub drain: DrainFlags,
}

#[derive(Args)]
pub struct VerifyFlags {
    /// How long the node has to prove itself
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = seconds)]
    pub verify_timeout: u64,
    /// Do not check the pod network with a probe pod, as where ICMP to pods is blocked
    #[arg(long)]
    pub no_probe: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum StrategyFlag {
    /// kubeadm upgrade node: to the same minor or the next
    InPlace,
    /// Reset and join again, keeping the Node: any distance
    Rejoin,
    /// In place where that is supported, else rejoin; control planes then take every minor on the way
    Auto,
}

#[derive(Args)]
pub struct Upgrade {
    #[command(flatten)]
    pub changing: ChangingNodes,
    /// 1.32.3, v1.32.3, 1.32 or 1.32.3-1.1
    #[arg(long, value_name = "VERSION")]
    pub to: VersionRequest,
    #[arg(long, default_value = "in-place")]
    pub strategy: StrategyFlag,
    /// In a rejoin, delete the Node and create it again from its saved record
    #[arg(long)]
    pub recreate_node: bool,
    /// In a rejoin, remove the network state of Kubernetes and its CNI
    #[arg(long)]
    pub clean_network: bool,
    /// Within one minor, replace the kubelet under running pods; it drains where a Service would lose its last endpoint
    #[arg(long, conflicts_with_all = ["recreate_node", "clean_network", "refresh_daemonsets", "os_patch"])]
    pub no_drain: bool,
    /// Go on without an etcd snapshot
    #[arg(long)]
    pub no_snapshot: bool,
    /// Leave a failed node as it is, for inspection
    #[arg(long)]
    pub no_rollback: bool,
    /// Go through with it even if the node is Ready at that version
    #[arg(long)]
    pub again: bool,
    /// While each node is drained, replace its outdated pods of OnDelete DaemonSets
    #[arg(long)]
    pub refresh_daemonsets: bool,
    /// Also install the system's security updates, in the same drain
    #[arg(long)]
    pub os_patch: bool,
    /// With that, not only security fixes
    #[arg(long, requires = "os_patch")]
    pub all_updates: bool,
    /// Also apply the pools' settings, in the same drain; a file with settings implies it
    #[arg(long)]
    pub apply_config: bool,
    #[command(flatten)]
    pub reboot: RebootFlags,
    /// Overrule these of kubeadm's checks
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub ignore_preflight_errors: Vec<String>,
    #[command(flatten)]
    pub preflight: Preflight,
    #[command(flatten)]
    pub disruption: DisruptionFlags,
    #[command(flatten)]
    pub settings: SettingsFlags,
    #[command(flatten)]
    pub rollout: RolloutFlags,
}

#[derive(Args)]
pub struct Reboot {
    #[command(flatten)]
    pub changing: ChangingNodes,
    /// Skip the nodes that are known to need none: by /run/reboot-required, their kernels, and dnf
    #[arg(long)]
    pub if_required: bool,
    /// While each node is drained, replace its outdated pods of OnDelete DaemonSets
    #[arg(long)]
    pub refresh_daemonsets: bool,
    /// How long a node has to come back
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = seconds)]
    pub reboot_timeout: u64,
    #[command(flatten)]
    pub preflight: Preflight,
    #[command(flatten)]
    pub disruption: DisruptionFlags,
    #[command(flatten)]
    pub rollout: RolloutFlags,
    #[command(flatten)]
    pub management: super::ManagementAccess,
}

#[derive(Args)]
pub struct Add {
    /// Make it a control plane, with an etcd member and the keys of another
    #[arg(long)]
    pub control_plane: bool,
    /// Pass over this check of kubeadm's; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "control_plane")]
    pub ignore_preflight_errors: Vec<String>,
    /// A label that the Node has from its first moment; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_delimiter = ',')]
    pub labels: Vec<String>,
    /// A taint that it has from its first moment; may be repeated
    #[arg(long = "taint", value_name = "KEY[=VALUE]:EFFECT", value_delimiter = ',')]
    pub taints: Vec<String>,
    #[command(flatten)]
    pub consent: Consent,
    #[command(flatten)]
    pub preflight: Preflight,
    #[command(flatten)]
    pub verify: VerifyFlags,
}
