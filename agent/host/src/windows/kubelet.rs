//! The kubelet's command line on Windows: ours, or that of the script which NSSM runs on a node prepared upstream.

use std::{collections::BTreeMap, path::Path};

use nodeagent_proto::Result;

use crate::{
    Paths, files, pattern,
    services::{self, Argument, parse_environment},
};

/// The argument that makes a copy of the agent's program the kubelet's service.
pub const WRAPPER_COMMAND: &str = "run-kubelet";
pub const LOGS: &str = "var/log/kubelet";

fn variables(file: &Path) -> Result<BTreeMap<String, String>> {
    Ok(parse_environment(&files::read_text(file)?.unwrap_or_default()))
}

fn from(source: &Path, words: impl IntoIterator<Item = String>) -> Vec<Argument> {
    words.into_iter().map(|text| Argument { text, source: source.display().to_string() }).collect()
}

/// A backslash is part of a path here, and escapes nothing.
pub(crate) fn split_words(line: &str) -> Vec<String> {
    services::split_words(&line.replace('\\', r"\\"))
}

fn in_variable(file: &Path, name: &str) -> Result<Vec<Argument>> {
    Ok(from(file, split_words(&variables(file)?.remove(name).unwrap_or_default())))
}

pub fn environment(paths: &Paths) -> Result<BTreeMap<String, String>> {
    variables(&paths.kubelet_defaults())
}

/// Read at each start, as systemd does on Linux.
pub fn own_arguments(paths: &Paths) -> Result<Vec<Argument>> {
    let places = [
        ("config", paths.kubelet_config()),
        ("bootstrap-kubeconfig", paths.bootstrap_kubeconfig()),
        ("kubeconfig", paths.kubeconfig()),
        ("cert-dir", paths.kubelet_dir().join("pki")),
    ];
    let places = places.map(|(flag, path)| format!("--{flag}={}", path.display()));
    // The cluster's configuration is written for Linux.
    let without_linux = ["--cgroups-per-qos=false", "--enforce-node-allocatable=", "--resolv-conf="].map(String::from);
    Ok([
        from(&super::layout::program(paths, "kubelet-service"), places.into_iter().chain(without_linux)),
        in_variable(&paths.kubelet_flags(), "KUBELET_KUBEADM_ARGS")?,
        in_variable(&paths.kubelet_defaults(), "KUBELET_EXTRA_ARGS")?,
    ]
    .concat())
}

/// kubeadm's flags, and those in the script whose values PowerShell need not work out.
pub fn scripted_arguments(paths: &Paths) -> Result<Vec<Argument>> {
    let script = paths.join("k/StartKubelet.ps1");
    let text = files::read_text(&script)?.unwrap_or_default().replace("`\"", "").replace("$env:SYSTEMDRIVE", "C:");
    let text = pattern(r"`\r?\n").replace_all(&text, " ").replace("$(hostname)", &crate::os::hostname());
    let is_the_kubelets = |line: &&str| !line.trim().starts_with('#') && line.to_lowercase().contains("kubelet");
    let (flag, live) = (pattern(r#"\s(--[a-z][^\s"']*)"#), text.lines().filter(is_the_kubelets));
    let flags = live.flat_map(|line| flag.captures_iter(line).map(|found| found[1].to_owned()).collect::<Vec<_>>());
    let flags = from(&script, flags.filter(|flag| !flag.contains('$')));
    Ok([in_variable(&paths.kubelet_flags(), "KUBELET_KUBEADM_ARGS")?, flags].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_keep_their_backslashes_and_a_scripts_are_found() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let write = |file: &Path, text: &str| files::write(file, text, 0o600).unwrap();
        write(&paths.kubelet_flags(), "KUBELET_KUBEADM_ARGS=\"--node-ip=192.0.2.9\"\r\n");
        write(&paths.kubelet_defaults(), "\u{feff}KUBELET_EXTRA_ARGS=--root-dir=\"D:\\k data\" --x=C:\\y\r\n");
        write(
            &paths.join("k/StartKubelet.ps1"),
            "# kubelet --old=1\r\ndocker network ls --format x\r\n$line = \"kubelet.exe $extra --cert-dir=$env:SYSTEMDRIVE\\pki --a=$other --hostname-override=w9 --resolv-conf=`\"`\"\"",
        );
        let texts = |all: Vec<Argument>| all.into_iter().map(|found| found.text).collect::<Vec<_>>();
        assert_eq!(
            texts(own_arguments(&paths).unwrap())[7..],
            ["--node-ip=192.0.2.9", r"--root-dir=D:\k data", r"--x=C:\y"]
        );
        assert_eq!(
            texts(scripted_arguments(&paths).unwrap()),
            ["--node-ip=192.0.2.9", r"--cert-dir=C:\pki", "--hostname-override=w9", "--resolv-conf="]
        );
    }
}
