//! The daemon's life: its two listeners, systemd's notifications, and a graceful stop.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use nodeagent_host::{Host, files};
use nodeagent_pki::{Identity, Principal};
use nodeagent_proto::{Code, Context, DEFAULT_PORT, LOCAL_SOCKET, Problem, Result, causes};
use sd_notify::NotifyState;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tower::Layer;
use tracing_subscriber::{filter::LevelFilter, prelude::*};

use crate::{Agent, Caller, config::Config, router};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// For the current step to finish. A longer one resumes at the next start, and its job keeps running meanwhile.
const STOP_LIMIT: Duration = Duration::from_secs(10);

async fn converse(
    agent: &Agent,
    routes: Router,
    caller: Caller,
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let service = TowerToHyperService::new(Extension(caller).layer(routes));
    let mut connection =
        std::pin::pin!(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(io), service));
    if agent.stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// An error from `accept` is about one connection or a passing shortage, never a reason to stop listening.
async fn accept_until_stopped<T, F: Future<Output = std::io::Result<T>>>(
    agent: &Agent,
    accept: impl Fn() -> F,
    mut handle: impl FnMut(T),
) {
    while let Some(accepted) = agent.stopping.run_until_cancelled(accept()).await {
        match accepted {
            Ok(connection) => handle(connection),
            Err(error) => {
                tracing::warn!("accepting a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// Serves callers whom the kernel identifies.
pub async fn listen_locally(agent: Arc<Agent>, listener: UnixListener) {
    let routes = router(agent.clone());
    let handle = |(stream, _): (UnixStream, _)| {
        let Ok(peer) = stream.peer_cred() else { return };
        let (serving, routes) = (agent.clone(), routes.clone());
        agent.tasks.spawn(async move { converse(&serving, routes, Caller::local(peer.uid()), stream).await });
    };
    accept_until_stopped(&agent, || listener.accept(), handle).await;
}

/// Serves callers whom their certificate identifies.
pub async fn listen_with_tls(agent: Arc<Agent>, listener: TcpListener) -> Result<()> {
    let identity = agent.identity.as_ref().ok_or_else(|| Problem::failed("the agent has no identity"))?;
    let (acceptor, routes) =
        (TlsAcceptor::from(Arc::new(nodeagent_pki::server_config(identity)?)), router(agent.clone()));
    let handle = |(stream, address): (tokio::net::TcpStream, SocketAddr)| {
        let (serving, routes, fleet) = (agent.clone(), routes.clone(), identity.principal.fleet.clone());
        let _ = stream.set_nodelay(true);
        let handshake = timeout(HANDSHAKE_LIMIT, acceptor.accept(stream).into_fallible());
        agent.tasks.spawn(async move {
            match serving.stopping.run_until_cancelled(handshake).await {
                Some(Ok(Ok(stream))) => {
                    let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
                    let caller = Caller::remote(leaf.and_then(|leaf| Principal::of(leaf).ok()), &fleet);
                    converse(&serving, routes, caller, stream).await;
                }
                Some(Ok(Err((error, mut stream)))) => {
                    tracing::warn!(%address, "refused a connection: {}", causes(&error));
                    // Closing with its request unread would reset the connection before the client sees our alert.
                    let _ = timeout(Duration::from_secs(1), tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
                }
                _ => {}
            }
        });
    };
    accept_until_stopped(&agent, || listener.accept(), handle).await;
    Ok(())
}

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

async fn bind_port(config: &Config) -> Result<TcpListener> {
    let everywhere = [(Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(), (Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into()];
    let choices: &[SocketAddr] = config.listen.as_ref().map_or(&everywhere, std::slice::from_ref);
    TcpListener::bind(choices).await.context(format!("listening on {}", choices[choices.len() - 1]))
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
    let dir = host.paths.agent_identity();
    // A bad identity closes the port, but the node can still be looked at and repaired from its own console.
    let identity = Identity::exists(&dir)
        .then(|| Identity::load(&dir).inspect_err(|problem| tracing::error!("{problem}")).ok())
        .flatten();
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate()).context("catching SIGTERM")?,
        signal(SignalKind::interrupt()).context("catching SIGINT")?,
    );
    let socket = bind_socket(Path::new(LOCAL_SOCKET)).await?;
    let port = if identity.is_some() { Some(bind_port(&config).await?) } else { None };

    let agent = Agent::start(host, identity);
    tokio::spawn(listen_locally(agent.clone(), socket));
    match port {
        Some(port) => {
            tracing::info!("serving on {LOCAL_SOCKET} and {}", port.local_addr().context("reading the port")?);
            tokio::spawn(listen_with_tls(agent.clone(), port));
        }
        None => tracing::info!("serving on {LOCAL_SOCKET} only: there is no identity in {}", dir.display()),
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
