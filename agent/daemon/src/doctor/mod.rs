//! Naming the cause of a sick node. The evidence is gathered once, all at the same time, and each check is a function
//! of it. A new check is one such function and a line in the list.

mod bundle;
mod certificates;
mod control_plane;
mod duties;
mod evidence;
mod host;
mod identity;
mod join;
mod kubeadm;
mod kubelet;
mod network;
mod next_start;
mod patience;
mod preflight;
mod proxy;
mod resources;
mod runtime;
mod unreadable;
mod windows;

use std::path::PathBuf;

pub use bundle::{bundle, scrub};
use duties::Duties;
pub use evidence::Evidence;
pub use host::eviction_percent;
pub use kubeadm::translate;
use nodeagent_host::Host;
use nodeagent_proto::{Diagnosis, DoctorRequest, Finding, Problem, ServiceAction, Severity, Unit};
pub use preflight::{Purpose, preflight};

type Check = fn(&Evidence) -> Vec<Found>;

/// Causes before their symptoms.
const CHECKS: [Check; 29] = [
    host::load,
    join::clock,
    join::certificate,
    identity::expiry,
    join::leftovers,
    join::port,
    join::admission,
    proxy::intercepted,
    runtime::health,
    runtime::rivals,
    runtime::cgroup_driver,
    host::swap,
    host::kernel_settings,
    host::disk,
    host::packages,
    host::skew,
    next_start::runtime,
    next_start::kubelet,
    next_start::checkpoints,
    next_start::identity,
    next_start::static_pods,
    next_start::programs,
    next_start::cgroups,
    kubelet::service,
    kubelet::image_pulls,
    network::configuration,
    network::addresses,
    network::rival_links,
    network::split_iptables,
];

/// RKE2 and k3s see to the kernel's settings, swap and their runtime's configuration as they start.
const OF_DISTRIBUTIONS: [Check; 11] = [
    join::clock,
    join::certificate,
    identity::expiry,
    join::port,
    join::admission,
    proxy::intercepted,
    runtime::health,
    host::disk,
    kubelet::service,
    network::configuration,
    network::addresses,
];

const OF_WINDOWS: [Check; 17] = [
    windows::release,
    windows::machine,
    join::clock,
    join::certificate,
    identity::expiry,
    join::leftovers,
    join::admission,
    proxy::intercepted,
    runtime::health,
    host::disk,
    host::skew,
    windows::pki_link,
    windows::adapter,
    windows::fixed_name,
    next_start::kubelet,
    next_start::static_pods,
    kubelet::service,
];

/// A safe remedy. They are applied in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cure {
    RepairPackages,
    Hold,
    EnableSysctl(&'static str),
    EnableCri,
    RestartRuntime,
    ClearJoin,
    CleanNetwork,
    RemoveFile(PathBuf),
    RemoveLink(String),
    CleanBackend(String),
    ReleaseLeases(String),
    LinkPki,
    Service(Unit, ServiceAction),
    RestartPod(String),
}

pub struct Found {
    pub finding: Finding,
    pub cures: Vec<Cure>,
}

impl Found {
    fn new(id: &str, severity: Severity, evidence: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self { finding: Finding::new(id, severity, evidence, remedy), cures: Vec::new() }
    }

    fn error(id: &str, evidence: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self::new(id, Severity::Error, evidence, remedy)
    }

    fn warning(id: &str, evidence: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self::new(id, Severity::Warning, evidence, remedy)
    }

    fn of(problem: &Problem) -> Option<Self> {
        Finding::of(problem).map(|finding| Self { finding, cures: Vec::new() })
    }

    /// The other cures are proven only on kubeadm's layout.
    fn only_by_its_unit(mut self) -> Self {
        self.cures.retain(|cure| matches!(cure, Cure::Service(..) | Cure::RestartRuntime));
        self.cured_by([])
    }

    fn cured_by(mut self, cures: impl IntoIterator<Item = Cure>) -> Self {
        self.cures.extend(cures);
        self.finding.fixable = !self.cures.is_empty();
        self
    }
}

fn error_if(is_broken: bool) -> Severity {
    if is_broken { Severity::Error } else { Severity::Warning }
}

pub fn check(evidence: &Evidence) -> Vec<Found> {
    let mut found: Vec<_> = match evidence.distribution {
        None if evidence.windows.is_some() => OF_WINDOWS.iter().flat_map(|check| check(evidence)).collect(),
        None => CHECKS.iter().flat_map(|check| check(evidence)).collect(),
        Some(_) => OF_DISTRIBUTIONS.iter().flat_map(|check| check(evidence)).map(Found::only_by_its_unit).collect(),
    };
    tidy(&mut found);
    found
}

fn tidy(found: &mut [Found]) {
    // Evidence quotes logs, and a viewer may read it.
    found.iter_mut().for_each(|found| found.finding.evidence = scrub(&found.finding.evidence));
    found.sort_by_key(|found| found.finding.severity);
}

/// Changes nothing. `agent_name` is the name that a join would use by default.
pub async fn diagnose(host: &Host, request: &DoctorRequest, agent_name: Option<&str>) -> Diagnosis {
    kubelet::watch_its_start(host).await;
    let (evidence, duties) = tokio::join!(Evidence::gather(host, request, agent_name), Box::pin(Duties::gather(host)));
    let mut found = check(&evidence);
    found.extend(duties.iter().flat_map(|duties| duties.check(&evidence)));
    tidy(&mut found);
    Diagnosis {
        findings: found.into_iter().map(|found| found.finding).collect(),
        node_name: evidence.member.map(|member| member.node_name),
        unchecked: evidence.unchecked.into_iter().chain(duties.into_iter().flat_map(|it| it.unchecked)).collect(),
        ..Diagnosis::default()
    }
}
