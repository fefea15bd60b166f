//! Previews an operation, runs exactly what was previewed, and follows it to its end.
//!
//!     cargo run -p nodeagent-client --example restart_kubelet -- ~/.config/nodeagent w1 192.0.2.11

use std::path::Path;

use nodeagent_client::{Client, outcome};
use nodeagent_pki::Identity;
use nodeagent_proto::{Change, Event, Intent, OperationRequest, Problem, Result, ServiceAction, Unit};

#[tokio::main]
async fn main() -> Result<()> {
    let [identity, node, address] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err(Problem::invalid("wrong arguments", "give IDENTITY_DIRECTORY NODE ADDRESS"));
    };
    let agent = Client::remote(&Identity::load(Path::new(identity))?, node, &address.parse()?)?;

    let mut request = OperationRequest::from(Intent::Service { action: ServiceAction::Restart, unit: Unit::Kubelet });
    let plan = agent.plan(&request).await?;
    plan.check_runnable()?;
    request.plan_digest = Some(plan.digest());

    // An orchestrator would use its own job's id, so that a retry finds the same operation.
    let key = format!("example-{}-{:?}", std::process::id(), std::time::SystemTime::now());
    let operation = agent.submit(&request, &key).await?;
    let show = |event: &Event| {
        if let Change::StepFinished { step, .. } = &event.change {
            println!("finished {step}");
        }
    };
    let ended = agent.follow(&operation.id, &show, &|problem| eprintln!("waiting: {problem}")).await?;
    println!("{}: {}", ended.plan.title, ended.progress.state);
    outcome(&ended, node)
}
