//! The system's updates under apt. It installs through apt too, from files alone, since only that orders pre-dependencies.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use futures::StreamExt;
use nodeagent_proto::{Code, Package, PackageChange, Problem, Result};

use super::{
    Apt, dpkg, going_back, policy,
    repack::repack,
    scratch::{NO_HOOKS, explain_update},
};
use crate::{
    Say,
    command::{Command, last_words},
    files,
    packages::sources::minors_in,
    patches::{Installation, Patcher, Pending, is_made, is_protected, sync_system},
    pattern,
};

const KEEP_CONFIGURATION: [&str; 2] = ["--force-confdef", "--force-confold"];
const NO_REPOSITORY: [&str; 4] = [
    "Dir::Etc::sourcelist=/dev/null",
    "Dir::Etc::sourceparts=/dev/null",
    "Dir::Cache::pkgcache=",
    "Dir::Cache::srcpkgcache=",
];

fn with_settings<S: AsRef<str>>(command: Command, settings: impl IntoIterator<Item = S>) -> Command {
    settings.into_iter().fold(command, |command, setting| command.args(["-o", setting.as_ref()]))
}

fn exact(changes: &[PackageChange]) -> Vec<String> {
    changes.iter().filter_map(|change| Some(format!("{}={}", change.name, change.to.as_ref()?))).collect()
}

fn debs_in(dir: &Path) -> Result<Vec<PathBuf>> {
    Ok(files::list(dir)?.into_iter().filter(|file| file.extension().is_some_and(|kind| kind == "deb")).collect())
}

/// Where `download` and `keep_earlier` put a package.
fn file_of(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{}.deb", name.replace(':', "_")))
}

fn from_files() -> Command {
    with_settings(Command::new("apt-get", ["install", "--yes", "--no-install-recommends"]), NO_REPOSITORY).limit(120)
}

async fn simulate(install: Command) -> Result<Vec<PackageChange>> {
    let said = install.args(["--simulate", "-o", "Debug::NoLocking=true"]).output().await?;
    let unmet = said.stdout.lines().filter(|line| line.contains("Depends: ") || line.contains("Breaks: "));
    let why = || {
        let first = unmet.chain(said.stderr.lines().filter_map(|line| line.strip_prefix("E: "))).next();
        last_words(first.unwrap_or(&said.stderr).trim())
    };
    said.success.then(|| policy::changes(&said.stdout)).ok_or_else(|| Problem::new(Code::Blocked, why()))
}

/// apt refuses to run over an installation that was cut off, and only unpacking again repairs a package that was in its midst.
async fn mend(debs: &[PathBuf], say: Say<'_>) -> Result<()> {
    if !debs.is_empty() {
        let unpack =
            Command::new("dpkg", KEEP_CONFIGURATION).args(["--force-depends", "--auto-deconfigure", "--unpack"]);
        dpkg::LOCK.run(unpack.args(debs).limit(1800), say).await?;
    }
    // What waits for a package that has yet to come stays for apt.
    if let Err(problem) = dpkg::configure_pending(say).await {
        say(&problem.detail);
    }
    Ok(())
}

impl Apt {
    fn lists(&self) -> PathBuf {
        self.paths.agent_cache().join("updates")
    }

    /// With the machine's sources, keys and pins, and lists of our own.
    fn looking(&self, program: &str) -> Command {
        let dir = self.lists();
        let settings =
            [("State::lists", "lists"), ("Cache::pkgcache", "pkgcache.bin"), ("Cache::srcpkgcache", "srcpkgcache.bin")]
                .map(|(setting, name)| format!("Dir::{setting}={}", dir.join(name).display()));
        let command = with_settings(Command::new(program, ["-c"]).arg(dir.join("apt.conf")), settings);
        with_settings(command, ["Debug::NoLocking=true", "Acquire::Languages=none"])
            .through_proxy(&self.paths)
            .limit(120)
    }

    async fn records(&self, changes: &[PackageChange]) -> Result<String> {
        self.looking("apt-cache").arg("show").args(exact(changes)).run().await
    }
}

#[async_trait]
impl Patcher for Apt {
    async fn refresh(&self) -> Result<()> {
        let _only_one = self.lists_in_use.lock().await;
        files::make_dir(&self.lists().join("lists/partial"), 0o755)?;
        files::write(&self.lists().join("apt.conf"), NO_HOOKS, 0o644)?;
        let said = self.looking("apt-get").arg("update").limit(200).output().await?;
        // Nothing is taken from Kubernetes' own repository, whose key may well have expired.
        let is_kubernetes =
            |line: &&str| minors_in(line.as_bytes()).next().is_some() || line.contains(" kubernetes-xenial ");
        let failed: Vec<_> = said.stdout.lines().filter(|line| line.starts_with("Err:")).collect();
        if !failed.iter().all(is_kubernetes) || (!said.success && failed.is_empty()) {
            return Err(
                explain_update(&format!("{}{}", said.stdout, said.stderr), "the system's updates").code(Code::Blocked)
            );
        }
        Ok(())
    }

    async fn pending(&self) -> Result<Pending> {
        let (installed, _only_one) = (self.all_installed().await?, self.lists_in_use.lock().await);
        let lists = self.looking("apt-cache").arg("policy").run().await?;
        let each =
            self.looking("apt-cache").arg("policy").args(installed.iter().map(|package| &package.name)).run().await?;
        let security = policy::security_lists(&lists);
        let mut updates = policy::updates(&each, &security);
        for update in &mut updates {
            update.held = is_protected(&update.name) || installed.iter().any(|has| has.name == update.name && has.held);
        }
        Ok(Pending { updates, marks_security: !security.is_empty() })
    }

    async fn all_installed(&self) -> Result<Vec<Package>> {
        dpkg::query_all().await
    }

    /// apt would remove whatever stands in an update's way. Only a package that another takes the place of may go.
    async fn simulate(&self, wanted: &[PackageChange]) -> Result<Vec<PackageChange>> {
        let _only_one = self.lists_in_use.lock().await;
        let install = self.looking("apt-get").args(["install", "--yes", "--no-install-recommends"]);
        let changes = simulate(install.args(exact(wanted))).await?;
        let records = if changes.iter().any(|change| change.to.is_none()) {
            self.records(&changes).await?
        } else {
            String::new()
        };
        let replaced =
            records.lines().filter_map(|line| line.strip_prefix("Replaces: ")).flat_map(|names| names.split(", "));
        // With a version, it only says that a file has moved, unless the name is provided too.
        let provided =
            records.lines().filter_map(|line| line.strip_prefix("Provides: ")).flat_map(|names| names.split(", "));
        let replaced: Vec<_> = replaced.chain(provided.filter_map(|name| name.split(' ').next())).collect();
        match changes
            .iter()
            .filter(|change| change.to.is_none())
            .find(|removal| !replaced.contains(&removal.name.split(':').next().unwrap_or_default()))
        {
            Some(removal) => {
                Err(Problem::new(Code::Blocked, format!("it would remove {}, which nothing replaces", removal.name)))
            }
            None => Ok(changes),
        }
    }

    async fn sizes(&self, changes: &[PackageChange]) -> Result<(u64, u64)> {
        let _only_one = self.lists_in_use.lock().await;
        let records = self.records(changes).await?;
        let sum =
            |field: &str| records.lines().filter_map(|line| line.strip_prefix(field)?.parse::<u64>().ok()).sum::<u64>();
        Ok((sum("Size: "), sum("Installed-Size: ") << 10))
    }

    async fn download(&self, changes: &[PackageChange], into: &Path) -> Result<()> {
        let _only_one = self.lists_in_use.lock().await;
        self.looking("apt-get").arg("download").args(exact(changes)).within(into).limit(3000).run().await?;
        // They come as NAME_VERSION_ARCHITECTURE.deb.
        for file in debs_in(into)? {
            let name = files::name_of(&file);
            let Some(parts) = pattern(r"^([^_]+)_.*_([^_]+)\.deb$").captures(&name) else { continue };
            let foreign = format!("{}:{}", &parts[1], &parts[2]);
            let is_foreign = changes.iter().any(|change| change.name == foreign);
            files::rename(&file, &file_of(into, if is_foreign { &foreign } else { &parts[1] }))?;
        }
        Ok(())
    }

    async fn keep_earlier(&self, changes: &[PackageChange], into: &Path) -> Result<Vec<String>> {
        let (own, into) = (dpkg::architecture().await?, into.to_owned());
        let keep = |name: String| {
            let (whole, file) =
                (if name.contains(':') { name.clone() } else { format!("{name}:{own}") }, file_of(&into, &name));
            async move { repack(&whole, &file).await.err().map(|_| name) }
        };
        let records = async {
            let _only_one = self.lists_in_use.lock().await;
            self.records(changes).await
        };
        let mut names =
            BTreeSet::from_iter(going_back::replaced_by(&records.await?, &self.all_installed().await?).await?);
        names.extend(changes.iter().filter(|change| change.from.is_some()).map(|change| change.name.clone()));
        let not_kept: Vec<_> = futures::stream::iter(names).map(keep).buffered(2).collect().await;
        Ok(not_kept.into_iter().flatten().collect())
    }

    async fn rehearse(&self, dir: &Path) -> Result<Vec<PackageChange>> {
        simulate(from_files().args(debs_in(dir)?)).await
    }

    async fn install(&self, work: &Installation<'_>, say: Say<'_>) -> Result<()> {
        let debs = |changes: &[&PackageChange]| -> Vec<_> {
            changes.iter().filter(|change| change.to.is_some()).map(|change| file_of(work.dir, &change.name)).collect()
        };
        let (mut installed, marks) = (self.all_installed().await?, work.dir.with_file_name("automatic"));
        if !marks.exists() {
            files::write(
                &marks,
                with_settings(Command::new("apt-mark", ["showauto"]), NO_REPOSITORY).run().await?,
                0o600,
            )?;
        }
        let conffiles = marks.with_file_name("conffiles");
        if !work.is_undo && !conffiles.exists() {
            files::write(&conffiles, going_back::conffiles(&[]).await?, 0o600)?;
        }
        if let Some(before) = files::read_text(&conffiles)?.filter(|_| work.is_undo) {
            let later =
                work.changes.iter().filter(|it| it.from.is_some() && it.to.is_some() && !is_made(it, &installed));
            going_back::remove_new_conffiles(&later.map(|it| &*it.name).collect::<Vec<_>>(), &before).await?;
        }
        if !work.is_first_try {
            let is_torn = |change: &&PackageChange| installed.iter().any(|has| has.name == change.name && !has.intact);
            mend(&debs(&work.changes.iter().filter(is_torn).collect::<Vec<_>>()), say).await?;
            installed = self.all_installed().await?;
        }
        let mut due: Vec<_> = work.changes.iter().filter(|change| !is_made(change, &installed)).collect();
        let command = |due: &[&PackageChange]| {
            let removals = due.iter().filter(|change| change.to.is_none()).map(|change| format!("{}-", change.name));
            from_files().args(work.is_undo.then_some("--allow-downgrades")).args(debs(due)).args(removals)
        };
        let unplanned = async |due: &[&PackageChange]| {
            let foreseen = simulate(command(due)).await?;
            Ok::<_, Problem>(foreseen.into_iter().find(|it| !work.changes.iter().any(|own| own.name == it.name)))
        };
        let removes = due.iter().any(|change| change.to.is_none());
        // What an undo must leave, such as the running kernel, may need what came with it.
        if removes && work.is_undo && unplanned(&due).await != Ok(None) {
            due.retain(|change| change.to.is_some());
        }
        if !due.is_empty() {
            if removes && let Some(more) = unplanned(&due).await? {
                return Err(Problem::failed(format!("apt would also change {more}")));
            }
            say(&format!("installing {}", due.iter().map(|change| &*change.name).collect::<Vec<_>>().join(", ")));
            let settings = KEEP_CONFIGURATION.map(|flag| format!("Dpkg::Options::={flag}"));
            let install = with_settings(command(&due), settings).args((!removes).then_some("--no-remove"));
            let install = with_settings(install, ["DPkg::Lock::Timeout=300", "Dpkg::Use-Pty=0"]);
            dpkg::LOCK.run(install.limit(3000), say).await?;
        }
        let installed = self.all_installed().await?;
        let robbed = if work.is_undo { going_back::robbed(&debs_in(work.dir)?, &installed).await? } else { Vec::new() };
        if !robbed.is_empty() {
            mend(&robbed, say).await?;
        }
        // apt takes a package that it is given for one that a person wants, and would never clear an old kernel away.
        let before = files::read_text(&marks)?.unwrap_or_default();
        let is_automatic =
            |it: &&PackageChange| (it.from.is_none() && !work.is_undo) || before.lines().any(|name| name == it.name);
        let automatic =
            work.changes.iter().filter(is_automatic).filter(|it| installed.iter().any(|has| has.name == it.name));
        let automatic: Vec<_> = automatic.map(|change| &change.name).collect();
        if !automatic.is_empty() {
            dpkg::LOCK
                .run(with_settings(Command::new("apt-mark", ["auto"]), NO_REPOSITORY).args(automatic).limit(120), say)
                .await?;
        }
        sync_system().await
    }
}
