//! Which updates a patch takes, whatever the package manager.

use nodeagent_proto::{Code, PackageChange, Problem, Result, Update};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Patcher, Pending, is_protected};

const ANEW: &str =
    "if its repositories have moved on, end the rollout with `nodeagent rollouts abort`, and start another";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Choice {
    /// The [`digest`] of the versions that it was held to.
    pub fixed: Option<String>,
    pub changes: Vec<PackageChange>,
    /// Each update that was asked for and is not made, with the reason.
    pub left_out: Vec<String>,
}

pub fn digest(fixed: &[PackageChange]) -> String {
    hex::encode(Sha256::digest(serde_json::json!(fixed).to_string()))
}

fn as_offered(update: &Update) -> PackageChange {
    let Update { name, installed, version, security, .. } = update.clone();
    PackageChange { name, from: Some(installed), to: Some(version), security }
}

/// What the rollout has fixed for a change. A node that came later, from another version, may still get the same one.
fn as_fixed(change: &PackageChange, fixed: &[PackageChange]) -> Option<PackageChange> {
    let named = || fixed.iter().filter(|known| known.name == change.name);
    let known = named().find(|known| known.from == change.from && known.to.is_some() == change.to.is_some());
    let known = known.or_else(|| named().find(|known| known.to.is_some() && known.to == change.to))?;
    Some(PackageChange { from: change.from.clone(), ..known.clone() })
}

struct Chooser<'a> {
    patcher: &'a dyn Patcher,
    updates: &'a [Update],
    fixed: Option<&'a [PackageChange]>,
}

impl Chooser<'_> {
    /// The whole transaction, if it moves nothing that is held.
    async fn simulate(&self, wanted: &[PackageChange]) -> Result<Vec<PackageChange>> {
        let mut changes = if wanted.is_empty() { Vec::new() } else { self.patcher.simulate(wanted).await? };
        // Left to itself, a dependency would come at its newest.
        let pinned = changes.iter().filter_map(|it| as_fixed(it, self.fixed?).filter(|known| known.to != it.to));
        let pinned: Vec<_> = pinned.collect();
        if !pinned.is_empty() {
            changes = self.patcher.simulate(&[wanted, &pinned].concat()).await?;
        }
        let is_held = |name: &str| is_protected(name) || self.updates.iter().any(|it| it.name == name && it.held);
        if let Some(held) = changes.iter().find(|change| is_held(&change.name)) {
            return Err(Problem::new(Code::Blocked, format!("it would move {}, which is held", held.name)));
        }
        let is_missing =
            |it: &&PackageChange| !changes.iter().any(|change| (&change.name, &change.to) == (&it.name, &it.to));
        if let Some(missing) = wanted.iter().find(is_missing) {
            return Err(Problem::new(Code::Blocked, format!("the package manager would not take {missing}")));
        }
        for change in &mut changes {
            change.security = wanted.iter().any(|it| it.name == change.name && it.to == change.to && it.security);
        }
        changes.sort();
        Ok(changes)
    }

    /// One update that needs a held package must not keep back the rest, so those that fail are found by halving.
    async fn as_many_as_can_be(&self, wanted: Vec<PackageChange>, choice: &mut Choice) -> Result<()> {
        let (mut taken, mut due) = (Vec::new(), vec![wanted]);
        while let Some(mut part) = due.pop() {
            match self.simulate(&[&taken[..], &part].concat()).await {
                Ok(changes) => (choice.changes, taken) = (changes, [taken, part].concat()),
                Err(problem) if problem.code != Code::Blocked => return Err(problem),
                Err(problem)
                    if part.len() == 1
                        && !self
                            .updates
                            .iter()
                            .any(|it| it.name == part[0].name && Some(&it.version) == part[0].to.as_ref()) =>
                {
                    return Err(problem.during(format!("the rollout's {} cannot be had", part[0])).remedy(ANEW));
                }
                Err(problem) if part.len() == 1 => choice.left_out.push(format!("{}: {problem}", part[0])),
                Err(_) => due.extend([part.split_off(part.len() / 2), part]),
            }
        }
        Ok(())
    }
}

/// The rollout's updates of what this node has too, and does not list as pending. It must not pass for patched because
/// its mirror lags.
async fn not_pending(patcher: &dyn Patcher, updates: &[Update], fixed: &[PackageChange]) -> Result<Vec<String>> {
    let (installed, mut pinned) = (patcher.all_installed().await?, Vec::new());
    let has = |change: &PackageChange| installed.iter().rfind(|has| has.name == change.name);
    for change in fixed.iter().filter(|it| it.to.is_some() && !updates.iter().any(|update| update.name == it.name)) {
        if !has(change).is_some_and(|has| Some(&has.version) == change.from.as_ref() && !has.held) {
            continue;
        }
        if patcher.sizes(std::slice::from_ref(change)).await.is_ok_and(|(download, _)| download > 0) {
            pinned.push(format!("{change}: the node's own preferences keep it back"));
        } else {
            let detail = format!("other nodes get {change}, which this node's repositories do not offer");
            return Err(Problem::blocked(detail, "wait for its mirror, or patch it apart from them"));
        }
    }
    Ok(pinned)
}

/// With `fixed`, it is exactly those versions or an error.
pub async fn choose(patcher: &dyn Patcher, all_updates: bool, fixed: Option<&[PackageChange]>) -> Result<Choice> {
    let Pending { updates, marks_security } = patcher.pending().await?;
    if !all_updates && !marks_security && updates.iter().any(|update| !update.held) {
        return Err(Problem::blocked(
            "updates are pending, and this node's repositories do not say which are security fixes",
            "add --all-updates, or give the node its distribution's security repository",
        ));
    }
    let mut choice = Choice { fixed: fixed.map(digest), ..Choice::default() };
    let (mut wanted, mut others) = (Vec::new(), Vec::new());
    if let Some(fixed) = fixed {
        choice.left_out = not_pending(patcher, &updates, fixed).await?;
    }
    if !all_updates && !marks_security {
        choice.left_out.push("any fix that it lacks, since no repository of its own marks security fixes".into());
    }
    for update in &updates {
        let (offered, is_asked_for) = (as_offered(update), all_updates || update.security);
        match fixed.map_or(Some(offered.clone()), |fixed| as_fixed(&offered, fixed)) {
            _ if update.held => choice.left_out.extend(update.security.then(|| format!("{offered}: it is held"))),
            Some(change) if all_updates || change.security => wanted.push(change),
            _ if is_asked_for => others.push(offered),
            _ => {}
        }
    }
    let chooser = Chooser { patcher, updates: &updates, fixed };
    chooser.as_many_as_can_be(wanted, &mut choice).await?;
    for (at, other) in others.iter().enumerate() {
        // Asking takes dnf a second, so only the first few get their own reason.
        let why = if at < 5 { chooser.simulate(std::slice::from_ref(other)).await.err() } else { None };
        let why = why.map_or("it is not among the rollout's versions".into(), |problem| problem.detail);
        choice.left_out.push(format!("{other}: {why}"));
    }
    let is_unplanned =
        |change: &&PackageChange| change.to.is_none() && fixed.is_some_and(|all| as_fixed(change, all).is_none());
    match choice.changes.iter().find(is_unplanned) {
        Some(removal) => Err(Problem::blocked(format!("it would remove {removal}, which the plan did not say"), ANEW)),
        None => Ok(choice),
    }
}
