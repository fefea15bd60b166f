//! Joining a cluster as a control plane.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_host::{
    control_plane::manifest,
    files,
    kubeadm::JoinConfiguration,
    kubelet,
    owned::{self, Part},
    shared_files,
};
use nodeagent_proto::{Discovery, Effect, ServiceAction, Unit};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    DONE, MINUTE, Machine,
    control_plane::Dismantle,
    etcd::LeaveEtcd,
    next_start::OVERRULE,
    patiently,
    reset::wipe,
    service::{crash_of, set_kubelet_enabled, start_kubelet, stop_kubelet, wait_for_runtime},
    settings::open_merge,
};

impl Machine {
    /// Lists the files that this operation has put on the machine.
    fn placed(&self) -> PathBuf {
        self.state.work().join("placed.json")
    }

    /// Takes back all of a join, however far it got. Data stays while etcd still counts on this member.
    async fn take_back_join(&self, cri_socket: &str, notes: &Notes) -> Result<(), Stop> {
        let (host, paths) = (&self.host, &self.host.paths);
        let Some(placed) = files::read_json::<Vec<PathBuf>>(&self.placed())? else { return Ok(()) };
        if manifest(paths, "etcd").exists() {
            LeaveEtcd {}.run(self, notes).await?;
        }
        if kubelet::is_control_plane(paths) {
            Dismantle { cri_socket: cri_socket.into() }.run(self, notes).await?;
        }
        let parts =
            [Part::Credentials, Part::Checkpoints, Part::Settings, Part::ControlPlaneKeys, Part::ControlPlanePods];
        wipe(host, cri_socket, &parts, notes).await?;
        Ok(placed.iter().try_for_each(|file| files::remove(file))?)
    }
}

impl JoinControlPlane {
    async fn attempt(&self, machine: &Machine, receipt: &std::path::Path, notes: &Notes) -> Result<(), Stop> {
        let (host, token) = (&machine.host, machine.token()?);
        let Self { discovery, node_name, cri_socket, address, ignored, external_cloud } = self;
        machine.take_back_join(cri_socket, notes).await?;
        patiently(MINUTE * 2, notes, || host.apiserver.prove(discovery, &token, node_name)).await?;
        wait_for_runtime(host, cri_socket, notes).await?;
        stop_kubelet(host).await?;
        // Once its member votes, etcd may need it back after a power cut.
        set_kubelet_enabled(host, true).await?;
        let lacking = shared_files::lacking(&host.paths, &machine.secret_files()?)?;
        files::write(&machine.placed(), json!(Vec::from_iter(lacking.keys())).to_string(), 0o600)?;
        lacking.iter().try_for_each(|(file, content)| files::write(file, content, 0o600))?;
        // The kubelet gets its key long before kubeadm ends, and a restarted agent must know that key for ours.
        files::write(&machine.state.control_plane_join_note(), "", 0o600)?;

        let cloud = external_cloud.then(|| kubelet::Flag { name: "cloud-provider".into(), value: "external".into() });
        let own_patches = Some(host.paths.kubeadm_patches()).filter(|dir| dir.is_dir());
        let patches = &own_patches.map_or_else(|| machine.write_patches(&json!({})), Ok)?;
        let config = JoinConfiguration {
            discovery,
            token: &token,
            node_name,
            cri_socket,
            kubelet_flags: cloud.as_slice(),
            patches,
        };
        let file = machine.state.work().join("join.yaml");
        files::write(
            &file,
            config.render_for_control_plane(host.kubeadm.version().await?, *address).to_string(),
            0o600,
        )?;
        let joined = tokio::select! {
            joined = host.kubeadm.join_control_plane(&file, receipt, ignored) => joined,
            crash = crash_of(host, Unit::Kubelet) => host.services.stop_jobs().await.and(Err(crash)),
        };
        owned::sync(&host.paths)?;
        Ok(joined.map_err(|it| if it.detail.contains("[ERROR ") { it.remedy(OVERRULE) } else { it })?)
    }
}

#[derive(Serialize, Deserialize)]
pub struct JoinControlPlane {
    pub discovery: Discovery,
    pub node_name: String,
    pub cri_socket: String,
    /// What its apiserver and etcd advertise, if not the address of the default route.
    pub address: Option<IpAddr>,
    pub ignored: Vec<String>,
    pub external_cloud: bool,
}

impl Action for JoinControlPlane {
    type Context = Machine;
    const NAME: &'static str = "join-control-plane";

    fn summary(&self) -> String {
        format!(
            "Join {} as the control plane {}, with an etcd member that is a learner first",
            self.discovery.endpoint, self.node_name
        )
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 40
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, receipt) = (&machine.host, machine.state.work().join("joined-control-plane"));
        if !receipt.exists() {
            self.attempt(machine, &receipt, notes).await?;
        }
        owned::sync(&host.paths)?;
        open_merge(host, &host.paths, host.apiserver.kubelet_config().await.ok().as_ref(), false)?
            .record_applied(&host.paths)?;
        start_kubelet(host, ServiceAction::Start, notes).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct AbandonControlPlane {
    pub cri_socket: String,
}

impl Action for AbandonControlPlane {
    type Context = Machine;
    const NAME: &'static str = "abandon-control-plane";

    fn summary(&self) -> String {
        "Leave etcd again, and clear away the failed join and the cluster's keys".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 20
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        machine.take_back_join(&self.cri_socket, notes).await?;
        DONE
    }
}
