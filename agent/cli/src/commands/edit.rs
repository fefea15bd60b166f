//! Labels and taints. As in kubectl they do not ask, unless pods would be evicted.

use nodeagent_fleet::{
    Cluster,
    cluster::nodes::{Node, Summary},
    edit::{Consequences, Edit, split_words},
};
use nodeagent_proto::{Deed, DeedKind, Problem, Result};

use crate::{
    args::{self, Consent, Global, Nodes, node_name},
    failure::{Failure, Outcome},
    render,
    ui::Ui,
};

type Parse = fn(&[String], bool) -> Result<Edit>;

pub async fn label(args: &args::Edit, global: &Global, ui: &Ui) -> Outcome {
    run(args, DeedKind::Label, Edit::labels, "label w1 pool=gpu legacy-", global, ui).await
}

pub async fn taint(args: &args::Edit, global: &Global, ui: &Ui) -> Outcome {
    run(args, DeedKind::Taint, Edit::taints, "taint w1 gpu=true:NoSchedule", global, ui).await
}

async fn read(args: &args::Edit, parse: Parse, example: &str, global: &Global) -> Result<(Cluster, Edit, Vec<Node>)> {
    let (names, changes) = split_words(&args.words, example)?;
    let name = |text: &String| {
        node_name(text).map_err(|remedy| Problem::invalid(format!("{text:?} is not a node name"), remedy))
    };
    let (names, edit) = (names.iter().map(name).collect::<Result<_>>()?, parse(changes, args.overwrite)?);
    let cluster = global.cluster().await?;
    let nodes = Nodes { names, selector: args.selector.clone(), all: args.all }.without_kind(&cluster).await;
    nodes.check_given()?;
    if !nodes.names.is_empty() && (nodes.all || nodes.selector.is_some()) {
        return Err(Problem::invalid("nodes are both named and selected", "give names, or -l, or --all"));
    }
    nodes.find(&cluster).await.map(|nodes| (cluster, edit, nodes))
}

async fn run(args: &args::Edit, kind: DeedKind, parse: Parse, example: &str, global: &Global, ui: &Ui) -> Outcome {
    let (cluster, edit, nodes) = read(args, parse, example, global).await.map_err(Failure::refused)?;
    let (mut drafts, mut refusals) = (Vec::new(), Vec::new());
    for node in &nodes {
        match edit.draft(node) {
            Ok(draft) => drafts.push(draft),
            Err(problem) => refusals.push((node.metadata.name.clone().unwrap_or_default(), problem)),
        }
    }
    ui.fail_for(refusals, Failure::refused)?;
    let consequences = Consequences::of(&cluster, &drafts).await.map_err(Failure::refused)?;
    drafts.iter().for_each(|draft| ui.set_for(&draft.node(), "changes", &draft.changes));
    ui.set("consequences", &consequences);
    ui.preview(&render::node::edit(&drafts, &consequences));
    if !ui.agree(Consent { yes: args.consent.yes || consequences.evictions.is_empty(), ..args.consent })? {
        return Ok(());
    }
    let mut done = Vec::new();
    for (draft, node) in drafts.iter().zip(&nodes) {
        // What was not previewed is not written, whatever the node has become since.
        let name = draft.node();
        let changed = match if draft.changes.is_empty() { Ok(false) } else { edit.apply(&cluster, &name).await } {
            Ok(changed) => changed,
            Err(problem) if done.is_empty() => return Err(Failure::refused(problem).on(&name)),
            Err(problem) => {
                global.record(&done).await;
                return Err(Failure::failed(problem.state(format!("the {} nodes before it were changed", done.len())))
                    .on(&name));
            }
        };
        done.extend(
            changed.then(|| {
                (Summary::of(node).address, Deed { kind, node: name.clone(), detail: draft.changes.join(", ") })
            }),
        );
        ui.print(&format!("{name} {}", if changed { "changed" } else { "unchanged" }));
        ui.set_for(&name, "changed", changed);
    }
    global.record(&done).await;
    Ok(())
}
