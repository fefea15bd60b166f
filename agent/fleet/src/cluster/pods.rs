//! Reading what matters from a Pod.

use k8s_openapi::{
    api::core::v1::{ContainerStateWaiting, Event, Pod, Volume},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{ResourceExt, api::ListParams};
use nodeagent_proto::Result;

use super::Cluster;

/// Of the pod whose `field`, its name or its uid, is `value`. They outlast the pod.
pub(crate) async fn warnings(cluster: &Cluster, namespace: &str, field: &str, value: &str) -> Result<Vec<Event>> {
    let filter = ListParams::default().fields(&format!("involvedObject.{field}={value},type=Warning"));
    cluster.list(&cluster.within(namespace), filter).await
}

pub(crate) fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

pub(crate) fn controller(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true))
}

pub(crate) fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The containers that wait for something other than their turn, each with its restarts.
pub(crate) fn waiting(pod: &Pod) -> impl Iterator<Item = (&ContainerStateWaiting, i32)> {
    let lists = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    let all = lists
        .flatten()
        .flatten()
        .filter_map(|found| Some((found.state.as_ref()?.waiting.as_ref()?, found.restart_count)));
    all.filter(|(waiting, _)| waiting.reason.as_deref() != Some("PodInitializing"))
}

/// In a word or two, much as `kubectl get pods` has it.
pub(crate) fn state(pod: &Pod) -> String {
    match waiting(pod).find_map(|(waiting, _)| waiting.reason.clone()) {
        _ if pod.metadata.deletion_timestamp.is_some() => "Terminating".into(),
        Some(reason) => reason,
        None if phase(pod) == "Running" && !is_ready(pod) => "Running, not ready".into(),
        None => phase(pod).into(),
    }
}

pub(crate) fn is_mirror(pod: &Pod) -> bool {
    pod.annotations().contains_key("kubernetes.io/config.mirror")
}

pub(crate) fn is_finished(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

pub(crate) fn volumes(pod: &Pod) -> impl Iterator<Item = &Volume> {
    pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten())
}

/// `NAMESPACE/NAME` of the DaemonSet that runs it.
pub(crate) fn daemonset_of(pod: &Pod) -> Option<String> {
    let owner = controller(pod).filter(|owner| owner.kind == "DaemonSet")?;
    Some(format!("{}/{}", pod.namespace()?, owner.name))
}

/// Neither finished nor being deleted.
pub(crate) fn is_live(pod: &Pod) -> bool {
    !is_finished(pod) && pod.metadata.deletion_timestamp.is_none()
}

/// Whether the owner is a custom resource, and so an operator's.
pub(crate) fn is_custom(owner: &OwnerReference) -> bool {
    owner.api_version.split_once('/').is_some_and(|(group, _)| group.contains('.') && !group.ends_with(".k8s.io"))
}
