//! Which packages to install, and at which version, whatever the package manager.

use nodeagent_proto::{Code, Package, Problem, Result, VersionRequest};

use super::KUBERNETES;

/// Which packages are not yet at `version`. kubectl is left off a node that does without it.
pub fn outdated(installed: &[Package], version: &str) -> Vec<&'static str> {
    let find = |name: &str| installed.iter().find(|package| package.name == name);
    let is_outdated = |name: &&str| match find(name) {
        Some(package) => package.version != version || !package.intact,
        None => *name != "kubectl" || installed.is_empty(),
    };
    KUBERNETES.into_iter().filter(is_outdated).collect()
}

/// The installed version, if it is wholly what was asked for. That needs no repository.
pub fn in_place(installed: &[Package], request: &VersionRequest) -> Option<String> {
    let current = &installed.first()?.version;
    let is_whole = outdated(installed, current).is_empty();
    (is_whole && request.names_a_patch() && request.matches(current)).then(|| current.clone())
}

fn unavailable(wanted: &str, offered: &[String], if_none: &str) -> Problem {
    let remedy = match offered {
        [] => if_none.into(),
        _ => format!("choose one of {}", offered[..offered.len().min(12)].join(", ")),
    };
    Problem::new(Code::VersionUnavailable, format!("no repository of this node offers {wanted}")).remedy(remedy)
}

/// `offered` is newest first.
pub fn kubernetes(request: &VersionRequest, offered: &[String], if_none: &str) -> Result<String> {
    let found = offered.iter().find(|version| request.matches(version)).cloned();
    found.ok_or_else(|| unavailable(&format!("Kubernetes {request}"), offered, if_none))
}

#[cfg(unix)]
pub mod runtime {
    use super::{Package, Result, unavailable};

    /// Docker's, which a machine has only by choice, and the distribution's.
    pub const NAMES: [&str; 2] = ["containerd.io", "containerd"];

    /// `1.7` and `1.7.24` select whole numbers, and pass over pre-releases; a full version selects itself.
    fn selects(request: &str, offered: &str) -> bool {
        let upstream = offered.split_once(':').map_or(offered, |(_, rest)| rest);
        let is_early = |rest: &str| ["~rc", "~beta", "~alpha"].iter().any(|mark| rest.contains(mark));
        let rest = upstream.strip_prefix(request.strip_prefix(['v', 'V']).unwrap_or(request));
        request == offered
            || rest.is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()) && !is_early(rest))
    }

    /// `offered` is newest first. Repositories drop old versions, and the one that is there can be held regardless.
    pub fn choose(name: &str, request: Option<&str>, offered: &[String], installed: Option<Package>) -> Result<String> {
        let is_wanted = |version: &&String| request.is_none_or(|request| selects(request, version));
        let exact = offered.iter().find(|version| Some(version.as_str()) == request);
        let installed = installed.map(|package| package.version);
        exact.or(offered.iter().chain(&installed).find(is_wanted)).cloned().ok_or_else(|| {
            let wanted = request.map_or(name.to_owned(), |request| format!("{name} {request:?}"));
            unavailable(&wanted, offered, "add a repository that has it to the node")
        })
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn a_request_selects_each_packagers_spelling() {
            for offered in ["1.7.24~ds1-6+deb13u2", "1.7.24-1", "1:1.7.24-0ubuntu1~22.04.1", "1.7.24-3.1.el9"] {
                let verdicts =
                    ["1.7", "v1.7.24", offered, "1.7.2", "1.7.240", ""].map(|request| selects(request, offered));
                assert_eq!(verdicts, [true, true, true, false, false, false], "{offered}");
            }
            assert!(!selects("2.0", "2.0.0~rc.1-1") && selects("2.0.0~rc.1", "2.0.0~rc.1-1"));
        }
    }
}
