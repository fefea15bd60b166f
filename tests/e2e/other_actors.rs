//! Someone else acts on the node, its Node or our namespace in the middle of a job.

use nix::sys::signal::Signal;
use nodeagent_tests::lab::{Lab, eventually};

use crate::{IN_PLACE, REJOIN};

const DECORATE: &str = "kubectl label node w1 team=edge; kubectl annotate node w1 rack=r7; kubectl taint node w1 node-role=edge:NoSchedule";

fn assert_is_decorated(lab: &Lab) {
    let node = lab.get("node w1");
    assert_eq!(
        (&node["metadata"]["labels"]["team"], &node["metadata"]["annotations"]["rack"]),
        (&"edge".into(), &"r7".into())
    );
    assert!(node["spec"]["taints"].to_string().contains("node-role"), "{}", node["spec"]);
}

fn assert_is_whole(lab: &Lab, version: &str) {
    assert!(!lab.is_cordoned("w1"));
    lab.run("kubectl get node w1 -o yaml | grep -E 'load-balancers|scale-down'").exits(1);
    lab.assert_serves("w1", version);
    lab.assert_nothing_is_left_over();
}

fn kill_at(lab: &Lab, command: &str, step: &str) {
    let client = lab.start_held(command, step);
    client.signal(Signal::SIGKILL);
    client.wait();
    lab.release(step);
}

fn pod_cidr(lab: &Lab) -> String {
    lab.run("kubectl get node w1 -o jsonpath={.spec.podCIDR}").ok()
}

/// As after an autoscaler or a person has deleted it: no labels, no taints, no cordon, and another range.
fn register_bare(lab: &Lab) {
    let before = pod_cidr(lab);
    lab.run("kubectl delete node w1").ok();
    lab.on("w1", "systemctl restart kubelet").ok();
    eventually("it has another range", || {
        let range = lab.run("kubectl get node w1 -o jsonpath={.spec.podCIDR}").stdout;
        !range.is_empty() && range != before
    });
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_daemonset_that_no_longer_wants_the_node_is_not_waited_for() {
    let lab = Lab::with_worker("1.34.0");
    lab.run("kubectl label node w1 logs=on").ok();
    lab.apply_fault("selective-daemonset");
    lab.run("kubectl rollout status daemonset/logs --timeout=90s").ok();
    let client = lab.start_held(&format!("{IN_PLACE} --verify-timeout 40s"), "replace");
    lab.run("kubectl label node w1 logs-").ok();
    lab.release("replace");
    client.wait().exits(0);
    assert_is_whole(&lab, "1.34.3");
}

#[test]
fn a_node_that_is_deleted_after_the_drain_is_made_whole_before_it_serves() {
    let lab = Lab::with_worker("1.34.0");
    lab.run(DECORATE).ok();
    let (range, mut client) = (pod_cidr(&lab), lab.start_held(&format!("{IN_PLACE} --verify-timeout 60s"), "replace"));
    lab.run("kubectl delete node w1").ok();
    lab.hold("verify");
    lab.release("replace");
    lab.wait_until_held(&mut client, "verify");
    assert!(lab.is_cordoned("w1") && pod_cidr(&lab) == range);

    // Now its kubelet is quicker, and the machine's network is of a range that the Node no longer has.
    register_bare(&lab);
    lab.hold("uncordon");
    lab.release("verify");
    lab.wait_until_held(&mut client, "uncordon");
    assert!(lab.is_cordoned("w1"));
    assert_is_decorated(&lab);
    lab.release("uncordon");
    client.wait().exits(0).says("its pod network is built again");
    assert_is_whole(&lab, "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_rollback_makes_a_deleted_node_whole_with_no_right_to_create_one() {
    let lab = Lab::with_worker("1.34.0");
    let kubeconfig = lab.restricted_kubeconfig(&["maintainers"]);
    lab.run(DECORATE).ok();
    kill_at(&lab, IN_PLACE, "verify");
    lab.run("kubectl delete node w1").ok();
    eventually("doctor sees it", || {
        lab.run("nodeagent doctor --agent w1=10.77.0.11").to_string().contains("job-abandoned")
    });
    lab.run(&format!("nodeagent rollback w1 --yes --verify-timeout 60s --kubeconfig {kubeconfig}")).exits(0);
    assert_is_decorated(&lab);
    assert_is_whole(&lab, "1.34.0");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn our_marks_are_enough_to_finish_when_the_namespace_is_pruned() {
    let lab = Lab::with_worker("1.34.0");
    let mut client = lab.start_held(IN_PLACE, "drain");
    lab.run("kubectl -n nodeagent-system delete configmap node.w1").ok();
    lab.hold("verify");
    lab.release("drain");
    lab.wait_until_held(&mut client, "verify");
    client.signal(Signal::SIGKILL);
    client.wait();
    lab.release("verify");
    lab.run("kubectl delete namespace nodeagent-system").ok();

    lab.run("nodeagent doctor w1").exits(4).says("job-abandoned").says("nodeagent upgrade w1 --to 1.34.3");
    let operations = || lab.run("nodeagent operations list w1").ok().lines().count();
    let before = operations();
    lab.run(IN_PLACE).exits(0).says("takes over from it");
    assert_eq!(operations(), before, "the agent's journal shows that the upgrade itself is done");
    assert_is_whole(&lab, "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_live_rollout_ends_its_node_when_the_namespace_is_pruned() {
    let lab = Lab::with_worker("1.34.0");
    let client = lab.start_held(&format!("{IN_PLACE} --max-unavailable 1"), "replace");
    lab.run("kubectl delete namespace nodeagent-system --wait=false").ok();
    lab.release("replace");
    client.wait().says("1 of 1 done");
    assert_is_whole(&lab, "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn the_probe_is_admitted_as_any_pod_is_and_is_always_tried_first() {
    let lab = Lab::with_worker("1.34.3").for_good();
    let again = "nodeagent upgrade w1 --to 1.34.3 --again --yes --verify-timeout 40s";
    let is_enforced = |text: &str| lab.run("kubectl run x --image=x --dry-run=server").stderr.contains(text);
    lab.apply_fault("limits-policy");
    eventually("the policy holds", || is_enforced("containers need limits"));
    lab.run(again).exits(0);

    let never = r#"{"spec": {"validations": [{"expression": "false", "message": "no pods today"}]}}"#;
    lab.run(&format!("kubectl patch validatingadmissionpolicy limits --type merge -p '{never}'")).ok();
    eventually("the policy holds", || is_enforced("no pods today"));
    lab.lab(&["create", "w3", "1.34.3"]);
    lab.lab(&["enrol", "w3"]);
    for command in
        [again, &format!("{again} --strategy rejoin --clean-network"), "nodeagent add --agent w3=10.77.0.13 --yes"]
    {
        lab.run(command).exits(3).says("no pods today").says("--no-probe");
    }
    assert!(!lab.is_cordoned("w1") && lab.run("kubectl get node w3").code == 1);
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_full_node_is_upgraded_and_a_dead_network_is_not_advised_away() {
    let lab = Lab::with_worker("1.34.0");
    lab.on("w1", "echo 'KUBELET_EXTRA_ARGS=--max-pods=3' >/etc/default/kubelet; systemctl restart kubelet").ok();
    lab.run("kubectl wait node/w1 --for=jsonpath={.status.capacity.pods}=3").ok();
    let filler = r#"{"spec": {"nodeName": "w1", "terminationGracePeriodSeconds": 0}}"#;
    lab.run(&format!("kubectl run filler --image=lab.local/busybox:1 --overrides='{filler}' -- sleep 9999; kubectl wait --for=condition=Ready pod/filler")).ok();
    lab.run(&format!("{IN_PLACE} --force --verify-timeout 40s")).exits(0).says("the node is full");

    lab.on("w1", "iptables -I FORWARD -j DROP").ok();
    let refused = lab.run("nodeagent reboot w1 --yes --verify-timeout 15s").exits(3).says("does not answer");
    assert!(!refused.stderr.contains("--no-probe"), "{refused}");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_clean_network_is_built_for_a_new_range_though_the_cnis_file_names_the_old() {
    let lab = Lab::with_worker("1.34.0").for_good();
    // A real CNI takes some seconds to write its file, and other pods start meanwhile.
    lab.run("kubectl -n kube-system get daemonset pod-network -o yaml | sed 's/until cidr=/sleep 8; &/' | kubectl replace -f -").ok();
    lab.run("kubectl -n kube-system rollout status daemonset/pod-network; kubectl label node w1 logs=on").ok();
    lab.apply_fault("selective-daemonset");
    lab.run("kubectl rollout status daemonset/logs --timeout=90s; sleep 9").ok();
    register_bare(&lab);
    lab.run(&format!("kubectl label node w1 logs=on; {REJOIN} --clean-network --verify-timeout 60s")).exits(0);
    assert_is_whole(&lab, "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_cordon_that_someone_has_set_in_place_of_ours_stays() {
    let lab = Lab::with_worker("1.34.0");
    let client = lab.start_held(IN_PLACE, "replace");
    lab.run("kubectl uncordon w1; kubectl cordon w1").ok();
    lab.release("replace");
    client.wait().exits(0);
    assert!(lab.is_cordoned("w1"));
    lab.run("kubectl uncordon w1").ok();
    assert_is_whole(&lab, "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_restart_of_dbus_does_not_fail_an_upgrade() {
    let lab = Lab::with_worker("1.34.0");
    let client = lab.start_held(IN_PLACE, "replace");
    let under_each_job = "for _ in $(seq 600); do systemctl list-units --state=activating | grep -q nodeagent-job && systemctl restart dbus && echo >>/run/restarts && sleep 1; sleep 0.1; done";
    lab.on(
        "w1",
        &format!("echo '{under_each_job}' >/run/restart-dbus; systemd-run -u restarter bash /run/restart-dbus"),
    )
    .ok();
    lab.release("replace");
    client.wait().exits(0);
    lab.on("w1", "systemctl stop restarter || true; test -s /run/restarts").ok();
    assert_is_whole(&lab, "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn host_operations_are_refused_while_a_job_has_the_node() {
    let lab = Lab::with_worker("1.34.0");
    let client = lab.start_held(IN_PLACE, "drain");
    for command in ["packages pin 1.34.0 w1", "reset w1", "network clean w1", "reset --agent w1=10.77.0.11"] {
        lab.run(&format!("nodeagent {command} --yes")).exits(3).says("another job on this node is unfinished");
    }
    lab.release("drain");
    client.wait().exits(0);
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_record_does_not_outlive_its_machine() {
    let lab = Lab::with_worker("1.34.0");
    // Its job succeeds, and its record stays for the gate.
    let fails_after = r#"--gate-timeout 1s --gate-command '[ -z "$NODEAGENT_NODE" ]'"#;
    lab.run(&format!("{IN_PLACE} {fails_after}")).exits(1).says("its own job succeeded");
    for command in [&["destroy", "w1"][..], &["create", "w1", "1.34.0"], &["enrol", "w1"], &["join", "w1"]] {
        lab.lab(command);
    }
    lab.run(
        "kubectl wait --for=condition=Ready node/w1 --timeout=90s; kubectl -n nodeagent-system get configmap node.w1",
    )
    .ok();
    lab.run(&format!("{IN_PLACE} --skip-gate")).exits(0);
    assert_is_whole(&lab, "1.34.3");
}
