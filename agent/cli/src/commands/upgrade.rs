//! Upgrading, and rolling a worker back.

use nodeagent_fleet::{
    drain,
    job::{
        self, DisruptionOptions, JobSpec, PlanContext,
        plans::{self, Goal, Rollback, Sparing},
    },
    rollout::is_one_worker,
};
use nodeagent_proto::{Overrides, Strategy};

use super::{job::preview_and_run, rollout};
use crate::{
    args::{ChangingNodes, DisruptionFlags, Global, StrategyFlag, Upgrade, VerifyFlags},
    failure::{Failure, Outcome},
    targets::only,
    ui::Ui,
};

impl VerifyFlags {
    pub fn options(&self, drain: drain::Options) -> DisruptionOptions {
        DisruptionOptions { drain, verify_seconds: self.verify_timeout, no_probe: self.no_probe }
    }
}

impl DisruptionFlags {
    pub fn options(&self) -> DisruptionOptions {
        self.verify.options(self.drain.options())
    }
}

async fn on_one_node(spec: &JobSpec, changing: &ChangingNodes, global: &Global, ui: &Ui) -> Outcome {
    let select = async {
        changing.nodes.check_given()?;
        let (cluster, agents) = (global.cluster().await?, global.fleet()?);
        // A name is not looked up here: halfway through a job, only its record may know the node.
        let mut names = changing.nodes.unique_names();
        if names.is_empty() {
            names = changing.nodes.resolve(&cluster).await?.into_iter().map(|node| node.name).collect();
        }
        Ok((cluster, agents, only(names, "this command takes one at a time")?))
    };
    let (cluster, agents, node) = select.await.map_err(Failure::refused)?;
    let whole = async {
        let job = job::plan(&cluster, &agents, &node, spec, &PlanContext::default()).await.map_err(Failure::refused)?;
        preview_and_run(job, &node, changing.consent, ui).await
    };
    whole.await.map(drop).map_err(|failure| failure.on(&node))
}

pub async fn upgrade(args: &Upgrade, global: &Global, ui: &Ui) -> Outcome {
    let strategy = match args.strategy {
        StrategyFlag::InPlace => Some(Strategy::InPlace),
        StrategyFlag::Rejoin => Some(Strategy::Rejoin),
        StrategyFlag::Auto => None,
    };
    let upgrade = plans::Upgrade {
        goal: Goal {
            version: args.to.clone(),
            strategy,
            recreate_node: args.recreate_node,
            clean_network: args.clean_network,
        },
        no_snapshot: args.no_snapshot,
        no_rollback: args.no_rollback,
        cluster_kubelet_config: args.settings.cluster_kubelet_config,
        kubelet_config_conflicts: args.settings.conflicts(),
        again: args.again,
        is_passing: false,
        sparing: if args.no_drain { Sparing::OrRefuse } else { Sparing::Never },
        ignore_findings: args.preflight.ignored.clone(),
        overrides: Overrides {
            discard_manifest_edits: args.settings.discard_manifest_edits,
            ignore_preflight_errors: args.ignore_preflight_errors.clone(),
        },
        upkeep: args.settings.upkeep(
            args.os_patch.then_some(args.all_updates),
            args.apply_config,
            &args.changing.nodes,
            &args.reboot,
            &args.preflight,
        ),
    };
    // A rollout fixes a patch's versions, and stores a pool's settings.
    let may_go_alone = upgrade.upkeep.is_empty();
    let spec =
        JobSpec { refresh_daemonsets: args.refresh_daemonsets, ..JobSpec::new(upgrade, args.disruption.options()) };
    let names = args.changing.nodes.unique_names();
    if may_go_alone
        && !args.rollout.is_given()
        && names.len() == 1
        && is_one_worker(&global.cluster().await.map_err(Failure::refused)?, &names).await.map_err(Failure::refused)?
    {
        return on_one_node(&spec, &args.changing, global, ui).await;
    }
    rollout::run(spec, &args.changing.nodes, &args.rollout, args.changing.consent, global, ui).await
}

pub async fn rollback(changing: &ChangingNodes, flags: &DisruptionFlags, global: &Global, ui: &Ui) -> Outcome {
    on_one_node(&JobSpec::new(Rollback::default(), flags.options()), changing, global, ui).await
}
