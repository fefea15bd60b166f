//! Copying a control plane's encrypted backup to the driver's machine, where it outlasts the node.

use std::{path::PathBuf, time::Duration};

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
    async fn copy(&self, context: &JobContext, notes: &Notes) -> Result<PathBuf> {
        let record = context.record.get().await;
        let (Some(source), Some(Taken { snapshot: taken, .. })) =
            (record.step::<Snapshot>(), Snapshot::output(&record.progress()))
        else {
            return Err(Problem::failed("the job has taken no snapshot"));
        };
        let name = taken.path.rsplit('/').next().unwrap_or_default();
        let top = context.backups.as_ref().ok_or_else(|| Problem::failed("no directory is named for it"))?;
        let file =
            self.series.as_ref().map_or(top.clone(), |series| series.dir(top)).join(file_name(&source.node, name)?);
        if !file.exists() {
            let agent = context.agents.client(&source.node, source.address.as_deref())?;
            let fetch = || async {
                backup_key::settle(&context.agents.identity, &agent).await?;
                download(&agent, name, &taken.sha256, &file).await
            };
            agent.patiently(&|problem| notes.say(format!("waiting: {problem}")), fetch).await?;
        }
        match self.series.as_ref().map_or(Ok(Vec::new()), |series| series.prune(top)) {
            Ok(deleted) => deleted.iter().for_each(|old| notes.say(format!("pruned {}", old.display()))),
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
            "Copy the snapshot and the files of up to 1 MiB in /etc/kubernetes to this machine, encrypted{}",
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
                let backup = file.display().to_string();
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
