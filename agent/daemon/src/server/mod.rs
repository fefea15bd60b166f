//! The daemon's life: its two listeners, systemd's notifications, and a graceful stop.

mod connection;
mod listeners;
mod lobby;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

pub use listeners::{listen_locally, listen_with_tls};
use nodeagent_host::{Host, files};
use nodeagent_proto::{Code, Context, DEFAULT_PORT, LOCAL_SOCKET, Problem, Result, VERSION};
use sd_notify::NotifyState;
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tracing_subscriber::{filter::LevelFilter, prelude::*};

use crate::{Agent, config::Config};

/// For the current step to finish. A longer one resumes at the next start, and its job keeps running meanwhile.
const STOP_LIMIT: Duration = Duration::from_secs(10);

async fn bind_socket(path: &Path) -> Result<UnixListener> {
    if UnixStream::connect(path).await.is_ok() {
        return Err(Problem::new(Code::Busy, format!("another agent already serves {}", path.display()))
            .remedy("stop that one first"));
    }
    files::remove(path)?;
    let attempt = format!("listening on {}", path.display());
    let listener = UnixListener::bind(path).context(&attempt)?;
    // Anyone may connect; peer credentials decide what they may do.
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o666)).context(&attempt)?;
    Ok(listener)
}

async fn open_port(agent: &Arc<Agent>, config: &Config) -> Result<()> {
    let everywhere = [(Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(), (Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into()];
    let choices: &[SocketAddr] = config.listen.as_ref().map_or(&everywhere, std::slice::from_ref);
    let port = TcpListener::bind(choices).await.context(format!("listening on {}", choices[choices.len() - 1]))?;
    // The default queue of 128 would make the rest of a burst of callers wait a second or more.
    nix::sys::socket::listen(&port, nix::sys::socket::Backlog::MAXCONN).context("lengthening the port's queue")?;
    tracing::info!("{VERSION} is serving on {LOCAL_SOCKET} and {}", port.local_addr().context("reading the port")?);
    tokio::spawn(listen_with_tls(agent.clone(), port));
    Ok(())
}

fn start_logging() {
    let journal = std::env::var_os("JOURNAL_STREAM").and_then(|_| tracing_journald::layer().ok());
    let terminal = journal.is_none().then(|| tracing_subscriber::fmt::layer().with_writer(std::io::stderr));
    let ours = tracing_subscriber::filter::Targets::new()
        .with_default(LevelFilter::WARN)
        .with_target("nodeagent", LevelFilter::INFO);
    tracing_subscriber::registry().with(journal).with(terminal).with(ours).init();
}

async fn feed_watchdog() {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 3).await;
    }
}

/// Runs the daemon until SIGTERM or SIGINT.
pub async fn serve() -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        return Err(
            Problem::new(Code::Forbidden, "the daemon needs root").remedy("start it with `sudo nodeagent install`")
        );
    }
    start_logging();
    let host = Host::this_machine();
    let config = Config::load(&host.paths.agent_config())?;
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate()).context("catching SIGTERM")?,
        signal(SignalKind::interrupt()).context("catching SIGINT")?,
    );
    let socket = bind_socket(Path::new(LOCAL_SOCKET)).await?;
    let agent = Agent::start(host, config.limits);
    tokio::spawn(listen_locally(agent.clone(), socket));
    // Without a usable identity the port stays closed, but the node can still be repaired from its own console.
    if agent.trust.current().is_some() {
        open_port(&agent, &config).await?;
    } else {
        tracing::info!("serving on {LOCAL_SOCKET} only, until there is an identity");
        let agent = agent.clone();
        tokio::spawn(async move {
            while agent.trust.current().is_none() {
                listeners::take_up_new_files(&agent).await;
            }
            open_port(&agent, &config).await.unwrap_or_else(|problem| tracing::error!("{problem}"));
        });
    }
    tokio::spawn(feed_watchdog());
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    agent.stop();
    if timeout(STOP_LIMIT, agent.tasks.wait()).await.is_err() {
        tracing::warn!("stopping in the middle of a step, which resumes at the next start");
    }
    tracing::info!("stopped");
    files::remove(Path::new(LOCAL_SOCKET))
}
