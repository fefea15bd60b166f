//! Whether a patch fits the disks, `/boot` above all: a kernel whose initramfs is cut short does not start.

use nodeagent_proto::{PackageChange, Result};

use crate::{Paths, files, pattern};

pub fn is_kernel(change: &PackageChange) -> bool {
    change.to.is_some()
        && pattern(r"^linux-image-(unsigned-)?\d|^kernel(-uek|-rt|-64k)?-core$|^kernel$").is_match(&change.name)
}

/// By the largest files there now. Any package may have an initramfs built again, beside the one in use.
fn needed_in_boot(paths: &Paths, changes: &[PackageChange]) -> Result<u64> {
    let all = files::list(&paths.join("boot"))?;
    let largest = |prefix: &str| {
        let of_kind = |file: &&std::path::PathBuf| {
            files::name_of(file).starts_with(prefix) && !files::name_of(file).contains("rescue")
        };
        all.iter().filter(of_kind).filter_map(|file| Some(file.metadata().ok()?.len())).max().unwrap_or(0)
    };
    // `kernel` and `kernel-core` are one kernel.
    let flavour = |it: &PackageChange| (it.name.trim_end_matches("-core").to_owned(), it.to.clone());
    let kernels =
        changes.iter().filter(|it| is_kernel(it)).map(flavour).collect::<std::collections::BTreeSet<_>>().len() as u64;
    let (initramfs, rest) = (largest("init"), largest("vmlinu") + largest("System.map"));
    Ok((initramfs.max(kernels * (initramfs + rest))) / 10 * 12)
}

/// `kept` is what is downloaded and saved, and `installed` what is unpacked.
pub fn check_room(paths: &Paths, changes: &[PackageChange], kept: u64, installed: u64) -> Result<()> {
    let boot = (paths.join("boot"), needed_in_boot(paths, changes)?);
    files::check_space(std::slice::from_ref(&boot)).map_err(|problem| {
        problem.remedy("remove kernels that are no longer needed, then run the same command again")
    })?;
    files::check_space(&[boot, (paths.agent_state(), kept), (paths.join("usr"), installed)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boot_needs_room_for_each_new_kernel_or_one_initramfs() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let needed = |names: &[&str]| {
            let change =
                |name: &&str| PackageChange { name: (*name).into(), to: Some("2".into()), ..Default::default() };
            needed_in_boot(&paths, &names.iter().map(change).collect::<Vec<_>>()).unwrap()
        };
        assert_eq!(needed(&["kernel-core"]), 0);
        for (file, size) in [("initramfs-1.img", 100), ("initramfs-0-rescue.img", 900), ("vmlinuz-1", 50)] {
            files::write(&paths.join("boot").join(file), vec![0; size], 0o600).unwrap();
        }
        assert_eq!([needed(&["openssl"]), needed(&["kernel", "kernel-core"])], [120, 180]);
        assert_eq!(needed(&["linux-image-amd64", "linux-image-6.1.0-9-amd64"]), 180);
    }
}
