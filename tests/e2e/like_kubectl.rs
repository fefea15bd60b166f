//! `label`, `taint` and `drain` beside the real kubectl. kubectl works on `w8` and nodeagent on `w9`, which start alike.

use nodeagent_tests::lab::Lab;
use serde_json::{Value, json};

fn twins() -> Lab {
    let mut lab = Lab::shared();
    ["w8", "w9"].into_iter().for_each(|name| lab.add_bare_node(name));
    lab
}

fn labels_and_taints(node: &Value) -> Value {
    let own = |taint: &&Value| !taint["key"].as_str().unwrap().starts_with("node.kubernetes.io/");
    json!([
        node["metadata"]["labels"],
        node["spec"]["taints"].as_array().into_iter().flatten().filter(own).collect::<Vec<_>>()
    ])
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn labels_and_taints_end_as_with_kubectl_and_survive_other_writers() {
    let lab = twins();
    for (line, succeeds) in [
        ("label a=1 example.com/b=", true),
        ("label a=1", true),
        ("label c=3 a=2", false),
        ("label a=2 --overwrite", true),
        ("label absent- example.com/b-", true),
        ("label d=1 d-", false),
        ("label d=1=2", false),
        ("label d=x-", false),
        ("label -bad.example/d=1", false),
        ("label d=1 stray", false),
        ("label d=1 d=2", true),
        ("taint a=1:NoSchedule b:PreferNoSchedule", true),
        ("taint a=1:NoSchedule", false),
        ("taint a=1:NoExecute", true),
        ("taint b=2:PreferNoSchedule --overwrite", true),
        ("taint c:NoSchedule c=1:NoSchedule", false),
        ("taint c:NoSchedule c-", false),
        ("taint c=1", false),
        ("taint c:Never", false),
        ("taint c:noschedule", false),
        ("taint c:NoSchedule absent-", false),
        ("taint b:NoSchedule-", false),
        ("taint a=1-", false),
        ("taint c:NoSchedule b=other:PreferNoSchedule-", true),
        ("taint a:NoExecute-", true),
        ("taint a:PreferNoSchedule", true),
        ("taint a-", true),
    ] {
        let (verb, changes) = line.split_once(' ').unwrap();
        let (theirs, ours) =
            (lab.run(&format!("kubectl {verb} node w8 {changes}")), lab.run(&format!("nodeagent {verb} w9 {changes}")));
        assert_eq!((theirs.code == 0, ours.code == 0), (succeeds, succeeds), "{theirs}\n{ours}");
        assert!([0, 2, 3].contains(&ours.code), "{ours}");
        let both = &lab.get("nodes w8 w9")["items"];
        assert_eq!(labels_and_taints(&both[0]), labels_and_taints(&both[1]), "after {line}");
    }

    // A patch replaces the whole list of taints, so writers that did not compare first would lose one another's.
    lab.run("for n in $(seq 12); do nodeagent taint node w9 t$n:NoSchedule & pids+=($!); done; for p in ${pids[@]}; do wait $p; done").ok();
    assert_eq!(labels_and_taints(&lab.get("node w9"))[1].as_array().unwrap().len(), 13);
    lab.run("nodeagent label w9 e=1; nodeagent label w8 w9 e=2").exits(3).says("w9: the label e already has");
    assert_eq!(lab.get("nodes -l e")["items"].as_array().unwrap().len(), 1);
}

/// Each is one pod on both nodes, named for what a drain has to decide about it.
fn place_pods(lab: &Lab, kinds: &str) {
    let keeper = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "kube-root-ca.crt", "controller": true,
        "uid": lab.get("configmap kube-root-ca.crt")["metadata"]["uid"]}]);
    let pod = |(node, kind): (&str, &str)| {
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {
                "name": format!("{kind}-{node}"), "labels": {"kind": kind, "node": node},
                "ownerReferences": (!["bare", "ended"].contains(&kind)).then_some(&keeper),
            },
            "spec": {
                "nodeName": node, "terminationGracePeriodSeconds": 0,
                "volumes": matches!(kind, "scratch" | "ended").then(|| json!([{"name": "v", "emptyDir": {}}])),
                "containers": [{"name": "main", "image": "lab.local/busybox:1"}],
            },
        })
    };
    let pods: Vec<_> =
        ["w8", "w9"].into_iter().flat_map(|node| kinds.split(' ').map(move |kind| (node, kind))).map(pod).collect();
    lab.run("kubectl delete pods --all --force; kubectl uncordon w8 w9").ok();
    lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}));
    for (kind, phase) in
        [("ended", "Succeeded"), ("budgeted", "Running")].into_iter().filter(|(kind, _)| kinds.contains(kind))
    {
        let status = json!({"status": {"phase": phase, "conditions": [{"type": "Ready", "status": "True"}]}});
        lab.run(&format!("kubectl patch pods {kind}-w8 {kind}-w9 --subresource status -p '{status}'")).ok();
    }
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn drains_end_as_with_kubectl() {
    let lab = twins();
    let room = json!({"status": {"capacity": {"pods": "110"}, "allocatable": {"pods": "110"}}});
    lab.run(&format!("kubectl patch nodes w8 w9 --subresource status -p '{room}'")).ok();
    lab.run("kubectl create pdb all --selector kind=budgeted --min-available 2").ok();
    nodeagent_tests::lab::eventually("both have DaemonSet pods", || {
        lab.run("kubectl -n kube-system get pods -o wide | grep -c 'pod-network.* w[89] '").stdout.trim() == "2"
    });
    for (kinds, flags, left) in [
        ("owned ended", "", Err("ended owned")),
        ("owned ended", "--ignore-daemonsets", Ok("")),
        ("owned bare", "--ignore-daemonsets", Err("bare owned")),
        ("owned bare scratch", "--ignore-daemonsets --force", Err("bare owned scratch")),
        ("owned bare scratch", "--ignore-daemonsets --force --delete-emptydir-data", Ok("")),
        ("owned bare", "--pod-selector kind=owned", Ok("bare")),
        ("budgeted", "--ignore-daemonsets --timeout 2s", Err("budgeted")),
        ("budgeted", "--ignore-daemonsets --disable-eviction", Ok("")),
    ] {
        place_pods(&lab, kinds);
        for (node, command) in [("w8", "kubectl drain w8"), ("w9", "nodeagent drain w9 --yes")] {
            let ran = lab.run(&format!("{command} {flags}"));
            let still = lab.run(&format!("kubectl get pods -l node={node} -o jsonpath={{..labels.kind}}")).ok();
            assert_eq!(if ran.code == 0 { Ok(&*still) } else { Err(&*still) }, left, "{ran}");
            // The one difference: kubectl leaves its cordon behind after a refusal.
            assert_eq!(lab.is_cordoned(node), left.is_ok() || node == "w8", "{ran}");
        }
    }
}
