//! The policy's status. It is `Ready` once the declared versions run everywhere, and routine patches leave it so.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use nodeagent_fleet::{rollout::Calendar, trust::identities::some_names};
use nodeagent_proto::{Problem, Result};

use super::{
    futile, latest,
    needs::{Need, Work, is_behind, needs},
    pools::pools,
};
use crate::{
    controller::Controller,
    nodes::NodeView,
    resources::{
        NodeCounts, Phase, PolicySpec, PolicyStatus, READY, RECONCILING, STALLED, Why, explain, to_the_second, why,
    },
    view::{Memory, Seen, View},
};

/// Something beside the rollouts needs a person: backups, certificates, repairs, nodes with no agent.
const DEGRADED: &str = "Degraded";

fn lacks_version(node: &NodeView, policy: &PolicySpec) -> bool {
    let kubernetes = policy.kubernetes.as_ref().map(|it| &it.version).zip(node.version);
    let containerd = policy.containerd.as_ref().map(|it| &it.version).zip(node.containerd);
    kubernetes.into_iter().chain(containerd).any(|(wanted, runs)| is_behind(runs, wanted))
}

fn quoting(seen: &Seen) -> Why {
    let (name, ready) = (seen.resource.name(), seen.resource.status.conditions.get(READY));
    ready.map_or(why("Pending", format!("Rollout {name}")), |it| {
        why(&it.reason, format!("Rollout {name}: {}", it.message))
    })
}

fn stall(view: &View, policy: &PolicySpec, needs: &[Need<'_>], memory: &Memory) -> Option<Why> {
    let stalled = || {
        needs
            .iter()
            .filter_map(|need| latest(view, need))
            .filter(|it| it.resource.status.conditions.holding(STALLED).is_some())
    };
    let of_rollout = stalled().find(|seen| seen.phase() == Phase::Failed).or(stalled().next()).map(|seen| {
        let Why { reason, message } = quoting(seen);
        let way_on = if seen.phase() == Phase::Blocked {
            ""
        } else {
            "; so does deleting that Rollout, or correcting the policy"
        };
        Why {
            reason,
            message: if seen.phase() == Phase::Aborted {
                format!("{message}; delete that Rollout to start another")
            } else {
                message + way_on
            },
        }
    });
    let declared = policy.kubernetes.as_ref().map(|it| &it.version);
    let ahead = memory.nodes.values().find_map(|node| {
        node.version.zip(declared).filter(|(runs, it)| runs.series() > it.series()).map(|it| (node, it))
    });
    of_rollout.or(ahead.map(|(node, (runs, declared))| {
        why(
            "Downgrade",
            format!(
                "{} runs {runs}, and the controller takes no node back to {declared}; declare a later version",
                node.name
            ),
        )
    }))
}

/// What the declared versions wait for.
fn wait(view: &View, needs: &[Need<'_>], behind: &[&NodeView]) -> Why {
    let open = || {
        needs
            .iter()
            .filter(|need| need.work != Work::Os)
            .filter_map(|need| latest(view, need))
            .filter(|it| !it.phase().is_final())
    };
    let names = || some_names(behind.iter().map(|node| &*node.name));
    match open().find(|seen| seen.phase() == Phase::Running).or(open().next()) {
        Some(seen) => quoting(seen),
        None if behind.iter().any(|node| node.is_taken_out) => {
            why("NodesTakenOut", format!("these are behind, and some are taken out: {}", names()))
        }
        None => why("Pending", format!("these are behind: {}", names())),
    }
}

fn degradation(view: &View, needs: &[Need<'_>], memory: &Memory, now: Timestamp) -> Option<Why> {
    let facts = || {
        memory
            .nodes
            .values()
            .filter(|node| !node.is_marked && !node.is_taken_out)
            .filter_map(|node| Some((&*node.name, memory.facts.get(&node.name)?)))
    };
    let silent: Vec<_> = facts().filter(|(_, facts)| facts.is_unreachable()).collect();
    let silent = silent.first().and_then(|(_, first)| first.health.as_ref()?.value.as_ref().err()).map(|problem| {
        let names = some_names(silent.iter().map(|(name, _)| *name));
        why("AgentUnreachable", format!("no agent answers on {names}, so nothing is done there; `nodeagent adopt` installs one. The first: {problem}"))
    });
    let unasked = facts().find_map(|(name, facts)| Some(facts.offers.as_ref()?.value.problem.clone()?.during(name)));
    // A job's driver may be changing.
    let left_out = memory.left_out.values().find(|(since, _)| now >= *since + SignedDuration::from_secs(30));
    let unrenewed = memory.renewals.iter().find_map(|(name, (_, problem))| {
        memory.facts.get(name)?.health()?.renewable_expiry?;
        Some(why("RenewalFailed", explain(&problem.clone()?.during(name))))
    });
    let repair = view.own().find(|seen| seen.is_repair() && matches!(seen.phase(), Phase::Failed | Phase::Blocked));
    let in_vain = needs.iter().filter(|need| need.is_known && !need.due.is_empty()).find_map(|need| {
        let (name, names) = (futile(view, need)?.resource.name(), some_names(need.due.keys().map(String::as_str)));
        Some(why(
            "StillOutdated",
            format!("Rollout {name} has succeeded, and {names} still need it; delete it to try again"),
        ))
    });
    let all: Vec<_> = (memory.troubles.iter().map(|(reason, message)| why(reason, message)))
        .chain(left_out.map(|(_, text)| why("NodeLeftOut", text)))
        .chain(unrenewed)
        .chain(repair.map(|seen| Why { reason: "RepairFailed".into(), ..quoting(seen) }))
        .chain(silent)
        .chain(unasked.map(|problem| why("UpdatesUnknown", explain(&problem))))
        .chain(in_vain)
        .collect();
    let messages: Vec<_> = all.iter().map(|it| format!("{:.400}", it.message)).collect();
    all.first().map(|first| why(&first.reason, messages.join(". Also, ")))
}

impl Controller {
    fn policy_status(&self, view: &View, before: &PolicyStatus, generation: Option<i64>) -> PolicyStatus {
        let (now, nodes, memory, none) = (self.now(), self.nodes(), self.memory(), PolicySpec::default());
        let policy = view.policy.as_ref().and_then(|policy| policy.spec.as_ref().ok()).unwrap_or(&none);
        let pools = pools(policy, &nodes);
        let needs = needs(policy, pools.as_deref().unwrap_or_default(), &memory, self.may_rejoin);
        let behind: Vec<_> = nodes.values().map(|node| &**node).filter(|node| lacks_version(node, policy)).collect();
        let inactive =
            view.active_policy().err().or(pools.as_ref().err().map(|problem| why("Invalid", explain(problem))));
        let stall =
            inactive.clone().filter(|why| why.reason != "Suspended").or_else(|| stall(view, policy, &needs, &memory));
        // A node has its new version some time before its job has verified it.
        let is_landing = before.conditions.holding(READY).is_none()
            && needs
                .iter()
                .filter(|need| need.work != Work::Os)
                .filter_map(|need| latest(view, need))
                .any(|it| it.phase() == Phase::Running);
        let waits =
            (!behind.is_empty() || is_landing).then(|| inactive.clone().unwrap_or_else(|| wait(view, &needs, &behind)));
        let fine = inactive.clone().unwrap_or(why("UpToDate", "the declared versions run everywhere"));
        let ready = stall.as_ref().or(waits.as_ref()).unwrap_or(&fine);

        // A new leader keeps what the last one found, until it has looked for itself.
        let facts = || nodes.values().filter(|node| !node.is_marked).map(|node| memory.facts.get(&node.name));
        let has_looked =
            facts().all(|facts| facts.is_some_and(|it| it.health.is_some())) && needs.iter().all(|need| need.is_known);
        let kept = before.conditions.holding(DEGRADED).filter(|_| !has_looked).map(|it| why(&it.reason, &it.message));
        let degraded = kept.or_else(|| degradation(view, &needs, &memory, now));
        let due = needs.iter().flat_map(|need| need.due.keys()).chain(behind.iter().map(|node| &node.name));
        let stored = view.own().filter(|seen| !seen.phase().is_final()).filter_map(|seen| seen.stored.as_ref());
        let failed: BTreeSet<_> =
            stored.flat_map(|it| &it.targets).filter(|it| it.stage.is_failure()).map(|it| &it.name).collect();
        let silent: BTreeSet<_> =
            nodes.keys().filter(|name| memory.facts.get(*name).is_some_and(|it| it.is_unreachable())).collect();
        let outdated: BTreeSet<_> = due.collect();
        let is_current = |name: &&String| {
            ![&outdated, &failed, &silent].iter().any(|set| set.contains(name)) && !nodes[*name].is_marked
        };
        let counts = NodeCounts {
            total: nodes.len(),
            current: nodes.keys().filter(is_current).count(),
            outdated: outdated.len(),
            failed: failed.len(),
            unreachable: silent.len(),
        };
        let expiry = memory.facts.values().filter_map(|facts| facts.health()?.earliest_expiry).min();
        let open = || view.own().filter(|seen| !seen.phase().is_final());
        let conditions = [
            (READY, stall.is_none() && waits.is_none(), ready),
            (RECONCILING, stall.is_none() && waits.is_some() && inactive.is_none(), ready),
            (STALLED, stall.is_some(), ready),
            (DEGRADED, degraded.is_some(), degraded.as_ref().unwrap_or(&fine)),
        ];
        PolicyStatus {
            observed_generation: generation,
            conditions: before.conditions.then(conditions, generation, now),
            nodes: if has_looked || before.nodes.total == 0 {
                counts
            } else {
                NodeCounts { failed: counts.failed, ..before.nodes }
            },
            active_rollout: open()
                .find(|it| it.phase() == Phase::Running)
                .or(open().next())
                .map(|it| it.resource.name().into()),
            next_window: Calendar { windows: &policy.windows, freezes: &policy.freezes }
                .opens(now)
                .filter(|at| *at > now),
            last_backup: memory.last_backup.map_or(before.last_backup, |found| found.map(to_the_second)),
            earliest_certificate_expiry: expiry.filter(|_| has_looked).or(before.earliest_certificate_expiry),
        }
    }

    pub(crate) async fn write_policy_status(&self, view: &mut View) -> Result<()> {
        let Some(before) = view.policy.as_ref().map(|policy| (policy.status.clone(), policy.metadata.generation))
        else {
            return Ok(());
        };
        let (after, before) = (self.policy_status(view, &before.0, before.1), before.0);
        let Some(policy) = &mut view.policy else { return Ok(()) };
        policy.set_status(&self.cluster, after).await?;
        for kind in [READY, STALLED, DEGRADED].into_iter().filter(|kind| before.conditions.holding(kind).is_none()) {
            if let Some(now) = policy.status.conditions.holding(kind) {
                let problem = (kind != READY).then(|| Problem::failed(&now.message));
                let text = if kind == READY { &now.message } else { &kind.to_lowercase() };
                self.cluster.announce_on(policy.reference(), &now.reason, text, problem.as_ref()).await;
            }
        }
        Ok(())
    }
}
