//! The daemon's life: its two listeners, what it tells the service manager, and a graceful stop.

mod connection;
mod listeners;
mod lobby;
#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod platform;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

pub use listeners::listen_with_tls;
use nodeagent_host::Host;
use nodeagent_proto::{Context, DEFAULT_PORT, LOCAL_SOCKET, Result, VERSION};
pub use platform::{as_guard, listen_locally, serve};
use tokio::time::timeout;
use tracing_subscriber::filter::{LevelFilter, Targets};

use crate::{Agent, config::Config};

/// For the current step to finish. A longer one resumes at the next start, and its job keeps running meanwhile.
const STOP_LIMIT: Duration = Duration::from_secs(10);

fn log_filter() -> Targets {
    Targets::new().with_default(LevelFilter::WARN).with_target("nodeagent", LevelFilter::INFO)
}

async fn open_port(agent: &Arc<Agent>, config: &Config) -> Result<()> {
    let everywhere = [(Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(), (Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into()];
    let choices: &[SocketAddr] = config.listen.as_ref().map_or(&everywhere, std::slice::from_ref);
    for port in platform::bind(choices).await.context(format!("listening on {}", choices[choices.len() - 1]))? {
        tracing::info!("{VERSION} is serving on {LOCAL_SOCKET} and {}", port.local_addr().context("reading the port")?);
        tokio::spawn(listen_with_tls(agent.clone(), port));
    }
    Ok(())
}

/// Serves until `stop`, which is first polled once the agent is ready.
async fn run(host: Host, local: platform::LocalListener, stop: impl Future<Output = ()>) -> Result<()> {
    let config = Config::load(&host.paths.agent_config())?;
    let agent = Agent::start(host, config.limits);
    tokio::spawn(listen_locally(agent.clone(), local));
    tokio::spawn(crate::kubelet_base::watch(agent.clone()));
    tokio::spawn(crate::patching::clear_old_downloads(agent.clone()));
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
    stop.await;
    agent.stop();
    if timeout(STOP_LIMIT, agent.tasks.wait()).await.is_err() {
        tracing::warn!("stopping in the middle of a step, which resumes at the next start");
    }
    tracing::info!("stopped");
    Ok(())
}
