//! The audit log: two hash chains in SQLite, each cut to a fixed length.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Mutex,
};

use jiff::Timestamp;
use nodeagent_proto::{
    Audit, AuditChain, AuditEntry, AuditRecord, ChainState, Code, Operation, Problem, Result, redact,
};
use rusqlite::{Connection, OptionalExtension, params};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::lock;

const FORMAT_VERSION: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE records (
        chain TEXT NOT NULL,
        seq INTEGER NOT NULL,
        record TEXT NOT NULL,
        hash TEXT NOT NULL,
        PRIMARY KEY (chain, seq)
    );";
/// In each chain. With the cap on text, this bounds the file's size.
const KEPT: u32 = 10_000;
const TEXT_BYTES: usize = 600;

/// The number and hash of a chain's newest record.
type Head = (u32, String);

pub struct AuditLog {
    path: PathBuf,
    /// Opened again after a failure, so that freeing disk space is all it takes.
    connection: Mutex<Option<Connection>>,
    /// As this process last wrote them. Records that are cut off the end then leave a gap that shows.
    heads: Mutex<HashMap<String, Head>>,
}

enum Fault {
    Newer,
    Database(rusqlite::Error),
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error)
    }
}

fn open(path: &Path) -> Result<Connection, Fault> {
    let db = Connection::open(path)?;
    match db.query_row("PRAGMA user_version", [], |row| row.get(0))? {
        0 => db.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"))?,
        FORMAT_VERSION => {}
        _ => return Err(Fault::Newer),
    }
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA cache_size = -256")?;
    Ok(db)
}

fn hash(record: &str) -> String {
    hex::encode(Sha256::digest(record))
}

fn shorten(text: &mut String) {
    *text = redact(text).replace(char::is_control, " ");
    if text.len() > TEXT_BYTES {
        text.truncate(text.floor_char_boundary(TEXT_BYTES));
        text.push('…');
    }
}

/// Checks every record of a chain against its own hash and the one before it.
fn verify(db: &Connection, chain: AuditChain, written: Option<&Head>) -> rusqlite::Result<ChainState> {
    let mut state = ChainState { chain, records: 0, head: String::new(), damage: None };
    let mut query = db.prepare("SELECT seq, record, hash FROM records WHERE chain = ?1 ORDER BY seq")?;
    let (mut rows, mut last) = (query.query([chain.to_string()])?, None::<u32>);
    while let Some(row) = rows.next()? {
        let (seq, text, stored): (u32, String, String) = (row.get(0)?, row.get(1)?, row.get(2)?);
        let record = serde_json::from_str::<AuditRecord>(&text).ok().filter(|_| hash(&text) == stored);
        let fault = match (record.filter(|record| (record.chain, record.seq) == (chain, seq)), last) {
            (None, _) => Some(format!("record {seq} has been altered")),
            (_, Some(last)) if seq != last + 1 => Some(format!("the records between {last} and {seq} are missing")),
            (Some(record), Some(last)) if record.previous != state.head => {
                Some(format!("record {last} is not the one that record {seq} followed"))
            }
            _ => None,
        };
        (state.damage, state.head, state.records, last) =
            (state.damage.or(fault), stored, state.records + 1, Some(seq));
    }
    let last = last.unwrap_or(0);
    let at_the_ends = if written.is_some_and(|(seq, hash)| *seq > last || (*seq == last && *hash != state.head)) {
        Some(format!("the newest records, from {last} on, are missing or altered"))
    } else {
        (state.records < last.min(KEPT)).then(|| "the oldest records are missing".to_owned())
    };
    Ok(ChainState { damage: state.damage.or(at_the_ends), ..state })
}

impl AuditLog {
    pub fn at(path: PathBuf) -> Self {
        Self { path, connection: Mutex::default(), heads: Mutex::default() }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
        let mut slot = lock(&self.connection);
        let attempt = || {
            let mut db = slot.take().map_or_else(|| open(&self.path), Ok)?;
            let value = work(&mut db)?;
            *slot = Some(db);
            Ok(value)
        };
        let path = self.path.display();
        attempt().map_err(|fault| {
            let (why, remedy) = match fault {
                Fault::Newer => ("is from a newer nodeagent".into(), "install that version again".into()),
                Fault::Database(error) if matches!(error.sqlite_error_code(), Some(DatabaseCorrupt | NotADatabase)) => {
                    (format!("is damaged: {error}"), format!("keep {path}* elsewhere, then restart nodeagent"))
                }
                Fault::Database(error) => (
                    format!("cannot be used: {error}"),
                    "free space on its disk, or make it writable, then run the same command again".to_owned(),
                ),
            };
            Problem::new(Code::Storage, format!("the audit log {path} {why}")).remedy(remedy)
        })
    }

    pub fn check(&self) -> Result<()> {
        self.with(|_| Ok(()))
    }

    /// A change is on disk when this returns, and is not to be made if it fails.
    pub fn append(&self, chain: AuditChain, mut entry: AuditEntry) -> Result<()> {
        [&mut entry.caller, &mut entry.request, &mut entry.result].into_iter().for_each(shorten);
        entry.deed.iter_mut().for_each(|deed| shorten(&mut deed.detail));
        let name = chain.to_string();
        self.with(|db| {
            db.pragma_update(None, "synchronous", if chain == AuditChain::Changes { "FULL" } else { "NORMAL" })?;
            let (db, mut heads) =
                (db.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?, lock(&self.heads));
            let newest = "SELECT seq, hash FROM records WHERE chain = ?1 ORDER BY seq DESC LIMIT 1";
            let stored = db.query_row(newest, [&name], |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
            let (last, previous): Head =
                stored.into_iter().chain(heads.get(&name).cloned()).max_by_key(|head| head.0).unwrap_or_default();
            let record =
                AuditRecord { chain, seq: last + 1, at: Timestamp::now(), entry, previous, hash: String::new() };
            let text = json!(record).to_string();
            let hash = hash(&text);
            db.execute("INSERT INTO records VALUES (?1, ?2, ?3, ?4)", params![name, record.seq, text, hash])?;
            db.execute("DELETE FROM records WHERE chain = ?1 AND seq <= ?2 - ?3", params![name, record.seq, KEPT])?;
            db.commit()?;
            // Shipped off the node with the system's log, this is what a root intruder cannot rewrite.
            // journald limits each priority by itself, so denials cannot drown changes there either.
            match chain {
                AuditChain::Changes => tracing::info!("audit {hash} {text}"),
                AuditChain::Denials => tracing::warn!("audit {hash} {text}"),
            }
            heads.insert(name, (record.seq, hash));
            Ok(())
        })
    }

    /// For what cannot be held back: a denial, or a change that has already happened.
    pub fn note(&self, chain: AuditChain, entry: AuditEntry) {
        let text = json!(entry);
        if let Err(problem) = self.append(chain, entry) {
            tracing::error!("{problem}; not recorded: {}", redact(&text.to_string()));
        }
    }

    /// Records how an operation ended, under whoever began it. Harmless when repeated.
    pub(crate) fn conclude(&self, operation: &Operation) -> Result<()> {
        let ours = "SELECT record FROM records WHERE chain = 'changes' AND instr(record, ?1) ORDER BY seq";
        let wanted = format!(r#""operation":"{}""#, operation.id);
        let texts: Vec<String> = self.with(|db| db.prepare(ours)?.query_map([wanted], |row| row.get(0))?.collect())?;
        let records: Vec<AuditRecord> = texts.iter().filter_map(|text| serde_json::from_str(text).ok()).collect();
        let (state, problem) = (operation.progress.state.to_string(), operation.progress.problem.as_ref());
        match records.first().filter(|_| !records.iter().any(|record| record.entry.result.starts_with(&state))) {
            Some(first) => {
                let result = problem.map_or(state.clone(), |problem| format!("{state}: {problem}"));
                self.append(AuditChain::Changes, AuditEntry { result, ..first.entry.clone() })
            }
            None => Ok(()),
        }
    }

    /// The newest `limit` records of each chain, and the verdict on all.
    pub fn read(&self, limit: u32) -> Result<Audit> {
        self.read_some(limit, |_| true)
    }

    /// The same, of the records that are wanted.
    pub fn read_some(&self, limit: u32, is_wanted: impl Fn(&AuditRecord) -> bool) -> Result<Audit> {
        let mut audit = Audit { records: Vec::new(), chains: Vec::new() };
        for chain in AuditChain::ALL {
            self.with(|db| {
                audit.chains.push(verify(db, chain, lock(&self.heads).get(&chain.to_string()))?);
                let mut newest = db.prepare("SELECT record, hash FROM records WHERE chain = ?1 ORDER BY seq DESC")?;
                let (mut rows, full) = (newest.query([chain.to_string()])?, audit.records.len() + limit as usize);
                while let Some(row) = rows.next()?.filter(|_| audit.records.len() < full) {
                    let (text, hash): (String, String) = (row.get(0)?, row.get(1)?);
                    let record = serde_json::from_str(&text).map(|record| AuditRecord { hash, ..record });
                    audit.records.extend(record.ok().filter(&is_wanted));
                }
                Ok(())
            })?;
        }
        audit.records.sort_by_key(|record| (record.at, record.seq));
        Ok(audit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(count: u32, chain: AuditChain) -> (AuditLog, tempfile::TempDir) {
        let dir = tempfile::tempdir().unwrap();
        let log = AuditLog::at(dir.path().join("audit.db"));
        for number in 0..count {
            log.append(chain, AuditEntry { caller: format!("user{number}"), ..AuditEntry::default() }).unwrap();
        }
        (log, dir)
    }

    #[test]
    fn every_way_of_editing_it_shows() {
        let forged = "UPDATE records SET record = replace(record, 'user2', 'userX') WHERE seq = 3";
        for (edit, rehash, verdict) in [
            (forged, false, "record 3 has been altered"),
            (forged, true, "record 3 is not the one"),
            ("DELETE FROM records WHERE seq = 3", false, "between 2 and 4"),
            ("DELETE FROM records WHERE seq = 1", false, "the oldest records"),
            ("DELETE FROM records WHERE seq = 5", false, "the newest records"),
        ] {
            let (log, _dir) = log_of(5, AuditChain::Changes);
            assert_eq!(log.read(0).unwrap().chains[0].damage, None);
            let db = Connection::open(&log.path).unwrap();
            db.execute(edit, []).unwrap();
            if rehash {
                let text: String =
                    db.query_row("SELECT record FROM records WHERE seq = 3", [], |row| row.get(0)).unwrap();
                db.execute("UPDATE records SET hash = ?1 WHERE seq = 3", [hash(&text)]).unwrap();
            }
            let damage = log.read(0).unwrap().chains[0].damage.clone().unwrap();
            assert!(damage.contains(verdict), "{edit}: {damage}");
            log.append(AuditChain::Changes, AuditEntry::default()).unwrap();
            assert!(log.read(0).unwrap().chains[0].damage.is_some(), "a later record hid {edit}");
        }
    }

    #[test]
    fn a_flood_of_denials_is_bounded_and_pushes_out_no_change() {
        let (log, _dir) = log_of(1, AuditChain::Changes);
        for _ in 0..KEPT + 20 {
            log.append(AuditChain::Denials, AuditEntry::default()).unwrap();
        }
        let request = format!("--token abcdef.0123456789abcdef\n{}", "é".repeat(9000));
        log.append(AuditChain::Denials, AuditEntry { request, ..AuditEntry::default() }).unwrap();
        let audit = AuditLog::at(log.path.clone()).read(1).unwrap();
        assert_eq!(
            audit.chains.iter().map(|chain| (chain.records, &chain.damage)).collect::<Vec<_>>(),
            [(1, &None), (KEPT, &None)]
        );
        let request = &audit.records[1].entry.request;
        assert!(request.starts_with("--token abcdef.[redacted] é") && request.len() < TEXT_BYTES + 4, "{request}");
    }
}
