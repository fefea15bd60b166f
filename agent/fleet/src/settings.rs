//! The settings of the cluster's pools. They are kept beside kubeadm's own, since whoever may write either is root on nodes.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::{ResourceExt, api::PostParams};
use nodeagent_proto::{Code, Problem, Result, Settings, Side, Wanted};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Cluster,
    cluster::{refusal, selector},
};

const FORMAT_VERSION: u64 = 1;
const NAMESPACE: &str = "kube-system";
const NAME: &str = "nodeagent-settings";
const KEY: &str = "settings.json";

/// In rising order of precedence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Members {
    All,
    Selector(String),
    Nodes(BTreeSet<String>),
}

impl Members {
    /// The same labels in another order or spacing are the same pool.
    pub fn selected_by(text: &str) -> Self {
        let tidy = text.split_whitespace().collect::<Vec<_>>().join(" ").replace("==", "=");
        let tidy = [",", "=", "!"]
            .iter()
            .fold(tidy, |text, sign| text.replace(&format!(" {sign}"), sign).replace(&format!("{sign} "), sign));
        let terms: BTreeSet<_> = if tidy.contains('(') { [&*tidy].into() } else { tidy.split(',').collect() };
        Self::Selector(terms.into_iter().collect::<Vec<_>>().join(","))
    }

    fn has(&self, node: &Node) -> Result<bool> {
        match self {
            Self::All => Ok(true),
            Self::Selector(labels) => selector::matches(labels, node.labels()),
            Self::Nodes(names) => Ok(names.contains(&node.name_any())),
        }
    }
}

impl std::fmt::Display for Members {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::All => f.write_str("all nodes"),
            Self::Selector(labels) => write!(f, "nodes with {labels}"),
            Self::Nodes(_) => f.write_str("nodes by name"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub members: Members,
    pub settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pools {
    pools: Vec<Pool>,
}

/// Whether `outer` has every value of `inner`.
fn contains(outer: &Value, inner: &Value) -> bool {
    inner.as_object().map_or(outer == inner, |inner| inner.iter().all(|(key, value)| contains(&outer[key], value)))
}

impl Pools {
    pub fn parse(text: &str) -> Result<Self> {
        let unusable = |why: String| {
            Problem::new(Code::Storage, format!("the ConfigMap {NAMESPACE}/{NAME} cannot be used: {why}"))
                .remedy("correct it with kubectl, or use the version that wrote it")
        };
        let document: Value = serde_json::from_str(text).map_err(|error| unusable(error.to_string()))?;
        if document["version"].as_u64() > Some(FORMAT_VERSION) {
            return Err(unusable("it was written by a newer nodeagent".into()));
        }
        serde_json::from_value(document).map_err(|error| unusable(error.to_string()))
    }

    async fn read(cluster: &Cluster) -> Result<(Self, ConfigMap)> {
        let map = cluster.get::<ConfigMap>(&cluster.within(NAMESPACE), NAME).await?.unwrap_or_default();
        let text = map.data.as_ref().and_then(|data| data.get(KEY));
        Ok((text.map_or(Ok(Self::default()), |text| Self::parse(text))?, map))
    }

    pub(crate) async fn load(cluster: &Cluster) -> Result<Self> {
        cluster.once("pools", async { Ok(Self::read(cluster).await?.0) }).await
    }

    /// With the pool in place of what its members had. One with no settings is removed.
    fn with(mut self, pool: &Pool) -> Self {
        for other in &mut self.pools {
            if let (Members::Nodes(theirs), Members::Nodes(ours)) = (&mut other.members, &pool.members) {
                *theirs = &*theirs - ours;
            }
        }
        self.pools.retain(|other| other.members != pool.members && other.members != Members::Nodes(BTreeSet::new()));
        self.pools.extend((!pool.settings.is_empty()).then(|| pool.clone()));
        self.pools.sort_by(|one, other| one.members.cmp(&other.members));
        self
    }

    /// Those of each pool that has the node, one laid over the other.
    pub fn settings_of(&self, node: &Node) -> Result<Settings> {
        let (mut all, mut kubelet) = (Settings::default(), json!({}));
        for Pool { members, settings } in &self.pools {
            if members.has(node)? {
                json_patch::merge(&mut kubelet, &json!(settings.kubelet));
                all.registries.extend(settings.registries.clone());
                all.sysctls.extend(settings.sysctls.clone());
                all.modules.extend(settings.modules.clone());
            }
        }
        Ok(Settings { kubelet: kubelet.as_object().cloned().unwrap_or_default(), ..all })
    }

    /// Says whether that changes anything.
    pub(crate) async fn store(cluster: &Cluster, pool: &Pool, dry_run: bool) -> Result<bool> {
        let (api, options) = (cluster.within::<ConfigMap>(NAMESPACE), PostParams { dry_run, ..PostParams::default() });
        loop {
            let (before, mut map) = Self::read(cluster).await?;
            let after = before.clone().with(pool);
            if after == before {
                return Ok(false);
            }
            let mut document = json!(after);
            document["version"] = FORMAT_VERSION.into();
            map.data.get_or_insert_default().insert(KEY.into(), format!("{document:#}"));
            let answer = match map.metadata.name.replace(NAME.into()) {
                Some(_) => cluster.write(|| api.replace(NAME, &options, &map)).await?,
                None => cluster.write(|| api.create(&options, &map)).await?,
            };
            match answer {
                Ok(_) => return Ok(true),
                Err(status) if status.code == 409 => {}
                Err(status) => return Err(refusal("storing the pool's settings", &status)),
            }
        }
    }
}

/// What `config diff` and `config apply` are asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Configure {
    /// From a file. It is stored once its nodes have it. Without one, control planes follow kubeadm-config too.
    pub pool: Option<Pool>,
    pub cluster_kubelet_config: bool,
    pub kubelet_config_conflicts: Option<Side>,
    pub discard_manifest_edits: bool,
}

impl Configure {
    /// Also a warning, if another pool overrides some of the file on this node.
    pub async fn wanted(&self, cluster: &Cluster, node: &Node) -> Result<(Wanted, Option<String>)> {
        let pools = self.pool.iter().fold(Pools::load(cluster).await?, Pools::with);
        let settings = pools.settings_of(node)?;
        let overridden = self.pool.as_ref().and_then(|own| {
            let comparable = |settings: &Settings| json!(Settings { modules: Vec::new(), ..settings.clone() });
            let later =
                pools.pools.iter().filter(|other| other.members > own.members && other.members.has(node) == Ok(true));
            let later: Vec<_> = later.map(|other| other.members.to_string()).collect();
            (!later.is_empty() && !contains(&comparable(&settings), &comparable(&own.settings))).then(|| {
                format!("Some of the file's values are overridden by the settings for {}", later.join(" and "))
            })
        });
        let wanted = Wanted {
            settings,
            cluster_kubelet_config: self.cluster_kubelet_config,
            kubelet_config_conflicts: self.kubelet_config_conflicts,
            control_plane: self.pool.is_none(),
            discard_manifest_edits: self.discard_manifest_edits,
        };
        Ok((wanted, overridden))
    }

    /// Each node's drift, in the nodes' order. It changes nothing.
    pub async fn diff(
        &self,
        cluster: &Cluster,
        agents: &crate::Agents,
        nodes: &[Node],
    ) -> Vec<Result<nodeagent_proto::Drift>> {
        let cluster = cluster.remembering();
        let ask = async |node: &Node| {
            let (wanted, overridden) = self.wanted(&cluster, node).await?;
            let mut drift = agents.client_of(node)?.drift(&wanted).await?;
            drift.warnings.extend(overridden);
            Ok(drift)
        };
        crate::ask_each(nodes, ask).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrower_pool_wins_in_whatever_order_they_were_applied_and_an_empty_one_is_removed() {
        let pool = |members, settings: Value| Pool { members, settings: serde_json::from_value(settings).unwrap() };
        let named = |names: &[&str]| Members::Nodes(names.iter().map(|name| (*name).into()).collect());
        let node: Node =
            serde_json::from_value(json!({"metadata": {"name": "w1", "labels": {"pool": "gpu", "zone": "a"}}}))
                .unwrap();
        let pools = Pools::default()
            .with(&pool(named(&["w1", "w2"]), json!({"sysctls": {"a.b": "3"}})))
            .with(&pool(
                Members::selected_by("zone=a, pool == gpu"),
                json!({"sysctls": {"a.b": "2"}, "kubelet": {"m": {"x": 2}}}),
            ))
            .with(&pool(Members::selected_by("pool=web"), json!({"modules": ["web"]})))
            .with(&pool(Members::All, json!({"sysctls": {"a.b": "1"}, "kubelet": {"m": {"x": 1, "y": 1}}})));
        assert_eq!(
            json!(pools.settings_of(&node).unwrap()),
            json!({"sysctls": {"a.b": "3"}, "kubelet": {"m": {"x": 2, "y": 1}}})
        );
        let pools = pools
            .with(&pool(named(&["w1"]), json!({})))
            .with(&pool(Members::selected_by("pool=gpu,zone=a"), json!({})));
        assert_eq!((&*pools.settings_of(&node).unwrap().sysctls["a.b"], pools.pools.len()), ("1", 3));
    }
}
