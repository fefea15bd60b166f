//! `config diff` and `config apply`. Modules and the sysctls that are not a network's are the virtual machine's to test.

use nodeagent_tests::lab::{Lab, Ran, eventually};

use crate::{REJOIN, patches::boot_id};

const FILES: &str = "find /etc/containerd /etc/sysctl.d /etc/modules-load.d -type f | sort | xargs md5sum
                     sysctl net.core.somaxconn net.ipv4.ip_local_{port_range,reserved_ports}";

fn with_file(lab: &Lab, command: &str, text: &str) -> Ran {
    std::fs::write(lab.dir.path().join("pool.yaml"), text).unwrap();
    lab.run(&format!("nodeagent config {command} -f pool.yaml"))
}

fn running(lab: &Lab, node: &str) -> serde_json::Value {
    let ask = || lab.run(&format!("kubectl get --raw /api/v1/nodes/{node}/proxy/configz"));
    eventually("the kubelet answers", || ask().code == 0);
    ask().exits(0).json()["kubeletconfig"].take()
}

fn assert_each_kind_comes_and_goes(kind: &str, prepare: &str) {
    let lab = Lab::with_worker(kind);
    let _registry = crate::minors::private_registry(&lab);
    lab.on(
        "w1",
        &format!("echo 'podPidsLimit: 4321' >>/var/lib/kubelet/config.yaml; {prepare} systemctl restart kubelet"),
    )
    .ok();
    let (files, config, boot) = (lab.on("w1", FILES).ok(), running(&lab, "w1"), boot_id(&lab, "w1"));
    let settings = format!(
        "kubelet: {{maxPods: 200, podPidsLimit: 999}}\nsysctls: {{net.core.somaxconn: 777, net.ipv4.ip_local_reserved_ports: 30000-32767}}\n\
         registries:\n  private.example: {{mirrors: ['https://10.77.0.1:5443'], ca: {:?}}}\n",
        lab.run("cat ca").ok()
    );
    let pull = || {
        lab.run(
            r#"kubectl run pulled --image private.example/pause:3.10.1 --overrides '{"spec": {"nodeName": "w1"}}'
               kubectl wait --for=condition=Ready pod/pulled --timeout=60s; kubectl delete pod pulled"#,
        )
    };
    lab.run("nodeagent config diff w1").exits(0).says("kubelet.podPidsLimit=4321");
    with_file(&lab, "diff w1", &settings).exits(4).says("kubelet.maxPods: unset -> 200 (a restart)");

    let least = format!("apply w1 --yes --kubeconfig {}", lab.restricted_kubeconfig(&["maintainers", "configurers"]));
    let traffic = lab.steadily(|| drop(with_file(&lab, &least, &settings).exits(0).says("from the running kubelet")));
    assert_eq!((traffic.cordoned.len(), &running(&lab, "w1")["podPidsLimit"]), (0, &999.into()));
    assert_eq!(lab.on("w1", "sysctl -n net.core.somaxconn").ok(), "777");
    pull().ok();
    lab.run("nodeagent config diff w1").ok();
    lab.on("w1", "sysctl net.core.somaxconn=5").ok();
    lab.run("nodeagent config diff w1").exits(4).says("sysctls.net.core.somaxconn: 5 -> 777");
    lab.run("nodeagent config apply w1 --yes").ok();

    // Fewer pods may turn one away, so that takes a drain.
    let traffic = lab.steadily(|| {
        with_file(&lab, "apply w1 --yes", "{kubelet: {}, registries: {}, sysctls: {}}").exits(0).says("(a drain)");
    });
    assert_eq!(traffic.cordoned, ["w1"]);
    assert_eq!((lab.on("w1", FILES).ok(), running(&lab, "w1"), boot_id(&lab, "w1")), (files, config, boot));
    lab.assert_nothing_is_left_over();
}

#[test]
fn each_kind_of_setting_is_applied_and_removed() {
    assert_each_kind_comes_and_goes("1.34.3", "");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn containerd_1_is_told_where_registries_are_kept_and_then_told_no_more() {
    let as_shipped = "cd /etc/containerd; rm -r certs.d; sed -i '/\\.registry\\]\\|config_path/d' config.toml; systemctl restart containerd;";
    assert_each_kind_comes_and_goes("1.34.3+containerd1", as_shipped);
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_bad_setting_is_refused_or_taken_back_and_reaches_no_second_node() {
    let lab = Lab::with_worker("1.34.3").and_worker("w3", "1.34.3");
    let state = || ["w1", "w3"].map(|node| (lab.on(node, FILES).ok(), running(&lab, node)));
    let (before, apply) = (state(), "apply w1 w3 --yes --verify-timeout 15s");
    for (text, code, why) in [
        ("sysctl: {a.b: 1}", 2, "sysctl"),
        ("kubelet: {maxpods: 50}", 3, "no setting maxpods"),
        ("kubelet: {maxPods: many}", 3, "maxPods"),
        ("kubelet: {imageGCHighThresholdPercent: 900}", 3, "imageGCHighThresholdPercent"),
        ("kubelet: {kubeReserved: {memory: 900Ti}}", 3, "more memory than the node has"),
        ("sysctls: {net.core.somaxcon: 5}", 3, "unknown to this kernel"),
        ("modules: [no_such_module]", 3, "no_such_module"),
        ("registries: {lab.local: {mirrors: ['https://a.example']}}", 3, "was not written by nodeagent"),
    ] {
        with_file(&lab, apply, text).exits(code).says(why);
    }
    lab.steadily(|| {
        for (text, why) in [
            ("sysctls: {net.core.somaxconn: 777, net.ipv4.ip_local_port_range: 9 1}", "the kernel refuses"),
            ("kubelet: {port: 10280}", "all was put back: kubelet.port"),
            ("kubelet: {maxPods: 2}", "all was put back: kubelet.maxPods"),
        ] {
            eprintln!("{}", with_file(&lab, apply, text).exits(5).says(why));
            assert_eq!(state(), before);
            lab.run("nodeagent rollouts abort --yes; nodeagent config diff w1 w3").ok();
        }
    });
    assert!(!lab.run("nodeagent operations list w3").ok().contains("apply settings"));
    lab.assert_serves("w1", "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_pools_settings_outlast_upgrades_and_reach_a_node_that_is_added() {
    let lab = Lab::with_worker("1.33.4").for_good();
    lab.run("kubectl label node w1 pool=gpu").ok();
    with_file(&lab, "apply -l pool=gpu --yes", "kubelet: {maxPods: 200}\nsysctls: {net.core.somaxconn: 777}\nregistries: {r.example: {mirrors: 'http://10.77.0.1'}}").ok();
    lab.create("w3", "1.34.3");
    for (command, node) in [
        ("nodeagent upgrade w1 --to 1.34.0 --yes", "w1"),
        (REJOIN, "w1"),
        ("nodeagent add --agent w3=10.77.0.13 --label pool=gpu --yes", "w3"),
    ] {
        lab.run(&format!("{command}; nodeagent config diff --all")).ok();
        assert_eq!(
            (&running(&lab, node)["maxPods"], &*lab.on(node, "sysctl -n net.core.somaxconn").ok()),
            (&200.into(), "777")
        );
    }
    assert_eq!(running(&lab, "w2")["maxPods"], 110);

    // The cluster's own configuration arrives, but not over the pool's.
    crate::settings::set_in_cluster(&lab, 150);
    lab.run("nodeagent config diff --all").exits(4);
    lab.run("nodeagent config apply w1 w2 --yes").ok();
    assert_eq!(["w1", "w2"].map(|node| running(&lab, node)["maxPods"].clone()), [200, 150]);
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn control_planes_follow_kubeadm_config_and_one_that_it_breaks_goes_back() {
    let lab = Lab::of_its_own(&[], "1.34.3");
    let original = lab.get("configmap -n kube-system kubeadm-config")["data"]["ClusterConfiguration"].take();
    let set = |apiserver: &str| {
        let text = original.as_str().unwrap().replace("\n  certSANs:\n  - localhost", &format!(" {apiserver}"));
        assert!(text.contains(apiserver), "{text}");
        let patch = serde_json::json!({"data": {"ClusterConfiguration": text}}).to_string();
        std::fs::write(lab.dir.path().join("patch.json"), patch).unwrap();
        lab.run("kubectl -n kube-system patch configmap kubeadm-config --patch-file patch.json").ok();
    };
    let state = || {
        let names = "openssl s_client -connect 10.77.0.10:6443 </dev/null 2>/dev/null | openssl x509 -noout -ext subjectAltName";
        lab.on("cp", "pgrep -a kube-apiserver | cut -d' ' -f2-").ok() + &lab.run(names).ok()
    };
    let (before, apply) = (state(), "nodeagent config apply --all --yes");
    lab.run("nodeagent config diff --all").ok();
    with_file(&lab, "apply cp --yes", "kubelet: {staticPodPath: ''}").exits(3).says("would stop the static pod");
    lab.steadily(|| {
        set("{certSANs: [localhost, api.example], extraArgs: [{name: event-ttl, value: 2h}]}");
        lab.run("nodeagent config diff --all").exits(4).says("kube-apiserver --event-ttl: unset -> 2h");
        eprintln!("{}", lab.run(apply).exits(0));
        let changed = state();
        assert!(changed.contains("--event-ttl=2h") && changed.contains("DNS:api.example"), "{changed}");

        set("{certSANs: [localhost, api.example], extraArgs: [{name: event-ttl, value: never}]}");
        eprintln!("{}", lab.run(apply).exits(5).says("kube-apiserver keeps exiting"));
        assert_eq!(state(), changed);

        // It answers all who have credentials, and the kubelet has none.
        set("{certSANs: [localhost, api.example], extraArgs: [{name: event-ttl, value: 2h}, {name: anonymous-auth, value: 'false'}]}");
        lab.run(apply).exits(5).says("does not pass the kubelet's probes");
        assert_eq!(state(), changed);

        // As on a cluster that has had both since before the agent.
        set("{certSANs: [localhost, api.example], extraArgs: [{name: event-ttl, value: 2h}]}");
        lab.on("cp", "rm /var/lib/nodeagent/settings.json; systemctl restart nodeagent").ok();
        eventually("the agent has looked", || lab.on("cp", "test -e /var/lib/nodeagent/settings.json").code == 0);
        set("{certSANs: [localhost]}");
        lab.run(&format!("{apply}; nodeagent config diff --all")).ok();
    });
    assert_eq!(
        state().split([' ', ',']).collect::<std::collections::BTreeSet<_>>(),
        before.split([' ', ',']).collect()
    );
}
