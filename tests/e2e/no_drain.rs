//! Patches that replace the kubelet under running pods.

use nodeagent_tests::lab::{Lab, eventually};
use serde_json::{Value, json};

use crate::{BREAK_INSTALL, IN_PLACE};

/// A pod on `w1`, and a Service of its own for it.
fn serve_alone(lab: &Lab, name: &str, probes: Value) {
    let mut container =
        json!({"name": name, "image": "lab.local/busybox:1", "command": ["httpd", "-f", "-p", "8080", "-h", "/bin"]});
    json_patch::merge(&mut container, &probes);
    let spec = json!({"nodeName": "w1", "terminationGracePeriodSeconds": 0, "containers": [container]});
    lab.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec}),
    );
    lab.run(&format!(
        "kubectl expose pod {name} --port 8080; kubectl wait --for=condition=Ready pod/{name} --timeout=90s"
    ))
    .ok();
}

fn probe() -> Value {
    json!({"tcpSocket": {"port": 8080}})
}

fn containers(lab: &Lab) -> String {
    lab.on("w1", "ctr -n k8s.io tasks list -q | sort").ok()
}

#[test]
fn a_patch_changes_no_container_and_loses_no_request_and_neither_does_its_rollback() {
    let lab = Lab::with_worker("1.34.0");
    let command = format!("{IN_PLACE} --no-drain");
    serve_alone(&lab, "unprobed", json!({}));
    serve_alone(&lab, "probed", json!({"startupProbe": probe()}));
    lab.run(&command).exits(3).says("drained all the same, since Service default/probed").says("is a bare pod");
    lab.run("kubectl delete service probed").ok();
    lab.on("w1", "touch /var/lib/kubelet/config.yaml").ok();
    lab.run(&command).exits(3).says("an edit of /var/lib/kubelet/config.yaml");
    lab.on("w1", "touch -d '1 hour ago' /var/lib/kubelet/config.yaml").ok();
    let traffic = lab.steadily(|| {
        let before = containers(&lab);
        lab.on("w1", BREAK_INSTALL).ok();
        lab.run(&command).exits(5).says("rolled back to 1.34.0");
        lab.on("w1", "rm /usr/local/bin/systemctl").ok();
        let ran = lab.run(&command).exits(0).says("These pods predate the patch: ").says("default/probed");
        assert!(!ran.to_string().contains("had a container restart"), "{ran}");
        assert_eq!(lab.run("kubectl get pods --no-headers | grep -vc '1/1 *Running *0' || true").ok(), "0");
        eventually("the probe pod is gone, and every other container is the same", || containers(&lab) == before);
    });
    assert!(traffic.cordoned.is_empty());
    lab.assert_serves("w1", "1.34.3");
    lab.assert_nothing_is_left_over();
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_service_keeps_an_endpoint_where_the_lapse_comes_late_and_lasts() {
    let lab = Lab::with_worker("1.34.3");
    for node in ["w1", "w2"] {
        let probe = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 15, "successThreshold": 3});
        let container = json!({"name": "it", "image": "lab.local/busybox:1", "command": ["httpd", "-f", "-p", "8080"], "readinessProbe": probe});
        let spec = json!({"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]});
        lab.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node, "labels": {"app": "slow"}}, "spec": spec}));
    }
    lab.run("kubectl create service clusterip slow --tcp 8080; kubectl wait --for=condition=Ready pods --all --timeout=120s").ok();
    let states = lab
        .run(
            r#"kubectl get endpointslices -l kubernetes.io/service-name=slow --watch -o jsonpath='{..conditions.ready}{"\n"}' >states &
               nodeagent upgrade w1 w2 --to 1.34.3 --again --no-drain --max-unavailable 2 --yes >&2; sleep 20; kill $!; cat states"#,
        )
        .ok();
    assert!(states.contains("false") && !states.contains("false false") && states.ends_with("true true"), "{states}");
}

/// Prints for how long, too.
#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_restarted_kubelet_takes_readiness_only_from_pods_with_a_probe() {
    let lab = Lab::with_worker("1.33.4");
    serve_alone(&lab, "unprobed", json!({}));
    serve_alone(&lab, "readiness", json!({"readinessProbe": probe()}));
    serve_alone(&lab, "startup", json!({"startupProbe": probe()}));
    let columns = r#"{.metadata.name} {.status.conditions[?(@.type=="Ready")].status}{"\n"}"#;
    let watch = format!(
        r#"(timeout 30 kubectl get pods --watch-only -o jsonpath='{columns}' || true) | while read -r line; do echo "$EPOCHREALTIME $line"; done &
           sleep 1; lab on w1 systemctl restart kubelet; echo "$EPOCHREALTIME kubelet -"; wait"#
    );
    let mut lapsed = std::collections::BTreeSet::new();
    for version in ["1.33.4", "1.33.4", "1.33.4", "1.34.3", "1.34.3", "1.34.3"] {
        lab.run(&format!("nodeagent packages pin {version} w1 --yes")).ok();
        let changes = lab.run(&watch).ok();
        let changes: Vec<Vec<_>> = changes.lines().map(|line| line.split(' ').collect()).collect();
        let restarted: f64 = changes.iter().find(|words| words[1] == "kubelet").unwrap()[0].parse().unwrap();
        for pod in ["unprobed", "readiness", "startup"] {
            let own = changes.iter().filter(|words| words[1] == pod).skip_while(|words| words[2] == "True");
            let times: Vec<_> = own.map(|words| (words[0].parse::<f64>().unwrap(), words[2])).collect();
            let Some((start, _)) = times.first() else { continue };
            let (end, _) = times.iter().find(|(_, status)| *status == "True").unwrap();
            eprintln!(
                "kubelet {version}: {pod} is unready for {:.2} s, from {:.2} s after its start",
                end - start,
                start - restarted
            );
            lapsed.insert(pod);
        }
    }
    assert_eq!(Vec::from_iter(lapsed), ["readiness", "startup"]);
}
