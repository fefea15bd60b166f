//! Leaving a cluster, and joining one.

use std::{net::IpAddr, path::PathBuf};

use nodeagent_engine::{Action, PlanBuilder};
use nodeagent_host::{
    addresses, files, kubelet,
    network::Configs,
    owned::{self, Part},
    shared_files,
};
use nodeagent_proto::{
    Discovery, DoctorRequest, IntendedJoin, OperationRequest, Plan, Problem, Result, Token, Unit, Version,
    check_node_name, id,
};

use super::Planner;
use crate::doctor::{Evidence, Purpose, preflight};
use crate::steps::{
    etcd_restore::AwaitServing,
    join::{AbandonJoin, Join},
    join_control_plane::{AbandonControlPlane, JoinControlPlane},
    leave::{EraseKeys, named_keys},
    network::CleanNetwork,
    reset::{BackUp, CheckClean, Reset, check_foreign_mounts},
    settling::AwaitControlPlane,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    /// The node's keys stay in a backup.
    MayReturn,
    ForGood,
}

pub fn check_skew(kubelet: Version, cluster: Version) -> Result<()> {
    if kubelet.series() <= cluster.series() {
        return Ok(());
    }
    let detail = format!("kubelet {kubelet} is a newer minor than the apiserver, which runs {cluster}");
    Err(Problem::blocked(detail, "upgrade the control plane first"))
}

pub fn socket_url(given: &str) -> Result<String> {
    if cfg!(windows) {
        let pipe = given.trim().replace('\\', "/");
        return match pipe.split_once("/./pipe/").filter(|(_, name)| !name.contains(char::is_whitespace)) {
            Some((_, name)) => Ok(format!("npipe:////./pipe/{name}")),
            None => Err(Problem::invalid(
                format!("{given:?} is not a pipe"),
                format!("give it as {}", kubelet::containerd_socket()),
            )),
        };
    }
    let path = given.trim().trim_start_matches("unix://");
    if path.starts_with('/') && !path.contains(char::is_whitespace) {
        return Ok(format!("unix://{path}"));
    }
    Err(Problem::invalid(format!("{given:?} is not a CRI socket"), "give it as unix:///run/containerd/containerd.sock"))
}

impl Planner<'_> {
    pub(super) fn check_is_worker(&self) -> Result<()> {
        if kubelet::is_control_plane(&self.host.paths) {
            return Err(Problem::blocked(
                "this node is a control plane, and that is for workers",
                "a control plane is only upgraded in place, and goes back only by a restore of the cluster",
            ));
        }
        Ok(())
    }

    pub(super) async fn warn_of_running_pods(&self, plan: &mut Plan, socket: &str, fate: &str) {
        let pods = plan.require(self.host.runtime.pods(socket).await).into_iter().flatten();
        let running = pods.filter(|pod| !pod.is_control_plane && !pod.running_containers.is_empty());
        let names: Vec<_> = running.map(|pod| pod.name).collect();
        if !names.is_empty() {
            plan.warnings
                .push(format!("These pods {fate}, with no regard for disruption budgets: {}", names.join(", ")));
        }
    }

    async fn require_kubeadm(&self, plan: &mut Plan) {
        let version = self.host.kubeadm.version().await;
        plan.require(version.map_err(|problem| problem.remedy("install it with `nodeagent packages pin VERSION`")));
    }

    fn list(&self, to: &mut Vec<String>, lead: &str, files: &[PathBuf]) {
        const MOST: usize = 30;
        let mut shown: Vec<_> = files.iter().take(MOST).map(|file| self.host.paths.show(file)).collect();
        shown.extend((files.len() > MOST).then(|| format!("and {} more", files.len() - MOST)));
        to.extend((!files.is_empty()).then(|| format!("{lead}: {}", shown.join(", "))));
    }

    /// Says what stays on the machine, and what goes that cannot be had again.
    fn remark_on_files(&self, plan: &mut Plan, departure: Departure) -> Result<()> {
        let (paths, mut others) = (&self.host.paths, owned::others(&self.host.paths)?);
        others.extend(Some(paths.join("k/StartKubelet.ps1")).filter(|script| script.exists()));
        if departure == Departure::ForGood {
            let (erased, shared) = named_keys(paths);
            let own = owned::find(paths, &owned::KEYS)?;
            let mut erased: Vec<_> =
                erased.iter().map(|key| paths.join(key)).filter(|key| !own.contains(key)).collect();
            others.retain(|file| !erased.contains(file));
            erased.extend(files::list(&self.state.snapshots())?);
            self.list(&mut plan.warnings, "These hold the cluster's keys or Secrets, and are erased too", &erased);
            let shared = shared.iter().map(|key| paths.join(key)).chain([paths.join("root/.kube/config")]);
            let shared: Vec<_> = shared.filter(|key| key.exists()).collect();
            self.list(&mut plan.warnings, "These hold keys, but may be in other use, and stay", &shared);
        } else {
            plan.notes.push("The backup holds the node's keys; `nodeagent remove` erases them".into());
        }
        let (static_pods, rest): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|file| file.starts_with(paths.manifests()));
        self.list(&mut plan.warnings, "These static pods stop, but stay for the next join to start", &static_pods);
        self.list(&mut plan.notes, "These are not Kubernetes' own, and stay", &rest);
        Ok(())
    }

    pub(super) async fn reset(&self, departure: Departure) -> Result<Plan> {
        let title = if departure == Departure::ForGood { "leave the cluster" } else { "reset the node" };
        let (host, mut plan) = (self.host, Plan::new(title));
        let cri_socket = kubelet::cri_socket(&host.paths);
        plan.require(check_foreign_mounts(host, &owned::OF_THE_NODE));
        // Whoever removes a node for good drains it first, and deletes its Node afterwards.
        if plan.require(host.runtime.check_ready(&cri_socket).await).is_some() && departure != Departure::ForGood {
            self.warn_of_running_pods(&mut plan, &cri_socket, "are stopped").await;
        }
        if departure != Departure::ForGood {
            let software = if host.services.windows().is_some() { "containerd" } else { "Packages" };
            plan.notes.push(format!("{software}, images and the Node object stay"));
        }
        self.remark_on_files(&mut plan, departure)?;
        self.list_leftovers(&mut plan, Configs::All).await;
        let restart_if_refused = host.services.state(Unit::Kubelet).await?.running;
        plan.then(BackUp {});
        if kubelet::is_control_plane(&host.paths) {
            self.leave_control_plane(&mut plan, &cri_socket, departure).await?;
        }
        plan.then(Reset { cri_socket: cri_socket.clone(), restart_if_refused, way_back: None });
        if host.services.windows().is_some() {
            self.tear_down(&mut plan, &cri_socket).await?;
        } else {
            plan.then(CleanNetwork {
                configs: Configs::All,
                cri_socket: Some(cri_socket.clone()),
                restart_if_failed: false,
            });
        }
        if departure == Departure::ForGood {
            plan.then(EraseKeys {});
        }
        plan.then(CheckClean { cri_socket });
        Ok(plan)
    }

    pub(super) async fn join(
        &self,
        discovery: &Discovery,
        token: &Token,
        name: Option<&str>,
        socket: Option<&str>,
        request: &OperationRequest,
    ) -> Result<Plan> {
        request.route.iter().try_for_each(|route| route.check())?;
        discovery.check()?;
        self.check_is_worker()?;
        let (host, mut plan) = (self.host, Plan::new(format!("join {}", discovery.endpoint)));
        if let Ok(Some(member)) = kubelet::membership(&host.paths) {
            let same_cluster = member.ca_cert_hashes.iter().any(|hash| discovery.ca_cert_hashes.contains(hash));
            let already = format!("this machine has already joined {} as {}", member.server, member.node_name);
            if !(same_cluster
                && name.is_none_or(|name| name == member.node_name)
                && host.kubelet.check_health().await.is_ok())
            {
                return Err(Problem::blocked(already, "drain it and run `nodeagent reset` first"));
            }
            plan.notes.push(format!("Nothing to do: {already}"));
            return Ok(plan);
        }
        let evidence = self.check_join(&mut plan, discovery, token, name, socket).await?;
        let (node_name, cri_socket) = (evidence.node_name.clone(), evidence.socket.clone());
        if evidence.windows.is_some() {
            self.set_up_kubelet(&mut plan, &evidence).await?;
        }
        let discovery = discovery.clone();
        plan.then(Join {
            discovery,
            node_name,
            cri_socket: cri_socket.clone(),
            local_flags: false,
            local_settings: false,
            enable: true,
            external_cloud: request.external_cloud,
            route: request.route.clone(),
            ignored: Vec::new(),
        })
        .undo(Join::NAME, AbandonJoin { cri_socket });
        Self::undo_set_up(&mut plan);
        Ok(plan)
    }

    pub(super) async fn join_control_plane(
        &self,
        discovery: &Discovery,
        name: Option<&str>,
        neighbour: Option<IpAddr>,
        request: &OperationRequest,
    ) -> Result<Plan> {
        discovery.check()?;
        let (paths, mut plan) =
            (&self.host.paths, Plan::new(format!("join {} as a control plane", discovery.endpoint)));
        if self.host.services.windows().is_some() {
            return Err(Problem::blocked("a Windows machine cannot be a control plane", "add it as a worker"));
        }
        let hashes = kubelet::membership(paths).ok().flatten().map(|member| member.ca_cert_hashes).unwrap_or_default();
        // A join that failed and could not be taken back may have come to work since.
        if kubelet::is_control_plane(paths) && hashes.iter().any(|hash| discovery.ca_cert_hashes.contains(hash)) {
            plan.then(AwaitServing {}).then(AwaitControlPlane {});
            return Ok(plan);
        }
        let token = super::token(request)?;
        // A failed join deletes these, so none may be there from before.
        if let Some(file) =
            owned::find(paths, &[Part::Credentials, Part::ControlPlaneKeys, Part::ControlPlanePods])?.first()
        {
            let detail = format!("this machine has been in a cluster, and has {}", paths.show(file));
            return Err(Problem::blocked(detail, "run `nodeagent reset` on it first").finding(id::JOIN_LEFTOVERS));
        }
        if paths.join("var/lib/etcd/member").exists() {
            return Err(Problem::blocked("/var/lib/etcd holds the data of an earlier etcd", "move it away"));
        }
        if request.files.is_empty() {
            return Err(Problem::invalid(
                "a control plane needs the cluster's keys",
                "send /v1/control-plane/shared as `files`",
            ));
        }
        plan.require(shared_files::lacking(paths, &request.files));
        let Evidence { node_name, socket: cri_socket, .. } =
            self.check_join(&mut plan, discovery, token, name, None).await?;
        plan.then(JoinControlPlane {
            discovery: discovery.clone(),
            node_name,
            cri_socket: cri_socket.clone(),
            address: neighbour.and_then(|neighbour| addresses::source_for((neighbour, 6443).into())),
            ignored: self.ignored_checks.to_vec(),
            external_cloud: request.external_cloud,
        })
        .then(AwaitControlPlane {})
        .undo(JoinControlPlane::NAME, AbandonControlPlane { cri_socket });
        Ok(plan)
    }

    /// Has doctor look at a machine that has not joined.
    async fn check_join(
        &self,
        plan: &mut Plan,
        discovery: &Discovery,
        token: &Token,
        name: Option<&str>,
        socket: Option<&str>,
    ) -> Result<Evidence> {
        let host = self.host;
        name.map_or(Ok(()), check_node_name)?;
        let join = IntendedJoin {
            discovery: discovery.clone(),
            token: token.clone(),
            node_name: name.map(Into::into),
            cri_socket: socket.map(socket_url).transpose()?,
        };
        let evidence =
            Evidence::gather(host, &DoctorRequest { join: Some(join), ..DoctorRequest::default() }, self.agent_name)
                .await;
        preflight(plan, &evidence, Purpose::Join, self.ignored_findings);
        let node_name = &evidence.node_name;
        check_node_name(node_name)?;
        if let Some(agent) = self.agent_name.filter(|agent| agent != node_name) {
            plan.warnings
                .push(format!("The agent's certificate names {agent}, so it cannot be reached as {node_name}"));
        }
        if host.paths.kubeconfig().exists() {
            plan.blockers.push(
                Problem::blocked("this machine has a kubelet.conf that cannot be used", "run `nodeagent reset` first")
                    .finding(id::JOIN_LEFTOVERS),
            );
        }
        self.require_kubeadm(plan).await;
        Ok(evidence)
    }
}
