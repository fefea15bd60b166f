//! The controller's identity, which is a Secret. It is an operator's, and lasts as long as the CA, as a node's does.

use std::path::Path;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::PostParams;
use nodeagent_pki::{Authority, Identity, Role};
use nodeagent_proto::{Problem, Result};

use super::ledger::{Standing, standing};
use crate::{CONTROLLER_NAMESPACE, Cluster};

pub const SECRET: &str = "nodeagent-identity";
/// In the audit, and for `identity revoke`.
pub const NAME: &str = "controller";
/// Cut short at the CA's end.
const DAYS: i64 = 100 * 365;

pub fn parse(secret: &Secret) -> Result<Identity> {
    let files =
        secret.data.iter().flatten().map(|(name, bytes)| (name.clone(), String::from_utf8_lossy(&bytes.0).into()));
    Identity::from_files(&files.collect()).map_err(|problem| {
        problem
            .during(format!("the Secret {CONTROLLER_NAMESPACE}/{SECRET}"))
            .remedy("run `nodeagent controller install`")
    })
}

async fn secret(cluster: &Cluster) -> Result<Option<Secret>> {
    cluster.get(&cluster.within(CONTROLLER_NAMESPACE), SECRET).await
}

pub async fn load(cluster: &Cluster) -> Result<Option<Identity>> {
    secret(cluster).await?.as_ref().map(parse).transpose()
}

pub async fn store(cluster: &Cluster, identity: &Identity) -> Result<()> {
    let (api, options) = (cluster.within::<Secret>(CONTROLLER_NAMESPACE), PostParams::default());
    let mut secret = secret(cluster).await?.unwrap_or_default();
    let data = Some(identity.to_files().into_iter().map(|(name, text)| (name, ByteString(text.into()))).collect());
    if secret.data == data {
        return Ok(());
    }
    let exists = secret.metadata.name.replace(SECRET.into()).is_some();
    secret.data = data;
    let write = || async {
        if exists { api.replace(SECRET, &options, &secret).await } else { api.create(&options, &secret).await }
    };
    cluster.ensure("storing the controller's identity", &[], write).await
}

pub fn issue(home: &Path) -> Result<Identity> {
    Authority::load(home)?.issue_user(NAME, Role::Operator, DAYS)
}

/// Whether agents that trust as `own` does take it, and it is from the CA that issues now.
pub fn is_fit(identity: &Identity, own: &Identity) -> Result<bool> {
    let issued =
        nodeagent_pki::Issued { principal: identity.principal.clone(), facts: identity.facts()?, is_spent: false };
    Ok(standing(&issued, own) == Standing::Valid && issued.facts.issuer == own.facts()?.issuer)
}

/// After a change of trust in `home`: passes it on to the controller, if there is one. One that has been revoked stays so.
/// Says whether it got a new certificate.
pub async fn follow(cluster: &Cluster, home: &Path, is_rotation: bool) -> Result<bool> {
    let (Some(held), own) = (load(cluster).await?, Identity::load(home)?) else { return Ok(false) };
    if held.principal.fleet != own.principal.fleet {
        return Err(Problem::blocked("it belongs to another fleet", "choose this fleet's kubeconfig"));
    }
    let mut informed = held.informed_by(&own);
    if !is_rotation {
        // This directory may have missed a rotation.
        let mut files = informed.to_files();
        files.insert("ca.crt".into(), held.public().ca);
        return store(cluster, &Identity::from_files(&files)?).await.map(|()| false);
    }
    let is_due = !informed.revoked.contains(&held.serial) && held.facts()?.issuer != own.facts()?.issuer;
    if is_due {
        informed = issue(home)?.informed_by(&informed);
    }
    store(cluster, &informed).await.map(|()| is_due)
}
