//! Under systemd.

use std::{net::SocketAddr, os::unix::fs::PermissionsExt, path::Path, sync::Arc};

use nodeagent_host::{Host, files, os};
use nodeagent_proto::{Code, Context, LOCAL_SOCKET, Problem, Result};
use sd_notify::NotifyState;
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::prelude::*;

use super::{connection::converse, listeners::accept_until_stopped, lobby::Lobby};
use crate::{Agent, Caller, router};

pub type LocalListener = UnixListener;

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

/// The first address that works. IPv6's takes IPv4 callers too.
pub async fn bind(choices: &[SocketAddr]) -> std::io::Result<Vec<TcpListener>> {
    let port = TcpListener::bind(choices).await?;
    // The default queue of 128 would make the rest of a burst of callers wait a second or more.
    nix::sys::socket::listen(&port, nix::sys::socket::Backlog::MAXCONN)?;
    Ok(vec![port])
}

/// Serves callers whom the kernel identifies.
pub async fn listen_locally(agent: Arc<Agent>, listener: UnixListener) {
    let routes = router(agent.clone());
    let handle = |lobby: &Lobby, (stream, _): (UnixStream, _)| {
        let Ok(peer) = stream.peer_cred() else { return };
        let (caller, seat) = (Caller::local(peer.uid(), peer.pid()), lobby.enter(peer.uid().to_string()));
        let (serving, routes) = (agent.clone(), routes.clone());
        agent.tasks.spawn(async move { converse(&serving, routes, caller, seat, stream).await });
    };
    accept_until_stopped(&agent, || listener.accept(), handle).await;
}

fn start_logging() {
    let journal = std::env::var_os("JOURNAL_STREAM").and_then(|_| tracing_journald::layer().ok());
    let terminal = journal.is_none().then(|| tracing_subscriber::fmt::layer().with_writer(std::io::stderr));
    tracing_subscriber::registry().with(journal).with(terminal).with(super::log_filter()).init();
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
    if !os::is_admin() {
        return Err(
            Problem::new(Code::Forbidden, "the daemon needs root").remedy("start it with `sudo nodeagent install`")
        );
    }
    start_logging();
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate()).context("catching SIGTERM")?,
        signal(SignalKind::interrupt()).context("catching SIGINT")?,
    );
    let socket = bind_socket(Path::new(LOCAL_SOCKET)).await?;
    let stop = async {
        tokio::spawn(feed_watchdog());
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
    };
    super::run(Host::this_machine(), socket, stop).await?;
    files::remove(Path::new(LOCAL_SOCKET))
}

/// Runs the guard of an update as the service manager expects.
pub async fn as_guard(work: impl Future<Output = Result<()>>) -> Result<()> {
    work.await
}
