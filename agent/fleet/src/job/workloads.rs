//! The workloads that a drain moves, and whether they are available again.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    apps::v1::{ReplicaSet, StatefulSet},
    core::v1::Pod,
};
use kube::{ResourceExt, api::ListParams};
use nodeagent_proto::Result;
use serde::{Deserialize, Serialize};

use crate::{
    Cluster,
    cluster::pods::{controller, is_custom, is_live, is_ready},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    kind: String,
    namespace: String,
    name: String,
    /// Of a custom resource, whose pods are counted one by one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    operator_uid: Option<String>,
    /// Before the drain: one that was already short of pods must not stop a rollout.
    available: i32,
}

impl Workload {
    /// Available pods, and how many are wanted. A set that is gone wants none, and an operator those that it has made.
    async fn count(&self, cluster: &Cluster) -> Result<(i32, i32)> {
        let Self { kind, namespace, name, .. } = self;
        let counts = if let Some(uid) = &self.operator_uid {
            let mut pods = cluster.list::<Pod>(&cluster.within(namespace), ListParams::default()).await?;
            pods.retain(|pod| is_live(pod) && controller(pod).is_some_and(|owner| owner.uid == *uid));
            Some((pods.iter().filter(|pod| is_ready(pod)).count().try_into().ok(), pods.len().try_into().ok()))
        } else if kind == "StatefulSet" {
            let set = cluster.get::<StatefulSet>(&cluster.within(namespace), name).await?;
            set.and_then(|set| Some((set.status?.available_replicas, set.spec?.replicas)))
        } else {
            let set = cluster.get::<ReplicaSet>(&cluster.within(namespace), name).await?;
            set.and_then(|set| Some((set.status?.available_replicas, set.spec?.replicas)))
        };
        Ok(counts.map_or((0, 0), |(available, wanted)| (available.unwrap_or(0), wanted.unwrap_or(1))))
    }
}

pub async fn of(cluster: &Cluster, pods: &[Pod]) -> Result<Vec<Workload>> {
    let workload = |pod: &Pod| {
        let owner = controller(pod)
            .filter(|owner| is_custom(owner) || ["ReplicaSet", "StatefulSet"].contains(&&*owner.kind))?;
        let workload = Workload {
            kind: owner.kind.clone(),
            namespace: pod.namespace()?,
            name: owner.name.clone(),
            operator_uid: is_custom(owner).then(|| owner.uid.clone()),
            available: 0,
        };
        Some((owner.uid.clone(), workload))
    };
    let all: BTreeMap<_, _> = pods.iter().filter_map(workload).collect();
    let measure = async |workload: Workload| {
        workload.count(cluster).await.map(|(available, _)| Workload { available, ..workload })
    };
    futures::future::try_join_all(all.into_values().map(measure)).await
}

/// Drops from `waiting` those that are back, and names one that is not. An operator does not say how many pods it
/// wants, so while `expects_new_pods` it is taken to want as many as before.
pub async fn first_short(
    cluster: &Cluster,
    waiting: &mut Vec<Workload>,
    expects_new_pods: bool,
) -> Result<Option<String>> {
    while let Some(workload) = waiting.last() {
        let (available, wanted) = workload.count(cluster).await?;
        let Workload { kind, namespace, name, available: before, operator_uid } = workload;
        let due = if operator_uid.is_some() && expects_new_pods { *before } else { wanted.min(*before) };
        if available < due {
            return Ok(Some(format!("{kind} {namespace}/{name} has {available} of {due} pods available")));
        }
        waiting.pop();
    }
    Ok(None)
}
