//! Windows itself.

use std::net::IpAddr;

use nodeagent_host::windows::{Facts, layout};
use nodeagent_proto::{Severity, id};

use super::{Cure, Evidence, Found, error_if};

const SERVER_2019: u32 = 17763;
/// Server 2019, 2022 and 2025.
const BUILDS: [u32; 3] = [SERVER_2019, 20348, 26100];
const FIRST_PATCH_WITH_OVERLAYS: u32 = 379;
/// What kubeadm takes for 2 GB: firmware keeps some.
const LEAST_MEMORY: u64 = 1700 << 20;

/// Facts that could not be read are named among the unchecked.
fn facts(evidence: &Evidence) -> Option<&Facts> {
    evidence.windows.as_ref().filter(|facts| facts.build > 0)
}

pub fn release(evidence: &Evidence) -> Vec<Found> {
    let Some(&Facts { is_server, build, patch, .. }) = facts(evidence) else { return Vec::new() };
    vec![if !is_server || !BUILDS.contains(&build) {
        let seen = format!("this is Windows {}build {build}", if is_server { "Server, " } else { "for desktops, " });
        // A later Server may well work.
        let severity = error_if(!is_server || BUILDS.iter().any(|known| build < *known));
        Found::new(id::WINDOWS_UNSUPPORTED, severity, seen, "use Windows Server 2019, 2022 or 2025")
    } else if build == SERVER_2019 && patch < FIRST_PATCH_WITH_OVERLAYS {
        let seen =
            format!("Server 2019 is at {build}.{patch}, and overlay networks need {build}.{FIRST_PATCH_WITH_OVERLAYS}");
        Found::error(id::WINDOWS_UNPATCHED, seen, "install KB4489899, or any later cumulative update")
    } else {
        return Vec::new();
    }]
}

pub fn machine(evidence: &Evidence) -> Vec<Found> {
    let Some(facts) = facts(evidence) else { return Vec::new() };
    let is_small = facts.cpus < 2 || facts.memory_bytes < LEAST_MEMORY;
    let found = [
        is_small.then(|| {
            let seen = format!("the machine has {} CPUs and {} MiB of memory", facts.cpus, facts.memory_bytes >> 20);
            Found::error(id::MACHINE_TOO_SMALL, seen, "give it at least 2 CPUs and 2 GB")
        }),
        (!facts.has_containers_feature).then(|| {
            let remedy = "run `Install-WindowsFeature Containers`, and reboot";
            Found::error(id::CONTAINERS_FEATURE_MISSING, "the Containers feature is not installed", remedy)
        }),
        (!facts.syncs_time).then(|| {
            let remedy = "start the service W32Time, and check it with `w32tm /query /status`";
            Found::warning(id::TIME_SYNC_OFF, "no service keeps the clock right", remedy)
        }),
        facts.pending_reboot.map(|who| {
            Found::new(
                id::REBOOT_PENDING,
                error_if(!evidence.is_joined()),
                format!("{who} is waiting for a reboot"),
                "reboot it",
            )
        }),
    ];
    found.into_iter().flatten().collect()
}

/// A join makes it.
pub fn pki_link(evidence: &Evidence) -> Vec<Found> {
    let paths = &evidence.paths;
    let found = || {
        let seen = format!("{} is not a link to {}", paths.show(&paths.pki_link()), paths.show(&paths.pki()));
        Found::warning(id::PKI_LINK_MISSING, seen, "make it; an older kubelet finds the cluster's CA there")
            .cured_by([Cure::LinkPki])
    };
    (evidence.is_joined() && !layout::has_pki_link(paths)).then(found).into_iter().collect()
}

pub fn adapter(evidence: &Evidence) -> Vec<Found> {
    let addresses = evidence.node.iter().filter_map(|node| node["status"]["addresses"].as_array()).flatten();
    let reported = addresses.filter(|found| found["type"] == "InternalIP").find_map(|found| found["address"].as_str());
    let given = evidence.setting("node-ip", "");
    let claimed = given.as_deref().or(reported).and_then(|list| list.split(',').next()?.parse::<IpAddr>().ok());
    let (Some(claimed), Some((source, right))) =
        (claimed.filter(|it| !it.is_unspecified()), evidence.adapter_to_cluster())
    else {
        return Vec::new();
    };
    let (severity, place) = match evidence.adapter_with(claimed) {
        Some(name) if name == right => return Vec::new(),
        // Some clusters keep their own traffic on a second adapter.
        Some(name) => (Severity::Warning, format!("is on the adapter {name:?}")),
        None => (error_if(given.is_some()), "is on no adapter".into()),
    };
    let seen = format!("the node's address {claimed} {place}, but the cluster is reached through {right:?}");
    vec![Found::new(id::ADAPTER_MISMATCH, severity, seen, format!("give the kubelet --node-ip={source}"))]
}

/// The upstream script writes the machine's name into the kubelet's command line.
pub fn fixed_name(evidence: &Evidence) -> Vec<Found> {
    let name = &evidence.node_name;
    let found = |fixed: String| {
        let seen = format!("the kubelet is set to call itself {fixed}, and not {name}");
        Found::error(
            id::NODE_NAME_FIXED,
            seen,
            r"use that name, or change --hostname-override in C:\k\StartKubelet.ps1",
        )
    };
    evidence
        .setting("hostname-override", "")
        .filter(|fixed| !fixed.eq_ignore_ascii_case(name))
        .map(found)
        .into_iter()
        .collect()
}
