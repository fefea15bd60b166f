//! Applying settings, and taking them back.

use std::{collections::BTreeSet, path::PathBuf, sync::Mutex, time::Duration};

use jiff::Timestamp;
use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Host,
    control_plane::StaticPod,
    files, kubeadm, kubelet, last_lines_of_pod,
    settings::{Draft, Transition},
};
use nodeagent_proto::{Code, Difference, Effect, Problem, Result, ServiceAction, Unit, Wanted};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    DONE, MINUTE, Machine,
    certificates::check_serves,
    control_plane::check_health,
    patiently,
    service::{start_kubelet, start_runtime},
};
use crate::lock;

/// An apiserver may exit once or twice for an etcd that restarts with it.
const FATAL_EXITS: usize = 3;

impl Machine {
    fn transition(&self, name: &str) -> Result<(PathBuf, Transition)> {
        let dir = self.state.settings_point(Some(name))?;
        let transition = Transition::read(&dir)?.ok_or_else(|| Problem::failed("the saved settings are gone"))?;
        Ok((dir, transition))
    }

    /// Signed aside, so that it is written and undone like any other file.
    async fn issue_certificate(&self, transition: &mut Transition) -> Result<()> {
        let (host, paths, dir) = (&self.host, &self.host.paths, self.state.work().join("pki"));
        files::remove(&dir).and_then(|()| files::make_dir(&dir, 0o700))?;
        for name in ["ca.crt", "ca.key"] {
            files::write(&dir.join(name), files::read(&paths.pki().join(name))?.unwrap_or_default(), 0o600)?;
        }
        let cluster = host.apiserver.cluster_config().await?;
        let more = json!({"certificatesDir": dir, "apiServer": {"certSANs": transition.names}, "networking": cluster["networking"]});
        let config = kubeadm::offline_configuration(paths, host.kubeadm.version().await?, &cluster, &more)?;
        files::write(&dir.join("config.yaml"), config, 0o600)?;
        host.kubeadm.issue_for_apiserver(&dir.join("config.yaml")).await?;
        for name in ["apiserver.key", "apiserver.crt"] {
            let issued = files::read_text(&dir.join(name))?
                .ok_or_else(|| Problem::failed(format!("kubeadm has made no {name}")))?;
            transition.add_file(paths, &paths.pki().join(name), issued)?;
        }
        files::remove(&dir)
    }
}

async fn restart(host: &Host, units: &[Unit], notes: &Notes) -> Result<()> {
    if units.contains(&Unit::Containerd) {
        start_runtime(host, ServiceAction::Restart, notes).await?;
    }
    if units.contains(&Unit::Kubelet) { start_kubelet(host, ServiceAction::Restart, notes).await } else { Ok(()) }
}

#[derive(Serialize, Deserialize)]
pub struct SaveSettings {
    pub wanted: Wanted,
    pub restore_point: String,
    /// As they were planned.
    pub differences: Vec<Difference>,
}

impl Action for SaveSettings {
    type Context = Machine;
    const NAME: &'static str = "save-settings";

    fn summary(&self) -> String {
        "Save what the settings replace".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 5
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        let Draft { drift, mut transition, .. } = Draft::make(&machine.host, &self.wanted).await?;
        if drift.differences != self.differences || !drift.blockers.is_empty() {
            let problem = Problem::new(Code::PlanChanged, "the node's or the cluster's settings have just changed");
            return Err(problem.remedy("run the same command again").into());
        }
        if !transition.names.is_empty() {
            machine.issue_certificate(&mut transition).await?;
        }
        let dir = machine.state.settings_point(Some(&self.restore_point))?;
        transition.store(&dir).and_then(|()| files::remove_siblings(&dir))?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct WriteSettings {
    pub restore_point: String,
    pub restarts: Vec<Unit>,
}

impl Action for WriteSettings {
    type Context = Machine;
    const NAME: &'static str = "write-settings";

    fn summary(&self) -> String {
        self.restarts.iter().fold("Apply the settings".into(), |text, unit| format!("{text}, restart {unit}"))
    }

    fn effect(&self) -> Effect {
        if self.restarts.is_empty() { Effect::Changes } else { Effect::Disrupts }
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (dir, mut transition) = machine.transition(&self.restore_point)?;
        transition.carry_out(&machine.host, &dir).await?;
        restart(&machine.host, &self.restarts, notes).await?;
        DONE
    }
}

/// The kubelet's probes have no credentials, so one that answers us may still be killed by it every few minutes.
async fn check_is_ready(host: &Host, component: &str, since: Timestamp) -> Result<()> {
    let node = kubelet::membership(&host.paths)?.map(|member| member.node_name).unwrap_or_default();
    let pod = host.apiserver.read_as_admin(&format!("api/v1/namespaces/kube-system/pods/{component}-{node}")).await?;
    let container = &pod["status"]["containerStatuses"][0];
    let started = container["state"]["running"]["startedAt"].as_str().and_then(|at| at.parse::<Timestamp>().ok());
    let is_ready = container["ready"] == true && started.is_some_and(|at| at.as_second() >= since.as_second());
    is_ready.then_some(()).ok_or_else(|| Problem::failed(format!("{component} does not pass the kubelet's probes")))
}

#[derive(Serialize, Deserialize)]
pub struct AwaitComponents {
    pub restore_point: String,
}

impl Action for AwaitComponents {
    type Context = Machine;
    const NAME: &'static str = "await-components";

    fn summary(&self) -> String {
        "Wait until the control plane runs with them".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, (_, transition)) = (&machine.host, machine.transition(&self.restore_point)?);
        let (began, exits) = (transition.began.unwrap_or_default(), Mutex::new(BTreeSet::new()));
        // The inner result ends the wait.
        let look = || async {
            let mut runs = host.runtime.static_runs(&kubelet::cri_socket(&host.paths)).await?;
            runs.retain(|run| run.pod.starts_with("kube-system/") && transition.components.contains(&run.container));
            for run in runs.iter().filter(|run| run.started >= began && run.ended.is_some_and(|(_, code)| code != 0)) {
                let mut exits = lock(&exits);
                exits.insert((run.container.clone(), run.started));
                if exits.iter().filter(|(container, _)| *container == run.container).count() >= FATAL_EXITS {
                    let said = last_lines_of_pod(&run.log).pop().unwrap_or_default();
                    return Ok(Err(Problem::failed(format!(
                        "{} keeps exiting: {}",
                        run.container,
                        crate::scrub(&said)
                    ))));
                }
            }
            if let Some(old) = runs.iter().find(|run| run.started < began && run.ended.is_none()) {
                return Err(Problem::failed(format!("the earlier {} still runs", old.container)));
            }
            check_health(host).await?;
            for component in &transition.components {
                check_is_ready(host, component, began).await?;
            }
            let apiserver = StaticPod::read(&host.paths, "kube-apiserver")?.filter(|_| !transition.names.is_empty());
            if let Some((address, file)) = apiserver.and_then(|pod| pod.address().zip(pod.file("tls-cert-file"))) {
                check_serves(host, address, &file).await?;
            }
            // One that dies on its flags does run for a moment.
            let is_young = |run: &&nodeagent_host::runtime::Run| {
                run.ended.is_none() && Timestamp::now().duration_since(run.started).as_secs() < 5
            };
            runs.iter()
                .find(is_young)
                .map_or(Ok(Ok(())), |run| Err(Problem::failed(format!("{} has only just started", run.container))))
        };
        patiently(MINUTE * 4, notes, look).await??;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct RestoreSettings {
    pub restore_point: String,
}

impl Action for RestoreSettings {
    type Context = Machine;
    const NAME: &'static str = "restore-settings";

    fn summary(&self) -> String {
        "Put back the earlier settings".into()
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        MINUTE * 20
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, (dir, mut transition)) = (&machine.host, machine.transition(&self.restore_point)?);
        if transition.undone.is_none() {
            let undone = transition.undo(host).await?;
            if transition.began.is_some() {
                restart(host, &transition.restarts, notes).await?;
            }
            if !transition.components.is_empty() {
                patiently(MINUTE * 10, notes, || check_health(host)).await?;
            }
            transition.undone = Some(undone);
            transition.store(&dir)?;
        }
        Ok(json!(transition.undone))
    }
}
