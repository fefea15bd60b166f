//! Whether a kubelet has turned a pod away.

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use nodeagent_proto::Result;

use super::{Cluster, pods::phase};

/// Besides `OutOf` and a resource's name.
const REASONS: [&str; 12] = [
    "AppArmor",
    "InitContainerRestartPolicyForbidden",
    "InvalidNodeInfo",
    "NodeAffinity",
    "NodeName",
    "NodePorts",
    "PodOSNotSupported",
    "SMTAlignmentError",
    "SysctlForbidden",
    "TaintToleration",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
];

fn is_refusal(reason: &str) -> bool {
    reason.starts_with("OutOf") || REASONS.contains(&reason)
}

/// A pod that has run into its own deadline or limits has a reason too, but another.
pub fn has_failed(pod: &Pod) -> bool {
    let Some(status) = pod.status.as_ref().filter(|_| phase(pod) == "Failed") else { return false };
    status.reason.as_deref().is_some_and(is_refusal)
        || status.message.as_ref().is_some_and(|message| message.starts_with("Pod was rejected"))
}

/// For a pod that is gone: a StatefulSet deletes a failed one at once, and only an Event is left. `name` has its namespace.
pub async fn had_failed(cluster: &Cluster, name: &str, uid: &str) -> Result<bool> {
    let Some((namespace, _)) = name.split_once('/') else { return Ok(false) };
    let filter = ListParams::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
    let events = cluster.list::<Event>(&cluster.within(namespace), filter).await?;
    Ok(events.iter().any(|event| event.reason.as_deref().is_some_and(is_refusal)))
}
