//! Updating agents: all are previewed, and then updated in growing waves until one fails.

use std::{path::Path, time::Duration};

use nodeagent_client::Client;
use nodeagent_daemon::{Guard, Host};
use nodeagent_fleet::{
    adopt::Binaries,
    ask_each,
    self_update::{Updated, Updater},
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

async fn roll(updater: &Updater<'_>, due: &[&Target], passed_over: &mut Vec<(String, Problem)>, ui: &Ui) -> Outcome {
    let (mut done, mut failures) = (0, Vec::new());
    let show = |target: &&Target, updated| match updated {
        Updated::Done { operation, was, now } => {
            done += 1;
            ui.print(&format!("{} updated: agent {now} answers, in place of {was}", target.name));
            ui.set_for(&target.name, "operation", operation);
            ui.set_for(&target.name, "version", now);
        }
        Updated::PassedOver(problem) => passed_over.push((target.name.clone(), problem)),
        Updated::Failed(operation) => {
            ui.set_for(&target.name, "operation", &operation);
            failures.extend(verdict(target, &operation).err());
        }
        Updated::Lost(problem) => failures.push(Failure::failed(problem).on(&target.name)),
    };
    updater.roll(due, |target| (target.name.clone(), target.client()), show).await;
    let Some(mut last) = failures.pop() else { return Ok(()) };
    failures.iter().for_each(|failure| ui::report(failure.node.as_deref(), &failure.problem));
    ui.print(&format!("Stopped, with {done} of {} updated.", due.len()));
    if last.exit == Exit::Refused && done > 0 {
        last.exit = Exit::Failed;
    }
    Err(last)
}

pub async fn run(args: &SelfUpdate, global: &Global, ui: &Ui) -> Outcome {
    let prepare = async {
        let targets = &args.changing.targets;
        let cluster = if targets.nodes.is_empty() { None } else { Some(global.cluster().await?) };
        Ok((targets.to_change(global).await?, Binaries::load(&args.binaries)?, cluster))
    };
    let (targets, binaries, cluster) = prepare.await.map_err(Failure::refused)?;
    let updater = Updater { binaries: &binaries, cluster: cluster.as_ref(), allow_downgrade: args.allow_downgrade };
    let plans = ask_each(&targets, async |target| updater.plan(&target.name, &target.client()?).await).await;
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
    // It restarts by itself as its node's new program.
    #[cfg(unix)]
    match futures::future::OptionFuture::from(cluster.as_ref().map(nodeagent_controller::install::refresh)).await {
        Some(Ok(true)) => ui.print("The controller has this release's CRDs and rights."),
        Some(Err(problem)) if problem.code != Code::Forbidden => {
            ui::warn(&format!("{problem}; run `nodeagent controller install`"))
        }
        _ => {}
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
