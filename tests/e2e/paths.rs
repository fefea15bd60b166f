//! The whole cluster over two minors.

use nix::sys::signal::Signal;
use nodeagent_host::removed_options::FLAGS;
use nodeagent_tests::lab::{Lab, eventually};

use crate::controller::until;

const ALL: &str = "nodeagent upgrade --all --to 1.34 --strategy auto --backup-dir backups";

#[test]
#[ignore = "`tests/run --all` runs it"]
fn the_real_control_planes_lack_the_flags_that_the_table_says_that_they_removed() {
    let lab = Lab::shared();
    for (release, series) in [("1.31.4", (1, 31)), ("1.33.4", (1, 33))] {
        for (_, component, flags) in FLAGS.iter().filter(|(since, ..)| *since == series) {
            for flag in flags.split_whitespace() {
                let help = |release| lab.on("w2", &format!("/lab/k8s-{release}/bin/{component} --{flag}=1 --help"));
                help(release).exits(1).says("unknown flag");
                assert!(!help("1.29.4").stderr.contains("unknown flag"), "{flag}");
            }
        }
    }
}

#[test]
#[ignore = "takes ten minutes; `tests/run --all` runs it"]
fn two_minors_are_checked_first_and_cost_each_worker_one_drain() {
    let lab = Lab::of_its_own(&[], "1.32.3").and_worker("w1", "1.32.3");
    let edit = |how: &str| {
        lab.run(&format!(
            "kubectl -n kube-system get configmap kubeadm-config -o yaml | sed '{how}' | kubectl replace -f -"
        ))
        .ok()
    };
    let (manifest, beta) = ("/etc/kubernetes/manifests/kube-apiserver.yaml", "admissionregistration.k8s.io/v1beta1");
    let restart_with = |how: &str| {
        let script = format!(
            "old=$(pidof kube-apiserver); sed '{how}' {manifest} >/root/new.yaml; mv /root/new.yaml {manifest}
             timeout 120 sh -c \"while kill -0 $old; do sleep 0.5; done\""
        );
        lab.on("cp", &script).ok();
        eventually("the apiserver is back", || lab.run("kubectl get --raw /readyz").code == 0);
    };
    restart_with(&format!("s,^    - kube-apiserver$,&\\n    - --runtime-config={beta}=true,"));
    lab.run(&format!("kubectl get --raw /apis/{beta}/validatingadmissionpolicies")).ok();
    lab.on("w1", "echo KUBELET_EXTRA_ARGS=--register-schedulable=true >/etc/default/kubelet").ok();
    edit(
        r"s/^\( *\)scheduler: {}/\1scheduler: {extraArgs: [{name: feature-gates, value: PodDisruptionConditions=true}]}/",
    );
    let refused = lab.run(&format!("{ALL} --yes")).exits(3);
    let said = refused.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        &format!("1.34 removes {beta} validatingadmissionpolicies, which the apiserver at 10.77.0.10:6443"),
        "kube-scheduler 1.34 would not start",
        "remove --register-schedulable",
        "cp runs 3.5.16",
    ] {
        assert!(said.contains(part), "{part} is not in {refused}");
    }

    restart_with("/--runtime-config/d");
    lab.on("w1", "echo KUBELET_EXTRA_ARGS= >/etc/default/kubelet").ok();
    edit(r"s/^\( *\)scheduler: .*/\1scheduler: {}/; s/^\( *\)dataDir: .*/&\n\1imageTag: 3.5.26-0/");
    eventually("it is ready", || lab.run(&format!("{ALL} --dry-run")).code == 0);
    lab.run("kubectl -n kube-system wait --for=condition=Ready pods --all --timeout=120s").ok();
    lab.steadily(|| {
        lab.hold("uncordon");
        let first = lab.spawn(&format!("NODEAGENT_HOLD_DIR=. {ALL} --yes"));
        until(&lab, "the control plane is at 1.33", || lab.dir.path().join("uncordon.held").exists());
        first.signal(Signal::SIGINT);
        eprintln!("{}", first.wait().exits(130).says("from 1.32.3 to 1.33.4, then to 1.34.3"));
        lab.release("uncordon");
        eprintln!("{}", lab.run("nodeagent rollouts resume --yes").exits(0).says("the controllers have their leaders"));
    });
    assert_eq!(lab.run("nodeagent rollouts list | grep -c succeeded").ok(), "1");
    for (node, cordons) in [("cp", "2"), ("w1", "1"), ("w2", "1")] {
        let starts = format!(
            "kubectl get events --field-selector involvedObject.name={node},reason=UpgradeStarted -o name | wc -l"
        );
        assert_eq!(lab.run(&starts).ok(), cordons);
        assert_eq!(lab.run(&format!("nodeagent audit {node} -o json | grep -c '\"kind\": \"drain\"'")).ok(), cordons);
    }
    ["w1", "w2"].iter().for_each(|node| lab.assert_serves(node, "1.34.3"));
    lab.run(&format!("{ALL} --yes")).exits(0).says("Nothing to do");
}
