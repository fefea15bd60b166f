//! Updating agents: all are previewed, and then updated in growing waves until one fails.

use std::{path::Path, time::Duration};

use futures::future::join_all;
use nodeagent_client::Client;
use nodeagent_daemon::{Guard, Host};
use nodeagent_fleet::{
    adopt::Binaries,
    ask_each,
    self_update::{Due, Updater, waves},
};
use nodeagent_proto::{Code, LOCAL_SOCKET, Problem, Result};

use super::change::verdict;
use crate::{
    args::{Global, SelfUpdate},
    failure::{Exit, Failure, Outcome, interrupt},
    render::table,
    targets::Target,
    ui::{self, Ui},
};

async fn plan<'a>(updater: &Updater<'a>, target: &Target) -> Result<(Client, Due<'a>)> {
    let agent = target.client()?;
    updater.plan(&target.name, &agent).await.map(|due| (agent, due))
}

/// Gives back the reason to pass over a node that has stopped being idle since the preview.
async fn update(updater: &Updater<'_>, target: &Target, ui: &Ui) -> Outcome<Option<Problem>> {
    let started = async {
        let (agent, due) = plan(updater, target).await?;
        updater.start(&agent, &due).await.map(|id| (agent, due, id))
    };
    let (agent, due, id) = match started.await {
        Ok(started) => started,
        Err(problem) if matches!(problem.code, Code::Busy | Code::Parked | Code::Blocked) => return Ok(Some(problem)),
        Err(problem) => return Err(Failure::failed(problem).on(&target.name)),
    };
    let lost = |problem: Problem| {
        Failure::failed(problem.state("if its new agent is unhealthy, it goes back by itself")).on(&target.name)
    };
    let ended = agent.follow(&id, &|_| {}, &|_| {}).await.map_err(lost)?;
    ui.set_for(&target.name, "operation", &ended);
    verdict(target, &ended)?;
    let now = agent.status().await.map_err(lost)?.agent.map(|agent| agent.version).unwrap_or_default();
    ui.print(&format!("{} updated: agent {now} answers, in place of {}", target.name, due.version));
    ui.set_for(&target.name, "version", now);
    Ok(None)
}

async fn roll(updater: &Updater<'_>, due: &[&Target], passed_over: &mut Vec<(String, Problem)>, ui: &Ui) -> Outcome {
    let mut done = 0;
    for wave in waves(due) {
        let (outcomes, mut failures) =
            (join_all(wave.iter().map(|target| update(updater, target, ui))).await, Vec::new());
        for (target, outcome) in wave.iter().zip(outcomes) {
            match outcome {
                Ok(None) => done += 1,
                Ok(Some(problem)) => passed_over.push((target.name.clone(), problem)),
                Err(failure) => failures.push(failure),
            }
        }
        if let Some(mut last) = failures.pop() {
            failures.iter().for_each(|failure| ui::report(failure.node.as_deref(), &failure.problem));
            ui.print(&format!("Stopped, with {done} of {} updated.", due.len()));
            if last.exit == Exit::Refused && done > 0 {
                last.exit = Exit::Failed;
            }
            return Err(last);
        }
    }
    Ok(())
}

pub async fn run(args: &SelfUpdate, global: &Global, ui: &Ui) -> Outcome {
    let prepare = async {
        let targets = &args.changing.targets;
        let cluster = if targets.nodes.is_empty() { None } else { Some(global.cluster().await?) };
        Ok((targets.to_change(global).await?, Binaries::load(&args.binaries)?, cluster))
    };
    let (targets, binaries, cluster) = prepare.await.map_err(Failure::refused)?;
    let updater = Updater { binaries: &binaries, cluster: cluster.as_ref(), allow_downgrade: args.allow_downgrade };
    let plans = ask_each(&targets, async |target| plan(&updater, target).await.map(|(_, due)| due)).await;
    let (mut rows, mut due, mut passed_over, mut notes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (target, found) in targets.iter().zip(plans) {
        let action = match found {
            Ok(found) if found.plan.steps.is_empty() => format!("has this program already, {}", found.version),
            Ok(found) => {
                ui.set_for(&target.name, "plan", &found.plan);
                notes.extend(found.plan.notes.iter().map(|note| format!("  {}: {note}", target.name)));
                due.push(target);
                format!("replace agent {}", found.version)
            }
            Err(problem) => {
                passed_over.push((target.name.clone(), problem));
                "passed over; see below".into()
            }
        };
        ui.set_for(&target.name, "action", &action);
        rows.push(vec![format!("  {}", target.name), action]);
    }
    ui.preview(&format!("Plan: update agents\n{}", table(&[], rows)));
    notes.iter().take(5).for_each(|note| ui.preview(note));
    if !due.is_empty() {
        ui.preview("One goes first. Each goes back by itself unless it is healthy, and that stops the rest. No kubelet is touched.");
    }
    if due.is_empty() || !ui.agree(args.changing.consent)? {
        return ui.fail_for(passed_over, Failure::refused);
    }
    tokio::select! {
        rolled = roll(&updater, &due, &mut passed_over, ui) => rolled?,
        () = interrupt() => {
            let problem = Problem::new(Code::Cancelled, "interrupted").state("an update that has begun goes on by itself");
            return Err(Failure::new(Exit::Interrupted, problem.remedy("run the same command to finish")));
        }
    }
    ui.fail_for(passed_over, |problem| Failure::new(Exit::Failed, problem))
}

/// What the guard's service runs.
pub async fn guard() -> Result<()> {
    let (host, agent) = (Host::this_machine(), Client::local(Path::new(LOCAL_SOCKET))?);
    let status = || agent.status();
    let guard = Guard { host: &host, status, steady: Duration::from_secs(5), limit: Duration::from_secs(60) };
    nodeagent_daemon::as_guard(guard.run()).await
}
