//! The command line.

mod cluster;
mod control_plane;
#[cfg(unix)]
mod controller;
mod everyday;
mod file;
mod help;
mod host;
mod moment;
mod removal;
mod rollout;
mod settings_file;
mod setup;
mod upkeep;
mod upkeep_flags;

use std::{borrow::Cow, ffi::OsString, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use nodeagent_client::Address;
use nodeagent_fleet::Cluster;
use nodeagent_proto::{Problem, check_node_name};

pub use cluster::*;
pub use control_plane::*;
#[cfg(unix)]
pub use controller::*;
pub use everyday::*;
pub use file::expand;
pub use help::command;
pub use host::*;
pub use removal::*;
pub use rollout::*;
pub use setup::*;
pub use upkeep::*;
pub use upkeep_flags::*;

#[derive(Parser)]
#[command(name = "nodeagent", version, about, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Wide,
    Json,
    Csv,
}

#[derive(Args)]
#[command(next_help_heading = "Rancher and Cluster API")]
pub struct ManagementAccess {
    /// The kubeconfig of the cluster that holds the Machines
    #[arg(long, value_name = "FILE")]
    pub management_kubeconfig: Option<PathBuf>,
    /// The context to use for that cluster
    #[arg(long, value_name = "NAME")]
    pub management_context: Option<String>,
}

#[derive(Args)]
pub struct Preflight {
    /// Go on despite this finding of doctor's; may be repeated
    #[arg(long = "ignore-finding", value_name = "ID", value_delimiter = ',')]
    pub ignored: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Everywhere")]
pub struct Global {
    /// wide adds to some tables; json prints one document on stdout, and progress on stderr; csv is for `report`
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
    /// Reach agents through a bastion: socks5://HOST:PORT, as `ssh -D` offers, or http://HOST:PORT
    #[arg(long, global = true, value_name = "URL", env = "NODEAGENT_PROXY", hide_env_values = true)]
    pub proxy: Option<String>,
    /// Made once, since it may run a credential plugin that asks for a login.
    #[arg(skip)]
    pub connection: tokio::sync::OnceCell<Result<Cluster, Problem>>,
    /// Set once the apiserver has failed this command, which then waits for it no more.
    #[arg(skip)]
    pub outage: std::sync::OnceLock<Problem>,
}

/// For an error in the command line. The parser stops at that, and so would miss an `-o json` after it.
pub fn format_of(words: &[OsString]) -> Format {
    let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--").collect();
    let value = |(index, word): (usize, &Cow<str>)| {
        let short = || word.strip_prefix('-')?.trim_start_matches(['y', 'w']).strip_prefix('o');
        let value = match word.strip_prefix("--output").or_else(short)? {
            "" => words.get(index + 1)?,
            joined => joined.trim_start_matches('='),
        };
        Format::from_str(value, false).ok()
    };
    words.iter().enumerate().filter_map(value).next_back().unwrap_or(Format::Text)
}

/// The parser's complaint, without its usage lines.
pub fn usage_problem(error: &clap::Error) -> Problem {
    let text = error.to_string();
    let mut paragraphs = text.split("\n\n").map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    let first = paragraphs.next().unwrap_or_default();
    let tip = paragraphs.find_map(|part| Some(part.strip_prefix("tip: ")?.to_owned()));
    let detail = first.strip_prefix("error: ").unwrap_or("a command is missing");
    Problem::invalid(detail, tip.unwrap_or("see the command's --help".into()))
}

/// An unset variable in a script must not widen a command to everything.
fn selector(text: &str) -> Result<String, String> {
    if text.chars().all(|c| c == ',' || c.is_whitespace()) {
        return Err("an empty selector would take everything; give labels, as in pool=web".into());
    }
    Ok(text.into())
}

/// A shell takes an empty command for one that succeeded.
fn shell_command(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err("an empty command would always pass".into()) } else { Ok(text.into()) }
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
        let days = jiff::SpanRelativeTo::days_are_24_hours();
        let millis = text.trim().parse::<jiff::Span>().ok()?.to_duration(days).ok()?.as_millis();
        u64::try_from(millis).ok().map(|millis| millis.div_ceil(1000))
    };
    text.trim().parse().ok().or_else(duration).ok_or_else(|| "give a duration such as 90s, 5m or 1h30m".into())
}

#[derive(Args, Clone)]
pub struct Nodes {
    /// Node names
    #[arg(value_name = "NODE", value_parser = node_name)]
    pub names: Vec<String>,
    /// The nodes with these labels
    #[arg(short = 'l', long, conflicts_with = "names", value_parser = selector)]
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
    /// Install and enrol the agent on nodes, or update it, with no SSH
    Adopt(Adopt),
    /// Issue, list, revoke and rotate certificates
    #[command(subcommand)]
    Identity(IdentityCommand),
    /// Install and start the agent on this machine
    Install(Install),
    /// Remove the agent, and nothing else
    Uninstall(Uninstall),
    /// Roll a new agent across idle nodes; one that does not come back healthy goes back by itself
    SelfUpdate(SelfUpdate),
    /// Run the daemon, as its service does
    Serve,
    #[command(hide = true, name = nodeagent_daemon::GUARD_COMMAND)]
    GuardUpdate,
    #[cfg(windows)]
    #[command(hide = true, name = nodeagent_daemon::WRAPPER_COMMAND)]
    RunKubelet,
    /// Show a machine on one screen, or many in a table
    Status(Targets),
    /// Name the cause of a sick node, and fix what is safe to fix
    Doctor(Doctor),
    /// Print the log of the kubelet, containerd, a control plane's container, the kernel or the agent
    Logs {
        /// kubelet, containerd, etcd, kube-apiserver, kube-controller-manager, kube-scheduler, kernel or nodeagent; or RKE2's or k3s's unit
        unit: LogName,
        /// Keep printing new lines
        #[arg(short, long)]
        follow: bool,
        /// How many lines to start with
        #[arg(short = 'n', long, visible_alias = "tail", default_value_t = 100)]
        lines: u32,
        #[command(flatten)]
        targets: Targets,
    },
    /// Show who changed what and who was denied, and verify the record
    Audit {
        #[command(flatten)]
        targets: Targets,
        /// How many changes, and how many denials, for each node; all are verified regardless [default: 20; with --since, all]
        #[arg(long)]
        limit: Option<u32>,
        /// One timeline from then on; with no node named, of the whole cluster
        #[arg(long, value_name = "TIME|DURATION", value_parser = moment::since)]
        since: Option<jiff::Timestamp>,
    },
    /// The auditor's table: versions, kernels, security updates, reboots, certificates, drift, findings, the last backup
    Report(Nodes),
    /// See and install the operating system's updates
    #[command(subcommand)]
    Os(OsCommand),
    /// Compare and apply the kubelet's, containerd's, the kernel's and the control plane's settings
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Control kubelet and containerd, or RKE2's or k3s's unit
    #[command(subcommand)]
    Service(ServiceCommand),
    /// Install and hold kubeadm, kubelet and kubectl, or containerd
    #[command(subcommand)]
    Packages(PackagesCommand),
    /// Take a node out of its cluster, safely for volumes and etcd, and clean its network
    Reset(Changing),
    /// Join a machine to a cluster as a worker
    Join(Join),
    /// Remove network state, or put it back
    #[command(subcommand)]
    Network(NetworkCommand),
    /// List and renew Kubernetes' certificates, even when the cluster is down for want of them
    #[command(subcommand)]
    Certs(CertsCommand),
    /// See, defragment, back up and restore etcd
    #[command(subcommand)]
    Etcd(EtcdCommand),
    /// See and steer what an agent has been asked to do
    #[command(subcommand)]
    Operations(OperationsCommand),
    /// List the cluster's nodes, with version skew flagged and each agent's health
    Nodes(List),
    /// Show all that the cluster and the agent know of a node, or why a pod can or cannot run there
    Describe(Describe),
    /// Set and remove labels as kubectl does, after showing what that does to pods
    Label(Edit),
    /// Set and remove taints as kubectl does, after showing what that does to pods
    Taint(Edit),
    /// Keep new pods off nodes
    Cordon {
        #[command(flatten)]
        changing: ChangingNodes,
        #[command(flatten)]
        why: Why,
    },
    /// Let pods onto nodes again
    Uncordon(ChangingNodes),
    /// Cordon nodes and evict their pods, by kubectl's rules
    Drain {
        #[command(flatten)]
        changing: ChangingNodes,
        #[command(flatten)]
        why: Why,
        #[command(flatten)]
        drain: DrainFlags,
    },
    /// Upgrade a node or a whole cluster, losing nothing. After any interruption, the same command finishes the job
    Upgrade(Box<Upgrade>),
    /// Drain, reboot and verify nodes, as a rollout
    Reboot(Box<Reboot>),
    /// See and steer work on many nodes, from any operator's machine
    #[command(subcommand)]
    Rollouts(RolloutsCommand),
    /// Install the controller, which runs the cluster's upkeep unattended
    #[cfg(unix)]
    #[command(subcommand)]
    Controller(ControllerCommand),
    /// Make a worker or a control plane of a bare machine that has the agent
    Add(Add),
    /// Take a node out of the cluster for good: drain it, clean its host, delete its Node or its Machine
    Remove(Box<Remove>),
    /// Find and clear the Machines that deleted Nodes leave behind in Rancher and Cluster API
    #[command(subcommand)]
    Machines(MachinesCommand),
    /// Find DaemonSet pods that have drifted from their template, and replace them
    #[command(subcommand, visible_alias = "ds")]
    Daemonsets(DaemonSetsCommand),
    /// Return a worker to how it was before its last upgrade, whether that finished or not
    Rollback {
        #[command(flatten)]
        changing: ChangingNodes,
        #[command(flatten)]
        disruption: DisruptionFlags,
    },
    /// Print the API's OpenAPI document
    Openapi,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a directory
    #[command(hide = true)]
    ManPages { dir: PathBuf },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_selector_of_every_command_refuses_to_be_empty() {
        fn check(command: &clap::Command) -> usize {
            let selectors = command.get_arguments().filter(|arg| arg.get_id().as_str().ends_with("selector"));
            let refuses = |arg: &clap::Arg| {
                let alone = clap::Arg::new("value").value_parser(arg.get_value_parser().clone());
                let takes = |text| clap::Command::new("x").arg(&alone).try_get_matches_from(["x", text]).is_ok();
                assert_eq!(["", " \t", ",", "a"].map(takes), [false, false, false, true], "{}", command.get_name());
            };
            selectors.map(refuses).count() + command.get_subcommands().map(check).sum::<usize>()
        }
        assert!(check(&Cli::command()) > 30);
    }

    #[test]
    fn json_is_asked_for_in_any_spelling_and_after_any_mistake() {
        let is_json = |line: &str| format_of(&line.split(' ').map(OsString::from).collect::<Vec<_>>()) == Format::Json;
        for flag in ["-o json", "-ojson", "-o=json", "-yo json", "--output json", "--output=json"] {
            assert!(is_json(&format!("nodeagent reboot --typo {flag} w1")), "{flag}");
        }
        assert!(!["nodeagent status json", "nodeagent status -- -o json", "nodeagent -o"].into_iter().any(is_json));
    }

    #[test]
    fn the_command_line_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn kubectls_spellings_are_understood() {
        let line = "nodeagent drain node/W1 --force=false --ignore-daemonsets --delete-emptydir-data=true --timeout=1m30s --grace-period -1";
        let Command::Drain { changing, drain, .. } = Cli::parse_from(line.split(' ')).command else {
            panic!("not a drain")
        };
        assert_eq!(changing.nodes.names, ["w1"]);
        assert_eq!(
            (drain.force, drain.ignore_daemonsets, drain.delete_emptydir_data, drain.timeout),
            (false, true, true, 90)
        );
    }
}
