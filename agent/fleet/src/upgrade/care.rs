//! Planning what jobs share: the drain and the verification.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, api::ListParams};
use nodeagent_client::Client;
use nodeagent_engine::{Action, PlanBuilder};
use nodeagent_proto::{Plan, Problem, Result, Version};

use super::{
    Care, Job, Setting,
    record::Record,
    steps::{
        node::Drain,
        refresh::Refresh,
        verify::{Baseline, Probe, Verify, ready_daemonsets},
    },
};
use crate::{
    Agents, Cluster, daemonsets, drain,
    nodes::{self, Summary},
};

/// A few Ready Linux nodes with this label, or with any.
pub(crate) async fn some_nodes(cluster: &Cluster, selector: &str) -> Result<Vec<Summary>> {
    let (api, filter) = (cluster.all::<Node>(), ListParams::default().labels(selector).limit(20));
    Ok(cluster
        .read("listing nodes", || api.list(&filter))
        .await?
        .iter()
        .map(Summary::of)
        .filter(|node| node.ready)
        .take(5)
        .collect())
}

/// Names and addresses of a few nodes whose agents could reach a probe pod. One that hangs is not waited for, or it
/// would cost every node of a rollout a timeout.
async fn witnesses(cluster: &Cluster, agents: &Agents) -> Result<Vec<(String, Option<String>)>> {
    let answers = |other: Summary| async move {
        let status = agents.client(&other.name, other.address.as_deref()).ok()?.status().await.ok()?;
        status.runtime.is_some_and(|runtime| runtime.network_ready).then_some((other.name, other.address))
    };
    let asked: FuturesUnordered<_> =
        some_nodes(cluster, "kubernetes.io/os=linux").await?.into_iter().map(answers).collect();
    let mut answered = asked.filter_map(std::future::ready);
    // Two, since one of them may be the node itself.
    let mut found: Vec<_> = answered.by_ref().take(2).collect().await;
    found.extend(answered.take_until(tokio::time::sleep(Duration::from_millis(500))).collect::<Vec<_>>().await);
    found.sort();
    Ok(found)
}

async fn plan_probe(
    cluster: &Cluster,
    agents: &Agents,
    image: Option<String>,
    node: &Summary,
    plan: &mut Plan,
) -> Result<Option<Probe>> {
    let mut from = cluster.once("witnesses", witnesses(cluster, agents)).await?;
    from.retain(|(other, _)| *other != node.name);
    from.truncate(3);
    if from.is_empty() {
        plan.warnings.push("No other node's agent answers, so the probe pod is reached only from its own node".into());
        from.push((node.name.clone(), node.address.clone()));
    }
    let no_image =
        || Problem::blocked("the runtime does not name its sandbox image, which the probe pod needs", "add --no-probe");
    Ok(plan.require(image.ok_or_else(no_image)).map(|image| Probe { image, from }))
}

pub(super) async fn sandbox_image(agent: &Client) -> Result<Option<String>> {
    Ok(agent.status().await?.runtime.and_then(|runtime| runtime.sandbox_image))
}

/// The check that ends every job. `expected` is the kubelet's version by then, and `image` is the probe pod's.
pub(super) async fn plan_verify(
    job: &mut Job,
    image: Option<String>,
    care: &Care,
    expected: Version,
    earlier: Option<&Record>,
) -> Result<Verify> {
    let (cluster, node, plan) = (&job.cluster, &job.record.before, &mut job.record.plan);
    let pods = nodes::pods(cluster, &node.name).await?;
    let mut daemonsets = ready_daemonsets(&pods);
    // A failed attempt has taken these down, but they ran before it.
    let stored = |name: &str| Some(&earlier?.plan.step(name)?.action[name]);
    let stored = stored(Verify::NAME).or(stored(Refresh::NAME).map(|refresh| &refresh["verify"]));
    let stored = stored.and_then(|action| serde_json::from_value::<Verify>(action.clone()).ok());
    daemonsets.extend(stored.into_iter().flat_map(|verify| verify.daemonsets));
    let probe = if care.no_probe {
        plan.warnings.push("No probe pod runs, so the pod network is not verified".into());
        None
    } else {
        plan_probe(cluster, &job.agents, image, node, plan).await?
    };
    Ok(Verify { version: expected, daemonsets, only_if_placed: false, probe, seconds: care.verify_seconds })
}

/// The same probe before any change, where one runs at all.
pub(super) fn plan_baseline(plan: &mut Plan, verify: &Verify, running: Version) {
    if verify.probe.is_some() {
        let seconds = verify.seconds.min(90);
        plan.then(Baseline(Verify { version: running, daemonsets: Default::default(), seconds, ..verify.clone() }));
    }
}

pub(super) async fn plan_drain(job: &mut Job, care: &Care) -> Result<Drain> {
    let (node, plan) = (&job.record.before, &mut job.record.plan);
    let moving = drain::preview(&job.cluster, &node.name, &care.drain, plan).await?;
    if moving > 0 && !node.ready && care.drain.skip_wait_for_delete_seconds == 0 {
        plan.warnings.push("The node is NotReady, so its pods may never be confirmed gone; --skip-wait-for-delete-timeout bounds that wait".into());
    }
    if node.cordoned && job.record.node.annotations().get(crate::cordon::OWNER) != Some(&job.record.id) {
        plan.notes.push("The node was cordoned by someone else, and stays so".into());
    }
    Ok(Drain { options: care.drain.clone() })
}

/// With `--refresh-daemonsets`, after the node's own verification and before its cordon is lifted.
pub(super) async fn plan_refresh(job: &mut Job, verify: &Verify, care: &Care, setting: &Setting) -> Result<()> {
    if !setting.refresh_daemonsets {
        return Ok(());
    }
    let plan = &mut job.record.plan;
    let daemonsets = daemonsets::plan_refresh(&job.cluster, &job.record.before.name, plan).await?;
    if daemonsets.is_empty() {
        plan.notes.push("No OnDelete DaemonSet has an outdated pod".into());
    } else {
        plan.then(Refresh {
            daemonsets,
            previewed: None,
            eviction: care.drain.clone(),
            verify: verify.clone(),
            is_beside_other_work: true,
        });
    }
    Ok(())
}

/// Takes over what an agent has to say about its own part of a job.
pub(super) fn take_remarks(plan: &mut Plan, on_host: &Plan) {
    plan.notes.extend(on_host.notes.clone());
    plan.warnings.extend(on_host.warnings.clone());
    plan.blockers.extend(on_host.blockers.clone());
}
