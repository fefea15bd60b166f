//! A node and a cluster in memory and a temporary directory, for what takes too many runs for the lab. The plans,
//! steps, journal, API and TLS above them are the real ones. Nothing here starts a program or leaves loopback.

mod admission;
mod apiserver;
mod cluster;
mod control_plane;
mod machine;
mod own_service;
mod packages;
mod parts;
mod patches;
mod windows;

use std::{net::SocketAddr, sync::Arc};

pub use cluster::SimulatedCluster;
pub use machine::SimulatedMachine;
use nodeagent_client::Address;
use nodeagent_daemon::{Agent, Limits, listen_with_tls};
use nodeagent_pki::{Authority, Identity};
pub use packages::REPOSITORY;
use tokio::net::TcpListener;

/// A real agent on a simulated machine, listening on loopback until it is dropped.
pub struct RunningAgent {
    agent: Arc<Agent>,
    pub address: Address,
}

impl RunningAgent {
    pub async fn start(machine: &Arc<SimulatedMachine>, authority: &Authority) -> Self {
        let identity = authority.issue_node(&machine.name, &[]).expect("issuing a node's certificate");
        Self::start_as(machine, &identity, Limits::default()).await
    }

    pub async fn start_as(machine: &Arc<SimulatedMachine>, identity: &Identity, limits: Limits) -> Self {
        Self::start_at(machine, identity, limits, ([127, 0, 0, 1], 0).into()).await
    }

    pub async fn start_at(
        machine: &Arc<SimulatedMachine>,
        identity: &Identity,
        limits: Limits,
        at: SocketAddr,
    ) -> Self {
        assert!(at.ip().is_loopback());
        identity.save(&machine.paths.agent_identity()).expect("saving a node's identity");
        let agent = Agent::start(machine.host(), limits);
        let listener = TcpListener::bind(at).await.expect("listening on loopback");
        let address = listener.local_addr().expect("a bound port").to_string().parse().expect("an address");
        tokio::spawn(listen_with_tls(agent.clone(), listener));
        Self { agent, address }
    }
}

impl Drop for RunningAgent {
    fn drop(&mut self) {
        self.agent.stop();
    }
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
