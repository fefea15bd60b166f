//! Planning a job: finding what an earlier command left, and resuming that or starting from it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_engine::on_heap;
use nodeagent_proto::{Result, State, check_node_name};
use serde_json::json;
use tokio::sync::OnceCell;

use super::{
    draft::Draft,
    envelope,
    family::Family,
    host_facts::is_reset_and_idle,
    lost, mark,
    options::PlanContext,
    plans::JobKind,
    record::{RECENT, Record},
    run::Job,
    spec::JobSpec,
    steps::verify::Verify,
    store,
    unfinished::{conflict_error, has_been_mended, is_of_another_machine},
};
use crate::{
    Agents, Cluster,
    cluster::{
        marks,
        nodes::{self, Summary},
    },
};

/// A job that ended cleanly is still stored only if its driver died before it could report. Says whether to report now.
fn is_still_true(record: &Record, kind: &JobKind, live: Option<&Node>, context: &PlanContext) -> bool {
    let progress = record.progress();
    let is_for_this_round = match &record.facts.rollout {
        Some(rollout) => context.rollout.as_ref().is_some_and(|now| now.id == *rollout),
        None => !kind.repeats(),
    };
    let has_just_ended = progress.updated.is_some_and(|ended| Timestamp::now().duration_since(ended) < RECENT);
    let verified = record.step::<Verify>().filter(|_| progress.state == State::Succeeded).map(|verify| verify.version);
    is_for_this_round
        && match (kind.family(), live) {
            (Family::Leave, live) => live.is_none(),
            (_, None) => has_just_ended,
            (_, Some(live)) => {
                (has_just_ended || live.uid() == record.node.uid())
                    && verified.is_none_or(|version| Summary::of(live).kubelet_version == Some(version))
            }
        }
}

/// For a rollout's preview, which only shows the plan. Each node is read and planned afresh at its turn.
fn is_among_many(cluster: &Cluster, context: &PlanContext) -> bool {
    context.rollout.is_some() && cluster.is_remembering()
}

async fn find_node(cluster: &Cluster, name: &str, context: &PlanContext) -> Result<Option<Node>> {
    // A list does not say who set a cordon.
    let is_plain = |node: &Node| !nodes::is_cordoned(node) && !marks::has(node);
    if is_among_many(cluster, context)
        && let Some(listed) = nodes::listed(cluster, name).await?.filter(is_plain)
    {
        return Ok(Some(listed));
    }
    cluster.get(&cluster.all(), name).await
}

/// Plans a job on one node, or finds that the same command has left it unfinished. Nothing is changed.
///
/// What is known to fail is either an error or one of the plan's blockers.
pub async fn plan(
    cluster: &Cluster,
    agents: &Agents,
    name: &str,
    spec: &JobSpec,
    context: &PlanContext,
) -> Result<Job> {
    check_node_name(name)?;
    let stored = match is_among_many(cluster, context) {
        true => store::load_if_listed(cluster, name).await?,
        false => store::load(cluster, name).await?.map(|(record, _)| record),
    };
    on_heap(|| plan_after(stored, cluster, agents, name, spec, context)).await
}

pub(super) async fn plan_after(
    stored: Option<Record>,
    cluster: &Cluster,
    agents: &Agents,
    name: &str,
    spec: &JobSpec,
    context: &PlanContext,
) -> Result<Job> {
    let (kind, options) = (&spec.kind, spec.disruption.checked()?);
    let agents = &agents.keeping(name);
    let job = |record| Job {
        cluster: cluster.clone(),
        agents: agents.clone(),
        found: stored.as_ref().map(|stored| stored.attempt.clone()),
        backups: context.backups.clone(),
        options: options.clone(),
        record,
    };
    let live = find_node(cluster, name, context).await?;
    let recovered = live.as_ref().and_then(mark::recover);
    let host = OnceCell::new();
    let mut earlier = stored.clone().or(recovered.clone());
    if let Some(record) = &earlier {
        let address = live.as_ref().and_then(|node| Summary::of(node).address).or(record.before.address.clone());
        let status = host.get_or_init(async || agents.client(name, address.as_deref())?.status().await).await;
        if is_of_another_machine(record, live.as_ref(), status.as_ref().ok()) {
            earlier = live.as_ref().filter(|node| marks::has(node)).map(mark::orphaned);
        }
    }

    // Someone has reset the machine under the job, so only a new start or an end is left.
    let is_wiped = host.get().is_some_and(|host| host.as_ref().is_ok_and(is_reset_and_idle));
    if let Some(record) = earlier.clone() {
        let is_same = JobKind::of(&record).is_some_and(|stored| stored.is_same(kind));
        // Nothing keeps an autoscaler from removing a node that is only prepared.
        if record.is_prestaged() && live.is_none() {
            nodes::get(cluster, name).await?;
        }
        if record.progress().state.is_active() {
            match JobKind::of(&record) {
                _ if is_same => return Ok(job(record)),
                Some(other) if kind.gives_up(other.family()) => {}
                Some(other)
                    if is_wiped
                        && other.family() != Family::Leave
                        && matches!(kind.family(), Family::Join | Family::Leave) => {}
                _ => return Err(conflict_error(&record)),
            }
        } else if record.ended_cleanly() {
            if is_same && is_still_true(&record, kind, live.as_ref(), context) {
                return Ok(job(record));
            }
            earlier = recovered;
        } else if record.id == marks::MACHINE_REMOVAL && kind.family() != Family::Leave {
            return Err(conflict_error(&record));
        } else if live.as_ref().is_some_and(|live| has_been_mended(&record, live)) {
            let is_way_out = (is_same && !kind.repeats())
                || JobKind::of(&record).is_some_and(|failed| kind.gives_up(failed.family()));
            earlier = earlier.filter(|_| is_way_out);
        }
    }

    // A Node that was deleted, or that its kubelet registered bare, is known from the record.
    let saved = earlier.as_ref().map(|earlier| &earlier.node).filter(|saved| saved.uid().is_some());
    let displaced = saved.filter(|saved| live.as_ref().is_none_or(|live| live.uid() != saved.uid()));
    let node = match (displaced, &live) {
        (Some(saved), _) => saved.clone(),
        (None, Some(live)) => live.clone(),
        (None, None) if kind.family() == Family::Join => Node {
            metadata: kube::api::ObjectMeta { name: Some(name.into()), ..Default::default() },
            ..Node::default()
        },
        (None, None) => nodes::get(cluster, name).await?,
    };
    let holds_node = earlier.is_some() && (displaced.is_some() || marks::has(&node));
    let earlier_family = earlier.as_ref().and_then(JobKind::of).map(|kind| kind.family());
    if let Some(upgrade) = earlier.as_ref().filter(|_| holds_node && earlier_family == Some(Family::Upgrade))
        && kind.family() == Family::Maintenance
    {
        return Err(conflict_error(upgrade));
    }

    let mut record = Record::draft(&node, json!(kind), earlier.as_ref().or(stored.as_ref()));
    record.facts.follows_failure =
        holds_node || (earlier_family == Some(Family::Upgrade) && kind.family() == Family::Upgrade);
    record.before.ready = live.as_ref().is_some_and(nodes::is_ready);
    record.facts.rollout = context.rollout.as_ref().map(|rollout| rollout.id.clone());
    if let Some(earlier) = earlier.as_ref().filter(|earlier| !earlier.facts.pod_cidrs.is_empty()) {
        record.facts.pod_cidrs.clone_from(&earlier.facts.pod_cidrs);
        record.facts.node_was_replaced = earlier.facts.node_was_replaced;
    }
    let mut draft = Draft {
        cluster: cluster.clone(),
        agents: agents.clone(),
        name: name.into(),
        node_exists: live.is_some(),
        options: options.clone(),
        refresh_daemonsets: spec.refresh_daemonsets,
        context: context.clone(),
        node,
        earlier,
        earlier_family,
        holds_node,
        record,
        host,
        pods: OnceCell::new(),
    };
    wait_for_lost_operation(&mut draft).await?;
    let steps = kind.plan(&mut draft).await?;
    on_heap(|| envelope::wrap(&mut draft, steps)).await?;
    if context.rollout.is_none() && draft.record.has_a_turn() {
        draft.plan().require(lost::check_none_is_lost_beside(cluster, live.as_ref()).await);
    }
    if !draft.record.plan.steps.is_empty() {
        let system = draft.host().await?.system;
        (draft.record.facts.machine_id, draft.record.facts.boot_id) = (system.machine_id, Some(system.boot_id));
    }
    Ok(job(draft.record))
}

/// The agent may still be at work for a job whose record is lost, and plans nothing meanwhile.
async fn wait_for_lost_operation(draft: &mut Draft) -> Result<()> {
    if draft.earlier.as_ref().is_some_and(|earlier| earlier.facts.is_recovered) {
        if let Some(running) = draft.host().await?.operation.filter(|operation| operation.state.is_active()) {
            draft.agent()?.follow(&running.id, &|_| {}, &|_| {}).await?;
            draft.host = OnceCell::new();
        }
        draft
            .plan()
            .notes
            .push("An earlier job left its marks on the Node and no record, and this one takes over from it".into());
    }
    Ok(())
}
