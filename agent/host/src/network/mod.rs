//! Network state that Kubernetes and its CNI own, and nothing else.

mod iptables;
mod links;
mod owners;

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use nodeagent_proto::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{
    Paths,
    archive::copy_entry,
    command::{self, Command},
    files,
    mounts::{MountTable, Mounts},
};

/// Which files in `/etc/cni/net.d` a cleanup removes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Configs {
    /// The machine is leaving its cluster.
    All,
    /// It stays, so it keeps every file that no DaemonSet is known to write again.
    Rewritten,
}

#[async_trait]
pub trait Network: Send + Sync {
    /// What a cleanup would remove now, in words.
    async fn leftovers(&self, configs: Configs) -> Result<Vec<String>>;
    /// Copies rules and files into `backup`, which exists.
    async fn back_up(&self, backup: &Path) -> Result<()>;
    async fn clean(&self, configs: Configs) -> Result<()>;
    /// The pod bridge's addresses, which outlive a change of podCIDR.
    fn bridge_addresses(&self) -> Result<Vec<IpAddr>>;
    async fn answers_echo(&self, address: IpAddr) -> Result<bool>;
}

pub struct Netfilter(pub Paths);

enum Leftover {
    Rules { backend: String, removal: iptables::Removal },
    NftTable(String),
    Ipset(String),
    Link(String),
    File(PathBuf),
}

/// What an optional tool prints. Without the tool, or the kernel's support for it, there is nothing to clean.
async fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    if command::find(program).is_none() {
        return Ok(String::new());
    }
    Ok(Command::new(program, arguments).output().await?.stdout)
}

impl Netfilter {
    fn foreign_networks(&self) -> Result<Vec<String>> {
        let configs = files::list(&self.0.cni_configs())?.into_iter();
        let foreign = configs.filter(|path| owners::FOREIGN_CONFIGS.is_match(&files::name_of(path)));
        let name =
            |path: PathBuf| Some(files::read_json::<serde_json::Value>(&path).ok()??["name"].as_str()?.to_owned());
        Ok(foreign.filter_map(name).collect())
    }

    fn files(&self, configs: Configs, foreign: &[String]) -> Result<Vec<PathBuf>> {
        let mut found = files::list(&self.0.cni_configs())?;
        found.retain(|path| match configs {
            Configs::All => !owners::FOREIGN_CONFIGS.is_match(&files::name_of(path)) && !path.is_dir(),
            Configs::Rewritten => owners::REWRITTEN_CONFIGS.is_match(&files::name_of(path)),
        });
        // Address leases are in a directory named after the network; cached results begin with its name.
        for state in ["networks", "results"].map(|dir| self.0.cni_state().join(dir)) {
            let is_foreign =
                |name: &str| foreign.iter().any(|network| name == network || name.starts_with(&format!("{network}-")));
            found.extend(files::list(&state)?.into_iter().filter(|path| !is_foreign(&files::name_of(path))));
        }
        // Calico mounts the cgroup tree inside its directory, and that must not be walked into.
        let mounts = MountTable.all()?;
        let directories = owners::OWNERS.iter().flat_map(|owner| owner.directories).map(|dir| self.0.join(dir));
        found.extend(directories.filter(|dir| dir.exists() && !mounts.iter().any(|mount| mount.starts_with(dir))));
        Ok(found)
    }

    /// In the order of removal: an ipset cannot go while a rule names it.
    async fn survey(&self, configs: Configs) -> Result<Vec<Leftover>> {
        let (foreign, mut found) = (self.foreign_networks()?, Vec::new());
        for backend in iptables::backends() {
            let removal = iptables::removal(&iptables::save(&backend).await?, &foreign);
            if !removal.script.is_empty() {
                found.push(Leftover::Rules { backend, removal });
            }
        }
        let tables = ask("nft", &["list", "tables"]).await?;
        let tables = tables.lines().filter_map(|line| line.strip_prefix("table "));
        let is_ours = |table: &&str| {
            owners::NFT_TABLES.is_match(table) && (foreign.is_empty() || !owners::PLUGIN_TABLES.is_match(table))
        };
        found.extend(tables.filter(is_ours).map(|table| Leftover::NftTable(table.into())));
        let sets = ask("ipset", &["list", "-name"]).await?;
        found.extend(sets.lines().filter(|set| owners::IPSETS.is_match(set)).map(|set| Leftover::Ipset(set.into())));
        found.extend(links::names()?.into_iter().filter(|link| owners::LINKS.is_match(link)).map(Leftover::Link));
        found.extend(self.files(configs, &foreign)?.into_iter().map(Leftover::File));
        Ok(found)
    }
}

#[async_trait]
impl Network for Netfilter {
    async fn leftovers(&self, configs: Configs) -> Result<Vec<String>> {
        let results = self.0.cni_state().join("results");
        let describe = |leftover: &Leftover| match leftover {
            Leftover::Rules { backend, removal } => {
                format!("{} chains and {} jumps in {backend}", removal.chains, removal.rules)
            }
            Leftover::NftTable(table) => format!("nftables table {table}"),
            Leftover::Ipset(set) => format!("ipset {set}"),
            Leftover::Link(link) => format!("link {link}"),
            Leftover::File(path) if path.starts_with(&results) => format!("cached results in {}", results.display()),
            Leftover::File(path) => path.display().to_string(),
        };
        let mut described: Vec<_> = self.survey(configs).await?.iter().map(describe).collect();
        described.dedup();
        Ok(described)
    }

    async fn back_up(&self, backup: &Path) -> Result<()> {
        for backend in iptables::backends() {
            files::write(&backup.join(format!("{backend}.rules")), iptables::save(&backend).await?, 0o600)?;
        }
        files::write(&backup.join("nftables.rules"), ask("nft", &["list", "ruleset"]).await?, 0o600)?;
        files::write(&backup.join("ipset.rules"), ask("ipset", &["save"]).await?, 0o600)?;
        let configs = files::list(&self.0.cni_configs())?;
        configs.iter().try_for_each(|config| copy_entry(config, &backup.join("net.d").join(files::name_of(config))))
    }

    async fn clean(&self, configs: Configs) -> Result<()> {
        for leftover in self.survey(configs).await? {
            match leftover {
                Leftover::Rules { backend, removal } => iptables::apply(&backend, &removal.script).await?,
                Leftover::NftTable(table) => {
                    drop(Command::new("nft", ["delete", "table"]).args(table.split(' ')).run().await?)
                }
                Leftover::Ipset(set) => drop(Command::new("ipset", ["destroy", &set]).run().await?),
                Leftover::Link(link) => links::delete(&link).await?,
                Leftover::File(path) => files::remove(&path)?,
            }
        }
        Ok(())
    }

    fn bridge_addresses(&self) -> Result<Vec<IpAddr>> {
        links::addresses("cni0")
    }

    async fn answers_echo(&self, address: IpAddr) -> Result<bool> {
        let kind = if address.is_ipv4() { surge_ping::ICMP::V4 } else { surge_ping::ICMP::V6 };
        let client = surge_ping::Client::new(&surge_ping::Config::builder().kind(kind).build())
            .context("opening an ICMP socket")?;
        let mut pinger = client.pinger(address, surge_ping::PingIdentifier(rand::random())).await;
        Ok(pinger.timeout(Duration::from_secs(1)).ping(surge_ping::PingSequence(0), b"nodeagent").await.is_ok())
    }
}
