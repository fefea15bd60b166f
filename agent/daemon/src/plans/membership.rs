//! Leaving a cluster, joining one, and cleaning the network in between.

use nodeagent_engine::{Action, PlanBuilder};
use nodeagent_host::{files, kubelet, network::Configs};
use nodeagent_proto::{
    Discovery, Plan, Problem, Result, ServiceAction, Token, Unit, Version, check_node_name, kubelet_version,
};

use super::Planner;
use crate::steps::{
    join::{AbandonJoin, Join},
    network::CleanNetwork,
    reset::{BackUp, CheckClean, Reset, check_foreign_mounts, join_leftovers},
    service::ControlService,
    settings::KeepSettings,
};

pub fn check_skew(kubelet: Version, cluster: Version) -> Result<()> {
    if kubelet.series() <= cluster.series() {
        return Ok(());
    }
    let detail = format!("kubelet {kubelet} is a newer minor than the apiserver, which runs {cluster}");
    Err(Problem::blocked(detail, "upgrade the control plane first"))
}

fn socket_url(given: &str) -> Result<String> {
    let path = given.trim().trim_start_matches("unix://");
    if path.starts_with('/') && !path.contains(char::is_whitespace) {
        return Ok(format!("unix://{path}"));
    }
    Err(Problem::invalid(format!("{given:?} is not a CRI socket"), "give it as unix:///run/containerd/containerd.sock"))
}

impl Planner<'_> {
    pub(super) fn check_is_worker(&self) -> Result<()> {
        if kubelet::is_control_plane(&self.host.paths) {
            let detail = "this node is a control plane, and may hold the cluster's last etcd member";
            return Err(Problem::blocked(
                detail,
                "nodeagent resets and upgrades workers only; use kubeadm for this node",
            ));
        }
        Ok(())
    }

    async fn warn_of_running_pods(&self, plan: &mut Plan, socket: &str, fate: &str) {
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

    async fn list_leftovers(&self, plan: &mut Plan, configs: Configs) -> bool {
        let leftovers = plan.require(self.host.network.leftovers(configs).await).unwrap_or_default();
        plan.notes.extend(leftovers.iter().map(|leftover| format!("Removes {leftover}")));
        !leftovers.is_empty()
    }

    pub(super) async fn reset(&self) -> Result<Plan> {
        self.check_is_worker()?;
        let (host, mut plan) = (self.host, Plan::new("reset the node"));
        let cri_socket = kubelet::cri_socket(&host.paths);
        plan.require(
            host.kubeadm
                .version()
                .await
                .map_err(|problem| problem.remedy("install it with `nodeagent packages pin VERSION`")),
        );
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
        plan.notes.push("Packages, images and the Node object stay".into());
        let restart_if_refused = host.services.state(Unit::Kubelet).await?.running;
        plan.then(BackUp {})
            .then(Reset { cri_socket: cri_socket.clone(), restart_if_refused })
            .then(CleanNetwork {
                configs: Configs::All,
                cri_socket: Some(cri_socket.clone()),
                restart_if_failed: false,
            })
            .then(CheckClean { cri_socket });
        Ok(plan)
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
            plan.then(ControlService { action: ServiceAction::Start, unit: Unit::Kubelet });
        }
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
        let hostname = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
        let node_name = name.or(self.agent_name).unwrap_or(&hostname).to_owned();
        check_node_name(&node_name)?;
        if let Some(agent) = self.agent_name.filter(|agent| *agent != node_name) {
            plan.warnings
                .push(format!("The agent's certificate names {agent}, so it cannot be reached as {node_name}"));
        }
        let cri_socket = socket.map_or_else(|| Ok(kubelet::cri_socket(&host.paths)), socket_url)?;
        plan.require(host.runtime.check_ready(&cri_socket).await);
        plan.require(
            host.kubeadm
                .version()
                .await
                .map_err(|problem| problem.remedy("install it with `nodeagent packages pin VERSION`")),
        );
        let leftovers = join_leftovers(&host.paths);
        if !leftovers.is_empty() {
            plan.blockers.push(Problem::blocked(
                format!("an earlier join left {}", leftovers.join(", ")),
                "run `nodeagent reset` first",
            ));
        } else if let Some(address) = host.network.bridge_addresses()?.first() {
            let detail = format!(
                "cni0 still has {address} from an earlier cluster, so the node would be Ready with a dead pod network"
            );
            plan.blockers.push(Problem::blocked(detail, "run `nodeagent network clean` first"));
        }
        if let Some(admission) = plan.require(host.apiserver.prove(discovery, token, &node_name).await) {
            if admission.name_is_ready {
                let detail = format!("the cluster already has a Ready node named {node_name}");
                plan.blockers.push(Problem::blocked(
                    detail,
                    "give another --node-name; if it is this machine, wait a minute or delete that Node",
                ));
            }
            if let (Some(kubelet), Some(cluster)) =
                (kubelet_version(&host.packages.installed().await.unwrap_or_default()), admission.cluster_version)
            {
                plan.require(check_skew(kubelet, cluster));
            }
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
        Ok(plan)
    }
}
