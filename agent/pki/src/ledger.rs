//! What a CA has issued: `issued/SERIAL.crt` beside its key, and `issued/SERIAL.spent` for a token that was used.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use nodeagent_proto::{Code, Context, Problem, Result, Serial};

use crate::{
    CertificateFacts, Principal, Revoked, Role,
    files::{read_pem, write_private},
    read_certificates,
};

pub struct Ledger(PathBuf);

pub struct Issued {
    pub principal: Principal,
    pub facts: CertificateFacts,
    /// For a token: whether a machine has enrolled with it.
    pub is_spent: bool,
}

impl Ledger {
    pub fn of(home: &Path) -> Self {
        Self(home.join("issued"))
    }

    pub fn record(&self, certificate: &str) -> Result<()> {
        let serial = CertificateFacts::of(&read_certificates(certificate.as_bytes())?[0])?.serial;
        write_private(&self.0, &format!("{serial}.crt"), certificate)
    }

    /// By role and name, oldest first.
    pub fn list(&self) -> Result<Vec<Issued>> {
        let attempt = format!("listing {}", self.0.display());
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.context(&attempt)?,
        };
        let mut all = Vec::new();
        for entry in entries {
            let path = entry.context(&attempt)?.path();
            if path.extension().is_some_and(|extension| extension == "crt") {
                let read = || {
                    let leaf = &read_certificates(read_pem(&path)?.as_bytes())?[0];
                    let is_spent = path.with_extension("spent").exists();
                    Ok(Issued { principal: Principal::of(leaf)?, facts: CertificateFacts::of(leaf)?, is_spent })
                };
                all.push(read().map_err(|problem: Problem| problem.during(path.display()).remedy("move it aside"))?);
            }
        }
        all.sort_by_cached_key(|Issued { principal, facts, .. }| {
            (std::cmp::Reverse(principal.role), principal.name.clone(), facts.not_before, facts.serial.clone())
        });
        Ok(all)
    }

    /// The nodes whose newest certificate is revoked.
    pub fn shut_out(&self, revoked: &Revoked) -> Result<BTreeSet<String>> {
        let nodes = self.list()?.into_iter().filter(|issued| issued.principal.role == Role::Node);
        let newest: BTreeMap<_, _> = nodes.map(|issued| (issued.principal.name, issued.facts.serial)).collect();
        Ok(newest.into_iter().filter(|(_, serial)| revoked.contains(serial)).map(|(name, _)| name).collect())
    }

    /// The enrolment tokens that were made for a machine.
    pub fn tokens_of(&self, node: &str) -> Result<Vec<Issued>> {
        let is_wanted = |issued: &Issued| issued.principal.role == Role::Enrolling && issued.principal.name == node;
        Ok(self.list()?.into_iter().filter(is_wanted).collect())
    }

    /// Binds a token to the first key that is offered under it. That key may ask again; no other ever can.
    pub(crate) fn spend(&self, token: &Serial, key_hash: &str) -> Result<()> {
        let path = self.0.join(format!("{token}.spent"));
        let claim = || {
            let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
            writeln!(draft, "{key_hash}")?;
            draft.as_file().sync_all()?;
            match draft.persist_noclobber(&path) {
                Err(error) if error.error.kind() != ErrorKind::AlreadyExists => Err(error.error),
                _ => fs::File::open(&self.0)?.sync_all(),
            }
        };
        claim().context(format!("writing {}", path.display()))?;
        if read_pem(&path)?.trim() == key_hash {
            return Ok(());
        }
        Err(Problem::new(Code::Certificate, "its enrolment token has been used by another machine").remedy(
            "if that was not you, revoke the node's certificate; make a new token with `nodeagent identity token`",
        ))
    }
}
