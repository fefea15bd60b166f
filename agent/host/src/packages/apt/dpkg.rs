//! dpkg's database, its lock, and installing from files.

use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt};
use nodeagent_proto::{Package, Problem, Result};

use crate::{Say, command::Command, files, packages::lock::Lock};

pub const LOCK: Lock =
    Lock { of: "dpkg", files: &["/var/lib/dpkg/lock-frontend", "/var/lib/dpkg/lock"], complaint: "locked by" };

/// The named packages that are on the machine; with no names, all of them.
pub async fn query(names: &[impl AsRef<str>]) -> Result<Vec<Package>> {
    let format = "--showformat=${Package}\t${Version}\t${db:Status-Abbrev}\n";
    let found = Command::new("dpkg-query", ["--show", format]).args(names.iter().map(AsRef::as_ref)).output().await?;
    // It also exits 1 when one of the names is unknown.
    if !found.success && !found.stderr.contains("no packages found") {
        return Err(Problem::failed(format!("dpkg-query failed: {}", found.stderr.trim())));
    }
    Ok(found.stdout.lines().filter_map(parse_row).collect())
}

pub async fn architecture() -> Result<String> {
    Ok(Command::new("dpkg", ["--print-architecture"]).run().await?.trim().into())
}

/// Named as apt names them: with their architecture, where that is not the machine's own.
pub async fn query_all() -> Result<Vec<Package>> {
    let format = "--showformat=${Package}:${Architecture}\t${Version}\t${db:Status-Abbrev}\n";
    let listing = Command::new("dpkg-query", ["--show", format]);
    let (rows, own) = tokio::try_join!(listing.run(), architecture())?;
    Ok(rows.replace(&format!(":{own}\t"), "\t").replace(":all\t", "\t").lines().filter_map(parse_row).collect())
}

fn parse_row(row: &str) -> Option<Package> {
    let [name, version, status] = row.split('\t').collect::<Vec<_>>()[..] else { return None };
    let [want, state, flag] = *status.as_bytes() else { return None };
    // 'W' and 't' only await triggers.
    let intact = matches!(state, b'i' | b'W' | b't') && flag != b'R';
    (!matches!(state, b'n' | b'c')).then(|| Package {
        name: name.into(),
        version: version.into(),
        held: want == b'h',
        intact,
    })
}

/// Only the numbered files are dpkg's journal. Neither `dpkg --audit` nor a simulated install notices them.
pub fn was_interrupted() -> Result<bool> {
    let journal = files::list(Path::new("/var/lib/dpkg/updates"))?;
    Ok(journal.iter().any(|file| files::name_of(file).bytes().all(|byte| byte.is_ascii_digit())))
}

pub async fn configure_pending(say: Say<'_>) -> Result<()> {
    LOCK.run(Command::new("dpkg", ["--force-confdef", "--force-confold", "--configure", "--pending"]).limit(600), say)
        .await
}

/// A package file, and what it holds.
pub struct Deb {
    pub path: PathBuf,
    pub name: String,
    pub version: String,
}

pub async fn debs_in(dir: &Path) -> Result<Vec<Deb>> {
    let mut paths = files::list(dir)?;
    paths.retain(|path| path.extension().is_some_and(|found| found == "deb"));
    futures::stream::iter(paths).map(Deb::read).buffered(4).try_collect().await
}

impl Deb {
    async fn read(path: PathBuf) -> Result<Self> {
        let fields =
            Command::new("dpkg-deb", ["--show", "--showformat=${Package} ${Version}"]).arg(&path).run().await?;
        let (name, version) = fields.split_once(' ').unwrap_or((&fields, ""));
        Ok(Self { name: name.into(), version: version.into(), path })
    }

    /// Whether the machine has one of its files already.
    pub async fn overwrites(&self) -> Result<bool> {
        let listed = Command::new("dpkg-deb", ["--contents"]).arg(&self.path).limit(120).run().await?;
        let names = listed.lines().filter(|line| !line.starts_with('d')).filter_map(|line| line.split_once(" ./"));
        let mut files = names.filter_map(|(_, name)| name.split(" -> ").next());
        Ok(files.any(|file| Path::new("/").join(file).symlink_metadata().is_ok()))
    }
}

/// Removes a package, unless another needs it. Its configuration files stay.
pub async fn try_remove(name: String, say: Say<'_>) -> Result<bool> {
    // A refusal by dpkg itself would leave the package marked for removal.
    let is_free = Command::new("dpkg", ["--dry-run", "--force-hold", "--remove", &name]).output().await?.success;
    if is_free {
        say(&format!("removing {name}"));
        LOCK.run(Command::new("dpkg", ["--force-hold", "--remove", &name]).limit(600), say).await?;
    }
    Ok(is_free)
}

async fn not_in_place(debs: &[Deb]) -> Result<Vec<&Deb>> {
    let installed = query(&debs.iter().map(|deb| &deb.name).collect::<Vec<_>>()).await?;
    let in_place =
        |deb: &Deb| installed.iter().any(|has| has.name == deb.name && has.version == deb.version && has.intact);
    Ok(debs.iter().filter(|deb| !in_place(deb)).collect())
}

/// Installing again is also the only repair for a package that a power cut left half-installed:
/// `dpkg --configure -a` exits 0 over one.
pub async fn install(debs: &[Deb], say: Say<'_>) -> Result<()> {
    let missing = not_in_place(debs).await?;
    if missing.is_empty() {
        // A cut after the last package leaves only the journal to fold in, and apt refuses to run until it is.
        let unfinished = !debs.is_empty() && LOCK.holder().is_none() && was_interrupted()?;
        return if unfinished {
            LOCK.run(Command::new("dpkg", ["--triggers-only", "--pending"]).limit(600), say).await
        } else {
            Ok(())
        };
    }
    say(&format!(
        "installing {}",
        missing.iter().map(|deb| format!("{} {}", deb.name, deb.version)).collect::<Vec<_>>().join(", ")
    ));
    let flags = ["--force-confdef", "--force-confold", "--install"];
    LOCK.run(Command::new("dpkg", flags).args(missing.iter().map(|deb| &deb.path)).limit(600), say).await?;
    match not_in_place(debs).await?.first() {
        Some(deb) => Err(Problem::failed(format!("dpkg succeeded, but {} {} is not installed", deb.name, deb.version))),
        None => Ok(()),
    }
}

/// Gives each installed package among `wanted` its hold, or takes it away, and reads that back.
pub async fn set_holds(wanted: &[(&str, bool)], say: Say<'_>) -> Result<()> {
    let names: Vec<_> = wanted.iter().map(|(name, _)| name).collect();
    let wrong = async |held: bool| -> Result<Vec<String>> {
        let differs = |package: &Package| package.held != held && wanted.contains(&(&package.name, held));
        Ok(query(&names).await?.into_iter().filter(differs).map(|package| package.name).collect())
    };
    for (held, verb) in [(true, "hold"), (false, "unhold")] {
        let is_wanted = wanted.iter().any(|(_, hold)| *hold == held);
        let names = if is_wanted { wrong(held).await? } else { Vec::new() };
        if !names.is_empty() {
            LOCK.run(Command::new("apt-mark", [verb]).args(&names).limit(120), say).await?;
            if let Some(name) = wrong(held).await?.first() {
                return Err(Problem::failed(format!("`apt-mark {verb}` succeeded, but did not change {name}")));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_row_gives_its_own_name_and_version(name in "[a-z0-9+.-]{2,9}", version in "[0-9a-z:~+.-]{1,9}", status in "\\PC{0,4}") {
            let read = |status: &str| parse_row(&format!("{name}\t{version}\t{status}")).map(|found| (found.name, found.version));
            assert_eq!(read("ii "), Some((name.clone(), version.clone())));
            assert!(read(&status).is_none() || status.len() == 3);
        }
    }

    #[test]
    fn status_letters_give_hold_and_soundness() {
        let read =
            |status: &str| parse_row(&format!("kubelet\t1.32.3-1.1\t{status}")).map(|found| (found.held, found.intact));
        assert_eq!(read("hi "), Some((true, true)));
        assert_eq!(read("iHR"), Some((false, false)));
        assert_eq!(read("hU "), Some((true, false)));
        assert_eq!(read("rc "), None);
    }
}
