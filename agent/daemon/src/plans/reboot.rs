//! Rebooting a node that is known to be able to come back.

use nodeagent_engine::PlanBuilder;
use nodeagent_host::{boot, distribution::Installed, kubelet};
use nodeagent_proto::{Plan, Problem, Result, ServiceAction, Unit};

use super::Planner;
use crate::{
    doctor::Purpose,
    steps::{etcd::CheckQuorum, reboot::Reboot, service::ControlService, settling::AwaitControlPlane},
};

impl Planner<'_> {
    pub(super) async fn reboot(&self) -> Result<Plan> {
        let (host, mut plan) = (self.host, Plan::new("reboot"));
        let evidence = self.examine(&mut plan, Purpose::Reboot).await;
        plan.require(host.services.check_can_reboot().await);
        if evidence.containerd.as_ref().is_some_and(|unit| unit.running && !unit.enabled) {
            plan.blockers.push(Problem::blocked(
                "containerd does not start at boot",
                "run `nodeagent service enable containerd`",
            ));
        }
        if kubelet::cri_socket(&host.paths).contains("crio") && host.services.is_lost_at_boot("crio.service").await? {
            plan.blockers
                .push(Problem::blocked("CRI-O does not start at boot", "run `systemctl enable crio` on the node"));
        }
        if evidence.distribution.as_ref().is_some_and(Installed::is_server) {
            plan.warnings.push("This is an RKE2 or k3s server, whose etcd quorum is not checked".into());
        }
        let is_control_plane = kubelet::is_control_plane(&host.paths);
        if is_control_plane || self.reaches_etcd() {
            self.check_quorum(&mut plan).await;
        }
        if self.reaches_etcd() {
            plan.then(CheckQuorum {});
        }
        plan.then(Reboot { boot_id: boot::id(&host.paths) });
        if evidence.is_joined() {
            plan.then(ControlService { action: ServiceAction::Start, unit: Unit::Kubelet });
        }
        if is_control_plane {
            plan.then(AwaitControlPlane {});
        }
        Ok(plan)
    }
}
