//! Files as people save them give the clean result, or a message naming the cause.

use std::fs;

use nodeagent_daemon::Config;
use nodeagent_fleet::Cluster;
use nodeagent_pki::{Authority, Identity};
use nodeagent_proto::{JoinLine, without_bom};
use nodeagent_tests::simulated::SimulatedCluster;

use crate::formats::fixture;

/// As Notepad and PowerShell write it, and as it is pasted.
fn forms(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    let plain =
        [text.trim_end(), &format!("\n\n{}\n\n", text.replace('\n', " \n")), &windows[3..], &windows].map(Vec::from);
    plain.into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]).collect()
}

#[test]
fn pem_files() {
    let (dir, clean) = (tempfile::tempdir().unwrap(), Identity::load(&fixture("home")).unwrap());
    let read = |name: &str| fs::read_to_string(fixture("home").join(name)).unwrap();
    for form in 0..forms("").len() {
        for name in ["ca.crt", "ca.key", "tls.crt", "tls.key"] {
            fs::write(dir.path().join(name), &forms(&read(name))[form]).unwrap();
        }
        assert_eq!(Identity::load(dir.path()).unwrap().principal, clean.principal);
        Authority::load(dir.path()).unwrap();
    }
    for (key, cause) in [
        (read("ca.key"), "does not belong to tls.crt"),
        (read("tls.key")[..90].to_owned(), "tls.key"),
        (read("tls.crt"), "tls.key"),
    ] {
        fs::write(dir.path().join("tls.key"), key).unwrap();
        let problem = Identity::load(dir.path()).err().unwrap();
        assert!(problem.detail.contains(cause) && problem.remedy.is_some(), "{problem}");
    }
}

#[tokio::test]
async fn kubeconfigs() {
    let (file, (served, _server)) = (tempfile::NamedTempFile::new().unwrap(), SimulatedCluster::new().serve().await);
    let clusters = format!("clusters:\n- name: c\n  cluster:\n    server: {}\n", served.server());
    let text = format!(
        "{clusters}users:\n- name: u\n  user:\n    token: hunter2\ncontexts:\n- name: x\n  context:\n    cluster: c\n    user: u\ncurrent-context: x\n"
    );
    for form in forms(&text) {
        fs::write(file.path(), form).unwrap();
        let cluster = Cluster::connect(Some(file.path()), None).await.unwrap();
        assert_eq!(cluster.version().await.unwrap().to_string(), "1.32.3");
    }
    let cut_utf16 = forms(&text)[4][..151].to_vec();
    for broken in [text.replace("    token", "\t\ttoken: [").into_bytes(), cut_utf16] {
        fs::write(file.path(), broken).unwrap();
        let problem = Cluster::connect(Some(file.path()), None).await.err().unwrap();
        assert!(
            !problem.detail.contains("hunter2") && problem.remedy.is_some_and(|remedy| remedy.contains("--kubeconfig"))
        );
    }
}

#[test]
fn configuration_and_join_lines() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for form in forms("# ours\nlisten = \"[::1]:9\"\n") {
        fs::write(file.path(), form).unwrap();
        assert_eq!(Config::load(file.path()).unwrap().listen, Some("[::1]:9".parse().unwrap()));
    }
    let hash = format!("sha256:{}", "0".repeat(64));
    for form in forms(&format!(
        "kubeadm join [2001:db8::1]:6443 --token abcdef.0123456789abcdef \\\n\t--discovery-token-ca-cert-hash {hash}\n"
    )) {
        let line: JoinLine = without_bom(&form).parse().unwrap();
        assert_eq!((&*line.discovery.endpoint, &line.discovery.ca_cert_hashes[0]), ("[2001:db8::1]:6443", &hash));
    }
}
