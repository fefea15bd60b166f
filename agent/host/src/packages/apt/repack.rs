//! Rebuilds a package from the files that it installed. An old node's repository is often gone, and a rollback
//! must not need one.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use nodeagent_proto::{Context, Result};

use crate::{archive::copy_entry, command::Command, files};

const SCRIPTS: [&str; 7] = ["preinst", "postinst", "prerm", "postrm", "triggers", "config", "templates"];

/// The package's control fields, and its conffiles with their checksums as shipped.
fn split_status(status: &str) -> (String, Vec<(&str, &str)>) {
    let (mut control, mut conffiles, mut field) = (String::new(), Vec::new(), "");
    for line in status.lines().filter(|line| !line.is_empty()) {
        if !line.starts_with(' ') {
            field = line.split(':').next().unwrap_or_default();
        }
        match (field, &line.split_whitespace().collect::<Vec<_>>()[..]) {
            ("Conffiles", [path, checksum]) => conffiles.push((*path, *checksum)),
            ("Conffiles", [path, _, _obsolete]) => conffiles.push((*path, "")),
            ("Conffiles" | "Status" | "Config-Version" | "Triggers-Pending" | "Triggers-Awaited", _) => {}
            _ => control.extend([line, "\n"]),
        }
    }
    (control, conffiles)
}

pub async fn repack(name: &str, into: &Path) -> Result<()> {
    let status = Command::new("dpkg-query", ["--status", name]).run().await?;
    let (control, conffiles) = split_status(&status);
    // An edited conffile stays out. Packed, dpkg would take it for the original and overwrite it next time.
    let (mut pristine, mut edited) = (String::new(), Vec::new());
    for (path, checksum) in conffiles {
        let now = Command::new("md5sum", [path]).output().await?.stdout;
        if !checksum.is_empty() && now.starts_with(checksum) {
            pristine.extend([path, "\n"])
        } else {
            edited.push(path)
        }
    }
    let tree = into.join(format!("{name}.tree"));
    let listed = Command::new("dpkg-query", ["--listfiles", name]).run().await?;
    let paths: Vec<String> = listed
        .lines()
        .filter(|path| path.starts_with('/') && *path != "/." && !edited.contains(path))
        .map(Into::into)
        .collect();
    let root = tree.clone();
    files::blocking(move || paths.iter().try_for_each(|path| place(Path::new(path), &root, &paths))).await?;

    let meta = tree.join("DEBIAN");
    files::make_dir(&meta, 0o755)?;
    fs::write(meta.join("control"), control)
        .and_then(|()| fs::write(meta.join("conffiles"), pristine))
        .context("repacking")?;
    for script in SCRIPTS.into_iter().chain(["md5sums"]) {
        let source = Path::new("/var/lib/dpkg/info").join(format!("{name}.{script}"));
        if source.exists() {
            copy_entry(&source, &meta.join(script))?;
        }
    }
    let deb = into.join(format!("{name}.deb"));
    Command::new("dpkg-deb", ["--nocheck", "-Znone", "--build"]).args([&tree, &deb]).limit(300).run().await?;
    files::remove(&tree)
}

fn place(path: &Path, tree: &Path, all: &[String]) -> Result<()> {
    let target = tree.join(path.strip_prefix("/").unwrap_or(path));
    // Missing files were excluded by dpkg's path filters, or deleted since.
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    // With merged /usr, a package's /lib is a link on disk but a directory in the package.
    let has_children = || all.iter().any(|other| Path::new(other).parent() == Some(path));
    if found.is_dir() || (found.is_symlink() && has_children()) {
        return files::make_dir(&target, if found.is_dir() { found.mode() } else { 0o755 });
    }
    files::make_dir(target.parent().unwrap_or(tree), 0o755)?;
    if found.is_file() && fs::hard_link(path, &target).is_ok() { Ok(()) } else { copy_entry(path, &target) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_database_only_fields_stay_out_of_the_control_file() {
        let status = "Package: kubelet\nStatus: hold ok installed\nVersion: 1\nConffiles:\n /etc/a 11\n /etc/b 22 obsolete\nDescription: d\n more\n";
        let (control, conffiles) = split_status(status);
        assert_eq!(control, "Package: kubelet\nVersion: 1\nDescription: d\n more\n");
        assert_eq!(conffiles, [("/etc/a", "11"), ("/etc/b", "")]);
    }
}
