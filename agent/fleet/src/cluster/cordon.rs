//! Cordons. Ours carry a note saying whose they are, in the same write, so that we never lift an operator's.

use k8s_openapi::api::core::v1::Node;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use nodeagent_proto::Result;
use serde_json::{Value, json};

use crate::{
    Cluster,
    cluster::{
        absence::{self, Absence},
        marks::{self, CORDON_OWNER},
        nodes::{self, is_cordoned},
        refusal,
    },
};

/// Applies the merge patch that `change` asks for, if the Node is still as `change` saw it. Says whether it wrote.
pub async fn edit(cluster: &Cluster, name: &str, change: impl Fn(&Node) -> Option<Value>) -> Result<bool> {
    try_edit(cluster, name, |node| Ok(change(node))).await
}

pub(crate) async fn try_edit(
    cluster: &Cluster,
    name: &str,
    change: impl Fn(&Node) -> Result<Option<Value>>,
) -> Result<bool> {
    Ok(edit_from(cluster, nodes::get(cluster, name).await?, change).await?.is_some())
}

/// The same, beginning with a Node that has just been read. Returns it as it was written.
pub(crate) async fn edit_from(
    cluster: &Cluster,
    mut node: Node,
    change: impl Fn(&Node) -> Result<Option<Value>>,
) -> Result<Option<Node>> {
    let (api, options, name) = (cluster.all::<Node>(), PatchParams::default(), node.name_any());
    while let Some(mut patch) = change(&node)? {
        patch["metadata"]["resourceVersion"] = json!(node.resource_version());
        let patch = Patch::Merge(patch);
        match cluster.write(|| api.patch(&name, &options, &patch)).await? {
            Ok(written) => return Ok(Some(written)),
            Err(status) if [404, 409].contains(&status.code) => node = nodes::get(cluster, &name).await?,
            Err(status) => return Err(refusal(&format!("changing node {name}"), &status)),
        }
    }
    Ok(None)
}

fn setting(cordoned: bool, owner: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {CORDON_OWNER: owner}}, "spec": {"unschedulable": cordoned.then_some(true)}})
}

/// For a cordon that begins or ends, which no earlier note speaks for.
fn afresh(node: &Node, cordoned: bool, owner: Option<&str>) -> Value {
    let mut patch = setting(cordoned, owner);
    if node.annotations().contains_key(absence::NOTE) {
        patch["metadata"]["annotations"][absence::NOTE] = Value::Null;
    }
    patch
}

/// Adds the note to a patch, or makes one of it.
fn explained(patch: Option<Value>, why: Option<&Absence>) -> Option<Value> {
    let Some(why) = why else { return patch };
    let mut patch = patch.unwrap_or_default();
    patch["metadata"]["annotations"][absence::NOTE] = json!(why).to_string().into();
    Some(patch)
}

/// The marks and the cordon in one write, whichever of them is due.
fn together(marks: Option<Value>, cordon: Option<Value>) -> Option<Value> {
    let (Some(mut patch), Some(cordon)) = (marks.clone(), cordon.clone()) else { return marks.or(cordon) };
    for (key, value) in cordon["metadata"]["annotations"].as_object().into_iter().flatten() {
        patch["metadata"]["annotations"][key] = value.clone();
    }
    patch["spec"] = cordon["spec"].clone();
    Some(patch)
}

/// Cordons for the operator. One of ours that is already there becomes theirs, and so stays.
pub async fn cordon(cluster: &Cluster, name: &str, why: Option<&Absence>) -> Result<bool> {
    let change = |node: &Node| {
        let why = why.map(|why| why.after(Absence::of(node)));
        explained(
            (!is_cordoned(node) || node.annotations().contains_key(CORDON_OWNER)).then(|| afresh(node, true, None)),
            why.as_ref(),
        )
    };
    let changed = edit(cluster, name, change).await?;
    if changed {
        cluster
            .announce(name, "Cordoned", &why.map_or("cordoned with nodeagent".into(), ToString::to_string), None)
            .await;
    }
    Ok(changed)
}

pub async fn uncordon(cluster: &Cluster, name: &str) -> Result<bool> {
    let is_touched = |node: &Node| {
        is_cordoned(node) || [CORDON_OWNER, absence::NOTE].iter().any(|key| node.annotations().contains_key(*key))
    };
    let changed = edit(cluster, name, |node| {
        together(marks::removing(node), is_touched(node).then(|| afresh(node, false, None)))
    })
    .await?;
    if changed {
        cluster.announce(name, "Uncordoned", "uncordoned with nodeagent", None).await;
    }
    Ok(changed)
}

pub(crate) async fn cordon_as(cluster: &Cluster, name: &str, owner: &str, why: Option<&Absence>) -> Result<bool> {
    edit(cluster, name, |node| explained((!is_cordoned(node)).then(|| afresh(node, true, Some(owner))), why)).await
}

/// Someone who lifts our cordon and sets their own leaves our note. The apiserver knows who wrote each field last.
fn was_set_by_another(node: &Node) -> bool {
    let mut writers = node.managed_fields().iter().filter_map(|entry| entry.fields_v1.as_ref()).map(|fields| &fields.0);
    writers.any(|fields| {
        fields["f:spec"].get("f:unschedulable").is_some()
            && fields["f:metadata"]["f:annotations"].get(format!("f:{CORDON_OWNER}")).is_none()
    })
}

/// Needs the Node as `nodes::get` returns it: lists and watches leave out who wrote what.
pub(crate) fn is_owned_by(node: &Node, owner: &str) -> bool {
    node.annotations().get(CORDON_OWNER).is_some_and(|found| found == owner) && !was_set_by_another(node)
}

/// Drops our note, and the cordon too if that is still ours.
fn lifting(node: &Node, owner: &str) -> Option<Value> {
    let has_note = node.annotations().get(CORDON_OWNER).is_some_and(|found| found == owner);
    has_note.then(|| {
        if is_cordoned(node) && !is_owned_by(node, owner) { setting(true, None) } else { afresh(node, false, None) }
    })
}

pub(crate) async fn lift_own(cluster: &Cluster, name: &str, owner: &str) -> Result<bool> {
    edit(cluster, name, |node| lifting(node, owner)).await
}

/// The patch that cordons for a job, and marks the node as under maintenance even if the cordon is someone else's.
pub(crate) fn taking_out(node: &Node, owner: &str, job: Option<&str>) -> Option<Value> {
    let mut patch = together(marks::adding(node), (!is_cordoned(node)).then(|| afresh(node, true, Some(owner))));
    if let Some(job) = job.filter(|job| node.annotations().get(marks::JOB).is_none_or(|found| found != job)) {
        patch.get_or_insert_default()["metadata"]["annotations"][marks::JOB] = json!(job);
    }
    patch
}

pub(crate) async fn put_back(cluster: &Cluster, name: &str, owner: &str) -> Result<bool> {
    edit(cluster, name, |node| putting_back(node, owner)).await
}

pub(crate) fn putting_back(node: &Node, owner: &str) -> Option<Value> {
    together(marks::removing(node), lifting(node, owner))
}

/// Leaves the cordon in place as the operator's.
pub(crate) async fn hand_over(cluster: &Cluster, name: &str, owner: &str) -> Result<bool> {
    edit(cluster, name, |node| is_owned_by(node, owner).then(|| setting(is_cordoned(node), None))).await
}
