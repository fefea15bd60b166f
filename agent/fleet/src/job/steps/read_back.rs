//! Reading settings back from the running kubelet and kernel. A file can say one thing, and a flag or the kernel another.

use std::time::Duration;

use kube::{api::GetParams, core::Request};
use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_proto::{Code, Context, Effect, Problem, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::{Instant, sleep, timeout};

use super::{CALLS, DONE};
use crate::{
    Cluster,
    job::{
        context::{JobContext, waiting},
        draft::Draft,
    },
};

/// Only the apiserver may ask a kubelet for this.
async fn running_kubelet(cluster: &Cluster, node: &str) -> Result<Map<String, Value>> {
    const ATTEMPT: &str = "asking the kubelet for its configuration";
    let request = Request::new(format!("/api/v1/nodes/{node}/proxy")).get("configz", &GetParams::default());
    let asked = timeout(Duration::from_secs(10), cluster.client.request_text(request.context(ATTEMPT)?));
    let text = asked.await.context(ATTEMPT)?.map_err(|error| match error {
        kube::Error::Api(status) => Problem::failed(format!("{ATTEMPT}: {}", status.message)),
        other => Problem::failed(format!("{ATTEMPT}: {other}")),
    })?;
    let found = serde_json::from_str::<Value>(&text).ok().and_then(|all| all["kubeletconfig"].as_object().cloned());
    found.ok_or_else(|| Problem::failed(format!("{ATTEMPT}: the answer has none")))
}

#[derive(Serialize, Deserialize)]
pub struct ReadBack {
    pub restore_point: String,
    pub asks_kubelet: bool,
}

impl ReadBack {
    /// A kubelet that cannot be asked now is not blamed for that afterwards.
    pub async fn plan(draft: &mut Draft, restore_point: &str, of_kubelet: bool) -> Self {
        let refusal = if of_kubelet { running_kubelet(&draft.cluster, &draft.name).await.err() } else { None };
        draft
            .plan()
            .warnings
            .extend(refusal.as_ref().map(|problem| format!("The kubelet's settings are not read back: {problem}")));
        Self { restore_point: restore_point.into(), asks_kubelet: of_kubelet && refusal.is_none() }
    }
}

impl Action for ReadBack {
    type Context = JobContext;
    const NAME: &'static str = "read-back";

    fn summary(&self) -> String {
        format!(
            "Read the settings back from the running {}",
            if self.asks_kubelet { "kubelet and kernel" } else { "node" }
        )
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        CALLS
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let (limit, started) = (Duration::from_secs(context.options.verify_seconds), Instant::now());
        let mut asked = nodeagent_proto::ReadBack { restore_point: self.restore_point.clone(), running_kubelet: None };
        while self.asks_kubelet && asked.running_kubelet.is_none() {
            // It waits out an apiserver that is away, which is no verdict on the node.
            context.restore_node(notes).await?;
            match running_kubelet(&context.cluster, &context.node).await {
                Ok(running) => asked.running_kubelet = Some(running),
                Err(problem) if started.elapsed() > limit => return Err(problem.into()),
                Err(problem) => {
                    notes.say(format!("waiting: {problem}"));
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
        match context.agent.patiently(&waiting(notes), || context.agent.read_back(&asked)).await {
            Ok(wrong) if !wrong.is_empty() => Err(Problem::failed(wrong.join("; "))
                .remedy("give the value as it is reported, or find what overrides it")
                .into()),
            // By its turn the node had them already, as after an upgrade.
            Err(problem) if problem.code != Code::NotFound => Err(problem.into()),
            _ => DONE,
        }
    }
}
