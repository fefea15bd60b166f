//! The two resources, as `packaging/chart/manifests/crds.yaml` defines them, and reading and writing them.

mod parts;
mod policy;
mod rollout;
mod status;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Api, ResourceExt,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, ObjectMeta, Patch, PatchParams,
        PostParams,
    },
};
use nodeagent_fleet::{
    Cluster,
    rollout::{Calendar, Freeze},
};
use nodeagent_proto::{Problem, Result};
pub use parts::*;
pub use policy::*;
pub use rollout::*;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
pub use status::*;

pub const API_VERSION: &str = "nodeagent.internal/v1alpha1";

pub trait Spec: DeserializeOwned {
    const KIND: &'static str;
    const PLURAL: &'static str;
    type Status: Clone + Default + PartialEq + Serialize + DeserializeOwned;
}

#[derive(Clone)]
pub struct Resource<S: Spec> {
    pub metadata: ObjectMeta,
    /// One that the apiserver has let through and that cannot be read holds up no other.
    pub spec: Result<S>,
    pub status: S::Status,
}

fn kind<S: Spec>() -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk("nodeagent.internal", "v1alpha1", S::KIND), S::PLURAL)
}

impl<S: Spec> Resource<S> {
    pub fn api(cluster: &Cluster) -> Api<DynamicObject> {
        Api::all_with(cluster.client.clone(), &kind::<S>())
    }

    fn of(mut object: DynamicObject) -> Self {
        let invalid = |error| Problem::invalid(format!("its spec cannot be used: {error}"), "correct it");
        object.managed_fields_mut().clear();
        Self {
            spec: serde_json::from_value(object.data["spec"].take()).map_err(invalid),
            status: serde_json::from_value(object.data["status"].take()).unwrap_or_default(),
            metadata: object.metadata,
        }
    }

    /// Oldest first.
    pub async fn list(cluster: &Cluster) -> Result<Vec<Self>> {
        let (api, all) = (Self::api(cluster), ListParams::default());
        let listed = cluster.read(&format!("listing {}", S::PLURAL), || api.list(&all)).await?;
        let mut found: Vec<_> = listed.items.into_iter().map(Self::of).collect();
        found.sort_by_key(|it| (it.created(), it.name().to_owned()));
        Ok(found)
    }

    pub async fn create(cluster: &Cluster, metadata: ObjectMeta, spec: Value) -> Result<()> {
        let object = DynamicObject { metadata, ..DynamicObject::new("", &kind::<S>()).data(json!({"spec": spec})) };
        let (api, options) = (Self::api(cluster), PostParams::default());
        cluster
            .ensure(&format!("creating {} {}", S::KIND, object.name_any()), &[409], || api.create(&options, &object))
            .await
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn created(&self) -> Timestamp {
        self.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn reference(&self) -> ObjectReference {
        let (api_version, kind) = (Some(API_VERSION.into()), Some(S::KIND.into()));
        ObjectReference {
            api_version,
            kind,
            name: self.metadata.name.clone(),
            uid: self.metadata.uid.clone(),
            ..Default::default()
        }
    }

    /// Never applied to another resource of the same name. Nothing is done if this one has gone.
    pub async fn patch(&self, cluster: &Cluster, mut patch: Value) -> Result<()> {
        patch["metadata"]["uid"] = json!(self.uid());
        let is_status = patch.get("status").is_some();
        let (api, options, patch) = (Self::api(cluster), PatchParams::default(), Patch::Merge(patch));
        let write = || async {
            if is_status {
                api.patch_status(self.name(), &options, &patch).await
            } else {
                api.patch(self.name(), &options, &patch).await
            }
        };
        cluster.ensure(&format!("changing {} {}", S::KIND, self.name()), &[404, 409], write).await
    }

    /// Writes only what differs from the status that it has.
    pub async fn set_status(&mut self, cluster: &Cluster, status: S::Status) -> Result<()> {
        if status != self.status {
            self.patch(cluster, json!({"status": status})).await?;
            self.status = status;
        }
        Ok(())
    }

    pub async fn delete(&self, cluster: &Cluster) -> Result<()> {
        let (api, options) = (Self::api(cluster), DeleteParams::default());
        cluster
            .ensure(&format!("deleting {} {}", S::KIND, self.name()), &[404], || api.delete(self.name(), &options))
            .await
    }
}

/// The policy's freeze of this moment, for a person's plan. `None` too where there is no policy, or it may not be read.
pub async fn active_freeze(cluster: &Cluster) -> Option<Freeze> {
    let spec = Policy::list(cluster).await.ok()?.pop()?.spec.ok()?;
    Calendar { windows: &[], freezes: &spec.freezes }.freeze_at(Timestamp::now()).cloned()
}
