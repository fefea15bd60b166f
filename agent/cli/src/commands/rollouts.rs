//! Seeing and steering rollouts. Looking takes only a kubeconfig.

use std::sync::Arc;

use nodeagent_fleet::{
    Cluster,
    rollout::{self, NodePhase, Phase, Resumption, Rollout, RolloutMeta, WindDown},
};
use nodeagent_proto::{Code, Problem, Result};

use super::rollout::{conclude, default_backups, drive, preview_and_drive};
use crate::{
    args::{Consent, Global, RolloutFlags, RolloutsCommand, WhichRollout},
    failure::{Exit, Failure, Outcome, interrupt},
    render::{self, Board},
    ui::Ui,
};

async fn find(which: &WhichRollout, global: &Global) -> Result<(Cluster, Rollout)> {
    let cluster = global.cluster().await?;
    rollout::find(&cluster, which.id.as_deref()).await.map(|found| (cluster, found))
}

fn in_flight(found: &Rollout) -> Option<String> {
    let names: Vec<_> =
        found.targets.iter().filter(|target| target.stage.is_busy()).map(|target| &*target.name).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

fn tell(header: RolloutMeta, found: Rollout, text: &str, ui: &Ui) {
    ui.print(&format!("Rollout {} is {}. {text}", header.id, header.phase));
    ui.set("rollout", Rollout { header, ..found });
}

async fn watch(which: &WhichRollout, global: &Global, ui: &Ui) -> Outcome {
    let ((cluster, found), board) = (find(which, global).await.map_err(Failure::failed)?, Arc::new(Board::new()));
    let display = board.clone();
    let ended = tokio::select! {
        ended = rollout::watch(&cluster, &found.header.id, |now| board.follow(now), move |text| display.say(None, text)) => ended.map_err(Failure::failed),
        () = interrupt() => Err(Failure::new(Exit::Interrupted, Problem::new(Code::Cancelled, "interrupted").state("the rollout goes on"))),
    };
    board.finish();
    conclude(&ended?, ui)
}

async fn pause(which: &WhichRollout, global: &Global, ui: &Ui) -> Result<()> {
    let (cluster, found) = find(which, global).await?;
    let header = rollout::pause(&cluster, &found.header.id, &global.own_name()).await?;
    let finishing = in_flight(&found).map(|names| format!(" In flight, and not held up: {names}.")).unwrap_or_default();
    tell(header, found, &format!("No further node starts until `nodeagent rollouts resume`.{finishing}"), ui);
    Ok(())
}

async fn resume(which: &WhichRollout, flags: &RolloutFlags, consent: Consent, global: &Global, ui: &Ui) -> Outcome {
    let (cluster, found) = find(which, global).await.map_err(Failure::refused)?;
    let plan = async {
        rollout::resume(&cluster, global.fleet_quietly(), &found, flags.pace(found.header.pace.clone()), flags.local()?)
            .await
    };
    let driver = match plan.await.map_err(Failure::refused)? {
        Resumption::Planned(planned) => {
            return preview_and_drive(*planned, consent, &global.fleet().map_err(Failure::refused)?, ui).await;
        }
        Resumption::Driven { driver } => driver,
    };
    let header = match consent.dry_run {
        true => found.header.clone(),
        false => rollout::unpause(&cluster, &found.header.id, &global.own_name()).await.map_err(Failure::refused)?,
    };
    tell(header, found, &format!("{driver} is driving it; follow it with `nodeagent rollouts watch`."), ui);
    Ok(())
}

async fn abort(which: &WhichRollout, consent: Consent, global: &Global, ui: &Ui) -> Outcome {
    let (cluster, found) = find(which, global).await.map_err(Failure::refused)?;
    let (id, waiting) = (&found.header.id, found.count(|stage| stage == NodePhase::Waiting));
    if found.header.phase == Phase::Succeeded {
        return Err(Failure::refused(Problem::blocked(
            format!("rollout {id} has already succeeded"),
            "`nodeagent rollback NODE` takes a worker's upgrade back",
        )));
    }
    let finishing = in_flight(&found).map(|names| format!("Finish what is in flight: {names}"));
    let steps: Vec<_> =
        [format!("Start no further node, which leaves out {waiting}")].into_iter().chain(finishing).collect();
    ui.preview_steps(&format!("abort rollout {id} ({})", found.header.title()), &steps);
    if !ui.agree(consent)? {
        return Ok(());
    }
    let aborted = rollout::abort(&cluster, id, &global.own_name()).await.map_err(Failure::refused)?;
    let rest = rollout::wind_down(&cluster, global.fleet_quietly(), &aborted, Some(default_backups())).await;
    let driver = match rest.map_err(Failure::failed)? {
        WindDown::Driven { driver } => Some(driver),
        WindDown::Planned(planned) => {
            drive(*planned, &global.fleet().map_err(Failure::failed)?, ui).await.map(|_| None)?
        }
        WindDown::Nothing => None,
    };
    let found = rollout::find(&cluster, Some(id)).await.map_err(Failure::failed)?;
    let text = match (driver, in_flight(&found)) {
        (Some(driver), Some(names)) => format!("{driver} finishes {names}."),
        // It may still be putting back a node that it prepared, so a report would come too soon.
        (Some(driver), None) => format!("{driver} is ending it; `nodeagent rollouts watch` waits for that."),
        (None, _) => format!("\n\n{}", render::rollout::report(&found, None)),
    };
    tell(found.header.clone(), found, &text, ui);
    Ok(())
}

pub async fn run(command: RolloutsCommand, global: &Global, ui: &Ui) -> Outcome {
    match command {
        RolloutsCommand::List => {
            let all = async { rollout::list(&global.cluster().await?).await }.await.map_err(Failure::failed)?;
            ui.print(&render::rollout::list(&all));
            ui.set("rollouts", all);
            Ok(())
        }
        RolloutsCommand::Show(which) => {
            let (_, found) = find(&which, global).await.map_err(Failure::failed)?;
            let bars = render::timeline::bars(&found.targets).map(|bars| format!("\n\n{bars}")).unwrap_or_default();
            ui.print(&(render::rollout::report(&found, None) + &bars));
            ui.set("seconds_left", found.seconds_left().filter(|_| found.header.phase.is_active()));
            ui.set("rollout", found);
            Ok(())
        }
        RolloutsCommand::Watch(which) => watch(&which, global, ui).await,
        RolloutsCommand::Pause(which) => pause(&which, global, ui).await.map_err(Failure::refused),
        RolloutsCommand::Resume { which, consent, flags, management } => {
            management.attach(global).await.map_err(Failure::refused)?;
            resume(&which, &flags, consent, global, ui).await
        }
        RolloutsCommand::Abort { which, consent, management } => {
            management.attach(global).await.map_err(Failure::refused)?;
            abort(&which, consent, global, ui).await
        }
    }
}
