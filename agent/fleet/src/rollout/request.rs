//! From what a caller asks for to a planned rollout: a new one, or what is left of a stored one.

use jiff::Timestamp;
use nodeagent_proto::{Code, Problem, Result, check_node_name};

use super::{
    control,
    pace::Pace,
    prestage,
    preview::{Local, Planned, Scope},
    selection::Selection,
    status::{NodePhase, Phase, Rollout, RolloutMeta},
    store,
};
use crate::{
    Agents, Cluster,
    cluster::{lease, nodes},
    etcd::shelf::Shelf,
    job::{self, JobSpec},
    random_name,
};

pub struct Request {
    pub selection: Selection,
    pub work: JobSpec,
    pub pace: Pace,
    pub local: Local,
}

/// One worker by name needs no rollout. A control plane does, for its gate and its backup.
pub async fn is_one_worker(cluster: &Cluster, names: &[String]) -> Result<bool> {
    let [name] = names else { return Ok(false) };
    check_node_name(name)?;
    let node = match cluster.get::<nodes::Node>(&cluster.all(), name).await? {
        Some(node) => Some(node),
        None => job::load(cluster, name).await?.map(|(record, _)| record.node),
    };
    Ok(!node.as_ref().is_some_and(nodes::holds_quorum))
}

fn busy(header: &RolloutMeta, phase: Phase) -> Problem {
    let by = header.steered_by.as_ref().filter(|_| phase == Phase::Paused).unwrap_or(&header.by);
    let id = &header.id;
    Problem::new(Code::Busy, format!("rollout {id} ({}) is {phase}, by {by}", header.title()))
        .remedy(format!("see it with `nodeagent rollouts show {id}`; `resume` finishes it, and `abort` ends it"))
}

/// Another rollout is in the way while it is being driven, or has nodes in flight. One that waits is not.
async fn check_is_clear(cluster: &Cluster, others: &[RolloutMeta]) -> Result<()> {
    for other in others.iter().filter(|other| other.phase == Phase::Running && other.waits_for.is_none()) {
        if lease::is_held(cluster, &other.lease()).await? {
            return Err(busy(other, Phase::Running));
        }
        if store::with_targets(cluster, other.clone()).await?.count(NodePhase::is_busy) > 0 {
            return Err(busy(other, Phase::Interrupted).finding(nodeagent_proto::id::JOB_ABANDONED));
        }
    }
    Ok(())
}

/// Plans a new rollout, whatever has been run before.
pub async fn plan_start(cluster: &Cluster, agents: &Agents, request: Request) -> Result<Planned> {
    check_is_clear(cluster, &control::headers(cluster).await?).await?;
    plan_new(cluster, agents, request, random_name(8), None).await
}

/// Plans the unattended rollout of a resource. `id` follows from that resource, so that it is never begun twice. One
/// that `is_to_begin` is refused while another is in the way.
pub async fn plan_for_resource(
    cluster: &Cluster,
    agents: &Agents,
    request: Request,
    (id, resource): (String, String),
    is_to_begin: bool,
) -> Result<Planned> {
    if is_to_begin {
        check_is_clear(cluster, &control::headers(cluster).await?).await?;
    }
    plan_new(cluster, agents, request, id, Some(resource)).await
}

async fn plan_new(
    cluster: &Cluster,
    agents: &Agents,
    request: Request,
    id: String,
    resource: Option<String>,
) -> Result<Planned> {
    let Request { selection, mut work, pace, local } = request;
    work.disruption = work.disruption.checked()?;
    let mut ids = store::ids(cluster).await?;
    // A driver may have died while it stored this one.
    ids.retain(|other| *other != id);
    let (targets, now) = (selection.targets(cluster, &work.kind).await?, Timestamp::now());
    let header = RolloutMeta {
        id,
        resource,
        is_retry_due: false,
        except: selection.except(),
        created: now,
        updated: now,
        by: agents.identity.principal.name.clone(),
        driver: String::new(),
        epoch: 0,
        selection: selection.describe(),
        selector: selection.selector(),
        size: targets.len(),
        work,
        exact: None,
        path: Default::default(),
        patches: None,
        pace,
        gate: Vec::new(),
        phase: Phase::Planned,
        waits_for: None,
        steered_by: None,
        problem: None,
        backups: Vec::new(),
        backup_dir: None,
    };
    let mut planned = Planned::new(cluster, agents, None, Rollout { header, targets }, local)?;
    planned.newest = ids.last().cloned();
    planned.preview(Scope::default()).await
}

async fn plan_rest(
    cluster: &Cluster,
    agents: &Agents,
    stored: Rollout,
    header: RolloutMeta,
    local: Local,
    retries: bool,
) -> Result<Planned> {
    let RolloutMeta { id, phase, .. } = &stored.header;
    if phase.is_final() {
        return Err(Problem::blocked(
            format!("rollout {id} has already ended as {phase}"),
            "run its command again for a new one",
        ));
    }
    let mut others = control::headers(cluster).await?;
    others.retain(|other| other.id != *id);
    // Nodes in flight come first, whoever else has some.
    if stored.count(NodePhase::is_busy) == 0 {
        check_is_clear(cluster, &others).await?;
    }
    let was_stopped = *phase == Phase::Stopped || header.is_retry_due;
    let scope = Scope {
        retries_failures: retries,
        rechecks_done: was_stopped && retries,
        chooses_again: was_stopped || stored.header.waits_for.is_some() || !header.path.is_empty(),
    };
    let rollout = Rollout { header: RolloutMeta { is_retry_due: false, ..header }, targets: stored.targets.clone() };
    Planned::new(cluster, agents, Some(stored), rollout, local)?.preview(scope).await
}

/// Plans what is left of a rollout whose driver is gone, at this pace. A node that has failed stays so, unless a person
/// has asked the controller otherwise. Of a paused one, only the nodes in flight are taken over.
pub async fn plan_take_over(
    cluster: &Cluster,
    agents: &Agents,
    stored: Rollout,
    pace: Pace,
    local: Local,
) -> Result<Planned> {
    let is_paused = stored.header.phase == Phase::Paused;
    if is_paused && stored.count(NodePhase::is_busy) == 0 {
        return Err(busy(&stored.header, Phase::Paused));
    }
    let (header, retries) = (RolloutMeta { pace, ..stored.header.clone() }, stored.header.is_retry_due);
    let mut planned = plan_rest(cluster, agents, stored, header, local, retries).await?;
    if is_paused {
        planned.rollout.header.phase = Phase::Paused;
    }
    Ok(planned)
}

/// The same at this pace, on a person's word: it ends a pause, and tries the nodes that have failed again.
pub async fn plan_retry(
    cluster: &Cluster,
    agents: &Agents,
    stored: Rollout,
    pace: Pace,
    local: Local,
) -> Result<Planned> {
    let header =
        RolloutMeta { pace, steered_by: Some(agents.identity.principal.name.clone()), ..stored.header.clone() };
    plan_rest(cluster, agents, stored, header, local, true).await
}

/// For a command that a person runs: retries the rollout that the same command left unfinished, or else starts one.
pub async fn plan(cluster: &Cluster, agents: &Agents, request: Request) -> Result<Planned> {
    let (kind, selection) = (&request.work.kind, request.selection.describe());
    let is_same = |header: &RolloutMeta| {
        header.selection == selection
            && !header.is_unattended()
            && header.work.kind.is_same(kind)
            && header.work.kind.is_conditional() == kind.is_conditional()
    };
    let ids = store::ids(cluster).await?;
    let last = store::headers(cluster, &ids).await?.into_iter().find(is_same);
    match last.filter(|header| !header.phase.is_final() && !header.is_stale()) {
        None => plan_start(cluster, agents, request).await,
        Some(header) if header.phase == Phase::Paused => Err(busy(&header, Phase::Paused)),
        Some(header) => {
            let Request { selection, mut work, pace, local } = request;
            work.disruption = work.disruption.checked()?;
            let stored = store::with_targets(cluster, header.clone()).await?;
            // Either guess may be wrong: one skips nodes that are due again, and the other reboots them twice.
            if header.phase == Phase::Running
                && work.kind.repeats()
                && ids.last() != Some(&header.id)
                && stored.count(|stage| stage == NodePhase::Done) > 0
                && stored.count(NodePhase::is_busy) == 0
            {
                let is_driven = lease::is_held(cluster, &header.lease()).await?;
                return Err(busy(&header, if is_driven { Phase::Running } else { Phase::Interrupted }));
            }
            plan_rest(
                cluster,
                agents,
                stored,
                RolloutMeta { work, pace, selector: selection.selector(), ..header },
                local,
                true,
            )
            .await
        }
    }
}

/// What `resume` comes to.
pub enum Resumption {
    /// Its driver is alive, and needs at most to be told to go on.
    Driven {
        driver: String,
    },
    Planned(Box<Planned>),
}

/// `agents` is needed only if nobody drives the rollout.
pub async fn resume(
    cluster: &Cluster,
    agents: Result<Agents>,
    found: &Rollout,
    pace: Pace,
    local: Local,
) -> Result<Resumption> {
    let header = &found.header;
    let driver = if header.phase.is_active() { control::driver(cluster, header).await? } else { None };
    let is_looked_after =
        driver.is_none() && !header.phase.is_final() && control::is_looked_after(cluster, header).await?;
    let Some(driver) = driver.or(is_looked_after.then(|| "the controller".into())) else {
        // Read again: a driver that was just ending has moved it on.
        let stored = control::load(cluster, Some(&header.id)).await?;
        return Ok(Resumption::Planned(Box::new(plan_retry(cluster, &agents?, stored, pace, local).await?)));
    };
    if pace != header.pace {
        return Err(Problem::new(Code::Busy, format!("{driver} is driving it, at the pace that it began with"))
            .remedy("leave those flags out, or stop that command first"));
    }
    Ok(Resumption::Driven { driver })
}

/// What is left to do once a rollout has been aborted.
pub enum WindDown {
    Driven {
        driver: String,
    },
    /// It takes the nodes in flight to their end, puts back those that are prepared, and starts no other.
    Planned(Box<Planned>),
    Nothing,
}

/// `agents` is needed only if something is left, and nobody drives the rollout.
pub async fn wind_down(
    cluster: &Cluster,
    agents: Result<Agents>,
    aborted: &RolloutMeta,
    backups: Option<Shelf>,
) -> Result<WindDown> {
    if let Some(driver) = control::driver(cluster, aborted).await? {
        return Ok(WindDown::Driven { driver });
    }
    let stored = control::load(cluster, Some(&aborted.id)).await?;
    if stored.count(NodePhase::is_busy) == 0 && prestage::prepared(cluster, &stored).await?.is_empty() {
        return Ok(WindDown::Nothing);
    }
    let local = Local { skip_gate: true, backups, ..Local::default() };
    Ok(WindDown::Planned(Box::new(Planned::new(cluster, &agents?, Some(stored.clone()), stored, local)?)))
}
