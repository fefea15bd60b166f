//! A node's typed settings, and how far it is from them.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Problem, Result, Side, text::pattern};

/// They hold no secret: plans, records and the cluster keep them in the clear.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Fields of KubeletConfiguration.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub kubelet: Map<String, Value>,
    /// By the registry's name in an image, or `_default` for any other.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub registries: BTreeMap<String, Registry>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sysctls: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modules: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    /// URLs, tried in order before the registry itself.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mirrors: Vec<String>,
    /// In PEM. It is trusted for the registry and its mirrors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
}

/// Running containers were made under these, and only a boot is sure to make all anew.
pub const REBOOTING_KUBELET_SETTINGS: [&str; 3] = ["cgroupDriver", "cgroupRoot", "cgroupsPerQOS"];

/// The kubelet sets the first six at each start, and pods need the rest.
const FIXED_SYSCTLS: [(&str, &str); 9] = [
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.keys.root_maxbytes", "25000000"),
    ("net.ipv4.ip_forward", "1"),
    ("net.ipv4.conf.all.forwarding", "1"),
    ("net.bridge.bridge-nf-call-iptables", "1"),
];

fn require(holds: bool, detail: impl FnOnce() -> String, remedy: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Problem::invalid(detail(), remedy))
}

/// The kubelet reads all of these as "not set".
fn has_gap(value: &Value) -> bool {
    let is_unset = value.is_null() || *value == "" || *value == "0s";
    is_unset || value.as_object().is_some_and(|inner| inner.is_empty() || inner.values().any(has_gap))
}

impl Registry {
    fn check(&self, name: &str) -> Result<()> {
        const HOST: &str = r"[A-Za-z0-9]([-A-Za-z0-9.]{0,200}[A-Za-z0-9])?";
        static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"^(_default|{HOST}(:\d{{1,5}})?)$")));
        static MIRROR: LazyLock<Regex> = LazyLock::new(|| {
            pattern(&format!(r"^https?://({HOST}|\[[0-9A-Fa-f:]+\])(:\d{{1,5}})?(/[-A-Za-z0-9._/]*)?$"))
        });
        let remedy = "give it as images name it, such as docker.io; _default stands for any other";
        require(NAME.is_match(name), || format!("{name:?} is no registry's name"), remedy)?;
        require(
            *self != Self::default(),
            || format!("the registry {name} has no settings"),
            "give it `mirrors` or a `ca`",
        )?;
        require(
            self.mirrors.iter().all(|url| MIRROR.is_match(url)),
            || format!("a mirror of {name} is not a plain URL"),
            "give it as https://HOST[:PORT][/PATH], with no login",
        )?;
        require(
            self.ca
                .as_ref()
                .is_none_or(|pem| pem.contains("-----BEGIN CERTIFICATE-----") && !pem.contains("PRIVATE KEY")),
            || format!("the ca of {name} is no certificate, or has a key with it"),
            "give the CA's certificate alone, in PEM",
        )
    }
}

impl Settings {
    /// Room for a few CAs. A job's mark on its Node holds them.
    pub const LIMIT_BYTES: usize = 32 << 10;

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// All that can be told without a node.
    pub fn check(&self) -> Result<()> {
        static SYSCTL: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[a-z]+(\.[-A-Za-z0-9_]+(/[-A-Za-z0-9_]+)*)+$"));
        static VALUE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[!-~]([ \t!-~]{0,254}[!-\[\]-~])?$"));
        static MODULE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[A-Za-z0-9][-A-Za-z0-9_]{0,54}$"));
        require(
            serde_json::json!(self).to_string().len() <= Self::LIMIT_BYTES,
            || format!("the settings are over the limit of {} KiB", Self::LIMIT_BYTES >> 10),
            "give each registry only its own CA",
        )?;
        for (key, value) in &self.kubelet {
            let is_allowed = !["staticPodURLHeader", "containerRuntimeEndpoint"].contains(&&**key);
            require(is_allowed, || format!("kubelet.{key} is a secret, or each node's own"), "take it out")?;
            let is_set = !has_gap(value) || (*value == "" && ["resolvConf", "staticPodPath"].contains(&&**key));
            require(
                is_set,
                || format!("kubelet.{key} is empty or 0s, which sets nothing"),
                "give it one, or take it out",
            )?;
        }
        self.registries.iter().try_for_each(|(name, registry)| registry.check(name))?;
        for (key, value) in &self.sysctls {
            require(SYSCTL.is_match(key), || format!("{key:?} is no sysctl's name"), "give it as net.core.somaxconn")?;
            let is_line = VALUE.is_match(value) && value != "\\";
            require(
                is_line,
                || format!("sysctls.{key} is empty, or not one plain line"),
                "give it as sysctl prints it",
            )?;
            if let Some((_, needed)) = FIXED_SYSCTLS.iter().find(|(fixed, _)| fixed == key) {
                require(value == needed, || format!("Kubernetes needs {key} to be {needed}"), "take it out")?;
            }
        }
        self.modules.iter().try_for_each(|name| {
            require(
                MODULE.is_match(name),
                || format!("{name:?} is no module's name"),
                "give its name alone, such as ip_vs",
            )
        })
    }
}

/// What a node is to be brought to, besides the cluster's kubelet configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wanted {
    /// All of them: one that was applied before and is missing here is removed.
    pub settings: Settings,
    /// Drop the kubelet settings that were made on the node.
    pub cluster_kubelet_config: bool,
    /// Who wins where node and cluster have both changed a kubelet setting.
    pub kubelet_config_conflicts: Option<Side>,
    /// On a control plane, follow kube-system/kubeadm-config too.
    pub control_plane: bool,
    /// There, drop the flags that are neither kubeadm's nor that configuration's.
    pub discard_manifest_edits: bool,
}

/// What a change needs in order to take effect, in rising order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Disruption {
    #[default]
    None,
    Restart,
    Drain,
    Reboot,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    /// Such as `kubelet.maxPods` or `sysctls.vm.swappiness`.
    pub setting: String,
    /// These two are for people, and leave out what may be secret.
    pub from: String,
    pub to: String,
    pub needs: Disruption,
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let needs = if self.needs == Disruption::None { "no disruption".into() } else { format!("a {}", self.needs) };
        write!(f, "{}: {} -> {} ({needs})", self.setting, self.from, self.to)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Drift {
    /// What applying would change.
    pub differences: Vec<Difference>,
    /// Settings that were made on the node, and stay.
    pub local: Vec<String>,
    pub restarts_kubelet: bool,
    pub warnings: Vec<String>,
    pub blockers: Vec<Problem>,
}

impl Drift {
    pub fn needs(&self) -> Disruption {
        self.differences.iter().map(|difference| difference.needs).max().unwrap_or_default()
    }

    pub fn is_none(&self) -> bool {
        self.differences.is_empty() && self.blockers.is_empty()
    }
}

/// Asks which of the settings that were applied under a restore point are not in effect.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadBack {
    pub restore_point: String,
    /// What the kubelet's `/configz` has under `kubeletconfig`. Without it, the kubelet's settings are not compared.
    #[serde(default)]
    pub running_kubelet: Option<Map<String, Value>>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_could_escape_its_file_or_break_a_node_is_refused_by_name() {
        let verdict = |settings: Value| serde_json::from_value::<Settings>(settings).unwrap().check();
        let good = json!({
            "sysctls": {"net.ipv4.conf.eth0/100.rp_filter": "2", "net.ipv4.tcp_rmem": "4096\t87380 6291456"},
            "registries": {"r.example:5000": {"mirrors": ["http://[2001:db8::1]:5000/v2/hub"]}},
            "modules": ["nvme-tcp"],
        });
        assert_eq!(verdict(good), Ok(()));
        for (bad, named) in [
            (json!({"sysctls": {"net.//.//.etc": "1"}}), "no sysctl's name"),
            (json!({"sysctls": {"vm.swappiness": "1\nkernel.x = 2"}}), "vm.swappiness"),
            (json!({"sysctls": {"net.ipv4.ip_forward": "0"}}), "to be 1"),
            (json!({"modules": ["-r"]}), "no module's name"),
            (json!({"registries": {"../x": {"mirrors": ["https://a"]}}}), "no registry's name"),
            (json!({"registries": {"a": {"mirrors": ["https://user:hunter2@a"]}}}), "not a plain URL"),
            (json!({"kubelet": {"evictionHard": {"a": null}}}), "kubelet.evictionHard"),
        ] {
            let problem = verdict(bad).unwrap_err();
            assert!(problem.detail.contains(named) && !problem.detail.contains("hunter2"), "{problem}");
        }
    }
}
