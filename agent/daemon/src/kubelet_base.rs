//! Learning the base of the kubelet's configuration while node and cluster still agree, long before an upgrade.
//! On a control plane, also which flags came from kubeadm-config.

use std::{sync::Arc, time::Duration};

use nodeagent_host::{
    distribution::Installed,
    kubelet::{self, Merge},
    os, settings,
};
use nodeagent_proto::Result;

use crate::Agent;

const LOOK_EVERY: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

impl Agent {
    /// Says whether it could. An operation keeps the base itself.
    async fn learn_kubelet_base(&self) -> Result<bool> {
        let cluster = self.host.apiserver.kubelet_config().await?;
        let is_control_plane = kubelet::is_control_plane(&self.host.paths);
        let of_kubeadm = if is_control_plane { Some(self.host.apiserver.cluster_config().await) } else { None };
        let _no_new_operation = self.admission.lock().await;
        if !cluster.is_object() || self.current()?.is_some() || !self.host.paths.kubelet_config().exists() {
            return Ok(false);
        }
        Merge::open(&self.host.paths, Some(&cluster))?.record(&self.host.paths)?;
        of_kubeadm.map_or(Ok(()), |config| settings::learn_origins(&self.host.paths, &config?)).map(|()| true)
    }
}

/// Asks the cluster at the agent's start, and whenever someone has written the file, as kubeadm does when run by hand.
pub async fn watch(agent: Arc<Agent>) {
    let (paths, mut seen, mut pause) = (&agent.host.paths, None, LOOK_EVERY);
    loop {
        let stamp = paths.kubelet_config().metadata().ok().map(|file| os::stamp(&file));
        let is_due = stamp.is_some() && stamp != seen && paths.kubeconfig().exists() && !agent.is_running();
        if is_due && Installed::find(paths).is_none() {
            (seen, pause) = match agent.learn_kubelet_base().await {
                Ok(true) => (stamp, LOOK_EVERY),
                _ => (seen, (pause * 2).min(LONGEST_PAUSE)),
            };
        }
        tokio::time::sleep(pause).await;
    }
}
