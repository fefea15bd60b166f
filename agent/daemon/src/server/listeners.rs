//! Accepting connections, and finding out who is calling.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::Router;
use nodeagent_proto::{AuditChain, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, rustls};

use super::{
    connection::converse,
    lobby::{Lobby, Seat},
};
use crate::{Access, Agent, Caller, router};

const RELOAD_EVERY: Duration = Duration::from_secs(2);

/// An error from `accept` is about one connection or a passing shortage, never a reason to stop listening.
pub(super) async fn accept_until_stopped<T, F: Future<Output = std::io::Result<T>>>(
    agent: &Agent,
    accept: impl Fn() -> F,
    mut handle: impl FnMut(&Lobby, T),
) {
    let lobby = Lobby::new(agent.gates.limits, agent.stopping.clone());
    while let Some(accepted) = agent.stopping.run_until_cancelled(accept()).await {
        match accepted {
            Ok(connection) => handle(&lobby, connection),
            Err(error) => {
                tracing::warn!("accepting a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn greet(agent: &Agent, routes: Router, seat: Seat, stream: TcpStream, address: SocketAddr) -> Result<()> {
    // Nothing is set up for a peer that says nothing.
    let Some(Ok(())) = seat.wait(stream.readable()).await else { return Ok(()) };
    let gatekeeper = agent.trust.require()?;
    let (config, offered) = gatekeeper.handshake()?;
    let handshake = Box::pin(TlsAcceptor::from(Arc::new(config)).accept(stream).into_fallible());
    match seat.wait(handshake).await {
        Some(Ok(stream)) => {
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
            let caller = Caller::remote(chain, address, &*agent.trust.require()?);
            converse(agent, routes, caller, seat, stream).await;
        }
        Some(Err((error, mut stream))) => {
            // A port scan or a dropped connection is no denial.
            if let Some(why @ (rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented)) =
                error.get_ref().and_then(|inner| inner.downcast_ref())
            {
                let claimed = Caller::claimed_by(offered.leaf.get(), address);
                agent.audit.note(AuditChain::Denials, claimed.did("TLS handshake".into(), format!("denied: {why}")));
            }
            // Closing with its request unread would reset the connection before the client sees our alert.
            let mut nowhere = tokio::io::sink();
            seat.wait(tokio::time::timeout(Duration::from_secs(1), tokio::io::copy(&mut stream, &mut nowhere))).await;
        }
        None => {}
    }
    Ok(())
}

/// Waits a moment, then serves whatever identity has been put in place since.
pub(super) async fn take_up_new_files(agent: &Agent) {
    tokio::time::sleep(RELOAD_EVERY).await;
    agent.gates.tidy();
    if let Some(reloaded) = agent.trust.reload() {
        let result = format!("reloaded: {}", reloaded.identity.describe());
        let entry = Caller::new("root (files)", Access::Admin, "local").did("new identity files".into(), result);
        agent.audit.note(AuditChain::Changes, entry);
    }
}

/// Serves callers whom their certificate identifies.
pub async fn listen_with_tls(agent: Arc<Agent>, listener: TcpListener) {
    let routes = router(agent.clone());
    let handle = |lobby: &Lobby, (stream, address): (TcpStream, SocketAddr)| {
        let (serving, routes, seat) = (agent.clone(), routes.clone(), lobby.enter(address.ip().to_string()));
        let _ = stream.set_nodelay(true);
        agent.tasks.spawn(async move {
            greet(&serving, routes, seat, stream, address).await.unwrap_or_else(|problem| tracing::error!("{problem}"));
        });
    };
    let reload = async {
        loop {
            take_up_new_files(&agent).await;
        }
    };
    tokio::select! { () = accept_until_stopped(&agent, || listener.accept(), handle) => {}, () = reload => {} }
}
