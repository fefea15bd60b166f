//! One connection, from the moment that its caller is known.

use std::{sync::Arc, time::Duration};

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use jiff::Timestamp;
use nodeagent_pki::CertificateFacts;
use nodeagent_proto::AuditChain;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::Layer;

use super::lobby::Seat;
use crate::{Access, Agent, Caller, api::Pool};

/// For a request's headers, and so also for an idle connection.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
const HEADER_BYTES: usize = 16 << 10;

/// Returns once the caller's certificate is revoked, has expired, or has lost its root.
async fn loses_trust(agent: &Agent, caller: &Caller) {
    let Some(Ok(facts)) = caller.chain.first().map(|leaf| CertificateFacts::of(leaf)) else {
        return std::future::pending().await;
    };
    let mut changes = agent.trust.watch();
    loop {
        let verdict = changes.borrow_and_update().as_ref().map(|gatekeeper| gatekeeper.admit(&caller.chain));
        if let Some(Err(problem)) = verdict {
            let entry = caller.did("an open connection".into(), format!("closed: {problem}"));
            return agent.audit.note(AuditChain::Denials, entry);
        }
        // Timers stand still while a machine is suspended, so none is trusted for long.
        let left = facts.not_after.duration_since(Timestamp::now()).as_secs().clamp(0, 60).unsigned_abs();
        let _ = tokio::time::timeout(Duration::from_secs(left + 1), changes.changed()).await;
    }
}

pub async fn converse(
    agent: &Agent,
    routes: Router,
    mut caller: Caller,
    seat: Seat,
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let pool = if caller.chain.is_empty() { Pool::LocalConnections } else { Pool::Connections };
    let place = (caller.access > Access::Nothing).then(|| agent.gates.take(pool, caller.access));
    let place = place.and_then(|place| place.map_err(|full| caller.refusal = Some(full)).ok());
    let caller = Arc::new(caller);
    let service = TowerToHyperService::new(Extension(caller.clone()).layer(routes));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(HEADER_BYTES)
        .keep_alive(place.is_some());
    let mut connection = Box::pin(http.serve_connection(TokioIo::new(io), service));
    if place.is_none() {
        // It stays in the lobby, for just long enough to be told why.
        seat.wait(connection).await;
        return;
    }
    drop(seat);
    tokio::select! {
        // Trust first: a request that arrives after a revocation is never read.
        biased;
        () = loses_trust(agent, &caller) => {}
        () = agent.stopping.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
        _ = connection.as_mut() => {}
    }
}
