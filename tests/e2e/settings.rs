//! The kubelet's configuration, merged three ways.

use nodeagent_tests::lab::{Lab, eventually};

use crate::{IN_PLACE, REJOIN};

const BASE: &str = "/var/lib/nodeagent/kubelet-base.json";

pub fn set_in_cluster(lab: &Lab, pods: u32) {
    let mut map = lab.get("configmap -n kube-system kubelet-config");
    let others = map["data"]["kubelet"].as_str().unwrap().lines().filter(|line| !line.starts_with("maxPods"));
    map["data"]["kubelet"] = format!("{}\nmaxPods: {pods}\n", others.collect::<Vec<_>>().join("\n")).into();
    lab.apply(&map);
}

#[test]
#[ignore = "changes the cluster's configuration; `tests/run --all` runs it"]
fn the_clusters_changes_arrive_local_ones_stay_and_a_true_conflict_is_the_users_to_settle() {
    let lab = Lab::with_worker("1.34.3").for_good();
    let local = r#"printf 'podPidsLimit: 4321\nstaticPodURLHeader: {Authorization: ["Own s3cr3t"]}\n'"#;
    lab.on("w1", &format!("{local} >>/var/lib/kubelet/config.yaml")).ok();
    let upgrade = |command: &str, pods: &str| {
        let client = lab.start_held(&format!("{command} --again --no-probe"), "cordon");
        let record = lab.get("configmap -n nodeagent-system node.w1").to_string();
        lab.release("cordon");
        let ran = client.wait().exits(0).says("podPidsLimit=4321");
        assert!(!format!("{ran}{record}").contains("s3cr3t"), "{ran}");
        assert_eq!(lab.get("node w1")["status"]["capacity"]["pods"], pods);
        lab.on("w1", "grep -e 4321 -e s3cr3t /var/lib/kubelet/config.yaml | wc -l").says("2");
    };
    for (command, pods) in [(IN_PLACE, 150), (IN_PLACE, 200), (REJOIN, 210)] {
        set_in_cluster(&lab, pods);
        upgrade(command, &pods.to_string());
    }

    // The agent learns the base from an upgrade by hand, too.
    set_in_cluster(&lab, 220);
    lab.on("w1", &format!("kubeadm upgrade node; {local} >>/var/lib/kubelet/config.yaml")).ok();
    eventually("the agent has seen it", || lab.on("w1", &format!("grep '\"maxPods\":220' {BASE}")).code == 0);

    // As on a node that 0.5.0 upgraded.
    for (winner, cluster, pods) in [("cluster", 230, "230"), ("node", 240, "230")] {
        set_in_cluster(&lab, cluster);
        lab.on("w1", &format!("rm {BASE}")).ok();
        lab.run(&format!("{IN_PLACE} --again")).exits(3).says(&format!("(cluster: {cluster})")).says("say which wins");
        upgrade(&format!("{IN_PLACE} --kubelet-config-conflicts {winner}"), pods);
    }
    lab.run(&format!("{IN_PLACE} --again --dry-run")).exits(0).says("maxPods=230 (cluster: 240)");
}
