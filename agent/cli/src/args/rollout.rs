//! Arguments of the commands that work through many nodes, and of those that steer them.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use nodeagent_fleet::rollout::{Amount, Canary, Freeze, GroupLimit, ObjectCheck, Window};

use super::{Consent, ManagementAccess, seconds, shell_command};

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Rollout")]
pub struct RolloutFlags {
    /// Read options from this YAML file, whose keys are the flags' names; a flag overrides its key
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    pub options_file: Option<PathBuf>,
    /// How many of the selected workers may be out at once, with those that are NotReady, cordoned or failed [default: 1]
    #[arg(long, value_name = "COUNT|PERCENT")]
    pub max_unavailable: Option<Amount>,
    /// The same for each value of a label, as in topology.kubernetes.io/zone=1; may be repeated
    #[arg(long, value_name = "LABEL=COUNT|PERCENT")]
    pub max_per: Vec<GroupLimit>,
    /// How many workers may fail without stopping it [default: 0]
    #[arg(long, value_name = "COUNT")]
    pub max_failures: Option<usize>,
    /// Do one worker first and alone, or this many, or these
    #[arg(long, value_name = "COUNT|NODE,...", num_args = 0..=1, default_missing_value = "1")]
    pub canary: Option<Canary>,
    /// Let each canary serve this long, then ask the gate again
    #[arg(long, value_name = "DURATION", value_parser = seconds, requires = "canary")]
    pub canary_wait: Option<u64>,
    /// Start nodes only then, as in "Mon-Fri 22:00-06:00 Europe/Berlin"; may be repeated
    #[arg(long, value_name = "[DAYS] START-END ZONE")]
    pub window: Vec<Window>,
    /// Start no node then, as in "2026-12-20T00:00Z/2027-01-04T00:00Z holidays"; may be repeated
    #[arg(long, value_name = "FROM/UNTIL [REASON]")]
    pub freeze: Vec<Freeze>,
    /// Time for load balancers to let go before each drain [default: 30s if the cluster has any, else 0]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    pub lb_wait: Option<u64>,
    /// Where a control plane's encrypted backup is copied to [default: ~/.local/share/nodeagent/backups]
    #[arg(long, value_name = "DIR")]
    pub backup_dir: Option<PathBuf>,
    #[command(flatten)]
    pub gate: GateFlags,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Gate between nodes")]
pub struct GateFlags {
    /// How long evicted workloads and the checks have to be well again [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    pub gate_timeout: Option<u64>,
    /// A URL that must answer
    #[arg(long, value_name = "URL")]
    pub gate_url: Option<String>,
    /// Sent with that request; ${NAME} is taken from the environment; may be repeated
    #[arg(long, value_name = "NAME: VALUE", requires = "gate_url")]
    pub gate_header: Vec<String>,
    /// The status to expect; may be repeated [default: any 2xx]
    #[arg(long, value_name = "CODE", value_delimiter = ',', requires = "gate_url", value_parser = clap::value_parser!(u16).range(100..600))]
    pub gate_status: Vec<u16>,
    /// A shell command that must succeed on this machine; $NODEAGENT_NODE is the node just done
    #[arg(long, value_name = "COMMAND", value_parser = shell_command)]
    pub gate_command: Option<String>,
    /// A PromQL query that must find something, as in 'error_ratio < 0.01'
    #[arg(long, value_name = "QUERY", requires = "gate_prometheus")]
    pub gate_query: Option<String>,
    /// The Prometheus server to ask
    #[arg(long, value_name = "URL", requires = "gate_query")]
    pub gate_prometheus: Option<String>,
    /// As --gate-header, for Prometheus
    #[arg(long, value_name = "NAME: VALUE", requires = "gate_prometheus")]
    pub gate_prometheus_header: Vec<String>,
    /// A field that must have a value, as in "ceph.rook.io/v1 CephCluster rook-ceph/main .status.ceph.health=HEALTH_OK"; may be repeated
    #[arg(long, value_name = "APIVERSION KIND [NAMESPACE/]NAME PATH=VALUE")]
    pub gate_object: Vec<ObjectCheck>,
    /// Resume without the checks that the rollout began with
    #[arg(long)]
    pub skip_gate: bool,
}

#[derive(Args)]
pub struct WhichRollout {
    /// The rollout's id [default: the latest]
    pub id: Option<String>,
}

#[derive(Subcommand)]
pub enum RolloutsCommand {
    /// List the last ten, newest first
    List,
    /// Show where each node stands
    Show(WhichRollout),
    /// Follow it to its end, and exit as it does
    Watch(WhichRollout),
    /// Let the nodes in flight finish, and start no more until it is resumed
    Pause(WhichRollout),
    /// Go on after a pause or a failure, or take over from a driver that is gone
    Resume {
        #[command(flatten)]
        which: WhichRollout,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        flags: Box<RolloutFlags>,
        #[command(flatten)]
        management: ManagementAccess,
    },
    /// End it for good. Nodes in flight are finished, and those that are done stay so
    Abort {
        #[command(flatten)]
        which: WhichRollout,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        management: ManagementAccess,
    },
}
