//! Rebuilds a package from the files that it installed. An old node's repository is often gone, and a rollback
//! must not need one.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::Path};

use nodeagent_proto::{Context, Result};

use crate::{archive::copy_entry, command::Command, files};

const CONTROL_FILES: [&str; 10] =
    ["preinst", "postinst", "prerm", "postrm", "triggers", "config", "templates", "md5sums", "shlibs", "symbols"];

/// Each of the package's paths, and where it lies on the machine, which a diversion changes.
fn places(listed: &str) -> Vec<(String, String)> {
    let mut all: Vec<(String, String)> = Vec::new();
    for line in listed.lines().filter(|line| *line != "/.") {
        let diverted =
            line.split_once(" to: ").filter(|(how, _)| how.starts_with("diverted by") || *how == "locally diverted");
        match (diverted, all.last_mut()) {
            _ if line.starts_with('/') => all.push((line.into(), line.into())),
            (Some((_, to)), Some((_, place))) => *place = to.into(),
            _ => {}
        }
    }
    all
}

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

/// `name` may have `:ARCHITECTURE`, which is passed over for a package that suits all.
pub async fn repack(name: &str, deb: &Path) -> Result<()> {
    let bare = name.split(':').next().unwrap_or(name);
    let info = |name: &str, kind: &str| Path::new("/var/lib/dpkg/info").join(format!("{name}.{kind}"));
    let name = if info(name, "list").exists() { name } else { bare };
    let status = Command::new("dpkg-query", ["--status", name]).run().await?;
    let (control, conffiles) = split_status(&status);
    // An edited conffile stays out. Packed, dpkg would take it for the original and overwrite it next time.
    let (mut pristine, mut edited, mut deleted) = (String::new(), Vec::new(), Vec::new());
    for (path, checksum) in conffiles {
        let now = Command::new("md5sum", [path]).output().await?.stdout;
        if !checksum.is_empty() && now.starts_with(checksum) {
            pristine.extend([path, "\n"])
        } else if !checksum.is_empty() && Path::new(path).symlink_metadata().is_err() {
            // dpkg remembers a deletion only of a file that the package has, so an empty one stands in.
            pristine.extend([path, "\n"]);
            deleted.push(path)
        } else {
            edited.push(path)
        }
    }
    let tree = deb.with_extension("tree");
    let mut paths = places(&Command::new("dpkg-query", ["--listfiles", name]).run().await?);
    paths.retain(|(path, _)| !edited.contains(&&**path));
    let root = tree.clone();
    let fill = move || {
        let parents = paths.iter().filter_map(|(path, _)| Path::new(path).parent()).collect::<BTreeSet<_>>();
        paths.iter().try_for_each(|(path, source)| {
            place(Path::new(source), &root.join(path.trim_start_matches('/')), parents.contains(Path::new(path)))
        })
    };
    files::blocking(fill).await?;
    deleted.iter().try_for_each(|path| files::write(&tree.join(path.trim_start_matches('/')), "", 0o644))?;

    let meta = tree.join("DEBIAN");
    files::make_dir(&meta, 0o755)?;
    fs::write(meta.join("control"), control)
        .and_then(|()| fs::write(meta.join("conffiles"), pristine))
        .context("repacking")?;
    for kind in CONTROL_FILES.into_iter().filter(|kind| info(name, kind).exists()) {
        copy_entry(&info(name, kind), &meta.join(kind))?;
    }
    Command::new("dpkg-deb", ["--nocheck", "-Znone", "--build"]).args([&tree, deb]).limit(300).run().await?;
    files::remove(&tree)
}

fn place(source: &Path, target: &Path, has_children: bool) -> Result<()> {
    // Missing files were excluded by dpkg's path filters, or deleted since.
    let Ok(found) = fs::symlink_metadata(source) else { return Ok(()) };
    // With merged /usr, a package's /lib is a link on disk but a directory in the package.
    if found.is_dir() || (found.is_symlink() && has_children) {
        return files::make_dir(target, if found.is_dir() { found.mode() } else { 0o755 });
    }
    files::make_dir(target.parent().unwrap_or(target), 0o755)?;
    // A link would change the file's ctime, by which a kernel is known to have been replaced.
    let may_link = found.is_file() && !source.starts_with("/boot") && !source.ends_with("modules.order");
    if may_link && fs::hard_link(source, target).is_ok() { Ok(()) } else { copy_entry(source, target) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diverted_file_is_taken_from_where_it_lies() {
        let found =
            places("/.\n/bin/a\ndiverted by other to: /bin/a.real\n/bin/b\npackage diverts others to: /bin/b.theirs\n");
        assert_eq!(found, [("/bin/a".into(), "/bin/a.real".into()), ("/bin/b".into(), "/bin/b".into())]);
    }

    #[test]
    fn the_database_only_fields_stay_out_of_the_control_file() {
        let status = "Package: kubelet\nStatus: hold ok installed\nVersion: 1\nConffiles:\n /etc/a 11\n /etc/b 22 obsolete\nDescription: d\n more\n";
        let (control, conffiles) = split_status(status);
        assert_eq!(control, "Package: kubelet\nVersion: 1\nDescription: d\n more\n");
        assert_eq!(conffiles, [("/etc/a", "11"), ("/etc/b", "")]);
    }
}
