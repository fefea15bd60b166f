//! Finding nodes, and reading what matters from a Node.

use std::{collections::HashMap, sync::Arc};

pub use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::core::v1::{NodeCondition, Pod};
use kube::{ResourceExt, api::ListParams, runtime::watcher};
use nodeagent_proto::{Code, Problem, Result, Version, check_node_name};
use serde::{Deserialize, Serialize};

use crate::{
    Cluster,
    cluster::{absence::Absence, watch::Watch},
};

/// The taint by which a cloud provider knows the Nodes that it has yet to initialise.
pub const UNINITIALISED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

pub async fn get(cluster: &Cluster, name: &str) -> Result<Node> {
    check_node_name(name)?;
    if let Some(node) = cluster.get(&cluster.all(), name).await? {
        return Ok(node);
    }
    let names: Vec<_> = list(cluster, None).await.unwrap_or_default().iter().map(ResourceExt::name_any).collect();
    let known =
        if names.len() <= 8 { format!("it has {}", names.join(", ")) } else { "`nodeagent nodes` lists them".into() };
    Err(Problem::new(Code::NotFound, format!("the cluster has no node {name}"))
        .remedy(format!("{known}; a machine in no cluster is reached with --agent NAME=ADDRESS")))
}

/// A selector that matches nothing is an error: it is far more often a typo than an intention.
/// The Nodes lack their managed fields and lists of images, which are most of their size.
pub async fn list(cluster: &Cluster, selector: Option<&str>) -> Result<Vec<Node>> {
    let filter = ListParams { label_selector: selector.map(str::to_owned), ..ListParams::default() };
    let without_images = |node: &mut Node| node.status.iter_mut().for_each(|status| status.images = None);
    let nodes = cluster.list_trimmed(&cluster.all(), filter, without_images).await?;
    match selector {
        Some(selector) if nodes.is_empty() => {
            Err(Problem::new(Code::NotFound, format!("no node matches {selector:?}"))
                .remedy("see `kubectl get nodes --show-labels`"))
        }
        _ => Ok(nodes),
    }
}

/// One preview lists them once.
pub(crate) async fn all(cluster: &Cluster) -> Result<Arc<Vec<Node>>> {
    cluster.once("nodes", async { list(cluster, None).await.map(Arc::new) }).await
}

/// From that list.
pub(crate) async fn listed(cluster: &Cluster, name: &str) -> Result<Option<Node>> {
    let all = all(cluster).await?;
    let index = async { Arc::new(HashMap::<_, _>::from_iter(all.iter().map(ResourceExt::name_any).zip(0_usize..))) };
    Ok(cluster.once("places of nodes", index).await.get(name).and_then(|at| all.get(*at)).cloned())
}

/// Whether any node is wanted. `selector` names the likeliest, which are looked at first.
pub(crate) async fn any(
    cluster: &Cluster,
    selector: Option<String>,
    mut is_wanted: impl FnMut(&Node) -> bool,
) -> Result<bool> {
    if cluster.is_remembering() {
        return Ok(all(cluster).await?.iter().any(is_wanted));
    }
    let (api, page) = (cluster.all(), ListParams { label_selector: selector, ..ListParams::default() }.limit(20));
    let read = async { cluster.read("listing nodes", || cluster.page(&api, &page)).await.map(Arc::new) };
    let first = cluster.recently(format!("nodes with {:?}", page.label_selector), read).await?;
    if first.iter().any(&mut is_wanted) {
        return Ok(true);
    }
    if first.metadata.continue_.as_ref().is_none_or(String::is_empty) {
        return Ok(false);
    }
    // Fifty nodes in flight must not each read thousands.
    let all = cluster.lately("nodes", async { list(cluster, None).await.map(Arc::new) }).await?;
    Ok(all.iter().filter(|node| first.iter().all(|seen| seen.metadata.name != node.metadata.name)).any(is_wanted))
}

/// A few Ready nodes that the selector matches. An empty selector matches all.
pub(crate) async fn some_ready(cluster: &Cluster, selector: &str) -> Result<Vec<Summary>> {
    let (api, filter) = (cluster.all::<Node>(), ListParams::default().labels(selector).limit(20));
    let page = cluster.read("listing nodes", || cluster.page(&api, &filter)).await?;
    Ok(page.iter().map(Summary::of).filter(|node| node.ready).take(5).collect())
}

/// The nodes that a selector matches, kept up to date.
pub struct Feed(Watch<Node>);

impl Feed {
    pub fn new(cluster: &Cluster, selector: Option<&str>) -> Self {
        let filter = watcher::Config { label_selector: selector.map(Into::into), ..watcher::Config::default() };
        Self(Watch::new(cluster.all(), filter))
    }

    /// Returns after the next change, or with why there is no news. Safe to cancel, and to call again after an error.
    pub async fn changed(&mut self) -> Result<()> {
        self.0.changed().await;
        self.0.failure.as_ref().map_or(Ok(()), |why| Err(Problem::failed(format!("watching nodes: {why}"))))
    }

    /// `None` until they have been listed.
    pub fn nodes(&self) -> Option<impl Iterator<Item = &Node>> {
        self.0.has_listed.then(|| self.0.objects())
    }
}

pub(crate) async fn pods(cluster: &Cluster, node: &str) -> Result<Vec<Pod>> {
    cluster.list(&cluster.all(), ListParams::default().fields(&format!("spec.nodeName={node}"))).await
}

/// `RKE2` or `k3s`, whose kubelets say so in their version.
pub(crate) fn distribution(node: &Node) -> Option<&'static str> {
    let version = &node.status.as_ref()?.node_info.as_ref()?.kubelet_version;
    [("+rke2", "RKE2"), ("+k3s", "k3s")].into_iter().find_map(|(mark, name)| version.contains(mark).then_some(name))
}

/// Where its agent is reached.
pub(crate) fn address(node: &Node) -> Option<String> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    let kinds = ["InternalIP", "ExternalIP", "InternalDNS", "Hostname"];
    kinds.iter().find_map(|kind| addresses.iter().find(|found| found.type_ == *kind)).map(|found| found.address.clone())
}

pub(crate) fn is_ready(node: &Node) -> bool {
    ready_condition(node).is_some_and(|ready| ready.status == "True")
}

pub(crate) fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().and_then(|spec| spec.unschedulable).unwrap_or(false)
}

/// RKE2 and k3s may have etcd on nodes of its own, which go one at a time as control planes do.
pub(crate) fn holds_quorum(node: &Node) -> bool {
    [CONTROL_PLANE, "node-role.kubernetes.io/etcd"].iter().any(|role| node.labels().contains_key(*role))
}

pub(crate) fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

/// A Node in brief.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub uid: String,
    pub ready: bool,
    pub cordoned: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub absence: Option<Absence>,
    pub roles: Vec<String>,
    pub address: Option<String>,
    pub kubelet_version: Option<Version>,
    pub operating_system: String,
    pub runtime: String,
    pub pod_cidrs: Vec<String>,
    pub labels: std::collections::BTreeMap<String, String>,
    /// Their keys only: values can be large.
    pub annotations: Vec<String>,
    /// Without those that follow from the node's conditions.
    pub taints: Vec<String>,
}

impl Summary {
    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key(CONTROL_PLANE)
    }

    pub fn of(node: &Node) -> Self {
        let (spec, status) = (node.spec.clone().unwrap_or_default(), node.status.clone().unwrap_or_default());
        let info = status.node_info.unwrap_or_default();
        let taints = spec.taints.into_iter().flatten().filter(|taint| !taint.key.starts_with("node.kubernetes.io/"));
        let taint = |key: String, value: Option<String>| value.map_or(key.clone(), |value| format!("{key}={value}"));
        Self {
            name: node.name_any(),
            uid: node.uid().unwrap_or_default(),
            ready: is_ready(node),
            cordoned: spec.unschedulable.unwrap_or(false),
            absence: Absence::of(node),
            roles: node
                .labels()
                .keys()
                .filter_map(|key| key.strip_prefix("node-role.kubernetes.io/"))
                .map(Into::into)
                .collect(),
            address: address(node),
            kubelet_version: Version::within(&info.kubelet_version),
            operating_system: info.operating_system,
            runtime: info.container_runtime_version,
            pod_cidrs: spec.pod_cidrs.unwrap_or_default(),
            labels: node.labels().clone(),
            annotations: node.annotations().keys().filter(|key| !key.starts_with("nodeagent/")).cloned().collect(),
            taints: taints.map(|found| format!("{}:{}", taint(found.key, found.value), found.effect)).collect(),
        }
    }
}
