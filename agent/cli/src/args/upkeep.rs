//! Arguments of the commands that patch the system and apply settings.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{
    ChangingNodes, DisruptionFlags, ManagementAccess, Nodes, Preflight, RebootFlags, RolloutFlags, SettingsFlags,
    Targets,
};

/// What `os patch` and `config apply` share.
#[derive(Args)]
pub struct Maintain {
    #[command(flatten)]
    pub changing: ChangingNodes,
    #[command(flatten)]
    pub reboot: RebootFlags,
    /// While each node is drained, replace its outdated pods of OnDelete DaemonSets
    #[arg(long)]
    pub refresh_daemonsets: bool,
    #[command(flatten)]
    pub preflight: Preflight,
    #[command(flatten)]
    pub disruption: DisruptionFlags,
    #[command(flatten)]
    pub settings: SettingsFlags,
    #[command(flatten)]
    pub rollout: RolloutFlags,
    #[command(flatten)]
    pub management: ManagementAccess,
}

#[derive(Subcommand)]
pub enum OsCommand {
    /// List pending updates, kernels, stale services, and why a reboot is due
    Updates(Targets),
    /// Install security updates under a drain, and reboot where that is needed, as a rollout
    Patch {
        /// Not only security fixes
        #[arg(long)]
        all_updates: bool,
        /// Also do what `config apply` would, in the same drain; a file with settings implies it
        #[arg(long)]
        apply_config: bool,
        #[command(flatten)]
        maintain: Box<Maintain>,
    },
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Show what `config apply` would change, and exit 4 if that is anything; with no node named, on all
    Diff {
        #[command(flatten)]
        nodes: Nodes,
        /// Compare with this file's kubelet, registries, sysctls and modules
        #[arg(short = 'f', long = "file", value_name = "FILE")]
        options_file: Option<PathBuf>,
        #[command(flatten)]
        settings: SettingsFlags,
    },
    /// Bring nodes to the cluster's configuration and their pools' settings, which -f FILE sets, as a rollout
    Apply(Box<Maintain>),
}
