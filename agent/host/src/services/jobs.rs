//! Programs that change the machine run as transient units: they outlive the agent and see the host's real mounts.

use std::{path::Path, time::Duration};

use nodeagent_proto::{Code, Context, Problem, Result};
use zbus::Variant;

use super::systemd::Bus;
use crate::{
    Say,
    command::{Command, ENVIRONMENT, last_words},
    files,
};

const PREFIX: &str = "nodeagent-job-";
/// In memory, so that a full disk does not hide why a job failed.
pub const JOB_LOGS: &str = "/run/nodeagent-jobs";

fn exec_property(command: &Command) -> Result<Variant<'static>> {
    let program = command.locate()?.to_string_lossy().into_owned();
    // systemd expands variables in arguments.
    let arguments = command.arguments.iter().map(|argument| argument.to_string_lossy().replace('$', "$$"));
    Ok(vec![(program.clone(), [program].into_iter().chain(arguments).collect::<Vec<_>>(), false)].into())
}

/// Runs `command` to its end. On success it creates `receipt`, even if the agent has died meanwhile.
pub async fn run_job(command: &Command, receipt: Option<&Path>) -> Result<()> {
    let unit = format!("{PREFIX}{}-{:08x}.service", command.name(), rand::random::<u32>());
    let log = Path::new(JOB_LOGS).join(command.name());
    files::make_dir(Path::new(JOB_LOGS), 0o700)?;
    files::remove(&log)?;
    let mut properties = vec![
        ("Type", "oneshot".into()),
        ("CollectMode", "inactive-or-failed".into()),
        ("TimeoutStartUSec", (command.limit.as_secs() * 1_000_000).into()),
        ("StandardOutputFile", log.to_string_lossy().into_owned().into()),
        // Packages are already downloaded, and the apiserver was proven without a proxy.
        ("UnsetEnvironment", ["HTTPS_PROXY", "https_proxy"].map(String::from).to_vec().into()),
        ("Environment", ENVIRONMENT.map(|(name, value)| format!("{name}={value}")).to_vec().into()),
        ("ExecStart", exec_property(command)?),
    ];
    if let Some(receipt) = receipt {
        properties.push(("ExecStartPost", exec_property(&Command::new("touch", [receipt]))?));
    }
    let (bus, started) = (Bus::connect().await?, std::time::Instant::now());
    if bus.finish(bus.manager.start_transient_unit(&unit, "fail", &properties, &[])).await? == "done" {
        return Ok(());
    }
    let said = last_words(&files::read_text(&log)?.unwrap_or_default());
    Err(if started.elapsed() >= command.limit {
        Problem::new(
            Code::Timeout,
            format!("{} was stopped after {} s: {said}", command.name(), command.limit.as_secs()),
        )
    } else {
        Problem::failed(format!("{} failed: {said}", command.name()))
    })
}

async fn running(bus: &Bus) -> Result<Vec<String>> {
    let pattern = format!("{PREFIX}*");
    let units = bus.manager.list_units_by_patterns(&["activating", "deactivating"], &[&pattern]).await;
    Ok(units.context("listing jobs")?.into_iter().map(|unit| unit.0).collect())
}

pub async fn wait_for_all(say: Say<'_>) -> Result<()> {
    let bus = Bus::connect().await?;
    while let Some(unit) = running(&bus).await?.pop() {
        say(&format!("waiting for {unit}, which is still running"));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub async fn stop_all() -> Result<()> {
    let bus = Bus::connect().await?;
    for unit in running(&bus).await? {
        bus.finish(bus.manager.stop_unit(&unit, "replace")).await?;
    }
    Ok(())
}
