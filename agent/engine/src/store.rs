//! The journal on a node: SQLite, with each operation's plan and events.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use async_trait::async_trait;
use jiff::Timestamp;
use nodeagent_proto::{Change, Claim, Code, Event, Intent, Operation, PLAN_VERSION, Plan, Problem, Result};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, params};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::watch;

use crate::{Journal, replay};

const FORMAT_VERSION: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE operations (id TEXT NOT NULL UNIQUE, key TEXT UNIQUE, ended INTEGER NOT NULL, entry TEXT NOT NULL);
    CREATE TABLE events (
        operation TEXT NOT NULL REFERENCES operations (id) ON DELETE CASCADE,
        seq INTEGER NOT NULL,
        event TEXT NOT NULL,
        PRIMARY KEY (operation, seq)
    );
    CREATE TABLE claims (rollout TEXT NOT NULL UNIQUE, epoch INTEGER NOT NULL);";
/// With the two caps below, this bounds the file's size.
const KEPT_OPERATIONS: u32 = 200;
const NOTES_UNTIL_SEQ: u32 = 500;
const NOTE_CHARS: usize = 500;

/// All that is fixed when an operation is accepted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub id: String,
    pub intent: Intent,
    pub caller: String,
    pub created: Timestamp,
    pub plan: Plan,
    /// Who the machine was then, in terms that only its owner reads.
    pub identity: String,
}

pub struct Store {
    path: PathBuf,
    connection: Mutex<Connection>,
    changed: watch::Sender<()>,
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Storage, format!("the journal {} is damaged: {why}", path.display())).remedy(format!(
        "it has been left as it is; check the node by hand, move {}* aside, then restart nodeagent",
        path.display()
    ))
}

fn unusable(path: &Path, why: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Storage, format!("the journal {} cannot be written: {why}", path.display()))
        .remedy("free space on its disk, or make it writable, then run the same command again")
}

fn explain(path: &Path, error: rusqlite::Error) -> Problem {
    use rusqlite::ErrorCode::{CannotOpen, DatabaseBusy, DiskFull, ReadOnly, SystemIoFailure};
    match error.sqlite_error_code() {
        Some(DiskFull | ReadOnly | SystemIoFailure | CannotOpen | DatabaseBusy) => unusable(path, error),
        _ => damaged(path, error),
    }
}

/// The file appears whole or not at all, so an empty one can only be damage.
fn create(path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let draft = path.with_extension("new");
    File::create(&draft)?;
    Connection::open(&draft)?
        .execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"))?;
    fs::rename(&draft, path)?;
    Ok(File::open(path.parent().unwrap_or(path))?.sync_all()?)
}

impl Store {
    /// Opens the journal, creating it only if there is none. A damaged one is an error, and is left alone.
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        match fs::metadata(path) {
            Ok(file) if file.len() == 0 => return Err(damaged(path, "the file is empty")),
            Ok(_) => {}
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(unusable(path, error)),
            Err(_) => create(path).map_err(|error| unusable(path, error))?,
        }
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE);
        let connection = Mutex::new(connection.map_err(|error| explain(path, error))?);
        let store = Self { path: path.to_owned(), connection, changed: watch::Sender::new(()) };
        match store.with(|db| db.query_row("PRAGMA user_version", [], |row| row.get::<_, u32>(0)))? {
            FORMAT_VERSION => {}
            0 => return Err(damaged(path, "it has no format version")),
            newer => {
                let detail = format!("the journal {} has format {newer}, from a newer nodeagent", path.display());
                return Err(Problem::new(Code::Storage, detail).remedy("install that version again"));
            }
        }
        let verdict: String = store.with(|db| db.query_row("PRAGMA integrity_check", [], |row| row.get(0)))?;
        if verdict != "ok" {
            return Err(damaged(path, verdict));
        }
        store.with(|db| db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON"))?;
        store.unfinished()?;
        Ok(Arc::new(store))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut connection = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        work(&mut connection).map_err(|error| explain(&self.path, error))
    }

    fn write<T>(&self, durable: bool, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let written = self.with(|db| {
            db.pragma_update(None, "synchronous", if durable { "FULL" } else { "NORMAL" })?;
            let transaction = db.transaction()?;
            let value = work(&transaction)?;
            transaction.commit().map(|()| value)
        });
        self.wake_watchers();
        written
    }

    fn documents<T: DeserializeOwned>(&self, query: &str, parameters: impl Params) -> Result<Vec<T>> {
        let rows: Vec<String> =
            self.with(|db| db.prepare(query)?.query_map(parameters, |row| row.get(0))?.collect())?;
        rows.iter().map(|row| serde_json::from_str(row).map_err(|error| damaged(&self.path, error))).collect()
    }

    pub fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn wake_watchers(&self) {
        self.changed.send_replace(());
    }

    pub fn begin(&self, entry: &Entry, key: Option<&str>) -> Result<()> {
        self.write(true, |db| {
            db.execute(
                "DELETE FROM operations WHERE ended AND rowid <= (SELECT max(rowid) FROM operations) - ?1 + 1",
                [KEPT_OPERATIONS],
            )?;
            let row = params![entry.id, key, json!(entry).to_string()];
            db.execute("INSERT INTO operations VALUES (?1, ?2, 0, ?3)", row).map(drop)
        })
    }

    pub fn append(&self, id: &str, change: Change) -> Result<()> {
        let is_note = matches!(change, Change::Note { .. });
        self.write(!is_note, |db| {
            let next = "SELECT coalesce(max(seq), 0) + 1 FROM events WHERE operation = ?1";
            let seq = db.query_row(next, [id], |row| row.get(0))?;
            if is_note && seq > NOTES_UNTIL_SEQ {
                return Ok(());
            }
            if matches!(change, Change::Ended { .. }) {
                db.execute("UPDATE operations SET ended = 1 WHERE id = ?1", [id])?;
            }
            let event = json!(Event { seq, at: Timestamp::now(), change }).to_string();
            db.execute("INSERT INTO events VALUES (?1, ?2, ?3)", params![id, seq, event]).map(drop)
        })
    }

    pub fn events(&self, id: &str) -> Result<Vec<Event>> {
        let events: Vec<Event> = self.documents("SELECT event FROM events WHERE operation = ?1 ORDER BY seq", [id])?;
        match (1..).zip(&events).find(|(seq, event)| event.seq != *seq) {
            Some((seq, _)) => Err(damaged(&self.path, format!("event {seq} of operation {id} is missing"))),
            None => Ok(events),
        }
    }

    pub fn entry(&self, id: &str) -> Result<Option<Entry>> {
        Ok(self.documents("SELECT entry FROM operations WHERE id = ?1", [id])?.pop())
    }

    pub fn entry_with_key(&self, key: &str) -> Result<Option<Entry>> {
        Ok(self.documents("SELECT entry FROM operations WHERE key = ?1", [key])?.pop())
    }

    /// Newest first.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        self.latest(u32::MAX)
    }

    /// Newest first.
    pub fn latest(&self, limit: u32) -> Result<Vec<Entry>> {
        self.documents("SELECT entry FROM operations ORDER BY rowid DESC LIMIT ?1", [limit])
    }

    pub fn unfinished(&self) -> Result<Option<Entry>> {
        let entry: Option<Entry> = self.documents("SELECT entry FROM operations WHERE NOT ended", [])?.pop();
        if let Some(entry) = &entry {
            self.events(&entry.id)?;
            if entry.plan.version > PLAN_VERSION {
                let detail = format!("the unfinished operation {} was planned by a newer nodeagent", entry.id);
                return Err(Problem::new(Code::Storage, detail).remedy("install that version again"));
            }
        }
        Ok(entry)
    }

    pub fn operation(&self, entry: Entry) -> Result<Operation> {
        let progress = replay(&entry.plan, &self.events(&entry.id)?);
        let Entry { id, intent, caller, created, plan, .. } = entry;
        Ok(Operation { id, intent, caller, created, plan, progress })
    }

    /// Accepts a claim unless a later epoch of its rollout has been seen.
    pub fn claim(&self, claim: &Claim) -> Result<()> {
        let newest = self.write(true, |db| {
            let known = "SELECT epoch FROM claims WHERE rollout = ?1";
            let seen: Option<u32> = db.query_row(known, [&claim.rollout], |row| row.get(0)).optional()?;
            if seen.is_none_or(|seen| seen < claim.epoch) {
                db.execute("REPLACE INTO claims VALUES (?1, ?2)", params![claim.rollout, claim.epoch])?;
                db.execute("DELETE FROM claims WHERE rowid <= last_insert_rowid() - ?1", [KEPT_OPERATIONS])?;
            }
            Ok(seen.unwrap_or(0))
        })?;
        if newest > claim.epoch {
            let detail =
                format!("another driver has taken over {} (epoch {newest}, not {})", claim.rollout, claim.epoch);
            return Err(Problem::new(Code::Superseded, detail));
        }
        Ok(())
    }
}

/// One operation's part of a [`Store`].
pub struct OperationJournal {
    pub store: Arc<Store>,
    pub id: String,
}

#[async_trait]
impl Journal for OperationJournal {
    async fn events(&self) -> Result<Vec<Event>> {
        self.store.events(&self.id)
    }

    async fn record(&self, change: Change) -> Result<()> {
        tracing::info!(operation = self.id, "{}", json!(change));
        let (store, id) = (self.store.clone(), self.id.clone());
        let written = tokio::task::spawn_blocking(move || store.append(&id, change)).await;
        written.map_err(|error| unusable(&self.store.path, error))?
    }

    fn note(&self, step: &str, text: &str) {
        let note = Change::Note { step: step.to_owned(), text: text.chars().take(NOTE_CHARS).collect() };
        if let Err(problem) = self.store.append(&self.id, note) {
            tracing::warn!(operation = self.id, "{problem}");
        }
    }
}
