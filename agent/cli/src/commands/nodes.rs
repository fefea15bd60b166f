//! Listing nodes, once or as they change.

use std::{collections::BTreeMap, io::Write, time::Duration};

use nodeagent_fleet::{
    Agents, Cluster, ask_each,
    cluster::nodes::{Feed, Node, Summary},
    skew,
};
use nodeagent_pki::Identity;
use nodeagent_proto::{Code, Problem, Result, Status, Unit, Version};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::{
    args::{Global, List},
    render::{self, unwrapped_table},
    targets::home,
    ui::{Ui, warn},
};

/// A list must not hang on a dead node.
const PATIENCE: Duration = Duration::from_secs(2);
const ASK_EVERY: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Health {
    healthy: bool,
    state: String,
    version: Option<String>,
}

type Healths = BTreeMap<String, Health>;

pub async fn ask_agent(agents: &Agents, node: &Summary, patience: Duration) -> Result<Status> {
    let agent = agents.client(&node.name, node.address.as_deref())?;
    timeout(patience, agent.status())
        .await
        .unwrap_or_else(|_| Err(Problem::new(Code::Unreachable, "it does not answer")))
}

fn health(answer: Result<Status>) -> Health {
    let status = match answer {
        Ok(status) => status,
        Err(problem) => return Health { healthy: false, state: problem.code.to_string(), version: None },
    };
    let fault = match &status.runtime {
        _ if status.why_unavailable("services").is_some() => Some("kubelet unknown"),
        _ if !status.service(Unit::Kubelet).is_some_and(|kubelet| kubelet.running) => Some("kubelet down"),
        Some(runtime) if runtime.ready => (!runtime.network_ready).then_some("no pod network"),
        _ => Some("runtime down"),
    };
    let fault = fault.or(status.why_unavailable("operation").map(|_| "journal unusable"));
    let busy = status.operation.as_ref().map(|current| format!("{}: {}", current.state, current.title));
    let state = busy.unwrap_or(fault.unwrap_or("ok").into());
    Health { healthy: fault.is_none(), state, version: status.agent.map(|agent| agent.version) }
}

/// Empty without an identity, which listing nodes does not need.
async fn ask_agents(agents: Option<&Agents>, nodes: Vec<Summary>) -> Healths {
    let Some(agents) = agents else { return Healths::new() };
    let ask = async |node: &Summary| (node.name.clone(), health(ask_agent(agents, node, PATIENCE).await));
    ask_each(&nodes, ask).await.into_iter().collect()
}

struct Layout {
    apiserver: Version,
    is_wide: bool,
    show_labels: bool,
}

impl Layout {
    fn cells(&self, node: &Node, healths: &Healths) -> Vec<(String, String)> {
        let (summary, info) =
            (Summary::of(node), node.status.clone().and_then(|status| status.node_info).unwrap_or_default());
        let (health, skew_heading) = (healths.get(&summary.name), format!("SKEW FROM {}", self.apiserver));
        let mut cells = vec![
            ("NODE", Some(summary.name.clone())),
            ("STATUS", Some(render::status::node_status(&summary))),
            ("ROLES", Some(summary.roles.join(","))),
            ("ADDRESS", summary.address.clone()),
            ("KUBELET", summary.kubelet_version.map(String::from)),
            (&*skew_heading, summary.kubelet_version.and_then(|kubelet| skew::describe(kubelet, self.apiserver))),
            ("AGENT", health.map(|health| health.state.clone())),
        ];
        if self.is_wide {
            cells.extend([
                ("AGENT VERSION", health.and_then(|health| health.version.clone())),
                ("OS", Some(info.os_image)),
                ("KERNEL", Some(info.kernel_version)),
                ("RUNTIME", Some(info.container_runtime_version)),
                ("POD CIDRS", Some(summary.pod_cidrs.join(","))),
                ("TAINTS", Some(summary.taints.join(","))),
            ]);
        }
        cells.extend(self.show_labels.then(|| ("LABELS", Some(render::node::labels(&summary).join(",")))));
        cells
            .into_iter()
            .map(|(heading, cell)| (heading.into(), cell.filter(|text| !text.is_empty()).unwrap_or("-".into())))
            .collect()
    }

    fn row(&self, node: &Node, healths: &Healths) -> Vec<String> {
        self.cells(node, healths).into_iter().map(|(_, cell)| cell).collect()
    }

    fn table(&self, rows: impl IntoIterator<Item = Vec<String>>) -> String {
        let headings = self.cells(&Node::default(), &Healths::new());
        unwrapped_table(&headings.iter().map(|(heading, _)| &**heading).collect::<Vec<_>>(), rows)
    }
}

/// Prints each row that changes, until the reader goes away.
async fn watch(
    args: &List,
    cluster: &Cluster,
    agents: Option<&Agents>,
    layout: &Layout,
    first: Vec<Node>,
    mut healths: Healths,
) {
    let is_wanted = |node: &&Node| {
        args.nodes.names.is_empty() || args.nodes.names.iter().any(|name| node.metadata.name.as_ref() == Some(name))
    };
    let rows = |nodes: &[Node], healths: &Healths| -> BTreeMap<_, _> {
        nodes.iter().map(|node| layout.row(node, healths)).map(|row| (row[0].clone(), row)).collect()
    };
    let poll = |nodes: &[Node]| {
        let nodes = nodes.iter().map(Summary::of).collect();
        Box::pin(async move {
            sleep(ASK_EVERY).await;
            ask_agents(agents, nodes).await
        })
    };
    let (mut feed, mut shown, mut polling) =
        (Feed::new(cluster, args.nodes.selector.as_deref()), rows(&first, &healths), poll(&first));
    let (mut nodes, mut is_stale) = (first, false);
    loop {
        tokio::select! {
            news = feed.changed() => {
                news.as_ref().err().filter(|_| !is_stale).into_iter().for_each(|problem| warn(&format!("{problem}; trying again")));
                is_stale = news.is_err();
                // A burst of changes is taken in as one.
                let _ = timeout(Duration::from_millis(100), async { while feed.changed().await.is_ok() {} }).await;
                nodes = feed.nodes().map_or(nodes, |all| all.filter(is_wanted).cloned().collect());
            }
            answers = &mut polling => (healths, polling) = (answers, poll(&nodes)),
        }
        let now = rows(&nodes, &healths);
        let left = shown.keys().filter(|name| !now.contains_key(*name)).map(|name| vec![name.clone(), "gone".into()]);
        let changed: Vec<_> = now.values().filter(|row| shown.get(&row[0]) != Some(row)).cloned().chain(left).collect();
        // Laid out beneath all the rows, to keep their columns.
        let text = layout.table(shown.values().chain(&changed).cloned());
        if text.lines().skip(1 + shown.len()).try_for_each(|line| writeln!(std::io::stdout(), "{line}")).is_err() {
            return;
        }
        shown = now;
    }
}

pub async fn run(args: &List, global: &Global, ui: &Ui) -> Result<()> {
    if args.watch && ui.is_json() {
        return Err(Problem::invalid(
            "--watch never ends, so it cannot be one JSON document",
            "leave out one of the two",
        ));
    }
    let (cluster, agents) = (global.cluster().await?, global.fleet());
    if let Some(problem) = agents.as_ref().err().filter(|_| Identity::exists(&home())) {
        warn(&format!("the agents are not asked: {problem}"));
    }
    let agents = agents.ok();
    let (apiserver, nodes) = tokio::try_join!(cluster.version(), args.nodes.find(&cluster))?;
    let healths = ask_agents(agents.as_ref(), nodes.iter().map(Summary::of).collect()).await;
    ui.set("apiserver_version", apiserver);
    for node in nodes.iter().map(Summary::of).filter(|_| ui.is_json()) {
        ui.set_for(&node.name, "summary", &node);
        ui.set_for(&node.name, "skew", node.kubelet_version.and_then(|kubelet| skew::describe(kubelet, apiserver)));
        ui.set_for(&node.name, "agent", healths.get(&node.name));
    }
    let layout = Layout { apiserver, is_wide: ui.is_wide(), show_labels: args.show_labels };
    ui.print(&layout.table(nodes.iter().map(|node| layout.row(node, &healths))));
    for node in nodes.iter().map(Summary::of) {
        node.absence.iter().for_each(|absence| ui.print(&format!("{}: {absence}", node.name)));
    }
    if args.watch {
        watch(args, &cluster, agents.as_ref(), &layout, nodes, healths).await;
    }
    Ok(())
}
