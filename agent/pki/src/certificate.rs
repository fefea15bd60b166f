//! Reading certificates, and whom they name.

use std::{fmt, net::IpAddr, str::FromStr};

use jiff::{SignedDuration, Timestamp};
use nodeagent_proto::{Code, Context, Problem, Result, Serial};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use sha2::{Digest, Sha256};
use x509_parser::{extensions::GeneralName, time::ASN1Time, x509::X509Name};

const SCHEME: &str = "nodeagent://";

/// In rising order of what they may do. A node may call nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// A machine that has only an enrolment token.
    Enrolling,
    Node,
    Viewer,
    Operator,
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Enrolling => "enrolling",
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
        let all = [Self::Enrolling, Self::Node, Self::Viewer, Self::Operator, Self::Admin];
        let role = all.into_iter().find(|role| role.to_string() == text);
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
    /// Another member of the same fleet.
    pub fn peer(&self, role: Role, name: &str) -> Self {
        Self { fleet: self.fleet.clone(), role, name: name.to_owned() }
    }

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

#[derive(Clone, Debug)]
pub struct CertificateFacts {
    pub serial: Serial,
    /// The common name of its issuer.
    pub issuer: String,
    /// Its IP addresses and host names.
    pub addresses: Vec<String>,
    pub common_name: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// `sha256:` and the hash of the public key, as kubeadm pins a CA.
    pub key_hash: String,
}

impl CertificateFacts {
    /// When our own CA issued it.
    pub fn issued(&self) -> Timestamp {
        let backdated = jiff::SignedDuration::from_hours(crate::authority::BACKDATED_HOURS);
        self.not_before.checked_add(backdated).unwrap_or(self.not_before)
    }

    pub fn of(certificate: &[u8]) -> Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).context("reading a certificate")?;
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        let common_name = |name: &X509Name| {
            name.iter_common_name().find_map(|name| name.as_str().ok()).unwrap_or_default().to_owned()
        };
        let address = |name: &GeneralName| match *name {
            GeneralName::DNSName(host) => Some(host.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let ip = <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
                ip.ok().map(|ip| ip.to_string())
            }
            _ => None,
        };
        let names = parsed.subject_alternative_name().ok().flatten();
        Ok(Self {
            serial: Serial::from_bytes(parsed.raw_serial()),
            issuer: common_name(parsed.issuer()),
            addresses: names.iter().flat_map(|names| &names.value.general_names).filter_map(address).collect(),
            common_name: common_name(parsed.subject()),
            not_before: time(parsed.validity().not_before),
            not_after: time(parsed.validity().not_after),
            key_hash: format!("sha256:{}", hex::encode(Sha256::digest(parsed.public_key().raw))),
        })
    }

    /// Of the first in a PEM file.
    pub fn of_pem(pem: &[u8]) -> Result<Self> {
        Self::of(&read_certificates(pem)?[0])
    }

    pub fn has_expired(&self) -> bool {
        self.not_after < Timestamp::now()
    }

    /// Within thirty days of its end, or for a short-lived one, in the last third of its life.
    pub fn is_expiring(&self) -> bool {
        let notice = (self.not_after.duration_since(self.not_before) / 3).min(SignedDuration::from_hours(30 * 24));
        self.not_after.duration_since(Timestamp::now()) < notice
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

/// The pin of each certificate in a PEM file.
pub fn key_hashes(pem: &[u8]) -> Result<Vec<String>> {
    read_certificates(pem)?.iter().map(|certificate| Ok(CertificateFacts::of(certificate)?.key_hash)).collect()
}

/// Whether the file has one certificate, and this is its private key.
pub fn is_key_of(key: &[u8], certificate: &[u8]) -> bool {
    let (Ok(key), Ok(chain)) = (PrivateKeyDer::from_pem_slice(key), read_certificates(certificate)) else {
        return false;
    };
    chain.len() == 1 && CertifiedKey::from_der(chain, key, &crate::provider()).is_ok_and(|it| it.keys_match().is_ok())
}
