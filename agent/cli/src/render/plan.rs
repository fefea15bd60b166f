//! Plans, before and after they run.

use nodeagent_fleet::{cluster::nodes::Summary, job::Report};
use nodeagent_proto::{Operation, Plan, Progress, Snapshot, Step, StepState};

use super::{
    bytes,
    node::labels,
    since, table,
    text::{remark, tagged},
};

/// With `progress`, the steps that an earlier run finished are marked.
pub fn plan(node: Option<&str>, plan: &Plan, progress: &Progress) -> String {
    let subject = node.map(|node| format!(" for {node}")).unwrap_or_default();
    let heading = if progress.steps.is_empty() { "Plan" } else { "Unfinished plan" };
    let mut lines = vec![format!("{heading}{subject}: {}", plan.title)];
    lines.extend(steps(plan, progress));
    lines.extend(remarks(plan).into_iter().map(|(label, item)| remark(label, &item)));
    lines.join("\n")
}

pub fn steps(plan: &Plan, progress: &Progress) -> Vec<String> {
    let line =
        |step: &Step| format!("{}{}", step.summary, if progress.is_finished(&step.id) { "  (done)" } else { "" });
    let mut lines: Vec<_> =
        (1..).zip(&plan.steps).map(|(number, step)| format!("{number:>4}. {}", line(step))).collect();
    if let Some(problem) = &progress.problem {
        lines.push(format!("      It failed, and is being rolled back: {problem}"));
    } else if plan.undo.iter().any(|step| step.effect > nodeagent_proto::Effect::None) {
        lines.push("      If a step fails, the node is put back as it was.".into());
    }
    lines
}

/// Notes, warnings and blockers, each with its label.
pub fn remarks(plan: &Plan) -> Vec<(&'static str, String)> {
    let blockers = plan.blockers.iter().map(|blocker| match &blocker.remedy {
        Some(remedy) => format!("{}\n({remedy})", tagged(blocker)),
        None => tagged(blocker),
    });
    let kinds = [("note", plan.notes.clone()), ("warning", plan.warnings.clone()), ("blocker", blockers.collect())];
    kinds.into_iter().flat_map(|(label, items)| items.into_iter().map(move |item| (label, item))).collect()
}

fn timings(plan: &Plan, progress: &Progress) -> String {
    let began = plan.undo.iter().filter(|step| progress.step(&step.id).is_some());
    let rows = plan.steps.iter().chain(began).map(|step| {
        let found = progress.step(&step.id);
        let state = match found.map(|found| found.state) {
            None => "-",
            Some(StepState::Started) => "begun",
            Some(StepState::Finished) => "done",
            Some(StepState::Failed | StepState::Refused) => "failed",
        };
        let took =
            found.and_then(|found| Some(format!("{:.1} s", found.ended?.duration_since(found.started).as_secs_f64())));
        vec![step.id.clone(), state.into(), took.unwrap_or_default(), step.summary.clone()]
    });
    table(&["STEP", "STATE", "TOOK", ""], rows)
}

pub fn operation(node: &str, operation: &Operation) -> String {
    let Operation { id, plan, caller, created, progress, .. } = operation;
    let mut text = format!(
        "Operation {id} on {node}: {}\n{}, begun by {caller} {} ago\n\n",
        plan.title,
        progress.state,
        since(*created)
    );
    text += &timings(plan, progress);
    for (label, problem) in
        [("Failed", &progress.problem), ("Rollback failed", &progress.undo_problem), ("Parked", &progress.parked)]
    {
        text.extend(problem.iter().map(|problem| format!("\n\n{label}: {problem}")));
    }
    text
}

pub fn snapshot(snapshot: &Snapshot) -> String {
    let Snapshot { path, sha256, revision, keys, .. } = snapshot;
    format!("{path}\n  {keys} keys at revision {revision}, {}\n  sha256 {sha256}", bytes(snapshot.bytes))
}

fn comparison(before: &Summary, after: &Summary) -> String {
    let list = |items: &[String]| if items.is_empty() { "none".to_owned() } else { items.join(", ") };
    let kept = |before: Vec<String>, after: Vec<String>| {
        let gone: Vec<_> = before.iter().filter(|item| !after.contains(item)).cloned().collect();
        let verdict = if gone.is_empty() { "all kept".into() } else { format!("without {}", gone.join(", ")) };
        [before.len().to_string(), format!("{}, {verdict}", after.len())]
    };
    let rows = [
        ("kubelet", [before, after].map(|node| node.kubelet_version.map(String::from).unwrap_or_default())),
        ("status", [before, after].map(super::status::node_status)),
        ("labels", kept(labels(before), labels(after))),
        ("annotations", kept(before.annotations.clone(), after.annotations.clone())),
        ("taints", [before, after].map(|node| list(&node.taints))),
        ("podCIDR", [before, after].map(|node| list(&node.pod_cidrs))),
    ];
    table(&["", "BEFORE", "AFTER"], rows.into_iter().map(|(name, [before, after])| vec![name.into(), before, after]))
}

pub fn report(report: &Report) -> String {
    let Report { plan, progress, before, .. } = report;
    let mut parts: Vec<_> = report.after.iter().map(|after| comparison(before, after)).collect();
    parts.extend(report.snapshot().map(|(node, taken)| format!("etcd snapshot on {node}: {}", snapshot(&taken))));
    parts.extend(report.fates_of_pods());
    let total = progress
        .steps
        .first()
        .zip(progress.updated)
        .map(|(first, last)| last.duration_since(first.started).as_secs_f64());
    let cordoned =
        report.cordoned_seconds.map(|seconds| format!(", {seconds:.1} s of it out of service")).unwrap_or_default();
    parts.push(format!("Done in {:.1} s{cordoned}: {}", total.unwrap_or_default(), plan.title));
    format!("\n{}", parts.join("\n\n"))
}
