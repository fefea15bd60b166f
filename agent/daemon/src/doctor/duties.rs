//! Whether a node that has joined does every part of its job. Only doctor itself looks at this: none of it is a reason
//! to refuse an upgrade or a reboot, which have their own checks of etcd and may be the cure.

use std::net::IpAddr;

use nodeagent_host::{
    Host, addresses, control_plane::StaticPod, distribution::Installed, etcd::Access, kubelet, runtime::Run,
    static_pods,
};
use nodeagent_proto::{Code, Etcd, Problem, Result, Unavailable};

use super::{
    Evidence, Found, certificates, control_plane,
    patience::{self, Patience},
    resources,
};

type Check = fn(&Evidence, &Duties) -> Vec<Found>;

/// Causes before their symptoms.
const CHECKS: [Check; 12] = [
    certificates::expiry,
    certificates::not_loaded,
    resources::disks,
    resources::kernel_tables,
    resources::resolver,
    resources::address,
    control_plane::restore,
    control_plane::etcd,
    control_plane::static_pods,
    control_plane::apiserver,
    control_plane::kubelet,
    |evidence, _| super::host::automatic_updates(evidence),
];

pub struct Duties {
    pub etcd: Option<Etcd>,
    /// Why the node's own apiserver is not ready.
    pub apiserver_problem: Option<Problem>,
    pub kubelet_problem: Option<Problem>,
    /// `None` if the runtime does not say.
    pub runs: Option<Vec<Run>>,
    /// What the node reaches its apiserver from, unless that is on this machine.
    pub source_address: Option<IpAddr>,
    pub unchecked: Vec<Unavailable>,
}

async fn twice<T, F: Future<Output = Result<T>>>(second: Patience, look: impl Fn() -> F) -> Result<T> {
    match Patience::FIRST.ask(look()).await {
        Err(problem) if problem.code == Code::Timeout => second.ask(look()).await,
        answer => answer,
    }
}

impl Duties {
    /// `None` where it does not apply: before a join, without root, and on RKE2 and k3s.
    pub async fn gather(host: &Host) -> Option<Self> {
        let paths = &host.paths;
        let member =
            kubelet::membership(paths).ok()?.filter(|_| paths.is_ours() && Installed::find(paths).is_none())?;
        let second = if patience::overload(paths).is_some() { Patience::UNDER_LOAD } else { Patience::SECOND };
        let (socket, has_etcd) = (kubelet::cri_socket(paths), matches!(Access::find(paths), Ok(Some(_))));
        let address = StaticPod::read(paths, "kube-apiserver").ok().flatten().and_then(|pod| pod.address());
        let has_static_pods = static_pods::defined(paths).is_ok_and(|pods| !pods.is_empty());
        // Each member that is switched off takes five seconds to give up on.
        let etcd = Patience::UNDER_LOAD.ask_if(has_etcd.then(|| host.etcd.report()));
        let apiserver = async {
            let address = address?;
            twice(second, || host.apiserver.check_ready(address)).await.err()
        };
        let runs = second.ask_if(has_static_pods.then(|| host.runtime.static_runs(&socket)));
        let server = Patience::FIRST.ask(async { Ok(addresses::of_url(&member.server).await.pop()) });
        let (etcd, apiserver_problem, kubelet, runs, server) =
            tokio::join!(etcd, apiserver, twice(second, || host.kubelet.check_health()), runs, server);
        let failures = [
            ("etcd", etcd.as_ref().and_then(|it| it.as_ref().err())),
            ("static pods' containers", runs.as_ref().and_then(|it| it.as_ref().err())),
        ];
        let missing = |(part, problem): (&str, Option<&Problem>)| {
            Some(Unavailable { part: part.into(), reason: problem?.to_string() })
        };
        Some(Self {
            unchecked: failures.into_iter().filter_map(missing).collect(),
            etcd: etcd.and_then(Result::ok),
            apiserver_problem,
            kubelet_problem: kubelet.err(),
            runs: runs.and_then(Result::ok),
            source_address: server
                .ok()
                .flatten()
                .and_then(|it| addresses::source_for(it).filter(|own| *own != it.ip())),
        })
    }

    pub fn check(&self, evidence: &Evidence) -> Vec<Found> {
        CHECKS.iter().flat_map(|check| check(evidence, self)).collect()
    }
}
