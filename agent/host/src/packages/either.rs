//! A Linux machine has Kubernetes from its package manager or as plain programs, and containerd likewise. That is
//! decided at each call, since an `add` changes it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use nodeagent_proto::{Code, Package, RebootNeed, Repository, Result, VersionRequest};

use super::{
    Packages, Resolution, RuntimePackage, of_distribution,
    plain::{self, Programs},
    undo::{Incoming, Undo},
};
use crate::{Paths, Say, patches::Patcher};

pub struct Either {
    manager: Arc<dyn Packages>,
    plain: Programs,
}

/// Some distributions, such as Flatcar, have no package manager.
fn or_none<T: Default>(answer: Result<T>) -> Result<T> {
    answer.or_else(|problem| if problem.code == Code::NotFound { Ok(T::default()) } else { Err(problem) })
}

impl Either {
    pub fn new(paths: &Paths) -> Self {
        let manager = of_distribution(paths);
        Self { plain: Programs::new(paths.clone()).beside(manager.clone()), manager }
    }

    async fn is_plain_beside(&self, packaged: &[Package]) -> Result<bool> {
        Ok(packaged.iter().all(|package| package.name == "kubectl") && self.plain.is_for_kubelet().await?)
    }

    async fn has_plain_kubernetes(&self) -> Result<bool> {
        self.is_plain_beside(&or_none(self.manager.installed().await)?).await
    }

    async fn has_plain_runtime(&self) -> Result<bool> {
        let is_packaged = or_none(self.manager.runtime()?.installed().await)?.is_some();
        Ok(!is_packaged && self.plain.look_at("containerd").await?.is_some())
    }

    async fn of_kubernetes(&self) -> Result<&dyn Packages> {
        Ok(if self.has_plain_kubernetes().await? { &self.plain } else { &*self.manager })
    }

    async fn of_runtime(&self) -> Result<&dyn RuntimePackage> {
        if self.has_plain_runtime().await? { Ok(&self.plain) } else { self.manager.runtime() }
    }

    /// Whichever has staged or saved what is in it.
    fn of_dir(&self, dir: &Path) -> &dyn Packages {
        if plain::has_filled(dir) { &self.plain } else { &*self.manager }
    }
}

#[async_trait]
impl Packages for Either {
    async fn installed(&self) -> Result<Vec<Package>> {
        let packaged = or_none(self.manager.installed().await)?;
        if self.is_plain_beside(&packaged).await? { Packages::installed(&self.plain).await } else { Ok(packaged) }
    }

    async fn query(&self, names: &[String]) -> Result<Vec<Package>> {
        let mut found = or_none(self.manager.query(names).await)?;
        let mut others = names.to_vec();
        others.retain(|name| !found.iter().any(|package| package.name == *name));
        found.extend(self.plain.query(&others).await?);
        Ok(found)
    }

    async fn check(&self) -> Result<Option<String>> {
        self.manager.check().await
    }

    async fn repair(&self, say: Say<'_>) -> Result<()> {
        self.manager.repair(say).await
    }

    async fn resolve(&self, request: &VersionRequest) -> Result<Resolution> {
        self.of_kubernetes().await?.resolve(request).await
    }

    async fn stage(&self, version: &str) -> Result<()> {
        self.of_kubernetes().await?.stage(version).await
    }

    fn discard_staged(&self) -> Result<()> {
        self.manager.discard_staged()
    }

    fn staged(&self, version: &str) -> PathBuf {
        self.manager.staged(version)
    }

    async fn incoming(&self, dir: &Path) -> Result<Vec<Incoming>> {
        self.of_dir(dir).incoming(dir).await
    }

    async fn program(&self, dir: &Path, name: &str, scratch: &Path) -> Result<Option<PathBuf>> {
        self.of_dir(dir).program(dir, name, scratch).await
    }

    async fn switch_repository(&self, series: (u32, u32)) -> Result<()> {
        self.manager.switch_repository(series).await
    }

    async fn install(&self, version: &str, leave: &[&str], say: Say<'_>) -> Result<()> {
        self.of_kubernetes().await?.install(version, leave, say).await
    }

    async fn hold(&self, held: bool, say: Say<'_>) -> Result<()> {
        self.of_kubernetes().await?.hold(held, say).await
    }

    async fn save(&self, version: &str, dir: &Path) -> Result<()> {
        self.of_kubernetes().await?.save(version, dir).await
    }

    async fn saved(&self, dir: &Path) -> Result<Vec<Package>> {
        self.of_dir(dir).saved(dir).await
    }

    async fn restore(&self, dir: &Path, undo: &Undo, say: Say<'_>) -> Result<Vec<String>> {
        self.of_dir(dir).restore(dir, undo, say).await
    }

    async fn is_plain(&self) -> bool {
        self.has_plain_kubernetes().await == Ok(true)
    }

    async fn renew_key(&self, series: (u32, u32)) -> Result<()> {
        self.manager.renew_key(series).await
    }

    async fn check_can_save(&self, names: &[String]) -> Result<()> {
        self.of_kubernetes().await?.check_can_save(names).await
    }

    async fn reboot_need(&self) -> Option<RebootNeed> {
        self.manager.reboot_need().await
    }

    fn can_use(&self, repository: &Repository) -> bool {
        self.manager.can_use(repository)
    }

    async fn offers_kubernetes(&self) -> Result<bool> {
        self.of_kubernetes().await?.offers_kubernetes().await
    }

    fn repository(&self) -> Result<Repository> {
        self.manager.repository()
    }

    async fn add_repository(&self, repository: &Repository) -> Result<()> {
        self.manager.add_repository(repository).await
    }

    fn patcher(&self) -> Result<&dyn Patcher> {
        self.manager.patcher()
    }

    fn runtime(&self) -> Result<&dyn RuntimePackage> {
        Ok(self)
    }
}

#[async_trait]
impl RuntimePackage for Either {
    async fn installed(&self) -> Result<Option<Package>> {
        match or_none(self.manager.runtime()?.installed().await)? {
            None => self.plain.look_at("containerd").await,
            packaged => Ok(packaged),
        }
    }

    async fn resolve(&self, request: Option<&str>) -> Result<String> {
        self.of_runtime().await?.resolve(request).await
    }

    async fn stage(&self, version: &str) -> Result<()> {
        self.of_runtime().await?.stage(version).await
    }

    fn staged(&self, version: &str) -> PathBuf {
        self.manager.runtime().unwrap_or(&self.plain).staged(version)
    }

    async fn save(&self, version: &str, dir: &Path) -> Result<()> {
        self.of_runtime().await?.save(version, dir).await
    }

    async fn install(&self, version: &str, say: Say<'_>) -> Result<()> {
        self.of_runtime().await?.install(version, say).await
    }

    async fn hold(&self, held: bool, say: Say<'_>) -> Result<()> {
        self.of_runtime().await?.hold(held, say).await
    }

    async fn is_plain(&self) -> bool {
        self.has_plain_runtime().await == Ok(true)
    }
}
