//! The one preview of a rollout: every node is planned, side by side, and nothing changes.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex},
};

use jiff::Timestamp;
use kube::ResourceExt;
use nodeagent_engine::on_heap;
use nodeagent_proto::{Code, PatchSet, Plan, Problem, Result, StepState, Version, VersionRequest, id};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    gate::{Check, Gate},
    order, selection,
    status::{NodePhase, Phase, Rollout, Target},
    store,
};
use crate::{
    Agents, Cluster, Mirror,
    cluster::{
        marks,
        nodes::{self, Summary},
    },
    etcd::shelf::Shelf,
    job::{self, JobKind, JobSpec, PlanContext, RolloutContext, plans::snapshot::plan_snapshot},
    lock,
    settings::Pools,
};

/// Says why no node may start now, if that is so. It must not block.
pub type Hold = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// What belongs to the driver's own machine, and so is not stored.
#[derive(Clone, Default)]
pub struct Local {
    pub gate: Gate,
    /// Go on without the checks that the rollout began with.
    pub skip_gate: bool,
    /// Where backups go unless a directory is named, now or when the rollout began.
    pub backups: Option<Shelf>,
    /// An absolute path. This alone is stored, so that whoever finishes the rollout uses it too.
    pub backup_dir: Option<String>,
    /// In place of the stored windows and freezes, for a driver that knows newer ones. Its runner does not wait: once it
    /// is held with no node in flight, it returns the rollout as still running.
    pub hold: Option<Hold>,
}

/// What a preview looks at again, of a rollout that has been stored.
#[derive(Clone, Copy, Default)]
pub(super) struct Scope {
    pub retries_failures: bool,
    /// While it was stopped, someone may have taken a node back.
    pub rechecks_done: bool,
    /// It has been idle, so its selector may match other nodes, and those that had nothing to do may have some.
    pub chooses_again: bool,
}

/// A rollout that can be shown, and then begun. It holds nothing, and may be dropped unused.
pub struct Planned {
    pub(super) cluster: Cluster,
    pub(super) agents: Agents,
    pub(super) gate: Gate,
    pub(super) hold: Option<Hold>,
    pub(super) context: PlanContext,
    /// As it was stored when this was planned.
    pub(super) found: Option<Rollout>,
    /// For a new one, the id of the cluster's newest rollout then.
    pub(super) newest: Option<String>,
    pub rollout: Rollout,
    /// What holds for the whole. It has no steps.
    pub whole: Plan,
    /// Of each node that was asked.
    pub plans: HashMap<String, Plan>,
    /// The cluster has yet to hold the settings of its file.
    pub(super) stores_pool: bool,
    /// The blocker at which it stops, once its nodes in flight have ended.
    pub(super) stops_for: Option<Problem>,
}

/// What all nodes of one preview share.
struct Shared<'a> {
    cluster: Cluster,
    context: PlanContext,
    scope: Scope,
    goal: Option<Version>,
    nodes: &'a HashMap<String, Summary>,
    marked: HashSet<String>,
    unselected: HashSet<String>,
    mirror: Mirror,
    /// What each node would be patched with.
    patches: Mutex<HashMap<String, PatchSet>>,
}

/// Whether the job would take the node back to an earlier version.
fn is_ahead(node: &Summary, kind: &JobKind, goal: Option<Version>) -> bool {
    match kind {
        JobKind::Upgrade(_) => goal.is_some() && node.kubelet_version > goal,
        JobKind::PinRuntime(pin) => {
            let asked = pin.version.parse::<VersionRequest>().ok().zip(Version::within(&node.runtime));
            asked.is_some_and(|(asked, runs)| asked.is_older_than(runs))
        }
        _ => false,
    }
}

pub(super) fn is_unfit_for_its_minor(blocker: &Problem) -> bool {
    let findings = [id::KUBELET_CANNOT_START, id::CGROUP_V1, id::RUNTIME_TOO_OLD];
    blocker.code == Code::VersionUnavailable || blocker.finding.as_deref().is_some_and(|id| findings.contains(&id))
}

/// Whether the marks on a node are those of an unattended rollout. Any other failure is its owner's to retry.
async fn is_left_by_the_controller(cluster: &Cluster, node: &str) -> bool {
    let Ok(Some((record, _))) = job::load(cluster, node).await else { return false };
    let Some(id) = record.facts.rollout else { return false };
    store::header(cluster, &id).await.is_ok_and(|header| header.is_some_and(|header| header.is_unattended()))
}

impl Planned {
    pub(super) fn new(
        cluster: &Cluster,
        agents: &Agents,
        found: Option<Rollout>,
        mut rollout: Rollout,
        local: Local,
    ) -> Result<Self> {
        let (is_under_way, kinds) = (rollout.has_started(), local.gate.kinds());
        let header = &mut rollout.header;
        if let Some(missing) = header.gate.iter().find(|kind| !kinds.contains(kind) && !local.skip_gate) {
            return Err(Problem::blocked(
                format!("rollout {} began with a gate's {missing}, which the cluster does not keep", header.id),
                "give the same --gate flags or -f FILE again, or add --skip-gate",
            ));
        }
        header.gate = kinds;
        header.backup_dir = local.backup_dir.or(header.backup_dir.take());
        let context = PlanContext {
            backups: header.backup_dir.as_ref().map(|dir| Shelf::Folder(dir.into())).or(local.backups),
            balancer_seconds: header.pace.balancer_seconds,
            rollout: Some(RolloutContext { id: header.id.clone(), is_under_way, ..RolloutContext::default() }),
        };
        let (cluster, agents, whole) = (cluster.clone(), agents.clone(), Plan::new(header.title()));
        Ok(Self {
            cluster,
            agents,
            gate: local.gate,
            hold: local.hold,
            context,
            found,
            newest: None,
            rollout,
            whole,
            plans: HashMap::new(),
            stores_pool: false,
            stops_for: None,
        })
    }

    pub fn is_resumed(&self) -> bool {
        self.rollout.header.epoch > 0
    }

    /// Whether beginning it would do anything. A resumed one has at least its own end to record.
    pub fn has_work(&self) -> bool {
        self.is_resumed() || self.stores_pool || self.rollout.count(|stage| stage != NodePhase::Skipped) > 0
    }

    /// Of what a person approves: the versions, and each node's work.
    pub fn digest(&self) -> String {
        let header = &self.rollout.header;
        let due = self.rollout.targets.iter().filter(|target| !target.stage.is_settled());
        let work = BTreeMap::from_iter(due.map(|target| (&target.name, &target.work)));
        hex::encode(&Sha256::digest(json!([header.last_job(), header.patches, work]).to_string())[..8])
    }

    /// Leaves the nodes that still serve for later, so that a blocker holds up none that is in flight.
    pub fn only_in_flight(mut self, why: Problem) -> Self {
        self.whole.blockers.clear();
        self.plans.clear();
        for target in self.rollout.targets.iter_mut().filter(|target| target.stage == NodePhase::Waiting) {
            (target.stage, target.problem) = (NodePhase::Deferred, Some(why.clone()));
        }
        self
    }

    /// What blocks the nodes that still serve must not keep one that is in flight out of service.
    fn let_those_in_flight_end(&mut self) {
        let busy = self.rollout.targets.iter().filter(|target| target.stage.is_busy());
        let busy: Vec<_> = busy.map(|target| &*target.name).collect();
        let can_end = |name: &&str| self.plans.get(*name).is_none_or(|plan| plan.blockers.is_empty());
        if busy.is_empty() || !busy.iter().all(can_end) || self.rollout.header.is_unattended() {
            return;
        }
        let Err((node, problem)) = self.check_runnable() else { return };
        let problem = node.iter().fold(problem, Problem::during);
        self.whole.warnings.push(format!("It only finishes {}, and then stops: {problem}", busy.join(", ")));
        self.stops_for = Some(problem);
    }

    /// The first blocker, with its node if it has one.
    pub fn check_runnable(&self) -> Result<(), (Option<&str>, Problem)> {
        if self.stops_for.is_some() {
            return Ok(());
        }
        self.whole.check_runnable().map_err(|problem| (None, problem))?;
        let of_node = |target: &Target| self.plans.get(&target.name)?.check_runnable().err();
        self.rollout.targets.iter().find_map(|target| Some((Some(&*target.name), of_node(target)?))).map_or(Ok(()), Err)
    }

    /// Its job has failed just before the controller died. Planning it would try it again.
    async fn unrecorded_failure(&self, target: &Target, cluster: &Cluster) -> Option<Problem> {
        (self.rollout.header.is_unattended() && target.stage == NodePhase::Working).then_some(())?;
        let record = match job::load(cluster, &target.name).await {
            Ok(record) => record?.0,
            Err(problem) => return Some(problem).filter(|problem| problem.code == Code::Storage),
        };
        let progress = record.progress();
        let has_failed = progress.state.is_final() && !record.ended_cleanly() && progress.updated >= target.started;
        progress.problem.filter(|_| has_failed && record.drain_state() != Some(StepState::Failed))
    }

    /// Where the node stands, and its plan if it was asked for one. On a path, that is of its own next stop.
    async fn preview_node(&self, target: &Target, shared: &Shared<'_>) -> (Target, Option<Plan>) {
        let (header, mut context) = (&self.rollout.header, shared.context.clone());
        let Some((next, goal)) = header.path.next().zip(shared.goal) else {
            let target = Target { is_for_later: false, later_stops: 0, ..target.clone() };
            return self.preview_job(&target, header.job(), &context, shared).await;
        };
        let mut stops =
            self.stops_of(target, shared.nodes.get(&target.name), shared.marked.contains(&target.name), goal);
        let first = stops.remove(0);
        let is_for_later = first != next;
        if is_for_later && target.stage == NodePhase::Done {
            return (target.clone(), None);
        }
        let then: String = stops.iter().map(|stop| format!(", then to {stop}")).collect();
        let target = Target { is_for_later, later_stops: stops.len(), ..target.clone() };
        // It is done with a stop only while it is there.
        let target = if target.stage.is_settled() { Target { stage: NodePhase::Waiting, ..target } } else { target };
        if let Some(rollout) = &mut context.rollout {
            (rollout.apiserver, rollout.later_versions) = (Some(first), stops);
        }
        let (mut target, plan) = self.preview_job(&target, header.job_at(first), &context, shared).await;
        if target.stage == NodePhase::Waiting {
            target.work.push_str(&then);
        }
        (target, plan)
    }

    async fn preview_job(
        &self,
        target: &Target,
        spec: JobSpec,
        context: &PlanContext,
        shared: &Shared<'_>,
    ) -> (Target, Option<Plan>) {
        let Shared { cluster, scope, .. } = shared;
        let node = shared.nodes.get(&target.name);
        let at = |stage, work: String| Target {
            stage,
            work,
            started: None,
            ended: None,
            problem: None,
            spent: Vec::new(),
            ..target.clone()
        };
        let stands = match target.stage {
            NodePhase::Done => !scope.rechecks_done || spec.kind.repeats(),
            NodePhase::Skipped => !scope.chooses_again,
            stage => stage == NodePhase::RollingBack || (stage.is_failure() && !scope.retries_failures),
        };
        if stands {
            return (target.clone(), None);
        }
        if let Some(problem) = self.unrecorded_failure(target, cluster).await {
            return (
                Target {
                    stage: NodePhase::Failed,
                    problem: Some(problem),
                    ended: Some(Timestamp::now()),
                    ..target.clone()
                },
                None,
            );
        }
        let skipped = |why| if target.stage == NodePhase::Done { target.clone() } else { at(NodePhase::Skipped, why) };
        if shared.unselected.contains(&target.name) {
            return (skipped("it is no longer selected".into()), None);
        }
        // Whoever has taken it out may be at work on it. By name, it is meant all the same.
        let may_be_left_out =
            self.rollout.header.selector.is_some() && !target.control_plane && !target.stage.is_busy();
        if let Some(absence) = node
            .and_then(|node| node.absence.as_ref())
            .filter(|_| may_be_left_out && !shared.marked.contains(&target.name))
        {
            return (skipped(absence.to_string()), None);
        }
        let is_unattended = self.rollout.header.is_unattended() && !target.stage.is_busy();
        if is_unattended && node.is_some_and(|node| is_ahead(node, &spec.kind, shared.goal)) {
            return (skipped("it runs a later version".into()), None);
        }
        let can_wait =
            |(runs, goal): (Version, Version)| !Version { minor: goal.minor + 1, ..goal }.has_outrun(runs.series());
        if spec.upgrade().is_some_and(|it| it.is_passing && !target.control_plane && !target.stage.is_busy())
            && !shared.marked.contains(&target.name)
            && node.and_then(|node| node.kubelet_version).zip(shared.goal).is_some_and(can_wait)
        {
            return (skipped("it can wait for a later minor".into()), None);
        }
        let deferred = |problem: Problem| {
            (Target { problem: Some(problem), ..at(NodePhase::Deferred, "it cannot go now".into()) }, None)
        };
        if is_unattended
            && shared.marked.contains(&target.name)
            && !is_left_by_the_controller(cluster, &target.name).await
        {
            let remedy = format!("finish that; `nodeagent doctor {}` says how", target.name);
            let problem = Problem::blocked("a person's job on it is unfinished", remedy);
            let blocked = Plan { blockers: vec![problem.clone()], ..Plan::new("blocked") };
            return if target.control_plane {
                (at(NodePhase::Waiting, "blocked".into()), Some(blocked))
            } else {
                deferred(problem)
            };
        }
        let is_there =
            node.is_some_and(|node| node.ready && node.kubelet_version == shared.goal && !target.control_plane);
        // It takes no agent to see that, which keeps a rerun quick.
        if let Some(goal) = shared.goal.filter(|_| {
            is_there && !spec.kind.repeats() && spec.kind.upkeep().is_none() && !shared.marked.contains(&target.name)
        }) && matches!(job::load_if_listed(cluster, &target.name).await, Ok(None))
        {
            return (skipped(format!("already at {goal}")), None);
        }
        let agents = self.agents.keeping(&target.name);
        let _seat = match agents.client(&target.name, node.and_then(|node| node.address.as_deref())) {
            Ok(agent) => shared.mirror.seat_for(&agent).await,
            Err(_) => None,
        };
        let job = job::plan(cluster, &agents, &target.name, &spec, context).await;
        // A node that is still serving waits for the limits, the window and the gate again.
        let still_serves = job.as_ref().is_ok_and(job::Job::still_serves);
        let plan = match job {
            Ok(job) => {
                lock(&shared.patches).extend(job.patches().map(|patches| (target.name.clone(), patches)));
                let mut plan = job.plan().clone();
                // Parameters are most of a plan's size, and only a command's JSON shows them.
                if self.rollout.header.is_unattended() {
                    plan.steps.iter_mut().chain(&mut plan.undo).for_each(|step| step.action = Value::Null);
                }
                plan
            }
            Err(problem) if problem.code == Code::NotFound && node.is_none() => {
                return (skipped("it has left the cluster".into()), None);
            }
            Err(problem)
                if problem.code == Code::Unreachable
                    && !target.control_plane
                    && node.is_some_and(|node| !node.ready) =>
            {
                let down = at(NodePhase::Down, "NotReady and out of reach, so it is left out".into());
                return (Target { problem: Some(problem), ..down }, None);
            }
            Err(problem) => Plan { blockers: vec![problem], ..Plan::new("blocked") },
        };
        // The workers that follow a control plane may need its new version.
        let may_be_deferred = !target.control_plane || spec.upgrade().is_none();
        // Nor do control planes set out on a path at whose end a worker is known to be stuck.
        let may_be_deferred =
            may_be_deferred && !(target.goes_further() && plan.blockers.iter().any(is_unfit_for_its_minor));
        if let Some(blocker) = plan.blockers.first().filter(|_| is_unattended && may_be_deferred) {
            return deferred(blocker.clone());
        }
        let target = match plan.steps.is_empty() && plan.blockers.is_empty() {
            true => skipped(plan.notes.last().cloned().unwrap_or("nothing to do".into())),
            false if target.stage == NodePhase::Working && !still_serves => target.clone(),
            false => at(NodePhase::Waiting, plan.title.clone()),
        };
        (target, Some(plan))
    }

    /// A patch's versions are fixed here, afresh until some node has them. Where nodes are offered different ones, the
    /// first node's count.
    async fn preview_nodes(&mut self, shared: &Shared<'_>) -> Vec<(Target, Option<Plan>)> {
        let look = async |this: &Self| {
            let ask = async |target| on_heap(|| this.preview_node(target, shared)).await;
            this.rollout.header.ask_each(&this.rollout.targets, ask).await
        };
        let is_fixed =
            self.rollout.count(|stage| matches!(stage, NodePhase::Done | NodePhase::Failed) || stage.is_busy()) > 0
                && self.rollout.header.patches.is_some();
        if is_fixed || self.rollout.header.work.kind.patch_mut().is_none() {
            return look(self).await;
        }
        self.rollout.header.patches = None;
        let (found, mut all) = (look(self).await, PatchSet::default());
        let each = std::mem::take(&mut *lock(&shared.patches));
        self.rollout.targets.iter().filter_map(|target| each.get(&target.name)).for_each(|own| all.merge(own));
        // One that wants less may have a mirror that lags.
        let has_all = |own: &PatchSet| own.0.iter().all(|(platform, changes)| all.0.get(platform) == Some(changes));
        let asked = found.iter().filter(|(_, plan)| plan.is_some());
        let agree =
            each.is_empty() || asked.map(|(target, _)| each.get(&target.name)).all(|own| own.is_some_and(has_all));
        self.whole.require(all.check());
        self.rollout.header.patches = Some(all);
        if agree { found } else { look(self).await }
    }

    fn remark_on_absences(&mut self, nodes: &HashMap<String, Summary>) {
        for node in self.rollout.targets.iter().filter_map(|target| nodes.get(&target.name)) {
            match &node.absence {
                Some(absence) if absence.is_overdue() => {
                    self.whole.warnings.push(format!("{} counts as unavailable: it was {absence}", node.name))
                }
                Some(absence) => self.whole.notes.push(format!("{} was {absence}", node.name)),
                None => {}
            }
        }
    }

    async fn settle_balancer_wait(&mut self) {
        let header = &mut self.rollout.header;
        if header.work.kind.drains() && header.pace.balancer_seconds.is_none() {
            header.pace.balancer_seconds = Some(marks::balancer_seconds(&self.cluster).await);
        }
        self.context.balancer_seconds = header.pace.balancer_seconds;
    }

    pub(super) async fn preview(mut self, scope: Scope) -> Result<Self> {
        let checks = self.gate.0.iter().map(Check::describe).collect::<Result<Vec<_>>>()?;
        let unselected = if scope.chooses_again {
            selection::choose_again(&self.cluster, &mut self.rollout).await?
        } else {
            HashSet::new()
        };
        let cluster = self.cluster.remembering();
        let all = nodes::all(&cluster).await?;
        let nodes: HashMap<_, _> = all.iter().map(|node| (node.name_any(), Summary::of(node))).collect();
        let marked = all.iter().filter(|node| marks::has(node)).map(ResourceExt::name_any).collect();
        let aim = self.aim(&nodes, &marked).await?;
        self.settle_balancer_wait().await;
        let mut context = self.context.clone();
        context.rollout.iter_mut().for_each(|rollout| rollout.apiserver = aim.apiserver);
        let shared = Shared {
            cluster,
            context,
            scope,
            goal: aim.goal,
            nodes: &nodes,
            marked,
            unselected,
            mirror: Mirror::default(),
            patches: Mutex::default(),
        };
        let (targets, plans): (Vec<_>, Vec<_>) = self.preview_nodes(&shared).await.into_iter().unzip();
        self.remark_on_absences(&nodes);
        if let Some(pool) = self.rollout.header.pool() {
            self.stores_pool = self.whole.require(Pools::store(&self.cluster, pool, true).await) == Some(true);
            let note = match pool.settings.is_empty() {
                true => format!("Once it has succeeded, the cluster keeps no settings for {}", pool.members),
                false => format!("Once it has succeeded, the cluster keeps these settings for {}", pool.members),
            };
            self.whole.notes.extend(self.stores_pool.then_some(note));
        }
        self.plans =
            targets.iter().zip(plans).filter_map(|(target, plan)| Some((target.name.clone(), plan?))).collect();
        let is_marked = |target: &&Target| shared.marked.contains(&target.name);
        if let Some(marked) = targets
            .iter()
            .find(is_marked)
            .filter(|_| !self.is_resumed() && targets.len() > 1 && self.rollout.header.work.kind.repeats())
        {
            self.whole.warnings.push(format!(
                "{} has the marks of an earlier job. This is a new round, so it also takes any node that was done then",
                marked.name
            ));
        }
        self.rollout.targets = targets;
        self.whole.require(self.check_none_is_outrun(aim, &nodes));
        self.rollout.header.phase = if self.has_work() { Phase::Planned } else { Phase::Succeeded };
        self.rollout.header.problem = None;
        self.whole.title = self.rollout.header.title();
        if self.rollout.count(|stage| stage == NodePhase::Waiting) > 0 {
            order::arrange(&mut self.rollout, &all, &checks, &mut self.whole);
        }
        if self.rollout.needs_snapshot()
            && let Some(snapshot) = self.whole.require(plan_snapshot(&self.cluster, &self.agents, None).await)
        {
            self.whole.notes.push(format!("One etcd snapshot is taken on {}, before the first worker", snapshot.node));
        }
        self.let_those_in_flight_end();
        Ok(self)
    }
}
