//! The Nodes' conditions: maintenance and drains as in KEP-5683, whoever began them, and doctor's errors.
//! One that has never been true is absent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::api::{Patch, PatchParams};
use nodeagent_fleet::{Cluster, cluster::nodes::Node, for_each, job};
use nodeagent_proto::{Result, StepState, id};
use serde_json::{Value, json};

use crate::{
    controller::Controller,
    nodes::{DRAINED, DRAINING, IN_PROGRESS, NodeView, PLANNED, PROBLEM},
    resources::{Phase, State, Why, to_the_second, why},
    view::Facts,
};

const AT_ONCE: usize = 8;
/// Nodes in one go, so that thousands that are planned do not delay the news of a drain.
const BATCH: usize = 200;

/// By type. `None` is false, and one that is not known is left out.
type Wanted = BTreeMap<&'static str, Option<Why>>;

pub async fn patch(cluster: &Cluster, node: &str, conditions: Vec<Value>) -> Result<()> {
    let (api, options) = (cluster.all::<Node>(), PatchParams::default());
    let patch = Patch::Strategic(json!({"status": {"conditions": conditions}}));
    cluster
        .ensure(&format!("setting the conditions of {node}"), &[404], || api.patch_status(node, &options, &patch))
        .await
}

/// By ids alone: a finding's evidence has figures that change at every look.
fn problem(node: &NodeView, facts: &Facts) -> Option<Option<Why>> {
    let mut ids: Vec<_> = match &facts.health.as_ref()?.value {
        Ok(health) if health.is_operating => return None,
        Ok(health) => health.errors().map(|symptom| &*symptom.id).filter(|it| *it != id::NODE_CONDITION).collect(),
        Err(_) => vec![id::AGENT_UNREACHABLE],
    };
    ids.dedup();
    let capitalised = |word: &str| word.get(..1).unwrap_or_default().to_uppercase() + word.get(1..).unwrap_or_default();
    let reason = |first: &&str| first.split('-').map(capitalised).collect::<String>();
    Some(
        ids.first()
            .map(|first| why(&reason(first), format!("{}; see `nodeagent doctor {}`", ids.join(", "), node.name))),
    )
}

impl Controller {
    /// Each node that is due in a Rollout that will run, with that Rollout. `None` while one has yet to be planned.
    fn planned(&self) -> Option<BTreeMap<String, String>> {
        let (memory, mut all) = (self.memory(), BTreeMap::new());
        for seen in memory
            .view
            .as_ref()?
            .rollouts
            .iter()
            .rev()
            .filter(|seen| !seen.phase().is_final() && seen.phase() != Phase::Failed)
        {
            let name = || seen.resource.name().to_owned();
            match &seen.stored {
                Some(stored) => {
                    all.extend(stored.targets.iter().filter(|it| it.stage.is_due()).map(|it| (it.name.clone(), name())))
                }
                None if !seen.resource.spec.as_ref().is_ok_and(|spec| spec.state == State::Run) => {}
                None if memory.driving.is_some() && !memory.attempts.contains_key(seen.resource.uid()) => {}
                None => all.extend(
                    memory
                        .attempts
                        .get(seen.resource.uid())?
                        .preview
                        .iter()
                        .flat_map(|it| &it.due)
                        .map(|node| (node.clone(), name())),
                ),
            }
        }
        Some(all)
    }

    async fn of_job(&self, node: &NodeView) -> Result<Wanted> {
        let record = job::load(&self.cluster, &node.name).await?.map(|(record, _)| record);
        let (title, drain) =
            record.map_or(("a job has left its marks".into(), None), |it| (it.plan.title.clone(), it.drain_state()));
        let during = |state, reason| (drain == Some(state) && node.is_cordoned).then(|| why(reason, &title));
        let all = [
            (IN_PROGRESS, Some(why("NodeagentJob", &title))),
            (DRAINING, during(StepState::Started, "Draining")),
            (DRAINED, during(StepState::Finished, "Drained")),
        ];
        Ok(all.into())
    }

    /// Whoever began the job, and whatever has become of its rollout, as after a restore.
    async fn find_left_out(&self, marked: &[&Arc<NodeView>]) -> Result<()> {
        let view = self.view();
        let driven = view.rollouts.iter().filter_map(|seen| seen.stored.as_ref()).flat_map(|stored| &stored.targets);
        let busy: BTreeSet<_> = driven.filter(|target| target.stage.is_busy()).map(|target| &target.name).collect();
        let mut found = BTreeMap::new();
        for NodeView { name, .. } in
            marked.iter().map(|it| &***it).filter(|it| !it.is_taken_out && !busy.contains(&it.name))
        {
            let live = self.cluster.get(&self.cluster.all::<Node>(), name).await?;
            if let Some(finding) = job::abandoned(&self.cluster, name, live.as_ref()).await? {
                let since = self.memory().left_out.get(name).map_or(self.now(), |(since, _)| *since);
                found.insert(name.clone(), (since, format!("{name}: {}; {}", finding.evidence, finding.remedy)));
            }
        }
        self.memory().left_out = found;
        Ok(())
    }

    /// Writes only what has changed.
    pub(crate) async fn publish_conditions(&self) -> Result<()> {
        let (nodes, planned) = (self.nodes(), self.planned());
        let marked: Vec<_> = nodes.values().filter(|node| node.is_marked).collect();
        self.find_left_out(&marked).await?;
        let of_jobs = for_each(&marked, AT_ONCE, async |node| self.of_job(node).await).await;
        let mut of_jobs: BTreeMap<_, _> = marked.iter().map(|node| &node.name).zip(of_jobs).collect();
        let (now, mut due) = (to_the_second(self.now()), Vec::new());
        for node in nodes.values() {
            let mut wanted = match of_jobs.remove(&node.name) {
                Some(of_job) => of_job.unwrap_or_default(),
                None => [IN_PROGRESS, DRAINING, DRAINED].map(|kind| (kind, None)).into(),
            };
            let plan = |rollout: &String| why("RolloutPlanned", format!("it is due in Rollout {rollout}"));
            wanted.extend(planned.as_ref().map(|all| (PLANNED, all.get(&node.name).map(plan))));
            let found = self.memory().facts.get(&node.name).and_then(|facts| problem(node, facts));
            wanted
                .extend(found.filter(|_| !node.is_marked).map(|found| (PROBLEM, found.filter(|_| !node.is_taken_out))));
            wanted.retain(|kind, wanted| wanted.as_ref() != node.conditions.get(*kind));
            due.extend((!wanted.is_empty()).then_some((node, wanted)));
        }
        due.sort_by_key(|(_, wanted)| wanted.keys().all(|kind| *kind == PLANNED));
        due.truncate(BATCH);
        let write = async |(node, wanted): &(&Arc<NodeView>, Wanted)| {
            let condition = |(kind, why): (&&str, &Option<Why>)| {
                let (status, reason, message) =
                    why.as_ref().map_or(("False", "None", ""), |it| ("True", &it.reason, &it.message));
                let mut condition = json!({"type": kind, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": now});
                if why.is_some() != node.conditions.contains_key(*kind) {
                    condition["lastTransitionTime"] = json!(now);
                }
                condition
            };
            patch(&self.cluster, &node.name, wanted.iter().map(condition).collect()).await
        };
        for_each(&due, AT_ONCE, write).await.into_iter().collect()
    }
}
