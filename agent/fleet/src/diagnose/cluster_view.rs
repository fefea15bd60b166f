//! The cluster's view of a sick node: its conditions, what a job has left, and the pods that are stuck on it.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::{ResourceExt, api::ListParams};
use nodeagent_proto::{Finding, Result, Severity, id};

use crate::{
    Cluster,
    cluster::{
        absence::Absence,
        nodes,
        pods::{full_name, phase},
    },
    job,
};

/// With no warning against it, a pod that is this young is only starting.
const SLOW_START: SignedDuration = SignedDuration::from_mins(5);
const LISTED_PODS: usize = 10;

fn conditions(node: &Node) -> impl Iterator<Item = Finding> {
    node.status.iter().flat_map(|status| status.conditions.iter().flatten()).filter_map(|condition| {
        let severity = match (&*condition.type_, &*condition.status) {
            ("Ready", "False" | "Unknown") | ("NetworkUnavailable", "True") => Severity::Error,
            (kind, "True") if kind.ends_with("Pressure") => Severity::Warning,
            _ => return None,
        };
        let why = condition.message.as_deref().unwrap_or("no reason given");
        let seen = format!("the cluster has {}={}: {why}", condition.type_, condition.status);
        Some(Finding::new(
            id::NODE_CONDITION,
            severity,
            seen,
            "look for its cause among the other findings, or in the kubelet's log",
        ))
    })
}

async fn stuck(cluster: &Cluster, pod: &Pod) -> Option<Finding> {
    let age = |time: Timestamp| Timestamp::now().duration_since(time);
    let (state, remedy) = if let Some(deadline) = &pod.metadata.deletion_timestamp {
        (age(deadline.0).as_secs() > 30).then_some(())?;
        match pod.finalizers() {
            [] => (
                "is overdue to terminate".to_owned(),
                "get the kubelet working; force-delete it only once the machine is off",
            ),
            names => (
                format!("is terminating, held by finalizer {}", names.join(", ")),
                "see to the controller that owns that finalizer",
            ),
        }
    } else {
        let filter = ListParams::default().fields(&format!("involvedObject.uid={},type=Warning", pod.uid()?));
        let mut events = cluster.list::<Event>(&cluster.within(&pod.namespace()?), filter).await.unwrap_or_default();
        events.retain(|event| event.reason.as_deref() != Some("FailedScheduling"));
        let time = |event: &Event| event.last_timestamp.as_ref().map(|time| time.0);
        // Of the last few, the longest says why, where the others only say "Error".
        let latest = events.iter().filter_map(time).max();
        events.retain(|event| {
            time(event).zip(latest).is_none_or(|(time, latest)| latest.duration_since(time).as_secs() < 60)
        });
        let warning = events.into_iter().filter_map(|event| event.message).max_by_key(String::len);
        let is_slow = age(pod.metadata.creation_timestamp.as_ref()?.0) > SLOW_START;
        let why = warning.or(is_slow.then(|| "it has no warning".into()))?;
        (format!("has not started: {why}"), "look for its cause among the other findings, or in `kubectl describe pod`")
    };
    Some(Finding::new(id::POD_STUCK, Severity::Warning, format!("pod {} {state}", full_name(pod)), remedy))
}

/// For a machine that is in no cluster: it may have been reset under a job.
pub async fn left_by_a_job(cluster: &Cluster, name: &str) -> Result<Option<Finding>> {
    job::abandoned(cluster, name, cluster.get::<Node>(&cluster.all(), name).await?.as_ref()).await
}

/// It cordons and reboots by a lock of its own, and so outside our budget.
fn kured(pod: &Pod) -> Option<Finding> {
    let is_kured =
        |image: &String| image.rsplit('/').next().is_some_and(|name| name.split([':', '@']).next() == Some("kured"));
    pod.spec.as_ref()?.containers.iter().filter_map(|container| container.image.as_ref()).any(is_kured).then(|| {
        let seen = format!(
            "kured runs here as {}, and drains and reboots nodes outside our disruption budget",
            full_name(pod)
        );
        Finding::new(
            id::KURED_RUNNING,
            Severity::Warning,
            seen,
            "remove its DaemonSet; `nodeagent os patch` reboots where that is needed",
        )
    })
}

fn overdue(absence: &Absence, node: &str) -> Option<Finding> {
    let remedy = format!("bring it back with `nodeagent uncordon {node}`, or give `nodeagent cordon` a later --until");
    absence
        .is_overdue()
        .then(|| Finding::new(id::ABSENCE_OVERDUE, Severity::Warning, format!("the node was {absence}"), remedy))
}

/// Also who has taken the node out, if anyone has said so.
pub async fn findings(cluster: &Cluster, name: &str) -> Result<(Vec<Finding>, Option<Absence>)> {
    let api = cluster.all::<Node>();
    let (Some(node), pods) = tokio::try_join!(cluster.get(&api, name), nodes::pods(cluster, name))? else {
        return Ok((job::abandoned(cluster, name, None).await?.into_iter().collect(), None));
    };
    let suspects = pods.iter().filter(|pod| phase(pod) == "Pending" || pod.metadata.deletion_timestamp.is_some());
    let stuck = futures::future::join_all(suspects.map(|pod| stuck(cluster, pod))).await;
    let (abandoned, absence) = (job::abandoned(cluster, name, Some(&node)).await?, Absence::of(&node));
    let of_people =
        absence.as_ref().and_then(|absence| overdue(absence, name)).into_iter().chain(pods.iter().find_map(kured));
    let all = conditions(&node).chain(abandoned).chain(of_people).chain(stuck.into_iter().flatten().take(LISTED_PODS));
    Ok((all.collect(), absence))
}
