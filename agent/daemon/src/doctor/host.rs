//! The machine under the kubelet: swap, kernel settings, disks and packages.

use nodeagent_host::{boot, files};
use nodeagent_proto::id;

use super::{Cure, Evidence, Found, error_if, network};

pub const DISKS: [&str; 2] = ["/var/lib/kubelet", "/var/lib/containerd"];

pub fn swap(evidence: &Evidence) -> Vec<Found> {
    let (now, later, mut found) = (boot::active_swap(&evidence.paths), boot::swap_at_boot(&evidence.paths), Vec::new());
    // It may be allowed in a drop-in, which is not read here.
    if evidence.has_kubelet_drop_ins()
        || evidence.setting("fail-swap-on", "failSwapOn").is_some_and(|fails| fails == "false")
    {
        return Vec::new();
    }
    const OR_ALLOW: &str = "or set failSwapOn: false for the kubelet";
    if !now.is_empty() {
        let seen = format!("swap is on ({}), and a kubelet refuses to start with it", now.join(", "));
        // Before a join, the cluster's settings may yet allow it.
        found.push(Found::new(
            id::SWAP_ON,
            error_if(evidence.is_joined()),
            seen,
            format!("run `swapoff -a`, {OR_ALLOW}"),
        ));
    }
    if !later.is_empty() {
        let seen = format!("the next boot turns swap on: {}", later.join(", "));
        found.push(Found::warning(id::SWAP_AT_BOOT, seen, format!("remove that, {OR_ALLOW}")));
    }
    found
}

/// `default` is the kernel's own.
fn must_be_on(
    evidence: &Evidence,
    key: &'static str,
    default: &str,
    [off_now, off_at_boot]: [&str; 2],
) -> Option<Found> {
    let (now, setting) = (boot::sysctl(&evidence.paths, key)?, boot::sysctl_at_boot(&evidence.paths, key));
    let (later, why) = setting
        .as_ref()
        .map_or((default, "as no file sets it".into()), |(value, file)| (value, format!("from {}", file.display())));
    let seen = format!("{key} is {now} now, and {later} after the next boot, {why}");
    let found = match (&*now, later) {
        ("0", _) => Found::error(off_now, seen, "set it to 1, now and in a file that applies last"),
        (_, "0") => Found::warning(off_at_boot, seen, "set it to 1 in a file that applies last"),
        _ => return None,
    };
    let cannot_override = later == "0" && setting.as_ref().is_some_and(|(_, file)| !boot::can_override(file));
    Some(found.cured_by((!cannot_override).then_some(Cure::EnableSysctl(key))))
}

pub fn kernel_settings(evidence: &Evidence) -> Vec<Found> {
    let (paths, ranges, mut found) = (&evidence.paths, evidence.pod_ranges(), Vec::new());
    let joins_over_ipv6 = evidence.server.as_ref().is_some_and(|url| url.contains('['));
    if (ranges.is_empty() && !joins_over_ipv6) || ranges.iter().any(|range| range.addr().is_ipv4()) {
        found.extend(must_be_on(evidence, boot::FORWARDING, "0", [id::FORWARDING_OFF, id::FORWARDING_OFF_AT_BOOT]));
    }
    if !network::uses_bridge(evidence) {
        return found;
    }
    const PERSIST: &str = "list br_netfilter in a file in /etc/modules-load.d";
    let ids = [id::BRIDGE_NETFILTER_OFF, id::BRIDGE_NETFILTER_OFF_AT_BOOT];
    if boot::sysctl(paths, boot::BRIDGE_NETFILTER).is_none() {
        let seen =
            "the CNI uses a bridge, but br_netfilter is not loaded, so pods cannot reach Services on their own node";
        found.push(Found::error(ids[0], seen, format!("run `modprobe br_netfilter`, and {PERSIST}")));
    } else if boot::module_is_lost_at_boot(paths, "br_netfilter") {
        found.push(Found::warning(ids[1], "br_netfilter is loaded, but no file loads it at boot", PERSIST));
    }
    found.extend(must_be_on(evidence, boot::BRIDGE_NETFILTER, "1", ids));
    found
}

/// The share of its disk below which the kubelet evicts pods.
pub fn eviction_percent(kubelet_config: &serde_json::Value) -> u64 {
    let threshold = kubelet_config["evictionHard"]["nodefs.available"].as_str();
    threshold.and_then(|text| text.strip_suffix('%')?.parse().ok()).unwrap_or(10).min(100)
}

pub fn disk(evidence: &Evidence) -> Vec<Found> {
    let evicts_at = eviction_percent(&evidence.kubelet_config);
    let look = |dir: &str| {
        let (total, free) = files::disk_space(&evidence.paths.join(dir)).ok()?;
        let is_full = free < (total / 100 * evicts_at).max(100 << 20);
        let seen = format!("the disk that holds {dir} has {} MiB free of {}", free >> 20, total >> 20);
        let seen = if evicts_at > 0 { format!("{seen}, and the kubelet evicts pods below {evicts_at}%") } else { seen };
        (is_full || free < total / 80 * evicts_at)
            .then(|| (total, Found::new(id::DISK_LOW, error_if(is_full), seen, "free space there")))
    };
    let mut found: Vec<_> = DISKS.into_iter().filter_map(look).collect();
    found.dedup_by_key(|(total, _)| *total);
    found.into_iter().map(|(_, found)| found).collect()
}

pub fn packages(evidence: &Evidence) -> Vec<Found> {
    let mut found = Vec::new();
    match &evidence.database {
        // Packages are meant to be half-installed while that goes on.
        Some(Ok(Some(holder))) => {
            return vec![Found::warning(
                id::DPKG_LOCKED,
                format!("{holder} holds the package manager's lock"),
                "let it finish; never delete the lock",
            )];
        }
        Some(Err(problem)) => found.extend(Found::of(problem).map(|found| found.cured_by([Cure::RepairPackages]))),
        _ => {}
    }
    let installed = evidence.packages.as_deref().unwrap_or_default();
    if let Some(broken) = installed.iter().find(|package| !package.intact) {
        let seen = format!(
            "{} {} is only partly installed, which only a new installation is sure to repair",
            broken.name, broken.version
        );
        found.push(Found::error(id::PACKAGE_BROKEN, seen, "install it again with `nodeagent packages pin VERSION`"));
    }
    let free: Vec<_> = installed.iter().filter(|package| !package.held).map(|package| &*package.name).collect();
    if !free.is_empty() {
        let seen = format!("a system upgrade could replace {}, which no hold protects", free.join(", "));
        found.push(
            Found::warning(id::HOLDS_MISSING, seen, "hold them with `apt-mark hold` or `dnf versionlock add`")
                .cured_by([Cure::Hold]),
        );
    }
    found
}

pub fn automatic_updates(evidence: &Evidence) -> Vec<Found> {
    let found = nodeagent_host::patches::automatic_updater(&evidence.paths).map(|(what, unit)| {
        let remedy = format!("run `systemctl disable --now {unit}`, and patch with `nodeagent os patch`");
        Found::warning(id::AUTOMATIC_UPDATES, format!("{what} by itself, with no drain"), remedy)
    });
    found.into_iter().collect()
}

pub fn skew(evidence: &Evidence) -> Vec<Found> {
    let Some((kubelet, cluster)) = evidence.package_version("kubelet").zip(evidence.cluster_version) else {
        return Vec::new();
    };
    let (how, remedy) = if kubelet.series() > cluster.series() {
        ("a newer minor than", "upgrade the control plane first, or pin an older version")
    } else if cluster.has_outrun(kubelet.series()) {
        (
            "over three minors behind",
            "bring it up with `nodeagent upgrade --strategy rejoin`, or before a join with `nodeagent packages pin`",
        )
    } else {
        return Vec::new();
    };
    vec![Found::error(
        id::VERSION_SKEW,
        format!("kubelet {kubelet} is {how} the apiserver, which runs {cluster}"),
        remedy,
    )]
}

pub fn load(evidence: &Evidence) -> Vec<Found> {
    let seen = |load: &String| format!("the node is slow to answer: {load}");
    let remedy = "give its pods CPU limits, or reserve some for the system with the kubelet's systemReserved";
    evidence.overload.iter().map(|load| Found::warning(id::NODE_OVERLOADED, seen(load), remedy)).collect()
}
