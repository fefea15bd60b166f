//! From the policy to Rollouts: one at a time for each pool and kind of work.
//!
//! A Rollout that has failed, or that a person has aborted, stays as the memory of that. No other takes its place until the
//! policy says something else, its nodes are mended, or someone deletes it.

mod needs;
mod pools;
mod status;

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use needs::{Need, Work, needs};
use nodeagent_fleet::job;
use nodeagent_proto::Result;
pub use pools::pools;
use serde_json::{Value, json};

use crate::{
    controller::Controller,
    resources::{API_VERSION, Phase, Policy, Rollout, RolloutSpec, SUPERSEDED, State},
    view::{KNOWN_FAILURES, Seen, View, WORK},
};

const POOL: &str = "nodeagent.internal/pool";
/// A digest of all in the policy that a failure may be due to.
const INTENT: &str = "nodeagent.internal/intent";
/// A digest of why its nodes were due. If they still are for the same reasons afterwards, another would not help.
const EVIDENCE: &str = "nodeagent.internal/evidence";
const KEPT: usize = 10;
const CREATING: &str = "RolloutRefused";

/// Those of one stem sort by their time.
pub fn name_at(stem: &str, at: jiff::Timestamp) -> String {
    format!("{stem}-{}", at.strftime("%Y%m%d-%H%M%S"))
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(all) => {
            all.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
        }
        Value::Array(all) => all.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn is_for(seen: &Seen, need: &Need<'_>) -> bool {
    seen.resource.label(WORK) == Some(need.work.name()) && seen.resource.label(POOL) == Some(&need.pool.name)
}

/// The newest Rollout for that pool and kind of work, unless the policy has ended it.
fn latest<'a>(view: &'a View, need: &Need<'_>) -> Option<&'a Seen> {
    view.own().rfind(|seen| is_for(seen, need)).filter(|seen| !(seen.is_superseded() && seen.phase().is_final()))
}

/// The Rollout that has succeeded without curing what it was made for.
fn futile<'a>(view: &'a View, need: &Need<'_>) -> Option<&'a Seen> {
    latest(view, need)
        .filter(|seen| seen.phase() == Phase::Succeeded && seen.resource.annotation(EVIDENCE) == Some(&need.evidence()))
}

impl Controller {
    /// `intent` is what the policy wants now, which a late failure is then held against.
    pub(crate) async fn supersede(&self, seen: &Seen, why: &str, intent: Option<&str>) -> Result<bool> {
        let failures = intent.map(|_| seen.resource.status.counts.failed.to_string());
        let annotations = json!({SUPERSEDED: why, KNOWN_FAILURES: failures, INTENT: intent});
        let patch = json!({"metadata": {"annotations": annotations}, "spec": {"state": State::Abort}});
        seen.resource.patch(&self.cluster, patch).await.map(|()| true)
    }

    pub(crate) fn may_create(&self) -> bool {
        !self.memory().is_waiting(CREATING, self.now())
    }

    /// A refusal, as by an admission webhook, holds up no other work.
    pub(crate) async fn create(
        &self,
        policy: &Policy,
        mut metadata: ObjectMeta,
        stem: &str,
        spec: &RolloutSpec,
    ) -> bool {
        let owner = OwnerReference {
            api_version: API_VERSION.into(),
            kind: "MaintenancePolicy".into(),
            name: policy.name().into(),
            uid: policy.uid().into(),
            controller: Some(true),
            ..OwnerReference::default()
        };
        metadata.name = Some(name_at(stem, self.now()));
        metadata.owner_references = Some(vec![owner]);
        let outcome = Rollout::create(&self.cluster, metadata, without_nulls(json!(spec))).await;
        self.memory().note(CREATING, outcome.clone(), self.now(), jiff::SignedDuration::from_mins(5));
        outcome.is_ok()
    }

    /// Whether someone has brought every node that failed to where the Rollout would have. A node that has failed only
    /// the gate has been there all along, and its job's record says so.
    async fn is_mended(&self, seen: &Seen, need: &Need<'_>) -> Result<bool> {
        let Some(stored) = &seen.stored else { return Ok(false) };
        let job = stored.header.job();
        for target in stored.targets.iter().filter(|target| target.stage.is_failure()) {
            // By its own goal, since what the repositories offer may be unknown or may have gone back.
            let is_there = |runs| job.upgrade().is_none_or(|options| !needs::is_behind(runs, &options.goal.version));
            let is_well = (self.nodes().get(&target.name))
                .is_some_and(|node| node.is_ready && !node.is_marked && node.version.is_some_and(is_there));
            if !is_well
                || target.has_harmed_pods
                || !need.done.contains(&target.name)
                || job::load(&self.cluster, &target.name).await?.is_some()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The nodes that a Rollout has yet to do, if that is known.
    fn left_to(&self, seen: &Seen) -> Option<BTreeSet<String>> {
        let previewed =
            self.memory().attempts.get(seen.resource.uid()).and_then(|it| Some(it.preview.as_ref()?.due.clone()));
        let stored = seen
            .stored
            .as_ref()
            .map(|it| it.targets.iter().filter(|it| it.stage.is_due()).map(|it| it.name.clone()).collect());
        stored.or(previewed)
    }

    /// Why the policy's Rollout for this need is of no more use.
    async fn why_outdated(&self, seen: &Seen, spec: &RolloutSpec, need: &Need<'_>) -> Result<Option<&'static str>> {
        let is_restored = self.view().restored_since(seen.resource.created()).is_some();
        let is_idle = seen.stored.is_none() || matches!(seen.phase(), Phase::Deferred | Phase::Blocked);
        Ok(match seen.phase() {
            _ if seen.resource.annotation(INTENT) != Some(&need.intent) => Some("the policy has been edited"),
            _ if spec.changes.os.is_some() && spec.changes.os != need.os => Some("the policy has been edited"),
            Phase::Aborted if is_restored => Some("etcd has been restored since it was made"),
            _ if !need.is_known => None,
            Phase::Failed => self.is_mended(seen, need).await?.then_some("the nodes that failed have been mended"),
            Phase::Aborted => need.is_met().then_some("no node needs it any more"),
            Phase::Running | Phase::Paused => None,
            // Another would try that node again.
            _ if seen.resource.status.counts.failed > 0 => None,
            _ if is_idle && need.due.is_empty() && need.is_whole => Some("no node that can be asked needs it any more"),
            _ if seen.stored.is_none()
                && !need.due.is_empty()
                && spec.changes != need.spec.changes
                && spec.approved_plan.is_none() =>
            {
                Some("something else is due by now")
            }
            _ if seen.stored.is_some()
                && is_idle
                && self.left_to(seen).is_some_and(|left| need.due.keys().any(|node| !left.contains(node))) =>
            {
                Some("nodes that it has done are due again")
            }
            _ => None,
        })
    }

    /// Says whether it changed anything.
    async fn keep_up(&self, seen: &Seen, need: &Need<'_>) -> Result<bool> {
        let Some(spec) = seen.resource.spec.as_ref().ok().filter(|_| !seen.is_superseded()) else { return Ok(false) };
        if let Some(why) = self.why_outdated(seen, spec, need).await? {
            return self.supersede(seen, why, Some(&need.intent)).await;
        }
        let patch = match seen.phase() {
            Phase::Aborted => return Ok(false),
            _ if spec.windows != need.spec.windows => json!({"windows": need.spec.windows}),
            _ if spec.state == State::Plan && spec.approved_plan.is_some() && seen.stored.is_none() => {
                json!({"state": State::Run})
            }
            _ => return Ok(false),
        };
        seen.resource.patch(&self.cluster, json!({"spec": patch})).await.map(|()| true)
    }

    async fn prune(&self, view: &View, needs: &[Need<'_>]) -> Result<()> {
        let is_latest = |seen: &Seen| {
            needs.iter().filter_map(|need| latest(view, need)).any(|it| it.resource.uid() == seen.resource.uid())
        };
        for old in view.own().rev().filter(|seen| seen.phase().is_final() && !is_latest(seen)).skip(KEPT) {
            old.resource.delete(&self.cluster).await?;
        }
        Ok(())
    }

    /// Makes, updates and ends the policy's Rollouts. Says whether it changed any.
    pub(crate) async fn follow_policy(&self, view: &View) -> Result<bool> {
        let Ok((policy, spec)) = view.active_policy() else { return Ok(false) };
        let nodes = self.nodes();
        let Ok(pools) = pools(spec, &nodes) else { return Ok(false) };
        let needs = needs(spec, &pools, &self.memory(), self.may_rejoin);
        let (mut has_changed, mut occupied) = (false, BTreeSet::new());
        if self.may_create() {
            self.memory().troubles.remove(CREATING);
        }
        for seen in view.own().filter(|seen| !seen.is_repair() && !seen.is_superseded() && !seen.phase().is_final()) {
            if !needs.iter().any(|need| latest(view, need).is_some_and(|it| it.resource.uid() == seen.resource.uid())) {
                has_changed |= self.supersede(seen, "the policy no longer asks for it", None).await?;
            }
        }
        for need in &needs {
            let seen = latest(view, need);
            if let Some(seen) = seen.filter(|seen| seen.phase() != Phase::Succeeded) {
                has_changed |= self.keep_up(seen, need).await?;
                // One that cannot go on holds up no other work of its pool.
                let is_under_way =
                    matches!(seen.phase(), Phase::Pending | Phase::Waiting | Phase::Running | Phase::Paused);
                occupied.extend(is_under_way.then_some(&need.pool.name));
            } else if let Some(seen) = seen.filter(|it| {
                need.is_known && need.is_whole && need.due.is_empty() && it.resource.annotation(EVIDENCE).is_some()
            }) {
                // It has helped, so the same reasons may come again.
                seen.resource.patch(&self.cluster, json!({"metadata": {"annotations": {EVIDENCE: null}}})).await?;
            } else if !need.is_known && need.work == Work::Containerd {
                occupied.insert(&need.pool.name);
            } else if need.is_known
                && need.may_begin
                && !need.due.is_empty()
                && futile(view, need).is_none()
                && self.may_create()
                && occupied.insert(&need.pool.name)
            {
                let metadata = ObjectMeta {
                    labels: Some(
                        [(WORK.into(), need.work.name().into()), (POOL.into(), need.pool.name.clone())].into(),
                    ),
                    annotations: Some(
                        [(INTENT.into(), need.intent.clone()), (EVIDENCE.into(), need.evidence())].into(),
                    ),
                    ..ObjectMeta::default()
                };
                let stem = format!("{}-{}", need.work.name(), need.pool.name);
                has_changed |= self.create(policy, metadata, stem.trim_end_matches("-default"), &need.spec).await;
            }
        }
        self.prune(view, &needs).await.map(|()| has_changed)
    }
}
