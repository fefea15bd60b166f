//! Repairs to the pod network of a node that stays in its cluster.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{Host, files, kubelet, network::cni::Leases};
use nodeagent_proto::{Effect, Problem, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{DONE, MINUTE, Machine, patiently, reset::REMOVAL_LIMIT};

#[derive(Serialize, Deserialize)]
pub struct RemoveLinks {
    pub links: Vec<String>,
}

impl Action for RemoveLinks {
    type Context = Machine;
    const NAME: &'static str = "remove-links";

    fn summary(&self) -> String {
        format!("Remove the links {}", self.links.join(", "))
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        for link in &self.links {
            machine.host.network.remove_link(link).await?;
        }
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct CleanBackend {
    pub backend: String,
}

impl Action for CleanBackend {
    type Context = Machine;
    const NAME: &'static str = "clean-backend";

    fn summary(&self) -> String {
        format!("Back up, then remove Kubernetes' chains from {}", self.backend)
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        let backup = machine.back_up("network", async |dir| machine.host.network.back_up(dir).await).await?;
        machine.host.network.clean_backend(&self.backend).await?;
        Ok(json!({"backup": backup}))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReleaseLeases {
    pub network: String,
}

impl Action for ReleaseLeases {
    type Context = Machine;
    const NAME: &'static str = "release-leases";

    fn summary(&self) -> String {
        format!("Release the addresses of network {} that no pod holds", self.network)
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 2
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let Some(leases) = Leases::of(&host.paths, &self.network).filter(|leases| leases.dir().exists()) else {
            return DONE;
        };
        let socket = kubelet::cri_socket(&host.paths);
        super::service::wait_for_runtime(host, &socket, notes).await?;
        let _lock = leases.lock().await?;
        let sandboxes: Vec<_> = host.runtime.pods(&socket).await?.into_iter().map(|pod| pod.id).collect();
        leases.orphans(&sandboxes)?.iter().try_for_each(|lease| files::remove(lease))?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct RestartPods {
    /// Each as `NAMESPACE/NAME`.
    pub pods: Vec<String>,
}

impl Action for RestartPods {
    type Context = Machine;
    const NAME: &'static str = "restart-pods";

    fn summary(&self) -> String {
        format!("Restart {} in place", self.pods.join(", "))
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    /// The kubelet starts each again from its init containers, which is where a CNI writes its files.
    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let socket = kubelet::cri_socket(&host.paths);
        super::service::wait_for_runtime(host, &socket, notes).await?;
        let mut pods = host.runtime.pods(&socket).await?;
        pods.retain(|pod| self.pods.contains(&pod.name));
        // By id, so that a second try spares the sandboxes that the kubelet has made since.
        let remove = || async {
            let mut left = host.runtime.pods(&socket).await?;
            left.retain(|pod| pods.iter().any(|chosen| chosen.id == pod.id));
            futures::future::try_join_all(left.iter().map(|pod| host.runtime.remove_pod(&socket, pod))).await
        };
        patiently(REMOVAL_LIMIT, notes, remove).await?;
        DONE
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AwaitNetwork {
    /// Pods whose containers must run: those of the CNI and of kube-proxy.
    pub pods: Vec<String>,
    /// Whether every other pod must have its sandbox too, which it gets only if the CNI gave it a network.
    pub every_sandbox: bool,
}

impl AwaitNetwork {
    async fn check(&self, host: &Host) -> Result<()> {
        let (socket, member) = (kubelet::cri_socket(&host.paths), kubelet::membership(&host.paths)?);
        let name = member.map(|member| member.node_name).unwrap_or_default();
        let (runtime, sandboxes, pods) =
            tokio::try_join!(host.runtime.status(&socket), host.runtime.pods(&socket), host.apiserver.pods(&name))?;
        for pod in pods.iter().filter(|pod| self.pods.contains(&pod.name) || (self.every_sandbox && pod.is_running)) {
            let mut own = sandboxes.iter().filter(|sandbox| sandbox.name == pod.name && sandbox.is_up);
            if !own.any(|sandbox| !self.pods.contains(&pod.name) || !sandbox.running_containers.is_empty()) {
                return Err(Problem::failed(format!("pod {} is not back yet", pod.name)));
            }
        }
        if runtime.network_ready { Ok(()) } else { Err(Problem::failed(runtime.messages.join("; "))) }
    }
}

impl Action for AwaitNetwork {
    type Context = Machine;
    const NAME: &'static str = "await-network";

    fn summary(&self) -> String {
        format!(
            "Wait until the CNI is ready{}",
            if self.every_sandbox { " and every pod has its network again" } else { "" }
        )
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let back = patiently(MINUTE * 3, notes, || self.check(&machine.host)).await;
        back.map_err(|problem| {
            problem.during("the pod network has not come back").remedy("run `nodeagent doctor` on this node")
        })?;
        DONE
    }
}
