//! One function for each command.

mod add;
mod adopt;
mod audit;
mod backup_key;
mod bundle;
mod certs;
mod change;
mod cluster;
mod control_planes;
#[cfg(unix)]
mod controller;
mod daemonsets;
mod describe;
mod doctor;
mod edit;
mod etcd;
mod identity;
mod job;
mod machines;
mod maintenance;
mod nodes;
mod operations;
mod remove;
mod report;
mod revocations;
mod rollout;
mod rollouts;
mod self_update;
mod setup;
mod status;
mod trust;
mod upgrade;
mod upkeep;

use nodeagent_fleet::control_planes::RestoreOptions;
use nodeagent_proto::{Code, Intent, Problem, ServiceAction};

use crate::{
    args::{
        CertsCommand, Changing, Command, ConfigCommand, EtcdCommand, Format, Global, NetworkCommand, OsCommand,
        PackagesCommand, ServiceArgs, ServiceCommand,
    },
    failure::{Exit, Failure, Outcome},
    ui::Ui,
};

pub async fn run(command: Command, global: &Global, ui: &Ui) -> Outcome {
    if global.output == Format::Csv && !matches!(command, Command::Report(_)) {
        return Err(Failure::refused(Problem::invalid("only `report` prints CSV", "use -o json")));
    }
    let changes_nodes = matches!(command, Command::Add(_) | Command::Adopt(_) | Command::Join(_) | Command::Remove(_));
    let outcome = dispatch(command, global, ui).await;
    if !outcome
        .as_ref()
        .is_err_and(|failure| failure.exit == Exit::Interrupted || failure.problem.code == Code::Unreachable)
    {
        global.remember_nodes(changes_nodes).await;
    }
    outcome
}

async fn dispatch(command: Command, global: &Global, ui: &Ui) -> Outcome {
    let change = async |intent: Intent, changing: Changing| change::run(intent.into(), &changing, global, ui).await;
    let service = async |action, ServiceArgs { unit, changing }| {
        let unit = changing.targets.check_have(unit, global).await.map_err(Failure::refused)?;
        change(Intent::Service { action, unit }, changing).await
    };
    match command {
        Command::Init => identity::init(ui).map_err(Failure::failed),
        Command::Adopt(args) => adopt::adopt(&args, global, ui).await,
        Command::Identity(command) => identity::run(command, global, ui).await,
        Command::Install(args) => setup::install(&args, ui).await,
        Command::Uninstall(args) if args.changing.targets.local => setup::uninstall(&args, ui).await,
        Command::Uninstall(args) => adopt::uninstall(&args, global, ui).await,
        Command::Audit { targets, limit, since: None } => audit::run(&targets, limit.unwrap_or(20), global, ui).await,
        Command::Audit { targets, limit, since: Some(since) } => {
            audit::timeline(&targets, limit.unwrap_or(u32::MAX), since, global, ui).await
        }
        Command::Report(nodes) => report::run(&nodes, global, ui).await,
        Command::Os(OsCommand::Updates(targets)) => upkeep::updates(&targets, global, ui).await,
        Command::Os(OsCommand::Patch { all_updates, apply_config, maintain }) => {
            upkeep::maintain(&maintain, Some(all_updates), apply_config, global, ui).await
        }
        Command::Config(ConfigCommand::Diff { nodes, settings, .. }) => {
            upkeep::diff(&nodes, &settings, global, ui).await
        }
        Command::Config(ConfigCommand::Apply(args)) => upkeep::maintain(&args, None, true, global, ui).await,
        Command::Serve => nodeagent_daemon::serve().await.map_err(Failure::failed),
        Command::SelfUpdate(args) => self_update::run(&args, global, ui).await,
        Command::GuardUpdate => self_update::guard().await.map_err(Failure::failed),
        #[cfg(windows)]
        Command::RunKubelet => nodeagent_daemon::run_kubelet().await.map_err(Failure::failed),
        Command::ManPages { dir } => setup::man_pages(&dir).map_err(Failure::failed),
        Command::Completions { shell } => setup::completions(shell, ui),
        Command::Openapi => setup::openapi(ui),
        Command::Status(targets) => status::status(&targets, global, ui).await,
        Command::Doctor(args) => doctor::run(&args, global, ui).await,
        Command::Logs { unit, follow, lines, targets } => status::logs(unit, lines, follow, &targets, global, ui).await,
        Command::Service(ServiceCommand::Status { unit, targets }) => status::service(unit, &targets, global, ui).await,
        Command::Service(ServiceCommand::Start(args)) => service(ServiceAction::Start, args).await,
        Command::Service(ServiceCommand::Stop(args)) => service(ServiceAction::Stop, args).await,
        Command::Service(ServiceCommand::Restart(args)) => maintenance::restart(&args, global, ui).await,
        Command::Service(ServiceCommand::Enable(args)) => service(ServiceAction::Enable, args).await,
        Command::Service(ServiceCommand::Disable(args)) => service(ServiceAction::Disable, args).await,
        Command::Service(ServiceCommand::Create(args)) => {
            change(Intent::CreateService { unit: args.unit.unit }, args.changing).await
        }
        Command::Service(ServiceCommand::Delete(args)) => {
            change(Intent::DeleteService { unit: args.unit.unit }, args.changing).await
        }
        Command::Packages(PackagesCommand::List(targets)) => status::packages(&targets, global, ui).await,
        Command::Packages(PackagesCommand::Pin(args)) => maintenance::pin(&args, global, ui).await,
        Command::Packages(PackagesCommand::Unpin { containerd, changing }) => {
            change(if containerd { Intent::UnpinRuntime {} } else { Intent::UnpinPackages {} }, changing).await
        }
        Command::Reset(changing) => change(Intent::Reset {}, changing).await,
        Command::Join(join) => change::join(&join, global, ui).await,
        Command::Network(NetworkCommand::Clean(changing)) => change(Intent::CleanNetwork {}, changing).await,
        Command::Network(NetworkCommand::Restore { backup, changing }) => {
            change(Intent::RestoreNetwork { backup }, changing).await
        }
        Command::Certs(CertsCommand::List(targets)) => certs::list(&targets, global, ui).await,
        Command::Certs(CertsCommand::Renew(changing)) => certs::renew(&changing, global, ui).await,
        Command::Etcd(EtcdCommand::Status) => control_planes::status(global, ui).await,
        Command::Etcd(EtcdCommand::Defrag(consent)) => control_planes::defrag(consent, global, ui).await,
        Command::Etcd(EtcdCommand::Backup { to, keep, consent }) => {
            control_planes::backup(to, keep, consent, global, ui).await
        }
        Command::Etcd(EtcdCommand::Restore { source, gone, force, consent }) => {
            control_planes::restore(RestoreOptions { source, gone, force }, consent, global, ui).await
        }
        Command::Etcd(EtcdCommand::Snapshot { out, changing }) => {
            etcd::snapshot(out.as_deref(), &changing, global, ui).await
        }
        Command::Etcd(EtcdCommand::Verify { file, targets }) => etcd::verify(&file, &targets, global, ui).await,
        Command::Operations(command) => operations::run(command, global, ui).await,
        Command::Nodes(args) => nodes::run(&args, global, ui).await.map_err(Failure::failed),
        Command::Describe(args) => describe::run(&args, global, ui).await.map_err(Failure::failed),
        Command::Label(args) => edit::label(&args, global, ui).await,
        Command::Taint(args) => edit::taint(&args, global, ui).await,
        Command::Cordon { changing, why } => cluster::set_cordon(Some(&why), &changing, global, ui).await,
        Command::Uncordon(changing) => cluster::set_cordon(None, &changing, global, ui).await,
        Command::Drain { changing, why, drain } => cluster::drain(&changing, &why, &drain, global, ui).await,
        Command::Upgrade(args) => upgrade::upgrade(&args, global, ui).await,
        Command::Reboot(args) => maintenance::reboot(&args, global, ui).await,
        Command::Rollouts(command) => rollouts::run(command, global, ui).await,
        #[cfg(unix)]
        Command::Controller(command) => Box::pin(controller::run(command, global, ui)).await,
        Command::Add(args) => add::add(&args, global, ui).await,
        Command::Remove(args) => remove::run(&args, global, ui).await,
        Command::Machines(command) => machines::run(command, global, ui).await,
        Command::Daemonsets(command) => daemonsets::run(command, global, ui).await,
        Command::Rollback { changing, disruption } => upgrade::rollback(&changing, &disruption, global, ui).await,
    }
}
