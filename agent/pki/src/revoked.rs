//! `revoked.json`: the certificates that an identity's holder refuses.

use std::{collections::BTreeMap, path::Path};

use nodeagent_proto::{Code, Context, Problem, Result, Revocation, Serial};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::files::{read_pem, write_private};

const FILE: &str = "revoked.json";
const FORMAT_VERSION: u32 = 1;

/// Never pruned: a clock that jumps ahead and back would otherwise bring a certificate back to life.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Revoked(BTreeMap<Serial, Revocation>);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    revoked: Vec<Revocation>,
}

impl Revoked {
    /// A damaged list is an error, never an empty one.
    pub fn load(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        if path.symlink_metadata().is_err() {
            Ok(Self::default())
        } else {
            Self::parse(&read_pem(&path)?, path.display())
        }
    }

    pub(crate) fn to_text(&self) -> String {
        format!("{:#}\n", json!(Stored { version: FORMAT_VERSION, revoked: self.list() }))
    }

    pub(crate) fn parse(text: &str, source: impl std::fmt::Display) -> Result<Self> {
        let stored: Stored = serde_json::from_str(text)
            .context(format!("{source} is damaged"))
            .map_err(|problem| problem.remedy("put a copy from another node or operator in its place"))?;
        if stored.version > FORMAT_VERSION {
            let detail = format!("{source} was written by a newer nodeagent");
            return Err(Problem::new(Code::Storage, detail).remedy("use that version"));
        }
        let mut all = Self::default();
        all.add(stored.revoked);
        Ok(all)
    }

    /// Makes sure that the directory's list has all of these.
    pub fn add_to(&self, dir: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut all = Self::load(dir)?;
        if all.add(self.list()) == 0 {
            return Ok(());
        }
        write_private(dir, FILE, &all.to_text())
    }

    /// Returns how many were new.
    pub fn add(&mut self, more: impl IntoIterator<Item = Revocation>) -> usize {
        let before = self.0.len();
        for revocation in more {
            self.0.entry(revocation.serial.clone()).or_insert(revocation);
        }
        self.0.len() - before
    }

    pub fn contains(&self, serial: &Serial) -> bool {
        self.0.contains_key(serial)
    }

    pub fn list(&self) -> Vec<Revocation> {
        self.0.values().cloned().collect()
    }
}
