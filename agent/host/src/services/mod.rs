//! The service manager.

#[cfg(unix)]
mod daemons;
#[cfg(unix)]
mod jobs;
#[cfg(unix)]
mod logind;
#[cfg(unix)]
mod own_unit;
#[cfg(unix)]
mod systemd;
#[cfg(unix)]
mod unit_files;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use futures::stream::BoxStream;
#[cfg(unix)]
pub use jobs::JOB_LOGS;
#[cfg(unix)]
pub(crate) use jobs::run_job;
use nodeagent_proto::{Problem, Result, Service, ServiceAction, Unit, Version};
#[cfg(unix)]
pub use own_unit::{forget_agent, start_agent, stop_agent};
#[cfg(unix)]
pub use systemd::Systemd;
#[cfg(unix)]
pub(crate) use unit_files::Definition;

#[cfg(windows)]
pub(crate) use crate::windows::services::run_job;
use crate::{Say, command::Command, unsupported, windows::Windows};

#[async_trait]
pub trait Services: Send + Sync {
    async fn state(&self, unit: Unit) -> Result<Service>;
    /// Returns when the service manager has finished, which says little about health.
    async fn act(&self, unit: Unit, action: ServiceAction) -> Result<()>;
    /// Takes in changes to the unit's files.
    async fn reload(&self, unit: Unit) -> Result<()>;
    /// The arguments that the unit would start with now, each with the place that it comes from.
    async fn arguments(&self, unit: Unit) -> Result<Vec<Argument>>;
    /// The variables that the unit would start with now.
    async fn environment(&self, unit: Unit) -> Result<BTreeMap<String, String>>;
    async fn logs(&self, unit: Unit, lines: u32, follow: bool) -> Result<BoxStream<'static, String>>;
    /// Waits for programs that an earlier life of the agent left running.
    async fn wait_for_jobs(&self, say: Say<'_>) -> Result<()>;
    async fn stop_jobs(&self) -> Result<()>;

    /// The program that the unit would start now. `None` where only the agent's own layout decides that.
    async fn program(&self, _unit: Unit) -> Result<Option<PathBuf>> {
        Ok(None)
    }

    /// What would keep the service manager from starting the unit's program at all.
    async fn obstacle(&self, _unit: Unit) -> Result<Option<String>> {
        Ok(None)
    }

    /// The system journal's records that one of journalctl's arguments selects.
    fn journal(&self, _selection: &str, _lines: u32, _follow: bool) -> Result<BoxStream<'static, String>> {
        unsupported("read that log")
    }

    /// Of a unit that is only looked at. `None` if it is not installed.
    async fn state_by_name(&self, _unit: &str) -> Result<Option<String>> {
        unsupported("look at other units")
    }

    /// Whether such a unit runs now, and is not set to start at boot.
    async fn is_lost_at_boot(&self, _unit: &str) -> Result<bool> {
        unsupported("look at other units")
    }

    /// Whether such a unit is set to start at boot, and is stopped.
    async fn is_enabled_and_idle(&self, _unit: &str) -> Result<bool> {
        unsupported("look at other units")
    }

    /// Fails if a reboot is known to be refused, or the agent would not start after it.
    async fn check_can_reboot(&self) -> Result<()> {
        unsupported("reboot")
    }

    /// Returns once the shutdown has been accepted.
    async fn reboot(&self) -> Result<()> {
        unsupported("reboot")
    }

    /// Loads a kernel module now.
    async fn load_module(&self, _name: &str) -> Result<()> {
        unsupported("load kernel modules")
    }

    /// Fails unless the running kernel has that module.
    async fn check_module(&self, _name: &str) -> Result<()> {
        unsupported("load kernel modules")
    }

    async fn unload_module(&self, _name: &str) -> Result<()> {
        unsupported("unload kernel modules")
    }

    /// Every service that runs or has failed, but for the agent's own.
    async fn daemons(&self) -> Result<Vec<Daemon>> {
        Ok(Vec::new())
    }

    async fn restart_by_name(&self, _unit: &str) -> Result<()> {
        unsupported("restart other units")
    }

    /// What only a Windows machine has.
    fn windows(&self) -> Option<&dyn Windows> {
        None
    }

    fn own(&self) -> Result<&dyn OwnService> {
        unsupported("update itself")
    }
}

/// The agent's own service, and the guard: a second service, which sees an update through or takes it back.
#[async_trait]
pub trait OwnService: Send + Sync {
    /// Fails unless this process is that service.
    async fn program(&self) -> Result<PathBuf>;
    /// Whether a package manager, or Windows Installer, put it there.
    fn is_packaged(&self) -> bool;
    async fn restart(&self) -> Result<()>;
    /// Has `program` run as the guard, now and after a boot. One that already runs is left alone.
    async fn start_guard(&self, program: &Path) -> Result<()>;
    /// A guard that runs goes on to its end.
    async fn remove_guard(&self) -> Result<()>;

    async fn version_of(&self, program: &Path) -> Result<Version> {
        let said = Command::new(program, ["--version"]).run().await?;
        let version = said.strip_prefix("nodeagent ").and_then(Version::within);
        version.ok_or_else(|| Problem::failed("it does not say that it is nodeagent"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Daemon {
    pub unit: String,
    pub has_failed: bool,
    pub refuses_restart: bool,
    /// It runs a program or library that has since been replaced.
    pub is_stale: bool,
}

impl Daemon {
    /// Restarting these would cut off the network, storage, logins or systemd's own bus, so only a reboot renews them.
    pub fn needs_reboot(&self) -> bool {
        let units = r"^(dbus(-broker)?|systemd-(logind|networkd)|NetworkManager|network(ing)?|ifup@.*|openvswitch.*|ovs.*|iscsid|multipathd|auditd|docker|firewalld|nftables|user@.*|dhcpcd.*|wpa_supplicant.*|openvpn.*|wg-quick@.*|strongswan.*|ipsec|frr|bird.*|keepalived|libvirtd)\.service$";
        self.is_stale && (self.refuses_restart || crate::pattern(units).is_match(&self.unit))
    }
}

/// The argument that makes the agent's program a guard.
pub const GUARD_COMMAND: &str = "guard-update";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Argument {
    pub text: String,
    pub source: String,
}

/// The assignments in a systemd environment file.
pub fn parse_environment(text: &str) -> BTreeMap<String, String> {
    let joined = text.replace("\r\n", "\n").replace("\\\n", "");
    let assignments = joined.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    let unquote = |value: &str| {
        let quoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        quoted.map_or_else(|| value.to_owned(), |inner| inner.replace("\\\"", "\""))
    };
    assignments
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim().into(), unquote(value.trim())))
        .collect()
}

/// Splits a variable's value into arguments, as systemd does for `$NAME`.
pub fn split_words(value: &str) -> Vec<String> {
    shlex::split(value).unwrap_or_else(|| value.split_whitespace().map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn flags_survive_any_quoting_spacing_and_line_ending(
            value in "[a-z0-9=,:/.]{1,12}",
            quote in "[\"']?",
            gap in r" {1,2}| \\\r?\n ?",
            end in r" ?\r?\n?",
        ) {
            let found = parse_environment(&format!("#A=1\nA={quote}--x={value}{gap}--y{gap}{value}{quote}{end}"));
            let flags = crate::kubelet::Flag::parse_all(split_words(&found["A"]));
            let flags: Vec<_> = flags.iter().map(|flag| (&*flag.name, &flag.value)).collect();
            assert_eq!(flags, [("x", &value), ("y", &value)]);
        }
    }

    #[test]
    fn environment_files_are_read_as_people_write_them() {
        let file = "# A=commented\r\nA=\"--x=1 \\\r\n --y=2\"\r\n B = --z 'a b' \n\nC=\nC='last'\n";
        let found = parse_environment(file);
        assert_eq!(split_words(&found["A"]), ["--x=1", "--y=2"]);
        assert_eq!(split_words(&found["B"]), ["--z", "a b"]);
        assert_eq!(found["C"], "last");
        assert_eq!(found.len(), 3);
    }
}
