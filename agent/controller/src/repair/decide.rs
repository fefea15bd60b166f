//! Which remedy a sick node gets next, if any. Pure, so that every rule has a test.

use jiff::{SignedDuration, Timestamp};
use nodeagent_proto::id;

use crate::{
    nodes::{NodeView, RepairNote},
    resources::{Remedy, Repair},
    view::Health,
};

/// A node that keeps falling ill is left to a person.
const MOST_TRIES: u32 = 5;
/// What a reboot or a rejoin may cure. They do nothing for a full disk or a bad setting.
const CURABLE: [&str; 14] = [
    id::NODE_CONDITION,
    id::RUNTIME_DOWN,
    id::RUNTIME_FROZEN,
    id::KUBELET_CRASHING,
    id::KUBELET_STOPPED,
    id::KUBELET_UNHEALTHY,
    id::KERNEL_TABLE_FULL,
    id::FORWARDING_OFF,
    id::BRIDGE_NETFILTER_OFF,
    id::CNI_NOT_INITIALIZED,
    id::CNI_STALE_CONFIG,
    id::BRIDGE_ADDRESS_STALE,
    id::IPAM_LEASES_LEAKED,
    id::IPTABLES_SPLIT,
];

pub struct Patient<'a> {
    pub node: &'a NodeView,
    pub health: &'a Health,
    /// When that was found.
    pub checked: Timestamp,
    /// Its cordon and marks are those of a reboot that was meant to repair it.
    pub is_held_by_repair: bool,
    /// The last remedy was a Rollout that has ended without touching it.
    pub was_spared: bool,
    /// Its window is open, and no other node of its pool is out.
    pub may_be_drained: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// It is well, is someone else's, or may yet recover.
    Leave,
    /// It stays sick, for this reason.
    GiveUp(&'static str),
    Apply(Remedy),
}

impl Patient<'_> {
    /// The errors that every check has found for this long.
    pub fn lasting(&self, after: SignedDuration) -> impl Iterator<Item = &crate::view::Symptom> {
        self.health.errors().filter(move |symptom| self.checked.duration_since(symptom.since) >= after)
    }

    /// Whoever has cordoned it may be at work on it.
    pub fn is_someone_elses(&self) -> bool {
        self.node.is_taken_out || ((self.node.is_cordoned || self.node.is_marked) && !self.is_held_by_repair)
    }

    /// Every error is one that they may cure, and more than a symptom is known or nothing is unchecked.
    pub fn may_be_restarted(&self) -> bool {
        let is_explained = !self.health.is_partial || self.health.errors().any(|it| it.id != id::NODE_CONDITION);
        !self.node.is_control_plane && is_explained && self.health.errors().all(|it| CURABLE.contains(&&*it.id))
    }
}

pub fn decide(patient: &Patient<'_>, repair: &Repair, now: Timestamp) -> Decision {
    let Patient { node, health, .. } = patient;
    let is_cooling = |note: RepairNote| now < note.at + repair.cool_down.0 || patient.checked <= note.at;
    if patient.lasting(repair.after.0).next().is_none()
        || patient.is_someone_elses()
        || health.is_operating
        || node.repair.is_some_and(is_cooling)
    {
        return Decision::Leave;
    }
    if node.repair.is_some_and(|note| note.tries >= MOST_TRIES) {
        return Decision::GiveUp("it keeps falling ill");
    }
    let tried = node.repair.filter(|note| !note.has_helped).map(|note| note.remedy);
    let next = match tried {
        None if patient.lasting(repair.after.0).any(|symptom| symptom.is_fixable) => {
            return Decision::Apply(Remedy::Fix);
        }
        None | Some(Remedy::Fix) => Remedy::Reboot,
        Some(remedy) if patient.was_spared => remedy,
        Some(Remedy::Reboot) => Remedy::Rejoin,
        Some(Remedy::Rejoin) => return Decision::GiveUp("not even a rejoin has helped"),
    };
    match () {
        () if !patient.may_be_restarted() => Decision::GiveUp("no remedy that is left is known to be safe and to help"),
        () if next > repair.up_to => Decision::GiveUp("repair.upTo allows no more"),
        // One that is NotReady serves nothing, so draining it disrupts nothing.
        () if node.is_ready && !patient.is_held_by_repair && !patient.may_be_drained => Decision::Leave,
        () => Decision::Apply(next),
    }
}

#[cfg(test)]
mod tests {
    use nodeagent_proto::Severity;

    use super::*;
    use crate::view::Symptom;

    /// Words are findings' ids, with `+` if fixable and `?` if new, and circumstances.
    fn decided(words: &str, last: Option<(Remedy, i64, bool)>) -> Decision {
        let (now, has) = (Timestamp::now(), |word| words.split(' ').any(|it| it == word));
        let ago = |minutes| now - SignedDuration::from_mins(minutes);
        let symptom = |word: &str| Symptom {
            id: word.trim_end_matches(['+', '?']).into(),
            severity: Severity::Error,
            is_fixable: word.contains('+'),
            since: ago(if word.contains('?') { 4 } else { 5 }),
        };
        let symptoms = words.split(' ').filter(|word| word.contains('-')).map(symptom).collect();
        let health =
            Health { symptoms, is_partial: has("partial"), is_operating: has("operating"), ..Health::default() };
        let tries = if has("often") { MOST_TRIES } else { 1 };
        let node = NodeView {
            is_ready: !words.contains(id::NODE_CONDITION),
            is_cordoned: has("cordoned") || has("ours"),
            is_marked: has("ours"),
            is_taken_out: has("absent"),
            is_control_plane: has("cp"),
            repair: last.map(|(remedy, minutes, has_helped)| RepairNote {
                version: 1,
                remedy,
                at: ago(minutes),
                tries,
                has_helped,
            }),
            ..NodeView::default()
        };
        let patient = Patient {
            node: &node,
            health: &health,
            checked: now,
            is_held_by_repair: has("ours"),
            was_spared: has("spared"),
            may_be_drained: !has("closed"),
        };
        decide(
            &patient,
            &Repair { up_to: if has("timid") { Remedy::Fix } else { Remedy::Rejoin }, ..Repair::default() },
            now,
        )
    }

    #[test]
    fn it_climbs_from_the_safe_fix_with_a_cool_down_and_starts_afresh_after_a_cure() {
        use Remedy::{Fix, Reboot, Rejoin};
        for (words, last, expected) in [
            ("runtime-down+", None, Fix),
            ("runtime-down+ cp closed timid", None, Fix),
            ("runtime-down+", Some((Fix, 30, false)), Reboot),
            ("node-condition closed", None, Reboot),
            ("kubelet-crashing ours", Some((Reboot, 30, false)), Rejoin),
            ("kubelet-crashing spared", Some((Reboot, 30, false)), Reboot),
            ("runtime-down+", Some((Reboot, 30, true)), Fix),
        ] {
            assert_eq!(decided(words, last), Decision::Apply(expected), "{words}");
        }
        assert_eq!(decided("runtime-down+", Some((Fix, 29, false))), Decision::Leave);
    }

    #[test]
    fn it_leaves_what_is_new_someone_elses_or_unclear() {
        for words in [
            "well",
            "runtime-down+?",
            "runtime-down+ cordoned",
            "runtime-down+ ours absent",
            "runtime-down+ operating",
            "runtime-down closed",
        ] {
            assert_eq!(decided(words, None), Decision::Leave, "{words}");
        }
        let fixed = Some((Remedy::Fix, 60, false));
        for words in [
            "runtime-down cp",
            "node-condition apiserver-unreachable",
            "node-condition partial",
            "disk-low",
            "runtime-down timid",
            "runtime-down often",
        ] {
            assert!(matches!(decided(words, fixed), Decision::GiveUp(_)), "{words}");
        }
    }
}
