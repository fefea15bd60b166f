//! Certificates, roles and TLS configuration.
//!
//! A certificate names its holder in one URI SAN, `nodeagent://FLEET/ROLE/NAME`. Any CA may issue those.

mod authority;
mod backup;
mod certificate;
mod client;
mod files;
mod identity;
mod key;
mod kubelet;
mod ledger;
mod revoked;
mod rotation;
mod server;
mod token;

use std::sync::Arc;

pub use authority::{Authority, USER_DAYS};
pub use backup::{BACKUP_KEY_FILE, Recipient, decrypt};
pub use certificate::{CertificateFacts, Principal, Role, is_key_of, key_hashes, read_certificates};
pub use client::{Expected, client_config, explain_tls_error};
pub use files::{make_private_dir, write_private};
pub use identity::Identity;
pub use key::NodeKey;
pub use kubelet::kubelet_request;
pub use ledger::{Issued, Ledger};
pub use revoked::Revoked;
pub use rotation::Rotation;
use rustls::crypto::CryptoProvider;
pub use rustls::pki_types::CertificateDer;
pub use server::{Gatekeeper, Offered};

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// For libraries that build their own TLS configuration. Harmless when repeated.
pub fn install_crypto_provider() {
    let _already_installed = CryptoProvider::clone(&provider()).install_default();
}
