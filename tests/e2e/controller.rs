//! What a policy brings about on a real cluster, with no command after `kubectl apply`.

use std::{
    collections::BTreeSet,
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use nodeagent_tests::lab::{Lab, eventually, source};
use serde_json::{Value, json};

use crate::patches::{versions, with_updates};

pub const QUICK: &str = "checkEvery: 15s";
pub const OURS: &str = "kubectl -n nodeagent-controller";

pub fn install(lab: &Lab, settings: &str) {
    std::fs::write(lab.dir.path().join("settings.yaml"), format!("{QUICK}\n{settings}")).unwrap();
    lab.run("nodeagent controller install --settings settings.yaml --yes").ok();
}

fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "nodeagent.internal/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn declare(lab: &Lab, spec: Value) {
    lab.apply(&resource("MaintenancePolicy", "default", spec));
}

pub fn create(lab: &Lab, name: &str, spec: Value) {
    lab.apply(&resource("Rollout", name, spec));
}

/// The reason and message of a condition that is true. Nothing too while the apiserver is away.
pub fn condition(lab: &Lab, of: &str, kind: &str) -> String {
    let path =
        format!(r#"{{range .status.conditions[?(@.type=="{kind}")]}}{{.status}} {{.reason}}: {{.message}}{{end}}"#);
    let found = lab.run(&format!("kubectl get {of} --request-timeout 5s -o jsonpath='{path}'")).stdout;
    found.strip_prefix("True ").unwrap_or_default().into()
}

pub fn phases(lab: &Lab) -> String {
    lab.run("kubectl get nodero --sort-by .metadata.creationTimestamp -o jsonpath='{.items[*].status.phase}'").stdout
}

/// Waits for up to a quarter of an hour, and shows what the controller says if that is in vain.
#[track_caller]
pub fn until(lab: &Lab, what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        let said = || {
            lab.run(&format!(
                "kubectl get nodeagent -o wide; {OURS} logs deploy/nodeagent-controller --all-pods --tail 30"
            ))
        };
        assert!(started.elapsed() < Duration::from_secs(900), "gave up waiting until {what}:\n{}", said());
        sleep(Duration::from_secs(2));
    }
}

fn cordon_times(lab: &Lab) -> Vec<Timestamp> {
    let events = lab.get("events --field-selector reason=NodeNotSchedulable")["items"].take();
    events.as_array().unwrap().iter().map(|it| it["firstTimestamp"].as_str().unwrap().parse().unwrap()).collect()
}

fn assert_bad_resources_are_refused(lab: &Lab) {
    let policy = |spec| resource("MaintenancePolicy", "default", spec);
    let reboot = |more: Value| {
        let mut spec = json!({"nodes": ["w1"], "changes": {"reboot": "Always"}});
        json_patch::merge(&mut spec, &more);
        resource("Rollout", "bad", spec)
    };
    for (object, field) in [
        (resource("MaintenancePolicy", "second", json!({})), "default"),
        (policy(json!({"kubernetes": {"version": 1.3}})), "spec.kubernetes.version"),
        (policy(json!({"kubernetes": {"version": "latest"}})), "spec.kubernetes.version"),
        (policy(json!({"windows": ["Sat 22:00-06:00 Europe/Berlim"]})), "spec.windows[0]"),
        (policy(json!({"windows": ["Sat 25:00-06:00 UTC"]})), "spec.windows[0]"),
        (
            policy(json!({"freezes": [{"from": "2030-01-02T00:00:00Z", "until": "2030-01-01T00:00:00Z"}]})),
            "spec.freezes[0]",
        ),
        (policy(json!({"pace": {"maxUnavailable": 0}})), "spec.pace.maxUnavailable"),
        (policy(json!({"pace": {"maxUnavailable": "120%"}})), "spec.pace.maxUnavailable"),
        (policy(json!({"etcd": {"backupEvery": "1d"}})), "spec.etcd.backupEvery"),
        (policy(json!({"repair": {"upTo": "Replace"}})), "spec.repair.upTo"),
        (policy(json!({"gates": [{"url": "http://192.0.2.1"}]})), "spec.gates[0]"),
        (reboot(json!({"selector": {}})), "selector"),
        (reboot(json!({"changes": {"os": {}}})), "spec.changes"),
    ] {
        std::fs::write(lab.dir.path().join("bad.json"), object.to_string()).unwrap();
        let refusal = lab.run("kubectl apply -f bad.json").exits(1);
        assert!(refusal.stderr.contains(field), "{refusal}");
    }
}

#[test]
fn it_installs_with_no_registry_refuses_bad_resources_and_follows_a_policy() {
    let lab = with_updates(Lab::with_worker("1.34.3").for_good(), "security", "w1");
    install(&lab, "");
    assert_bad_resources_are_refused(&lab);
    declare(&lab, json!({"os": {}}));
    until(&lab, "it has landed", || phases(&lab) == "Succeeded");
    assert!(versions(&lab, "w1").ends_with("tls=2") && !lab.is_cordoned("w1"));
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_patch_waits_out_a_freeze_and_lands_inside_its_window() {
    let lab = with_updates(Lab::with_worker("1.34.3").for_good(), "security", "w1");
    install(&lab, "");
    let traffic = lab.steadily(|| {
        let thaw = Timestamp::now() + SignedDuration::from_secs(25);
        let opens = Timestamp::from_second((thaw.as_second() + 65) / 60 * 60).unwrap();
        let [from, to] = [opens, opens + SignedDuration::from_hours(1)].map(|at| at.strftime("%H:%M").to_string());
        let freeze = json!({"from": "2020-01-01T00:00:00Z", "until": thaw, "reason": "the sale"});
        declare(&lab, json!({"os": {}, "windows": [format!("{from}-{to} UTC")], "freezes": [freeze], "pace": {"canaryWait": "48h"}}));
        lab.run("ln -s $(command -v nodeagent) kubectl-nodeagent; PATH=.:$PATH kubectl nodeagent reboot w1 --dry-run")
            .exits(0)
            .says("the sale");
        until(&lab, "it has landed", || phases(&lab) == "Succeeded");
        assert!(cordon_times(&lab).iter().all(|at| *at >= opens));
        let started = lab.run("nodeagent rollouts list -o json").exits(0).json()["rollouts"][0]["created"].take();
        assert!(started.as_str().unwrap().parse::<Timestamp>().unwrap() >= opens, "{started}");
    });
    assert_eq!(traffic.cordoned, ["w1"]);
    assert!(versions(&lab, "w1").ends_with("tls=2"));
    lab.run("kubectl wait maintenancepolicy/default --for=condition=Ready; kubectl get nodeagent")
        .exits(0)
        .says("UpToDate");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn the_cluster_goes_up_a_minor_while_the_controller_is_killed_now_and_then() {
    let lab = Lab::of_its_own(&[], "1.32.3").and_worker("w1", "1.32.3");
    install(&lab, "");
    let mut seen = BTreeSet::new();
    let mut kills = 0;
    lab.steadily(|| {
        declare(&lab, json!({"kubernetes": {"version": "1.33"}}));
        until(&lab, "it is up to date", || {
            // Once in the middle of each node's job.
            let cordoned = lab
                .run("kubectl get nodes --field-selector spec.unschedulable=true -o name --request-timeout 5s")
                .stdout;
            if !cordoned.is_empty() && seen.insert(cordoned) {
                sleep(Duration::from_secs(4 * kills as u64));
                let kill = |node: &&str| lab.on(node, "pkill -KILL -f '^/nodeagent controller run'").code == 0;
                kills += usize::from(["cp", "w1", "w2"].into_iter().filter(kill).count() > 0);
            }
            assert_eq!(condition(&lab, "mpol default", "Stalled"), "");
            condition(&lab, "mpol default", "Ready").starts_with("UpToDate")
        });
    });
    eprintln!("killed {kills} times");
    assert!(kills >= 2);
    assert_eq!(
        lab.run("kubectl get nodes -o jsonpath='{.items[*].status.nodeInfo.kubeletVersion}'").ok(),
        ["v1.33.4"; 3].join(" ")
    );
    assert!(phases(&lab) == "Succeeded" && !["cp", "w1", "w2"].iter().any(|node| lab.is_cordoned(node)));
    lab.assert_serves("w1", "1.33.4");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_bad_canary_stalls_the_policy_once_and_a_corrected_policy_carries_on() {
    let lab = with_updates(Lab::with_worker("1.34.0").for_good(), "bad", "w1");
    let hook = "import http.server as h
class Hook(h.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers['content-length'])).decode(), flush=True)
        self.send_response(204); self.end_headers()
h.HTTPServer(('10.77.0.1', 8099), Hook).serve_forever()";
    std::fs::write(lab.dir.path().join("hook.py"), hook).unwrap();
    let routes = r#"{range .items[*]}route add {.spec.podCIDR} via {.status.addresses[0].address}{"\n"}{end}"#;
    lab.run(&format!("kubectl get nodes -o jsonpath='{routes}' | ip -batch -")).ok();
    let _hook = lab.spawn("timeout 1200 python3 hook.py >calls");
    install(&lab, "webhook: {url: 'http://10.77.0.1:8099/'}");
    let mut policy =
        json!({"kubernetes": {"version": "1.34"}, "os": {}, "pace": {"canary": 1}, "drain": {"verifyTimeout": "20s"}});
    let traffic = lab.steadily(|| {
        declare(&lab, policy.clone());
        until(&lab, "it has stalled", || !condition(&lab, "mpol default", "Stalled").is_empty());
        let why = condition(&lab, "mpol default", "Stalled");
        assert!(why.starts_with("NodeFailed") && why.contains("w1") && why.contains("probe"), "{why}");
        eventually("the webhook is called", || lab.run("grep NodeFailed calls").code == 0);
        lab.run(&format!("{OURS} delete pods --all; {OURS} rollout status deploy/nodeagent-controller; sleep 40")).ok();
        assert_eq!((condition(&lab, "mpol default", "Stalled"), lab.run("wc -l <calls").ok()), (why, "1".into()));

        policy.as_object_mut().unwrap().remove("os");
        declare(&lab, policy.clone());
        until(&lab, "it has carried on", || phases(&lab).ends_with("Succeeded"));
    });
    assert_eq!((traffic.cordoned, phases(&lab)), (vec!["w1".to_owned(); 2], "Aborted Aborted Succeeded".into()));
    assert!(versions(&lab, "w1").ends_with("tls=1"));
    lab.assert_serves("w1", "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn certificates_are_renewed_backups_pruned_a_cni_file_repaired_and_a_restore_suspends_it_all() {
    let lab = Lab::with_worker("1.34.3").for_good();
    install(&lab, "");
    lab.run(&format!(
        "lab on cp bash -s /etc/kubernetes/pki $(date -ud +10days +%Y%m%d%H%M%SZ) <{}",
        source("tests/faults/expire-certificates")
    ))
    .ok();
    let is_renewed = || {
        lab.on("cp", "for file in /etc/kubernetes/pki/apiserver.crt /var/lib/kubelet/pki/kubelet{.crt,-client-current.pem}; do openssl x509 -checkend 8640000 <$file; done").code == 0
    };
    let kept =
        |node: &str| lab.on(node, "find /var/lib/nodeagent/cluster-backups -type f -printf '%f\\n' | sort").stdout;
    assert!(!is_renewed());
    lab.on("w1", "echo '{' >/etc/cni/net.d/00-cut.conf").ok();
    let traffic = lab.steadily(|| {
        declare(
            &lab,
            json!({"certificates": {}, "etcd": {"backupEvery": "15s", "keep": 2}, "repair": {"after": "10s"}}),
        );
        until(&lab, "there is a backup", || !kept("cp").is_empty());
        let first = kept("cp").lines().next().unwrap().to_owned();
        until(&lab, "the certificates are renewed", is_renewed);
        until(&lab, "the file is gone", || lab.on("w1", "test -e /etc/cni/net.d/00-cut.conf").code == 1);
        until(&lab, "the first backup is pruned", || !kept("cp").contains(&first) && kept("cp").lines().count() == 2);
        until(&lab, "w1 has them too", || kept("w1") == kept("cp"));
        until(&lab, "all is well", || condition(&lab, "mpol default", "Degraded").is_empty());
    });
    assert_eq!(traffic.cordoned, [""; 0]);
    lab.assert_serves("w1", "1.34.3");
    lab.run("kubectl get events -o jsonpath='{.items[*].reason}'")
        .exits(0)
        .says("CertificatesRenewed")
        .says("Repaired");

    // All that an operator has is enough to make this one.
    let forged =
        lab.on("cp", "echo /var/lib/nodeagent/cluster-backups/*/regular").ok() + "/29990101T000000Z-1-cp.tar.age";
    lab.run(&format!(
        "mkdir -p kubernetes/pki; lab on cp cat /etc/kubernetes/pki/ca.crt >kubernetes/pki/ca.crt; : >etcd.db
         tar -c kubernetes etcd.db | age -R $NODEAGENT_HOME/backup.pub | lab on cp dd of={forged}"
    ))
    .ok();
    lab.run("nodeagent etcd restore nodes:// --yes").exits(3).says("nothing shows that a control plane made it");
    lab.on("cp", &format!("rm {forged}")).ok();
    lab.run("kubectl patch mpol default --type merge -p '{\"spec\": {\"suspend\": true}}'; sleep 5; nodeagent etcd restore nodes:// --yes").ok();
    until(&lab, "the policy is suspended", || condition(&lab, "mpol default", "Stalled").starts_with("Restored"));
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_rollout_and_a_command_wait_for_an_objects_field() {
    let lab = Lab::with_worker("1.34.3").for_good();
    install(&lab, "");
    lab.run("kubectl create configmap ceph --from-literal health=WARN").ok();
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": "default", "name": "ceph", "path": ".data.health", "equals": "OK"});
    create(&lab, "reboot", json!({"nodes": ["w1"], "changes": {"reboot": "Always"}, "gates": [{"object": object}]}));
    until(&lab, "it lacks the right", || condition(&lab, "nodero reboot", "Reconciling").contains("forbidden"));
    lab.run(
        "kubectl create clusterrole ceph --verb get --resource configmaps --resource-name ceph
         kubectl label clusterrole ceph nodeagent.internal/aggregate-to-gates=true",
    )
    .ok();
    until(&lab, "the gate is closed", || condition(&lab, "nodero reboot", "Reconciling").contains("WARN"));
    lab.run("nodeagent reboot w2 --yes --gate-timeout 1s --gate-object 'v1 ConfigMap default/ceph .data.health=OK'")
        .exits(3)
        .says("WARN");
    lab.run("nodeagent rollouts abort --yes").ok();
    lab.run("nodeagent reboot w2 --dry-run --freeze 2020-01-01T00:00Z/2999-01-01T00:00Z").exits(0).says("2999");
    let traffic = lab.steadily(|| {
        lab.run(r#"kubectl patch configmap ceph -p '{"data": {"health": "OK"}}'; kubectl wait nodero/reboot --for=condition=Ready --timeout=5m"#).ok();
    });
    assert_eq!(traffic.cordoned, ["w1"]);
}
