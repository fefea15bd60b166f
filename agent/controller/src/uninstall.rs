//! Taking the controller out of a cluster. The command finishes the nodes in flight itself, so this works with a
//! controller that is broken, and no node is left cordoned.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use nodeagent_fleet::{
    Agents, CONTROLLER_NAMESPACE, Cluster, ask_each,
    cluster::{
        cordon,
        lease::{Holder, Lease},
        marks, nodes,
    },
    for_each, job,
    rollout::{self as engine, CONTROLLER_LEASE},
    trust,
};
use nodeagent_proto::{Code, Plan, Problem, Result, Serial};
use serde_json::json;

use crate::{
    conditions,
    controller::Controller,
    homes,
    install::{
        all_nodes, check_is_cluster_admin, deployment, is_ours,
        manifests::{self, CRDS, RBAC, REJOIN, items},
    },
    nodes::{CONDITIONS, REPAIR_NOTE},
    resources::{Conditions, Policy, PolicyStatus, READY, why},
    settings::Settings,
};

const WHY: &str = "the controller has been uninstalled";

/// With `finishes`, a job that is in flight does not count, since it will be finished.
async fn check_none_is_left_out(cluster: &Cluster, finishes: bool) -> Result<()> {
    let headers = engine::headers(cluster).await?;
    for node in
        nodes::list(cluster, None).await?.iter().filter(|node| marks::is_out(node)).map(kube::ResourceExt::name_any)
    {
        let Some((record, _)) = job::load(cluster, &node).await? else { continue };
        let Some(header) =
            headers.iter().find(|it| it.resource.is_some() && Some(&it.id) == record.facts.rollout.as_ref())
        else {
            continue;
        };
        let stored = engine::stored(cluster, &header.id).await?;
        if !finishes || !stored.iter().flat_map(|it| &it.targets).any(|it| it.name == node && it.stage.is_busy()) {
            return Err(Problem::blocked(
                format!("{node} is cordoned by a job of the controller's that has failed"),
                format!(
                    "finish it, as `nodeagent doctor {node}` says, or keep it out yourself with `nodeagent cordon {node}`"
                ),
            ));
        }
    }
    Ok(())
}

/// Returns once no replica leads, and keeps it so.
async fn take_lead(cluster: &Cluster, agents: &Agents) -> Result<Lease> {
    let (holder, mut tries) = (Holder::for_rollout(&agents.identity.principal.name), 0..120);
    loop {
        match Lease::acquire(cluster, CONTROLLER_LEASE, "the controller", &holder, |_| {}).await {
            Err(problem) if problem.code == Code::Busy && tries.next().is_some() => {
                tokio::time::sleep(Duration::from_secs(1)).await
            }
            taken => return taken,
        }
    }
}

impl Controller {
    async fn end_rollouts(&self, say: &impl Fn(&str)) -> Result<()> {
        let view = match self.read().await {
            Err(problem) if problem.code == Code::NotFound => Default::default(),
            view => view?,
        };
        // So that a later controller does not take the abort for a person's.
        for seen in view.own().filter(|seen| !seen.phase().is_final()) {
            self.supersede(seen, WHY, None).await?;
        }
        for header in engine::headers(&self.cluster)
            .await?
            .iter()
            .filter(|it| it.resource.is_some() && it.phase != engine::Phase::Succeeded)
        {
            if !header.phase.is_final() {
                say(&format!("ending rollout {}, and finishing its nodes in flight", header.id));
            }
            self.wind_down(&engine::abort(&self.cluster, &header.id, &self.agents.identity.principal.name).await?)
                .await?;
        }
        if view.policy.is_some() || !view.rollouts.is_empty() {
            self.write_rollout_statuses(&mut self.read().await?).await?;
        }
        Ok(())
    }
}

/// Stops the replicas, ends their rollouts, and takes their words off the Nodes and the policy. The chart's uninstall
/// runs this alone. A problem with the code `Blocked` names a node that would stay cordoned.
pub async fn wind_down(cluster: &Cluster, agents: &Agents, say: impl Fn(&str)) -> Result<()> {
    check_none_is_left_out(cluster, true).await?;
    manifests::delete(cluster, &Vec::from_iter(manifests::workload(false)?.pop())).await?;
    let cluster = &cluster.patient(|_| {});
    let lease = take_lead(cluster, agents).await?;
    let controller =
        Controller::new(cluster.clone(), agents.clone(), Settings::default(), false, Arc::new(Timestamp::now));
    let work = async {
        controller.see_all(all_nodes(cluster).await?);
        controller.end_rollouts(&say).await?;
        check_none_is_left_out(cluster, false).await?;
        let clear = async |node: &nodes::Node| {
            let (name, has) =
                (kube::ResourceExt::name_any(node), node.status.iter().flat_map(|it| it.conditions.iter().flatten()));
            let ours: Vec<_> = has
                .filter(|it| CONDITIONS.contains(&&*it.type_))
                .map(|it| json!({"type": it.type_, "$patch": "delete"}))
                .collect();
            if kube::ResourceExt::annotations(node).contains_key(REPAIR_NOTE) {
                cordon::edit(cluster, &name, |_| Some(json!({"metadata": {"annotations": {REPAIR_NOTE: null}}})))
                    .await?;
            }
            if ours.is_empty() { Ok(()) } else { conditions::patch(cluster, &name, ours).await }
        };
        for_each(&nodes::list(cluster, None).await?, 8, clear).await.into_iter().collect::<Result<()>>()?;
        for mut policy in Policy::list(cluster).await.unwrap_or_default() {
            let (generation, why) = (policy.metadata.generation, why("Uninstalled", WHY));
            let conditions = Conditions::default().then([(READY, false, &why)], generation, Timestamp::now());
            policy
                .set_status(cluster, PolicyStatus { observed_generation: generation, conditions, ..Default::default() })
                .await?;
        }
        Ok(())
    };
    let outcome = Box::pin(work).await;
    lease.release().await;
    outcome
}

pub struct Removal<'a> {
    /// Its title and remarks.
    pub plan: Plan,
    pub steps: Vec<String>,
    /// Of its identity, for the caller to revoke.
    pub serial: Option<Serial>,
    cluster: &'a Cluster,
    agents: &'a Agents,
    purges: bool,
}

impl<'a> Removal<'a> {
    /// Changes nothing.
    pub async fn plan(cluster: &'a Cluster, agents: &'a Agents, purges: bool) -> Result<Self> {
        check_is_cluster_admin(cluster).await?;
        let mut plan = Plan::new("uninstall the controller");
        if deployment(cluster).await?.is_some_and(|found| !is_ours(&found)) {
            plan.blockers
                .push(Problem::blocked("it was installed by Helm, or by hand", "uninstall it the same way first"));
        }
        plan.require(check_none_is_left_out(cluster, true).await);
        let identity = trust::controller::load(cluster).await.ok().flatten();
        let serial = identity.filter(|it| it.principal.name == trust::controller::NAME).map(|it| it.serial);
        let mut steps = vec![
            "Stop its replicas".to_owned(),
            "Abort its rollouts, and finish their nodes in flight".into(),
            "Take its conditions, labels and image off the nodes".into(),
            format!("Delete its RBAC, and delete {}its identity", if serial.is_some() { "and revoke " } else { "" }),
        ];
        match purges {
            true => steps.push(format!("Delete the two CRDs, and so the policy and every Rollout, and the namespace {CONTROLLER_NAMESPACE} with all in it")),
            false => plan.notes.push("The policy, the Rollouts and its settings stay; --purge deletes them".into()),
        }
        plan.notes.push("Backups stay where they are".into());
        Ok(Self { plan, steps, serial, cluster, agents, purges })
    }

    /// Wherever it stops, the same command does the rest.
    pub async fn run(&self, say: impl Fn(&str)) -> Result<()> {
        let cluster = self.cluster;
        wind_down(cluster, self.agents, &say).await?;
        let nodes = all_nodes(cluster).await?;
        let homes: Vec<_> = nodes.values().filter(|node| homes::is_home(node)).collect();
        let remove = async |node: &&Arc<crate::nodes::NodeView>| {
            if let Err(problem) =
                async { self.agents.client(&node.name, node.address.as_deref())?.remove_controller_image().await }.await
            {
                say(&format!("its image stays on {}: {problem}", node.name));
            }
            homes::set_label(cluster, &node.name, false).await
        };
        ask_each(&homes, remove).await.into_iter().collect::<Result<()>>()?;
        let identity = vec![manifests::secret(trust::controller::SECRET)];
        manifests::delete(cluster, &[identity, items(RBAC)?, items(REJOIN)?, manifests::workload(false)?].concat())
            .await?;
        if self.purges {
            manifests::delete(cluster, &[vec![manifests::namespace(CONTROLLER_NAMESPACE)], items(CRDS)?].concat())
                .await?;
        }
        Ok(())
    }
}
