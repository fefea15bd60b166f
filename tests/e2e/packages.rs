//! Pinning on real apt and dpkg.

use nodeagent_tests::lab::{Lab, Ran};

const LIST: &str = "/etc/apt/sources.list.d/kubernetes.list";

fn pin_command(version: &str) -> String {
    format!("nodeagent packages pin {version} --agent w1=10.77.0.11 --yes")
}

fn pin(lab: &Lab, version: &str) -> Ran {
    lab.run(&pin_command(version))
}

#[track_caller]
fn assert_held_at(lab: &Lab, version: &str) {
    let expected = ["kubeadm", "kubectl", "kubelet"].map(|name| format!("{name} {version}-1.1 hi \n")).concat();
    let found = lab.packages("w1");
    assert!(found.starts_with(&expected), "{found}");
    assert_eq!(lab.on("w1", "kubelet --version").ok(), format!("Kubernetes v{version}"));
}

#[test]
fn every_spelling_of_a_version_is_pinned_from_either_kind_of_source() {
    let lab = Lab::with_machine("1.33.4");
    for spelling in ["1.34.3", "v1.34.3", "1.34", "1.34.3-1.1"] {
        let planned = lab.run(&format!("{} --dry-run -o json", pin_command(spelling))).exits(0).json();
        assert_eq!(planned["nodes"][0]["plan"]["facts"]["package_version"], "1.34.3-1.1");
    }
    let before = lab.packages("w1");
    pin(&lab, "1.34.9").exits(3).says("1.34.0").says("1.34.3");
    pin(&lab, "1.40").exits(3).says("1.40");
    assert_eq!(lab.packages("w1"), before);

    pin(&lab, "1.34").exits(0);
    assert_held_at(&lab, "1.34.3");
    lab.on("w1", "apt-get update --error-on=any; apt-cache madison kubelet").exits(0).says("/v1.34/");
    pin(&lab, "1.34.3").exits(0).says("already held");

    let deb822 = "# ours\nTypes: deb\nURIs: http://10.77.0.1/core:/stable:/v1.34/deb/\nSuites: /\nSigned-By: /etc/apt/keyrings/kubernetes.gpg";
    lab.on("w1", &format!("rm {LIST}; echo '{deb822}' >/etc/apt/sources.list.d/k8s.sources")).ok();
    lab.on("w1", "nodeagent packages unpin --local --yes; nodeagent packages list").exits(0).says("not held");
    assert_eq!(lab.on("w1", "apt-mark showhold").ok(), "");
    lab.on("w1", "nodeagent packages pin v1.31.4 --local --yes").exits(0);
    assert_held_at(&lab, "1.31.4");
    assert_eq!(lab.on("w1", "cat /etc/apt/sources.list.d/*").ok(), deb822.replace("v1.34", "v1.31"));
}

#[test]
fn a_repository_that_cannot_be_verified_is_never_used() {
    let lab = Lab::with_machine("1.33.4");
    lab.on("w1", &format!("sed -i 's,/core:,/expired/core:,' {LIST}")).ok();
    pin(&lab, "1.34.3").exits(3).says("sign");
    lab.on("w1", &format!("sed -i 's,kubernetes.gpg,expired.gpg,' {LIST}")).ok();
    pin(&lab, "1.34.3").exits(3).says("xpired").says("2020-12-31");
    assert_held_at(&lab, "1.33.4");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn locks_prompts_hooks_and_translations_do_not_get_in_the_way() {
    let lab = Lab::with_machine("1.33.4");
    lab.on("w1", "touch /var/lib/dpkg/updates/0000").ok();
    pin(&lab, "1.34.3").exits(3).says("dpkg was interrupted").says("dpkg --configure -a");
    lab.on(
        "w1",
        r#"dpkg --configure -a
           echo KUBELET_EXTRA_ARGS=--max-pods=50 >/etc/default/kubelet
           echo 'post-invoke=env >/root/hook' >/etc/dpkg/dpkg.cfg.d/hook
           cp -r /usr/lib/locale/{C,en_GB}.utf8
           systemctl set-environment LANGUAGE=de LANG=en_GB.utf8; systemctl restart nodeagent
           LANGUAGE=de LANG=en_GB.utf8 apt-cache policy kubelet | grep Installiert
           systemd-run -u lock python3 -c 'import fcntl,time;f=open("/var/lib/dpkg/lock-frontend","w");fcntl.lockf(f,fcntl.LOCK_EX);time.sleep(300)'
           until lslocks | grep python3; do sleep 0.1; done"#,
    )
    .ok();
    let mut pinning = lab.spawn(&pin_command("1.34.3"));
    lab.on("w1", "nodeagent doctor").exits(4).says("dpkg-locked").says("(python3)");
    pinning.wait_for("(python3), which holds dpkg's lock");
    lab.on("w1", "systemctl is-active lock; systemctl stop lock").ok();
    pinning.wait().exits(0);
    assert_held_at(&lab, "1.34.3");
    assert_eq!(lab.on("w1", "cat /etc/default/kubelet").ok(), "KUBELET_EXTRA_ARGS=--max-pods=50");
    lab.on("w1", "cat /root/hook")
        .says("NEEDRESTART_SUSPEND=1")
        .says("DEBIAN_FRONTEND=noninteractive")
        .says("LC_ALL=C");
}

#[test]
fn a_failed_pin_puts_back_versions_holds_and_repository() {
    let lab = Lab::with_machine("1.33.4");
    lab.on("w1", &format!("apt-mark unhold kubectl; {}", crate::BREAK_INSTALL)).ok();
    let before = lab.packages("w1");
    pin(&lab, "1.34.3").exits(5).says("post-installation script").says("rolled back");
    assert_eq!(lab.packages("w1"), before);
    lab.on("w1", "dpkg --verify kubeadm kubelet kubectl; apt-get check").ok();
}
