//! Runs a plan against its journal.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use nodeagent_proto::{Change, Code, Event, Plan, Problem, Progress, Result, Step};

use crate::{Next, Notes, StepResult, Stop, next, replay};

#[async_trait]
pub trait Journal: Send + Sync {
    async fn events(&self) -> Result<Vec<Event>>;
    /// Returns once the change would survive a power cut.
    async fn record(&self, change: Change) -> Result<()>;
    /// In order. A journal whose writes are dear makes one of them.
    async fn record_all(&self, changes: Vec<Change>) -> Result<()> {
        for change in changes {
            self.record(change).await?;
        }
        Ok(())
    }
    /// Commentary, which may be lost.
    fn note(&self, step: &str, text: &str);
}

#[async_trait]
pub trait Executor: Send + Sync {
    async fn execute(&self, step: &Step, notes: &Notes) -> StepResult;
}

/// Runs what is left of `plan`. An error means that it was interrupted, and that another call would carry on.
pub async fn run(plan: &Plan, journal: Arc<dyn Journal>, executor: &dyn Executor) -> Result<Progress> {
    run_until(plan, journal, executor, |_| false).await
}

/// As [`run`], but returns before the first step that `is_for_later`.
pub async fn run_until(
    plan: &Plan,
    journal: Arc<dyn Journal>,
    executor: &dyn Executor,
    is_for_later: fn(&Step) -> bool,
) -> Result<Progress> {
    // A step's end is recorded with what follows from it, and nothing is done in between.
    let mut ended = None::<Change>;
    loop {
        let mut events = journal.events().await?;
        events.extend(ended.clone().map(|change| Event { seq: 0, at: Timestamp::now(), change }));
        let (progress, mut changes) = (replay(plan, &events), Vec::from_iter(ended.take()));
        match next(plan, &progress) {
            Next::Run(step) if !is_for_later(step) => {
                changes.push(Change::StepStarted { step: step.id.clone() });
                journal.record_all(changes).await?;
                #[cfg(feature = "hold-steps")]
                hold_for_tests(&step.id).await;
                ended = Some(match attempt(step, journal.clone(), executor).await {
                    Ok(output) => Change::StepFinished { step: step.id.clone(), output },
                    Err(Stop::Failed(problem)) => Change::StepFailed { step: step.id.clone(), problem, refused: false },
                    Err(Stop::Refused(problem)) => Change::StepFailed { step: step.id.clone(), problem, refused: true },
                    Err(Stop::Interrupted(problem)) => return Err(problem),
                });
            }
            Next::End(state) => journal.record_all([changes, vec![Change::Ended { state }]].concat()).await?,
            _ if changes.is_empty() => return Ok(progress),
            _ => journal.record_all(changes).await?,
        }
    }
}

async fn attempt(step: &Step, journal: Arc<dyn Journal>, executor: &dyn Executor) -> StepResult {
    let id = step.id.clone();
    let notes = Notes::new(move |text| journal.note(&id, text));
    let deadline = Duration::from_secs(step.deadline_seconds);
    tokio::time::timeout(deadline, executor.execute(step, &notes)).await.unwrap_or_else(|_| {
        let late = format!("{} did not finish within {} s", step.id, step.deadline_seconds);
        let detail = if notes.last().is_empty() { late } else { format!("{late}: {}", notes.last()) };
        Err(Problem::new(Code::Timeout, detail).into())
    })
}

/// Lets a test stop at a step that is over in a millisecond: while `$NODEAGENT_HOLD_DIR/STEP` exists, the runner
/// waits and shows it with `STEP.held`.
#[cfg(feature = "hold-steps")]
async fn hold_for_tests(step: &str) {
    let Some(dir) = std::env::var_os("NODEAGENT_HOLD_DIR").map(std::path::PathBuf::from) else { return };
    while dir.join(step).exists() && std::fs::write(dir.join(format!("{step}.held")), "").is_ok() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
