//! The stops of an upgrade on the way to its version. Pure.
//!
//! Control planes stop at each minor. A worker stops only where the next one would leave it over three minors behind.

use nodeagent_proto::Version;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    /// In rising order, and without the last version. The first may be the control planes' own, for workers to catch up.
    pub stops: Vec<Version>,
    /// How many of them it is past.
    pub passed: usize,
}

impl Path {
    pub fn is_empty(&self) -> bool {
        self.stops.is_empty()
    }

    /// The stop that it is making for, unless that is its last version.
    pub fn next(&self) -> Option<Version> {
        self.stops.get(self.passed).copied()
    }

    /// Where a node at this version has yet to stop. It ends with `goal`.
    pub(super) fn of_node(&self, is_control_plane: bool, mut at: Version, goal: Version) -> Vec<Version> {
        let ahead: Vec<_> = self.stops.iter().skip(self.passed).copied().chain([goal]).collect();
        let mut own = Vec::new();
        for pair in ahead.windows(2) {
            if if is_control_plane { pair[0] > at } else { pair[1].has_outrun(at.series()) } {
                at = pair[0];
                own.push(at);
            }
        }
        own.push(goal);
        own
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stops(path: &[u32], passed: usize, is_control_plane: bool, at: u32) -> Vec<u32> {
        let version = |minor| Version { major: 1, minor, patch: 3 };
        let (goal, before) = path.split_last().unwrap();
        let path = Path { stops: before.iter().copied().map(version).collect(), passed };
        path.of_node(is_control_plane, version(at), version(*goal)).iter().map(|stop| stop.minor).collect()
    }

    #[test]
    fn a_control_plane_takes_each_minor_and_a_worker_as_few_as_the_skew_allows() {
        assert_eq!(stops(&[33, 34], 0, true, 32), [33, 34]);
        assert_eq!(stops(&[32, 33, 34], 0, true, 32), [33, 34]);
        assert_eq!(stops(&[33, 34], 1, true, 33), [34]);
        assert_eq!(stops(&[33, 34, 35], 0, false, 32), [35]);
        assert_eq!(stops(&[33, 34], 0, false, 31), [34]);
        assert_eq!(stops(&[33, 34], 0, false, 30), [33, 34]);
        assert_eq!(stops(&[32, 33, 34], 0, false, 29), [32, 34]);
        assert_eq!(stops(&[33, 34, 35, 36, 37, 38, 39], 0, false, 32), [35, 38, 39]);
    }
}
