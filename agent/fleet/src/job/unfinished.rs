//! A job that has not ended well, as others meet it: whether it still has the node, and how to end it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_client::Client;
use nodeagent_proto::{Code, Finding, Problem, Result, Severity, Status, id};

use super::{
    family::Family,
    mark,
    plans::JobKind,
    record::{RECENT, Record},
    store,
};
use crate::{
    Cluster,
    cluster::{lease, marks, nodes},
};

/// How to end the job that has the node.
fn way_out(record: &Record) -> String {
    let name = &record.before.name;
    let own = match JobKind::of(record) {
        Some(JobKind::Upgrade(_)) if !record.before.is_control_plane() => {
            let command = JobKind::of(record).map(|kind| kind.command(name)).unwrap_or_default();
            format!("finish it with `nodeagent {command}`, or undo it with `nodeagent rollback {name}`")
        }
        Some(kind) => format!("finish it with `nodeagent {}`", kind.command(name)),
        None if record.id == marks::MACHINE_REMOVAL => format!("finish it with `nodeagent remove {name}`"),
        None => format!(
            "run the command that began it again, or put the node back as it is with `nodeagent uncordon {name}`"
        ),
    };
    match record.facts.rollout.as_ref().filter(|_| record.progress().state.is_active()) {
        Some(id) => format!("finish its rollout with `nodeagent rollouts resume {id}`; if that has ended, {own}"),
        None => own,
    }
}

/// Why another job must wait for this one.
pub fn conflict_error(record: &Record) -> Problem {
    let title = match JobKind::of(record) {
        Some(kind) => kind.title(),
        None if record.id == marks::MACHINE_REMOVAL => "the removal of its Machine".into(),
        None => record.plan.title.clone(),
    };
    Problem::blocked(format!("another job on this node is unfinished: {title}"), way_out(record))
}

/// Whoever may not read records can still see the marks.
async fn readable_record(cluster: &Cluster, name: &str) -> Result<Option<Record>> {
    match store::load(cluster, name).await {
        Err(problem) if problem.code == Code::Forbidden => Ok(None),
        stored => Ok(stored?.map(|(record, _)| record)),
    }
}

/// Refuses a node that is in the middle of a job, whose agent is idle between that job's operations.
pub async fn check_has_no_job(cluster: &Cluster, name: &str, agent: &Client) -> Result<()> {
    let unfinished = match readable_record(cluster, name).await? {
        Some(record) => Some(record).filter(|record| record.progress().state.is_active()),
        None => cluster.get::<Node>(&cluster.all(), name).await?.as_ref().and_then(mark::recover),
    };
    match unfinished {
        Some(record) if !is_of_another_machine(&record, None, agent.status().await.as_ref().ok()) => {
            Err(conflict_error(&record))
        }
        _ => Ok(()),
    }
}

/// Whether the job took the node out, and its Node has since been deleted or registered bare.
fn has_lost_its_node(record: &Record, live: Option<&Node>) -> bool {
    record.has_had_its_turn()
        && !record.ended_cleanly()
        && JobKind::of(record).is_some_and(|kind| kind.family() != Family::Leave)
        && live.is_none_or(|live| {
            let is_over = !record.progress().state.is_active() && has_been_mended(record, live);
            live.uid() != record.node.uid() && !is_over && !is_of_another_machine(record, Some(live), None)
        })
}

/// For doctor: a job that has the node out or has lost its Node, and that no driver is working on.
pub async fn abandoned(cluster: &Cluster, name: &str, live: Option<&Node>) -> Result<Option<Finding>> {
    let (record, left) = match (readable_record(cluster, name).await?, live.and_then(mark::recover)) {
        (stored, Some(marked)) => {
            let left = match live.filter(|live| marks::is_hidden(live)).map(nodes::is_cordoned) {
                Some(true) => "cordoned and out of load balancers",
                Some(false) => "out of load balancers",
                None => "marked",
            };
            (stored.unwrap_or(marked), left)
        }
        (Some(stored), None) if has_lost_its_node(&stored, live) => (stored, "without the Node that it had"),
        _ => return Ok(None),
    };
    let (severity, driver) = match lease::look_at(cluster, &store::object_name(name)).await {
        Ok(Some(seen)) if seen.seems_alive() => return Ok(None),
        Ok(_) => (Severity::Error, "nobody is working on it"),
        Err(problem) if problem.code == Code::Forbidden => {
            (Severity::Warning, "this kubeconfig may not see whether anybody is working on it")
        }
        Err(problem) => return Err(problem),
    };
    let job = JobKind::of(&record).map_or("a job".into(), |kind| format!("the job \"{}\"", kind.title()));
    Ok(Some(Finding::new(
        id::JOB_ABANDONED,
        severity,
        format!("{job} has left the node {left}, and {driver}"),
        way_out(&record),
    )))
}

/// Where the agent cannot tell, the kubelet may.
pub fn is_of_another_machine(record: &Record, live: Option<&Node>, host: Option<&Status>) -> bool {
    let by_kubelet =
        |node: &Node| Some(node.status.as_ref()?.node_info.as_ref()?.machine_id.clone()).filter(|id| !id.is_empty());
    let by_agent = record.facts.machine_id.clone().zip(host.and_then(|host| host.system.machine_id.clone()));
    by_agent.or(by_kubelet(&record.node).zip(live.and_then(by_kubelet))).is_some_and(|(then, now)| then != now)
}

/// Whether someone has mended the node by other means since its job failed, and its new Node has served for a while.
pub fn has_been_mended(failed: &Record, live: &Node) -> bool {
    let age = live.creation_timestamp().map(|created| Timestamp::now().duration_since(created.0));
    live.uid() != failed.node.uid() && !marks::has(live) && nodes::is_ready(live) && age > Some(RECENT)
}
