//! Cleaning the network, and taking that back.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::{files, kubelet, network::Configs};
use nodeagent_proto::{Code, Plan, Problem, Result, ServiceAction, Unit};

use super::Planner;
use crate::steps::{
    network::{CleanNetwork, RestoreNetwork},
    pod_network::AwaitNetwork,
    service::ControlService,
};

impl Planner<'_> {
    pub(super) async fn list_leftovers(&self, plan: &mut Plan, configs: Configs) -> bool {
        let leftovers = plan.require(self.host.network.leftovers(configs).await).unwrap_or_default();
        plan.notes.extend(leftovers.iter().map(|leftover| format!("Removes {leftover}")));
        let staying = self.host.network.needs_reboot().unwrap_or_default();
        plan.facts.extend((!staying.is_empty()).then(|| ("reboot_removes".into(), staying.join("; "))));
        plan.warnings.extend(staying.iter().map(|rest| format!("Only a reboot removes {rest}")));
        !leftovers.is_empty()
    }

    pub(super) async fn clean_network(&self) -> Result<Plan> {
        let (host, mut plan) = (self.host, Plan::new("clean the network"));
        let (is_joined, socket) = (host.paths.kubeconfig().exists(), kubelet::cri_socket(&host.paths));
        let configs = if is_joined { Configs::Rewritten } else { Configs::All };
        let has_leftovers = self.list_leftovers(&mut plan, configs).await;
        let kubelet = host.services.state(Unit::Kubelet).await?;
        let serves = is_joined && (kubelet.running || kubelet.enabled);
        if has_leftovers {
            let has_runtime = is_joined || host.paths.join(socket.trim_start_matches("unix://")).exists();
            if has_runtime && plan.require(host.runtime.check_ready(&socket).await).is_some() {
                self.warn_of_running_pods(&mut plan, &socket, if is_joined { "restart" } else { "are stopped" }).await;
            }
            plan.then(CleanNetwork { configs, cri_socket: has_runtime.then_some(socket), restart_if_failed: serves });
        } else {
            plan.notes.push("Kubernetes and its CNI have left nothing here".into());
        }
        if serves && (has_leftovers || !kubelet.running) {
            plan.then(ControlService { action: ServiceAction::Start, unit: Unit::Kubelet }).then(AwaitNetwork {});
        }
        Ok(plan)
    }

    pub(super) fn restore_network(&self, name: Option<&str>) -> Result<Plan> {
        let kept = files::list(&self.state.backups().join("network"))?.into_iter().map(|dir| files::name_of(&dir));
        let kept: Vec<_> = kept.filter(|name| !name.starts_with('.')).collect();
        // The path that a cleanup printed is as good as the name.
        let wanted = name.map(|name| files::name_of(name.as_ref()));
        let backup =
            kept.iter().rfind(|kept| wanted.as_ref().is_none_or(|wanted| wanted == *kept)).ok_or_else(|| {
                let remedy = if kept.is_empty() {
                    "a cleanup makes one".into()
                } else {
                    format!("choose one of {}", kept.join(", "))
                };
                Problem::new(Code::NotFound, format!("this node has no network backup {}", name.unwrap_or("at all")))
                    .remedy(remedy)
            })?;
        let mut plan = Plan::new("restore the network");
        plan.notes.push("Whatever exists now stays as it is; links and routes come back when their CNI starts".into());
        plan.then(RestoreNetwork { backup: backup.clone() });
        Ok(plan)
    }
}
