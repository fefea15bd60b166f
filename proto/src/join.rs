//! Bootstrap tokens, and `kubeadm join` lines as people paste them. A line is parsed, never run.

use std::{fmt, str::FromStr, sync::LazyLock};

use regex::Regex;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

use crate::{Discovery, Problem, Result, check_node_name, text::pattern};

const FRESH_LINE: &str = "paste the whole output of `kubeadm token create --print-join-command`";

/// Serialises in full, for the request that carries it; prints as its public id.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Token(SecretString);

impl Token {
    pub fn id(&self) -> &str {
        &self.expose()[..6]
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl FromStr for Token {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[a-z0-9]{6}\.[a-z0-9]{16}$"));
        if FORM.is_match(text.trim()) {
            return Ok(Self(text.trim().into()));
        }
        // Not quoted: a token with one character missing is still a secret.
        Err(Problem::invalid("the token is not 6 and 16 lower-case letters or digits around a dot", FRESH_LINE))
    }
}

impl TryFrom<String> for Token {
    type Error = Problem;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Serialize for Token {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.[redacted]", self.id())
    }
}

#[derive(Debug)]
pub struct JoinLine {
    pub discovery: Discovery,
    pub token: Token,
    pub node_name: Option<String>,
    pub cri_socket: Option<String>,
}

impl JoinLine {
    /// Tidies and checks the parts, whether they came from a line or one by one.
    pub fn from_fields(endpoint: &str, token: &str, hashes: &[String]) -> Result<Self> {
        let endpoint = endpoint.trim().trim_start_matches("https://").trim_end_matches('/').to_owned();
        let ca_cert_hashes = hashes.iter().flat_map(|list| list.split(',')).map(|h| h.trim().to_lowercase()).collect();
        let discovery = Discovery { endpoint, ca_cert_hashes };
        discovery.check()?;
        Ok(Self { discovery, token: token.parse()?, node_name: None, cri_socket: None })
    }
}

/// Undoes what terminals, chats and web pages do to a command, and returns the words after `kubeadm join`.
fn arguments(text: &str) -> Result<Vec<String>> {
    static CONTINUATION: LazyLock<Regex> = LazyLock::new(|| pattern(r"[\\`](\s+|$)(> )?"));
    static DASH: LazyLock<Regex> = LazyLock::new(|| pattern(r"(\s)[–—]-?"));
    static COMMAND: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"kubeadm(?:\.exe)?[ \t]+join\s((?:[^\n]|\n[ \t]*--)*)"));
    let plain: String = text
        .chars()
        .filter_map(|c| match c {
            '\r' | '\u{200b}'..='\u{200d}' | '\u{feff}' => None,
            '“' | '”' => Some('"'),
            '‘' | '’' => Some('\''),
            c if c != '\n' && c.is_whitespace() => Some(' '),
            c => Some(c),
        })
        .collect();
    let plain = DASH.replace_all(&plain, "$1--");
    let plain = CONTINUATION.replace_all(&plain, " ");
    // `kubeadm init` prints a line for control planes too, before the one for workers.
    let lines: Vec<_> = COMMAND.captures_iter(&plain).map(|found| found.extract::<1>().1[0]).collect();
    let line = lines.iter().find(|line| !line.contains("--control-plane")).or(lines.first());
    let line = line.ok_or_else(|| Problem::invalid("the text holds no `kubeadm join` command", FRESH_LINE))?;
    shlex::split(line).ok_or_else(|| Problem::invalid("the join line has a quote that is never closed", FRESH_LINE))
}

impl FromStr for JoinLine {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |detail: String| Problem::invalid(detail, FRESH_LINE);
        let (mut endpoint, mut token, mut node_name, mut cri_socket, mut hashes) = (None, None, None, None, Vec::new());
        let mut words = arguments(text)?.into_iter();
        while let Some(word) = words.next() {
            if !word.starts_with('-') {
                if endpoint.replace(word).is_some() {
                    return Err(refuse("the join line has a stray word; only the endpoint stands alone".into()));
                }
                continue;
            }
            let (flag, inline) = word.split_once('=').map_or((&*word, None), |(flag, value)| (flag, Some(value)));
            let mut value = || {
                let next = inline.map(str::to_owned).or_else(|| words.next().filter(|next| !next.starts_with("--")));
                next.ok_or_else(|| refuse(format!("{flag} has no value in the join line")))
            };
            match flag {
                "--token" | "--discovery-token" => token = Some(value()?),
                "--discovery-token-ca-cert-hash" => hashes.push(value()?),
                "--node-name" => node_name = Some(value()?),
                "--cri-socket" => cri_socket = Some(value()?),
                "--v" | "-v" => drop(value()?),
                "--control-plane" | "--certificate-key" => {
                    return Err(refuse("this line joins a control plane, and only workers can be joined".into()));
                }
                _ => return Err(Problem::invalid(format!("{flag} is not supported in a join line"), "remove it")),
            }
        }
        let endpoint = endpoint.ok_or_else(|| refuse("the join line names no apiserver endpoint".into()))?;
        let token = token.ok_or_else(|| refuse("the join line has no --token".into()))?;
        node_name.as_deref().map_or(Ok(()), check_node_name)?;
        Ok(Self { node_name, cri_socket, ..Self::from_fields(&endpoint, &token, &hashes)? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const TOKEN: &str = "abcdef.0123456789abcdef";

    fn parse(template: &str) -> Result<JoinLine> {
        template.replace("TOKEN", TOKEN).replace("HASH", &format!("sha256:{}", "ab".repeat(32))).parse()
    }

    #[test]
    fn pasted_forms_all_mean_the_same() {
        for template in [
            "kubeadm join cp:6443 --token TOKEN --discovery-token-ca-cert-hash HASH ",
            "root@w1:~# sudo /usr/bin/kubeadm join cp:6443 --token=TOKEN \\\r\n\t--discovery-token-ca-cert-hash=HASH\r\n",
            "$ kubeadm join cp:6443 --token TOKEN \\ --discovery-token-ca-cert-hash HASH --v=5",
            "kubeadm join cp:6443 --token TOKEN \\\n> --discovery-token-ca-cert-hash HASH",
            "kubeadm join cp:6443 --token TOKEN\n   --discovery-token-ca-cert-hash HASH\nroot@cp:~# ",
            "\u{feff}kubeadm\u{a0}join https://cp:6443 —token “TOKEN” –discovery-token-ca-cert-hash HASH",
            "run `kubeadm join cp:6443 --token TOKEN --discovery-token-ca-cert-hash HASH`",
            "kubeadm join cp:6443 --token TOKEN --control-plane\n\nWorkers:\n\nkubeadm join cp:6443 --token TOKEN \\\n --discovery-token-ca-cert-hash HASH",
        ] {
            let line = parse(template).unwrap_or_else(|problem| panic!("{template:?}: {problem}"));
            assert_eq!(line.discovery.endpoint, "cp:6443");
            assert_eq!(line.discovery.ca_cert_hashes, [format!("sha256:{}", "ab".repeat(32))]);
            assert_eq!(line.token.expose(), TOKEN);
        }
    }

    #[test]
    fn ipv6_endpoints_and_optional_flags_are_read() {
        let line = parse("kubeadm join [2001:db8::1]:6443 --token TOKEN --discovery-token-ca-cert-hash HASH --node-name gw --cri-socket unix:///run/c.sock").unwrap();
        assert_eq!(line.discovery.endpoint, "[2001:db8::1]:6443");
        assert_eq!((line.node_name.unwrap(), line.cri_socket.unwrap()), ("gw".into(), "unix:///run/c.sock".into()));
    }

    #[test]
    fn faults_are_named_without_showing_the_token() {
        for (template, cause) in [
            ("kubeadm reset", "no `kubeadm join`"),
            ("kubeadm join cp:6443 --discovery-token-ca-cert-hash HASH", "no --token"),
            ("kubeadm join cp:6443 --token TOKEN", "no --discovery-token-ca-cert-hash"),
            ("kubeadm join cp --token TOKEN --discovery-token-ca-cert-hash HASH", "not HOST:PORT"),
            ("kubeadm join TOKEN --token TOKEN --discovery-token-ca-cert-hash HASH", "not HOST:PORT"),
            ("kubeadm join cp:6443 --token TOKENx --discovery-token-ca-cert-hash HASH", "the token is not"),
            ("kubeadm join cp:6443 --token TOKEN --discovery-token-ca-cert-hash sha256:ab", "64 hex digits"),
            ("kubeadm join cp:6443 --token --discovery-token-ca-cert-hash HASH", "--token has no value"),
            ("kubeadm join cp:6443 --token TOKEN --discovery-token-ca-cert-hash HASH ; reboot", "stray word"),
            ("kubeadm join cp:6443 --token TOKEN --control-plane", "control plane"),
            ("kubeadm join cp:6443 --token TOKEN --ignore-preflight-errors=all", "not supported"),
            ("kubeadm join cp:6443 --token 'TOKEN", "never closed"),
        ] {
            let detail = parse(template).unwrap_err().detail;
            assert!(detail.contains(cause) && !detail.contains(&TOKEN[7..]), "{template:?}: {detail}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_follows_the_line_is_valid_or_refused(tail in "\\PC{0,40}") {
            match parse(&format!("kubeadm join cp:6443 --token TOKEN --discovery-token-ca-cert-hash HASH {tail}")) {
                Ok(line) => prop_assert_eq!(line.discovery.endpoint, "cp:6443"),
                Err(problem) => prop_assert_eq!(problem.code, crate::Code::InvalidInput),
            }
        }
    }
}
