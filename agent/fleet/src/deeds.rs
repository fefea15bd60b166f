//! What goes through the apiserver alone, such as a cordon, is told to the node's agent. Events last an hour, and its
//! audit has the caller's certified name.

use std::time::Duration;

use jiff::Timestamp;
use nodeagent_client::Client;
use nodeagent_proto::{AuditRecord, Code, Deed, DeedKind, Problem, Result};

use crate::{
    Agents, Cluster, ask_each,
    cluster::nodes::{self, CONTROL_PLANE, Summary},
};

/// A node that is cordoned is often one that is down.
const PATIENCE: Duration = Duration::from_secs(2);

async fn try_to_tell(agent: &Client, deed: &Deed) -> Result<()> {
    let told = tokio::time::timeout(PATIENCE, agent.record_deed(deed)).await;
    told.unwrap_or_else(|_| Err(Problem::new(Code::Unreachable, "its agent does not answer")))
}

/// For a job, which must not fail for want of this.
pub(crate) async fn tell(agent: &Client, kind: DeedKind, node: &str, detail: &str) {
    if let Err(problem) = try_to_tell(agent, &Deed { kind, node: node.into(), detail: detail.into() }).await {
        tracing::warn!("not in the audit of {node}: {problem}");
    }
}

async fn control_planes(cluster: &Cluster) -> Result<Vec<Summary>> {
    match cluster.once("control planes", nodes::list(cluster, Some(CONTROL_PLANE))).await {
        Err(problem) if problem.code == Code::NotFound => Ok(Vec::new()),
        listed => Ok(listed?.iter().map(Summary::of).collect()),
    }
}

/// Each goes to its node's agent, or else to a control plane's. Returns why the first that went to none did not.
pub async fn record(cluster: Option<&Cluster>, agents: &Agents, done: &[(Option<String>, Deed)]) -> Option<Problem> {
    let cluster = cluster.map(Cluster::remembering);
    let one = async |(address, deed): &(Option<String>, Deed)| {
        let to = async |node: &str, address: &Option<String>| {
            try_to_tell(&agents.client(node, address.as_deref())?, deed).await
        };
        let problem = to(&deed.node, address).await.err()?;
        if let Some(cluster) = cluster.as_ref().filter(|_| problem.code != Code::Forbidden) {
            for other in
                control_planes(cluster).await.unwrap_or_default().iter().filter(|other| other.name != deed.node)
            {
                to(&other.name, &other.address).await.err()?;
            }
        }
        Some(problem.during(&deed.node))
    };
    ask_each(done, one).await.into_iter().flatten().next()
}

/// What each control plane's agent has on record.
pub async fn at_control_planes(
    cluster: &Cluster,
    agents: &Agents,
    limit: u32,
    since: Option<Timestamp>,
    kind: Option<DeedKind>,
) -> Result<Vec<(String, Result<Vec<AuditRecord>>)>> {
    let ask = async |node: &Summary| {
        let search =
            async { agents.client(&node.name, node.address.as_deref())?.search_audit(limit, since, kind).await };
        // An agent of 0.5 passes over both filters.
        let is_wanted = |record: &AuditRecord| {
            record.entry.deed.as_ref().is_some_and(|deed| kind.is_none_or(|kind| kind == deed.kind))
        };
        (node.name.clone(), search.await.map(|audit| audit.records.into_iter().filter(is_wanted).collect()))
    };
    Ok(ask_each(&control_planes(cluster).await?, ask).await)
}
