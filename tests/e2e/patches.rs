//! The system's updates, from signed repositories, under the real apt and dnf.

use nodeagent_tests::lab::Lab;
use serde_json::json;

const PATCH: &str = "nodeagent os patch w1 --yes";
const AS_INSTALLED: &str = "core=1 editor=1 held=1 tied=1 tls=1";
const AS_PATCHED: &str = "core=1 crypto=2 editor=1 held=1 tied=1 tls=2";

pub fn with_updates(lab: Lab, archive: &str, nodes: &str) -> Lab {
    lab.run(&format!("lab updates install {nodes}; lab updates offer {archive} {nodes}")).ok();
    lab
}

/// By the packages' files, and not by what a package manager believes.
pub fn versions(lab: &Lab, node: &str) -> String {
    lab.on(node, "cd /usr/share; grep . lab-*/version | sed 's,^lab-,,; s,/version:,=,' | xargs").ok()
}

pub fn boot_id(lab: &Lab, node: &str) -> String {
    lab.on(node, "cat /proc/sys/kernel/random/boot_id").ok()
}

fn assert_is_patched_with_one_drain(kind: &str) -> Lab {
    let lab = with_updates(Lab::with_worker(kind), "security", "w1");
    let server = || lab.on("w1", "systemctl show -P MainPID lab-server").ok();
    lab.on("w1", "echo mine >/etc/lab-tls.conf").ok();
    let (boot, stale) = (boot_id(&lab, "w1"), server());
    let pending = || {
        let found = lab.run("nodeagent os updates w1 -o json").exits(0).json()["nodes"][0]["updates"].take();
        let all = found["updates"].as_array().unwrap().iter();
        json!(all.map(|it| json!([it["name"], it["security"], it["held"]])).collect::<Vec<_>>())
    };
    let left = [json!(["lab-editor", false, false]), json!(["lab-held", true, true]), json!(["lab-tied", true, false])];
    assert_eq!(pending(), json!([&left[..], &[json!(["lab-tls", true, false])]].concat()));

    let traffic = lab.steadily(|| {
        eprintln!("{}", lab.run(PATCH).exits(0).says("lab-crypto 2-1 (new)").says("lab-held 1-1 to 2-1: it is held"));
        lab.run(PATCH).exits(0).says("nothing to install or restart");
    });
    assert_eq!(
        (traffic.cordoned, versions(&lab, "w1"), pending()),
        (vec!["w1".into()], AS_PATCHED.into(), json!(left))
    );
    assert_eq!(lab.on("w1", "cat /etc/lab-tls.conf").ok(), "mine");
    assert!(boot_id(&lab, "w1") == boot && ![stale, "0".into()].contains(&server()));

    lab.run(&format!("{PATCH} --all-updates")).ok();
    assert_eq!(versions(&lab, "w1"), AS_PATCHED.replace("editor=1", "editor=2"));
    lab.assert_nothing_is_left_over();
    lab
}

#[test]
fn apt_installs_security_fixes_alone_and_leaves_what_is_held_or_edited() {
    let lab = assert_is_patched_with_one_drain("1.34.3");
    lab.run("lab updates offer later w1").ok();
    lab.on("w1", "sed -i s/lab-os.asc/kubernetes.gpg/ /etc/apt/sources.list.d/lab-later.list").ok();
    lab.run(PATCH).exits(3);
    assert!(versions(&lab, "w1").ends_with("tls=2"));
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn dnf4_does_the_same() {
    let lab = assert_is_patched_with_one_drain("rpm-1.34.3");
    let before = versions(&lab, "w1");
    lab.run("lab updates offer bad w1").ok();
    lab.run(&format!("{PATCH} --verify-timeout 15s")).exits(5).says("all was put back");
    assert_eq!((versions(&lab, "w1"), lab.on("w1", "cat /etc/lab-tls.conf").ok()), (before, "mine".into()));
    assert_does_not_take_silence_for_safety(&lab);
}

/// As on CentOS Stream with EPEL, where only the second has advisories.
fn assert_does_not_take_silence_for_safety(lab: &Lab) {
    lab.run("lab updates offer stream w1").ok();
    lab.run(PATCH).exits(3).says("do not say which are security fixes");
    lab.run("nodeagent os updates w1").exits(0).says("unknown");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_node_that_a_patch_cuts_off_at_its_reboot_comes_back_by_itself() {
    let lab = with_updates(Lab::with_worker("1.34.3"), "cutting", "w1");
    lab.steadily(|| eprintln!("{}", lab.run(PATCH).exits(5).says("all was put back: lab-core 1-1")));
    assert_eq!(versions(&lab, "w1"), AS_INSTALLED);
    lab.assert_serves("w1", "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn dnf5_does_the_same() {
    assert_does_not_take_silence_for_safety(&assert_is_patched_with_one_drain("dnf5-1.34.3"));
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_bad_patch_stops_at_the_canary_which_gets_its_packages_back() {
    let lab = with_updates(Lab::with_worker("1.34.3").and_worker("w3", "1.34.3"), "later", "w1 w3");
    let patch = "nodeagent os patch w1 w3 --canary w1 --yes --verify-timeout 15s";
    let assert_is_taken_back = |command: &str, why: &str| {
        eprintln!(
            "{}",
            lab.run(command).exits(5).says(why).says("all was put back: lab-crypto (removed again), lab-tls 1-1")
        );
        assert_eq!([versions(&lab, "w1"), versions(&lab, "w3")], [AS_INSTALLED; 2]);
        lab.on("w1", "systemctl is-active lab-server; test -z \"$(dpkg --audit)\"").ok();
        lab.run("nodeagent rollouts abort --yes").ok();
    };
    let traffic = lab.steadily(|| {
        assert_is_taken_back(&format!("{patch} --gate-timeout 1s --gate-command 'test -z $NODEAGENT_NODE'"), "gate");
        lab.run("lab updates offer bad w1 w3").ok();
        assert_is_taken_back(patch, "probe");
        lab.run("lab updates offer failing w1 w3").ok();
        assert_is_taken_back(patch, "post-installation script");
    });
    assert!(traffic.cordoned.iter().all(|node| node == "w1"), "{traffic:?}");
    lab.assert_serves("w1", "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn the_last_node_gets_what_the_canary_got_though_the_repository_moves_on_and_then_is_gone() {
    let lab = with_updates(Lab::with_worker("1.34.3").and_worker("w3", "1.34.3"), "security", "w1 w3");
    lab.on("w3", "mv /etc/apt/sources.list.d/lab-security.list /root").ok();
    lab.run("lab updates offer core w3; nodeagent os patch w1 w3 --yes")
        .exits(3)
        .says("this node's repositories do not offer");
    lab.run("lab on w3 rm /etc/apt/sources.list.d/lab-core.list; lab updates offer security w3").ok();
    let patching = lab.start_held("nodeagent os patch w1 w3 --canary w1 --yes", "cordon");
    lab.run("lab updates offer later w3").ok();
    lab.on("w3", "iptables -I OUTPUT -d 10.77.0.1 -p tcp --dport 80 -j REJECT").ok();
    lab.release("cordon");
    patching.wait().exits(0);
    assert_eq!([versions(&lab, "w1"), versions(&lab, "w3")], [AS_PATCHED; 2]);
    lab.run("nodeagent rollouts show").exits(0).says("drain");
}

fn assert_resumes_after_a_cut_in_a_script(kind: &str) {
    let lab = with_updates(Lab::with_worker(kind), "slow", "w1");
    lab.on("w1", "echo mine >/etc/lab-tls.conf").ok();
    let mut patching = lab.spawn(PATCH);
    patching.runs_until("the script runs", |_| lab.on("w1", "test -e /var/tmp/slept").code == 0);
    lab.lab(&["power_on", "w1"]);
    patching.wait().exits(0);
    assert_eq!(versions(&lab, "w1"), "core=1 crypto=6 editor=1 held=1 tied=1 tls=6");
    lab.on("w1", "test -z \"$(dpkg --audit)\"; test $(rpm -q lab-tls | wc -l) = 1; grep -x mine /etc/lab-tls.conf")
        .ok();
    assert!(!lab.is_cordoned("w1"));
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_power_cut_in_a_debs_script_is_resumed() {
    assert_resumes_after_a_cut_in_a_script("1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_power_cut_in_an_rpms_script_is_resumed() {
    assert_resumes_after_a_cut_in_a_script("rpm-1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn an_upgrade_a_patch_and_settings_cost_one_drain_and_one_reboot() {
    let lab = with_updates(Lab::with_worker("1.33.4"), "core", "w1");
    lab.run("echo 'kubelet: {maxPods: 60}' >all.yaml").ok();
    let traffic = lab.steadily(|| {
        eprintln!("{}", lab.run("nodeagent upgrade w1 --to 1.34.3 --os-patch -f all.yaml --yes").exits(0));
    });
    let status = lab.get("node w1")["status"].take();
    assert_eq!([&status["nodeInfo"]["kubeletVersion"], &status["capacity"]["pods"]], ["v1.34.3", "60"]);
    assert_eq!((traffic.cordoned, versions(&lab, "w1")), (vec!["w1".into()], AS_INSTALLED.replace("core=1", "core=2")));
    let operations = lab.run("nodeagent operations list w1 -o json").exits(0).json();
    assert_eq!(operations.to_string().matches("reboot, since /run/reboot-required exists").count(), 1, "{operations}");
    lab.on("w1", "test ! -e /run/reboot-required").ok();
    lab.assert_nothing_is_left_over();
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn an_undo_leaves_files_marks_and_services_as_they_were_however_often_it_is_tried() {
    let lab = with_updates(Lab::with_worker("1.34.3"), "untidy", "w1");
    // The edit is just what the new version ships.
    lab.on("w1", "echo ciphers = 7 >/etc/lab-tls.conf; rm /etc/lab-tls.sample; apt-mark auto lab-tls").ok();
    let state = || {
        let files = "ls /etc/lab-tls.* | grep -v dpkg-dist; cat /etc/lab-tls.conf";
        lab.on("w1", &format!("{files}; apt-mark showauto lab-tls; systemctl is-active lab-server")).ok()
    };
    let before = state();
    for _ in 0..2 {
        eprintln!("{}", lab.run(PATCH).exits(5).says("have failed: lab-server.service").says("all was put back"));
        assert_eq!((state(), versions(&lab, "w1")), (before.clone(), AS_INSTALLED.into()));
    }
    // dpkg has seen that content shipped, and no longer takes it for an edit.
    lab.on("w1", "echo mine >/etc/lab-tls.conf").ok();
    let before = state();
    lab.run(&format!("lab on w1 rm /etc/apt/sources.list.d/lab-untidy.list; lab updates offer later w1; {PATCH}")).ok();
    assert_eq!(state(), before);
}
