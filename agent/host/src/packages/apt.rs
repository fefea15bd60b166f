//! Debian and Ubuntu. apt resolves, verifies and downloads while the node serves; dpkg installs from those files.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use nodeagent_proto::{Package, Problem, Result, VersionRequest, id};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;

use super::{KUBERNETES, Packages, Resolution, dpkg, repack::repack, scratch::Scratch, sources};
use crate::{
    Paths, Say,
    archive::copy_entry,
    command::{self, Command},
    files,
};

const HOLDS: &str = "holds.json";

/// `packages.json`, beside the repacked files.
#[derive(Serialize, Deserialize)]
struct Saved {
    packages: Vec<Package>,
    /// Each source file that the upgrade changes, with the minor that it had.
    repositories: Vec<(PathBuf, (u32, u32))>,
}

pub struct Apt {
    paths: Paths,
    scratch_in_use: Mutex<()>,
}

/// Which packages are not yet at `version`. kubectl is left off a node that does without it.
fn outdated(installed: &[Package], version: &str) -> Vec<&'static str> {
    let find = |name: &str| installed.iter().find(|package| package.name == name);
    let is_outdated = |name: &&str| match find(name) {
        Some(package) => package.version != version || !package.intact,
        None => *name != "kubectl" || installed.is_empty(),
    };
    KUBERNETES.into_iter().filter(is_outdated).collect()
}

impl Apt {
    pub fn new(paths: Paths) -> Self {
        Self { paths, scratch_in_use: Mutex::default() }
    }

    fn staged(&self, version: &str) -> PathBuf {
        self.paths.agent_cache().join("packages").join(version)
    }

    fn read_saved(dir: &Path) -> Result<Saved> {
        let saved = files::read_json(&dir.join("packages.json"))?;
        saved.ok_or_else(|| Problem::failed(format!("the saved packages in {} are missing", dir.display())))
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
                "this machine does not use apt",
                "only Debian and Ubuntu packages are managed",
            ));
        }
        dpkg::query(&KUBERNETES).await
    }

    async fn check(&self) -> Result<Option<String>> {
        if let Some(holder) = dpkg::lock_holder() {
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
        let installed = self.installed().await?;
        let switches =
            sources::switched(&sources::read_all(&self.paths)?, request.series()).pop().map(|source| source.path);
        // A version that is wholly in place needs no repository.
        if let Some(current) = installed.first().map(|package| package.version.clone())
            && request.names_a_patch()
            && request.matches(&current)
            && outdated(&installed, &current).is_empty()
        {
            return Ok(Resolution { version: current, switches, ..Resolution::default() });
        }
        let _only_one = self.scratch_in_use.lock().await;
        let scratch = Scratch::open(&self.paths, request.series()).await?;
        let version = scratch.find(request).await?;
        let names = outdated(&installed, &version);
        if names.is_empty() {
            return Ok(Resolution { version, switches, ..Resolution::default() });
        }
        let (changes, bytes) =
            (scratch.simulate(&names, &version).await?, scratch.installed_bytes(&names, &version).await?);
        Ok(Resolution { version, changes, bytes, switches })
    }

    async fn stage(&self, version: &str) -> Result<()> {
        let dir = self.staged(version);
        self.discard_staged()?;
        let names = outdated(&self.installed().await?, version);
        if names.is_empty() {
            return Ok(());
        }
        let _only_one = self.scratch_in_use.lock().await;
        let scratch = Scratch::open(&self.paths, version.parse::<VersionRequest>()?.series()).await?;
        scratch.download(&names, version, &dir).await?;
        // dpkg drops the hold of whatever it installs. On disk, they outlast a crash too.
        let replaced: Vec<_> = dpkg::debs_in(&dir).await?.into_iter().map(|deb| deb.name).collect();
        let held = dpkg::query(&replaced).await?.into_iter().filter(|package| package.held).map(|package| package.name);
        files::write(&dir.join(HOLDS), json!(held.collect::<Vec<_>>()).to_string(), 0o644)?;
        files::sync_tree(dir).await
    }

    fn discard_staged(&self) -> Result<()> {
        files::remove(&self.paths.agent_cache().join("packages"))
    }

    async fn staged_kubelet(&self, version: &str, scratch: &Path) -> Result<PathBuf> {
        let debs = dpkg::debs_in(&self.staged(version)).await?;
        let Some(deb) = debs.iter().find(|deb| deb.name == "kubelet") else { return Ok("kubelet".into()) };
        Command::new("dpkg-deb", ["--extract"]).args([&deb.path, scratch]).limit(120).run().await?;
        Ok(scratch.join("usr/bin/kubelet"))
    }

    async fn switch_repository(&self, series: (u32, u32)) -> Result<()> {
        let changed = sources::switched(&sources::read_all(&self.paths)?, series);
        changed.iter().try_for_each(|source| files::rewrite(&source.path, &source.text))?;
        let _only_one = self.scratch_in_use.lock().await;
        self.adopt_lists()
    }

    async fn install(&self, version: &str, leave: &[&str], say: Say<'_>) -> Result<()> {
        let mut debs = dpkg::debs_in(&self.staged(version)).await?;
        debs.retain(|deb| !leave.contains(&&*deb.name));
        let installed = dpkg::install(&debs, say).await;
        let held: Vec<String> = files::read_json(&self.staged(version).join(HOLDS))?.unwrap_or_default();
        installed.and(dpkg::set_holds(&held.iter().map(|name| (&**name, true)).collect::<Vec<_>>(), say).await)?;
        match outdated(&self.installed().await?, version).into_iter().find(|name| !leave.contains(name)) {
            Some(name) => Err(Problem::failed(format!("{name} {version} is neither installed nor downloaded"))),
            None => Ok(()),
        }
    }

    async fn hold(&self, held: bool, say: Say<'_>) -> Result<()> {
        dpkg::set_holds(&KUBERNETES.map(|name| (name, held)), say).await
    }

    async fn save(&self, version: &str, dir: &Path) -> Result<()> {
        let staged = dpkg::debs_in(&self.staged(version)).await?;
        let names: Vec<_> = staged.iter().map(|deb| &*deb.name).chain(KUBERNETES).collect();
        let mut packages = dpkg::query(&names).await?;
        packages.dedup();
        for package in packages.iter().filter(|package| package.intact) {
            repack(&package.name, dir).await?;
        }
        let all = sources::read_all(&self.paths)?;
        let changing = sources::switched(&all, version.parse::<VersionRequest>()?.series());
        let repositories = all.iter().filter(|source| changing.iter().any(|changed| changed.path == source.path));
        let repositories = repositories
            .filter_map(|source| Some((source.path.clone(), source.minors().into_iter().map(|found| found.0).max()?)))
            .collect();
        files::write(&dir.join("packages.json"), json!(Saved { packages, repositories }).to_string(), 0o600)
    }

    async fn saved(&self, dir: &Path) -> Result<Vec<Package>> {
        Ok(Self::read_saved(dir)?.packages.into_iter().filter(|package| KUBERNETES.contains(&&*package.name)).collect())
    }

    async fn restore(&self, dir: &Path, say: Say<'_>) -> Result<()> {
        let saved = Self::read_saved(dir)?;
        // Only the minor goes back, so that anything else edited in the file since then stays.
        for (path, series) in &saved.repositories {
            let source =
                sources::read_all(&self.paths)?.into_iter().filter(|source| source.path == *path).collect::<Vec<_>>();
            sources::switched(&source, *series)
                .iter()
                .try_for_each(|source| files::rewrite(&source.path, &source.text))?;
        }
        let installed = dpkg::install(&dpkg::debs_in(dir).await?, say).await;
        let holds: Vec<_> = saved.packages.iter().map(|package| (&*package.name, package.held)).collect();
        installed.and(dpkg::set_holds(&holds, say).await)
    }
}
