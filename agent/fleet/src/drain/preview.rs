//! What a drain would do, and what would stop it.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    apps::v1::{ReplicaSet, StatefulSet},
    core::v1::{Node, Pod},
};
use kube::ResourceExt;
use nodeagent_proto::{Plan, Problem, Result};

use super::{
    Options,
    budgets::{self, Circumstances},
    jobs,
    rules::{Sorted, sort, sort_pods},
};
use crate::{
    Cluster,
    cluster::pods::{controller, full_name, is_live, volumes},
    scheduling::{
        elsewhere::{Prospect, prospect},
        volumes::local_to,
    },
};

/// Each pod with what becomes of its replacement. Those of one controller differ only if they claim volumes.
async fn prospects<'a>(cluster: &Cluster, node: &Node, pods: &[&'a Pod]) -> Result<Vec<(&'a Pod, Prospect)>> {
    let kin = |pod: &Pod| {
        let has_claims = volumes(pod).any(|volume| volume.persistent_volume_claim.is_some());
        controller(pod).filter(|_| !has_claims).map_or(full_name(pod), |owner| owner.uid.clone())
    };
    let look = async |(kin, pod): (String, &Pod)| {
        // Nothing replaces a bare pod.
        let prospect = if controller(pod).is_some() { prospect(cluster, node, pod).await? } else { Prospect::Moves };
        Ok::<_, Problem>((kin, prospect))
    };
    let samples: BTreeMap<_, _> = pods.iter().map(|pod| (kin(pod), *pod)).collect();
    let found: BTreeMap<_, _> =
        futures::future::try_join_all(samples.into_iter().map(look)).await?.into_iter().collect();
    Ok(pods.iter().filter_map(|pod| Some((*pod, *found.get(&kin(pod))?))).collect())
}

/// Says which workloads will be down.
fn warn_of_outages(pods: &[(&Pod, Prospect)], plan: &mut Plan) {
    let mut counts = BTreeMap::new();
    for (pod, prospect) in pods {
        let fate = match prospect {
            Prospect::Moves => continue,
            Prospect::Pinned => "down until the node returns, since no other node would take them",
            Prospect::LacksRoom => "down until the node returns, unless another node gains room for them",
            Prospect::ComesBack => "back on this node at once, since they tolerate the cordon",
        };
        let workload = controller(pod)
            .map(|owner| format!("{} {}/{}", owner.kind, pod.namespace().unwrap_or_default(), owner.name));
        *counts.entry((workload.unwrap_or_default(), fate)).or_insert(0) += 1;
    }
    plan.warnings.extend(
        counts.iter().map(|((workload, fate), count)| format!("{workload}: {count} of its pods will be {fate}")),
    );
}

/// Adds to `plan` what a drain would do, and what would keep it from ending. Returns how many pods it would remove.
pub async fn preview(
    cluster: &Cluster,
    node: &Node,
    options: &Options,
    circumstances: Circumstances,
    plan: &mut Plan,
) -> Result<usize> {
    let sorted = sort_pods(cluster, &node.name_any(), options).await?;
    remark(cluster, node, sorted, options, circumstances, plan).await
}

/// The same for a caller that has all of the node's pods at hand.
pub(crate) async fn preview_of(
    cluster: &Cluster,
    (node, pods): (&Node, Vec<Pod>),
    options: &Options,
    circumstances: Circumstances,
    plan: &mut Plan,
) -> Result<usize> {
    remark(cluster, node, sort(cluster, pods, options).await?, options, circumstances, plan).await
}

async fn remark(
    cluster: &Cluster,
    node: &Node,
    sorted: Sorted,
    options: &Options,
    circumstances: Circumstances,
    plan: &mut Plan,
) -> Result<usize> {
    plan.blockers.extend(sorted.refusals);
    let mut live: Vec<_> = sorted.removed.iter().filter(|pod| is_live(pod)).collect();
    for (pod, job) in jobs::fragile(cluster, &sorted.removed).await? {
        if options.force {
            plan.warnings.push(format!("{} is evicted, which fails Job {job} for good", full_name(pod)));
        } else {
            plan.warnings.push(format!(
                "{} is waited for, since its eviction would fail Job {job}; --force evicts it",
                full_name(pod)
            ));
            live.retain(|other| other.uid() != pod.uid());
        }
    }
    let prospects = prospects(cluster, node, &live).await?;
    let names = |pods: &mut dyn Iterator<Item = &Pod>| pods.map(full_name).collect::<Vec<_>>().join(", ");
    let having = |moves: bool| {
        prospects.iter().filter(move |(_, found)| (*found == Prospect::Moves) == moves).map(|(pod, _)| *pod)
    };
    let lists = [
        ("These pods move", names(&mut having(true))),
        ("These pods are evicted, and cannot move", names(&mut having(false))),
        ("These pods are not evicted", names(&mut sorted.skipped.iter())),
    ];
    plan.notes.extend(sorted.removed.is_empty().then(|| "No pod has to move".into()));
    plan.notes
        .extend(lists.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what}: {names}")));
    warn_of_outages(&prospects, plan);
    for (pod, risks) in live.iter().zip(futures::future::join_all(live.iter().map(|pod| risks(cluster, pod))).await) {
        plan.warnings.extend(risks.iter().map(|risk| format!("{} {risk}", full_name(pod))));
    }
    if options.disable_eviction {
        plan.warnings.push("Pods are deleted, so disruption budgets are ignored".into());
    } else {
        budgets::check(
            &budgets::around(cluster, &live).await?,
            &prospects,
            options.wait_for_budgets,
            circumstances,
            plan,
        );
    }
    Ok(sorted.removed.len())
}

/// Warnings only, so a look-up that is not allowed is passed over.
async fn risks(cluster: &Cluster, pod: &Pod) -> Vec<String> {
    let (namespace, mut risks) = (pod.namespace().unwrap_or_default(), Vec::new());
    let replicas = match controller(pod).map(|owner| (&*owner.kind, &owner.name)) {
        None => {
            risks.push("is a bare pod: nothing will recreate it".to_owned());
            None
        }
        Some(("ReplicaSet", name)) => {
            let api = cluster.within::<ReplicaSet>(&namespace);
            let look = async { cluster.get(&api, name).await.ok()??.spec?.replicas };
            cluster.recently(format!("{}/{name}", api.resource_url()), look).await
        }
        Some(("StatefulSet", name)) => {
            risks.push(format!("is stateful: StatefulSet {name} starts it again only after it has stopped"));
            cluster
                .get::<StatefulSet>(&cluster.within(&namespace), name)
                .await
                .ok()
                .flatten()
                .and_then(|set| set.spec?.replicas)
        }
        Some(_) => None,
    };
    if replicas == Some(1) {
        risks.push("is a single replica: it is down until it starts again".into());
    }
    for volume in volumes(pod) {
        if volume.empty_dir.is_some() {
            risks.push(format!("loses the data in its emptyDir {}", volume.name));
        } else if let Some(local) = &volume.host_path {
            risks.push(format!("uses the local volume {}, which does not move with it", local.path));
        }
    }
    match local_to(cluster, pod).await {
        Ok(claimed) => risks.extend(
            claimed.iter().map(|name| format!("uses the local volume {name}, whose data is only on this node")),
        ),
        Err(problem) => risks.push(format!("may use a local volume, which could not be checked: {problem}")),
    }
    risks
}
