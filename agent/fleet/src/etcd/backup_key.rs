//! Seeing to it that a node encrypts to the fleet's backup key, and to no other.

use std::path::Path;

use nodeagent_client::Client;
use nodeagent_pki::{BACKUP_KEY_FILE, Identity, Recipient, Role};
use nodeagent_proto::{Code, Plan, Problem, Result};

use super::shelf::Shelf;

pub async fn key_of(agent: &Client) -> Result<Option<Recipient>> {
    let key = agent.backup_key().await.map_err(|problem| match problem.code {
        Code::Unsupported => Problem::new(Code::Unsupported, "its agent is too old to encrypt a backup")
            .remedy("update it with `nodeagent self-update NODE`"),
        _ => problem,
    })?;
    key.map(|key| key.parse()).transpose()
}

/// Gives a node that has no key the one that an admin's identity names.
pub async fn offer(own: &Identity, agent: &Client) -> Result<()> {
    match own.backup_key.as_ref().filter(|_| own.principal.role == Role::Admin) {
        Some(key) if key_of(agent).await?.is_none() => agent.set_backup_key(&key.to_string()).await,
        _ => Ok(()),
    }
}

/// The key that the node's next backup is encrypted to, after an [`offer`].
async fn expected(own: &Identity, agent: &Client) -> Result<Recipient> {
    match (key_of(agent).await?, own.backup_key.clone()) {
        (Some(theirs), Some(ours)) if theirs != ours => Err(Problem::blocked(
            format!("it encrypts backups to {theirs}, but your backup.pub has {ours}"),
            "run `nodeagent identity backup-key` where the fleet's backup.key is, and take a copy of that backup.pub",
        )),
        (Some(theirs), _) => Ok(theirs),
        (None, Some(ours)) if own.principal.role == Role::Admin => Ok(ours),
        (None, _) => Err(Problem::blocked(
            "it has no key to encrypt a backup to",
            "have an admin run `nodeagent identity backup-key`",
        )),
    }
}

/// The key may have changed since the plan was shown.
pub(crate) async fn settle(own: &Identity, agent: &Client) -> Result<()> {
    offer(own, agent).await?;
    expected(own, agent).await.map(drop)
}

/// Follows links as far as the path exists.
fn is_inside(dir: &Shelf, home: &Path) -> bool {
    let Shelf::Folder(dir) = dir else { return false };
    let real = dir.ancestors().find_map(|dir| dir.canonicalize().ok());
    real.zip(home.canonicalize().ok()).is_some_and(|(dir, home)| dir.starts_with(home))
}

/// Says in `plan` who can open a backup in `dir`, or refuses one that would be no use or no secret.
pub(crate) async fn preview(own: &Identity, agent: &Client, dir: &Shelf, plan: &mut Plan) -> Result<()> {
    let key = expected(own, agent).await?;
    let held = own.dir.as_deref().map(Recipient::held_in).transpose()?.unwrap_or_default();
    if own.dir.as_deref().is_some_and(|home| !held.is_empty() && is_inside(dir, home)) {
        let detail = format!("{dir} is inside the directory that holds the key to its backups");
        return Err(Problem::blocked(detail, "name a directory outside NODEAGENT_HOME"));
    }
    plan.notes.push(format!("Its backup goes to {dir}, encrypted on the node to {key}"));
    if !held.contains(&key) {
        plan.warnings.push(format!(
            "You cannot open that backup: a restore needs the fleet's {BACKUP_KEY_FILE}. If that is lost, first run `nodeagent identity backup-key --replace`"
        ));
    }
    Ok(())
}
