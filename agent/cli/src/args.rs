//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use nodeagent_client::Address;
use nodeagent_pki::{Role, USER_DAYS};
use nodeagent_proto::{Unit, VersionRequest, check_node_name};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 usage, 3 refused with nothing changed, \
                          4 findings, 5 failed and rolled back, 130 interrupted.";

#[derive(Parser)]
#[command(name = "nodeagent", version, about, after_help = EXIT_CODES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Everywhere")]
pub struct Global {
    /// json prints one document on stdout, and progress on stderr
    #[arg(short, long, global = true, default_value = "text", value_name = "FORMAT")]
    pub output: Format,
    /// [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// Reach this machine's agent directly; it need not be in a cluster
    #[arg(long = "agent", global = true, value_name = "NAME=ADDRESS[:PORT]", value_parser = agent)]
    pub agents: Vec<(String, Address)>,
}

fn agent(text: &str) -> Result<(String, Address), String> {
    let (name, address) = text.split_once('=').ok_or("give it as NAME=ADDRESS, such as w3=192.0.2.13")?;
    Ok((node_name(name)?, address.parse().map_err(|problem| format!("{problem}"))?))
}

/// Also takes a hostname in capitals, and `node/w1` as kubectl prints it.
pub fn node_name(text: &str) -> Result<String, String> {
    let name = text.trim().trim_start_matches("node/").to_lowercase();
    check_node_name(&name).map(|()| name).map_err(|problem| problem.remedy.unwrap_or(problem.detail))
}

fn seconds(text: &str) -> Result<u64, String> {
    let duration = || {
        u64::try_from(text.trim().parse::<jiff::SignedDuration>().ok()?.as_millis())
            .ok()
            .map(|millis| millis.div_ceil(1000))
    };
    text.trim().parse().ok().or_else(duration).ok_or_else(|| "give a duration such as 90s, 5m or 1h30m".into())
}

#[derive(Args, Clone)]
pub struct Nodes {
    /// Node names
    #[arg(value_name = "NODE", value_parser = node_name)]
    pub names: Vec<String>,
    /// The nodes with these labels
    #[arg(short = 'l', long, conflicts_with = "names")]
    pub selector: Option<String>,
    /// Every node of the cluster
    #[arg(long, conflicts_with_all = ["names", "selector"])]
    pub all: bool,
}

#[derive(Args, Clone)]
pub struct Targets {
    #[command(flatten)]
    pub nodes: Nodes,
    /// This machine, through its local socket
    #[arg(long, conflicts_with_all = ["names", "selector", "all"])]
    pub local: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Consent {
    /// Show the plan and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    pub yes: bool,
}

#[derive(Args)]
pub struct Changing {
    #[command(flatten)]
    pub targets: Targets,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct ChangingNodes {
    #[command(flatten)]
    pub nodes: Nodes,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make the fleet's CA and an admin identity, in $NODEAGENT_HOME (~/.config/nodeagent)
    Init,
    /// Issue certificates to nodes and people
    #[command(subcommand)]
    Identity(IdentityCommand),
    /// Install and start the agent on this machine
    #[command(after_help = "Example: sudo ./nodeagent install --identity ./w1")]
    Install {
        /// From `identity issue-node`; without one the agent serves only locally
        #[arg(long, value_name = "DIR")]
        identity: Option<PathBuf>,
        #[command(flatten)]
        consent: Consent,
        #[arg(long, hide = true)]
        local: bool,
    },
    /// Run the daemon, as its systemd unit does
    Serve,
    /// Show a machine on one screen, or many in a table
    #[command(after_help = "Examples: nodeagent status; nodeagent status w1; nodeagent status --all")]
    Status(Targets),
    /// Name the cause of a sick node, and fix what is safe to fix
    #[command(after_help = "Examples: nodeagent doctor w1; nodeagent doctor w1 --fix; nodeagent doctor --all")]
    Doctor(Doctor),
    /// Print the log of kubelet or containerd
    #[command(after_help = "Example: nodeagent logs kubelet w1 -f")]
    Logs {
        unit: Unit,
        /// Keep printing new lines
        #[arg(short, long)]
        follow: bool,
        /// How many lines to start with
        #[arg(short = 'n', long, visible_alias = "tail", default_value_t = 100)]
        lines: u32,
        #[command(flatten)]
        targets: Targets,
    },
    /// Control kubelet and containerd
    #[command(subcommand, after_help = "Example: nodeagent service restart kubelet w1")]
    Service(ServiceCommand),
    /// Install and hold kubeadm, kubelet and kubectl
    #[command(subcommand, after_help = "Example: nodeagent packages pin 1.32.3 w1")]
    Packages(PackagesCommand),
    /// Take a worker out of its cluster, safely for volumes, and clean its network
    #[command(after_help = "Example: nodeagent drain w1 --ignore-daemonsets && nodeagent reset w1")]
    Reset(Changing),
    /// Join a machine to a cluster as a worker
    #[command(
        after_help = "Example: kubeadm token create --print-join-command | nodeagent join --agent w3=192.0.2.13 --command - --yes"
    )]
    Join(Join),
    /// Remove network state, or put it back
    #[command(subcommand)]
    Network(NetworkCommand),
    /// Take and verify etcd snapshots
    #[command(subcommand, after_help = "Example: nodeagent etcd snapshot cp --out etcd.db")]
    Etcd(EtcdCommand),
    /// See and steer what an agent has been asked to do
    #[command(subcommand, after_help = "Example: nodeagent operations watch w1")]
    Operations(OperationsCommand),
    /// List the cluster's nodes, with version skew flagged
    Nodes(Nodes),
    /// Keep new pods off nodes
    Cordon(ChangingNodes),
    /// Let pods onto nodes again
    Uncordon(ChangingNodes),
    /// Cordon nodes and evict their pods, by kubectl's rules
    #[command(after_help = "Example: nodeagent drain w1 --ignore-daemonsets")]
    Drain {
        #[command(flatten)]
        changing: ChangingNodes,
        #[command(flatten)]
        drain: DrainFlags,
    },
    /// Upgrade a worker, losing nothing. After any interruption, the same command finishes the job
    #[command(after_help = "Example: nodeagent upgrade w1 --to 1.32.3 --strategy rejoin")]
    Upgrade(Upgrade),
    /// Return a worker to how it was before its last upgrade, whether that finished or not
    #[command(after_help = "Example: nodeagent rollback w1")]
    Rollback {
        #[command(flatten)]
        changing: ChangingNodes,
        #[command(flatten)]
        care: CareFlags,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Doctor {
    /// Apply the safe remedies, after showing their plan, and check again
    #[arg(long)]
    pub fix: bool,
    /// Write a support archive (.tar.gz), with tokens, keys and passwords removed
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
    /// Also check this `kubeadm join` line; - reads it from standard input
    #[arg(long, value_name = "TEXT|-", allow_hyphen_values = true)]
    pub join: Option<String>,
    #[command(flatten)]
    pub changing: Changing,
}

#[derive(Args)]
pub struct Preflight {
    /// Go on despite this finding of doctor's; may be repeated
    #[arg(long = "ignore-finding", value_name = "ID", value_delimiter = ',')]
    pub ignored: Vec<String>,
}

#[derive(Args)]
pub struct Destination {
    /// The directory to write ca.crt, tls.crt and tls.key to
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Replace an identity that is already there
    #[arg(long)]
    pub force: bool,
}

#[derive(Subcommand)]
pub enum IdentityCommand {
    /// Issue a node's certificate, for serving only
    #[command(after_help = "Example: nodeagent identity issue-node w1 --address 192.0.2.11 --out ./w1")]
    IssueNode {
        /// The node's name in Kubernetes
        #[arg(value_parser = node_name)]
        name: String,
        /// An address that it is reached at, for clients such as curl; may be repeated
        #[arg(long, value_name = "IP", value_delimiter = ',')]
        address: Vec<String>,
        #[command(flatten)]
        destination: Destination,
    },
    /// Issue a person's or an orchestrator's certificate
    #[command(after_help = "Example: nodeagent identity issue-user ci --role operator --out ./ci")]
    IssueUser {
        name: String,
        /// viewer, operator or admin
        #[arg(long)]
        role: Role,
        /// How long it lasts
        #[arg(long, default_value_t = USER_DAYS, value_parser = 1..=3650)]
        days: i64,
        #[command(flatten)]
        destination: Destination,
    },
}

#[derive(Args)]
pub struct ServiceArgs {
    /// kubelet or containerd
    pub unit: Unit,
    #[command(flatten)]
    pub changing: Changing,
}

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Show the unit's state
    Status {
        /// kubelet or containerd
        unit: Unit,
        #[command(flatten)]
        targets: Targets,
    },
    /// Start it, and wait until it is healthy
    Start(ServiceArgs),
    /// Stop it
    Stop(ServiceArgs),
    /// Restart it, and wait until it is healthy
    Restart(ServiceArgs),
    /// Make it start at boot
    Enable(ServiceArgs),
    /// Keep it from starting at boot
    Disable(ServiceArgs),
}

#[derive(Subcommand)]
pub enum PackagesCommand {
    /// Show installed versions and holds
    List(Targets),
    /// Install a version and hold it, switching the repository's minor if need be
    Pin {
        /// 1.32.3, v1.32.3, 1.32 or 1.32.3-1.1
        version: VersionRequest,
        #[command(flatten)]
        changing: Changing,
    },
    /// Release the holds
    Unpin(Changing),
}

#[derive(Args)]
pub struct Join {
    /// A `kubeadm join` line, or - to read it from standard input, which keeps the token out of process lists
    #[arg(long, value_name = "TEXT|-", allow_hyphen_values = true, required_unless_present = "endpoint", conflicts_with_all = ["endpoint", "hashes"])]
    pub command: Option<String>,
    /// The apiserver, in place of --command
    #[arg(long, value_name = "HOST:PORT", requires_all = ["token", "hashes"])]
    pub endpoint: Option<String>,
    /// The bootstrap token, with --endpoint
    #[arg(long, env = "NODEAGENT_JOIN_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// The cluster CA's pin, with --endpoint
    #[arg(long = "discovery-token-ca-cert-hash", visible_alias = "ca-cert-hash", value_name = "sha256:HEX")]
    pub hashes: Vec<String>,
    /// [default: the name in the agent's certificate]
    #[arg(long, value_parser = node_name)]
    pub node_name: Option<String>,
    /// [default: the one runtime that listens]
    #[arg(long)]
    pub cri_socket: Option<String>,
    #[command(flatten)]
    pub preflight: Preflight,
    #[command(flatten)]
    pub changing: Changing,
}

#[derive(Subcommand)]
pub enum NetworkCommand {
    /// Remove the chains, links and files that Kubernetes and its CNI own, and nothing else
    Clean(Changing),
    /// Put back the rules and files that a cleanup removed
    Restore {
        /// [default: the latest]
        #[arg(long, value_name = "NAME")]
        backup: Option<String>,
        #[command(flatten)]
        changing: Changing,
    },
}

#[derive(Subcommand)]
pub enum EtcdCommand {
    /// Save a verified snapshot on a control plane
    Snapshot {
        /// Also download it, which takes the admin role
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        changing: Changing,
    },
    /// Check a snapshot file here, or one that a node keeps
    Verify {
        file: PathBuf,
        #[command(flatten)]
        targets: Targets,
    },
}

#[derive(Args)]
pub struct Which {
    /// The operation's id [default: the latest]
    pub id: Option<String>,
    #[command(flatten)]
    pub targets: Targets,
}

#[derive(Args)]
pub struct Decision {
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Subcommand)]
pub enum OperationsCommand {
    /// List operations, newest first
    List {
        #[command(flatten)]
        targets: Targets,
        /// How many, for each node
        #[arg(long, default_value_t = 20)]
        limit: usize,
    },
    /// Show an operation's plan and how far it got
    Show(Which),
    /// Follow an operation to its end, and exit as it did
    Watch(Which),
    /// Carry on with a parked operation
    Resume(Decision),
    /// End a parked operation as it stands, or stop a running one after its current step and roll it back
    Cancel(Decision),
}

#[derive(Args)]
#[command(next_help_heading = "Drain")]
pub struct DrainFlags {
    /// Also remove pods that nothing would recreate
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", default_value_t, hide_default_value = true, hide_possible_values = true, value_name = "BOOL")]
    pub force: bool,
    /// Leave DaemonSet pods in place; upgrade and rollback always do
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
    #[arg(long, value_name = "SELECTOR")]
    pub pod_selector: Option<String>,
    /// Stop waiting for a pod that is this long overdue to terminate
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    pub skip_wait_for_delete_timeout: u64,
}

#[derive(Args)]
pub struct CareFlags {
    /// How long the node has to prove itself
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = seconds)]
    pub verify_timeout: u64,
    /// Do not check the pod network with a probe pod, as where ICMP to pods is blocked
    #[arg(long)]
    pub no_probe: bool,
    #[command(flatten)]
    pub drain: DrainFlags,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum StrategyFlag {
    /// kubeadm upgrade node: to the same minor or the next
    InPlace,
    /// Reset and join again, keeping the Node: any distance
    Rejoin,
    /// In place where that is supported, else rejoin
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
    /// Go on without an etcd snapshot
    #[arg(long)]
    pub no_snapshot: bool,
    /// Leave a failed node as it is, for inspection
    #[arg(long)]
    pub no_rollback: bool,
    /// Take the cluster's kubelet configuration as it is, dropping local settings
    #[arg(long)]
    pub cluster_kubelet_config: bool,
    /// Go through with it even if the node is Ready at that version
    #[arg(long)]
    pub again: bool,
    #[command(flatten)]
    pub preflight: Preflight,
    #[command(flatten)]
    pub care: CareFlags,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn kubectls_spellings_are_understood() {
        let line = "nodeagent drain node/W1 --force=false --ignore-daemonsets --delete-emptydir-data=true --timeout=1m30s --grace-period -1";
        let Command::Drain { changing, drain } = Cli::parse_from(line.split(' ')).command else {
            panic!("not a drain")
        };
        assert_eq!(changing.nodes.names, ["w1"]);
        assert_eq!(
            (drain.force, drain.ignore_daemonsets, drain.delete_emptydir_data, drain.timeout),
            (false, true, true, 90)
        );
    }
}
