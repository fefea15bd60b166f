//! Planning and driving Rollouts, one at a time, and finishing those that have been aborted or deleted.

use std::sync::Arc;

use jiff::SignedDuration;
use nodeagent_engine::on_heap;
use nodeagent_fleet::{
    lock,
    rollout::{self as engine, Event, Gate, Listener, Local, NodePhase, Pace, Planned, Request, RolloutMeta, WindDown},
};
use nodeagent_proto::{Problem, Result, Retry};
use serde_json::json;

use crate::{
    controller::Controller,
    resources::{RolloutSpec, State, explain},
    rollout_status::{has_failed, summarise},
    view::{Attempt, Backoff, Preview, Seen, Verdict, View, WORK},
};

const WIND_DOWN: &str = "AbortUnfinished";
const SOON: (SignedDuration, SignedDuration) = (SignedDuration::from_secs(2), SignedDuration::from_mins(1));
const LOOK_AGAIN: (SignedDuration, SignedDuration) = (SignedDuration::from_secs(15), SignedDuration::from_mins(10));
/// Each try evicts the pods that can leave, and keeps the node cordoned until the drain's timeout.
const DRAIN_AGAIN: (SignedDuration, SignedDuration) = (SignedDuration::from_mins(2), SignedDuration::from_hours(4));

/// All that an attempt goes by, but the nodes.
pub fn inputs(seen: &Seen, view: &View, now: jiff::Timestamp) -> String {
    let steering = seen.stored.as_ref().map(|it| it.header.is_retry_due).unwrap_or_default();
    let is_held = view.hold(seen.resource.uid(), now).is_some();
    crate::digest(&json!([seen.resource.spec.as_ref().ok(), steering, is_held]))
}

/// Whether the engine's record calls for a driver, where `is_held` keeps further nodes from starting.
fn wants_driver(stored: &engine::Rollout, is_held: bool) -> bool {
    let phase = stored.header.phase;
    match () {
        () if phase.is_final() => false,
        () if stored.count(NodePhase::is_busy) > 0 => true,
        // Its driver has died before it could record the stop.
        () if has_failed(stored) => phase == engine::Phase::Running,
        () => !is_held && phase != engine::Phase::Paused,
    }
}

fn delay(problem: Problem) -> Verdict {
    // A rollout that a person has left waits for them.
    let is_abandoned = problem.finding.as_deref() == Some(nodeagent_proto::id::JOB_ABANDONED);
    if !is_abandoned && (problem.code.retry() == Retry::Soon || problem.code == nodeagent_proto::Code::Superseded) {
        Verdict::Delayed(problem)
    } else {
        Verdict::Blocked(problem)
    }
}

impl Controller {
    /// An aborted rollout that may have nodes in flight or prepared.
    pub(crate) fn due_wind_down(&self, view: &View) -> Option<RolloutMeta> {
        let memory = self.memory();
        // What a restore has brought back was in flight in the past, and the restore's last step deletes it.
        let is_due = |it: &&RolloutMeta| {
            it.phase == engine::Phase::Aborted
                && !memory.wound_down.contains(&it.id)
                && view.restored_since(it.created).is_none()
        };
        view.headers.iter().find(is_due).filter(|_| !memory.is_waiting(WIND_DOWN, self.now())).cloned()
    }

    pub(crate) async fn wind_down(&self, aborted: &RolloutMeta) -> Result<()> {
        let finish = async {
            self.look_for_restore().await;
            self.reconcile().await?;
            if self.view().restored_since(aborted.created).is_some() {
                return Ok(());
            }
            match engine::wind_down(&self.cluster, Ok(self.agents.clone()), aborted, Some(self.shelf()?)).await? {
                WindDown::Planned(planned) => self.drive(*planned).await.map(drop),
                WindDown::Driven { driver } => {
                    Err(Problem::new(nodeagent_proto::Code::Busy, format!("{driver} is ending it")))
                }
                WindDown::Nothing => Ok(()),
            }
        };
        let outcome = on_heap(|| finish).await;
        let mut memory = self.memory();
        memory.wound_down.extend(outcome.is_ok().then(|| aborted.id.clone()));
        memory.note(WIND_DOWN, outcome.clone(), self.now(), SOON.1);
        outcome
    }

    /// The Rollouts that want a look or a driver now, the most pressing first.
    pub(crate) fn due_rollouts<'a>(&self, view: &'a View) -> Vec<&'a Seen> {
        let (now, memory) = (self.now(), self.memory());
        let is_due = |seen: &&Seen| {
            let uid = seen.resource.uid();
            let Some(spec) = seen.resource.spec.as_ref().ok().filter(|_| !seen.phase().is_final()) else {
                return false;
            };
            let attempt = memory.attempts.get(uid).filter(|attempt| attempt.inputs == inputs(seen, view, now));
            attempt.is_none_or(|attempt| now >= attempt.backoff.until)
                && match &seen.stored {
                    Some(stored) => wants_driver(stored, view.hold(uid, now).is_some()),
                    None => matches!(spec.state, State::Plan | State::Run),
                }
        };
        let mut due: Vec<_> = view.rollouts.iter().filter(is_due).collect();
        // A later minor may need the later containerd.
        let rank = |seen: &Seen| {
            ["repair", "containerd", "kubernetes"].iter().position(|it| seen.resource.label(WORK) == Some(it))
        };
        due.sort_by_key(|seen| (!seen.has_nodes_in_flight(), rank(seen).unwrap_or(3)));
        due
    }

    fn listener(&self) -> Listener {
        let (memory, news) = (self.memory.clone(), self.news.clone());
        Arc::new(move |event| {
            tracing::info!(node = event.node(), "{}", nodeagent_proto::printable(event.to_string().trim()));
            if let Event::NodeEnded { node, .. } = event {
                lock(&memory).outdate(node);
            }
            if matches!(event, Event::NodeEnded { .. } | Event::StepStarted { .. }) {
                news.notify_one();
            }
        })
    }

    async fn drive(&self, planned: Planned) -> Result<engine::Rollout> {
        let runner = Arc::new(on_heap(|| planned.begin(self.listener())).await?);
        *lock(&self.runner) = Some(runner.clone());
        let forget_reports = async {
            loop {
                drop(runner.take_reports());
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        };
        let ended = tokio::select! {
            ended = on_heap(|| runner.run()) => ended,
            never = forget_reports => never,
        };
        self.release().await;
        ended
    }

    fn local(&self, seen: &Seen, spec: &RolloutSpec, gate: Gate) -> Result<Local> {
        let (memory, clock) = (self.memory.clone(), self.clock.clone());
        let (uid, makes_way, driven_by) =
            (seen.resource.uid().to_owned(), !seen.is_repair(), json!([spec.pace, spec.gates]));
        let hold = move || {
            let memory = lock(&memory);
            let view = memory.view.as_ref()?;
            let now =
                view.rollouts.iter().find(|it| it.resource.uid() == uid).and_then(|it| it.resource.spec.as_ref().ok());
            let is_edited = now.is_some_and(|now| now.state != State::Run || json!([now.pace, now.gates]) != driven_by);
            let own = (is_edited || (makes_way && memory.is_urgent)).then(|| "its turn".to_owned());
            view.hold(&uid, clock()).map(|why| why.message).or(own)
        };
        // A gate that has been taken out of the spec is no longer wanted.
        let backups = Some(self.shelf()?);
        Ok(Local { gate, skip_gate: true, backups, backup_dir: None, hold: Some(Arc::new(hold)) })
    }

    /// The calendar is stored too, for a person who takes the rollout over.
    fn pace(&self, spec: &RolloutSpec) -> Result<Pace> {
        let freezes = self.view().policy.as_ref().and_then(|policy| Some(policy.spec.as_ref().ok()?.freezes.clone()));
        Ok(Pace { windows: spec.windows.clone(), freezes: freezes.unwrap_or_default(), ..spec.pace.pace()? })
    }

    async fn attempt(&self, seen: &Seen, preview: &mut Option<Arc<Preview>>) -> Result<Verdict> {
        let (resource, spec) = (&seen.resource, seen.resource.spec.as_ref().map_err(Clone::clone)?);
        let (pace, stored) = (self.pace(spec)?, engine::stored(&self.cluster, &resource.id()).await?);
        let is_held = self.view().hold(resource.uid(), self.now()).is_some() || spec.state != State::Run;
        let (is_new, must_end) = (stored.is_none(), stored.as_ref().is_some_and(|stored| wants_driver(stored, true)));
        // A gate that the settings have lost starts no node, and strands none.
        let (gate, lost_gate) = match self.settings.gate(&spec.gates) {
            Err(problem) if must_end => (Gate::default(), Some(problem)),
            gate => (gate?, None),
        };
        let local = self.local(seen, spec, gate.clone())?;
        // Only a Rollout that has a plan to show is spared planning while its gate is closed.
        let objection = if is_held || must_end { None } else { gate.ask(&self.cluster, "").await.err() };
        if let Some(objection) = objection.as_ref().filter(|_| preview.is_some()) {
            return Ok(Verdict::Gated(objection.why.clone()));
        }
        let mut planned = match stored {
            Some(stored) if !wants_driver(&stored, is_held) => return Ok(Verdict::Driven),
            Some(stored) => {
                on_heap(|| engine::plan_take_over(&self.cluster, &self.agents, stored, pace, local)).await?
            }
            None if resource.status.id.is_some() => return Ok(Verdict::Driven),
            None => {
                let request = Request { selection: spec.selection()?, work: spec.job(self.may_rejoin)?, pace, local };
                let names = (resource.id(), resource.name().to_owned());
                on_heap(|| engine::plan_for_resource(&self.cluster, &self.agents, request, names, !is_held)).await?
            }
        };
        let summary = preview.insert(Arc::new(summarise(&planned))).clone();
        if is_new && planned.rollout.targets.is_empty() {
            return Err(Problem::blocked("no node matches its selector", "label one, or make another Rollout"));
        }
        let runnable = planned.check_runnable().map_err(|(node, problem)| node.iter().fold(problem, Problem::during));
        match lost_gate.map_or(runnable, Err) {
            Err(problem) if must_end => planned = planned.only_in_flight(problem),
            Err(problem) => return Err(problem),
            Ok(()) => {}
        }
        let is_approved = !is_new || spec.approved_plan.as_ref().is_none_or(|it| *it == summary.plan.digest);
        match objection {
            _ if must_end => {}
            _ if is_new && spec.state == State::Plan => return Ok(Verdict::Planned),
            _ if summary.counts.waiting == 0 && summary.counts.deferred > 0 => return Ok(Verdict::Deferred),
            _ if !is_approved => return Ok(Verdict::Unapproved),
            _ if is_held => return Ok(Verdict::Planned),
            _ if !planned.has_work() => return Ok(Verdict::NothingToDo),
            Some(objection) => return Ok(Verdict::Gated(objection.why)),
            None => {}
        }
        // Planning takes time, in which anything may have been edited or restored.
        self.look_for_restore().await;
        self.reconcile().await?;
        let view = self.view();
        let now = view.rollouts.iter().find(|other| other.resource.uid() == resource.uid());
        let is_as_planned =
            now.is_some_and(|now| !now.phase().is_final() && json!(now.resource.spec.as_ref().ok()) == json!(spec));
        if view.restored_since(resource.created()).is_some()
            || (!must_end && (!is_as_planned || view.hold(resource.uid(), self.now()).is_some()))
        {
            return Ok(Verdict::Planned);
        }
        self.remember(seen, Verdict::Driven, preview.clone(), None);
        self.memory().driving = Some(resource.uid().into());
        tracing::info!(rollout = resource.name(), "{}", planned.rollout.header.title());
        let ended = self.drive(planned).await;
        self.memory().driving = None;
        let ended = ended?;
        let was_drained = ended.targets.iter().any(|it| it.stage == NodePhase::Deferred && it.started.is_some());
        let pause = (ended.header.phase == engine::Phase::Stopped).then_some(if was_drained {
            DRAIN_AGAIN
        } else {
            LOOK_AGAIN
        });
        self.remember(seen, Verdict::Driven, preview.clone(), pause);
        Ok(Verdict::Driven)
    }

    fn remember(
        &self,
        seen: &Seen,
        verdict: Verdict,
        preview: Option<Arc<Preview>>,
        pause: Option<(SignedDuration, SignedDuration)>,
    ) {
        let (view, now, uid) = (self.view(), self.now(), seen.resource.uid());
        // Driving it has used up a person's word to try again.
        let current =
            view.rollouts.iter().find(|it| it.resource.uid() == uid).filter(|_| matches!(verdict, Verdict::Driven));
        let inputs = inputs(
            &Seen { resource: seen.resource.clone(), stored: current.unwrap_or(seen).stored.clone() },
            &view,
            now,
        );
        let mut memory = self.memory();
        let is_alike = |before: &&Attempt| std::mem::discriminant(&before.verdict) == std::mem::discriminant(&verdict);
        let before = memory.attempts.get(uid).filter(is_alike).map_or(Backoff::default(), |before| before.backoff);
        let backoff = pause.map_or(before, |(first, most)| before.longer(now, first, most));
        memory.attempts.insert(uid.into(), Attempt { inputs, verdict, preview, backoff });
    }

    /// Plans the Rollout, and drives it if it may go, until it ends, stops or is held.
    pub(crate) async fn attend(&self, seen: &Seen) {
        let mut preview = self.memory().attempts.get(seen.resource.uid()).and_then(|attempt| attempt.preview.clone());
        let verdict = on_heap(|| self.attempt(seen, &mut preview)).await.unwrap_or_else(|problem| {
            tracing::warn!(rollout = seen.resource.name(), "{}", explain(&problem));
            delay(problem)
        });
        let pause = match &verdict {
            Verdict::Driven => return,
            _ if seen.has_nodes_in_flight() => SOON,
            Verdict::Delayed(_) | Verdict::Gated(_) => SOON,
            Verdict::Planned | Verdict::Unapproved | Verdict::NothingToDo => {
                (LOOK_AGAIN.1, self.settings.updates_every.0.max(LOOK_AGAIN.1))
            }
            Verdict::Deferred | Verdict::Blocked(_) => LOOK_AGAIN,
        };
        self.remember(seen, verdict, preview, Some(pause));
    }
}
