//! A key that is made on a node and never leaves it.

use std::path::Path;

use nodeagent_proto::{Context, Result};
use rcgen::{CertificateParams, KeyPair};

use crate::files::{read_pem, remove, write_private};

const FILE: &str = "next.key";

/// P-256, as a kubelet's. With the library's default, P-384, handshakes are half of a large preview's processor time.
pub(crate) fn new_key() -> Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).context("making a key")
}

pub struct NodeKey(KeyPair);

impl NodeKey {
    pub fn generate() -> Result<Self> {
        new_key().map(Self)
    }

    /// The key that waits for its certificate in an identity directory.
    pub fn waiting_in(dir: &Path) -> Option<Self> {
        KeyPair::from_pem(&read_pem(&dir.join(FILE)).ok()?).ok().map(Self)
    }

    /// The same key each time until it is discarded, so that a request can be repeated.
    pub fn prepare_in(dir: &Path) -> Result<Self> {
        let made = || Self::generate().and_then(|key| write_private(dir, FILE, &key.pem()).map(|()| key));
        Self::waiting_in(dir).map_or_else(made, Ok)
    }

    pub fn discard_from(dir: &Path) -> Result<()> {
        remove(&dir.join(FILE))
    }

    /// PEM. It asks for no names: those are the issuer's to choose.
    pub fn request(&self) -> Result<String> {
        let request = CertificateParams::default().serialize_request(&self.0);
        request.and_then(|request| request.pem()).context("making a signing request")
    }

    pub(crate) fn pem(&self) -> String {
        self.0.serialize_pem()
    }
}
