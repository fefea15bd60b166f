//! Where each node's time went in a rollout, as bars.

use std::collections::BTreeMap;

use nodeagent_fleet::{job::Activity, rollout::Target};

use super::table;

const WIDTH: u64 = 48;

fn look(activity: Activity) -> (char, &'static str) {
    match activity {
        Activity::Prepare => ('.', "prepare"),
        Activity::Drain => ('d', "drain"),
        Activity::Change => ('#', "change"),
        Activity::Restart => ('r', "restart"),
        Activity::Verify => ('v', "verify"),
        Activity::Undo => ('u', "undo"),
        Activity::Gate => ('g', "gate"),
    }
}

/// The longest turn fills the width. `None` until some turn has ended.
pub fn bars(targets: &[Target]) -> Option<String> {
    let whole = |target: &Target| target.spent.iter().map(|(_, millis)| millis).sum::<u64>();
    let longest = targets.iter().map(whole).max().filter(|longest| *longest > 0)?;
    let mut totals = BTreeMap::new();
    let mut row = |target: &Target| {
        let (mut bar, mut passed) = (String::new(), 0);
        for (activity, millis) in &target.spent {
            passed += millis;
            *totals.entry(*activity).or_insert(0) += millis;
            let end = (passed * WIDTH + longest / 2) / longest;
            bar.extend((bar.len() as u64..end).map(|_| look(*activity).0));
        }
        vec![target.name.clone(), format!("{:.1} s", passed as f64 / 1000.0), bar]
    };
    let rows: Vec<_> = targets.iter().filter(|target| !target.spent.is_empty()).map(&mut row).collect();
    let total = |(activity, millis): (&Activity, &u64)| {
        format!("{} {} {:.1} s", look(*activity).0, look(*activity).1, *millis as f64 / 1000.0)
    };
    Some(format!("{}\nIn all: {}", table(&[], rows), totals.iter().map(total).collect::<Vec<_>>().join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_is_drawn_to_one_scale() {
        let target = |name: &str, spent| Target { name: name.into(), spent, ..Target::default() };
        let all = [
            target("w1", vec![(Activity::Drain, 12_000), (Activity::Verify, 36_000)]),
            target("w2", vec![(Activity::Drain, 2000)]),
            target("w3", vec![]),
        ];
        let first = format!("w1  48.0 s  {}{}", "d".repeat(12), "v".repeat(36));
        assert_eq!(bars(&all).unwrap(), format!("{first}\nw2  2.0 s   dd\nIn all: d drain 14.0 s, v verify 36.0 s"));
        assert_eq!(bars(&all[2..]), None);
    }
}
