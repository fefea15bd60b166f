//! The agent's side of TLS: 1.3 only, with a client certificate.

use std::sync::{Arc, OnceLock};

use nodeagent_proto::{Code, Context, Problem, Result};
use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::{
        NoServerSessionStorage, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::SingleCertAndKey,
    version::TLS13,
};

use crate::{CertificateFacts, Identity, Principal, provider};

/// Decides who may talk to the holder of an identity.
pub struct Gatekeeper {
    pub identity: Identity,
    clients: Arc<dyn ClientCertVerifier>,
    own: Arc<SingleCertAndKey>,
}

/// Remembers the certificate that one client showed, so that a refusal can say whose it claimed to be.
#[derive(Debug)]
pub struct Offered {
    clients: Arc<dyn ClientCertVerifier>,
    pub leaf: OnceLock<CertificateDer<'static>>,
}

impl Gatekeeper {
    pub fn new(identity: Identity) -> Result<Self> {
        let clients = WebPkiClientVerifier::builder_with_provider(identity.roots()?.into(), provider());
        let (clients, own) = (clients.build().context("trusting ca.crt")?, Arc::new(identity.certified_key()?.into()));
        Ok(Self { identity, clients, own })
    }

    /// For one connection. Sessions are never resumed, so every certificate is checked every time.
    pub fn handshake(&self) -> Result<(ServerConfig, Arc<Offered>)> {
        let offered = Arc::new(Offered { clients: self.clients.clone(), leaf: OnceLock::new() });
        let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
        let builder = builder.context("configuring TLS")?.with_client_cert_verifier(offered.clone());
        let mut config = builder.with_cert_resolver(self.own.clone());
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok((config, offered))
    }

    /// Whom a chain names, if it is trusted at this moment, not revoked, and of this fleet.
    pub fn admit(&self, chain: &[CertificateDer<'_>]) -> Result<Principal> {
        let refuse = |detail: String| {
            Problem::new(Code::Certificate, detail).remedy("get a new identity with `nodeagent identity issue-user`")
        };
        let (leaf, intermediates) = chain.split_first().ok_or_else(|| refuse("no certificate was shown".into()))?;
        self.clients
            .verify_client_cert(leaf, intermediates, UnixTime::now())
            .map_err(|error| refuse(format!("your certificate is not trusted: {error}")))?;
        let (principal, serial) = (Principal::of(leaf)?, CertificateFacts::of(leaf)?.serial);
        if self.identity.revoked.contains(&serial) {
            return Err(refuse(format!("your certificate ({}, serial {serial}) has been revoked", principal.name)));
        }
        if principal.fleet != self.identity.principal.fleet {
            return Err(refuse(format!("your certificate is for fleet {}, not for this one", principal.fleet)));
        }
        Ok(principal)
    }
}

impl ClientCertVerifier for Offered {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.clients.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.leaf.get_or_init(|| leaf.clone().into_owned());
        self.clients.verify_client_cert(leaf, intermediates, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.clients.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.clients.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.clients.supported_verify_schemes()
    }
}
