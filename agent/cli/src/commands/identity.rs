//! Making and listing identities, which needs only the operator's own directory.

use nodeagent_fleet::trust::ledger::{Standing, known, standing};
use nodeagent_pki::{Authority, Identity, Issued, Principal, Role};
use nodeagent_proto::{Problem, Result};
use serde_json::json;

use super::{backup_key, revocations, trust};
use crate::{
    args::{Destination, Global, IdentityCommand, Revoke},
    failure::{Exit, Failure, Outcome},
    render::{since, table, text::to_stderr},
    targets::home,
    ui::{Ui, announce, warn},
};

const LONGEST_TOKEN: u64 = 30 * 24 * 3600;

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
    announce("Made a fleet CA and an identity in", &Authority::found(&home)?, &home, ui);
    ui.print("ca.key is needed only to issue certificates, so it can be kept offline.");
    ui.print("backup.key alone opens the backups of control planes: keep a copy of it, apart from them.");
    ui.print("Next: nodeagent adopt --all");
    Ok(())
}

fn issue(
    Destination { out, force }: &Destination,
    make: impl Fn(&Authority) -> Result<Identity>,
    ui: &Ui,
) -> Result<()> {
    let authority = Authority::load(&home())?;
    if Identity::exists(out) && !force {
        let detail = format!("{} already holds an identity", out.display());
        return Err(Problem::blocked(detail, "choose another directory, or add --force"));
    }
    let identity = make(&authority)?;
    identity.save(out)?;
    announce("Wrote", &identity, out, ui);
    ui.print(match identity.principal.role {
        Role::Node => {
            "Next, copy it and this program to the node, and there run: sudo ./nodeagent install --identity DIR"
        }
        _ => "Its holder points NODEAGENT_HOME at that directory.",
    });
    Ok(())
}

/// Only the token goes to stdout.
fn token(name: &str, seconds: u64, ui: &Ui) -> Result<()> {
    if !(1..=LONGEST_TOKEN).contains(&seconds) {
        return Err(Problem::invalid("a token lasts from a second to 30 days", "give another --ttl"));
    }
    let token = Authority::load(&home())?.issue_token(name, seconds.cast_signed())?;
    let expires = Identity::from_token(&token)?.expires;
    ui.print(&token);
    to_stderr(&format!(
        "On the machine, run: nodeagent install --token-file FILE\nThen here, before {expires:.0}: nodeagent adopt --agent {name}=ADDRESS"
    ));
    ui.set("token", token);
    ui.set("expires", expires);
    Ok(())
}

fn list(ui: &Ui) -> Result<()> {
    let own = Identity::load(&home())?;
    let (known, mut rows, mut documents) = (known(&own)?, Vec::new(), Vec::new());
    for issued @ Issued { principal: Principal { role, name, .. }, facts, .. } in &known {
        let (state, role) = (standing(issued, &own), role.to_string());
        let expires = facts.not_after.strftime("%Y-%m-%d").to_string();
        let mut remarks = vec![state.to_string()];
        remarks.extend((state == Standing::Expiring).then(|| format!("in {}", since(facts.not_after))));
        remarks.extend((facts.serial == own.serial).then(|| "(you)".into()));
        documents.push(json!({"name": name, "role": role, "serial": facts.serial, "expires": facts.not_after, "state": state, "issuer": facts.issuer}));
        rows.push(vec![name.clone(), role, facts.serial.to_string(), expires, remarks.join(" ")]);
    }
    for foreign in own.revoked.list().iter().filter(|found| !known.iter().any(|ours| ours.facts.serial == found.serial))
    {
        documents.push(json!({"name": foreign.name, "serial": foreign.serial, "state": "revoked"}));
        let name = foreign.name.clone().unwrap_or("-".into());
        rows.push(vec![name, "-".into(), foreign.serial.to_string(), "-".into(), "revoked".into()]);
    }
    let root = own.root_facts()?;
    ui.print(&table(&["NAME", "ROLE", "SERIAL", "EXPIRES", "STATE"], rows));
    ui.print(&format!(
        "\nThe fleet's CA expires {}, in {}.",
        root.not_after.strftime("%Y-%m-%d"),
        since(root.not_after)
    ));
    ui.set("identities", documents);
    ui.set("ca_expires", root.not_after);
    Ok(())
}

pub async fn run(command: IdentityCommand, global: &Global, ui: &Ui) -> Outcome {
    use IdentityCommand::{IssueNode, IssueUser, Token};
    if let IssueNode { name, .. } | IssueUser { name, .. } | Token { name, .. } = &command {
        Authority::load(&home()).map_err(Failure::refused)?;
        revocations::catch_up(name, global).await.map_err(Failure::refused)?;
    }
    let changes_trust = match &command {
        IdentityCommand::Revoke(Revoke { consent, .. })
        | IdentityCommand::Sync(consent)
        | IdentityCommand::BackupKey { consent, .. } => !consent.dry_run,
        _ => false,
    };
    let outcome = match command {
        IdentityCommand::List => list(ui).map_err(Failure::failed),
        IssueNode { name, address, destination } => {
            issue(&destination, |authority| authority.issue_node(&name, &address), ui).map_err(Failure::refused)
        }
        IssueUser { name, role, days, destination } => {
            issue(&destination, |authority| authority.issue_user(&name, role, days), ui).map_err(Failure::refused)
        }
        Token { name, ttl } => token(&name, ttl, ui).map_err(Failure::refused),
        IdentityCommand::Revoke(args) => trust::revoke(&args, global, ui).await,
        IdentityCommand::Sync(consent) => revocations::sync(consent, global, ui).await,
        IdentityCommand::BackupKey { replace, consent } => backup_key::run(replace, consent, global, ui).await,
        IdentityCommand::Renew(changing) => trust::renew(&changing, global, ui).await,
        IdentityCommand::Rotate(args) => trust::rotate(&args, global, ui).await,
    };
    // A revocation that some node has missed stands all the same.
    if changes_trust && outcome.as_ref().err().is_none_or(|failure| failure.exit == Exit::Failed) {
        let told = revocations::tell_controller(false, global, ui).await;
        told.unwrap_or_else(|problem| {
            warn(&format!("{problem}; run `nodeagent identity sync` with an admin's kubeconfig"))
        });
    }
    outcome
}
