//! Freezes: times in which no node starts, whatever the windows say.

use std::{fmt, str::FromStr};

use jiff::Timestamp;
use nodeagent_proto::{Problem, Result};
use serde::{Deserialize, Serialize};

use super::window::{self, Window};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Freeze {
    pub from: Timestamp,
    pub until: Timestamp,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

/// `FROM/UNTIL [REASON]`.
impl FromStr for Freeze {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| {
            let remedy = "give it as \"2026-12-20T00:00Z/2027-01-04T00:00+01:00 holidays\"";
            Problem::invalid(format!("the freeze {text:?} {why}"), remedy)
        };
        let (times, reason) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
        let times = times.split_once('/').and_then(|(from, until)| from.parse().ok().zip(until.parse().ok()));
        let (from, until) = times.ok_or_else(|| refuse("is not FROM/UNTIL, each a time with its offset"))?;
        (from < until)
            .then(|| Self { from, until, reason: reason.trim().into() })
            .ok_or_else(|| refuse("ends before it begins"))
    }
}

impl fmt::Display for Freeze {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a freeze lasts until {}", self.until.strftime("%a %Y-%m-%d %H:%M UTC"))?;
        if self.reason.is_empty() { Ok(()) } else { write!(f, " ({})", self.reason) }
    }
}

/// When nodes may start.
#[derive(Clone, Copy)]
pub struct Calendar<'a> {
    /// With none, at any time.
    pub windows: &'a [Window],
    pub freezes: &'a [Freeze],
}

impl<'a> Calendar<'a> {
    pub fn freeze_at(self, at: Timestamp) -> Option<&'a Freeze> {
        self.freezes.iter().filter(|freeze| (freeze.from..freeze.until).contains(&at)).max_by_key(|freeze| freeze.until)
    }

    /// Why no node may start at this time, if that is so.
    pub fn closed(self, at: Timestamp) -> Option<String> {
        self.freeze_at(at).map(ToString::to_string).or_else(|| window::closed(self.windows, at))
    }

    /// The first moment from then on at which a node may start.
    pub fn opens(self, mut at: Timestamp) -> Option<Timestamp> {
        // Each round passes one freeze or more.
        for _ in 0..=self.freezes.len() {
            at = window::opens(self.windows, at)?;
            match self.freeze_at(at) {
                Some(freeze) => at = freeze.until,
                None => return Some(at),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_start_at_the_first_window_that_no_freeze_covers() {
        let freezes =
            [" 2026-12-20T00:00Z/2027-01-02T23:30+01:00  the holidays", "2027-01-02T22:00Z/2027-01-03T01:00Z"];
        let (freezes, windows) = (freezes.map(|text| text.parse().unwrap()), ["Sat 22:00-06:00 UTC".parse().unwrap()]);
        let (calendar, at) = (Calendar { windows: &windows, freezes: &freezes }, |text: &str| text.parse().unwrap());
        assert_eq!(calendar.closed(at("2026-12-19T23:59:59Z")), None);
        let why = calendar.closed(at("2026-12-20T00:00Z")).unwrap();
        assert_eq!(why, "a freeze lasts until Sat 2027-01-02 22:30 UTC (the holidays)");
        assert_eq!(calendar.opens(at("2026-12-20T00:00Z")), Some(at("2027-01-03T01:00Z")));
        assert_eq!(calendar.opens(at("2027-01-03T06:00Z")), Some(at("2027-01-09T22:00Z")));
        for text in ["", "2026-12-20/2027-01-04", "2027-01-04T00:00Z/2026-12-20T00:00Z", "2026-12-20T00:00Z"] {
            assert!(text.parse::<Freeze>().is_err(), "{text}");
        }
    }
}
