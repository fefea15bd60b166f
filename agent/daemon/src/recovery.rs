//! Whether interrupted work may carry on with nobody watching. A node repaired by hand must never be wiped.

use jiff::{SignedDuration, Timestamp};
use nodeagent_engine::Entry;
use nodeagent_host::{Host, Paths, boot, files, kubelet::Credentials};
use nodeagent_proto::{Code, Effect, Problem, Progress};

use crate::state::StateDir;

const STALE_AFTER: SignedDuration = SignedDuration::from_hours(1);

fn text(path: &std::path::Path) -> String {
    files::read_text(path).ok().flatten().unwrap_or_default().trim().to_owned()
}

/// Empty on a machine that is in no cluster.
fn kubelet_key(paths: &Paths) -> String {
    let facts = Credentials::read(paths).ok().flatten().and_then(|credentials| credentials.facts().ok());
    facts.map(|facts| facts.key_hash).unwrap_or_default()
}

/// The machine's id and its kubelet's public key.
pub fn identity(paths: &Paths) -> String {
    format!("{} {}", boot::machine_id(paths), kubelet_key(paths))
}

/// Our own steps change the kubelet's key too: a reset removes it, a join makes one, a rollback brings one back.
fn is_same_node(host: &Host, state: &StateDir, recorded: &str) -> bool {
    let (machine, recorded_key) = recorded.split_once(' ').unwrap_or((recorded, ""));
    let (key, token) = (kubelet_key(&host.paths), text(&state.token()));
    let restored = state.latest_restore_point().ok().flatten().map(|point| kubelet_key(&point.files()));
    let joined_by_us = state.join_receipt().exists()
        || (!token.is_empty() && text(&host.paths.bootstrap_kubeconfig()).contains(&token));
    // A receipt vouches only for the key that it was given for, once that is written in it.
    let vouched = text(&state.join_receipt());
    let key_is_ours = key.is_empty()
        || key == recorded_key
        || Some(&key) == restored.as_ref()
        || (joined_by_us && (vouched.is_empty() || vouched.ends_with(&key)));
    machine == boot::machine_id(&host.paths) && key_is_ours
}

pub fn reason_to_park(host: &Host, state: &StateDir, entry: &Entry, progress: &Progress) -> Option<Problem> {
    let mut remaining = entry.plan.steps.iter().chain(&entry.plan.undo).filter(|step| !progress.is_finished(&step.id));
    let all_done = entry.plan.steps.iter().all(|step| progress.is_finished(&step.id));
    let destructive = remaining.find(|step| step.effect == Effect::Destroys).filter(|_| !all_done)?;
    let stopped = progress.updated.unwrap_or(entry.created);
    let why = if Timestamp::now().duration_since(stopped).abs() > STALE_AFTER {
        format!("it was interrupted over an hour ago, at {stopped:.0}")
    } else if !is_same_node(host, state, &entry.identity) {
        "the node's identity has changed since it began, as after a repair by hand".to_owned()
    } else {
        return None;
    };
    Some(Problem::new(Code::Parked, format!("{why}, and step {} could destroy later work", destructive.id)))
}
