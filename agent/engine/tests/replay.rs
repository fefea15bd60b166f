//! Seeded properties of the journal's replay, over random plans, failures, crashes and decisions.

use nodeagent_engine::{Next, next, replay};
use nodeagent_proto::{Change, Effect, Event, Plan, Problem, State, Step};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

fn step(id: String, effect: Effect, undoes: Option<String>) -> Step {
    Step { id, summary: String::new(), effect, deadline_seconds: 1, undoes, action: serde_json::Value::Null }
}

fn plans() -> impl Strategy<Value = Plan> {
    let effect = prop::sample::select(vec![Effect::None, Effect::Changes, Effect::Destroys]);
    (vec(effect, 1..6), vec(any::<Index>(), 0..4)).prop_map(|(effects, undone)| {
        let undo = |(n, at): (usize, &Index)| {
            step(format!("undo:{n}"), Effect::Changes, Some(at.index(effects.len()).to_string()))
        };
        Plan {
            steps: effects.iter().enumerate().map(|(n, effect)| step(n.to_string(), *effect, None)).collect(),
            undo: undone.iter().enumerate().map(undo).collect(),
            ..Plan::new("random")
        }
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Finish,
    Fail,
    Refuse,
    Crash,
    ParkAndResume,
    Cancel,
}

fn fates() -> impl Strategy<Value = Vec<Fate>> {
    use Fate::{Cancel, Crash, Fail, Finish, ParkAndResume, Refuse};
    vec(
        prop::sample::select(vec![Finish, Finish, Finish, Finish, Crash, Crash, ParkAndResume, Fail, Refuse, Cancel]),
        0..14,
    )
}

fn push(events: &mut Vec<Event>, change: Change) {
    let seq = events.last().map_or(1, |last| last.seq + 1);
    events.push(Event { seq, at: jiff::Timestamp::UNIX_EPOCH + jiff::SignedDuration::from_secs(seq.into()), change });
}

/// Plays the runner from `events` on. Once the fates are used up, every step finishes.
fn play(plan: &Plan, mut events: Vec<Event>, fates: &[Fate]) -> Vec<Event> {
    let mut fates = fates.iter().copied().chain([Fate::Finish; 12]);
    loop {
        let step = match next(plan, &replay(plan, &events)) {
            Next::Rest => return events,
            Next::End(state) => {
                push(&mut events, Change::Ended { state });
                continue;
            }
            Next::Run(step) => step.id.clone(),
        };
        push(&mut events, Change::StepStarted { step: step.clone() });
        push(&mut events, Change::Note { step: step.clone(), text: "working".into() });
        let (problem, by) = (Problem::failed("no"), "someone".to_owned());
        let changes = match fates.next().expect("the run should have ended") {
            Fate::Finish => vec![Change::StepFinished { step, output: 1.into() }],
            fate @ (Fate::Fail | Fate::Refuse) => {
                vec![Change::StepFailed { step, problem, refused: fate == Fate::Refuse }]
            }
            Fate::Crash => vec![],
            Fate::ParkAndResume => vec![Change::Parked { problem }, Change::Resumed { by }],
            Fate::Cancel => vec![Change::CancelRequested { by }],
        };
        changes.into_iter().for_each(|change| push(&mut events, change));
    }
}

fn position(events: &[Event], is_it: impl Fn(&Change) -> bool) -> Option<usize> {
    events.iter().position(|event| is_it(&event.change))
}

fn finished_at(events: &[Event], id: &str) -> Option<usize> {
    position(events, |change| matches!(change, Change::StepFinished { step, .. } if step == id))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 1000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn steps_run_in_order_and_never_after_they_finished_or_the_plan_stopped(plan in plans(), fates in fates()) {
        let events = play(&plan, Vec::new(), &fates);
        let stopped = position(&events, |change| matches!(change, Change::StepFailed { .. } | Change::CancelRequested { .. }));
        for (at, event) in events.iter().enumerate() {
            let Change::StepStarted { step } = &event.change else { continue };
            prop_assert!(finished_at(&events[..at], step).is_none());
            match plan.steps.iter().position(|planned| planned.id == *step) {
                Some(index) => {
                    prop_assert!(stopped.is_none_or(|stopped| at < stopped));
                    prop_assert!(plan.steps[..index].iter().all(|earlier| finished_at(&events[..at], &earlier.id).is_some()));
                }
                None => {
                    let undone = plan.step(step).and_then(|undo| undo.undoes.as_ref());
                    let began = position(&events, |change| matches!(change, Change::StepStarted { step } if Some(step) == undone));
                    prop_assert!(stopped.is_some_and(|stopped| stopped < at) && began.is_some());
                }
            }
        }
    }

    #[test]
    fn the_final_state_tells_the_truth(plan in plans(), fates in fates()) {
        let events = play(&plan, Vec::new(), &fates);
        let (progress, is_done) = (replay(&plan, &events), |step: &Step| finished_at(&events, &step.id).is_some());
        prop_assert!(progress.state.is_final());
        prop_assert_eq!(progress.state == State::Succeeded, plan.steps.iter().all(is_done));
        prop_assert_eq!(progress.state == State::Succeeded, progress.problem.is_none());
        if progress.state == State::Refused {
            prop_assert!(!plan.steps.iter().any(|step| step.effect > Effect::None && is_done(step)));
        }
        if progress.state == State::RolledBack {
            let is_due = |undo: &&Step| undo.undoes.as_ref().is_some_and(|id| finished_at(&events, id).is_some());
            prop_assert!(plan.undo.iter().filter(is_due).all(is_done) && progress.undo_problem.is_none());
        }
    }

    #[test]
    fn a_journal_cut_anywhere_is_carried_on_to_success(plan in plans(), cut in any::<Index>()) {
        let whole = play(&plan, Vec::new(), &[]);
        let resumed = play(&plan, whole[..cut.index(whole.len())].to_vec(), &[]);
        prop_assert_eq!(replay(&plan, &resumed).state, State::Succeeded);
        let finishes = resumed.iter().filter(|event| matches!(event.change, Change::StepFinished { .. }));
        prop_assert_eq!(finishes.count(), plan.steps.len());
    }

    #[test]
    fn storage_lost_notes_and_late_events_change_nothing(plan in plans(), fates in fates()) {
        let events = play(&plan, Vec::new(), &fates);
        let mut stored: Vec<Event> = serde_json::from_str(&serde_json::json!(events).to_string())?;
        stored.retain(|event| !matches!(event.change, Change::Note { .. }));
        stored.extend(events.clone());
        prop_assert_eq!(replay(&plan, &stored), replay(&plan, &events));
    }

    #[test]
    fn a_parked_plan_runs_nothing_even_when_cancelled(plan in plans(), fates in fates(), cut in any::<Index>()) {
        let mut events = play(&plan, Vec::new(), &fates);
        events.truncate(cut.index(events.len()));
        push(&mut events, Change::Parked { problem: Problem::failed("stale") });
        prop_assert!(!matches!(next(&plan, &replay(&plan, &events)), Next::Run(_)));
        push(&mut events, Change::CancelRequested { by: "someone".into() });
        prop_assert_eq!(next(&plan, &replay(&plan, &events)), Next::End(State::Cancelled));
    }
}
