//! The caller's side of TLS: it trusts one node's agent, and explains what went wrong.

use std::{error::Error, sync::Arc};

use jiff::Timestamp;
use nodeagent_proto::{Code, Context, Problem, Result, Serial};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, OtherError, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    sign::SingleCertAndKey,
    version::TLS13,
};

use crate::{CertificateFacts, Identity, Principal, Role, provider};

/// Whom a call is meant for.
#[derive(Clone, Debug)]
pub struct Expected {
    pub node: String,
    /// Expect the holder of this enrolment token, in place of an enrolled node.
    pub token: Option<Serial>,
}

/// Trusts only the expected agent, at whatever address it is reached.
pub fn client_config(identity: &Identity, expected: Expected) -> Result<ClientConfig> {
    let verifier = Arc::new(NodeVerifier { own: identity.clone(), expected, provider: provider() });
    let own = Arc::new(SingleCertAndKey::from(identity.certified_key()?));
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let builder = builder.context("configuring TLS")?.dangerous().with_custom_certificate_verifier(verifier);
    Ok(builder.with_client_cert_resolver(own))
}

struct NodeVerifier {
    own: Identity,
    expected: Expected,
    provider: Arc<CryptoProvider>,
}

impl std::fmt::Debug for NodeVerifier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.expected.fmt(f)
    }
}

impl NodeVerifier {
    fn check_is_expected(&self, leaf: &[u8]) -> Result<()> {
        let (found, Expected { node, token }) = (Principal::of(leaf)?, &self.expected);
        let (detail, remedy) = match (found.role, token) {
            _ if found.fleet != self.own.principal.fleet => (
                format!("the agent belongs to fleet {}", found.fleet),
                "point NODEAGENT_HOME at an identity of that fleet".to_owned(),
            ),
            _ if found.name != *node => (
                format!("the agent that answered is {}, not {node}", found.name),
                "check the address, and the identity installed there".into(),
            ),
            (Role::Node, None) => return Ok(()),
            (Role::Enrolling, Some(token)) if CertificateFacts::of(leaf)?.serial == *token => return Ok(()),
            (Role::Enrolling, None) => (
                format!("{node} has only its enrolment token"),
                format!("enrol it with `nodeagent adopt --agent {node}=ADDRESS`"),
            ),
            (role, _) => (
                format!("the agent has a certificate of role {role} that is not the one expected"),
                "check the identity installed there".into(),
            ),
        };
        Err(Problem::new(Code::Certificate, detail).remedy(remedy))
    }
}

impl ServerCertVerifier for NodeVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _address: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.own.verify_server(&[std::slice::from_ref(leaf), intermediates].concat(), now)?;
        self.check_is_expected(leaf).map_err(|problem| CertificateError::Other(OtherError(Arc::new(problem))))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn tls_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    // `io::Error::source` skips the error that it wraps.
    let inner = match error.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    };
    error.downcast_ref().or_else(|| tls_cause(inner?))
}

/// Says, for a failed call to an agent, whose certificate was wrong and how. `None` if TLS was not the cause.
pub fn explain_tls_error(error: &(dyn Error + 'static), own: &Identity) -> Option<Problem> {
    use CertificateError::{BadSignature, ExpiredContext, NotValidYetContext, Other, Revoked, UnknownIssuer};
    const SAME_FLEET: &str = "point NODEAGENT_HOME at a current identity of the agent's fleet, or give the agent one \
                              of yours with `nodeagent adopt`";
    const REPLACE: &str = "give it a new one with `nodeagent adopt`";
    let time = |at: &UnixTime| Timestamp::from_second(at.as_secs().try_into().unwrap_or(0)).unwrap_or(Timestamp::MAX);
    let (detail, remedy) = match tls_cause(error)? {
        rustls::Error::InvalidCertificate(why) => match why {
            Other(OtherError(cause)) if cause.is::<Problem>() => return cause.downcast_ref().cloned(),
            UnknownIssuer | BadSignature => {
                ("the agent's certificate was not issued by your fleet's CA".to_owned(), SAME_FLEET)
            }
            Revoked => (
                "the agent's certificate has been revoked".into(),
                "if the node can be trusted again, run `nodeagent adopt --force`",
            ),
            ExpiredContext { time: now, not_after } => (
                format!(
                    "the agent's certificate expired at {}, and this machine's clock says {}",
                    time(not_after),
                    time(now)
                ),
                "if that clock is right, give the agent a new one with `nodeagent adopt`",
            ),
            NotValidYetContext { time: now, not_before } => (
                format!(
                    "the agent's certificate is not valid until {}, and this machine's clock says {}",
                    time(not_before),
                    time(now)
                ),
                "correct this machine's clock",
            ),
            why => (format!("the agent's certificate is not valid: {why}"), REPLACE),
        },
        rustls::Error::AlertReceived(AlertDescription::CertificateExpired) => {
            if let Err(expired) = own.check_current() {
                return Some(expired);
            }
            let CertificateFacts { not_before, not_after, .. } = own.facts().ok()?;
            (
                format!(
                    "the node's clock is wrong: by it, your certificate, valid from {not_before} to {not_after}, is not"
                ),
                "set the node's clock, and turn on time sync there",
            )
        }
        rustls::Error::AlertReceived(alert) => (format!("the agent refused your certificate ({alert:?})"), SAME_FLEET),
        other => (format!("TLS failed: {other}"), "check that nodeagent is what listens at that address"),
    };
    Some(Problem::new(Code::Certificate, detail).remedy(remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Authority;

    #[test]
    fn a_wrong_clock_on_either_side_is_told_from_an_expired_certificate() {
        let authority = Authority::generate().unwrap();
        let [current, expired] = [1, -1].map(|days| authority.issue_user("me", Role::Viewer, days).unwrap());
        let alert = rustls::Error::AlertReceived(AlertDescription::CertificateExpired);
        assert!(explain_tls_error(&alert, &current).unwrap().detail.contains("the node's clock is wrong"));
        assert!(explain_tls_error(&alert, &expired).unwrap().detail.contains("the certificate of me expired at"));

        let node = crate::read_certificates(authority.issue_node("w1", &[]).unwrap().certificate.as_bytes()).unwrap();
        for (year, verdict) in [(1971, "is not valid until"), (2500, "expired at")] {
            let now = UnixTime::since_unix_epoch(std::time::Duration::from_secs((year - 1970) * 366 * 86400));
            let detail = explain_tls_error(&current.verify_server(&node, now).unwrap_err(), &current).unwrap().detail;
            assert!(detail.contains(verdict) && detail.contains(&format!("this machine's clock says {}", year / 10)));
        }
    }
}
