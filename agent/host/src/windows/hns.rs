//! Kubernetes' networks in the Host Networking Service. `nat` is Docker's and containerd's, and stays.

use std::{collections::BTreeSet, net::IpAddr, path::Path};

use async_trait::async_trait;
use nodeagent_proto::{Context, Result};
use serde_json::Value;

use super::powershell::{self, LIST_NETWORKS, REMOVE_NETWORK};
use crate::{
    files,
    network::{self, Configs, Network},
    pattern, unsupported,
};

/// CNIs make a network of this range first, so that the adapter's switch outlives their real one.
const PLACEHOLDER_RANGE: &str = "192.168.255.0/30";

pub struct Hns;

/// Names and ids, with the placeholder last: removing it can drop the machine's connections for a moment.
fn ours(listing: &str) -> Result<Vec<(String, String)>> {
    let all: Vec<Value> =
        serde_json::from_str(listing.trim_start_matches('\u{feff}')).context("reading HNS's networks")?;
    let text = |network: &Value, key: &str| network[key].as_str().unwrap_or_default().to_owned();
    let is_real =
        |network: &&Value| pattern(r"(?i)^(calico|cbr0|vxlan0|flannel\.\d+)$").is_match(&text(network, "Name"));
    // Someone's own Hyper-V switch is often called External too.
    let is_placeholder = |network: &&Value| {
        let mut subnets = network["Subnets"].as_array().into_iter().flatten();
        network["Name"] == "External" && subnets.any(|subnet| subnet["AddressPrefix"] == PLACEHOLDER_RANGE)
    };
    let ours = all.iter().filter(is_real).chain(all.iter().filter(is_placeholder));
    Ok(ours.map(|network| (text(network, "Name"), text(network, "ID"))).collect())
}

#[async_trait]
impl Network for Hns {
    async fn leftovers(&self, _: Configs) -> Result<Vec<String>> {
        let found = ours(&powershell::run(LIST_NETWORKS, "").await?)?;
        Ok(found.into_iter().map(|(name, _)| format!("HNS network {name}")).collect())
    }

    fn needs_reboot(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// For people: a CNI makes its own again.
    async fn back_up(&self, backup: &Path) -> Result<()> {
        files::write(&backup.join("hns-networks.json"), powershell::run(LIST_NETWORKS, "").await?, 0o600)
    }

    async fn restore(&self, _: &Path) -> Result<()> {
        unsupported("put back HNS networks, which their CNI makes when it starts")
    }

    async fn clean(&self, _: Configs) -> Result<()> {
        for (_, id) in ours(&powershell::run(LIST_NETWORKS, "").await?)? {
            powershell::run(REMOVE_NETWORK, &id).await?;
        }
        Ok(())
    }

    async fn chains_by_backend(&self) -> Result<Vec<(String, BTreeSet<String>)>> {
        Ok(Vec::new())
    }

    async fn clean_backend(&self, _: &str) -> Result<()> {
        unsupported("change iptables")
    }

    fn links(&self) -> Result<BTreeSet<String>> {
        Ok(BTreeSet::new())
    }

    async fn remove_link(&self, _: &str) -> Result<()> {
        unsupported("remove an adapter")
    }

    fn bridge_addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(Vec::new())
    }

    async fn answers_echo(&self, address: IpAddr) -> Result<bool> {
        network::answers_echo(address).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_cnis_networks_are_ours_and_its_placeholder_goes_last() {
        let network = |name, id, range| json!({"Name": name, "ID": id, "Subnets": [{"AddressPrefix": range}]});
        let all = json!([
            network("External", "1", PLACEHOLDER_RANGE),
            network("nat", "2", "172.20.0.0/20"),
            network("flannel.4096", "3", "10.244.2.0/24"),
            {"Name": "External", "ID": "4", "Subnets": null},
            network("Calico-lab", "5", "10.1.0.0/24"),
            network("ext", "6", PLACEHOLDER_RANGE),
        ]);
        let ids: Vec<_> = ours(&format!("\u{feff}{all}\r\n")).unwrap().into_iter().map(|(_, id)| id).collect();
        assert_eq!(ids, ["3", "1"]);
        assert!(ours("Zugriff verweigert").is_err());
    }
}
