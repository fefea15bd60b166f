//! Driving a rollout: the Lease, the staging, and starting each node when its time has come.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, channel::mpsc};
use jiff::Timestamp;
use nodeagent_client::outcome;
use nodeagent_engine::Notes;
use nodeagent_proto::{Code, Problem, Result};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    Gate, Header, LEASE, Phase, Planned, Rollout, Stage, Target, Work,
    ahead::{Ahead, Preparing},
    schedule::{self, Next},
    sights::{Lookout, keep_watch},
    store, window,
};
use crate::{
    Agents, Cluster, Mirror, ask_each, for_each,
    lease::{Holder, Lease},
    lock,
    nodes::{self, Summary},
    random_name,
    upgrade::{Record, Report, Setting, take_snapshot},
};

const FORGOTTEN_AT_ONCE: usize = 32;
const TICK: Duration = Duration::from_millis(500);
/// Before the first change there is nothing to recover from, so a gate that fails is not given long.
const FIRST_GATE: Duration = Duration::from_secs(10);

/// Is told what happens, on a node or to the whole.
pub type Notice = Arc<dyn Fn(Option<&str>, &str) + Send + Sync>;

/// A rollout whose Lease is held.
pub struct Drive {
    pub(super) cluster: Cluster,
    pub(super) agents: Agents,
    pub(super) gate: Gate,
    pub(super) setting: Setting,
    pub(super) work: Work,
    pub(super) holder: Holder,
    pub(super) notice: Notice,
    pub(super) rollout: Arc<Mutex<Rollout>>,
    pub(super) reports: Mutex<Vec<Report>>,
    notes: Notes,
    lease: Lease,
    /// Targets as they will be once their shard is written.
    unsaved: Mutex<BTreeMap<usize, Target>>,
    lookout: Mutex<Lookout>,
    one_write_at_a_time: tokio::sync::Mutex<()>,
    pub(super) ahead: Arc<Mutex<Ahead>>,
    pub(super) has_moved: Arc<Notify>,
}

/// What the scheduler hands out, each for the target at that place.
enum Errand {
    Turn(usize),
    Prepare(usize, Preparing),
}

impl Planned {
    /// Takes the Lease, waiting out a dead driver's, and stores the rollout under a new epoch.
    pub async fn begin(self, notice: Notice) -> Result<Drive> {
        self.check_runnable().map_err(|(_, problem)| problem)?;
        let Self { cluster, agents, gate, setting, found, mut rollout, .. } = self;
        let say = notice.clone();
        let notes = Notes::new(move |text| say(None, text));
        let waiting = notes.clone();
        let (cluster, mut holder) = (cluster.patient(move |text| waiting.say(text)), Holder::new(&agents));
        cluster.ensure_namespace().await?;
        let lease = Lease::acquire(&cluster, LEASE, "the cluster's rollout", &holder, |text| notes.say(text)).await?;
        let cluster = cluster.fenced(lease.fence.clone());
        // That driver's writes were fenced by the Lease that is now ours.
        holder.succeeds = std::mem::replace(&mut rollout.header.driver, holder.name.clone());
        rollout.header.epoch += 1;
        if let Err(problem) = take_over(&cluster, &rollout, found.as_ref()).await {
            lease.release().await;
            return Err(problem);
        }
        Ok(Drive {
            work: rollout.header.work.at(rollout.header.exact.as_ref()),
            rollout: Arc::new(Mutex::new(rollout)),
            reports: Mutex::default(),
            unsaved: Mutex::default(),
            lookout: Mutex::default(),
            one_write_at_a_time: tokio::sync::Mutex::default(),
            ahead: Arc::default(),
            has_moved: Arc::default(),
            cluster,
            agents,
            gate,
            setting,
            holder,
            notice,
            notes,
            lease,
        })
    }
}

async fn take_over(cluster: &Cluster, rollout: &Rollout, found: Option<&Rollout>) -> Result<()> {
    let mark = |header: &Header| (header.id.clone(), header.epoch, header.phase);
    let latest = store::latest(cluster).await?;
    let mut is_unchanged = latest.as_ref().map(mark) == found.map(|found| mark(&found.header));
    if let Some((header, found)) = latest.clone().zip(found).filter(|(header, _)| header.id == rollout.header.id) {
        let stages = |rollout: &Rollout| rollout.targets.iter().map(|target| target.stage).collect::<Vec<_>>();
        is_unchanged &= stages(&store::with_targets(cluster, header).await?) == stages(found);
    }
    if !is_unchanged {
        let problem =
            Problem::new(Code::PlanChanged, "another command has worked on a rollout since the plan was shown");
        return Err(problem.remedy("see `nodeagent rollouts show`, or run the same command again"));
    }
    if let Some(replaced) = latest.as_ref().filter(|header| header.id != rollout.header.id && !header.phase.is_final())
    {
        super::abort(cluster, &replaced.id, &rollout.header.by).await?;
    }
    store::save(cluster, rollout, latest.as_ref()).await
}

impl Drive {
    pub fn view(&self) -> Rollout {
        lock(&self.rollout).clone()
    }

    /// Of the jobs that this driver has run.
    pub fn take_reports(&self) -> Vec<Report> {
        std::mem::take(&mut lock(&self.reports))
    }

    pub(super) fn header(&self) -> Header {
        lock(&self.rollout).header.clone()
    }

    pub(super) async fn update_header(&self, change: impl Fn(&mut Header)) -> Result<()> {
        let header = store::edit_own_header(&self.cluster, &self.header(), change).await?;
        lock(&self.rollout).header = header;
        Ok(())
    }

    /// Nothing acts on the change before it is stored. Changes that come during one write share the next.
    pub(super) async fn update(&self, places: &[usize], change: impl Fn(&mut Target)) -> Result<()> {
        for &at in places {
            let mut target = lock(&self.rollout).targets[at].clone();
            change(&mut target);
            lock(&self.unsaved).insert(at, target);
        }
        let _one_at_a_time = self.one_write_at_a_time.lock().await;
        for at in places.iter().filter(|at| lock(&self.unsaved).contains_key(at)) {
            self.save_shard(at / store::SHARD_SIZE).await?;
        }
        Ok(())
    }

    async fn save_shard(&self, shard: usize) -> Result<()> {
        let span = shard * store::SHARD_SIZE..self.header().size.min((shard + 1) * store::SHARD_SIZE);
        let changed: Vec<_> = lock(&self.unsaved).range(span.clone()).map(|(at, new)| (*at, new.clone())).collect();
        let mut targets = lock(&self.rollout).targets[span.clone()].to_vec();
        changed.iter().for_each(|(at, new)| targets[at - span.start] = new.clone());
        store::save_shard(&self.cluster, &self.header(), shard, &targets).await?;
        for (at, new) in changed {
            lock(&self.unsaved).remove(&at);
            lock(&self.rollout).targets[at] = new;
        }
        self.has_moved.notify_one();
        Ok(())
    }

    /// Takes in what others have asked for.
    pub(super) async fn phase(&self) -> Result<Phase> {
        let stored = store::header(&self.cluster, &self.header().id).await?;
        let header = &mut lock(&self.rollout).header;
        // Deleting a rollout by hand is as good as aborting it.
        (header.phase, header.steered_by) =
            stored.map_or((Phase::Aborted, None), |stored| (stored.phase, stored.steered_by));
        Ok(header.phase)
    }

    /// An earlier driver may have died between the end of a node's turn and the removal of its record.
    async fn forget_finished_jobs(&self) -> Result<()> {
        let mut done = self.view().targets;
        done.retain(|target| target.stage.is_settled() && target.ended.is_some());
        let forget = async |target: &Target| Record::forget_spent(&self.cluster, &target.name).await;
        for_each(&done, FORGOTTEN_AT_ONCE, forget).await.into_iter().collect()
    }

    /// Returns the first node's problem, if any has one.
    async fn stage(&self) -> Result<Option<Problem>> {
        let due: Vec<_> =
            self.view().targets.into_iter().enumerate().filter(|(_, target)| target.stage == Stage::Waiting).collect();
        let Some(intent) = self.work.staging().filter(|_| !due.is_empty()) else { return Ok(None) };
        self.notes.say(format!("downloading and checking packages on {} of the nodes", due.len()));
        let mirror = Mirror::new();
        let download = async |(_, Target { name, .. }): &(usize, Target)| {
            let address = nodes::get(&self.cluster, name).await.ok().and_then(|node| Summary::of(&node).address);
            // A node whose job is half done has its packages, and may have no Node.
            if Record::load(&self.cluster, name).await?.is_some() {
                return Ok(());
            }
            let agent = self.agents.client(name, address.as_deref())?;
            let _seat = mirror.seat_for(&agent).await;
            let begun = agent.submit(&intent.clone().into(), &random_name(16)).await?;
            outcome(&agent.follow(&begun.id, &|_| {}, &|_| {}).await?, name)
        };
        let mut first = None;
        for ((at, target), staged) in due.iter().zip(ask_each(&due, download).await) {
            if let Err(problem) = staged {
                self.end_turn(*at, Stage::Refused, Some(problem.clone())).await?;
                first = first.or(Some(problem.during(&target.name)));
            }
        }
        Ok(first)
    }

    /// What must hold before a node starts after a time with none in flight.
    async fn make_ready(&self, needs_snapshot: bool) -> Result<Option<Problem>> {
        let limit = Duration::from_secs(self.header().pace.gate_seconds);
        let limit = if self.view().count(|stage| stage == Stage::Done || stage.is_busy()) == 0 {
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

    pub(super) async fn note_backup(&self, place: String) -> Result<()> {
        self.notes.say(&place);
        self.update_header(|header| header.backups.extend((!header.backups.contains(&place)).then(|| place.clone())))
            .await
    }

    fn decide(&self) -> Result<Next, Problem> {
        let (Rollout { header, targets }, lookout) = (&*lock(&self.rollout), lock(&self.lookout));
        if let Some(failed) = schedule::fatal_failure(targets, &header.pace) {
            return Err(failed.problem.clone().unwrap_or(Problem::failed("it failed")).during(&failed.name));
        }
        Ok(match schedule::next(targets, &lookout.sights, &header.pace, header.work.drains()) {
            Next::Start(_) | Next::Blocked(_) if !lookout.is_current => {
                Next::Blocked("the cluster's nodes cannot be watched".into())
            }
            next => next,
        })
    }

    /// Until a node has moved on, or for one tick, after which the header is read again.
    async fn rest(&self, tick: Duration) {
        let _ = timeout(tick, self.has_moved.notified()).await;
    }

    /// Starts nodes until none is left or something is wrong, which it returns. Those in flight go on regardless.
    async fn schedule(&self, errands: mpsc::UnboundedSender<Errand>) -> Result<Option<Problem>> {
        let rollout = self.view();
        let (Rollout { header: Header { pace, .. }, targets }, mut needs_snapshot) =
            (&rollout, rollout.needs_snapshot());
        let send = |errand| errands.unbounded_send(errand).map_err(Problem::failed);
        let start = |at| send(Errand::Turn(at));
        targets.iter().enumerate().filter(|(_, target)| target.stage.is_busy()).try_for_each(|(at, _)| start(at))?;
        self.take_back_inherited().await?;
        if self.phase().await? != Phase::Aborted
            && let Some(problem) = self.stage().await?
        {
            return Ok(Some(problem));
        }
        let (mut is_ready, mut unblocked) = (false, Instant::now());
        loop {
            let phase = self.phase().await?;
            let next = match self.decide() {
                _ if phase == Phase::Aborted => return Ok(None),
                Err(problem) => return Ok(Some(problem)),
                Ok(Next::Finished) => return Ok(None),
                Ok(next) => next,
            };
            let paused = (phase == Phase::Paused).then(|| {
                format!(
                    "paused by {}; `nodeagent rollouts resume` goes on",
                    self.header().steered_by.unwrap_or_default()
                )
            });
            let held = paused.or_else(|| window::closed(&pace.windows, Timestamp::now()));
            match (next, &held) {
                (_, Some(why)) => {
                    self.notes.say(format!("no further node starts: {why}"));
                    self.take_back_prepared().await?;
                    is_ready = false;
                }
                (Next::Start(_), None) if !is_ready => {
                    if let Some(problem) = self.make_ready(std::mem::take(&mut needs_snapshot)).await? {
                        return Ok(Some(problem));
                    }
                    (is_ready, unblocked) = (true, Instant::now());
                    continue;
                }
                (Next::Start(all), None) => {
                    self.update(&all, |target| {
                        (target.stage, target.started) = (Stage::Working, Some(Timestamp::now()))
                    })
                    .await?;
                    all.into_iter().try_for_each(start)?;
                }
                (Next::Blocked(why), None) if unblocked.elapsed().as_secs() > pace.gate_seconds.max(10) => {
                    return Ok(Some(Problem::blocked(why, "bring those back, or raise the limit")));
                }
                (Next::Blocked(why), None) => {
                    if unblocked.elapsed() > TICK * 4 {
                        self.notes.say(format!("waiting: {why}"));
                    }
                    self.rest(TICK).await;
                    continue;
                }
                (Next::Wait | Next::Finished, None) => {
                    self.due_for_preparing()
                        .into_iter()
                        .try_for_each(|(at, guard)| send(Errand::Prepare(at, guard)))?;
                }
            }
            unblocked = Instant::now();
            self.rest(if held.is_some() { TICK * 2 } else { TICK }).await;
        }
    }

    /// Runs it until it ends or stops. After an error it is unfinished, and any driver can take it over.
    pub async fn run(&self) -> Result<Rollout> {
        self.forget_finished_jobs().await?;
        let ((errands, due), pace) = (mpsc::unbounded(), self.header().pace);
        let scheduling = async {
            let stopped_by = self.schedule(errands).await?;
            self.take_back_prepared().await.map(|()| stopped_by)
        };
        let working = due.map(Ok).try_for_each_concurrent(None, async |errand| match errand {
            Errand::Turn(at) => Box::pin(self.take_turn(at)).await,
            Errand::Prepare(at, preparing) => Box::pin(self.prepare(at, preparing)).await,
        });
        let (stopped_by, ()) = tokio::select! {
            ended = futures::future::try_join(scheduling, working) => ended?,
            never = keep_watch(&self.cluster, &pace, &self.lookout, &self.has_moved) => match never {},
            lost = self.lease.fence.lost() => return Err(lost),
        };
        let rollout = self.view();
        let mut undone = rollout.targets.iter().filter(|target| !target.stage.is_settled());
        let left_behind = undone.find_map(|target| Some(target.problem.clone()?.during(&target.name)));
        let problem = stopped_by.or(left_behind);
        self.update_header(|header| {
            header.problem = problem.clone();
            if header.phase != Phase::Aborted {
                header.phase = if problem.is_some() { Phase::Stopped } else { Phase::Succeeded };
            }
        })
        .await?;
        Ok(self.view())
    }

    /// Lets the next driver start at once.
    pub async fn release(&self) {
        self.lease.release().await;
    }
}
