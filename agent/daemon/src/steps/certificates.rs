//! Renewing a control plane's certificates, and a kubelet's.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Host, addresses, certificates,
    control_plane::{COMPONENTS, StaticPod},
    files, kubeadm,
    kubelet::{self, Credentials},
    owned,
};
use nodeagent_proto::{Effect, Problem, Result, ServiceAction};
use serde::{Deserialize, Serialize};

use super::{
    DONE, MINUTE, Machine,
    control_plane::{check_health, remove_components},
    patiently,
    reset::back_up_files,
    service::start_kubelet,
};

impl Machine {
    async fn write_signing_config(&self) -> Result<PathBuf> {
        let (host, file) = (&self.host, self.state.work().join("signing.yaml"));
        // It has only the lifetime and the kind of key to add, and may be down for want of these certificates.
        let cluster = tokio::time::timeout(Duration::from_secs(5), host.apiserver.cluster_config()).await;
        let cluster = cluster.ok().and_then(Result::ok).unwrap_or_default();
        let config = kubeadm::offline_configuration(
            &host.paths,
            host.kubeadm.version().await?,
            &cluster,
            &serde_json::json!({}),
        )?;
        files::write(&file, config, 0o600).map(|()| file)
    }
}

#[derive(Serialize, Deserialize)]
pub struct RenewCertificates {}

impl Action for RenewCertificates {
    type Context = Machine;
    const NAME: &'static str = "renew-certificates";

    fn summary(&self) -> String {
        "Have kubeadm renew the control plane's certificates and kubeconfigs".into()
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, _: &Notes) -> StepResult {
        let paths = &machine.host.paths;
        let backup = paths.copy_at(back_up_files(machine).await?);
        let (all, mut earlier) = (certificates::renewable(paths), Vec::new());
        for file in &all {
            // kubeadm writes in place, so a power cut can leave it nothing to renew from.
            if !matches!(certificates::read(paths, file), Ok(Some(_)))
                && let Some(saved) = files::read(&backup.join(paths.relative(file)))?
            {
                files::rewrite(file, saved)?;
            }
            earlier.push(certificates::read(paths, file)?.map(|facts| facts.serial));
        }
        let renewed = machine.host.kubeadm.renew_certificates(&machine.write_signing_config().await?).await;
        owned::sync(paths).and(renewed)?;
        for (file, earlier) in all.iter().zip(earlier) {
            if certificates::read(paths, file)?.is_some_and(|now| now.has_expired() || Some(now.serial) == earlier) {
                return Err(Problem::failed(format!("kubeadm has not renewed {}", paths.show(file))).into());
            }
        }
        DONE
    }
}

/// Where each of the node's servers listens, and the file that it must present.
async fn servers(host: &Host) -> Result<[Option<(SocketAddr, PathBuf)>; 2]> {
    let (paths, mut etcd) = (&host.paths, None);
    if let Some(pod) = StaticPod::read(paths, "etcd")? {
        let urls = pod.flag("advertise-client-urls").unwrap_or_default();
        etcd = addresses::of_url(urls.split(',').next().unwrap_or_default()).await.pop().zip(pod.file("cert-file"));
    }
    let apiserver =
        StaticPod::read(paths, "kube-apiserver")?.and_then(|pod| pod.address().zip(pod.file("tls-cert-file")));
    Ok([etcd, apiserver])
}

pub async fn check_serves(host: &Host, address: SocketAddr, file: &Path) -> Result<()> {
    let (stored, served) =
        (certificates::read(&host.paths, &host.paths.join(file))?, host.apiserver.served_at(address).await?);
    match stored {
        Some(stored) if stored.serial == served.serial && !served.has_expired() => Ok(()),
        _ => Err(Problem::failed(format!(
            "{address} serves a certificate that is not {}, or has expired",
            file.display()
        ))),
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReloadCertificates {}

impl Action for ReloadCertificates {
    type Context = Machine;
    const NAME: &'static str = "reload-certificates";

    fn summary(&self) -> String {
        "Restart the apiserver, controller manager and scheduler, and see the new certificates served".into()
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let servers = servers(host).await?;
        // etcd reads its files for each connection, so one that works is left running, and keeps its vote.
        let etcd_has_them = match &servers[0] {
            Some((address, file)) => check_serves(host, *address, file).await.is_ok(),
            None => true,
        };
        start_kubelet(host, ServiceAction::Start, notes).await?;
        let due = &COMPONENTS[..if etcd_has_them { 3 } else { 4 }];
        remove_components(host, &kubelet::cri_socket(&host.paths), due, notes).await?;
        let is_done = || async {
            check_health(host).await?;
            for (address, file) in servers.iter().flatten() {
                check_serves(host, *address, file).await?;
            }
            Ok(())
        };
        patiently(MINUTE * 5, notes, is_done).await.map_err(|problem| {
            problem
                .state("the certificates are renewed")
                .remedy("`nodeagent doctor` on this node says what else is wrong")
        })?;
        DONE
    }
}

#[derive(Serialize, Deserialize)]
pub struct RenewKubelet {
    pub node_name: String,
    pub client: bool,
    pub serving: bool,
    pub endpoint: Option<String>,
}

impl Action for RenewKubelet {
    type Context = Machine;
    const NAME: &'static str = "renew-kubelet";

    fn summary(&self) -> String {
        match (self.client, self.serving) {
            (true, true) => "Renew the kubelet's client and serving certificates, and restart it",
            (true, false) => "Renew the kubelet's client certificate, and restart it",
            _ => "Restart the kubelet with a new serving certificate",
        }
        .into()
    }

    fn effect(&self) -> Effect {
        Effect::Disrupts
    }

    fn deadline(&self) -> Duration {
        MINUTE * 10
    }

    async fn run(&self, machine: &Machine, notes: &Notes) -> StepResult {
        let (host, paths) = (&machine.host, &machine.host.paths);
        let is_overdue =
            Credentials::read(paths)?.map(|it| it.facts()).transpose()?.is_some_and(|it| certificates::is_overdue(&it));
        if self.client && is_overdue {
            let pem = if kubelet::is_control_plane(paths) {
                // Its apiserver needs this kubelet in order to start.
                host.kubeadm.issue_for_kubelet(&machine.write_signing_config().await?, &self.node_name).await?
            } else {
                let ((key, request), token) = (nodeagent_pki::kubelet_request(&self.node_name)?, machine.token()?);
                let ask = || host.apiserver.certify(self.endpoint.as_deref(), &token, &request);
                patiently(MINUTE, notes, ask).await? + &key
            };
            Credentials::replace(paths, &pem)?;
        }
        if let Some(file) = certificates::worn_serving_certificate(paths).filter(|_| self.serving) {
            // With only one of the two, a kubelet refuses to start.
            [file.with_extension("key"), file].iter().try_for_each(|file| files::remove(file))?;
        }
        start_kubelet(host, ServiceAction::Restart, notes).await?;
        if !kubelet::is_control_plane(paths) {
            patiently(MINUTE, notes, || host.apiserver.node(&self.node_name)).await?;
        }
        DONE
    }
}
