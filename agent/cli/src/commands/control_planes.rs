//! etcd as a whole: its status, defragmenting, backups and restores.

use std::{num::NonZeroUsize, sync::Mutex};

use nodeagent_fleet::{
    Agents,
    control_planes::{Backup, ControlPlanes, Defragmentation, Event, Observer, Outline, Restoration, RestoreOptions},
    etcd::{keepers::Keepers, shelf::Shelf},
    inventory::Remembered,
};
use nodeagent_proto::{Code, Problem, Result, printable};

use super::rollout::default_backups;
use crate::{
    args::{Consent, Global},
    failure::{Exit, Failure, Outcome, interrupt},
    render::{self, text::to_stderr},
    ui::{Ui, warn},
};

/// Shows the plan, and says whether to go on.
pub fn agree(outline: &Outline, consent: Consent, ui: &Ui) -> Outcome<bool> {
    ui.preview_plan(&outline.plan, &outline.steps);
    ui.set("plan", &outline.plan);
    outline.plan.check_runnable().map_err(Failure::refused)?;
    Ok(!outline.steps.is_empty() && ui.agree(consent)?)
}

/// Shows the progress of work on several nodes. What an agent has begun goes on after Ctrl-C.
pub async fn watch<T>(work: impl AsyncFnOnce(Observer<'_>) -> Result<T>) -> Outcome<T> {
    let said = Mutex::new(std::collections::HashMap::new());
    let show = |event: Event<'_>| {
        let (node, line) = match event {
            Event::Step { node, summary } => (node, format!("{node}: {summary}")),
            Event::Note { node, text } => (node, format!("{node}:   {text}")),
            Event::Unguarded(why) => return warn(&format!("going on without the disruption budget: {why}")),
        };
        if said.lock().is_ok_and(|mut said| said.insert(node.to_owned(), line.clone()).as_ref() != Some(&line)) {
            to_stderr(&printable(&line));
        }
    };
    tokio::select! {
        outcome = work(&show) => outcome.map_err(|problem| Failure::new(Exit::Failed, problem)),
        () = interrupt() => {
            let problem = Problem::new(Code::Cancelled, "interrupted").state("each node finishes the step that it has begun");
            Err(Failure::new(Exit::Interrupted, problem.remedy("run the same command to finish")))
        }
    }
}

async fn find(global: &Global) -> Result<ControlPlanes> {
    let agents = global.fleet()?;
    ControlPlanes::find(agents, global.inventory().await?.as_ref()).await
}

/// Has `nodes://` know its nodes.
async fn placed(shelf: Shelf, choose: fn(&Agents, Vec<Remembered>) -> Keepers, global: &Global) -> Result<Shelf> {
    let (agents, mut nodes) = (global.fleet_quietly()?, global.inventory().await?.map_or(Vec::new(), |it| it.nodes));
    let given = agents.addresses.keys().filter(|name| nodes.iter().all(|node| node.name != **name));
    let given = given.map(|name| Remembered { name: name.clone(), address: None, labels: Default::default() });
    nodes.extend(given.collect::<Vec<_>>());
    Ok(shelf.kept_by(|| choose(&agents, nodes)))
}

pub async fn status(global: &Global, ui: &Ui) -> Outcome {
    let planes = find(global).await.map_err(Failure::failed)?;
    planes.silent.iter().for_each(|(node, problem)| warn(&format!("{node}: {problem}")));
    ui.set("etcd", planes.etcd());
    ui.print(&render::etcd::status(planes.etcd()));
    let stale: Vec<_> = planes.members.iter().filter(|member| member.etcd.superseded_by.is_some()).collect();
    stale.iter().for_each(|it| {
        warn(&format!("{0} runs a second cluster, from before a restore; see `nodeagent doctor {0}`", it.name))
    });
    let is_healthy = planes.etcd().is_healthy() && stale.is_empty();
    is_healthy.then_some(()).ok_or_else(|| Failure::new(Exit::Findings, Problem::failed("etcd is not healthy")))
}

pub async fn defrag(consent: Consent, global: &Global, ui: &Ui) -> Outcome {
    let planes = find(global).await.map_err(Failure::refused)?;
    let work = Defragmentation::plan(&planes).await.map_err(Failure::refused)?;
    if agree(&work.outline, consent, ui)? {
        let cluster = global.cluster().await;
        let after = watch(async |observer| work.run(cluster, observer).await).await?;
        ui.set("etcd", &after);
        ui.print(&render::etcd::status(&after));
    }
    Ok(())
}

pub async fn backup(
    to: Option<Shelf>,
    keep: Option<NonZeroUsize>,
    consent: Consent,
    global: &Global,
    ui: &Ui,
) -> Outcome {
    let planes = find(global).await.map_err(Failure::refused)?;
    let to = placed(to.unwrap_or_else(default_backups), Keepers::few, global).await.map_err(Failure::refused)?;
    let work = Backup::plan(&planes, &to, keep).await.map_err(Failure::refused)?;
    if agree(&work.outline, Consent { yes: true, ..consent }, ui)? {
        let done = watch(async |observer| work.run(observer).await).await?;
        ui.set("backup", &done);
        ui.print(&render::etcd::backup(&done));
    }
    Ok(())
}

pub async fn restore(mut options: RestoreOptions, consent: Consent, global: &Global, ui: &Ui) -> Outcome {
    let planes = find(global).await.map_err(Failure::refused)?;
    options.source = placed(options.source, Keepers::all, global).await.map_err(Failure::refused)?;
    let work = Restoration::plan(&planes, &options).await.map_err(Failure::refused)?;
    ui.set("losses", &work.losses);
    let agreed = agree(&work.outline, consent, ui);
    if !matches!(agreed, Ok(true)) {
        work.discard().await;
        return agreed.map(drop);
    }
    let done = watch(async |observer| work.run(observer).await).await;
    let done = done.map_err(|it| if it.problem.code == Code::Blocked { Failure::refused(it.problem) } else { it })?;
    ui.set("restore", &done);
    ui.print(&render::etcd::restored(&done));
    Ok(())
}
