//! Beginning a rollout: one preview, one question, and then the drive to its end.

use std::{path::PathBuf, sync::Arc, time::Duration};

use nodeagent_fleet::{
    Agents, ask_each,
    etcd::shelf::Shelf,
    job::JobSpec,
    rollout::{self, Check, Gate, Local, Pace, Planned, Request, Rollout, RolloutRunner, Selection},
};
use nodeagent_proto::{Code, Problem, Result};

use crate::{
    args::{Consent, GateFlags, Global, Nodes, RolloutFlags},
    failure::{Exit, Failure, Outcome, interrupt},
    render::{self, Board},
    ui::Ui,
};

/// Not in the identity directory, which holds the key to them.
pub fn default_backups() -> Shelf {
    let given = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let data = given.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".local/share"));
    Shelf::Folder(data.join("nodeagent/backups"))
}

impl GateFlags {
    fn gate(&self) -> Result<Gate> {
        let parse = |headers: &[String]| headers.iter().map(|text| text.parse()).collect::<Result<Vec<_>>>();
        let (headers, statuses) = (parse(&self.gate_header)?, self.gate_status.clone());
        let http = self.gate_url.clone().map(|url| Check::Http { url, headers, statuses });
        let headers = parse(&self.gate_prometheus_header)?;
        let query = self.gate_prometheus.clone().zip(self.gate_query.clone());
        let prometheus = query.map(|(url, query)| Check::Prometheus { url, headers, query });
        let single = [http, self.gate_command.clone().map(Check::Command), prometheus].into_iter().flatten();
        Ok(Gate(single.chain(self.gate_object.iter().cloned().map(Check::Object)).collect()))
    }
}

impl RolloutFlags {
    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }

    /// `base`, with what is given here in its place.
    pub fn pace(&self, base: Pace) -> Pace {
        const A_WEEK: u64 = 7 * 24 * 3600;
        Pace {
            max_unavailable: self.max_unavailable.unwrap_or(base.max_unavailable),
            max_per: if self.max_per.is_empty() { base.max_per } else { self.max_per.clone() },
            max_failures: self.max_failures.unwrap_or(base.max_failures),
            canary: self.canary.clone().or(base.canary),
            canary_seconds: self.canary_wait.unwrap_or(base.canary_seconds),
            windows: if self.window.is_empty() { base.windows } else { self.window.clone() },
            freezes: if self.freeze.is_empty() { base.freezes } else { self.freeze.clone() },
            gate_seconds: self.gate.gate_timeout.unwrap_or(base.gate_seconds).min(A_WEEK),
            balancer_seconds: self.lb_wait.map(|seconds| seconds.min(A_WEEK)).or(base.balancer_seconds),
        }
    }

    pub fn local(&self) -> Result<Local> {
        let absolute = |dir: &PathBuf| {
            let text = std::path::absolute(dir).ok().and_then(|dir| dir.to_str().map(String::from));
            text.ok_or_else(|| Problem::invalid(format!("{dir:?} cannot be a --backup-dir"), "give a path in UTF-8"))
        };
        let backup_dir = self.backup_dir.as_ref().map(absolute).transpose()?;
        Ok(Local {
            gate: self.gate.gate()?,
            skip_gate: self.gate.skip_gate,
            backups: Some(default_backups()),
            backup_dir,
            ..Local::default()
        })
    }
}

/// The report, and the exit code that goes with it.
pub fn conclude(ended: &Rollout, ui: &Ui) -> Outcome {
    let outcome = ended.outcome();
    ui.set("rollout", ended);
    ui.print(&format!("\n{}", render::rollout::report(ended, outcome.as_ref().err().map(|(_, problem)| problem))));
    outcome.map_err(|(state, problem)| Failure::of(state, problem))
}

/// A node's name and address, and the id of the operation that was all of its job.
type Operated = (String, Option<String>, String);

/// Each node's entry, as the command for that node alone would have it. Taken as they come: thousands would be large.
fn record_reports(runner: &RolloutRunner, operated: &mut Vec<Operated>, ui: &Ui) {
    for report in runner.take_reports() {
        let (node, id) = (&report.before, report.operation().filter(|_| ui.is_json()));
        operated.extend(id.map(|id| (node.name.clone(), node.address.clone(), id)));
        ui.set_for(&node.name, "report", &report);
    }
}

async fn record_operations(operated: &[Operated], agents: &Agents, ui: &Ui) {
    let record = async |(node, address, id): &Operated| {
        if let Ok(agent) = agents.client(node, address.as_deref()) {
            ui.set_for(node, "operation", agent.operation(id).await.ok());
        }
    };
    ask_each(operated, record).await;
}

pub async fn drive(planned: Planned, agents: &Agents, ui: &Ui) -> Outcome<Rollout> {
    let board = Arc::new(Board::new());
    let display = board.clone();
    let runner = planned
        .begin(Arc::new(move |event| display.say(event.node(), &event.to_string())))
        .await
        .map_err(Failure::refused)?;
    let id = runner.view().header.id;
    board.say(None, &format!("rollout {id}: see or steer it from any machine with `nodeagent rollouts`"));
    let mut operated = Vec::new();
    let redraw = async {
        loop {
            record_reports(&runner, &mut operated, ui);
            runner.show(|rollout| board.draw(rollout));
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    };
    let ended = tokio::select! {
        ended = runner.run() => ended.map_err(|problem| (Exit::Failed, problem)),
        () = interrupt() => Err((Exit::Interrupted, Problem::new(Code::Cancelled, "interrupted"))),
        never = redraw => never,
    };
    runner.release().await;
    board.finish();
    ui.set("rollout", runner.view());
    record_reports(&runner, &mut operated, ui);
    record_operations(&operated, agents, ui).await;
    ended.map_err(|(exit, problem)| Failure::new(exit, runner.unfinished(problem)))
}

pub async fn preview_and_drive(planned: Planned, consent: Consent, agents: &Agents, ui: &Ui) -> Outcome {
    ui.set("plan", &planned.whole);
    ui.set("rollout", &planned.rollout);
    for target in &planned.rollout.targets {
        let idle =
            || nodeagent_proto::Plan { notes: vec![target.work.clone()], ..nodeagent_proto::Plan::new("nothing") };
        ui.set_for(&target.name, "plan", planned.plans.get(&target.name).cloned().unwrap_or_else(idle));
    }
    ui.preview(&render::rollout::preview(&planned));
    planned
        .check_runnable()
        .map_err(|(node, problem)| Box::new(Failure { node: node.map(Into::into), ..*Failure::refused(problem) }))?;
    if !planned.has_work() || !ui.agree(consent)? {
        return Ok(());
    }
    conclude(&drive(planned, agents, ui).await?, ui)
}

pub async fn run(
    work: JobSpec,
    nodes: &Nodes,
    flags: &RolloutFlags,
    consent: Consent,
    global: &Global,
    ui: &Ui,
) -> Outcome {
    let plan = async {
        nodes.check_given()?;
        let selection = match &nodes.selector {
            Some(selector) => Selection::Labels(selector.clone()),
            None if nodes.all => Selection::All,
            None => Selection::Names(nodes.unique_names()),
        };
        let request = Request { selection, work, pace: flags.pace(Pace::default()), local: flags.local()? };
        let (cluster, agents) = (global.cluster().await?, global.fleet()?);
        #[cfg(unix)]
        if let Some(freeze) = nodeagent_controller::active_freeze(&cluster).await {
            crate::ui::warn(&format!(
                "by the cluster's MaintenancePolicy {freeze}, which holds no command of a person's"
            ));
        }
        rollout::plan(&cluster, &agents, request).await.map(|planned| (planned, agents))
    };
    let (planned, agents) = plan.await.map_err(Failure::refused)?;
    preview_and_drive(planned, consent, &agents, ui).await
}
