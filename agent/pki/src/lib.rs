//! Certificates, roles and TLS configuration.
//!
//! A certificate names its holder in one URI SAN, `nodeagent://FLEET/ROLE/NAME`. Any CA may issue those.

mod authority;
mod certificate;
mod identity;
mod tls;

pub use authority::{Authority, USER_DAYS};
pub use certificate::{CertificateFacts, Principal, Role, read_certificates};
pub use identity::Identity;
pub use tls::{client_config, explain_tls_error, install_crypto_provider, server_config};
