//! The system's updates, and settings.

use nodeagent_fleet::{
    Mirror,
    job::{
        JobSpec,
        plans::{self, Patch, Upkeep},
    },
    settings::{Configure, Members, Pool},
};
use nodeagent_proto::{Problem, Side};

use super::{rollout, status::ask_all};
use crate::{
    args::{Global, Maintain, Nodes, Preflight, RebootFlags, SettingsFlags, SideFlag, Targets},
    failure::{Exit, Failure, Outcome},
    render,
    targets::Target,
    ui::Ui,
};

impl SettingsFlags {
    pub fn conflicts(&self) -> Option<Side> {
        self.kubelet_config_conflicts.map(|winner| match winner {
            SideFlag::Node => Side::Node,
            SideFlag::Cluster => Side::Cluster,
        })
    }

    /// A file's settings are for the nodes as the command chooses them.
    fn configure(&self, nodes: &Nodes) -> Configure {
        let members = match &nodes.selector {
            Some(labels) => Members::selected_by(labels),
            None if nodes.all => Members::All,
            None => Members::Nodes(nodes.names.iter().cloned().collect()),
        };
        Configure {
            pool: self.settings.clone().map(|settings| Pool { members, settings }),
            cluster_kubelet_config: self.cluster_kubelet_config,
            kubelet_config_conflicts: self.conflicts(),
            discard_manifest_edits: self.discard_manifest_edits,
        }
    }

    /// `all_updates` is absent where no patch is asked for.
    pub fn upkeep(
        &self,
        all_updates: Option<bool>,
        applies: bool,
        nodes: &Nodes,
        reboot: &RebootFlags,
        preflight: &Preflight,
    ) -> Upkeep {
        Upkeep {
            patch: all_updates.map(|all_updates| Patch { all_updates, fixed: None }),
            configure: (applies || self.settings.is_some()).then(|| self.configure(nodes)),
            no_reboot: reboot.no_reboot,
            reboot_seconds: reboot.reboot_timeout,
            ignore_findings: preflight.ignored.clone(),
        }
    }
}

pub async fn maintain(args: &Maintain, all_updates: Option<bool>, applies: bool, global: &Global, ui: &Ui) -> Outcome {
    args.management.attach(global).await.map_err(Failure::refused)?;
    let upkeep = args.settings.upkeep(all_updates, applies, &args.changing.nodes, &args.reboot, &args.preflight);
    let spec = JobSpec::new(plans::Maintain { upkeep }, args.disruption.options());
    let spec = JobSpec { refresh_daemonsets: args.refresh_daemonsets, ..spec };
    rollout::run(spec, &args.changing.nodes, &args.rollout, args.changing.consent, global, ui).await
}

pub async fn updates(targets: &Targets, global: &Global, ui: &Ui) -> Outcome {
    let mirror = Mirror::default();
    let ask = async |target: &Target| {
        let agent = target.client()?;
        let _seat = mirror.seat_for(&agent).await;
        agent.os_updates().await
    };
    ask_all((targets, global, ui), "updates", ask, render::upkeep::updates).await
}

pub async fn diff(nodes: &Nodes, flags: &SettingsFlags, global: &Global, ui: &Ui) -> Outcome {
    let look = async {
        if flags.settings.is_some() {
            nodes.check_given()?;
        }
        let (cluster, agents) = (global.cluster().await?, global.fleet()?);
        let found = nodes.find(&cluster).await?;
        let drifts = flags.configure(nodes).diff(&cluster, &agents, &found).await;
        Ok(found.into_iter().map(|node| node.metadata.name.unwrap_or_default()).zip(drifts))
    };
    let (mut answers, mut failures) = (Vec::new(), Vec::new());
    for (name, drift) in look.await.map_err(Failure::failed)? {
        match drift {
            Ok(drift) => {
                ui.set_for(&name, "drift", &drift);
                answers.push((name, drift));
            }
            Err(problem) => failures.push((name, problem)),
        }
    }
    ui.print(&render::upkeep::drift(&answers));
    ui.fail_for(failures, Failure::failed)?;
    match answers.iter().all(|(_, drift)| drift.is_none()) {
        true => Ok(()),
        false => Err(Failure::new(Exit::Findings, Problem::failed("settings have drifted"))),
    }
}
