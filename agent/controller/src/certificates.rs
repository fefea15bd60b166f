//! Renewing Kubernetes' certificates. That restarts a control plane, so it keeps to the calendar while there is time.

use jiff::{SignedDuration, Timestamp};
use nodeagent_fleet::{
    control_planes::{Event, Renewal, Renewed},
    rollout::Calendar,
};
use nodeagent_proto::{Code, Result};

use crate::{
    controller::Controller,
    nodes::NodeView,
    policy::pools,
    view::{Backoff, View},
};

const AGAIN: (SignedDuration, SignedDuration) = (SignedDuration::from_mins(1), SignedDuration::from_hours(6));
/// An expired certificate takes the cluster down, which is worse than any broken freeze.
const LAST_RESORT: SignedDuration = SignedDuration::from_hours(48);
/// Before a freeze, what would expire in it or this soon afterwards is renewed.
const AFTER_FREEZE: SignedDuration = SignedDuration::from_hours(14 * 24);
const AT_MOST_EVERY: SignedDuration = SignedDuration::from_hours(12);

fn is_due(expiry: Timestamp, before: SignedDuration, calendar: Calendar<'_>, now: Timestamp) -> bool {
    let looms = |freeze: &nodeagent_fleet::rollout::Freeze| {
        now < freeze.from && freeze.from < now + before.max(AFTER_FREEZE) && expiry < freeze.until + AFTER_FREEZE
    };
    expiry < now + LAST_RESORT
        || (calendar.closed(now).is_none() && (expiry < now + before || calendar.freezes.iter().any(looms)))
}

impl Controller {
    pub(crate) fn due_renewals(&self, view: &View) -> Vec<NodeView> {
        let Some((policy, wanted)) =
            view.active_policy().ok().and_then(|(_, spec)| Some((spec, spec.certificates.as_ref()?)))
        else {
            return Vec::new();
        };
        let (nodes, now, memory) = (self.nodes(), self.now(), self.memory());
        let planes_out: Vec<_> =
            nodes.values().filter(|node| node.is_control_plane && (node.is_marked || !node.is_ready)).collect();
        let mut due = Vec::new();
        for pool in &pools(policy, &nodes).unwrap_or_default() {
            let wants = |node: &&&NodeView| {
                let Some(expiry) = memory.facts.get(&node.name).and_then(|it| it.health()?.renewable_expiry) else {
                    return false;
                };
                let is_free = match node.is_control_plane {
                    true => !node.is_marked && planes_out.iter().all(|out| out.name == node.name),
                    false => !node.is_marked && !node.is_taken_out,
                };
                (is_free || (expiry < now + LAST_RESORT && (node.is_control_plane || !node.is_taken_out)))
                    && memory.renewals.get(&node.name).is_none_or(|(backoff, _)| now >= backoff.until)
                    && is_due(expiry, wanted.renew_before.0, pool.calendar(), now)
            };
            due.extend(pool.nodes.iter().filter(wants).map(|node| (*node).clone()));
        }
        due
    }

    pub(crate) async fn renew(&self, due: &[NodeView]) {
        let targets: Vec<_> = due.iter().map(|node| (node.name.clone(), self.agent(node))).collect();
        let log = |event: Event<'_>| {
            if let Event::Step { node, summary } = event {
                tracing::info!(node, "{summary}");
            }
        };
        let is_still_due = |name: &str| self.due_renewals(&self.view()).iter().any(|node| node.name == name);
        let work = async {
            let renewal = Renewal::plan(self.agents.clone(), Ok(self.cluster.clone()), &targets).await;
            renewal.outline.plan.check_runnable()?;
            renewal.run_while(&is_still_due, &log).await
        };
        let outcome: Result<Renewed> = work.await;
        for node in outcome.iter().flat_map(|done| &done.nodes) {
            self.cluster.announce(node, "CertificatesRenewed", "its certificates were near their end", None).await;
            self.memory().outdate(node);
        }
        let (now, mut memory) = (self.now(), self.memory());
        for NodeView { name, .. } in due {
            let problem = match &outcome {
                Ok(done) => done.failures.iter().find(|(failed, _)| failed == name).map(|(_, it)| it.clone()),
                Err(problem) => Some(problem.clone()),
            };
            let before = memory.renewals.get(name).map(|(backoff, _)| *backoff).unwrap_or_default();
            let backoff = match &problem {
                None => Backoff::default().longer(now, AT_MOST_EVERY, AT_MOST_EVERY),
                Some(problem) if problem.code == Code::Busy => Backoff::default().longer(now, AGAIN.0, AGAIN.0),
                Some(problem) => {
                    tracing::warn!(node = name, "renewing: {problem}");
                    before.longer(now, AGAIN.0, AGAIN.1)
                }
            };
            memory.renewals.insert(name.clone(), (backoff, problem.filter(|it| it.code != Code::Busy)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_keeps_to_the_calendar_goes_ahead_of_a_freeze_and_breaks_it_only_at_the_last() {
        let (windows, freezes) =
            (["Sat 00:00-24:00 UTC".parse().unwrap()], ["2026-11-15T00:00Z/2027-01-04T00:00Z".parse().unwrap()]);
        let due = |now: &str, expiry: &str| {
            let at = |day: &str| format!("{day}T12:00Z").parse().unwrap();
            is_due(
                at(expiry),
                SignedDuration::from_hours(720),
                Calendar { windows: &windows, freezes: &freezes },
                at(now),
            )
        };
        assert!(
            due("2026-09-05", "2026-10-01") && !due("2026-09-04", "2026-10-01") && !due("2026-09-05", "2026-10-06")
        );
        assert!(
            due("2026-11-14", "2027-01-10") && !due("2026-11-14", "2027-02-10") && !due("2026-10-10", "2027-01-10")
        );
        assert!(!due("2026-12-05", "2026-12-20") && due("2026-12-19", "2026-12-20"));
    }
}
