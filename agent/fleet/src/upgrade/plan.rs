//! Planning an upgrade while the node serves. Nothing here changes anything.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodeagent_engine::{Action, PlanBuilder};
use nodeagent_proto::{Intent, OperationRequest, Plan, Problem, Result, State, Strategy, Upgrade, Version};

use super::{
    Job, Options,
    care::{check_is_linux_worker, plan_drain, plan_verify, some_nodes},
    earlier::{Found, INHERITED, find},
    record::Record,
    steps::{
        DeleteToken, MintToken,
        host::{Prepare, Replace, RestoreHost, Snapshot},
        node::{Cordon, RecreateNode, Uncordon},
        verify::{Baseline, Verify},
    },
    token, versions,
};
use crate::{Agents, Cluster, nodes::CONTROL_PLANE};

async fn plan_snapshot(cluster: &Cluster, agents: &Agents) -> Result<Snapshot> {
    let mut reasons = Vec::new();
    for node in some_nodes(cluster, CONTROL_PLANE).await? {
        let check = async {
            agents
                .client(&node.name, node.address.as_deref())?
                .plan(&Intent::EtcdSnapshot {}.into())
                .await?
                .check_runnable()
        };
        match check.await {
            // Another operator's upgrade may be taking one just now.
            Ok(()) | Err(Problem { code: nodeagent_proto::Code::Busy, .. }) => {
                return Ok(Snapshot { node: node.name, address: node.address });
            }
            Err(problem) => reasons.push(format!("{}: {problem}", node.name)),
        }
    }
    let why = if reasons.is_empty() { "no control plane is Ready".into() } else { reasons.join("; ") };
    Err(Problem::blocked(
        format!("no etcd snapshot can be taken: {why}"),
        "get the agent working on a control plane, or add --no-snapshot",
    ))
}

fn check_can_be_recreated(node: &Node) -> Result<()> {
    let why = if node.annotations().contains_key("cluster.x-k8s.io/machine") {
        "a Cluster API Machine owns it, and would be orphaned".to_owned()
    } else if let Some(finalizer) = node.finalizers().first() {
        format!("its finalizer {finalizer} would hold up the deletion")
    } else {
        return Ok(());
    };
    Err(Problem::blocked(format!("the Node cannot be recreated: {why}"), "leave out --recreate-node"))
}

pub async fn plan_upgrade(cluster: &Cluster, agents: &Agents, name: &str, options: &Options) -> Result<Job> {
    let goal = &options.goal;
    let is_same_job = |record: &Record| match &record.goal {
        Some(stored) if stored == goal => Ok(true),
        Some(other) => Err(Problem::blocked(
            "another upgrade of this node is unfinished",
            format!("finish it with `nodeagent upgrade {name} {other}`, or undo it with `nodeagent rollback {name}`"),
        )),
        None => Err(Problem::blocked(
            "a rollback of this node is unfinished",
            format!("finish it with `nodeagent rollback {name}`"),
        )),
    };
    let (node, earlier) = match find(cluster, agents, name, is_same_job).await? {
        Found::Unfinished(job) => return Ok(*job),
        Found::Fresh(found) => *found,
    };
    let found = earlier.as_ref().map(|earlier| earlier.attempt.clone());
    let mut record = Record::draft(&node, Some(goal.clone()), earlier.as_ref());
    let earlier = earlier.filter(|earlier| !earlier.is_spent());
    // Only a failure leaves a restore point that is older than the node's present state and still worth more.
    let retried =
        earlier.as_ref().filter(|earlier| earlier.progress().state != State::Cancelled || !record.before.ready);
    match retried {
        Some(failed) => record.before.kubelet_version = failed.before.kubelet_version,
        None => record.restore_point = format!("upgrade-{}", record.attempt),
    }
    let before = record.before.clone();
    check_is_linux_worker(&before)?;
    let from = before.kubelet_version.ok_or_else(|| {
        Problem::blocked(format!("{name} has never reported a kubelet version"), "use `nodeagent join`")
    })?;
    let (apiserver, discovery) = tokio::try_join!(cluster.version(), token::discovery(cluster))?;
    versions::check_target(goal.version.series(), apiserver)?;
    let strategy = versions::choose_strategy(
        goal.strategy,
        goal.recreate_node || goal.clean_network,
        from,
        goal.version.series(),
    )?;

    let agent = agents.client(name, before.address.as_deref())?;
    let mut upgrade = Upgrade {
        version: goal.version.clone(),
        restore_point: record.restore_point.clone(),
        no_rollback: options.no_rollback,
        cluster_kubelet_config: options.cluster_kubelet_config,
    };
    let intent = Intent::PrepareUpgrade { upgrade: upgrade.clone(), strategy, discovery: Some(discovery.clone()) };
    let ignore_findings = options.ignore_findings.clone();
    let on_host = agent.plan(&OperationRequest { ignore_findings: ignore_findings.clone(), ..intent.into() }).await?;
    let fact =
        |key: &str| on_host.facts.get(key).ok_or_else(|| Problem::failed(format!("the agent's plan lacks {key}")));
    let exact = fact("package_version")?;
    let to =
        Version::within(exact).ok_or_else(|| Problem::failed(format!("the agent offers {exact:?} as a version")))?;
    upgrade.version = exact.parse()?;
    if fact("node_name")? != name {
        let detail = format!("the agent called {name} is on the machine that joined as {}", fact("node_name")?);
        return Err(Problem::blocked(detail, "install each machine's own identity on it"));
    }

    record.plan = Plan::new(format!(
        "upgrade {name} from {from} to {to}, {}",
        if strategy == Strategy::Rejoin { "by rejoin" } else { "in place" }
    ));
    record.plan.facts.extend([("package_version".into(), exact.clone()), ("strategy".into(), strategy.to_string())]);
    let mut job = Job { cluster: cluster.clone(), agents: agents.clone(), record, found };
    if from == to && before.ready && earlier.is_none() && !options.again {
        job.record.plan.notes.push(format!("{name} is already Ready at {to}; --again goes through with it regardless"));
        return Ok(job);
    }
    let plan = &mut job.record.plan;
    versions::remark(plan, from, to, apiserver);
    plan.notes.extend(on_host.notes);
    plan.warnings.extend(on_host.warnings);
    plan.blockers.extend(on_host.blockers);
    plan.facts.extend(earlier.as_ref().map(|earlier| (INHERITED.to_owned(), earlier.attempt.clone())));
    let drain = plan_drain(&mut job, &options.care).await?;
    let verify = plan_verify(&mut job, &agent, &options.care, to, earlier.as_ref()).await?;

    let (plan, is_rejoin) = (&mut job.record.plan, strategy == Strategy::Rejoin);
    // A node that is known to be sick may be here to be cured.
    let is_sick = !before.ready
        || earlier.is_some()
        || options.again
        || goal.clean_network
        || on_host.facts.contains_key("stale_network");
    if verify.probe.is_some() && !is_sick {
        plan.then(Baseline(Verify {
            version: from,
            daemonsets: Default::default(),
            seconds: verify.seconds.min(90),
            ..verify.clone()
        }));
    }
    if options.no_snapshot {
        plan.warnings.push("No etcd snapshot is taken".into());
    } else if let Some(snapshot) = plan.require(plan_snapshot(cluster, agents).await) {
        plan.then(snapshot);
    }
    if is_rejoin {
        plan.then(MintToken {}).undo(MintToken::NAME, DeleteToken {});
    }
    let switches_repository = on_host.steps.iter().any(|step| step.id == "switch-repository");
    plan.then(Prepare {
        upgrade: upgrade.clone(),
        strategy,
        discovery: discovery.clone(),
        switches_repository,
        ignore_findings,
    })
    .then(Cordon {})
    .then(drain);
    if goal.recreate_node || earlier.as_ref().is_some_and(Record::is_between_nodes) {
        plan.require(check_can_be_recreated(&node));
        plan.then(RecreateNode { replace: goal.recreate_node });
        if !options.no_rollback {
            plan.undo(RecreateNode::NAME, RecreateNode { replace: false });
        }
    }
    let replace = Replace {
        upgrade,
        rejoin: is_rejoin.then_some(discovery),
        clean_network: goal.clean_network,
        drain: options.care.drain.clone(),
    };
    plan.then(replace).then(verify.clone()).then(Uncordon {});
    if is_rejoin || earlier.is_some() {
        plan.then(DeleteToken {});
    }
    if !options.no_rollback {
        // After an earlier failure the node is out of service from the start, and any rollback must end that.
        let first_touch = if goal.recreate_node { RecreateNode::NAME } else { Replace::NAME };
        let (touched, cordoned) =
            if earlier.is_some() { (Prepare::NAME, Prepare::NAME) } else { (first_touch, Cordon::NAME) };
        // After a pin, a restart brings up the installed kubelet, not the one that runs now.
        let installed = on_host.facts.get("kubelet_version").and_then(|text| Version::within(text));
        let from = installed.filter(|_| earlier.is_none()).unwrap_or(from);
        plan.undo(Prepare::NAME, RestoreHost {})
            .undo(touched, Verify { version: from, ..verify })
            .undo(cordoned, Uncordon {});
    }
    Ok(job)
}
