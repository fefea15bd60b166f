//! Kubernetes versions, and the ways that people ask for one.

use std::{fmt, str::FromStr, sync::LazyLock};

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::{Problem, text::pattern};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    /// Reads the version inside `v1.32.3`, `1.32.3-1.1`, `1:1.32.3-00` or `v1.32.3+rke2r1`.
    pub fn within(text: &str) -> Option<Self> {
        static TRIPLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"([0-9]+)\.([0-9]+)\.([0-9]+)"));
        let [major, minor, patch] = TRIPLE.captures(text)?.extract().1.map(|part| part.parse().ok());
        Some(Self { major: major?, minor: minor?, patch: patch? })
    }

    /// The version in an image's tag. Its registry may be an address, which looks like one too.
    pub fn of_image(image: &str) -> Option<Self> {
        Self::within(image.rsplit('/').next()?)
    }

    pub fn series(self) -> (u32, u32) {
        (self.major, self.minor)
    }

    /// The minors that a kubelet may be behind its apiserver.
    pub const MOST_BEHIND: u32 = 3;

    /// Whether a kubelet of this series is further behind than this apiserver supports.
    pub fn has_outrun(self, (major, minor): (u32, u32)) -> bool {
        (major, minor.saturating_add(Self::MOST_BEHIND)) < self.series()
    }

    /// Whether a control plane at this version may go to that series: its own, or the next.
    pub fn check_control_plane_hop(self, (major, minor): (u32, u32)) -> Result<(), Problem> {
        if (major, minor) < self.series() {
            let detail = format!("the control plane runs {self}, and cannot go back to {major}.{minor}");
            return Err(Problem::blocked(detail, "leave the control planes out, or restore the cluster from a backup"));
        }
        if major == self.major && minor <= self.minor + 1 {
            return Ok(());
        }
        let mut path: Vec<_> = (self.minor + 1..minor).take(8).map(|step| format!("{}.{step}", self.major)).collect();
        path.push(format!("{major}.{minor}"));
        Err(Problem::blocked(
            format!("the control plane runs {self}, and cannot skip a minor on its way to {major}.{minor}"),
            format!("add --strategy auto, or upgrade the cluster with --to {}", path.join(", then --to ")),
        ))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::within(&text).ok_or_else(|| format!("{text:?} is not a version"))
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

/// `1.32` (its newest patch), `1.32.3` (its newest package) or `1.32.3-1.1` (that package).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VersionRequest {
    series: (u32, u32),
    patch: Option<u32>,
    revision: Option<String>,
}

impl VersionRequest {
    pub fn series(&self) -> (u32, u32) {
        self.series
    }

    pub fn names_a_patch(&self) -> bool {
        self.patch.is_some()
    }

    /// Whether all that it could stand for comes before this version.
    pub fn is_older_than(&self, version: Version) -> bool {
        (self.series, self.patch.unwrap_or(u32::MAX)) < (version.series(), version.patch)
    }

    pub fn matches(&self, package_version: &str) -> bool {
        let Some(version) = Version::within(package_version) else { return false };
        let revision = package_version.split_once('-').map(|(_, revision)| revision);
        version.series() == self.series
            && self.patch.is_none_or(|patch| patch == version.patch)
            && self.revision.as_deref().is_none_or(|wanted| Some(wanted) == revision)
            // Debian marks pre-releases with a tilde; nobody who types a release means one.
            && !package_version.split('-').next().is_some_and(|upstream| upstream.contains('~'))
    }
}

impl From<Version> for VersionRequest {
    fn from(version: Version) -> Self {
        Self { series: version.series(), patch: Some(version.patch), revision: None }
    }
}

impl FromStr for VersionRequest {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| {
            pattern(r"^[vV]?([0-9]{1,4})\.([0-9]{1,4})(?:\.[x*]|\.([0-9]{1,4})(?:-\*|-([0-9A-Za-z.+~]+))?)?$")
        });
        let parse = || {
            let parts = FORM.captures(text.trim())?;
            let number = |index| parts.get(index).and_then(|part| part.as_str().parse().ok());
            let revision = parts.get(4).map(|part| part.as_str().to_owned());
            Some(Self { series: (number(1)?, number(2)?), patch: number(3), revision })
        };
        parse().ok_or_else(|| {
            Problem::invalid(
                format!("{text:?} is not a version like 1.32.3, v1.32.3, 1.32 or 1.32.3-1.1"),
                "give the version in one of those forms",
            )
        })
    }
}

impl fmt::Display for VersionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.series.0, self.series.1)?;
        self.patch.map_or(Ok(()), |patch| write!(f, ".{patch}"))?;
        self.revision.as_ref().map_or(Ok(()), |revision| write!(f, "-{revision}"))
    }
}

impl TryFrom<String> for VersionRequest {
    type Error = Problem;

    fn try_from(text: String) -> Result<Self, Problem> {
        text.parse()
    }
}

impl From<VersionRequest> for String {
    fn from(request: VersionRequest) -> Self {
        request.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_selects_its_packages() {
        let offered = ["1.32.30-1.1", "1.32.3-2.1", "1.32.3-1.1", "1.32.3~rc.0-1.1", "1.3.2-1.1"];
        let select = |text: &str| {
            let request: VersionRequest = text.parse().unwrap();
            offered.into_iter().filter(|package| request.matches(package)).collect::<Vec<_>>()
        };
        assert_eq!(select("1.32.3"), ["1.32.3-2.1", "1.32.3-1.1"]);
        assert_eq!(select(" v1.32.3\r\n"), select("1.32.3-*"));
        assert_eq!(select("1.32.3-1.1"), ["1.32.3-1.1"]);
        assert_eq!(select("1.32"), ["1.32.30-1.1", "1.32.3-2.1", "1.32.3-1.1"]);
        assert_eq!(select("1.3.x"), ["1.3.2-1.1"]);
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_request_selects_its_own_patch_and_survives_storage(minor in 0..99u32, patch in 0..99u32, other in 0..99u32, lead in " ?v?") {
            let request: VersionRequest = format!("{lead}1.{minor}.{patch}\r\n").parse()?;
            assert_eq!(request.matches(&format!("1.{minor}.{other}-1.1")), other == patch);
            assert_eq!(request.to_string().parse(), Ok(request));
        }
    }

    #[test]
    fn a_control_plane_takes_one_minor_at_a_time() {
        let hop = |minor| Version::within("1.32.3").unwrap().check_control_plane_hop((1, minor));
        assert_eq!([31, 32, 33, 34].map(|minor| hop(minor).is_ok()), [false, true, true, false]);
        assert_eq!(
            hop(35).unwrap_err().remedy.unwrap(),
            "add --strategy auto, or upgrade the cluster with --to 1.33, then --to 1.34, then --to 1.35"
        );
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "latest", "1", "1.32.", "1.32.3; reboot", "1.32-1.1", "-1.32.3", "1.99999999999"] {
            assert!(text.parse::<VersionRequest>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn versions_are_found_inside_package_and_kubelet_versions() {
        for text in ["v1.32.3", "1:1.32.3-00", "v1.32.3+rke2r1", "Kubernetes v1.32.3\n"] {
            assert_eq!(Version::within(text).unwrap().to_string(), "1.32.3");
        }
        assert_eq!(Version::of_image("10.0.0.1:5000/kube-apiserver:v1.32.3"), Version::within("1.32.3"));
    }
}
