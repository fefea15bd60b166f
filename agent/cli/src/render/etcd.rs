//! etcd's members, and what a backup and a restore have done.

use nodeagent_fleet::control_planes::{BackedUp, Restored};
use nodeagent_proto::{Etcd, EtcdMember};

use super::{bytes, table};

pub fn status(etcd: &Etcd) -> String {
    let row = |member: &EtcdMember| {
        let role = if member.is_leader {
            "leader"
        } else if member.is_learner {
            "learner"
        } else {
            "follower"
        };
        let unused = member.bytes.saturating_sub(member.bytes_in_use).saturating_mul(100).checked_div(member.bytes);
        let sizes = unused.map_or(["-".into(), "-".into()], |unused| [bytes(member.bytes), format!("{unused}%")]);
        let (version, state) =
            (member.version.clone().unwrap_or("-".into()), member.problem.clone().unwrap_or("healthy".into()));
        [member.name.clone(), member.id.clone(), role.into(), version].into_iter().chain(sizes).chain([state]).collect()
    };
    let header = ["MEMBER", "ID", "ROLE", "VERSION", "SIZE", "UNUSED", "STATE"];
    let members = etcd.problem.clone().unwrap_or_else(|| table(&header, etcd.members.iter().map(row)));
    let alarms = match (etcd.alarms.join(", "), etcd.members.is_empty()) {
        (_, true) => "unknown".into(),
        (alarms, _) if alarms.is_empty() => "none".into(),
        (alarms, _) => alarms,
    };
    let (quorum, quota) =
        (if etcd.has_quorum() { "yes" } else { "LOST" }, etcd.quota_bytes.map_or("unknown".into(), bytes));
    format!("{members}\n\nQuorum: {quorum}. Alarms: {alarms}. Quota: {quota}.")
}

pub fn backup(BackedUp { place, node, snapshot, was_opened, pruned, .. }: &BackedUp) -> String {
    let checks = if *was_opened { "verified there, and opened here" } else { "verified there" };
    let size = bytes(snapshot.bytes);
    let first = format!(
        "Backup: {place}\n  {} keys at revision {}, {size}, from {node}; {checks}",
        snapshot.keys, snapshot.revision
    );
    pruned.iter().fold(first, |text, old| format!("{text}\nPruned {old}"))
}

pub fn restored(Restored { kept, version, .. }: &Restored) -> String {
    let places: String = kept.iter().map(|(node, dir)| format!("\n  {node}: {dir}")).collect();
    let workers = version.map(|version| {
        format!("\nThe control planes are at {version} again. Take back newer workers with `nodeagent rollback`.")
    });
    format!(
        "Restored, and serving. The replaced data stays in:{places}{}\n`nodeagent doctor --all` shows nodes that have joined or left since the snapshot.",
        workers.unwrap_or_default()
    )
}
