//! The system's updates under dnf4 and dnf5. It installs through dnf too, from files alone, since that knows which
//! packages go beside their earlier versions.

use std::{
    collections::BTreeSet,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use nodeagent_proto::{Code, Package, PackageChange, Problem, Result, Update};

use super::{
    Rpm, database,
    holds::{Excludes, Locks},
    manager::{Flavour, Scratch, Verb},
    table::{self, EVR, name_of},
};
use crate::{
    Say,
    command::{Command, last_words},
    files,
    patches::{Installation, Patcher, Pending, is_protected, sync_system},
};

/// As dnf and rpm take it.
fn spelling(name: &str, version: &str) -> String {
    name.split_once(':')
        .map_or(format!("{name}-{version}"), |(name, architecture)| format!("{name}-{version}.{architecture}"))
}

fn exact(changes: &[PackageChange]) -> Vec<String> {
    changes.iter().filter_map(|change| Some(spelling(&change.name, change.to.as_ref()?))).collect()
}

/// Each row's package and version, and what else was asked for.
fn rows(output: &str) -> impl Iterator<Item = (String, String, Vec<&str>)> {
    output.lines().filter_map(|row| match &row.split(' ').collect::<Vec<_>>()[..] {
        ["row", name, architecture, version, rest @ ..] => {
            Some((name_of(name, architecture), version.trim_start_matches("0:").to_owned(), rest.to_vec()))
        }
        _ => None,
    })
}

async fn ask_rpm(arguments: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Result<String> {
    let format = format!("--queryformat=row %{{NAME}} %{{ARCH}} {EVR}\\n");
    let said = Command::new("rpm", ["--query", "--nosignature", &format]).args(arguments).limit(120).output().await?;
    // It also fails when nothing matches.
    match said.stderr.contains("error:") {
        true => Err(Problem::failed(format!("rpm cannot read its database: {}", said.stderr.trim()))),
        false => Ok(said.stdout),
    }
}

/// The packages of which several versions are installed side by side.
async fn kernels() -> Result<BTreeSet<String>> {
    let said = ask_rpm(["--whatprovides", "installonlypkg(kernel)", "installonlypkg(kernel-module)", "kernel"]).await?;
    Ok(rows(&said).map(|(name, ..)| name).collect())
}

/// The files in `dir` that hold these changes, each with its package.
async fn files_for(dir: &Path, changes: &[&PackageChange]) -> Result<Vec<(String, PathBuf)>> {
    let all = files::list(dir)?;
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let said = ask_rpm([PathBuf::from("--package")].iter().chain(&all)).await?;
    let is_wanted =
        |name: &String, version: &String| changes.iter().any(|it| it.name == *name && it.to.as_ref() == Some(version));
    Ok(rows(&said)
        .zip(all)
        .filter(|((name, version, _), _)| is_wanted(name, version))
        .map(|((name, ..), file)| (name, file))
        .collect())
}

/// Unless a package says `noreplace`, rpm moves an edited file aside. Here the package's file is the one to stand aside.
async fn keep_configuration(work: &Installation<'_>) -> Result<()> {
    let names = exact(work.changes);
    if names.is_empty() {
        return Ok(());
    }
    let listed = Command::new("rpm", ["--query", "--configfiles"]).args(names).output().await?;
    for file in listed.stdout.lines().filter(|line| line.starts_with('/')) {
        let [edited, theirs] = ["rpmsave", "rpmnew"].map(|end| PathBuf::from(format!("{file}.{end}")));
        if edited.symlink_metadata().is_ok_and(|found| found.ctime() >= work.began.as_second()) {
            if Path::new(file).symlink_metadata().is_ok() {
                files::rename(Path::new(file), &theirs)?;
            }
            files::rename(&edited, Path::new(file))?;
        }
    }
    Ok(())
}

impl Rpm {
    fn looking(&self) -> Result<Scratch> {
        Scratch::for_updates(&self.paths, self.flavour)
    }

    fn with_no_repository(&self, answer: &str) -> Command {
        let command = Command::new(self.flavour.program(), ["--disablerepo=*", "--setopt=install_weak_deps=0", answer]);
        table::uncut(command).limit(180)
    }

    async fn transaction_of(&self, command: Command) -> Result<Vec<PackageChange>> {
        let output = command.output().await?;
        let said = output.stdout + &output.stderr;
        if !said.contains("Transaction Summary") {
            let conflict =
                crate::pattern(r"(?m)^ *Problem(?: \d+)?: (.*)$").captures(&said).map(|found| found[1].to_owned());
            return Err(Problem::new(Code::Blocked, last_words(conflict.as_ref().unwrap_or(&said))));
        }
        Ok(table::transaction(&said, &self.all_installed().await?))
    }

    /// After a cut, rpm's database says nothing of which files are whole, so all are written again. rpm also goes back.
    async fn install_with_rpm(&self, work: &Installation<'_>, say: Say<'_>) -> Result<()> {
        let (kernels, all) = (kernels().await?, files_for(work.dir, &work.changes.iter().collect::<Vec<_>>()).await?);
        let (beside, instead): (Vec<_>, Vec<_>) = all.into_iter().partition(|(name, _)| kernels.contains(name));
        let run = async |flags: &[&str], files: Vec<(String, PathBuf)>| match files.is_empty() {
            true => Ok(()),
            false => {
                let command = Command::new("rpm", flags).args(["--oldpackage", "--replacepkgs", "--replacefiles"]);
                database::LOCK.run(command.args(files.iter().map(|(_, file)| file)).limit(3000), say).await
            }
        };
        // The two halves may need each other, and dnf has checked them together.
        let flags: &[&str] = if beside.is_empty() { &["--upgrade"] } else { &["--upgrade", "--nodeps"] };
        run(flags, instead).await?;
        run(&["--install"], beside).await?;
        let installed = self.all_installed().await?;
        let has =
            |name: &String, version: &String| installed.iter().any(|it| it.name == *name && it.version == *version);
        let goes = |it: &&PackageChange| it.to.as_ref().is_none_or(|to| work.is_undo && has(&it.name, to));
        let leaving = work.changes.iter().filter(goes).filter_map(|it| Some((&it.name, it.from.as_ref()?)));
        let leaving: Vec<_> =
            leaving.filter(|(name, from)| has(name, from)).map(|(name, from)| spelling(name, from)).collect();
        let erase = || Command::new("rpm", ["--erase"]).args(&leaving).limit(1800);
        // After an undo, what stays may need them.
        if leaving.is_empty() || (work.is_undo && !erase().arg("--test").output().await?.success) {
            return Ok(());
        }
        database::LOCK.run(erase(), say).await
    }

    async fn install_with_dnf(&self, work: &Installation<'_>, say: Say<'_>) -> Result<()> {
        let install = self.with_no_repository("--assumeyes").arg("install").args(files::list(work.dir)?);
        database::LOCK.run(install.limit(3000), say).await?;
        let new: Vec<_> = work.changes.iter().filter(|change| change.from.is_none()).cloned().collect();
        let as_dependency = if self.flavour == Flavour::Dnf5 { "dependency" } else { "remove" };
        let mark = self.with_no_repository("--assumeyes").args(["mark", as_dependency]).args(exact(&new));
        if new.is_empty() { Ok(()) } else { database::LOCK.run(mark, say).await }
    }
}

#[async_trait]
impl Patcher for Rpm {
    async fn refresh(&self) -> Result<()> {
        let _only_one = self.scratch_in_use.lock().await;
        let refreshed = self.looking()?.command(&["--assumeyes", "--refresh", "makecache"]).run().await;
        refreshed.map(drop).map_err(|problem| {
            problem
                .during("reading the repositories")
                .code(Code::Blocked)
                .remedy("fix that, or disable that repository")
        })
    }

    async fn pending(&self) -> Result<Pending> {
        let (installed, _only_one) = (self.all_installed().await?, self.scratch_in_use.lock().await);
        let scratch = self.looking()?;
        let ask = async |flags: &[&str]| {
            let query = [
                "repoquery",
                "--upgrades",
                "--latest-limit=1",
                "--queryformat=row %{name} %{arch} %{evr} %{repoid} %{vendor}\\n",
            ];
            scratch.command(&query).args(flags).run().await
        };
        let all = ask(self.flavour.past_holds()).await?;
        // EPEL's advisories say nothing of the distribution's own updates.
        let vendor = Command::new("rpm", ["--query", "--queryformat=%{VENDOR}\\n", "--whatprovides", "system-release"]);
        let (vendor, marked) = (vendor.output().await?.stdout, scratch.with_advisories());
        let is_marked = |name: &String| {
            rows(&all).any(|(it, _, rest)| it == *name && marked.iter().any(|id| rest.first() == Some(&&**id)))
        };
        let is_own = |rest: &[&str]| rest.len() > 1 && vendor.lines().any(|it| it == rest[1..].join(" "));
        let marks_security = !marked.is_empty() && rows(&all).all(|(name, _, rest)| !is_own(&rest) || is_marked(&name));
        if rows(&all).next().is_none() {
            return Ok(Pending { updates: Vec::new(), marks_security });
        }
        let (free, fixes) = (ask(&[]).await?, ask(&[self.flavour.past_holds(), &["--security"]].concat()).await?);
        let locked =
            Locks::open(&self.paths, self.flavour)?.map(|locks| locks.names()).transpose()?.unwrap_or_default();
        let update = |(name, newest, _): (String, String, _)| {
            let allowed = rows(&free).find(|(other, ..)| *other == name).map(|(_, version, _)| version);
            Some(Update {
                installed: installed.iter().rfind(|has| has.name == name)?.version.clone(),
                security: rows(&fixes).any(|(other, ..)| other == name),
                held: allowed.is_none()
                    || is_protected(&name)
                    || locked.iter().any(|it| name.split(':').next() == Some(it)),
                version: allowed.unwrap_or(newest),
                name,
            })
        };
        let mut updates: Vec<_> = rows(&all).filter_map(update).collect();
        // Several repositories may have the same one.
        updates.dedup();
        Ok(Pending { updates, marks_security })
    }

    async fn all_installed(&self) -> Result<Vec<Package>> {
        let (locks, excludes) = (Locks::open(&self.paths, self.flavour)?, Excludes::open(&self.paths, self.flavour)?);
        let locked = locks.map(|locks| locks.names()).transpose()?.unwrap_or_default();
        let package = |(name, version, _): (String, String, _)| Package {
            held: locked.contains(&name) || excludes.hold(&name),
            intact: true,
            name,
            version,
        };
        // Keys are listed as packages, and a download may import one.
        let said = ask_rpm(["--all"]).await?;
        let mut all: Vec<_> = rows(&said).filter(|(name, ..)| !name.starts_with("gpg-pubkey")).map(package).collect();
        all.sort_by_cached_key(|package| (package.name.clone(), table::numbers(&package.version)));
        Ok(all)
    }

    async fn simulate(&self, wanted: &[PackageChange]) -> Result<Vec<PackageChange>> {
        let _only_one = self.scratch_in_use.lock().await;
        self.transaction_of(self.looking()?.transaction(Verb::Install, &exact(wanted), "--assumeno")).await
    }

    async fn sizes(&self, changes: &[PackageChange]) -> Result<(u64, u64)> {
        let _only_one = self.scratch_in_use.lock().await;
        let query = ["repoquery", "--queryformat=row %{name} %{arch} %{evr} %{downloadsize} %{installsize}\\n"];
        let said = self.looking()?.command(&query).args(exact(changes)).run().await?;
        let sum = |at: usize| rows(&said).filter_map(|(.., sizes)| sizes.get(at)?.parse::<u64>().ok()).sum();
        Ok((sum(0), sum(1)))
    }

    async fn download(&self, changes: &[PackageChange], into: &Path) -> Result<()> {
        let _only_one = self.scratch_in_use.lock().await;
        self.looking()?.download(Verb::Install, &exact(changes), into).await
    }

    /// An rpm cannot be rebuilt with its signature, so each is fetched again, where a repository still has it.
    async fn keep_earlier(&self, changes: &[PackageChange], into: &Path) -> Result<Vec<String>> {
        let (kernels, _only_one) = (kernels().await?, self.scratch_in_use.lock().await);
        let stays = |change: &PackageChange| change.to.is_some() && kernels.contains(&change.name);
        let earlier = changes.iter().filter(|change| change.from.is_some() && !stays(change));
        let earlier: Vec<_> =
            earlier.map(|change| PackageChange { to: change.from.clone(), ..change.clone() }).collect();
        if earlier.is_empty() {
            return Ok(Vec::new());
        }
        let scratch = self.looking()?;
        let query = scratch.command(&["repoquery", "--available", "--queryformat=row %{name} %{arch} %{evr}\\n"]);
        let offered: Vec<_> = rows(&query.args(exact(&earlier)).run().await?)
            .map(|(name, version, _)| spelling(&name, &version))
            .collect();
        if !offered.is_empty() && scratch.download(Verb::Reinstall, &offered, into).await.is_err() {
            files::remove(into)?;
        }
        let kept = files_for(into, &earlier.iter().collect::<Vec<_>>()).await?;
        Ok(earlier
            .into_iter()
            .map(|change| change.name)
            .filter(|name| !kept.iter().any(|(has, _)| has == name))
            .collect())
    }

    async fn rehearse(&self, dir: &Path) -> Result<Vec<PackageChange>> {
        self.transaction_of(self.with_no_repository("--assumeno").arg("install").args(files::list(dir)?)).await
    }

    async fn install(&self, work: &Installation<'_>, say: Say<'_>) -> Result<()> {
        say(&format!("installing {}", work.changes.iter().map(|change| &*change.name).collect::<Vec<_>>().join(", ")));
        // Before anything is written again, which would take the package's own file for the one to keep.
        keep_configuration(work).await?;
        let installed = match work.is_first_try && !work.is_undo {
            true => self.install_with_dnf(work, say).await,
            false => self.install_with_rpm(work, say).await,
        };
        installed.and(keep_configuration(work).await).and(sync_system().await)
    }
}
