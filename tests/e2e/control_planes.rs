//! The whole cluster from one minor to the next, and back.

use nix::sys::signal::Signal;
use nodeagent_tests::lab::{Lab, eventually};

const ALL: &str = "nodeagent upgrade --all --to 1.33.4 --backup-dir backups --yes";

/// Of every kubelet, and of every image of Kubernetes' own.
fn versions(lab: &Lab) -> String {
    let images = "kubectl -n kube-system get pods -o jsonpath={..spec.containers[*].image}";
    lab.run(&format!("{{ kubectl get nodes; {images}; }} | grep -o 'v1.3[.0-9]*' | sort -u")).stdout.trim().into()
}

fn upgrade_under_requests(lab: &Lab) {
    // The pods of the one worker need somewhere to go.
    lab.run("kubectl taint nodes -l node-role.kubernetes.io/control-plane node-role.kubernetes.io/control-plane-").ok();
    lab.run("kubectl create configmap before").ok();
    lab.steadily(|| {
        let first = lab.start_held(ALL, "snapshot");
        first.signal(Signal::SIGINT);
        first.wait().exits(130);
        lab.release("snapshot");
        let ran = lab.run("nodeagent rollouts resume --yes").exits(0).says("Backup: etcd snapshot and keys of cp");
        eprintln!("{}", ran.says("the controllers have their leaders"));
    });
    assert_eq!(versions(lab), "v1.33.4");
    lab.assert_serves("w2", "1.33.4");
    lab.run(ALL).exits(0).says("Nothing to do");
    lab.run("kubectl create configmap after").ok();
}

fn restore(lab: &Lab) {
    let restored = lab.run("nodeagent etcd restore backups/cluster-*/from-1.32.3 --yes").exits(0);
    restored.says("configmaps/default/after").says("kube-apiserver:v1.32.3").says("at 1.32.3 again");
    lab.run("kubectl get configmap before; nodeagent rollback w2 --yes").ok();
    lab.run("kubectl get configmap after").exits(1).says("NotFound");
    eventually("all is at the old version", || versions(lab) == "v1.32.3");
    lab.assert_serves("w2", "1.32.3");
    lab.run("nodeagent upgrade --all --to 1.33.4 --dry-run").exits(0).says("from 1.32.3 to 1.33.4");
}

#[test]
fn a_cluster_with_one_control_plane_takes_the_next_minor_and_is_restored() {
    let lab = Lab::of_its_own(&[], "1.32.3");
    lab.run("nodeagent upgrade --all --to 1.34.1 --yes").exits(3).says("1.33");
    lab.run("nodeagent reset cp --yes").exits(3).says("last");
    let manifest = "/etc/kubernetes/manifests/kube-scheduler.yaml";
    lab.on("cp", &format!("sed -i 's/^    - --leader-elect=true/&\\n    - --v=3/' {manifest}")).ok();
    lab.run(ALL).exits(3).says("--v=3").says("/etc/kubernetes/patches");
    let patch = r#"[{"op": "add", "path": "/spec/containers/0/command/-", "value": "--v=3"}]"#;
    lab.on("cp", &format!("install -D /dev/stdin /etc/kubernetes/patches/kube-scheduler+json.json <<<'{patch}'")).ok();

    lab.on("cp", &format!("cp {manifest} /root/; sed -i 's/^    - --v=3/&\\n    - --vmodule=hunter2=1/' {manifest}"))
        .ok();
    assert!(!lab.run(ALL).exits(3).says("--vmodule=[redacted]").to_string().contains("hunter2"));
    lab.on("cp", &format!("cp /root/kube-scheduler.yaml {manifest}")).ok();

    upgrade_under_requests(&lab);
    lab.on("cp", &format!("grep -e --v=3 {manifest}")).ok();
    let kept = "find backups -type f -printf '%m ' -exec head -n 1 {} +; test ! -e $XDG_DATA_HOME; test ! -e $NODEAGENT_HOME/backups/cp-*";
    assert_eq!(lab.run(kept).ok(), "600 age-encryption.org/v1");
    lab.on("cp", "ls /etc/kubernetes/tmp/kubeadm-backup-etcd-*/made-under-nodeagent").ok();
    restore(&lab);
}

#[test]
#[ignore = "takes a quarter of an hour; `tests/run --sweep` runs it"]
fn slowest_three_control_planes_take_the_next_minor_are_restored_and_leave_only_with_quorum() {
    let mut lab = Lab::of_its_own(&["cp2", "cp3"], "1.32.3");
    let _alone = lab.take_all_cores();
    let etcd = "/etc/kubernetes/manifests/etcd.yaml";
    let stop_etcd = format!("mv {etcd} /root; while pgrep -x etcd; do sleep 0.2; done");
    lab.on("cp3", &stop_etcd).ok();
    for command in ["upgrade cp2 --to 1.33.4", "reboot cp2", "reset cp2"] {
        lab.run(&format!("nodeagent {command} --yes")).exits(3).says("quorum");
    }
    lab.on("cp3", &format!("mv /root/etcd.yaml {etcd}")).ok();
    eventually("cp3 is back", || lab.run("nodeagent upgrade --all --to 1.33.4 --dry-run").code == 0);
    lab.run("kubectl -n kube-system wait --for=condition=Ready pods --all --timeout=120s").ok();

    upgrade_under_requests(&lab);
    restore(&lab);

    lab.steadily(|| drop(lab.run("nodeagent reboot cp2 --yes").exits(0).says("1 of 1 done")));
    lab.run("nodeagent reset cp3 --yes").exits(0).says("etcd goes on with");
    assert_eq!(lab.etcd_members(), "cp cp2");
    lab.on("cp3", "test ! -e /var/lib/etcd/member; ! pgrep -x 'etcd|kube-apiserver'").ok();
    lab.assert_serves("w2", "1.32.3");
}
