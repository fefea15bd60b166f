//! RHEL, Fedora and their kin. dnf or yum resolves and downloads while the node serves; rpm installs from those files.

mod containerd;
mod database;
mod earlier;
mod holds;
mod ini;
mod manager;
mod reboot;
mod repository;
mod table;
mod updates;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use nodeagent_proto::{Package, Problem, Repository, Result, Version, VersionRequest};
use tokio::sync::Mutex;

use self::{
    holds::{Excludes, Locks},
    manager::{Flavour, Scratch, Verb},
};
use super::{
    KUBERNETES, Packages, Resolution, RuntimePackage,
    choice::{self, outdated},
    sources,
    undo::{Incoming, Undo},
};
use crate::{Paths, Say, command::Command, files, patches::Patcher};

/// No listing that all three managers have gives the installed size, so room is asked for as upstream's packages need.
const USUAL_BYTES: u64 = 256 << 20;

pub struct Rpm {
    paths: Paths,
    flavour: Flavour,
    scratch_in_use: Mutex<()>,
    reboot_hint: reboot::RebootHint,
}

impl Rpm {
    pub fn new(paths: Paths) -> Self {
        Self {
            paths,
            flavour: Flavour::of_machine(),
            scratch_in_use: Mutex::default(),
            reboot_hint: Default::default(),
        }
    }

    async fn query(&self, names: &[impl AsRef<str>]) -> Result<Vec<Package>> {
        let mut packages = database::query(&self.paths, names).await?;
        let (locks, excludes) = (Locks::open(&self.paths, self.flavour)?, Excludes::open(&self.paths, self.flavour)?);
        for package in &mut packages {
            package.held = excludes.hold(&package.name) || locks.as_ref().map_or(Ok(false), |it| it.holds(package))?;
        }
        Ok(packages)
    }

    /// One verb cannot bring some packages up, some down and put others back, so there may be a transaction for each.
    async fn transactions(&self, names: &[&str], version: &str) -> Result<Vec<(Verb, Vec<String>)>> {
        let installed = self.query(names).await?;
        let verb_for = |name: &str| match installed.iter().find(|package| package.name == name) {
            Some(has) if has.version == version => Verb::Reinstall,
            Some(has) if Version::within(&has.version) > Version::within(version) => Verb::Downgrade,
            _ => Verb::Install,
        };
        let with =
            |verb| names.iter().filter(move |name| verb_for(name) == verb).map(|name| format!("{name}-{version}"));
        let all = [Verb::Install, Verb::Downgrade, Verb::Reinstall].map(|verb| (verb, with(verb).collect::<Vec<_>>()));
        Ok(all.into_iter().filter(|(_, wanted)| !wanted.is_empty()).collect())
    }

    async fn simulate(&self, scratch: &Scratch, names: &[&str], version: &str) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        for (verb, wanted) in self.transactions(names, version).await? {
            changes.extend(scratch.simulate(verb, &wanted).await?);
        }
        Ok(changes)
    }

    /// Leaves in `dir` exactly what installing these takes. A file that an earlier call fetched is not fetched again.
    async fn stage_into(&self, dir: &Path, scratch: &Scratch, names: &[&str], version: &str) -> Result<()> {
        files::remove_siblings(dir)?;
        let (needed, staged) = (self.simulate(scratch, names, version).await?, database::files_in(dir).await);
        let mut has: Vec<_> = staged.unwrap_or_default().into_iter().map(|file| file.name).collect();
        has.retain(|name| needed.contains(name));
        if has.len() == files::list(dir)?.len() && needed.iter().all(|name| has.contains(name)) {
            return Ok(());
        }
        files::remove(dir)?;
        files::build_dir(dir, async |draft| {
            for (verb, wanted) in self.transactions(names, version).await? {
                scratch.download(verb, &wanted, draft).await?;
            }
            Ok(())
        })
        .await
    }

    /// A lock names a version, so it moves with its package.
    async fn install_from(&self, dir: &Path, leave: &[&str], say: Say<'_>) -> Result<()> {
        let mut staged = database::files_in(dir).await?;
        staged.retain(|file| !leave.contains(&&*file.name));
        database::install(&self.paths, &staged, say).await?;
        let Some(mut locks) = Locks::open(&self.paths, self.flavour)? else { return Ok(()) };
        let mut locked = locks.names()?;
        locked.retain(|name| staged.iter().any(|file| file.name == *name));
        self.query(&locked).await?.iter().try_for_each(|package| locks.set(package, true))
    }

    /// With versionlock where the machine has it, and else with `exclude=`. A release undoes both.
    async fn set_holds(&self, names: &[&str], held: bool) -> Result<()> {
        let (mut locks, mut excludes) =
            (Locks::open(&self.paths, self.flavour)?, Excludes::open(&self.paths, self.flavour)?);
        for package in self.query(names).await? {
            locks.iter_mut().try_for_each(|locks| locks.set(&package, held))?;
            if !held || locks.is_none() {
                excludes.set(&package.name, held)?;
            }
        }
        self.query(names).await?.iter().find(|package| package.held != held).map_or(Ok(()), |package| {
            let detail = format!("the hold of {} could not be changed", package.name);
            Err(Problem::blocked(detail, "install the versionlock plugin, or edit the repository's exclude= by hand"))
        })
    }
}

#[async_trait]
impl Packages for Rpm {
    async fn reboot_need(&self) -> Option<nodeagent_proto::RebootNeed> {
        Some(self.reboot_hint.get(&self.paths, self.flavour).await)
    }

    async fn installed(&self) -> Result<Vec<Package>> {
        self.query(&KUBERNETES).await
    }

    async fn query(&self, names: &[String]) -> Result<Vec<Package>> {
        Self::query(self, names).await
    }

    async fn check(&self) -> Result<Option<String>> {
        Ok(database::LOCK.holder())
    }

    /// rpm keeps no unfinished work: installing again is the only repair.
    async fn repair(&self, _: Say<'_>) -> Result<()> {
        Ok(())
    }

    async fn resolve(&self, request: &VersionRequest) -> Result<Resolution> {
        let installed = Packages::installed(self).await?;
        let switches = sources::switched(&sources::read_repos(&self.paths)?, request.series()).pop().map(|it| it.path);
        if let Some(version) = choice::in_place(&installed, request) {
            return Ok(Resolution { version, switches, ..Resolution::default() });
        }
        let _only_one = self.scratch_in_use.lock().await;
        let scratch = Scratch::open(&self.paths, self.flavour, Some(request.series()))?;
        let offered = scratch.versions(&["kubelet"]).await?.concat();
        let version = choice::kubernetes(request, &offered, "add the Kubernetes repository to /etc/yum.repos.d")?;
        let changes = self.simulate(&scratch, &outdated(&installed, &version), &version).await?;
        Ok(Resolution { version, changes, bytes: USUAL_BYTES, switches, renews_key: None })
    }

    async fn stage(&self, version: &str) -> Result<()> {
        let names = outdated(&Packages::installed(self).await?, version);
        if names.is_empty() {
            return self.discard_staged();
        }
        let _only_one = self.scratch_in_use.lock().await;
        let scratch = Scratch::open(&self.paths, self.flavour, Some(version.parse::<VersionRequest>()?.series()))?;
        self.stage_into(&Packages::staged(self, version), &scratch, &names, version).await
    }

    fn discard_staged(&self) -> Result<()> {
        files::remove(&self.paths.agent_cache().join("packages"))
    }

    fn staged(&self, version: &str) -> PathBuf {
        self.paths.agent_cache().join("packages").join(version)
    }

    async fn incoming(&self, dir: &Path) -> Result<Vec<Incoming>> {
        let mut found = Vec::new();
        for file in database::files_in(dir).await? {
            let is_new = database::query(&self.paths, &[&file.name]).await?.is_empty() && !file.overwrites().await?;
            found.push(Incoming { name: file.name, version: file.version, is_new });
        }
        Ok(found)
    }

    async fn program(&self, dir: &Path, name: &str, scratch: &Path) -> Result<Option<PathBuf>> {
        let all = database::files_in(dir).await?;
        let Some(file) = all.iter().find(|file| file.name.trim_end_matches(".io") == name) else { return Ok(None) };
        database::extract(&file.path, scratch).await.map(|()| Some(scratch.join("usr/bin").join(name)))
    }

    async fn owns(&self, file: &Path) -> Result<bool> {
        Ok(Command::new("rpm", ["--query", "--file"]).arg(file).output().await?.success)
    }

    async fn switch_repository(&self, series: (u32, u32)) -> Result<()> {
        let changed = sources::switched(&sources::read_repos(&self.paths)?, series);
        changed.iter().try_for_each(|source| files::rewrite(&source.path, &source.text))
    }

    async fn install(&self, version: &str, leave: &[&str], say: Say<'_>) -> Result<()> {
        self.install_from(&Packages::staged(self, version), leave, say).await?;
        match outdated(&Packages::installed(self).await?, version).into_iter().find(|name| !leave.contains(name)) {
            Some(name) => Err(Problem::failed(format!("{name} {version} is neither installed nor downloaded"))),
            None => Ok(()),
        }
    }

    async fn hold(&self, held: bool, _: Say<'_>) -> Result<()> {
        self.set_holds(&KUBERNETES, held).await
    }

    async fn check_can_save(&self, names: &[String]) -> Result<()> {
        self.check_on_offer(names).await
    }

    async fn save(&self, version: &str, dir: &Path) -> Result<()> {
        self.save_into(
            dir,
            &Packages::staged(self, version),
            &KUBERNETES,
            Some(version.parse::<VersionRequest>()?.series()),
        )
        .await
    }

    async fn saved(&self, dir: &Path) -> Result<Vec<Package>> {
        Ok(earlier::Saved::read(dir)?.packages)
    }

    async fn restore(&self, dir: &Path, undo: &Undo, say: Say<'_>) -> Result<Vec<String>> {
        self.restore_from(dir, undo, say).await
    }

    fn can_use(&self, repository: &Repository) -> bool {
        sources::is_rpm_url(&repository.url)
    }

    async fn offers_kubernetes(&self) -> Result<bool> {
        if repository::is_present(&self.paths)? {
            return Ok(true);
        }
        let _only_one = self.scratch_in_use.lock().await;
        Ok(!Scratch::open(&self.paths, self.flavour, None)?.versions(&["kubelet"]).await?.concat().is_empty())
    }

    fn repository(&self) -> Result<Repository> {
        repository::describe(&self.paths)
    }

    async fn add_repository(&self, repository: &Repository) -> Result<()> {
        repository::add(&self.paths, repository)
    }

    fn patcher(&self) -> Result<&dyn Patcher> {
        if self.flavour == Flavour::Yum { Err(super::cannot_be_patched()) } else { Ok(self) }
    }

    fn runtime(&self) -> Result<&dyn RuntimePackage> {
        Ok(self)
    }
}
