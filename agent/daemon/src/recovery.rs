//! Whether interrupted work may carry on with nobody watching. A node repaired by hand must never be wiped.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use jiff::{SignedDuration, Timestamp};
use nodeagent_engine::{Action, Entry};
use nodeagent_host::{Host, Paths, boot, files, kubelet::Credentials, owned};
use nodeagent_proto::{Code, Effect, Plan, Problem, Progress, State};

use crate::{
    state::StateDir,
    steps::{join::Join, join_control_plane::JoinControlPlane, reset::Reset},
};

const STALE_AFTER: SignedDuration = SignedDuration::from_hours(1);
/// What follows our join within this time, such as a kubelet's start or a DaemonSet's pod, is no repair by hand.
const TOO_SOON_FOR_A_PERSON: Duration = Duration::from_secs(60);
const PULSE: Duration = Duration::from_secs(10);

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

fn written(path: PathBuf) -> Option<SystemTime> {
    path.metadata().and_then(|found| found.modified()).ok()
}

/// kubeadm deletes our token from the disk before it ends, and a power cut can lose its receipt. So each join leaves a
/// note just before kubeadm starts, and a file that anyone else's join would have written again is dated against it.
fn is_dated_by_our_join(paths: &Paths, state: &StateDir) -> bool {
    let as_a_worker = written(state.join_note()).zip(written(paths.kubeconfig())).is_some_and(|(begun, started)| {
        let ended = written(state.join_receipt()).unwrap_or(begun);
        (begun..=ended.max(begun + TOO_SOON_FOR_A_PERSON)).contains(&started)
    });
    // A control plane first pulls images, for minutes. We place its CA just before, and a reset deletes that.
    let placed = written(paths.cluster_ca()).zip(written(state.control_plane_join_note()));
    as_a_worker || placed.is_some_and(|(ca, begun)| (ca..=ca + TOO_SOON_FOR_A_PERSON).contains(&begun))
}

/// Our own steps change the kubelet's key too: a reset removes it, a join makes one, a rollback brings one back.
fn is_same_node(host: &Host, state: &StateDir, recorded: &str, progress: &Progress) -> bool {
    let (machine, recorded_key) = recorded.split_once(' ').unwrap_or((recorded, ""));
    let (key, token) = (kubelet_key(&host.paths), text(&state.token()));
    let restored = state.latest_restore_point().ok().flatten().map(|point| kubelet_key(&point.files()));
    let old_key_is_gone = progress.is_finished(Reset::NAME) && progress.state != State::RollingBack;
    let is_old = !old_key_is_gone && (key == recorded_key || Some(&key) == restored.as_ref());
    // A receipt vouches only for the key that it was given for, once that is written in it.
    let is_new = match &*text(&state.join_receipt()) {
        "" if !token.is_empty() && text(&host.paths.bootstrap_kubeconfig()).contains(&token) => true,
        "" => is_dated_by_our_join(&host.paths, state),
        vouched => vouched.ends_with(&key),
    };
    machine == boot::machine_id(&host.paths) && (key.is_empty() || is_old || is_new)
}

/// A reset and a second try of a join end pods with no drain.
fn ends_pods(plan: &Plan) -> bool {
    [Reset::NAME, Join::NAME, JoinControlPlane::NAME].iter().any(|step| plan.step(step).is_some())
}

/// Never ends. A step can change pods' directories for minutes with no word in the journal, so this dates its stop.
pub async fn keep_pulse<T>(state: &StateDir, plan: &Plan) -> T {
    while ends_pods(plan) {
        tokio::time::sleep(PULSE).await;
        // With no pulse the operation only parks sooner.
        let _ = files::write(&state.pulse(), "", 0o600);
    }
    std::future::pending().await
}

/// The disk is asked, since at boot nothing else answers yet.
fn is_back_at_work(paths: &Paths, state: &StateDir, plan: &Plan, stopped: Timestamp) -> bool {
    let since = written(state.pulse()).unwrap_or(stopped.into()).max(stopped.into()) + TOO_SOON_FOR_A_PERSON;
    let roots = owned::kubelet_directories(paths).unwrap_or_default();
    let mut pods = roots.iter().flat_map(|root| files::list(&root.join("pods")).unwrap_or_default());
    ends_pods(plan) && pods.any(|pod| written(pod) > Some(since))
}

pub fn reason_to_park(host: &Host, state: &StateDir, entry: &Entry, progress: &Progress) -> Option<Problem> {
    let Entry { plan, identity, .. } = entry;
    let onward = plan.steps.iter().filter(|_| progress.state != State::RollingBack);
    let mut remaining = onward.chain(&plan.undo).filter(|step| !progress.is_finished(&step.id));
    let all_done = plan.steps.iter().all(|step| progress.is_finished(&step.id));
    let destructive = remaining.find(|step| step.effect == Effect::Destroys).filter(|_| !all_done)?;
    let stopped = progress.updated.unwrap_or(entry.created);
    let why = if Timestamp::now().duration_since(stopped).abs() > STALE_AFTER {
        format!("it was interrupted over an hour ago, at {stopped:.0}")
    } else if !is_same_node(host, state, identity, progress) {
        "the node's identity has changed since it began, as after a repair by hand".to_owned()
    } else if is_back_at_work(&host.paths, state, plan, stopped) {
        format!("new pods have come to the node since it was interrupted, at {stopped:.0}")
    } else {
        return None;
    };
    Some(Problem::new(Code::Parked, format!("{why}, and step {} could destroy later work", destructive.id)))
}
