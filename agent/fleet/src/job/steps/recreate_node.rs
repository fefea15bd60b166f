//! Making a Node whole from its record: after someone has deleted it, or to replace it on purpose.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{
    ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_proto::{Code, Effect, Intent, Problem, Result, ServiceAction, Unit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{CALLS, DONE};
use crate::{
    cluster::{
        cordon, marks,
        nodes::{self, Summary},
    },
    job::{
        context::JobContext,
        mark,
        record::{Record, essentials},
    },
    random_name,
    scheduling::tolerations::{is_passing, taints},
};

const POLL: Duration = Duration::from_millis(250);
/// For a kubelet to register, or a finalizer to let go.
const WAIT_LIMIT: Duration = Duration::from_secs(120);
/// A cluster that gives its Nodes ranges does so at once.
const RANGE_LIMIT: Duration = Duration::from_secs(10);

/// The patch that gives `node` whatever it lacks of the saved one. What it has is newer, and stays.
fn completing(node: &Node, saved: &Node) -> Value {
    let plain = marks::without(saved);
    let (mut labels, mut annotations) = (plain.labels().clone(), plain.annotations().clone());
    labels.retain(|key, _| !node.labels().contains_key(key));
    annotations.retain(|key, _| !node.annotations().contains_key(key) && !key.starts_with("nodeagent/"));
    let has = |key: &str, effect: &str| taints(node).iter().any(|taint| taint.key == key && taint.effect == effect);
    let missing = taints(saved).iter().filter(|taint| !is_passing(&taint.key) && !has(&taint.key, &taint.effect));
    let all: Vec<_> = taints(node).iter().chain(missing).collect();
    let mut patch = json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": {"taints": all}});
    if nodes::is_cordoned(saved) && !saved.annotations().contains_key(marks::CORDON_OWNER) {
        patch["spec"]["unschedulable"] = json!(true);
    }
    patch
}

impl JobContext {
    /// Cordoned and marked from its first moment.
    async fn create_from_record(&self, notes: &Notes) -> Result<()> {
        let (cluster, record) = (&self.cluster, self.record.get().await);
        let mut node = record.node.clone();
        node.metadata.uid = None;
        if !nodes::is_cordoned(&node) {
            node.annotations_mut().insert(marks::CORDON_OWNER.into(), record.id.clone());
        }
        node.annotations_mut().insert(marks::JOB.into(), mark::write(&record));
        // The apiserver accepts a range that another node has been given in the meantime.
        let ranges = Summary::of(&node).pod_cidrs;
        let is_rival =
            |other: Summary| other.name != self.node && other.pod_cidrs.iter().any(|range| ranges.contains(range));
        let is_taken = nodes::list(cluster, None).await?.iter().map(Summary::of).any(is_rival);
        let spec = node.spec.get_or_insert_default();
        spec.unschedulable = Some(true);
        spec.taints.iter_mut().for_each(|all| all.retain(|taint| !is_passing(&taint.key)));
        if is_taken {
            notes.say(format!(
                "another node now has {}, so this one gets a new range and a clean network",
                ranges.join(", ")
            ));
            (spec.pod_cidr, spec.pod_cidrs) = (None, None);
        }
        let (api, options) = (cluster.all::<Node>(), PostParams::default());
        cluster.ensure("creating the Node", &[409], || api.create(&options, &node)).await
    }

    /// Creates the Node or, where that is not allowed, has the kubelet register it.
    async fn bring_node_back(&self, notes: &Notes) -> Result<()> {
        match self.create_from_record(notes).await {
            Err(problem) if problem.code == Code::Forbidden => {
                notes.say("this kubeconfig may not create Nodes, so the kubelet is restarted to register it");
                let restart = Intent::Service { action: ServiceAction::Restart, unit: Unit::Kubelet };
                let step = format!("register-{}", random_name(8));
                self.run_on_node(&step, restart.into(), false, notes).await.map(drop).map_err(Stop::into_problem)
            }
            created => created,
        }
    }

    /// Returns the Node once there is one that is not being deleted, with its range if it is to have one.
    async fn await_node(&self, saved: &Node, notes: &Notes) -> Result<Node> {
        let (api, started, mut is_asked_for) = (self.cluster.all::<Node>(), Instant::now(), false);
        loop {
            let waits_for = match self.cluster.get(&api, &self.node).await? {
                None if !std::mem::replace(&mut is_asked_for, true) => {
                    self.bring_node_back(notes).await?;
                    continue;
                }
                None => "its kubelet to register it".into(),
                Some(node) if node.metadata.deletion_timestamp.is_some() => {
                    format!("its finalizers: {}", node.finalizers().join(", "))
                }
                Some(node) => {
                    let lacks_range =
                        Summary::of(&node).pod_cidrs.is_empty() && !Summary::of(saved).pod_cidrs.is_empty();
                    if !lacks_range || started.elapsed() > RANGE_LIMIT {
                        return Ok(node);
                    }
                    "its podCIDR".into()
                }
            };
            if started.elapsed() > WAIT_LIMIT {
                return Err(Problem::new(Code::Unreachable, format!("the Node is not back, for want of {waits_for}")));
            }
            notes.say(format!("waiting for {waits_for}"));
            sleep(POLL).await;
        }
    }

    /// Returns the Node. If it is not the one in the record, it is first made whole and taken out of service.
    pub(in crate::job) async fn restore_node(&self, notes: &Notes) -> Result<Node> {
        let (cluster, record) = (&self.cluster, self.record.get().await);
        match cluster.get::<Node>(&cluster.all(), &self.node).await? {
            Some(node) if node.uid() == record.node.uid() => {
                self.record.amend(|record| record.node = essentials(&node)).await;
                return Ok(node);
            }
            // Only a machine that is still there, and the same, gets its Node back.
            _ => drop(self.host(notes).await?),
        }
        notes.say("making the Node whole from its record");
        self.await_node(&record.node, notes).await?;
        let mark = mark::write(&record);
        cordon::edit(cluster, &self.node, |node| Some(completing(node, &record.node))).await?;
        cordon::edit(cluster, &self.node, |node| cordon::taking_out(node, &record.id, Some(&mark))).await?;
        let node = nodes::get(cluster, &self.node).await?;
        let adopt = |record: &mut Record| {
            record.node = essentials(&node);
            (record.facts.node_was_replaced, record.facts.node_is_verified) = (true, false);
        };
        self.record.update(adopt).await?;
        Ok(node)
    }
}

#[derive(Serialize, Deserialize)]
pub struct RecreateNode {
    /// False to create the Node only if the saved one is gone.
    pub replace: bool,
}

impl Action for RecreateNode {
    type Context = JobContext;
    const NAME: &'static str = "recreate-node";

    fn summary(&self) -> String {
        if self.replace {
            "Delete the Node, and create it again from its saved record"
        } else {
            "Create the Node from its saved record, if it is gone"
        }
        .into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        CALLS
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let (cluster, api) = (&context.cluster, context.cluster.all::<Node>());
        while self.replace && !context.record.get().await.facts.node_was_replaced {
            let saved = &context.record.get().await.node;
            let Some(node) = cluster.get(&api, &context.node).await?.filter(|node| node.uid() == saved.uid()) else {
                break;
            };
            if node.metadata.deletion_timestamp.is_some() {
                notes.say(format!("waiting for finalizers: {}", node.finalizers().join(", ")));
                sleep(POLL).await;
                continue;
            }
            context.take_out(notes).await?;
            let node = nodes::get(cluster, &context.node).await?;
            context.record.update(|record| record.node = essentials(&node)).await?;
            // Only the very version that was saved is deleted, so no edit is lost.
            let options = DeleteParams::default()
                .preconditions(Preconditions { uid: node.uid(), resource_version: node.resource_version() });
            cluster.ensure("deleting the Node", &[404, 409], || api.delete(&context.node, &options)).await?;
        }
        context.restore_node(notes).await?;
        DONE
    }
}
