//! How a job ended.

use nodeagent_engine::Action;
use nodeagent_proto::{Plan, Problem, Progress, Result, State, StepState, Undone};
use serde::Serialize;

use super::{
    family::Family,
    plans::{JobKind, upkeep},
    record::{Facts, Produces, Record, undo_id},
    steps::{
        backup::CopyBackup,
        host::{Replace, Snapshot},
        node::{Cordon, Drain, Uncordon},
        on_host::Operated,
        under_pods::{CheckPods, Mark},
    },
};
use crate::cluster::nodes::Summary;

/// How much a job has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// Nothing.
    Refused,
    /// Something, which has been put back.
    RolledBack,
    /// Something, which a retry or a rollback must clear up.
    Failed,
}

/// A job that has ended, with the node before and after.
#[derive(Debug, Serialize)]
pub struct Report {
    pub plan: Plan,
    #[serde(flatten)]
    pub progress: Progress,
    pub before: Summary,
    pub after: Option<Summary>,
    /// From the cordon until it was lifted.
    pub cordoned_seconds: Option<f64>,
    #[serde(skip)]
    pub(crate) facts: Facts,
    #[serde(skip)]
    family: Option<Family>,
}

impl Report {
    pub(super) fn new(record: Record, after: Option<Summary>) -> Self {
        let (progress, family) = (record.progress(), JobKind::of(&record).map(|kind| kind.family()));
        let began = progress.step(Cordon::NAME).map(|step| step.started);
        let ended = progress.step(Uncordon::NAME).or(progress.step(&undo_id::<Uncordon>())).and_then(|step| step.ended);
        let cordoned_seconds = began.zip(ended).map(|(began, ended)| ended.duration_since(began).as_secs_f64());
        Self {
            plan: record.plan,
            before: record.before,
            facts: record.facts,
            progress,
            after,
            cordoned_seconds,
            family,
        }
    }

    pub fn outcome(&self) -> Outcome {
        match self.progress.state {
            State::Succeeded => Outcome::Succeeded,
            State::Refused if !self.facts.was_undone_on_host => Outcome::Refused,
            State::Refused | State::RolledBack => Outcome::RolledBack,
            _ => Outcome::Failed,
        }
    }

    /// Whether it got no further than a drain or a wait for cover that would not end, and the node is back as it was.
    pub(crate) fn was_only_held_up(&self) -> bool {
        let has_failed = self.progress.step(Drain::NAME).is_some_and(|step| step.state == StepState::Failed);
        let lacked_cover = self.progress.step(Mark::NAME).is_some_and(|step| step.state == StepState::Refused);
        (has_failed || lacked_cover)
            && self.progress.undo_problem.is_none()
            && !self.facts.follows_failure
            && !self.facts.node_was_replaced
    }

    /// The etcd snapshot that it took, and on which node.
    pub fn snapshot(&self) -> Option<(String, nodeagent_proto::Snapshot)> {
        Snapshot::output(&self.progress).map(|taken| (taken.node, taken.snapshot))
    }

    /// What became of the pods under which it replaced the kubelet, a line for each fate.
    pub fn fates_of_pods(&self) -> Vec<String> {
        CheckPods::output(&self.progress).map(|outlived| outlived.lines()).unwrap_or_default()
    }

    /// What it has done to those pods, though it has succeeded.
    pub fn harm(&self) -> Option<Problem> {
        self.harm_after(&[])
    }

    /// `earlier` are the pods that have had a container restart on other nodes.
    pub(crate) fn harm_after(&self, earlier: &[String]) -> Option<Problem> {
        CheckPods::output(&self.progress)?.harm(earlier)
    }

    /// A few of them, unless a reboot explains it.
    pub(crate) fn restarted_pods(&self) -> Vec<String> {
        let outlived = CheckPods::output(&self.progress).filter(|outlived| !outlived.has_rebooted);
        outlived.into_iter().flat_map(|outlived| outlived.restarted).take(3).collect()
    }

    /// Where a control plane's backup went.
    pub fn backup(&self) -> Option<String> {
        CopyBackup::output(&self.progress).map(|copied| copied.backup)
    }

    /// The id of the host operation that was all of a job of maintenance.
    pub fn operation(&self) -> Option<String> {
        let operated =
            |step: &nodeagent_proto::StepProgress| serde_json::from_value::<Operated>(step.output.clone()).ok();
        let first = self.progress.steps.iter().find_map(operated).filter(|_| self.family == Some(Family::Maintenance));
        first.map(|operated| operated.operation)
    }

    /// What to do instead of trying again, and what to run once the cause of a failed undo is mended.
    fn ways_on(&self) -> (String, String) {
        let node = &self.before.name;
        let is_untouched = !self.facts.follows_failure
            && self.progress.step(Replace::NAME).is_none_or(|step| step.state == StepState::Refused);
        let again = "the same command again".to_owned();
        match (self.family, self.before.is_control_plane()) {
            (Some(Family::Upgrade), true) if is_untouched => ("leave it: its control plane is untouched".into(), again),
            (Some(Family::Upgrade), true) => ("restore the cluster, as docs/control-planes.md shows".into(), again),
            (Some(Family::Upgrade), false) => (
                format!("`nodeagent rollback {node}`"),
                format!("`nodeagent rollback {node}`, which finishes the restore and returns the node to service"),
            ),
            _ => (format!("`nodeagent uncordon {node}` to give up"), again),
        }
    }

    /// Which of its patches and settings were put back and which were not, if it began on any.
    pub(crate) fn what_was_undone(&self) -> Option<String> {
        let mut all = Undone::default();
        self.facts.undone.values().for_each(|undone| all.add(undone.clone()));
        for (step, undo, what) in
            [(upkeep::PATCH, "restore-patches", "its updates"), (upkeep::CONFIGURE, "restore-settings", "its settings")]
        {
            let has_begun = self.progress.step(step).is_some_and(|step| step.state != StepState::Refused);
            all.not_put_back.extend((has_begun && !self.facts.undone.contains_key(undo)).then(|| what.into()));
        }
        (!all.is_empty()).then(|| all.to_string())
    }

    /// Success, or what failed, how that left the node, and what to do.
    pub fn result(&self) -> Result<(), Problem> {
        self.plain_result().map_err(|problem| match (self.what_was_undone(), problem.state.clone()) {
            (Some(undone), _) if self.facts.was_undone_on_host => {
                problem.state(format!("the node went back by itself; {undone}"))
            }
            (Some(undone), Some(state)) => problem.state(format!("{state}; {undone}")),
            _ => problem,
        })
    }

    fn plain_result(&self) -> Result<(), Problem> {
        let Some(problem) = self.progress.problem.clone() else { return Ok(()) };
        let (node, after) = (&self.before.name, self.after.as_ref());
        let is_cordoned = after.is_none_or(|after| after.cordoned);
        let cordon = if is_cordoned { "stays cordoned" } else { "is not cordoned" };
        let (other_way, to_finish) = self.ways_on();
        Err(match (self.progress.state, &self.progress.undo_problem) {
            (State::Refused, _) if self.facts.was_undone_on_host => {
                problem.state("the node undid that step itself, and what it runs was never touched")
            }
            (State::Refused, _) => problem.state("nothing was changed"),
            (State::RolledBack, _) => {
                let version =
                    after.and_then(|after| after.kubelet_version).filter(|_| self.family == Some(Family::Upgrade));
                let standing = match (is_cordoned, after.is_some_and(|after| after.ready)) {
                    (true, _) => "still cordoned as before",
                    (false, true) => "serving",
                    (false, false) => "not cordoned, but NotReady",
                };
                problem.state(format!(
                    "rolled back{}, and {standing}",
                    version.map(|version| format!(" to {version}")).unwrap_or_default()
                ))
            }
            (_, Some(worse)) => {
                let look =
                    || format!("find the cause with `nodeagent status {node}` and `nodeagent logs kubelet {node}`");
                let first = worse.remedy.clone().unwrap_or_else(look);
                problem
                    .state(format!("it could not be restored, and {cordon}: {worse}"))
                    .remedy(format!("{first}; then run {to_finish}"))
            }
            _ => {
                let first = problem.remedy.as_ref().map(|remedy| format!("{remedy}; then ")).unwrap_or_default();
                problem
                    .state(format!("left as it was when that happened, and {cordon}"))
                    .remedy(format!("{first}run the same command to try again, or {other_way}"))
            }
        })
    }
}
