//! The flags for settings and reboots, which an upgrade takes too.

use clap::{Args, ValueEnum};
use nodeagent_proto::Settings;

use super::seconds;

#[derive(Clone, Copy, ValueEnum)]
pub enum SideFlag {
    Node,
    Cluster,
}

fn settings(text: &str) -> Result<Settings, String> {
    serde_json::from_str(text).map_err(|error| error.to_string())
}

#[derive(Args)]
#[command(next_help_heading = "Settings")]
pub struct SettingsFlags {
    /// What `-f FILE` has under kubelet, registries, sysctls and modules.
    #[arg(long, hide = true, value_parser = settings)]
    pub settings: Option<Settings>,
    /// Take the cluster's kubelet configuration as it is, dropping local settings
    #[arg(long)]
    pub cluster_kubelet_config: bool,
    /// Whose value stays where the node and the cluster have both changed a kubelet setting
    #[arg(long, value_name = "WINNER", conflicts_with = "cluster_kubelet_config")]
    pub kubelet_config_conflicts: Option<SideFlag>,
    /// Drop hand edits of a control plane's static pods, where kubeadm would
    #[arg(long)]
    pub discard_manifest_edits: bool,
}

#[derive(Args)]
pub struct RebootFlags {
    /// Leave a node that needs a reboot as it is, and restart only its stale services
    #[arg(long)]
    pub no_reboot: bool,
    /// How long a node has to come back
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = seconds)]
    pub reboot_timeout: u64,
}
