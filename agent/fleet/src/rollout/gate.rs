//! The operator's own checks between nodes. They are never stored in the cluster: a header may be a secret, and
//! whoever can write there must not get to run commands on the machine of whoever resumes.

use std::{process::Stdio, str::FromStr, time::Duration};

use nodeagent_proto::{Problem, Result, causes, redact};
use reqwest::{
    Response, Url,
    header::{HeaderName, HeaderValue},
};
use serde_json::Value;

use super::object_gate::ObjectCheck;
use crate::Cluster;

const REQUEST_LIMIT: Duration = Duration::from_secs(10);

/// `Name: value`, where `${NAME}` is taken from the environment, so that a file in git need hold no secret.
#[derive(Clone)]
pub struct Header(pub HeaderName, pub HeaderValue);

impl FromStr for Header {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || Problem::invalid("a header of the gate is not `Name: value`", "give it so");
        let (name, mut rest) = text.split_once(':').ok_or_else(malformed)?;
        let mut value = String::new();
        while let Some((before, (variable, after))) =
            rest.split_once("${").and_then(|(before, open)| Some((before, open.split_once('}')?)))
        {
            let unset =
                |_| Problem::invalid(format!("the header {name} needs ${{{variable}}}, which is not set"), "export it");
            value.extend([before, std::env::var(variable).map_err(unset)?.trim()]);
            rest = after;
        }
        let mut value = HeaderValue::from_str((value + rest).trim()).map_err(|_| malformed())?;
        value.set_sensitive(true);
        Ok(Self(name.trim().parse().map_err(|_| malformed())?, value))
    }
}

#[derive(Clone)]
#[non_exhaustive]
pub enum Check {
    /// With no `statuses`, any from 200 to 299 passes.
    Http {
        url: String,
        headers: Vec<Header>,
        statuses: Vec<u16>,
    },
    /// Run by `sh`, with the node in `NODEAGENT_NODE`.
    Command(String),
    /// Passes when the query finds something, as `error_ratio < 0.01` does while that holds.
    Prometheus {
        url: String,
        headers: Vec<Header>,
        query: String,
    },
    Object(ObjectCheck),
}

#[derive(Clone, Default)]
pub struct Gate(pub Vec<Check>);

/// Why a check did not pass. Only `why` may be stored.
pub struct Objection {
    pub why: String,
    pub output: String,
}

impl From<String> for Objection {
    fn from(why: String) -> Self {
        Self { why, output: String::new() }
    }
}

fn parse_url(text: &str) -> Result<Url> {
    let url = text.trim().parse::<Url>().ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| {
        Problem::invalid(format!("the gate's {text:?} is not a URL"), "begin it with http:// or https://")
    })
}

async fn get(url: Url, headers: &[Header]) -> Result<Response, String> {
    // A redirect often leads to a login page, which answers 200.
    let client = reqwest::Client::builder().timeout(REQUEST_LIMIT).redirect(reqwest::redirect::Policy::none());
    let client = if url.scheme() == "http" { client.tls_certs_only([]) } else { client };
    let request = client.build().map_err(|error| causes(&error))?.get(url);
    let request = headers.iter().fold(request, |request, Header(name, value)| request.header(name, value));
    request.send().await.map_err(|error| format!("gets no answer: {}", causes(&error.without_url())))
}

/// A comparison with `bool` finds something either way, and says no with a 0.
fn judge_samples(answer: &Value, query: &str) -> Result<(), String> {
    if answer["status"] != "success" {
        return Err(format!("fails: {}", answer["error"].as_str().unwrap_or("the answer is not Prometheus's")));
    }
    let (is_scalar, result) = (answer["data"]["resultType"] == "scalar", &answer["data"]["result"]);
    let samples = result.as_array().into_iter().flatten().map(|sample| &sample["value"][1]);
    let values: Vec<_> = if is_scalar { vec![&result[1]] } else { samples.collect() };
    let zero_is_no = is_scalar || query.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == "bool");
    match values.iter().find(|value| **value == "NaN" || (zero_is_no && **value == "0")) {
        _ if values.is_empty() => Err("finds nothing".into()),
        Some(value) => Err(format!("gives {value}")),
        None => Ok(()),
    }
}

async fn run(command: &str, node: &str) -> Result<(), Objection> {
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", command]).env("NODEAGENT_NODE", node).stdin(Stdio::null()).kill_on_drop(true);
    let ran = shell.output().await.map_err(|error| format!("cannot start: {error}"))?;
    let said = String::from_utf8_lossy(if ran.stderr.is_empty() { &ran.stdout } else { &ran.stderr });
    let output = said.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default().chars().take(200).collect();
    if ran.status.success() { Ok(()) } else { Err(Objection { why: format!("ends with {}", ran.status), output }) }
}

impl Check {
    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Http { .. } => "HTTP check",
            Self::Command(_) => "command",
            Self::Prometheus { .. } => "Prometheus query",
            Self::Object(_) => "object",
        }
    }

    /// For the preview. A check that could not work is refused.
    pub fn describe(&self) -> Result<String> {
        Ok(redact(&match self {
            Self::Http { url, statuses, .. } => {
                let expected: Vec<_> = statuses.iter().map(u16::to_string).collect();
                format!(
                    "{} answers {}",
                    parse_url(url)?,
                    if expected.is_empty() { "2xx".into() } else { expected.join(" or ") }
                )
            }
            Self::Command(text) | Self::Prometheus { query: text, .. } if text.trim().is_empty() => {
                return Err(Problem::invalid(
                    format!("the gate's {} is empty", self.kind()),
                    "give one, or leave the flag out",
                ));
            }
            Self::Command(command) => format!("`{command}` succeeds on this machine"),
            Self::Prometheus { url, query, .. } => format!("`{query}` holds at {}", parse_url(url)?),
            Self::Object(object) => {
                object.check().map(|()| format!("{object} has {} = {}", object.path, object.equals))?
            }
        }))
    }

    async fn ask(&self, cluster: &Cluster, node: &str) -> Result<(), Objection> {
        match self {
            Self::Object(object) => Ok(object.ask(cluster).await?),
            Self::Command(command) => run(command, node).await,
            Self::Http { url, headers, statuses } => {
                let status = get(parse_url(url).map_err(|problem| problem.detail)?, headers).await?.status();
                let passes =
                    if statuses.is_empty() { status.is_success() } else { statuses.contains(&status.as_u16()) };
                if passes { Ok(()) } else { Err(format!("answers {status}").into()) }
            }
            Self::Prometheus { url, headers, query } => {
                let mut url = parse_url(url).map_err(|problem| problem.detail)?;
                url.set_path(&format!(
                    "{}/api/v1/query",
                    url.path().trim_end_matches('/').trim_end_matches("/api/v1/query")
                ));
                url.query_pairs_mut().append_pair("query", query);
                let answer = get(url, headers).await?;
                let status = answer.status();
                Ok(judge_samples(
                    &answer.json().await.map_err(|_| format!("answers {status}, and not in JSON"))?,
                    query,
                )?)
            }
        }
    }
}

impl Gate {
    pub(super) fn kinds(&self) -> Vec<String> {
        self.0.iter().map(|check| check.kind().into()).collect()
    }

    /// Asks each check once.
    pub async fn ask(&self, cluster: &Cluster, node: &str) -> Result<(), Objection> {
        for check in &self.0 {
            check
                .ask(cluster, node)
                .await
                .map_err(|it| Objection { why: format!("the gate's {} {}", check.kind(), it.why), ..it })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_query_holds_when_it_finds_something_that_is_not_a_no() {
        let holds = |query, values: &[&str]| {
            let result: Vec<_> = values.iter().map(|value| json!({"value": [1, value]})).collect();
            judge_samples(&json!({"status": "success", "data": {"resultType": "vector", "result": result}}), query)
                .is_ok()
        };
        assert!(holds("errors < 0.01", &["0"]) && holds("up == bool 1", &["1", "1"]) && holds("is_bool < 1", &["0"]));
        assert!(!holds("errors < 0.01", &[]) && !holds("up == bool 1", &["1", "0"]) && !holds("a / b", &["NaN"]));
        assert!(
            judge_samples(&json!({"status": "success", "data": {"resultType": "scalar", "result": [1, "0"]}}), "0")
                .is_err()
        );
        assert!(judge_samples(&json!({"hello": "world"}), "up").is_err());
    }

    #[test]
    fn a_header_takes_variables_and_its_value_is_never_quoted_back() {
        let Header(name, value) = " X-Crate : is ${CARGO_PKG_NAME}, $5".parse().unwrap();
        assert_eq!((name.as_str(), value.as_bytes()), ("x-crate", &b"is nodeagent-fleet, $5"[..]));
        for text in ["Bearer hunter2", "A: hunter2 ${NO_SUCH_VARIABLE}", "A: hunter2\nB: 2"] {
            assert!(!text.parse::<Header>().err().unwrap().detail.contains("hunter2"));
        }
    }
}
