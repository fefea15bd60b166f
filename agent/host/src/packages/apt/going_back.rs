//! What installing the earlier packages again does not put back by itself.

use std::path::{Path, PathBuf};

use nodeagent_proto::{Package, Result};

use crate::{command::Command, files, pattern};

async fn field(deb: &Path, name: &str) -> Result<String> {
    Command::new("dpkg-deb", ["--field"]).arg(deb).arg(name).run().await.map(|value| value.trim().to_owned())
}

/// The installed packages from which the packages of these records may take files over.
pub async fn replaced_by(records: &str, installed: &[Package]) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for relation in records.lines().filter_map(|line| line.strip_prefix("Replaces: ")).flat_map(|all| all.split(", ")) {
        let words: Vec<_> = relation.split([' ', '(', ')']).filter(|word| !word.is_empty()).collect();
        let Some(package) = installed.iter().find(|has| words.first() == Some(&&*has.name)) else { continue };
        let compare = Command::new("dpkg", ["--compare-versions", &package.version]).args(&words[1..]);
        if words.len() == 1 || compare.output().await?.success {
            found.push(package.name.clone());
        }
    }
    Ok(found)
}

/// As dpkg lists them, of these packages or else of all.
pub async fn conffiles(packages: &[&str]) -> Result<String> {
    Ok(Command::new("dpkg-query", ["--show", "--showformat=${Conffiles}\n"]).args(packages).output().await?.stdout)
}

/// dpkg leaves the configuration files that only the later version had. One that has been edited stays, and so does
/// every one of the list `before`.
pub async fn remove_new_conffiles(packages: &[&str], before: &str) -> Result<()> {
    for package in packages {
        let listed = conffiles(&[package]).await?;
        let shipped: Vec<_> =
            pattern(r"(?m)^ (/.*) ([0-9a-f]{32})$").captures_iter(&listed).map(|it| it.extract().1).collect();
        for [path, checksum] in shipped.into_iter().filter(|[path, _]| !before.contains(&format!(" {path} "))) {
            if Command::new("md5sum", [path]).output().await?.stdout.starts_with(checksum) {
                files::remove(Path::new(path))?;
            }
        }
    }
    Ok(())
}

/// Those of the kept packages that lack a file: one that another had taken over went with that.
pub async fn robbed(earlier: &[PathBuf], installed: &[Package]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for deb in earlier {
        let (name, version) = (field(deb, "Package").await?, field(deb, "Version").await?);
        let own: Vec<_> = installed.iter().filter(|has| has.name.split(':').next() == Some(&name)).collect();
        // dpkg forgets a package all of whose files were taken. A running kernel's predecessors are not put back.
        let has_vanished = own.is_empty() && !name.starts_with("linux-");
        if !has_vanished && own.iter().all(|has| has.version != version) {
            continue;
        }
        let contents = Command::new("dpkg-deb", ["--contents"]).arg(deb).limit(300).run().await?;
        let mut paths = contents
            .lines()
            .filter_map(|line| line.split_once(" ./")?.1.split(" -> ").next()?.split(" link to ").next());
        if paths.any(|path| !path.starts_with("etc/") && Path::new("/").join(path).symlink_metadata().is_err()) {
            found.push(deb.clone());
        }
    }
    Ok(found)
}
