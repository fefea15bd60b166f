//! Steps on a control plane's static pods.

use std::{collections::BTreeSet, time::Duration};

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Host, Paths,
    add_ons::{self, AddOn},
    control_plane::{COMPONENTS, StaticPod, etcd_copies, manifest, mark_etcd_copies, prune_etcd_copies},
    etcd::data::DataDir,
    files, kubelet, owned,
};
use nodeagent_proto::{Effect, Problem, Result, Version};
use serde::{Deserialize, Serialize};

use super::{
    DONE, MINUTE, Machine,
    next_start::OVERRULE,
    patiently,
    reset::REMOVAL_LIMIT,
    service::{stop_kubelet, wait_for_runtime},
    settings::{finish_config, mend_socket_annotation, open_merge},
    through_outage,
};

#[derive(Serialize, Deserialize)]
pub struct PullImages {
    pub version: Version,
}

impl Action for PullImages {
    type Context = Machine;
    const NAME: &'static str = "pull-images";

    fn summary(&self) -> String {
        format!("Pull the images of the {} control plane", self.version)
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 45
    }

    async fn run(&self, Machine { host, state, .. }: &Machine, notes: &Notes) -> StepResult {
        let (file, socket) = (state.work().join("cluster.yaml"), kubelet::cri_socket(&host.paths));
        let mut config = through_outage(notes, || host.apiserver.cluster_config()).await?;
        config["kubernetesVersion"] = format!("v{}", self.version).into();
        files::write(&file, config.to_string(), 0o600)?;
        wait_for_runtime(host, &socket, notes).await?;
        for image in host.kubeadm.images(&file).await? {
            notes.say(&image);
            host.runtime.ensure_image(&socket, &image).await?;
        }
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct CheckUpgrade {
    pub version: Version,
    pub ignored: Vec<String>,
}

impl Action for CheckUpgrade {
    type Context = Machine;
    const NAME: &'static str = "check-upgrade";

    fn summary(&self) -> String {
        "Run the new kubeadm's checks of the cluster".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        through_outage(notes, || mend_socket_annotation(&machine.host, Some(self.version), notes)).await?;
        let check = || through_outage(notes, || machine.host.kubeadm.check_upgrade(self.version, &self.ignored));
        let mut checked = check().await;
        // kubeadm gives a Job 15 s, in which some node must first pull the new pause image.
        for _ in 0..2 {
            if checked.as_ref().is_err_and(|problem| problem.detail.contains("[ERROR CreateJob]")) {
                notes.say("kubeadm's trial Job has not ended in time, so it is tried again");
                checked = check().await;
            }
        }
        checked.map_err(|problem| problem.remedy(OVERRULE))?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct UpgradeControlPlane {
    pub version: Version,
    /// Whether the cluster's own record of its version is still the old one.
    pub is_first: bool,
    pub local_settings: bool,
    pub ignored: Vec<String>,
}

impl UpgradeControlPlane {
    async fn upgrade(&self, machine: &Machine, before: Paths, notes: &Notes) -> Result<()> {
        let host = &machine.host;
        let merge = open_merge(host, &before, Some(&host.apiserver.kubelet_config().await?), self.local_settings)?;
        let patches = machine.write_patches(&merge.patch())?;
        // The kubelet's own settings are in ours, whatever patched them.
        let own = files::list(&host.paths.kubeadm_patches())?.into_iter();
        for patch in own.filter(|patch| patch.is_file() && !files::name_of(patch).starts_with("kubeletconfiguration")) {
            files::write(&patches.join(files::name_of(&patch)), files::read(&patch)?.unwrap_or_default(), 0o600)?;
        }
        let chosen = if add_ons::can_be_skipped(self.version) { add_ons::chosen(host).await? } else { Vec::new() };
        let skipped: Vec<_> = chosen.iter().map(|(add_on, _)| *add_on).collect();
        host.kubeadm
            .upgrade_control_plane(self.is_first.then_some(self.version), &patches, &self.ignored, &skipped)
            .await?;
        finish_config(&host.paths, self.version, &merge)?;
        if skipped.contains(&AddOn::KubeProxy) {
            let node = kubelet::membership(&host.paths)?.map(|member| member.node_name).unwrap_or_default();
            if let Some(image) =
                through_outage(notes, || add_ons::upgrade_kube_proxy(host, &node, self.version)).await?
            {
                notes.say(format!("kube-proxy keeps its edits, and gets {image}"));
            }
        }
        Ok(())
    }
}

impl Action for UpgradeControlPlane {
    type Context = Machine;
    const NAME: &'static str = "upgrade-control-plane";

    fn summary(&self) -> String {
        if self.is_first {
            format!("Run kubeadm upgrade apply v{}", self.version)
        } else {
            "Run kubeadm upgrade node".into()
        }
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 60
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let host = &machine.host;
        let attempt = || async {
            // After a boot or an outage, kubeadm's checks would fail on a control plane that is only starting.
            if let Err(problem) = patiently(MINUTE * 5, notes, || check_health(host)).await {
                return Ok(Err(problem));
            }
            match machine.recording(|before| self.upgrade(machine, before, notes)).await {
                // A new component that never answered looks like an outage, but would only fail again.
                Err(problem) if was_put_back(&problem) => Ok(Err(problem)),
                outcome => outcome.map(Ok),
            }
        };
        let earlier_copies = etcd_copies(&host.paths)?;
        let outcome = through_outage(notes, attempt).await;
        mark_etcd_copies(&host.paths, &earlier_copies).unwrap_or_else(|problem| notes.say(problem.detail));
        outcome??;
        prune_etcd_copies(&host.paths).unwrap_or_else(|problem| notes.say(problem.detail));
        DONE
    }
}

fn was_put_back(problem: &Problem) -> bool {
    ["recover everything into the earlier state", "rolled the state back"].iter().any(|it| problem.detail.contains(it))
}

/// Removes these of the control plane's pods. A kubelet that runs starts them afresh, with no back-off.
pub async fn remove_components(host: &Host, socket: &str, components: &[&str], notes: &Notes) -> Result<()> {
    let is_named =
        |name: &str| components.iter().any(|component| name.starts_with(&format!("kube-system/{component}-")));
    let mut doomed = host.runtime.pods(socket).await?;
    doomed.retain(|pod| pod.is_control_plane && is_named(&pod.name));
    let remove = || async {
        // Not their successors.
        let mut pods = host.runtime.pods(socket).await?;
        pods.retain(|pod| doomed.iter().any(|old| old.id == pod.id));
        futures::future::try_join_all(pods.iter().map(|pod| host.runtime.remove_pod(socket, pod))).await
    };
    patiently(REMOVAL_LIMIT, notes, remove).await.map(drop)
}

/// Returns the containers that it found healthy.
pub async fn check_health(host: &Host) -> Result<BTreeSet<String>> {
    let pods = host.runtime.pods(&kubelet::cri_socket(&host.paths)).await?;
    let mut containers = BTreeSet::new();
    for component in COMPONENTS.into_iter().filter(|component| manifest(&host.paths, component).exists()) {
        let name = format!("kube-system/{component}-");
        let named = || pods.iter().filter(|pod| pod.name.starts_with(&name));
        if named().all(|pod| pod.running_containers.is_empty()) {
            return Err(Problem::failed(format!("{component} is not running")));
        }
        // By name alone, a job such as etcd-backup would count too.
        containers.extend(named().filter(|pod| pod.is_control_plane).flat_map(|pod| pod.running_containers.clone()));
        if component == "etcd" && !host.etcd.members().await?.iter().any(|member| member.is_own && member.is_healthy) {
            return Err(Problem::failed("this node's etcd member is not healthy"));
        }
    }
    if let Some(address) = StaticPod::read(&host.paths, "kube-apiserver")?.and_then(|pod| pod.address()) {
        host.apiserver.check_ready(address).await?;
    }
    Ok(containers)
}

#[derive(Serialize, Deserialize)]
pub struct Dismantle {
    pub cri_socket: String,
}

impl Action for Dismantle {
    type Context = Machine;
    const NAME: &'static str = "dismantle";

    fn summary(&self) -> String {
        "Stop the control plane's pods, and delete their manifests and etcd's data".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let (paths, socket) = (&host.paths, &self.cri_socket);
        let etcd = StaticPod::read(paths, "etcd")?;
        if etcd.is_some() && host.etcd.members().await?.iter().any(|member| member.is_own) {
            return Err(Problem::blocked("this node is still a member of etcd", "run the reset again").into());
        }
        wait_for_runtime(host, socket, notes).await?;
        stop_kubelet(host).await?;
        // etcd's goes last: until then, another attempt still knows this for a control plane.
        COMPONENTS[..3].iter().try_for_each(|component| files::remove(&manifest(paths, component)))?;
        files::sync(&paths.manifests())?;
        remove_components(host, socket, &COMPONENTS, notes).await?;
        DataDir::of(paths).iter().try_for_each(DataDir::erase)?;
        [paths.restore_progress(), manifest(paths, "etcd"), paths.etcd_peers()]
            .iter()
            .try_for_each(|file| files::remove(file))?;
        owned::sync(paths)?;
        DONE
    }
}
