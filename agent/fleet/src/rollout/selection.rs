//! Which nodes a rollout is for.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_proto::{Code, Result};
use sha2::{Digest, Sha256};

use super::status::{NodePhase, Rollout, Target};
use crate::{
    Cluster, ask_each,
    cluster::{nodes, selector},
    job::JobKind,
};

#[derive(Clone, Debug)]
pub enum Selection {
    All,
    Labels(String),
    Names(Vec<String>),
    /// Those that match `selector`, which may be empty, and none of `except`.
    Rest {
        selector: String,
        except: Vec<String>,
    },
}

/// None is no error here.
async fn matching(cluster: &Cluster, selector: &str, except: &[String]) -> Result<Vec<Node>> {
    let mut all = match nodes::list(cluster, Some(selector).filter(|selector| !selector.is_empty())).await {
        Err(problem) if problem.code == Code::NotFound => Vec::new(),
        listed => listed?,
    };
    for other in except {
        selector::matches(other, &Default::default())?;
        all.retain(|node| selector::matches(other, node.labels()) == Ok(false));
    }
    Ok(all)
}

fn target(node: &Node, kind: &JobKind) -> Target {
    let control_plane = nodes::holds_quorum(node);
    Target {
        name: node.name_any(),
        control_plane,
        goes_last: control_plane && kind.spares_control_planes(),
        ..Target::default()
    }
}

impl Selection {
    /// Also what makes two selections the same.
    pub(super) fn describe(&self) -> String {
        let mut names = match self {
            Self::All => return "all nodes".into(),
            Self::Labels(selector) => return format!("nodes with {}", selector.trim()),
            Self::Names(names) => names.clone(),
            Self::Rest { selector, except } => {
                let most = if selector.is_empty() { Self::All } else { Self::Labels(selector.clone()) }.describe();
                return if except.is_empty() { most } else { format!("{most} but those with {}", except.join(" or ")) };
            }
        };
        names.sort();
        let digest = hex::encode(&Sha256::digest(names.join(" "))[..4]);
        if names.len() <= 8 { names.join(", ") } else { format!("{} named nodes ({digest})", names.len()) }
    }

    pub(super) fn selector(&self) -> Option<String> {
        match self {
            Self::All => Some(String::new()),
            Self::Labels(selector) | Self::Rest { selector, .. } => Some(selector.clone()),
            Self::Names(_) => None,
        }
    }

    pub(super) fn except(&self) -> Vec<String> {
        if let Self::Rest { except, .. } = self { except.clone() } else { Vec::new() }
    }

    pub(super) async fn targets(&self, cluster: &Cluster, kind: &JobKind) -> Result<Vec<Target>> {
        let nodes = match self {
            Self::All => nodes::list(cluster, None).await?,
            Self::Labels(selector) => nodes::list(cluster, Some(selector)).await?,
            Self::Rest { selector, except } => matching(cluster, selector, except).await?,
            Self::Names(names) => {
                // Halfway through a job, only its record may know the node.
                let get = async |name: &String| match nodes::get(cluster, name).await {
                    Err(problem) if problem.code == Code::NotFound => {
                        crate::job::load(cluster, name).await?.map(|(record, _)| record.node).ok_or(problem)
                    }
                    found => found,
                };
                ask_each(names, get).await.into_iter().collect::<Result<_>>()?
            }
        };
        Ok(nodes.iter().map(|node| target(node, kind)).collect())
    }
}

/// Adds the nodes that the rollout's selector has come to match. Returns those not begun that it matches no longer.
pub async fn choose_again(cluster: &Cluster, rollout: &mut Rollout) -> Result<HashSet<String>> {
    let Some(selector) = rollout.header.selector.as_deref() else { return Ok(HashSet::new()) };
    let matched = matching(cluster, selector, &rollout.header.except).await?;
    let names: HashSet<_> = matched.iter().map(ResourceExt::name_any).collect();
    let known: HashSet<_> = rollout.targets.iter().map(|target| target.name.clone()).collect();
    let new = matched.iter().filter(|node| !known.contains(&node.name_any()));
    rollout.targets.extend(new.map(|node| target(node, &rollout.header.work.kind)));
    rollout.header.size = rollout.targets.len();
    let is_untouched = |target: &&Target| target.stage.is_due() || target.stage == NodePhase::Skipped;
    Ok(rollout
        .targets
        .iter()
        .filter(is_untouched)
        .map(|target| target.name.clone())
        .filter(|name| !names.contains(name))
        .collect())
}
