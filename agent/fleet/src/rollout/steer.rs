//! Seeing and steering rollouts from any operator's machine. A driver reads the header before each start.

use std::time::Duration;

use nodeagent_proto::{Code, Problem, Result};

use super::{Header, LEASE, Phase, Rollout, store, turn::GATE};
use crate::{Cluster, lease, upgrade::Record};

/// A driver renews its Lease every two of these.
const POLL: Duration = Duration::from_secs(1);
const POLLS_WITHOUT_DRIVER: u32 = 15;

/// False if the kubeconfig is one that may only find nodes.
pub async fn is_within_reach(cluster: &Cluster) -> bool {
    !store::ids(cluster).await.is_err_and(|problem| problem.code == Code::Forbidden)
}

/// For a job of its own, which would take a node out past the limits of a rollout that has it too.
pub async fn check_is_left_alone(cluster: &Cluster, node: &str) -> Result<()> {
    let Some(header) = store::latest(cluster).await?.filter(|header| header.phase.is_active()) else { return Ok(()) };
    let Rollout { header, targets } = store::with_targets(cluster, header).await?;
    if !targets.iter().any(|target| target.name == node) {
        return Ok(());
    }
    let detail = format!("it is in rollout {} ({}), which is {}", header.id, header.title(), header.phase);
    Err(Problem::new(Code::Busy, detail).remedy("wait for that, or end it with `nodeagent rollouts abort`"))
}

/// Newest first.
pub async fn list(cluster: &Cluster) -> Result<Vec<Rollout>> {
    let mut all = Vec::new();
    for id in store::ids(cluster).await?.iter().rev() {
        if let Some(header) = store::header(cluster, id).await? {
            all.push(store::with_targets(cluster, header).await?);
        }
    }
    Ok(all)
}

/// By default the latest. Each node in flight has its step.
pub async fn find(cluster: &Cluster, id: Option<&str>) -> Result<Rollout> {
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
    let mut rollout = store::with_targets(cluster, header).await?;
    for target in rollout.targets.iter_mut().filter(|target| target.stage.is_busy()) {
        target.step = Record::load(cluster, &target.name).await?.and_then(|(record, _)| {
            let progress = record.progress();
            Some(if progress.state.is_final() { GATE.into() } else { record.plan.label(&progress.steps.last()?.id) })
        });
    }
    Ok(rollout)
}

/// Who is driving now. Finding out that a driver has died takes ten seconds.
pub async fn driver(cluster: &Cluster) -> Result<Option<String>> {
    lease::live_holder(cluster, LEASE).await
}

async fn steer(cluster: &Cluster, id: &str, by: &str, to: Phase, from: &[Phase]) -> Result<Header> {
    let change = |header: &mut Header| {
        if header.phase != to && !from.contains(&header.phase) {
            let why = format!("the state of rollout {id} is {}", header.phase);
            return Err(Problem::blocked(why, "see `nodeagent rollouts show`"));
        }
        (header.phase, header.steered_by) = (to, Some(by.into()));
        Ok(())
    };
    store::edit_header(cluster, id, change).await
}

pub async fn pause(cluster: &Cluster, id: &str, by: &str) -> Result<Header> {
    steer(cluster, id, by, Phase::Paused, &[Phase::Running]).await
}

/// For a rollout whose driver is still there.
pub async fn unpause(cluster: &Cluster, id: &str, by: &str) -> Result<Header> {
    steer(cluster, id, by, Phase::Running, &[Phase::Paused]).await
}

pub async fn abort(cluster: &Cluster, id: &str, by: &str) -> Result<Header> {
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
    loop {
        // Read first, so that the rollout has all that a driver wrote before it let go.
        let renewal = lease::look_at(cluster, LEASE).await?;
        quiet = if renewal == last_renewal { quiet + 1 } else { 0 };
        let rollout = find(cluster, Some(id)).await?;
        show(&rollout);
        let is_driven = quiet < POLLS_WITHOUT_DRIVER
            && renewal.as_ref().is_some_and(|(holder, _)| *holder == rollout.header.driver);
        // After an abort, the driver may still be putting prepared nodes back.
        let is_winding_down = rollout.header.phase == Phase::Aborted && is_driven;
        if !rollout.header.phase.is_active() && rollout.count(super::Stage::is_busy) == 0 && !is_winding_down {
            return Ok(rollout);
        }
        if quiet >= POLLS_WITHOUT_DRIVER {
            let command = if rollout.header.phase == Phase::Aborted { "abort" } else { "resume" };
            let problem = Problem::failed(format!("rollout {id} is unfinished, and has no driver"));
            return Err(problem.remedy(format!("take it over with `nodeagent rollouts {command}`")));
        }
        last_renewal = renewal;
        tokio::time::sleep(POLL).await;
    }
}
