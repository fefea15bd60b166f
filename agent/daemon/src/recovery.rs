//! Whether interrupted work may carry on with nobody watching. A node repaired by hand must never be wiped.

use std::{path::PathBuf, time::Duration};

use jiff::{SignedDuration, Timestamp};
use nodeagent_engine::Entry;
use nodeagent_host::{Host, Paths, boot, files, kubelet::Credentials};
use nodeagent_proto::{Code, Effect, Problem, Progress};

use crate::state::StateDir;

const STALE_AFTER: SignedDuration = SignedDuration::from_hours(1);
/// It takes seconds in a worker's join, and nobody repairs a node by hand within this time.
const KUBELET_STARTS_WITHIN: Duration = Duration::from_secs(60);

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

/// kubeadm deletes our token from the disk before it ends, and a power cut can lose its receipt. So each join leaves a
/// note just before kubeadm starts, and a file that anyone else's join would have written again is dated against it.
fn is_dated_by_our_join(paths: &Paths, state: &StateDir) -> bool {
    let written = |file: PathBuf| file.metadata().and_then(|file| file.modified()).ok();
    let gap = |earlier, later| written(later)?.duration_since(written(earlier)?).ok();
    gap(state.join_note(), paths.kubeconfig()).is_some_and(|gap| gap <= KUBELET_STARTS_WITHIN)
        // A control plane first pulls images, for minutes. We place its CA, which a reset deletes.
        || gap(paths.cluster_ca(), state.control_plane_join_note()).is_some()
}

/// Our own steps change the kubelet's key too: a reset removes it, a join makes one, a rollback brings one back.
fn is_same_node(host: &Host, state: &StateDir, recorded: &str) -> bool {
    let (machine, recorded_key) = recorded.split_once(' ').unwrap_or((recorded, ""));
    let (key, token) = (kubelet_key(&host.paths), text(&state.token()));
    let restored = state.latest_restore_point().ok().flatten().map(|point| kubelet_key(&point.files()));
    let joined_by_us = state.join_receipt().exists()
        || is_dated_by_our_join(&host.paths, state)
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
