//! The fleet CA. Its key is needed only to issue, so it can stay offline.

use std::{net::IpAddr, path::Path};

use nodeagent_proto::{Code, Context, Grant, Problem, Result, Serial, check_node_name};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
};
use sha2::{Digest, Sha256};
use time::{Duration, OffsetDateTime};

use crate::{
    CertificateFacts, Identity, Ledger, Principal, Recipient, Revoked, Role,
    files::{blocks, read_pem, write_private},
    read_certificates,
};

pub const USER_DAYS: i64 = 90;
const CA_DAYS: i64 = 10 * 365;
/// So that a node whose clock lags a little accepts a new certificate at once.
pub(crate) const BACKDATED_HOURS: i64 = 1;

pub struct Authority {
    fleet: String,
    pub(crate) certificate: String,
    pub(crate) key: KeyPair,
    /// What the identities that it issues trust: during a rotation, the old root too.
    pub(crate) roots: String,
    revoked: Revoked,
    backup_key: Option<Recipient>,
    ledger: Option<Ledger>,
}

fn parameters(common_name: &str, not_after: OffsetDateTime) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    // Random, so that two certificates for one key can be revoked apart.
    parameters.serial_number = Some(rand::random_range(1 << 120..1u128 << 127).to_be_bytes().to_vec().into());
    parameters.not_before = OffsetDateTime::now_utc() - Duration::hours(BACKDATED_HOURS);
    parameters.not_after = not_after;
    parameters
}

fn hash_of(key: &impl PublicKeyData) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(key.subject_public_key_info())))
}

fn facts_of(pem: &str) -> Result<CertificateFacts> {
    CertificateFacts::of(&read_certificates(pem.as_bytes())?[0])
}

fn key_in(request: &str) -> Result<rcgen::PublicKey> {
    Ok(CertificateSigningRequestParams::from_pem(request).context("reading the node's signing request")?.public_key)
}

impl Authority {
    pub fn generate() -> Result<Self> {
        Self::generate_for(hex::encode(rand::random::<[u8; 6]>()))
    }

    pub(crate) fn generate_for(fleet: String) -> Result<Self> {
        let key = crate::key::new_key()?;
        // Each root has a name of its own, so that no TLS library takes one for another while they overlap.
        let name = format!("nodeagent fleet {fleet} CA {}", hex::encode(rand::random::<[u8; 3]>()));
        let mut ca = parameters(&name, OffsetDateTime::now_utc() + Duration::days(CA_DAYS));
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = ca.self_signed(&key).context("signing the CA")?.pem();
        Ok(Self {
            fleet,
            roots: certificate.clone(),
            certificate,
            key,
            revoked: Revoked::default(),
            backup_key: None,
            ledger: None,
        })
    }

    /// Makes a new fleet in `dir`, and returns its first admin.
    pub fn found(dir: &Path) -> Result<Identity> {
        let backup_key = Some(Recipient::generate_in(dir)?);
        let authority = Self { backup_key, ledger: Some(Ledger::of(dir)), ..Self::generate()? };
        let admin = authority.issue_user("admin", Role::Admin, USER_DAYS)?;
        authority.save_key(dir).and_then(|()| admin.save(dir)).map(|()| admin)
    }

    /// Loads `ca.key` from an identity directory, whose own certificate names the fleet. All that it issues is
    /// written in that directory's ledger.
    pub fn load(dir: &Path) -> Result<Self> {
        let own = Identity::load(dir)?;
        read_pem(&dir.join("ca.key")).and_then(|key| Self::assemble(dir, &own, &key, own.ca.clone())).map_err(
            |problem| {
                problem
                    .code(Code::Certificate)
                    .remedy(format!("issuing needs the CA's key as {}/ca.key", dir.display()))
            },
        )
    }

    pub(crate) fn assemble(dir: &Path, own: &Identity, key: &str, roots: String) -> Result<Self> {
        let key = KeyPair::from_pem(key).context("reading ca.key as a PKCS #8 key")?;
        let certificate = blocks(&roots).find(|root| facts_of(root).is_ok_and(|root| root.key_hash == hash_of(&key)));
        let certificate = certificate.ok_or_else(|| Problem::failed("ca.key does not belong to ca.crt"))?;
        let (fleet, revoked) = (own.principal.fleet.clone(), own.revoked.clone());
        Ok(Self {
            fleet,
            certificate,
            key,
            roots,
            revoked,
            backup_key: own.backup_key.clone(),
            ledger: Some(Ledger::of(dir)),
        })
    }

    pub(crate) fn save_key(&self, dir: &Path) -> Result<()> {
        write_private(dir, "ca.key", &self.key.serialize_pem())
    }

    pub fn facts(&self) -> Result<CertificateFacts> {
        facts_of(&self.certificate)
    }

    fn expiry(&self) -> Result<OffsetDateTime> {
        OffsetDateTime::from_unix_timestamp(self.facts()?.not_after.as_second()).context("reading the CA's expiry")
    }

    /// For serving only, and valid as long as the CA, so that a forgotten fleet never locks itself out.
    fn node(&self, name: &str, addresses: &[String]) -> Result<CertificateParams> {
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
            if !node.subject_alt_names.contains(&name) {
                node.subject_alt_names.push(name);
            }
        }
        Ok(node)
    }

    pub fn issue_node(&self, name: &str, addresses: &[String]) -> Result<Identity> {
        self.issue(self.node(name, addresses)?, Role::Node, name)
    }

    /// Certifies a key that was made on the node. Only the key is taken from the request.
    pub fn grant_node(&self, name: &str, addresses: &[String], request: &str) -> Result<Grant> {
        let certificate = self.sign(self.node(name, addresses)?, Role::Node, name, &key_in(request)?)?;
        Ok(Grant { ca: self.roots.clone(), certificate: Some(certificate), revoked: self.revoked.list() })
    }

    /// Uses up a token for the key in `request`, unless another key has.
    pub fn spend_token(&self, token: &Serial, request: &str) -> Result<()> {
        let ledger = self.ledger.as_ref().ok_or_else(|| Problem::failed("this CA keeps no record of its tokens"))?;
        ledger.spend(token, &hash_of(&key_in(request)?))
    }

    /// It names no address, so that no ordinary TLS client takes its holder for the node.
    pub fn issue_token(&self, name: &str, seconds: i64) -> Result<String> {
        check_node_name(name)?;
        let mut token = parameters(name, self.expiry()?.min(OffsetDateTime::now_utc() + Duration::seconds(seconds)));
        token.distinguished_name.push(DnType::CommonName, "waiting to be enrolled");
        token.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        Ok(self.issue(token, Role::Enrolling, name)?.to_token())
    }

    pub fn issue_user(&self, name: &str, role: Role, days: i64) -> Result<Identity> {
        if role < Role::Viewer {
            return Err(Problem::invalid(format!("{role} is not a user's role"), "use viewer, operator or admin"));
        }
        if !(1..=64).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@+".contains(c)) {
            let remedy = "use up to 64 letters, digits and - _ . @ +";
            return Err(Problem::invalid(format!("{name:?} is not a user name"), remedy));
        }
        let mut user = parameters(name, self.expiry()?.min(OffsetDateTime::now_utc() + Duration::days(days)));
        user.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.issue(user, role, name)
    }

    fn issue(&self, leaf: CertificateParams, role: Role, name: &str) -> Result<Identity> {
        let key = crate::key::new_key()?;
        let certificate = self.sign(leaf, role, name, &key)?;
        let identity = Identity::new(self.roots.clone(), certificate, &key.serialize_pem(), self.revoked.clone())?;
        Ok(Identity { backup_key: self.backup_key.clone(), ..identity })
    }

    fn sign(&self, mut leaf: CertificateParams, role: Role, name: &str, key: &impl PublicKeyData) -> Result<String> {
        let principal = Principal { fleet: self.fleet.clone(), role, name: name.to_owned() };
        leaf.subject_alt_names.push(SanType::URI(principal.uri().try_into().context("encoding the name")?));
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, &self.key).context("reading the CA")?;
        let certificate = leaf.signed_by(key, &issuer).context("signing the certificate")?.pem();
        // Before anyone has it: what is not in the ledger cannot be revoked by name.
        self.ledger.as_ref().map_or(Ok(()), |ledger| ledger.record(&certificate))?;
        Ok(certificate)
    }
}
