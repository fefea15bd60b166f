//! From `/proc`.

use std::{collections::BTreeMap, os::unix::fs::MetadataExt};

use procfs::{
    net::TcpState,
    process::{FDTarget, Process},
};

use super::Holder;
use crate::Paths;

fn one(paths: &Paths, pid: impl std::fmt::Display) -> Option<Process> {
    Process::new_with_root(paths.join(format!("proc/{pid}")).canonicalize().ok()?).ok()
}

fn all(paths: &Paths) -> impl Iterator<Item = Process> + use<> {
    procfs::process::all_processes_with_root(paths.join("proc")).into_iter().flatten().flatten()
}

/// Who listens on a TCP port. `likely` is looked at first, which spares a busy node the search.
pub fn listener(paths: &Paths, port: u16, likely: Option<u32>) -> Option<Holder> {
    let own = one(paths, "self")?;
    let sockets = [own.tcp(), own.tcp6()].into_iter().flatten().flatten();
    let sockets = sockets.filter(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port);
    let inodes: Vec<_> = sockets.map(|socket| socket.inode).collect();
    inodes.first()?;
    let holds = |process: &Process| {
        let mut open = process.fd().into_iter().flatten().flatten();
        open.any(|file| matches!(file.target, FDTarget::Socket(inode) if inodes.contains(&inode)))
    };
    let Some(process) = likely.and_then(|pid| one(paths, pid)).into_iter().chain(all(paths)).find(holds) else {
        return Some(Holder::default());
    };
    let groups = process.cgroups().map(|groups| groups.0).unwrap_or_default();
    let mut units = groups.iter().flat_map(|group| group.pathname.rsplit('/'));
    Some(Holder {
        pid: process.pid.try_into().ok(),
        name: process.stat().map(|stat| stat.comm).unwrap_or_default(),
        unit: units.find(|name| name.ends_with(".service") || name.ends_with(".scope")).map(Into::into),
    })
}

pub fn is_stopped(paths: &Paths, pid: u32) -> bool {
    one(paths, pid).and_then(|process| process.stat().ok()).is_some_and(|stat| matches!(stat.state, 'T' | 't'))
}

pub fn own_environment(paths: &Paths) -> BTreeMap<String, String> {
    let variables = one(paths, "self").and_then(|process| process.environ().ok()).unwrap_or_default();
    variables
        .into_iter()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
}

pub fn is_running(paths: &Paths, program: &str) -> bool {
    all(paths).any(|process| process.stat().is_ok_and(|stat| stat.comm == program))
}

/// Inode numbers of the network namespaces that have a process in them.
pub fn network_namespaces(paths: &Paths) -> Vec<u64> {
    let namespace = |process: Process| paths.join(format!("proc/{}/ns/net", process.pid)).metadata().ok();
    all(paths).filter_map(namespace).map(|file| file.ino()).collect()
}
