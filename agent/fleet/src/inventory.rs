//! Each cluster's nodes and their addresses, remembered for the day when its apiserver does not answer.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use nodeagent_proto::{Code, Problem, Result};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::{
    Agents, Cluster, ask_each,
    cluster::{
        KnownAs,
        nodes::{self, CONTROL_PLANE, Node, Summary},
        selector, token,
    },
};

const FORMAT_VERSION: u32 = 1;
const FRESH_FOR: SignedDuration = SignedDuration::from_hours(1);
/// An apiserver whose etcd has no quorum takes a call, and then keeps it waiting.
const SILENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remembered {
    pub name: String,
    pub address: Option<String>,
    pub labels: BTreeMap<String, String>,
}

impl Remembered {
    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key(CONTROL_PLANE)
    }
}

impl From<Summary> for Remembered {
    fn from(node: Summary) -> Self {
        Self { name: node.name, address: node.address, labels: node.labels }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    version: u32,
    server: String,
    pub seen: Timestamp,
    /// None of a cluster that is not kubeadm's.
    pub ca_cert_hashes: Vec<String>,
    pub nodes: Vec<Remembered>,
}

fn file(home: &Path, cluster: &KnownAs) -> PathBuf {
    home.join(format!("clusters/{}.json", cluster.key))
}

/// Completes, with why, only if the cluster cannot list even one node.
pub async fn outage(cluster: &Cluster) -> Problem {
    // Most calls have been answered by then, and cost no second one.
    sleep(SILENCE / 8).await;
    let (api, one) = (cluster.all::<Node>(), ListParams::default().limit(1));
    match timeout(SILENCE, cluster.read("listing nodes", || api.list(&one))).await {
        Ok(Err(problem)) if problem.code == Code::Unreachable => problem,
        Ok(_) => std::future::pending().await,
        Err(_) => cluster.unreachable("it does not answer"),
    }
}

impl Inventory {
    /// `None` too for a file that is damaged, or from a newer release.
    pub fn load(home: &Path, cluster: &KnownAs) -> Option<Self> {
        let stored: Self = serde_json::from_slice(&std::fs::read(file(home, cluster)).ok()?).ok()?;
        Some(stored).filter(|stored| stored.version <= FORMAT_VERSION)
    }

    pub async fn take(cluster: &Cluster) -> Result<Self> {
        Self::of_those(cluster, None).await
    }

    pub async fn of_control_planes(cluster: &Cluster) -> Result<Self> {
        Self::of_those(cluster, Some(CONTROL_PLANE)).await
    }

    async fn of_those(cluster: &Cluster, selector: Option<&str>) -> Result<Self> {
        let (nodes, discovery) = tokio::join!(nodes::list(cluster, selector), token::discovery(cluster));
        Ok(Self {
            version: FORMAT_VERSION,
            server: cluster.server().into(),
            seen: Timestamp::now(),
            ca_cert_hashes: discovery.map(|found| found.ca_cert_hashes).unwrap_or_default(),
            nodes: nodes?.iter().map(|node| Summary::of(node).into()).collect(),
        })
    }

    /// Lists the nodes again if the memory is an hour old, or `is_due`.
    pub async fn refresh(home: &Path, cluster: &Cluster, is_due: bool) -> Result<()> {
        let (path, before) = (file(home, &cluster.known_as), Self::load(home, &cluster.known_as));
        let is_fresh = before.as_ref().is_some_and(|it| Timestamp::now().duration_since(it.seen).abs() < FRESH_FOR);
        let dir = path.parent().unwrap_or(home);
        // A home that cannot be written to would cost every command a list.
        if (is_fresh && !is_due) || !home.is_dir() || nodeagent_pki::make_private_dir(dir).is_err() {
            return Ok(());
        }
        let now = Self::take(cluster).await?;
        // An etcd that has lost its data serves an empty cluster, and that is the day that this memory is for.
        if now.ca_cert_hashes.is_empty() && before.is_some_and(|before| !before.ca_cert_hashes.is_empty()) {
            return Ok(());
        }
        nodeagent_pki::write_private(
            dir,
            &format!("{}.json", cluster.known_as.key),
            &serde_json::json!(now).to_string(),
        )
    }

    /// A founder that has lost etcd's data serves an empty cluster, beside what its apiserver still has in its cache.
    pub async fn check_is_not_emptied(&self, cluster: &Cluster) -> Result<()> {
        let api = cluster.within::<ConfigMap>("kube-public");
        if !self.ca_cert_hashes.is_empty() && matches!(cluster.get(&api, "cluster-info").await, Ok(None)) {
            return Err(cluster.unreachable("it has lost kube-public/cluster-info, as after a loss of etcd's data"));
        }
        Ok(())
    }

    /// With neither names nor a selector, every node.
    pub fn select(&self, names: &[String], selector: Option<&str>) -> Result<Vec<Remembered>> {
        let unknown = |what: String| {
            Problem::new(Code::NotFound, format!("the apiserver does not answer, and no node {what} is remembered"))
                .remedy("reach a machine with --agent NAME=ADDRESS")
        };
        let named =
            |name: &String| self.nodes.iter().find(|it| it.name == *name).cloned().ok_or_else(|| unknown(name.clone()));
        if !names.is_empty() {
            return names.iter().map(named).collect();
        }
        let mut found = Vec::new();
        for node in &self.nodes {
            found.extend(selector::matches(selector.unwrap_or_default(), &node.labels)?.then(|| node.clone()));
        }
        if found.is_empty() { Err(unknown(format!("with {:?}", selector.unwrap_or_default()))) } else { Ok(found) }
    }

    /// An address may have passed to a node of the same name in another cluster of the fleet.
    pub async fn check_are_its_own(&self, agents: &Agents, nodes: &[Remembered]) -> Result<()> {
        let check = async |node: &Remembered| {
            let status = async { agents.client(&node.name, node.address.as_deref())?.status().await }.await;
            let theirs = status.ok().and_then(|status| status.membership).map(|member| member.ca_cert_hashes);
            theirs.map_or(Ok(()), |theirs| self.check_is_its_own(&node.name, &theirs))
        };
        ask_each(nodes, check).await.into_iter().collect()
    }

    pub(crate) fn check_is_its_own(&self, node: &str, ca_cert_hashes: &[String]) -> Result<()> {
        if self.ca_cert_hashes.is_empty() || ca_cert_hashes.iter().any(|hash| self.ca_cert_hashes.contains(hash)) {
            return Ok(());
        }
        Err(Problem::blocked(
            format!("the machine that answers as {node} is not in the cluster at {}", self.server),
            format!("choose its cluster's kubeconfig, or give the right address with --agent {node}=ADDRESS"),
        ))
    }
}
