//! Installing, removing and running the controller.

use std::path::{Path, PathBuf};

use nodeagent_controller::{
    Options,
    install::{Installation, Request},
    uninstall::{self, Removal},
};
use nodeagent_daemon::image::{self, Program};
use nodeagent_fleet::{Agents, adopt, trust};
use nodeagent_proto::{Code, Context, Problem, Result, VERSION, printable};

use super::trust as trust_commands;
use crate::{
    args::{Consent, ControllerCommand, Global, InstallController, Revoke, RunController},
    failure::{Exit, Failure, Outcome, interrupt},
    render::text::to_stderr,
    ui::{Ui, warn},
};

fn say(text: &str) {
    to_stderr(&printable(text));
}

async fn to_the_end(work: impl Future<Output = Result<()>>) -> Outcome {
    let unfinished = |problem: Problem| {
        let remedy = problem.remedy.clone().unwrap_or("run the same command".into());
        problem.state("it is unfinished, and the same command does the rest").remedy(remedy)
    };
    tokio::select! {
        done = Box::pin(work) => done.map_err(|problem| Failure::new(Exit::Failed, unfinished(problem))),
        () = interrupt() => Err(Failure::new(Exit::Interrupted, unfinished(Problem::new(Code::Cancelled, "interrupted")))),
    }
}

async fn install(args: &InstallController, global: &Global, ui: &Ui) -> Outcome {
    let (agents, cluster) =
        (global.fleet().map_err(Failure::refused)?, global.cluster().await.map_err(Failure::refused)?);
    let request = Request {
        settings: args.settings.as_deref(),
        may_rejoin: args.allow_rejoin,
        identity: args.identity.as_deref(),
        identity_only: args.identity_only,
    };
    let work = Installation::plan(&cluster, &agents, request).await.map_err(Failure::refused)?;
    ui.preview_plan(&work.plan, &work.steps);
    ui.set("plan", &work.plan);
    work.plan.check_runnable().map_err(Failure::refused)?;
    if ui.agree(args.consent)? {
        to_the_end(work.run(say)).await?;
        ui.print(match args.identity_only {
            true => {
                "The controller has its identity. Next, install the Helm chart in the namespace nodeagent-controller."
            }
            false => "The controller runs. Next: kubectl apply -f policy.yaml; kubectl get nodeagent",
        });
    }
    Ok(())
}

async fn remove(purges: bool, consent: Consent, global: &Global, ui: &Ui) -> Outcome {
    let (agents, cluster) =
        (global.fleet().map_err(Failure::refused)?, global.cluster().await.map_err(Failure::refused)?);
    let work = Removal::plan(&cluster, &agents, purges).await.map_err(Failure::refused)?;
    ui.preview_plan(&work.plan, &work.steps);
    ui.set("plan", &work.plan);
    work.plan.check_runnable().map_err(Failure::refused)?;
    if !ui.agree(consent)? {
        return Ok(());
    }
    to_the_end(work.run(say)).await?;
    ui.print("The controller is uninstalled.");
    let Some(serial) = work.serial else { return Ok(()) };
    let revocation =
        Revoke { name: None, role: None, serials: vec![serial.clone()], consent: Consent { yes: true, ..consent } };
    // Only a backup of etcd still has its key.
    if let Err(failure) = trust_commands::revoke(&revocation, global, ui).await {
        warn(&format!(
            "its identity is not revoked everywhere: {}; run `nodeagent identity revoke --serial {serial}`",
            failure.problem
        ));
    }
    Ok(())
}

async fn serve(args: RunController, global: &Global) -> Result<()> {
    let variable = |name| std::env::var(name).context(format!("--own-image needs ${name}"));
    let image_from =
        args.own_image.then(|| Ok::<_, Problem>((variable("NODE_NAME")?, variable("NODE_ADDRESS")?))).transpose()?;
    let options = Options { listen: args.listen, may_rejoin: args.allow_rejoin, image_from };
    nodeagent_controller::run(global.cluster().await?, options, interrupt()).await
}

async fn wind_down(global: &Global) -> Result<()> {
    let cluster = global.cluster().await?;
    let missing =
        || Problem::blocked("the controller has no identity", "run `nodeagent controller install --identity-only`");
    let identity = trust::controller::load(&cluster).await?.ok_or_else(missing)?;
    uninstall::wind_down(&cluster, &Agents::new(identity), say).await
}

fn write_image(out: &Path, files: Vec<PathBuf>) -> Result<()> {
    let program = |file: PathBuf| {
        let bytes = std::fs::read(&file).context(format!("reading {}", file.display()))?;
        let architecture = adopt::architecture(&bytes)
            .ok_or_else(|| Problem::invalid(format!("{} is no program", file.display()), "name one"))?;
        Ok(Program { file, architecture: architecture.into(), libraries: Vec::new() })
    };
    let programs = files.into_iter().map(program).collect::<Result<Vec<_>>>()?;
    image::write(&programs, &format!("nodeagent.internal/controller:{VERSION}"), out)
}

pub async fn run(command: ControllerCommand, global: &Global, ui: &Ui) -> Outcome {
    match command {
        ControllerCommand::Install(args) => install(&args, global, ui).await,
        ControllerCommand::Uninstall { purge, consent } => remove(purge, consent, global, ui).await,
        ControllerCommand::Run(args) => serve(args, global).await.map_err(Failure::failed),
        ControllerCommand::WindDown => Box::pin(wind_down(global)).await.map_err(|problem| {
            Failure::new(if problem.code == Code::Blocked { Exit::Refused } else { Exit::Failed }, problem)
        }),
        ControllerCommand::Image { out, programs } => write_image(&out, programs).map_err(Failure::failed),
    }
}
