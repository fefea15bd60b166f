//! Doctor's safe remedies, as one plan.

use std::collections::BTreeSet;

use nodeagent_engine::PlanBuilder;
use nodeagent_proto::{DoctorRequest, Plan, ServiceAction, Unit};

use super::Planner;
use crate::{
    doctor::{self, Cure, Evidence},
    steps::{
        join::AbandonJoin,
        pod_network::{AwaitNetwork, CleanBackend, ReleaseLeases, RemoveLinks, RestartPods},
        remedies::{EnableCri, EnableSysctl, Hold, RemoveFile, RepairPackages},
        reset::BackUp,
        service::ControlService,
        settings::KeepSettings,
    },
};

impl Planner<'_> {
    pub(super) async fn fix(&self) -> Plan {
        let evidence = Evidence::gather(self.host, &DoctorRequest::default(), self.agent_name).await;
        let (mut plan, mut cures) = (Plan::new("fix what doctor found"), BTreeSet::new());
        for found in doctor::check(&evidence).into_iter().filter(|found| found.finding.fixable) {
            plan.notes.push(format!("Cures {}", found.finding.id));
            cures.extend(found.cures);
        }
        plan.notes.dedup();
        let (mut links, mut pods) = (Vec::new(), Vec::new());
        let service = |unit, action| ControlService { action, unit };
        for cure in cures {
            match cure {
                Cure::RepairPackages => plan.then(RepairPackages {}),
                Cure::Hold => plan.then(Hold {}),
                Cure::EnableSysctl(key) => plan.then(EnableSysctl { key: key.into() }),
                Cure::EnableCri => plan.then(EnableCri {}),
                Cure::RestartRuntime => plan.then(service(Unit::Containerd, ServiceAction::Restart)),
                Cure::ClearJoin => {
                    plan.then(BackUp {}).then(KeepSettings { restore_point: None });
                    plan.then(AbandonJoin { cri_socket: evidence.socket.clone() })
                }
                Cure::RemoveFile(file) => plan.then(RemoveFile { file: evidence.paths.show(&file) }),
                Cure::CleanBackend(backend) => plan.then(CleanBackend { backend }),
                Cure::ReleaseLeases(network) => plan.then(ReleaseLeases { network }),
                Cure::Service(unit, action) => plan.then(service(unit, action)),
                Cure::RemoveLink(link) => {
                    links.push(link);
                    continue;
                }
                Cure::RestartPod(pod) => {
                    pods.push(pod);
                    continue;
                }
            };
        }
        // The CNI's pod goes first: until it has written its file again, a new pod would rebuild the old bridge.
        let is_cni =
            |name: &String| evidence.pods.iter().flatten().any(|pod| pod.name == *name && pod.writes_cni_config);
        let (cni, others): (Vec<_>, Vec<_>) = pods.into_iter().partition(is_cni);
        if !cni.is_empty() {
            plan.then(RestartPods { pods: cni }).then(AwaitNetwork {});
        }
        if !links.is_empty() {
            plan.then(RemoveLinks { links });
        }
        if !others.is_empty() {
            plan.warnings
                .push("Pods restart with no regard for disruption budgets, but their network is already dead".into());
            plan.then(RestartPods { pods: others }).then(AwaitNetwork {});
        }
        if plan.steps.is_empty() {
            plan.notes.push("Nothing has a safe remedy".into());
        }
        plan
    }
}
