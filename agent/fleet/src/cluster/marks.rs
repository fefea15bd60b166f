//! What tells the rest of the cluster that a node is under maintenance: load balancers stop sending to it, and the
//! autoscaler does not take it for idle. A note beside the marks says what was there before.

use k8s_openapi::api::core::v1::{Node, Service};
use kube::{ResourceExt, api::ListParams};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Cluster, nodes};

/// Cloud balancers fail their health checks and let go in about this time.
const BALANCER_SECONDS: u64 = 30;
const NO_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const NO_SCALE_DOWN: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
const NOTE: &str = "nodeagent/before-marks";
/// Says whose the cordon is.
pub const CORDON_OWNER: &str = "nodeagent/cordoned-by";
/// What it takes to finish the job if its record is lost.
pub const JOB: &str = "nodeagent/job";
/// The cordon's owner while a Machine is removed. It is the same on every try, so that a later one knows its own.
pub const MACHINE_REMOVAL: &str = "remove";

#[derive(Default, Serialize, Deserialize)]
struct Before {
    label: Option<String>,
    annotation: Option<String>,
}

fn before(node: &Node) -> Option<Before> {
    node.annotations().get(NOTE).map(|note| serde_json::from_str(note).unwrap_or_default())
}

/// Whether a job has marked the node, and has not put it back.
pub fn has(node: &Node) -> bool {
    [NOTE, JOB].iter().any(|key| node.annotations().contains_key(*key))
}

/// Whether a job has told load balancers to leave the node out.
pub fn is_hidden(node: &Node) -> bool {
    before(node).is_some()
}

/// Whether a job has taken the node out of service, so that it counts against the cluster's disruption budget.
pub fn is_out(node: &Node) -> bool {
    let (is_cordoned, is_down) = (nodes::is_cordoned(node), !nodes::is_ready(node));
    match is_hidden(node) {
        true => node.annotations().contains_key(CORDON_OWNER) && (is_cordoned || is_down),
        // By a job with no drain. With a cordon, the node is its operator's.
        false => has(node) && is_down && !is_cordoned,
    }
}

/// How long to wait between the marks and the drain: not at all in a cluster that is known to have no balancer.
pub async fn balancer_seconds(cluster: &Cluster) -> u64 {
    let is_balanced =
        |service: &Service| service.spec.as_ref().is_some_and(|spec| spec.type_.as_deref() == Some("LoadBalancer"));
    let services = cluster.list::<Service>(&cluster.all(), ListParams::default()).await;
    if services.map_or(true, |services| services.iter().any(is_balanced)) { BALANCER_SECONDS } else { 0 }
}

/// A merge patch, unless the node has the marks and the note already.
pub fn adding(node: &Node) -> Option<Value> {
    let (label, annotation) =
        (node.labels().get(NO_BALANCERS).cloned(), node.annotations().get(NO_SCALE_DOWN).cloned());
    let is_marked = before(node).is_some() && label.is_some() && annotation.as_deref() == Some("true");
    let value = label.clone().unwrap_or("true".into());
    let note = json!(before(node).unwrap_or(Before { label, annotation })).to_string();
    let patch =
        json!({"metadata": {"labels": {NO_BALANCERS: value}, "annotations": {NO_SCALE_DOWN: "true", NOTE: note}}});
    (!is_marked).then_some(patch)
}

/// A merge patch that adds the job's note alone, unless the node has it.
pub fn noting(node: &Node, job: &str) -> Option<Value> {
    node.annotations()
        .get(JOB)
        .is_none_or(|found| found != job)
        .then(|| json!({"metadata": {"annotations": {JOB: job}}}))
}

pub fn removing(node: &Node) -> Option<Value> {
    let Some(Before { label, annotation }) = before(node) else {
        return has(node).then(|| json!({"metadata": {"annotations": {JOB: null}}}));
    };
    let annotations = json!({NO_SCALE_DOWN: annotation, NOTE: null, JOB: null});
    Some(json!({"metadata": {"labels": {NO_BALANCERS: label}, "annotations": annotations}}))
}

pub fn without(node: &Node) -> Node {
    let mut node = node.clone();
    if let Some(Before { label, annotation }) = before(&node) {
        node.labels_mut().remove(NO_BALANCERS);
        node.labels_mut().extend(label.map(|value| (NO_BALANCERS.into(), value)));
        node.annotations_mut().retain(|key, _| key != NO_SCALE_DOWN && key != NOTE);
        node.annotations_mut().extend(annotation.map(|value| (NO_SCALE_DOWN.into(), value)));
    }
    node
}
