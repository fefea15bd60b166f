//! The cluster's one disruption budget.
//!
//! Whoever takes a node out of service holds one Lease: a single job until it ends, and a rollout while it has nodes in
//! flight. What a dead or failed job has left out is known from the Nodes' marks, and counts against the next holder.

use std::time::Duration;

use kube::ResourceExt;
use nodeagent_engine::Notes;
use nodeagent_proto::{Code, Problem, Result};
use tokio::{sync::Mutex, time::Instant};

use super::cover::Cover;
use crate::{
    cluster::{
        Cluster, Fence,
        lease::{self, Holder, Lease},
        marks,
        nodes::{self, Node},
    },
    drain::Stopping,
};

const LEASE: &str = "rollout";
/// Longer than a job takes with the default timeouts of its drain and its verification.
const QUEUE_LIMIT: Duration = Duration::from_secs(15 * 60);

pub struct Budget {
    holder: Holder,
    lease: Mutex<Option<Lease>>,
    pub(crate) stopping: Stopping,
    pub(super) cover: Cover,
}

fn held_by_rollout(holder: &str) -> Problem {
    Problem::new(Code::Busy, format!("{holder} is driving a rollout, which has the cluster's disruption budget"))
        .remedy("wait for it, or hold it with `nodeagent rollouts pause`; then run the same command")
}

/// A job of its own may take one worker out, or one control plane.
async fn check_none_is_out(cluster: &Cluster, node: &Node) -> Result<()> {
    let mut out = nodes::list(cluster, None).await?;
    out.retain(|other| {
        marks::is_out(other)
            && other.name_any() != node.name_any()
            && nodes::holds_quorum(other) == nodes::holds_quorum(node)
    });
    let Some(other) = out.first().map(ResourceExt::name_any) else { return Ok(()) };
    Err(Problem::new(Code::Busy, format!("{other} is out of service for another job, and one node at a time is the limit"))
        .remedy(format!(
            "finish that job, which `nodeagent doctor {other}` names, or keep the node out yourself with `nodeagent cordon {other}`"
        )))
}

impl Budget {
    pub fn new(holder: Holder) -> Self {
        Self { holder, lease: Mutex::default(), stopping: Stopping::default(), cover: Cover::default() }
    }

    /// After `own` was taken from a dead holder, who may have had the budget too.
    pub async fn free_from_dead_holder(own: &Lease) {
        own.free_also(LEASE).await;
    }

    pub fn holder(&self) -> &Holder {
        &self.holder
    }

    /// For the preview of a single job.
    pub async fn check_has_room(cluster: &Cluster, node: &Node) -> Result<()> {
        match lease::look_at(cluster, LEASE).await?.filter(|seen| seen.seems_alive()) {
            _ if marks::is_out(node) => Ok(()),
            // It is waited for, and then its node is back.
            Some(seen) if seen.is_brief => Ok(()),
            Some(seen) if lease::is_held(cluster, LEASE).await? => Err(held_by_rollout(&seen.holder)),
            _ => check_none_is_out(cluster, node).await,
        }
    }

    /// Takes the Lease unless it is held already. Waits for a single job, and is refused as busy by a rollout.
    pub async fn acquire(&self, cluster: &Cluster, notes: &Notes) -> Result<Fence> {
        let (mut held, started) = (self.lease.lock().await, Instant::now());
        loop {
            if let Some(lease) = held.as_ref().filter(|lease| !lease.fence.is_lost()) {
                return Ok(lease.fence.clone());
            }
            let subject = "the cluster's disruption budget";
            // A live holder would show as dead for a moment each time round.
            let is_queued = started.elapsed() > Duration::from_secs(1);
            let say = |text: &str| {
                if !is_queued {
                    notes.say(text)
                }
            };
            // Only a node's Lease is known to have stopped with the driver that a rollout takes over from.
            let holder = Holder { succeeds: String::new(), ..self.holder.clone() };
            match Lease::acquire(cluster, LEASE, subject, &holder, say).await {
                Ok(lease) => *held = Some(lease),
                Err(busy) if busy.code == Code::Busy => match lease::look_at(cluster, LEASE).await? {
                    Some(seen) if !seen.is_brief => return Err(held_by_rollout(&seen.holder)),
                    _ if started.elapsed() > QUEUE_LIMIT => return Err(busy),
                    Some(seen) => notes.say(format!("waiting for {}, who has another node out", seen.holder)),
                    None => {}
                },
                Err(problem) => return Err(problem),
            }
        }
    }

    /// Returns the connection through which the node may be taken out. A rollout's scheduler has already counted.
    pub async fn take_for(&self, cluster: &Cluster, node: &Node, notes: &Notes) -> Result<Cluster> {
        if marks::is_out(node) {
            return Ok(cluster.clone());
        }
        let fence = self.acquire(cluster, notes).await?;
        if self.holder.is_brief && !(marks::has(node) && nodes::is_cordoned(node)) {
            check_none_is_out(cluster, node).await?;
        }
        Ok(cluster.fenced(fence))
    }

    pub async fn release(&self) {
        if let Some(lease) = self.lease.lock().await.take() {
            lease.release().await;
        }
    }
}
