//! The controller's own life: a new CA, a new program, a revocation, Helm, and its removal.

use nodeagent_proto::VERSION;
use nodeagent_tests::lab::{Kind, Lab, eventually};
use serde_json::json;

use crate::controller::{OURS, condition, create, declare, install, until};

/// Has it begin a drain of `w1` that a budget holds up.
fn hold_a_drain(lab: &Lab) {
    lab.run(
        r#"kubectl create deployment db --image lab.local/busybox:1 --dry-run=client -o json -- sleep 9999 |
             kubectl patch --local -f - -o json -p '{"spec": {"template": {"spec": {"nodeName": "w1", "terminationGracePeriodSeconds": 0}}}}' | kubectl apply -f -
           kubectl rollout status deploy/db; kubectl create pdb db --selector app=db --min-available 1"#,
    )
    .ok();
    create(lab, "reboot", json!({"nodes": ["w1", "w2"], "changes": {"reboot": "Always"}, "drain": {"timeout": "40s"}}));
    until(lab, "it drains", || !condition(lab, "node w1", "DrainInProgress").is_empty());
}

fn assert_is_gone(lab: &Lab) {
    assert!(!lab.is_cordoned("w1") && !lab.is_cordoned("w2"));
    eventually("its pods have gone", || lab.run(&format!("{OURS} get pods -o name")).ok().is_empty());
    assert_eq!(condition(lab, "node w1", "MaintenanceInProgress"), "");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn it_follows_a_new_ca_and_a_self_update_can_be_revoked_and_leaves_no_node_cordoned() {
    let lab = Lab::with_worker("1.34.3").for_good();
    lab.forget_departed();
    install(&lab, "");
    declare(&lab, json!({"etcd": {"backupEvery": "10s", "keep": 1}}));
    let assert_works = || {
        let last = || lab.get("mpol default")["status"]["lastBackup"].take();
        let before = last();
        until(&lab, "it backs up", || last() != before && condition(&lab, "mpol default", "Degraded").is_empty());
    };
    assert_works();
    lab.run("nodeagent identity rotate --yes; nodeagent identity rotate --finish --yes").ok();
    assert_works();

    lab.run(&format!(
        "{{ cat {}; echo newer; }} >newer; nodeagent self-update --all --binary newer --yes",
        lab.program(Kind::Deb)
    ))
    .ok();
    let ends = "for pid in $(pgrep -f '^/nodeagent controller run'); do tail -c6 /proc/$pid/exe; done";
    until(&lab, "both run it", || {
        ["cp", "w1", "w2"].map(|node| lab.on(node, ends).stdout).concat() == "newer\nnewer\n"
    });
    assert_works();

    lab.run("nodeagent identity revoke controller --yes").ok();
    until(&lab, "it is shut out", || condition(&lab, "mpol default", "Degraded").contains("revoked"));
    lab.run("nodeagent controller install --yes").ok();
    assert_works();

    hold_a_drain(&lab);
    eprintln!("{}", lab.run("nodeagent controller uninstall --purge --yes").exits(0));
    assert_is_gone(&lab);
    assert_eq!(lab.run("kubectl get crds,clusterroles -o name | grep -c nodeagent || true").ok(), "0");
}

#[test]
#[ignore = "`tests/run --sweep` runs it, on what packaging/build has made"]
fn slowest_helm_installs_the_released_chart_and_image_upgrades_its_crds_and_uninstalls_mid_drain() {
    let release = std::env::var("NODEAGENT_RELEASE").expect("NODEAGENT_RELEASE names the output of packaging/build");
    let lab = Lab::with_worker("1.34.3").for_good();
    lab.run(&format!(
        "for node in cp w1 w2; do
           lab on $node ctr -n k8s.io images import - <{release}/nodeagent-{VERSION}-oci.tar
         done
         nodeagent controller install --identity-only --yes"
    ))
    .ok();
    let chart = format!("{release}/nodeagent-controller-{VERSION}.tgz");
    let helm = |words: &str| {
        lab.lab(&Vec::from_iter(["helm", "--namespace", "nodeagent-controller"].into_iter().chain(words.split(' '))))
    };
    // An earlier chart, whose CRD lacked a field.
    lab.run(&format!("tar -xf {chart}; sed -i 's/ suspend:/ earlier:/' nodeagent-controller/manifests/crds.yaml")).ok();
    let earlier = lab.dir.path().join("nodeagent-controller").display().to_string();
    helm(&format!("install nodeagent {earlier} --wait --set image.repository=nodeagent.internal/controller"));
    declare(&lab, json!({"kubernetes": {"version": "1.34"}}));
    lab.run("kubectl wait mpol/default --for=condition=Ready --timeout=2m").ok();

    let has_field = || {
        let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/suspend";
        lab.get("crd maintenancepolicies.nodeagent.internal").pointer(field).is_some()
    };
    assert!(!has_field());
    helm(&format!("upgrade nodeagent {chart} --wait --reuse-values --set settings.checkEvery=5s"));
    assert!(has_field());

    hold_a_drain(&lab);
    helm("uninstall nodeagent --wait");
    assert_is_gone(&lab);
    lab.run("nodeagent controller uninstall --purge --yes").ok();
}
