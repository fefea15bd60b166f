//! Putting the agent on other machines, and taking it off.

use std::cell::RefCell;

use nodeagent_fleet::adopt::{Adopter, Binaries, Machine, Visits, Way};
use nodeagent_proto::{Code, Deed, DeedKind, Problem, Result, VERSION};

use super::{revocations, setup::what_is_kept};
use crate::{
    args::{Adopt, Global, Nodes, PodFlags, Uninstall},
    failure::{Exit, Failure, Outcome, interrupt},
    render::table,
    targets::home,
    ui::Ui,
};

impl PodFlags {
    async fn visits(&self, global: &Global) -> Result<Visits> {
        Ok(Visits { cluster: global.cluster().await?, namespace: self.namespace.clone(), image: self.image.clone() })
    }

    fn note(&self) -> String {
        let Self { namespace, image } = self;
        format!("Each of those runs a privileged pod of {image} in {namespace}, which is deleted afterwards.")
    }
}

async fn find(nodes: &Nodes, visits: &Visits) -> Result<Vec<Machine>> {
    Ok(nodes.find(&visits.cluster).await?.into_iter().map(Machine::of).collect())
}

/// No pod outlives the command, not even at Ctrl-C. Those that a killed one left go first.
async fn leaving_no_pod(visits: Option<&Visits>, names: &[String], work: impl Future<Output = Result<()>>) -> Outcome {
    let sweep = async || match visits {
        Some(visits) => visits.sweep(names).await.map_err(Failure::failed),
        None => Ok(()),
    };
    sweep().await?;
    tokio::select! { done = work => return done.map_err(Failure::failed), () = interrupt() => {} }
    sweep().await?;
    let problem = Problem::new(Code::Cancelled, "interrupted").state("some nodes may not be done; no pod is left");
    Err(Failure::new(Exit::Interrupted, problem.remedy("run the same command to finish")))
}

async fn prepare(args: &Adopt, global: &Global) -> Result<(Adopter, Vec<Machine>)> {
    let (nodes, agents) = (&args.changing.nodes, global.fleet()?);
    let (visits, machines) = if nodes.is_empty() && !agents.addresses.is_empty() {
        (None, agents.addresses.keys().map(|name| Machine { name: name.clone(), node: None }).collect())
    } else {
        nodes.check_given()?;
        let visits = args.pod.visits(global).await?;
        let machines = find(nodes, &visits).await?;
        (Some(visits), machines)
    };
    let binaries = Binaries::load(&args.binaries)?;
    Ok((Adopter { agents, home: home(), binaries, visits, force: args.force }, machines))
}

fn describe(way: &Result<Way>) -> String {
    match way {
        Ok(Way::Leave(why)) => why.clone(),
        Ok(Way::Pod(None)) => {
            "install the agent, certify a key made there, and open its port if firewalld or ufw is active".into()
        }
        Ok(Way::Pod(Some(version))) => format!("replace agent {version}"),
        Ok(Way::Token(_)) => "use up its token, and certify a key made there".into(),
        Err(_) => "cannot be adopted; see below".into(),
    }
}

/// A node that is down does not keep the agent from the others.
pub async fn adopt(args: &Adopt, global: &Global, ui: &Ui) -> Outcome {
    let (mut adopter, machines) = prepare(args, global).await.map_err(Failure::refused)?;
    let newcomers: Vec<_> = machines.iter().map(|machine| &*machine.name).collect();
    let survey = revocations::gather(&adopter.agents, &newcomers, global).await;
    adopter.agents.identity.revoked = survey.merged.clone();
    let ways = adopter.plan(&machines).await.map_err(Failure::refused)?;
    let (mut rows, mut due, mut problems) = (Vec::new(), Vec::new(), Vec::new());
    for (machine, way) in machines.iter().zip(&ways) {
        ui.set_for(&machine.name, "action", describe(way));
        rows.push(vec![format!("  {}", machine.name), describe(way)]);
        match way {
            Ok(Way::Leave(_)) => {}
            Ok(way) => due.push((machine, way)),
            Err(problem) => problems.push((machine.name.clone(), problem.clone())),
        }
    }
    ui.preview(&format!("Plan: adopt, with nodeagent {VERSION}\n{}", table(&[], rows)));
    if due.iter().any(|(_, way)| matches!(way, Way::Pod(_))) {
        ui.preview(&args.pod.note());
    }
    let has_work = !due.is_empty();
    revocations::learned_steps(&survey).iter().filter(|_| has_work).for_each(|step| ui.preview(step));
    if args.changing.consent.dry_run || (!has_work && !problems.is_empty()) {
        return ui.fail_for(problems, Failure::refused);
    }
    if has_work {
        ui.agree(args.changing.consent)?;
        survey.merged.add_to(&home()).map_err(Failure::refused)?;
    }
    let (problems, adopted) = (RefCell::new(problems), RefCell::new(Vec::new()));
    let done = |name: &str, outcome: Result<String>| match outcome {
        Ok(version) => {
            let node = machines.iter().find(|machine| machine.name == name).and_then(|machine| machine.node.as_ref());
            let deed = Deed { kind: DeedKind::Adopt, node: name.into(), detail: format!("with agent {version}") };
            adopted
                .borrow_mut()
                .push((node.and_then(|node| nodeagent_fleet::cluster::nodes::Summary::of(node).address), deed));
            ui.print(&format!("{name} adopted: agent {version} answers over mTLS"));
            ui.set_for(name, "version", version);
        }
        Err(problem) => problems.borrow_mut().push((name.to_owned(), problem)),
    };
    let names: Vec<_> = machines.iter().map(|machine| machine.name.clone()).collect();
    leaving_no_pod(adopter.visits.as_ref(), &names, adopter.run(&due, done)).await?;
    global.record(&adopted.take()).await;
    ui.fail_for(problems.into_inner(), |problem| Failure::new(Exit::Failed, problem))
}

pub async fn uninstall(args: &Uninstall, global: &Global, ui: &Ui) -> Outcome {
    let prepare = async {
        let nodes = &args.changing.targets.nodes;
        if nodes.is_empty() {
            let remedy =
                "give a node's name, -l SELECTOR or --all; on a machine in no cluster, run it there with --local";
            return Err(Problem::blocked("no target is named", remedy));
        }
        let visits = args.pod.visits(global).await?;
        find(nodes, &visits).await.map(|machines| (visits, machines))
    };
    let (visits, mut machines) = prepare.await.map_err(Failure::refused)?;
    for machine in machines.extract_if(.., |machine| machine.is_windows()) {
        ui.preview(&format!("{} runs Windows, and is left out: remove the agent on the machine itself.", machine.name));
    }
    let names: Vec<_> = machines.iter().map(|machine| machine.name.clone()).collect();
    ui.preview_steps("remove the agent", &[format!("Remove its unit, identity and binary from {}", names.join(", "))]);
    ui.preview(&format!("{}\n{}", args.pod.note(), what_is_kept(args.purge)));
    let checks =
        visits.check_all(&machines.iter().filter_map(|machine| machine.node.as_ref()).collect::<Vec<_>>()).await;
    let blockers = names.iter().zip(checks).filter_map(|(name, check)| Some((name.clone(), check.err()?)));
    ui.fail_for(blockers.collect(), Failure::refused)?;
    if !ui.agree(args.changing.consent)? {
        return Ok(());
    }
    let problems = RefCell::new(Vec::new());
    let done = |name: &str, outcome: Result<()>| match outcome {
        Ok(()) => {
            ui.print(&format!("{name} has no agent now"));
            ui.set_for(name, "removed", true);
        }
        Err(problem) => problems.borrow_mut().push((name.to_owned(), problem)),
    };
    let work = async {
        visits.uninstall(&names, nodeagent_daemon::BINARY, args.purge, done).await;
        Ok(())
    };
    leaving_no_pod(Some(&visits), &names, work).await?;
    ui.fail_for(problems.into_inner(), |problem| Failure::new(Exit::Failed, problem))
}
