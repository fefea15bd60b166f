//! One node's turn in a rollout: its job, and then the gate. The job's record stays until the turn's end is stored, so
//! a driver that takes over finds out how far it got.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use nodeagent_client::ROLLED_BACK;
use nodeagent_engine::Notes;
use nodeagent_proto::{Change, Code, Plan, Problem, Result, State};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Drive, Phase, Stage, Target,
    workloads::{self, Workload},
};
use crate::{
    Observer, lock,
    nodes::{self, Summary},
    upgrade::{Job, Record, Report, Session, plan_rollback_within},
};

/// The fact that names the workloads which a job's drain moves.
const WORKLOADS: &str = "workloads";
pub(super) const GATE: &str = "[gate] Wait for its workloads and the checks";
/// Even a short wait lets one round of checks finish.
const SHORTEST_ROUND: Duration = Duration::from_secs(15);

/// The outer error ends the whole drive; the inner one ends only the node's turn.
type Verdict<T> = Result<Result<T, (Stage, Problem)>>;

impl Drive {
    /// Shows what a node is doing now.
    fn show_step(&self, at: usize) -> impl Fn(String) + Send + Sync + use<> {
        let (rollout, notice) = (self.rollout.clone(), self.notice.clone());
        move |step| {
            let name = {
                let target = &mut lock(&rollout).targets[at];
                target.step = Some(step.clone());
                target.name.clone()
            };
            notice(Some(&name), &step);
        }
    }

    pub(super) fn notes_of(&self, node: &str) -> Notes {
        let (notice, node) = (self.notice.clone(), node.to_owned());
        Notes::new(move |text| notice(Some(&node), &format!("  {text}")))
    }

    /// The outer error ends the whole drive; the inner one says why the job could not begin.
    pub(super) async fn with_session<T>(
        &self,
        job: Job,
        observer: Observer,
        work: impl AsyncFnOnce(&Session) -> T,
    ) -> Result<Result<T>> {
        let ran = match Box::pin(job.begin_as(&self.holder, observer)).await {
            Ok(session) => {
                // On the heap, or a thread's usual 2 MiB of stack would not do for a debug build.
                let ran = Box::pin(work(&session)).await;
                session.release().await;
                Ok(ran)
            }
            Err(problem) => Err(problem),
        };
        // Whatever came of losing the Lease or the apiserver is no verdict on the node.
        self.cluster.confirm_lease().await.map(|()| ran)
    }

    async fn run_job(&self, at: usize, node: &str, job: Job) -> Verdict<Report> {
        let (plan, show, notes) = (job.plan().clone(), self.show_step(at), self.notes_of(node));
        let untouched = if job.progress().steps.is_empty() { Stage::Refused } else { Stage::Failed };
        let (ahead, has_moved) = (self.ahead.clone(), self.has_moved.clone());
        let observer = move |change: &Change| match change {
            Change::StepStarted { step } => {
                if step == "cordon" {
                    lock(&ahead).out_of_service.insert(at);
                    has_moved.notify_one();
                }
                show(plan.label(step));
            }
            Change::Note { text, .. } => notes.say(text),
            _ => {}
        };
        Ok(match self.with_session(job, Arc::new(observer), Session::run_and_keep_record).await? {
            Ok(ran) => ran.map_err(|problem| (Stage::Failed, problem.state("its job is unfinished"))),
            Err(problem) => Err((untouched, problem)),
        })
    }

    /// Returns why not, if the workloads are not back or a check does not pass within `limit`.
    pub(super) async fn wait_for_gate(
        &self,
        node: &str,
        mut moved: Vec<Workload>,
        limit: Duration,
        notes: &Notes,
    ) -> Result<Option<String>> {
        let started = Instant::now();
        loop {
            let why = match workloads::first_short(&self.cluster, &mut moved).await? {
                Some(short) => short.into(),
                None => match timeout(limit.saturating_sub(started.elapsed()).max(SHORTEST_ROUND), self.gate.ask(node))
                    .await
                {
                    Ok(Ok(())) => return Ok(None),
                    Ok(Err(objection)) => objection,
                    Err(_) => "a check of the gate does not end".to_owned().into(),
                },
            };
            notes.say(format!("waiting: {}{}{}", why.why, if why.output.is_empty() { "" } else { ": " }, why.output));
            if started.elapsed() >= limit {
                return Ok(Some(why.why));
            }
            sleep((started.elapsed() / 4).clamp(Duration::from_millis(250), Duration::from_secs(5))).await;
        }
    }

    async fn pass_gate(&self, at: usize, target: &Target, plan: &Plan) -> Result<Option<String>> {
        let (pace, show, notes) = (self.header().pace, self.show_step(at), self.notes_of(&target.name));
        let moved = || plan.facts.get(WORKLOADS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let wait = || self.wait_for_gate(&target.name, moved(), Duration::from_secs(pace.gate_seconds), &notes);
        show(GATE.into());
        // Not a condition, since a node that is down would hold it up for good.
        let patience = Instant::now() + Duration::from_secs(pace.gate_seconds);
        while target.control_plane
            && self.work.upgrade().is_some()
            && Instant::now() < patience
            && workloads::proxy_is_being_replaced(&self.cluster).await?
        {
            notes.say("waiting for the new kube-proxy to run on every node");
            sleep(Duration::from_millis(500)).await;
        }
        let objection = wait().await?;
        if objection.is_some() || !target.canary || pace.canary_seconds == 0 {
            return Ok(objection);
        }
        show(format!("[gate] Let the canary serve for {} s", pace.canary_seconds));
        let since = Instant::now();
        while since.elapsed().as_secs() < pace.canary_seconds && self.phase().await? != Phase::Aborted {
            sleep(Duration::from_secs(1)).await;
        }
        if !nodes::get(&self.cluster, &target.name).await.is_ok_and(|node| Summary::of(&node).ready) {
            return Ok(Some("the node is no longer Ready".into()));
        }
        wait().await
    }

    /// `None` if there turns out to be nothing to do.
    async fn do_job(&self, at: usize, node: &str) -> Verdict<Option<Plan>> {
        self.show_step(at)("Check the node again".into());
        if let Some(problem) = Box::pin(self.take_back_if_outdated(at)).await? {
            return Ok(Err((Stage::Failed, problem)));
        }
        let planned = async {
            let mut job = self.work.plan(&self.cluster, &self.agents, node, &self.setting).await?;
            if job.plan().step("drain").is_some() {
                job.note_fact(WORKLOADS, serde_json::json!(workloads::on_node(&self.cluster, node).await?).to_string());
            }
            job.plan().check_runnable().map(|()| job)
        };
        let job = match planned.await {
            Ok(job) if job.plan().steps.is_empty() => return Ok(Ok(None)),
            Ok(job) => job,
            // The autoscaler may have removed it meanwhile.
            Err(_) if self.cluster.get::<nodes::Node>(&self.cluster.all(), node).await?.is_none() => {
                return Ok(Ok(None));
            }
            Err(problem) => return Ok(Err((Stage::Refused, problem))),
        };
        let report = match self.run_job(at, node, job).await? {
            Ok(report) => report,
            Err(failure) => return Ok(Err(failure)),
        };
        if let Some(dir) = report.progress.steps.iter().find_map(|step| step.output["backup"].as_str()) {
            self.note_backup(format!("etcd snapshot and keys of {node} in {dir}")).await?;
        }
        let host_state = report.progress.problem.as_ref().and_then(|problem| problem.state.as_deref());
        let stage = match report.progress.state {
            State::Refused if host_state == Some(ROLLED_BACK) => Stage::RolledBack,
            State::Refused => Stage::Refused,
            State::RolledBack => Stage::RolledBack,
            _ => Stage::Failed,
        };
        let verdict = report.outcome().map(|()| Some(report.plan.clone())).map_err(|problem| (stage, problem));
        lock(&self.reports).push(report);
        Ok(verdict)
    }

    /// Takes back a canary's upgrade, which went well as far as the node itself can tell.
    async fn roll_back(&self, at: usize, node: &str, why: Problem) -> Result<()> {
        Record::forget_spent(&self.cluster, node).await?;
        let Some(options) = self.work.upgrade() else { return self.end_turn(at, Stage::Failed, Some(why)).await };
        let planned = plan_rollback_within(&self.cluster, &self.agents, node, &options.care, &self.setting);
        let outcome = match Box::pin(planned).await {
            Ok(job) if job.plan().steps.is_empty() => Ok(()),
            Ok(job) => {
                self.run_job(at, node, job).await?.map_err(|(_, problem)| problem).and_then(|report| report.outcome())
            }
            Err(problem) => Err(problem),
        };
        match outcome {
            Ok(()) => self.end_turn(at, Stage::RolledBack, Some(why.state("rolled back, and serving"))).await?,
            Err(worse) => {
                let why = why
                    .state(format!("it could not be rolled back: {worse}"))
                    .remedy(format!("run `nodeagent rollback {node}`"));
                self.end_turn(at, Stage::Failed, Some(why)).await?;
            }
        }
        Record::forget_spent(&self.cluster, node).await
    }

    pub(super) async fn end_turn(&self, at: usize, stage: Stage, problem: Option<Problem>) -> Result<()> {
        let ended = Some(Timestamp::now());
        lock(&self.ahead).out_of_service.remove(&at);
        self.update(&[at], |target| {
            *target = Target { stage, problem: problem.clone(), ended, step: None, ..target.clone() }
        })
        .await?;
        let target = lock(&self.rollout).targets[at].clone();
        let took = target.seconds().map(|seconds| format!(" after {seconds:.1} s")).unwrap_or_default();
        (self.notice)(
            Some(&target.name),
            &format!("{stage}{took}{}", problem.map(|why| format!(": {why}")).unwrap_or_default()),
        );
        Ok(())
    }

    pub(super) async fn take_turn(&self, at: usize) -> Result<()> {
        let target = lock(&self.rollout).targets[at].clone();
        let node = &target.name;
        if let (Stage::RollingBack, Some(why)) = (target.stage, &target.problem) {
            return self.roll_back(at, node, why.clone()).await;
        }
        match self.do_job(at, node).await? {
            Err((stage, problem)) => self.end_turn(at, stage, Some(problem)).await?,
            Ok(None) => self.end_turn(at, Stage::Skipped, None).await?,
            Ok(Some(plan)) => {
                let Some(why) = self.pass_gate(at, &target, &plan).await? else {
                    self.end_turn(at, Stage::Done, None).await?;
                    return Record::forget_spent(&self.cluster, node).await;
                };
                let why = Problem::new(Code::Timeout, format!("the gate did not pass after it: {why}"));
                if target.canary && self.work.upgrade().is_some_and(|options| !options.no_rollback) {
                    self.update(&[at], |target| {
                        (target.stage, target.problem) = (Stage::RollingBack, Some(why.clone()))
                    })
                    .await?;
                    return self.roll_back(at, node, why).await;
                }
                // Its record stays, so that a resumed rollout asks only the gate again.
                return self
                    .end_turn(at, Stage::Failed, Some(why.state("its own job succeeded, and it is serving")))
                    .await;
            }
        }
        Record::forget_spent(&self.cluster, node).await
    }
}
