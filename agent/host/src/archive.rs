//! A copy of the node's Kubernetes files: credentials, kubelet settings, static pods and CNI configuration.
//! It is a plain directory tree, so [`Paths`] can read it like a machine, and so can a person.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use nodeagent_proto::{Context, Problem, Result};
use walkdir::{DirEntry, WalkDir};

use crate::{Paths, files, os};

/// What the kubelet rebuilds by itself, or what holds volumes.
const KUBELET_STATE: [&str; 7] =
    ["pods", "plugins", "plugins_registry", "device-plugins", "pod-resources", "checkpoints", "image_manager"];

/// The files, links and directories of a walk, without those that go while it is under way.
pub(crate) fn copyable(top: &Path, walk: impl Iterator<Item = walkdir::Result<DirEntry>>) -> Result<Vec<PathBuf>> {
    let is_wanted = |entry: &walkdir::Result<DirEntry>| match entry {
        Ok(entry) => entry.file_type().is_file() || entry.file_type().is_dir() || entry.file_type().is_symlink(),
        Err(error) => error.io_error().is_none_or(|error| error.kind() != ErrorKind::NotFound),
    };
    let found: walkdir::Result<_> = walk.filter(is_wanted).map(|entry| entry.map(DirEntry::into_path)).collect();
    found.context(format!("listing {}", top.display()))
}

/// Files, links and directories worth keeping, relative to the root. Never looks into one of `mounts`.
fn entries(paths: &Paths, mounts: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let is_state = |path: &Path| {
        let name = files::name_of(path);
        let in_kubelet_dir = path.parent() == Some(&paths.kubelet_dir());
        (in_kubelet_dir && (KUBELET_STATE.contains(&&*name) || name.ends_with("_state")))
            || path == paths.kubernetes().join("tmp")
            || (cfg!(windows) && path == paths.pki_link())
    };
    let mut found = Vec::new();
    let dirs = [paths.kubernetes(), paths.kubelet_dir(), paths.cni_configs()];
    for top in dirs.into_iter().chain([paths.kubelet_defaults(), paths.kubelet_sysconfig()]) {
        if !top.exists() {
            continue;
        }
        let walk = WalkDir::new(&top).min_depth(top.is_dir().into()).sort_by_file_name().into_iter();
        let walk = walk.filter_entry(|entry| !is_state(entry.path()) && !mounts.iter().any(|m| m == entry.path()));
        found.extend(copyable(&top, walk)?.iter().map(|path| path.strip_prefix(paths.root()).unwrap_or(path).into()));
    }
    Ok(found)
}

/// Copies one file, link or empty directory with its owner and mode, replacing what is there in one step.
pub fn copy_entry(from: &Path, to: &Path) -> Result<()> {
    let missing = || Problem::failed(format!("copying {} to {}: it does not exist", from.display(), to.display()));
    copy_if_present(from, to)?.then_some(()).ok_or_else(missing)
}

/// For the live machine, where pods and the kubelet rename and delete their files at any time. Says whether it copied.
pub fn copy_if_present(from: &Path, to: &Path) -> Result<bool> {
    let dir = to.parent().unwrap_or(to);
    files::make_dir(dir, 0o755)?;
    let draft = dir.join(".nodeagent-draft");
    files::remove(&draft)?;
    let copy = || {
        let source = fs::symlink_metadata(from)?;
        if source.is_symlink() {
            os::symlink(&fs::read_link(from)?, &draft, from.is_dir())?;
        } else {
            if source.is_dir() { fs::create_dir(&draft) } else { fs::copy(from, &draft).map(drop) }?;
            os::set_access(&draft, Some(&source), os::mode_of(&source))?;
            os::sync(&draft)?;
        }
        fs::rename(&draft, to)
    };
    let copied = files::unless_missing(copy()).context(format!("copying {} to {}", from.display(), to.display()))?;
    files::sync(dir).map(|()| copied.is_some())
}

fn is_same(archived: &Path, live: &Path) -> bool {
    match fs::read_link(archived) {
        Ok(target) => fs::read_link(live).is_ok_and(|other| other == target),
        Err(_) if archived.is_dir() => live.is_dir(),
        Err(_) => fs::read(archived).is_ok_and(|content| fs::read(live).is_ok_and(|other| other == content)),
    }
}

pub fn capture(from: &Paths, mounts: &[PathBuf], to: &Paths) -> Result<()> {
    // Twice, so that a file that was renamed between the listing and its copy is found under its new name.
    for _ in 0..2 {
        for entry in entries(from, mounts)?.iter().filter(|entry| to.join(entry).symlink_metadata().is_err()) {
            copy_if_present(&from.join(entry), &to.join(entry))?;
        }
    }
    Ok(())
}

/// The archived entries that `live` lacks or has with other content, relative to the root.
pub fn differences(archive: &Paths, live: &Paths) -> Result<Vec<PathBuf>> {
    let mut entries = entries(archive, &[])?;
    entries.retain(|entry| !is_same(&archive.join(entry), &live.join(entry)));
    Ok(entries)
}

pub fn restore(archive: &Paths, live: &Paths, entries: &[PathBuf]) -> Result<()> {
    entries.iter().try_for_each(|entry| copy_entry(&archive.join(entry), &live.join(entry)))
}

/// kubeadm does not sync what it writes, and a step must not be recorded as done before its files are on disk.
pub fn sync(live: &Paths, mounts: &[PathBuf]) -> Result<()> {
    let entries = entries(live, mounts)?.into_iter().map(|entry| live.join(entry));
    entries.chain([live.kubernetes(), live.kubelet_dir()]).try_for_each(|path| files::sync(&path))
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn settings_and_links_come_back_and_volumes_are_never_copied() {
        let dir = tempfile::tempdir().unwrap();
        let (live, archive) = (Paths::at(dir.path().join("live")), Paths::at(dir.path().join("archive")));
        for file in ["pki/client-1.pem", "seccomp/app.json", "pods/x/volumes/data", "cpu_manager_state", "nfs/data"] {
            files::write(&live.kubelet_dir().join(file), file, 0o640).unwrap();
        }
        let link = live.kubelet_dir().join("pki/current.pem");
        symlink("/var/lib/kubelet/pki/client-1.pem", &link).unwrap();
        capture(&live, &[live.kubelet_dir().join("nfs")], &archive).unwrap();
        assert!(differences(&archive, &live).unwrap().is_empty());

        files::remove(&live.kubelet_dir()).unwrap();
        restore(&archive, &live, &differences(&archive, &live).unwrap()).unwrap();
        let names: Vec<_> = files::list(&live.kubelet_dir()).unwrap().iter().map(|path| files::name_of(path)).collect();
        assert_eq!(names, ["pki", "seccomp"]);
        assert_eq!(fs::read_to_string(live.follow("/var/lib/kubelet/pki/current.pem")).unwrap(), "pki/client-1.pem");
        assert_eq!(fs::metadata(live.kubelet_dir().join("seccomp/app.json")).unwrap().mode() & 0o777, 0o640);
    }

    #[test]
    fn files_that_a_pod_renames_or_deletes_meanwhile_fail_no_capture() {
        let dir = tempfile::tempdir().unwrap();
        let live = Paths::at(dir.path().join("live"));
        let at = |name: &str| live.cni_configs().join(name);
        files::write(&at("10-net.conflist"), "config", 0o644).unwrap();
        let capture_often = || {
            for round in 0..200 {
                let archive = Paths::at(dir.path().join(round.to_string()));
                capture(&live, &[], &archive).unwrap();
                sync(&live, &[]).unwrap();
                assert_eq!(fs::read_to_string(archive.cni_configs().join("10-net.conflist")).unwrap(), "config");
            }
        };
        std::thread::scope(|scope| {
            let capturing = scope.spawn(capture_often);
            while !capturing.is_finished() {
                fs::create_dir(at("scratch")).unwrap();
                fs::write(at(".new"), "config").unwrap();
                fs::rename(at(".new"), at("10-net.conflist")).unwrap();
                fs::remove_dir(at("scratch")).unwrap();
            }
        });
    }
}
