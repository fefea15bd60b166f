//! A backup of etcd and the control plane's keys, from a healthy member to a shelf.

use std::num::NonZeroUsize;

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use nodeagent_pki::Recipient;
use nodeagent_proto::{Context, Intent, Problem, Result, Snapshot};
use serde::Serialize;

use super::{
    members::{ControlPlanes, Member},
    operate::{Observer, Outline, operate_on, preview},
};
use crate::etcd::{
    backup_key,
    backups::{cluster_dir, download, file_name},
    shelf::Shelf,
    source::Source,
};

pub struct Backup<'a> {
    pub outline: Outline,
    planes: &'a ControlPlanes,
    from: &'a Member,
    /// Apart from the series of upgrades, which are pruned by their own rule.
    dir: Shelf,
    keep: Option<NonZeroUsize>,
}

#[derive(Serialize)]
pub struct BackedUp {
    pub place: String,
    pub node: String,
    /// As the node has verified it.
    pub snapshot: Snapshot,
    /// Whether the key was here to open it with, too.
    pub was_opened: bool,
    pub pruned: Vec<String>,
    /// Only one node has taken it.
    #[serde(skip)]
    pub is_at_risk: bool,
}

fn regular(planes: &ControlPlanes, to: &Shelf) -> Result<Shelf> {
    Ok(to.join(&format!("{}/regular", cluster_dir(planes.ca_hash()?))))
}

impl<'a> Backup<'a> {
    /// When the newest regular backup there was taken, by its name.
    pub async fn newest(planes: &ControlPlanes, to: &Shelf) -> Result<Option<Timestamp>> {
        let taken = |place: &Shelf| DateTime::strptime("%Y%m%dT%H%M%S", place.name().get(..15)?).ok();
        let newest = regular(planes, to)?.list().await?.iter().filter_map(taken).max();
        Ok(newest.and_then(|time| TimeZone::UTC.to_timestamp(time).ok()))
    }

    pub async fn plan(planes: &'a ControlPlanes, to: &Shelf, keep: Option<NonZeroUsize>) -> Result<Self> {
        let (etcd, dir) = (planes.etcd(), regular(planes, to)?);
        let mut outline = Outline::new(format!("back up etcd to {dir}"));
        if let Some(alarm) = etcd.alarms.iter().find(|alarm| *alarm != "NOSPACE") {
            let detail = format!("etcd has the alarm {alarm}, so no member can be trusted");
            return Err(Problem::blocked(
                detail,
                "take one member's data as it is, with `nodeagent etcd snapshot NODE`",
            ));
        }
        if planes.members.iter().any(|it| it.etcd.unfinished_restore().is_some()) {
            // A new backup could take the place of the one that it is to be finished from.
            return Err(Problem::blocked("a restore is unfinished", "run that `nodeagent etcd restore` again first"));
        }
        let mut healthy: Vec<_> = etcd.members.iter().filter(|it| it.problem.is_none() && !it.is_learner).collect();
        // The leader has enough to do.
        healthy.sort_by_key(|member| member.is_leader);
        let mut refusal = Problem::blocked(
            "no etcd member is healthy and has an agent that answers",
            "see `nodeagent etcd status`; `nodeagent etcd snapshot NODE` takes any running member's data",
        );
        for from in healthy.into_iter().filter_map(|member| planes.beside(&member.name)) {
            let own = &planes.agents.identity;
            let usable = async {
                let mut plan = preview(&from.agent, &Intent::EtcdSnapshot {}.into()).await?;
                backup_key::preview(own, &from.agent, &dir, &mut plan).await?;
                plan.check_runnable().map(|()| plan)
            };
            match usable.await {
                Ok(plan) => {
                    outline.add(&from.name, &plan);
                    outline.steps.push("Copy it with /etc/kubernetes, encrypted, and check the copy".into());
                    let count = dir.list().await?.len();
                    outline
                        .steps
                        .extend(keep.map(|keep| format!("Keep the newest {keep} backups there, which has {count}")));
                    return Ok(Self { outline, planes, from, dir, keep });
                }
                Err(problem) => refusal = problem.during(&from.name),
            }
        }
        Err(refusal)
    }

    pub async fn run(self, observer: Observer<'_>) -> Result<BackedUp> {
        let (Member { name: node, agent, .. }, own) = (self.from, &self.planes.agents.identity);
        backup_key::settle(own, agent).await?;
        let ended = operate_on(self.from, &Intent::EtcdSnapshot {}.into(), observer).await?;
        let output = ended.progress.steps.last().map(|step| step.output.clone()).unwrap_or_default();
        let snapshot: Snapshot = serde_json::from_value(output).context("reading what was taken")?;
        let name = snapshot.path.rsplit('/').next().unwrap_or_default();
        let place = self.dir.join(&file_name(node, name)?);
        let draft = place.draft()?;
        let file = draft.path().to_owned();
        download(agent, name, &snapshot.sha256, &file).await?;
        let (key, held) = (backup_key::key_of(agent).await?, own.dir.as_deref().map(Recipient::held_in).transpose()?);
        let home = own.dir.as_deref().filter(|_| key.zip(held).is_some_and(|(key, held)| held.contains(&key)));
        if let Some(home) = home {
            let checked = Source::open(Shelf::Folder(file.clone()), home).await?.check();
            checked.inspect_err(|_| drop(std::fs::remove_file(&file)))?;
        }
        // Its data may have gone since the plan, and such a backup must not push out a good one.
        if !agent.etcd().await?.has_quorum() {
            let _ = std::fs::remove_file(&file);
            return Err(Problem::failed("etcd has failed during the backup").remedy("see `nodeagent etcd status`"));
        }
        place.upload(&file).await?;
        crate::deeds::tell(agent, nodeagent_proto::DeedKind::Backup, node, &place.to_string()).await;
        let (mut pruned, is_at_risk) = (Vec::new(), place.is_at_risk().await?);
        if let Some(keep) = self.keep {
            // Never this one, whatever the node's clock says.
            let others = self
                .dir
                .list()
                .await?
                .into_iter()
                .filter(|it| it.name() != place.name() && it.parent().name() == self.dir.name());
            for old in others.rev().skip(keep.get() - 1) {
                // One copy must not push out two.
                if is_at_risk && !old.is_at_risk().await? {
                    continue;
                }
                old.delete().await.map_err(|problem| problem.state(format!("the backup is at {place}")))?;
                pruned.push(old.to_string());
            }
        }
        Ok(BackedUp {
            place: place.to_string(),
            node: node.clone(),
            snapshot,
            was_opened: home.is_some(),
            pruned,
            is_at_risk,
        })
    }
}
