//! The fleet CA. Its key is needed only to issue, so it can stay offline.

use std::{net::IpAddr, path::Path};

use nodeagent_proto::{Code, Context, Problem, Result, check_node_name};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SanType,
};
use sha2::{Digest, Sha256};
use time::{Duration, OffsetDateTime};

use crate::{
    CertificateFacts, Identity, Principal, Role,
    identity::{read_pem, write_private},
    read_certificates,
};

pub const USER_DAYS: i64 = 90;
const CA_DAYS: i64 = 10 * 365;

pub struct Authority {
    fleet: String,
    certificate: String,
    key: KeyPair,
}

fn parameters(common_name: &str, not_after: OffsetDateTime) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    // Backdated, so that a node whose clock lags a little accepts it at once.
    parameters.not_before = OffsetDateTime::now_utc() - Duration::hours(1);
    parameters.not_after = not_after;
    parameters
}

impl Authority {
    pub fn generate() -> Result<Self> {
        let fleet = hex::encode(rand::random::<[u8; 6]>());
        let key = KeyPair::generate().context("making the CA's key")?;
        let mut ca =
            parameters(&format!("nodeagent fleet {fleet}"), OffsetDateTime::now_utc() + Duration::days(CA_DAYS));
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = ca.self_signed(&key).context("signing the CA")?.pem();
        Ok(Self { fleet, certificate, key })
    }

    /// Loads `ca.key` from an identity directory, whose own certificate names the fleet.
    pub fn load(dir: &Path) -> Result<Self> {
        let own = Identity::load(dir)?;
        let unusable = |problem: Problem| {
            problem.code(Code::Certificate).remedy(format!("issuing needs the CA's key as {}/ca.key", dir.display()))
        };
        let pem = read_pem(&dir.join("ca.key")).map_err(unusable)?;
        let key = KeyPair::from_pem(&pem).context("reading ca.key as a PKCS #8 key").map_err(unusable)?;
        let authority = Self { fleet: own.principal.fleet, certificate: own.ca, key };
        let key_hash = format!("sha256:{}", hex::encode(Sha256::digest(authority.key.subject_public_key_info())));
        if authority.facts()?.key_hash != key_hash {
            return Err(unusable(Problem::failed("ca.key does not belong to ca.crt")));
        }
        Ok(authority)
    }

    pub fn save_key(&self, dir: &Path) -> Result<()> {
        write_private(dir, "ca.key", &self.key.serialize_pem())
    }

    fn facts(&self) -> Result<CertificateFacts> {
        CertificateFacts::of(&read_certificates(self.certificate.as_bytes())?[0])
    }

    fn expiry(&self) -> Result<OffsetDateTime> {
        OffsetDateTime::from_unix_timestamp(self.facts()?.not_after.as_second()).context("reading the CA's expiry")
    }

    /// For serving only, and valid as long as the CA, so that a forgotten fleet never locks itself out.
    pub fn issue_node(&self, name: &str, addresses: &[String]) -> Result<Identity> {
        check_node_name(name)?;
        let mut node = parameters(name, self.expiry()?);
        node.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        for address in addresses.iter().map(|address| address.trim().trim_matches(['[', ']'])).chain([name]) {
            let host = address.to_lowercase();
            let name = match address.parse::<IpAddr>() {
                Ok(ip) => SanType::IpAddress(ip),
                Err(_) if address == name || rustls::pki_types::DnsName::try_from(host.as_str()).is_ok() => {
                    SanType::DnsName(host.try_into().context("encoding a host name")?)
                }
                Err(_) => {
                    let detail = format!("{address:?} is neither an IP address nor a host name");
                    return Err(Problem::invalid(detail, "give the address alone, without a port or prefix length"));
                }
            };
            node.subject_alt_names.push(name);
        }
        self.issue(node, Role::Node, name)
    }

    pub fn issue_user(&self, name: &str, role: Role, days: i64) -> Result<Identity> {
        if role == Role::Node {
            return Err(Problem::invalid("node is not a user's role", "use viewer, operator or admin"));
        }
        if !(1..=64).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@+".contains(c)) {
            let remedy = "use up to 64 letters, digits and - _ . @ +";
            return Err(Problem::invalid(format!("{name:?} is not a user name"), remedy));
        }
        let mut user = parameters(name, self.expiry()?.min(OffsetDateTime::now_utc() + Duration::days(days)));
        user.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.issue(user, role, name)
    }

    fn issue(&self, mut leaf: CertificateParams, role: Role, name: &str) -> Result<Identity> {
        let principal = Principal { fleet: self.fleet.clone(), role, name: name.to_owned() };
        leaf.subject_alt_names.push(SanType::URI(principal.uri().try_into().context("encoding the name")?));
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().context("making a key")?;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, &self.key).context("reading the CA")?;
        let certificate = leaf.signed_by(&key, &issuer).context("signing the certificate")?;
        Identity::new(self.certificate.clone(), certificate.pem(), key.serialize_pem())
    }
}
