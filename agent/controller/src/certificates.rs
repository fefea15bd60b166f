//! Renewing Kubernetes' certificates. That restarts a control plane, so it keeps to the calendar while there is time.

use jiff::{SignedDuration, Timestamp};
use nodeagent_fleet::{
    control_planes::{Event, Renewal},
    rollout::Calendar,
};
use nodeagent_proto::{Problem, Result};

use crate::{controller::Controller, nodes::NodeView, policy::pools, view::View};

const RENEWING: &str = "RenewalFailed";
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
        let mut due = Vec::new();
        for pool in pools(policy, &nodes).unwrap_or_default().iter().filter(|_| !memory.is_waiting(RENEWING, now)) {
            let wants = |node: &&&NodeView| {
                let expiry = memory.facts.get(&node.name).and_then(|facts| facts.health()?.renewable_expiry);
                let is_free = !node.is_marked && (node.is_control_plane || !node.is_taken_out);
                let is_fresh = memory.renewed.get(&node.name).is_some_and(|at| now < *at + AT_MOST_EVERY);
                is_free
                    && !is_fresh
                    && expiry.is_some_and(|expiry| is_due(expiry, wanted.renew_before.0, pool.calendar(), now))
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
        let work = async {
            let renewal = Renewal::plan(self.agents.clone(), Ok(self.cluster.clone()), &targets).await;
            renewal.outline.plan.check_runnable()?;
            let done = renewal.run(&log).await?;
            for node in &done.nodes {
                self.cluster.announce(node, "CertificatesRenewed", "its certificates were near their end", None).await;
                self.memory().outdate(node);
            }
            // A worker's kubelet may have nothing to be renewed yet, and a short-lived certificate is due again at once.
            let settled = due.iter().filter(|node| done.failures.iter().all(|(name, _)| *name != node.name));
            self.memory().renewed.extend(settled.map(|node| (node.name.clone(), self.now())));
            done.failures
                .into_iter()
                .next()
                .map_or(Ok(()), |(node, problem): (String, Problem)| Err(problem.during(node)))
        };
        let outcome: Result<()> = work.await;
        let mut memory = self.memory();
        memory.renewed.retain(|_, at| self.now() < *at + AT_MOST_EVERY);
        memory.note(RENEWING, outcome, self.now(), SignedDuration::from_hours(6));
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
