//! Other programs against the API of a real agent.

use nodeagent_tests::lab::{Lab, built, eventually, source};

const CURL: &str =
    "curl -fsS --cacert $NODEAGENT_HOME/ca.crt --cert $NODEAGENT_HOME/tls.crt --key $NODEAGENT_HOME/tls.key";
const W1: &str = "https://10.77.0.11:10280";

#[test]
#[ignore = "`tests/run --all` runs it"]
fn the_manuals_rejoin_works_with_curl_and_other_clients_drive_the_node() {
    let lab = Lab::with_worker("1.34.0");
    let page = include_str!("../../docs/curl.md");
    let script: String = page.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    std::fs::write(lab.dir.path().join("page"), script).unwrap();
    let kubeconfig = lab.restricted_kubeconfig(&["maintainers", "rejoiners"]);
    lab.run(&format!(
        "nodeagent identity issue-user orchestrator --role operator --out identity; mkdir cluster
         for part in certificate-authority:ca.crt client-certificate:tls.crt client-key:tls.key; do
           awk -v key=${{part%:*}}-data: '$1 == key {{ print $2 }}' {kubeconfig} | base64 -d >cluster/${{part#*:}}
         done
         kubectl run moved --image lab.local/busybox:1 --overrides '{{\"spec\": {{\"nodeName\": \"w1\"}}}}'"
    ))
    .ok();
    lab.run("NODE=w1 ADDRESS=10.77.0.11 VERSION=1.34.3 JOB=job-1 IDENTITY=identity CLUSTER=cluster bash page").ok();
    lab.run("kubectl get pod moved").exits(1);
    lab.assert_serves("w1", "1.34.3");

    let (python, driver) = (built("python/bin"), source("tests/api/generated_client.py"));
    lab.run(&format!(
        "{CURL} {W1}/v1/openapi.json >openapi.json; cmp openapi.json {}
         PATH={python}:$PATH openapi-python-client generate --path openapi.json --meta none --fail-on-warning
         PYTHONPATH=. {python}/python {driver} identity 10.77.0.11",
        source("proto/openapi.json")
    ))
    .exits(0)
    .says("succeeded restarted");
    lab.run(&format!("{} identity w1 10.77.0.11", built("examples/restart_kubelet")))
        .exits(0)
        .says("restart kubelet: succeeded");

    lab.run(&format!("{CURL} {W1}/metrics | tee metrics | lab on w1 promtool check metrics; cat metrics"))
        .exits(0)
        .says(r#"nodeagent_operations_total{kind="rejoin",state="succeeded"} 1"#)
        .says(r#"nodeagent_step_duration_seconds_count{step="join"} 1"#)
        .says(r#"nodeagent_unit_active{unit="kubelet"} 1"#)
        .says(r#"package="kubelet",version="1.34.3-1.1"} 1"#)
        .says(r#"nodeagent_certificate_expiry_timestamp_seconds{certificate="nodeagent"}"#);
}

#[test]
#[ignore = "takes a whole core for minutes; `tests/run --sweep` runs it"]
fn slowest_schemathesis_finds_no_server_error_and_no_schema_mismatch() {
    let mut lab = Lab::with_worker("1.34.3");
    let _alone = lab.take_all_cores();
    // With no default route, none of the addresses that it makes up can be dialled.
    lab.on("w1", "ip route del default").ok();
    // A reboot is a valid request, after which the fuzzer would take the agent for dead.
    lab.on("w1", "systemd-run systemd-inhibit --what=shutdown --why=fuzzing sleep infinity").ok();
    eventually("the lock is held", || lab.on("w1", "systemd-inhibit --list | grep fuzzing").code == 0);
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,\
                  response_schema_conformance,negative_data_rejection";
    let ran = lab.run(&format!(
        "{} --config-file {} run {W1}/v1/openapi.json --checks {checks} --max-examples 100 --seed 1 --request-timeout 60 \
           --tls-verify $NODEAGENT_HOME/ca.crt --request-cert $NODEAGENT_HOME/tls.crt --request-cert-key $NODEAGENT_HOME/tls.key",
        built("python/bin/schemathesis"),
        source("tests/api/schemathesis.toml")
    ));
    eprintln!("{ran}");
    ran.exits(0).says(&format!("Tested: {}", nodeagent_daemon::routes().len() - 1));
    lab.run("nodeagent audit --agent w1=10.77.0.11").exits(0);
}
