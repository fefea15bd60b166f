//! Replacing the agent's own program. The agent writes an order, and starts a copy of itself as the guard. The guard
//! swaps the program, restarts the agent, and swaps back unless that comes up healthy. It is a service of its own, so
//! it needs no client, and a power cut only makes it begin again.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use nodeagent_host::{Host, Paths, files};
use nodeagent_proto::{Context, DEFAULT_PORT, Problem, Result, Status};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use crate::{Config, state::StateDir};

const FORMAT_VERSION: u32 = 1;

/// One version of the agent writes it and another reads it, so it only ever grows.
#[derive(Serialize, Deserialize)]
pub struct Order {
    version: u32,
    program: PathBuf,
    pub new: PathBuf,
    /// The name that the agent must serve under again, if it has one.
    name: Option<String>,
    /// Why the guard is going back, or has.
    pub fault: Option<String>,
    pub is_over: bool,
}

impl Order {
    pub fn new(program: &Path, new: &Path, name: Option<String>) -> Self {
        Self { version: FORMAT_VERSION, program: program.into(), new: new.into(), name, fault: None, is_over: false }
    }

    fn file(paths: &Paths) -> PathBuf {
        StateDir::of(paths).work().join("update.json")
    }

    pub fn read(paths: &Paths) -> Result<Option<Self>> {
        files::read_json(&Self::file(paths))
    }

    pub fn write(&self, paths: &Paths) -> Result<()> {
        files::write(&Self::file(paths), serde_json::json!(self).to_string(), 0o600)
    }
}

/// Beside the agent's own, since its other directories may not allow programs.
pub fn beside(program: &Path, role: &str) -> PathBuf {
    program.with_file_name(format!(".nodeagent-{role}{}", std::env::consts::EXE_SUFFIX))
}

pub fn uploaded(paths: &Paths, sha256: &str) -> Result<PathBuf> {
    if sha256.len() != 64 || !sha256.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return Err(Problem::invalid(format!("{sha256:?} is not a SHA-256"), "give 64 hex digits in lower case"));
    }
    Ok(paths.agent_cache().join("agent").join(sha256))
}

pub struct Guard<'a, Ask> {
    pub host: &'a Host,
    /// Asks the agent, on its local socket.
    pub status: Ask,
    /// For how long it must stay healthy.
    pub steady: Duration,
    pub limit: Duration,
}

impl<Ask: Fn() -> Answer, Answer: Future<Output = Result<Status>>> Guard<'_, Ask> {
    async fn check(&self, order: &Order) -> Result<()> {
        let status = (self.status)().await?;
        // It has opened the journal, and taken up the update where the earlier agent left it.
        if !status.operation.is_some_and(|operation| operation.state.is_active()) {
            return Err(Problem::failed("it cannot carry on with the update"));
        }
        if status.agent.and_then(|agent| agent.name) != order.name {
            return Err(Problem::failed("it cannot use the node's identity"));
        }
        if order.name.is_some() {
            let listen = Config::load(&self.host.paths.agent_config())?.listen;
            let port = listen.map_or(DEFAULT_PORT, |at| at.port());
            let loopbacks = vec![SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()];
            let addresses = listen.filter(|at| !at.ip().is_unspecified()).map_or(loopbacks, |at| vec![at]);
            tokio::net::TcpStream::connect(&*addresses).await.context("its port is closed")?;
        }
        Ok(())
    }

    async fn try_new(&self, order: &Order) -> Result<()> {
        files::replace_program(&order.new, &order.program)?;
        let mut last = Problem::failed("it does not finish starting");
        let watch = async {
            self.host.services.own()?.restart().await?;
            let mut since = Instant::now();
            loop {
                match self.check(order).await {
                    Ok(()) if since.elapsed() >= self.steady => return Ok(()),
                    Ok(()) => {}
                    Err(problem) => (since, last) = (Instant::now(), problem),
                }
                sleep(Duration::from_millis(200)).await;
            }
        };
        let outcome = timeout(self.limit, watch).await;
        outcome.unwrap_or(Err(last))
    }

    pub async fn run(&self) -> Result<()> {
        let (paths, service) = (&self.host.paths, self.host.services.own()?);
        let Some(mut order) = Order::read(paths)?.filter(|order| !order.is_over) else {
            return service.remove_guard().await;
        };
        if order.fault.is_none() {
            order.fault = self.try_new(&order).await.err().map(|problem| problem.detail);
            // A full disk may be the fault itself, and must not keep the earlier agent from coming back.
            let _ = order.write(paths);
        }
        if order.fault.is_some() {
            let earlier = beside(&order.program, "guard");
            if files::sha256(&order.program).ok() != Some(files::sha256(&earlier)?) {
                files::replace_program(&earlier, &order.program)?;
            }
            service.restart().await?;
        }
        order.is_over = true;
        order.write(paths)
    }
}
