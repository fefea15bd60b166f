//! What the registry knows of the machine and its services. It is the same in every language.

use std::collections::BTreeMap;

use nodeagent_proto::{Context, Result};
use windows_registry::{Key, LOCAL_MACHINE};

use crate::services::parse_environment;

const SERVICES: &str = r"SYSTEM\CurrentControlSet\Services";

fn open(path: &str) -> Option<Key> {
    LOCAL_MACHINE.open(path).ok()
}

/// The one that the kubelet reports.
pub fn boot_id() -> Option<String> {
    let key = open(r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management\PrefetchParameters")?;
    key.get_u32("BootId").ok().map(|id| id.to_string())
}

pub fn machine_id() -> Option<String> {
    open(r"SOFTWARE\Microsoft\Cryptography")?.get_string("MachineGuid").ok()
}

pub fn pending_reboot() -> Option<&'static str> {
    let askers = [
        ("a feature or an update", r"Component Based Servicing\RebootPending"),
        ("Windows Update", r"WindowsUpdate\Auto Update\RebootRequired"),
    ];
    let asks = |key: &str| open(&format!(r"SOFTWARE\Microsoft\Windows\CurrentVersion\{key}")).is_some();
    askers.into_iter().find(|(_, key)| asks(key)).map(|(who, _)| who)
}

/// Whether it is a Server, its build, and its patch level.
pub fn release() -> Result<(bool, u32, u32)> {
    let key =
        LOCAL_MACHINE.open(r"SOFTWARE\Microsoft\Windows NT\CurrentVersion").context("reading Windows' version")?;
    let build =
        key.get_string("CurrentBuildNumber").context("reading Windows' build")?.parse().context("Windows' build")?;
    let is_server = key.get_string("InstallationType").is_ok_and(|kind| kind.starts_with("Server"));
    Ok((is_server, build, key.get_u32("UBR").unwrap_or(0)))
}

pub fn time_sync_is_off() -> bool {
    let kind = open(&format!(r"{SERVICES}\W32Time\Parameters")).and_then(|key| key.get_string("Type").ok());
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case("NoSync"))
}

fn list(service: &str, value: &str) -> Vec<String> {
    open(&format!(r"{SERVICES}\{service}")).and_then(|key| key.get_multi_string(value).ok()).unwrap_or_default()
}

pub fn environment(service: &str) -> BTreeMap<String, String> {
    // The second is NSSM's.
    let all = [list(service, "Environment"), list(&format!(r"{service}\Parameters"), "AppEnvironmentExtra")];
    parse_environment(&all.concat().join("\n\n"))
}

/// The services that need this one, each before any that it needs itself.
pub fn dependents(service: &str) -> Result<Vec<String>> {
    let all = LOCAL_MACHINE.open(SERVICES).context("listing services")?;
    let needs: Vec<_> =
        all.keys().context("listing services")?.map(|name| (list(&name, "DependOnService"), name)).collect();
    let mut found = vec![service.to_owned()];
    // Windows refuses a cycle; the bound is for a registry that was edited by hand.
    for at in 0..1000 {
        let Some(needed) = found.get(at).cloned() else { break };
        let direct = needs.iter().filter(|(needs, _)| needs.iter().any(|name| name.eq_ignore_ascii_case(&needed)));
        found.extend(direct.map(|(_, name)| name.clone()));
    }
    let mut seen = std::collections::HashSet::from([service.to_owned()]);
    Ok(found.into_iter().rev().filter(|name| seen.insert(name.clone())).collect())
}
