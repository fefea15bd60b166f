//! What surrounds every job's own steps: try the probe, mark, cordon, wait for load balancers, drain, wait for volumes,
//! and afterwards verify and return.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use nodeagent_engine::{Action, PlanBuilder, on_heap};
use nodeagent_proto::{Plan, Problem, Result, Step, Version};

use super::{
    budget::Budget,
    draft::Draft,
    record::begins_turn,
    steps::{
        baseline::Baseline,
        daemon_pods::DaemonPods,
        node::{Cordon, Drain, Uncordon},
        operate::Operate,
        probe::Probe,
        refresh::Refresh,
        static_pods::StaticPods,
        token::{DeleteToken, MintToken},
        under_pods::{CheckPods, Mark, Unmark, running_static, unsuited},
        verify::Verify,
    },
    workloads,
};
use crate::{
    Agents, Cluster,
    cluster::{
        cordon, marks,
        nodes::{self, Summary},
    },
    daemonsets,
    drain::{self, Circumstances},
};

/// What a job's own steps do to the node's pods, in rising order. It decides what surrounds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    /// Nothing that runs is touched, so nothing is verified.
    None,
    /// A service restarts under running pods. The kubelet and the DaemonSets are verified.
    RestartsService,
    /// The pod network is at stake too, so a probe pod runs as well.
    TouchesNetwork,
    /// The kubelet is replaced under running pods, within the disruption budget. The pods are verified too.
    ReplacesKubelet,
    /// The node is drained first.
    Drains,
    /// They stop whatever the drain has left, as a reset or a reboot does.
    StopsPods,
}

/// How the node is to be afterwards.
pub enum Ending {
    /// Serving, with the kubelet that runs now.
    AsBefore,
    /// Serving, with a kubelet that has started afresh.
    At(Version),
    /// Serving for the first time, with the DaemonSets of a node like it.
    Joined {
        version: Version,
        model: Option<String>,
        sandbox_image: Option<String>,
    },
    /// With a new pod of this DaemonSet, at this revision.
    Rolled {
        daemonset: String,
        hash: String,
    },
    Gone,
}

/// A job's own steps, and what the envelope must know of them.
pub struct Steps {
    pub impact: Impact,
    pub ending: Ending,
    /// The kubelet's version once the undo steps have run. Without it, a failed job leaves the node as it is.
    pub version_if_undone: Option<Version>,
    /// The node's network may be broken, and the job may be its cure, so the probe need not pass beforehand.
    pub may_be_sick: bool,
    own: Plan,
    /// How many of them come before the cordon.
    while_serving: usize,
}

impl Steps {
    pub fn new(impact: Impact) -> Self {
        Self {
            impact,
            ending: Ending::AsBefore,
            version_if_undone: None,
            may_be_sick: false,
            own: Plan::new(""),
            while_serving: 0,
        }
    }

    pub fn none() -> Self {
        Self::new(Impact::None)
    }

    pub fn then<A: Action>(&mut self, action: A) -> &mut Self {
        self.own.then(action);
        self
    }

    /// Adds one host operation.
    pub fn operate(&mut self, operate: Operate) -> &mut Self {
        let id = operate.name.clone();
        self.own.then(operate).steps.last_mut().into_iter().for_each(|step| step.id.clone_from(&id));
        self
    }

    /// The same, among the steps that come before the cordon.
    pub fn operate_while_serving(&mut self, operate: Operate) {
        self.operate(operate);
        self.own.steps[self.while_serving..].rotate_right(1);
        self.while_serving += 1;
    }

    /// Adds a host operation as the last undo step, unless there is no `step` for it to undo.
    pub fn undo_last(&mut self, step: Option<&str>, operate: Operate) {
        let (Some(step), id) = (step, format!("undo:{}", operate.name)) else { return };
        self.own.undo(step, operate).undo.last_mut().into_iter().for_each(|step| step.id.clone_from(&id));
    }

    /// The same, as the first.
    pub fn undo_first(&mut self, step: Option<&str>, operate: Operate) {
        self.undo_last(step, operate);
        self.own.undo.rotate_right(usize::from(step.is_some()));
    }

    /// Adds an undo step, which runs after a failure if the step named `step` began.
    pub fn undo<A: Action>(&mut self, step: &str, action: A) -> &mut Self {
        self.own.undo(step, action);
        self
    }

    /// Makes a bootstrap token, which is deleted again however the job ends.
    pub fn mint_token(&mut self) -> &mut Self {
        self.then(MintToken {}).undo(MintToken::NAME, DeleteToken {})
    }

    /// The steps so far run while the node serves, and those that follow once it is drained.
    pub fn then_drain(&mut self) -> &mut Self {
        self.while_serving = self.own.steps.len();
        self
    }
}

/// Names and addresses of a few nodes whose agents could reach a probe pod. One that hangs is not waited for, or it
/// would cost every node of a rollout a timeout.
async fn witnesses(cluster: &Cluster, agents: &Agents) -> Result<Vec<(String, Option<String>)>> {
    let answers = |other: Summary| async move {
        let status = agents.client(&other.name, other.address.as_deref()).ok()?.status().await.ok()?;
        status.runtime.is_some_and(|runtime| runtime.network_ready).then_some((other.name, other.address))
    };
    let asked: FuturesUnordered<_> =
        nodes::some_ready(cluster, "kubernetes.io/os=linux").await?.into_iter().map(answers).collect();
    let mut answered = asked.filter_map(std::future::ready);
    // Two, since one of them may be the node itself.
    let mut found: Vec<_> = answered.by_ref().take(2).collect().await;
    found.extend(answered.take_until(tokio::time::sleep(Duration::from_millis(500))).collect::<Vec<_>>().await);
    found.sort();
    Ok(found)
}

async fn plan_probe(draft: &mut Draft, ending: &Ending) -> Result<Option<Probe>> {
    if draft.options.no_probe {
        draft.plan().warnings.push("No probe pod runs, so the pod network is not verified".into());
        return Ok(None);
    }
    let mut from = draft.cluster.recently("witnesses", witnesses(&draft.cluster, &draft.agents)).await?;
    from.retain(|(other, _)| *other != draft.name);
    from.truncate(3);
    if from.is_empty() {
        draft
            .plan()
            .warnings
            .push("No other node's agent answers, so the probe pod is reached only from its own node".into());
        from.push((draft.name.clone(), draft.record.before.address.clone()));
    }
    let host = draft.host().await?;
    let image = match ending {
        Ending::Joined { sandbox_image, .. } => sandbox_image.clone(),
        _ => host.runtime.as_ref().and_then(|runtime| runtime.sandbox_image.clone()),
    };
    let no_image = || match host.runtime {
        Some(_) => {
            Problem::blocked("the runtime does not name its sandbox image, which the probe pod needs", "add --no-probe")
        }
        None => Problem::blocked(
            "the runtime does not answer, and the probe pod needs its sandbox image",
            "try again if the node is only busy, or add --no-probe",
        ),
    };
    let Some(image) = draft.plan().require(image.ok_or_else(no_image)) else { return Ok(None) };
    let probe = Probe { image, from };
    let trial = if host.system.is_windows() { "probe on Windows" } else { "probe" };
    let admission = draft.cluster.recently(trial, probe.preview(&draft.cluster, &draft.name, &host)).await;
    draft.plan().require(admission);
    Ok(Some(probe))
}

async fn plan_verify(draft: &mut Draft, ending: &Ending, impact: Impact) -> Result<Verify> {
    let (version, like) = match ending {
        Ending::At(version) => (*version, Some(&draft.name)),
        Ending::Joined { version, model, .. } => (*version, model.as_ref()),
        _ => (draft.running_version()?, Some(&draft.name)),
    };
    let pods = match like {
        Some(node) if *node == draft.name => draft.pods().await?,
        Some(node) => nodes::pods(&draft.cluster, node).await?,
        None => Vec::new(),
    };
    let mut daemon_pods = DaemonPods::among(&pods);
    daemon_pods.only_if_placed = matches!(ending, Ending::Joined { .. });
    let mut static_pods = StaticPods::among(if daemon_pods.only_if_placed { &[] } else { &pods });
    // A failed attempt has taken these down, but they ran before it.
    let earlier = draft
        .earlier
        .as_ref()
        .and_then(|earlier| earlier.step::<Verify>().or(earlier.step::<Refresh>().map(|refresh| refresh.verify)));
    if let Some(earlier) = earlier {
        daemon_pods.add(earlier.daemon_pods);
        static_pods.add(earlier.static_pods);
    }
    let probe = if impact >= Impact::TouchesNetwork { plan_probe(draft, ending).await? } else { None };
    Ok(Verify { version, daemon_pods, static_pods, probe, seconds: draft.options.verify_seconds })
}

async fn plan_drain(draft: &mut Draft, stops_pods: bool) -> Result<(Cordon, Drain)> {
    let pods = draft.pods().await?;
    let Draft { cluster, node, options, context, record, .. } = draft;
    let is_mid_rollout = context.rollout.as_ref().is_some_and(|rollout| rollout.is_under_way);
    let circumstances = Circumstances { stops_pods, is_mid_rollout };
    let leaving =
        drain::preview_of(cluster, (node, pods.clone()), &options.drain, circumstances, &mut record.plan).await?;
    if leaving > 0 && !record.before.ready && options.drain.skip_wait_for_delete_seconds == 0 {
        record.plan.warnings.push("The node is NotReady, so its pods may never be confirmed gone; --skip-wait-for-delete-timeout bounds that wait".into());
    }
    if record.before.cordoned && !cordon::is_owned_by(node, &record.id) {
        record.plan.notes.push("The node was cordoned by someone else, and stays so".into());
    }
    if context.rollout.is_none() {
        record.plan.require(Budget::check_has_room(cluster, node).await);
    } else if is_mid_rollout && context.rollout.as_ref().is_some_and(|rollout| !rollout.is_ahead_of_its_turn) {
        record.facts.workloads = workloads::of(cluster, &pods).await?;
    }
    let balancer_seconds = match context.balancer_seconds {
        Some(seconds) => seconds.min(7 * 24 * 3600),
        None => marks::balancer_seconds(cluster).await,
    };
    Ok((Cordon { balancer_seconds }, Drain { options: options.drain.clone(), stops_pods }))
}

/// The verification, and any DaemonSet pods that are replaced before the cordon is lifted.
async fn plan_ending(draft: &mut Draft, ending: Ending, verify: &Verify, is_drained: bool) -> Result<()> {
    let refresh = Refresh {
        daemonsets: Vec::new(),
        previewed: None,
        eviction: draft.options.drain.clone(),
        verify: verify.clone(),
        is_beside_other_work: true,
    };
    let plan = &mut draft.record.plan;
    if let Ending::Rolled { daemonset, hash } = ending {
        plan.then(Refresh {
            daemonsets: vec![daemonset],
            previewed: Some(hash),
            is_beside_other_work: false,
            ..refresh
        });
        return Ok(());
    }
    plan.then(verify.clone());
    if is_drained && draft.refresh_daemonsets {
        match daemonsets::plan_refresh(&draft.cluster, &draft.node, plan).await? {
            none if none.is_empty() => plan.notes.push("No OnDelete DaemonSet has an outdated pod".into()),
            daemonsets => drop(plan.then(Refresh { daemonsets, ..refresh })),
        }
    }
    Ok(())
}

/// Puts the job's own steps into the draft's plan, with all that surrounds them.
pub(super) async fn wrap(draft: &mut Draft, steps: Steps) -> Result<()> {
    let Steps { impact, ending, version_if_undone, may_be_sick, mut own, while_serving } = steps;
    let (is_leaving, is_joining) = (matches!(ending, Ending::Gone), matches!(ending, Ending::Joined { .. }));
    let impact = match impact {
        // Whatever else it does, a job that finds the node out of service proves it well before it returns it.
        _ if draft.holds_node => impact.max(Impact::TouchesNetwork),
        Impact::RestartsService if !draft.record.before.ready => Impact::None,
        impact => impact,
    };
    let drain = if impact >= Impact::Drains {
        Some(on_heap(|| plan_drain(draft, impact == Impact::StopsPods)).await?)
    } else {
        None
    };
    let verify = if impact > Impact::None && !is_leaving {
        Some(on_heap(|| plan_verify(draft, &ending, impact)).await?)
    } else {
        None
    };
    let starts_kubelet = matches!(ending, Ending::At(_)) && impact > Impact::None && !own.steps.is_empty();
    // A node that is out of service must still be brought back.
    if starts_kubelet && draft.record.before.ready && !draft.holds_node {
        let pods = draft.pods().await?;
        let remedy = "put the label back, or change or remove that static pod's manifest";
        let refusal = unsuited(&draft.node, running_static(&pods)).map(|why| Problem::blocked(why, remedy));
        draft.record.plan.blockers.extend(refusal);
    }
    let (is_drained, keeps_pods) = (drain.is_some(), impact == Impact::ReplacesKubelet);
    if keeps_pods && draft.context.rollout.is_none() {
        draft.record.plan.require(Budget::check_has_room(&draft.cluster, &draft.node).await);
    }
    // An earlier job's cordon is lifted as any other.
    let only_unmarks = keeps_pods && !marks::is_hidden(&draft.node);
    let is_known_well = draft.record.before.ready && draft.earlier.is_none() && !may_be_sick;
    let running = draft.record.before.kubelet_version.filter(|_| is_known_well);
    let has_work = !own.steps.is_empty() || matches!(ending, Ending::Rolled { .. });
    let shielded = draft.earlier.as_ref().and_then(|earlier| earlier.facts.shielded_machine.clone());
    draft.record.facts.shielded_machine = draft.record.facts.shielded_machine.take().or(shielded);
    draft.record.facts.has_token |= own.step(MintToken::NAME).is_some();

    let (plan, mut drained) = (&mut draft.record.plan, own.steps.split_off(while_serving));
    if let Some(baseline) =
        verify.as_ref().filter(|_| has_work).and_then(|verify| Baseline::of(verify, running, is_drained))
    {
        plan.then(baseline);
    }
    let first_change =
        own.steps.iter().find(|step| step.effect > nodeagent_proto::Effect::None).map(|step| step.id.clone());
    let first_touch = drained.first().map(|step| step.id.clone());
    plan.steps.append(&mut own.steps);
    if let Some((cordon, drain)) = drain {
        // Each of them drains again if the node has been put back to work since.
        let again = drain.deadline().as_secs() + cordon.balancer_seconds;
        drained.iter_mut().chain(&mut own.undo).for_each(|step: &mut Step| step.deadline_seconds += again);
        plan.then(cordon).then(drain);
    } else if keeps_pods {
        let again = draft.options.drain.limit().as_secs();
        drained.iter_mut().for_each(|step| step.deadline_seconds += again);
        plan.then(Mark {});
    }
    plan.steps.append(&mut drained);
    if let Some(verify) = &verify {
        plan_ending(draft, ending, verify, is_drained).await?;
    }
    let (plan, facts) = (&mut draft.record.plan, &draft.record.facts);
    if keeps_pods {
        plan.then(CheckPods { seconds: draft.options.verify_seconds });
    }
    if only_unmarks {
        plan.then(Unmark {});
    } else if !is_leaving && (is_drained || keeps_pods || is_joining || draft.earlier.is_some()) {
        plan.then(Uncordon {});
    }
    if facts.has_token && !plan.steps.is_empty() {
        plan.then(DeleteToken {});
    }
    plan.undo.append(&mut own.undo);
    // With nothing to put back, a node that fails is not verified as it was.
    if let (Some(version), Some(verify), Some(first_touch), false) =
        (version_if_undone, verify, first_touch, plan.undo.is_empty())
    {
        // After an earlier failure the node is out of service from the start, and any undo must end that.
        let early = first_change.filter(|_| facts.follows_failure);
        plan.undo(early.as_ref().unwrap_or(&first_touch), Verify { version, ..verify });
        let turn = plan.steps.iter().map(|step| step.id.clone()).find(|step| begins_turn(step));
        let since = early.or(turn).unwrap_or(first_touch);
        if only_unmarks {
            plan.undo(&since, Unmark {});
        } else if plan.step(Uncordon::NAME).is_some() {
            plan.undo(&since, Uncordon {});
        }
    }
    Ok(())
}
