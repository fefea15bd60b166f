//! Debian and Ubuntu. apt resolves, verifies and downloads while the node serves; dpkg installs from those files.

mod containerd;
mod dpkg;
mod going_back;
mod openpgp;
mod policy;
mod repack;
mod repository;
mod scratch;
mod updates;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use nodeagent_proto::{Package, Problem, Repository, Result, VersionRequest, id};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use self::{repack::repack, scratch::Scratch};
use super::{
    KUBERNETES, Packages, Resolution, RuntimePackage,
    choice::{self, outdated},
    sources,
    undo::{self, Incoming, Undo},
};
use crate::{
    Paths, Say,
    archive::copy_entry,
    command::{self, Command},
    files,
    patches::Patcher,
};

const HOLDS: &str = "holds.json";

const SAVED_VERSION: u32 = 1;

/// `packages.json`, beside the repacked files.
#[derive(Deserialize)]
struct Saved {
    packages: Vec<Package>,
    /// Each source file that the upgrade changes, with the minor that it had.
    repositories: Vec<(PathBuf, (u32, u32))>,
}

pub struct Apt {
    paths: Paths,
    scratch_in_use: Mutex<()>,
    lists_in_use: Mutex<()>,
}

/// Leaves in `dir` exactly what installing these takes. A file that an earlier call fetched is not fetched again.
async fn stage_into(dir: &Path, scratch: &Scratch, names: &[&str], version: &str) -> Result<()> {
    files::remove_siblings(dir)?;
    // Written last, so without it the rest is of unknown worth.
    files::remove(&if dir.join(HOLDS).exists() { dir.join(HOLDS) } else { dir.to_owned() })?;
    scratch.download(names, version, dir).await?;
    let needed = scratch.simulate(names, version).await?;
    let is_needed = |deb: &dpkg::Deb| needed.iter().any(|(name, version)| (name, version) == (&deb.name, &deb.version));
    let (staged, stale): (Vec<_>, Vec<_>) = dpkg::debs_in(dir).await?.into_iter().partition(is_needed);
    stale.iter().try_for_each(|deb| files::remove(&deb.path))?;
    files::sync_tree(dir.to_owned()).await?;
    // dpkg drops the hold of whatever it installs. On disk, they outlast a crash too.
    let replaced: Vec<_> = staged.into_iter().map(|deb| deb.name).collect();
    let held = dpkg::query(&replaced).await?.into_iter().filter(|package| package.held).map(|package| package.name);
    files::write(&dir.join(HOLDS), json!(held.collect::<Vec<_>>()).to_string(), 0o644)
}

async fn install_from(dir: &Path, leave: &[&str], say: Say<'_>) -> Result<()> {
    let mut debs = dpkg::debs_in(dir).await?;
    debs.retain(|deb| !leave.contains(&&*deb.name));
    let installed = dpkg::install(&debs, say).await;
    let held: Vec<String> = files::read_json(&dir.join(HOLDS))?.unwrap_or_default();
    installed.and(dpkg::set_holds(&held.iter().map(|name| (&**name, true)).collect::<Vec<_>>(), say).await)
}

/// Repacks into `dir` the packages that those in `staged` would replace, and the named ones.
async fn save_into(dir: &Path, staged: &Path, also: &[&str], repositories: Vec<(PathBuf, (u32, u32))>) -> Result<()> {
    let staged = dpkg::debs_in(staged).await?;
    let names: Vec<_> = staged.iter().map(|deb| &*deb.name).chain(also.iter().copied()).collect();
    let mut packages = dpkg::query(&names).await?;
    packages.dedup();
    let intact = packages.iter().filter(|package| package.intact);
    // All end before an error is returned, so that none still writes while a retry clears the directory.
    futures::future::join_all(
        intact.map(|package| async { repack(&package.name, &dir.join(format!("{}.deb", package.name))).await }),
    )
    .await
    .into_iter()
    .collect::<Result<()>>()?;
    files::write(
        &dir.join("packages.json"),
        json!({"version": SAVED_VERSION, "packages": packages, "repositories": repositories}).to_string(),
        0o600,
    )
}

impl Apt {
    pub fn new(paths: Paths) -> Self {
        Self { paths, scratch_in_use: Mutex::default(), lists_in_use: Mutex::default() }
    }

    fn read_saved(dir: &Path) -> Result<Saved> {
        super::read_saved(dir, "packages.json", SAVED_VERSION)
    }

    /// Copies the verified lists of the last look, so that the machine's own apt knows the new repository.
    fn adopt_lists(&self) -> Result<()> {
        let fetched = files::list(&self.paths.agent_cache().join("apt/lists"))?;
        let lists = self.paths.join("var/lib/apt/lists");
        let is_new =
            |list: &&PathBuf| list.is_file() && !list.is_symlink() && !lists.join(files::name_of(list)).exists();
        fetched.iter().filter(is_new).try_for_each(|list| copy_entry(list, &lists.join(files::name_of(list))))
    }
}

#[async_trait]
impl Packages for Apt {
    async fn installed(&self) -> Result<Vec<Package>> {
        if command::find("dpkg-query").is_none() {
            return Err(Problem::blocked(
                "this machine uses neither apt nor rpm",
                "only packages of apt, dnf and yum are managed",
            ));
        }
        dpkg::query(&KUBERNETES).await
    }

    async fn query(&self, names: &[String]) -> Result<Vec<Package>> {
        dpkg::query(names).await
    }

    async fn check(&self) -> Result<Option<String>> {
        if let Some(holder) = dpkg::LOCK.holder() {
            return Ok(Some(holder));
        }
        let broken = |detail: &str| {
            Err(Problem::blocked(detail, "run `dpkg --configure -a` on the node").finding(id::DPKG_BROKEN))
        };
        if dpkg::was_interrupted()? {
            return broken("dpkg was interrupted, and its work is unfinished");
        }
        let all = dpkg::query(&[] as &[&str]).await?;
        match all.iter().find(|package| !package.intact && !KUBERNETES.contains(&&*package.name)) {
            Some(package) => broken(&format!("the package {} is only partly installed", package.name)),
            None => Ok(None),
        }
    }

    async fn repair(&self, say: Say<'_>) -> Result<()> {
        dpkg::configure_pending(say).await
    }

    async fn resolve(&self, request: &VersionRequest) -> Result<Resolution> {
        let installed = Packages::installed(self).await?;
        let switches =
            sources::switched(&sources::read_all(&self.paths)?, request.series()).pop().map(|source| source.path);
        if let Some(version) = choice::in_place(&installed, request) {
            return Ok(Resolution { version, switches, ..Resolution::default() });
        }
        let _only_one = self.scratch_in_use.lock().await;
        let scratch = Scratch::open(&self.paths, request.series()).await?;
        let version = choice::kubernetes(
            request,
            &scratch.versions("kubelet").await?,
            "add the Kubernetes repository to the node's apt sources",
        )?;
        let (names, renews_key) =
            (outdated(&installed, &version), scratch.renewed.as_ref().map(|key| key.file.clone()));
        if names.is_empty() {
            return Ok(Resolution { version, switches, renews_key, ..Resolution::default() });
        }
        let (changes, bytes) =
            (scratch.simulate(&names, &version).await?, scratch.installed_bytes(&names, &version).await?);
        Ok(Resolution {
            version,
            changes: changes.into_iter().map(|(name, _)| name).collect(),
            bytes,
            switches,
            renews_key,
        })
    }

    async fn stage(&self, version: &str) -> Result<()> {
        let names = outdated(&Packages::installed(self).await?, version);
        if names.is_empty() {
            return self.discard_staged();
        }
        let _only_one = self.scratch_in_use.lock().await;
        let scratch = Scratch::open(&self.paths, version.parse::<VersionRequest>()?.series()).await?;
        stage_into(&Packages::staged(self, version), &scratch, &names, version).await
    }

    fn discard_staged(&self) -> Result<()> {
        files::remove(&self.paths.agent_cache().join("packages"))
    }

    fn staged(&self, version: &str) -> PathBuf {
        self.paths.agent_cache().join("packages").join(version)
    }

    async fn incoming(&self, dir: &Path) -> Result<Vec<Incoming>> {
        let mut found = Vec::new();
        for deb in dpkg::debs_in(dir).await? {
            let is_new = dpkg::query(&[&deb.name]).await?.is_empty() && !deb.overwrites().await?;
            found.push(Incoming { name: deb.name, version: deb.version, is_new });
        }
        Ok(found)
    }

    async fn program(&self, dir: &Path, name: &str, scratch: &Path) -> Result<Option<PathBuf>> {
        let debs = dpkg::debs_in(dir).await?;
        let Some(deb) = debs.iter().find(|deb| deb.name.trim_end_matches(".io") == name) else { return Ok(None) };
        Command::new("dpkg-deb", ["--extract"]).args([&deb.path, scratch]).limit(120).run().await?;
        Ok(Some(scratch.join("usr/bin").join(name)))
    }

    async fn owns(&self, file: &Path) -> Result<bool> {
        Ok(Command::new("dpkg-query", ["--search"]).arg(file).output().await?.success)
    }

    async fn switch_repository(&self, series: (u32, u32)) -> Result<()> {
        let changed = sources::switched(&sources::read_all(&self.paths)?, series);
        changed.iter().try_for_each(|source| files::rewrite(&source.path, &source.text))?;
        let _only_one = self.scratch_in_use.lock().await;
        self.adopt_lists()
    }

    async fn renew_key(&self, series: (u32, u32)) -> Result<()> {
        let _only_one = self.scratch_in_use.lock().await;
        let renewed = Scratch::open(&self.paths, series).await?.renewed;
        renewed.map_or(Ok(()), |key| files::rewrite(&self.paths.follow(&key.file), key.content))
    }

    async fn install(&self, version: &str, leave: &[&str], say: Say<'_>) -> Result<()> {
        install_from(&Packages::staged(self, version), leave, say).await?;
        match outdated(&Packages::installed(self).await?, version).into_iter().find(|name| !leave.contains(name)) {
            Some(name) => Err(Problem::failed(format!("{name} {version} is neither installed nor downloaded"))),
            None => Ok(()),
        }
    }

    async fn hold(&self, held: bool, say: Say<'_>) -> Result<()> {
        dpkg::set_holds(&KUBERNETES.map(|name| (name, held)), say).await
    }

    async fn save(&self, version: &str, dir: &Path) -> Result<()> {
        let repositories =
            sources::before_switch(&sources::read_all(&self.paths)?, version.parse::<VersionRequest>()?.series());
        save_into(dir, &Packages::staged(self, version), &KUBERNETES, repositories).await
    }

    async fn saved(&self, dir: &Path) -> Result<Vec<Package>> {
        Ok(Self::read_saved(dir)?.packages)
    }

    async fn restore(&self, dir: &Path, undo: &Undo, say: Say<'_>) -> Result<Vec<String>> {
        let (saved, all) = (Self::read_saved(dir)?, sources::read_all(&self.paths)?);
        let left = sources::switch_back(&all, &saved.repositories, undo.from_series.as_deref())?;
        let mut debs = dpkg::debs_in(dir).await?;
        debs.retain(|deb| undo.holds.iter().any(|(name, _)| *name == deb.name));
        let installed = dpkg::install(&debs, say).await;
        let holds: Vec<_> = undo.holds.iter().map(|(name, held)| (&**name, *held)).collect();
        installed.and(dpkg::set_holds(&holds, say).await)?;
        Ok([left, undo::remove_unneeded(&undo.remove, |name| dpkg::try_remove(name, say)).await?].concat())
    }

    fn can_use(&self, repository: &Repository) -> bool {
        !sources::is_rpm_url(&repository.url)
    }

    async fn offers_kubernetes(&self) -> Result<bool> {
        repository::is_present(&self.paths).await
    }

    fn repository(&self) -> Result<Repository> {
        repository::describe(&self.paths)
    }

    async fn add_repository(&self, repository: &Repository) -> Result<()> {
        repository::add(&self.paths, repository).await
    }

    fn patcher(&self) -> Result<&dyn Patcher> {
        command::find("apt-get").map(|_| self as &dyn Patcher).ok_or_else(super::cannot_be_patched)
    }

    fn runtime(&self) -> Result<&dyn RuntimePackage> {
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containerd_that_a_real_node_saved_opens() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/v1/earlier-containerd");
        let [package] = &Apt::read_saved(Path::new(fixture)).unwrap().packages[..] else { panic!("not one package") };
        assert_eq!((&*package.name, &*package.version, package.held), ("containerd", "1.7.24~ds1-6+deb13u2", false));
    }
}
