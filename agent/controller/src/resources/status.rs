//! Conditions, as kstatus reads them for Flux and `kubectl wait`.

use jiff::Timestamp;
use nodeagent_proto::{Problem, printable};
use serde::{Deserialize, Serialize};

pub const READY: &str = "Ready";
pub const RECONCILING: &str = "Reconciling";
pub const STALLED: &str = "Stalled";
const MESSAGE_LIMIT: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Timestamp,
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conditions(pub Vec<Condition>);

/// A condition's reason and message.
#[derive(Clone, Debug, PartialEq)]
pub struct Why {
    pub reason: String,
    pub message: String,
}

pub fn why(reason: &str, message: impl ToString) -> Why {
    Why { reason: reason.into(), message: brief(&message.to_string()) }
}

pub fn brief(text: &str) -> String {
    printable(&text.replace('\n', " ")).chars().take(MESSAGE_LIMIT).collect()
}

/// What failed, how that left things, and what to do.
pub fn explain(problem: &Problem) -> String {
    let parts = [Some(&problem.detail), problem.state.as_ref(), problem.remedy.as_ref()];
    // A long quotation must not crowd out the rest.
    let parts = parts.into_iter().flatten().map(|part| part.chars().take(MESSAGE_LIMIT / 3).collect::<String>());
    brief(&parts.collect::<Vec<_>>().join("; "))
}

pub fn to_the_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == kind)
    }

    pub fn holding(&self, kind: &str) -> Option<&Condition> {
        self.get(kind).filter(|condition| condition.status == "True")
    }

    /// These in their place. One that keeps its status keeps its time.
    pub fn then<'a>(
        &self,
        all: impl IntoIterator<Item = (&'a str, bool, &'a Why)>,
        generation: Option<i64>,
        now: Timestamp,
    ) -> Self {
        let make = |(kind, holds, why): (&str, bool, &Why)| {
            let status = if holds { "True" } else { "False" };
            let unchanged = self.get(kind).filter(|before| before.status == status);
            // Ready alone explains why it is false.
            let is_explained = holds || kind == READY;
            Condition {
                r#type: kind.into(),
                status: status.into(),
                reason: if is_explained { why.reason.clone() } else { format!("Not{kind}") },
                message: if is_explained { why.message.clone() } else { String::new() },
                last_transition_time: unchanged.map_or(to_the_second(now), |before| before.last_transition_time),
                observed_generation: generation,
            }
        };
        Self(all.into_iter().map(make).collect())
    }
}
