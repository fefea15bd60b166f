//! Which node may start next. Pure, so that every rule has a test.

use std::collections::{BTreeSet, HashMap};

use super::{
    GroupLimit, NodePhase, Pace, Target,
    node_cache::{NodeState, NodeStates},
};

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// All of these at once.
    Start(Vec<usize>),
    /// Until a node in flight ends.
    Wait,
    /// Nothing is in flight, and nodes that are down leave no room.
    Blocked(String),
    Finished,
}

/// The nodes that share one limit.
#[derive(Default)]
struct Pool<'a> {
    size: usize,
    busy: usize,
    unavailable: Vec<&'a str>,
}

/// A limit's place among `max_per`, and the label's value. `None` is the limit on all.
type PoolKey<'a> = Option<(usize, Option<&'a String>)>;

/// What the limits leave for the nodes whose turn it is.
struct Room<'a> {
    seen: &'a NodeStates,
    pace: &'a Pace,
    drains: bool,
    /// The first of the lowest rank that is not through yet.
    first: &'a Target,
    pools: HashMap<PoolKey<'a>, Pool<'a>>,
}

impl<'a> Room<'a> {
    fn new(targets: &'a [Target], seen: &'a NodeStates, pace: &'a Pace, drains: bool) -> Option<Self> {
        let due = targets.iter().filter(|target| target.stage == NodePhase::Waiting || target.stage.is_busy());
        let first = due.min_by_key(|target| target.rank())?;
        let mut room = Self { seen, pace, drains, first, pools: HashMap::new() };
        for target in targets.iter().filter(|target| target.control_plane == first.control_plane) {
            let is_unavailable = room.is_unavailable(target);
            for key in room.pools_of(&target.name) {
                let pool = room.pools.entry(key).or_default();
                (pool.size, pool.busy) = (pool.size + 1, pool.busy + usize::from(target.stage.is_busy()));
                pool.unavailable.extend(is_unavailable.then_some(&*target.name));
            }
        }
        // What other jobs have left out counts too: the cluster has one budget.
        let is_rival = |node: &NodeState| drains && node.is_out && node.holds_quorum == first.control_plane;
        let mut rivals: BTreeSet<_> = seen.iter().filter(|(_, node)| is_rival(node)).map(|(name, _)| name).collect();
        for target in targets {
            rivals.remove(&target.name);
        }
        for name in rivals {
            room.pools_of(name).for_each(|key| room.pools.entry(key).or_default().unavailable.push(name));
        }
        Some(room)
    }

    fn is_unavailable(&self, target: &Target) -> bool {
        let node = self.seen.get(&target.name);
        // An absence that someone has declared is planned for, until it is overdue. A quorum needs its member regardless.
        let is_expected =
            |node: &NodeState| !target.control_plane && node.absence.as_ref().is_some_and(|it| !it.is_overdue());
        let is_down = node.is_some_and(|node| {
            node.is_out || ((!node.ready || (node.cordoned && !target.control_plane)) && !is_expected(node))
        });
        target.stage.is_busy() || (self.drains && (is_down || target.stage == NodePhase::Failed))
    }

    fn pools_of(&self, name: &'a str) -> impl Iterator<Item = PoolKey<'a>> + use<'a> {
        let (seen, has_limits) = (self.seen, !self.first.control_plane);
        let value = move |label| seen.get(name).and_then(|node| node.labels.get(label));
        let limits = self.pace.max_per.iter().enumerate().filter(move |_| has_limits);
        limits.map(move |(at, limit)| Some((at, value(&limit.label)))).chain([None])
    }

    fn full_pool(&self, target: &'a Target) -> Option<(&Pool<'a>, Option<&'a GroupLimit>)> {
        self.pools_of(&target.name).find_map(|key| {
            let (pool, limit) = (self.pools.get(&key)?, key.map(|(at, _)| &self.pace.max_per[at]));
            let most = limit.map_or(self.pace.max_unavailable, |limit| limit.most).of(pool.size);
            // Work on a node that is already down takes nothing more away.
            let used = if self.is_unavailable(target) { pool.busy } else { pool.unavailable.len() };
            (used >= if target.control_plane { 1 } else { most }).then_some((pool, limit))
        })
    }

    fn admits(&self, target: &'a Target) -> bool {
        target.stage == NodePhase::Waiting && target.rank() == self.first.rank() && self.full_pool(target).is_none()
    }

    fn take(&mut self, target: &'a Target) {
        let goes_down = !self.is_unavailable(target);
        for key in self.pools_of(&target.name) {
            let pool = self.pools.entry(key).or_default();
            pool.busy += 1;
            pool.unavailable.extend(goes_down.then_some(&*target.name));
        }
    }

    fn obstacle(&self, target: &'a Target) -> Option<String> {
        let (pool, limit) = self.full_pool(target)?;
        let rule = match limit {
            _ if self.first.control_plane => "control planes go one at a time".into(),
            Some(limit) => format!("--max-per is {limit}"),
            None => format!("--max-unavailable is {}", self.pace.max_unavailable),
        };
        let down = pool.unavailable[..pool.unavailable.len().min(8)].join(", ");
        Some(format!("{} cannot start, since {rule} and these are NotReady, cordoned or failed: {down}", target.name))
    }
}

/// `drains` is false for work that takes no node out of service, where one that is down is no reason to wait.
pub fn next(targets: &[Target], seen: &NodeStates, pace: &Pace, drains: bool) -> Next {
    let Some(mut room) = Room::new(targets, seen, pace, drains) else { return Next::Finished };
    let (is_any_busy, mut starts) = (targets.iter().any(|target| target.stage.is_busy()), Vec::new());
    // Drains that were blocked before could use up every window.
    let (again, fresh): (Vec<_>, Vec<_>) = targets.iter().enumerate().partition(|(_, target)| target.was_deferred);
    for (at, target) in fresh.into_iter().chain(again) {
        if room.first.goes_alone() && (is_any_busy || !starts.is_empty()) {
            break;
        }
        if room.admits(target) {
            room.take(target);
            starts.push(at);
        }
    }
    match room.obstacle(room.first) {
        _ if !starts.is_empty() => Next::Start(starts),
        Some(why) if !is_any_busy => Next::Blocked(why),
        _ => Next::Wait,
    }
}

/// Why a node that is in flight and still serves could not be started now.
pub fn obstacle_to(at: usize, mut targets: Vec<Target>, seen: &NodeStates, pace: &Pace) -> Option<String> {
    targets[at].stage = NodePhase::Waiting;
    Room::new(&targets, seen, pace, true)?.obstacle(&targets[at])
}

/// With none in flight: every node that could go next if it went alone, or else what keeps the first from it.
pub fn each_alone(targets: &[Target], seen: &NodeStates, pace: &Pace, drains: bool) -> Result<Vec<usize>, String> {
    let Some(room) = Room::new(targets, seen, pace, drains) else { return Ok(Vec::new()) };
    let admitted: Vec<_> = (0..targets.len()).filter(|at| room.admits(&targets[*at])).collect();
    room.obstacle(room.first).filter(|_| admitted.is_empty()).map_or(Ok(admitted), Err)
}

#[cfg(test)]
mod tests {
    use super::{super::status::fatal_failure, *};

    /// Each word is a node. `c` begins a control plane's name and `k` a canary's; the second letter is its zone.
    /// After it, `*` is in flight, `.` is done, `!` has failed, `-` is NotReady and `#` is cordoned.
    fn cluster(nodes: &str) -> (Vec<Target>, NodeStates) {
        let read = |word: &str| {
            let name = word.trim_end_matches(['*', '.', '!', '-', '#']).to_owned();
            let stages = [('*', NodePhase::Working), ('.', NodePhase::Done), ('!', NodePhase::Failed)];
            let stage =
                stages.into_iter().find(|(mark, _)| word.contains(*mark)).map(|(_, stage)| stage).unwrap_or_default();
            let labels = [("zone".into(), name[1..2].into())].into();
            let seen =
                NodeState { ready: !word.contains('-'), cordoned: word.contains('#'), labels, ..NodeState::default() };
            let (control_plane, canary) = (name.starts_with('c'), name.starts_with('k'));
            (Target { name: name.clone(), control_plane, canary, stage, ..Target::default() }, (name, seen))
        };
        nodes.split(' ').map(read).unzip()
    }

    fn decide(nodes: &str, most: &str, per_zone: Option<&str>, drains: bool) -> String {
        let max_per = per_zone.iter().map(|most| format!("zone={most}").parse().unwrap()).collect();
        let ((targets, seen), pace) =
            (cluster(nodes), Pace { max_unavailable: most.parse().unwrap(), max_per, ..Pace::default() });
        match next(&targets, &seen, &pace, drains) {
            Next::Start(all) => all.iter().map(|at| &*targets[*at].name).collect::<Vec<_>>().join(" "),
            other => format!("{other:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
        }
    }

    #[test]
    fn no_rule_is_broken_and_no_room_is_wasted() {
        for (nodes, most, per_zone, expected) in [
            ("wa ca kb", "3", None, "ca"),
            ("ca* cb wa", "3", None, "Wait"),
            ("ca.- cb wa", "3", None, "Blocked"),
            ("ca.# cb wa", "1", None, "cb"),
            ("ca. ka* kb wa", "3", None, "Wait"),
            ("ka. wa* wb wc", "2", None, "wb"),
            ("wa* wb* wc", "2", None, "Wait"),
            ("wa* wb wc.-", "2", None, "Wait"),
            ("wa! wb", "1", None, "Blocked"),
            ("wa.# wb", "1", None, "Blocked"),
            ("wa wb-", "1", None, "wb"),
            ("wa*# wb# wc#", "1", None, "Wait"),
            ("wa* wb wc wd", "50%", None, "wb"),
            ("wa* wb wc", "50%", None, "Wait"),
            ("wa1* wa2 wb1", "3", Some("1"), "wb1"),
            ("wa1.- wa2 wb1.", "3", Some("1"), "Blocked"),
            ("wa wb wc", "2", None, "wa wb"),
            ("wa- wb wc", "2", None, "wa wb"),
            ("wa wb wc-", "2", None, "wa wc"),
            ("ka kb wc", "3", None, "ka"),
            ("wa1 wa2 wb1 wc1", "2", Some("1"), "wa1 wb1"),
            ("wa. wb!", "1", None, "Finished"),
        ] {
            assert_eq!(decide(nodes, most, per_zone, true), expected, "{nodes} with {most}");
        }
        assert_eq!(decide("wa.- wb! wc", "1", None, false), "wc");
    }

    #[test]
    fn a_node_that_another_job_has_out_counts_though_it_is_not_selected() {
        let (targets, mut seen) = cluster("wa wb");
        seen.insert("other".into(), NodeState { is_out: true, cordoned: true, ..NodeState::default() });
        let with = |most| {
            next(&targets, &seen, &Pace { max_unavailable: super::super::Amount::Count(most), ..Pace::default() }, true)
        };
        assert!(matches!(with(1), Next::Blocked(why) if why.ends_with("other")));
        assert_eq!(with(2), Next::Start(vec![0]));
    }

    #[test]
    fn a_canary_or_a_control_plane_may_never_fail() {
        let stops =
            |nodes, max_failures| fatal_failure(&cluster(nodes).0, &Pace { max_failures, ..Pace::default() }).is_some();
        assert!(stops("wa! wb", 0) && stops("ka! wb", 5) && stops("ca! wb", 5) && stops("wa! wb!", 1));
        assert!(!stops("wa! wb", 1) && !stops("wa. wb*", 0));
    }
}
