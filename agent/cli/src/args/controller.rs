//! Arguments of `controller`.

use std::{net::SocketAddr, path::PathBuf};

use clap::{Args, Subcommand};

use super::Consent;

#[derive(Args)]
pub struct InstallController {
    /// Its settings: the place for backups, a webhook, named gates [default: as they are]
    #[arg(long, value_name = "FILE")]
    pub settings: Option<PathBuf>,
    /// Let it rejoin nodes, which opens every Secret in kube-system to it [default: as it is, or false]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, value_name = "BOOL")]
    pub allow_rejoin: Option<bool>,
    /// Give it this operator's identity, as from an outside CA, and issue none
    #[arg(long, value_name = "DIR")]
    pub identity: Option<PathBuf>,
    /// Make only its namespaces and identity, for the Helm chart
    #[arg(long, conflicts_with = "allow_rejoin")]
    pub identity_only: bool,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct RunController {
    /// Where it serves its metrics and probes
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "[::]:10281")]
    pub listen: SocketAddr,
    /// It has the right to make bootstrap tokens
    #[arg(long)]
    pub allow_rejoin: bool,
    /// Its image is made by the agents, and follows theirs
    #[arg(long)]
    pub own_image: bool,
}

#[derive(Subcommand)]
pub enum ControllerCommand {
    /// Run it in the cluster, with no registry; or bring it up to date
    Install(InstallController),
    /// Finish its nodes in flight, and remove it
    Uninstall {
        /// Delete the policy, the Rollouts and its settings too
        #[arg(long)]
        purge: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Be one replica, as its Deployment does
    Run(RunController),
    /// What the chart's uninstall runs
    #[command(hide = true)]
    WindDown,
    /// Write an OCI archive of static programs, as packaging/build does
    #[command(hide = true)]
    Image {
        out: PathBuf,
        #[arg(required = true)]
        programs: Vec<PathBuf>,
    },
}
