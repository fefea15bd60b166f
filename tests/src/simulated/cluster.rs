//! The simulated cluster's objects, and the little that its kubelets and controllers do.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, Mutex},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use nodeagent_pki::{CertificateFacts, read_certificates};
use nodeagent_proto::{Discovery, Token, Version};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::lock;
use crate::exhaust::Observation;

const HASH: &str = "controller-revision-hash";

/// In the history in place of a resource: every watch that gets this far has expired.
pub(super) const COMPACTED: &str = "compacted";

/// Resource and name. Names do not clash across namespaces here.
pub(super) type Key = (String, String);

#[derive(Default)]
pub(super) struct Objects {
    pub all: BTreeMap<Key, Value>,
    /// Resource and watch event; an object's resource version is the length of this just after it was written.
    pub history: Vec<(String, Value)>,
    /// How many more requests are denied, as by an apiserver that is starting.
    pub denials: u32,
    pub lacks_crds: bool,
    /// How many more get a 429.
    pub throttled: u32,
    /// How many more requests for a further page find that it has expired.
    pub expired_pages: u32,
    /// The most objects that one answer has had.
    pub longest_list: usize,
    /// By pod, changes that get in just before its next evictions, one before each.
    pub races: BTreeMap<String, VecDeque<Value>>,
    /// Whether a Node that has no podCIDR is given a new one.
    allocates_ranges: bool,
    /// With the boot id of each.
    kubelets: BTreeMap<String, (Version, String)>,
}

pub struct SimulatedCluster {
    pub(super) ca: String,
    objects: Mutex<Objects>,
    pub(super) changed: watch::Sender<()>,
}

/// A self-signed certificate and its key.
pub(super) fn certificate(common_name: &str) -> [String; 2] {
    let (key, mut params) = (
        rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("making a key"),
        rcgen::CertificateParams::default(),
    );
    params.distinguished_name.push(rcgen::DnType::CommonName, common_name);
    [params.self_signed(&key).expect("signing").pem(), key.serialize_pem()]
}

fn key(resource: &str, name: &str) -> Key {
    (resource.into(), name.into())
}

impl Objects {
    pub fn put(&mut self, resource: &str, mut object: Value) -> Value {
        let version = (self.history.len() + 1).to_string();
        let metadata = &mut object["metadata"];
        if metadata["uid"].is_null() {
            metadata["uid"] = json!(format!("uid-{version}"));
        }
        metadata["resourceVersion"] = json!(version);
        let name = metadata["name"].as_str().unwrap_or_default().to_owned();
        if ["maintenancepolicies", "rollouts"].contains(&resource) && metadata["creationTimestamp"].is_null() {
            metadata["creationTimestamp"] = json!(Timestamp::now());
        }
        if resource == "nodes" && object["spec"]["unschedulable"] != true {
            object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
        }
        if resource == "nodes" && self.allocates_ranges && object["spec"]["podCIDRs"].is_null() {
            object["spec"]["podCIDRs"] = json!([format!("10.245.{}.0/24", self.history.len() % 256)]);
        }
        if resource == "pods" && !matches!(object["status"]["phase"].as_str(), Some("Pending" | "Failed")) {
            object["status"] = json!({
                "phase": "Running",
                "podIP": "192.0.2.99",
                "conditions": [{"type": "Ready", "status": "True"}],
                "containerStatuses": object["status"]["containerStatuses"],
            });
        } else if let Some((version, boot)) = self.kubelets.get(&name).filter(|_| resource == "nodes") {
            let ready =
                json!({"type": "Ready", "status": "True", "lastHeartbeatTime": format!("{:.0}", Timestamp::now())});
            let others =
                object["status"]["conditions"].as_array().into_iter().flatten().filter(|it| it["type"] != "Ready");
            object["status"] = json!({
                "conditions": Vec::from_iter([&ready].into_iter().chain(others)),
                "nodeInfo": {"kubeletVersion": format!("v{version}"), "bootID": boot, "operatingSystem": "linux"},
                "allocatable": object["status"]["allocatable"],
            });
        }
        self.history.push((resource.into(), json!({"type": "MODIFIED", "object": object})));
        self.all.insert(key(resource, &name), object.clone());
        object
    }

    pub fn apply(&mut self, resource: &str, patch: &Value) {
        let found = self.all.get(&key(resource, patch["metadata"]["name"].as_str().unwrap_or_default()));
        let mut object = found.cloned().unwrap_or_default();
        json_patch::merge(&mut object, patch);
        self.put(resource, object);
    }

    pub fn remove(&mut self, key: &Key) {
        if let Some(object) = self.all.remove(key) {
            self.history.push((key.0.clone(), json!({"type": "DELETED", "object": object})));
            let has_node =
                self.all.contains_key(&self::key("nodes", object["spec"]["nodeName"].as_str().unwrap_or_default()));
            let tolerates_all = object["spec"]["tolerations"][0] == json!({"operator": "Exists"});
            let owner = object["metadata"]["ownerReferences"][0]["kind"].as_str();
            if owner.is_some_and(|kind| kind == "DaemonSet" || tolerates_all) && has_node {
                let mut successor = object;
                json_patch::merge(&mut successor, &json!({"metadata": {"uid": null, "labels": {HASH: "new"}}}));
                self.put("pods", successor);
            }
        }
    }
}

impl SimulatedCluster {
    pub fn new() -> Arc<Self> {
        let [ca, _] = certificate("kubernetes");
        Self::with_ca(ca)
    }

    pub fn with_ca(ca: String) -> Arc<Self> {
        let published =
            json!({"server": "https://192.0.2.10:6443", "certificate-authority-data": BASE64_STANDARD.encode(&ca)});
        let kubeconfig = json!({"clusters": [{"name": "", "cluster": published}]}).to_string();
        let cluster = Self { ca, objects: Mutex::default(), changed: watch::Sender::new(()) };
        cluster.apply("configmaps", json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": kubeconfig}}));
        Arc::new(cluster)
    }

    pub(super) fn edit<T>(&self, change: impl FnOnce(&mut Objects) -> T) -> T {
        let outcome = change(&mut lock(&self.objects));
        self.changed.send_replace(());
        outcome
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&Objects) -> T) -> T {
        look(&lock(&self.objects))
    }

    pub fn get(&self, resource: &str, name: &str) -> Option<Value> {
        self.look(|objects| objects.all.get(&key(resource, name)).cloned())
    }

    /// By name.
    pub fn all(&self, resource: &str) -> Vec<Value> {
        self.look(|objects| {
            objects.all.iter().filter(|((kind, _), _)| kind == resource).map(|(_, it)| it.clone()).collect()
        })
    }

    /// How many there have been, of any object.
    pub fn writes(&self) -> usize {
        self.look(|objects| objects.history.len())
    }

    /// Creates the object, or merges this into it.
    pub fn apply(&self, resource: &str, patch: Value) {
        self.edit(|objects| objects.apply(resource, &patch));
    }

    pub fn delete(&self, resource: &str, name: &str) {
        self.edit(|objects| objects.remove(&key(resource, name)));
    }

    /// Deletes with no successor.
    pub fn erase(&self, resource: &str, name: &str) {
        self.apply(resource, json!({"metadata": {"name": name, "ownerReferences": null}}));
        self.delete(resource, name);
    }

    pub fn allocate_ranges(&self) {
        self.edit(|objects| objects.allocates_ranges = true);
    }

    /// As kubectl does, which writes nothing to a Node that is cordoned already. Says whether it wrote.
    pub fn cordon(&self, name: &str) -> bool {
        let is_open = self.get("nodes", name).is_some_and(|node| node["spec"]["unschedulable"] != true);
        if is_open {
            let written = json!([{"manager": "kubectl", "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}]);
            self.apply(
                "nodes",
                json!({"metadata": {"name": name, "managedFields": written}, "spec": {"unschedulable": true}}),
            );
        }
        is_open
    }

    pub fn delete_our_namespace(&self) {
        let is_ours = |(resource, name): &&Key| {
            ["leases", "namespaces"].contains(&&**resource)
                || ["node.", "probe-", "rollout"].iter().any(|start| name.starts_with(start))
        };
        self.edit(|objects| {
            objects.all.keys().filter(is_ours).cloned().collect::<Vec<_>>().iter().for_each(|key| objects.remove(key))
        });
    }

    /// The sets of nodes that were cordoned together.
    pub fn cordoned_together(&self, counts: impl Fn(&Value) -> bool) -> BTreeSet<Vec<String>> {
        let mut cordoned = BTreeSet::new();
        let after = |node: Value| {
            let name = node["metadata"]["name"].as_str().unwrap_or_default().to_owned();
            cordoned.remove(&name);
            cordoned.extend((node["spec"]["unschedulable"] == true && counts(&node)).then_some(name));
            cordoned.iter().cloned().collect::<Vec<_>>()
        };
        self.history("nodes").into_iter().map(after).filter(|names| !names.is_empty()).collect()
    }

    /// A kubelet that starts registers a bare Node if there is none. One that stops leaves its Node Ready.
    pub(super) fn set_kubelet(&self, node: &str, version: Option<(Version, String)>) {
        lock(&self.objects).kubelets.remove(node);
        let Some(version) = version else { return };
        lock(&self.objects).kubelets.insert(node.into(), version);
        self.apply("nodes", json!({"metadata": {"name": node, "labels": {"kubernetes.io/os": "linux"}}, "spec": {}}));
    }

    /// The OnDelete DaemonSet `default/agent`, with an outdated pod on each of these nodes.
    pub fn add_drifted_daemonset(&self, nodes: &[&str]) {
        let owners = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": "agent", "controller": true}]);
        let owned = |name: &str, hash: &str| json!({"name": name, "namespace": "default", "labels": {"app": "agent", HASH: hash}, "ownerReferences": owners});
        let template = json!({"spec": {"containers": [], "tolerations": [{"operator": "Exists"}]}});
        let spec = json!({"selector": {"matchLabels": {"app": "agent"}}, "updateStrategy": {"type": "OnDelete"}, "template": template});
        self.apply(
            "daemonsets",
            json!({"metadata": {"name": "agent", "namespace": "default", "uid": "agent"}, "spec": spec}),
        );
        for (revision, hash) in [(1, "old"), (2, "new")] {
            self.apply("controllerrevisions", json!({"metadata": owned(hash, hash), "revision": revision}));
        }
        for node in nodes {
            self.apply("pods", json!({"metadata": owned(&format!("agent-{node}"), "old"), "spec": {"nodeName": node, "containers": []}}));
        }
    }

    /// The machine goes away, and the cluster notices.
    pub fn lose(&self, node: &str) {
        self.set_kubelet(node, None);
        self.mark_not_ready(node);
    }

    /// Every version that an object of this resource has had, oldest first.
    pub fn history(&self, resource: &str) -> Vec<Value> {
        let of_resource = |(kind, event): &(String, Value)| (kind == resource).then(|| event["object"].clone());
        self.look(|objects| objects.history.iter().filter_map(of_resource).collect())
    }

    /// Waits for the write that has this number, counting from 0, and gives its resource and its object.
    pub async fn write_number(&self, number: usize) -> (String, Value) {
        let mut changes = self.changed.subscribe();
        loop {
            if let Some((resource, mut event)) = self.look(|objects| objects.history.get(number).cloned()) {
                return (resource, event["object"].take());
            }
            changes.changed().await.expect("this cluster is its sender");
        }
    }

    pub(super) fn mark_not_ready(&self, node: &str) {
        self.apply(
            "nodes",
            json!({"metadata": {"name": node}, "status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
        );
    }

    pub(super) fn is_ready(&self, node: &str) -> bool {
        self.get("nodes", node).is_some_and(|node| node["status"]["conditions"][0]["status"] == "True")
    }

    pub(super) fn knows_token(&self, token: &Token) -> bool {
        self.get("secrets", &format!("bootstrap-token-{}", token.id())).is_some()
    }

    pub(super) fn kubelet_config() -> Value {
        json!({"kind": "KubeletConfiguration", "cgroupDriver": "systemd"})
    }

    pub fn mint_token(&self) -> Token {
        self.apply("secrets", json!({"metadata": {"name": "bootstrap-token-abcdef"}}));
        "abcdef.0123456789abcdef".parse().expect("a token")
    }

    pub fn discovery(&self) -> Discovery {
        let ca = read_certificates(self.ca.as_bytes()).and_then(|all| CertificateFacts::of(&all[0])).expect("the CA");
        Discovery { endpoint: "192.0.2.10:6443".into(), ca_cert_hashes: vec![ca.key_hash] }
    }

    /// The Node, and whatever nodeagent has made in the cluster and not removed.
    pub fn observe(&self, name: &str) -> Observation {
        let node = self.get("nodes", name).unwrap_or_default();
        let is_leftover =
            |(resource, name): &&Key| resource == "secrets" || name.starts_with("node.") || name.starts_with("probe-");
        let leftovers =
            self.look(|objects| format!("{:?}", objects.all.keys().filter(is_leftover).collect::<Vec<_>>()));
        let seen = [
            ("labels", node["metadata"]["labels"].to_string()),
            ("annotations", node["metadata"]["annotations"].to_string()),
            ("spec", node["spec"].to_string()),
            ("node", format!("ready {} at {}", self.is_ready(name), node["status"]["nodeInfo"]["kubeletVersion"])),
            (
                "daemon",
                self.get("pods", &format!("agent-{name}")).unwrap_or_default()["metadata"]["labels"].to_string(),
            ),
            ("leftovers", leftovers),
        ];
        seen.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
