//! Leaving a cluster, and joining one.

use nodeagent_engine::{Action, PlanBuilder};
use nodeagent_host::{files, kubelet, network::Configs};
use nodeagent_proto::{
    Discovery, DoctorRequest, IntendedJoin, Plan, Problem, Result, Token, Unit, Version, check_node_name, id,
};

use super::Planner;
use crate::doctor::{Evidence, Purpose, preflight};
use crate::steps::{
    join::{AbandonJoin, Join},
    network::CleanNetwork,
    reset::{BackUp, CheckClean, Reset, check_foreign_mounts},
    settings::KeepSettings,
};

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
        let pods = self.host.runtime.pods(socket).await.unwrap_or_default().into_iter();
        let names: Vec<_> = pods
            .filter(|pod| !pod.is_control_plane && !pod.running_containers.is_empty())
            .map(|pod| pod.name)
            .collect();
        if !names.is_empty() {
            plan.warnings
                .push(format!("These pods {fate}, with no regard for disruption budgets: {}", names.join(", ")));
        }
    }

    async fn require_kubeadm(&self, plan: &mut Plan) {
        let version = self.host.kubeadm.version().await;
        plan.require(version.map_err(|problem| problem.remedy("install it with `nodeagent packages pin VERSION`")));
    }

    pub(super) async fn reset(&self) -> Result<Plan> {
        let (host, mut plan) = (self.host, Plan::new("reset the node"));
        let cri_socket = kubelet::cri_socket(&host.paths);
        let needs_kubeadm = !self.is_past_kubeadm();
        if needs_kubeadm {
            self.require_kubeadm(&mut plan).await;
        }
        plan.require(check_foreign_mounts(host));
        if plan.require(host.runtime.check_ready(&cri_socket).await).is_some() {
            self.warn_of_running_pods(&mut plan, &cri_socket, "are stopped").await;
        }
        let static_pods: Vec<_> =
            files::list(&host.paths.manifests())?.iter().map(|path| files::name_of(path)).collect();
        if !static_pods.is_empty() {
            plan.warnings.push(format!(
                "These static pods are removed, and kept only in the backup: {}",
                static_pods.join(", ")
            ));
        }
        self.list_leftovers(&mut plan, Configs::All).await;
        let restart_if_refused = host.services.state(Unit::Kubelet).await?.running;
        plan.then(BackUp {});
        if kubelet::is_control_plane(&host.paths) {
            self.leave_control_plane(&mut plan, &cri_socket).await?;
        }
        if needs_kubeadm {
            plan.then(Reset { cri_socket: cri_socket.clone(), restart_if_refused, way_back: None });
        }
        if host.services.windows().is_some() {
            return self.tear_down(&mut plan, cri_socket).await.map(|()| plan);
        }
        plan.notes.push("Packages, images and the Node object stay".into());
        plan.then(CleanNetwork {
            configs: Configs::All,
            cri_socket: Some(cri_socket.clone()),
            restart_if_failed: false,
        })
        .then(CheckClean { cri_socket });
        Ok(plan)
    }

    pub(super) async fn join(
        &self,
        discovery: &Discovery,
        token: &Token,
        name: Option<&str>,
        socket: Option<&str>,
    ) -> Result<Plan> {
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
        preflight(&mut plan, &evidence, Purpose::Join, self.ignored_findings);
        let (node_name, cri_socket) = (evidence.node_name.clone(), evidence.socket.clone());
        check_node_name(&node_name)?;
        if let Some(agent) = self.agent_name.filter(|agent| *agent != node_name) {
            plan.warnings
                .push(format!("The agent's certificate names {agent}, so it cannot be reached as {node_name}"));
        }
        if host.paths.kubeconfig().exists() {
            plan.blockers.push(
                Problem::blocked("this machine has a kubelet.conf that cannot be used", "run `nodeagent reset` first")
                    .finding(id::JOIN_LEFTOVERS),
            );
        }
        self.require_kubeadm(&mut plan).await;
        if evidence.windows.is_some() {
            self.set_up_kubelet(&mut plan, &evidence).await?;
        }
        let discovery = discovery.clone();
        plan.then(KeepSettings { restore_point: None })
            .then(Join {
                discovery,
                node_name,
                cri_socket: cri_socket.clone(),
                local_flags: false,
                local_settings: false,
                enable: true,
            })
            .undo(Join::NAME, AbandonJoin { cri_socket });
        Self::undo_set_up(&mut plan);
        Ok(plan)
    }
}
