//! Doctor on fixtures, for what the lab cannot have: swap, modules, a wrong clock.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use nodeagent_daemon::{Agent, diagnose};
use nodeagent_host::files;
use nodeagent_proto::{DoctorRequest, Finding, Intent, OperationRequest, Severity, Strategy, Upgrade, id};
use nodeagent_tests::simulated::{SimulatedCluster, SimulatedMachine};
use serde_json::json;

const FORWARDING: &str = "proc/sys/net/ipv4/ip_forward";
const BRIDGE: &str = "proc/sys/net/bridge/bridge-nf-call-iptables";
const CNI: &str = "etc/cni/net.d/10-pods.conflist";
const SWAPS: &str = "Filename Type Size Used Priority\n/swap.img file 1 0 -2\n";

pub fn equip(machine: &SimulatedMachine, cluster: &SimulatedCluster) {
    cluster.apply("nodes", json!({"metadata": {"name": machine.name}, "spec": {"podCIDRs": ["10.244.1.0/24"]}}));
    machine.write(CNI, r#"{"name": "pods", "plugins": [{"type": "bridge"}]}"#);
    machine.write("etc/sysctl.d/k8s.conf", "net.ipv4.ip_forward = 1");
    [FORWARDING, BRIDGE, "opt/cni/bin/bridge", "opt/cni/bin/calico"].iter().for_each(|file| machine.write(file, "1\n"));
}

/// Gives a worker every fault that has a safe remedy; those of the runtime hide the network's.
pub fn sicken(machine: &SimulatedMachine, cluster: &SimulatedCluster, in_runtime: bool) {
    equip(machine, cluster);
    let mut parts = machine.parts();
    if in_runtime {
        machine.write("etc/containerd/config.toml", "disabled_plugins = ['cri']");
        machine.write(FORWARDING, "0");
        (parts.cri_is_off, parts.dpkg_was_interrupted, parts.packages[0].held) = (true, true, false);
    } else {
        machine.write("etc/cni/net.d/05-old.conf", r#"{"type": "cilium-cni"}"#);
        machine.write("var/lib/cni/networks/pods/10.244.1.7", "dead");
        parts.links = ["cni0".into(), "cilium_vxlan".into()].into();
        parts.backends = ["iptables-legacy".into(), "iptables-nft".into()].into();
    }
}

pub fn healthy() -> Arc<SimulatedMachine> {
    let cluster = SimulatedCluster::new();
    let machine = SimulatedMachine::worker("w1", "1.32.3", &cluster);
    equip(&machine, &cluster);
    machine
}

async fn findings(machine: &Arc<SimulatedMachine>) -> Vec<Finding> {
    let mut found = diagnose(&machine.host(), &DoctorRequest::default(), None).await.findings;
    // The temporary directory's disk is not the test's to choose.
    found.retain(|finding| finding.id != id::DISK_LOW);
    found
}

/// `expected` is the only finding's id and some of its evidence; nothing, if it is empty.
pub async fn assert_finds(machine: &Arc<SimulatedMachine>, expected: &str) {
    let found: Vec<_> =
        findings(machine).await.iter().map(|finding| format!("{}: {}", finding.id, finding.evidence)).collect();
    match expected.split_once(": ") {
        Some((id, words)) => assert!(
            found.len() == 1 && found[0].starts_with(&format!("{id}: ")) && found[0].contains(words),
            "{expected}: {found:?}"
        ),
        None => assert_eq!(found, [""; 0]),
    }
}

#[tokio::test]
async fn files_give_their_finding_and_no_other() {
    let (off, module) = ("\u{feff}net/ipv4/ip_forward=0\r\n", ("proc/modules", "br_netfilter 32768 0 - Live 0x0"));
    for (files, expected) in [
        (&[][..], ""),
        (&[("proc/swaps", SWAPS)], "swap-on: /swap.img"),
        (&[("proc/swaps", SWAPS), ("var/lib/kubelet/config.yaml", "failSwapOn: false")], ""),
        (
            &[("etc/fstab", "#/old none swap sw\r\n/b none swap noauto\r\nUUID=1\tnone\tswap\tsw 0 0\r\n")],
            "swap-at-boot: on: UUID=1 in /etc/fstab",
        ),
        (&[("etc/systemd/system/swap.target.wants/a.swap", "")], "swap-at-boot: the unit a.swap"),
        (&[("usr/lib/systemd/zram-generator.conf", "[zram0]")], "swap-at-boot: zram"),
        (&[("usr/lib/systemd/zram-generator.conf", "[zram0]"), ("etc/systemd/zram-generator.conf", "")], ""),
        (&[(FORWARDING, "0")], "forwarding-off: is 0 now, and 1 after the next boot"),
        (&[("usr/lib/sysctl.d/zoo.conf", off)], "forwarding-off-at-boot: from /usr/lib/sysctl.d/zoo.conf"),
        (&[("usr/lib/sysctl.d/zoo.conf", off), ("etc/sysctl.d/zoo.conf", "")], ""),
        (&[("etc/sysctl.d/10-early.conf", off), ("etc/sysctl.d/zoo.conf.bak", off)], ""),
        (&[("etc/sysctl.conf", off)], ""),
        (&[("etc/sysctl.d/zoo.conf", "net.ipv4.conf.*.forwarding = 0")], "forwarding-off-at-boot: zoo.conf"),
        (&[module, ("etc/modules", "br_netfilter")], "bridge-netfilter-off-at-boot: no file loads it"),
        (&[(BRIDGE, "0")], "bridge-netfilter-off: is 0 now"),
        (&[module], "bridge-netfilter-off-at-boot: no file loads it"),
        (&[module, ("etc/modules-load.d/k8s.conf", "overlay\r\nbr_netfilter\r\n")], ""),
        (&[(BRIDGE, "0"), (CNI, r#"{"type": "bridge-less"}"#), ("opt/cni/bin/bridge-less", "")], ""),
        (
            &[(CNI, r#"{"type": "bridge", "ipam": {"type": "dhcp"}}"#)],
            "cni-plugin-missing: \"dhcp\", which is not in /opt/cni/bin",
        ),
        (
            &[("etc/cni/net.d/05-calico.conf", r#"{"type": "calico"}"#)],
            "cni-stale-config: belongs to Calico, which has no pod",
        ),
        (&[("etc/cni/net.d/05-cut.conf", "{")], "cni-stale-config: wins over 10-pods.conflist"),
        (&[("etc/cni/net.d/99-loses.conf", "{")], ""),
        (&[("etc/cni/net.d/87-podman.conf", "{")], ""),
        (&[("etc/cni/net.d/01-podman.conf", "{")], "cni-stale-config: another container engine"),
        (
            &[
                ("var/lib/cni/networks/pods/10.244.1.2", "1\r\neth0"),
                ("var/lib/cni/networks/pods/10.244.1.3", &"a".repeat(64)),
            ],
            "",
        ),
    ] {
        let machine = healthy();
        files.iter().for_each(|(file, text)| machine.write(file, text));
        assert_finds(&machine, expected).await;
    }
    let machine = healthy();
    files::remove(&machine.paths.join(BRIDGE)).unwrap();
    assert_finds(&machine, "bridge-netfilter-off: br_netfilter is not loaded").await;

    // Any disk that holds a file is below this threshold.
    machine.write("var/lib/kubelet/config.yaml", "evictionHard: {nodefs.available: 100%}");
    let found = diagnose(&machine.host(), &DoctorRequest::default(), None).await.findings;
    assert!(found.iter().any(|finding| finding.id == id::DISK_LOW && finding.evidence.ends_with("below 100%")));
}

#[tokio::test]
async fn the_clock_the_runtime_and_versions_are_compared() {
    for (minutes, expected) in [(0, ""), (-90, "clock-skew: behind"), (2, "clock-skew: ahead of")] {
        let machine = healthy();
        machine.parts().clock_ahead = SignedDuration::from_mins(minutes);
        assert_finds(&machine, expected).await;
    }
    for (driver, expected) in [("systemd", ""), ("cgroupfs", "cgroup-driver-mismatch: uses cgroupfs")] {
        let machine = healthy();
        machine.parts().cgroup_driver = Some(driver.into());
        assert_finds(&machine, expected).await;
    }
    for (version, expected) in
        [("1.29.0", ""), ("1.28.9", "version-skew: three minors behind"), ("1.33.0", "version-skew: newer minor")]
    {
        let machine = healthy();
        machine.parts().packages[1].version = version.into();
        assert_finds(&machine, expected).await;
    }
    for (minutes, expected) in [(9, ""), (0, "image-pull-failing: pod default/app: ErrImagePull: denied")] {
        let (machine, at) = (healthy(), Timestamp::now() - SignedDuration::from_mins(minutes));
        let words = r#""Error syncing pod, skipping" err="failed with ErrImagePull: \"denied\"" pod="default/app""#;
        machine.parts().log = vec![format!("{} w1 kubelet[1]: {words}", at.strftime("%FT%T+0000"))];
        assert_finds(&machine, expected).await;
    }
}

#[tokio::test]
async fn an_error_blocks_an_upgrade_unless_it_is_ignored_by_its_id() {
    let machine = healthy();
    machine.write("proc/swaps", SWAPS);
    assert_eq!(findings(&machine).await[0].severity, Severity::Error);
    let upgrade = Upgrade {
        version: "1.32.2".parse().unwrap(),
        restore_point: "p".into(),
        no_rollback: false,
        cluster_kubelet_config: false,
    };
    let request =
        OperationRequest::from(Intent::PrepareUpgrade { upgrade, strategy: Strategy::InPlace, discovery: None });
    let agent = Agent::start(machine.host(), Default::default());
    for (ignored, blockers) in
        [(vec![], vec![Some(id::SWAP_ON)]), (vec![id::SWAP_ON], vec![]), (vec![id::SWAP_ON, "typo"], vec![None])]
    {
        let ignore_findings = ignored.iter().map(ToString::to_string).collect();
        let plan = agent.plan(&OperationRequest { ignore_findings, ..request.clone() }).await.unwrap();
        assert_eq!(plan.blockers.iter().map(|blocker| blocker.finding.as_deref()).collect::<Vec<_>>(), blockers);
    }
}

#[tokio::test]
async fn what_may_be_in_use_is_not_offered_for_fixing() {
    // It serves pods, but with its kubeconfig somewhere else.
    let machine = healthy();
    files::remove(&machine.paths.kubeconfig()).unwrap();
    machine.parts().links.insert("cni0".into());
    let found: Vec<_> = findings(&machine).await.into_iter().map(|finding| (finding.id, finding.fixable)).collect();
    assert_eq!(found, [(id::JOIN_LEFTOVERS.into(), false), (id::BRIDGE_ADDRESS_STALE.into(), false)]);

    // Its flannel takes a subnet from somewhere other than the podCIDR.
    let machine = healthy();
    machine.parts().links.insert("cni0".into());
    assert_finds(&machine, "bridge-address-stale: 10.244.99.1").await;
    machine.write("run/flannel/subnet.env", "FLANNEL_SUBNET=10.244.99.1/24");
    assert_finds(&machine, "").await;
}

#[tokio::test]
async fn what_cannot_be_read_is_named_as_unchecked() {
    for (file, part) in [
        ("var/lib/kubelet/config.yaml", "checkpoints and static pods; kubelet configuration"),
        ("etc/kubernetes/kubelet.conf", "credentials, clock, proxy and the Node"),
        ("etc/fstab/a", "settings at boot"),
        ("usr/lib/modules-load.d", "settings at boot"),
        ("var/lib/cni/networks/pods", "address leases"),
    ] {
        let machine = healthy();
        machine.write(file, "a: [");
        let unchecked = diagnose(&machine.host(), &DoctorRequest::default(), None).await.unchecked;
        assert_eq!(unchecked.iter().map(|missing| &*missing.part).collect::<Vec<_>>().join("; "), part, "{file}");
    }
}

#[test]
fn the_manual_lists_every_finding() {
    let rows =
        include_str!("../../docs/doctor.md").lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(rows.collect::<Vec<_>>(), id::ALL);
}

#[tokio::test]
async fn the_agents_own_certificate_is_warned_of_before_it_ends() {
    for (days_left, expected) in [(31, ""), (29, "identity-expiring: the agent's certificate expires at")] {
        let (machine, key) = (healthy(), rcgen::KeyPair::generate().unwrap());
        let mut leaf = rcgen::CertificateParams::default();
        let end =
            (Timestamp::now() + SignedDuration::from_hours(24 * (days_left + 1))).to_zoned(jiff::tz::TimeZone::UTC);
        leaf.not_after = rcgen::date_time_ymd(end.year().into(), end.month() as u8, end.day() as u8);
        leaf.subject_alt_names = vec![rcgen::SanType::URI("nodeagent://corp/node/w1".try_into().unwrap())];
        let root = rcgen::CertificateParams::default().self_signed(&key).unwrap().pem();
        for (file, pem) in
            [("ca.crt", root), ("tls.crt", leaf.self_signed(&key).unwrap().pem()), ("tls.key", key.serialize_pem())]
        {
            machine.write(&format!("etc/nodeagent/identity/{file}"), &pem);
        }
        assert_finds(&machine, expected).await;
    }
}
