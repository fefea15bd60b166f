//! The distribution's own timers, which install updates with no drain.

use crate::{Paths, files, pattern};

fn text(paths: &Paths, file: impl AsRef<std::path::Path>) -> String {
    files::read_text(&paths.follow(file)).ok().flatten().unwrap_or_default()
}

fn is_enabled(paths: &Paths, unit: &str) -> bool {
    let units = paths.join("etc/systemd/system");
    let is_masked = std::fs::read_link(units.join(unit)).is_ok_and(|target| target.ends_with("dev/null"));
    !is_masked
        && ["timers", "multi-user"]
            .iter()
            .any(|target| units.join(format!("{target}.target.wants/{unit}")).is_symlink())
}

/// apt reads its parts in order, passes over backups, and reads `apt.conf` last.
fn apt_setting(paths: &Paths, name: &str) -> Option<String> {
    let parts = files::list(&paths.join("etc/apt/apt.conf.d")).unwrap_or_default().into_iter();
    let parts = parts.filter(|part| pattern(r"(?-u)^[-\w]+$|\.conf$").is_match(&files::name_of(part)));
    let all: String =
        parts.map(|part| text(paths, paths.relative(&part)) + "\n").chain([text(paths, "/etc/apt/apt.conf")]).collect();
    pattern(&format!(r#"(?mi)^\s*{name}\s+"([^"]*)""#)).captures_iter(&all).last().map(|found| found[1].into())
}

/// What installs updates by itself here, and the unit to turn off.
pub fn automatic_updater(paths: &Paths) -> Option<(String, &'static str)> {
    let is_on = |name| apt_setting(paths, name).map(|value| !["0", "false", "no", ""].contains(&&*value));
    if paths.join("usr/bin/unattended-upgrade").exists()
        && is_enabled(paths, "apt-daily-upgrade.timer")
        && is_on("APT::Periodic::Unattended-Upgrade") == Some(true)
        && is_on("APT::Periodic::Enable") != Some(false)
    {
        let reboots = if is_on("Unattended-Upgrade::Automatic-Reboot") == Some(true) { " and reboots" } else { "" };
        return Some((format!("unattended-upgrades installs updates{reboots}"), "apt-daily-upgrade.timer"));
    }
    let applies = |file| pattern(r"(?mi)^\s*apply_updates\s*=\s*(yes|true|on|1)\b").is_match(&text(paths, file));
    let units = [
        ("dnf-automatic-install.timer", true),
        ("dnf-automatic.timer", applies("/etc/dnf/automatic.conf")),
        ("dnf5-automatic.timer", applies("/etc/dnf/automatic.conf")),
        ("yum-cron.service", applies("/etc/yum/yum-cron.conf")),
    ];
    let (unit, _) = units.into_iter().find(|(unit, installs)| *installs && is_enabled(paths, unit))?;
    Some((format!("{unit} installs updates"), unit))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn only_a_timer_that_is_on_and_installs_counts() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let write = |file: &str, text: &str| files::write(&paths.join(file), text, 0o644).unwrap();
        let unit = || automatic_updater(&paths).map(|(_, unit)| unit);
        write("usr/bin/unattended-upgrade", "");
        write("etc/apt/apt.conf.d/20auto-upgrades", "APT::Periodic::Unattended-Upgrade \"1\";");
        write("etc/systemd/system/timers.target.wants/.keep", "");
        assert_eq!(unit(), None);
        for timer in ["apt-daily-upgrade.timer", "dnf-automatic.timer"] {
            std::os::unix::fs::symlink("/lib/x", paths.join("etc/systemd/system/timers.target.wants").join(timer))
                .unwrap();
        }
        write("etc/apt/apt.conf.d/99off.bak", "APT::Periodic::Unattended-Upgrade \"0\";");
        assert_eq!(unit(), Some("apt-daily-upgrade.timer"));
        write("etc/apt/apt.conf.d/99off", "APT::Periodic::Unattended-Upgrade \"0\";");
        write("etc/dnf/automatic.conf", "# apply_updates = yes\napply_updates = no\n");
        assert_eq!(unit(), None);
        write("etc/dnf/automatic.conf", "apply_updates=True\n");
        assert_eq!(unit(), Some("dnf-automatic.timer"));
    }
}
