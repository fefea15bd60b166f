//! How fast a rollout may go, and when it stops.

use std::{fmt, str::FromStr};

use nodeagent_proto::{Problem, Result, check_node_name};
use serde::{Deserialize, Serialize};

use super::{Calendar, Freeze, Window};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Count(usize),
    Percent(usize),
}

impl Amount {
    /// A share is rounded down, but never to none.
    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (total * percent / 100).max(1),
        }
    }
}

impl FromStr for Amount {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let amount = match text.trim().strip_suffix('%') {
            Some(number) => number.trim().parse().ok().filter(|percent| (1..=100).contains(percent)).map(Self::Percent),
            None => text.trim().parse().ok().filter(|count| *count > 0).map(Self::Count),
        };
        amount.ok_or_else(|| {
            Problem::invalid(format!("{text:?} is neither a count from 1 nor 1% to 100%"), "give it as 3 or 10%")
        })
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// The workers that go first, one at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Canary {
    First(Amount),
    Named(Vec<String>),
}

impl FromStr for Canary {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        if text.chars().all(|c| c.is_ascii_digit() || " %".contains(c)) {
            return text.parse().map(Self::First);
        }
        let names = text.split(',').map(|name| name.trim().trim_start_matches("node/").to_lowercase());
        names.map(|name| check_node_name(&name).map(|()| name)).collect::<Result<_>>().map(Self::Named)
    }
}

impl fmt::Display for Canary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::First(amount) => amount.fmt(f),
            // The prefix keeps a name of digits from reading as a count.
            Self::Named(names) => write!(f, "node/{}", names.join(",")),
        }
    }
}

/// A limit for each value of a label, such as each zone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupLimit {
    pub label: String,
    pub most: Amount,
}

impl FromStr for GroupLimit {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let (label, most) = text.split_once('=').filter(|(label, _)| !label.trim().is_empty()).ok_or_else(|| {
            Problem::invalid(
                format!("{text:?} is not LABEL=COUNT, such as topology.kubernetes.io/zone=1"),
                "give it so",
            )
        })?;
        Ok(Self { label: label.trim().into(), most: most.parse()? })
    }
}

impl fmt::Display for GroupLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.label, self.most)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pace {
    /// Of the selected workers.
    pub max_unavailable: Amount,
    pub max_per: Vec<GroupLimit>,
    /// How many workers may fail before it stops.
    pub max_failures: usize,
    pub canary: Option<Canary>,
    /// How long each canary serves before the gate is asked again.
    pub canary_seconds: u64,
    /// With none, nodes start at any time.
    pub windows: Vec<Window>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub freezes: Vec<Freeze>,
    /// How long the gate has to pass.
    pub gate_seconds: u64,
    /// By default none, unless the cluster has a Service of type LoadBalancer.
    pub balancer_seconds: Option<u64>,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            max_unavailable: Amount::Count(1),
            max_per: Vec::new(),
            max_failures: 0,
            canary: None,
            canary_seconds: 0,
            windows: Vec::new(),
            freezes: Vec::new(),
            gate_seconds: 300,
            balancer_seconds: None,
        }
    }
}

impl Pace {
    pub fn calendar(&self) -> Calendar<'_> {
        Calendar { windows: &self.windows, freezes: &self.freezes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_rounds_down_but_always_allows_one() {
        let of = |text: &str, total| text.parse::<Amount>().map(|amount| amount.of(total)).ok();
        assert_eq!([of("25%", 11), of(" 10 %", 3), of("100%", 7), of("4", 2)], [2, 1, 7, 4].map(Some));
        assert!(["0", "0%", "101%", "-1", "1.5", "", "many"].iter().all(|text| of(text, 9).is_none()));
    }

    #[test]
    fn a_canary_is_a_count_or_names_and_survives_storage() {
        let named = |names: &[&str]| Canary::Named(names.iter().map(ToString::to_string).collect());
        for (text, canary) in
            [("2", Canary::First(Amount::Count(2))), ("W1, w2", named(&["w1", "w2"])), ("node/7", named(&["7"]))]
        {
            assert_eq!((text.parse(), canary.to_string().parse()), (Ok(canary.clone()), Ok(canary)));
        }
    }
}
