//! The agent's identity while it runs: changed through the API, or by replacing its files.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use nodeagent_pki::{CertificateDer, Gatekeeper, Identity, NodeKey, Role};
use nodeagent_proto::{Code, Grant, Problem, Result, Revocation};
use tokio::sync::watch;

use crate::lock;

const FILES: [&str; 4] = ["ca.crt", "tls.crt", "tls.key", "revoked.json"];

type Stamps = [Option<[u64; 4]>; 4];

#[derive(Default)]
struct Files {
    stamps: Stamps,
    /// Why they are not what is being served.
    fault: Option<Problem>,
}

pub struct Trust {
    dir: PathBuf,
    current: watch::Sender<Option<Arc<Gatekeeper>>>,
    /// Also held through every change, so that they happen one at a time.
    files: Mutex<Files>,
}

impl Trust {
    pub fn of(dir: PathBuf) -> Self {
        let trust = Self { dir, current: watch::Sender::new(None), files: Mutex::default() };
        trust.reload();
        trust
    }

    pub fn current(&self) -> Option<Arc<Gatekeeper>> {
        self.current.borrow().clone()
    }

    pub fn require(&self) -> Result<Arc<Gatekeeper>> {
        self.current()
            .ok_or_else(|| Problem::blocked("this agent has no identity", "give it one with `nodeagent adopt`"))
    }

    pub fn watch(&self) -> watch::Receiver<Option<Arc<Gatekeeper>>> {
        self.current.subscribe()
    }

    pub fn fault(&self) -> Option<Problem> {
        lock(&self.files).fault.clone()
    }

    fn stamps(&self) -> Stamps {
        FILES.map(|name| self.dir.join(name).metadata().ok().as_ref().map(nodeagent_host::os::stamp))
    }

    /// Takes up changed files, and returns what they hold. Unusable ones never replace an identity that works, and
    /// are tried again each time: a certificate may only be waiting for its first moment.
    pub fn reload(&self) -> Option<Arc<Gatekeeper>> {
        let (mut files, stamps) = (lock(&self.files), self.stamps());
        if stamps == files.stamps && files.fault.is_none() {
            return None;
        }
        let load = || {
            let mut identity = Identity::load(&self.dir)?;
            // An outside CA's tool may have replaced the whole directory.
            if let Some(current) = self.current()
                && identity.revoked.add(current.identity.revoked.list()) > 0
            {
                identity.revoked.add_to(&self.dir)?;
            }
            // With nothing better, even an expired one is served: its callers are then told what is wrong.
            self.current().map_or(Ok(()), |_| identity.check_can_serve())?;
            Gatekeeper::new(identity).map(Arc::new)
        };
        let loaded = load();
        if let Err(problem) = &loaded
            && stamps != files.stamps
        {
            tracing::error!("{problem}");
        }
        *files = Files { stamps, fault: loaded.as_ref().err().cloned() };
        loaded.ok().inspect(|loaded| drop(self.current.send_replace(Some(loaded.clone()))))
    }

    pub fn request_key(&self, record: impl FnOnce() -> Result<()>) -> Result<String> {
        let _one_at_a_time = lock(&self.files);
        self.require()?;
        record()?;
        NodeKey::prepare_in(&self.dir).map_err(|problem| problem.code(Code::Storage))?.request()
    }

    /// Checks `next`, has it recorded, stores it, and serves it. `caller` is the chain of whoever asks.
    fn change(
        &self,
        caller: &[CertificateDer<'_>],
        next: impl FnOnce(&Identity) -> Result<Identity>,
        record: impl FnOnce(&Identity) -> Result<()>,
        store: impl FnOnce(&Identity) -> Result<()>,
    ) -> Result<Arc<Gatekeeper>> {
        let mut files = lock(&self.files);
        let current = self.require()?;
        let next =
            Arc::new(next(&current.identity).and_then(Gatekeeper::new).map_err(|problem| problem.code(Code::Blocked))?);
        if let (false, Err(why)) = (caller.is_empty(), next.admit(caller)) {
            let detail = format!("that would lock you out, since then {why}");
            return Err(Problem::blocked(detail, "ask with an identity that will still be trusted afterwards"));
        }
        let was_up_to_date = files.stamps == self.stamps();
        record(&next.identity)?;
        store(&next.identity).map_err(|problem| problem.code(Code::Storage))?;
        if was_up_to_date {
            files.stamps = self.stamps();
        }
        self.current.send_replace(Some(next.clone()));
        Ok(next)
    }

    pub fn accept(
        &self,
        grant: &Grant,
        caller: &[CertificateDer<'_>],
        record: impl FnOnce(&Identity) -> Result<()>,
    ) -> Result<Arc<Gatekeeper>> {
        let next = |current: &Identity| {
            let next = Identity::granted(grant, Some(current), NodeKey::waiting_in(&self.dir).as_ref())?;
            let expected = current.principal.peer(Role::Node, &current.principal.name);
            if ![&expected, &current.principal].contains(&&next.principal) {
                let detail = format!("the certificate is not for node {} of fleet {}", expected.name, expected.fleet);
                return Err(Problem::blocked(detail, "to rename a node or move it, use `nodeagent adopt --force`"));
            }
            Ok(next)
        };
        let store = |next: &Identity| {
            next.save(&self.dir)?;
            grant.certificate.as_ref().map_or(Ok(()), |_| NodeKey::discard_from(&self.dir))
        };
        self.change(caller, next, record, store)
    }

    /// Leaves the other files alone: an outside CA's tool may own them.
    pub fn revoke(
        &self,
        revoked: &[Revocation],
        caller: &[CertificateDer<'_>],
        record: impl FnOnce(&Identity) -> Result<()>,
    ) -> Result<Arc<Gatekeeper>> {
        let next = |current: &Identity| {
            let mut next = current.clone();
            next.revoked.add(revoked.iter().cloned());
            Ok(next)
        };
        self.change(caller, next, record, |next| next.revoked.add_to(&self.dir))
    }
}
