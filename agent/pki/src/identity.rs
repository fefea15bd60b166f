//! An identity directory: `ca.crt`, `tls.crt` and `tls.key`.

use std::{
    fs::{self, DirBuilder, File},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use jiff::Timestamp;
use nodeagent_proto::{Code, Context, Problem, Result, without_bom};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

use crate::{CertificateFacts, Principal, Role, read_certificates, tls::provider};

#[derive(Clone)]
pub struct Identity {
    pub principal: Principal,
    pub expires: Timestamp,
    pub(crate) ca: String,
    certificate: String,
    key: String,
}

/// Forgives what editors and pasting do to PEM: byte order marks, CRLF and indentation.
pub(crate) fn read_pem(path: &Path) -> Result<String> {
    let bytes = fs::read(path).context(format!("reading {}", path.display()))?;
    Ok(without_bom(&bytes).lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

/// Writes a file that only its owner can read, whole or not at all.
pub(crate) fn write_private(dir: &Path, name: &str, content: &str) -> Result<()> {
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        draft.write_all(content.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(dir.join(name))?;
        File::open(dir)?.sync_all()
    };
    write().context(format!("writing {}", dir.join(name).display()))
}

impl Identity {
    pub(crate) fn new(ca: String, certificate: String, key: String) -> Result<Self> {
        let leaf = &read_certificates(certificate.as_bytes()).map_err(|problem| problem.during("tls.crt"))?[0];
        let (principal, expires) = (Principal::of(leaf)?, CertificateFacts::of(leaf)?.not_after);
        let identity = Self { principal, expires, ca, certificate, key };
        identity.roots()?;
        CertifiedKey::from_der(identity.chain()?, identity.private_key()?, &provider())
            .context("tls.key does not belong to tls.crt")?;
        Ok(identity)
    }

    pub fn exists(dir: &Path) -> bool {
        ["tls.crt", "tls.key"].iter().any(|name| dir.join(name).exists())
    }

    pub fn load(dir: &Path) -> Result<Self> {
        let read = |name| read_pem(&dir.join(name));
        let load = || Self::new(read("ca.crt")?, read("tls.crt")?, read("tls.key")?);
        load().map_err(|problem| {
            let remedy = problem.remedy.clone().unwrap_or_else(|| {
                "an identity is ca.crt, tls.crt and tls.key, made by `nodeagent init` or `nodeagent identity`".into()
            });
            problem.during(format!("no usable identity in {}", dir.display())).code(Code::Certificate).remedy(remedy)
        })
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        write_private(dir, "ca.crt", &self.ca)?;
        write_private(dir, "tls.key", &self.key)?;
        write_private(dir, "tls.crt", &self.certificate)
    }

    /// Refuses an identity that a client would refuse from an agent.
    pub fn check_can_serve(&self) -> Result<()> {
        let refuse = |detail: String| {
            Problem::new(Code::Certificate, detail)
                .remedy("make one with `nodeagent identity issue-node NAME --address IP --out DIR`")
        };
        let Principal { role, name, .. } = &self.principal;
        if *role != Role::Node {
            return Err(refuse(format!("this is the identity of {role} {name}, not of a node")));
        }
        let (chain, roots) = (self.chain()?, self.roots()?);
        let algorithms = provider().signature_verification_algorithms.all;
        ParsedCertificate::try_from(&chain[0])
            .and_then(|leaf| {
                let now = UnixTime::now();
                rustls::client::verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &chain[1..], now, algorithms)
            })
            .map_err(|error| refuse(format!("tls.crt is not a valid server certificate under ca.crt: {error}")))
    }

    pub(crate) fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in read_certificates(self.ca.as_bytes()).map_err(|problem| problem.during("ca.crt"))? {
            roots.add(certificate).context("ca.crt")?;
        }
        Ok(roots)
    }

    pub(crate) fn chain(&self) -> Result<Vec<CertificateDer<'static>>> {
        read_certificates(self.certificate.as_bytes())
    }

    pub(crate) fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(self.key.as_bytes()).context("tls.key holds no unencrypted PEM key")
    }
}
