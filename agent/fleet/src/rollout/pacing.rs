//! Running a rollout: the staging, starting each node when its time has come, and waiting in between.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, channel::mpsc};
use jiff::Timestamp;
use nodeagent_client::outcome;
use nodeagent_engine::on_heap;
use nodeagent_proto::{Code, Intent, Plan, Problem, Result, Retry, Version};
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::{
    event::Event,
    node_cache::{NodeStates, keep_watch, state_of},
    prestage::Preparing,
    preview::{Planned, Scope, is_unfit_for_its_minor},
    runner::{RolloutRunner, closed},
    scheduler::{self, Next},
    status::{NodePhase, Phase, Rollout, RolloutMeta, Target},
    store,
};
use crate::{
    Mirror,
    cluster::nodes,
    for_each,
    job::{self, JobSpec, Mark, Uncordon, plans::snapshot::take_snapshot},
    lock, random_name,
};

const FORGOTTEN_AT_ONCE: usize = 32;
const TICK: Duration = Duration::from_millis(500);
/// Each decision looks at every node, so a large rollout takes in several moves at once.
const REST_FOR_EACH_NODE: Duration = Duration::from_micros(40);
/// Before the first change there is nothing to recover from, so a gate that fails is not given long.
const FIRST_GATE: Duration = Duration::from_secs(10);
/// After a pause that is no longer than this, the preview still speaks for the nodes.
const SHORT_PAUSE: Duration = Duration::from_secs(300);

/// What the scheduler hands out, each for the target at that place.
enum Task {
    Run(usize),
    Prestage(usize, Preparing),
}

/// Why no further node starts.
enum End {
    /// None is left, or it has been aborted.
    Through,
    Stopped(Problem),
    /// For a driver that does not wait.
    Held(String),
}

impl RolloutRunner {
    /// An earlier driver may have died between the end of a node's turn and the removal of its record.
    async fn forget_finished_jobs(&self) -> Result<()> {
        let mut done = self.view().targets;
        done.retain(|target| target.stage.is_settled() && target.ended.is_some());
        let forget = async |target: &Target| job::forget_if_ended_cleanly(&self.cluster, &target.name).await;
        for_each(&done, FORGOTTEN_AT_ONCE, forget).await.into_iter().collect()
    }

    async fn address_of(&self, name: &str) -> Result<Option<String>> {
        let watched = lock(&self.cache).states.get(name).map(|node| node.address.clone());
        match watched {
            Some(address) => Ok(address),
            None => Ok(self.cluster.get(&self.cluster.all(), name).await?.as_ref().and_then(nodes::address)),
        }
    }

    /// A node whose download fails has failed, and counts against `max_failures` as any other.
    async fn stage(&self) -> Result<()> {
        let due: Vec<_> = self
            .view()
            .targets
            .into_iter()
            .enumerate()
            .filter(|(_, target)| target.stage == NodePhase::Waiting)
            .collect();
        let intents_of = |mut spec: JobSpec| {
            let patches =
                spec.kind.patch_mut().map(|patch| Intent::StagePatches { patching: patch.under(&self.header().id) });
            Vec::from_iter(spec.kind.staging().into_iter().chain(patches))
        };
        // So the last kubelet has been tried on each worker before any control plane has moved.
        let (for_now, for_later) = (intents_of(self.spec()), Vec::from_iter(self.header().last_job().kind.staging()));
        if due.is_empty() || for_now.is_empty() {
            return Ok(());
        }
        self.notes.say(format!("downloading and checking packages on {} of the nodes", due.len()));
        let mirror = Mirror::default();
        let download = async |target: &Target| {
            let name = &target.name;
            // A node whose job is half done has its packages, and may have no Node.
            if job::load_if_listed(&self.cluster, name).await?.is_some() {
                return Ok(());
            }
            let agent = self.agents.client(name, self.address_of(name).await?.as_deref())?;
            let _seat = mirror.seat_for(&agent).await;
            let later = for_later.iter().filter(|_| target.goes_further() && !target.control_plane);
            for intent in later.chain(for_now.iter().filter(|_| !target.is_for_later)) {
                let begun = agent.submit(&intent.clone().into(), &random_name(16)).await?;
                outcome(&agent.follow(&begun.id, &|_| {}, &|_| {}).await?, name)?;
            }
            Ok::<_, Problem>(())
        };
        let twice = async |(_, target): &(usize, Target)| match download(target).await {
            Err(problem) if problem.code.retry() == Retry::Soon => {
                sleep(TICK * 4).await;
                download(target).await
            }
            staged => staged,
        };
        let staged = self.header().ask_each(&due, twice).await;
        for ((at, _), staged) in due.iter().zip(staged) {
            if let Err(problem) = staged {
                self.end_turn(*at, NodePhase::Refused, Some(problem)).await?;
            }
        }
        Ok(())
    }

    /// Chooses and plans the nodes that are left, as a new preview would. Returns what blocks them.
    async fn plan_again(&self) -> Result<Option<Problem>> {
        let before = self.view();
        let mut context = self.context.clone();
        context.rollout.iter_mut().for_each(|rollout| rollout.is_under_way = before.has_started());
        let planned = Planned {
            cluster: self.cluster.clone(),
            agents: self.agents.clone(),
            gate: self.gate.clone(),
            hold: None,
            context,
            found: None,
            newest: None,
            rollout: before.clone(),
            whole: Plan::new(""),
            plans: Default::default(),
            stores_pool: false,
            stops_for: None,
        };
        self.notes.say("choosing and planning its nodes again");
        let planned = match on_heap(|| planned.preview(Scope { chooses_again: true, ..Scope::default() })).await {
            Err(problem) if problem.code.retry() != Retry::Soon => return Ok(Some(problem)),
            planned => planned?,
        };
        let blocker = planned.check_runnable().err().map(|(node, problem)| node.iter().fold(problem, Problem::during));
        let mut rollout = planned.rollout;
        rollout.header.phase = before.header.phase;
        store::save(&self.cluster, &rollout, Some(&before.header)).await?;
        *lock(&self.rollout) = rollout;
        if blocker.is_none() {
            self.stage().await?;
        }
        Ok(blocker)
    }

    /// With no node left to start for this stop of its path. Returns what keeps it from making for the next.
    async fn pass_stop(&self, stop: Version) -> Result<Option<Problem>> {
        let short = |rollout: Rollout| {
            let mut due = rollout.targets.into_iter().filter(|it| !it.is_for_later && !it.stage.is_settled());
            due.find_map(|target| Some(target.problem?.during(target.name)))
        };
        if let Some(problem) = short(self.view()) {
            return Ok(Some(problem));
        }
        self.notes.say(format!("every node that stops at {stop} is there"));
        let blocker = on_heap(|| self.plan_again()).await?;
        let is_stuck =
            self.header().path.next() == Some(stop) && !self.view().targets.iter().any(Target::is_waiting_now);
        let stuck =
            || short(self.view()).unwrap_or(Problem::failed(format!("a node that must stop at {stop} is left out")));
        Ok(blocker.or(is_stuck.then(stuck)))
    }

    /// Why no further node may start now.
    fn why_held(&self) -> Option<String> {
        let header = self.header();
        let by = header.steered_by.as_deref().unwrap_or_default();
        let paused =
            (header.phase == Phase::Paused).then(|| format!("paused by {by}; `nodeagent rollouts resume` goes on"));
        paused.or_else(|| closed(&header, self.hold.as_ref()))
    }

    /// With no node in flight: lets go of the cluster's budget until nodes may start and it is free again, or until an
    /// abort. Returns what blocks the nodes by then.
    async fn wait_idle(&self) -> Result<Option<Problem>> {
        let (since, mut is_outdated) = (Instant::now(), !self.view().has_started());
        while self.phase().await? != Phase::Aborted {
            let why = match self.why_held() {
                Some(why) => why,
                None => match self.budget.acquire(&self.cluster, &self.notes).await {
                    Err(problem) if problem.code == Code::Busy => problem.detail,
                    Err(problem) => return Err(problem),
                    Ok(_) => {
                        self.update_header(|header| header.waits_for = None).await?;
                        return if is_outdated || since.elapsed() > SHORT_PAUSE {
                            self.plan_again().await
                        } else {
                            Ok(None)
                        };
                    }
                },
            };
            is_outdated |= self.header().phase != Phase::Paused;
            self.budget.release().await;
            if self.header().waits_for.as_ref() != Some(&why) {
                self.update_header(|header| header.waits_for = Some(why.clone())).await?;
                if self.why_held().is_none() {
                    (self.listener)(&Event::Held { why });
                }
            }
            sleep(TICK * 2).await;
        }
        Ok(None)
    }

    /// What must hold before a node starts after a time with none in flight.
    async fn make_ready(&self, needs_snapshot: bool) -> Result<Option<Problem>> {
        let Rollout { header, targets } = self.view();
        let is_own = |name: &str| targets.iter().any(|target| target.name == name);
        match job::check_none_is_lost(&self.cluster, is_own).await {
            Err(problem) if problem.code == Code::Busy && header.work.kind.drains() => return Ok(Some(problem)),
            Err(problem) if problem.code != Code::Busy => return Err(problem),
            _ => {}
        }
        let limit = Duration::from_secs(header.pace.gate_seconds);
        let limit = if self.view().count(|stage| stage == NodePhase::Done || stage.is_busy()) == 0 {
            limit.min(FIRST_GATE)
        } else {
            limit
        };
        if let Some(why) = self.wait_for_gate("", Vec::new(), limit, &self.notes).await? {
            return Ok(Some(Problem::blocked(format!("before the next node, {why}"), "get the gate to pass")));
        }
        if needs_snapshot {
            match take_snapshot(&self.cluster, &self.agents).await {
                Ok(place) => self.note_backup(format!("etcd snapshot {place}")).await?,
                Err(problem) => return Ok(Some(problem)),
            }
        }
        Ok(None)
    }

    fn decide(&self) -> Result<Next, Problem> {
        let (rollout, cache) = (&*lock(&self.rollout), lock(&self.cache));
        let Rollout { header, targets } = rollout;
        // Those who follow a canary count on it, and so do the workers on an upgraded control plane.
        let is_in_the_way = |target: &&Target| {
            target.stage == NodePhase::Deferred
                && target.ended.is_some()
                && (target.canary || (target.control_plane && header.work.upgrade().is_some()))
        };
        // No control plane moves along a path at whose end a worker's kubelet has been seen not to start.
        let is_stuck = |target: &&Target| {
            matches!(target.stage, NodePhase::Deferred | NodePhase::Refused)
                && target.goes_further()
                && target.problem.as_ref().is_some_and(is_unfit_for_its_minor)
        };
        if let Some(failed) = rollout.fatal_failure().or(targets.iter().find(|it| is_in_the_way(it) || is_stuck(it))) {
            return Err(failed.problem.clone().unwrap_or(Problem::failed("it failed")).during(&failed.name));
        }
        if header.path.next().is_some() && !targets.iter().any(|it| it.is_waiting_now() || it.stage.is_busy()) {
            return Ok(Next::Finished);
        }
        Ok(match scheduler::next(targets, &cache.states, &header.pace, header.work.kind.drains()) {
            Next::Start(_) | Next::Blocked(_) if !cache.is_current => {
                Next::Blocked("the cluster's nodes cannot be watched".into())
            }
            next => next,
        })
    }

    /// While the rollout had no driver, another job may have used the room of a node that was in flight and still served.
    async fn recount_inherited(&self) -> Result<()> {
        let Rollout { header, targets } = self.view();
        let working: Vec<_> = (0..targets.len()).filter(|at| targets[*at].stage == NodePhase::Working).collect();
        if working.is_empty() || !header.work.kind.drains() {
            return Ok(());
        }
        let states: NodeStates =
            nodes::list(&self.cluster, None).await?.iter().map(|node| state_of(node, &header.pace)).collect();
        for at in working {
            let name = &targets[at].name;
            let is_past_its_drain = job::load(&self.cluster, name).await?.is_some_and(|(record, _)| {
                !record.progress().state.is_active() || record.has_begun::<Uncordon>() || record.has_begun::<Mark>()
            });
            if is_past_its_drain || states.get(name).is_none_or(|node| node.cordoned || !node.ready) {
                continue;
            }
            if let Some(why) = scheduler::obstacle_to(at, self.view().targets, &states, &header.pace) {
                let problem = Problem::new(Code::Busy, why).remedy("bring those back");
                self.end_turn(at, NodePhase::Refused, Some(problem)).await?;
            }
        }
        Ok(())
    }

    /// Until a node has moved on, or for one tick, after which the header is read again.
    async fn rest(&self, tick: Duration) {
        let size = lock(&self.rollout).targets.len().try_into().unwrap_or(u32::MAX);
        let _ = tokio::join!(sleep(REST_FOR_EACH_NODE * size), timeout(tick, self.has_moved.notified()));
    }

    /// Starts nodes until none is left or something is wrong. Those in flight go on regardless.
    async fn schedule(&self, tasks: mpsc::UnboundedSender<Task>) -> Result<End> {
        on_heap(|| self.recount_inherited()).await?;
        let Rollout { header: RolloutMeta { pace, .. }, targets } = &self.view();
        let send = |task| tasks.unbounded_send(task).map_err(Problem::failed);
        let start = |at| send(Task::Run(at));
        targets.iter().enumerate().filter(|(_, target)| target.stage.is_busy()).try_for_each(|(at, _)| start(at))?;
        self.take_back_inherited().await?;
        if let Some(problem) = &self.stops_for {
            return Ok(End::Stopped(problem.clone()));
        }
        let yields = || self.hold.is_some() && self.why_held().is_some();
        if self.phase().await? != Phase::Aborted && !yields() && !self.view().is_halted() {
            self.stage().await?;
        }
        let (mut needs_snapshot, mut is_ready, mut unblocked) = (self.view().needs_snapshot(), false, Instant::now());
        let (mut last_held, mut phase, mut last_heard) = (None, self.header().phase, Instant::now());
        loop {
            // Whoever steers it is heard before each start, and otherwise once a tick.
            let mut decision = self.decide();
            if !matches!(decision, Ok(Next::Wait)) || last_heard.elapsed() >= TICK {
                (phase, last_heard) = (self.phase().await?, Instant::now());
                decision = self.decide();
            }
            let next = match decision {
                _ if phase == Phase::Aborted => return Ok(End::Through),
                Err(problem) => return Ok(End::Stopped(problem)),
                Ok(Next::Finished) if self.header().path.next().is_some() && self.why_held().is_some() => Next::Wait,
                Ok(Next::Finished) => {
                    let Some(stop) = self.header().path.next() else { return Ok(End::Through) };
                    if let Some(problem) = self.pass_stop(stop).await? {
                        return Ok(End::Stopped(problem));
                    }
                    (needs_snapshot, is_ready, unblocked) = (self.view().needs_snapshot(), false, Instant::now());
                    continue;
                }
                Ok(next) => next,
            };
            let held = self.why_held();
            if let Some(why) = held.clone().filter(|_| held != last_held) {
                (self.listener)(&Event::Held { why });
            }
            last_held.clone_from(&held);
            let is_idle = lock(&self.rollout).count(NodePhase::is_busy) == 0;
            match (next, &held) {
                (_, Some(why)) if is_idle && self.hold.is_some() => return Ok(End::Held(why.clone())),
                _ if is_idle && self.hold.is_some() && self.header().waits_for.is_some() => {
                    return Ok(End::Held("its turn".into()));
                }
                _ if is_idle && (held.is_some() || self.header().waits_for.is_some()) => {
                    self.take_back_prepared().await?;
                    if let Some(problem) = on_heap(|| self.wait_idle()).await? {
                        return Ok(End::Stopped(problem));
                    }
                    (needs_snapshot, is_ready, unblocked) = (self.view().needs_snapshot(), false, Instant::now());
                    continue;
                }
                (_, Some(_)) => {
                    self.take_back_prepared().await?;
                    is_ready = false;
                }
                (Next::Start(_), None) if !is_ready => {
                    if let Some(problem) = self.make_ready(std::mem::take(&mut needs_snapshot)).await? {
                        return Ok(End::Stopped(problem));
                    }
                    (is_ready, unblocked) = (true, Instant::now());
                    continue;
                }
                (Next::Start(all), None) => {
                    self.update(&all, |target| {
                        (target.stage, target.started) = (NodePhase::Working, Some(Timestamp::now()))
                    })
                    .await?;
                    all.into_iter().try_for_each(start)?;
                }
                (Next::Blocked(why), None) if unblocked.elapsed().as_secs() > pace.gate_seconds.max(10) => {
                    return Ok(End::Stopped(Problem::blocked(why, "bring those back, or raise the limit")));
                }
                (Next::Blocked(why), None) => {
                    if unblocked.elapsed() > TICK * 4 {
                        self.notes.say(format!("waiting: {why}"));
                    }
                    self.rest(TICK).await;
                    continue;
                }
                (Next::Wait | Next::Finished, None) => {
                    self.due_for_preparing().into_iter().try_for_each(|(at, guard)| send(Task::Prestage(at, guard)))?;
                }
            }
            unblocked = Instant::now();
            self.rest(if held.is_some() { TICK * 2 } else { TICK }).await;
        }
    }

    /// Runs it until it ends or stops. After an error it is unfinished, and any driver can take it over.
    pub async fn run(&self) -> Result<Rollout> {
        self.forget_finished_jobs().await?;
        let ((tasks, due), pace) = (mpsc::unbounded(), self.header().pace);
        let scheduling = async {
            let end = self.schedule(tasks).await?;
            self.take_back_prepared().await.map(|()| end)
        };
        let working = due.map(Ok).try_for_each_concurrent(None, async |task| match task {
            Task::Run(at) => on_heap(|| self.take_turn(at)).await,
            Task::Prestage(at, preparing) => on_heap(|| self.prepare(at, preparing)).await,
        });
        let (end, ()) = tokio::select! {
            ended = futures::future::try_join(scheduling, working).instrument(tracing::info_span!("rollout", id = self.header().id)) => ended?,
            never = keep_watch(&self.cluster, &pace, &self.cache, &self.has_moved) => match never {},
            lost = self.lease.fence.lost() => return Err(lost),
        };
        let stopped_by = match end {
            End::Held(why) => {
                return self.update_header(|header| header.waits_for = Some(why.clone())).await.map(|()| self.view());
            }
            End::Stopped(problem) => Some(problem),
            End::Through => None,
        };
        let rollout = self.view();
        let mut undone = rollout.targets.iter().filter(|target| !target.stage.is_settled());
        let left_behind = undone.find_map(|target| Some(target.problem.clone()?.during(&target.name)));
        let mut problem = stopped_by.or(left_behind);
        if let Some(pool) =
            rollout.header.pool().filter(|_| problem.is_none() && rollout.header.phase != Phase::Aborted)
        {
            problem = crate::settings::Pools::store(&self.cluster, pool, false).await.err();
        }
        self.update_header(|header| {
            (header.problem, header.waits_for) = (problem.clone(), None);
            // A pause must outlast a stop that the controller would end by itself.
            let stays_paused = header.phase == Phase::Paused && header.is_unattended() && problem.is_some();
            if header.phase != Phase::Aborted && !stays_paused {
                header.phase = if problem.is_some() { Phase::Stopped } else { Phase::Succeeded };
            }
        })
        .await?;
        Ok(self.view())
    }
}
