//! Accepts operations, one at a time, and keeps the current one running.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use nodeagent_engine::{Entry, OperationJournal, Store};
use nodeagent_host::{Host, files};
use nodeagent_pki::Identity;
use nodeagent_proto::{
    AgentInfo, Certificate, Change, Code, CurrentOperation, Operation, OperationRequest, Plan, Problem, Result, State,
    Status, Unavailable,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{plans, recovery, state::StateDir, steps::Machine};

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
    pub(crate) identity: Option<Identity>,
    /// A damaged journal stops operations, not the agent.
    store: Mutex<Result<Arc<Store>>>,
    admission: tokio::sync::Mutex<()>,
    runner: Mutex<Runner>,
    pub(crate) stopping: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Agent {
    /// Opens the journal and picks up whatever it shows as unfinished.
    pub fn start(host: Host, identity: Option<Identity>) -> Arc<Self> {
        let agent = Arc::new(Self {
            state: StateDir::of(&host.paths),
            host,
            identity,
            store: Mutex::new(Err(Problem::failed("the journal is not open yet"))),
            admission: tokio::sync::Mutex::default(),
            runner: Mutex::default(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        if let Err(problem) = agent.recover() {
            tracing::error!("{problem}");
        }
        agent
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
            let run = tokio::spawn(async move { nodeagent_engine::run(&entry.plan, journal, &machine).await });
            let outcome = run.await.unwrap_or_else(|panic| Err(Problem::failed(panic)));
            let mut runner = lock(&agent.runner);
            *runner = match outcome {
                Ok(progress) if progress.state.is_final() => {
                    files::remove(&agent.state.work()).unwrap_or_else(|problem| tracing::error!("{problem}"));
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

    fn current(&self) -> Result<Option<Operation>> {
        self.store()?.unfinished()?.map(|entry| self.describe(entry)).transpose()
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.identity.as_ref().map(|identity| &*identity.principal.name)
    }

    /// How a command names this machine.
    fn target(&self) -> &str {
        self.name().unwrap_or("--local")
    }

    pub async fn plan(&self, request: &OperationRequest) -> Result<Plan> {
        if let Some(Operation { id, plan, caller, progress, .. }) = self.current()? {
            let holder = format!("operation {id} ({}), begun by {caller},", plan.title);
            let target = self.target();
            return Err(match progress.parked {
                Some(why) => Problem::new(Code::Parked, format!("{holder} is parked: {why}")).remedy(format!(
                    "`nodeagent operations resume {id} {target}`, or `nodeagent operations cancel {id} {target}`"
                )),
                None => Problem::new(Code::Busy, format!("{holder} is still running"))
                    .remedy(format!("follow it with `nodeagent operations watch {id} {target}`")),
            });
        }
        let planner = plans::Planner {
            host: &self.host,
            state: &self.state,
            agent_name: self.name(),
            ignored_findings: &request.ignore_findings,
        };
        plans::make(&planner, request).await
    }

    pub(crate) async fn submit(
        self: &Arc<Self>,
        request: OperationRequest,
        key: Option<&str>,
        caller: &str,
    ) -> Result<Operation> {
        let store = self.store()?;
        let check_claim = || request.claim.as_ref().map_or(Ok(()), |claim| store.claim(claim));
        let _one_at_a_time = self.admission.lock().await;
        check_claim()?;
        self.settle(&store).await?;
        if let Some(first) = key.map(|key| store.entry_with_key(key)).transpose()?.flatten() {
            // The token that it began with may have expired since.
            if let Some(token) = request.token.as_ref().filter(|_| request.intent == first.intent)
                && store.unfinished()?.is_some_and(|unfinished| unfinished.id == first.id)
            {
                files::write(&self.state.token(), token.expose(), 0o600)?;
            }
            self.recover()?;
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
            intent: request.intent.clone(),
            caller: caller.to_owned(),
            created: Timestamp::now(),
            plan,
            identity: recovery::identity(&self.host.paths),
        };
        let work = self.state.work();
        files::remove(&work)
            .and_then(|()| files::make_dir(&work, 0o700))
            .map_err(|problem| problem.code(Code::Storage))?;
        let saved =
            request.token.as_ref().map_or(Ok(()), |token| files::write(&self.state.token(), token.expose(), 0o600));
        if let Err(problem) = saved.and_then(|()| store.begin(&entry, key)) {
            files::remove(&work)?;
            return Err(problem);
        }
        tracing::info!(operation = entry.id, caller, "accepted: {}", entry.plan.title);
        self.spawn(&mut lock(&self.runner), store, entry.clone());
        self.describe(entry)
    }

    /// Records a person's decision to resume or cancel, and acts on it.
    pub(crate) async fn decide(self: &Arc<Self>, id: &str, decision: Change) -> Result<Operation> {
        let store = self.store()?;
        let _one_at_a_time = self.admission.lock().await;
        self.settle(&store).await?;
        let progress = self.operation(id)?.progress;
        if progress.state.is_final() {
            let detail = format!("operation {id} has already ended as {}", progress.state);
            return Err(Problem::blocked(detail, "run the command that began it again, if it is still wanted"));
        }
        let mut runner = lock(&self.runner);
        if let Runner::Stalled(problem) = &*runner {
            store.append(id, Change::Parked { problem: problem.clone() })?;
        }
        store.append(id, decision)?;
        if !matches!(*runner, Runner::Busy) {
            self.spawn(&mut runner, store, self.entry(id)?);
        }
        drop(runner);
        self.operation(id)
    }

    pub(crate) async fn status(&self) -> Status {
        let mut status = self.host.status().await;
        let name = self.identity.as_ref().map(|identity| identity.principal.name.clone());
        status.agent = Some(AgentInfo { version: env!("CARGO_PKG_VERSION").into(), name });
        status
            .certificates
            .extend(self.identity.iter().map(|own| Certificate { name: "nodeagent".into(), expires: own.expires }));
        match self.current() {
            Ok(current) => {
                status.operation = current.map(|Operation { id, plan, caller, mut progress, .. }| CurrentOperation {
                    id,
                    title: plan.title,
                    caller,
                    state: progress.state,
                    step: progress.steps.pop().map(|step| step.id),
                });
            }
            Err(problem) => {
                let reason = format!("{problem}; {}", problem.remedy.as_deref().unwrap_or("no operation can run"));
                status.unavailable.push(Unavailable { part: "operation".into(), reason });
            }
        }
        status
    }
}
