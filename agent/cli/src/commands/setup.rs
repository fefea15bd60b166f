//! Identities and installation.

use std::path::Path;

use clap::CommandFactory;
use nodeagent_daemon::Installation;
use nodeagent_pki::{Authority, Identity, Principal, Role, USER_DAYS};
use nodeagent_proto::{Problem, Result};
use serde_json::json;

use crate::{
    args::{Cli, Consent, Destination, IdentityCommand},
    failure::{Failure, Outcome},
    targets::home,
    ui::Ui,
};

fn announce(verb: &str, identity: &Identity, dir: &Path, ui: &Ui) {
    let Principal { fleet, role, name } = &identity.principal;
    ui.set("identity", json!({"fleet": fleet, "role": role.to_string(), "name": name, "expires": identity.expires, "directory": dir.display().to_string()}));
    ui.print(&format!(
        "{verb} {}: {name}, {role} in fleet {fleet}, until {}.",
        dir.display(),
        identity.expires.strftime("%Y-%m-%d")
    ));
}

pub fn init(ui: &Ui) -> Result<()> {
    let home = home();
    if Identity::exists(&home) {
        announce("There is already an identity in", &Identity::load(&home)?, &home, ui);
        return Ok(());
    }
    if home.join("ca.key").exists() {
        let detail = format!("{} holds a CA's key, which a new fleet would overwrite", home.display());
        return Err(Problem::blocked(detail, "put its tls.crt and tls.key back, or move the directory aside"));
    }
    let authority = Authority::generate()?;
    let admin = authority.issue_user("admin", Role::Admin, USER_DAYS)?;
    authority.save_key(&home).and_then(|()| admin.save(&home))?;
    announce("Made a fleet CA and an identity in", &admin, &home, ui);
    ui.print("ca.key is needed only to issue certificates, so it can be kept offline.");
    ui.print("Next, for each node: nodeagent identity issue-node NAME --address IP --out DIR");
    Ok(())
}

pub fn issue(command: IdentityCommand, ui: &Ui) -> Result<()> {
    let authority = Authority::load(&home())?;
    let (identity, Destination { out, force }) = match command {
        IdentityCommand::IssueNode { name, address, destination } => {
            (authority.issue_node(&name, &address)?, destination)
        }
        IdentityCommand::IssueUser { name, role, days, destination } => {
            (authority.issue_user(&name, role, days)?, destination)
        }
    };
    if Identity::exists(&out) && !force {
        return Err(Problem::blocked(
            format!("{} already holds an identity", out.display()),
            "choose another directory, or add --force",
        ));
    }
    identity.save(&out)?;
    announce("Wrote", &identity, &out, ui);
    ui.print(match identity.principal.role {
        Role::Node => {
            "Next, copy it and this program to the node, and there run: sudo ./nodeagent install --identity DIR"
        }
        _ => "Its holder points NODEAGENT_HOME at that directory.",
    });
    Ok(())
}

/// Does not ask: it is run on the machine itself, often by a script, and disturbs nothing that serves.
pub async fn install(identity: Option<&Path>, consent: Consent, ui: &Ui) -> Outcome {
    let installation = Installation::prepare(identity).map_err(Failure::refused)?;
    let steps = installation.steps();
    ui.preview(
        &(1..)
            .zip(&steps)
            .fold("Plan: install the agent".to_owned(), |text, (number, step)| format!("{text}\n{number:>4}. {step}")),
    );
    ui.set("steps", steps);
    if consent.dry_run {
        return Ok(());
    }
    installation.run().await.map_err(Failure::failed)?;
    ui.set("name", &installation.name);
    ui.print(&match &installation.name {
        Some(name) => format!("The agent is running as {name}."),
        None => "The agent is running, for local callers only until it is installed with --identity.".into(),
    });
    Ok(())
}

pub fn completions(shell: clap_complete::Shell, ui: &Ui) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "nodeagent", &mut script);
    let script = String::from_utf8_lossy(&script);
    ui.print(&script);
    ui.set("script", script);
    Ok(())
}
