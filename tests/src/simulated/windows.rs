//! The simulated machine as a Windows node.

use async_trait::async_trait;
use nodeagent_host::windows::{Facts, WINS, Windows};
use nodeagent_proto::{Result, Unit};

use super::SimulatedMachine;

impl SimulatedMachine {
    /// A sound Server 2022. One that has joined was prepared by the older upstream script.
    pub fn make_windows(&self) {
        let is_joined = self.paths.kubeconfig().exists();
        ["k/kubeadm.exe", "k/kubelet.exe", "k/notes.txt"].iter().for_each(|file| self.write(file, ""));
        let mut parts = self.parts();
        (parts.lacks_kubelet_service, parts.has_wins, parts.has_firewall_rule) = (!is_joined, is_joined, is_joined);
        parts.windows = Some(Facts {
            is_server: true,
            build: 20348,
            cpus: 2,
            memory_bytes: 2 << 30,
            has_containers_feature: true,
            syncs_time: true,
            ..Facts::default()
        });
    }
}

#[async_trait]
impl Windows for SimulatedMachine {
    fn facts(&self) -> Result<Facts> {
        Ok(self.parts().windows.clone().unwrap_or_default())
    }

    async fn source_address(&self, _: &str) -> Result<std::net::IpAddr> {
        Ok([192, 0, 2, 11].into())
    }

    fn dependents(&self, _: Unit) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn check_can_create(&self, _: Unit) -> Result<()> {
        Ok(())
    }

    async fn create_service(&self, _: Unit) -> Result<()> {
        self.parts().lacks_kubelet_service = false;
        Ok(())
    }

    async fn delete_service(&self, name: &str) -> Result<()> {
        if name == WINS {
            self.parts().has_wins = false;
        } else {
            self.stop_kubelet();
            self.parts().lacks_kubelet_service = true;
        }
        Ok(())
    }

    async fn set_firewall_rule(&self, is_wanted: bool) -> Result<()> {
        self.parts().has_firewall_rule = is_wanted;
        Ok(())
    }
}
