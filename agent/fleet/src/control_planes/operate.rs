//! Showing and running the host operations of a command that keeps no journal of its own.

use std::time::Duration;

use nodeagent_client::{Client, outcome};
use nodeagent_engine::Notes;
use nodeagent_proto::{Change, Code, Intent, Operation, OperationRequest, Plan, Problem, Result};
use tokio::time::{Instant, sleep};

use super::members::Member;
use crate::{Agents, Cluster, cluster::lease::Holder, job::Budget, random_name};

const BUSY_LIMIT: Duration = Duration::from_secs(600);

pub enum Event<'a> {
    Step {
        node: &'a str,
        summary: &'a str,
    },
    Note {
        node: &'a str,
        text: &'a str,
    },
    /// The work goes on without the disruption budget, for this reason.
    Unguarded(&'a Problem),
}

pub type Observer<'a> = &'a (dyn Fn(Event<'_>) + Sync);

/// What a command will do. `plan` has its title and remarks.
pub struct Outline {
    pub plan: Plan,
    pub steps: Vec<String>,
}

impl Outline {
    pub(super) fn new(title: impl Into<String>) -> Self {
        Self { plan: Plan::new(title), steps: Vec::new() }
    }

    pub(super) fn take_remarks(&mut self, node: &str, plan: &Plan) {
        self.plan.notes.extend(plan.notes.iter().map(|text| format!("{node}: {text}")));
        self.plan.warnings.extend(plan.warnings.iter().map(|text| format!("{node}: {text}")));
        self.plan.blockers.extend(plan.blockers.iter().map(|problem| problem.clone().during(node)));
    }

    pub(super) fn add(&mut self, node: &str, plan: &Plan) {
        self.take_remarks(node, plan);
        self.steps.extend(plan.steps.iter().map(|step| format!("{node}: {}", step.summary)));
    }
}

/// One that an earlier run of the same command left with the agent.
async fn unfinished(agent: &Client, request: &OperationRequest) -> Result<Option<Operation>> {
    let latest = agent.operations(1).await?.pop();
    let is_alike = |earlier: &Intent| match (earlier, &request.intent) {
        (Intent::RestoreEtcd { restore: one, .. }, Intent::RestoreEtcd { restore: other, .. }) => {
            one.sha256 == other.sha256
        }
        (earlier, now) => earlier.kind() == now.kind(),
    };
    Ok(latest.filter(|it| !it.progress.state.is_final() && is_alike(&it.intent)))
}

pub(super) async fn preview(agent: &Client, request: &OperationRequest) -> Result<Plan> {
    match agent.plan(request).await {
        Err(busy) if matches!(busy.code, Code::Busy | Code::Parked) => match unfinished(agent, request).await? {
            Some(earlier) => Ok(earlier.plan),
            None => agent.plan(request).await,
        },
        answer => answer,
    }
}

/// Carries on with the same operation if the agent has it unfinished, and else starts it.
async fn begin(agent: &Client, request: &OperationRequest, key: &str) -> Result<Operation> {
    match unfinished(agent, request).await?.filter(|earlier| earlier.intent == request.intent) {
        Some(earlier) if earlier.progress.parked.is_some() => agent.resume(&earlier.id).await,
        Some(earlier) => Ok(earlier),
        None => agent.submit(request, key).await,
    }
}

/// Returns the operation if it has succeeded.
pub async fn operate(
    node: &str,
    agent: &Client,
    request: &OperationRequest,
    observer: Observer<'_>,
) -> Result<Operation> {
    let (key, started) = (format!("cli-{}", random_name(24)), Instant::now());
    let waiting = |problem: &Problem| observer(Event::Note { node, text: &format!("waiting: {problem}") });
    let begun = loop {
        match agent.patiently(&waiting, || begin(agent, request, &key)).await {
            Err(problem) if problem.code == Code::Busy && started.elapsed() < BUSY_LIMIT => waiting(&problem),
            answer => break answer?,
        }
        sleep(Duration::from_millis(500)).await;
    };
    let show = |event: &nodeagent_proto::Event| match &event.change {
        Change::StepStarted { step } => {
            observer(Event::Step { node, summary: begun.plan.step(step).map_or(step, |it| &it.summary) })
        }
        Change::Note { text, .. } => observer(Event::Note { node, text }),
        _ => {}
    };
    let ended = agent.follow(&begun.id, &show, &waiting).await?;
    outcome(&ended, node).map(|()| ended)
}

/// The same, with the node's name in its problem.
pub(super) async fn operate_on(
    member: &Member,
    request: &OperationRequest,
    observer: Observer<'_>,
) -> Result<Operation> {
    operate(&member.name, &member.agent, request, observer).await.map_err(|problem| problem.during(&member.name))
}

/// Does `work` under the cluster's disruption budget. A cluster that takes no writes has no job at work to collide with.
pub async fn within_budget<T>(
    cluster: Result<&Cluster>,
    agents: &Agents,
    observer: Observer<'_>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let budget = Budget::new(Holder::for_one_node(&agents.identity.principal.name));
    let (is_asked, taken) = (cluster.is_ok(), async { budget.acquire(cluster?, &Notes::new(|_| {})).await });
    match taken.await {
        Err(problem) if is_asked && matches!(problem.code, Code::Busy | Code::Forbidden) => {
            return Err(problem.during("taking the disruption budget"));
        }
        Err(problem) => observer(Event::Unguarded(&problem)),
        Ok(_) => {}
    }
    let outcome = work.await;
    budget.release().await;
    outcome
}
