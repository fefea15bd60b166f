//! The kubelet's service. As a service of its own the kubelet would not read kubeadm's flags, and would keep no log.

use std::{path::Path, process::Stdio, time::Duration};

use nodeagent_proto::{Context, Problem, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::{
    kubelet, layout,
    service_process::{ServiceState, ThisService, take_children_along},
};
use crate::{Paths, files};

const LOG_BYTES: u64 = 20 << 20;
const RESTART_AFTER: Duration = Duration::from_secs(5);

/// One earlier file is kept. A line that cannot be written is lost, and never holds the kubelet up.
async fn append(log: &Path, file: &mut Option<tokio::fs::File>, line: &[u8]) {
    if log.metadata().is_ok_and(|found| found.len() > LOG_BYTES) {
        *file = None;
        let _ = std::fs::rename(log, log.with_extension("1.log"));
    }
    if file.is_none() {
        *file = tokio::fs::File::options().create(true).append(true).open(log).await.ok();
    }
    if let Some(file) = file {
        let _ = file.write_all(&[line, b"\n"].concat()).await;
        let _ = file.flush().await;
    }
}

/// Returns when the kubelet has ended, by itself or because the service is to stop.
async fn run_once(paths: &Paths, log: &Path, service: &ThisService) -> Result<()> {
    let mut command = tokio::process::Command::new(layout::program(paths, "kubelet"));
    command.args(kubelet::own_arguments(paths)?.into_iter().map(|found| found.text)).envs(kubelet::environment(paths)?);
    command.current_dir(paths.root()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().context("starting kubelet.exe")?;
    let output = child.stderr.take().ok_or_else(|| Problem::failed("the kubelet has no output"))?;
    service.report(ServiceState::Running);
    let copy = async {
        let (mut lines, mut file) = (BufReader::new(output).split(b'\n'), None);
        while let Ok(Some(line)) = lines.next_segment().await {
            append(log, &mut file, &line).await;
        }
    };
    tokio::select! { () = copy => {}, () = service.is_asked_to_stop() => service.report(ServiceState::StopPending) }
    let _ = child.kill().await;
    Ok(())
}

/// Like NSSM, it is paused while it waits to start a kubelet that has exited.
pub async fn run() -> Result<()> {
    let not_a_service =
        || Problem::blocked("this is the kubelet's service", "use `nodeagent service start kubelet --local`");
    let (service, paths) = (ThisService::connect("kubelet").await.ok_or_else(not_a_service)?, Paths::system());
    let log = paths.join(kubelet::LOGS).join("kubelet.log");
    take_children_along().and_then(|()| files::make_dir(&paths.join(kubelet::LOGS), 0o755))?;
    loop {
        if let Err(problem) = run_once(&paths, &log, &service).await {
            append(&log, &mut None, problem.detail.as_bytes()).await;
        }
        let pause = async {
            service.report(ServiceState::Paused);
            tokio::time::sleep(RESTART_AFTER).await;
        };
        tokio::select! { biased; () = service.is_asked_to_stop() => return service.finish(Ok(())), () = pause => {} }
    }
}
