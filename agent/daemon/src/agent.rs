//! Accepts operations, one at a time, and keeps the current one running.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use nodeagent_engine::{Entry, OperationJournal, Store};
use nodeagent_host::{Host, files};
use nodeagent_proto::{Change, Code, Operation, OperationRequest, Plan, Problem, Result, State};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Access, AuditLog, Limits,
    api::{Call, Gates},
    lock,
    metrics::Metrics,
    migration::migrate_restore_point,
    plans, recovery,
    state::StateDir,
    status::LastLook,
    steps::Machine,
    trust::Trust,
};

#[derive(Default)]
enum Runner {
    #[default]
    Idle,
    Busy,
    /// Stopped short of the end, and could not say so in the journal.
    Stalled(Problem),
}

pub struct Agent {
    pub(crate) host: Host,
    pub(crate) state: StateDir,
    pub(crate) trust: Trust,
    pub(crate) audit: AuditLog,
    pub(crate) metrics: Metrics,
    pub(crate) gates: Gates,
    pub(crate) last_look: LastLook,
    /// A damaged journal stops operations, not the agent.
    store: Mutex<Result<Arc<Store>>>,
    pub(crate) admission: tokio::sync::Mutex<()>,
    runner: Mutex<Runner>,
    pub(crate) stopping: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

impl Agent {
    /// Opens the journal and picks up whatever it shows as unfinished.
    pub fn start(host: Host, limits: Limits) -> Arc<Self> {
        let state = StateDir::of(&host.paths);
        let agent = Arc::new(Self {
            trust: Trust::of(host.paths.agent_identity()),
            audit: AuditLog::at(state.audit()),
            metrics: Metrics::default(),
            gates: Gates::new(limits),
            last_look: LastLook::default(),
            state,
            host,
            store: Mutex::new(Err(Problem::failed("the journal is not open yet"))),
            admission: tokio::sync::Mutex::default(),
            runner: Mutex::default(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        // The last operation may have ended just before a cut, with the audit yet to hear of it.
        if let Err(problem) = agent.recover().and_then(|()| agent.conclude_latest()) {
            tracing::error!("{problem}");
        }
        agent
    }

    /// Returns the latest operation, if it has ended, once the audit says how.
    fn conclude_latest(&self) -> Result<Option<Operation>> {
        let store = self.store()?;
        let latest = store.latest(1)?.pop().map(|entry| store.operation(entry)).transpose()?;
        let ended = latest.filter(|operation| operation.progress.state.is_final());
        ended.iter().try_for_each(|operation| self.audit.conclude(operation)).map(|()| ended)
    }

    /// Ends the listeners, and the running operation at its next step.
    pub fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
    }

    /// Tries again after a failure, so that freeing disk space is all it takes.
    pub(crate) fn store(&self) -> Result<Arc<Store>> {
        let mut store = lock(&self.store);
        if store.is_err() {
            *store = self
                .state
                .create()
                .map_err(|problem| problem.code(Code::Storage))
                .and_then(|()| Store::open(&self.state.journal()));
        }
        store.clone()
    }

    /// Carries on with an interrupted operation, or parks it if that is not safe unattended.
    fn recover(self: &Arc<Self>) -> Result<()> {
        let store = self.store()?;
        let mut runner = lock(&self.runner);
        if matches!(*runner, Runner::Busy) {
            return Ok(());
        }
        if let Err(problem) = migrate_restore_point(&self.host.paths, &self.state, &store) {
            tracing::error!("{problem}");
        }
        let Some(entry) = store.unfinished()? else { return files::remove(&self.state.work()) };
        let operation = store.operation(entry.clone())?;
        if operation.progress.state.is_active()
            && let Some(problem) = recovery::reason_to_park(&self.host, &self.state, &entry, &operation.progress)
        {
            tracing::warn!(operation = entry.id, "parked: {problem}");
            store.append(&entry.id, Change::Parked { problem })?;
        }
        self.spawn(&mut runner, store, entry);
        Ok(())
    }

    fn spawn(self: &Arc<Self>, runner: &mut Runner, store: Arc<Store>, entry: Entry) {
        *runner = Runner::Busy;
        let machine = Machine::new(self.host.clone(), &entry.id, entry.created, self.stopping.clone());
        let agent = self.clone();
        self.tasks.spawn(async move {
            let journal = Arc::new(OperationJournal { store: store.clone(), id: entry.id.clone() });
            // Its own task, so that a panic in a step is reported like any other interruption.
            let plan = entry.plan.clone();
            let run = tokio::spawn(async move { nodeagent_engine::run(&plan, journal, &machine).await });
            let outcome = tokio::select! {
                ended = run => ended.unwrap_or_else(|panic| Err(Problem::failed(panic))),
                never = recovery::keep_pulse(&agent.state, &entry.plan) => never,
            };
            let mut runner = lock(&agent.runner);
            *runner = match outcome {
                Ok(progress) if progress.state.is_final() => {
                    match files::remove(&agent.state.work()).and_then(|()| agent.conclude_latest()) {
                        Ok(ended) => ended.iter().for_each(|operation| agent.metrics.ended(operation)),
                        Err(problem) => tracing::error!("{problem}"),
                    }
                    Runner::Idle
                }
                Err(problem) if !agent.stopping.is_cancelled() => {
                    tracing::error!(operation = entry.id, "stopped: {problem}");
                    Runner::Stalled(problem)
                }
                _ => Runner::Idle,
            };
            store.wake_watchers();
        });
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(*lock(&self.runner), Runner::Busy)
    }

    /// Waits out the moment between an operation's last event and its runner's end.
    async fn settle(&self, store: &Store) -> Result<()> {
        let mut changes = store.watch();
        while self.is_running() && !self.current()?.is_some_and(|current| current.progress.state.is_active()) {
            let _ = changes.changed().await;
        }
        Ok(())
    }

    pub(crate) fn describe(&self, entry: Entry) -> Result<Operation> {
        let mut operation = self.store()?.operation(entry)?;
        if let (Runner::Stalled(problem), true) = (&*lock(&self.runner), operation.progress.state.is_active()) {
            (operation.progress.state, operation.progress.parked) = (State::Parked, Some(problem.clone()));
        }
        Ok(operation)
    }

    fn entry(&self, id: &str) -> Result<Entry> {
        let unknown = || {
            Problem::new(Code::NotFound, format!("there is no operation {id:?}"))
                .remedy("see `nodeagent operations list`")
        };
        self.store()?.entry(id)?.ok_or_else(unknown)
    }

    pub(crate) fn operation(&self, id: &str) -> Result<Operation> {
        self.describe(self.entry(id)?)
    }

    /// Until its runner has ended, one that is over may be missing from the audit, and one that was cancelled while
    /// parked is parked still.
    pub(crate) async fn settled_operation(&self, id: &str) -> Result<Operation> {
        let operation = self.operation(id)?;
        if operation.progress.state.is_active() {
            return Ok(operation);
        }
        self.settle(&*self.store()?).await?;
        self.operation(id)
    }

    pub(crate) fn current(&self) -> Result<Option<Operation>> {
        self.store()?.unfinished()?.map(|entry| self.describe(entry)).transpose()
    }

    pub(crate) fn name(&self) -> Option<String> {
        self.trust.current().map(|own| own.identity.principal.name.clone())
    }

    pub async fn plan(&self, request: &OperationRequest) -> Result<Plan> {
        let name = self.name();
        if let Some(Operation { id, plan, caller, progress, .. }) = self.current()? {
            let holder = format!("operation {id} ({}), begun by {caller},", plan.title);
            let target = name.as_deref().unwrap_or("--local");
            return Err(match progress.parked {
                Some(why) => Problem::new(Code::Parked, format!("{holder} is parked: {why}")).remedy(format!(
                    "`nodeagent operations resume {id} {target}`, or `nodeagent operations cancel {id} {target}`"
                )),
                None => Problem::new(Code::Busy, format!("{holder} is still running"))
                    .remedy(format!("follow it with `nodeagent operations watch {id} {target}`")),
            });
        }
        migrate_restore_point(&self.host.paths, &self.state, &*self.store()?)?;
        let planner = plans::Planner {
            host: &self.host,
            state: &self.state,
            agent_name: name.as_deref(),
            ignored_findings: &request.ignore_findings,
            ignored_checks: &request.ignore_preflight_errors,
            conflicts: request.kubelet_config_conflicts,
            later_versions: &request.later_versions,
        };
        plans::make(&planner, request).await
    }

    pub(crate) async fn submit(
        self: &Arc<Self>,
        request: OperationRequest,
        key: Option<&str>,
        call: &Call,
    ) -> Result<Operation> {
        let store = self.store()?;
        let check_claim = || request.claim.as_ref().map_or(Ok(()), |claim| store.claim(claim));
        let _one_at_a_time = self.admission.lock().await;
        check_claim()?;
        self.settle(&store).await?;
        if let Some(first) = key.map(|key| store.entry_with_key(key)).transpose()?.flatten() {
            call.caller.require(Access::needed_for(&first.intent))?;
            // A retry may bring a new token or claim, but asks for the same work.
            let is_other_plan = request.plan_digest.as_ref().is_some_and(|digest| *digest != first.plan.digest());
            if request.intent.reduced() != first.intent.reduced() || is_other_plan {
                let detail = format!(
                    "this Idempotency-Key began operation {} ({}), with another request",
                    first.id, first.plan.title
                );
                return Err(Problem::new(Code::KeyReused, detail).remedy("give each request a key of its own"));
            }
            if store.unfinished()?.is_some_and(|unfinished| unfinished.id == first.id) {
                call.record_change(&self.audit, Some(&first.id), "accepted again")?;
                // The token that it began with may have expired since.
                self.state.keep_secrets(&request)?;
                self.recover()?;
            }
            return self.describe(first);
        }
        let plan = self.plan(&request).await?;
        plan.check_runnable()?;
        if request.plan_digest.as_ref().is_some_and(|previewed| *previewed != plan.digest()) {
            let remedy = "run the command again to see the new plan";
            return Err(Problem::new(Code::PlanChanged, "the node has changed since the plan was shown").remedy(remedy));
        }
        // Planning takes time, in which another driver may have taken over. Nothing below waits.
        check_claim()?;
        let entry = Entry {
            id: format!("{:08x}", rand::random::<u32>()),
            intent: request.intent.reduced(),
            caller: call.caller.name.clone(),
            created: Timestamp::now(),
            plan,
            identity: recovery::identity(&self.host.paths),
        };
        call.record_change(&self.audit, Some(&entry.id), format!("accepted: {}", entry.plan.title))?;
        let work = self.state.work();
        files::remove(&work)
            .and_then(|()| files::make_dir(&work, 0o700))
            .map_err(|problem| problem.code(Code::Storage))?;
        if let Err(problem) = self.state.keep_secrets(&request).and_then(|()| store.begin(&entry, key)) {
            files::remove(&work)?;
            return Err(problem);
        }
        self.spawn(&mut lock(&self.runner), store, entry.clone());
        self.describe(entry)
    }

    /// Records a person's decision to resume or cancel, and acts on it.
    pub(crate) async fn decide(self: &Arc<Self>, id: &str, decision: Change, call: &Call) -> Result<Operation> {
        let store = self.store()?;
        let _one_at_a_time = self.admission.lock().await;
        self.settle(&store).await?;
        let progress = self.operation(id)?.progress;
        if progress.state.is_final() {
            let detail = format!("operation {id} has already ended as {}", progress.state);
            return Err(Problem::blocked(detail, "run the command that began it again, if it is still wanted"));
        }
        call.record_change(&self.audit, Some(id), "accepted")?;
        {
            let mut runner = lock(&self.runner);
            if let Runner::Stalled(problem) = &*runner {
                store.append(id, Change::Parked { problem: problem.clone() })?;
            }
            store.append(id, decision)?;
            if !matches!(*runner, Runner::Busy) {
                self.spawn(&mut runner, store, self.entry(id)?);
            }
        }
        self.settled_operation(id).await
    }
}
