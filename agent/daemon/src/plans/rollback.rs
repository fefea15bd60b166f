//! Returning to a restore point.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::kubelet;
use nodeagent_proto::{Code, Plan, Problem, Result, kubelet_version};

use super::Planner;
use crate::steps::restore::{RestoreKubelet, RestorePackages, files_to_restore};

impl Planner<'_> {
    pub(super) async fn rollback(&self, name: Option<&str>) -> Result<Plan> {
        self.check_is_worker()?;
        let mut plan = Plan::new("roll back");
        let point = match name {
            Some(name) => self.state.restore_point(name)?,
            None => self.state.latest_restore_point()?.ok_or_else(|| {
                Problem::new(Code::NotFound, "this node has no restore point; each upgrade saves one")
                    .remedy("use `nodeagent upgrade --to VERSION` to change its version")
            })?,
        };
        // An upgrade saves its restore point before its first change.
        let Some(header) = point.header()? else {
            plan.notes.push("That upgrade changed nothing on this node".into());
            return Ok(plan);
        };
        let (live, saved) = (&self.host.paths, point.files());
        let (ca_now, ca_then) =
            (kubelet::cluster_ca_hashes(live).unwrap_or_default(), kubelet::cluster_ca_hashes(&saved)?);
        if !ca_now.is_empty() && !ca_now.iter().any(|hash| ca_then.contains(hash)) {
            let detail = "the restore point is from another cluster, or from before its CA was replaced";
            return Err(Problem::blocked(detail, "use `nodeagent upgrade --to VERSION` instead"));
        }
        let (now, then) = (self.host.packages.installed().await?, self.host.packages.saved(&point.packages()).await?);
        plan.facts.insert("restore_point".into(), point.name());
        plan.facts.extend(kubelet_version(&then).map(|version| ("kubelet_version".into(), version.to_string())));
        plan.facts.insert("packages_differ".into(), (now != then).to_string());
        plan.notes.push(format!("The restore point was saved at {:.0}", header.saved));
        plan.then(RestorePackages { restore_point: Some(point.name()) });
        if point.touched().exists() || kubelet_version(&now) != kubelet_version(&then) {
            let replaced = files_to_restore(&saved, live)?.into_iter().filter(|entry| live.join(entry).exists());
            let replaced: Vec<_> = replaced.map(|entry| live.show(&live.join(entry))).collect();
            if !replaced.is_empty() {
                plan.notes.push(format!("These files are backed up, then replaced: {}", replaced.join(", ")));
            }
            plan.then(RestoreKubelet { restore_point: point.name() });
        }
        Ok(plan)
    }
}
