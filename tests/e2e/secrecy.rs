//! What must not leave a node: the token of a rejoin, and whatever its pods and settings hold.

use nodeagent_tests::lab::{Lab, eventually};
use serde_json::json;

use crate::REJOIN;

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_rejoin_under_the_least_rbac_loses_nothing_and_leaks_its_token_nowhere() {
    let lab = Lab::with_worker("1.31.4");
    let (before, packages) = (lab.get("node w1"), lab.packages("w1"));
    lab.run("nodeagent nodes").exits(0).says("3 minors behind");
    lab.run(crate::IN_PLACE).exits(3).says("use --strategy auto or rejoin");
    lab.run(&format!("{REJOIN} --dry-run")).exits(0).says("Reset the node").says("switch the repository");
    assert_eq!(lab.packages("w1"), packages);
    let kubeconfig = lab.restricted_kubeconfig(&["maintainers", "rejoiners"]);

    // Nodes' processes are this machine's too, so one list covers the operator's side and every node.
    let watch = "for _ in $(seq 1500); do grep -aho '[[:print:]]*' /proc/[0-9]*/cmdline; sleep 0.1; done";
    std::fs::write(lab.dir.path().join("watch"), format!("exec >processes 2>/dev/null; {watch}")).unwrap();
    let mut token = String::new();
    let (ran, verdict) = lab.judged("1.34.3", || {
        let upgrade = lab.start_held(&format!("{REJOIN} --kubeconfig {kubeconfig} -o json"), "prepare");
        let secrets = r#".items[].data | select(.description // "" | @base64d | startswith("nodeagent"))"#;
        token = lab
            .run(&format!(
                r#"kubectl -n kube-system get secrets -o json | jq -r '{secrets} | ."token-secret" | @base64d'"#
            ))
            .ok();
        let _watching = lab.spawn("bash watch");
        lab.release("prepare");
        upgrade.wait()
    });
    assert_eq!(verdict.lost, [""; 0]);
    lab.assert_nothing_is_left_over();
    let after = lab.get("node w1");
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!(after["spec"]["podCIDR"], before["spec"]["podCIDR"]);
    assert_eq!(lab.packages("w1"), packages.replace("1.31.4", "1.34.3").replace("v1.31", "v1.34"));
    lab.on("cp", "ls /var/lib/nodeagent/snapshots/etcd-*.db").ok();
    lab.run(REJOIN).exits(0).says("already Ready at 1.34.3");

    assert_eq!(token.len(), 16);
    let stored = "journalctl -o export; find /var/lib/nodeagent /etc/nodeagent /etc/kubernetes /var/log /run/nodeagent-jobs \
                  -type f ! -name '*.deb' ! -name 'etcd-*' ! -name '*.journal' -exec cat {} + || true";
    let events = "id=$(nodeagent operations list w1 -o json | jq -r '.nodes[0].operations[0].id'); cd $NODEAGENT_HOME
                  curl -sS --cacert ca.crt --cert tls.crt --key tls.key https://10.77.0.11:10280/v1/operations/$id/events";
    // Each place must hold a mark of this very run, or finding nothing there would prove nothing.
    for (place, text, mark) in [
        ("the command's output", ran.to_string(), "Reset the node"),
        ("w1's journals and logs", lab.on("w1", stored).stdout, "prepare-upgrade"),
        ("cp's journals and logs", lab.on("cp", stored).stdout, "etcd-snapshot"),
        ("operations", lab.run("nodeagent operations list --all -o json").stdout, "prepare-upgrade"),
        ("the event stream", lab.run(events).stdout, "step-finished"),
        ("the audit", lab.run("nodeagent audit --all --limit 1000").stdout, "succeeded"),
        (
            "Kubernetes Events",
            lab.run("kubectl describe node w1; kubectl get events -A -o yaml").stdout,
            "UpgradeSucceeded",
        ),
        ("the bundle", lab.run("nodeagent doctor w1 --bundle b.tar.gz || true; tar -xzOf b.tar.gz").stdout, "kubelet"),
        ("process lists", lab.run("sort -u processes").stdout, "\njoin\n"),
    ] {
        assert!(text.contains(mark), "{place} lacks {mark:?}");
        assert!(!text.contains(&token), "the token is in {place}");
    }
}

#[test]
fn no_secret_of_a_pod_or_a_setting_is_in_logs_findings_or_the_bundle() {
    let lab = Lab::with_worker("1.32.3+containerd1"); // later ones log less
    lab.on(
        "w1",
        r#"printf 'VAULT_ROLE=hunter2-variable\nKUBELET_EXTRA_ARGS=--manifest-url-header=X-Id:hunter2-flag --v=2\n' >/etc/default/kubelet
           printf 'staticPodURLHeader: {X-Id: [hunter2-header]} # hunter2-comment\n' >>/var/lib/kubelet/config.yaml
           printf '[plugins."io.containerd.grpc.v1.cri".registry.headers]\nX-Id = ["hunter2-registry"]\n' >>/etc/containerd/config.toml
           echo '{"cniVersion": "1.0.0", "name": "other", "type": "bridge", "login": "hunter2-cni"}' >/etc/cni/net.d/99-other.conf
           printf 'Enabled: no\nURIs: http://10.77.0.1/hunter2-path/deb/\n' >/etc/apt/sources.list.d/other.sources
           systemctl restart containerd kubelet"#,
    )
    .ok();
    let sleep = json!(["sleep", "999"]);
    let failing = |script: &str| json!({"exec": {"command": ["sh", "-c", script]}, "periodSeconds": 1});
    let url = json!({"httpGet": {"port": 9, "path": "/hunter2-probe?key=hunter2-query"}, "periodSeconds": 1});
    for (name, mut container) in [
        ("broken", json!({"command": ["/none -phunter2-command"], "env": [{"name": "DB", "value": "hunter2-env"}]})),
        ("script", json!({"command": ["/none", "a}\n\" hunter2-argument\nhunter2-line"]})),
        ("slow", json!({"command": sleep, "readinessProbe": failing("sleep 5 # hunter2-slow")})),
        ("loud", json!({"command": sleep, "readinessProbe": failing("echo hunter2-output; echo hunter2-more; false")})),
        ("deaf", json!({"command": sleep, "readinessProbe": url})),
        (
            "hooked",
            json!({"command": sleep, "lifecycle": {"postStart": {"exec": {"command": ["false", "hunter2-hook"]}}}}),
        ),
    ] {
        container["name"] = name.into();
        container["image"] = "lab.local/busybox:1".into();
        let spec = json!({"nodeName": "w1", "terminationGracePeriodSeconds": 0, "containers": [container]});
        lab.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}));
    }
    // Or finding none of them below would prove nothing.
    eventually("the node has logged the secrets", || {
        let journal = lab.on("w1", "journalctl -u kubelet -u containerd").ok();
        ["env", "command", "line", "slow", "query", "hook", "registry"]
            .iter()
            .all(|it| journal.contains(&format!("hunter2-{it}")))
    });

    let logs = "nodeagent logs kubelet w1 -n 5000; nodeagent logs containerd w1 -n 5000";
    let all = lab.run(&format!("{logs}; nodeagent doctor w1 --bundle b.tar.gz || true; tar -xzOf b.tar.gz")).ok();
    assert_eq!(all.lines().filter(|line| line.contains("hunter2")).collect::<Vec<_>>(), [""; 0]);
    for evidence in [
        "start failed in pod broken_default",
        "start failed in pod script_default",
        "no such file or directory",
        r#"pod="default/hooked""#,
        "staticPodURLHeader",
        "--v=2",
        "sandbox_image",
        "http://10.77.0.1/core:/stable:/v1.32/deb/",
    ] {
        assert!(all.contains(evidence), "{evidence} is lacking");
    }
}
