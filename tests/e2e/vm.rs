//! A worker with a kernel of its own, under software emulation.

use nodeagent_tests::lab::{Lab, Ran, eventually};
use serde_json::json;

const PATIENT: &str = "--yes --verify-timeout 15m --timeout 15m";
const MODULES: &str = "ip_vs ip_vs_rr ip_set nf_conntrack dummy";

fn in_vm(lab: &Lab, script: &str) -> Ran {
    std::fs::write(lab.dir.path().join("script"), script).unwrap();
    lab.run("vm on w1 bash -e <script")
}

/// Only this node's kernel has IPVS, so it gets a kube-proxy of its own. That deletes every virtual server that it
/// is not told to leave.
fn give_it_ipvs_mode(lab: &Lab) {
    let mut proxy = lab.get("-n kube-system daemonset kube-proxy");
    let not_w1 =
        json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["w1"]}]}]);
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": not_w1}}});
    let patch = json!({"spec": {"template": {"spec": {"affinity": affinity}}}});
    lab.run(&format!(
        r#"kubectl -n kube-system patch daemonset kube-proxy -p '{patch}'
           kubectl -n kube-system get configmap kube-proxy -o yaml | sed 's/mode: ""/mode: ipvs/; s|excludeCIDRs: null|excludeCIDRs: [192.0.2.100/32]|; s/^  name: .*/  name: ipvs/; /uid:\|resourceVersion:/d' |
             kubectl create -f -"#
    ))
    .ok();
    proxy["metadata"] = json!({"name": "ipvs", "namespace": "kube-system"});
    proxy["spec"]["selector"]["matchLabels"] = json!({"app": "ipvs"});
    proxy["spec"]["template"]["metadata"] = json!({"labels": {"app": "ipvs"}});
    let pod = &mut proxy["spec"]["template"]["spec"];
    (pod["nodeSelector"], pod["volumes"][0]["configMap"]["name"]) =
        (json!({"kubernetes.io/hostname": "w1"}), "ipvs".into());
    lab.apply(&proxy);
}

#[test]
#[ignore = "takes a quarter of an hour; `tests/run --sweep` runs it"]
fn slowest_a_virtual_machine_is_added_upgraded_through_a_power_cut_rebooted_and_cleaned() {
    let mut lab = Lab::shared().for_good();
    let _alone = lab.take_all_cores();
    give_it_ipvs_mode(&lab);
    lab.lab(&["vm", "create", "w1", "1.34.3"]);
    in_vm(&lab, &format!("test -e /sys/fs/cgroup/cgroup.controllers; test ! -e /sys/module/br_netfilter; printf '%s\\n' {MODULES} | tee /etc/modules-load.d/ipvs.conf | xargs modprobe -a"))
        .ok();
    lab.run("nodeagent add --agent w1=10.77.0.11 --yes --verify-timeout 15m").exits(0).says("Load br_netfilter");
    let servers = || in_vm(&lab, "ipvsadm -Sn | grep '^-A' | cut -d' ' -f3 | sort -u | xargs").ok();
    eventually("kube-proxy has its virtual servers", || servers().contains("10.96.0.1:443"));

    // The cut comes while dpkg works, and loses what the guest has not synced.
    let upgrade = format!("nodeagent upgrade w1 --to 1.34.0 {PATIENT}");
    let mut upgrading = lab.spawn(&upgrade);
    upgrading.wait_long_for("Cordon the node, and take it out of load balancers\n      done");
    in_vm(&lab, "until pgrep -f 'dpk[g] .*kubelet_1.34.0.*deb' -a | grep -e --install; do sleep 0.5; done; echo lost >/root/unsynced").ok();
    lab.run("vm power_off w1; vm power_on w1").ok();
    assert_eq!(in_vm(&lab, "cat /root/unsynced 2>/dev/null || true").ok(), "");
    let first = upgrading.wait();
    eprintln!("{first}");
    if first.code != 0 {
        eprintln!("{}", lab.run(&upgrade).exits(0));
    }
    assert_eq!(lab.get("node w1")["status"]["nodeInfo"]["kubeletVersion"], "v1.34.0");
    in_vm(&lab, "test -z \"$(dpkg --verify kubeadm kubelet kubectl)\"").ok();

    in_vm(
        &lab,
        "fallocate -l 32M /swap; chmod 600 /swap; mkswap /swap; swapon /swap; echo '/swap none swap sw' >>/etc/fstab
         echo KUBELET_EXTRA_ARGS=--fail-swap-on=true >/etc/default/kubelet",
    )
    .ok();
    let reboot = format!("nodeagent reboot w1 {PATIENT}");
    lab.run(&reboot).exits(3).says("swap-at-boot");
    let boot = in_vm(&lab, "echo >/etc/default/kubelet; cat /proc/sys/kernel/random/boot_id").ok();
    eprintln!("{}", lab.run(&reboot).exits(0));
    assert_ne!(in_vm(&lab, "cat /proc/sys/kernel/random/boot_id").ok(), boot);
    in_vm(&lab, "grep /swap /proc/swaps; test -e /sys/module/br_netfilter; ipvsadm -A -t 192.0.2.100:443").ok();
    assert!(!lab.is_cordoned("w1"));
    eventually("kube-proxy has them again", || servers().contains("10.96.0.1:443"));
    assert!(servers().contains("192.0.2.100:443"));

    lab.run("nodeagent remove w1 --yes --timeout 15m").ok();
    assert_eq!(servers(), "192.0.2.100:443");
    in_vm(&lab, "! ip link show kube-ipvs0 && ! ipset list -n | grep KUBE").ok();
}

#[test]
#[ignore = "takes a quarter of an hour; `tests/run --sweep` runs it"]
fn slowest_a_real_kernel_is_installed_and_settings_outlast_its_reboot() {
    let mut lab = Lab::shared().for_good();
    let _alone = lab.take_all_cores();
    lab.lab(&["vm", "create", "w1", "1.34.3"]);
    lab.run("vm join w1; lab updates offer kernel w1").ok();
    let kernel = || in_vm(&lab, "echo $(sysctl -n vm.swappiness) $(ls /sys/module | grep -x dummy)").ok();
    let apply = |settings: &str| {
        eprintln!(
            "{}",
            lab.run(&format!("echo '{settings}' >vm.yaml; nodeagent config apply w1 -f vm.yaml {PATIENT}")).exits(0)
        );
    };
    let (before, old) = (kernel(), in_vm(&lab, "uname -r").ok());
    apply("{sysctls: {vm.swappiness: 7}, modules: [dummy]}");
    assert_eq!(kernel(), "7 dummy");

    // A /boot that is too small for one more.
    let patch = format!("nodeagent os patch w1 {PATIENT}");
    in_vm(&lab, "mkdir /run/boot; mount -t tmpfs -o size=$(($(du -sm /boot | cut -f1) + 8))m tmpfs /run/boot; cp -a /boot/. /run/boot; mount --bind /run/boot /boot").ok();
    lab.run(&patch).exits(3).says("/boot");
    in_vm(&lab, "umount /boot /run/boot").ok();

    let traffic = lab.steadily(|| {
        let mut patching = lab.spawn(&patch);
        patching.wait_long_for("shutting down");
        eprintln!("{}", patching.wait().exits(0));
    });
    let found = lab.run("nodeagent os updates w1 -o json").exits(0).json()["nodes"][0]["updates"].take();
    let new = in_vm(&lab, "uname -r").ok();
    assert_eq!((&found["installed_kernels"], &found["reboot"]["answer"]), (&json!([old, new]), &json!("not-required")));
    assert_eq!((traffic.cordoned, kernel()), (vec!["w1".into()], "7 dummy".into()));
    // The new kernel is slow under emulation, and busy with the pods that come back.
    eventually("its runtime answers in time", || lab.run("nodeagent reboot w1 --dry-run").code == 0);
    apply("{sysctls: {}, modules: []}");
    assert_eq!(kernel(), format!("{before} dummy"));
    in_vm(&lab, "! grep -r 'dummy\\|swappiness' /etc/modules-load.d /etc/sysctl.d").ok();
}
