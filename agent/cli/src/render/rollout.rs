//! Rollouts, before, while and after they run.

use std::collections::HashMap;

use console::truncate_str;
use jiff::SignedDuration;
use nodeagent_fleet::rollout::{NodePhase, Phase, Planned, Rollout, RolloutMeta, Target};
use nodeagent_proto::Problem;

use super::{
    plan::{self, remarks},
    rough, since, table,
    text::{hanging, remark},
};

/// For more nodes than this, their own notes would bury the warnings.
const FEW: usize = 5;

fn seconds(count: f64) -> String {
    rough(SignedDuration::try_from_secs_f64(count).unwrap_or_default())
}

fn role(target: &Target) -> &'static str {
    match (target.control_plane, target.canary) {
        (true, _) => "control plane",
        (_, true) => "canary",
        _ => "worker",
    }
}

/// What several nodes have to say alike is said once.
fn remarks_of_nodes(planned: &Planned) -> Vec<String> {
    let (mut order, mut nodes) = (Vec::new(), HashMap::<_, Vec<&str>>::new());
    for target in planned.rollout.targets.iter().filter(|target| target.stage == NodePhase::Waiting) {
        for said in planned.plans.get(&target.name).map(remarks).unwrap_or_default() {
            order.extend((!nodes.contains_key(&said)).then(|| said.clone()));
            nodes.entry(said).or_default().push(&target.name);
        }
    }
    let all = order.len();
    if planned.rollout.count(|stage| stage == NodePhase::Waiting) > FEW {
        order.retain(|said| said.0 != "note" || nodes[said].len() > 1);
    }
    let left_out = (order.len() < all)
        .then(|| remark("note", "What concerns single nodes, such as the pods that move, is in -o json"));
    order.sort_by_key(|(label, _)| ["note", "warning", "blocker"].iter().position(|known| known == label));
    let line = |said: &(&'static str, String)| {
        let who = match &nodes[said][..] {
            [first, second, rest @ ..] if rest.len() > 3 => format!("{first}, {second} and {} more", rest.len()),
            few => few.join(", "),
        };
        remark(said.0, &format!("{who}: {}", said.1))
    };
    left_out.into_iter().chain(order.iter().map(line)).collect()
}

pub fn preview(planned: &Planned) -> String {
    let Rollout { header, targets } = &planned.rollout;
    let mut due = 0;
    let mut row = |target: &Target| {
        due += usize::from(target.stage == NodePhase::Waiting);
        let place = match target.stage {
            NodePhase::Waiting => format!("{due}."),
            stage if stage.is_busy() => "now".into(),
            NodePhase::Done => "done".into(),
            _ => "-".into(),
        };
        vec![format!("{place:>5}"), target.name.clone(), role(target).into(), target.work.clone()]
    };
    let heading = if planned.is_resumed() { format!("Unfinished rollout {}", header.id) } else { "Plan".into() };
    let mut lines = vec![
        format!("{heading}: {}", planned.whole.title),
        table(&["", "NODE", "ROLE", "WORK"], targets.iter().map(&mut row)),
    ];
    // One node of each kind stands for the rest.
    let mut shown = Vec::new();
    for target in targets.iter().filter(|target| target.stage == NodePhase::Waiting) {
        let Some(plan) = planned.plans.get(&target.name).filter(|plan| !plan.steps.is_empty()) else { continue };
        let kind = (
            target.control_plane,
            plan.facts.get("strategy"),
            ["drain", "patch", "configure", "replace"].map(|id| plan.step(id).is_some()),
        );
        if !shown.contains(&kind) {
            shown.push(kind);
            lines.push(format!("Steps for {}, and for those like it:", target.name));
            lines.extend(plan::steps(plan, &Default::default()));
        }
    }
    lines.extend(
        remarks(&planned.whole)
            .iter()
            .filter(|(label, _)| *label != "blocker")
            .map(|(label, text)| remark(label, text)),
    );
    lines.extend(remarks_of_nodes(planned));
    lines.extend(
        remarks(&planned.whole)
            .iter()
            .filter(|(label, _)| *label == "blocker")
            .map(|(label, text)| remark(label, text)),
    );
    lines.extend((!planned.has_work()).then(|| "Nothing to do.".into()));
    lines.join("\n")
}

pub fn progress(rollout: &Rollout) -> String {
    let stages = [
        NodePhase::Skipped,
        NodePhase::Down,
        NodePhase::Deferred,
        NodePhase::Refused,
        NodePhase::RolledBack,
        NodePhase::Failed,
    ];
    let others =
        stages.map(|stage| (rollout.count(|found| found == stage), stage)).into_iter().filter(|(count, _)| *count > 0);
    let others: String = others.map(|(count, stage)| format!(", {count} {stage}")).collect();
    let (done, due) = (
        rollout.count(|stage| stage == NodePhase::Done),
        rollout.targets.iter().filter(|it| it.stage != NodePhase::Skipped && !it.is_for_later).count(),
    );
    let on_the_way = rollout.header.path.next().map(|stop| format!(" on the way to {stop}")).unwrap_or_default();
    format!("{done} of {due} done{on_the_way}{others}")
}

/// Its state on one line, with the time left once that can be told.
pub fn headline(rollout: &Rollout) -> String {
    let RolloutMeta { id, phase, created, updated, waits_for, .. } = &rollout.header;
    let time = match rollout.seconds_left() {
        _ if *phase == Phase::Interrupted => {
            format!("; its driver is gone, and `nodeagent rollouts resume {id}` goes on")
        }
        _ if waits_for.is_some() && *phase == Phase::Running => {
            format!("; it waits: {}", waits_for.as_deref().unwrap_or_default())
        }
        _ if !phase.is_active() => format!(", in {}", rough(updated.duration_since(*created))),
        Some(left) => format!(", about {} left", seconds(left)),
        None => ", time left not known yet".into(),
    };
    format!("Rollout {id} {}{phase}: {}{time}", if phase.is_active() { "is " } else { "" }, progress(rollout))
}

pub fn nodes<'a>(targets: impl Iterator<Item = &'a Target>) -> String {
    let row = |target: &Target| {
        let problem = target
            .problem
            .as_ref()
            .map(|problem| truncate_str(&problem.detail.replace('\n', " "), 80, "…").into_owned());
        let what = target.step.clone().or(problem).unwrap_or(target.work.clone());
        vec![
            target.name.clone(),
            role(target).into(),
            target.stage.to_string(),
            target.seconds().map(seconds).unwrap_or_default(),
            what,
        ]
    };
    table(&["NODE", "ROLE", "STATE", "TIME", ""], targets.map(row))
}

/// With the problems that `said` does not already hold in full.
pub fn report(rollout: &Rollout, said: Option<&Problem>) -> String {
    let header = &rollout.header;
    let mut lines = vec![nodes(rollout.targets.iter()), String::new()];
    let of_nodes = rollout.targets.iter().filter_map(|target| Some(target.problem.clone()?.during(&target.name)));
    let is_said =
        |problem: &Problem, said: Option<&Problem>| said.is_some_and(|said| said.detail.starts_with(&problem.detail));
    let problems = of_nodes.filter(|problem| !is_said(problem, header.problem.as_ref())).chain(header.problem.clone());
    lines.extend(problems.filter(|problem| !is_said(problem, said)).map(|problem| {
        let state = problem.state.as_ref().map(|state| format!("\n({state})")).unwrap_or_default();
        format!("Problem: {}", hanging(&format!("{problem}{state}"), 9))
    }));
    let cordoned: Vec<_> =
        rollout.targets.iter().filter(|target| target.left_cordoned).map(|target| &*target.name).collect();
    lines.extend((!cordoned.is_empty()).then(|| format!("Left cordoned: {}", cordoned.join(", "))));
    lines.extend(header.backups.iter().map(|place| format!("Backup: {place}")));
    lines.push(format!("Work: {}; begun by {} {} ago", header.title(), header.by, since(header.created)));
    lines.push(headline(rollout));
    lines.join("\n")
}

pub fn list(all: &[Rollout]) -> String {
    let row = |rollout: &Rollout| {
        let RolloutMeta { id, phase, by, created, .. } = &rollout.header;
        vec![
            id.clone(),
            phase.to_string(),
            format!("{} ago", since(*created)),
            by.clone(),
            progress(rollout),
            rollout.header.title(),
        ]
    };
    if all.is_empty() {
        "The cluster has had no rollout.".into()
    } else {
        table(&["ID", "STATE", "BEGUN", "BY", "NODES", "WORK"], all.iter().map(row))
    }
}
