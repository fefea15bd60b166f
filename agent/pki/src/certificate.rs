//! Reading certificates, and whom they name.

use std::{fmt, str::FromStr};

use jiff::Timestamp;
use nodeagent_proto::{Code, Context, Problem, Result};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use sha2::{Digest, Sha256};
use x509_parser::{extensions::GeneralName, time::ASN1Time};

const SCHEME: &str = "nodeagent://";

/// In rising order of what they may do. A node may call nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Node,
    Viewer,
    Operator,
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Node => "node",
            Self::Viewer => "viewer",
            Self::Operator => "operator",
            Self::Admin => "admin",
        })
    }
}

impl FromStr for Role {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let role = [Self::Node, Self::Viewer, Self::Operator, Self::Admin].into_iter().find(|r| r.to_string() == text);
        role.ok_or_else(|| Problem::invalid(format!("{text:?} is not a role"), "use viewer, operator or admin"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principal {
    pub fleet: String,
    pub role: Role,
    pub name: String,
}

impl Principal {
    pub(crate) fn uri(&self) -> String {
        format!("{SCHEME}{}/{}/{}", self.fleet, self.role, self.name)
    }

    pub fn of(certificate: &[u8]) -> Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).context("reading a certificate")?;
        let names = parsed.subject_alternative_name().ok().flatten();
        let uris: Vec<Vec<&str>> = names
            .iter()
            .flat_map(|names| &names.value.general_names)
            .filter_map(|name| if let GeneralName::URI(uri) = name { uri.strip_prefix(SCHEME) } else { None })
            .map(|path| path.split('/').collect())
            .collect();
        if let [uri] = uris.as_slice()
            && let [fleet, role, name] = uri.as_slice()
        {
            return Ok(Self { fleet: (*fleet).into(), role: role.parse()?, name: (*name).into() });
        }
        Err(Problem::new(Code::Certificate, format!("the certificate lacks a single URI SAN {SCHEME}FLEET/ROLE/NAME"))
            .remedy("issue it with `nodeagent identity`, or have your CA add that name"))
    }
}

pub struct CertificateFacts {
    pub common_name: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// `sha256:` and the hash of the public key, as kubeadm pins a CA.
    pub key_hash: String,
}

impl CertificateFacts {
    pub fn of(certificate: &[u8]) -> Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).context("reading a certificate")?;
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        let common_name = parsed.subject().iter_common_name().find_map(|name| name.as_str().ok());
        Ok(Self {
            common_name: common_name.unwrap_or_default().to_owned(),
            not_before: time(parsed.validity().not_before),
            not_after: time(parsed.validity().not_after),
            key_hash: format!("sha256:{}", hex::encode(Sha256::digest(parsed.public_key().raw))),
        })
    }
}

/// The certificates in a PEM file: at least one.
pub fn read_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().context("reading PEM")?;
    if certificates.is_empty() {
        return Err(Problem::new(Code::Certificate, "it holds no PEM certificate"));
    }
    Ok(certificates)
}
