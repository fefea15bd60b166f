//! A rollout whose Lease is held, and what it stores as it goes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use futures::channel::oneshot;
use jiff::Timestamp;
use nodeagent_engine::Notes;
use nodeagent_proto::{Code, Problem, Result};
use tokio::sync::Notify;

use super::{
    event::{Event, Listener},
    gate::Gate,
    node_cache::NodeCache,
    preview::{Hold, Planned},
    status::{NodePhase, Phase, Rollout, RolloutMeta, Target},
    store,
};
use crate::{
    Agents, Cluster,
    cluster::lease::{Holder, Lease},
    job::{Budget, JobSpec, PlanContext, Report},
    lock,
};

/// By place among the targets.
#[derive(Default)]
pub(super) struct InFlight {
    /// Nodes that have got as far as their cordon, or their mark.
    pub out_of_service: BTreeSet<usize>,
    /// Those of them that are not cordoned.
    pub returned: BTreeSet<usize>,
    /// Waiting nodes that may have been prepared. Each receiver is woken when the preparing has ended.
    pub prestaged: BTreeMap<usize, oneshot::Receiver<()>>,
}

/// How far a node's job got. An error beside it ends the whole run, and not just the node's turn.
pub(super) enum Ran<T> {
    Through(T),
    /// It could not begin.
    NotBegun(Problem),
}

/// The one driver of a rollout. Dropping it, or the future of [`Self::run`], is as safe as a crash: the rollout then
/// shows as interrupted, and any machine can take it over. [`Self::release`] saves that one ten seconds.
pub struct RolloutRunner {
    pub(super) cluster: Cluster,
    pub(super) agents: Agents,
    pub(super) gate: Gate,
    pub(super) hold: Option<Hold>,
    pub(super) context: PlanContext,
    pub(super) budget: Arc<Budget>,
    pub(super) listener: Listener,
    pub(super) rollout: Arc<Mutex<Rollout>>,
    pub(super) reports: Mutex<Vec<Report>>,
    pub(super) notes: Notes,
    pub(super) lease: Lease,
    pub(super) cache: Mutex<NodeCache>,
    pub(super) in_flight: Arc<Mutex<InFlight>>,
    pub(super) has_moved: Arc<Notify>,
    pub(super) stops_for: Option<Problem>,
    /// Targets as they will be once their shard is written.
    unsaved: Mutex<BTreeMap<usize, Target>>,
    /// The resource version that each shard was last written at. Its lock lets one write through at a time.
    shard_versions: tokio::sync::Mutex<BTreeMap<usize, String>>,
}

/// Why the calendar lets no node start now.
pub(super) fn closed(header: &RolloutMeta, hold: Option<&Hold>) -> Option<String> {
    hold.map_or_else(|| header.pace.calendar().closed(Timestamp::now()), |hold| hold())
}

impl Planned {
    /// Takes the Lease, waiting out a dead driver's, and stores the rollout under a new epoch. Unless its window is closed
    /// it takes the cluster's disruption budget too. After an error nothing has been changed.
    pub async fn begin(self, listener: Listener) -> Result<RolloutRunner> {
        self.check_runnable().map_err(|(_, problem)| problem)?;
        let Self { cluster, agents, gate, hold, mut context, found, newest, mut rollout, stops_for, .. } = self;
        let notes = Notes::new({
            let listener = listener.clone();
            move |text| listener(&Event::Note { node: None, text: text.into() })
        });
        let cluster = cluster.patient({
            let notes = notes.clone();
            move |text| notes.say(text)
        });
        let mut holder = Holder::for_rollout(&agents.identity.principal.name);
        let lease =
            Lease::acquire(&cluster, &rollout.header.lease(), "this rollout", &holder, |text| notes.say(text)).await?;
        let cluster = cluster.fenced(lease.fence.clone()).remembering_briefly();
        // That driver's writes were fenced by the Lease that is now ours.
        holder.succeeds = std::mem::replace(&mut rollout.header.driver, holder.name.clone());
        Budget::free_from_dead_holder(&lease).await;
        let is_idle = rollout.count(NodePhase::is_busy) == 0;
        let header = &mut rollout.header;
        header.epoch += 1;
        header.waits_for = closed(header, hold.as_ref()).filter(|_| is_idle);
        if header.phase == Phase::Planned {
            header.phase = Phase::Running;
        }
        context.rollout.iter_mut().for_each(|rollout| rollout.is_under_way = true);
        let budget = Arc::new(Budget::new(holder));
        let store = async {
            if rollout.header.waits_for.is_none() && rollout.header.phase != Phase::Aborted {
                budget.acquire(&cluster, &notes).await?;
            }
            take_over(&cluster, &rollout, found.as_ref(), newest.as_ref()).await
        };
        if let Err(problem) = store.await {
            tokio::join!(budget.release(), lease.release());
            return Err(problem);
        }
        Ok(RolloutRunner {
            rollout: Arc::new(Mutex::new(rollout)),
            reports: Mutex::default(),
            unsaved: Mutex::default(),
            cache: Mutex::default(),
            shard_versions: tokio::sync::Mutex::default(),
            in_flight: Arc::default(),
            has_moved: Arc::default(),
            stops_for,
            cluster,
            agents,
            gate,
            hold,
            context,
            budget,
            listener,
            notes,
            lease,
        })
    }
}

async fn take_over(
    cluster: &Cluster,
    rollout: &Rollout,
    found: Option<&Rollout>,
    newest: Option<&String>,
) -> Result<()> {
    let Some(found) = found else {
        store::enter(cluster, &rollout.header.id, newest).await?;
        return store::save(cluster, rollout, None).await;
    };
    let gist = |Rollout { header, targets }: &Rollout| {
        let phase = if header.phase == Phase::Interrupted { Phase::Running } else { header.phase };
        (header.epoch, phase, targets.iter().map(|target| target.stage).collect::<Vec<_>>())
    };
    let header = store::header(cluster, &found.header.id).await?.ok_or_else(store::changed_since_preview)?;
    let stored = store::with_targets(cluster, header).await?;
    if gist(&stored) != gist(found) {
        return Err(store::changed_since_preview());
    }
    store::save(cluster, rollout, Some(&stored.header)).await
}

impl RolloutRunner {
    /// As it stands, with the step of each node in flight.
    pub fn view(&self) -> Rollout {
        lock(&self.rollout).clone()
    }

    /// The same with no copy. `look` must not call the runner.
    pub fn show(&self, look: impl FnOnce(&Rollout)) {
        look(&lock(&self.rollout));
    }

    /// Of the jobs that this driver has run.
    pub fn take_reports(&self) -> Vec<Report> {
        std::mem::take(&mut lock(&self.reports))
    }

    /// Not kept apart, since planning again may fix a patch's versions afresh.
    pub(super) fn spec(&self) -> JobSpec {
        lock(&self.rollout).header.job()
    }

    pub(super) fn header(&self) -> RolloutMeta {
        lock(&self.rollout).header.clone()
    }

    pub(super) async fn update_header(&self, change: impl Fn(&mut RolloutMeta)) -> Result<()> {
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
        let mut versions = self.shard_versions.lock().await;
        for at in places.iter().filter(|at| lock(&self.unsaved).contains_key(at)) {
            self.save_shard(at / store::SHARD_SIZE, &mut versions).await?;
        }
        Ok(())
    }

    async fn save_shard(&self, shard: usize, versions: &mut BTreeMap<usize, String>) -> Result<()> {
        let span = shard * store::SHARD_SIZE..self.header().size.min((shard + 1) * store::SHARD_SIZE);
        let changed: Vec<_> = lock(&self.unsaved).range(span.clone()).map(|(at, new)| (*at, new.clone())).collect();
        let mut targets = lock(&self.rollout).targets[span.clone()].to_vec();
        changed.iter().for_each(|(at, new)| targets[at - span.start] = new.clone());
        let written =
            store::replace_shard(&self.cluster, &self.header(), (shard, versions.remove(&shard)), &targets).await?;
        versions.extend(written.map(|version| (shard, version)));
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

    pub(super) async fn note_backup(&self, place: String) -> Result<()> {
        self.notes.say(&place);
        self.update_header(|header| header.backups.extend((!header.backups.contains(&place)).then(|| place.clone())))
            .await
    }

    /// After an error or an interruption: how that leaves the rollout, and how to go on.
    pub fn unfinished(&self, problem: Problem) -> Problem {
        if problem.code == Code::Superseded {
            return problem;
        }
        let Rollout { header: RolloutMeta { id, .. }, targets } = self.view();
        let cordoned: Vec<_> =
            targets.iter().filter(|target| target.left_cordoned).map(|target| &*target.name).collect();
        let cordoned =
            if cordoned.is_empty() { String::new() } else { format!(", and leaves {} cordoned", cordoned.join(", ")) };
        problem
            .state(format!("rollout {id} is unfinished{cordoned}; an operation that has begun on a node goes on by itself, and the rest waits"))
            .remedy(format!("run the same command, or `nodeagent rollouts resume {id}` or `abort` from any machine"))
    }

    /// Lets the next driver start at once. A rollout that has not ended is interrupted from then on.
    pub async fn release(&self) {
        tokio::join!(self.budget.release(), self.lease.release());
        let rollout = &mut *lock(&self.rollout);
        if rollout.header.phase == Phase::Running {
            rollout.header.phase = Phase::Interrupted;
        }
        let in_flight = lock(&self.in_flight);
        in_flight
            .out_of_service
            .difference(&in_flight.returned)
            .for_each(|at| rollout.targets[*at].left_cordoned = true);
    }
}
