//! The table in which dnf shows a transaction.

use nodeagent_proto::{Package, PackageChange};

use crate::{command::Command, pattern};

/// rpm's format for a version, with its epoch if it has one.
pub const EVR: &str = "%|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE}";

/// dnf5 would cut its columns to fit 80 characters.
pub fn uncut(command: Command) -> Command {
    command.with("FORCE_COLUMNS", "400").with("DNF5_FORCE_COLUMNS", "400")
}

/// With its architecture, where that is not the machine's own.
pub fn name_of(name: &str, architecture: &str) -> String {
    if architecture == "i686" { format!("{name}:{architecture}") } else { name.into() }
}

/// Enough to tell the newest of several kernels.
pub fn numbers(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

/// `installed` has each package's newest version last.
pub fn transaction(table: &str, installed: &[Package]) -> Vec<PackageChange> {
    const ARCHITECTURE: &str = "(noarch|x86_64|aarch64|ppc64le|s390x|i686)";
    let part =
        format!(r"(?m)^(\S.*):$|^ +replacing +(\S+?)(?:\.|\s+){ARCHITECTURE}\s+(\S+)|^ (\S+)\s+{ARCHITECTURE}\s+(\S+)");
    let (mut heading, mut changes) = ("", Vec::<PackageChange>::new());
    for found in pattern(&part).captures_iter(table) {
        let package = |at: usize| {
            let name = name_of(found.get(at)?.as_str(), &found[at + 1]);
            Some((name, found[at + 2].trim_start_matches("0:").to_owned()))
        };
        heading = found.get(1).map_or(heading, |it| it.as_str());
        let is_removal = heading.starts_with("Removing");
        if let Some((name, version)) = package(2).or(package(5).filter(|_| is_removal)) {
            // dnf5 also says which version an upgrade replaces.
            let is_upgraded = !is_removal && changes.last().is_some_and(|change| change.name == name);
            changes.extend((!is_upgraded).then(|| PackageChange { name, from: Some(version), ..Default::default() }));
        } else if let Some((name, version)) = package(5).filter(|_| !heading.starts_with("Skipping")) {
            let from = installed.iter().rfind(|has| has.name == name).map(|has| has.version.clone());
            changes.push(PackageChange { name, from, to: Some(version), security: false });
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_dnfs_table_gives_the_same_changes() {
        let has = |(name, version): (&str, &str)| Package {
            name: name.into(),
            version: version.into(),
            held: false,
            intact: true,
        };
        let installed =
            [("kernel-core", "5-1"), ("kernel-core", "5-2"), ("ssl:i686", "1:3-1"), ("old", "1-1")].map(has);
        let dnf4 = "Installing:\n kernel-core  x86_64  5-3  base  9 M\n a-name-too-long\n    noarch  2-1  base  1 k\n     replacing  old.noarch 1-1\n\
                    Upgrading:\n ssl  i686  1:3-2  base  1 M\nRemoving:\n kernel-core  x86_64  5-1  @base  9 M\n\
                    Skipping packages with conflicts:\n x  noarch  1-1  base  1 k\n\nTransaction Summary\n";
        let dnf5 = "Installing:\n kernel-core x86_64 0:5-3 base 9 MiB\n a-name-too-long noarch 0:2-1 base 1 KiB\n   replacing old noarch 0:1-1 base 1 KiB\n\
                    Upgrading:\n ssl i686 1:3-2 base 1 MiB\n   replacing ssl i686 1:3-1 base 1 MiB\nRemoving:\n kernel-core x86_64 0:5-1 base 9 MiB\n\nTransaction Summary:\n";
        for table in [dnf4, dnf5] {
            let found: Vec<_> = transaction(table, &installed).iter().map(ToString::to_string).collect();
            assert_eq!(
                found,
                [
                    "kernel-core 5-2 to 5-3",
                    "a-name-too-long 2-1 (new)",
                    "old 1-1",
                    "ssl:i686 1:3-1 to 1:3-2",
                    "kernel-core 5-1"
                ]
            );
        }
    }
}
