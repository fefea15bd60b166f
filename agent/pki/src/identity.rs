//! An identity directory: `ca.crt`, `tls.crt` and `tls.key`, and perhaps `revoked.json` and `backup.pub`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use nodeagent_proto::{Code, Context, Grant, Problem, PublicIdentity, Result, Serial};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

use crate::{
    CertificateFacts, Gatekeeper, NodeKey, Principal, Recipient, Revoked, Role,
    files::{blocks, read_pem, write_private},
    provider, read_certificates,
};

#[derive(Clone)]
pub struct Identity {
    pub principal: Principal,
    pub expires: Timestamp,
    pub serial: Serial,
    pub revoked: Revoked,
    /// What backups are encrypted to, as far as this identity knows.
    pub backup_key: Option<Recipient>,
    /// Where it was loaded from.
    pub dir: Option<PathBuf>,
    pub(crate) ca: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Identity {
    /// `keys` may hold several, of which the certificate's own is taken.
    pub(crate) fn new(ca: String, certificate: String, keys: &str, revoked: Revoked) -> Result<Self> {
        let chain = read_certificates(certificate.as_bytes()).map_err(|problem| problem.during("tls.crt"))?;
        let (principal, facts) = (Principal::of(&chain[0])?, CertificateFacts::of(&chain[0])?);
        let (expires, serial, key) = (facts.not_after, facts.serial, String::new());
        // Only the certificates: a key that shares their file must not be served to viewers.
        let [ca, certificate] = [ca, certificate]
            .map(|pem| blocks(&pem).filter(|block| block.starts_with("-----BEGIN CERTIFICATE-")).collect());
        let mut identity =
            Self { principal, expires, serial, revoked, backup_key: None, dir: None, ca, certificate, key };
        identity.roots()?;
        let mut outcome = identity.certified_key();
        for key in blocks(keys).filter(|block| block.contains("PRIVATE KEY")) {
            if outcome.is_err() {
                identity.key = key;
                outcome = identity.certified_key();
            }
        }
        outcome.map(|_| identity)
    }

    /// Whether the directory holds any part of an identity.
    pub fn exists(dir: &Path) -> bool {
        ["tls.crt", "tls.key"].iter().any(|name| dir.join(name).exists())
    }

    pub fn load(dir: &Path) -> Result<Self> {
        let read = |name| read_pem(&dir.join(name));
        let load = || Self::new(read("ca.crt")?, read("tls.crt")?, &read("tls.key")?, Revoked::load(dir)?);
        // The files may have been replaced between two of those reads.
        let again = |_| {
            std::thread::sleep(Duration::from_millis(20));
            load()
        };
        // A damaged backup key must not cut a node off. It is reported where a backup is made.
        let placed = |own| Self { backup_key: Recipient::load(dir).ok().flatten(), dir: Some(dir.into()), ..own };
        load().or_else(again).map(placed).map_err(|problem| {
            let remedy = problem.remedy.clone().unwrap_or_else(|| {
                "an identity is ca.crt, tls.crt and tls.key, made by `nodeagent init` or `nodeagent identity`".into()
            });
            problem.during(format!("no usable identity in {}", dir.display())).code(Code::Certificate).remedy(remedy)
        })
    }

    /// Wherever this is cut off, `tls.crt` has its key. Revocations that are already there are kept.
    pub fn save(&self, dir: &Path) -> Result<()> {
        self.revoked.add_to(dir)?;
        self.backup_key.as_ref().map_or(Ok(()), |key| key.save(dir))?;
        write_private(dir, "ca.crt", &self.ca)?;
        let earlier = read_pem(&dir.join("tls.key")).unwrap_or_default();
        write_private(dir, "tls.key", &format!("{}{earlier}", self.key))?;
        write_private(dir, "tls.crt", &self.certificate)?;
        write_private(dir, "tls.key", &self.key)
    }

    /// What [`Self::save`] would write, by file name, as for a Secret.
    pub fn to_files(&self) -> BTreeMap<String, String> {
        let own = [("ca.crt", &self.ca), ("tls.crt", &self.certificate), ("tls.key", &self.key)];
        let more = [
            ("revoked.json", Some(self.revoked.to_text())),
            ("backup.pub", self.backup_key.as_ref().map(ToString::to_string)),
        ];
        let all = own.map(|(name, text)| (name, Some(text.clone()))).into_iter().chain(more);
        all.filter_map(|(name, text)| Some((name.to_owned(), text?))).collect()
    }

    pub fn from_files(files: &BTreeMap<String, String>) -> Result<Self> {
        let read = |name: &str| files.get(name).cloned().ok_or_else(|| Problem::failed(format!("{name} is missing")));
        let revoked = files.get("revoked.json").map(|text| Revoked::parse(text, "revoked.json")).transpose()?;
        let backup_key = files.get("backup.pub").map(|key| key.parse()).transpose()?;
        Ok(Self {
            backup_key,
            ..Self::new(read("ca.crt")?, read("tls.crt")?, &read("tls.key")?, revoked.unwrap_or_default())?
        })
    }

    /// This one's certificate and key, with the roots, revocations and backup key that `other` knows.
    pub fn informed_by(&self, other: &Self) -> Self {
        let mut revoked = self.revoked.clone();
        revoked.add(other.revoked.list());
        Self { ca: other.ca.clone(), revoked, backup_key: other.backup_key.clone(), ..self.clone() }
    }

    /// For a log: its serial, and the roots that it trusts.
    pub fn describe(&self) -> String {
        let roots = read_certificates(self.ca.as_bytes()).unwrap_or_default();
        let roots = roots.iter().filter_map(|root| CertificateFacts::of(root).ok());
        let roots: Vec<_> = roots.map(|root| format!("{} ({})", root.common_name, root.key_hash)).collect();
        format!(
            "{} {}, serial {}, trusting {}",
            self.principal.role,
            self.principal.name,
            self.serial,
            roots.join(" and ")
        )
    }

    pub fn public(&self) -> PublicIdentity {
        let (ca, certificate) = (self.ca.clone(), self.certificate.clone());
        PublicIdentity { ca, certificate, revoked: self.revoked.list() }
    }

    /// Passes on this identity's roots and revocations, and perhaps a certificate.
    pub fn grant(&self, certificate: Option<String>) -> Grant {
        Grant { ca: self.ca.clone(), certificate, revoked: self.revoked.list() }
    }

    /// What a node has after `grant`, which may be for the key that it offered or for the one in `current`.
    pub fn granted(grant: &Grant, current: Option<&Self>, offered: Option<&NodeKey>) -> Result<Self> {
        let certificate = grant.certificate.clone().or(current.map(|current| current.certificate.clone()));
        let certificate = certificate.ok_or_else(|| Problem::failed("no certificate was granted"))?;
        let keys: String = offered.map(NodeKey::pem).into_iter().chain(current.map(|own| own.key.clone())).collect();
        let mut revoked = current.map(|current| current.revoked.clone()).unwrap_or_default();
        revoked.add(grant.revoked.iter().cloned());
        let identity = Self::new(grant.ca.clone(), certificate, &keys, revoked)?;
        identity.check_can_serve().map(|()| identity)
    }

    /// Refuses an identity that a client would refuse from an agent.
    pub fn check_can_serve(&self) -> Result<()> {
        let remedy = "make one with `nodeagent identity issue-node NAME --address IP --out DIR`";
        let Principal { role, name, .. } = &self.principal;
        if ![Role::Node, Role::Enrolling].contains(role) {
            let detail = format!("this is the identity of {role} {name}, not of a node");
            return Err(Problem::new(Code::Certificate, detail).remedy(remedy));
        }
        self.check_current()?;
        self.verify_server(&self.chain()?, UnixTime::now()).map_err(|error| {
            Problem::new(Code::Certificate, format!("tls.crt is not a valid server certificate under ca.crt: {error}"))
                .remedy(remedy)
        })
    }

    /// Refuses a certificate that, by this machine's clock, has expired or has yet to begin.
    pub fn check_current(&self) -> Result<()> {
        let (facts, now) = (self.facts()?, Timestamp::now());
        let Principal { role, name, .. } = &self.principal;
        let (subject, renew) = match role {
            Role::Enrolling => ("enrolment token", format!("make a new one with `nodeagent identity token {name}`")),
            Role::Node => ("certificate", format!("issue a new one with `nodeagent adopt {name}`")),
            _ => ("certificate", "renew it with `nodeagent identity renew`, or ask whoever has the CA's key".into()),
        };
        let (fault, remedy) = if now > facts.not_after {
            (format!("expired at {:.0}", facts.not_after), renew)
        } else if now < facts.not_before {
            (format!("is not valid until {:.0}", facts.not_before), "correct this machine's clock".into())
        } else {
            return Ok(());
        };
        let detail = format!("the {subject} of {name} {fault}, and this machine's clock says {now:.0}");
        Err(Problem::new(Code::Certificate, detail).remedy(remedy))
    }

    /// Whether this identity's holder would accept `chain` from the agent of `node`.
    pub fn accepts_node(&self, node: &str, chain: &str) -> bool {
        read_certificates(chain.as_bytes()).is_ok_and(|chain| {
            Principal::of(&chain[0]).is_ok_and(|found| found == self.principal.peer(Role::Node, node))
                && self.verify_server(&chain, UnixTime::now()).is_ok()
        })
    }

    /// Whether an agent with these roots would let this identity in.
    pub fn is_trusted_under(&self, roots: &str) -> bool {
        let there = Gatekeeper::new(Self { ca: roots.to_owned(), ..self.clone() });
        there.and_then(|there| there.admit(&self.chain()?)).is_ok()
    }

    pub(crate) fn verify_server(&self, chain: &[CertificateDer<'_>], now: UnixTime) -> Result<(), rustls::Error> {
        let (leaf, intermediates) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
        let roots = self.roots().map_err(|problem| rustls::Error::General(problem.detail))?;
        let (parsed, algorithms) = (ParsedCertificate::try_from(leaf)?, provider().signature_verification_algorithms);
        rustls::client::verify_server_cert_signed_by_trust_anchor(&parsed, &roots, intermediates, now, algorithms.all)?;
        if CertificateFacts::of(leaf).is_ok_and(|facts| self.revoked.contains(&facts.serial)) {
            return Err(rustls::CertificateError::Revoked.into());
        }
        Ok(())
    }

    pub fn facts(&self) -> Result<CertificateFacts> {
        CertificateFacts::of(&self.chain()?[0])
    }

    /// The root that lasts longest: during a rotation, the new one.
    pub fn root_facts(&self) -> Result<CertificateFacts> {
        let roots = read_certificates(self.ca.as_bytes())?;
        let all = roots.iter().map(|root| CertificateFacts::of(root)).collect::<Result<Vec<_>>>()?;
        all.into_iter().max_by_key(|facts| facts.not_after).ok_or_else(|| Problem::failed("ca.crt is empty"))
    }

    pub(crate) fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in read_certificates(self.ca.as_bytes()).map_err(|problem| problem.during("ca.crt"))? {
            roots.add(certificate).context("ca.crt")?;
        }
        Ok(roots)
    }

    fn chain(&self) -> Result<Vec<CertificateDer<'static>>> {
        read_certificates(self.certificate.as_bytes())
    }

    pub(crate) fn certified_key(&self) -> Result<CertifiedKey> {
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).context("tls.key holds no unencrypted PEM key")?;
        CertifiedKey::from_der(self.chain()?, key, &provider()).context("tls.key does not belong to tls.crt")
    }
}
