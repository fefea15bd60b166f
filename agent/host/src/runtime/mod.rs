//! The container runtime, through CRI. A unit that is active proves nothing: the plugin may be off or frozen.

pub mod containerd;
pub mod image;
mod messages;
pub mod migration;
mod obstacles;
pub mod registries;
mod task;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use jiff::Timestamp;
use messages::{
    CONTAINER_RUNNING, ContainerStatus, ContainerStatusResponse, Containers, Id, ImageRequest, Images, SANDBOX_READY,
    Sandboxes, StatusRequest, StatusResponse, VersionResponse,
};
use nodeagent_proto::{self as proto, Code, Context, Problem, Result};
use prost::Message;
use serde_json::Value;
pub use task::Task;
use tonic::transport::{Channel, Endpoint};

use crate::{
    command::{Command, last_words},
    grpc::{self, Empty},
    unsupported,
};

const QUICK: Duration = Duration::from_secs(3);
const SLOW: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Pod {
    pub id: String,
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub is_control_plane: bool,
    pub is_static: bool,
    /// Its sandbox runs, so its network was set up.
    pub is_up: bool,
    pub running_containers: Vec<String>,
}

/// One life of a static pod's container.
#[derive(Clone, Debug)]
pub struct Run {
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub container: String,
    pub started: Timestamp,
    /// With its exit code.
    pub ended: Option<(Timestamp, i32)>,
    pub log: PathBuf,
}

#[async_trait]
pub trait Runtime: Send + Sync {
    async fn status(&self, socket: &str) -> Result<proto::Runtime>;
    async fn pods(&self, socket: &str) -> Result<Vec<Pod>>;
    async fn remove_pod(&self, socket: &str, pod: &Pod) -> Result<()>;
    /// What the containerd at `binary` says against that configuration, if anything. It is never started.
    async fn objection(&self, binary: &Path, config: &Path) -> Result<Option<String>>;

    /// How long a control plane's containers must run unchanged to count as back, for want of evidence. A new minor's kubelet replaces them
    /// all some seconds after it starts, and a leader that ends with them may have no successor for 24 s.
    fn settling_time(&self) -> Duration {
        Duration::from_secs(30)
    }

    /// Pulls the image unless the runtime has it, so that a node with no registry can have it loaded by hand.
    async fn ensure_image(&self, _socket: &str, _image: &str) -> Result<()> {
        unsupported("pull images")
    }

    /// For a runtime that is slow, as on a node whose processors are saturated.
    async fn status_within(&self, socket: &str, _limit: Duration) -> Result<proto::Runtime> {
        self.status(socket).await
    }

    /// Those that the runtime still knows of, oldest first.
    async fn static_runs(&self, _socket: &str) -> Result<Vec<Run>> {
        unsupported("list the runs of static pods")
    }

    /// The kubelet must be stopped. Fails as not found if the image lacks the program.
    async fn run_task(&self, _socket: &str, _task: &Task) -> Result<()> {
        unsupported("run a container")
    }

    async fn check_ready(&self, socket: &str) -> Result<()> {
        let status = self.status(socket).await?;
        if status.ready {
            return Ok(());
        }
        let detail = format!("{} is not ready: {}", status.name, status.messages.join("; "));
        Err(Problem::blocked(detail, "read `nodeagent logs containerd` for this node"))
    }
}

pub struct Cri;

async fn connect(socket: &str) -> Result<Channel> {
    #[cfg(windows)]
    if let Some(pipe) = socket.strip_prefix("npipe://") {
        let pipe = pipe.replace('/', r"\");
        let dial = tower::service_fn(move |_| crate::windows::pipe::connect(pipe.clone()));
        return Endpoint::from_static("http://localhost").connect_with_connector(dial).await.context("connecting");
    }
    Endpoint::from_shared(socket.to_owned()).context("its address")?.connect().await.context("connecting")
}

async fn call<Reply: Message + Default + 'static>(
    socket: &str,
    method: &'static str,
    request: impl Message + 'static,
    limit: Duration,
) -> Result<Reply> {
    let exchange = async {
        let channel = connect(socket).await?;
        grpc::call(channel, method, request).await
    };
    let late = || Err(Problem::new(Code::Timeout, format!("no answer within {} s", limit.as_secs())));
    tokio::time::timeout(limit, exchange).await.unwrap_or_else(|_| late()).map_err(|problem| {
        let remedy = if problem.detail.contains("unknown service") {
            "its CRI plugin is disabled or failed to load: `nodeagent doctor` says which"
        } else {
            "check it with `nodeagent service status containerd` and `nodeagent logs containerd`"
        };
        problem.during(format!("the container runtime at {socket}")).remedy(remedy)
    })
}

async fn container_status(socket: &str, id: &str) -> Result<ContainerStatus> {
    let asked = call(socket, "/runtime.v1.RuntimeService/ContainerStatus", Id { id: id.into() }, SLOW);
    asked.await.map(|answer: ContainerStatusResponse| answer.status.unwrap_or_default())
}

/// What containerd's default runtime really uses; a key that is absent or misplaced in its file means cgroupfs.
fn cgroup_driver(config: &Value) -> Option<String> {
    let runtime = &config["containerd"]["runtimes"][config["containerd"]["defaultRuntimeName"].as_str()?];
    let driver = if runtime["options"]["SystemdCgroup"] == true { "systemd" } else { "cgroupfs" };
    runtime["runtimeType"].as_str()?.contains("runc").then(|| driver.into())
}

fn cni_plugin_dirs(config: &Value) -> Vec<String> {
    let dirs = config["cni"]["binDirs"].as_array().into_iter().flatten().chain([&config["cni"]["binDir"]]);
    dirs.filter_map(Value::as_str).filter(|dir| !dir.is_empty()).map(Into::into).collect()
}

async fn sandbox_image(socket: &str, config: &Value) -> Option<String> {
    if let Some(image) = config["sandboxImage"].as_str().filter(|image| !image.is_empty()) {
        return Some(image.to_owned());
    }
    // containerd 2 no longer reports it. Its file may name it; if not, it is the default, which it pins.
    if let Some(image) = containerd::sandbox_image(&crate::Paths::system()).filter(|_| socket.contains("containerd")) {
        return Some(image);
    }
    let images: Images = call(socket, "/runtime.v1.ImageService/ListImages", Empty {}, QUICK).await.ok()?;
    newest_pause(images.items.into_iter().flat_map(|image| image.tags.into_iter().map(move |tag| (image.pinned, tag))))
}

/// Earlier versions of containerd leave their pins behind.
fn newest_pause(tags: impl Iterator<Item = (bool, String)>) -> Option<String> {
    let numbers = |tag: &str| {
        tag.rsplit(':').next().unwrap_or(tag).split('.').map(|part| part.parse().ok()).collect::<Vec<Option<u32>>>()
    };
    tags.filter(|(_, tag)| tag.contains("pause"))
        .max_by_key(|(is_pinned, tag)| (*is_pinned, numbers(tag)))
        .map(|(_, tag)| tag)
}

#[async_trait]
impl Runtime for Cri {
    async fn status(&self, socket: &str) -> Result<proto::Runtime> {
        self.status_within(socket, QUICK).await
    }

    async fn static_runs(&self, socket: &str) -> Result<Vec<Run>> {
        let listing = call::<Containers>(socket, "/runtime.v1.RuntimeService/ListContainers", Empty {}, SLOW);
        let (pods, containers) = tokio::try_join!(self.pods(socket), listing)?;
        let time = |nanos: i64| Timestamp::from_nanosecond(nanos.into()).ok().filter(|_| nanos > 0);
        let pods = &pods;
        let look = |container: messages::Container| async move {
            let pod = pods.iter().find(|pod| pod.is_static && pod.id == container.sandbox_id)?;
            // The kubelet may have removed it since.
            let status = container_status(socket, &container.id).await.ok()?;
            Some(Run {
                pod: pod.name.clone(),
                container: status.metadata?.name,
                started: time(status.started).or(time(status.finished))?,
                ended: time(status.finished).map(|at| (at, status.exit_code)),
                log: status.log_path.into(),
            })
        };
        let mut runs: Vec<_> =
            futures::future::join_all(containers.items.into_iter().map(look)).await.into_iter().flatten().collect();
        runs.sort_by_key(|run| run.started);
        Ok(runs)
    }

    async fn run_task(&self, socket: &str, task: &Task) -> Result<()> {
        let clear = || async {
            for pod in self.pods(socket).await? {
                if pod.name == task::POD {
                    self.remove_pod(socket, &pod).await?;
                }
            }
            Ok::<_, Problem>(())
        };
        clear().await?;
        let outcome = task.run(socket).await;
        let cleared = clear().await;
        outcome.and(cleared)
    }

    async fn status_within(&self, socket: &str, limit: Duration) -> Result<proto::Runtime> {
        let (version, status): (VersionResponse, StatusResponse) = tokio::try_join!(
            call(socket, "/runtime.v1.RuntimeService/Version", Empty {}, limit),
            call(socket, "/runtime.v1.RuntimeService/Status", StatusRequest { verbose: true }, limit),
        )?;
        let conditions = status.status.iter().flat_map(|status| &status.conditions);
        let conditions: Vec<_> =
            conditions.filter(|found| ["RuntimeReady", "NetworkReady"].contains(&&*found.kind)).collect();
        let holds = |kind: &str| conditions.iter().any(|condition| condition.kind == kind && condition.status);
        let config: Value =
            status.info.get("config").and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        Ok(proto::Runtime {
            name: version.runtime_name,
            version: version.runtime_version,
            socket: socket.to_owned(),
            ready: holds("RuntimeReady"),
            network_ready: holds("NetworkReady"),
            messages: conditions.iter().filter(|found| !found.status).map(|found| found.message.clone()).collect(),
            sandbox_image: sandbox_image(socket, &config).await,
            cgroup_driver: cgroup_driver(&config),
            cni_plugin_dirs: cni_plugin_dirs(&config),
            cni_config_dir: config["cni"]["confDir"].as_str().map(Into::into),
        })
    }

    async fn pods(&self, socket: &str) -> Result<Vec<Pod>> {
        let (sandboxes, containers): (Sandboxes, Containers) = tokio::try_join!(
            call(socket, "/runtime.v1.RuntimeService/ListPodSandbox", Empty {}, QUICK * 3),
            call(socket, "/runtime.v1.RuntimeService/ListContainers", Empty {}, QUICK * 3),
        )?;
        let pod = |sandbox: messages::Sandbox| {
            let label = |key: &str| sandbox.labels.get(key).map_or("", String::as_str);
            let running = containers
                .items
                .iter()
                .filter(|found| found.sandbox_id == sandbox.id && found.state == CONTAINER_RUNNING);
            Pod {
                name: format!("{}/{}", label("io.kubernetes.pod.namespace"), label("io.kubernetes.pod.name")),
                is_static: sandbox.annotations.get("kubernetes.io/config.source").is_some_and(|from| from == "file"),
                is_up: sandbox.state == SANDBOX_READY,
                is_control_plane: label("tier") == "control-plane"
                    && label("io.kubernetes.pod.namespace") == "kube-system"
                    && !label("component").is_empty(),
                running_containers: running.map(|container| container.id.clone()).collect(),
                id: sandbox.id.clone(),
            }
        };
        Ok(sandboxes.items.into_iter().map(pod).collect())
    }

    async fn objection(&self, binary: &Path, config: &Path) -> Result<Option<String>> {
        if !config.exists() {
            return Ok(None);
        }
        let dumped = Command::new(binary, ["--config"]).arg(config).args(["config", "dump"]).output().await?;
        let fatal = || last_words(&dumped.stderr).lines().last().unwrap_or("it exits with no word").to_owned();
        Ok(if dumped.success { obstacles::obstacle(&crate::Paths::system(), &dumped.stdout) } else { Some(fatal()) })
    }

    async fn ensure_image(&self, socket: &str, image: &str) -> Result<()> {
        let request = ImageRequest { image: Some(Id { id: image.into() }) };
        let known: Images = call(socket, "/runtime.v1.ImageService/ImageStatus", request.clone(), SLOW).await?;
        if known.items.is_empty() {
            let pulled = call::<Empty>(socket, "/runtime.v1.ImageService/PullImage", request, SLOW * 10).await;
            pulled.map_err(|problem| {
                problem.during(format!("pulling {image}")).remedy("let the node reach that registry, or load the image")
            })?;
        }
        Ok(())
    }

    async fn remove_pod(&self, socket: &str, pod: &Pod) -> Result<()> {
        // Stopping a sandbox kills its containers outright, so they get a moment to end cleanly first.
        let stops = pod.running_containers.iter().map(|id| {
            let request = messages::StopContainerRequest { id: id.clone(), grace_seconds: 2 };
            call::<Empty>(socket, "/runtime.v1.RuntimeService/StopContainer", request, SLOW)
        });
        futures::future::join_all(stops).await;
        for method in ["/runtime.v1.RuntimeService/StopPodSandbox", "/runtime.v1.RuntimeService/RemovePodSandbox"] {
            let removed = call::<Empty>(socket, method, Id { id: pod.id.clone() }, SLOW).await;
            removed.map_err(|problem| problem.during(format!("removing pod {}", pod.name)))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pause_images_are_ordered_by_number() {
        let tags = [(true, "r/pause:3.8"), (true, "r/pause:3.10"), (false, "r/pause:3.11"), (true, "r/etcd:9")];
        assert_eq!(newest_pause(tags.into_iter().map(|(pin, tag)| (pin, tag.into()))).unwrap(), "r/pause:3.10");
    }
}
