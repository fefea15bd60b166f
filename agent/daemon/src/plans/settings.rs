//! What an upgrade does to the kubelet's settings.

use nodeagent_host::kubelet::{self, Merge};
use nodeagent_proto::{Overrides, Plan, Problem, Result, Upgrade};
use serde_json::Value;

use super::Planner;

fn remark(to: &mut Vec<String>, lead: &str, settings: Vec<String>) {
    to.extend((!settings.is_empty()).then(|| format!("{lead}: {}", settings.join(", "))));
}

impl Planner<'_> {
    /// Says which settings stay and which arrive. Returns the configuration that would result, if the kubelet reads it.
    pub(super) fn plan_merge(
        &self,
        plan: &mut Plan,
        upgrade: &Upgrade,
        cluster: &Result<Value>,
    ) -> Result<Option<Value>> {
        let (paths, own) = (&self.host.paths, kubelet::config_file(&self.host.paths));
        if own != paths.kubelet_config() {
            plan.notes
                .push(format!("The kubelet reads {}, which is not kubeadm's, and stays as it is", paths.show(&own)));
            return Ok(None);
        }
        let mut merge =
            Merge::open(&self.state.kubelet_files(&self.host.paths)?, cluster.as_ref().ok())?.with_pool(paths)?;
        if let Err(problem) = cluster {
            plan.warnings.push(format!("The kubelet's settings are not checked against the cluster's: {problem}"));
        }
        if upgrade.cluster_kubelet_config {
            remark(&mut plan.warnings, "These local kubelet settings are dropped", merge.kept());
            merge.drop_local();
            return Ok(Some(merge.result()));
        }
        merge.choose(self.conflicts);
        merge.settle();
        plan.blockers.extend((!merge.conflicts().is_empty()).then(|| merge.refusal()));
        let lead = "The cluster has changed these too, which --kubelet-config-conflicts cluster would take";
        remark(&mut plan.warnings, lead, merge.changed_on_both());
        remark(&mut plan.notes, "These local kubelet settings are kept", merge.kept());
        remark(&mut plan.notes, "These kubelet settings follow the cluster", merge.arriving());
        Ok(Some(merge.result()))
    }

    /// The checks that kubeadm is to pass over. Where cgroup v1 has been accepted, that includes the one which refuses it.
    pub(super) fn ignored_checks(&self, upgrade: &Upgrade, overrides: &Overrides) -> Result<Vec<String>> {
        let mut names = [self.ignored_checks, &overrides.ignore_preflight_errors].concat();
        let is_name =
            |name: &&String| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if let Some(name) = names.iter().find(|name| !is_name(name)) {
            return Err(Problem::invalid(
                format!("{name:?} is no check of kubeadm's"),
                "give the name in its [ERROR NAME]",
            ));
        }
        if self.is_on_refused_cgroups(upgrade.version.series()) && !names.iter().any(|name| name == "all") {
            names.push("SystemVerification".into());
        }
        names.sort();
        names.dedup();
        Ok(names)
    }
}
