//! Seeing and steering rollouts from any operator's machine. A driver reads the header before each start.

use std::time::Duration;

use nodeagent_proto::{Code, Problem, Result};

use super::{
    status::{NodePhase, Phase, Rollout, RolloutMeta},
    store,
};
use crate::{
    Cluster,
    cluster::{lease, marks, nodes::Node},
    for_each, job,
};

/// Held by the controller's leader.
pub const CONTROLLER_LEASE: &str = "controller";
pub(super) const GATE: &str = "[gate] Wait for its workloads and the checks";
/// A driver renews its Lease every two of these.
const POLL: Duration = Duration::from_secs(1);
const POLLS_WITHOUT_DRIVER: u32 = 15;

/// False if the kubeconfig is one that may only find nodes.
pub async fn is_within_reach(cluster: &Cluster) -> bool {
    !store::ids(cluster).await.is_err_and(|problem| problem.code == Code::Forbidden)
}

/// The controller holds a rollout's Lease only while it has nodes to start.
pub(super) async fn is_looked_after(cluster: &Cluster, header: &RolloutMeta) -> Result<bool> {
    Ok(header.is_unattended() && lease::is_held(cluster, CONTROLLER_LEASE).await?)
}

/// Newest first.
pub async fn headers(cluster: &Cluster) -> Result<Vec<RolloutMeta>> {
    store::headers(cluster, &store::ids(cluster).await?).await
}

/// With no look at its driver.
pub async fn stored(cluster: &Cluster, id: &str) -> Result<Option<Rollout>> {
    match store::header(cluster, id).await? {
        Some(header) => store::with_targets(cluster, header).await.map(Some),
        None => Ok(None),
    }
}

/// What is stored says nothing of a driver that has died, or of the nodes that it has left cordoned.
async fn as_it_stands(cluster: &Cluster, mut rollout: Rollout) -> Result<Rollout> {
    let header = &rollout.header;
    let may_be_driven = header.phase.is_active() || rollout.count(NodePhase::is_busy) > 0;
    let is_driven = may_be_driven && lease::is_held(cluster, &header.lease()).await?;
    if !is_driven && header.phase == Phase::Running && !is_looked_after(cluster, header).await? {
        // It may have ended, and let go of its Lease, since it was read.
        rollout = load(cluster, Some(&header.id)).await?;
        if rollout.header.phase == Phase::Running {
            rollout.header.phase = Phase::Interrupted;
        }
    }
    let suspects: Vec<_> = (0..rollout.targets.len())
        .filter(|at| {
            rollout.targets[*at].stage == NodePhase::Failed || (rollout.targets[*at].stage.is_busy() && !is_driven)
        })
        .collect();
    let look = async |at: &usize| cluster.get::<Node>(&cluster.all(), &rollout.targets[*at].name).await;
    for (at, node) in suspects.iter().zip(for_each(&suspects, 8, look).await) {
        rollout.targets[*at].left_cordoned = node?.as_ref().is_some_and(marks::is_out);
    }
    Ok(rollout)
}

/// Newest first.
pub async fn list(cluster: &Cluster) -> Result<Vec<Rollout>> {
    let mut all = Vec::new();
    for header in headers(cluster).await? {
        all.push(as_it_stands(cluster, store::with_targets(cluster, header).await?).await?);
    }
    Ok(all)
}

/// As it is stored. By default the latest.
pub(super) async fn load(cluster: &Cluster, id: Option<&str>) -> Result<Rollout> {
    let header = match id.map(str::trim) {
        None => store::latest(cluster).await?,
        Some(id) if store::ids(cluster).await?.iter().any(|known| known == id) => store::header(cluster, id).await?,
        Some(_) => None,
    };
    let header = header.ok_or_else(|| match id {
        Some(id) => Problem::new(Code::NotFound, format!("the cluster has no rollout {id:?}"))
            .remedy("see `nodeagent rollouts list`"),
        None => Problem::new(Code::NotFound, "the cluster has had no rollout")
            .remedy("`nodeagent upgrade --all` or `nodeagent reboot` begins one"),
    })?;
    store::with_targets(cluster, header).await
}

async fn with_steps(cluster: &Cluster, mut rollout: Rollout) -> Result<Rollout> {
    for target in rollout.targets.iter_mut().filter(|target| target.stage.is_busy()) {
        target.step = job::load(cluster, &target.name).await?.and_then(|(record, _)| {
            let progress = record.progress();
            Some(if progress.state.is_final() { GATE.into() } else { record.plan.label(&progress.steps.last()?.id) })
        });
    }
    Ok(rollout)
}

/// By default the latest. Each node in flight has its step. If its driver has died, finding that out takes some seconds.
pub async fn find(cluster: &Cluster, id: Option<&str>) -> Result<Rollout> {
    with_steps(cluster, as_it_stands(cluster, load(cluster, id).await?).await?).await
}

/// Who is driving it now.
pub async fn driver(cluster: &Cluster, header: &RolloutMeta) -> Result<Option<String>> {
    Ok(lease::live_holder(cluster, &header.lease()).await?.map(|seen| seen.holder))
}

async fn steer(cluster: &Cluster, id: &str, by: &str, to: Phase, from: &[Phase]) -> Result<RolloutMeta> {
    let change = |header: &mut RolloutMeta| {
        // The controller would take a stopped one up again.
        let is_resting = header.is_unattended() && header.phase == Phase::Stopped;
        if header.phase != to && !from.contains(&header.phase) && !is_resting {
            let why = format!("the state of rollout {id} is {}", header.phase);
            return Err(Problem::blocked(why, "see `nodeagent rollouts list`, and name the one that you mean"));
        }
        header.is_retry_due |= is_resting && to == Phase::Running;
        (header.phase, header.steered_by) = (to, Some(by.into()));
        Ok(())
    };
    store::edit_header(cluster, id, change).await
}

pub async fn pause(cluster: &Cluster, id: &str, by: &str) -> Result<RolloutMeta> {
    steer(cluster, id, by, Phase::Paused, &[Phase::Running]).await
}

/// For a rollout whose driver is still there. One that has stopped under the controller has its failures tried again.
pub async fn unpause(cluster: &Cluster, id: &str, by: &str) -> Result<RolloutMeta> {
    steer(cluster, id, by, Phase::Running, &[Phase::Paused]).await
}

pub async fn abort(cluster: &Cluster, id: &str, by: &str) -> Result<RolloutMeta> {
    steer(cluster, id, by, Phase::Aborted, &[Phase::Running, Phase::Paused, Phase::Stopped]).await
}

/// Shows the rollout every second until it ends or stops, through outages of the apiserver.
pub async fn watch(
    cluster: &Cluster,
    id: &str,
    mut show: impl FnMut(&Rollout),
    waiting: impl Fn(&str) + Send + Sync + 'static,
) -> Result<Rollout> {
    let (cluster, mut last_renewal, mut quiet) = (&cluster.patient(waiting), None, 0);
    let name = load(cluster, Some(id)).await?.header.lease();
    loop {
        // Read first, so that the rollout has all that a driver wrote before it let go.
        let renewal = lease::look_at(cluster, &name).await?;
        quiet = if renewal == last_renewal { quiet + 1 } else { 0 };
        let rollout = with_steps(cluster, load(cluster, Some(id)).await?).await?;
        show(&rollout);
        let is_driven = quiet < POLLS_WITHOUT_DRIVER && renewal.is_some();
        // After an abort, the driver may still be putting prepared nodes back.
        let is_winding_down = rollout.header.phase == Phase::Aborted && is_driven;
        if !rollout.header.phase.is_active() && rollout.count(NodePhase::is_busy) == 0 && !is_winding_down {
            return Ok(rollout);
        }
        if quiet >= POLLS_WITHOUT_DRIVER && !is_looked_after(cluster, &rollout.header).await? {
            let command = if rollout.header.phase == Phase::Aborted { "abort" } else { "resume" };
            let problem = Problem::failed(format!("rollout {id} is unfinished, and has no driver"));
            return Err(problem.remedy(format!("take it over with `nodeagent rollouts {command} {id}`")));
        }
        last_renewal = renewal;
        tokio::time::sleep(POLL).await;
    }
}
