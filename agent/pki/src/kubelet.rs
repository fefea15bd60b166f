//! A kubelet's request for a client certificate from its cluster.

use nodeagent_proto::{Context, Result};
use rcgen::{CertificateParams, DistinguishedName, DnType};

/// A new key and its signing request, both in PEM.
pub fn kubelet_request(node: &str) -> Result<(String, String)> {
    let key = crate::key::new_key()?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    let request = params.serialize_request(&key).and_then(|request| request.pem()).context("making a request")?;
    Ok((key.serialize_pem(), request))
}
