//! Taking the node out of service, and putting it back.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use nodeagent_engine::{Action, Notes, StepResult, Stop, on_heap};
use nodeagent_proto::{Code, DeedKind, Effect, Problem, Progress, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CALLS, DONE};
use crate::{
    cluster::{cordon, marks, nodes, pods::full_name},
    deeds,
    drain::{self, stranded},
    job::{
        context::JobContext,
        mark,
        record::{CORDON, DRAIN, MARK, Produces, Record, essentials},
    },
    machines::shield,
};

/// For what goes wrong before the machine is touched. An outage is no verdict on it.
pub fn untouched(problem: Problem) -> Stop {
    match problem.code {
        Code::Unreachable | Code::Superseded => Stop::Interrupted(problem),
        _ => Stop::Refused(problem),
    }
}

/// Other nodes may no longer cover for this one.
fn is_marked_long_ago(progress: &Progress) -> bool {
    let ended = progress.step(MARK).and_then(|step| step.ended).filter(|_| progress.problem.is_none());
    ended.is_some_and(|at| Timestamp::now().duration_since(at).abs() > SignedDuration::from_secs(2))
}

impl JobContext {
    /// Cordons and marks the node, within the cluster's disruption budget. Says whether load balancers had it until now.
    pub(super) async fn take_out(&self, notes: &Notes) -> Result<bool> {
        let node = on_heap(|| self.restore_node(notes)).await?;
        let cluster = self.budget.take_for(&self.cluster, &node, notes).await?;
        let record = self.record.get().await;
        if let Some(machine) = &record.facts.shielded_machine {
            shield::raise(&self.cluster, machine).await?;
        }
        let mark = mark::write(&record);
        let patch = |node: &Node| cordon::taking_out(node, &self.claim.rollout, Some(&mark));
        let _nobody_counts_on_it = self.budget.cover.until_free_to_empty(&self.node).await;
        let marked = cordon::edit_from(&cluster, node.clone(), |node| Ok(patch(node))).await?;
        if let Some(marked) = marked.filter(|marked| marked.uid() == node.uid()) {
            self.record.amend(|record| record.node = essentials(&marked)).await;
        }
        Ok(!marks::has(&node))
    }

    /// Whatever the job's own drain did, now: the node may have been put back to work since, or made anew.
    pub(super) async fn drain(&self, notes: &Notes) -> Result<Vec<Pod>> {
        let record = self.record.get().await;
        if on_heap(|| self.take_out(notes)).await? {
            record.step::<Cordon>().unwrap_or_default().wait_for_balancers().await;
        }
        let Drain { options, stops_pods } =
            record.step().unwrap_or(Drain { options: self.options.drain.clone(), stops_pods: true });
        let (options, stopping) = (options.and(&self.options.drain), stops_pods.then_some(&self.budget.stopping));
        on_heap(|| drain::empty(&self.cluster, &self.node, &options, stopping, notes)).await
    }

    /// Before a host operation that disrupts. The job's drain may have been days ago.
    pub(super) async fn drain_unless_begun(&self, step: &str, notes: &Notes) -> Result<(), Stop> {
        let progress = self.record.get().await.progress();
        if is_marked_long_ago(&progress) && !self.has_begun_on_node(step, notes).await? {
            return on_heap(|| self.mark_once_covered(notes)).await.map_err(untouched);
        }
        if !progress.is_finished(Drain::NAME) || self.has_begun_on_node(step, notes).await? {
            return Ok(());
        }
        if progress.problem.is_none() {
            return on_heap(|| self.drain(notes)).await.map(drop).map_err(untouched);
        }
        // An undo must not hang on pods that a broken kubelet cannot end, nor drain for a step that changed nothing.
        let node = on_heap(|| self.restore_node(notes)).await?;
        let failed = progress.steps.iter().find(|step| step.state == nodeagent_proto::StepState::Failed);
        if failed.is_some() && nodes::is_ready(&node) && !nodes::is_cordoned(&node) {
            on_heap(|| self.drain(notes)).await.map_err(Stop::Interrupted)?;
        }
        Ok(())
    }

    /// While the kubelet is untouched, a node that was healthy can serve again at once, with or without a rollback.
    pub(super) async fn put_back_untouched(&self) -> Result<()> {
        let facts = &self.record.get().await.facts;
        if !facts.follows_failure && !facts.node_was_replaced {
            self.put_back().await?;
        }
        Ok(())
    }

    /// Says whether it did.
    pub(super) async fn put_back_if_verified(&self) -> Result<bool, Stop> {
        let facts = &self.record.get().await.facts;
        self.check_machine_if_it_answers().await?;
        // An undo that verified nothing leaves a Node that was made anew to the job's end, which does.
        let is_verified = !facts.node_was_replaced || facts.node_is_verified;
        // The node is well, so a Machine that is out of reach is no reason to undo anything.
        let unshielded =
            |problem: Problem| if problem.code == Code::Blocked { Stop::Interrupted(problem) } else { problem.into() };
        Ok(is_verified && self.put_back().await.map_err(unshielded)?)
    }

    /// Says whether it did. A Node that is not the one in the record has not been verified, and stays as it is.
    async fn put_back(&self) -> Result<bool> {
        let live = self.cluster.get::<Node>(&self.cluster.all(), &self.node).await?;
        let Record { node: saved, facts, .. } = &*self.record.get().await;
        let Some(live) = live.filter(|live| live.uid() == saved.uid()) else { return Ok(false) };
        if let Some(machine) = &facts.shielded_machine {
            shield::lower(&self.cluster, machine).await?;
        }
        let patch = |node: &Node| Ok(cordon::putting_back(node, &self.claim.rollout));
        cordon::edit_from(&self.cluster, live, patch).await.map(|_| true)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cordon {
    /// How long load balancers get to stop sending to the node.
    pub balancer_seconds: u64,
}

impl Cordon {
    /// Kubernetes does not say when a balancer has let go.
    async fn wait_for_balancers(&self) {
        tokio::time::sleep(Duration::from_secs(self.balancer_seconds)).await;
    }
}

impl Action for Cordon {
    type Context = JobContext;
    const NAME: &'static str = CORDON;

    fn summary(&self) -> String {
        let wait =
            if self.balancer_seconds > 0 { format!(", which get {} s", self.balancer_seconds) } else { String::new() };
        format!("Cordon the node, and take it out of load balancers{wait}")
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        CALLS + Duration::from_secs(self.balancer_seconds)
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        context.take_out(notes).await.map_err(|problem| {
            if matches!(problem.code, Code::Busy | Code::Blocked) { Stop::Refused(problem) } else { problem.into() }
        })?;
        self.wait_for_balancers().await;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct Drain {
    pub options: drain::Options,
    /// What follows stops the pods that are left, so their budgets must be able to spare them.
    #[serde(default)]
    pub stops_pods: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Drained {
    pods: Vec<String>,
    controllers: stranded::Controllers,
}

impl Produces for Drain {
    type Output = Drained;
}

impl Action for Drain {
    type Context = JobContext;
    const NAME: &'static str = DRAIN;

    fn summary(&self) -> String {
        let how = if self.options.disable_eviction {
            "Delete its pods"
        } else {
            "Evict its pods, within their disruption budgets"
        };
        format!("{how}, and wait for their volumes")
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    /// The evictions, the volumes and the pods that come back each have the drain's timeout.
    fn deadline(&self) -> Duration {
        CALLS + self.options.limit() * 3
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        match context.drain(notes).await {
            Ok(removed) => {
                let detail = format!("{} pods, for: {}", removed.len(), context.record.get().await.plan.title);
                deeds::tell(&context.agent, DeedKind::Drain, &context.node, &detail).await;
                Ok(json!(Drained {
                    pods: removed.iter().map(full_name).collect(),
                    controllers: stranded::controllers(&removed)
                }))
            }
            Err(problem) => {
                if !matches!(problem.code, Code::Unreachable | Code::Superseded) {
                    context.put_back_untouched().await?;
                }
                Err(problem.into())
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Uncordon {}

impl Action for Uncordon {
    type Context = JobContext;
    const NAME: &'static str = "uncordon";

    fn summary(&self) -> String {
        "Lift our cordon".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        CALLS
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let record = context.record.get().await;
        if !context.put_back_if_verified().await? {
            return DONE;
        }
        deeds::tell(&context.agent, DeedKind::Uncordon, &context.node, &format!("after: {}", record.plan.title)).await;
        let moved = Drain::output(&record.progress()).map(|drained| drained.controllers).unwrap_or_default();
        // It only saves seconds, and must not undo an upgrade.
        if let Err(problem) = stranded::renew(&context.cluster, &context.node, &moved, notes).await {
            notes.say(format!("pods that wait for this node are left to the scheduler: {problem}"));
        }
        DONE
    }
}
