//! Finding what is ours on the machine, and removing one such thing.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use nodeagent_proto::Result;

use super::{Configs, cni, iptables, ipvs, links, owners, routes};
use crate::{
    Paths,
    command::{self, Command},
    files,
    mounts::{MountTable, Mounts},
    processes,
};

pub enum Leftover {
    Rules { backend: String, removal: iptables::Removal },
    NftTable(String),
    VirtualServer(ipvs::Server),
    Ipset(String),
    Route(routes::Route),
    Namespace(PathBuf),
    Link(String),
    File(PathBuf),
}

/// What an optional tool prints. Without the tool, or the kernel's support for it, there is nothing to clean.
pub async fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    if command::find(program).is_none() {
        return Ok(String::new());
    }
    Ok(Command::new(program, arguments).output().await?.stdout)
}

pub fn foreign_networks(paths: &Paths) -> Result<Vec<String>> {
    let configs = cni::configs(&paths.cni_configs())?.into_iter();
    Ok(configs.filter(|config| config.is_foreign && !config.network.is_empty()).map(|config| config.network).collect())
}

fn our_files(paths: &Paths, configs: Configs, foreign: &[String]) -> Result<Vec<PathBuf>> {
    let mut found = files::list(&paths.cni_configs())?;
    found.retain(|path| match configs {
        Configs::All => !owners::FOREIGN_CONFIGS.is_match(&files::name_of(path)) && !path.is_dir(),
        Configs::Rewritten => owners::REWRITTEN_CONFIGS.is_match(&files::name_of(path)),
    });
    // Address leases are in a directory named after the network; cached results begin with its name.
    for state in ["networks", "results"].map(|dir| paths.cni_state().join(dir)) {
        let is_foreign =
            |name: &str| foreign.iter().any(|network| name == network || name.starts_with(&format!("{network}-")));
        found.extend(files::list(&state)?.into_iter().filter(|path| !is_foreign(&files::name_of(path))));
    }
    // Calico mounts the cgroup tree inside its directory, and that must not be walked into.
    let mounts = MountTable.all()?;
    let is_plain =
        |dir: &PathBuf| dir.canonicalize().is_ok_and(|real| !mounts.iter().any(|mount| mount.starts_with(&real)));
    found.extend(owners::OWNERS.iter().flat_map(|owner| owner.directories).map(|dir| paths.join(dir)).filter(is_plain));
    Ok(found)
}

/// Other engines name theirs the same way, so one with a process in it is never ours to take.
fn empty_namespaces(paths: &Paths) -> Result<Vec<PathBuf>> {
    let mut found = files::list(&paths.join("run/netns"))?;
    found.retain(|path| owners::NAMESPACES.is_match(&files::name_of(path)));
    if !found.is_empty() {
        let in_use = processes::network_namespaces(paths);
        found.retain(|path| path.metadata().is_ok_and(|file| !in_use.contains(&file.ino())));
    }
    Ok(found)
}

async fn virtual_servers(paths: &Paths) -> Result<Vec<ipvs::Server>> {
    // Running ipvsadm would load the module.
    if !paths.join("proc/net/ip_vs").exists() {
        return Ok(Vec::new());
    }
    let (saved, ipsets) = (ask("ipvsadm", &["--save", "--numeric"]).await?, ask("ipset", &["save"]).await?);
    Ok(ipvs::ours(&saved, &links::addresses(owners::IPVS_LINK)?, &ipsets))
}

/// In the order of removal: an ipset cannot go while a rule names it, and the last things tell whose the first are.
pub async fn survey(paths: &Paths, configs: Configs) -> Result<Vec<Leftover>> {
    let (foreign, mut found) = (foreign_networks(paths)?, Vec::new());
    for backend in iptables::backends(paths) {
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
    found.extend(virtual_servers(paths).await?.into_iter().map(Leftover::VirtualServer));
    let sets = ask("ipset", &["list", "-name"]).await?;
    found.extend(sets.lines().filter(|set| owners::IPSETS.is_match(set)).map(|set| Leftover::Ipset(set.into())));
    found.extend(routes::ours(paths).await?.into_iter().map(Leftover::Route));
    found.extend(empty_namespaces(paths)?.into_iter().map(Leftover::Namespace));
    found.extend(links::names()?.into_iter().filter(|link| owners::LINKS.is_match(link)).map(Leftover::Link));
    found.extend(our_files(paths, configs, &foreign)?.into_iter().map(Leftover::File));
    Ok(found)
}

/// What no running system lets us take away.
pub fn needs_reboot(paths: &Paths) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for owner in &owners::OWNERS {
        let pinned = owner.bpf_pins.iter().find(|pin| paths.join(pin).exists());
        found.extend(pinned.map(|pin| format!("{}'s BPF programs and maps, pinned at {pin}", owner.name)));
    }
    if paths.join("var/lib/calico").exists() && !links::addresses("tunl0")?.is_empty() {
        found.push("Calico's address on tunl0, a link that belongs to the ipip module".into());
    }
    if links::names()?.contains(owners::IPVS_LINK)
        && paths.join("proc/net/ip_vs").exists()
        && command::find("ipvsadm").is_none()
    {
        found.push("kube-proxy's IPVS servers, since ipvsadm is not installed".into());
    }
    Ok(found)
}

impl Leftover {
    pub fn describe(&self, paths: &Paths) -> String {
        let results = paths.cni_state().join("results");
        match self {
            Self::Rules { backend, removal } => {
                format!("{} chains and {} jumps in {backend}", removal.chains, removal.rules)
            }
            Self::NftTable(table) => format!("nftables table {table}"),
            Self::VirtualServer(_) => "kube-proxy's IPVS servers".into(),
            Self::Ipset(set) => format!("ipset {set}"),
            Self::Route(route) => format!("the route to {}", route.destination),
            Self::Namespace(path) => format!("namespace {}", files::name_of(path)),
            Self::Link(link) => format!("link {link}"),
            Self::File(path) if path.starts_with(&results) => format!("cached results in {}", results.display()),
            Self::File(path) => path.display().to_string(),
        }
    }

    pub async fn remove(self) -> Result<()> {
        match self {
            Self::Rules { backend, removal } => iptables::apply(&backend, &removal.script).await,
            Self::NftTable(table) => {
                Command::new("nft", ["delete", "table"]).args(table.split(' ')).run().await.map(drop)
            }
            Self::VirtualServer((flag, address)) => {
                Command::new("ipvsadm", ["-D", &flag, &address.to_string()]).run().await.map(drop)
            }
            Self::Ipset(set) => Command::new("ipset", ["destroy", &set]).run().await.map(drop),
            Self::Route(route) => routes::delete(route).await,
            Self::Namespace(path) => MountTable.unmount(&path).await.and_then(|()| files::remove(&path)),
            Self::Link(link) => links::delete(&link).await,
            Self::File(path) => files::remove(&path),
        }
    }
}
