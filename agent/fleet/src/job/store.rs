//! Records in the cluster: one ConfigMap for each node, written by compare-and-swap.

use std::{collections::HashSet, sync::Arc};

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Preconditions},
};
use nodeagent_engine::Journal;
use nodeagent_proto::{Change, Code, Context, Event, Problem, Result};
use serde_json::Value;
use tokio::sync::Mutex;

use super::{
    migration,
    record::{FORMAT_VERSION, Record},
};
use crate::{Cluster, NAMESPACE, cluster::refusal};

const KEY: &str = "record.json";
const LABEL: &str = "nodeagent/record";

/// Is told of each change once it is stored, and of each note.
pub type Observer = Arc<dyn Fn(&Change) + Send + Sync>;

/// The name of a node's record, and of its Lease.
pub fn object_name(node: &str) -> String {
    format!("node.{node}").chars().take(253).collect::<String>().trim_end_matches(['.', '-']).to_owned()
}

/// Reads a record of any released version.
pub fn parse(text: &str) -> Result<Record> {
    let damaged = |error| Problem::new(Code::Storage, format!("it is damaged: {error}"));
    let document: Value = serde_json::from_str(text).map_err(damaged)?;
    let document = match document["version"].as_u64() {
        Some(1) => migration::from_version_1(document),
        Some(version) if version > FORMAT_VERSION.into() => {
            return Err(Problem::new(Code::Storage, "it was written by a newer nodeagent").remedy("use that version"));
        }
        _ => document,
    };
    serde_json::from_value(document).map_err(damaged)
}

/// The record and its resource version.
pub async fn load(cluster: &Cluster, node: &str) -> Result<Option<(Record, Option<String>)>> {
    let name = object_name(node);
    let Some(map) = cluster.get::<ConfigMap>(&cluster.within(NAMESPACE), &name).await? else { return Ok(None) };
    let record =
        parse(map.data.as_ref().and_then(|data| data.get(KEY)).map_or("", String::as_str)).map_err(|problem| {
            let by_hand =
                format!("run `kubectl -n {NAMESPACE} delete configmap {name}`; the Node's marks are enough to finish");
            let remedy = problem.remedy.clone().unwrap_or(by_hand);
            problem.during(format!("the record {NAMESPACE}/{name} cannot be used")).remedy(remedy)
        })?;
    Ok(Some((record, map.resource_version())))
}

/// For those who ask it of every node: one list of a moment ago answers for the many that have no record.
pub async fn load_if_listed(cluster: &Cluster, node: &str) -> Result<Option<Record>> {
    let api = cluster.within::<ConfigMap>(NAMESPACE);
    let names = async {
        let list = async |page| api.list_metadata(&page).await;
        let all = cluster.pages("listing records", ListParams::default().labels(LABEL), list).await.ok()?;
        Some(Arc::new(HashSet::<_>::from_iter(all.iter().map(ResourceExt::name_any))))
    };
    if cluster.recently("records", names).await.is_some_and(|names| !names.contains(&object_name(node))) {
        return Ok(None);
    }
    Ok(load(cluster, node).await?.map(|(record, _)| record))
}

/// Those that can be read. Empty for a kubeconfig that may not list them.
pub async fn list(cluster: &Cluster) -> Result<Vec<Record>> {
    match cluster.list::<ConfigMap>(&cluster.within(NAMESPACE), ListParams::default().labels(LABEL)).await {
        Err(problem) if problem.code == Code::Forbidden => Ok(Vec::new()),
        maps => Ok(maps?.iter().filter_map(|map| parse(map.data.as_ref()?.get(KEY)?).ok()).collect()),
    }
}

/// Deletes that version of the record, or with `None` any.
pub async fn forget(cluster: &Cluster, node: &str, resource_version: Option<String>) -> Result<()> {
    let options = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
    let (api, name) = (cluster.within::<ConfigMap>(NAMESPACE), object_name(node));
    cluster.ensure("deleting the node's record", &[404, 409], || api.delete(&name, &options)).await
}

pub async fn forget_if_ended_cleanly(cluster: &Cluster, node: &str) -> Result<()> {
    match load(cluster, node).await? {
        Some((record, resource_version)) if record.ended_cleanly() => forget(cluster, node, resource_version).await,
        _ => Ok(()),
    }
}

/// The record of a job whose Lease is held.
pub struct StoredRecord {
    cluster: Cluster,
    current: Mutex<(Arc<Record>, Option<String>)>,
    observer: Observer,
}

impl StoredRecord {
    pub fn new(cluster: Cluster, record: Record, resource_version: Option<String>, observer: Observer) -> Self {
        Self { cluster, current: Mutex::new((Arc::new(record), resource_version)), observer }
    }

    pub async fn get(&self) -> Arc<Record> {
        self.current.lock().await.0.clone()
    }

    /// For a change that may wait for the next write, and be lost before it.
    pub async fn amend(&self, change: impl FnOnce(&mut Record)) {
        change(Arc::make_mut(&mut self.current.lock().await.0));
    }

    pub async fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut current = self.current.lock().await;
        let (mut record, mut resource_version) = (Record::clone(&current.0), current.1.clone());
        change(&mut record);
        let text = serde_json::to_string(&record).context("writing the node's record")?;
        loop {
            let map = ConfigMap {
                metadata: ObjectMeta {
                    name: Some(object_name(&record.before.name)),
                    labels: Some([(LABEL.to_owned(), "true".to_owned())].into()),
                    resource_version,
                    ..ObjectMeta::default()
                },
                data: Some([(KEY.to_owned(), text.clone())].into()),
                ..ConfigMap::default()
            };
            let status = match self.cluster.store_own(&map).await? {
                Ok(stored) => break *current = (Arc::new(record), stored.resource_version()),
                Err(status) => status,
            };
            if status.code != 409 && !(status.code == 404 && map.metadata.resource_version.is_some()) {
                return Err(refusal("writing the node's record", &status));
            }
            resource_version = match load(&self.cluster, &record.before.name).await? {
                // Someone has deleted it. The Lease is still ours, or nothing is written.
                None => None,
                // Our own write, whose answer was lost.
                Some((stored, version)) if (&stored.id, stored.epoch) == (&record.id, record.epoch) => version,
                Some(_) => return Err(Problem::new(Code::Superseded, "another driver has taken this node over")),
            };
        }
        Ok(())
    }
}

#[async_trait]
impl Journal for StoredRecord {
    async fn events(&self) -> Result<Vec<Event>> {
        Ok(self.get().await.events.clone())
    }

    async fn record(&self, change: Change) -> Result<()> {
        self.record_all(vec![change]).await
    }

    async fn record_all(&self, changes: Vec<Change>) -> Result<()> {
        let append = |record: &mut Record| {
            for change in changes.clone() {
                let seq = record.events.last().map_or(1, |last| last.seq + 1);
                record.events.push(Event { seq, at: Timestamp::now(), change });
            }
        };
        self.update(append).await?;
        changes.iter().for_each(|change| (self.observer)(change));
        Ok(())
    }

    /// Shown but not stored, which keeps the record small.
    fn note(&self, step: &str, text: &str) {
        (self.observer)(&Change::Note { step: step.to_owned(), text: text.to_owned() });
    }
}
