//! The journal when its storage fails, and its bounds.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use nodeagent_engine::{Entry, Executor, Journal, Notes, OperationJournal, StepResult, Store, run};
use nodeagent_proto::{Change, Code, Effect, Event, Intent, Plan, Problem, Result, State, Step};
use serde_json::Value;

fn entry(id: &str) -> Entry {
    let step = |id: &str| Step {
        id: id.into(),
        summary: id.into(),
        effect: Effect::Changes,
        deadline_seconds: 1,
        undoes: None,
        action: Value::Null,
    };
    let plan = Plan { steps: vec![step("a"), step("b")], ..Plan::new("test") };
    Entry {
        id: id.into(),
        intent: Intent::Reset {},
        caller: "test".into(),
        created: jiff::Timestamp::now(),
        plan,
        identity: String::new(),
    }
}

/// Takes only so many more records.
struct Filling(OperationJournal, usize);

#[async_trait]
impl Journal for Filling {
    async fn events(&self) -> Result<Vec<Event>> {
        self.0.events().await
    }

    async fn record(&self, change: Change) -> Result<()> {
        if self.events().await?.len() < self.1 {
            self.0.record(change).await
        } else {
            Err(Problem::new(Code::Storage, "full"))
        }
    }

    fn note(&self, _: &str, _: &str) {}
}

#[derive(Default)]
struct Ran(Mutex<String>);

#[async_trait]
impl Executor for Ran {
    async fn execute(&self, step: &Step, _: &Notes) -> StepResult {
        self.0.lock().expect("no panic").push_str(&step.id);
        Ok(Value::Null)
    }
}

#[tokio::test]
async fn no_step_runs_unless_its_start_was_written() {
    for (room, before, in_all) in [(0, "", "ab"), (1, "a", "aab"), (2, "a", "ab"), (3, "ab", "abb"), (4, "ab", "ab")] {
        let (dir, entry, ran) = (tempfile::tempdir().unwrap(), entry("1"), Ran::default());
        let store = Store::open(&dir.path().join("journal.db")).unwrap();
        store.begin(&entry, None).unwrap();
        let journal = |room| Arc::new(Filling(OperationJournal { store: store.clone(), id: "1".into() }, room));
        assert_eq!(run(&entry.plan, journal(room), &ran).await.unwrap_err().code, Code::Storage);
        assert_eq!(*ran.0.lock().unwrap(), before);
        assert_eq!(run(&entry.plan, journal(99), &ran).await.unwrap().state, State::Succeeded);
        assert_eq!(*ran.0.lock().unwrap(), in_all);
    }
}

#[test]
fn damage_of_any_kind_is_reported_and_the_file_is_kept() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("journal.db");
    let store = Store::open(&path).unwrap();
    store.begin(&entry("1"), None).unwrap();
    (0..2).for_each(|_| store.append("1", Change::StepStarted { step: "a".into() }).unwrap());
    drop(store);
    let sound = fs::read(&path).unwrap();
    let edited = |sql: &str| {
        fs::write(&path, &sound).unwrap();
        rusqlite::Connection::open(&path).unwrap().execute_batch(sql).unwrap();
        fs::read(&path).unwrap()
    };
    for (bytes, cause) in [
        (Vec::new(), "the file is empty"),
        (b"not a database ".repeat(99), "is damaged"),
        (sound[..sound.len() / 2].to_vec(), "is damaged"),
        ([&sound[..4096], &vec![0; sound.len() - 4096]].concat(), "is damaged"),
        (edited("DELETE FROM events WHERE seq = 1"), "event 1 of operation 1 is missing"),
        (edited("UPDATE operations SET entry = '{'"), "is damaged"),
        (edited("PRAGMA user_version = 2"), "from a newer nodeagent"),
    ] {
        fs::write(&path, &bytes).unwrap();
        let problem = Store::open(&path).err().expect(cause);
        assert!(problem.code == Code::Storage && problem.detail.contains(cause), "{problem}");
        assert!(fs::read(&path).unwrap() == bytes, "{cause}: the file was changed");
    }
}

#[test]
fn growth_is_bounded() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::open(&dir.path().join("journal.db")).unwrap();
    for id in (0..250).map(|number| number.to_string()) {
        store.begin(&entry(&id), Some(&id)).unwrap();
        store.append(&id, Change::Ended { state: State::Succeeded }).unwrap();
    }
    let kept = store.entries().unwrap();
    assert_eq!((kept.len(), &*kept[0].id), (200, "249"));
    assert!(store.events("0").unwrap().is_empty());

    store.begin(&entry("chatty"), None).unwrap();
    let journal = OperationJournal { store: store.clone(), id: "chatty".into() };
    (0..600).for_each(|_| journal.note("a", &"é".repeat(2000)));
    store.append("chatty", Change::Ended { state: State::Failed }).unwrap();
    let events = store.events("chatty").unwrap();
    assert_eq!(events.len(), 501);
    assert!(matches!(&events[0].change, Change::Note { text, .. } if text.chars().count() == 500));
}
