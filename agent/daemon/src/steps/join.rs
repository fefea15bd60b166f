//! Joining a cluster.

use std::{path::PathBuf, time::Duration};

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Paths, files,
    kubeadm::JoinConfiguration,
    kubelet,
    owned::{self, Part},
    route,
};
use nodeagent_proto::{Discovery, Effect, Problem, Result, Route, ServiceAction, Unit};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    DONE, MINUTE, Machine,
    next_start::OVERRULE,
    patiently,
    reset::{OF_A_JOIN, join_leftovers, wipe},
    service::{crash_of, set_kubelet_enabled, start_kubelet, stop_kubelet, wait_for_runtime},
    settings::open_merge,
    through_outage,
};
use crate::recovery;

#[derive(Serialize, Deserialize)]
pub struct ProveToken {
    pub discovery: Discovery,
    pub node_name: String,
}

impl Action for ProveToken {
    type Context = Machine;
    const NAME: &'static str = "prove-token";

    fn summary(&self) -> String {
        format!("Prove from the node that {} accepts the token", self.discovery.endpoint)
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 3
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let token = machine.token()?;
        // A new token is signed a moment after it is made.
        let prove =
            || patiently(MINUTE / 6, notes, || machine.host.apiserver.prove(&self.discovery, &token, &self.node_name));
        through_outage(notes, prove).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct CheckJoin {
    pub discovery: Discovery,
    pub node_name: String,
    pub cri_socket: String,
    #[serde(default)]
    pub ignored: Vec<String>,
}

impl Action for CheckJoin {
    type Context = Machine;
    const NAME: &'static str = "check-join";

    fn summary(&self) -> String {
        "Run the new kubeadm's checks for a join".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let Self { discovery, node_name, cri_socket, ignored } = self;
        let (token, patches) = (&machine.token()?, &machine.write_patches(&json!({}))?);
        let file = machine
            .write_join_file(&JoinConfiguration {
                discovery,
                token,
                node_name,
                cri_socket,
                kubelet_flags: &[],
                patches,
            })
            .await?;
        wait_for_runtime(&machine.host, cri_socket, notes).await?;
        let verdict = through_outage(notes, || machine.host.kubeadm.check_join(&file, ignored)).await;
        verdict.map_err(|problem| problem.remedy(OVERRULE))?;
        DONE
    }
}

impl Machine {
    async fn write_join_file(&self, config: &JoinConfiguration<'_>) -> Result<PathBuf> {
        let file = self.state.work().join("join.yaml");
        files::write(&file, config.render(self.host.kubeadm.version().await?).to_string(), 0o600).map(|()| file)
    }

    /// A node may reach its apiserver through a proxy of its own, and kubeadm writes the cluster's address instead.
    /// Says whether it changed anything.
    fn keep_server(&self, kept: &Paths) -> Result<bool> {
        let server = |paths| Ok::<_, Problem>(kubelet::membership(paths)?.map(|member| member.server));
        let file = self.host.paths.kubeconfig();
        match (server(kept).ok().flatten(), server(&self.host.paths)?, files::read_text(&file)?) {
            (Some(before), Some(now), Some(text)) if before != now => {
                files::rewrite(&file, text.replace(&now, &before)).map(|()| true)
            }
            _ => Ok(false),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Join {
    pub discovery: Discovery,
    pub node_name: String,
    pub cri_socket: String,
    /// Set for a rejoin, which has a restore point to take the node's flags and settings from.
    pub local_flags: bool,
    pub local_settings: bool,
    /// Make the kubelet start at boot; a rejoin leaves that as it was.
    pub enable: bool,
    #[serde(default)]
    pub external_cloud: bool,
    #[serde(default)]
    pub route: Option<Route>,
    #[serde(default)]
    pub ignored: Vec<String>,
}

impl Join {
    async fn attempt(&self, machine: &Machine, before: Option<&Paths>, notes: &Notes) -> Result<()> {
        let (host, token) = (&machine.host, machine.token()?);
        let admission = || host.apiserver.prove(&self.discovery, &token, &self.node_name);
        admission().await?;
        files::remove(&machine.state.join_receipt())?;
        // A join that was cut off or refused poisons the next one.
        if !join_leftovers(&host.paths).is_empty() {
            notes.say("clearing away an unfinished join");
            wipe(host, &self.cri_socket, &OF_A_JOIN, notes).await?;
        }
        stop_kubelet(host).await?;
        wait_for_runtime(host, &self.cri_socket, notes).await?;
        super::windows::mend_layout(host)?;
        let name_is_free = || async {
            let taken = Problem::blocked(
                format!("the cluster still has a Ready node named {}", self.node_name),
                "make sure that no other machine uses this name",
            )
            .finding(nodeagent_proto::id::NODE_NAME_TAKEN);
            if admission().await?.name_is_ready { Err(taken) } else { Ok(()) }
        };
        patiently(MINUTE * 2, notes, name_is_free).await?;

        let mut flags = before.map(kubelet::kubeadm_flags).transpose()?.unwrap_or_default();
        flags.retain(|flag| !kubelet::KUBEADM_FLAGS.contains(&&*flag.name));
        flags.extend(
            self.external_cloud.then(|| kubelet::Flag { name: "cloud-provider".into(), value: "external".into() }),
        );
        let merge = before.map(|before| open_merge(host, before, None, self.local_settings)).transpose()?;
        let config = JoinConfiguration {
            discovery: &self.discovery,
            token: &token,
            node_name: &self.node_name,
            cri_socket: &self.cri_socket,
            kubelet_flags: &flags,
            patches: &machine.write_patches(&merge.map_or(json!({}), |merge| merge.patch()))?,
        };
        let (file, receipt) = (machine.write_join_file(&config).await?, machine.state.join_receipt());
        files::write(&machine.state.join_note(), "", 0o600)?;
        tokio::select! {
            joined = host.kubeadm.join(&file, &receipt, &self.ignored) => joined,
            // kubeadm would wait minutes for a kubelet that is already dead, and then not say why.
            crash = crash_of(host, Unit::Kubelet) => host.services.stop_jobs().await.and(Err(crash)),
        }
    }

    /// Joins unless that is done. Says whether the kubelet must restart for what was changed afterwards.
    async fn finish(&self, machine: &Machine, before: Option<Paths>, notes: &Notes) -> Result<bool> {
        let (host, receipt) = (&machine.host, machine.state.join_receipt());
        if !(receipt.exists() && kubelet::membership(&host.paths).is_ok_and(|found| found.is_some())) {
            self.attempt(machine, before.as_ref(), notes).await?;
        }
        owned::sync(&host.paths)?;
        files::write(&receipt, recovery::identity(&host.paths), 0o600)?;
        // Only now, since it writes kubelet.conf, whose date has vouched for the key so far.
        self.route.iter().try_for_each(|route| route::take(&host.paths, route))?;
        let (cluster, local_settings) =
            (host.apiserver.kubelet_config().await.ok(), before.is_some() && self.local_settings);
        open_merge(host, before.as_ref().unwrap_or(&host.paths), cluster.as_ref(), local_settings)?
            .record_applied(&host.paths)?;
        let Some(before) = before else { return Ok(self.route.is_some()) };
        Ok(machine.keep_server(&before)? | kubelet::keep_variables(&before, &host.paths)?)
    }
}

impl Action for Join {
    type Context = Machine;
    const NAME: &'static str = "join";

    fn summary(&self) -> String {
        format!("Join {} as {}, and wait for a healthy kubelet", self.discovery.endpoint, self.node_name)
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 15
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let attempt = || async {
            match self.local_flags {
                true => machine.recording(|before| self.finish(machine, Some(before), notes)).await,
                false => self.finish(machine, None, notes).await,
            }
        };
        let (host, must_restart) = (&machine.host, through_outage(notes, attempt).await?);
        if self.enable {
            set_kubelet_enabled(host, true).await?;
        }
        start_kubelet(host, if must_restart { ServiceAction::Restart } else { ServiceAction::Start }, notes).await?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct AbandonJoin {
    pub cri_socket: String,
}

impl Action for AbandonJoin {
    type Context = Machine;
    const NAME: &'static str = "abandon-join";

    fn summary(&self) -> String {
        "Clear away the failed join, so that the next one can work".into()
    }

    fn effect(&self) -> Effect {
        Effect::Destroys
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        if !join_leftovers(&machine.host.paths).is_empty() {
            wipe(&machine.host, &self.cri_socket, &[&OF_A_JOIN[..], &[Part::Settings]].concat(), notes).await?;
        }
        DONE
    }
}
