//! The objects that the controller is made of. The Helm chart has the same files.

use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use nodeagent_fleet::{CONTROLLER_NAMESPACE, Cluster, NAMESPACE};
use nodeagent_proto::{CONTROLLER_IMAGE, Context, Result, VERSION};
use serde_json::{Value, json};

use crate::homes;

pub const NAME: &str = "nodeagent-controller";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const VERSION_LABEL: &str = "app.kubernetes.io/version";
pub const REJOIN_FLAG: &str = "--allow-rejoin";

pub const CRDS: &str = include_str!("../../../../packaging/chart/manifests/crds.yaml");
pub const RBAC: &str = include_str!("../../../../packaging/chart/manifests/rbac.yaml");
pub const REJOIN: &str = include_str!("../../../../packaging/chart/manifests/rejoin.yaml");
const WORKLOAD: &str = include_str!("../../../../packaging/chart/manifests/workload.yaml");

pub fn items(list: &str) -> Result<Vec<Value>> {
    let mut list: Value = serde_saphyr::from_str(list).context("reading a built-in manifest")?;
    serde_json::from_value(list["items"].take()).context("reading a built-in manifest")
}

pub fn namespace(name: &str) -> Value {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

pub fn namespaces() -> Vec<Value> {
    [NAMESPACE, CONTROLLER_NAMESPACE].map(namespace).into()
}

pub fn secret(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": CONTROLLER_NAMESPACE}})
}

/// With the image that the agents make. The Deployment is last.
pub fn workload(may_rejoin: bool) -> Result<Vec<Value>> {
    let mut all = items(WORKLOAD)?;
    if let Some(deployment) = all.last_mut() {
        let labels = &mut deployment["metadata"]["labels"];
        (labels[MANAGED_BY], labels[VERSION_LABEL]) = (json!("nodeagent"), json!(VERSION));
        let pod = &mut deployment["spec"]["template"]["spec"];
        pod["nodeSelector"][homes::LABEL] = json!("true");
        let arguments = ["controller", "run", "--own-image"].into_iter().chain(may_rejoin.then_some(REJOIN_FLAG));
        let container = &mut pod["containers"][0];
        (container["image"], container["imagePullPolicy"]) = (json!(CONTROLLER_IMAGE), json!("Never"));
        container["args"] = arguments.collect();
    }
    Ok(all)
}

/// Its API and name, and both for a message.
fn locate(cluster: &Cluster, manifest: &Value) -> Result<(Api<DynamicObject>, String, String)> {
    let object: DynamicObject = serde_json::from_value(manifest.clone()).context("reading a built-in manifest")?;
    let kind = GroupVersionKind::try_from(object.types.clone().unwrap_or_default()).context("reading its kind")?;
    let (client, resource) = (cluster.client.clone(), ApiResource::from_gvk(&kind));
    let api = match object.namespace() {
        Some(namespace) => Api::namespaced_with(client, &namespace, &resource),
        None => Api::all_with(client, &resource),
    };
    Ok((api, object.name_any(), format!("{} {}", kind.kind, object.name_any())))
}

pub async fn apply(cluster: &Cluster, all: &[Value]) -> Result<()> {
    for manifest in all {
        let (api, name, title) = locate(cluster, manifest)?;
        let (options, patch) = (PatchParams::apply("nodeagent").force(), Patch::Apply(manifest));
        cluster.ensure(&format!("applying {title}"), &[], || api.patch(&name, &options, &patch)).await?;
    }
    Ok(())
}

pub async fn delete(cluster: &Cluster, all: &[Value]) -> Result<()> {
    for manifest in all.iter().rev() {
        let ((api, name, title), options) = (locate(cluster, manifest)?, DeleteParams::background());
        cluster.ensure(&format!("deleting {title}"), &[404], || api.delete(&name, &options)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manifests_are_readable_and_the_chart_is_of_this_release() {
        assert_eq!([CRDS, REJOIN].map(|list| items(list).unwrap().len()), [2, 2]);
        assert!(items(RBAC).unwrap().len() > 2);
        assert_eq!(workload(false).unwrap().pop().unwrap()["kind"], "Deployment");
        let chart: Value = serde_saphyr::from_str(include_str!("../../../../packaging/chart/Chart.yaml")).unwrap();
        assert_eq!([&chart["version"], &chart["appVersion"]], [VERSION; 2]);
    }
}
