//! Merging the kubelet's configuration three ways: the node's file, the cluster's, and their base.
//!
//! The base is the cluster's configuration as it was last applied here. A setting that still has its base value
//! follows the cluster, and any other is local and stays. Wherever node and cluster are seen to agree, that is the
//! base, so it is known for most settings long before an upgrade.

use std::collections::BTreeSet;

use nodeagent_proto::{Problem, Result, Side};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::leaves::{self, Key, Leaves, same};
use crate::{Paths, files};

const FORMAT_VERSION: u32 = 1;
/// kubeadm sets these for each node, so a difference from the cluster is the node's own.
const PER_NODE: [&str; 2] = ["resolvConf", "containerRuntimeEndpoint"];
/// kubeadm writes these where the cluster's configuration has none.
const DEFAULTED: [&str; 10] = [
    "authentication",
    "authorization",
    "cgroupDriver",
    "clusterDNS",
    "clusterDomain",
    "healthzBindAddress",
    "healthzPort",
    "logging",
    "rotateCertificates",
    "staticPodPath",
];

/// `kubelet-base.json`.
#[derive(PartialEq, Serialize, Deserialize)]
struct Stored {
    version: u32,
    settings: Value,
    /// Settings that differed when first seen, so that nothing shows which side changed.
    unknown: BTreeSet<Key>,
    verdict: Verdict,
}

/// The base that the user's choice of a winner gives to each contested setting. It is kept apart, since it holds
/// only for the upgrade that it was given to: one that is refused or undone settles nothing.
type Verdict = Vec<(Key, Option<Value>)>;

fn read_base(paths: &Paths) -> Result<Option<Stored>> {
    match files::read_json::<Stored>(&paths.kubelet_base())? {
        Some(stored) if stored.version > FORMAT_VERSION => Err(Problem::blocked(
            format!("{} was written by a newer nodeagent", paths.kubelet_base().display()),
            "install that version again",
        )),
        found => Ok(found),
    }
}

#[derive(Clone)]
pub struct Merge {
    local: Leaves,
    /// `None` if it could not be read.
    cluster: Option<Leaves>,
    base: Leaves,
    unknown: BTreeSet<Key>,
    verdict: Verdict,
    /// A pool's, which stay whatever the cluster says.
    pinned: BTreeSet<Key>,
}

impl Merge {
    /// Reads the node's file and the base under `paths`.
    pub fn open(paths: &Paths, cluster: Option<&Value>) -> Result<Self> {
        let (stored, file) = (read_base(paths)?, files::read_yaml(&paths.kubelet_config())?.filter(Value::is_object));
        let base = stored.as_ref().map(|stored| leaves::of(&stored.settings)).unwrap_or_default();
        // A file that is missing or empty has lost its settings, not chosen to unset them.
        let local = file.as_ref().map_or(base.clone(), leaves::of);
        let verdict = stored.as_ref().map(|stored| stored.verdict.clone()).unwrap_or_default();
        let unknown = stored.map_or_else(|| local.keys().cloned().collect(), |stored| stored.unknown);
        let mut merge = Self {
            local,
            base,
            unknown,
            verdict,
            pinned: BTreeSet::new(),
            cluster: cluster.filter(|it| it.is_object()).map(leaves::of),
        };
        merge.learn();
        Ok(merge)
    }

    pub(crate) fn pin(&mut self, keys: impl Iterator<Item = Key>) {
        self.pinned.extend(keys);
    }

    /// Keeps the settings that `config apply` has made on the machine at `live`.
    pub fn with_pool(mut self, live: &Paths) -> Result<Self> {
        let applied = leaves::of(&crate::settings::Applied::read(live)?.kubelet).into_keys();
        self.pinned.extend(applied.filter(|key| self.local.contains_key(key)));
        Ok(self)
    }

    fn keys(&self) -> BTreeSet<Key> {
        self.local.keys().chain(self.base.keys()).chain(self.cluster.iter().flat_map(Leaves::keys)).cloned().collect()
    }

    pub(crate) fn of_cluster(&self, key: &Key) -> Option<&Value> {
        self.cluster.as_ref()?.get(key)
    }

    fn set_base(&mut self, key: &Key, value: Option<Value>) {
        self.unknown.remove(key);
        match value {
            Some(value) => self.base.insert(key.clone(), value),
            None => self.base.remove(key),
        };
    }

    fn learn(&mut self) {
        self.unknown.retain(|key| self.local.contains_key(key));
        let Some(cluster) = self.cluster.clone() else { return };
        for key in self.keys() {
            let (local, theirs) = (self.local.get(&key), cluster.get(&key));
            if same(local, theirs) {
                self.set_base(&key, local.cloned());
            } else if self.unknown.contains(&key) && (theirs.is_none() || PER_NODE.contains(&&*key[0])) {
                self.set_base(&key, theirs.cloned());
            }
        }
    }

    fn is_changed_here(&self, key: &Key) -> bool {
        self.unknown.contains(key) || !same(self.local.get(key), self.base.get(key))
    }

    fn is_changed_there(&self, key: &Key) -> bool {
        self.cluster.is_some() && !same(self.of_cluster(key), self.base.get(key))
    }

    /// A setting that was removed here stays away only while the cluster's value is the one that was removed.
    fn is_local(&self, key: &Key) -> bool {
        self.pinned.contains(key)
            || (self.is_changed_here(key) && (self.local.contains_key(key) || !self.is_changed_there(key)))
    }

    fn is_contested(&self, key: &Key) -> bool {
        !self.pinned.contains(key) && self.is_local(key) && self.is_changed_there(key) && self.of_cluster(key).is_some()
    }

    fn describe(&self, is_wanted: impl Fn(&Key) -> bool) -> Vec<String> {
        let line = |key: &Key| {
            let theirs = self.of_cluster(key).map(|value| format!(" (cluster: {})", leaves::show(key, Some(value))));
            format!("{}={}{}", key.join("."), leaves::show(key, self.local.get(key)), theirs.unwrap_or_default())
        };
        self.keys().iter().filter(|key| is_wanted(key)).map(line).collect()
    }

    /// The local settings, such as `maxPods=50 (cluster: 110)`.
    pub fn kept(&self) -> Vec<String> {
        self.describe(|key| self.is_local(key))
    }

    /// Of those, what a person has set on this node.
    pub(crate) fn made_here(&self) -> Vec<String> {
        self.describe(|key| self.is_local(key) && !self.pinned.contains(key) && !self.is_kubeadms(key))
    }

    /// Whether a difference from the cluster is kubeadm's doing.
    fn is_kubeadms(&self, key: &Key) -> bool {
        let is_placeholder = key[0] == "logging"
            && self.of_cluster(key).is_some_and(|it| *it == 0 || *it == "0")
            && !self.local.contains_key(key);
        PER_NODE.contains(&&*key[0])
            || is_placeholder
            || (DEFAULTED.contains(&&*key[0]) && self.of_cluster(key).is_none())
    }

    /// The node's own value of a setting, if it has one.
    pub(crate) fn own(&self, key: &Key) -> Option<Value> {
        self.local.get(key).filter(|_| self.is_local(key) || self.is_kubeadms(key)).cloned()
    }

    /// The cluster's value of each setting that follows it, or null where it has none.
    pub(crate) fn following(&self) -> Leaves {
        let follows = |key: &Key| self.cluster.is_some() && !self.is_local(key) && !self.is_kubeadms(key);
        self.keys()
            .into_iter()
            .filter(follows)
            .map(|key| (key.clone(), self.of_cluster(&key).cloned().unwrap_or_default()))
            .collect()
    }

    /// The settings that take the cluster's new value.
    pub fn arriving(&self) -> Vec<String> {
        let differs = |key: &Key| self.of_cluster(key).is_some() && !same(self.of_cluster(key), self.local.get(key));
        self.describe(|key| !self.is_local(key) && differs(key))
    }

    /// Local settings that the cluster has changed too.
    pub fn changed_on_both(&self) -> Vec<String> {
        self.describe(|key| self.is_contested(key) && !self.unknown.contains(key))
    }

    /// Settings that differ with no base, for which only the user can say which side wins.
    pub fn conflicts(&self) -> Vec<String> {
        self.describe(|key| self.is_contested(key) && self.unknown.contains(key))
    }

    pub fn refusal(&self) -> Problem {
        Problem::blocked(
            format!(
                "nothing shows whether the node or the cluster changed these kubelet settings: {}",
                self.conflicts().join(", ")
            ),
            "say which wins, with --kubelet-config-conflicts node or --kubelet-config-conflicts cluster",
        )
    }

    /// Notes that the `winner` gets each setting that both sides claim, in place of any earlier verdict.
    pub fn choose(&mut self, winner: Option<Side>) {
        let losing = |key: Key| {
            let loser = if winner? == Side::Node { self.of_cluster(&key) } else { self.local.get(&key) };
            Some((key, loser.cloned()))
        };
        self.verdict = self.keys().into_iter().filter(|key| self.is_contested(key)).filter_map(losing).collect();
    }

    /// Carries out the verdict.
    pub fn settle(&mut self) {
        std::mem::take(&mut self.verdict).into_iter().for_each(|(key, loser)| self.set_base(&key, loser));
    }

    /// Has every setting follow the cluster.
    pub fn drop_local(&mut self) {
        (self.base, self.unknown) = (self.local.clone(), BTreeSet::new());
    }

    /// The local settings, as a merge patch for the cluster's configuration.
    pub fn patch(&self) -> Value {
        let local = self.keys().into_iter().filter(|key| self.is_local(key));
        leaves::nest(&local.map(|key| (key.clone(), self.local.get(&key).cloned().unwrap_or_default())).collect())
    }

    /// What kubeadm would write, short of its own defaults.
    pub fn result(&self) -> Value {
        let mut config = leaves::nest(self.cluster.as_ref().unwrap_or(&self.base));
        json_patch::merge(&mut config, &self.patch());
        json_patch::merge(
            &mut config,
            &json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}),
        );
        config
    }

    fn stored(&self) -> Stored {
        Stored {
            version: FORMAT_VERSION,
            settings: leaves::nest(&self.base),
            unknown: self.unknown.clone(),
            verdict: self.verdict.clone(),
        }
    }

    pub(crate) fn to_json(&self) -> String {
        json!(self.stored()).to_string()
    }

    /// Stores what is known of the base, if that is news.
    pub fn record(&self, paths: &Paths) -> Result<()> {
        let stored = self.stored();
        if read_base(paths)?.is_some_and(|earlier| earlier == stored) {
            return Ok(());
        }
        files::write(&paths.kubelet_base(), json!(stored).to_string(), 0o600)
    }

    /// Stores the base once kubeadm has written the file under `paths` with [`Self::patch`]. It is taken from that
    /// file, since kubeadm adds defaults and drops the settings that it does not know.
    pub fn record_applied(&self, paths: &Paths) -> Result<()> {
        let written = leaves::of(&files::read_yaml(&paths.kubelet_config())?.unwrap_or_default());
        let mut next = Self { base: written.clone(), local: written, ..self.clone() };
        for key in self.keys().iter().filter(|key| self.is_local(key)) {
            next.set_base(key, self.cluster.as_ref().unwrap_or(&self.base).get(key).cloned());
        }
        next.unknown = self.unknown.clone();
        next.base.retain(|key, _| !self.unknown.contains(key));
        next.record(paths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Node(tempfile::TempDir);

    impl Node {
        fn with(config: Value) -> Self {
            let node = Self(tempfile::tempdir().unwrap());
            node.edit(config);
            node
        }

        fn paths(&self) -> Paths {
            Paths::at(self.0.path())
        }

        fn edit(&self, patch: Value) {
            let mut config = files::read_yaml(&self.paths().kubelet_config()).unwrap().unwrap_or(json!({}));
            json_patch::merge(&mut config, &patch);
            files::write(&self.paths().kubelet_config(), config.to_string(), 0o644).unwrap();
        }

        fn merge(&self, cluster: &Value) -> Merge {
            Merge::open(&self.paths(), Some(cluster)).unwrap()
        }

        fn upgrade(&self, merge: &Merge) -> Value {
            files::write(&self.paths().kubelet_config(), merge.result().to_string(), 0o644).unwrap();
            merge.record_applied(&self.paths()).unwrap();
            leaves::nest(&leaves::of(&merge.result()))
        }
    }

    #[test]
    fn the_clusters_changes_arrive_and_local_ones_stay() {
        let first = json!({"maxPods": 110, "podPidsLimit": 9, "gone": 1, "evictionHard": {"a": "1%", "b": "2%"}});
        let node = Node::with(first.clone());
        node.merge(&first).record(&node.paths()).unwrap();
        node.edit(json!({"podPidsLimit": 5, "mine": true, "evictionHard": {"b": null}}));
        for pods in [150, 200] {
            let merge =
                node.merge(&json!({"maxPods": pods, "podPidsLimit": 7, "evictionHard": {"a": "3%", "b": "2%"}}));
            assert_eq!((merge.conflicts().len(), merge.changed_on_both().len()), (0, usize::from(pods == 150)));
            assert_eq!(
                node.upgrade(&merge),
                json!({"maxPods": pods, "podPidsLimit": 5, "mine": true, "evictionHard": {"a": "3%"}})
            );
        }
    }

    #[test]
    fn with_no_base_only_a_true_conflict_needs_the_user_and_only_once() {
        let cluster =
            json!({"maxPods": 200, "new": 1, "syncFrequency": "2m", "resolvConf": "/a", "staticPodPath": "/m"});
        for (winner, pods) in [(Side::Node, 150), (Side::Cluster, 200)] {
            let node = Node::with(
                json!({"maxPods": 150, "mine": 1, "syncFrequency": "2m0s", "resolvConf": "", "staticPodPath": "C:\\m", "x": "0s"}),
            );
            node.merge(&cluster).record(&node.paths()).unwrap();
            let mut merge = node.merge(&cluster);
            assert_eq!(merge.conflicts(), ["maxPods=150 (cluster: 200)"]);
            merge.choose(Some(winner));
            merge.record(&node.paths()).unwrap();
            let mut merge = node.merge(&cluster);
            assert_eq!(merge.conflicts().len(), 1, "an upgrade that went no further has settled it");
            merge.settle();
            let after = node.upgrade(&merge);
            assert_eq!((&after["maxPods"], &after["mine"], &after["new"]), (&json!(pods), &json!(1), &json!(1)));
            assert!(node.merge(&cluster).conflicts().is_empty());
        }
    }

    #[test]
    fn a_default_that_was_turned_off_stays_off() {
        let off = json!({"evictionHard": {}, "staticPodPath": ""});
        for cluster in [json!({"staticPodPath": "/m"}), json!({"staticPodPath": "/m", "evictionHard": {"a": "1%"}})] {
            let node = Node::with(cluster.clone());
            node.merge(&cluster).record(&node.paths()).unwrap();
            files::write(&node.paths().kubelet_config(), off.to_string(), 0o644).unwrap();
            for _ in 0..2 {
                assert_eq!(node.upgrade(&node.merge(&cluster)), off);
            }
        }
    }

    #[test]
    fn a_cluster_that_could_not_be_read_settles_nothing() {
        let node = Node::with(json!({"maxPods": 150}));
        assert_eq!(node.upgrade(&Merge::open(&node.paths(), None).unwrap()), json!({"maxPods": 150}));
        assert_eq!(node.merge(&json!({"maxPods": 200})).conflicts().len(), 1);
    }

    #[test]
    fn only_settings_that_are_known_to_be_harmless_are_shown() {
        let node = Node::with(json!({
            "staticPodURLHeader": {"Authorization": ["Bearer x"]}, "staticPodURL": "https://h/x", "future": "x",
            "cpuManagerPolicy": "static",
        }));
        assert_eq!(
            node.merge(&json!({})).kept().join(", "),
            r#"cpuManagerPolicy="static", future=(not shown), staticPodURL=(not shown), staticPodURLHeader.Authorization=(not shown)"#
        );
    }
}
