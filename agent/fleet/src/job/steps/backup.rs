//! Copying a control plane's encrypted backup to where it outlasts the node.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_proto::{Code, Effect, Problem, Result};
use serde::{Deserialize, Serialize};

use super::{
    HOST_DEADLINE,
    host::{Snapshot, Taken},
};
use crate::{
    etcd::{
        backup_key,
        backups::{KEPT_SERIES, Series, download, file_name},
        shelf::Shelf,
    },
    job::{context::JobContext, record::Produces},
};

/// Fetches the backup of the snapshot that the plan's [`Snapshot`] step took, from whichever node that was on.
#[derive(Serialize, Deserialize)]
pub struct CopyBackup {
    /// Without one, it goes to the top of the directory and is never pruned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub series: Option<Series>,
}

impl CopyBackup {
    async fn copy(&self, context: &JobContext, notes: &Notes) -> Result<Shelf> {
        let record = context.record.get().await;
        let (Some(source), Some(Taken { snapshot: taken, .. })) =
            (record.step::<Snapshot>(), Snapshot::output(&record.progress()))
        else {
            return Err(Problem::failed("the job has taken no snapshot"));
        };
        let name = taken.path.rsplit('/').next().unwrap_or_default();
        let top = context.backups.as_ref().ok_or_else(|| Problem::failed("no directory is named for it"))?;
        let file =
            self.series.as_ref().map_or(top.clone(), |series| series.dir(top)).join(&file_name(&source.node, name)?);
        if !matches!(&file, Shelf::Folder(path) if path.exists()) {
            let draft = file.draft()?;
            let agent = context.agents.client(&source.node, source.address.as_deref())?;
            let fetch = || async {
                backup_key::settle(&context.agents.identity, &agent).await?;
                download(&agent, name, &taken.sha256, draft.path()).await
            };
            agent.patiently(&|problem| notes.say(format!("waiting: {problem}")), fetch).await?;
            file.upload(draft.path()).await?;
        }
        let Some(series) = &self.series else { return Ok(file) };
        match series.prune(top).await {
            Ok(deleted) => deleted.iter().for_each(|old| notes.say(format!("pruned {old}"))),
            Err(problem) => notes.say(format!("old backups are not pruned: {problem}")),
        }
        Ok(file)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Copied {
    pub backup: String,
}

impl Produces for CopyBackup {
    type Output = Copied;
}

impl Action for CopyBackup {
    type Context = JobContext;
    const NAME: &'static str = "copy-backup";

    fn summary(&self) -> String {
        let pruning = self.series.as_ref().map(|_| format!(", keeping the backups of {KEPT_SERIES} upgrades"));
        format!(
            "Copy the snapshot and the files of up to 1 MiB in /etc/kubernetes off the node, encrypted{}",
            pruning.unwrap_or_default()
        )
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        HOST_DEADLINE
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        match self.copy(context, notes).await {
            Ok(file) => {
                let backup = file.to_string();
                crate::deeds::tell(&context.agent, nodeagent_proto::DeedKind::Backup, &context.node, &backup).await;
                Ok(serde_json::json!(Copied { backup }))
            }
            Err(problem) if problem.code == Code::Unreachable => Err(Stop::Interrupted(problem)),
            Err(problem) => {
                let remedy = problem.remedy.clone().unwrap_or("fix that, or name another --backup-dir".into());
                Err(Stop::Refused(problem.during("copying the backup").remedy(remedy)))
            }
        }
    }
}
