//! The machine's other services, and which of them still run code that a package has replaced.

use nodeagent_proto::{Context, Result};

use super::{Daemon, systemd::Bus};
use crate::pattern;

/// Programs and libraries, and not the shared memory and caches that are deleted on purpose.
fn has_replaced_code(maps: &str) -> bool {
    pattern(r"(?m)^\S+ r-x\S \S+ \S+ \d+ +/(usr|lib|lib64|bin|sbin|opt)/.* \(deleted\)$").is_match(maps)
}

/// Only a unit's main process counts: a restart leaves containerd's shims and sshd's sessions as they are.
pub async fn list(bus: Bus) -> Result<Vec<Daemon>> {
    let states = ["running", "failed", "auto-restart"];
    let units = bus.manager.list_units_by_patterns(&states, &["*.service"]).await.context("listing services")?;
    let mut found = Vec::new();
    // A getty or a connection's unit holds someone's login, and a transient one their work.
    for (unit, _, _, _, state, ..) in units.into_iter().filter(|it| !pattern(r"^nodeagent|getty|@\d+-").is_match(&it.0))
    {
        let mut properties = bus.properties(&unit).await?;
        if properties.take("Transient") {
            continue;
        }
        let pid: u32 = properties.take("MainPID");
        let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        found.push(Daemon {
            unit,
            refuses_restart: properties.take("RefuseManualStop")
                || properties.take("RefuseManualStart")
                || properties.take::<String>("Type") == "oneshot",
            has_failed: state != "running",
            is_stale: has_replaced_code(&String::from_utf8_lossy(&maps)),
        });
    }
    found.sort_by(|one, other| one.unit.cmp(&other.unit));
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_replaced_code_makes_a_process_stale() {
        let is_stale =
            |rights: &str, file: &str| has_replaced_code(&format!("7f00-7f10 {rights} 00000000 fe:00 42    {file}\n"));
        assert!(is_stale("r-xp", "/usr/lib/libssl.so.3 (deleted)") && is_stale("r-xp", "/usr/bin/a;6777 (deleted)"));
        assert!(!is_stale("r-xp", "/usr/lib/libssl.so.3") && !is_stale("r-xs", "/memfd:jit (deleted)"));
        assert!(!is_stale("r--p", "/usr/lib/locale/locale-archive (deleted)"));
    }
}
