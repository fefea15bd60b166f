//! The kubelet: its credentials, its settings, and the running program.

pub mod checkpoints;
mod credentials;
pub(crate) mod leaves;
mod merge;
mod obstacles;
mod settings;

use std::{path::Path, time::Duration};

use async_trait::async_trait;
pub use credentials::{Credentials, admin_kubeconfig, cluster_ca_hashes, is_control_plane, membership};
pub(crate) use credentials::{pem, read_kubeconfig};
pub(crate) use leaves::revert_config;
pub use merge::Merge;
use nodeagent_proto::{Context, Problem, Program, Result, Version};
pub use obstacles::obstacle;
pub(crate) use settings::revert_flags;
pub use settings::{
    Flag, KUBEADM_FLAGS, RETIRED_FLAG, USUAL_SOCKETS, config_file, containerd_socket, cri_socket, drop_flag,
    keep_variables, kubeadm_flags, unit_flags,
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
    /// What the kubelet at `binary` says against these arguments and the configuration that they name, if anything.
    /// It is never started.
    async fn objection(&self, binary: &Path, arguments: &[String]) -> Result<Option<String>>;

    /// The settings in that file which the kubelet at `binary` does not know, and would pass over.
    async fn unknown_settings(&self, _binary: &Path, _config: &Path) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The health endpoint answers before the checkpoints have been read, which may still end the kubelet.
    async fn has_read_checkpoints(&self) -> bool {
        true
    }

    /// What that process runs, unless it is the kubelet that is installed.
    async fn other_program(&self, _pid: u32) -> Option<Program> {
        None
    }
}

/// A kubelet checks its flags, gates and configuration, and then sets up TLS, where this version ends it.
const TRIAL: &str = "nodeagent-trial";

/// What it says on its way there.
async fn trial(binary: &Path, arguments: &[String]) -> Result<String> {
    // Should a later kubelet get past that, it has no directory to work in and no cluster to call.
    const NOWHERE: &str = if cfg!(windows) { r"C:\nodeagent<none>" } else { "/dev/null/none" };
    let dead_ends = ["tls-cert-file", "tls-private-key-file", "root-dir", "cert-dir", "kubeconfig"];
    // The version is given twice, in case the last of the node's flags takes it for a value.
    let trial = Command::new(binary, arguments)
        .args([0; 2].map(|_| format!("--tls-min-version={TRIAL}")))
        .args(dead_ends.map(|flag| format!("--{flag}={NOWHERE}")))
        .arg("--bootstrap-kubeconfig=");
    Ok(trial.output().await?.stderr)
}

pub struct InstalledKubelet(pub Paths);

#[async_trait]
impl Kubelet for InstalledKubelet {
    async fn check_health(&self) -> Result<()> {
        let config = files::read_yaml(&config_file(&self.0))?.unwrap_or_default();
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
        let said = trial(binary, arguments).await?;
        let complaint = said.split_once(r#""command failed" err="#).map_or(last_words(&said), |(_, why)| {
            let why = why.lines().take(2).collect::<String>();
            why.split(", path: &").next().unwrap_or_default().trim_matches(['"', '<', ' ', '\t']).to_owned()
        });
        Ok(Some(complaint)
            .filter(|complaint| !(complaint.contains("unknown tls version") && complaint.contains(TRIAL))))
    }

    async fn unknown_settings(&self, binary: &Path, config: &Path) -> Result<Vec<String>> {
        let (said, unknown) = (
            trial(binary, &[format!("--config={}", config.display())]).await?,
            crate::pattern(r#"unknown field \\?"([^"\\]+)"#),
        );
        let names: std::collections::BTreeSet<_> =
            unknown.captures_iter(&said).map(|found| found[1].to_owned()).collect();
        Ok(names.into_iter().collect())
    }

    #[cfg(unix)]
    async fn has_read_checkpoints(&self) -> bool {
        // The device manager starts last, and listens here whatever the root directory.
        tokio::net::UnixStream::connect(self.0.kubelet_dir().join("device-plugins/kubelet.sock")).await.is_ok()
    }

    async fn other_program(&self, pid: u32) -> Option<Program> {
        let exe = self.0.join(format!("proc/{pid}/exe"));
        let path =
            crate::launch::program_of(&self.0, pid).filter(|path| files::name_of(path).starts_with("kubelet"))?;
        let packaged = Some(self.0.join("usr/bin/kubelet")).filter(|file| file.exists());
        let installed = packaged.unwrap_or_else(|| crate::packages::plain::layout::place(&self.0, "kubelet"));
        if same_file::is_same_file(&exe, installed).unwrap_or(false) {
            return None;
        }
        let version = Version::within(&Command::new(exe, ["--version"]).limit(5).run().await.ok()?)?;
        Some(Program { path: path.display().to_string(), version: version.into() })
    }
}
