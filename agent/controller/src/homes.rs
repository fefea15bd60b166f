//! The nodes that the controller can run on with no registry: those whose agents have made its image.

use nodeagent_fleet::{Agents, Cluster, cluster::cordon};
use nodeagent_proto::{Code, Problem, Result};
use serde_json::json;

use crate::nodes::{NodeView, Nodes};

/// The Deployment's node selector.
pub const LABEL: &str = "nodeagent.internal/controller-image";
/// One for each replica, and one to go to in a drain.
pub const WANTED: usize = 3;

pub fn is_home(node: &NodeView) -> bool {
    node.labels.contains_key(LABEL)
}

/// A node that a job has out will be back.
fn takes_pods(node: &NodeView) -> bool {
    let is_linux = node.labels.get("kubernetes.io/os").is_some_and(|system| system == "linux");
    is_linux && node.containerd.is_some() && !node.is_tainted && node.is_ready && (!node.is_cordoned || node.is_marked)
}

/// The present homes, and then the control planes, which no autoscaler removes.
pub fn candidates(nodes: &Nodes) -> Vec<&NodeView> {
    let mut all: Vec<_> = nodes.values().map(|node| &**node).filter(|node| takes_pods(node)).collect();
    all.sort_by_key(|node| (!is_home(node), !node.is_control_plane));
    all
}

pub async fn set_label(cluster: &Cluster, node: &str, is_home: bool) -> Result<()> {
    let patch = json!({"metadata": {"labels": {LABEL: is_home.then_some("true")}}});
    let is_due = |found: &_| kube::ResourceExt::labels(found).contains_key(LABEL) != is_home;
    cordon::edit(cluster, node, |found| is_due(found).then(|| patch.clone())).await.map(drop)
}

/// Has the homes' images match their agents, and adds homes until there are enough. Returns those that have the image.
pub async fn keep(cluster: &Cluster, agents: &Agents, nodes: &Nodes) -> Result<Vec<String>> {
    let (mut ready, mut usable, mut failure) = (Vec::new(), 0, None);
    for node in candidates(nodes).into_iter().take(WANTED * 5) {
        if usable >= WANTED && !is_home(node) {
            break;
        }
        match async { agents.client(&node.name, node.address.as_deref())?.import_controller_image().await }.await {
            Ok(_) => {
                set_label(cluster, &node.name, true).await?;
                ready.push(node.name.clone());
                usable += 1;
            }
            Err(problem) => {
                usable += usize::from(is_home(node) && (node.is_marked || problem.code == Code::Busy));
                failure = failure.or(Some(problem.during(&node.name)));
            }
        }
    }
    let none = || {
        Problem::blocked(
            "no node is Ready, runs containerd on Linux, and is free of taints",
            "install the Helm chart, with tolerations",
        )
    };
    if usable == 0 { Err(failure.unwrap_or_else(none)) } else { Ok(ready) }
}
