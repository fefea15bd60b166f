//! Controlling a unit, and waiting until it is really healthy.

use std::time::Duration;

use futures::StreamExt;
use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{Host, distribution::Installed, kubelet};
use nodeagent_proto::{Effect, Problem, Result, Service, ServiceAction, Unit};
use serde::{Deserialize, Serialize};

use super::{DONE, MINUTE, Machine, POLL, patiently};

/// With `Restart=always`, a unit that keeps exiting never reaches "failed". On Windows its wrapper pauses.
pub fn has_crashed(service: &Service) -> bool {
    service.state.contains("auto-restart") || ["failed", "paused"].iter().any(|word| service.state.starts_with(word))
}

/// The last error in a unit's log. The kubelet writes a long one over several lines, between `<` and `>`.
pub fn fatal_words(lines: &[String]) -> String {
    let text = |line: &String| line.split_once("]: ").map_or(&**line, |(_, text)| text).trim().to_owned();
    let own: Vec<_> = lines.iter().filter(|line| !line.contains(" systemd[1]: ")).map(text).collect();
    let said = match own.iter().rposition(|line| line.contains("command failed")) {
        Some(at) if own[at].ends_with("err=<") => {
            own[at + 1..].iter().take_while(|line| *line != ">").cloned().collect::<Vec<_>>().join(" ")
        }
        Some(at) => own[at].split_once("err=").map_or(&*own[at], |(_, why)| why).to_owned(),
        None => own.last().cloned().or(lines.last().map(text)).unwrap_or_default(),
    };
    said.chars().take(400).collect()
}

/// Returns only if the unit exits, with the line that killed it.
pub async fn crash_of(host: &Host, unit: Unit) -> Problem {
    while !host.services.state(unit).await.is_ok_and(|service| has_crashed(&service)) {
        tokio::time::sleep(POLL * 5).await;
    }
    // The journal is written a moment after the exit.
    tokio::time::sleep(POLL * 4).await;
    let lines = match host.services.logs(unit, 30, false).await {
        Ok(lines) => lines.collect::<Vec<_>>().await,
        Err(_) => Vec::new(),
    };
    Problem::failed(format!("{unit} exits as soon as it starts: {}", fatal_words(&lines)))
        .remedy(format!("read `nodeagent logs {unit}` for this node"))
}

pub async fn wait_for_runtime(host: &Host, socket: &str, notes: &Notes) -> Result<()> {
    patiently(MINUTE / 2, notes, || host.runtime.check_ready(socket)).await
}

pub async fn wait_until_healthy(host: &Host, unit: Unit, notes: &Notes) -> Result<()> {
    let healthy = async {
        match unit {
            Unit::Kubelet => patiently(MINUTE, notes, || host.kubelet.check_health()).await,
            Unit::Containerd => wait_for_runtime(host, &containerd_socket(host), notes).await,
        }
    };
    tokio::select! {
        biased;
        crash = crash_of(host, unit) => Err(crash),
        outcome = healthy => outcome,
    }
}

fn containerd_socket(host: &Host) -> String {
    Some(kubelet::cri_socket(&host.paths))
        .filter(|socket| socket.contains("containerd"))
        .unwrap_or(kubelet::containerd_socket().into())
}

/// Just after a boot the kubelet may have exited for want of a runtime, so that comes first.
pub async fn start_kubelet(host: &Host, action: ServiceAction, notes: &Notes) -> Result<()> {
    // RKE2 and k3s start their runtime themselves, and count as starting until all is up.
    let is_bundled = Installed::find(&host.paths).is_some();
    if !is_bundled {
        wait_for_runtime(host, &kubelet::cri_socket(&host.paths), notes).await?;
    }
    // Starting a unit that is waiting to restart would wait along with it.
    let unit = host.services.state(Unit::Kubelet).await?;
    let action = if unit.running || (is_bundled && !has_crashed(&unit)) { action } else { ServiceAction::Restart };
    host.services.act(Unit::Kubelet, action).await?;
    wait_until_healthy(host, Unit::Kubelet, notes).await
}

pub async fn stop_kubelet(host: &Host) -> Result<()> {
    if host.services.state(Unit::Kubelet).await?.installed {
        host.services.act(Unit::Kubelet, ServiceAction::Stop).await
    } else {
        Ok(())
    }
}

/// The kubelet's package resets this on every install.
pub async fn set_kubelet_enabled(host: &Host, enabled: bool) -> Result<()> {
    if host.services.state(Unit::Kubelet).await?.enabled == enabled {
        return Ok(());
    }
    host.services.act(Unit::Kubelet, if enabled { ServiceAction::Enable } else { ServiceAction::Disable }).await
}

#[derive(Serialize, Deserialize)]
pub struct ControlService {
    pub action: ServiceAction,
    pub unit: Unit,
}

impl Action for ControlService {
    type Context = Machine;
    const NAME: &'static str = "service";

    fn summary(&self) -> String {
        let unit = self.unit;
        match self.action {
            ServiceAction::Start => format!("Start {unit} and wait until it is healthy"),
            ServiceAction::Restart => format!("Restart {unit} and wait until it is healthy"),
            ServiceAction::Stop => format!("Stop {unit}"),
            ServiceAction::Enable => format!("Make {unit} start at boot"),
            ServiceAction::Disable => format!("Keep {unit} from starting at boot"),
        }
    }

    fn effect(&self) -> Effect {
        if matches!(self.action, ServiceAction::Stop | ServiceAction::Restart) {
            Effect::Disrupts
        } else {
            Effect::Changes
        }
    }

    fn deadline(&self) -> Duration {
        MINUTE * 4
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let starts = matches!(self.action, ServiceAction::Start | ServiceAction::Restart);
        if starts && self.unit == Unit::Kubelet {
            start_kubelet(host, self.action, notes).await?;
            return DONE;
        }
        host.services.act(self.unit, self.action).await?;
        if starts {
            wait_until_healthy(host, self.unit, notes).await?;
        }
        DONE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fatal_error_is_found_whole() {
        let log = |lines: &[&str]| {
            let own = lines.iter().map(|line| format!("Jan 1 w1 kubelet[7]: {line}"));
            fatal_words(&own.chain(["Jan 1 w1 systemd[1]: kubelet.service: Failed".into()]).collect::<Vec<_>>())
        };
        assert_eq!(log(&[r#"E1 run.go:72] "command failed" err="no swap""#, "Usage:"]), r#""no swap""#);
        assert_eq!(log(&[r#"E1 run.go:72] "command failed" err=<"#, "   bad", "   label", " >", "x"]), "bad label");
        assert_eq!(log(&["starting", "panic"]), "panic");
        assert_eq!(log(&[]), "kubelet.service: Failed");
    }
}
