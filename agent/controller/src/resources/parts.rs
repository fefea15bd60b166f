//! What a policy and a Rollout both say, and what that comes to for the engine.

use std::{collections::BTreeMap, str::FromStr};

use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::core::Selector;
use nodeagent_fleet::{
    drain,
    job::DisruptionOptions,
    rollout::{Amount, Canary, GroupLimit, ObjectCheck, Pace},
};
use nodeagent_proto::{Problem, Result};
use serde::{Deserialize, Serialize};

const VERIFY_SECONDS: u64 = 180;
const DRAIN_SECONDS: u64 = 600;

/// As Kubernetes writes one: `720h`, `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Duration(pub SignedDuration);

impl Duration {
    pub fn seconds(self) -> u64 {
        self.0.as_secs().unsigned_abs()
    }
}

impl TryFrom<String> for Duration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = SignedDuration::from_str(&text)
            .ok()
            .filter(|it| (0..=100_000).contains(&it.as_hours()) && !it.is_negative());
        parsed.map(Self).ok_or_else(|| format!("{text:?} is no duration such as 90s, 5m or 720h"))
    }
}

impl From<Duration> for String {
    fn from(duration: Duration) -> Self {
        // The CRDs limit the digits of each unit.
        let hours = (duration.seconds() / 3600).min(9999);
        let minutes = (duration.seconds() / 60 - hours * 60).min(9999);
        let parts = [(hours, 'h'), (minutes, 'm'), (duration.seconds() - hours * 3600 - minutes * 60, 's')];
        let shown = parts.into_iter().filter(|(count, unit)| *count > 0 || (*unit == 's' && duration.0.is_zero()));
        shown.map(|(count, unit)| format!("{count}{unit}")).collect()
    }
}

pub fn amount(given: &IntOrString) -> Result<Amount> {
    match given {
        IntOrString::Int(count) => count.to_string().parse(),
        IntOrString::String(text) => text.parse(),
    }
}

pub fn selector(given: &LabelSelector) -> Result<Selector> {
    Selector::try_from(given.clone()).map_err(|error| Problem::invalid(format!("a selector: {error}"), "correct it"))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PaceSpec {
    pub max_unavailable: Option<IntOrString>,
    pub max_per: Option<BTreeMap<String, IntOrString>>,
    pub max_failures: Option<usize>,
    /// 0 is none.
    pub canary: Option<IntOrString>,
    pub canary_wait: Option<Duration>,
    pub gate_timeout: Option<Duration>,
    pub lb_wait: Option<Duration>,
}

impl PaceSpec {
    /// What this leaves out is as in `base`.
    pub fn over(&self, base: &Self) -> Self {
        Self {
            max_unavailable: self.max_unavailable.clone().or(base.max_unavailable.clone()),
            max_per: self.max_per.clone().or(base.max_per.clone()),
            max_failures: self.max_failures.or(base.max_failures),
            canary: self.canary.clone().or(base.canary.clone()),
            canary_wait: self.canary_wait.or(base.canary_wait),
            gate_timeout: self.gate_timeout.or(base.gate_timeout),
            lb_wait: self.lb_wait.or(base.lb_wait),
        }
    }

    pub fn pace(&self) -> Result<Pace> {
        let (default, canary) = (Pace::default(), self.canary.as_ref().filter(|count| **count != IntOrString::Int(0)));
        let limit = |(label, most): (&String, _)| Ok(GroupLimit { label: label.clone(), most: amount(most)? });
        Ok(Pace {
            max_unavailable: self.max_unavailable.as_ref().map_or(Ok(default.max_unavailable), amount)?,
            max_per: self.max_per.iter().flatten().map(limit).collect::<Result<_>>()?,
            max_failures: self.max_failures.unwrap_or(0),
            canary: canary.map(amount).transpose()?.map(Canary::First),
            canary_seconds: self.canary_wait.map_or(0, Duration::seconds),
            gate_seconds: self.gate_timeout.map_or(default.gate_seconds, Duration::seconds),
            balancer_seconds: self.lb_wait.map(Duration::seconds),
            ..default
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GateSpec {
    Object(ObjectCheck),
    /// From the controller's own settings, since no URL or credential may come from a resource.
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DrainSpec {
    pub timeout: Option<Duration>,
    pub delete_empty_dir_data: bool,
    pub force: bool,
    pub skip_wait_for_delete: Option<Duration>,
    pub verify_timeout: Option<Duration>,
}

impl DrainSpec {
    pub fn options(&self) -> DisruptionOptions {
        let drain = drain::Options {
            force: self.force,
            delete_emptydir_data: self.delete_empty_dir_data,
            // To the engine 0 is no limit, and a drain that never ends would hold up all else.
            timeout_seconds: self.timeout.map_or(DRAIN_SECONDS, Duration::seconds).max(1),
            skip_wait_for_delete_seconds: self.skip_wait_for_delete.map_or(0, Duration::seconds),
            ..drain::Options::default()
        };
        DisruptionOptions {
            drain,
            verify_seconds: self.verify_timeout.map_or(VERIFY_SECONDS, Duration::seconds),
            no_probe: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Containerd {
    pub version: nodeagent_proto::VersionRequest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Updates {
    #[default]
    Security,
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OsReboot {
    #[default]
    IfRequired,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Os {
    pub updates: Updates,
    pub reboot: OsReboot,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_written_as_the_crds_accept_it() {
        for (given, written) in
            [("48h", "48h"), ("90s", "1m30s"), ("0s", "0s"), ("9999h9999m99999s", "9999h9999m99999s")]
        {
            assert_eq!(String::from(Duration::try_from(given.to_owned()).unwrap()), written);
        }
    }
}
