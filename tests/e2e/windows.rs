//! The real nodeagent.exe as a service under Wine, driven from Linux.

use nodeagent_tests::lab::{Kind, Lab, eventually};
use serde_json::json;

const AT: &str = "--agent w1=10.77.0.11";
const AGENT: &str = "wine 'Program Files/nodeagent/nodeagent.exe'";
const SETTINGS: &str = "ProgramData/nodeagent/config.toml";

/// Fails each file's first request.
const FLAKY_SERVER: &str = r#"
import http.server as h
class Flaky(h.SimpleHTTPRequestHandler):
    seen = set()
    def do_GET(self):
        super().do_GET() if self.path in self.seen else (self.seen.add(self.path), self.send_error(503))
h.ThreadingHTTPServer(("10.77.0.1", 8081), Flaky).serve_forever()
"#;

fn enrol(lab: &Lab, program: &str) {
    lab.run("nodeagent identity token w1 | lab on w1 tee token").ok();
    lab.on("w1", &format!("{program} install --token-file token")).exits(0).says("waiting to be enrolled");
    lab.run(&format!("nodeagent adopt {AT} --yes")).ok();
}

#[track_caller]
fn assert_calls(lab: &Lab, starts: &[&str]) {
    let calls = lab.windows_calls();
    assert!(
        calls.len() == starts.len() && calls.iter().zip(starts).all(|(call, start)| call.starts_with(start)),
        "{calls:#?}"
    );
}

fn service(lab: &Lab, unit: &str) -> serde_json::Value {
    lab.run(&format!("nodeagent service status {unit} {AT} -o json")).exits(0).json()["nodes"][0]["service"].take()
}

#[test]
#[ignore = "it takes a build for Windows; `tests/run --all` runs it"]
fn the_msi_installs_upgrades_and_uninstalls_and_its_agent_updates_itself() {
    let lab = Lab::with_windows();
    lab.send_package(Kind::Msi, None, "agent.msi");
    lab.on("w1", "wine msiexec /i agent.msi /qn").ok();
    let status = lab.on("w1", &format!("{AGENT} status -o json")).exits(0).json();
    assert_eq!(status["nodes"][0]["status"]["agent"], json!({"version": nodeagent_proto::VERSION, "name": null}));
    enrol(&lab, AGENT);
    assert_calls(&lab, &["W32Time Running", "Remove-NetFirewallRule nodeagent", "New-NetFirewallRule nodeagent 10280"]);
    lab.on("w1", &format!("{AGENT} service create containerd --local --yes")).ok();
    lab.run(&format!("nodeagent service start containerd {AT} --yes; nodeagent audit {AT}"))
        .exits(0)
        .says("administrator (local)");
    let containerd = service(&lab, "containerd");

    let update = |program: &str| lab.run(&format!("nodeagent self-update {AT} --binary {program} --yes"));
    lab.run(&format!("nodeagent self-update {AT} --yes")).exits(3).says("--binary");
    update(&lab.broken_windows_agent()).exits(5).says("did not come back healthy");
    lab.run(&format!("{{ cat {}; echo newer; }} >newer.exe", lab.program(Kind::Msi))).ok();
    update("newer.exe").exits(0).says("w1 updated");
    lab.on("w1", "tail -c6 'Program Files/nodeagent/nodeagent.exe' | grep newer; if wine sc query nodeagent-update; then exit 1; fi").ok();

    let journal = || lab.run(&format!("nodeagent operations list {AT} -o json")).ok();
    let before = journal();
    lab.send_package(Kind::Msi, Some("99.0.0"), "later.msi");
    lab.on("w1", r"wine msiexec /i later.msi /qn; wine reg query 'HKLM\SOFTWARE\nodeagent' | grep 99.0.0").ok();
    assert_eq!(lab.on("w1", "wine uninstaller --list | grep -c nodeagent").ok(), "1");
    assert_eq!(journal(), before);
    // Wine's installer does not wait for a service to end, as Windows' does, and then cannot delete its program.
    lab.on("w1", "pgrep -f 'nodeagent[.]exe.* serve'; wine sc stop nodeagent").ok();
    eventually("the agent has ended", || lab.on("w1", "pgrep -f 'nodeagent[.]exe.* serve'").code == 1);
    lab.on("w1", "wine msiexec /x later.msi /qn").ok();
    lab.on("w1", "if wine sc query nodeagent; then exit 1; fi; ! ls -A 'Program Files/nodeagent'").ok();
    lab.on("w1", "wine msiexec /i agent.msi /qn").ok();
    assert_eq!((journal(), service(&lab, "containerd")), (before, containerd));
}

#[test]
#[ignore = "it takes a build for Windows; `tests/run --all` runs it"]
fn a_windows_node_is_added_upgraded_rolled_back_and_removed() {
    let lab = Lab::with_windows();
    lab.make_windows_releases(&["1.34.0", "1.34.2", "1.34.3"]);
    std::fs::write(lab.dir.path().join("serve.py"), FLAKY_SERVER).unwrap();
    let _server = lab.spawn("python3 serve.py");
    lab.run(&format!(
        r#"lab on w1 dd of=nodeagent.exe <{}
           lab on w1 mkdir -p given ProgramData/nodeagent
           echo "kubernetes_binaries = 'http://10.77.0.1:8081/releases/'" | lab on w1 tee {SETTINGS}
           lab on cp kubeadm kubeconfig user --client-name system:node:w1 --org system:nodes | lab on w1 tee given/kubelet.conf
           lab on cp cat /etc/kubernetes/pki/ca.crt | lab on w1 tee given/ca.crt"#,
        lab.program(Kind::Msi)
    ))
    .ok();
    enrol(&lab, "wine nodeagent.exe");
    let updates =
        lab.run(&format!("nodeagent os updates {AT} -o json")).exits(0).says("patching Windows is not supported");
    assert_eq!(updates.json()["nodes"][0]["updates"]["reboot"]["answer"], "not-required");

    let add = format!("nodeagent add {AT} --label pool=windows --yes");
    lab.set_windows_release(17763, 253);
    lab.run(r#"kubectl -n kube-system create configmap kube-flannel-cfg --from-literal 'net-conf.json={"Backend": {"Type": "vxlan"}}'"#).ok();
    let doctor = lab.run(&format!("nodeagent doctor {AT}")).exits(4);
    doctor.says("KB4489899").says("VNI 1 and port 8472").says("Windows: kube-system/pod-network\n");
    lab.run(&add).exits(3).says("windows-unpatched").says("flannel-unfit-for-windows");
    lab.run("kubectl -n kube-system delete configmap kube-flannel-cfg").ok();
    lab.set_windows_release(17763, 379);
    lab.windows_calls();

    let _kubelet = lab.spawn("play-kubelet w1");
    lab.run(&format!("{add} --ignore-finding daemonset-lacks-os-selector")).ok();
    lab.run("nodeagent os patch w1 --yes").exits(0).says("Patching Windows is not supported");
    assert_calls(&lab, &["containerd Running", "New-NetFirewallRule kubelet 10250", "kubeadm 1.34.3 join --config"]);
    lab.on("w1", "cat 'Program Files/containerd/config.toml'").exits(0).says("c:/opt/cni/bin").says("c:/etc/cni/net.d");
    lab.run("nodeagent logs kubelet w1")
        .exits(0)
        .says("--container-runtime-endpoint=npipe:////./pipe/containerd-containerd");
    lab.run(&add).exits(0).says("already a member");

    // Wine's sc.exe drops a dependency, and Wine makes no links.
    lab.on("w1", r"wine reg add 'HKLM\SYSTEM\CurrentControlSet\Services\kubelet' /v DependOnService /t REG_MULTI_SZ /d containerd /f").ok();
    lab.on("w1", "echo 'KUBELET_EXTRA_ARGS=--node-ip=192.0.2.9' >k/kubelet.env").ok();
    lab.run("nodeagent doctor w1")
        .exits(4)
        .says("pki-link-missing")
        .says(r#"on no adapter, but the cluster is reached through "eth0""#);
    lab.on("w1", "rm k/kubelet.env").ok();
    let before = service(&lab, "kubelet");
    lab.run("nodeagent service restart containerd w1 --yes").exits(0).says("kubelet needs containerd");
    assert!(service(&lab, "kubelet")["running"] == true && service(&lab, "kubelet")["pid"] != before["pid"]);
    assert_calls(&lab, &["containerd Stopped", "containerd Running"]);

    let runs = || lab.on("w1", "curl -fsm2 http://127.0.0.1:10248/healthz").ok();
    lab.run("tar -c releases | lab on w1 tar -x").ok();
    lab.on("w1", &format!(r#"echo "kubernetes_binaries = 'C:\releases'" >{SETTINGS}; cd releases/v1.34.2/bin/*/*; cp kubelet.exe good; echo >>kubelet.exe"#)).ok();
    let upgrade = |rest: &str| lab.run(&format!("nodeagent upgrade w1 --no-snapshot --yes --to {rest}"));
    upgrade("1.34.9").exits(3).says(r"there is no C:\releases\v1.34.9");
    upgrade("1.34.2").exits(3).says("has the SHA-256");
    lab.on("w1", "cd releases/v1.34.2/bin/*/*; mv good kubelet.exe").ok();
    upgrade("1.34.2").ok();
    assert_eq!(runs(), "1.34.2");
    assert_calls(&lab, &["kubeadm 1.34.2 upgrade node phase preflight", "kubeadm 1.34.2 upgrade node --patches"]);
    upgrade("1.34.0").exits(5).says("this build crashes");
    assert_eq!(runs(), "1.34.2");
    lab.windows_calls();
    upgrade("1.34 --strategy rejoin").ok();
    assert_calls(&lab, &["kubeadm 1.34.3 join phase preflight", "kubeadm 1.34.3 join --config"]);
    assert_eq!(runs(), "1.34.3");
    lab.run("nodeagent rollback w1 --yes").ok();
    assert_eq!((runs(), lab.is_cordoned("w1")), ("1.34.2".into(), false));

    // The agent can go without the kubelet noticing.
    let kubelet = service(&lab, "kubelet");
    lab.on("w1", &format!("cp -r ProgramData/nodeagent/identity .; {AGENT} uninstall --local --yes; test ! -e 'Program Files/nodeagent'")).ok();
    lab.on("w1", "wine nodeagent.exe install --identity identity").ok();
    assert_eq!(service(&lab, "kubelet"), kubelet);

    let networks = json!([{"Name": "nat", "ID": "1"}, {"Name": "flannel.4096", "ID": "2"}]);
    lab.on("w1", &format!(
        r"echo '{networks}' >hns.json; mkdir -p etc/ssh opt/cni/bin run/flannel; touch etc/ssh/key k/{{notes.txt,StartKubelet.ps1}} var/lib/kubelet/own.db opt/cni/bin/{{nat,flannel}}.exe
          wine sc create rancher-wins binPath= 'C:\stand-in.exe --run-service'; wine sc start rancher-wins"
    ))
    .ok();
    eventually("it runs", || lab.windows_calls().contains(&"rancher-wins Running".into()));
    lab.run("nodeagent remove w1 --yes").ok();
    let in_order = [
        "rancher-wins Stopped",
        "Remove-NetFirewallRule kubelet",
        "Remove-HnsNetwork 2",
        "containerd Stopped",
        "containerd Running",
    ];
    assert_calls(&lab, &in_order);
    let left = lab.on("w1", "find etc k opt var -type f | LC_ALL=C sort | xargs; if wine sc query kubelet; then exit 1; fi; if wine sc query rancher-wins; then exit 1; fi").ok();
    assert_eq!(left, "etc/ssh/key k/StartKubelet.ps1 k/notes.txt opt/cni/bin/nat.exe var/lib/kubelet/own.db");
    lab.run(&format!("nodeagent reset {AT} --yes; if kubectl get node w1; then exit 1; fi")).ok();

    // As the upstream script leaves a machine.
    lab.on(
        "w1",
        r#"cp stand-in.exe nssm.exe; wine sc create kubelet binPath= 'C:\nssm.exe --run-service'
                    echo '$line = "C:\k\kubelet.exe $more --hostname-override=win-1"' >k/StartKubelet.ps1"#,
    )
    .ok();
    assert_eq!(service(&lab, "kubelet")["state"], "stopped (NSSM)");
    lab.run(&format!("nodeagent doctor {AT}")).exits(4).says("call itself win-1");
    lab.run(&format!("nodeagent service disable kubelet {AT} --yes; nodeagent service delete kubelet {AT} --yes")).ok();
    assert_eq!(service(&lab, "kubelet")["installed"], false);
}
