//! A node's record in the cluster: the journal of a job in flight or failed. Written by compare-and-swap.

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Node, NodeStatus};
use kube::{
    ResourceExt,
    api::{DeleteParams, ObjectMeta, PostParams, Preconditions},
};
use nodeagent_engine::{Journal, replay};
use nodeagent_proto::{Change, Code, Event, Plan, Problem, Progress, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;

use super::Goal;
use crate::{Cluster, NAMESPACE, Observer, cluster::refusal, marks, nodes::Summary, random_name};

const FORMAT_VERSION: u32 = 1;
const KEY: &str = "record.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// Lasts as long as the record. It names our cordon, and the claim on the agent.
    pub id: String,
    /// Rises with each driver.
    pub epoch: u32,
    /// New for each plan; the prefix of its idempotency keys.
    pub attempt: String,
    /// `None` for a rollback or a chore.
    pub goal: Option<Goal>,
    pub restore_point: String,
    pub token_id: String,
    pub before: Summary,
    /// Enough to create the Node again.
    pub node: Node,
    pub plan: Plan,
    pub events: Vec<Event>,
}

/// The name of a node's record, and of its Lease.
pub(crate) fn object_name(node: &str) -> String {
    format!("node.{node}").chars().take(253).collect::<String>().trim_end_matches(['.', '-']).to_owned()
}

/// A Node without what the apiserver and the kubelet will fill in again.
pub(super) fn essentials(node: &Node) -> Node {
    let ObjectMeta { name, uid, labels, annotations, owner_references, .. } = node.metadata.clone();
    let NodeStatus { addresses, node_info, capacity, .. } = node.status.clone().unwrap_or_default();
    Node {
        metadata: ObjectMeta { name, uid, labels, annotations, owner_references, ..ObjectMeta::default() },
        spec: node.spec.clone(),
        status: Some(NodeStatus { addresses, node_info, capacity, ..NodeStatus::default() }),
    }
}

impl Record {
    /// A record with an empty plan. It inherits from the one it replaces, whose cordon and token it must clear up.
    pub(super) fn draft(node: &Node, goal: Option<Goal>, earlier: Option<&Self>) -> Self {
        let id = earlier.map_or_else(|| format!("upgrade-{}", random_name(8)), |earlier| earlier.id.clone());
        Self {
            version: FORMAT_VERSION,
            epoch: earlier.map_or(0, |earlier| earlier.epoch),
            attempt: random_name(12),
            goal,
            restore_point: earlier.map_or(&id, |earlier| &earlier.restore_point).clone(),
            token_id: earlier.map_or_else(|| random_name(6), |earlier| earlier.token_id.clone()),
            before: Summary::of(&marks::without(node)),
            node: essentials(node),
            plan: Plan::new(""),
            events: Vec::new(),
            id,
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let damaged = |error| Problem::new(Code::Storage, format!("it is damaged: {error}"));
        let document: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        if document["version"].as_u64().is_some_and(|version| version > FORMAT_VERSION.into()) {
            return Err(Problem::new(Code::Storage, "it was written by a newer nodeagent").remedy("use that version"));
        }
        serde_json::from_value(document).map_err(damaged)
    }

    pub fn progress(&self) -> Progress {
        replay(&self.plan, &self.events)
    }

    /// The record and its resource version.
    pub(crate) async fn load(cluster: &Cluster, node: &str) -> Result<Option<(Self, Option<String>)>> {
        let name = object_name(node);
        let Some(map) = cluster.get::<ConfigMap>(&cluster.within(NAMESPACE), &name).await? else { return Ok(None) };
        let record = Self::parse(map.data.as_ref().and_then(|data| data.get(KEY)).map_or("", String::as_str)).map_err(
            |problem| {
                let by_hand = format!("check the node by hand, then `kubectl -n {NAMESPACE} delete configmap {name}`");
                let remedy = problem.remedy.clone().unwrap_or(by_hand);
                problem.during(format!("the record {NAMESPACE}/{name} cannot be used")).remedy(remedy)
            },
        )?;
        Ok(Some((record, map.resource_version())))
    }

    /// Deletes the node's record if its job has ended cleanly.
    pub(crate) async fn forget_spent(cluster: &Cluster, node: &str) -> Result<()> {
        match Self::load(cluster, node).await? {
            Some((record, resource_version)) if record.is_spent() => {
                Self::forget(cluster, node, resource_version).await
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn forget(cluster: &Cluster, node: &str, resource_version: Option<String>) -> Result<()> {
        let options = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        let (api, name) = (cluster.within::<ConfigMap>(NAMESPACE), object_name(node));
        cluster.ensure("deleting the node's record", &[404, 409], || api.delete(&name, &options)).await
    }
}

pub(super) struct StoredRecord {
    cluster: Cluster,
    current: Mutex<(Record, Option<String>)>,
    observer: Observer,
}

impl StoredRecord {
    pub fn new(cluster: Cluster, record: Record, resource_version: Option<String>, observer: Observer) -> Self {
        Self { cluster, current: Mutex::new((record, resource_version)), observer }
    }

    pub async fn get(&self) -> Record {
        self.current.lock().await.0.clone()
    }

    pub async fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut current = self.current.lock().await;
        let (mut record, mut resource_version) = current.clone();
        change(&mut record);
        let (api, name, options) =
            (self.cluster.within::<ConfigMap>(NAMESPACE), object_name(&record.before.name), PostParams::default());
        loop {
            let map = ConfigMap {
                metadata: ObjectMeta {
                    name: Some(name.clone()),
                    resource_version: resource_version.clone(),
                    ..ObjectMeta::default()
                },
                data: Some([(KEY.to_owned(), json!(record).to_string())].into()),
                ..ConfigMap::default()
            };
            let store = || async {
                if resource_version.is_some() {
                    api.replace(&name, &options, &map).await
                } else {
                    api.create(&options, &map).await
                }
            };
            let status = match self.cluster.write(store).await? {
                Ok(stored) => break *current = (record, stored.resource_version()),
                Err(status) => status,
            };
            if ![404, 409].contains(&status.code) {
                return Err(refusal("writing the node's record", &status));
            }
            // The same epoch means our own write, whose answer was lost.
            let stored = Record::load(&self.cluster, &record.before.name).await?;
            let ours = stored.filter(|(stored, _)| (&stored.id, stored.epoch) == (&record.id, record.epoch));
            resource_version =
                ours.ok_or_else(|| Problem::new(Code::Superseded, "another driver has taken this node over"))?.1;
        }
        Ok(())
    }
}

#[async_trait]
impl Journal for StoredRecord {
    async fn events(&self) -> Result<Vec<Event>> {
        Ok(self.get().await.events)
    }

    async fn record(&self, change: Change) -> Result<()> {
        let append = |record: &mut Record| {
            let seq = record.events.last().map_or(1, |last| last.seq + 1);
            record.events.push(Event { seq, at: Timestamp::now(), change: change.clone() });
        };
        self.update(append).await?;
        (self.observer)(&change);
        Ok(())
    }

    /// Shown but not stored, which keeps the record small.
    fn note(&self, step: &str, text: &str) {
        (self.observer)(&Change::Note { step: step.to_owned(), text: text.to_owned() });
    }
}
