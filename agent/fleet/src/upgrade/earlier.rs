//! Finding what an earlier command left of a job.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_engine::Action;
use nodeagent_proto::{Problem, Result, State, check_node_name};

use super::{Job, record::Record, steps::node::RecreateNode};
use crate::{Agents, Cluster, nodes};

/// A fact of plans that follow a failed one.
pub(super) const INHERITED: &str = "follows_failed_attempt";

/// The fact that says which chore a plan is, such as `reboot` or `restart kubelet`.
pub(super) const CHORE: &str = "chore";
/// A fact of plans that a rollout began before the node's turn.
pub(super) const AHEAD: &str = "prepared_ahead";

pub(super) enum Found {
    Unfinished(Box<Job>),
    /// The Node, and the record of a job that failed or is being given up.
    Fresh(Box<(Node, Option<Record>)>),
}

/// Looks for the node and its record. `is_same_job` says whether an unfinished record should be resumed.
pub(super) async fn find(
    cluster: &Cluster,
    agents: &Agents,
    name: &str,
    is_same_job: impl Fn(&Record) -> Result<bool>,
) -> Result<Found> {
    check_node_name(name)?;
    let Some((record, _)) = Record::load(cluster, name).await? else {
        return Ok(Found::Fresh(Box::new((nodes::get(cluster, name).await?, None))));
    };
    if record.is_ahead_of_its_turn() {
        // Nothing keeps an autoscaler from removing a node that is only prepared.
        nodes::get(cluster, name).await?;
    }
    // One that ended cleanly is still there only if its driver died before removing it.
    let is_resumed = if record.progress().state.is_active() {
        is_same_job(&record)?
    } else {
        record.is_spent() && is_same_job(&record).unwrap_or(false)
    };
    if is_resumed {
        return Ok(Found::Unfinished(Box::new(Job::resuming(cluster, agents, record))));
    }
    // A Node that was deleted, or that its kubelet registered bare, is known from the record.
    let live = cluster
        .get::<Node>(&cluster.all(), name)
        .await?
        .filter(|node| node.uid() == record.node.uid() || !record.is_between_nodes());
    Ok(Found::Fresh(Box::new((live.unwrap_or_else(|| record.node.clone()), Some(record)))))
}

impl Record {
    pub(super) fn chore(&self) -> Option<&str> {
        self.plan.facts.get(CHORE).map(String::as_str)
    }

    /// Why another job must wait for this one.
    pub(super) fn is_in_the_way(&self) -> Problem {
        let name = &self.before.name;
        match (&self.goal, self.chore()) {
            (Some(goal), _) => Problem::blocked(
                "another upgrade of this node is unfinished",
                format!(
                    "finish it with `nodeagent upgrade {name} {goal}`, or undo it with `nodeagent rollback {name}`"
                ),
            ),
            (None, Some(_)) => Problem::blocked(
                format!("another job on this node is unfinished: {}", self.plan.title),
                "finish it with the command that began it, or with `nodeagent rollouts resume`",
            ),
            (None, None) => Problem::blocked(
                "a rollback of this node is unfinished",
                format!("finish it with `nodeagent rollback {name}`"),
            ),
        }
    }

    /// Whether it has ended with nothing left for a retry or a rollback to clear up.
    pub(super) fn is_spent(&self) -> bool {
        match self.progress().state {
            State::Succeeded | State::RolledBack => true,
            State::Refused => !self.plan.facts.contains_key(INHERITED),
            _ => false,
        }
    }

    /// Whether it stopped between deleting the Node and creating it again.
    pub(super) fn is_between_nodes(&self) -> bool {
        let progress = self.progress();
        progress.step(RecreateNode::NAME).is_some()
            && ![RecreateNode::NAME, "undo:recreate-node"].iter().any(|step| progress.is_finished(step))
    }
}
