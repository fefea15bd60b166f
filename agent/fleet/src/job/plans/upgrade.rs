//! Upgrading Kubernetes on a node, in place or by a rejoin.

use std::fmt;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use nodeagent_engine::{Action, on_heap};
use nodeagent_proto as proto;
use nodeagent_proto::{
    Intent, OperationRequest, Overrides, Problem, Result, Side, State, Strategy, Version, VersionRequest,
};
use serde::{Deserialize, Serialize};

use super::{
    snapshot::plan_snapshot,
    sparing::{self, Sparing},
    upkeep::Upkeep,
};
use crate::{
    cluster::{
        nodes,
        pods::{full_name, is_mirror, volumes},
        token,
    },
    job::{
        draft::Draft,
        envelope::{Ending, Impact, Steps},
        family::Family,
        host_facts::HostFacts,
        kind::Kind,
        steps::{
            host::{Prepare, Replace, RestoreHost},
            recreate_node::RecreateNode,
        },
    },
    machines, skew,
};

/// What makes two upgrade commands the same job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Goal {
    pub version: VersionRequest,
    /// `None` picks by the size of the hop.
    pub strategy: Option<Strategy>,
    pub recreate_node: bool,
    pub clean_network: bool,
}

impl fmt::Display for Goal {
    /// As flags of `nodeagent upgrade`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "--to {} --strategy {}",
            self.version,
            self.strategy.map_or("auto".into(), |strategy| strategy.to_string())
        )?;
        let flags = [(self.recreate_node, " --recreate-node"), (self.clean_network, " --clean-network")];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, flag)| f.write_str(flag))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upgrade {
    pub goal: Goal,
    #[serde(default)]
    pub no_snapshot: bool,
    #[serde(default)]
    pub no_rollback: bool,
    #[serde(default)]
    pub cluster_kubelet_config: bool,
    /// Who wins where node and cluster have both changed a kubelet setting.
    #[serde(default)]
    pub kubelet_config_conflicts: Option<Side>,
    /// Go through with it even if the node is healthy at that version.
    #[serde(default)]
    pub again: bool,
    /// Ids of findings that are not to block it.
    #[serde(default)]
    pub ignore_findings: Vec<String>,
    #[serde(default)]
    pub overrides: Overrides,
    #[serde(default, skip_serializing_if = "Sparing::is_never")]
    pub sparing: Sparing,
    /// The cluster is on its way further, so a rollout leaves the workers that can wait for one more minor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_passing: bool,
    /// What shares its drain.
    #[serde(default, skip_serializing_if = "Upkeep::is_empty")]
    pub upkeep: Upkeep,
}

fn check_can_be_recreated(node: &Node) -> Result<()> {
    let why = if machines::owner_of(node).is_some() {
        "a Cluster API Machine owns it, and would be orphaned".to_owned()
    } else if let Some(finalizer) = node.finalizers().first() {
        format!("its finalizer {finalizer} would hold up the deletion")
    } else {
        return Ok(());
    };
    Err(Problem::blocked(format!("the Node cannot be recreated: {why}"), "leave out --recreate-node"))
}

/// A static pod's uid is a hash of the kubelet's own type for pods, which changes with the minor. Its volumes go by the uid.
pub(super) async fn check_static_pods(draft: &mut Draft) -> Result<()> {
    let pods = draft.pods().await?;
    let has_data = |pod: &&Pod| is_mirror(pod) && volumes(pod).any(|volume| volume.empty_dir.is_some());
    for pod in pods.iter().filter(has_data) {
        let detail =
            format!("the static pod {} has emptyDir data, which a kubelet of another minor deletes", full_name(pod));
        match draft.options.drain.delete_emptydir_data {
            true => draft.plan().warnings.push(detail),
            false => draft
                .plan()
                .blockers
                .push(Problem::blocked(detail, "move the data to a hostPath, or add --delete-emptydir-data")),
        }
    }
    Ok(())
}

impl Upgrade {
    pub fn to(goal: Goal) -> Self {
        Self {
            goal,
            no_snapshot: false,
            no_rollback: false,
            cluster_kubelet_config: false,
            kubelet_config_conflicts: None,
            again: false,
            ignore_findings: Vec::new(),
            overrides: Overrides::default(),
            sparing: Sparing::Never,
            is_passing: false,
            upkeep: Upkeep::default(),
        }
    }

    /// What both halves of the agent's work are told.
    pub(super) fn on_host(&self, draft: &Draft) -> proto::Upgrade {
        proto::Upgrade {
            version: self.goal.version.clone(),
            restore_point: draft.record.restore_point.clone(),
            no_rollback: self.no_rollback,
            cluster_kubelet_config: self.cluster_kubelet_config,
        }
    }

    /// Whether a node that is at the version has nothing left to do but, perhaps, to return to service.
    pub(super) async fn is_done(&self, draft: &Draft, to: Version) -> Result<bool> {
        let now = nodes::Summary::of(&draft.node);
        Ok(now.ready
            && now.kubelet_version == Some(to)
            && match &draft.earlier {
                None => !self.again,
                Some(_) if draft.earlier_family == Some(Family::Upgrade) => {
                    draft.was_done_before_record_was_lost(Replace::NAME).await?
                }
                // Marks that do not say whose they are may be of an upgrade that stopped halfway.
                Some(_) => !self.again && draft.earlier_family.is_some(),
            })
    }

    async fn plan_worker(&self, draft: &mut Draft, from: Version) -> Result<Steps> {
        let (cluster, name, goal) = (draft.cluster.clone(), draft.name.clone(), &self.goal);
        let (apiserver, discovery) = tokio::try_join!(cluster.oldest_apiserver(), token::discovery(&cluster))?;
        let apiserver = draft.context.rollout.as_ref().and_then(|rollout| rollout.apiserver).unwrap_or(apiserver);
        skew::check_target(goal.version.series(), apiserver)?;
        let strategy = skew::choose_strategy(
            goal.strategy,
            goal.recreate_node || goal.clean_network,
            from,
            goal.version.series(),
        )?;
        let is_rejoin = strategy == Strategy::Rejoin;

        let mut upgrade = self.on_host(draft);
        let ignored_checks = self.overrides.ignore_preflight_errors.clone();
        let request = OperationRequest {
            ignore_findings: self.ignore_findings.clone(),
            ignore_preflight_errors: ignored_checks.clone(),
            kubelet_config_conflicts: self.kubelet_config_conflicts,
            later_versions: draft.context.later_versions(),
            ..Intent::PrepareUpgrade { upgrade: upgrade.clone(), strategy, discovery: Some(discovery.clone()) }.into()
        };
        let on_host = draft.agent()?.plan(&request).await?;
        let facts = HostFacts::of(&on_host);
        let (exact, to) = facts.offer(&name)?;
        upgrade.version = exact.parse()?;
        draft.plan().title =
            format!("upgrade {name} from {from} to {to}, {}", if is_rejoin { "by rejoin" } else { "in place" });
        draft.plan().facts.extend([("package_version".into(), exact), ("strategy".into(), strategy.to_string())]);
        let mut steps = Steps::none();
        steps.ending = Ending::At(to);
        if self.is_done(draft, to).await? {
            draft
                .plan()
                .notes
                .push(format!("{name} is already Ready at {to}; --again goes through with it regardless"));
            return Ok(steps);
        }
        skew::remark(draft.plan(), from, to, apiserver);
        draft.take_remarks(&on_host);

        steps.impact = self.sparing.impact(draft, (from, to), &facts).await?;
        if is_rejoin {
            steps.impact = Impact::StopsPods;
        }
        steps.may_be_sick = self.again || goal.clean_network || facts.has_stale_network;
        if self.no_snapshot {
            draft.plan().warnings.push("No etcd snapshot is taken".into());
        } else if draft.context.rollout.is_none() {
            let snapshot = plan_snapshot(&cluster, &draft.agents, None).await;
            draft.plan().require(snapshot).map(|snapshot| steps.then(snapshot));
        }
        if is_rejoin {
            steps.mint_token();
        }
        steps
            .then(Prepare {
                upgrade: upgrade.clone(),
                strategy,
                discovery: discovery.clone(),
                switches_repository: on_host.step("switch-repository").is_some(),
                ignore_findings: self.ignore_findings.clone(),
                ignored_checks: ignored_checks.clone(),
                conflicts: self.kubelet_config_conflicts,
            })
            .then_drain();
        if goal.recreate_node {
            draft.record.plan.require(check_can_be_recreated(&draft.node));
            steps.then(RecreateNode { replace: true });
        }
        steps.then(Replace {
            upgrade,
            rejoin: is_rejoin.then_some(discovery),
            clean_network: goal.clean_network,
            ignored_checks,
        });
        if !self.no_rollback {
            if goal.recreate_node {
                steps.undo(RecreateNode::NAME, RecreateNode { replace: false });
            }
            steps.undo(Prepare::NAME, RestoreHost {});
            // After a pin, a restart brings up the installed kubelet, not the one that runs now.
            steps.version_if_undone =
                facts.kubelet_version.filter(|_| !draft.record.facts.follows_failure).or(Some(from));
        }
        Ok(steps)
    }
}

impl Kind for Upgrade {
    const NAME: &'static str = "upgrade";
    const FAMILY: Family = Family::Upgrade;

    fn title(&self) -> String {
        [vec![format!("upgrade to {}", self.goal.version)], self.upkeep.titles()].concat().join(", ")
    }

    fn command(&self, node: &str) -> String {
        let no_drain = if self.sparing == Sparing::OrRefuse { " --no-drain" } else { "" };
        format!("upgrade {node} {}{no_drain}{}", self.goal, self.upkeep.flags(true))
    }

    async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
        let Goal { strategy, recreate_node, clean_network, .. } = self.goal;
        if self.sparing == Sparing::OrRefuse && (strategy == Some(Strategy::Rejoin) || recreate_node || clean_network) {
            return Err(Problem::invalid(
                "a rejoin stops every pod, so it needs a drain",
                "leave out --no-drain, or the rejoin",
            ));
        }
        if let Some(distribution) = nodes::distribution(&draft.node) {
            let detail = format!("{} runs {distribution}, and this is for kubeadm nodes", draft.name);
            return Err(Problem::blocked(detail, "upgrade it through Rancher, or with its own installer"));
        }
        // A job that is under way must be let end.
        if let Some(machine) = machines::owner_of(&draft.node).filter(|_| draft.earlier_family != Some(Family::Upgrade))
        {
            return Err(Problem::blocked(
                format!(
                    "the Machine {machine} owns {}, and Cluster API would replace it at the old version",
                    draft.name
                ),
                "set the version in its MachineDeployment or control plane",
            ));
        }
        // Only a failure leaves a restore point that is older than the node's present state and still worth more.
        let is_given_up = draft.record.before.ready
            && draft.earlier.as_ref().is_some_and(|earlier| earlier.progress().state == State::Cancelled);
        let is_superseded = draft.earlier.as_ref().and_then(Self::of).is_some_and(|earlier| earlier.goal != self.goal)
            && draft.was_done_before_record_was_lost(Replace::NAME).await?;
        if let Some(failed) = draft
            .earlier
            .as_ref()
            .filter(|_| draft.earlier_family == Some(Family::Upgrade) && !is_given_up && !is_superseded)
        {
            draft.record.restore_point.clone_from(&failed.restore_point);
            draft.record.before.kubelet_version = failed.before.kubelet_version;
        }
        let from = draft.running_version()?;
        let mut steps = match draft.record.before.is_control_plane() {
            true => self.plan_control_plane(draft, from).await?,
            false => self.plan_worker(draft, from).await?,
        };
        let is_upgraded = steps.impact > Impact::None;
        if is_upgraded && from.series() != self.goal.version.series() {
            check_static_pods(draft).await?;
        }
        let more = on_heap(|| self.upkeep.plan(draft, &mut steps)).await?.join(", ");
        if let (Impact::ReplacesKubelet, Ending::At(to)) = (steps.impact, &steps.ending) {
            sparing::remark(draft, *to).await?;
        }
        if !more.is_empty() {
            let own = if is_upgraded { format!("{};", draft.record.plan.title) } else { format!("{}:", draft.name) };
            draft.record.plan.title = format!("{own} {more}");
        }
        Ok(steps)
    }

    fn examples() -> Vec<Self> {
        let example = |(strategy, recreate_node)| {
            Some(Self::to(Goal {
                version: "1.32.3".parse().ok()?,
                strategy: Some(strategy),
                recreate_node,
                clean_network: false,
            }))
        };
        let with_upkeep =
            example((Strategy::InPlace, false)).map(|it| Self { upkeep: super::maintain::example(true), ..it });
        let with_no_drain = example((Strategy::InPlace, false)).and_then(|it| {
            Some(Self {
                goal: Goal { version: "1.31.9".parse().ok()?, ..it.goal.clone() },
                sparing: Sparing::OrRefuse,
                ..it
            })
        });
        [(Strategy::InPlace, false), (Strategy::Rejoin, false), (Strategy::Rejoin, true)]
            .into_iter()
            .filter_map(example)
            .chain(with_upkeep)
            .chain(with_no_drain)
            .collect()
    }

    fn is_same(&self, other: &Self) -> bool {
        self.goal == other.goal && self.upkeep.is_same(&other.upkeep)
    }

    fn repeats(&self) -> bool {
        self.again
    }

    fn staging(&self) -> Option<Intent> {
        Some(Intent::StagePackages {
            version: self.goal.version.clone(),
            cluster_kubelet_config: self.cluster_kubelet_config,
        })
    }
}
