//! A rollout as it is stored and shown.

use jiff::Timestamp;
use nodeagent_proto::{Code, PatchSet, Problem, Result, Version, VersionRequest};
use serde::{Deserialize, Serialize};

use super::{pace::Pace, path::Path};
use crate::job::{
    JobKind, JobSpec, Outcome, Spent,
    plans::{Goal, Upgrade, Upkeep},
};

const STALE_HOURS: i64 = 12;
const LISTED_NODES: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Previewed, and not begun. Never stored.
    Planned,
    Running,
    /// Stored as running, but its driver is gone.
    Interrupted,
    /// No further node starts until someone resumes it.
    Paused,
    /// Something was wrong. It can be resumed.
    Stopped,
    Succeeded,
    Aborted,
}

impl Phase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Aborted)
    }

    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
}

/// How far one node is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodePhase {
    #[default]
    Waiting,
    /// From its job's start until the gate has passed.
    Working,
    /// A canary that failed the gate.
    RollingBack,
    Done,
    /// It had nothing to do.
    Skipped,
    /// NotReady and out of reach, so it is left out.
    Down,
    /// Of an unattended rollout: it could not go, serves as before, and is tried again later.
    Deferred,
    /// Its job failed before any change.
    Refused,
    RolledBack,
    Failed,
}

impl NodePhase {
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Working | Self::RollingBack)
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Refused | Self::RolledBack | Self::Failed)
    }

    /// It has neither had its work nor failed at it.
    pub fn is_due(self) -> bool {
        matches!(self, Self::Waiting | Self::Down | Self::Deferred)
    }

    pub fn is_settled(self) -> bool {
        matches!(self, Self::Done | Self::Skipped)
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::fmt::Display for NodePhase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Target {
    pub name: String,
    pub control_plane: bool,
    /// Of a control plane: it goes after the workers.
    pub goes_last: bool,
    pub canary: bool,
    /// It has nothing to do at the stop that the rollout is making for. Its work is that of a later one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_for_later: bool,
    /// How many jobs it has after that work.
    #[serde(skip_serializing_if = "is_zero")]
    pub later_stops: usize,
    /// Its job's title, or why it has none.
    pub work: String,
    pub stage: NodePhase,
    /// What a busy node is doing. It is not stored: the node's own record has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// Whether it is left cordoned by a job that has failed or has no driver. Not stored: the Node has it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub left_cordoned: bool,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub problem: Option<Problem>,
    /// Its turn has come before, and it could not go. It then makes a poor canary.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_deferred: bool,
    /// The pods in which a container restarted while the kubelet was replaced under them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub restarted_pods: Vec<String>,
    /// It has failed by what that did to its pods, so being well and at the version mends nothing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_harmed_pods: bool,
    /// Where its time went, once its turn has ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spent: Spent,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Target {
    pub fn seconds(&self) -> Option<f64> {
        Some(self.ended.unwrap_or_else(Timestamp::now).duration_since(self.started?).as_secs_f64().max(0.0))
    }

    /// All nodes of a lower rank end before one of a higher rank starts.
    pub(super) fn rank(&self) -> (bool, bool, bool, bool) {
        (self.is_for_later, self.goes_last, !self.control_plane, !self.canary)
    }

    /// It waits, and for this stop.
    pub(super) fn is_waiting_now(&self) -> bool {
        self.stage == NodePhase::Waiting && !self.is_for_later
    }

    /// It has work beyond the stop that the rollout is making for.
    pub(super) fn goes_further(&self) -> bool {
        self.is_for_later || self.later_stops > 0
    }

    pub(super) fn is_left_out(&self) -> bool {
        matches!(self.stage, NodePhase::Skipped | NodePhase::Down | NodePhase::Deferred)
    }

    pub(super) fn goes_alone(&self) -> bool {
        self.control_plane || self.canary
    }
}

/// All of a rollout but its targets. Anyone may change its phase; the rest is its latest driver's alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RolloutMeta {
    pub id: String,
    pub created: Timestamp,
    pub updated: Timestamp,
    pub by: String,
    /// The last holder of the Lease, and how many there have been.
    pub driver: String,
    pub epoch: u32,
    /// The nodes, as the command named them.
    pub selection: String,
    /// Their label selector, which is empty for all. Absent if they were named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// Selectors of nodes that it leaves out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<String>,
    /// The name of the Rollout resource for which the controller drives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
    /// A person has told the controller to try its failures again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_retry_due: bool,
    pub size: usize,
    pub work: JobSpec,
    /// The patch that a version such as `1.33` stood for.
    pub exact: Option<VersionRequest>,
    #[serde(default, skip_serializing_if = "Path::is_empty")]
    pub path: Path,
    /// The versions that a patch gives every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patches: Option<PatchSet>,
    pub pace: Pace,
    /// The kinds of check in its gate, which whoever resumes must give again.
    pub gate: Vec<String>,
    pub phase: Phase,
    /// What it waits for, with no node in flight and nothing held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<String>,
    /// Who last paused, resumed or aborted it.
    pub steered_by: Option<String>,
    /// Why it stopped.
    pub problem: Option<Problem>,
    pub backups: Vec<String>,
    /// The directory for backups that it was last given, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup_dir: Option<String>,
}

impl RolloutMeta {
    pub fn title(&self) -> String {
        let stops: Vec<_> = self.path.stops.iter().map(ToString::to_string).collect();
        let path = if stops.is_empty() { String::new() } else { format!(" by way of {}", stops.join(" and ")) };
        format!("{}{path}, on {}", self.last_job().kind.title(), self.selection)
    }

    pub(super) fn is_unattended(&self) -> bool {
        self.resource.is_some()
    }

    pub(super) async fn ask_each<'a, I, T>(&self, items: &'a [I], ask: impl AsyncFn(&'a I) -> T) -> Vec<T> {
        if self.is_unattended() {
            crate::ask_each_sparingly(items, ask).await
        } else {
            crate::ask_each(items, ask).await
        }
    }

    /// What a node is asked for now.
    pub fn job(&self) -> JobSpec {
        self.path.next().map_or_else(|| self.last_job(), |stop| self.job_at(stop))
    }

    /// At a stop on the way. What only shares a drain waits for the last.
    pub(super) fn job_at(&self, stop: Version) -> JobSpec {
        let last = self.last_job();
        let Some(upgrade) = last.upgrade().filter(|_| self.path.stops.contains(&stop)).cloned() else { return last };
        let goal = Goal { version: stop.into(), recreate_node: false, clean_network: false, ..upgrade.goal.clone() };
        JobSpec { kind: Upgrade { goal, again: false, upkeep: Upkeep::default(), ..upgrade }.into(), ..last }
    }

    /// What each node is asked for in the end, with `1.33` settled as the patch that all of them get.
    pub(super) fn last_job(&self) -> JobSpec {
        let mut job = self.work.clone();
        if let (JobKind::Upgrade(upgrade), Some(exact)) = (&mut job.kind, &self.exact) {
            upgrade.goal.version = exact.clone();
        }
        job.kind.patch_mut().into_iter().for_each(|patch| patch.fixed.clone_from(&self.patches));
        job
    }

    /// The settings from a file, which are stored once the nodes have them.
    pub(super) fn pool(&self) -> Option<&crate::settings::Pool> {
        self.work.kind.upkeep()?.configure.as_ref()?.pool.as_ref()
    }

    /// The name of the Lease that elects its driver.
    pub(super) fn lease(&self) -> String {
        format!("rollout.{}", self.id)
    }

    /// Whether the same command is more likely to mean a new round, such as next week's reboots, than the rest of this.
    pub(super) fn is_stale(&self) -> bool {
        self.phase == Phase::Stopped && Timestamp::now().duration_since(self.updated).as_hours() >= STALE_HOURS
    }
}

/// A rollout as it was at one moment.
#[derive(Clone, Debug, Serialize)]
pub struct Rollout {
    #[serde(flatten)]
    pub header: RolloutMeta,
    /// In the order that they go in.
    pub targets: Vec<Target>,
}

pub(super) fn fatal_failure<'a>(targets: &'a [Target], pace: &Pace) -> Option<&'a Target> {
    let failed = || targets.iter().filter(|target| target.stage.is_failure());
    failed()
        .find(|target| target.goes_alone())
        .or(failed().max_by_key(|target| target.ended).filter(|_| failed().count() > pace.max_failures))
}

impl Rollout {
    pub fn count(&self, counts: impl Fn(NodePhase) -> bool) -> usize {
        self.targets.iter().filter(|target| counts(target.stage)).count()
    }

    /// Whether its failures keep every further node from starting.
    pub fn is_halted(&self) -> bool {
        self.fatal_failure().is_some()
    }

    /// The failure that ends it: a control plane's, a canary's, or one more than is allowed.
    pub(super) fn fatal_failure(&self) -> Option<&Target> {
        fatal_failure(&self.targets, &self.header.pace)
    }

    pub(super) fn workers(&self) -> usize {
        self.targets.iter().filter(|target| !target.control_plane).count()
    }

    pub(super) fn has_started(&self) -> bool {
        self.header.path.passed > 0 || self.targets.iter().any(|target| target.started.is_some())
    }

    /// A control plane that is still to go takes its own.
    pub(super) fn needs_snapshot(&self) -> bool {
        let is_due = |control_plane| {
            self.targets.iter().any(|target| target.control_plane == control_plane && target.is_waiting_now())
        };
        self.header.work.upgrade().is_some_and(|options| !options.no_snapshot) && is_due(false) && !is_due(true)
    }

    /// From the nodes that are done, each kind by its own. A closed window or a pause is not counted.
    pub fn seconds_left(&self) -> Option<f64> {
        self.header.path.next().is_none().then_some(())?;
        let typical = |control_plane: bool| {
            let done = self
                .targets
                .iter()
                .filter(|target| target.stage == NodePhase::Done && target.control_plane == control_plane);
            let times: Vec<_> = done.filter_map(Target::seconds).collect();
            (!times.is_empty()).then(|| times.iter().sum::<f64>() / times.len() as f64)
        };
        let (for_worker, for_control_plane) = (typical(false), typical(true));
        let (mut alone, mut shared, mut longest) = (0.0, 0.0, 0.0_f64);
        for target in self.targets.iter().filter(|target| target.stage == NodePhase::Waiting || target.stage.is_busy())
        {
            let whole = if target.control_plane { for_control_plane } else { for_worker }?;
            let left = (whole - target.seconds().unwrap_or(0.0)).max(0.0);
            if target.goes_alone() {
                alone += left;
            } else {
                (shared, longest) = (shared + left, longest.max(left));
            }
        }
        Some(alone + longest.max(shared / self.header.pace.max_unavailable.of(self.workers()) as f64))
    }

    /// How it ended, in the terms of one job: success, or how much is changed and what to do.
    pub fn outcome(&self) -> Result<(), (Outcome, Problem)> {
        let RolloutMeta { id, phase, steered_by, problem, .. } = &self.header;
        let (done, failed) =
            (self.count(|stage| stage == NodePhase::Done), self.count(|stage| stage == NodePhase::Failed));
        let state = match (failed, self.count(|stage| stage == NodePhase::RolledBack), done) {
            _ if *phase == Phase::Succeeded => return Ok(()),
            _ if *phase != Phase::Stopped => Outcome::Failed,
            (0, 0, 0) if self.header.path.passed == 0 => Outcome::Refused,
            (0, 1.., _) => Outcome::RolledBack,
            _ => Outcome::Failed,
        };
        let steered = || {
            Problem::new(
                Code::Cancelled,
                format!(
                    "rollout {id} was {phase} by {}",
                    steered_by.as_deref().unwrap_or("the deletion of its record")
                ),
            )
        };
        let problem = problem.clone().filter(|_| *phase == Phase::Stopped).unwrap_or_else(steered);
        let untouched = self.count(|stage| stage.is_due() || stage == NodePhase::Refused);
        let whole = if state == Outcome::Refused {
            "no node was changed".into()
        } else if let Some(stop) = self.header.path.stops.iter().take(self.header.path.passed).next_back() {
            format!("the rollout is past {stop}, and since then has {done} nodes done and {untouched} to do")
        } else {
            format!("of the rollout's nodes, {done} done and {untouched} untouched")
        };
        let states = problem
            .state
            .clone()
            .filter(|_| state != Outcome::Refused)
            .map_or(whole.clone(), |own| format!("{own}; {whole}"));
        let go_on =
            format!("`nodeagent rollouts resume {id}` carries on, as the same command does for {STALE_HOURS} hours");
        let remedy = match (&problem.remedy, phase) {
            (_, Phase::Aborted) if done > 0 && untouched > 0 && self.header.work.kind.repeats() => {
                let left = self.targets.iter().filter(|target| !target.stage.is_settled()).map(|target| &*target.name);
                let left = left.take(LISTED_NODES).collect::<Vec<_>>().join(" ");
                format!(
                    "the same command would take the nodes that are done again; the first of the others are: {left}"
                )
            }
            (_, Phase::Aborted) => "the same command starts a new one".into(),
            (Some(own), _) => format!("{own}\n{go_on}"),
            (None, _) => format!("find the cause; then {go_on}"),
        };
        Err((state, problem.state(states).remedy(remedy)))
    }
}
