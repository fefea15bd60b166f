//! Kernel settings, modules and swap: as they are now, and as the next boot will have them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use nodeagent_proto::{Context, Problem, Result};

use crate::{Paths, files};

pub const FORWARDING: &str = "net.ipv4.ip_forward";
pub const BRIDGE_NETFILTER: &str = "net.bridge.bridge-nf-call-iptables";
const OUR_SYSCTL_FILE: &str = "/etc/sysctl.d/zz-nodeagent.conf";
const SYSTEMD_PREFIXES: [&str; 5] = ["/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc"];

/// Empty for a file that is missing, or that [`unreadable`] names.
fn text(paths: &Paths, file: impl AsRef<Path>) -> String {
    files::read_text(&paths.follow(file)).ok().flatten().unwrap_or_default()
}

fn live_lines(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['#', ';']))
}

/// A `.d` directory's files in the order that they apply. One in `/etc` hides its namesakes. systemd reads
/// `/etc/sysctl.conf` and `/etc/modules` only through a link among these.
fn drop_ins(paths: &Paths, name: &str) -> Vec<PathBuf> {
    let mut found = BTreeMap::new();
    for dir in SYSTEMD_PREFIXES.map(|top| PathBuf::from(top).join(name)) {
        let names = files::list(&paths.join(&dir)).unwrap_or_default().into_iter().map(|path| files::name_of(&path));
        found.extend(names.filter(|name| name.ends_with(".conf")).map(|name| (name.clone(), dir.join(name))));
    }
    found.into_values().collect()
}

/// What this module's answers rest on, and could not be read.
pub fn unreadable(paths: &Paths) -> Vec<Problem> {
    let names = ["sysctl.d", "modules-load.d"];
    let dirs = names.iter().flat_map(|name| SYSTEMD_PREFIXES.map(|top| paths.join(top).join(name)));
    let plain = ["/etc/fstab", "/proc/swaps", "/proc/modules", "/etc/systemd/zram-generator.conf"].map(PathBuf::from);
    let read = names.iter().flat_map(|name| drop_ins(paths, name)).chain(plain);
    let of_files = read.filter_map(|file| files::read(&paths.follow(file)).err());
    dirs.filter_map(|dir| files::list(&dir).err()).chain(of_files).collect()
}

/// In a key, a slash stands for a dot in a name, as in `eth0/100`.
pub(crate) fn live_file(paths: &Paths, key: &str) -> PathBuf {
    paths.join("proc/sys").join(key.split('.').map(|name| name.replace('/', ".")).collect::<Vec<_>>().join("/"))
}

/// `None` if the kernel has no such setting.
pub fn sysctl(paths: &Paths, key: &str) -> Option<String> {
    files::read_text(&live_file(paths, key)).ok()?.map(|value| value.trim().to_owned())
}

fn assigned<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let is_key = |name: &str| {
        let name = name.trim().trim_start_matches('-').replace('/', ".");
        name == key.replace('/', ".")
            || (key == FORWARDING && ["net.ipv4.conf.all.forwarding", "net.ipv4.conf.*.forwarding"].contains(&&*name))
    };
    let (_, value) = live_lines(text).filter_map(|line| line.split_once('=')).rfind(|(name, _)| is_key(name))?;
    value.split('#').next().map(str::trim).filter(|value| !value.is_empty())
}

/// The value, and the file that wins.
pub fn sysctl_at_boot(paths: &Paths, key: &str) -> Option<(String, PathBuf)> {
    sysctl_among(paths, key, |_| true)
}

/// The same, of the files that `count`.
pub(crate) fn sysctl_among(paths: &Paths, key: &str, counts: impl Fn(&Path) -> bool) -> Option<(String, PathBuf)> {
    let in_order = drop_ins(paths, "sysctl.d").into_iter().filter(|file| counts(file));
    in_order.rev().find_map(|file| Some((assigned(&text(paths, &file), key)?.to_owned(), file)))
}

/// Whether [`enable_sysctl`] can override a file, which goes by their names.
pub fn can_override(file: &Path) -> bool {
    file.file_name() <= Path::new(OUR_SYSCTL_FILE).file_name()
}

/// Turns a setting on, now and at every boot. No other file is edited.
pub fn enable_sysctl(paths: &Paths, key: &str) -> Result<()> {
    if sysctl_at_boot(paths, key).is_none_or(|(value, _)| value != "1") {
        let (before, line) = (text(paths, OUR_SYSCTL_FILE), format!("{key} = 1"));
        let lines: Vec<_> = before.lines().filter(|kept| *kept != line).chain([&*line, ""]).collect();
        files::write(&paths.join(OUR_SYSCTL_FILE), lines.join("\n"), 0o644)?;
    }
    std::fs::write(live_file(paths, key), "1").context(format!("setting {key}"))
}

/// Whether a module that is loaded now would be missing after a reboot. One that is built in is not listed as loaded.
pub fn module_is_lost_at_boot(paths: &Paths, module: &str) -> bool {
    let names_it = |file: PathBuf| {
        live_lines(&text(paths, file))
            .any(|line| line.split_whitespace().next().is_some_and(|name| name.replace('-', "_") == module))
    };
    names_it("/proc/modules".into()) && !drop_ins(paths, "modules-load.d").into_iter().any(names_it)
}

pub fn load_module_at_boot(paths: &Paths, module: &str) -> Result<()> {
    files::write(&paths.join(format!("etc/modules-load.d/nodeagent-{module}.conf")), format!("{module}\n"), 0o644)
}

/// Differs after each boot.
pub fn id(paths: &Paths) -> String {
    #[cfg(windows)]
    if let Some(id) = crate::windows::registry::boot_id() {
        return id;
    }
    text(paths, "/proc/sys/kernel/random/boot_id").trim().to_owned()
}

/// Differs after the machine is installed afresh.
pub fn machine_id(paths: &Paths) -> String {
    #[cfg(windows)]
    if let Some(id) = crate::windows::registry::machine_id() {
        return id;
    }
    text(paths, "/etc/machine-id").trim().to_owned()
}

pub fn active_swap(paths: &Paths) -> Vec<String> {
    text(paths, "/proc/swaps")
        .lines()
        .skip(1)
        .filter_map(|line| line.split_whitespace().next())
        .map(Into::into)
        .collect()
}

/// Where swap is set to come from at the next boot.
pub fn swap_at_boot(paths: &Paths) -> Vec<String> {
    let units = paths.join("etc/systemd/system");
    if std::fs::read_link(units.join("swap.target")).is_ok_and(|target| target.ends_with("dev/null")) {
        return Vec::new();
    }
    let fstab = text(paths, "/etc/fstab");
    let in_fstab = live_lines(&fstab).filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, options, ..] if options.split(',').any(|option| option == "noauto") => None,
        [device, _, "swap", ..] => Some(format!("{device} in /etc/fstab")),
        _ => None,
    });
    let wanted = ["swap", "multi-user"].map(|target| files::list(&units.join(format!("{target}.target.wants"))));
    let wanted = wanted.into_iter().flatten().flatten().map(|unit| files::name_of(&unit));
    let is_swap =
        |unit: &String| unit.ends_with(".swap") || ["zramswap.service", "dphys-swapfile.service"].contains(&&**unit);
    let generator = ["/etc", "/usr/lib"].map(|top| format!("{top}/systemd/zram-generator.conf")).into_iter();
    let generator = generator.into_iter().find(|file| paths.join(file).symlink_metadata().is_ok());
    let zram = generator.filter(|file| live_lines(&text(paths, file)).any(|line| line.starts_with("[zram")));
    in_fstab
        .chain(wanted.filter(is_swap).map(|unit| format!("the unit {unit}")))
        .chain(zram.map(|file| format!("zram in {file}")))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_live_swap_line_of_fstab_counts(device in "[/A-Z][!-~]{0,9}", gap in "[ \t]{1,3}", options in "sw|defaults|pri=1,noauto", lead in " ?#? ?") {
            let dir = tempfile::tempdir()?;
            let (paths, line) = (Paths::at(dir.path()), [&*device, "none", "swap", &options, "0 0\r\n"].join(&gap));
            files::write(&paths.join("etc/fstab"), format!("/dev/a /swap ext4 rw\n{lead}{line}"), 0o644)?;
            prop_assert_eq!(swap_at_boot(&paths).len(), usize::from(!lead.contains('#') && !options.contains("noauto")));
        }

        #[test]
        fn the_last_live_assignment_wins_however_it_is_spelt(
            before in "[ -~\n]{0,60}",
            line in r"[ \t]{0,2}-?net[./]ipv4[./](ip_forward|conf\.all\.forwarding) {0,2}= {0,2}0( # why)?\r?",
            after in r"(\n[#;] ?net\.ipv4\.ip_forward=1|\nnet\.ipv4\.ip_forward_use_pmtu=1){0,2}",
        ) {
            let text = format!("{before}\n{line}{after}");
            prop_assert_eq!(assigned(&text, FORWARDING), Some("0"));
        }
    }
}
