//! Showing and verifying agents' audit logs.

use std::cell::Cell;

use jiff::Timestamp;
use nodeagent_fleet::deeds;
use nodeagent_proto::{Audit, AuditRecord, ChainState, Problem};
use serde::Serialize;

use super::status::ask_all;
use crate::{
    args::{Global, Targets},
    failure::{Exit, Failure, Outcome},
    render::table,
    targets::Target,
    ui::{Ui, warn},
};

fn record(AuditRecord { at, entry, .. }: &AuditRecord) -> String {
    let serial = entry.serial.as_ref().map(|serial| format!(", serial {serial}")).unwrap_or_default();
    let operation = entry.operation.as_ref().map(|id| format!("operation {id} ")).unwrap_or_default();
    let who = format!("{} ({}{serial}) from {}", entry.caller, entry.role, entry.address);
    let request = entry
        .deed
        .as_ref()
        .map_or(entry.request.clone(), |deed| format!("{} {} {}", deed.kind, deed.node, deed.detail));
    format!("{at:.0}  {who}\n    {request}\n    {operation}{}\n", entry.result)
}

/// One line of the timeline.
#[derive(Serialize)]
struct Happening {
    at: Timestamp,
    node: String,
    by: String,
    what: String,
}

/// `keeper` is the node whose agent has the record.
fn happening(keeper: &str, AuditRecord { at, entry, .. }: &AuditRecord) -> Happening {
    let (node, what) = match (&entry.deed, &entry.operation) {
        (Some(deed), _) if deed.detail.is_empty() => (&*deed.node, deed.kind.to_string()),
        (Some(deed), _) => (&*deed.node, format!("{}: {}", deed.kind, deed.detail)),
        (None, Some(id)) if entry.request.starts_with("POST /v1/operations ") => {
            (keeper, format!("operation {id} {}", entry.result))
        }
        (None, _) => (keeper, format!("{}: {}", entry.request, entry.result)),
    };
    Happening { at: *at, node: node.into(), by: entry.caller.clone(), what }
}

/// A control plane keeps what was done to a node that was down, so those are asked too.
async fn kept_elsewhere(
    targets: &Targets,
    limit: u32,
    since: Timestamp,
    global: &Global,
) -> Vec<(String, Vec<AuditRecord>)> {
    if targets.nodes.all || targets.nodes.is_empty() {
        return Vec::new();
    }
    let ask = async {
        deeds::at_control_planes(&global.cluster().await?, &global.fleet_quietly()?, limit, Some(since), None).await
    };
    let asked = ask.await.unwrap_or_else(|problem| vec![("the cluster".into(), Err(problem))]);
    let known = |(node, answer): (String, Result<_, Problem>)| {
        let records =
            answer.inspect_err(|problem| warn(&format!("what {node} has on record is missing: {problem}"))).ok()?;
        Some((node, records))
    };
    asked.into_iter().filter_map(known).collect()
}

pub async fn timeline(targets: &Targets, limit: u32, since: Timestamp, global: &Global, ui: &Ui) -> Outcome {
    let mut targets = targets.clone();
    targets.nodes.all |= targets.is_empty(global);
    let (elsewhere, is_broken) = (kept_elsewhere(&targets, limit, since, global).await, Cell::new(false));
    let ask = async |target: &Target| target.client()?.search_audit(limit, Some(since), None).await;
    let show = |answers: &[(&str, Audit)]| {
        let is_asked = |node: &str| answers.iter().any(|(asked, _)| *asked == node);
        let own = answers.iter().flat_map(|(node, audit)| audit.records.iter().map(|record| happening(node, record)));
        let more = elsewhere
            .iter()
            .filter(|(keeper, _)| !is_asked(keeper))
            .flat_map(|(keeper, all)| all.iter().map(|it| happening(keeper, it)));
        let is_meant =
            |it: &Happening| targets.nodes.all || is_asked(&it.node) || targets.nodes.names.contains(&it.node);
        let mut all: Vec<_> = own.chain(more).filter(|it| it.at >= since && is_meant(it)).collect();
        all.sort_by_key(|it| it.at);
        ui.set("timeline", &all);
        let broken = answers
            .iter()
            .flat_map(|(node, audit)| audit.chains.iter().filter(|it| it.damage.is_some()).map(|it| verdict(node, it)));
        let broken: String = broken.collect();
        is_broken.set(!broken.is_empty());
        let rows = all.into_iter().map(|it| vec![format!("{:.0}", it.at), it.node, it.by, it.what]);
        format!("{}\n{broken}", table(&["TIME", "NODE", "BY", "WHAT"], rows))
    };
    ask_all((&targets, global, ui), "audit", ask, show).await?;
    unless_broken(is_broken.get())
}

fn unless_broken(is_broken: bool) -> Outcome {
    if is_broken { Err(Failure::new(Exit::Findings, Problem::failed("an audit log is broken"))) } else { Ok(()) }
}

fn verdict(node: &str, ChainState { chain, records, head, damage }: &ChainState) -> String {
    match damage {
        Some(damage) => format!("{node}: the chain of {chain} is BROKEN: {damage}\n"),
        None if *records == 0 => format!("{node}: no {chain}\n"),
        None => format!("{node}: the chain of {chain} is intact, at length {records} and hash {head}\n"),
    }
}

pub async fn run(targets: &Targets, limit: u32, global: &Global, ui: &Ui) -> Outcome {
    let is_broken = Cell::new(false);
    let ask = async |target: &Target| target.client()?.audit(limit).await;
    let show = |answers: &[(&str, Audit)]| {
        is_broken.set(answers.iter().flat_map(|(_, audit)| &audit.chains).any(|chain| chain.damage.is_some()));
        let of_node = |(node, audit): &(&str, Audit)| {
            audit.records.iter().map(record).chain(audit.chains.iter().map(|chain| verdict(node, chain))).collect()
        };
        answers.iter().map(of_node).collect::<Vec<String>>().join("\n")
    };
    ask_all((targets, global, ui), "audit", ask, show).await?;
    unless_broken(is_broken.get())
}
