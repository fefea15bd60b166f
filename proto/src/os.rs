//! The operating system's updates.

use std::{collections::BTreeMap, fmt, sync::LazyLock};

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Problem, RebootNeed, Result, text::pattern};

/// An installed package of which a repository has a later version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Update {
    /// With `:ARCHITECTURE` where that is not the machine's own.
    pub name: String,
    pub installed: String,
    pub version: String,
    /// It, or a version that it passes over, is a security fix.
    pub security: bool,
    /// No patch moves it: it has a hold, or is Kubernetes', the runtime's or the agent's.
    pub held: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OsUpdates {
    /// Why the machine cannot be patched, if it cannot. Its updates are then unknown.
    pub unsupported: Option<String>,
    pub updates: Vec<Update>,
    /// Whether the distribution's repositories say which updates are security fixes.
    pub marks_security: bool,
    pub running_kernel: String,
    /// Oldest first.
    pub installed_kernels: Vec<String>,
    /// Services that run a program or library which has since been replaced.
    pub stale_services: Vec<String>,
    pub reboot: RebootNeed,
}

impl OsUpdates {
    /// `None` where that is not known.
    pub fn security_updates(&self) -> Option<usize> {
        let is_known = self.unsupported.is_none() && self.marks_security;
        is_known.then(|| self.updates.iter().filter(|update| update.security).count())
    }
}

/// One package's part in a patch.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PackageChange {
    pub name: String,
    /// Absent for a package that is new.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// Absent for one that is removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub security: bool,
}

impl fmt::Display for PackageChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.from, &self.to) {
            (Some(from), Some(to)) => write!(f, "{} {from} to {to}", self.name),
            (None, Some(to)) => write!(f, "{} {to} (new)", self.name),
            (from, None) => write!(f, "{} {}", self.name, from.as_deref().unwrap_or_default()),
        }
    }
}

/// The exact versions of one round of patches, by platform, such as `debian 13 x86_64`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PatchSet(pub BTreeMap<String, Vec<PackageChange>>);

impl PatchSet {
    /// The most changes that fit a request.
    pub const LIMIT: usize = 1500;

    /// Adds what it has no word on.
    pub fn merge(&mut self, other: &Self) {
        for (platform, changes) in &other.0 {
            let own = self.0.entry(platform.clone()).or_default();
            for change in changes {
                if !own.iter().any(|known| (&known.name, &known.from) == (&change.name, &change.from)) {
                    own.push(change.clone());
                }
            }
        }
    }

    /// Its words become a package manager's arguments.
    pub fn check(&self) -> Result<()> {
        static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[A-Za-z0-9][-A-Za-z0-9_.+:~^]{0,200}$"));
        let changes = || self.0.values().flatten();
        if changes().count() > Self::LIMIT {
            let detail =
                format!("the nodes have {} different updates, over the limit of {}", changes().count(), Self::LIMIT);
            return Err(Problem::blocked(detail, "patch one pool at a time, with -l"));
        }
        let mut words = changes().flat_map(|change| [&change.name].into_iter().chain(&change.from).chain(&change.to));
        words.find(|word| !WORD.is_match(word)).map_or(Ok(()), |word| {
            Err(Problem::invalid(
                format!("{word:?} is no package's name or version"),
                "send them as the agent lists them",
            ))
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patching {
    /// The caller's name for the downloads and the earlier packages: letters, digits and '-'.
    pub restore_point: String,
    /// Not only security fixes.
    #[serde(default)]
    pub all_updates: bool,
    /// Without it, the newest versions on offer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fixed: Option<PatchSet>,
}

/// What a patch would do to one machine.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PatchPreview {
    pub platform: String,
    pub changes: Vec<PackageChange>,
    /// They have been downloaded under that restore point.
    pub is_staged: bool,
    /// Each update that was asked for and is not made, with the reason.
    pub left_out: Vec<String>,
    /// Those that a restart brings up to date. The others are a reason for `reboot`.
    pub stale_services: Vec<String>,
    /// As things stand before the patch.
    pub reboot: RebootNeed,
    pub blockers: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Rebooting {
    Never,
    IfRequired,
    /// Also where the machine cannot tell.
    UnlessNeedless,
    Always,
}

/// How an undo has left things: the output of its step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undone {
    pub put_back: Vec<String>,
    pub not_put_back: Vec<String>,
}

impl Undone {
    pub fn add(&mut self, other: Self) {
        for (own, more) in [(&mut self.put_back, other.put_back), (&mut self.not_put_back, other.not_put_back)] {
            let new: Vec<_> = more.into_iter().filter(|it| !own.contains(it)).collect();
            own.extend(new);
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Undone {
    /// What is left comes first, since a long message may be cut short.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |items: &[String]| if items.is_empty() { "nothing".into() } else { items.join(", ") };
        match &self.not_put_back[..] {
            [] => write!(f, "all was put back: {}", list(&self.put_back)),
            left => write!(f, "not put back: {}; put back: {}", list(left), list(&self.put_back)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(name: &str, from: &str, to: &str) -> PatchSet {
        let change = PackageChange { name: name.into(), from: Some(from.into()), to: Some(to.into()), security: true };
        PatchSet([("debian".into(), vec![change])].into())
    }

    #[test]
    fn the_first_version_that_is_seen_stays() {
        let mut all = set("ssl", "1", "2");
        [set("ssl", "1", "2"), set("zlib", "1", "5"), set("ssl", "1", "3")].iter().for_each(|other| all.merge(other));
        assert_eq!(all.0["debian"].iter().map(ToString::to_string).collect::<Vec<_>>(), ["ssl 1 to 2", "zlib 1 to 5"]);
    }

    #[test]
    fn no_word_can_be_an_option_or_a_file() {
        assert!(set("libstdc++6:i386", "1:2.3~rc1+deb13u1", "2^git").check().is_ok());
        assert!(["-o", "./a.deb", "a b", "a*", ""].iter().all(|name| set(name, "1", "2").check().is_err()));
    }
}
