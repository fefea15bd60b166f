//! Done means verified, against what the cluster wants now. Ready is no proof: it stays true for most of a minute after
//! a kubelet dies, and a node with a dead pod network reports it for ever.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{ResourceExt, runtime::watcher};
use nodeagent_engine::{Action, Notes, StepResult, Stop, on_heap};
use nodeagent_proto::{Code, DoctorRequest, Effect, Intent, Problem, Result, Status, Unit, Version, id};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    CALLS, DONE,
    daemon_pods::{DaemonPods, Lack},
    on_host::verdict,
    probe::{Probe, Probed},
    read_back::ReadBack,
    runs::Runs,
    static_pods::StaticPods,
};
use crate::{
    cluster::{
        nodes::{self, Summary, ready_condition},
        watch::Watch,
    },
    job::context::JobContext,
    random_name,
};

const OUTAGE_LIMIT: Duration = Duration::from_secs(300);
/// A new namespace gets its service account, and a new quota its count, a moment after it is made.
pub(super) const ADMISSION_LIMIT: Duration = Duration::from_secs(10);
/// A trial that is over by then goes by one reading of the Node, and spares the apiserver a watch.
const SHORT_TRIAL: Duration = Duration::from_secs(2);
/// For a DaemonSet that is not known to be able to run on the node.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub struct Verify {
    pub version: Version,
    #[serde(flatten)]
    pub daemon_pods: DaemonPods,
    #[serde(default)]
    pub static_pods: StaticPods,
    pub probe: Option<Probe>,
    pub seconds: u64,
}

/// How a verification ended, short of a fault of the node.
pub(super) enum Verdict {
    Verified,
    NotAdmitted(Problem),
    NoRoom(Problem),
}

fn not_yet(why: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Timeout, why)
}

/// Of a kubelet that came up healthy, and has kept dying since.
async fn last_words_of_kubelet(context: &JobContext) -> Option<String> {
    let findings = context.agent.doctor(&DoctorRequest::default()).await.ok()?.findings;
    findings.into_iter().find(|finding| finding.id == id::KUBELET_CRASHING).map(|finding| finding.evidence)
}

/// Makes the Node whole if it has been deleted. One that came back with another range needs its network built again.
async fn mend_node(context: &JobContext, notes: &Notes) -> Result<Node, Stop> {
    let node = context.restore_node(notes).await?;
    let ranges = Summary::of(&node).pod_cidrs;
    let built_for = context.record.get().await.facts.pod_cidrs.clone();
    if !built_for.is_empty() && !ranges.is_empty() && built_for != ranges {
        notes.say(format!("its podCIDR is now {}, so its pod network is built again", ranges.join(", ")));
        context.drain(notes).await.map_err(Stop::Interrupted)?;
        let step = format!("clean-network-{}", ranges.join("-"));
        let cleaned = context.run_on_node(&step, Intent::CleanNetwork {}.into(), false, notes).await;
        match cleaned.and_then(|ended| verdict(&ended, &context.node)) {
            // Not every CNI goes by the podCIDR. The probe decides.
            Err(Stop::Failed(problem) | Stop::Refused(problem)) => {
                notes.say(format!("it could not be cleaned: {problem}"))
            }
            other => drop(other?),
        }
    }
    context.record.amend(|record| record.facts.pod_cidrs = ranges).await;
    Ok(node)
}

impl Verify {
    /// Both times are by the node's own clock.
    fn check_heartbeat(&self, node: &Node, host: &Status) -> Result<()> {
        let kubelet = host.service(Unit::Kubelet);
        let started = kubelet.and_then(|kubelet| kubelet.since).ok_or_else(|| not_yet("the kubelet is not running"))?;
        let boot_id = node.status.as_ref().and_then(|status| status.node_info.as_ref()).map(|info| &info.boot_id);
        let beat = ready_condition(node).and_then(|ready| ready.last_heartbeat_time.as_ref());
        let is_fresh =
            beat.is_some_and(|beat| beat.0.as_second() >= started.as_second()) && boot_id == Some(&host.system.boot_id);
        let is_new = self.daemon_pods.only_if_placed;
        let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default();
        match ready_condition(node) {
            _ if !is_fresh || Summary::of(node).kubelet_version != Some(self.version) => {
                Err(not_yet(format!("no heartbeat from the new kubelet {} yet", self.version)))
            }
            Some(ready) if ready.status != "True" => {
                Err(not_yet(format!("the node is NotReady: {}", ready.message.as_deref().unwrap_or("no reason given"))))
            }
            _ if is_new && taints.iter().any(|taint| taint.key == nodes::UNINITIALISED) => {
                Err(not_yet("the cloud provider has not initialised the Node"))
            }
            _ => Ok(()),
        }
    }

    /// The command that resumes a job may do without a probe that the cluster has come to refuse.
    fn probe(&self, context: &JobContext) -> Option<&Probe> {
        self.probe.as_ref().filter(|_| !context.options.no_probe)
    }

    /// An error with the code `Timeout` means "not yet".
    async fn check(
        &self,
        context: &JobContext,
        node: &Node,
        pods: &[Pod],
        probe_name: &str,
        runs: &mut Runs,
    ) -> Result<(Probed, Option<String>)> {
        let host = context.agent.status().await?;
        context.check_machine(&host).await?;
        let heartbeat = self.check_heartbeat(node, &host);
        // The probe pod starts while the heartbeat is on its way, but not into a network that would fail it.
        let started = host.service(Unit::Kubelet).and_then(|kubelet| kubelet.since);
        let can_start_pods = started.is_some() && host.runtime.as_ref().is_some_and(|runtime| runtime.network_ready);
        if !can_start_pods {
            heartbeat.clone()?;
        }
        let probe = async {
            match self.probe(context) {
                Some(probe) => probe.advance(context, probe_name, pods, &host).await,
                None => Ok(Probed::Reached),
            }
        };
        let daemon_pods = async {
            let beat = ready_condition(node).and_then(|ready| ready.last_heartbeat_time.as_ref());
            runs.update(context.agent.running_containers().await?, started, beat.map(|beat| beat.0));
            match self.static_pods.check(pods, runs, &host) {
                fault @ Some(Lack::OfTheNode(_)) => Ok::<_, Problem>(fault),
                excusable => Ok(self.daemon_pods.check(&context.cluster, node, pods, runs).await?.or(excusable)),
            }
        };
        let (daemon_pods, probe) = tokio::join!(daemon_pods, probe);
        match heartbeat.and(daemon_pods)? {
            Some(Lack::OfTheNode(why)) => Err(not_yet(why)),
            Some(Lack::OfTheWorkload(why)) => Ok((probe?, Some(why))),
            None => Ok((probe?, None)),
        }
    }

    async fn give_up(&self, context: &JobContext, probe_name: &str, problem: &Problem) -> Problem {
        let event = Probe::last_warning(context, probe_name).await.map(|event| format!(" (the probe pod: {event})"));
        let crash = last_words_of_kubelet(context).await.map(|words| format!("; {words}"));
        let (event, crash) = (event.unwrap_or_default(), crash.unwrap_or_default());
        not_yet(format!("not verified within {} s: {problem}{event}{crash}", self.seconds))
            .remedy(format!("see `nodeagent doctor {}`", context.node))
    }

    async fn wait(
        &self,
        context: &JobContext,
        probe_name: &str,
        is_trial: bool,
        notes: &Notes,
    ) -> Result<Verdict, Stop> {
        let (read, read_at) = (on_heap(|| mend_node(context, notes)).await?, Instant::now());
        let only = |field: &str| watcher::Config::default().fields(&format!("{field}={}", context.node));
        let mut node = Watch::<Node>::new(context.cluster.all(), only("metadata.name"));
        let mut pods = Watch::<Pod>::new(context.cluster.all(), only("spec.nodeName"));
        pods.changed().await;
        let limit = Duration::from_secs(self.seconds);
        let (mut trying_since, mut last_contact) = (Instant::now(), Instant::now());
        let (mut refused_since, mut lacking_since) = (None, None);
        let mut runs = Runs::default();
        loop {
            let uid = context.record.get().await.node.uid();
            let is_watched = !is_trial || read_at.elapsed() > SHORT_TRIAL;
            if is_watched && !node.has_listed && node.failure.is_none() {
                node.changed().await;
            }
            let current =
                if is_watched { node.objects().find(|node| node.uid() == uid).cloned() } else { Some(read.clone()) };
            let on_node: Vec<_> = pods.objects().cloned().collect();
            let found = match current {
                Some(current) => self.check(context, &current, &on_node, probe_name, &mut runs).await,
                None => {
                    on_heap(|| mend_node(context, notes)).await?;
                    Probe::remove_all(context).await?;
                    trying_since = Instant::now();
                    Err(not_yet("the Node has been made anew"))
                }
            };
            let problem = match found {
                Ok((Probed::Reached, None)) => {
                    Probe::remove_among(context, &on_node).await?;
                    return Ok(Verdict::Verified);
                }
                Ok((Probed::Reached, Some(why))) => {
                    if lacking_since.get_or_insert_with(Instant::now).elapsed() > GRACE.min(limit / 4) {
                        notes.say(format!("this is not held against the node: {why}"));
                        Probe::remove_among(context, &on_node).await?;
                        return Ok(Verdict::Verified);
                    }
                    trying_since = Instant::now();
                    not_yet(why)
                }
                Ok((Probed::NotAdmitted(problem), _)) => {
                    if refused_since.get_or_insert_with(Instant::now).elapsed() > ADMISSION_LIMIT.min(limit / 4) {
                        return Ok(Verdict::NotAdmitted(problem));
                    }
                    trying_since = Instant::now();
                    not_yet(problem)
                }
                Ok((Probed::NoRoom(problem), _)) => return Ok(Verdict::NoRoom(problem)),
                Ok((Probed::NotYet(why), _)) => not_yet(why),
                Err(problem) => problem,
            };
            notes.say(&problem.detail);
            match problem.code {
                Code::Superseded | Code::Forbidden | Code::Certificate => return Err(problem.into()),
                Code::Unreachable if last_contact.elapsed() > OUTAGE_LIMIT => return Err(Stop::Interrupted(problem)),
                // Time without contact says nothing about the node, and is not held against it.
                Code::Unreachable => trying_since = Instant::now(),
                _ => last_contact = Instant::now(),
            }
            if trying_since.elapsed() > limit {
                // Nor is an outage of the apiserver, which a watch sits through in silence.
                let asked = Instant::now();
                nodes::get(&context.cluster, &context.node).await?;
                if asked.elapsed() < Duration::from_secs(2) {
                    return Err(self.give_up(context, probe_name, &problem).await.into());
                }
                trying_since = Instant::now();
            }
            // The tick is for what only the agent knows. A burst of events is taken in as one.
            let mut pause = Duration::from_millis(500);
            while tokio::select! {
                () = node.changed(), if is_watched => true,
                () = pods.changed() => true,
                () = sleep(pause) => false,
            } {
                pause = Duration::from_millis(5);
            }
        }
    }

    /// A trial is of a node that nothing has been done to.
    pub(super) async fn judge(&self, context: &JobContext, is_trial: bool, notes: &Notes) -> Result<Verdict, Stop> {
        let verdict = self.wait(context, &format!("probe-{}", random_name(8)), is_trial, notes).await;
        if matches!(verdict, Ok(Verdict::Verified)) {
            context.record.amend(|record| record.facts.node_is_verified = true).await;
        }
        if self.probe.is_some() && !matches!(verdict, Ok(Verdict::Verified) | Err(Stop::Interrupted(_))) {
            let removed = Probe::remove_all(context).await;
            return verdict.and_then(|verdict| Ok(removed.map(|()| verdict)?));
        }
        verdict
    }
}

impl Action for Verify {
    type Context = JobContext;
    const NAME: &'static str = "verify";

    fn summary(&self) -> String {
        let probe = self
            .probe
            .as_ref()
            .and_then(|probe| probe.from.first())
            .map(|(peer, _)| format!(", and a probe pod reached from {peer}"));
        format!("Verify a fresh heartbeat at {}, running DaemonSets{}", self.version, probe.unwrap_or_default())
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        CALLS + Duration::from_secs(self.seconds)
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let record = context.record.get().await;
        let has_new_settings = record.step::<ReadBack>().is_some() && record.progress().problem.is_none();
        match self.judge(context, false, notes).await? {
            Verdict::Verified => DONE,
            Verdict::NoRoom(problem) if has_new_settings => Err(problem.remedy("leave more room for pods").into()),
            // An undo could not be verified either.
            Verdict::NotAdmitted(problem) | Verdict::NoRoom(problem) => Err(Stop::Interrupted(problem)),
        }
    }
}
