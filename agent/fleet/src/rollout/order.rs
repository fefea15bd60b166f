//! The order of a rollout's nodes, and whether its limits let it get to the end.

use std::collections::HashSet;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_proto::{Plan, Problem, Result};

use super::{
    Canary, NodePhase, Rollout, Target,
    node_cache::{NodeStates, state_of},
    scheduler, window,
};

fn is_down(target: &Target, seen: &NodeStates) -> bool {
    seen.get(&target.name).is_some_and(|node| !node.ready || node.cordoned)
}

/// One that is done still counts, so that a resumed rollout does not try a second canary.
fn choose_canaries(targets: &mut [Target], canary: Option<&Canary>, seen: &NodeStates) -> Result<()> {
    let mut workers: Vec<_> =
        targets.iter_mut().filter(|target| !target.control_plane && !target.is_left_out()).collect();
    // A node that takes no pods would prove little.
    workers.sort_by_key(|target| {
        (target.is_for_later, target.was_deferred && target.stage.is_due(), !target.canary, is_down(target, seen))
    });
    let total = workers.len();
    for (at, target) in workers.iter_mut().enumerate() {
        target.canary = match canary {
            None => false,
            Some(Canary::First(amount)) => at < amount.of(total),
            Some(Canary::Named(names)) => names.contains(&target.name),
        };
    }
    let Some(Canary::Named(names)) = canary else { return Ok(()) };
    // Those that must stop on the way need one too.
    if !workers.iter().any(|target| target.canary && !target.is_for_later) {
        workers.iter_mut().take(1).filter(|target| !target.is_for_later).for_each(|target| target.canary = true);
    }
    names.iter().find(|name| !workers.iter().any(|target| target.name == **name)).map_or(Ok(()), |name| {
        Err(Problem::blocked(
            format!("the canary {name} is not a selected worker with something to do"),
            "name another, or give --canary a count",
        ))
    })
}

/// Goes through the rollout in thought, with every job a success. A cordon that is not ours outlasts its job.
fn check_has_room(rollout: &Rollout, seen: &NodeStates, ours: impl Fn(&str) -> bool) -> Result<()> {
    let (mut targets, mut seen, header) = (rollout.targets.clone(), seen.clone(), &rollout.header);
    let finish = |target: &mut Target, seen: &mut NodeStates| {
        target.stage = NodePhase::Done;
        if let Some(node) = seen.get_mut(&target.name) {
            (node.ready, node.is_out, node.cordoned) = (true, false, node.cordoned && !ours(&target.name));
        }
    };
    targets.iter_mut().filter(|target| target.stage.is_busy()).for_each(|target| finish(target, &mut seen));
    // A node that is done only ever makes room, so the order among those that could go does not matter.
    loop {
        let due = scheduler::each_alone(&targets, &seen, &header.pace, header.work.kind.drains())
            .map_err(|why| Problem::blocked(why, "bring those back, leave them out, or raise the limit"))?;
        if due.is_empty() {
            return Ok(());
        }
        due.into_iter().for_each(|at| finish(&mut targets[at], &mut seen));
    }
}

fn describe_pace(rollout: &Rollout, checks: &[String], whole: &mut Plan) {
    let (pace, is_due) = (&rollout.header.pace, |target: &&Target| target.stage == NodePhase::Waiting);
    let due = || rollout.targets.iter().filter(is_due);
    if let Some(target) = due().find(|target| target.control_plane) {
        let when = if target.goes_last { "last" } else { "first" };
        whole.notes.push(format!("Control planes go {when}, one at a time, and a failure of one stops the rollout"));
    }
    if rollout.header.path.next().is_some() {
        whole.notes.push("A worker stops on the way only where it would fall over three minors behind. All nodes are checked now, and again at each stop".into());
    }
    if due().any(|target| target.canary) {
        whole
            .notes
            .push("Canaries go one at a time, before all other workers, and a failure of one stops the rollout".into());
    }
    if due().any(|target| !target.control_plane) {
        let groups: String =
            pace.max_per.iter().map(|limit| format!(", {} for each {}", limit.most, limit.label)).collect();
        let failures = if pace.max_failures == 0 {
            "the first failure".into()
        } else {
            format!("failure number {}", pace.max_failures + 1)
        };
        whole.notes.push(format!(
            "At most {} of {} workers at a time{groups}; it stops at {failures}",
            pace.max_unavailable.of(rollout.workers()).min(rollout.workers()),
            rollout.workers()
        ));
    }
    let workloads = rollout.header.work.kind.drains().then(|| "its evicted workloads are available again".to_owned());
    let conditions: Vec<_> = workloads.into_iter().chain(checks.iter().cloned()).collect();
    if !conditions.is_empty() {
        whole.notes.push(format!("After each node, within {} s: {}", pace.gate_seconds, conditions.join("; ")));
    }
    if let Some(seconds @ 1..) = pace.balancer_seconds {
        whole.notes.push(format!("Load balancers get {seconds} s before each drain; --lb-wait changes that"));
    }
    for freeze in pace.freezes.iter().filter(|freeze| freeze.until > Timestamp::now()) {
        whole.notes.push(format!("From {}, {freeze}", freeze.from.strftime("%a %Y-%m-%d %H:%M UTC")));
    }
    if !pace.windows.is_empty() {
        let windows: Vec<_> = pace.windows.iter().map(ToString::to_string).collect();
        let state = window::closed(&pace.windows, Timestamp::now()).unwrap_or("it is open now".into());
        whole.notes.push(format!("Nodes start only within {}; {state}", windows.join(" or ")));
        if rollout.header.selector.is_some() {
            whole.notes.push("Each time that it opens, the nodes are chosen and planned again".into());
        }
    }
}

pub fn arrange(rollout: &mut Rollout, nodes: &[Node], checks: &[String], whole: &mut Plan) {
    let pace = &rollout.header.pace;
    let seen: NodeStates = nodes.iter().map(|node| state_of(node, pace)).collect();
    whole.require(choose_canaries(&mut rollout.targets, pace.canary.as_ref(), &seen));
    // A stored rollout keeps its order: a crash between two shards must not lose a node or double one.
    if rollout.header.epoch == 0 {
        rollout.targets.sort_by_key(|target| (target.is_left_out(), target.rank(), !is_down(target, &seen)));
    }
    for label in pace.max_per.iter().map(|limit| &limit.label) {
        if !rollout
            .targets
            .iter()
            .any(|target| seen.get(&target.name).is_some_and(|node| node.labels.contains_key(label)))
        {
            whole
                .blockers
                .push(Problem::blocked(format!("no selected node has the label {label}"), "correct --max-per"));
        }
    }
    let cordoned_by_us =
        nodes.iter().filter(|node| node.annotations().contains_key(crate::cluster::marks::CORDON_OWNER));
    let ours: HashSet<_> = cordoned_by_us.map(ResourceExt::name_any).collect();
    whole.require(check_has_room(rollout, &seen, |name| ours.contains(name)));
    describe_pace(rollout, checks, whole);
}
