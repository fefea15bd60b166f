//! A host operation whose whole request is known when the job is planned.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_proto::{
    Blueprint, Code, Effect, Intent, Operation, OperationRequest, Plan, Problem, Route, SecretFiles, Side, State,
    Undone,
};
use serde::{Deserialize, Serialize};

use super::{HOST_DEADLINE, node::Drain, on_host::verdict, under_pods::Mark};
use crate::job::context::JobContext;

/// A working node, after which a new one is set up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Model {
    pub node: String,
    pub address: Option<String>,
}

/// One that disrupts drains the node again first, if its job drains and the operation has not begun.
#[derive(Serialize, Deserialize)]
pub struct Operate {
    /// The step's id, and the last part of its idempotency key.
    pub name: String,
    pub summary: String,
    pub effect: Effect,
    pub intent: Intent,
    pub with_token: bool,
    pub ignore_findings: Vec<String>,
    /// For preparing an upgrade.
    #[serde(default)]
    pub conflicts: Option<Side>,
    /// For provisioning: the node that is asked for the blueprint's passwords, which the record must not hold.
    #[serde(default)]
    pub secrets_from: Option<Model>,
    /// For a join.
    #[serde(default)]
    pub external_cloud: bool,
    #[serde(default)]
    pub route: Option<Route>,
    /// For a control plane's join: the node whose keys are passed on, through this command's memory alone.
    #[serde(default)]
    pub keys_from: Option<Model>,
    #[serde(default)]
    pub ignored_checks: Vec<String>,
    /// For a reboot: how long the node may be away before it has failed.
    pub absence_seconds: Option<u64>,
}

impl Action for Operate {
    type Context = JobContext;
    const NAME: &'static str = "operate";

    fn summary(&self) -> String {
        self.summary.clone()
    }

    fn effect(&self) -> Effect {
        self.effect
    }

    fn deadline(&self) -> Duration {
        HOST_DEADLINE + Duration::from_secs(self.absence_seconds.unwrap_or(0))
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let record = context.record.get().await;
        let is_drained = record.progress().is_finished(Drain::NAME);
        if record.facts.stayed_away && context.agent.status().await.is_err() {
            return Err(Problem::failed("nothing was put back, since the node does not answer")
                .remedy("look at its console")
                .into());
        }
        let attempt = async {
            if self.effect >= Effect::Disrupts {
                context.drain_unless_begun(&self.name, notes).await?;
            }
            let ended = self.submit(context, notes).await?;
            let outputs =
                ended.progress.steps.iter().filter_map(|it| {
                    Some((it.id.replace("undo:", ""), serde_json::from_value(it.output.clone()).ok()?))
                });
            let undone: Vec<(String, Undone)> = outputs.filter(|(id, _)| id.starts_with("restore-")).collect();
            if !undone.is_empty() {
                context.record.amend(|record| record.facts.undone.extend(undone)).await;
            }
            match verdict(&ended, &context.node) {
                // The node served throughout, and has undone its part itself.
                Err(Stop::Failed(problem)) if ended.progress.state == State::RolledBack && !is_drained => {
                    context.record.amend(|record| record.facts.was_undone_on_host = true).await;
                    Err(Stop::Refused(problem))
                }
                verdict => verdict,
            }
        };
        let outcome = attempt.await;
        let first_own =
            record.plan.steps.iter().skip_while(|step| ![Drain::NAME, Mark::NAME].contains(&&*step.id)).nth(1);
        if matches!(outcome, Err(Stop::Refused(_))) && first_own.is_some_and(|step| step.id == self.name) {
            context.put_back_untouched().await?;
        }
        outcome
    }
}

impl Operate {
    pub fn new(name: &str, summary: impl Into<String>, effect: Effect, intent: Intent) -> Self {
        let (name, summary) = (name.into(), summary.into());
        Self {
            name,
            summary,
            effect,
            intent,
            with_token: false,
            ignore_findings: Vec::new(),
            conflicts: None,
            secrets_from: None,
            external_cloud: false,
            route: None,
            keys_from: None,
            ignored_checks: Vec::new(),
            absence_seconds: None,
        }
    }

    /// As the agent planned it.
    pub fn as_planned(name: &str, intent: Intent, on_host: &Plan) -> Self {
        let summaries: Vec<_> = on_host.steps.iter().map(|step| &*step.summary).collect();
        Self::new(name, summaries.join("; "), on_host.effect(), intent)
    }

    async fn submit(&self, context: &JobContext, notes: &Notes) -> Result<Operation, Stop> {
        let mut intent = self.intent.clone();
        if let (Intent::Provision { blueprint }, Some(model)) = (&mut intent, &self.secrets_from) {
            let asked = context.agents.client(&model.node, model.address.as_deref())?.blueprint().await;
            let during = format!("asking {} for its blueprint", model.node);
            let whole = asked.map_err(|problem| Stop::Refused(problem.during(during)))?;
            *blueprint = Blueprint { hosts: blueprint.hosts.clone(), ..whole };
        }
        let mut files = SecretFiles::default();
        if let Some(model) = &self.keys_from
            && !context.has_begun_on_node(&self.name, notes).await?
        {
            let asked = context.agents.client(&model.node, model.address.as_deref())?.shared_files(false).await;
            files = asked
                .map_err(|problem| Stop::Refused(problem.during(format!("asking {} for its keys", model.node))))?;
        }
        let request = OperationRequest {
            files,
            ignore_preflight_errors: self.ignored_checks.clone(),
            ignore_findings: self.ignore_findings.clone(),
            kubelet_config_conflicts: self.conflicts,
            external_cloud: self.external_cloud,
            route: self.route.clone(),
            ..intent.into()
        };
        let run = || context.run_on_node(&self.name, request.clone(), self.with_token, notes);
        let Some(seconds) = self.absence_seconds else { return run().await };
        let through_absence = async {
            loop {
                match run().await {
                    Err(Stop::Interrupted(problem)) if problem.code == Code::Unreachable => {}
                    outcome => return outcome,
                }
            }
        };
        if let Ok(outcome) = tokio::time::timeout(Duration::from_secs(seconds), through_absence).await {
            return outcome;
        }
        context.record.amend(|record| record.facts.stayed_away = true).await;
        let late = Problem::new(Code::Timeout, format!("the node is not back after {seconds} s: {}", notes.last()));
        Err(late.remedy("look at its console, or allow longer with --reboot-timeout").into())
    }
}
