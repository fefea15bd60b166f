//! The controller's metrics. Only the leader has those of the cluster, and what is not known has no sample.

use nodeagent_proto::VERSION;
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};
use serde_json::json;

use crate::{
    resources::STALLED,
    view::{Memory, View},
};

struct Gauges(Registry);

impl Gauges {
    /// Returns what sets its samples.
    fn add(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<impl Fn(&[&str], f64) + use<>> {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone()))?;
        Ok(move |values: &[&str], value| gauge.with_label_values(values).set(value))
    }

    fn of_nodes(&self, memory: &Memory) -> prometheus::Result<()> {
        let reachable = self.add("node_reachable", "Whether the node's agent answers the controller.", &["node"])?;
        let marked = self.add("node_in_maintenance", "Whether a job has the node, or has left it.", &["node"])?;
        let absent = self.add("node_taken_out", "Whether someone has taken the node out on purpose.", &["node"])?;
        let finding = self.add("node_finding", "A finding of doctor's.", &["node", "id", "severity"])?;
        let updates = self.add("node_pending_updates", "The system's updates.", &["node", "kind"])?;
        let drift = self.add("node_drift", "Settings that differ from those declared.", &["node"])?;
        let expiry =
            self.add("node_certificate_expiry_timestamp_seconds", "When its first certificate expires.", &["node"])?;
        for (name, node) in memory.nodes.iter() {
            marked(&[name], node.is_marked.into());
            absent(&[name], node.is_taken_out.into());
            let Some(facts) = memory.facts.get(name) else { continue };
            facts.health.iter().for_each(|health| reachable(&[name], health.value.is_ok().into()));
            if let Some(health) = facts.health() {
                health.symptoms.iter().for_each(|it| finding(&[name, &it.id, &it.severity.to_string()], 1.0));
                health.earliest_expiry.iter().for_each(|at| expiry(&[name], at.as_second() as f64));
            }
            if let Some(offers) = facts.offers.as_ref().map(|it| &it.value) {
                for (kind, count) in [("all", offers.updates), ("security", offers.security_updates)] {
                    count.iter().for_each(|count| updates(&[name, kind], *count as f64));
                }
                offers.drift.iter().for_each(|count| drift(&[name], *count as f64));
            }
        }
        Ok(())
    }

    fn of_resources(&self, view: &View) -> prometheus::Result<()> {
        let each = |counts: serde_json::Value, set: &dyn Fn(&str, f64)| {
            counts
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(state, count)| set(state, count.as_f64().unwrap_or_default()));
        };
        let phase = self.add("rollout_phase", "1 for the phase that a Rollout is in.", &["rollout", "phase"])?;
        let stalled =
            self.add("rollout_stalled", "Whether a Rollout that has not ended needs a person.", &["rollout"])?;
        let counts = self.add("rollout_nodes", "A Rollout's nodes.", &["rollout", "state"])?;
        for rollout in view.rollouts.iter().map(|seen| &seen.resource) {
            let (name, status) = (rollout.name(), &rollout.status);
            phase(&[name, &format!("{:?}", status.phase)], 1.0);
            stalled(&[name], (status.conditions.holding(STALLED).is_some() && !status.phase.is_final()).into());
            each(json!(status.counts), &|state, count| counts(&[name, state], count));
        }
        let Some(policy) = &view.policy else { return Ok(()) };
        let condition = self.add("policy_condition", "Whether the policy's condition is true.", &["type", "reason"])?;
        policy
            .status
            .conditions
            .0
            .iter()
            .for_each(|it| condition(&[&it.r#type, &it.reason], (it.status == "True").into()));
        let nodes = self.add("policy_nodes", "The cluster's nodes, as the policy counts them.", &["state"])?;
        each(json!(policy.status.nodes), &|state, count| nodes(&[state], count));
        let backup = self.add("backup_timestamp_seconds", "When etcd was last backed up.", &[])?;
        policy.status.last_backup.iter().for_each(|at| backup(&[], at.as_second() as f64));
        let interval = self.add("backup_interval_seconds", "How often the policy has etcd backed up.", &[])?;
        policy
            .spec
            .iter()
            .flat_map(|spec| &spec.etcd)
            .for_each(|etcd| interval(&[], etcd.backup_every.seconds() as f64));
        Ok(())
    }
}

/// `memory` is the leader's.
pub fn render(memory: Option<&Memory>) -> prometheus::Result<String> {
    let gauges = Gauges(Registry::new_custom(Some("nodeagent".into()), None)?);
    gauges.add("controller_build_info", "The controller's version.", &["version"])?(&[VERSION], 1.0);
    gauges.add("controller_leader", "Whether this replica leads.", &[])?(&[], memory.is_some().into());
    if let Some(memory) = memory {
        let reconciled =
            gauges.add("controller_reconciled_timestamp_seconds", "When it last read and wrote its resources.", &[])?;
        memory.reconciled.iter().for_each(|at| reconciled(&[], at.as_second() as f64));
        gauges.of_nodes(memory)?;
        memory.view.iter().try_for_each(|view| gauges.of_resources(view))?;
    }
    TextEncoder::new().encode_to_string(&gauges.0.gather())
}
