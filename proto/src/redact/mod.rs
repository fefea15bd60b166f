//! What free text may say once it leaves a node. Every error, finding, note, Event and log line passes through here.

mod url;

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::text::pattern;

/// Stands where something was cut.
pub const REDACTED: &str = "[redacted]";

/// Where Kubernetes and the runtimes begin to quote a specification, a command, an environment or a program's output.
const QUOTATIONS: [&str; 10] = [
    // Any Go structure, whatever its type.
    r"(?-u:(?<structure>\w*)\{[A-Z]\w*:)",
    r#"\\*"(?:env|args|command|cmd)\\*": ?\["#,
    r#"\bcommand \\*['"\[]"#,
    r"\blifecycle hook \(",
    r"\bprobe (?:failed|errored)[^:\n]*: ",
    r"\bcontainer (?:process|init)(?: caused)?:? \\*\x22?exec: ",
    r"\bexecutable file `",
    r"\b(?:invalid|bad) environment variable\b",
    r"\bsetenv: ",
    r"\bunknown anchor ",
];

/// They hold names and counts alone.
const SHOWN_STRUCTURES: [&str; 3] = ["ContainerMetadata", "PodSandboxMetadata", "GroupVersionKind"];

/// What the kubelet writes between a container's specification and the reason that it did not start.
const AFTER_SPECIFICATION: &str = "} start failed in pod ";

/// Secrets that have a form of their own, wherever they stand.
const FORMS: [(&str, &str); 6] = [
    (r"\b(?:([a-z0-9]{6})\.[a-z0-9]{16}\b|(nodeagent-enrol)\.[-_A-Za-z0-9]+)", "$1$2.[redacted]"),
    (r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)", REDACTED),
    // A JSON web token, base64 of a PEM header, and a backup key.
    (r"(?-u)\b(?:eyJ[\w-]{8,}\.[\w.-]+|LS0tLS1CRUdJTi[\w+/=]+|AGE-SECRET-KEY-\w+)", REDACTED),
    (r#"(?i)(_proxy["']?\s*[=:]\s*["']?(?-u:\w+://)?)\S*@"#, "$1[redacted]@"),
    (r"(?-u:\b)(Bearer|Basic) +[[:word:][:^ascii:].~+/=-]{8,}", "$1 [redacted]"),
    // A flag's value that a Go program cannot parse, which its reason may repeat.
    (r#"invalid argument \\*".*" for \\*"(--(?-u:[\w-])+)\\*" flag.*"#, "invalid argument [redacted] for $1"),
];

/// Flags whose values say how a node is set up, and cannot hold a secret.
const SHOWN_FLAGS: &str = "address advertise-address authorization-mode bind-address bootstrap-kubeconfig cert-dir \
    cgroup-driver cgroup-root cloud-provider cluster-dns cluster-domain config config-dir container-runtime \
    container-runtime-endpoint cpu-manager-policy disable-admission-plugins enable-admission-plugins \
    enforce-node-allocatable eviction-hard feature-gates hostname-override image-credential-provider-bin-dir \
    image-credential-provider-config image-service-endpoint kube-reserved kubeconfig kubelet-cgroups network-plugin \
    node-ip node-labels pod-infra-container-image pod-manifest-path register-with-taints resolv-conf root-dir \
    runtime-cgroups system-reserved tls-cipher-suites tls-min-version volume-plugin-dir";

/// Where the first quotation's content begins.
fn quotation_in(text: &str) -> Option<usize> {
    static OPENING: LazyLock<Regex> = LazyLock::new(|| pattern(&QUOTATIONS.join("|")));
    OPENING.captures_iter(text).find_map(|found| match found.name("structure") {
        Some(name) => (!SHOWN_STRUCTURES.contains(&name.as_str())).then_some(name.end() + 1),
        None => Some(found.get(0)?.end()),
    })
}

/// Whether `text` begins a quotation that its next lines may carry on.
pub fn has_quotation(text: &str) -> bool {
    quotation_in(text).is_some()
}

/// What may be kept of text that begins inside a quotation. Quoted values are not escaped, so no bracket or quote
/// shows where they end: all goes but the kubelet's account of a failed start, or a reason that is known by heart.
pub fn redact_quotation(text: &str) -> String {
    static REASON: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"executable file not found|no such file or directory|permission denied|timed out|exited with [0-9]{1,3}\b",
        )
    });
    match text.rfind(AFTER_SPECIFICATION) {
        Some(end) => format!("{REDACTED}{}", cut_quotation(&text[end..])),
        None => REASON.find(text).map_or(REDACTED.into(), |reason| format!("{REDACTED}: {}", reason.as_str())),
    }
}

fn cut_quotation(text: &str) -> String {
    quotation_in(text)
        .map_or_else(|| text.into(), |start| format!("{}{}", &text[..start], redact_quotation(&text[start..])))
}

/// Cuts specifications, commands and environments whole, reduces URLs, and hides tokens and keys.
pub fn redact(text: &str) -> String {
    static PATTERNS: LazyLock<[(Regex, &str); 6]> = LazyLock::new(|| FORMS.map(|(form, with)| (pattern(form), with)));
    let text = url::reduce_all(&cut_quotation(text));
    PATTERNS.iter().fold(text, |text, (form, with)| form.replace_all(&text, *with).into_owned())
}

/// Whether a value is a switch, or a small number with perhaps a unit.
pub fn is_plain_value(value: &str) -> bool {
    static PLAIN: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^(?:true|false|null|(?-u:-?\d{1,5}(?:\.\d+)?(?:%|[KMGT]i?)?)|(?:(?-u:\d{1,5}(?:\.\d+)?)(?:h|m|s|[mµun]s))+)?$",
        )
    });
    PLAIN.is_match(value)
}

/// Keeps the name of each `--flag=value`, and its value only if that is plain or the flag is known to be harmless.
pub fn redact_flags(text: &str) -> String {
    static FLAG: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"--([[:word:].\-[:^ascii:]]+)=(\\"[^"]*"|"[^"]*"|'[^']*'|[^\s"\\]*)"#));
    let shown = |flag: &Captures<'_>| {
        let is_known = SHOWN_FLAGS.split_whitespace().any(|known| *known == flag[1]);
        match is_known || is_plain_value(flag[2].trim_matches(['"', '\'', '\\'])) {
            true => flag[0].to_owned(),
            false => format!("--{}={REDACTED}", &flag[1]),
        }
    };
    FLAG.replace_all(text, shown).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn what_diagnosis_needs_is_kept() {
        for (text, kept) in [
            ("--token=abcdef.0123456789abcdef,", "--token=abcdef.[redacted],"),
            ("sent Bearer pässwört1234 again", "sent Bearer [redacted] again"),
            ("echo nodeagent-enrol.eyJ2-_x |", "echo nodeagent-enrol.[redacted] |"),
            (
                r#"invalid argument \"x\" for \"--header\" flag: \"x\" is no pair"#,
                "invalid argument [redacted] for --header",
            ),
            ("yaml: unknown anchor 'x' referenced", "yaml: unknown anchor [redacted]"),
            ("GET https://ci:p@ss@mirror/deb", "GET https://[redacted]@mirror/deb"),
            ("at https://m/t0ken/deb/InRelease?k=v: 403", "at https://m/[redacted]/deb/InRelease?[redacted]: 403"),
            (
                "container &Container{Name:a,Args:[b],} start failed in pod a_default(1): ErrImagePull: not found",
                "container &Container{[redacted]} start failed in pod a_default(1): ErrImagePull: not found",
            ),
            (
                r#"unable to start container process: exec: "/a b": stat /a b: no such file or directory: unknown"#,
                "unable to start container process: exec: [redacted]: no such file or directory",
            ),
        ] {
            assert_eq!(redact(text), kept);
        }
        for text in [
            "https://mirror:8443/core:/stable:/v1.32/deb/amd64/kubelet_1.32.3-1.1_amd64.deb",
            r#"Get "https://[2001:db8::1]:6443/api/v1/nodes/w1": refused"#,
            "begin it with http:// or https://, or give unix:///run/crio/crio.sock or socks5://HOST:PORT",
            "RunPodSandbox for &PodSandboxMetadata{Name:a,Uid:1,Namespace:default,Attempt:0,} failed",
            r#""command failed" err="exec: \"iptables\": executable file not found""#,
        ] {
            assert_eq!(redact(text), text);
        }
        assert_eq!(redact_flags("--v=3 --node-ip=192.0.2.1 --key='a b'"), "--v=3 --node-ip=192.0.2.1 --key=[redacted]");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_quoted_secret_survives_whatever_stands_before_it(secret in "z[a-z0-9]{9}", odd in "[\\]\\[{}\"' ,)\n]{0,4}") {
            for template in [
                "&Container{Name:a,Env:[]EnvVar{EnvVar{Name:X,Value:ODDSECRET,},},} start failed in pod a_b(1): no",
                "with config {PluginConfig:{Auth:ODDSECRET}}",
                "command 'sh -c ODDSECRET' exited with 1: SECRET",
                "command \\\"sh -c ODDSECRET\\\" timed out after 1s",
                "ExecSync for \"1\" with command [sh -c ODDSECRET] and timeout 1",
                "Exec lifecycle hook ([sh -c ODDSECRET]) for Container",
                "Readiness probe failed: ODDSECRET",
                "error during container init: exec: \"db -pODDSECRET\": executable file not found in $PATH",
                "{\"env\":[\"X=ODDSECRET\"]}",
            ] {
                let text = redact(&template.replace("ODD", &odd).replace("SECRET", &secret));
                prop_assert!(!text.contains(&secret) && redact(&text) == text, "{}", text);
            }
        }

        #[test]
        fn no_secret_in_a_url_survives(secret in "z[a-z0-9]{9}", odd in "[!$%&*/:@?#=,;')]{0,2}") {
            for template in [
                "https://hooks.example/services/ODDSECRET",
                "http://10.0.0.1:80/api/v1/SECRETODD/healthz",
                "https://m/deb?ODDSECRET",
                "https://m#ODDSECRET",
                "https://SECRET:x-oauth-basic@m/",
                "postgres://me:ODDSECRETODD@db/x",
            ] {
                let text = redact(&format!("Get {} failed", template.replace("ODD", &odd).replace("SECRET", &secret)));
                prop_assert!(!text.contains(&secret) && text.ends_with(" failed") && redact(&text) == text, "{}", text);
            }
        }
    }
}
