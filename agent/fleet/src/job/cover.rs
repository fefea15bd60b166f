//! Keeping every Service an endpoint while a kubelet restarts under running pods.
//!
//! Before 1.35, a kubelet that starts reports each pod with a readiness or startup probe as unready until it has probed
//! that pod itself (kubernetes/kubernetes issue 100277). So another node must cover for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::{
    core::v1::{Container, Node, Pod, Probe, Service},
    discovery::v1::{Endpoint, EndpointSlice},
};
use kube::{ResourceExt, api::ListParams};
use nodeagent_proto::{Result, Version};
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::{
    Cluster,
    cluster::{
        marks, nodes,
        pods::{full_name, is_live, is_ready},
    },
    lock,
};

const FIRST_TO_KEEP_READINESS: (u32, u32) = (1, 35);

pub fn forgets_readiness(kubelet: Version) -> bool {
    kubelet.series() < FIRST_TO_KEEP_READINESS
}

fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()))
}

/// Whether it serves now, and would not for a moment.
pub fn would_lapse(pod: &Pod) -> bool {
    let is_probed = |it: &Container| it.readiness_probe.is_some() || it.startup_probe.is_some();
    is_live(pod) && is_ready(pod) && containers(pod).any(is_probed)
}

/// A Service that would lose every endpoint that it has on one node.
#[derive(Debug, PartialEq)]
pub struct Exposed {
    /// `NAMESPACE/NAME`.
    pub service: String,
    /// By its traffic policy, no other node's endpoint would stand in.
    pub is_local: bool,
    /// The other nodes that have a ready endpoint.
    pub elsewhere: BTreeSet<String>,
}

fn exposed_among(
    node: &str,
    lapsing: &BTreeSet<String>,
    slices: &[EndpointSlice],
    services: &[Service],
) -> Vec<Exposed> {
    // Each port and family of addresses may have other pods behind it.
    let mut groups = BTreeMap::<_, Vec<&Endpoint>>::new();
    for slice in slices {
        let ports: Vec<_> = slice.ports.iter().flatten().map(|port| port.name.as_ref()).collect();
        let ready =
            || slice.endpoints.iter().filter(|it| it.conditions.as_ref().and_then(|it| it.ready) != Some(false));
        for port in if ports.is_empty() { vec![None] } else { ports } {
            let key = (slice.labels().get("kubernetes.io/service-name"), &slice.address_type, port);
            groups.entry(key).or_default().extend(ready());
        }
    }
    let lapses = |it: &Endpoint| {
        it.target_ref.as_ref().and_then(|pod| pod.name.as_ref()).is_some_and(|pod| lapsing.contains(pod))
    };
    let judge = |((name, ..), endpoints): ((Option<&String>, _, _), Vec<&Endpoint>)| {
        let service = services.iter().find(|service| service.metadata.name.as_ref() == name)?;
        let spec = service.spec.as_ref().filter(|spec| spec.publish_not_ready_addresses != Some(true))?;
        let (own, others): (Vec<_>, Vec<_>) = endpoints.iter().partition(|it| it.node_name.as_deref() == Some(node));
        (!own.is_empty() && own.into_iter().all(lapses)).then_some(())?;
        let policies = [&spec.external_traffic_policy, &spec.internal_traffic_policy];
        Some(Exposed {
            service: format!("{}/{}", service.namespace()?, service.name_any()),
            is_local: policies.iter().any(|policy| policy.as_deref() == Some("Local")),
            elsewhere: others.into_iter().filter_map(|it: &Endpoint| it.node_name.clone()).collect(),
        })
    };
    groups.into_iter().filter_map(judge).collect()
}

/// `pods` are the node's.
pub async fn exposed(cluster: &Cluster, node: &str, pods: &[Pod]) -> Result<Vec<Exposed>> {
    let mut lapsing = BTreeMap::<_, BTreeSet<_>>::new();
    for pod in pods.iter().filter(|pod| would_lapse(pod)) {
        lapsing.entry(pod.namespace().unwrap_or_default()).or_default().insert(pod.name_any());
    }
    let look = async |(namespace, pods): (String, BTreeSet<String>)| {
        let (slices, services) = (cluster.within::<EndpointSlice>(&namespace), cluster.within::<Service>(&namespace));
        let list = async {
            let all = ListParams::default;
            tokio::try_join!(cluster.list(&slices, all()), cluster.list(&services, all())).map(Arc::new)
        };
        let listed = cluster.once(slices.resource_url(), list).await?;
        Ok(exposed_among(node, &pods, &listed.0, &listed.1))
    };
    let found: Result<Vec<_>> = futures::future::try_join_all(lapsing.into_iter().map(look)).await;
    Ok(found?.into_iter().flatten().collect())
}

/// Whether its pods will stay as they are: nobody is draining it, or restarting its kubelet.
pub fn is_calm(node: &Node) -> bool {
    nodes::is_ready(node) && !nodes::is_cordoned(node) && !marks::has(node)
}

/// A pod as it was before the kubelet restarted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Running {
    /// `NAMESPACE/NAME`.
    #[serde(default)]
    pub name: String,
    /// The beginnings of their ids.
    pub containers: Vec<String>,
    pub was_serving: bool,
    /// For how long after a kubelet's start it may yet turn unready. `None` if it has no such probe.
    pub lapse_seconds: Option<u64>,
    /// For how long its startup probe may fail before a container is restarted.
    #[serde(default)]
    pub startup_seconds: u64,
}

fn number(given: Option<i32>, default: u64) -> u64 {
    given.map_or(default, |it| it.unsigned_abs().into())
}

/// A kubelet first probes at a random moment of the period, and the lapse comes with the first result.
fn probing_seconds(container: &Container) -> u64 {
    let of = |probe: &Probe| {
        number(probe.period_seconds, 10) * number(probe.success_threshold, 1) + number(probe.timeout_seconds, 1)
    };
    container.startup_probe.iter().chain(&container.readiness_probe).map(of).sum()
}

impl Running {
    pub fn of(pod: &Pod) -> Self {
        // Sidecars are among the init containers.
        let lists = pod.status.iter().flat_map(|status| [&status.container_statuses, &status.init_container_statuses]);
        let running =
            lists.flatten().flatten().filter(|it| it.state.as_ref().is_some_and(|state| state.running.is_some()));
        let ids =
            running.filter_map(|it| Some(it.container_id.as_ref()?.rsplit_once('/')?.1.chars().take(12).collect()));
        let lapse_seconds = containers(pod).map(probing_seconds).max().filter(|_| would_lapse(pod));
        let patience = |probe: &Probe| number(probe.period_seconds, 10) * (number(probe.failure_threshold, 3) + 1);
        let startup_seconds = containers(pod).flat_map(|it| &it.startup_probe).map(patience).max().unwrap_or(0);
        Self {
            name: full_name(pod),
            containers: ids.collect(),
            was_serving: is_ready(pod),
            lapse_seconds,
            startup_seconds,
        }
    }
}

/// Which nodes cover for which, among one driver's. The disruption budget keeps other drivers away, and whoever
/// takes over goes by the Nodes' marks.
#[derive(Default)]
pub struct Cover {
    counted_on: Mutex<BTreeMap<String, BTreeSet<String>>>,
    to_be_emptied: Mutex<BTreeSet<String>>,
    choosing: RwLock<()>,
}

impl Cover {
    /// Until the guard is dropped, no other node is marked or cordoned.
    pub async fn begin_choosing(&self) -> RwLockWriteGuard<'_, ()> {
        self.choosing.write().await
    }

    pub fn count_on(&self, node: &str, others: BTreeSet<String>) {
        lock(&self.counted_on).insert(node.into(), others);
    }

    /// Until the guard is dropped, no node comes to count on this one.
    pub async fn until_free_to_empty(&self, node: &str) -> RwLockReadGuard<'_, ()> {
        self.release(node);
        lock(&self.to_be_emptied).insert(node.into());
        loop {
            let guard = self.choosing.read().await;
            if !lock(&self.counted_on).values().any(|others| others.contains(node)) {
                return guard;
            }
            drop(guard);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Such a node would wait for ever if others kept choosing it.
    pub fn is_to_be_emptied(&self, node: &str) -> bool {
        lock(&self.to_be_emptied).contains(node)
    }

    pub fn release(&self, node: &str) {
        lock(&self.to_be_emptied).remove(node);
        lock(&self.counted_on).remove(node);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Each word is `POD@NODE`, with `-` after one that is not ready. The pods `a` and `b` of the node `w1` would lapse.
    fn covering(spec: Value, slices: &[(&str, &str)]) -> Vec<String> {
        let endpoint = |word: &str| {
            let (pod, node) = word.trim_end_matches('-').split_once('@').unwrap();
            json!({"addresses": [], "nodeName": node, "targetRef": {"name": pod}, "conditions": {"ready": !word.ends_with('-')}})
        };
        let slice = |(port, words): &(&str, &str)| {
            let (labels, endpoints) =
                (json!({"kubernetes.io/service-name": "web"}), Vec::from_iter(words.split(' ').map(endpoint)));
            let slice = json!({"metadata": {"labels": labels}, "addressType": "IPv4", "ports": [{"name": port}], "endpoints": endpoints});
            serde_json::from_value(slice).unwrap()
        };
        let service =
            serde_json::from_value(json!({"metadata": {"name": "web", "namespace": "shop"}, "spec": spec})).unwrap();
        let found = exposed_among(
            "w1",
            &["a".into(), "b".into()].into(),
            &Vec::from_iter(slices.iter().map(slice)),
            &[service],
        );
        let show = |it: Exposed| if it.is_local { "local".into() } else { Vec::from_iter(it.elsewhere).join(" ") };
        found.into_iter().map(show).collect()
    }

    #[test]
    fn a_pod_may_lapse_until_its_slowest_container_is_probed_and_its_sidecar_is_watched_too() {
        let status = |id, state: &str| json!({"name": "", "image": "", "imageID": "", "ready": true, "restartCount": 0, "containerID": id, "state": {state: {"exitCode": 0}}});
        let slow = json!({"name": "", "readinessProbe": {"periodSeconds": 30, "successThreshold": 3}});
        let pod = json!({
            "spec": {"containers": [slow], "initContainers": [{"name": "", "startupProbe": {}}]},
            "status": {
                "conditions": [{"type": "Ready", "status": "True"}],
                "containerStatuses": [status("c://main", "running")],
                "initContainerStatuses": [status("c://init", "terminated"), status("c://sidecar", "running")],
            },
        });
        let running = Running::of(&serde_json::from_value(pod).unwrap());
        assert_eq!((running.lapse_seconds, running.containers.join(" ")), (Some(91), "main sidecar".into()));
        assert_eq!(running.startup_seconds, 40);
    }

    #[tokio::test]
    async fn a_node_that_waits_for_its_drain_is_counted_on_no_further() {
        let cover = Cover::default();
        cover.count_on("w2", ["w1".into()].into());
        let mut waiting = Box::pin(cover.until_free_to_empty("w1"));
        assert!(futures::poll!(&mut waiting).is_pending() && cover.is_to_be_emptied("w1"));
        cover.release("w2");
        drop(waiting.await);
        cover.release("w1");
        assert!(!cover.is_to_be_emptied("w1"));
    }

    #[test]
    fn only_a_ready_endpoint_of_the_same_port_covers() {
        let none: [&str; 0] = [];
        assert_eq!(covering(json!({}), &[("http", "a@w1 c@w2"), ("http", "d@w3 e@w4-")]), ["w2 w3"]);
        assert_eq!(covering(json!({}), &[("http", "a@w1 b@w1 c@w2-")]), [""]);
        assert_eq!(covering(json!({}), &[("admin", "a@w1"), ("http", "a@w1 c@w2")]), ["", "w2"]);
        assert_eq!(covering(json!({"externalTrafficPolicy": "Local"}), &[("http", "a@w1 c@w2")]), ["local"]);
        assert_eq!(covering(json!({}), &[("http", "a@w1 unprobed@w1")]), none);
        assert_eq!(covering(json!({}), &[("http", "a@w1- c@w2")]), none);
        assert_eq!(covering(json!({"publishNotReadyAddresses": true}), &[("http", "a@w1")]), none);
    }
}
