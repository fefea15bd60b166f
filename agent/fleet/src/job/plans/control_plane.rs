//! A control plane's upgrade. It is always in place and only ever goes forwards, so a backup comes first.

use nodeagent_proto as proto;
use nodeagent_proto::{Effect, Intent, OperationRequest, Problem, Result, Strategy, Version};

use super::upgrade::Upgrade;
use crate::{
    cluster::token,
    etcd::{backup_key, backups::Series},
    job::{
        draft::Draft,
        envelope::{Ending, Steps},
        host_facts::HostFacts,
        steps::{backup::CopyBackup, host::Snapshot, operate::Operate},
    },
};

async fn plan_backup(draft: &mut Draft, steps: &mut Steps, from: Version) -> Result<()> {
    const WITHOUT: &str = "or make a backup your own way and add --no-snapshot";
    let dir = draft.context.backups.clone().ok_or_else(|| {
        Problem::blocked("no directory is named for the control plane's backup", format!("name one, {WITHOUT}"))
    })?;
    let agent = draft.agent()?;
    let on_host = agent.plan(&Intent::EtcdSnapshot {}.into()).await?;
    on_host
        .check_runnable()
        .map_err(|problem| problem.during("no etcd snapshot can be taken").remedy(format!("fix that, {WITHOUT}")))?;
    let ca_hashes = token::discovery(&draft.cluster).await?.ca_cert_hashes;
    let series = Series::new(ca_hashes.first().map_or("", |hash| hash), from);
    backup_key::preview(&draft.agents.identity, &agent, &series.dir(&dir), &mut draft.record.plan).await.map_err(
        |problem| {
            let remedy = format!("{}, {WITHOUT}", problem.remedy.as_deref().unwrap_or("fix that"));
            problem.remedy(remedy)
        },
    )?;
    let snapshot = Snapshot { node: draft.name.clone(), address: draft.record.before.address.clone() };
    steps.then(snapshot).then(CopyBackup { series: Some(series) });
    Ok(())
}

impl Upgrade {
    pub(super) async fn plan_control_plane(&self, draft: &mut Draft, from: Version) -> Result<Steps> {
        let (name, goal, conflicts) = (draft.name.clone(), &self.goal, self.kubelet_config_conflicts);
        let mut upgrade = self.on_host(draft);
        let discovery = Some(token::discovery(&draft.cluster).await?);
        let prepare = |upgrade: &proto::Upgrade| Intent::PrepareControlPlane {
            upgrade: upgrade.clone(),
            discovery: discovery.clone(),
            overrides: self.overrides.clone(),
        };
        let ignore_findings = self.ignore_findings.clone();
        let request = OperationRequest {
            ignore_findings: ignore_findings.clone(),
            kubelet_config_conflicts: conflicts,
            later_versions: draft.context.later_versions(),
            ..prepare(&upgrade).into()
        };
        let on_host = draft.agent()?.plan(&request).await?;
        let facts = HostFacts::of(&on_host);
        let (exact, to) = facts.offer(&name)?;
        upgrade.version = exact.parse()?;
        let running = facts.control_plane_version.unwrap_or(from);

        draft.plan().title = format!("upgrade control plane {name} from {} to {to}", running.min(from));
        draft
            .plan()
            .facts
            .extend([("package_version".into(), exact.clone()), ("strategy".into(), Strategy::InPlace.to_string())]);
        let mut steps = Steps::none();
        steps.ending = Ending::At(to);
        if facts.control_plane_version.is_none_or(|running| running == to) && self.is_done(draft, to).await? {
            draft.plan().notes.push(format!("already at {to}"));
            return Ok(steps);
        }
        if goal.strategy == Some(Strategy::Rejoin) || goal.recreate_node || goal.clean_network {
            draft.plan().notes.push("A control plane is upgraded in place, whatever the workers' strategy".into());
        }
        draft.take_remarks(&on_host);
        draft
            .plan()
            .warnings
            .push("A control plane is not rolled back: after a failure, it is tried again or restored".into());
        if self.no_snapshot {
            draft.plan().warnings.push("No etcd snapshot is taken, and no keys are copied".into());
        } else if let Err(problem) = plan_backup(draft, &mut steps, running).await {
            draft.plan().blockers.push(problem);
        }

        let summary = format!("Download {exact}, install kubeadm, pull the images, run kubeadm's checks");
        steps.operate(Operate {
            ignore_findings,
            conflicts,
            ..Operate::new("prepare", summary, Effect::Changes, prepare(&upgrade))
        });
        let summary =
            format!("Check etcd's quorum, run kubeadm upgrade, install kubelet {exact}, wait for the apiserver");
        let replace = Intent::UpgradeControlPlane { upgrade, overrides: self.overrides.clone() };
        steps.then_drain().operate(Operate::new("replace", summary, Effect::Destroys, replace));
        steps.impact = self.sparing.impact(draft, (running.min(from), to), &facts).await?;
        Ok(steps)
    }
}
