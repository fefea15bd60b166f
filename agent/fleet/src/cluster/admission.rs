//! Whether a kubelet has turned a pod away.

use k8s_openapi::api::core::v1::Pod;
use nodeagent_proto::Result;

use super::{
    Cluster,
    pods::{phase, warnings},
};

/// Besides `OutOf` and a resource's name. `Evicted` is left out: an Event with it may be of an ordinary eviction.
const REASONS: [&str; 19] = [
    "AppArmor",
    "InitContainerRestartPolicyForbidden",
    "InvalidNodeInfo",
    "NodeAffinity",
    "NodeName",
    "NodePorts",
    "PodFeatureUnsupported",
    "PodLevelResourcesNotSupported",
    "PodOSNotSupported",
    "PodOSSelectorNodeLabelDoesNotMatch",
    "SMTAlignmentError",
    "SupplementalGroupsPolicyNotSupported",
    "SysctlForbidden",
    "TaintToleration",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
    "UnexpectedPredicateFailureType",
    "UnknownReason",
    "VolumeAttachmentLimitExceeded",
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
    let events = warnings(cluster, namespace, "uid", uid).await?;
    Ok(events.iter().any(|event| event.reason.as_deref().is_some_and(is_refusal)))
}
