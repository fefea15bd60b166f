//! Cordons and drains.

use nodeagent_fleet::{
    Cluster,
    cluster::{
        absence::Absence,
        cordon,
        nodes::{self, Summary},
    },
    drain,
};
use nodeagent_proto::{Code, Deed, DeedKind, Plan, Problem, Progress, printable};

use crate::{
    args::{ChangingNodes, DrainFlags, Global, Nodes, Why},
    failure::{Exit, Failure, Outcome, interrupt},
    render::{self, text::to_stderr},
    ui::Ui,
};

impl DrainFlags {
    pub fn options(&self) -> drain::Options {
        drain::Options {
            force: self.force,
            ignore_daemonsets: self.ignore_daemonsets,
            delete_emptydir_data: self.delete_emptydir_data,
            disable_eviction: self.disable_eviction,
            wait_for_budgets: self.wait_for_budgets,
            grace_period_seconds: self.grace_period.try_into().ok(),
            timeout_seconds: self.timeout,
            pod_selector: self.pod_selector.clone(),
            skip_wait_for_delete_seconds: self.skip_wait_for_delete_timeout,
        }
    }
}

async fn select(nodes: &Nodes, global: &Global) -> Outcome<(Cluster, Vec<Summary>)> {
    let select = async {
        nodes.check_given()?;
        let cluster = global.cluster().await?;
        nodes.resolve(&cluster).await.map(|nodes| (cluster, nodes))
    };
    select.await.map_err(Failure::refused)
}

impl Why {
    fn absence(&self, global: &Global) -> Outcome<Option<Absence>> {
        Absence::declare(global.own_name(), self.reason.as_deref(), self.until).map_err(Failure::refused)
    }
}

fn deed(kind: DeedKind, node: &Summary, absence: Option<&Absence>) -> (Option<String>, Deed) {
    let until = absence.and_then(|absence| absence.until).map(|until| format!("until {until:.0}"));
    let parts: Vec<_> = absence.and_then(|absence| absence.reason.clone()).into_iter().chain(until).collect();
    (node.address.clone(), Deed { kind, node: node.name.clone(), detail: parts.join(", ") })
}

/// Evicts nothing, so it does not ask. Without a `why`, it uncordons.
pub async fn set_cordon(why: Option<&Why>, changing: &ChangingNodes, global: &Global, ui: &Ui) -> Outcome {
    let (cordoned, absence) = (why.is_some(), why.map(|why| why.absence(global)).transpose()?.flatten());
    let ((cluster, nodes), mut done) = (select(&changing.nodes, global).await?, Vec::new());
    let all = async {
        for node @ Summary { name, .. } in &nodes {
            let changed = match (changing.consent.dry_run, cordoned) {
                (true, _) => Ok(node.cordoned != cordoned || absence.is_some()),
                (false, true) => cordon::cordon(&cluster, name, absence.as_ref()).await,
                (false, false) => cordon::uncordon(&cluster, name).await,
            };
            let changed = changed.map_err(|problem| Failure::failed(problem).on(name))?;
            let tense = match (changed, changing.consent.dry_run) {
                (false, _) => "already ",
                (true, true) => "would be ",
                (true, false) => {
                    done.push(deed(
                        if cordoned { DeedKind::Cordon } else { DeedKind::Uncordon },
                        node,
                        absence.as_ref(),
                    ));
                    ""
                }
            };
            ui.print(&format!("{name} {tense}{}", if cordoned { "cordoned" } else { "uncordoned" }));
            ui.set_for(name, "changed", changed);
        }
        Ok(())
    };
    let outcome = all.await;
    global.record(&done).await;
    outcome
}

pub async fn drain(changing: &ChangingNodes, why: &Why, flags: &DrainFlags, global: &Global, ui: &Ui) -> Outcome {
    let absence = why.absence(global)?;
    let ((cluster, nodes), options) = (select(&changing.nodes, global).await?, flags.options());
    let mut blocked = None;
    for Summary { name, .. } in &nodes {
        let mut plan = Plan::new(format!("cordon and drain {name}"));
        async {
            drain::preview(&cluster, &nodes::get(&cluster, name).await?, &options, Default::default(), &mut plan).await
        }
        .await
        .map_err(|problem| Failure::refused(problem).on(name))?;
        ui.preview(&render::plan::plan(None, &plan, &Progress::default()));
        blocked = blocked.or(plan.check_runnable().err().map(|problem| Failure::refused(problem).on(name)));
        ui.set_for(name, "plan", plan);
    }
    blocked.map_or(Ok(()), Err)?;
    if !ui.agree(changing.consent)? {
        return Ok(());
    }
    let names: Vec<_> = nodes.iter().map(|node| node.name.clone()).collect();
    let on_drained = |name: &str, removed: Vec<String>| {
        ui.print(&format!("{name} drained: {} pods removed", removed.len()));
        ui.set_for(name, "removed", removed);
    };
    // Beforehand: one that is interrupted or times out has evicted pods too.
    global.record(&nodes.iter().map(|node| deed(DeedKind::Drain, node, absence.as_ref())).collect::<Vec<_>>()).await;
    tokio::select! {
        drained = drain::drain(&cluster, &names, &options, absence.as_ref(), |text| to_stderr(&printable(text)), on_drained) => drained.map_err(Failure::failed),
        () = interrupt() => {
            let problem = Problem::new(Code::Cancelled, "interrupted").state("still cordoned, and pods that were evicted are still ending");
            Err(Failure::new(Exit::Interrupted, problem.remedy(format!("run the same command to finish, or `nodeagent uncordon {}`", names.join(" ")))))
        }
    }
}
