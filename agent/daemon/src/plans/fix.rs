//! Doctor's safe remedies, as one plan.

use std::collections::BTreeSet;

use nodeagent_engine::PlanBuilder;
use nodeagent_host::network::{Configs, owners::BRIDGE};
use nodeagent_proto::{DoctorRequest, Finding, Plan, Problem, ServiceAction, Unit};

use super::Planner;
use crate::{
    doctor::{self, Cure, Evidence, Purpose, preflight},
    steps::{
        join::AbandonJoin,
        network::CleanNetwork,
        pod_network::{AwaitNetwork, CleanBackend, ReleaseLeases, RemoveLinks, RestartPods},
        remedies::{EnableCri, EnableSysctl, Hold, RemoveFile, RepairPackages},
        reset::BackUp,
        service::ControlService,
    },
};

/// Why the cure would leave a unit down that it restarts.
fn refusal(cure: &Cure, evidence: &Evidence) -> Option<Problem> {
    let unit = match cure {
        Cure::Service(unit, ServiceAction::Restart) => *unit,
        Cure::RestartRuntime => Unit::Containerd,
        _ => return None,
    };
    let mut restart = Plan::new("restart");
    preflight(&mut restart, evidence, Purpose::Restart(unit), &[]);
    restart.blockers.into_iter().next()
}

impl Planner<'_> {
    pub(super) async fn fix(&self) -> Plan {
        let evidence = Evidence::gather(self.host, &DoctorRequest::default(), self.agent_name).await;
        let (mut plan, mut cures) = (Plan::new("fix what doctor found"), BTreeSet::new());
        let is_due = |finding: &Finding| finding.fixable && !self.ignored_findings.contains(&finding.id);
        for found in doctor::check(&evidence).into_iter().filter(|found| is_due(&found.finding)) {
            if let Some(problem) = found.cures.iter().find_map(|cure| refusal(cure, &evidence)) {
                plan.warnings.push(format!("{} is not cured, since {}", found.finding.id, problem.detail));
                continue;
            }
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
                Cure::ClearJoin => plan.then(BackUp {}).then(AbandonJoin { cri_socket: evidence.socket.clone() }),
                Cure::CleanNetwork => {
                    self.list_leftovers(&mut plan, Configs::All).await;
                    plan.then(CleanNetwork { configs: Configs::All, cri_socket: None, restart_if_failed: false })
                }
                Cure::RemoveFile(file) => plan.then(RemoveFile { file: evidence.paths.show(&file) }),
                Cure::CleanBackend(backend) => plan.then(CleanBackend { backend }),
                Cure::ReleaseLeases(network) => plan.then(ReleaseLeases { network }),
                Cure::LinkPki => plan.then(crate::steps::windows::MakeLayout {}),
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
        let (bridge, rivals): (Vec<_>, Vec<_>) = links.into_iter().partition(|link| link == BRIDGE);
        if !rivals.is_empty() {
            plan.then(RemoveLinks { links: rivals });
        }
        if !cni.is_empty() {
            plan.then(RestartPods { pods: cni.clone() }).then(AwaitNetwork { pods: cni, every_sandbox: false });
        }
        if !bridge.is_empty() {
            plan.then(RemoveLinks { links: bridge });
        }
        if !others.is_empty() {
            plan.warnings
                .push("Pods restart with no regard for disruption budgets, but their network is already dead".into());
            plan.then(RestartPods { pods: others }).then(AwaitNetwork { pods: Vec::new(), every_sandbox: true });
        }
        if plan.steps.is_empty() {
            plan.notes.push("Nothing has a safe remedy".into());
        }
        plan
    }
}
