//! The auditor's table.

use nodeagent_fleet::{diagnose::Examination, report};
use nodeagent_proto::{Problem, Result};

use crate::{
    args::{Format, Global, Nodes, Targets},
    failure::{Failure, Outcome},
    render,
    ui::Ui,
};

async fn gather(nodes: &Nodes, global: &Global) -> Result<(Vec<report::Row>, Result<Option<report::Backup>>)> {
    let (cluster, agents) = (global.cluster().await?, global.fleet_quietly()?);
    let targets = Targets { nodes: Nodes { all: nodes.is_empty() || nodes.all, ..nodes.clone() }, local: false };
    let (found, patients) = tokio::try_join!(nodes.find(&cluster), targets.to_read(global))?;
    let doctor = Examination {
        patients: &patients,
        request: Default::default(),
        cluster: Ok(cluster.clone()),
        agents: Ok(agents.clone()),
    };
    // Doctor goes first, or it would report the load that looking for updates causes.
    let diagnoses = doctor.run().await.map_err(|(node, problem)| problem.during(node))?;
    let (mut rows, backup) =
        tokio::join!(report::rows(&cluster, &agents, &found), report::last_backup(&cluster, &agents));
    let mut diagnoses: std::collections::HashMap<_, _> =
        patients.iter().map(|target| &target.name).zip(diagnoses).collect();
    for row in &mut rows {
        row.findings =
            diagnoses.remove(&row.node).map(|found| found.findings.into_iter().map(|finding| finding.id).collect());
    }
    Ok((rows, backup))
}

/// It fails for a node that could not be asked, unless someone has taken that out.
pub async fn run(nodes: &Nodes, global: &Global, ui: &Ui) -> Outcome {
    let (rows, backup) = gather(nodes, global).await.map_err(Failure::failed)?;
    rows.iter().for_each(|row| ui.set_for(&row.node, "report", row));
    ui.set("last_backup", backup.as_ref().ok());
    match global.output {
        Format::Csv => ui.print_as_is(&render::report::csv(&rows, &backup).map_err(Failure::failed)?),
        _ => ui.print(&render::report::text(&rows, &backup)),
    }
    let expected = rows.iter().filter(|row| row.absence.as_ref().is_none_or(|absence| absence.is_overdue()));
    let unknown: Vec<(String, Problem)> =
        expected.filter_map(|row| Some((row.node.clone(), row.unknown.first()?.clone()))).collect();
    ui.fail_for(unknown, Failure::failed)?;
    backup.map(drop).map_err(|problem| Failure::failed(problem.during("the last backup is not known")))
}
