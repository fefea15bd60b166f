//! TLS 1.3 with a certificate on both sides.

use std::{error::Error, sync::Arc};

use nodeagent_proto::{Code, Context, Problem, Result};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, OtherError, RootCertStore, ServerConfig,
    SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{ParsedCertificate, WebPkiClientVerifier},
    version::TLS13,
};

use crate::{Identity, Principal, Role};

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// For libraries that build their own TLS configuration. Harmless when repeated.
pub fn install_crypto_provider() {
    let _already_installed = CryptoProvider::clone(&provider()).install_default();
}

pub fn server_config(identity: &Identity) -> Result<ServerConfig> {
    let clients = WebPkiClientVerifier::builder_with_provider(identity.roots()?.into(), provider());
    let clients = clients.build().context("trusting ca.crt")?;
    let (chain, key) = (identity.chain()?, identity.private_key()?);
    ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .and_then(|builder| builder.with_client_cert_verifier(clients).with_single_cert(chain, key))
        .context("configuring TLS")
}

/// Trusts only the agent of `node`, at whatever address it is reached.
pub fn client_config(identity: &Identity, node: &str) -> Result<ClientConfig> {
    let expected = Principal { fleet: identity.principal.fleet.clone(), role: Role::Node, name: node.to_owned() };
    let verifier = Arc::new(NodeVerifier { roots: identity.roots()?, expected, provider: provider() });
    let (chain, key) = (identity.chain()?, identity.private_key()?);
    ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .and_then(|builder| {
            builder.dangerous().with_custom_certificate_verifier(verifier).with_client_auth_cert(chain, key)
        })
        .context("configuring TLS")
}

#[derive(Debug)]
struct NodeVerifier {
    roots: RootCertStore,
    expected: Principal,
    provider: Arc<CryptoProvider>,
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
        let (parsed, algorithms) =
            (ParsedCertificate::try_from(leaf)?, self.provider.signature_verification_algorithms);
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            algorithms.all,
        )?;
        let problem = match Principal::of(leaf) {
            Ok(found) if found == self.expected => return Ok(ServerCertVerified::assertion()),
            Ok(found) if found.fleet != self.expected.fleet => {
                Problem::new(Code::Certificate, format!("the agent belongs to fleet {}", found.fleet))
                    .remedy("point NODEAGENT_HOME at an identity of that fleet")
            }
            Ok(found) => {
                let detail = format!("the agent that answered is {}, not {}", found.name, self.expected.name);
                Problem::new(Code::Certificate, detail).remedy("check the address, and the identity installed there")
            }
            Err(problem) => problem,
        };
        Err(CertificateError::Other(OtherError(Arc::new(problem))).into())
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
pub fn explain_tls_error(error: &(dyn Error + 'static)) -> Option<Problem> {
    const SAME_FLEET: &str = "point NODEAGENT_HOME at an identity of the agent's fleet, or install the agent with one \
                              from `nodeagent identity issue-node`";
    const RENEW: &str = "check both clocks, and get a new identity with `nodeagent identity issue-user`";
    let (detail, remedy) = match tls_cause(error)? {
        rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(cause))) if cause.is::<Problem>() => {
            return cause.downcast_ref().cloned();
        }
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            ("the agent's certificate was not issued by your fleet's CA".to_owned(), SAME_FLEET)
        }
        rustls::Error::InvalidCertificate(why) => (
            format!("the agent's certificate is not valid: {why}"),
            "check this machine's clock and the node's identity",
        ),
        rustls::Error::AlertReceived(AlertDescription::CertificateExpired) => {
            ("by the agent's clock, your certificate has expired or is not valid yet".to_owned(), RENEW)
        }
        rustls::Error::AlertReceived(alert) => (format!("the agent refused your certificate ({alert:?})"), SAME_FLEET),
        other => (format!("TLS failed: {other}"), "check that nodeagent is what listens at that address"),
    };
    Some(Problem::new(Code::Certificate, detail).remedy(remedy))
}
