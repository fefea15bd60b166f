//! Reading what `apt-cache policy` and a simulated `apt-get install` print.

use std::collections::BTreeSet;

use nodeagent_proto::{PackageChange, Update};

use crate::pattern;

/// The lists of security archives, from the policy of no package. Mirrors keep a release's suite and label.
pub fn security_lists(policy: &str) -> BTreeSet<&str> {
    let list = pattern(r"(?m)^ *-?[0-9]+ (.*)\n +release (.*)$");
    let is_security = |release: &str| pattern(r"(?i)(^|,)[anl]=[^,]*security").is_match(release);
    list.captures_iter(policy)
        .map(|found| found.extract().1)
        .filter(|[_, release]| is_security(release))
        .map(|[list, _]| list)
        .collect()
}

fn update(block: &str, security: &BTreeSet<&str>) -> Option<Update> {
    let mut lines = block.lines();
    let name = lines.next()?.strip_suffix(':')?;
    let installed = lines.next()?.trim().strip_prefix("Installed: ")?;
    let candidate = lines.next()?.trim().strip_prefix("Candidate: ")?;
    // The table has the newest first, so this is what lies from the candidate down to the installed version.
    let is_candidate = |line: &&str| line.strip_prefix("     ").and_then(|it| it.split(' ').next()) == Some(candidate);
    let passed: Vec<_> =
        lines.take_while(|line| !line.starts_with(" *** ")).skip_while(|line| !is_candidate(line)).collect();
    let is_fix = passed.iter().any(|line| line.trim().split_once(' ').is_some_and(|(_, list)| security.contains(list)));
    // Ubuntu offers some updates to a share of its machines first.
    let is_offered = is_fix || !passed.first()?.contains("(phased ");
    is_offered.then(|| Update {
        name: name.into(),
        installed: installed.into(),
        version: candidate.into(),
        security: is_fix,
        held: false,
    })
}

/// From the policy of the installed packages.
pub fn updates(policy: &str, security: &BTreeSet<&str>) -> Vec<Update> {
    let starts: Vec<_> =
        pattern(r"(?m)^\S").find_iter(policy).map(|found| found.start()).chain([policy.len()]).collect();
    starts.windows(2).filter_map(|span| update(&policy[span[0]..span[1]], security)).collect()
}

/// From `Inst NAME [OLD] (NEW …` and `Remv NAME [OLD]`.
pub fn changes(simulation: &str) -> Vec<PackageChange> {
    let line = pattern(r"(?m)^(?:Inst|Remv|Purg) (\S+)(?: \[([^\]]+)\])?(?: \((\S+))?");
    let change = |found: regex::Captures<'_>| {
        let part = |at| found.get(at).map(|it| it.as_str().to_owned());
        PackageChange {
            name: found[1].into(),
            from: part(2),
            to: part(3).filter(|_| found[0].starts_with("Inst")),
            security: false,
        }
    };
    line.captures_iter(simulation).map(change).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_security_fix_counts_even_once_a_later_update_has_passed_it() {
        let files = "Package files:\n 100 /var/lib/dpkg/status\n     release a=now\n 500 http://m noble-security/main amd64 Packages\n     \
                     release v=24.04,o=Ubuntu,a=noble-security,n=noble\n 500 http://security.m noble/main amd64 Packages\n     release a=noble\n";
        let (fix, plain) = (
            "        500 http://m noble-security/main amd64 Packages\n",
            "        500 http://security.m noble/main amd64 Packages\n",
        );
        let block = |name: &str, candidate: &str, table: String| {
            format!("{name}:\n  Installed: 2\n  Candidate: {candidate}\n  Version table:\n{table}")
        };
        let policy = [
            block("passed:i386", "4", format!("     4 500\n{plain}     3 500\n{fix} *** 2 100\n")),
            block("old-fix", "3", format!("     3 500\n{plain} *** 2 500\n{fix}")),
            block("current", "2", format!("     3 -1\n{fix} *** 2 100\n")),
            block("pinned-down", "1", format!(" *** 2 100\n     1 1001\n{fix}")),
            block("phased", "3", format!("     3 500 (phased 10%)\n{plain} *** 2 100\n")),
        ];
        let found = updates(&policy.concat(), &security_lists(files));
        let found: Vec<_> = found.iter().map(|it| (&*it.name, &*it.version, it.security)).collect();
        assert_eq!(found, [("passed:i386", "4", true), ("old-fix", "3", false)]);
    }

    #[test]
    fn a_simulation_gives_upgrades_new_packages_and_removals() {
        let said = "Remv libssl3 [3.0] [curl:amd64 ]\nInst libssl3t64 (3.1 Debian:13 [amd64]) []\nInst curl [1:8] (1:9 local-deb [amd64])\nConf curl (1:9)";
        let found: Vec<_> = changes(said).iter().map(ToString::to_string).collect();
        assert_eq!(found, ["libssl3 3.0", "libssl3t64 3.1 (new)", "curl 1:8 to 1:9"]);
    }
}
