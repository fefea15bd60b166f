//! Programs that change the machine run as transient units: they outlive the agent and see the host's real mounts.

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use nodeagent_proto::{Code, Context, Problem, Result};
use zbus::Variant;

use super::systemd::Bus;
use crate::{
    Say,
    command::{Command, ENVIRONMENT, last_words},
    files, pattern,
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

fn environment() -> (&'static str, Variant<'static>) {
    ("Environment", ENVIRONMENT.map(|(name, value)| format!("{name}={value}")).to_vec().into())
}

fn run_by_systemd(command: &Command, log: &Path, receipt: &Path) -> Result<Vec<(&'static str, Variant<'static>)>> {
    Ok(vec![
        ("Type", "oneshot".into()),
        ("CollectMode", "inactive-or-failed".into()),
        ("TimeoutStartUSec", (command.limit.as_secs() * 1_000_000).into()),
        ("StandardOutputFile", log.to_string_lossy().into_owned().into()),
        // Packages are already downloaded, and the apiserver was proven without a proxy.
        ("UnsetEnvironment", ["HTTPS_PROXY", "https_proxy"].map(String::from).to_vec().into()),
        environment(),
        ("ExecStart", exec_property(command)?),
        ("ExecStartPost", exec_property(&Command::new("touch", [receipt]))?),
    ])
}

/// The same, where systemd is too old for those properties, as on RHEL 7, or SELinux may keep it from opening the log.
fn run_by_shell(command: &Command, log: &Path, receipt: &Path) -> Result<Vec<(&'static str, Variant<'static>)>> {
    const SCRIPT: &str = r#"unset HTTPS_PROXY https_proxy; log=$1 receipt=$2; shift 2
timeout -k 90 "$@" >"$log" 2>&1 && : >"$receipt""#;
    let shell = Command::new("sh", ["-c", SCRIPT, "job"]).args([log, receipt]);
    let shell = shell.arg(command.limit.as_secs().to_string()).arg(command.locate()?).args(&command.arguments);
    Ok(vec![("Type", "oneshot".into()), environment(), ("ExecStart", exec_property(&shell)?)])
}

/// Runs `command` to its end. On success it creates `receipt`, even if the agent has died meanwhile.
pub async fn run_job(command: &Command, receipt: Option<&Path>) -> Result<()> {
    let unit = format!("{PREFIX}{}-{:08x}.service", command.name(), rand::random::<u32>());
    let log = Path::new(JOB_LOGS).join(command.name());
    files::make_dir(Path::new(JOB_LOGS), 0o700)?;
    files::remove(&log)?;
    // If D-Bus goes away meanwhile, systemd's word on the job is lost, and only a receipt tells how it ended.
    let own_receipt = Path::new(JOB_LOGS).join(format!("{unit}.done"));
    let (unit, log, receipt) = (&unit, &log, receipt.unwrap_or(&own_receipt));
    let (started, is_sent) = (std::time::Instant::now(), &AtomicBool::new(false));
    let run = |bus: Bus| async move {
        if is_sent.load(Ordering::SeqCst) {
            while running(&bus).await?.contains(unit) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            // With no log, it never began.
            if log.exists() {
                return Ok(receipt.exists());
            }
        }
        let version = bus.manager.version().await.context("asking systemd")?;
        let is_old = pattern("[0-9]+")
            .find(&version)
            .is_some_and(|number| number.as_str().parse().is_ok_and(|it: u32| it < 240));
        let run = if is_old || Path::new("/etc/selinux/config").exists() { run_by_shell } else { run_by_systemd };
        let properties = run(command, log, receipt)?;
        is_sent.store(true, Ordering::SeqCst);
        Ok(bus.finish(bus.manager.start_transient_unit(unit, "fail", &properties, &[])).await? == "done")
    };
    if Bus::with(run).await? {
        return files::remove(&own_receipt);
    }
    let _ = Bus::with(|bus| async move { bus.manager.reset_failed_unit(unit).await.context("asking systemd") }).await;
    let said = last_words(&files::read_text(log)?.unwrap_or_default());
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
    const UNDER_WAY: [&str; 2] = ["activating", "deactivating"];
    let units = match bus.manager.list_units_by_patterns(&UNDER_WAY, &[&format!("{PREFIX}*")]).await {
        // An old systemd lacks that call.
        Err(zbus::Error::MethodError(..)) => bus.manager.list_units().await,
        units => units,
    };
    let ours = units
        .context("listing jobs")?
        .into_iter()
        .filter(|unit| unit.0.starts_with(PREFIX) && UNDER_WAY.contains(&&*unit.3));
    Ok(ours.map(|unit| unit.0).collect())
}

pub async fn wait_for_all(say: Say<'_>) -> Result<()> {
    while let Some(unit) = Bus::with(|bus| async move { running(&bus).await }).await?.pop() {
        say(&format!("waiting for {unit}, which is still running"));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub async fn stop_all() -> Result<()> {
    let stop = |bus: Bus| async move {
        for unit in running(&bus).await? {
            bus.finish(bus.manager.stop_unit(&unit, "replace")).await?;
        }
        Ok(())
    };
    Bus::with(stop).await
}
