//! A job as it is stored: its kind, its plan, and its events so far.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use kube::{ResourceExt, api::ObjectMeta};
use nodeagent_engine::{Action, replay};
use nodeagent_proto::{Event, Plan, Progress, State, StepState, Undone};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{cover::Running, workloads::Workload};
use crate::{
    cluster::{cordon, marks, nodes::Summary},
    random_name,
};

/// The names of those steps.
pub const CORDON: &str = "cordon";
pub const MARK: &str = "mark";
pub const DRAIN: &str = "drain";
pub const FORMAT_VERSION: u32 = 2;
/// For this long, a Node that has gone or been made anew is taken for an accident that a record can mend.
pub const RECENT: SignedDuration = SignedDuration::from_hours(1);

/// What a job knows beyond its steps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// The machine that the job is for. It never runs on another.
    pub machine_id: Option<String>,
    /// When it was planned.
    pub boot_id: Option<String>,
    /// The ranges that the machine's pod network was built for.
    pub pod_cidrs: Vec<String>,
    pub rollout: Option<String>,
    /// It took over from a job that failed, so its own refusal does not mean that the node is well.
    pub follows_failure: bool,
    /// A rollout began it before the node's turn.
    pub is_prestaged: bool,
    /// It, or a job that it took over from, may have made a bootstrap token.
    pub has_token: bool,
    /// The record was lost, and this stands in for it. Only the agent's journal knows how far the job got.
    pub is_recovered: bool,
    /// Someone deleted the Node meanwhile.
    pub node_was_replaced: bool,
    /// Since it was last replaced.
    pub node_is_verified: bool,
    /// The step that failed was undone by the agent while the node served.
    pub was_undone_on_host: bool,
    /// A job that it took over from has done the reboot that was asked for.
    pub has_rebooted: bool,
    /// `NAMESPACE/NAME` of the Machine that is kept from Cluster API's health checks while the node is out.
    pub shielded_machine: Option<String>,
    /// By the agent's step, how each undo of patches or settings has left things.
    pub undone: BTreeMap<String, Undone>,
    /// The node did not come back from its reboot in time.
    pub stayed_away: bool,
    /// What its drain moves, for a rollout's gate.
    pub workloads: Vec<Workload>,
    /// By uid, the pods under which it replaces the kubelet.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub running: BTreeMap<String, Running>,
}

/// The journal of a job in flight or failed. One node has at most one, and only the holder of its Lease writes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// Lasts as long as the record. It names our cordon, and the claim on the agent.
    pub id: String,
    /// Rises with each driver.
    pub epoch: u32,
    /// New for each plan; the prefix of its idempotency keys.
    pub attempt: String,
    /// Read with `JobKind::of` or `Kind::of`. Null where marks were found that do not say whose they are.
    pub(super) kind: Value,
    pub facts: Facts,
    pub restore_point: String,
    pub token_id: String,
    pub before: Summary,
    /// Enough to create the Node again.
    pub node: Node,
    pub plan: Plan,
    pub events: Vec<Event>,
}

/// A step whose result later steps and reports read.
pub trait Produces: Action {
    type Output: Serialize + DeserializeOwned;

    fn output(progress: &Progress) -> Option<Self::Output> {
        serde_json::from_value(progress.step(Self::NAME)?.output.clone()).ok()
    }
}

/// The parameters of the step with this id.
pub fn parameters<A: Action>(plan: &Plan, id: &str) -> Option<A> {
    serde_json::from_value(plan.step(id)?.action.get(A::NAME)?.clone()).ok()
}

/// Whether the step takes the cluster's disruption budget. Those before it leave the node serving.
pub fn begins_turn(step: &str) -> bool {
    [CORDON, MARK].contains(&step)
}

/// The id of an undo step.
pub fn undo_id<A: Action>() -> String {
    format!("undo:{}", A::NAME)
}

/// A Node without what the apiserver and the kubelet will fill in again.
pub fn essentials(node: &Node) -> Node {
    let ObjectMeta { name, uid, labels, mut annotations, owner_references, .. } = node.metadata.clone();
    // Who set the cordon is not kept, so it is settled now.
    if node.annotations().get(marks::CORDON_OWNER).is_some_and(|owner| !cordon::is_owned_by(node, owner)) {
        annotations.iter_mut().for_each(|all| drop(all.remove(marks::CORDON_OWNER)));
    }
    let NodeStatus { addresses, node_info, capacity, .. } = node.status.clone().unwrap_or_default();
    Node {
        metadata: ObjectMeta { name, uid, labels, annotations, owner_references, ..ObjectMeta::default() },
        spec: node.spec.clone(),
        status: Some(NodeStatus { addresses, node_info, capacity, ..NodeStatus::default() }),
    }
}

/// Follows from the job's id, so that the Node's marks, which its kubelet can write, need not name a Secret.
pub fn token_id(job: &str) -> String {
    let letter = |byte: &u8| char::from_digit(u32::from(*byte) % 36, 36);
    Sha256::digest(job).iter().take(6).filter_map(letter).collect()
}

impl Record {
    /// With an empty plan. It inherits from the record that it replaces, whose cordon and token it must clear up.
    pub(super) fn draft(node: &Node, kind: Value, earlier: Option<&Self>) -> Self {
        let id = earlier.map_or_else(|| format!("job-{}", random_name(8)), |earlier| earlier.id.clone());
        let attempt = random_name(12);
        let mut record = Self {
            version: FORMAT_VERSION,
            epoch: earlier.map_or(0, |earlier| earlier.epoch),
            restore_point: format!("job-{attempt}"),
            token_id: earlier.map_or_else(|| token_id(&id), |earlier| earlier.token_id.clone()),
            facts: Facts { has_token: earlier.is_some_and(|earlier| earlier.facts.has_token), ..Facts::default() },
            before: Summary::of(&marks::without(node)),
            node: essentials(node),
            plan: Plan::new(""),
            events: Vec::new(),
            attempt,
            kind,
            id,
        };
        record.facts.pod_cidrs = record.before.pod_cidrs.clone();
        record
    }

    pub fn progress(&self) -> Progress {
        replay(&self.plan, &self.events)
    }

    /// The parameters of the plan's step of this type.
    pub(crate) fn step<A: Action>(&self) -> Option<A> {
        parameters(&self.plan, A::NAME)
    }

    pub(crate) fn has_begun<A: Action>(&self) -> bool {
        self.progress().step(A::NAME).is_some()
    }

    pub(super) fn has_a_turn(&self) -> bool {
        self.plan.steps.iter().any(|step| begins_turn(&step.id))
    }

    pub(super) fn has_had_its_turn(&self) -> bool {
        self.progress().steps.iter().any(|step| begins_turn(&step.id))
    }

    /// How far its drain is, if it has begun.
    pub fn drain_state(&self) -> Option<StepState> {
        self.progress().step(DRAIN).map(|step| step.state)
    }

    /// Whether it has ended with nothing left for a retry or a rollback to clear up.
    pub fn ended_cleanly(&self) -> bool {
        match self.progress().state {
            State::Succeeded | State::RolledBack => true,
            State::Refused => !self.facts.follows_failure,
            _ => false,
        }
    }

    /// The idempotency key of a step's host operation.
    pub(super) fn key(&self, step: &str) -> String {
        format!("{}/{step}", self.attempt)
    }
}
