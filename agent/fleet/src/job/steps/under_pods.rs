//! What stands in for the cordon and the drain where a kubelet is replaced under running pods. There is no cordon, since
//! operators of databases and storage move their pods when they see one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{ResourceExt, runtime::watcher};
use nodeagent_engine::{Action, Notes, StepResult, on_heap};
use nodeagent_proto::{Code, Effect, Problem, Result, Unit};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{CALLS, DONE, node::untouched, probe::is_probe, verify::Verify};
use crate::{
    cluster::{
        admission, cordon, marks, nodes,
        pods::{full_name, is_live, is_mirror, is_ready, phase},
        watch::Watch,
    },
    job::{
        context::JobContext,
        cover::{self, Exposed, Running},
        mark,
        record::{Facts, MARK, Produces, undo_id},
    },
    scheduling::selection::is_selected,
};

const AFTER_AN_UNDO: u64 = 30;
/// In seconds. It keeps the wait within the step's deadline.
const LONGEST_LAPSE: u64 = 15 * 60;
const POLL: Duration = Duration::from_millis(500);
/// For a kubelet to report on its first pod, and then on each further one at its default 50 requests a second.
const REPORTING: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(50));

/// Those that a patch leaves running.
pub fn staying(pods: &[Pod]) -> impl Iterator<Item = &Pod> {
    pods.iter().filter(|pod| is_live(pod) && phase(pod) == "Running" && !is_mirror(pod) && !is_probe(pod))
}

/// Not even a drain moves these.
pub fn running_static(pods: &[Pod]) -> impl Iterator<Item = &Pod> {
    pods.iter().filter(|pod| is_mirror(pod) && is_live(pod) && phase(pod) == "Running")
}

/// A kubelet that starts admits its pods afresh.
pub fn unsuited<'a>(node: &Node, mut pods: impl Iterator<Item = &'a Pod>) -> Option<String> {
    let pod = pods.find(|pod| pod.spec.as_ref().is_some_and(|spec| !is_selected(node, spec)))?;
    Some(format!("the node's labels no longer suit {}, which a new kubelet would end", full_name(pod)))
}

impl JobContext {
    /// The nodes that cover for this one, or else what keeps it from going.
    async fn find_cover(&self, exposed: &[Exposed]) -> Result<Result<BTreeSet<String>, String>> {
        let (mut chosen, mut busy) = (BTreeSet::new(), BTreeSet::new());
        for Exposed { service, is_local, elsewhere } in exposed {
            if *is_local {
                return Ok(Err(format!("Service {service} sends requests only to a node's own pods")));
            }
            for other in elsewhere {
                if elsewhere.is_disjoint(&chosen) && !busy.contains(other) {
                    let node = self.cluster.get::<Node>(&self.cluster.all(), other).await?;
                    let is_calm =
                        node.as_ref().is_some_and(cover::is_calm) && !self.budget.cover.is_to_be_emptied(other);
                    if is_calm { &mut chosen } else { &mut busy }.insert(other.clone());
                }
            }
            if elsewhere.is_disjoint(&chosen) {
                let but = elsewhere
                    .first()
                    .map(|other| format!(" but on nodes that are down, cordoned or in a job, such as {other}"));
                return Ok(Err(format!("Service {service} has no other ready endpoint{}", but.unwrap_or_default())));
            }
        }
        Ok(Ok(chosen))
    }

    /// Marks the node as soon as every Service can do without it for a moment, and notes its pods.
    pub(super) async fn mark_once_covered(&self, notes: &Notes) -> Result<()> {
        let node = on_heap(|| self.restore_node(notes)).await?;
        let cluster = self.budget.take_for(&self.cluster, &node, notes).await?;
        let (record, started) = (self.record.get().await, Instant::now());
        let may_lapse = record.step::<Verify>().is_none_or(|verify| cover::forgets_readiness(verify.version));
        // Pods that a dead kubelet left Ready gain nothing by waiting.
        let is_reporting = self.host(notes).await?.service(Unit::Kubelet).is_some_and(|kubelet| kubelet.running);
        loop {
            let node = nodes::get(&cluster, &self.node).await?;
            let choosing = self.budget.cover.begin_choosing().await;
            let pods = nodes::pods(&cluster, &self.node).await?;
            // A new plan would drain the others, but could only refuse for these, and a sick node needs its rescue.
            let statics = running_static(&pods).filter(|_| record.before.ready && !record.facts.follows_failure);
            if let Some(why) = unsuited(&node, staying(&pods).chain(statics)).filter(|_| is_reporting) {
                return Err(Problem::blocked(why, "put the label back, or run the same command, which plans again"));
            }
            let exposed =
                cover::exposed(&cluster, &self.node, if may_lapse && is_reporting { &pods } else { &[] }).await?;
            let why = match self.find_cover(&exposed).await? {
                Ok(others) => {
                    let note = mark::write(&record);
                    cordon::edit_from(&cluster, node, |node| Ok(marks::noting(node, &note))).await?;
                    self.budget.cover.count_on(&self.node, others);
                    drop(choosing);
                    let running = staying(&pods).map(|pod| (pod.uid().unwrap_or_default(), Running::of(pod))).collect();
                    return self.record.update(|record| record.facts.running = running).await;
                }
                Err(why) => why,
            };
            drop(choosing);
            if started.elapsed() > self.options.drain.limit() {
                return Err(Problem::blocked(
                    format!("its kubelet cannot restart under its pods: {why}"),
                    "give the Service an endpoint elsewhere, or run the same command, which drains where it must",
                ));
            }
            notes.say(format!("waiting: {why}"));
            sleep(POLL).await;
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Mark {}

impl Action for Mark {
    type Context = JobContext;
    const NAME: &'static str = MARK;

    fn summary(&self) -> String {
        "Mark the node, once each of its Services has an endpoint elsewhere".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    /// The drain's timeout bounds its wait.
    fn deadline(&self) -> Duration {
        Duration::from_secs(365 * 24 * 3600)
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        context.mark_once_covered(notes).await.map_err(untouched)?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct CheckPods {
    pub seconds: u64,
}

/// Each is `NAMESPACE/NAME`.
#[derive(Serialize, Deserialize)]
pub struct Outlived {
    /// With the containers that they had before.
    pub predating: Vec<String>,
    pub restarted: Vec<String>,
    /// The new kubelet has not admitted them.
    pub ended: Vec<String>,
    /// The node has, in the middle of the job.
    pub has_rebooted: bool,
}

impl Produces for CheckPods {
    type Output = Outlived;
}

impl Outlived {
    /// What no further node must suffer. One container may have crashed by chance, unless its workload's has on an
    /// `earlier` node too. It is no reason for an undo, whose own restart of the kubelet would do the same again.
    pub fn harm(&self, earlier: &[String]) -> Option<Problem> {
        let workload = |pod: &str| pod.rsplit_once('-').map(|(workload, _)| workload.to_owned());
        let workloads: BTreeSet<_> = self.restarted.iter().filter_map(|pod| workload(pod)).collect();
        let alike = earlier.iter().find(|pod| workload(pod).is_some_and(|it| workloads.contains(&it)));
        let harmed = [&self.ended[..], &self.restarted, alike.cloned().as_slice()].concat().join(", ");
        let problem = Problem::failed(format!("these pods have not outlived the kubelet's restart: {harmed}"))
            .state("its kubelet has been replaced, and it is serving")
            .remedy("see their events, and look for a startup probe that passes only once; or upgrade the other nodes with a drain");
        (!self.has_rebooted && (self.restarted.len() > 1 || alike.is_some() || !self.ended.is_empty()))
            .then_some(problem)
    }

    pub fn lines(&self) -> Vec<String> {
        let lists = [
            ("These pods predate the patch", &self.predating),
            ("These pods had a container restart", &self.restarted),
            ("The new kubelet has ended these pods", &self.ended),
        ];
        lists
            .iter()
            .filter(|(_, pods)| !pods.is_empty())
            .map(|(what, pods)| format!("{what}: {}", pods.join(", ")))
            .collect()
    }
}

/// By the node's clock.
fn ready_since(pod: &Pod) -> Option<Timestamp> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    Some(conditions.find(|it| it.type_ == "Ready")?.last_transition_time.as_ref()?.0)
}

impl CheckPods {
    /// Returns those of `before` that are still there, once all that served do again. A pod's Ready may be the word of the
    /// kubelet before, so it counts only if it is newer than this one, or this one has had time to probe the pod.
    async fn wait(&self, context: &JobContext, before: &BTreeMap<String, Running>, notes: &Notes) -> Result<Vec<Pod>> {
        let record = context.record.get().await;
        let verified = {
            let progress = record.progress();
            let last = progress.step(&undo_id::<Verify>()).or(progress.step(Verify::NAME));
            last.and_then(|step| step.ended).unwrap_or_else(Timestamp::now)
        };
        let reporting = REPORTING.0 + REPORTING.1 * u32::try_from(before.len()).unwrap_or(0);
        let forgets = record.step::<Verify>().is_none_or(|verify| cover::forgets_readiness(verify.version));
        let kubelet_started = context.host(notes).await?.service(Unit::Kubelet).and_then(|kubelet| kubelet.since);
        let slowest = before.values().filter_map(|it| it.lapse_seconds).max().unwrap_or(0).min(LONGEST_LAPSE);
        let only_own = watcher::Config::default().fields(&format!("spec.nodeName={}", context.node));
        let (mut watch, mut started) = (Watch::<Pod>::new(context.cluster.all(), only_own), Instant::now());
        loop {
            let _ = timeout(POLL / 5, watch.changed()).await;
            if !watch.has_listed || watch.failure.is_some() {
                // It waits out an outage, which is not held against the node.
                nodes::get(&context.cluster, &context.node).await?;
                started = Instant::now();
                let _ = timeout(POLL * 4, watch.changed()).await;
                watch.failure = None;
                continue;
            }
            let passed = Timestamp::now().duration_since(verified).unsigned_abs().saturating_sub(reporting).as_secs();
            let known = |pod: &Pod| {
                before.get(pod.metadata.uid.as_ref()?).filter(|_| pod.metadata.deletion_timestamp.is_none())
            };
            let is_awaited = |pod: &&Pod| {
                let is_fresh = ready_since(pod)
                    .zip(kubelet_started)
                    .is_some_and(|(at, start)| at.as_second() >= start.as_second());
                let may_yet_lapse = |it: &Running| {
                    forgets && !is_fresh && it.lapse_seconds.is_some_and(|most| passed < most.min(LONGEST_LAPSE))
                };
                known(pod).is_some_and(|it| it.was_serving && is_live(pod) && (!is_ready(pod) || may_yet_lapse(it)))
            };
            let Some(awaited) = watch.objects().find(is_awaited) else {
                return Ok(watch.objects().filter(|pod| known(pod).is_some()).cloned().collect());
            };
            // A startup probe that passes only once ends in a restart, which an undo would only put off.
            let starting = known(awaited).map_or(0, |it| it.startup_seconds).min(LONGEST_LAPSE);
            if started.elapsed().as_secs() > self.seconds + slowest.max(starting) && !is_ready(awaited) {
                let detail = format!("{} served before, and is not ready under the new kubelet", full_name(awaited));
                return Err(Problem::new(Code::Timeout, detail).remedy("see its events with `kubectl describe pod`"));
            }
            notes.say(format!("waiting until the new kubelet has found {} ready", full_name(awaited)));
        }
    }
}

impl Action for CheckPods {
    type Context = JobContext;
    const NAME: &'static str = "check-pods";

    fn summary(&self) -> String {
        "Verify that its pods are ready again, in the containers that they had".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        CALLS + Duration::from_secs(self.seconds)
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let Facts { running: before, boot_id, .. } = &context.record.get().await.facts;
        let pods = self.wait(context, before, notes).await?;
        let running = context.agent.running_containers().await?;
        let was = |pod: &Pod| pod.metadata.uid.as_ref().and_then(|uid| before.get(uid));
        let has_lasted = |pod: &&Pod| {
            was(pod).is_some_and(|it| it.containers.iter().all(|old| running.iter().any(|id| id.starts_with(old))))
        };
        // A Job's pod ends by itself, and one that did not serve may be crashing by itself.
        let is_meant_to_last = |pod: &&Pod| {
            pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()).is_none_or(|policy| policy == "Always")
                && was(pod).is_some_and(|it| it.was_serving)
        };
        let is_turned_away = |pod: &&Pod| admission::has_failed(pod);
        let mut ended: Vec<_> = pods.iter().filter(is_turned_away).map(full_name).collect();
        for (uid, gone) in before.iter().filter(|(uid, _)| pods.iter().all(|pod| pod.uid().as_ref() != Some(*uid))) {
            match admission::had_failed(&context.cluster, &gone.name, uid).await {
                // That is no fault of the new kubelet, and an undo would only restart it again.
                Err(problem) if problem.code == Code::Forbidden => {
                    notes.say(format!("{} is gone, and why is not known: {problem}", gone.name));
                }
                had_failed => ended.extend(had_failed?.then(|| gone.name.clone())),
            }
        }
        let is_restarted = |pod: &&Pod| is_meant_to_last(pod) && !has_lasted(pod) && !is_turned_away(pod);
        Ok(json!(Outlived {
            predating: pods.iter().filter(has_lasted).map(full_name).collect(),
            restarted: pods.iter().filter(is_restarted).map(full_name).collect(),
            ended,
            has_rebooted: *boot_id != Some(context.host(notes).await?.system.boot_id),
        }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Unmark {}

impl Action for Unmark {
    type Context = JobContext;
    const NAME: &'static str = "unmark";

    fn summary(&self) -> String {
        "Take our mark off the node".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        CALLS
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let record = context.record.get().await;
        // The next node counts on these pods as soon as the mark is off. One that stays unready must not fail an undo.
        if record.progress().step(&undo_id::<Verify>()).is_some() {
            match (CheckPods { seconds: AFTER_AN_UNDO }).wait(context, &record.facts.running, notes).await {
                Ok(pods) => {
                    for pod in pods.iter().filter(|pod| admission::has_failed(pod)) {
                        notes.say(format!("the kubelet's restart has ended the pod {}", full_name(pod)));
                    }
                }
                Err(problem) => notes.say(problem.detail),
            }
        }
        context.put_back_if_verified().await?;
        DONE
    }
}
