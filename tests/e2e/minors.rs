//! What a new minor of Kubernetes, or containerd 2, needs of a node.

use nodeagent_host::minors::TABLE;
use nodeagent_tests::lab::{Background, Lab};

use crate::IN_PLACE;

#[test]
#[ignore = "`tests/run --all` runs it"]
fn the_real_kubelets_lack_what_the_table_says_that_they_removed() {
    let lab = Lab::with_worker("1.33.4");
    let releases = [((1, 31), "1.31.4"), ((1, 32), "1.32.3"), ((1, 33), "1.33.4"), ((1, 34), "1.34.3")];
    for (minor, (series, release)) in TABLE.iter().zip(releases) {
        assert_eq!(minor.series, series);
        let flags = minor.removed_flags.split_whitespace().map(|flag| (format!("--{flag}=1"), "unknown flag"));
        let gates = minor
            .removed_gates
            .split_whitespace()
            .map(|gate| (format!("--feature-gates={gate}=true"), "unrecognized feature gate"));
        for (word, refusal) in flags.chain(gates) {
            lab.on("w1", &format!("/lab/k8s-{release}/bin/kubelet {word} --root-dir=/dev/null/none"))
                .exits(1)
                .says(refusal);
        }
    }
    lab.on("w1", "echo KUBELET_EXTRA_ARGS=--register-schedulable=true >/etc/default/kubelet").ok();
    lab.run(&IN_PLACE.replace("--yes", "--dry-run"))
        .exits(3)
        .says("remove --register-schedulable from /etc/default/kubelet");
}

/// The lab's images at 10.77.0.1:5443, under the certificate in the file `ca`.
pub fn private_registry(lab: &Lab) -> Background {
    lab.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=r -addext subjectAltName=IP:10.77.0.1 -keyout key -out ca",
    )
    .ok();
    let server = r#"
import functools, http.server as h, os, ssl
class Files(h.SimpleHTTPRequestHandler):
    def guess_type(self, path): return "application/vnd.oci.image.manifest.v1+json"
server = h.ThreadingHTTPServer(("10.77.0.1", 5443), functools.partial(Files, directory=os.environ["LAB"] + "/apt"))
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("ca", "key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()"#;
    std::fs::write(lab.dir.path().join("registry.py"), server).unwrap();
    lab.spawn("python3 registry.py")
}

/// A registry with a private CA, which containerd 2 would stop trusting without a word.
#[test]
#[ignore = "`tests/run --all` runs it"]
fn containerd_2_gets_a_migrated_configuration_and_an_undo_gives_the_old_one_back() {
    let lab = Lab::with_worker("1.34.3+containerd1");
    let _registry = private_registry(&lab);
    lab.run("lab on w1 tee /etc/registry.crt <ca").ok();
    lab.on(
        "w1",
        r#"cd /etc/containerd; rm -r certs.d; sed -i '/\.registry\]\|config_path/d' config.toml
           cri='plugins."io.containerd.grpc.v1.cri"'
           cat >>config.toml <<END
# Our mirror.
[$cri.registry.mirrors."private.example"]
endpoint = ["https://10.77.0.1:5443"]
[$cri.registry.configs."10.77.0.1:5443".tls]
ca_file = "/etc/registry.crt"
END
           echo 'deb [signed-by=/etc/apt/keyrings/kubernetes.gpg] http://10.77.0.1/runtime/ /' >/etc/apt/sources.list.d/runtime.list
           systemctl restart containerd"#,
    )
    .ok();
    let (pin, files) = ("nodeagent packages pin --containerd 2 w1 --yes", || {
        lab.on("w1", "find /etc/containerd -type f | grep -v dpkg | xargs cat").ok()
    });
    lab.on("w1", "sed -i.good s/runc.v2/runtime.v1.linux/ /etc/containerd/config.toml").ok();
    lab.run(pin).exits(3).says("has no io.containerd.runtime.v1.linux");
    lab.on("w1", "mv /etc/containerd/config.toml{.good,}").ok();

    let (before, drop_in) = (files(), "/run/systemd/system/containerd.service.d/x.conf");
    let refuse = r#"printf '[Service]\nExecStartPre=sh -c "! containerd --version | grep v2"\n'"#;
    lab.on("w1", &format!("{refuse} | install -Dm644 /dev/stdin {drop_in}; systemctl daemon-reload")).ok();
    lab.run(pin).exits(5).says("move to /etc/containerd/certs.d");
    assert_eq!(files(), before);

    lab.on("w1", &format!("rm {drop_in}; systemctl daemon-reload")).ok();
    lab.steadily(|| drop(lab.run(pin).exits(0)));
    lab.run(
        r#"kubectl run pulled --image private.example/pause:3.10.1 --overrides '{"spec": {"nodeName": "w1"}}'
           kubectl wait --for=condition=Ready pod/pulled --timeout=60s
           nodeagent status w1; nodeagent doctor w1"#,
    )
    .exits(0)
    .says("containerd 2.");
}
