//! Bootstrap tokens, and how a node finds the cluster. The secret is only ever in its Secret and in a request.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube::{
    api::{DeleteParams, PostParams},
    config::Kubeconfig,
};
use nodeagent_pki::{CertificateFacts, read_certificates};
use nodeagent_proto::{Discovery, Problem, Result, Token};

use crate::{Cluster, random_name};

/// A host operation may resume unattended for an hour, and needs its token then.
const LIFETIME: Duration = Duration::from_secs(90 * 60);

pub async fn discovery(cluster: &Cluster) -> Result<Discovery> {
    let api = cluster.within::<ConfigMap>("kube-public");
    let info = cluster.recently("cluster-info", cluster.get(&api, "cluster-info")).await?;
    let read = || {
        let published = Kubeconfig::from_yaml(info?.data?.get("kubeconfig")?).ok()?.clusters.pop()?.cluster?;
        let ca = read_certificates(&BASE64_STANDARD.decode(published.certificate_authority_data?).ok()?).ok()?;
        let ca_cert_hashes =
            ca.iter().map(|der| CertificateFacts::of(der).ok().map(|facts| facts.key_hash)).collect::<Option<_>>()?;
        let server = published.server?;
        let host = server.trim_start_matches("https://").trim_end_matches('/');
        let has_port = host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        Some(Discovery { endpoint: if has_port { host.to_owned() } else { format!("{host}:443") }, ca_cert_hashes })
    };
    read().ok_or_else(|| {
        Problem::blocked("kube-public/cluster-info is missing or incomplete", "only kubeadm clusters can be upgraded")
    })
}

fn secret_name(id: &str) -> String {
    format!("bootstrap-token-{id}")
}

/// Makes the token, or gives the existing one a fresh lifetime.
pub async fn ensure(cluster: &Cluster, id: &str, node: &str) -> Result<Token> {
    let (api, name, options) = (cluster.within::<Secret>("kube-system"), secret_name(id), PostParams::default());
    let value = |secret: &Secret| String::from_utf8(secret.data.as_ref()?.get("token-secret")?.0.clone()).ok();
    let existing = cluster.get(&api, &name).await?;
    let mut secret = existing.clone().unwrap_or_default();
    let private = value(&secret).unwrap_or_else(|| random_name(16));
    let fields = [
        ("token-id", id.to_owned()),
        ("token-secret", private.clone()),
        ("expiration", format!("{:.0}", Timestamp::now() + LIFETIME)),
        ("description", format!("nodeagent: join of {node}")),
        ("usage-bootstrap-signing", "true".into()),
        ("usage-bootstrap-authentication", "true".into()),
        ("auth-extra-groups", "system:bootstrappers:kubeadm:default-node-token".into()),
    ];
    secret.data = Some(fields.into_iter().map(|(key, text)| (key.to_owned(), ByteString(text.into_bytes()))).collect());
    (secret.metadata.name, secret.type_) = (Some(name.clone()), Some("bootstrap.kubernetes.io/token".into()));
    let store = || async {
        if existing.is_some() {
            api.replace(&name, &options, &secret).await
        } else {
            api.create(&options, &secret).await
        }
    };
    // Only the Lease's holder writes this Secret, so a conflict is with our own repeated request.
    cluster.ensure("making a bootstrap token", &[409], store).await?;
    format!("{id}.{private}").parse()
}

pub async fn delete(cluster: &Cluster, id: &str) -> Result<()> {
    let (api, name, options) = (cluster.within::<Secret>("kube-system"), secret_name(id), DeleteParams::default());
    // Looked for first, so that a driver that was not allowed to make it has nothing to fail at.
    if matches!(cluster.get(&api, &name).await, Ok(None) | Err(Problem { code: nodeagent_proto::Code::Forbidden, .. }))
    {
        return Ok(());
    }
    cluster.ensure("deleting the bootstrap token", &[404], || api.delete(&name, &options)).await
}
