//! Changing whom the agents trust: revoking, renewing, and replacing the CA.

use nodeagent_fleet::trust::{
    identities::{self, Member, on_each, some_names},
    ledger::known,
    revocations::Survey,
    rotation::{self, Halted},
    whole_fleet::{self, check_is_admin},
};
use nodeagent_pki::{Authority, Identity, Issued, Ledger, USER_DAYS};
use nodeagent_proto::{Code, Problem, Result, Revocation, Serial};

use super::revocations::{ANSWER_LIMIT, gather, learned_steps, tell_controller};
use crate::{
    args::{ChangingNodes, Global, Revoke, Rotate, Targets},
    failure::{Exit, Failure, Outcome, also},
    targets::home,
    ui::{Ui, announce, warn},
};

/// What to revoke, each with a line for the plan.
fn select(args: &Revoke, own: &Identity) -> Result<Vec<(Revocation, String)>> {
    let all = known(own)?;
    let of = |Issued { principal, facts, .. }: &Issued| {
        let line = format!("{} {}, serial {}", principal.role, principal.name, facts.serial);
        (Revocation { serial: facts.serial.clone(), name: Some(principal.name.clone()) }, line)
    };
    let by_serial = args.serials.iter().map(|serial| match all.iter().find(|issued| issued.facts.serial == *serial) {
        Some(issued) => of(issued),
        None => {
            (Revocation { serial: serial.clone(), name: None }, format!("serial {serial}, which was not issued here"))
        }
    });
    let is_named = |Issued { principal, .. }: &&Issued| {
        Some(&principal.name) == args.name.as_ref() && args.role.is_none_or(|role| role == principal.role)
    };
    let is_cut_short = |given: &&Serial| {
        // An outside CA may count from 1, and any short number begins some serial.
        let (start, whole) = (given.to_string(), all.iter().map(|issued| issued.facts.serial.to_string()));
        start.len() >= 6 && whole.filter(|whole| *whole != start).any(|whole| whole.starts_with(&start))
    };
    if let Some(part) = args.serials.iter().find(is_cut_short) {
        return Err(Problem::invalid(format!("{part} is only the start of a serial"), "give all of it"));
    }
    let chosen: Vec<_> = by_serial.chain(all.iter().filter(is_named).map(of)).collect();
    if chosen.is_empty() {
        let detail = format!("no such certificate of {:?} was issued here", args.name.as_deref().unwrap_or_default());
        return Err(Problem::new(Code::NotFound, detail).remedy(
            "see `nodeagent identity list`; one from elsewhere is revoked with --serial, which `audit` shows",
        ));
    }
    if chosen.iter().any(|(revocation, _)| revocation.serial == own.serial) {
        return Err(Problem::blocked(
            "that includes the certificate that you are using",
            "get another with `nodeagent identity renew`, then revoke this one with --serial",
        ));
    }
    Ok(chosen)
}

/// Sends the whole list each time, with what the agents know, so that a node that missed a revocation catches up.
pub async fn revoke(args: &Revoke, global: &Global, ui: &Ui) -> Outcome {
    let prepare = async {
        let agents = global.fleet()?;
        check_is_admin(&agents.identity)?;
        Ok((
            select(args, &agents.identity)?,
            whole_fleet::members(global.cluster().await, &agents).await?,
            agents.identity,
        ))
    };
    let (chosen, mut members, own) = prepare.await.map_err(Failure::refused)?;
    // A node that is being revoked is not believed.
    let is_believed = |(node, _): &&Member| chosen.iter().all(|(revocation, _)| revocation.name.as_ref() != Some(node));
    let survey =
        Survey::take(&own, &members.iter().filter(is_believed).cloned().collect::<Vec<_>>(), ANSWER_LIMIT).await;
    let steps: Vec<_> = chosen.iter().map(|(_, line)| format!("Revoke {line}")).chain(learned_steps(&survey)).collect();
    let mut revoked = survey.merged;
    ui.preview_steps("revoke for good, on every node", &steps);
    if !ui.agree(args.consent)? {
        return Ok(());
    }
    revoked.add(chosen.iter().map(|(revocation, _)| revocation.clone()));
    revoked.add_to(&home()).map_err(Failure::refused)?;
    ui.set("revoked", chosen.iter().map(|(revocation, _)| revocation).collect::<Vec<_>>());

    let list = revoked.list();
    let mut missed = on_each(&members, async |_, agent| agent.revoke(&list).await).await;
    // A machine that has itself been revoked is not missed.
    let shut_out = Ledger::of(&home()).shut_out(&revoked).map_err(Failure::failed)?;
    let is_out = |name: &String| shut_out.contains(name) || (args.role.is_none() && Some(name) == args.name.as_ref());
    members.retain(|(name, _)| !is_out(name));
    missed.retain(|(name, _)| !is_out(name));
    members.iter().for_each(|(name, _)| ui.set_for(name, "told", !missed.iter().any(|(node, _)| node == name)));
    ui.print(&format!("Revoked on {} of {} nodes.", members.len() - missed.len(), members.len()));
    let state = format!("not told, and still accepting it: {}", some_names(missed.iter().map(|(name, _)| &**name)));
    ui.fail_for(missed, |problem| Failure::new(Exit::Failed, also(problem, "then run the same command").state(state)))
}

pub async fn renew(changing: &ChangingNodes, global: &Global, ui: &Ui) -> Outcome {
    let (home, targets) = (home(), Targets { nodes: changing.nodes.clone(), local: false });
    let (authority, own) =
        Authority::load(&home).and_then(|found| Ok((found, Identity::load(&home)?))).map_err(Failure::refused)?;
    if targets.is_empty(global) {
        ui.preview_steps("renew your certificate", &[format!("Put a new key and certificate in {}", home.display())]);
        if !changing.consent.dry_run {
            let renewed = authority.issue_user(&own.principal.name, own.principal.role, USER_DAYS);
            let renewed = renewed.and_then(|renewed| renewed.save(&home).map(|()| renewed)).map_err(Failure::failed)?;
            announce("Renewed", &renewed, &home, ui);
        }
        return Ok(());
    }
    let found = targets.to_change(global).await.map_err(Failure::refused)?;
    let members: Vec<Member> = found.into_iter().map(|target| (target.name.clone(), target.client())).collect();
    let step = format!("Certify a new key, made on each of {}", some_names(members.iter().map(|(name, _)| &**name)));
    let survey = gather(&global.fleet().map_err(Failure::refused)?, &[], global).await;
    ui.preview_steps("renew certificates", &[learned_steps(&survey), vec![step]].concat());
    if !ui.agree(changing.consent)? {
        return Ok(());
    }
    let authority = survey.merged.add_to(&home).and_then(|()| Authority::load(&home)).map_err(Failure::refused)?;
    let renew = async |node: &str, agent: &_| {
        identities::renew(&authority, &own, node, agent).await?;
        ui.print(&format!("{node} has a new key and certificate"));
        ui.set_for(node, "renewed", true);
        Ok(())
    };
    ui.fail_for(on_each(&members, renew).await, Failure::failed)
}

fn halfway(problem: Problem) -> Box<Failure> {
    Failure::failed(
        problem.state("the rotation is unfinished, and no node is cut off").remedy("run the same command again"),
    )
}

pub async fn rotate(args: &Rotate, global: &Global, ui: &Ui) -> Outcome {
    let prepare = async {
        let agents = global.fleet()?;
        let authority = rotation::check(&home(), &agents.identity, args.finish)?;
        let behind = authority
            .as_ref()
            .map_or(Ok(String::new()), |authority| rotation::left_behind(&agents.identity, authority))?;
        Ok((whole_fleet::members(global.cluster().await, &agents).await?, agents.identity, authority, behind))
    };
    let (mut members, mut own, authority, behind) = prepare.await.map_err(Failure::refused)?;
    let survey = Survey::take(&own, &members, ANSWER_LIMIT).await;
    let steps = if args.finish {
        ["Certify a new key, made on each node, with the new CA", "Have each node, and you, stop trusting the old CA"]
    } else {
        ["Make a new CA, and have each node trust both", "Issue from the new CA, beginning with your own certificate"]
    };
    let steps = [learned_steps(&survey), steps.map(Into::into).into()].concat();
    ui.preview_steps(&format!("replace the fleet's CA, on {} nodes", members.len()), &steps);
    if !behind.is_empty() {
        warn(&format!("these users have no identity from the new CA, and will be shut out: {behind}"));
    }
    let silent: Vec<_> = survey.silent().map(|(node, problem)| (node.to_owned(), problem.clone())).collect();
    if args.skip_unreachable {
        silent.iter().for_each(|(node, problem)| {
            warn(&format!("{node} is left out, and will need `nodeagent adopt {node}`: {problem}"))
        });
        members.retain(|(name, _)| !silent.iter().any(|(node, _)| node == name));
    } else {
        ui.fail_for(silent, |problem| Failure::refused(also(problem, "or add --skip-unreachable")))?;
    }
    if !ui.agree(args.consent)? {
        return Ok(());
    }
    survey.merged.add_to(&home()).map_err(Failure::refused)?;
    own.revoked = survey.merged;
    // Once the nodes have moved, a controller that still lacks the new CA is shut out.
    if args.finish {
        tell_controller(true, global, ui).await.map_err(Failure::refused)?;
    }
    let rotated = match authority {
        Some(authority) => rotation::finish(&home(), &members, &own, &authority).await.map(|()| {
            ui.print(&format!("The old CA is retired on {} nodes.", members.len()));
            ui.print(&format!("Give users a copy of {}: until then they still trust it.", home().join("ca.crt").display()));
        }),
        None => rotation::begin(&home(), &members, &own).await.map(|renewed| {
            announce("Renewed", &renewed, &home(), ui);
            ui.print(&format!("Both CAs are trusted on {} nodes, and the new one issues.", members.len()));
            ui.print("Next, give each user a new identity with `identity issue-user`; then: nodeagent identity rotate --finish");
        }),
    };
    match rotated {
        Ok(()) => {}
        Err(Halted::Refused(problem)) => return Err(Failure::refused(problem)),
        Err(Halted::Here(problem)) => return Err(halfway(problem)),
        Err(Halted::OnNodes(failures)) => return ui.fail_for(failures, halfway),
    }
    members.iter().for_each(|(name, _)| ui.set_for(name, "rotated", true));
    let told = tell_controller(true, global, ui).await;
    told.unwrap_or_else(|problem| warn(&format!("{problem}; run `nodeagent controller install --identity-only`")));
    Ok(())
}
