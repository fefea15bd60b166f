//! The little that a rollout must know of every Node, kept up to date.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Mutex,
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    ResourceExt,
    runtime::watcher::{self, Event},
};
use tokio::{sync::Notify, time::timeout};

use super::Pace;
use crate::{
    Cluster,
    cluster::{
        absence::Absence,
        marks,
        nodes::{self},
        watch,
    },
    lock,
};

/// A watch that resumes says nothing. One that has not failed again for this long has resumed.
const RESUMED: Duration = Duration::from_secs(2);

/// What the cluster says of a node now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    pub ready: bool,
    pub cordoned: bool,
    /// For a job of ours, whoever began it.
    pub is_out: bool,
    pub holds_quorum: bool,
    pub absence: Option<Absence>,
    pub address: Option<String>,
    /// Only those that a limit names.
    pub labels: BTreeMap<String, String>,
}

pub type NodeStates = HashMap<String, NodeState>;

pub fn state_of(node: &Node, pace: &Pace) -> (String, NodeState) {
    let limited = pace.max_per.iter().filter_map(|limit| node.labels().get_key_value(&limit.label));
    let seen = NodeState {
        ready: nodes::is_ready(node),
        cordoned: nodes::is_cordoned(node),
        is_out: marks::is_out(node),
        absence: Absence::of(node),
        address: nodes::address(node),
        holds_quorum: nodes::holds_quorum(node),
        labels: limited.map(|(label, value)| (label.clone(), value.clone())).collect(),
    };
    (node.name_any(), seen)
}

#[derive(Default)]
pub struct NodeCache {
    pub states: NodeStates,
    /// False while the nodes are listed, and after a failure of the watch: no node starts on an old view.
    pub is_current: bool,
}

/// Tells `news` of each change that could let a node start.
pub async fn keep_watch(cluster: &Cluster, pace: &Pace, cache: &Mutex<NodeCache>, news: &Notify) -> Infallible {
    let (mut events, mut is_listing) = (watch::events(cluster.all::<Node>(), watcher::Config::default()), true);
    loop {
        let event = timeout(RESUMED, events.next()).await;
        let NodeCache { states, is_current } = &mut *lock(cache);
        let (mut has_failed, mut is_news) = (false, false);
        match event {
            Ok(Some(Ok(Event::Init))) => (*states, is_listing) = (NodeStates::new(), true),
            Ok(Some(Ok(Event::InitDone))) => is_listing = false,
            Ok(Some(Ok(Event::InitApply(node) | Event::Apply(node)))) => {
                let (name, seen) = state_of(&node, pace);
                is_news = states.insert(name, seen.clone()) != Some(seen);
            }
            Ok(Some(Ok(Event::Delete(node)))) => is_news = states.remove(&node.name_any()).is_some(),
            Ok(Some(Err(_)) | None) => has_failed = true,
            Err(_) => {}
        }
        let was_current = std::mem::replace(is_current, !is_listing && !has_failed);
        if *is_current && (is_news || !was_current) {
            news.notify_one();
        }
    }
}
