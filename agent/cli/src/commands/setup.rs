//! Putting the agent on this machine, and taking it off.

use std::{io::Read, path::Path};

use nodeagent_daemon::{Installation, Removal};
use nodeagent_pki::{Identity, Role};
use nodeagent_proto::{Context, Grant, Offer, Problem, Result, without_bom};
use serde_json::json;

use crate::{
    args::{self, Install, Uninstall},
    failure::{Failure, Outcome},
    ui::Ui,
};

fn read_token(file: &Path) -> Result<Identity> {
    let mut bytes = Vec::new();
    let read = match file.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(file).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    let remedy = "give --token-file the name of a file that holds the token, or - for standard input";
    read.context(format!("reading {}", file.display())).map_err(|problem| Problem::invalid(problem, remedy))?;
    Identity::from_token(&without_bom(&bytes))
}

fn ask_adopter(offer: &Offer) -> Result<Grant> {
    println!("{}", json!(offer));
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).context("reading the grant")?;
    serde_json::from_str(&line).context("reading the grant")
}

fn prepare(args: &Install) -> Result<Installation> {
    let identity = args.identity.as_deref().map(Identity::load).or(args.token_file.as_deref().map(read_token));
    let installation = Installation::prepare(identity.transpose()?)?;
    if args.exchange { installation.exchange(ask_adopter) } else { Ok(installation) }
}

/// Does not ask: it is run on the machine itself, often by a script, and disturbs nothing that serves.
pub async fn install(args: &Install, ui: &Ui) -> Outcome {
    let installation = prepare(args).map_err(Failure::refused)?;
    ui.preview_steps("install the agent", &installation.steps().await.map_err(Failure::refused)?);
    if args.consent.dry_run {
        return Ok(());
    }
    installation.run().await.map_err(Failure::failed)?;
    let own = installation.identity().map(|own| (&own.principal.name, own.principal.role, own.expires));
    ui.set("name", own.map(|(name, ..)| name));
    ui.print(&match own {
        Some((name, Role::Enrolling, expires)) => format!(
            "The agent is waiting to be enrolled. Before {expires:.0}, where the token was made, run: nodeagent adopt --agent {name}=ADDRESS"
        ),
        Some((name, ..)) => format!("The agent is running as {name}."),
        None => "The agent is running, for local callers only until it has an identity.".into(),
    });
    Ok(())
}

pub fn what_is_kept(purge: bool) -> &'static str {
    if purge {
        "Kubernetes is not touched. The audit log, restore point, backups and etcd snapshots are lost for good."
    } else {
        "Kubernetes is not touched. Its journal, backups and config.toml stay, unless you add --purge."
    }
}

pub async fn uninstall(args: &Uninstall, ui: &Ui) -> Outcome {
    let removal = Removal::prepare(args.purge).map_err(Failure::refused)?;
    let steps = removal.steps();
    if steps.is_empty() {
        ui.set("steps", steps);
        ui.print("The agent is not installed.");
        return Ok(());
    }
    ui.preview_steps("remove the agent", &steps);
    ui.preview(what_is_kept(args.purge));
    if ui.agree(args.changing.consent)? {
        removal.run().await.map_err(Failure::failed)?;
        ui.print("The agent is removed.");
    }
    Ok(())
}

pub fn openapi(ui: &Ui) -> Outcome {
    let text = nodeagent_daemon::openapi();
    ui.print_as_is(&text);
    ui.set("openapi", text.parse::<serde_json::Value>().context("reading the document").map_err(Failure::failed)?);
    Ok(())
}

pub fn completions(shell: clap_complete::Shell, ui: &Ui) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut args::command(), "nodeagent", &mut script);
    let script = String::from_utf8_lossy(&script);
    ui.print_as_is(&script);
    ui.set("script", script);
    Ok(())
}

pub fn man_pages(dir: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(args::command(), dir));
    written.context(format!("writing to {}", dir.display()))
}
