//! Asking the agents how their nodes are, and what their repositories offer. It changes nothing.

use std::sync::Arc;

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use nodeagent_client::Client;
use nodeagent_fleet::{
    Cluster, ask_each_sparingly, cluster::nodes::Node, for_each, job::HostFacts, settings::Configure,
};
use nodeagent_proto::{
    DoctorRequest, Effect, Intent, Patching, Problem, RebootAnswer, Result, Severity, Version, VersionRequest, id,
};
use serde_json::json;

use crate::{
    controller::Controller,
    nodes::NodeView,
    resources::{Os, OsReboot, PolicySpec, Updates},
    view::{Dated, Facts, Health, Offers, Symptom},
};

/// So that a large cluster is not asked without a pause.
const FOR_EACH_NODE: SignedDuration = SignedDuration::from_millis(60);
/// Nodes in one go, after which those that work has outdated get their turn.
const BATCH: usize = 500;
/// Each loads the package mirror.
const OFFERS_AT_ONCE: usize = 16;

pub const UPDATES_UNKNOWN: &str = "UpdatesUnknown";

async fn examine(agent: &Client, node: &NodeView, now: Timestamp) -> Result<Health> {
    let status = agent.status().await?;
    let diagnosis = agent.doctor(&DoctorRequest::default()).await?;
    let found = diagnosis.findings.into_iter().map(|finding| (finding.id, finding.severity, finding.fixable));
    let not_ready = (!node.is_ready).then(|| (id::NODE_CONDITION.into(), Severity::Error, false));
    let symptom = |(id, severity, is_fixable)| Symptom { id, severity, is_fixable, since: now };
    Ok(Health {
        symptoms: found.chain(not_ready).map(symptom).collect(),
        is_partial: !diagnosis.unchecked.is_empty(),
        is_operating: status.operation.is_some_and(|operation| !operation.state.is_final()),
        earliest_expiry: status.certificates.iter().map(|it| it.expires).min(),
        renewable_expiry: status.certificates.iter().filter(|it| it.worn).map(|it| it.expires).min(),
    })
}

async fn look_for_updates(agent: &Client, os: Option<Os>, offers: &mut Offers) -> Result<()> {
    let found = agent.os_updates().await?;
    offers.updates = found.unsupported.is_none().then_some(found.updates.len());
    offers.security_updates = found.security_updates();
    let Some(os) = os.filter(|_| found.unsupported.is_none()) else { return Ok(()) };
    let (all_updates, mut changes) = (os.updates == Updates::All, Vec::new());
    if !found.marks_security || found.updates.iter().any(|it| !it.held && (it.security || all_updates)) {
        let preview =
            agent.preview_patch(&Patching { restore_point: "survey".into(), all_updates, fixed: None }).await?;
        offers.problem = preview.blockers.into_iter().next();
        changes = preview.changes;
    }
    let reboot = (os.reboot == OsReboot::IfRequired && found.reboot.answer == RebootAnswer::Required)
        .then_some(found.reboot.reason);
    offers.patch = (!changes.is_empty() || reboot.is_some()).then(|| crate::digest(&json!([changes, reboot])));
    Ok(())
}

async fn drift(cluster: &Cluster, agent: &Client, node: &NodeView) -> Result<usize> {
    let mut whole = Node::default();
    (whole.metadata.name, whole.metadata.labels) = (Some(node.name.clone()), Some(node.labels.clone()));
    let found = agent.drift(&Configure::default().wanted(cluster, &whole).await?.0).await?;
    Ok(found.differences.len() + found.blockers.len())
}

async fn offers(cluster: &Cluster, agent: Result<Client>, node: &NodeView, policy: &PolicySpec) -> Offers {
    let Ok(agent) = agent else { return Offers::default() };
    let mut offers = Offers { drift: drift(cluster, &agent, node).await.ok(), ..Offers::default() };
    if let (Err(problem), Some(_)) = (look_for_updates(&agent, policy.os, &mut offers).await, policy.os) {
        offers.problem = Some(problem);
    }
    if let Some(wanted) =
        policy.containerd.as_ref().filter(|it| node.containerd.is_some_and(|runs| !it.version.is_older_than(runs)))
    {
        match agent.plan(&Intent::PinRuntime { version: wanted.version.to_string(), restore_point: None }.into()).await
        {
            Ok(plan) => {
                offers.containerd = HostFacts::of(&plan).package_version.filter(|_| plan.effect() >= Effect::Disrupts)
            }
            Err(problem) => offers.problem = Some(problem),
        }
    }
    offers
}

impl Controller {
    pub(crate) fn check_interval(&self) -> SignedDuration {
        self.settings.check_every.0.max(FOR_EACH_NODE * i32::try_from(self.nodes().len()).unwrap_or(0))
    }

    /// Those that have waited longest, each with its round.
    fn due(
        &self,
        every: SignedDuration,
        asked: impl Fn(&NodeView, &Facts) -> Option<Option<Timestamp>>,
    ) -> Vec<(Arc<NodeView>, u32)> {
        let (now, memory, none) = (self.now(), self.memory(), Facts::default());
        let mut all = Vec::new();
        for node in memory.nodes.values() {
            let facts = memory.facts.get(&node.name).unwrap_or(&none);
            let last = asked(node, facts).filter(|last| last.is_none_or(|at| now.duration_since(at).abs() >= every));
            all.extend(last.map(|last| (last, node.clone(), facts.round)));
        }
        all.sort_by_key(|(last, ..)| *last);
        all.into_iter().take(BATCH).map(|(_, node, round)| (node, round)).collect()
    }

    fn record(&self, node: &str, round: u32, change: impl FnOnce(&mut Facts)) {
        let mut memory = self.memory();
        let facts = memory.facts.entry(node.into()).or_default();
        if facts.round == round {
            change(facts);
        }
    }

    /// A restore puts back a policy and Rollouts of the past, and only the control planes' agents can tell.
    pub(crate) async fn look_for_restore(&self) {
        let nodes = self.nodes();
        let ask = async |node: &Arc<NodeView>| Some(self.agent(node).ok()?.etcd().await.ok()?.restore?.restore.id);
        let found = join_all(nodes.values().filter(|node| node.is_control_plane).map(ask)).await;
        let mut memory = self.memory();
        memory.restore = found.into_iter().chain([memory.restore.take()]).flatten().max();
    }

    /// Says whether any node was due.
    pub(crate) async fn check_health(&self) -> bool {
        let due = self.due(self.check_interval(), |_, facts| Some(facts.health.as_ref().map(|health| health.at)));
        let check = async |(node, round): &(Arc<NodeView>, u32)| {
            let mut value = async { examine(&self.agent(node)?, node, self.now()).await }.await;
            self.record(&node.name, *round, |facts| {
                for symptom in value.iter_mut().flat_map(|health| &mut health.symptoms) {
                    let before = facts
                        .health()
                        .iter()
                        .flat_map(|it| &it.symptoms)
                        .find(|it| (&it.id, it.severity) == (&symptom.id, symptom.severity));
                    symptom.since = before.map_or(symptom.since, |before| before.since);
                }
                if facts.is_unreachable() && value.is_ok() {
                    facts.offers = None;
                }
                facts.health = Some(Dated { at: self.now(), value });
            });
        };
        ask_each_sparingly(&due, check).await;
        if due.iter().any(|(node, _)| node.is_control_plane) {
            self.look_for_restore().await;
        }
        !due.is_empty()
    }

    async fn newest_patch(&self, minor: &VersionRequest) -> Result<Option<Version>> {
        let mut nodes: Vec<_> = self.nodes().values().filter(|node| node.is_ready).cloned().collect();
        nodes.retain(|node| self.memory().facts.get(&node.name).is_none_or(|facts| !facts.is_unreachable()));
        // Control planes go first, so what they are offered counts.
        nodes.sort_by_key(|node| (node.is_marked, !node.is_control_plane));
        let mut failure = Problem::failed("no node can be asked");
        for node in nodes.iter().take(3) {
            match async { HostFacts::newest_patch(&self.agent(node)?, minor).await }.await {
                Ok(offered) => return Ok(offered),
                Err(problem) => failure = problem.during(&node.name),
            }
        }
        Err(failure.during(format!("looking for the newest patch of {minor}")))
    }

    /// Says whether any node was due.
    pub(crate) async fn check_offers(&self) -> bool {
        let (view, asked_for) = {
            let memory = self.memory();
            (memory.view.clone(), memory.offers_for.clone())
        };
        let Some(view) = view else { return false };
        let policy = view.policy.as_ref().and_then(|policy| policy.spec.clone().ok()).unwrap_or_default();
        let (every, is_wanted) = (self.settings.updates_every.0, || self.memory().offers_for == asked_for);
        let is_stale = {
            let memory = self.memory();
            memory.newest_patch.as_ref().is_none_or(|it| self.now().duration_since(it.at).abs() >= every)
                || memory.backoffs.get(UPDATES_UNKNOWN).is_some_and(|it| self.now() >= it.until)
        };
        if let Some(declared) = policy.kubernetes.as_ref().filter(|it| is_stale && !it.version.names_a_patch()) {
            let found = self.newest_patch(&declared.version).await;
            if is_wanted() {
                let mut memory = self.memory();
                // While nodes are on an earlier minor, a Rollout says what is wrong.
                let series = declared.version.series();
                let is_hidden =
                    memory.nodes.values().all(|node| node.version.is_none_or(|runs| runs.series() == series));
                let outcome = if is_hidden { found.clone().map(drop) } else { Ok(()) };
                memory.note(UPDATES_UNKNOWN, outcome, self.now(), every);
                let value = found.ok().flatten().or(memory.newest_patch.take().and_then(|before| before.value));
                memory.newest_patch = Some(Dated { at: self.now(), value });
                self.news.notify_one();
            }
        }
        let due = self.due(every, |node, facts| {
            let is_idle = facts.health().is_some_and(|health| !health.is_operating) && !node.is_marked;
            is_idle.then(|| facts.offers.as_ref().map(|offers| offers.at))
        });
        let cluster = self.cluster.remembering();
        let check = async |(node, round): &(Arc<NodeView>, u32)| {
            let value = offers(&cluster, self.agent(node), node, &policy).await;
            // An operation has come in between, so it is asked again.
            if is_wanted() && value.problem.as_ref().is_none_or(|it| it.code != nodeagent_proto::Code::Busy) {
                self.record(&node.name, *round, |facts| facts.offers = Some(Dated { at: self.now(), value }));
            }
        };
        for_each(&due, OFFERS_AT_ONCE, check).await;
        !due.is_empty()
    }
}
