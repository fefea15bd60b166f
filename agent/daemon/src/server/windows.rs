//! As a Windows service, or in an administrator's console.

use std::{net::SocketAddr, sync::Arc};

use nodeagent_host::{
    Host, os,
    windows::{
        event_log::{self, Kind, Writer},
        own_service::{self, AGENT, GUARD},
        pipe, security,
        service_process::{ServiceState, ThisService, take_children_along},
    },
};
use nodeagent_proto::{Code, Context, LOCAL_SOCKET, Problem, Result};
use tokio::net::TcpListener;
use tracing::{Level, Metadata};
use tracing_subscriber::{fmt, prelude::*};

use super::{connection::converse, listeners::accept_until_stopped, lobby::Lobby};
use crate::{Agent, Caller, router};

pub type LocalListener = pipe::Listener;

/// Here IPv6's address takes no IPv4 callers, so each has a socket. The last must work.
pub async fn bind(choices: &[SocketAddr]) -> std::io::Result<Vec<TcpListener>> {
    let mut ports = Vec::new();
    for address in choices.iter().rev() {
        match TcpListener::bind(address).await {
            Err(error) if ports.is_empty() => return Err(error),
            port => ports.extend(port),
        }
    }
    Ok(ports)
}

/// The pipe's access list has let in only administrators.
pub async fn listen_locally(agent: Arc<Agent>, listener: pipe::Listener) {
    let routes = router(agent.clone());
    let handle = |lobby: &Lobby, (stream, pid): (_, Option<u32>)| {
        let (caller, seat) = (Caller::local(0, pid.map(u32::cast_signed)), lobby.enter(String::new()));
        let (serving, routes) = (agent.clone(), routes.clone());
        agent.tasks.spawn(async move { converse(&serving, routes, caller, seat, stream).await });
    };
    accept_until_stopped(&agent, || listener.accept(), handle).await;
}

struct Events;

impl fmt::MakeWriter<'_> for Events {
    type Writer = Writer;

    fn make_writer(&self) -> Writer {
        Writer(Kind::Information)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Writer {
        match *event.level() {
            Level::ERROR => Writer(Kind::Error),
            Level::WARN => Writer(Kind::Warning),
            _ => self.make_writer(),
        }
    }
}

fn start_logging(is_service: bool) {
    let events =
        is_service.then(|| fmt::layer().without_time().with_level(false).with_target(false).with_writer(Events));
    let terminal = (!is_service).then(|| fmt::layer().with_writer(std::io::stderr));
    tracing_subscriber::registry().with(events).with(terminal).with(super::log_filter()).init();
}

async fn serve_until(stop: impl Future<Output = ()>) -> Result<()> {
    let host = Host::this_machine();
    security::make_private(host.paths.agent_state().parent().unwrap_or(host.paths.root()))?;
    take_children_along()?;
    let pipe = pipe::Listener::bind(LOCAL_SOCKET)
        .context(format!("listening on {LOCAL_SOCKET}, which another agent may serve"))?;
    super::run(host, pipe, stop).await
}

/// Runs the daemon until Windows stops its service, or until Ctrl-C.
pub async fn serve() -> Result<()> {
    if !os::is_admin() {
        let remedy = "start it with `nodeagent install`, in an administrator's shell";
        return Err(Problem::new(Code::Forbidden, "the daemon needs an administrator's rights").remedy(remedy));
    }
    let service = ThisService::connect(AGENT).await;
    start_logging(service.is_some());
    let Some(service) = service else {
        return serve_until(async { drop(tokio::signal::ctrl_c().await) }).await;
    };
    let registered = event_log::register().context("registering with the event log");
    registered.and(own_service::restart_agent_when_it_dies()).unwrap_or_else(|problem| tracing::warn!("{problem}"));
    let stop = async {
        service.report(ServiceState::Running);
        service.is_asked_to_stop().await;
        service.report(ServiceState::StopPending);
    };
    service.finish(serve_until(stop).await.inspect_err(|problem| tracing::error!("{problem}")))
}

/// Runs the guard of an update as the service manager expects.
pub async fn as_guard(work: impl Future<Output = Result<()>>) -> Result<()> {
    let Some(service) = ThisService::connect(GUARD).await else { return work.await };
    start_logging(true);
    service.report(ServiceState::Running);
    let outcome = tokio::select! { outcome = work => outcome, () = service.is_asked_to_stop() => Ok(()) };
    service.finish(outcome.inspect_err(|problem| tracing::error!("{problem}")))
}
