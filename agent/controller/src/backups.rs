//! Regular backups of etcd. They disrupt nothing, so they keep to no window or freeze.

use std::num::NonZeroUsize;

use jiff::SignedDuration;
use nodeagent_fleet::{
    control_planes::{Backup, ControlPlanes},
    inventory::Inventory,
};
use nodeagent_proto::{Problem, Result};

use crate::{controller::Controller, resources::Etcd};

const BACKING_UP: &str = "BackupFailed";

impl Controller {
    fn is_backup_due(&self, wanted: &Etcd) -> bool {
        self.memory()
            .last_backup
            .flatten()
            .is_none_or(|last| self.now().duration_since(last).abs() >= wanted.backup_every.0)
    }

    async fn take_backup(&self, wanted: &Etcd) -> Result<()> {
        let known = Inventory::of_control_planes(&self.cluster).await?;
        let (planes, shelf) = (ControlPlanes::find(self.agents.clone(), Some(&known)).await?, self.shelf()?);
        // An earlier leader, or a person, may have made one.
        let newest = Backup::newest(&planes, &shelf).await?;
        let mut last = self.memory().last_backup.flatten().max(newest);
        self.memory().last_backup = Some(last);
        if self.is_backup_due(wanted) {
            let done = Backup::plan(&planes, &shelf, NonZeroUsize::new(wanted.keep)).await?.run(&|_| {}).await?;
            tracing::info!("backed up etcd to {}, and pruned {}", done.place, done.pruned.len());
            last = Some(self.now());
            let lone = || Problem::failed(format!("only one node has taken {}", done.place));
            let copies =
                if done.is_at_risk { Err(lone().remedy("see to the other nodes' agents and disks")) } else { Ok(()) };
            self.memory().note("BackupAtRisk", copies, self.now(), SignedDuration::ZERO);
        }
        self.memory().last_backup = Some(last);
        self.news.notify_one();
        Ok(())
    }

    pub(crate) async fn back_up(&self) {
        let view = self.view();
        let Some(wanted) = view.active_policy().ok().and_then(|(_, policy)| policy.etcd.as_ref()) else {
            return self.memory().note(BACKING_UP, Ok(()), self.now(), SignedDuration::ZERO);
        };
        // An agent does one thing at a time, and a control plane that is being worked on takes its own backup.
        let is_in_the_way = view
            .rollouts
            .iter()
            .filter_map(|seen| seen.stored.as_ref())
            .flat_map(|it| &it.targets)
            .any(|it| it.control_plane && it.stage.is_busy());
        if self.is_backup_due(wanted) && !is_in_the_way && !self.memory().is_waiting(BACKING_UP, self.now()) {
            let outcome = self.take_backup(wanted).await;
            self.memory().note(
                BACKING_UP,
                outcome,
                self.now(),
                SignedDuration::from_mins(30).min(wanted.backup_every.0),
            );
        }
    }
}
