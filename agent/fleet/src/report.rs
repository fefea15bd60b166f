//! The auditor's facts about each node. What could not be found out is `None`, with the reason beside it.

use jiff::Timestamp;
use nodeagent_proto::{Certificate, DeedKind, Problem, RebootNeed, Result, Version};
use serde::Serialize;

use crate::{
    Agents, Cluster, Mirror, ask_each,
    cluster::{
        absence::Absence,
        nodes::{Node, Summary},
    },
    deeds,
    settings::Configure,
};

#[derive(Default, Serialize)]
pub struct Row {
    #[serde(skip)]
    pub node: String,
    pub ready: bool,
    pub absence: Option<Absence>,
    pub kubelet: Option<Version>,
    pub runtime: String,
    pub os: String,
    pub agent: Option<String>,
    pub running_kernel: String,
    pub newest_kernel: Option<String>,
    pub updates: Option<usize>,
    /// The packages' names.
    pub security_updates: Option<Vec<String>>,
    pub stale_services: Option<Vec<String>>,
    pub reboot: Option<RebootNeed>,
    /// The one that expires first.
    pub certificate: Option<Certificate>,
    /// The settings that `config apply` would change, or stumble over.
    pub drift: Option<Vec<String>>,
    pub local_settings: Option<Vec<String>>,
    /// The ids of doctor's.
    pub findings: Option<Vec<String>>,
    pub unknown: Vec<Problem>,
}

#[derive(Serialize)]
pub struct Backup {
    pub at: Timestamp,
    pub by: String,
    pub node: String,
    pub place: String,
}

async fn row(cluster: &Cluster, agents: &Agents, mirror: &Mirror, node: &Node) -> Row {
    let (summary, info) =
        (Summary::of(node), node.status.clone().and_then(|status| status.node_info).unwrap_or_default());
    let mut row = Row {
        node: summary.name,
        ready: summary.ready,
        absence: summary.absence,
        kubelet: summary.kubelet_version,
        runtime: summary.runtime,
        os: info.os_image,
        running_kernel: info.kernel_version,
        ..Row::default()
    };
    let reached = async {
        let agent = agents.client_of(node)?;
        agent.status().await.map(|status| (agent, status))
    };
    let (agent, status) = match reached.await {
        Ok(reached) => reached,
        Err(problem) => return Row { unknown: vec![problem], ..row },
    };
    (row.agent, row.reboot) = (status.agent.map(|agent| agent.version), status.system.reboot.clone());
    row.certificate = status.certificates.into_iter().min_by_key(|certificate| certificate.expires);
    let updates = async {
        let _seat = mirror.seat_for(&agent).await;
        agent.os_updates().await
    };
    let drift = async { agent.drift(&Configure::default().wanted(cluster, node).await?.0).await };
    let (updates, drift) = tokio::join!(updates, drift);
    match updates {
        Ok(mut found) => {
            let fixes = found.updates.iter().filter(|update| update.security).map(|update| update.name.clone());
            row.security_updates = found.security_updates().map(|_| fixes.collect());
            row.updates = found.unsupported.is_none().then_some(found.updates.len());
            (row.newest_kernel, row.stale_services) = (found.installed_kernels.pop(), Some(found.stale_services));
            (row.running_kernel, row.reboot) = (found.running_kernel, Some(found.reboot));
        }
        Err(problem) => row.unknown.push(problem.during("its updates")),
    }
    match drift {
        Ok(_) if status.system.is_windows() => {}
        Ok(drift) => {
            let blockers = drift.blockers.into_iter().map(|problem| problem.detail);
            row.drift =
                Some(drift.differences.into_iter().map(|difference| difference.setting).chain(blockers).collect());
            row.local_settings = Some(drift.local);
        }
        Err(problem) => row.unknown.push(problem.during("its settings")),
    }
    row
}

/// All but the findings, which are doctor's.
pub async fn rows(cluster: &Cluster, agents: &Agents, nodes: &[Node]) -> Vec<Row> {
    let (cluster, mirror) = (cluster.remembering(), Mirror::default());
    ask_each(nodes, async |node| row(&cluster, agents, &mirror, node).await).await
}

/// The newest that left a control plane and was stored, by their audits. An error only if none of them can say.
pub async fn last_backup(cluster: &Cluster, agents: &Agents) -> Result<Option<Backup>> {
    let asked = deeds::at_control_planes(cluster, agents, 1, None, Some(DeedKind::Backup)).await?;
    let silent = asked.iter().find_map(|(node, answer)| Some(answer.as_ref().err()?.clone().during(node)));
    let newest = asked.into_iter().flat_map(|(_, answer)| answer.unwrap_or_default()).max_by_key(|record| record.at);
    let backup = newest.and_then(|record| {
        let deed = record.entry.deed?;
        Some(Backup { at: record.at, by: record.entry.caller, node: deed.node, place: deed.detail })
    });
    silent.filter(|_| backup.is_none()).map_or(Ok(backup), Err)
}
