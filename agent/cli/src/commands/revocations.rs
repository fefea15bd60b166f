//! Bringing together the revocations that were made from different identity directories.

use std::time::Duration;

use nodeagent_fleet::{
    Agents,
    trust::{
        controller,
        identities::{self, Member, on_each, some_names},
        revocations::Survey,
        whole_fleet::{self, check_is_admin},
    },
};
use nodeagent_pki::{Ledger, Role};
use nodeagent_proto::{Problem, Result};

use crate::{
    args::{Consent, Global},
    failure::{Exit, Failure, Outcome, also},
    targets::home,
    ui::{Ui, warn},
};

pub const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// A plan's lines for what the agents know and this directory does not.
pub fn learned_steps(survey: &Survey) -> Vec<String> {
    let learned = survey.learned.iter().map(|(node, revocation)| {
        let holder = revocation.name.as_deref().map(|name| format!(" of {name:.64}")).unwrap_or_default();
        format!("Take over from {node} the revocation{holder}, serial {}", revocation.serial)
    });
    learned.collect()
}

/// Whether no other directory can have revoked anything yet: this one founded the fleet, and has certified no node.
fn is_new_fleet(agents: &Agents) -> bool {
    Ledger::of(&home()).list().is_ok_and(|all| {
        all.iter().any(|issued| issued.facts.serial == agents.identity.serial)
            && all.iter().all(|issued| issued.principal.role != Role::Node)
    })
}

/// Asks every agent before a grant, so that whoever gets it refuses all that they do. The `newcomers` need not answer.
pub async fn gather(agents: &Agents, newcomers: &[&str], global: &Global) -> Survey {
    let listed = async { identities::members(&global.cluster().await?, agents).await };
    let listed = tokio::time::timeout(ANSWER_LIMIT, listed).await;
    let members =
        listed.unwrap_or_else(|_| Err(Problem::failed("the apiserver does not answer"))).unwrap_or_else(|problem| {
            let given = agents.addresses.keys().map(|name| (name.clone(), agents.client(name, None)));
            given.chain([("the cluster's nodes".into(), Err(problem))]).collect::<Vec<Member>>()
        });
    let survey = Survey::take(&agents.identity, &members, ANSWER_LIMIT).await;
    let silent = some_names(survey.silent().map(|(node, _)| node).filter(|node| !newcomers.contains(node)));
    if !silent.is_empty() && !is_new_fleet(agents) {
        warn(&format!("{silent} could not be asked for revocations, so some may not be passed on"));
    }
    survey
}

/// For a command that issues with no plan, and perhaps with no network.
pub async fn catch_up(newcomer: &str, global: &Global) -> Result<()> {
    match global.fleet() {
        Ok(agents) => {
            let survey = gather(&agents, &[newcomer], global).await;
            learned_steps(&survey).iter().for_each(|step| warn(&format!("this directory lagged. {step}")));
            survey.merged.add_to(&home())
        }
        Err(problem) => {
            warn(&format!("the agents could not be asked for their revocations: {problem}"));
            Ok(())
        }
    }
}

pub async fn sync(consent: Consent, global: &Global, ui: &Ui) -> Outcome {
    let prepare = async {
        let agents = global.fleet()?;
        check_is_admin(&agents.identity)?;
        Ok((whole_fleet::members(global.cluster().await, &agents).await?, agents.identity))
    };
    let (mut members, own) = prepare.await.map_err(Failure::refused)?;
    let survey = Survey::take(&own, &members, ANSWER_LIMIT).await;
    let shut_out = Ledger::of(&home()).shut_out(&survey.merged).map_err(Failure::refused)?;
    let silent = survey.silent().filter(|(node, _)| !shut_out.contains(*node));
    let mut missed: Vec<_> = silent.map(|(node, problem)| (node.to_owned(), problem.clone())).collect();
    members.retain(|(node, _)| survey.lacking(node).is_some_and(|lacking| !lacking.is_empty()));
    let mut steps = learned_steps(&survey);
    let lagging = some_names(members.iter().map(|(node, _)| &**node));
    steps.extend((!members.is_empty()).then(|| format!("Send the whole list to {lagging}")));
    if steps.is_empty() {
        ui.print("Every agent that answers has every revocation.");
    } else {
        ui.preview_steps("merge revocations", &steps);
        if ui.agree(consent)? {
            survey.merged.add_to(&home()).map_err(Failure::refused)?;
            let list = survey.merged.list();
            let failed = on_each(&members, async |_, agent| agent.revoke(&list).await).await;
            members.iter().for_each(|(name, _)| ui.set_for(name, "told", !failed.iter().any(|(node, _)| node == name)));
            ui.print(&format!("Brought {} nodes up to date.", members.len() - failed.len()));
            missed.extend(failed);
        }
    }
    let state = format!("not known to be up to date: {}", some_names(missed.iter().map(|(node, _)| &**node)));
    ui.fail_for(missed, |problem| Failure::new(Exit::Failed, also(problem, "then run the same command").state(state)))
}

/// Passes this directory's trust on to the cluster's controller, if it has one.
pub async fn tell_controller(is_rotation: bool, global: &Global, ui: &Ui) -> Result<()> {
    let Ok(cluster) = global.cluster().await else { return Ok(()) };
    match controller::follow(&cluster, &home(), is_rotation).await {
        Ok(is_renewed) => {
            is_renewed.then(|| ui.print("The controller has an identity from the new CA."));
            Ok(())
        }
        // Without one in the ledger, there is most likely no controller to tell.
        Err(_) if !Ledger::of(&home()).list()?.iter().any(|issued| issued.principal.name == controller::NAME) => Ok(()),
        Err(problem) => Err(problem.during("the controller is not told")),
    }
}
