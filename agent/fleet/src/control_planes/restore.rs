//! Restoring every etcd member from one snapshot. Each node notes how far it has come, and that is the only journal.

use std::{collections::BTreeMap, path::Path};

use futures::future::join_all;
use jiff::Timestamp;
use nodeagent_pki::Role;
use nodeagent_proto::{
    Code, Intent, Losses, Objects, OperationRequest, Plan, Problem, Restore, RestorePreview, RestoreStage, Result,
    SecretFiles, ServiceAction, Unit, Version, kubelet_version,
};
use serde::Serialize;

use super::{
    members::{ControlPlanes, Member},
    operate::{Observer, Outline, operate_on, preview},
    way_back,
};
use crate::{
    etcd::{shelf::Shelf, source::Source},
    random_name,
};

pub struct RestoreOptions {
    pub source: Shelf,
    /// Control planes that are dead for good, and are left out.
    pub gone: Vec<String>,
    /// Take a snapshot although nothing shows whose it is.
    pub force: bool,
}

pub struct Restoration<'a> {
    pub outline: Outline,
    pub losses: Option<Losses>,
    members: Vec<&'a Member>,
    restore: Restore,
    is_resumed: bool,
    /// Those of nodes that go back to the snapshot's version.
    manifests: BTreeMap<String, SecretFiles>,
    /// The nodes whose packages follow them there.
    pins: Vec<(&'a Member, Version)>,
}

#[derive(Serialize)]
pub struct Restored {
    pub id: String,
    /// Where each node keeps the data that was replaced.
    pub kept: BTreeMap<String, String>,
    /// Set if the control planes went back to it.
    pub version: Option<Version>,
}

fn members_of<'a>(planes: &'a ControlPlanes, gone: &[String]) -> Result<Vec<&'a Member>> {
    if let Some(member) = planes.members.iter().find(|member| gone.contains(&member.name)) {
        return Err(Problem::blocked(
            format!("{} is not gone: its agent answers", member.name),
            "leave it out of --gone",
        ));
    }
    let mut listed = planes.members.iter().flat_map(|member| &member.etcd.members);
    if let Some(alive) = listed.find(|listed| listed.version.is_some() && gone.contains(&listed.name)) {
        let detail = format!("{} is not gone: its etcd member answers", alive.name);
        return Err(Problem::blocked(detail, "get its agent to answer, or switch the machine off"));
    }
    if let Some((name, problem)) = planes.silent.iter().find(|(name, _)| !gone.contains(name)) {
        // With the old data, it and its like could form a second cluster.
        let remedy = format!("get it to answer; or, if it is switched off for good, add --gone {name}");
        return Err(problem.clone().during(format!("the control plane {name}")).remedy(remedy));
    }
    match planes.members.iter().find(|member| member.etcd.peer_url.is_none()) {
        Some(member) => Err(Problem::blocked(
            format!("{} has no etcd.yaml, and only kubeadm's own etcd is restored", member.name),
            "restore that etcd with its own tools",
        )),
        None => Ok(planes.members.iter().collect()),
    }
}

/// Only a cluster that still has its quorum can vouch that a member of the snapshot's has been removed since.
fn check_none_is_missed(planes: &ControlPlanes, then: &[String], gone: &[String]) -> Result<()> {
    let is_restored = |name: &String| planes.members.iter().any(|member| member.name == *name);
    let was_left_out = |name: &String| {
        planes
            .members
            .iter()
            .all(|it| it.etcd.restore.as_ref().is_some_and(|it| !it.restore.members.contains_key(name)))
    };
    match then.iter().find(|name| !is_restored(name) && !gone.contains(name) && !was_left_out(name)) {
        Some(name) if !planes.etcd().has_quorum() => Err(Problem::blocked(
            format!("the snapshot's cluster had a member {name}, which may still run with its old data"),
            format!("add --agent {name}=ADDRESS; or, if it is removed or switched off for good, --gone {name}"),
        )),
        _ => Ok(()),
    }
}

/// The restore that every member has been prepared for, and not all have finished.
fn unfinished(members: &[&Member], sha256: &str, urls: &BTreeMap<String, String>) -> Option<Restore> {
    let all: Vec<_> = members.iter().map(|member| member.etcd.restore.as_ref()).collect::<Option<_>>()?;
    let first = &all.first()?.restore;
    let is_same = first.sha256 == sha256 && first.members == *urls && all.iter().all(|it| it.restore == *first);
    (is_same && all.iter().any(|it| it.stage != RestoreStage::Finish)).then(|| first.clone())
}

fn describe_losses(losses: Option<&Losses>, plan: &mut Plan) {
    let Some(Losses { created, changed, deleted }) = losses else {
        return plan
            .warnings
            .push("All that was written since the snapshot is lost; no member has data to compare it with".into());
    };
    let before = plan.warnings.len();
    for (lead, Objects { counts, examples }) in [
        ("Created since, and lost", created),
        ("Changed since, and put back", changed),
        ("Deleted since, and back again", deleted),
    ] {
        let (total, counts) =
            (counts.values().sum::<u64>(), counts.iter().map(|(kind, count)| format!("{count} {kind}")));
        let more = if total > examples.len() as u64 { ", and more" } else { "" };
        plan.warnings.extend(
            (total > 0)
                .then(|| format!("{lead}: {}\n{}{more}", Vec::from_iter(counts).join(", "), examples.join(", "))),
        );
    }
    if plan.warnings.len() == before {
        plan.notes.push("Only Events and Leases have changed since the snapshot".into());
    }
}

impl Member {
    fn stage(&self, restore: &Restore) -> Option<RestoreStage> {
        self.etcd.restore.as_ref().filter(|progress| progress.restore == *restore).map(|progress| progress.stage)
    }
}

impl<'a> Restoration<'a> {
    /// Sends the snapshot to each member, which judges it. Follow this with `run` or `discard`.
    pub async fn plan(planes: &'a ControlPlanes, options: &RestoreOptions) -> Result<Self> {
        let own = &planes.agents.identity;
        if own.principal.role != Role::Admin {
            return Err(
                Problem::new(Code::Forbidden, "a restore needs the admin role").remedy("use an admin's identity")
            );
        }
        let (members, home) = (members_of(planes, &options.gone)?, own.dir.as_deref().unwrap_or(Path::new(".")));
        let source = Source::find(&options.source, planes.ca_hash()?, home).await?;
        let (files, sha256, bytes) = source.check()?;
        let is_identified = files.ca_hashes().iter().any(|hash| planes.ca_cert_hashes.contains(hash));
        if !is_identified && !files.ca_hashes().is_empty() {
            let detail = format!("{} is another cluster's: it has another CA", source.place);
            return Err(Problem::blocked(detail, "name a backup of this cluster"));
        }
        let urls = members.iter().map(|it| (it.name.clone(), it.etcd.peer_url.clone().unwrap_or_default())).collect();
        let earlier = unfinished(&members, &sha256, &urls);
        let id = format!("{}-{}", Timestamp::now().strftime("%Y%m%dT%H%M%SZ"), random_name(4));
        let mut this = Self {
            outline: Outline::new(format!("restore etcd from {}", source.place)),
            losses: None,
            is_resumed: earlier.is_some(),
            restore: earlier.unwrap_or(Restore { id, sha256, members: urls, bump: Restore::MARGIN }),
            members,
            manifests: BTreeMap::new(),
            pins: Vec::new(),
        };
        let look = async {
            let send = |member: &'a Member| async {
                let judged = member.agent.send_snapshot(&this.restore.sha256, bytes, source.stream()).await;
                judged.map_err(|problem| problem.during(&member.name))
            };
            let previews =
                join_all(this.members.iter().copied().map(send)).await.into_iter().collect::<Result<Vec<_>>>()?;
            check_none_is_missed(planes, &previews[0].members, &options.gone)?;
            if !is_identified && !previews[0].is_identified && !options.force {
                let detail = "nothing shows whose the snapshot is, since its ConfigMaps are encrypted";
                this.outline.plan.blockers.push(Problem::blocked(detail, "add --force if it is this cluster's"));
            }
            let then =
                previews[0].kubernetes_version.as_deref().and_then(Version::within).or(files.apiserver_version());
            this.take_in(&previews, then);
            if let Some(then) = then {
                this.manifests =
                    way_back::find((&source, &files), &this.members, then, home, &mut this.outline.plan).await?;
                this.plan_pins(then).await?;
            }
            this.plan_steps().await
        };
        if let Err(problem) = look.await {
            this.discard().await;
            return Err(problem);
        }
        let gone = options
            .gone
            .iter()
            .map(|name| format!("{name} must stay off; afterwards, run `nodeagent remove {name} --gone`"));
        this.outline.plan.warnings.extend(gone);
        Ok(this)
    }

    fn take_in(&mut self, previews: &[RestorePreview], then: Option<Version>) {
        let (snapshot, plan) = (&previews[0].snapshot, &mut self.outline.plan);
        let of = then.map(|version| format!(", of Kubernetes {version}")).unwrap_or_default();
        plan.notes.push(format!("The snapshot has {} keys at revision {}{of}", snapshot.keys, snapshot.revision));
        if self.is_resumed {
            plan.notes.push(format!("This carries on with the restore {}", self.restore.id));
        } else {
            let other = self.members.iter().find_map(|member| member.etcd.unfinished_restore());
            plan.warnings.extend(other.map(|it| format!("This takes the place of the unfinished restore {}", it.id)));
            self.restore.bump += previews.iter().map(|preview| preview.revision_now).max().unwrap_or(0).unsigned_abs();
        }
        let is_old = |member: &Member| member.stage(&self.restore) < Some(RestoreStage::Replace);
        let old: Vec<_> =
            self.members.iter().zip(previews).filter(|(member, _)| is_old(member)).map(|(_, it)| it).collect();
        if !old.is_empty() {
            let latest = old.into_iter().filter(|it| it.losses.is_some()).max_by_key(|it| it.revision_now);
            self.losses = latest.and_then(|preview| preview.losses.clone());
            describe_losses(self.losses.as_ref(), plan);
        }
    }

    /// A kubelet must not be newer than its apiserver.
    async fn plan_pins(&mut self, then: Version) -> Result<()> {
        for member in self.members.iter().filter(|member| self.manifests.contains_key(&member.name)) {
            let status = member.agent.status().await?;
            let kubeadm =
                status.packages.iter().find(|it| it.name == "kubeadm").and_then(|it| Version::within(&it.version));
            let running = status.running_kubelet.as_ref().and_then(|it| Version::within(&it.version));
            let newest = [kubeadm, kubelet_version(&status.packages), running].into_iter().flatten().max();
            // Otherwise nothing is being taken back, and a newer package is its owner's doing.
            let is_taken_back =
                self.is_resumed || self.members.iter().any(|it| it.etcd.apiserver_version() > Some(then));
            if newest.is_some_and(|newest| newest.series() > then.series() || (newest > then && is_taken_back)) {
                self.pins.push((member, then));
            }
        }
        Ok(())
    }

    fn request(&self, member: &Member, stage: RestoreStage) -> OperationRequest {
        let files = self.manifests.get(&member.name).cloned().unwrap_or_default();
        OperationRequest { files, ..Intent::RestoreEtcd { restore: self.restore.clone(), stage }.into() }
    }

    async fn plan_steps(&mut self) -> Result<()> {
        let look = async |member: &&Member| preview(&member.agent, &self.request(member, RestoreStage::Prepare)).await;
        let plans = join_all(self.members.iter().map(look)).await;
        for (member, plan) in self.members.iter().zip(plans) {
            self.outline.take_remarks(&member.name, &plan.map_err(|problem| problem.during(&member.name))?);
        }
        let all = self.restore.members.keys().cloned().collect::<Vec<_>>().join(", ");
        self.outline.steps = vec![
            format!("Build the restored data beside the present data on {all}"),
            "On all at once: stop the control plane, exchange the data, start, and wait until it serves; pods go on running".into(),
        ];
        let pins = self
            .pins
            .iter()
            .map(|(member, version)| format!("Take the packages and the kubelet of {} back to {version}", member.name));
        self.outline.steps.extend(pins);
        self.outline.steps.push("See each stay up, and forget the jobs and rollouts that the snapshot holds".into());
        Ok(())
    }

    /// Takes the snapshot off the nodes again. A restore that has begun keeps what it needs.
    pub async fn discard(&self) {
        if !self.is_resumed {
            join_all(self.members.iter().map(|member| member.agent.discard_snapshot(&self.restore.sha256))).await;
        }
    }

    /// On every member at once, but those that have finished.
    async fn stage(&self, stage: RestoreStage, observer: Observer<'_>) -> Result<()> {
        let due = self.members.iter().filter(|member| member.stage(&self.restore) != Some(RestoreStage::Finish));
        let run = async |member: &&Member| operate_on(member, &self.request(member, stage), observer).await;
        join_all(due.map(run)).await.into_iter().try_for_each(|ended| ended.map(drop))
    }

    /// A problem with the code `Blocked` has changed nothing.
    pub async fn run(self, observer: Observer<'_>) -> Result<Restored> {
        if !self.is_resumed
            && let Err(problem) = self.stage(RestoreStage::Prepare, observer).await
        {
            self.discard().await;
            return Err(problem.code(Code::Blocked));
        }
        let rest = async {
            self.stage(RestoreStage::Replace, observer).await?;
            for (member, version) in &self.pins {
                operate_on(member, &Intent::PinPackages { version: (*version).into() }.into(), observer).await?;
                operate_on(
                    member,
                    &Intent::Service { action: ServiceAction::Restart, unit: Unit::Kubelet }.into(),
                    observer,
                )
                .await?;
            }
            self.stage(RestoreStage::Finish, observer).await?;
            let mut kept = BTreeMap::new();
            for member in &self.members {
                // One that had finished before has been sent the snapshot again.
                member.agent.discard_snapshot(&self.restore.sha256).await?;
                kept.extend(member.agent.etcd().await?.restore.map(|progress| (member.name.clone(), progress.kept)));
            }
            Ok(Restored { id: self.restore.id.clone(), kept, version: self.pins.first().map(|(_, version)| *version) })
        };
        rest.await.map_err(|problem: Problem| {
            let first = problem.remedy.clone().unwrap_or("`nodeagent doctor` on that node names the cause".into());
            let problem = problem
                .code(Code::Failed)
                .state("the restore is unfinished; each member keeps the data that it replaces");
            problem.remedy(format!("{first}; then run the same command again"))
        })
    }
}
