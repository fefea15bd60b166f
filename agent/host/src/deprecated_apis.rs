//! The deprecated APIs that each apiserver has been asked for. It remembers them from its start, and not who asked.

use std::{collections::BTreeSet, net::SocketAddr};

use futures::future::join_all;
use jiff::Timestamp;
use nodeagent_proto::Result;
use serde_json::Value;

use crate::{Host, control_plane::StaticPod, pattern};

#[derive(Debug, Default, PartialEq)]
pub struct Calls {
    pub since: Option<Timestamp>,
    /// The minor that removes each, and its `GROUP/VERSION RESOURCE`.
    pub apis: BTreeSet<((u32, u32), String)>,
}

impl Calls {
    fn parse(metrics: &str) -> Self {
        let label = pattern(r#"((?-u:\w)+)="([^"]*)""#);
        let api = |line: &str| {
            let labels = line.strip_prefix("apiserver_requested_deprecated_apis{")?;
            let value = |name| label.captures_iter(labels).find(|pair| &pair[1] == name).map(|pair| pair[2].to_owned());
            let release = value("removed_release")?;
            let (major, minor) = release.split_once('.')?;
            let name = format!("{}/{} {}", value("group")?, value("version")?, value("resource")?);
            Some(((major.parse().ok()?, minor.parse().ok()?), name.trim_start_matches('/').to_owned()))
        };
        let started =
            metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds ")?.parse::<f64>().ok());
        Self {
            since: started.and_then(|seconds| Timestamp::from_second(seconds as i64).ok()),
            apis: metrics.lines().filter_map(api).collect(),
        }
    }
}

fn addresses(slice: &Value) -> impl Iterator<Item = SocketAddr> {
    let port = slice["ports"][0]["port"].as_u64().and_then(|port| port.try_into().ok());
    let all = slice["endpoints"].as_array().into_iter().flatten();
    all.filter_map(move |it| Some(SocketAddr::new(it["addresses"][0].as_str()?.parse().ok()?, port?)))
}

/// Of every apiserver that the cluster lists as serving, or else of this node's. Each is asked directly.
pub async fn of_each_apiserver(host: &Host) -> Result<Vec<(SocketAddr, Result<Calls>)>> {
    let slice = "apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
    let own = StaticPod::read(&host.paths, "kube-apiserver")?.and_then(|pod| pod.address());
    let mut all: BTreeSet<_> = addresses(&host.apiserver.read_as_admin(slice).await?).collect();
    all.extend(own.filter(|_| all.is_empty()));
    let ask = async |address| (address, host.apiserver.metrics(address).await.map(|text| Calls::parse(&text)));
    Ok(join_all(all.into_iter().map(ask)).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_api_with_a_date_of_removal_counts_and_each_once() {
        let line = |group, release, part| {
            format!(
                "apiserver_requested_deprecated_apis{{group=\"{group}\",removed_release=\"{release}\",resource=\"things\",subresource=\"{part}\",version=\"v1beta1\"}} 1\n"
            )
        };
        let start = "# HELP process_start_time_seconds When\nprocess_start_time_seconds 1.79876161312e+09\n".to_owned();
        let calls =
            Calls::parse(&[line("a.io", "1.34", ""), line("a.io", "1.34", "status"), line("", "", ""), start].concat());
        assert_eq!(calls.apis, [((1, 34), "a.io/v1beta1 things".into())].into());
        assert_eq!(calls.since.unwrap().to_string(), "2027-01-01T00:00:13Z");
    }
}
