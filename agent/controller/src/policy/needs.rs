//! What each pool lacks of what the policy declares. Pure.

use std::collections::{BTreeMap, BTreeSet};

use nodeagent_proto::{Version, VersionRequest};
use serde_json::json;

use super::pools::Pool;
use crate::{
    nodes::NodeView,
    resources::{Changes, Consent, KubernetesChange, Os, PolicySpec, RolloutSpec, State},
    view::{Memory, Offers},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Containerd,
    Kubernetes,
    Os,
}

impl Work {
    pub fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::Kubernetes => "kubernetes",
            Self::Os => "os",
        }
    }
}

pub struct Need<'a> {
    pub work: Work,
    pub pool: &'a Pool<'a>,
    /// Each node with why. One that someone has taken out is not among them.
    pub due: BTreeMap<String, String>,
    /// Those that are known to lack nothing.
    pub done: BTreeSet<String>,
    /// Every node that can be asked has been.
    pub is_known: bool,
    /// Neither a job nor a repository that does not answer hides what a node lacks.
    pub is_whole: bool,
    /// Workers wait for the control planes.
    pub may_begin: bool,
    pub spec: RolloutSpec,
    pub intent: String,
    /// As the policy declares it, since an upgrade may have taken a patch along.
    pub os: Option<Os>,
}

impl Need<'_> {
    pub fn is_met(&self) -> bool {
        let lacks_nothing = |node: &&NodeView| node.is_taken_out || self.done.contains(&node.name);
        self.is_whole && !self.done.is_empty() && self.pool.nodes.iter().all(lacks_nothing)
    }

    pub fn evidence(&self) -> String {
        crate::digest(&json!([self.intent, self.due]))
    }
}

/// Whether a node at this version has yet to reach that.
pub fn is_behind(runs: Version, wanted: &VersionRequest) -> bool {
    !wanted.is_older_than(runs) && !wanted.matches(&runs.to_string())
}

/// The next version on the way to the declared one. In place, nodes go one minor at a time, and the last first. With
/// rejoins, one Rollout for all nodes finds its own path, and several pools go as far as the oldest kubelet allows.
fn next_stop(
    declared: &VersionRequest,
    pools: &[Pool<'_>],
    memory: &Memory,
    may_rejoin: bool,
) -> Option<VersionRequest> {
    let lowest = |is_counted: fn(&NodeView) -> bool| {
        memory.nodes.values().filter(|node| is_counted(node)).filter_map(|node| Some(node.version?.series())).min()
    };
    let pools_with =
        |is_counted: fn(&&NodeView) -> bool| pools.iter().filter(|pool| pool.nodes.iter().any(is_counted)).count();
    let (major, oldest) = lowest(|_| true)?;
    let control_planes = lowest(|node| node.is_control_plane).map_or(oldest, |(_, minor)| minor);
    let minor = match () {
        () if !may_rejoin => oldest + 1,
        () if pools_with(|_| true) == 1 => u32::MAX,
        // Their apiservers must stay within one minor of each other.
        () if pools_with(|node| node.is_control_plane) > 1 => {
            (oldest + Version::MOST_BEHIND).clamp(control_planes, control_planes + 1)
        }
        () => (oldest + Version::MOST_BEHIND).max(control_planes),
    };
    if (major, minor) < declared.series() {
        return format!("{major}.{minor}").parse().ok();
    }
    if declared.names_a_patch() {
        return Some(declared.clone());
    }
    Some(memory.newest_patch.as_ref()?.value.map_or(declared.clone(), Into::into))
}

/// In the order that they go in: a later minor may need the later containerd, and workers try a patch before control planes.
pub fn needs<'a>(policy: &PolicySpec, pools: &'a [Pool<'a>], memory: &Memory, may_rejoin: bool) -> Vec<Need<'a>> {
    let stop = policy.kubernetes.as_ref().and_then(|declared| next_stop(&declared.version, pools, memory, may_rejoin));
    // A worker that can rejoin passes a stop by, unless the minor after it would leave it too far behind.
    let is_passing = may_rejoin
        && policy
            .kubernetes
            .as_ref()
            .zip(stop.as_ref())
            .is_some_and(|(declared, stop)| stop.series() < declared.version.series());
    let passes_by = |node: &NodeView, runs: Version, stop: &VersionRequest| {
        is_passing && !node.is_control_plane && runs.minor + Version::MOST_BEHIND > stop.series().1
    };
    let lags = |node: &NodeView| {
        node.version
            .zip(stop.as_ref())
            .is_some_and(|(runs, stop)| is_behind(runs, stop) && !passes_by(node, runs, stop))
    };
    let need = |work: Work, pool: &'a Pool<'a>, declared| {
        let RolloutSpec { selector, except, pace, drain, gates, .. } = &pool.rollout;
        let mut need = Need {
            work,
            pool,
            due: BTreeMap::new(),
            done: BTreeSet::new(),
            is_known: work != Work::Kubernetes || stop.is_some(),
            is_whole: work != Work::Kubernetes || memory.newest_patch.as_ref().is_none_or(|it| it.value.is_some()),
            may_begin: true,
            spec: pool.rollout.clone(),
            os: policy.os,
            // A field that a later release adds must not look like an edit, so it is an `Option`.
            intent: crate::digest(&super::without_nulls(json!([declared, selector, except, pace, drain, gates]))),
        };
        for node in &pool.nodes {
            let facts = memory.facts.get(&node.name);
            let offers: Option<&Offers> = facts.and_then(|facts| Some(&facts.offers.as_ref()?.value));
            let is_silent =
                facts.is_some_and(|it| it.is_unreachable() || it.health().is_some_and(|it| it.is_operating));
            let old_runtime =
                policy.containerd.as_ref().zip(node.containerd).filter(|(it, runs)| is_behind(*runs, &it.version));
            let why = match work {
                Work::Kubernetes => lags(node).then(|| format!("{:?} for {stop:?}", node.version)),
                Work::Containerd => {
                    offers.and_then(|it| it.containerd.clone()).or(old_runtime.map(|(_, runs)| runs.to_string()))
                }
                Work::Os => offers.and_then(|it| it.patch.clone()),
            };
            let is_asked = work == Work::Kubernetes || offers.is_some();
            need.is_known &= is_asked || is_silent || node.is_marked;
            need.is_whole &=
                !node.is_marked && (work == Work::Kubernetes || offers.is_none_or(|it| it.problem.is_none()));
            match why {
                Some(_) if node.is_taken_out && !node.is_control_plane => {}
                Some(why) => drop(need.due.insert(node.name.clone(), why)),
                None if work == Work::Kubernetes || offers.is_some_and(|it| it.problem.is_none()) => {
                    _ = need.done.insert(node.name.clone())
                }
                None => {}
            }
        }
        need
    };
    let mut ordered: Vec<_> = pools.iter().collect();
    ordered.sort_by_key(|pool| pool.nodes.iter().any(|node| node.is_control_plane));
    let mut all = Vec::new();
    for pool in ordered {
        if let Some(containerd) = &policy.containerd {
            let mut need = need(Work::Containerd, pool, json!(containerd));
            need.spec.changes.containerd = Some(containerd.clone());
            all.push(need);
        }
        let os = policy.os.map(|os| need(Work::Os, pool, json!(os)));
        if let Some(declared) = &policy.kubernetes {
            let mut need = need(Work::Kubernetes, pool, json!([declared, policy.approval]));
            let leads = pool.nodes.iter().any(|node| node.is_control_plane && lags(node));
            need.may_begin = leads || !memory.nodes.values().any(|node| node.is_control_plane && lags(node));
            // A control plane would get the patch before any canary.
            let shares_drain = !leads && os.as_ref().is_some_and(|os| !os.due.is_empty());
            need.is_known &= leads || os.as_ref().is_none_or(|os| os.is_known);
            let kubernetes = stop.clone().map(|version| KubernetesChange {
                version,
                rejoin: false,
                passing: is_passing,
                patch_disruption: declared.patch_disruption,
            });
            need.spec.changes = Changes { kubernetes, os: policy.os.filter(|_| shares_drain), ..Changes::default() };
            let is_minor = |node: &&NodeView| {
                node.version.zip(stop.as_ref()).is_some_and(|(runs, stop)| runs.series() < stop.series())
            };
            if policy.approval.minor == Consent::Manual && pool.nodes.iter().any(is_minor) {
                need.spec.state = State::Plan;
            }
            all.push(need);
        }
        all.extend(os.map(|mut need| {
            need.spec.changes.os = policy.os;
            need
        }));
    }
    all
}
