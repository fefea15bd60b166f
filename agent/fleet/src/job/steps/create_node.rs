//! Making a new machine's Node before its kubelet can.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, api::PostParams};
use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_proto::{Effect, Problem};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CALLS, DONE};
use crate::{
    cluster::{cordon, marks, nodes},
    job::{context::JobContext, mark, record::essentials},
};

#[derive(Serialize, Deserialize)]
pub struct CreateNode {}

impl Action for CreateNode {
    type Context = JobContext;
    const NAME: &'static str = "enlist";

    fn summary(&self) -> String {
        "Create its Node, cordoned, with its labels and taints".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        CALLS
    }

    async fn run(&self, JobContext { cluster, node: name, claim, record, .. }: &JobContext, _: &Notes) -> StepResult {
        let (mut wanted, api, options) =
            (record.get().await.node.clone(), cluster.all::<Node>(), PostParams::default());
        wanted.metadata.uid = None;
        wanted.annotations_mut().insert(marks::CORDON_OWNER.into(), claim.rollout.clone());
        wanted.annotations_mut().insert(marks::JOB.into(), mark::write(&*record.get().await));
        cluster.ensure("creating the Node", &[409], || api.create(&options, &wanted)).await?;
        if !cordon::is_owned_by(&nodes::get(cluster, name).await?, &claim.rollout) {
            let taken =
                Problem::blocked(format!("someone else has made a Node {name} meanwhile"), "find out whose it is");
            return Err(Stop::Refused(taken));
        }
        // One from an earlier attempt has that attempt's labels and taints.
        let bring_up_to_date = |node: &Node| {
            let mut taints = node.spec.clone().and_then(|spec| spec.taints).unwrap_or_default();
            let own = wanted.spec.clone().and_then(|spec| spec.taints).unwrap_or_default();
            taints.retain(|has| !own.iter().any(|taint| (&taint.key, &taint.effect) == (&has.key, &has.effect)));
            Some(
                json!({"metadata": {"labels": wanted.labels(), "annotations": wanted.annotations()}, "spec": {"unschedulable": true, "taints": ([taints, own].concat())}}),
            )
        };
        cordon::edit(cluster, name, bring_up_to_date).await?;
        // From here on the Node is its own record, so a taint that a CNI lifts at its start is not put back.
        let made = essentials(&nodes::get(cluster, name).await?);
        record.update(|record| record.node = made).await?;
        DONE
    }
}
