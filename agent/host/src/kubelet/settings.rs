//! The kubelet's local flags and configuration, which kubeadm would overwrite.

use nodeagent_proto::Result;
use serde_json::Value;

use crate::{
    Paths,
    distribution::Installed,
    files,
    services::{parse_environment, split_words},
};

/// Flags that kubeadm works out afresh at each join, so they are not local settings.
pub const KUBEADM_FLAGS: [&str; 3] = ["container-runtime-endpoint", "pod-infra-container-image", "hostname-override"];
const VARIABLE: &str = "KUBELET_KUBEADM_ARGS";
pub const USUAL_SOCKETS: [&str; 3] =
    ["/run/containerd/containerd.sock", "/run/crio/crio.sock", "/run/cri-dockerd.sock"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flag {
    pub name: String,
    pub value: String,
}

impl Flag {
    /// Reads `--name=value`, `--name value` and a bare `--name`.
    pub fn parse_all(words: impl IntoIterator<Item = String>) -> Vec<Self> {
        let mut words = words.into_iter().peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.next() {
            let word = word.trim_start_matches('-');
            let (name, value) = match word.split_once('=') {
                Some((name, value)) => (name, value.to_owned()),
                None => (word, words.next_if(|next| !next.starts_with('-')).unwrap_or_else(|| "true".into())),
            };
            flags.push(Self { name: name.to_owned(), value });
        }
        flags
    }
}

pub fn kubeadm_flags(paths: &Paths) -> Result<Vec<Flag>> {
    let variables = parse_environment(&files::read_text(&paths.kubelet_flags())?.unwrap_or_default());
    let line = variables.get(VARIABLE).map_or("", String::as_str);
    Ok(Flag::parse_all(if cfg!(windows) { crate::windows::kubelet::split_words(line) } else { split_words(line) }))
}

/// Takes one `--name=value` out of kubeadm's flags file, leaving the rest as written.
pub fn drop_flag(paths: &Paths, name: &str) -> Result<()> {
    let Some(text) = files::read_text(&paths.kubelet_flags())? else { return Ok(()) };
    let without =
        crate::pattern(&format!(r#" ?--{}=[^\s"]*"#, regex::escape(name))).replace_all(&text, "").into_owned();
    if without == text { Ok(()) } else { files::rewrite(&paths.kubelet_flags(), without) }
}

pub fn containerd_socket() -> &'static str {
    if cfg!(windows) { "npipe:////./pipe/containerd-containerd" } else { "unix:///run/containerd/containerd.sock" }
}

/// The runtime that the kubelet is set to use; on a machine that has not joined, the first one present.
pub fn cri_socket(paths: &Paths) -> String {
    let flag =
        kubeadm_flags(paths).unwrap_or_default().into_iter().rfind(|flag| flag.name == "container-runtime-endpoint");
    let in_config = || {
        [paths.kubelet_instance_config(), paths.kubelet_config()].iter().find_map(|file| {
            let config = files::read_yaml(file).ok()??;
            config["containerRuntimeEndpoint"].as_str().filter(|socket| !socket.is_empty()).map(str::to_owned)
        })
    };
    let present = || {
        USUAL_SOCKETS.into_iter().find(|socket| paths.join(socket).exists()).unwrap_or(containerd_socket()).to_owned()
    };
    let bundled = Installed::find(paths).map(|found| found.socket().to_owned());
    let socket = bundled.or(flag.map(|flag| flag.value)).or_else(in_config).unwrap_or_else(present);
    if socket.contains("://") { socket } else { format!("unix://{socket}") }
}

/// The node's settings as a merge patch for the cluster's configuration: nothing set here is lost, and settings
/// that only the cluster has still arrive.
pub fn local_config(paths: &Paths) -> Result<Value> {
    fn without_placeholders(config: &mut Value) {
        if let Value::Object(settings) = config {
            // kubeadm writes these for what nobody set.
            settings.values_mut().for_each(without_placeholders);
            let is_unset = |value: &Value| {
                value.is_null()
                    || *value == "0s"
                    || *value == ""
                    || value.as_object().is_some_and(|inner| inner.is_empty())
            };
            settings.retain(|key, value| key == "resolvConf" || !is_unset(value));
        }
    }
    let mut config =
        files::read_yaml(&paths.kubelet_config())?.filter(Value::is_object).unwrap_or_else(|| serde_json::json!({}));
    without_placeholders(&mut config);
    Ok(config)
}

/// The local settings that the cluster's configuration lacks or contradicts, such as `maxPods=50`.
pub fn config_differences(local: &Value, cluster: &Value) -> Vec<String> {
    let settings = local.as_object().into_iter().flatten();
    let differ = settings.filter(|(key, value)| cluster[key] != **value).flat_map(|(key, value)| match value {
        Value::Object(_) => {
            config_differences(value, &cluster[key]).iter().map(|inner| format!("{key}.{inner}")).collect()
        }
        _ if cluster[key].is_null() => vec![format!("{key}={value}")],
        _ => vec![format!("{key}={value} (cluster: {})", cluster[key])],
    });
    differ.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn flags_are_read_in_every_form_and_one_can_be_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let line = "KUBELET_KUBEADM_ARGS=\"--container-runtime-endpoint=/run/x.sock --old=1 --node-labels=a=b --max-pods 50 --rotate\"\n";
        files::write(&paths.kubelet_flags(), line, 0o644).unwrap();
        drop_flag(&paths, "old").unwrap();
        let flags: Vec<_> =
            kubeadm_flags(&paths).unwrap().iter().map(|flag| format!("{} {}", flag.name, flag.value)).collect();
        assert_eq!(flags, ["container-runtime-endpoint /run/x.sock", "node-labels a=b", "max-pods 50", "rotate true"]);
        assert_eq!(cri_socket(&paths), "unix:///run/x.sock");
    }

    #[test]
    fn only_real_settings_count_as_local() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let config = "\u{feff}maxPods: 50\r\nsyncFrequency: 0s\r\nmemorySwap: {}\r\nevictionHard:\r\n  nodefs.available: 5%\r\n  a: b\r\n";
        files::write(&paths.kubelet_config(), config, 0o644).unwrap();
        let cluster = json!({"syncFrequency": "30s", "evictionHard": {"nodefs.available": "0%", "a": "b"}});
        assert_eq!(
            config_differences(&local_config(&paths).unwrap(), &cluster),
            [r#"evictionHard.nodefs.available="5%" (cluster: "0%")"#, "maxPods=50"]
        );
    }
}
