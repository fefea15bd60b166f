//! Whether a Linux machine waits for a reboot: by its flag, its kernels and its package manager.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use nodeagent_proto::{
    Context, Problem,
    RebootAnswer::{NotRequired, Required, Unknown},
    RebootNeed, Result,
};

use crate::{Host, Paths, files, pattern};

/// The unit of times in `/proc`, on every architecture that Kubernetes runs on.
const TICKS_PER_SECOND: i64 = 100;

struct Kernel {
    release: String,
    /// A file that its package replaces.
    file: PathBuf,
}

/// The numbers before a release's flavour: `6.1.0-18` of `6.1.0-18-cloud-amd64`.
fn version(release: &str) -> Vec<u64> {
    let numbers = pattern(r"(?-u)^\d+(?:[.-]\d+\b)*").find(release).map_or("", |found| found.as_str());
    numbers.split(['.', '-']).filter_map(|number| number.parse().ok()).collect()
}

/// By their modules too, since `/boot` may not be mounted, or hold images without a version in their names.
fn installed(paths: &Paths) -> Result<Vec<Kernel>> {
    let images = files::list(&paths.join("boot"))?.into_iter().filter_map(|file| {
        let name = files::name_of(&file);
        let release = name.strip_prefix("vmlinuz-").or(name.strip_prefix("vmlinux-"))?.to_owned();
        Some(Kernel { release, file })
    });
    // A kernel that was removed can leave its directory, but not this file.
    let modules = files::list(&paths.join("lib/modules"))?.into_iter();
    let modules = modules.map(|dir| Kernel { release: files::name_of(&dir), file: dir.join("modules.order") });
    Ok(images.chain(modules).filter(|kernel| version(&kernel.release).len() > 1 && kernel.file.exists()).collect())
}

fn text(paths: &Paths, file: &str) -> Result<String> {
    files::read_text(&paths.join(file))?.ok_or_else(|| Problem::failed(format!("{file} is missing")))
}

/// When init started, in seconds since 1970. In a container that is later than its kernel did.
fn boot_time(paths: &Paths) -> Result<i64> {
    let (system, init) = (text(paths, "/proc/stat")?, text(paths, "/proc/1/stat").unwrap_or_default());
    let kernel = system.lines().find_map(|line| line.strip_prefix("btime ")?.parse::<i64>().ok());
    let ticks = init.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(19)?.parse::<i64>().ok());
    Ok(kernel.ok_or_else(|| Problem::failed("/proc/stat has no boot time"))? + ticks.unwrap_or(0) / TICKS_PER_SECOND)
}

fn by_kernels(paths: &Paths) -> Result<RebootNeed> {
    let kernels = installed(paths)?;
    let Some(newest) = kernels.iter().max_by_key(|kernel| version(&kernel.release)) else {
        return Ok(NotRequired.because("it has no kernel of its own"));
    };
    let running = text(paths, "/proc/sys/kernel/osrelease")?.trim().to_owned();
    if version(&newest.release) > version(&running) {
        return Ok(Required.because(format!("kernel {} is installed, and {running} runs", newest.release)));
    }
    if !kernels.iter().any(|kernel| kernel.release == running) {
        return Ok(Unknown.because(format!("the running kernel {running} is not among the installed ones")));
    }
    // Debian ships fixes under the same release. A package's files keep the time at which it was built as their mtime.
    let booted = boot_time(paths)?;
    for Kernel { release, file } in kernels.iter().filter(|kernel| version(&kernel.release) == version(&running)) {
        if file.metadata().context(format!("reading {}", file.display()))?.ctime() > booted {
            return Ok(Required.because(format!("kernel {release} has been installed since the boot")));
        }
    }
    Ok(NotRequired.because("the newest installed kernel runs"))
}

fn by_files(paths: &Paths) -> Result<RebootNeed> {
    if paths.join("run/reboot-required").try_exists().context("looking for /run/reboot-required")? {
        return Ok(Required.because("/run/reboot-required exists"));
    }
    by_kernels(paths)
}

impl Host {
    /// Their releases, oldest first.
    pub fn installed_kernels(&self) -> Result<Vec<String>> {
        let mut releases: Vec<_> = installed(&self.paths)?.into_iter().map(|kernel| kernel.release).collect();
        releases.sort_by_key(|release| (version(release), release.clone()));
        releases.dedup();
        Ok(releases)
    }

    /// Any source can require one, and all must answer for it not to be required.
    pub async fn reboot_need(&self) -> RebootNeed {
        let own = by_files(&self.paths).unwrap_or_else(|problem| Unknown.because(problem));
        if own.answer == Required {
            return own;
        }
        self.packages.reboot_need().await.filter(|need| need.answer != NotRequired).unwrap_or(own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_compared_as_distributions_name_them() {
        let (debian, rhel) = ("6.1.0-9-amd64", "5.14.0-427.el9.x86_64");
        let (long_ago, to_come) = (1, i64::from(u32::MAX));
        for (running, installed, booted, answer) in [
            (debian, "boot/vmlinuz-6.1.0-9-amd64 boot/vmlinuz-6.1.0-10-amd64", to_come, Required),
            (debian, "boot/vmlinuz-6.1.0-9-amd64 boot/vmlinuz-6.1.0-8-amd64", to_come, NotRequired),
            (debian, "boot/vmlinuz-6.1.0-9-amd64 boot/vmlinuz-6.1.0-9-rt-amd64", to_come, NotRequired),
            (debian, "boot/vmlinuz-6.1.0-9-amd64 lib/modules/6.1.0-10-amd64/modules.dep", to_come, NotRequired),
            (debian, "boot/vmlinuz-6.1.0-9-amd64", long_ago, Required),
            (debian, "boot/vmlinuz-6.1.0-8-amd64", to_come, Unknown),
            (debian, "boot", to_come, Unknown),
            (debian, "run/reboot-required", to_come, Required),
            (debian, "boot/grub", to_come, NotRequired),
            ("6.12.9+deb13-amd64", "lib/modules/6.12.38+deb13-amd64/modules.order", to_come, Required),
            (rhel, "boot/vmlinuz-5.14.0-427.13.1.el9_4.x86_64", to_come, Required),
            (rhel, "boot/vmlinuz-5.14.0-427.el9.x86_64 boot/vmlinuz-0-rescue-99", to_come, NotRequired),
        ] {
            let dir = tempfile::tempdir().unwrap();
            let paths = Paths::at(dir.path());
            let write = |file: &str, text: &str| files::write(&paths.join(file), text, 0o644).unwrap();
            write("proc/sys/kernel/osrelease", &format!("{running}\n"));
            write("proc/stat", &format!("cpu 1\nbtime {booted}\n"));
            installed.split(' ').for_each(|file| write(file, ""));
            assert_eq!(by_files(&paths).map_or(Unknown, |need| need.answer), answer, "{running} with {installed}");
        }
    }
}
