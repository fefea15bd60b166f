//! Which pool each node is in. The first that matches wins, and the rest are in `default`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::SelectorExt;
use nodeagent_fleet::rollout::{Calendar, Window};
use nodeagent_proto::Result;

use crate::{
    nodes::{NodeView, Nodes},
    resources::{PaceSpec, PolicySpec, RolloutSpec, selector},
};

pub struct Pool<'a> {
    pub name: String,
    pub nodes: Vec<&'a NodeView>,
    /// For its nodes, with no changes yet.
    pub rollout: RolloutSpec,
    policy: &'a PolicySpec,
}

impl Pool<'_> {
    pub fn calendar(&self) -> Calendar<'_> {
        Calendar { windows: &self.rollout.windows, freezes: &self.policy.freezes }
    }
}

pub fn pools<'a>(policy: &'a PolicySpec, nodes: &'a Nodes) -> Result<Vec<Pool<'a>>> {
    let (everything, no_pace) = (LabelSelector::default(), PaceSpec::default());
    let named = policy.pools.iter().map(|pool| (&*pool.name, &pool.selector, &pool.pace, &pool.windows[..]));
    let (mut left, mut all): (Vec<_>, Vec<Pool<'_>>) = (nodes.values().map(|node| &**node).collect(), Vec::new());
    for (name, given, pace, windows) in named.chain([("default", &everything, &no_pace, &[] as &[Window])]) {
        let members = selector(given)?;
        let rollout = RolloutSpec {
            selector: Some(given.clone()),
            except: all.iter().filter_map(|earlier| earlier.rollout.selector.clone()).collect(),
            pace: pace.over(&policy.pace),
            drain: policy.drain.clone(),
            windows: if windows.is_empty() { policy.windows.clone() } else { windows.into() },
            gates: policy.gates.clone(),
            ..RolloutSpec::default()
        };
        let nodes = left.extract_if(.., |node| members.matches(&node.labels)).collect();
        all.push(Pool { name: name.into(), nodes, rollout, policy });
    }
    Ok(all)
}
