//! What ships for Prometheus, Grafana and Argo CD, against the real Prometheus and Lua.

use nodeagent_tests::lab::{Lab, source};
use serde_json::{Value, json};

use crate::{
    controller::{condition, create, declare, install, until},
    patches::with_updates,
};

fn query(lab: &Lab, expression: &str) -> Vec<Value> {
    std::fs::write(lab.dir.path().join("query"), expression).unwrap();
    let answer = lab.run("curl -s --data-urlencode query@query 10.77.0.12:9090/api/v1/query").stdout;
    serde_json::from_str::<Value>(&answer).unwrap_or_default()["data"]["result"].as_array().cloned().unwrap_or_default()
}

/// As Argo CD runs it: on a table `obj`, with no library but the basic one.
fn argo_health(lab: &Lab, of: &str) -> String {
    fn lua(value: &Value) -> String {
        match value {
            Value::Object(all) => {
                format!("{{{}}}", String::from_iter(all.iter().map(|(key, it)| format!("[{key:?}]={},", lua(it)))))
            }
            Value::Array(all) => format!("{{{}}}", String::from_iter(all.iter().map(|it| lua(it) + ","))),
            Value::Null => "nil".into(),
            plain => plain.to_string(),
        }
    }
    let patch = format!(
        "kubectl create configmap a --dry-run=client -o json | kubectl patch --local -f - -o json --patch-file {}",
        source("packaging/argocd-health.yaml")
    );
    let (object, checks) = (lab.get(of), lab.run(&patch).exits(0).json());
    let check = checks["data"]
        [format!("resource.customizations.health.nodeagent.internal_{}", object["kind"].as_str().unwrap())]
    .as_str()
    .unwrap();
    let program =
        format!("print(setfenv(function() {check} end, {{obj = {}, ipairs = ipairs}})().status)", lua(&object));
    std::fs::write(lab.dir.path().join("health.lua"), program).unwrap();
    lab.run("lab on w2 lua5.1 - <health.lua").ok()
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn prometheus_scrapes_the_fleet_an_alert_fires_and_every_panel_has_data() {
    let lab = with_updates(Lab::with_worker("1.34.3").for_good(), "security", "w1");
    lab.lab(&["add_debs", "w2", "trixie", "lua5.1"]);
    install(&lab, "");
    declare(&lab, json!({"etcd": {}}));
    create(&lab, "waits", json!({"nodes": ["w1"], "changes": {"reboot": "Always"}, "state": "Plan"}));
    create(&lab, "mistyped", json!({"selector": {"matchLabels": {"a": "b"}}, "changes": {"reboot": "Always"}}));
    lab.run(&format!(
        "cp -r {} monitoring; nodeagent identity issue-user prometheus --role viewer --out monitoring/nodeagent
         cp $KUBECONFIG monitoring/kubeconfig; tar -c monitoring | lab on w2 tar -x -C /run",
        source("packaging/monitoring")
    ))
    .ok();
    // It runs outside a pod, and the test has no ten minutes for an alert to be pending.
    lab.on(
        "w2",
        r"cd /run/monitoring; promtool test rules rules-test.yaml
          sed -i 's/30s/3s/g; s/^\( *\)- role: .*/&\n\1  kubeconfig_file: kubeconfig/' prometheus.yaml; sed -i 's/for: 10m/for: 10s/' rules.yaml
          systemd-run -u scraper -p RuntimeMaxSec=900 prometheus --config.file $PWD/prometheus.yaml --storage.tsdb.path $PWD/data",
    )
    .ok();
    until(&lab, "three agents and two replicas are up", || query(&lab, "up == 1").len() == 5);
    until(&lab, "all nodes are looked at", || query(&lab, "nodeagent_node_drift").len() == 3);
    let alerts = || query(&lab, r#"ALERTS{alertname="NodeagentNodeBroken", alertstate="firing"}"#);
    assert_eq!(alerts(), Vec::<Value>::new());
    lab.on("w1", "echo '{' >/etc/cni/net.d/00-cut.conf").ok();
    until(&lab, "the alert fires", || {
        alerts().iter().any(|it| it["metric"]["node"] == "w1" && it["metric"]["id"] == "cni-stale-config")
    });
    assert!(condition(&lab, "node w1", "NodeagentProblem").contains("cni-stale-config"));

    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(source("packaging/monitoring/dashboard.json")).unwrap()).unwrap();
    let targets = Vec::from_iter(
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap()),
    );
    let empty =
        Vec::from_iter(targets.iter().map(|it| it["expr"].as_str().unwrap()).filter(|it| query(&lab, it).is_empty()));
    assert!(!targets.is_empty() && empty.is_empty(), "{empty:?}");
    assert_eq!(
        ["mpol default", "nodero waits", "nodero mistyped"].map(|of| argo_health(&lab, of)),
        ["Healthy", "Suspended", "Degraded"]
    );
}
