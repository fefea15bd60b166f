//! A plan being run: its events, and the progress that replaying them gives.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Intent, Plan, Problem};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    #[default]
    Running,
    RollingBack,
    /// Waits for someone to resume or cancel it.
    Parked,
    Succeeded,
    /// Failed before its first change.
    Refused,
    Failed,
    RolledBack,
    Cancelled,
}

impl State {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::RollingBack)
    }

    pub fn is_final(self) -> bool {
        !self.is_active() && self != Self::Parked
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Change {
    StepStarted {
        step: String,
    },
    Note {
        step: String,
        text: String,
    },
    StepFinished {
        step: String,
        #[serde(default, skip_serializing_if = "Value::is_null")]
        output: Value,
    },
    StepFailed {
        step: String,
        problem: Problem,
        /// The step is known to have changed nothing.
        #[serde(default)]
        refused: bool,
    },
    Parked {
        problem: Problem,
    },
    Resumed {
        by: String,
    },
    CancelRequested {
        by: String,
    },
    Ended {
        state: State,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    /// Counts from 1 within an operation; also the event's id in a stream.
    pub seq: u32,
    pub at: Timestamp,
    #[serde(flatten)]
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StepState {
    Started,
    Finished,
    Failed,
    Refused,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StepProgress {
    pub id: String,
    pub state: StepState,
    /// The first start, if it was interrupted and begun again.
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub output: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    pub state: State,
    /// The steps that began, in order.
    pub steps: Vec<StepProgress>,
    /// Why the plan could not go on.
    pub problem: Option<Problem>,
    /// Why it could not be undone either.
    pub undo_problem: Option<Problem>,
    /// Why it is parked.
    pub parked: Option<Problem>,
    pub cancelled_by: Option<String>,
    pub updated: Option<Timestamp>,
}

impl Progress {
    pub fn step(&self, id: &str) -> Option<&StepProgress> {
        self.steps.iter().find(|step| step.id == id)
    }

    pub fn is_finished(&self, id: &str) -> bool {
        self.step(id).is_some_and(|step| step.state == StepState::Finished)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Operation {
    pub id: String,
    pub intent: Intent,
    pub caller: String,
    pub created: Timestamp,
    pub plan: Plan,
    #[serde(flatten)]
    pub progress: Progress,
}
