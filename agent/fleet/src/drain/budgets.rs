//! PodDisruptionBudgets: whether they can let a drain end, and whether the pods that stay may be stopped.

use std::collections::BTreeSet;

use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    ResourceExt,
    api::ListParams,
    core::{Selector, SelectorExt},
};
use nodeagent_proto::{Plan, Problem, Result};

use crate::{
    Cluster,
    cluster::pods::{controller, full_name, is_custom, is_ready, phase},
    scheduling::elsewhere::Prospect,
};

const BYPASS: &str = "--disable-eviction ignores budgets";

pub struct Budget(PodDisruptionBudget);

/// Those in these pods' namespaces.
pub async fn around(cluster: &Cluster, pods: &[&Pod]) -> Result<Vec<Budget>> {
    let namespaces: BTreeSet<_> = pods.iter().filter_map(|pod| pod.namespace()).collect();
    let list = async |namespace: String| {
        let api = cluster.within::<PodDisruptionBudget>(&namespace);
        cluster.recently(api.resource_url(), cluster.list(&api, ListParams::default())).await
    };
    let all = futures::future::try_join_all(namespaces.into_iter().map(list)).await?;
    Ok(all.into_iter().flatten().map(Budget).collect())
}

impl Budget {
    pub fn name(&self) -> String {
        format!("{}/{}", self.0.namespace().unwrap_or_default(), self.0.name_any())
    }

    /// No selector matches nothing, and an empty one the whole namespace.
    pub fn covers(&self, pod: &Pod) -> bool {
        let selector = self.0.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()?).ok());
        self.0.namespace() == pod.namespace() && selector.is_some_and(|selector| selector.matches(pod.labels()))
    }

    /// How many more pods may go down now.
    pub fn allowed(&self) -> usize {
        self.0.status.as_ref().and_then(|status| status.disruptions_allowed.try_into().ok()).unwrap_or(0)
    }

    /// How many may be down when all others are healthy. `None` until its controller has counted them.
    pub fn at_best(&self) -> Option<usize> {
        let status = self.0.status.as_ref().filter(|status| status.expected_pods > 0)?;
        Some((status.expected_pods - status.desired_healthy).try_into().unwrap_or(0))
    }

    /// Operators such as Longhorn, CloudNativePG and Rook hold a budget until they see the cordon.
    fn is_steered(&self, pods: &[&Pod]) -> bool {
        self.0.owner_references().iter().chain(pods.iter().filter_map(|pod| controller(pod))).any(is_custom)
    }

    fn holds(&self, pod: &Pod) -> bool {
        let status = self.0.status.clone().unwrap_or_default();
        let policy = self.0.spec.as_ref().and_then(|spec| spec.unhealthy_pod_eviction_policy.as_deref());
        let lets_unready_go = policy == Some("AlwaysAllow") || status.current_healthy >= status.desired_healthy;
        self.covers(pod) && phase(pod) != "Pending" && (is_ready(pod) || !lets_unready_go)
    }
}

/// What a preview takes into account besides the pods.
#[derive(Clone, Copy, Default)]
pub struct Circumstances {
    /// What follows the drain stops whatever still runs on the node, as a reset or a reboot does.
    pub stops_pods: bool,
    /// Other nodes of the same rollout have been drained, which operators answer with budgets of a moment.
    pub is_mid_rollout: bool,
}

pub fn returning(budget: &Budget, pods: &[&Pod]) -> Problem {
    let names: Vec<_> = pods.iter().map(|pod| full_name(pod)).collect();
    Problem::blocked(
        format!(
            "disruption budget {} would be broken: {} tolerate the cordon, so they come back and would stop together",
            budget.name(),
            names.join(", ")
        ),
        format!("keep them off the node, or take away that toleration; {BYPASS}"),
    )
}

fn check_overlaps(budgets: &[Budget], pods: &[&Pod], waits: bool, plan: &mut Plan) {
    for pod in pods.iter().filter(|pod| phase(pod) != "Pending") {
        let covering: Vec<_> = budgets.iter().filter(|budget| budget.covers(pod)).collect();
        if covering.len() < 2 {
            continue;
        }
        let names = covering.iter().map(|budget| budget.name()).collect::<Vec<_>>().join(" and ");
        if waits || covering.iter().any(|budget| budget.is_steered(&[pod])) {
            plan.warnings.push(format!("{} must wait until one of the budgets {names} has gone", full_name(pod)));
        } else {
            let detail = format!(
                "disruption budgets {names} can never allow the drain: the apiserver evicts no pod that two cover, as they do {}",
                full_name(pod)
            );
            plan.blockers.push(Problem::blocked(detail, format!("delete or narrow one of them; {BYPASS}")));
        }
    }
}

/// `waits` is the caller's word that every budget will give way.
pub fn check(budgets: &[Budget], pods: &[(&Pod, Prospect)], waits: bool, around: Circumstances, plan: &mut Plan) {
    check_overlaps(
        budgets,
        &pods.iter().map(|(pod, _)| *pod).collect::<Vec<_>>(),
        waits || around.is_mid_rollout,
        plan,
    );
    for budget in budgets {
        let held = |wanted: &dyn Fn(Prospect) -> bool| -> Vec<&Pod> {
            pods.iter().filter(|(pod, prospect)| wanted(*prospect) && budget.holds(pod)).map(|(pod, _)| *pod).collect()
        };
        let all = held(&|_| true);
        let Some(first) = all.first() else { continue };
        let pinned = held(&|prospect| prospect == Prospect::Pinned);
        let back = held(&|prospect| prospect == Prospect::ComesBack);
        let status = budget.0.status.clone().unwrap_or_default();
        let (name, desired) = (budget.name(), status.desired_healthy);
        let is_steered = budget.is_steered(&all);
        match budget.at_best().filter(|_| !waits && !is_steered) {
            Some(0) if !around.is_mid_rollout => plan.blockers.push(Problem::blocked(
                format!("disruption budget {name} can never allow the drain: it wants {desired} of {} pods up", status.expected_pods),
                format!("add a replica or loosen the budget; if something lifts it at the cordon, add --wait-for-budgets; {BYPASS}"),
            )),
            Some(most @ 1..) if pinned.len() > most => plan.blockers.push(Problem::blocked(
                format!(
                    "disruption budget {name} can never allow the drain: it lets {most} of its pods be down, and {} can run on no other node",
                    pinned.len()
                ),
                format!("let them run elsewhere, or loosen the budget; if an autoscaler will add a node for them, add --wait-for-budgets; {BYPASS}"),
            )),
            Some(most @ 1..) if around.stops_pods && back.len() > most => plan.blockers.push(returning(budget, &back)),
            _ if budget.allowed() > 0 => {}
            _ if is_steered => plan.warnings.push(format!(
                "{} must wait for budget {name}, which its operator is expected to lift at the cordon",
                full_name(first)
            )),
            _ => plan.warnings.push(format!(
                "{} must wait for budget {name}: {} pods are healthy and it wants {desired}",
                full_name(first),
                status.current_healthy
            )),
        }
    }
}
