//! From events to state, and from state to what happens next. Both are pure.

use nodeagent_proto::{Change, Code, Effect, Event, Plan, Problem, Progress, State, Step, StepProgress, StepState};
use serde_json::Value;

pub fn replay(plan: &Plan, events: &[Event]) -> Progress {
    let mut progress = Progress::default();
    for event in events {
        if !progress.state.is_final() {
            apply(plan, &mut progress, event);
        }
    }
    progress
}

fn apply(plan: &Plan, progress: &mut Progress, event: &Event) {
    progress.updated = Some(event.at);
    let mut end_step = |id: &str, state, output: &Value| {
        if let Some(step) = progress.steps.iter_mut().find(|step| step.id == id) {
            (step.state, step.ended, step.output) = (state, Some(event.at), output.clone());
        }
    };
    let is_undo = |id: &str| plan.undo.iter().any(|step| step.id == id);
    match &event.change {
        Change::Note { .. } => {}
        Change::StepFinished { step, output } => end_step(step, StepState::Finished, output),
        Change::StepFailed { step, problem, refused } => {
            end_step(step, if *refused { StepState::Refused } else { StepState::Failed }, &Value::Null);
            let slot = if is_undo(step) { &mut progress.undo_problem } else { &mut progress.problem };
            *slot = Some(problem.clone());
        }
        Change::StepStarted { step } => {
            if progress.step(step).is_none() {
                let (id, state) = (step.clone(), StepState::Started);
                progress.steps.push(StepProgress { id, state, started: event.at, ended: None, output: Value::Null });
            }
        }
        Change::Parked { problem } => progress.parked = Some(problem.clone()),
        Change::Resumed { .. } => progress.parked = None,
        Change::CancelRequested { by } => {
            progress.cancelled_by = Some(by.clone());
        }
        Change::Ended { state } => {
            (progress.state, progress.parked) = (*state, None);
            if let (None, Some(by), false) = (&progress.problem, &progress.cancelled_by, *state == State::Succeeded) {
                progress.problem = Some(Problem::new(Code::Cancelled, format!("cancelled by {by}")));
            }
            return;
        }
    }
    progress.state = if progress.parked.is_some() {
        State::Parked
    } else if progress.steps.iter().any(|step| is_undo(&step.id)) {
        State::RollingBack
    } else {
        State::Running
    };
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next<'a> {
    Run(&'a Step),
    End(State),
    /// Ended, or parked until someone decides.
    Rest,
}

pub fn next<'a>(plan: &'a Plan, progress: &Progress) -> Next<'a> {
    let cancelled = progress.cancelled_by.is_some();
    match progress.state {
        // Someone may have repaired the node by hand, so not even the undo steps run.
        State::Parked if cancelled => return Next::End(State::Cancelled),
        state if !state.is_active() => return Next::Rest,
        _ => {}
    }
    if progress.problem.is_none() {
        match plan.steps.iter().find(|step| !progress.is_finished(&step.id)) {
            None => return Next::End(State::Succeeded),
            Some(step) if !cancelled => return Next::Run(step),
            Some(_) => {}
        }
    }
    // A step that reports itself cancelled was waiting on something that a person stopped in that same way.
    if progress.problem.as_ref().is_some_and(|problem| problem.code == Code::Cancelled) {
        return Next::End(State::Cancelled);
    }
    if progress.undo_problem.is_some() {
        return Next::End(State::Failed);
    }
    let began = |id: &str| progress.step(id).is_some_and(|step| step.state != StepState::Refused);
    let due: Vec<_> = plan.undo.iter().filter(|step| step.undoes.as_deref().is_none_or(began)).collect();
    if let Some(step) = due.iter().find(|step| !progress.is_finished(&step.id)) {
        return Next::Run(step);
    }
    let changed = plan.steps.iter().any(|step| step.effect > Effect::None && began(&step.id));
    Next::End(match (changed, due.iter().any(|step| step.effect > Effect::None)) {
        (true, true) => State::RolledBack,
        _ if progress.problem.is_none() => State::Cancelled,
        (true, false) => State::Failed,
        (false, _) => State::Refused,
    })
}
