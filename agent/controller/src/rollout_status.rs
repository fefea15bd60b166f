//! A Rollout's status, from the engine's record of it, the last attempt, and what holds it. Pure.

use jiff::Timestamp;
use nodeagent_fleet::rollout::{self as engine, NodePhase, Planned, Target};
use nodeagent_proto::Problem;

use crate::{
    resources::{
        Counts, NodeProblem, Phase, PlanSummary, READY, RECONCILING, RolloutStatus, STALLED, SUPERSEDED, State, Why,
        brief, explain, why,
    },
    view::{Attempt, Preview, Seen, Verdict},
};

const LISTED: usize = 10;

fn counts(rollout: &engine::Rollout) -> Counts {
    let at = |wanted: NodePhase| rollout.count(|stage| stage == wanted);
    Counts {
        total: rollout.targets.len(),
        done: at(NodePhase::Done),
        skipped: at(NodePhase::Skipped),
        active: rollout.count(NodePhase::is_busy),
        waiting: at(NodePhase::Waiting),
        deferred: at(NodePhase::Deferred) + at(NodePhase::Down),
        failed: rollout.count(NodePhase::is_failure),
    }
}

fn problems(rollout: &engine::Rollout, is_listed: impl Fn(NodePhase) -> bool) -> Vec<NodeProblem> {
    let of =
        |target: &Target| Some(NodeProblem { node: target.name.clone(), message: explain(target.problem.as_ref()?) });
    rollout.targets.iter().filter(|target| is_listed(target.stage)).filter_map(of).take(LISTED).collect()
}

pub fn summarise(planned: &Planned) -> Preview {
    let waiting = || planned.rollout.targets.iter().filter(|target| target.stage == NodePhase::Waiting);
    let plans = || waiting().filter_map(|target| Some((target, planned.plans.get(&target.name)?)));
    let having =
        |steps: &[&str]| plans().filter(|(_, plan)| steps.iter().any(|step| plan.step(step).is_some())).count();
    let of_nodes = plans().flat_map(|(target, plan)| plan.blockers.iter().map(|it| it.clone().during(&target.name)));
    let mut path = Vec::<(String, &Target, usize)>::new();
    for target in waiting() {
        let kind = target.work.split(' ').filter(|word| word.trim_end_matches(':') != target.name).collect::<String>();
        match path.iter_mut().find(|(known, ..)| *known == kind) {
            Some((.., others)) => *others += 1,
            None => path.push((kind, target, 0)),
        }
    }
    let line = |(_, first, others): &(String, &Target, usize)| {
        brief(&if *others == 0 { first.work.clone() } else { format!("{} (and {others} more like it)", first.work) })
    };
    let may_reboot = planned.rollout.header.work.kind.may_reboot();
    Preview {
        plan: PlanSummary {
            digest: planned.digest(),
            path: path.iter().take(LISTED).map(line).collect(),
            drains: having(&[nodeagent_fleet::job::DRAIN]) + waiting().map(|target| target.later_stops).sum::<usize>(),
            reboots: if may_reboot { having(&["reboot", "activate"]) } else { 0 },
            blockers: planned
                .whole
                .blockers
                .iter()
                .cloned()
                .chain(of_nodes)
                .take(LISTED)
                .map(|it| explain(&it))
                .collect(),
        },
        counts: counts(&planned.rollout),
        deferred: problems(&planned.rollout, NodePhase::is_due),
        due: planned.rollout.targets.iter().filter(|it| it.stage.is_due()).map(|it| it.name.clone()).collect(),
    }
}

/// Whether only a person may have it go on.
pub fn has_failed(stored: &engine::Rollout) -> bool {
    let has_stopped = stored.header.phase == engine::Phase::Stopped || stored.is_halted();
    has_stopped && stored.count(NodePhase::is_failure) > 0 && !stored.header.is_retry_due
}

fn deferral(status: &RolloutStatus, stopped_by: Option<&Problem>) -> Why {
    let first = status.deferred.first().map(|it| format!("{}: {}", it.node, it.message));
    why("Deferred", format!("it is tried again later: {}", first.or(stopped_by.map(explain)).unwrap_or_default()))
}

/// What the engine's record settles by itself.
fn settled(seen: &Seen, stored: &engine::Rollout, status: &RolloutStatus) -> Option<(Phase, Why)> {
    let (header, Counts { done, total, skipped, active, .. }) = (&stored.header, status.counts);
    let (by, progress) =
        (header.steered_by.as_deref().unwrap_or_default(), format!("{done} of {} done", total - skipped));
    let first = status.failures.first().map(|it| format!("{}: {}", it.node, it.message)).unwrap_or_default();
    Some(match header.phase {
        engine::Phase::Succeeded => (Phase::Succeeded, why("Succeeded", format!("{}: {progress}", header.title()))),
        _ if active > 0 => (Phase::Running, why("Progressing", format!("{}: {progress}", header.title()))),
        engine::Phase::Aborted if seen.is_superseded() && !seen.is_superseded_with(status.counts.failed) => (
            Phase::Aborted,
            why("NodeFailed", format!("{first:.900}; that was after the policy had ended this Rollout")),
        ),
        engine::Phase::Aborted => aborted(seen, &format!("aborted by {by}, with {progress}")),
        _ if has_failed(stored) => {
            let next = format!("`nodeagent rollouts resume {}` tries again", header.id);
            (Phase::Failed, why("NodeFailed", format!("{first:.900}; {next}")))
        }
        engine::Phase::Paused => (Phase::Paused, why("Paused", format!("paused by {by}, with {progress}"))),
        _ => return None,
    })
}

fn aborted(seen: &Seen, how: &str) -> (Phase, Why) {
    (Phase::Aborted, seen.resource.annotation(SUPERSEDED).map_or(why("Aborted", how), |cause| why("Superseded", cause)))
}

pub struct Circumstances<'a> {
    /// Only one that went by the present spec and record.
    pub attempt: Option<&'a Attempt>,
    pub hold: Option<Why>,
    pub is_driven: bool,
    pub is_restored: bool,
}

/// `None` where it stays as an earlier leader left it, until it has been planned again.
fn phase(seen: &Seen, status: &RolloutStatus, around: &Circumstances<'_>) -> Option<(Phase, Why)> {
    let spec = match &seen.resource.spec {
        Ok(spec) => spec,
        Err(problem) => return Some((Phase::Blocked, why("Invalid", explain(problem)))),
    };
    match &seen.stored {
        _ if around.is_restored => {
            return Some((Phase::Aborted, why("Restored", "etcd has been restored since it was made")));
        }
        // Its nodes in flight cannot be taken over.
        Some(_)
            if status.counts.active > 0
                && !around.is_driven
                && matches!(around.attempt, Some(Attempt { verdict: Verdict::Blocked(_), .. })) => {}
        Some(stored) if let Some(settled) = settled(seen, stored, status) => return Some(settled),
        Some(_) => {}
        None if spec.state == State::Abort => return Some(aborted(seen, "aborted before it began")),
        None if status.id.is_some() => return Some(aborted(seen, "its record in nodeagent-system has been deleted")),
        None if spec.state == State::Pause => return Some((Phase::Paused, why("Paused", "paused before it began"))),
        None => {}
    }
    let digest = status.plan.as_ref().map_or("", |plan| &plan.digest);
    let stopped = seen.stored.as_ref().filter(|stored| stored.header.phase == engine::Phase::Stopped);
    Some(match (around.attempt.map(|attempt| &attempt.verdict), &around.hold) {
        _ if around.is_driven => (Phase::Running, why("Progressing", "it is between two nodes")),
        (Some(Verdict::NothingToDo), _) => (Phase::Succeeded, why("Succeeded", "no node had anything to do")),
        (Some(Verdict::Blocked(problem)), _) => (Phase::Blocked, why("Blocked", explain(problem))),
        (Some(Verdict::Deferred), _) => (Phase::Deferred, deferral(status, None)),
        (Some(Verdict::Unapproved), _) => (
            Phase::AwaitingApproval,
            why("PlanChanged", format!("the plan is now {digest}, which is not spec.approvedPlan")),
        ),
        (Some(Verdict::Planned), _) if spec.state == State::Plan && seen.stored.is_none() => (
            Phase::AwaitingApproval,
            why("AwaitingApproval", format!("to go ahead, set spec.state: Run and spec.approvedPlan: \"{digest}\"")),
        ),
        (None, _) if matches!(status.phase, Phase::Blocked | Phase::Deferred | Phase::AwaitingApproval) => return None,
        (Some(Verdict::Driven) | None, _) if let Some(stopped) = stopped => {
            (Phase::Deferred, deferral(status, stopped.header.problem.as_ref()))
        }
        (_, Some(hold)) => (Phase::Waiting, hold.clone()),
        (Some(Verdict::Gated(objection)), _) => (Phase::Waiting, why("GateClosed", objection)),
        (Some(Verdict::Delayed(problem)), _) => (Phase::Waiting, why("Retrying", explain(problem))),
        _ if status.plan.is_none() => (Phase::Pending, why("Pending", "it has yet to be planned")),
        _ => (Phase::Waiting, why("Queued", "it waits for its turn")),
    })
}

pub fn status(seen: &Seen, around: &Circumstances<'_>, now: Timestamp) -> RolloutStatus {
    let (mut status, generation) = (seen.resource.status.clone(), seen.resource.metadata.generation);
    if let Some(stored) = &seen.stored {
        let busy = stored.targets.iter().filter(|target| target.stage.is_busy());
        status.active = busy.take(LISTED).map(|target| target.name.clone()).collect();
        (status.id, status.counts) = (Some(stored.header.id.clone()), counts(stored));
        (status.deferred, status.failures) =
            (problems(stored, NodePhase::is_due), problems(stored, NodePhase::is_failure));
    }
    if let Some((attempt, preview)) = around.attempt.and_then(|attempt| Some((attempt, attempt.preview.as_ref()?))) {
        // Once it has begun, the plan that it began with stands.
        let first = status.plan.take().filter(|_| seen.resource.status.id.is_some());
        status.plan =
            Some(PlanSummary { blockers: preview.plan.blockers.clone(), ..first.unwrap_or(preview.plan.clone()) });
        if seen.stored.is_none() || matches!(attempt.verdict, Verdict::Deferred) {
            (status.counts, status.deferred) = (preview.counts, preview.deferred.clone());
        }
    }
    let Some((phase, why)) = phase(seen, &status, around) else { return seen.resource.status.clone() };
    let is_stalled = matches!(phase, Phase::Failed | Phase::Blocked)
        || (phase == Phase::Aborted && !seen.is_superseded_with(status.counts.failed));
    let all = [
        (READY, phase == Phase::Succeeded, &why),
        (RECONCILING, !is_stalled && !phase.is_final(), &why),
        (STALLED, is_stalled, &why),
    ];
    RolloutStatus {
        conditions: status.conditions.then(all, generation, now),
        observed_generation: generation,
        phase,
        ..status
    }
}
