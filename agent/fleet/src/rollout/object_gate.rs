//! A check of one field of any object in the cluster, such as Ceph's health.

use std::{fmt, str::FromStr};

use jsonpath_rust::JsonPath;
use kube::{
    Api,
    api::DynamicObject,
    core::GroupVersion,
    discovery::{self, Scope},
};
use nodeagent_proto::{Code, Problem, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Cluster;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectCheck {
    pub api_version: String,
    pub kind: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub name: String,
    /// As in kubectl's `-o jsonpath`.
    pub path: String,
    pub equals: String,
}

/// `APIVERSION KIND [NAMESPACE/]NAME PATH=VALUE`.
impl FromStr for ObjectCheck {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let word = |text: &str| text.trim().split_once(char::is_whitespace).map(|(it, rest)| (it.into(), rest.into()));
        let parse = || {
            let (api_version, rest): (String, String) = word(text)?;
            let (kind, rest) = word(&rest)?;
            let (place, rest) = word(&rest)?;
            let (namespace, name) = place.split_once('/').map_or((None, &*place), |(at, name)| (Some(at.into()), name));
            let (path, equals) = rest.rsplit_once('=')?;
            Some(Self {
                api_version,
                kind,
                namespace,
                name: name.into(),
                path: path.trim().into(),
                equals: equals.trim().into(),
            })
        };
        let check = parse().ok_or_else(|| {
            Problem::invalid(
                format!("{text:?} is not APIVERSION KIND [NAMESPACE/]NAME PATH=VALUE"),
                "give it as \"ceph.rook.io/v1 CephCluster rook-ceph/main .status.ceph.health=HEALTH_OK\"",
            )
        })?;
        check.check().map(|()| check)
    }
}

impl fmt::Display for ObjectCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace.as_ref().map(|it| format!("{it}/")).unwrap_or_default();
        write!(f, "{} {namespace}{}", self.kind, self.name)
    }
}

impl ObjectCheck {
    fn values(&self, object: &Value) -> Result<Vec<String>> {
        let path = self.path.trim_matches(['{', '}']).trim_start_matches('$');
        let found = object.query(&format!("${path}")).ok().filter(|_| !path.is_empty()).ok_or_else(|| {
            Problem::invalid(format!("the gate's path {:?} is no JSONPath", self.path), "give it as .status.phase")
        })?;
        Ok(found.into_iter().map(|value| value.as_str().map_or(value.to_string(), Into::into)).collect())
    }

    /// What a check finds is stored and shown, so it never reads a Secret.
    pub(super) fn check(&self) -> Result<()> {
        if self.kind.eq_ignore_ascii_case("Secret") {
            return Err(Problem::invalid("a gate cannot read a Secret", "name an object that holds no secret"));
        }
        let is_name = |text: &String| !text.contains(['/', '?', '#', '%', ' ']) && !text.trim_matches('.').is_empty();
        if !self.namespace.iter().chain([&self.name]).all(is_name) {
            return Err(Problem::invalid(format!("the gate's {self} is no object's name"), "correct it"));
        }
        self.values(&Value::Null).map(drop)
    }

    async fn read(&self, cluster: &Cluster) -> Result<Value> {
        let invalid = |_| Problem::invalid(format!("{:?} is no apiVersion", self.api_version), "correct it");
        let group: GroupVersion = self.api_version.parse().map_err(invalid)?;
        let served = cluster.read("finding its kind", || discovery::pinned_group(&cluster.client, &group)).await?;
        let (resource, capabilities) = served
            .recommended_kind(&self.kind)
            .ok_or_else(|| Problem::new(Code::NotFound, format!("{} has no such kind", self.api_version)))?;
        let api: Api<DynamicObject> = match (capabilities.scope, &self.namespace) {
            (Scope::Cluster, _) => Api::all_with(cluster.client.clone(), &resource),
            (_, Some(namespace)) => Api::namespaced_with(cluster.client.clone(), namespace, &resource),
            (_, None) => return Err(Problem::invalid("its namespace is not named", "name it")),
        };
        Ok(json!(cluster.read("reading it", || api.get(&self.name)).await?))
    }

    /// Passes if the path finds something, and all of that is as wanted.
    pub(super) async fn ask(&self, cluster: &Cluster) -> Result<(), String> {
        let found = self.read(cluster).await.and_then(|object| self.values(&object));
        let found = found.map_err(|problem| format!("{self} cannot be read: {problem}"))?;
        match found.iter().find(|value| **value != self.equals) {
            _ if found.is_empty() => Err(format!("{self} has no {}", self.path)),
            Some(other) => Err(format!("{self} has {} = {other:.100}, not {}", self.path, self.equals)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_kubectls_and_a_secret_is_refused() {
        let object = json!({"status": {"ready": 3, "conditions": [{"type": "A", "status": "False"}, {"type": "Ready", "status": "True"}]}});
        let found = |test: &str| {
            let check: ObjectCheck = format!(" apps/v1  Deployment shop/web {test}").parse().unwrap();
            (check.values(&object).unwrap().join(" "), check.equals)
        };
        assert_eq!(found(".status.ready=3"), ("3".into(), "3".into()));
        assert_eq!(found(r#"{.status.conditions[?(@.type=="Ready")].status} = True"#), ("True".into(), "True".into()));
        assert_eq!(found(".status.conditions[*].status=True").0, "False True");
        assert_eq!(found(".status.gone=").0, "");
        for text in
            ["v1 Secret a/b .data.key=x", "v1 Pod a/b status[=1", "v1 Pod a/../b .a=1", "v1 Pod b", "v1 Pod a/b =1"]
        {
            assert!(text.parse::<ObjectCheck>().is_err(), "{text}");
        }
    }
}
