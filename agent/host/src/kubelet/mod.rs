//! The kubelet: its credentials, its settings, and the running program.

mod credentials;
mod settings;

use std::{path::Path, time::Duration};

use async_trait::async_trait;
pub use credentials::{Credentials, certificates, cluster_ca_hashes, is_control_plane, membership};
use nodeagent_proto::{Context, Problem, Result};
pub use settings::{
    Flag, KUBEADM_FLAGS, USUAL_SOCKETS, config_differences, containerd_socket, cri_socket, drop_flag, kubeadm_flags,
    local_config,
};

use crate::{
    Paths,
    command::{Command, last_words},
    files,
};

#[async_trait]
pub trait Kubelet: Send + Sync {
    /// Asks the kubelet's own health endpoint.
    async fn check_health(&self) -> Result<()>;
    /// False when the process still runs a binary that a package has since replaced.
    fn runs_installed_binary(&self, pid: u32) -> bool;
    /// What the kubelet at `binary` says against these arguments, if anything. It is never started.
    async fn objection(&self, binary: &Path, arguments: &[String]) -> Result<Option<String>>;
}

pub struct InstalledKubelet(pub Paths);

#[async_trait]
impl Kubelet for InstalledKubelet {
    async fn check_health(&self) -> Result<()> {
        let config = files::read_yaml(&self.0.kubelet_config())?.unwrap_or_default();
        let port = config["healthzPort"].as_u64().unwrap_or(10248);
        if port == 0 {
            return Ok(());
        }
        let address = config["healthzBindAddress"].as_str().and_then(|address| address.parse().ok());
        let address = address.filter(|ip: &std::net::IpAddr| !ip.is_unspecified()).unwrap_or([127, 0, 0, 1].into());
        let address = std::net::SocketAddr::new(address, u16::try_from(port).context("the kubelet's healthzPort")?);
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(2)).build();
        let reply = client.context("asking the kubelet")?.get(format!("http://{address}/healthz")).send().await;
        match reply.map(|reply| reply.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(Problem::failed(format!("the kubelet's health endpoint answers {status}"))),
            Err(_) => Err(Problem::failed(format!("the kubelet's health endpoint at {address} does not answer"))),
        }
    }

    fn runs_installed_binary(&self, pid: u32) -> bool {
        // A replaced file's link reads "… (deleted)", which names nothing. Windows cannot say, so there it is restarted.
        let exe = format!("/proc/{pid}/exe");
        std::fs::read_link(&exe).and_then(|path| same_file::is_same_file(path, &exe)).unwrap_or(false)
    }

    async fn objection(&self, binary: &Path, arguments: &[String]) -> Result<Option<String>> {
        // Flags and feature gates are checked before the configuration is read, and one that cannot exist then ends
        // the program. It is given twice, in case the last of the node's flags takes it for a value.
        const NOWHERE: &str = if cfg!(windows) { "nodeagent<none>" } else { "/dev/null/none" };
        let said =
            Command::new(binary, arguments).args([0; 2].map(|_| format!("--config={NOWHERE}"))).output().await?.stderr;
        let complaint = said.split_once(r#""command failed" err="#).map_or(last_words(&said), |(_, why)| {
            why.lines().take(2).collect::<String>().trim_matches(['"', '<', ' ', '\t']).to_owned()
        });
        Ok(Some(complaint).filter(|complaint| !complaint.contains(NOWHERE)))
    }
}
