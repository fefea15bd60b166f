//! Takes our chains, and the jumps to them, out of a rule set. Never a flush, never a changed policy.

use std::collections::BTreeSet;

use nodeagent_proto::Result;

use super::owners::{CHAINS, PLUGIN_CHAINS, RULE_COMMENTS};
use crate::command::{self, Command};

/// Legacy and nft, IPv4 and IPv6: four separate rule sets.
pub fn backends() -> Vec<String> {
    let is_present = |backend: &String| command::find(format!("{backend}-save")).is_some();
    let variants = |family: &str| {
        let split: Vec<_> =
            ["nft", "legacy"].map(|kind| format!("{family}-{kind}")).into_iter().filter(is_present).collect();
        if split.is_empty() { Some(family.to_owned()).into_iter().filter(is_present).collect() } else { split }
    };
    ["iptables", "ip6tables"].into_iter().flat_map(variants).collect()
}

pub async fn save(backend: &str) -> Result<String> {
    Command::new(format!("{backend}-save"), [] as [&str; 0]).run().await
}

pub async fn apply(backend: &str, script: &str) -> Result<()> {
    Command::new(format!("{backend}-restore"), ["--noflush", "--wait", "10"]).input(script).run().await.map(drop)
}

struct Rule<'a> {
    /// As saved, after `-A `.
    text: &'a str,
    chain: String,
    target: String,
    comments: Vec<String>,
}

impl<'a> Rule<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let text = line.strip_prefix("-A ")?;
        let mut words = crate::services::split_words(text).into_iter();
        let mut rule = Self { text, chain: words.next()?, target: String::new(), comments: Vec::new() };
        while let Some(word) = words.next() {
            match &*word {
                "--comment" => rule.comments.extend(words.next()),
                "-j" | "-g" => rule.target = words.next().unwrap_or_default(),
                _ => {}
            }
        }
        Some(rule)
    }
}

/// How to remove what is ours from one saved rule set.
#[derive(Default)]
pub struct Removal {
    /// For `iptables-restore --noflush`, which applies each table in one step.
    pub script: String,
    pub chains: usize,
    pub rules: usize,
}

/// `foreign_networks` are other engines' CNI networks: their chains stay, and so do those that the plugins share.
pub fn removal(saved: &str, foreign_networks: &[String]) -> Removal {
    let mut removal = Removal::default();
    for table in format!("\n{saved}").split("\n*").skip(1) {
        let rules: Vec<_> = table.lines().filter_map(Rule::parse).collect();
        let is_foreign = |rule: &&Rule| {
            foreign_networks
                .iter()
                .any(|name| rule.comments.iter().any(|comment| comment.contains(&format!("name: \"{name}\""))))
        };
        let foreign_chains: BTreeSet<_> = rules.iter().filter(is_foreign).map(|rule| &*rule.target).collect();
        let per_pod = |chain: &str| chain.ends_with(|last: char| last.is_ascii_hexdigit()) && chain.len() == 28;
        let is_shared = |chain: &str| !foreign_networks.is_empty() && PLUGIN_CHAINS.is_match(chain) && !per_pod(chain);
        let declared = table.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
        let ours: BTreeSet<_> = declared
            .filter(|chain| CHAINS.is_match(chain) && !foreign_chains.contains(chain) && !is_shared(chain))
            .collect();
        let is_ours = |rule: &&Rule| {
            ours.contains(&*rule.target) || rule.comments.iter().any(|text| RULE_COMMENTS.is_match(text))
        };
        let outside: Vec<_> = rules.iter().filter(|rule| !ours.contains(&*rule.chain)).filter(is_ours).collect();
        if ours.is_empty() && outside.is_empty() {
            continue;
        }
        let script = &mut removal.script;
        script.push_str(&format!("*{}\n", table.lines().next().unwrap_or_default()));
        // Declaring a chain empties it, which frees the chains that it jumps to.
        script.extend(ours.iter().map(|chain| format!(":{chain} - [0:0]\n")));
        script.extend(outside.iter().map(|rule| format!("-D {}\n", rule.text)));
        script.extend(ours.iter().map(|chain| format!("-X {chain}\n")));
        script.push_str("COMMIT\n");
        removal.chains += ours.len();
        removal.rules += outside.len();
    }
    removal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_chains_and_the_jumps_to_them_go() {
        let saved = r#"# Generated
*filter
:INPUT DROP [0:0]
:KUBE-FIREWALL - [0:0]
:KUBE-ADMINS - [0:0]
:f2b-sshd - [0:0]
-A INPUT -j KUBE-FIREWALL
-A INPUT -m comment --comment "-j KUBE-FIREWALL" -j ACCEPT
-A INPUT -m comment --comment "cali:Cz_u1IQiXIMmKD4c" -j ACCEPT
-A INPUT -j KUBE-ADMINS
-A KUBE-FIREWALL -j DROP
COMMIT
*raw
:PREROUTING ACCEPT [0:0]
COMMIT
"#;
        let expected = "*filter\n:KUBE-FIREWALL - [0:0]\n-D INPUT -j KUBE-FIREWALL\n\
            -D INPUT -m comment --comment \"cali:Cz_u1IQiXIMmKD4c\" -j ACCEPT\n-X KUBE-FIREWALL\nCOMMIT\n";
        assert_eq!(removal(saved, &[]).script, expected);
    }

    #[test]
    fn another_engines_network_keeps_its_chains_and_the_shared_ones() {
        let (pods, podman) = (format!("CNI-DN-{}", "a".repeat(21)), format!("CNI-DN-{}", "b".repeat(21)));
        let jump = |network, chain| {
            format!(r#"CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"{network}\" id: \"1\"" -j {chain}"#)
        };
        let saved = format!(
            "*nat\n:CNI-HOSTPORT-DNAT - [0:0]\n:{pods} - [0:0]\n:{podman} - [0:0]\n-A PREROUTING -j CNI-HOSTPORT-DNAT\n-A {}\n-A {}\nCOMMIT\n",
            jump("cbr0", &pods),
            jump("podman", &podman)
        );
        let expected = format!("*nat\n:{pods} - [0:0]\n-D {}\n-X {pods}\nCOMMIT\n", jump("cbr0", &pods));
        assert_eq!(removal(&saved, &["podman".into()]).script, expected);
    }
}
