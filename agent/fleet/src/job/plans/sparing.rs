//! Whether a kubelet can be replaced under the node's running pods.

use std::collections::BTreeSet;

use nodeagent_proto::{Problem, Result, Unit, Version};
use serde::{Deserialize, Serialize};

use crate::{
    Cluster,
    cluster::{
        marks,
        nodes::Node,
        pods::{full_name, is_finished},
    },
    job::{
        cover::{self, Exposed},
        draft::Draft,
        envelope::Impact,
        host_facts::HostFacts,
        record::Record,
        steps::{
            probe::is_probe,
            under_pods::{staying, unsuited},
        },
        store,
    },
    scheduling::resources::amounts,
};

/// Whether an upgrade spares the node's pods where it can.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sparing {
    #[default]
    Never,
    /// A new minor is drained for.
    InPatches,
    /// A new minor is refused.
    OrRefuse,
}

impl Sparing {
    pub fn is_never(&self) -> bool {
        *self == Self::Never
    }

    /// What replacing the kubelet in place does to the node. `facts` are of the agent's plan for it.
    pub(super) async fn impact(
        self,
        draft: &mut Draft,
        (from, to): (Version, Version),
        facts: &HostFacts,
    ) -> Result<Impact> {
        match (self, &facts.settings_that_need_a_drain) {
            (Self::OrRefuse, _) if from.series() != to.series() => Err(Problem::blocked(
                format!("from {from} to {to} is another minor, for which Kubernetes demands a drain"),
                "leave out --no-drain",
            )),
            _ if self.is_never() || from.series() != to.series() => Ok(Impact::Drains),
            (_, None) => Err(Problem::blocked(
                "its agent is too old to say whether running pods would outlive the new kubelet's settings",
                format!("run `nodeagent self-update {}`", draft.name),
            )),
            (_, Some(settings)) if !settings.is_empty() => Ok(drained(
                draft,
                format!("running pods may not outlive these changes of the kubelet's settings: {settings}"),
            )),
            _ => under_pods(draft, to).await,
        }
    }
}

/// Whether one of these is calm, or will be once its job in the same rollout has ended.
async fn is_to_be_had(cluster: &Cluster, among: &BTreeSet<String>, rollout: Option<&String>) -> Result<bool> {
    for name in among {
        let look = async {
            let Some(node) = cluster.get::<Node>(&cluster.all(), name).await? else { return Ok(false) };
            if !marks::has(&node) {
                return Ok(cover::is_calm(&node));
            }
            let is_ours = |record: Record| {
                rollout.is_some() && record.facts.rollout.as_ref() == rollout && record.progress().state.is_active()
            };
            // The job may have ended since the Node was read.
            Ok(store::load(cluster, name).await?.is_some_and(|(record, _)| is_ours(record))
                || cluster.get::<Node>(&cluster.all(), name).await?.as_ref().is_some_and(cover::is_calm))
        };
        let can_cover: Result<bool> = cluster.once(format!("cover by {name}"), look).await;
        if can_cover? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn drained(draft: &mut Draft, why: String) -> Impact {
    draft.plan().warnings.push(format!("It is drained all the same, since {why}"));
    Impact::Drains
}

/// With no drain, unless the start of a kubelet at this version would cost a pod or a Service's last endpoint.
pub(super) async fn under_pods(draft: &mut Draft, kubelet: Version) -> Result<Impact> {
    // With none running, no drain would end.
    if draft.host().await?.service(Unit::Kubelet).is_none_or(|kubelet| !kubelet.running) {
        return Ok(Impact::ReplacesKubelet);
    }
    let pods = draft.pods().await?;
    if let Some(why) = unsuited(&draft.node, staying(&pods)) {
        return Ok(drained(draft, why));
    }
    let room = draft.node.status.as_ref().and_then(|status| amounts(&status.allocatable).remove("pods"));
    let placed = pods.iter().filter(|pod| !is_finished(pod) && !is_probe(pod)).count();
    if room.is_some_and(|thousandths| placed as u128 >= thousandths / 1000) {
        return Ok(drained(draft, "it has no room for the probe pod".into()));
    }
    let lapsing = if cover::forgets_readiness(kubelet) { &pods[..] } else { &[] };
    for Exposed { service, is_local, elsewhere } in cover::exposed(&draft.cluster, &draft.name, lapsing).await? {
        let lapse = format!("kubelet {kubelet} starts by marking its pods unready");
        if is_local {
            return Ok(drained(
                draft,
                format!("Service {service} sends requests only to a node's own pods, and {lapse}"),
            ));
        } else if !is_to_be_had(&draft.cluster, &elsewhere, draft.record.facts.rollout.as_ref()).await? {
            return Ok(drained(
                draft,
                format!("Service {service} has no ready endpoint on another node in service, and {lapse}"),
            ));
        }
    }
    Ok(Impact::ReplacesKubelet)
}

/// For a plan that has come to need no drain.
pub(super) async fn remark(draft: &mut Draft, kubelet: Version) -> Result<()> {
    let pods = draft.pods().await?;
    let (names, plan) = (staying(&pods).map(full_name).collect::<Vec<_>>().join(", "), draft.plan());
    plan.title.push_str(", with no drain");
    plan.notes.extend((!names.is_empty()).then(|| format!("These pods stay, and so will predate the patch: {names}")));
    if cover::forgets_readiness(kubelet) && staying(&pods).any(cover::would_lapse) {
        plan.notes.push(
            "Pods with a readiness or startup probe are unready for a moment, while other nodes cover for them".into(),
        );
    }
    Ok(())
}
