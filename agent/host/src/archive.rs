//! A copy of the node's Kubernetes files: credentials, kubelet settings, static pods and CNI configuration.
//! It is a plain directory tree, so [`Paths`] can read it like a machine, and so can a person.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use nodeagent_proto::{Context, Result};
use walkdir::WalkDir;

use crate::{Paths, files};

/// What the kubelet rebuilds by itself, or what holds volumes.
const KUBELET_STATE: [&str; 7] =
    ["pods", "plugins", "plugins_registry", "device-plugins", "pod-resources", "checkpoints", "image_manager"];

/// Files, links and directories worth keeping, relative to the root. Never looks into one of `mounts`.
fn entries(paths: &Paths, mounts: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let is_state = |path: &Path| {
        let name = files::name_of(path);
        let in_kubelet_dir = path.parent() == Some(&paths.kubelet_dir());
        (in_kubelet_dir && (KUBELET_STATE.contains(&&*name) || name.ends_with("_state")))
            || path == paths.kubernetes().join("tmp")
    };
    let mut found = Vec::new();
    for top in [paths.kubernetes(), paths.kubelet_dir(), paths.cni_configs(), paths.kubelet_defaults()] {
        if !top.exists() {
            continue;
        }
        let walk = WalkDir::new(&top).min_depth(top.is_dir().into()).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| !is_state(entry.path()) && !mounts.iter().any(|m| m == entry.path())) {
            let entry = entry.context(format!("listing {}", top.display()))?;
            let kind = entry.file_type();
            if kind.is_file() || kind.is_dir() || kind.is_symlink() {
                found.push(entry.path().strip_prefix(paths.root()).unwrap_or(entry.path()).to_owned());
            }
        }
    }
    Ok(found)
}

/// Copies one file, link or empty directory with its owner and mode, replacing what is there in one step.
pub fn copy_entry(from: &Path, to: &Path) -> Result<()> {
    let dir = to.parent().unwrap_or(to);
    files::make_dir(dir, 0o755)?;
    let draft = dir.join(".nodeagent-draft");
    files::remove(&draft)?;
    let copy = || {
        let source = fs::symlink_metadata(from)?;
        if source.is_symlink() {
            symlink(fs::read_link(from)?, &draft)?;
        } else {
            if source.is_dir() { fs::create_dir(&draft) } else { fs::copy(from, &draft).map(drop) }?;
            lchown(&draft, Some(source.uid()), Some(source.gid()))?;
            fs::set_permissions(&draft, fs::Permissions::from_mode(source.mode()))?;
            fs::File::open(&draft)?.sync_all()?;
        }
        fs::rename(&draft, to)
    };
    copy().context(format!("copying {} to {}", from.display(), to.display()))?;
    files::sync(dir)
}

fn is_same(archived: &Path, live: &Path) -> bool {
    match fs::read_link(archived) {
        Ok(target) => fs::read_link(live).is_ok_and(|other| other == target),
        Err(_) if archived.is_dir() => live.is_dir(),
        Err(_) => fs::read(archived).is_ok_and(|content| fs::read(live).is_ok_and(|other| other == content)),
    }
}

pub fn capture(from: &Paths, mounts: &[PathBuf], to: &Paths) -> Result<()> {
    entries(from, mounts)?.iter().try_for_each(|entry| copy_entry(&from.join(entry), &to.join(entry)))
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

#[cfg(test)]
mod tests {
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
}
