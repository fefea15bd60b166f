//! What someone helping from afar needs to see. Files that exist to hold keys are never read, and the rest is scrubbed.

use std::{collections::BTreeMap, sync::LazyLock};

use futures::StreamExt;
use nodeagent_host::{
    Host, files,
    network::{Configs, cni},
};
use nodeagent_proto::{Unit, redact};
use regex::Regex;

const SECRETS: [(&str, &str); 6] = [
    (r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)", "[redacted]"),
    // A JSON web token, and base64 of a PEM header.
    (r"\b(?:eyJ[\w-]{8,}\.[\w.-]+|LS0tLS1CRUdJTi[\w+/=]+)", "[redacted]"),
    (r#"(?i)(_proxy["']?\s*[=:]\s*["']?(?:\w+://)?)\S*@"#, "$1[redacted]@"),
    // A password with a slash in it. A port followed by a path is not one.
    (r"(://[^/\s:@]+:)\d*[^\d\s/]\S*@", "$1[redacted]@"),
    (r#"(?i)\b(bearer|basic) +[\w.~+/=-]{8,}"#, "$1 [redacted]"),
    (
        r#"(?i)((?:passw(?:or)?d|secret|token|\bauth|authorization|key-data|[a-z]_key|(?:api|access|private)-?key)\\?["']?[ \t]*[=:][ \t]*|--(?:password|token)[ \t]+)(?:"""(?s:.*?)"""|\\"[^"\n]*"|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\[[^\]\n]*\]|[^\s,{}"\\]+)"#,
        r#"$1"[redacted]""#,
    ),
];

pub fn scrub(text: &str) -> String {
    static PATTERNS: LazyLock<[(Regex, &str); 6]> =
        LazyLock::new(|| SECRETS.map(|(source, with)| (Regex::new(source).expect("patterns are constants"), with)));
    PATTERNS.iter().fold(redact(text), |text, (pattern, with)| pattern.replace_all(&text, *with).into_owned())
}

/// File names and their text. What cannot be read has the reason for its text.
pub async fn bundle(host: &Host) -> BTreeMap<String, String> {
    let (paths, mut found) = (&host.paths, BTreeMap::new());
    let configs = cni::configs(&paths.cni_configs()).unwrap_or_default().into_iter().map(|config| config.file);
    let sources = ["etc/apt/sources.list.d", "etc/yum.repos.d"]
        .into_iter()
        .flat_map(|dir| files::list(&paths.join(dir)).unwrap_or_default());
    let settings = [
        paths.kubelet_config(),
        paths.kubelet_instance_config(),
        paths.kubelet_flags(),
        paths.kubelet_defaults(),
        paths.kubelet_sysconfig(),
        paths.containerd_config(),
    ];
    for file in settings.into_iter().chain(configs).chain(sources) {
        found.extend(
            files::read_text(&file)
                .transpose()
                .map(|text| (format!("files{}", paths.show(&file).replace("C:", "").replace('\\', "/")), text)),
        );
    }
    for unit in Unit::ALL {
        let log = async { Ok(host.logs(unit, 2000, false).await?.collect::<Vec<_>>().await.join("\n")) };
        found.insert(format!("{unit}.log"), log.await);
        let proxies = |all: BTreeMap<String, String>| {
            let proxies = all.iter().filter(|(name, _)| name.to_lowercase().ends_with("_proxy"));
            proxies.map(|(name, value)| format!("{name}={value}\n")).collect()
        };
        found.insert(format!("{unit}-proxy.env"), host.services.environment(unit).await.map(proxies));
    }
    found.insert("network.txt".into(), host.network.leftovers(Configs::All).await.map(|ours| ours.join("\n")));
    found.into_iter().map(|(name, text)| (name, scrub(&text.unwrap_or_else(|problem| problem.detail)))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_secret_survives_and_the_next_line_does(secret in "z[a-z0-9]{15}", odd in "[!$%&*/:@]{0,2}") {
            for template in [
                "--token abcdef.SECRET",
                "HTTPS_PROXY=http://me:ODDSECRET@proxy:3128",
                "Environment=\"https_proxy=me:SECRETODD@proxy:3128\"",
                "deb https://SECRET@mirror/deb/ /",
                "  password = \"a ODD SECRET\"",
                "deb https://me:p/ODDSECRET@mirror/deb/ /",
                "X-Api-Key = [\"SECRET\"]",
                "secretAccessKey: SECRET",
                "login --password SECRET",
                "password = \"\"\"\nSECRET\"\"\"",
                "identitytoken = 'SECRET'",
                "authorization = [\"Basic SECRET\"]",
                "\"etcd_key\": \"SECRET\",",
                r#"msg="config {\"auth\":\"SECRET\"}""#,
                "    client-key-data: SECRET",
                "Authorization: Bearer SECRET",
                "sent eyJhbGciOiJSUzI1.SECRET.c2ln",
                "-----BEGIN EC PRIVATE KEY-----\nSECRET\n-----END EC PRIVATE KEY-----",
            ] {
                let text = scrub(&format!("{}\nmaxPods: 5", template.replace("ODD", &odd).replace("SECRET", &secret)));
                prop_assert!(!text.contains(&secret) && text.ends_with("\nmaxPods: 5"), "{}", text);
            }
        }
    }
}
