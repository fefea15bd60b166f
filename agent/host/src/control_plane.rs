//! A control plane's static pods and files, as kubeadm lays them out.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use nodeagent_proto::{Problem, REDACTED, Result, Version, is_plain_value, redact, redact_flags};
use serde_json::Value;
use walkdir::WalkDir;

use crate::{Paths, archive, files, kubelet::Flag};

/// In the order to take them down: with no apiserver, nothing can be served from an etcd that is being emptied.
pub const COMPONENTS: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "etcd"];

/// The flags of those pods that name a private key, or a file of secrets.
const KEY_FLAGS: [&str; 13] = [
    "cluster-signing-key-file",
    "encryption-provider-config",
    "etcd-keyfile",
    "key-file",
    "kubelet-client-key",
    "peer-key-file",
    "proxy-client-key-file",
    "service-account-key-file",
    "service-account-private-key-file",
    "service-account-signing-key-file",
    "tls-private-key-file",
    "tls-sni-cert-key",
    "token-auth-file",
];

pub struct StaticPod(pub(crate) Value);

pub fn manifest(paths: &Paths, component: &str) -> PathBuf {
    paths.manifests().join(format!("{component}.yaml"))
}

/// Whether a file under a component's name is there, and is not plainly some other pod's.
pub(crate) fn is_component(file: &Path) -> bool {
    let pod = files::read_yaml(file).ok().flatten().unwrap_or_default();
    file.exists() && pod["metadata"]["name"].as_str().is_none_or(|name| COMPONENTS.contains(&name))
}

/// The files that a flag names. Only SNI's names two, as `CERTIFICATE,KEY:NAMES`.
pub(crate) fn files_of(flag: &Flag) -> Vec<&str> {
    match &*flag.name {
        "tls-sni-cert-key" => flag.value.split([',', ':']).take(2).collect(),
        _ => vec![&flag.value],
    }
}

impl StaticPod {
    pub fn read(paths: &Paths, component: &str) -> Result<Option<Self>> {
        Ok(files::read_yaml(&manifest(paths, component))?.map(Self))
    }

    /// The error quotes nothing, since a flag may hold a secret.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let invalid = |_| Problem::invalid("a manifest is not valid YAML", "send it as kubeadm wrote it");
        serde_saphyr::from_slice(text).map(Self).map_err(invalid)
    }

    pub(crate) fn flags(&self) -> Vec<Flag> {
        let words = ["command", "args"].map(|list| &self.0["spec"]["containers"][0][list]);
        let words = words.iter().filter_map(|list| list.as_array()).flatten().filter_map(Value::as_str);
        Flag::parse_all(words.filter(|word| word.starts_with('-')).map(str::to_owned))
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        Flag::last(&self.flags(), name).map(Into::into)
    }

    /// Where a file that the container sees lies on the machine, if it is from there.
    pub(crate) fn on_host(&self, file: &str) -> Option<PathBuf> {
        let mounts = self.0["spec"]["containers"][0]["volumeMounts"].as_array()?.iter();
        let holding =
            mounts.filter_map(|mount| Some((mount, Path::new(file).strip_prefix(mount["mountPath"].as_str()?).ok()?)));
        let (mount, rest) = holding.min_by_key(|(_, rest)| rest.components().count())?;
        let top =
            Path::new(self.host_path(mount["name"].as_str()?)?).join(mount["subPath"].as_str().unwrap_or_default());
        Some(top.components().chain(rest.components()).collect())
    }

    pub fn image(&self) -> Option<&str> {
        self.0["spec"]["containers"][0]["image"].as_str()
    }

    pub fn version(&self) -> Option<Version> {
        Version::of_image(self.image()?)
    }

    /// Where an etcd member is reached by the others.
    pub fn peer_url(&self) -> Option<String> {
        Some(self.flag("initial-advertise-peer-urls")?.split(',').next()?.to_owned())
    }

    /// The machine's file that a flag names.
    pub fn file(&self, flag: &str) -> Option<PathBuf> {
        self.on_host(&self.flag(flag)?)
    }

    pub fn host_path(&self, volume: &str) -> Option<&str> {
        self.0["spec"]["volumes"].as_array()?.iter().find(|found| found["name"] == volume)?["hostPath"]["path"].as_str()
    }

    /// Where an apiserver listens.
    pub fn address(&self) -> Option<SocketAddr> {
        let port = self.flag("secure-port").map_or(Some(6443), |port| port.parse().ok())?;
        Some(SocketAddr::new(self.flag("advertise-address")?.parse().ok()?, port))
    }
}

/// What a restore needs besides the snapshot, by path: keys, kubeconfigs, static pods, encryption settings.
pub fn restorable(paths: &Paths) -> Result<BTreeMap<String, Vec<u8>>> {
    const LARGEST: u64 = 1 << 20;
    let (top, mut found) = (paths.kubernetes(), BTreeMap::new());
    let walk = WalkDir::new(&top).follow_links(true).into_iter().filter_entry(|entry| entry.path() != top.join("tmp"));
    for path in archive::copyable(&top, walk)? {
        // Audit logs are sometimes kept here too.
        if path.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST)
            && let Some(content) = files::read(&path)?
        {
            found.insert(path.strip_prefix(&top).unwrap_or(&path).display().to_string(), content);
        }
    }
    Ok(found)
}

/// The keys that the control plane's manifests under `paths` name, as the machine knows them.
pub fn named_keys(paths: &Paths) -> Vec<PathBuf> {
    let pods = COMPONENTS.iter().filter_map(|component| StaticPod::read(paths, component).ok()?);
    let keys_of = |pod: StaticPod| {
        let flags = pod.flags().into_iter().filter(|flag| KEY_FLAGS.contains(&&*flag.name));
        flags.filter_map(|flag| pod.on_host(files_of(&flag).last()?)).collect::<Vec<_>>()
    };
    let is_plain = |key: &PathBuf| key.components().all(|part| part != std::path::Component::ParentDir);
    pods.flat_map(keys_of).filter(is_plain).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// [`restorable`], in base64.
pub fn export(paths: &Paths) -> Result<BTreeMap<String, String>> {
    Ok(restorable(paths)?.into_iter().map(|(name, content)| (name, BASE64_STANDARD.encode(content))).collect())
}

/// The clear copies of etcd's data that kubeadm makes in every upgrade, and never deletes.
pub fn etcd_copies(paths: &Paths) -> Result<Vec<PathBuf>> {
    let all = files::list(&paths.kubernetes().join("tmp"))?.into_iter();
    Ok(all.filter(|dir| files::name_of(dir).starts_with("kubeadm-backup-etcd-") && !dir.is_symlink()).collect())
}

const MARK: &str = "made-under-nodeagent";

/// Marks the copies that are not among `earlier` as ours.
pub fn mark_etcd_copies(paths: &Paths, earlier: &[PathBuf]) -> Result<()> {
    let mut new = etcd_copies(paths)?.into_iter().filter(|dir| !earlier.contains(dir));
    new.try_for_each(|dir| files::write(&dir.join(MARK), "", 0o600))
}

/// Deletes all of ours but the last. Their names sort by age.
pub fn prune_etcd_copies(paths: &Paths) -> Result<()> {
    let ours = etcd_copies(paths)?.into_iter().filter(|dir| dir.join(MARK).exists());
    ours.rev().skip(1).try_for_each(|dir| files::remove(&dir))
}

/// The lines that a unified diff removes and does not add again.
pub fn lines_lost(diff: &str) -> Vec<String> {
    lines_only(diff, '-', '+')
}

/// The reverse.
pub(crate) fn lines_gained(diff: &str) -> Vec<String> {
    lines_only(diff, '+', '-')
}

fn lines_only(diff: &str, own: char, other: char) -> Vec<String> {
    let mut lost = Vec::new();
    for part in format!("\n{diff}").split("\n--- ").skip(1) {
        let mut lines = part.lines();
        let file = lines.next().and_then(|name| name.split_whitespace().next()?.rsplit('/').next()).unwrap_or_default();
        let marked = |mark: char| lines.clone().filter_map(move |line| Some(line.strip_prefix(mark)?.trim()));
        let is_content = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let gone = marked(own).filter(is_content).filter(|line| !marked(other).any(|added| added == *line));
        lost.extend(gone.map(|line| format!("{file}: {}", line.trim_start_matches("- "))));
    }
    lost
}

/// A line that [`lines_lost`] gave, as a plan may show it: a flag's or field's name, and its value only if that is safe.
pub fn describe_lost(lost: &str) -> String {
    const SHOWN_FIELDS: [&str; 8] =
        ["name", "path", "mountPath", "type", "image", "host", "scheme", "priorityClassName"];
    let (file, line) = lost.split_once(": ").unwrap_or_default();
    let is_field = |name: &str| name.chars().all(|c| c.is_ascii_alphabetic());
    let shown = match line.split_once(':').filter(|(name, _)| is_field(name)) {
        Some((name, value)) if SHOWN_FIELDS.contains(&name) || is_plain_value(value.trim()) => line.into(),
        Some((name, _)) => format!("{name}: {REDACTED}"),
        None if line.starts_with("--") => redact_flags(line.split([' ', '"', '\\']).next().unwrap_or_default()),
        None => REDACTED.into(),
    };
    format!("{file}: {}", redact(&shown))
}

/// Whether one of kubeadm's patches for that static pod has the value of a line that [`lines_lost`] gave.
pub fn is_patched(paths: &Paths, lost: &str) -> bool {
    let (component, line) = lost.split_once(".yaml: ").unwrap_or_default();
    let value = line.trim_end_matches(':').rsplit(": ").next().unwrap_or(line).trim_matches(['"', '\'']);
    let patches = files::list(&paths.kubeadm_patches()).unwrap_or_default().into_iter();
    let mut own = patches.filter(|patch| files::name_of(patch).starts_with(component));
    own.any(|patch| files::read_text(&patch).ok().flatten().is_some_and(|text| text.contains(value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_patch_for_the_same_pod_with_the_same_value_excuses_a_line() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let patch = r#"{"command": ["--v=3"], "volumeMounts": [{"mountPath": "/audit"}]}"#;
        files::write(&paths.kubeadm_patches().join("kube-apiserver0+merge.json"), patch, 0o600).unwrap();
        let excused = |line| is_patched(&paths, line);
        assert!(excused("kube-apiserver.yaml: --v=3") && excused("kube-apiserver.yaml: mountPath: /audit"));
        assert!(!excused("kube-apiserver.yaml: --v=4") && !excused("kube-scheduler.yaml: --v=3"));
    }

    #[test]
    fn of_kubeadms_copies_of_etcd_our_last_stays_and_all_that_are_not_ours() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let copy = |name: &str| {
            files::write(&paths.kubernetes().join(format!("tmp/kubeadm-backup-etcd-{name}/db")), "", 0o600).unwrap()
        };
        copy("by-hand");
        for name in ["1", "2", "3"] {
            let earlier = etcd_copies(&paths).unwrap();
            copy(name);
            mark_etcd_copies(&paths, &earlier).unwrap();
            prune_etcd_copies(&paths).unwrap();
        }
        let left: Vec<_> = etcd_copies(&paths).unwrap().iter().map(|dir| files::name_of(dir)).collect();
        assert_eq!(left, ["kubeadm-backup-etcd-3", "kubeadm-backup-etcd-by-hand"]);
    }

    #[test]
    fn a_lost_line_is_named_without_its_secret() {
        for (line, shown) in [
            ("--v=3", "--v=3"),
            ("mountPath: /audit", "mountPath: /audit"),
            ("--oidc-client-secret=a b", "--oidc-client-secret=[redacted]"),
            ("value: hunter2", "value: [redacted]"),
            ("hunter2", "[redacted]"),
        ] {
            assert_eq!(describe_lost(&format!("etcd.yaml: {line}")), format!("etcd.yaml: {shown}"));
        }
    }

    #[test]
    fn a_line_that_only_moves_or_is_a_comment_is_not_lost() {
        let diff = "[note]\n--- /m/kube-apiserver.yaml\n+++ new manifest\n@@ -1 +1 @@\n-    - --a=1\n-    - --audit=on\n-# ours\n     - --b\n+    - --a=1\n\
                    --- /m/kube-scheduler.yaml\n+++ new manifest\n-    - --a=1\n";
        assert_eq!(lines_lost(diff), ["kube-apiserver.yaml: --audit=on", "kube-scheduler.yaml: --a=1"]);
    }
}
