//! Copying a control plane's snapshot and keys to the driver's machine, where they outlast the node.

use std::{
    fs::{self, File},
    io::Write,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::TryStreamExt;
use nodeagent_client::Client;
use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_proto::{self as proto, Code, Context, Effect, Problem, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::host::{HOST_DEADLINE, Snapshot};
use crate::upgrade::Driver;

fn create_private(path: &Path) -> Result<File> {
    let create = || {
        nodeagent_pki::make_private_dir(path.parent().unwrap_or(path))?;
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.write(true).create_new(true).open(path)
    };
    create().context(format!("writing {}", path.display()))
}

/// A name from a node must not lead out of the backup.
fn inside(dir: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    is_plain.then(|| dir.join(name)).ok_or_else(|| Problem::failed(format!("the agent offers a file named {name:?}")))
}

async fn download(agent: &Client, name: &str, sha256: &str, into: &Path) -> Result<()> {
    let (mut file, mut hash) = (create_private(&into.join("etcd.db"))?, Sha256::new());
    let mut chunks = std::pin::pin!(agent.download_snapshot(name).await?);
    while let Some(chunk) = chunks.try_next().await? {
        hash.update(&chunk);
        file.write_all(&chunk).context("writing the snapshot")?;
    }
    file.sync_all().context("writing the snapshot")?;
    if hex::encode(hash.finalize()) != sha256 {
        return Err(Problem::failed("the download differs from the snapshot that was taken"));
    }
    for (name, content) in agent.control_plane_files().await? {
        let (mut file, content) = (
            create_private(&inside(&into.join("kubernetes"), &name)?)?,
            BASE64_STANDARD.decode(content).context(&name)?,
        );
        file.write_all(&content).and_then(|()| file.sync_all()).context(format!("writing {name}"))?;
    }
    Ok(())
}

async fn copy(driver: &Driver, notes: &Notes) -> Result<PathBuf> {
    let taken = driver.record.get().await.progress().step(Snapshot::NAME).map(|step| step.output["snapshot"].clone());
    let taken: proto::Snapshot = serde_json::from_value(taken.unwrap_or_default()).context("reading what was taken")?;
    let name = taken.path.rsplit('/').next().unwrap_or_default();
    let all = driver.backups.as_ref().ok_or_else(|| Problem::failed("no directory is named for it"))?;
    let stamp = name.trim_start_matches("etcd-").trim_end_matches(".db");
    let (dir, draft) = (all.join(format!("{}-{stamp}", driver.node)), all.join(format!(".{}-draft", driver.node)));
    if !dir.exists() {
        let afresh = || async {
            if draft.exists() {
                fs::remove_dir_all(&draft).context(format!("removing {}", draft.display()))?;
            }
            download(&driver.agent, name, &taken.sha256, &draft).await
        };
        driver.agent.patiently(&|problem| notes.say(format!("waiting: {problem}")), afresh).await?;
        fs::rename(&draft, &dir)
            .and_then(|()| File::open(all)?.sync_all())
            .context(format!("writing {}", dir.display()))?;
    }
    Ok(dir)
}

#[derive(Serialize, Deserialize)]
pub struct CopyBackup {}

impl Action for CopyBackup {
    type Context = Driver;
    const NAME: &'static str = "copy-backup";

    fn summary(&self) -> String {
        "Copy the snapshot and /etc/kubernetes to this machine".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        HOST_DEADLINE
    }

    async fn run(&self, driver: &Driver, notes: &Notes) -> StepResult {
        match copy(driver, notes).await {
            Ok(dir) => Ok(serde_json::json!({"backup": dir.display().to_string()})),
            Err(problem) if problem.code == Code::Unreachable => Err(Stop::Interrupted(problem)),
            Err(problem) => Err(Stop::Refused(
                problem.during("copying the backup").remedy("fix that, or name another --backup-dir"),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leads_out_of_the_backup() {
        assert_eq!(inside(Path::new("/b"), "pki/ca.key"), Ok("/b/pki/ca.key".into()));
        assert!(["../x", "/etc/x", "pki/../../x"].iter().all(|name| inside(Path::new("/b"), name).is_err()));
    }
}
