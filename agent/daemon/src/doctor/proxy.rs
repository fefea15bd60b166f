//! Proxy variables that capture the cluster's own traffic.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use nodeagent_proto::id;

use super::{Evidence, Found, error_if};

/// As Go reads it: the upper-case name first, and an empty value is none.
fn variable<'a>(environment: &'a BTreeMap<String, String>, name: &str) -> Option<&'a str> {
    [name.to_owned(), name.to_lowercase()]
        .iter()
        .find_map(|name| environment.get(name).filter(|value| !value.is_empty()))
        .map(|value| &**value)
}

fn split_port(address: &str) -> (&str, Option<&str>) {
    let has_port = |(host, _): &(&str, &str)| !host.contains(':') || host.ends_with(']');
    let (host, port) =
        address.rsplit_once(':').filter(has_port).map_or((address, None), |(host, port)| (host, Some(port)));
    (host.trim_matches(['[', ']']), port)
}

/// By Go's rules, which Kubernetes and containerd follow.
fn is_exempt(no_proxy: &str, address: &str) -> bool {
    let address = address.to_lowercase();
    let (host, port) = split_port(&address);
    let ip = host.parse::<IpAddr>().ok();
    let covers = |entry: &str| {
        if let Ok(range) = entry.parse::<IpNet>() {
            return ip.is_some_and(|ip| range.contains(&ip));
        }
        let (name, only_port) = split_port(entry);
        let name = name.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(name);
        let is_named = match ip {
            Some(ip) => name.parse() == Ok(ip),
            None => !name.is_empty() && (host == name || host.ends_with(&format!(".{}", name.trim_start_matches('.')))),
        };
        entry == "*" || (is_named && (only_port.is_none() || only_port == port))
    };
    host == "localhost"
        || ip.is_some_and(|ip| ip.is_loopback())
        || no_proxy.to_lowercase().split(',').map(str::trim).any(covers)
}

pub fn intercepted(evidence: &Evidence) -> Vec<Found> {
    let Some(server) = evidence.server.as_ref().map(|url| url.trim_start_matches("https://").trim_end_matches('/'))
    else {
        return Vec::new();
    };
    let mut targets = vec![("the apiserver", server.to_owned())];
    targets.extend(evidence.pod_ranges().iter().map(|range| ("pods", range.network().to_string())));
    // The node knows only one address of the Service range.
    targets.extend(evidence.kubelet_config["clusterDNS"][0].as_str().map(|address| ("Services", address.to_owned())));
    let look = |(whose, environment): &(&str, BTreeMap<String, String>)| {
        let (proxy, no_proxy) =
            (variable(environment, "HTTPS_PROXY")?, variable(environment, "NO_PROXY").unwrap_or_default());
        // Only the node's own services ever call pods or Services.
        let targets = &targets[..if ["the kubelet", "containerd"].contains(whose) { targets.len() } else { 1 }];
        let captured: Vec<_> = targets.iter().filter(|(_, address)| !is_exempt(no_proxy, address)).collect();
        let is_fatal =
            captured.first()?.1 == server && ["the kubelet", "your shell"].contains(whose) && !evidence.is_ready();
        let list: Vec<_> = captured.iter().map(|(what, address)| format!("{what} ({address})")).collect();
        let proxy = proxy.rsplit_once('@').map_or(proxy.to_owned(), |(_, host)| format!("[redacted]@{host}"));
        let seen = format!("HTTPS_PROXY of {whose} sends calls to {} through {proxy}", list.join(" and "));
        Some(Found::new(
            id::PROXY_INTERCEPTS,
            error_if(is_fatal),
            seen,
            format!("add those addresses, or their ranges, to NO_PROXY of {whose}"),
        ))
    };
    evidence.environments.iter().filter_map(look).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn exemptions_follow_gos_rules() {
        for (no_proxy, address, exempt) in [
            ("a, 10.77.0.0/24", "10.77.0.10:6443", true),
            ("10.77.0.1,10.77.*,.0.10", "10.77.0.10:6443", false),
            ("10.77.0.10:443", "10.77.0.10:6443", false),
            ("[2001:db8::1]:6443", "[2001:DB8::1]:6443", true),
            ("Example.com", "api.example.com:6443", true),
            ("example.com", "badexample.com:6443", false),
            ("*.example.com", "example.com:6443", false),
            ("*", "anything:1", true),
            ("", "127.0.0.1:6443", true),
            (",", "api:6443", false),
        ] {
            assert_eq!(is_exempt(no_proxy, address), exempt, "{no_proxy:?} for {address}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_address_or_its_range_exempts_it_wherever_it_stands(ip: IpAddr, prefix in 0..32u8, others in "\\PC{0,20}") {
            let address = std::net::SocketAddr::new(ip, 6443).to_string();
            for entry in [ip.to_string(), address.clone(), IpNet::new(ip, prefix)?.to_string()] {
                let list = format!("{others}, {entry} ,{others}");
                prop_assert!(is_exempt(&list, &address));
            }
        }
    }
}
