//! The controller's own settings. Every URL and credential is here, and none in a resource.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use nodeagent_fleet::{
    etcd::shelf::Shelf,
    rollout::{Check, Gate, HttpHeader},
};
use nodeagent_proto::{Problem, Result};
use serde::Deserialize;

use crate::resources::{Duration, GateSpec};

pub const SECRET: &str = "nodeagent-settings";
pub const KEY: &str = "settings.yaml";
pub const LIMIT_BYTES: u64 = 256 << 10;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Endpoint {
    pub url: String,
    headers: BTreeMap<String, String>,
    /// Of a gate: a Prometheus query to ask there.
    query: Option<String>,
    /// Of a gate: by default any 2xx.
    statuses: Vec<u16>,
}

impl Endpoint {
    /// `${NAME}` is from the controller's environment.
    pub fn headers(&self) -> Result<Vec<HttpHeader>> {
        self.headers.iter().map(|(name, value)| format!("{name}: {value}").parse()).collect()
    }

    fn check(&self, headers: Vec<HttpHeader>) -> Check {
        match self.query.clone() {
            Some(query) => Check::Prometheus { url: self.url.clone(), headers, query },
            None => Check::Http { url: self.url.clone(), headers, statuses: self.statuses.clone() },
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    backups: String,
    pub(crate) webhook: Option<Endpoint>,
    gates: BTreeMap<String, Endpoint>,
    pub(crate) check_every: Duration,
    pub(crate) updates_every: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            backups: "nodes://".into(),
            webhook: None,
            gates: BTreeMap::new(),
            check_every: Duration(SignedDuration::from_mins(1)),
            updates_every: Duration(SignedDuration::from_hours(1)),
        }
    }
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        use serde_saphyr::{MessageFormatter, UserMessageFormatter};
        let invalid = |detail: String| Problem::invalid(format!("the controller's settings: {detail}"), "correct them");
        // Without the parser's excerpt, which may hold a secret.
        let settings: Option<Self> = serde_saphyr::from_str(text).map_err(|error| {
            let place = error.location().map(|at| format!("line {}: ", at.line())).unwrap_or_default();
            invalid(format!("{place}{}", UserMessageFormatter.format_message(error.without_snippet())))
        })?;
        let settings = settings.unwrap_or_default();
        if matches!(settings.shelf()?, Shelf::Folder(_)) {
            return Err(invalid(
                "backups must be nodes:// or s3://BUCKET/PREFIX, since a pod's files go with it".into(),
            ));
        }
        let gates = settings.gates.iter().map(|(name, endpoint)| (format!("gates.{name}"), endpoint));
        for (name, endpoint) in gates.chain(settings.webhook.iter().map(|endpoint| ("webhook".into(), endpoint))) {
            let unusable = |_| invalid(format!("{name} needs a url with http:// or https://, and no empty query"));
            endpoint.check(Vec::new()).describe().map_err(unusable)?;
        }
        if settings.check_every.seconds() < 5 || settings.updates_every.seconds() < 5 {
            return Err(invalid("checkEvery and updatesEvery are at least 5s".into()));
        }
        Ok(settings)
    }

    pub(crate) fn shelf(&self) -> Result<Shelf> {
        self.backups.parse()
    }

    pub(crate) fn gate(&self, gates: &[GateSpec]) -> Result<Gate> {
        let check = |gate: &GateSpec| match gate {
            GateSpec::Object(object) => Ok(Check::Object(object.clone())),
            GateSpec::Named(name) => {
                let endpoint = self.gates.get(name).ok_or_else(|| {
                    let detail = format!("the controller's settings have no gate {name}");
                    Problem::blocked(detail, "add it with `nodeagent controller install --settings FILE`")
                })?;
                Ok(endpoint.check(endpoint.headers()?))
            }
        };
        gates.iter().map(check).collect::<Result<_>>().map(Gate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_file_is_the_defaults_and_no_refusal_quotes_a_secret() {
        for text in ["", "# none\n", "---\n", "{}"] {
            assert_eq!(Settings::parse(text).unwrap().backups, "nodes://", "{text:?}");
        }
        for (text, why) in [
            ("webhok: {url: 'https://a/hunter2'}", "webhok"),
            ("webhook: {url: a/hunter2}", "webhook needs a url"),
            ("gates: {shop: {url: 'https://a/hunter2', query: ''}}", "gates.shop"),
            ("backups: /var/backups", "nodes://"),
            ("checkEvery: 1s", "at least"),
            ("checkEvery: 5", "no duration"),
        ] {
            let detail = Settings::parse(text).err().unwrap().detail;
            assert!(detail.contains(why) && !detail.contains("hunter2"), "{detail}");
        }
    }
}
