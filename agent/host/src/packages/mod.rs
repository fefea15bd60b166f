//! The package manager, for Kubernetes' packages and containerd. The rest of the system is in [`crate::patches`].

#[cfg(unix)]
mod apt;
pub(crate) mod choice;
#[cfg(unix)]
mod either;
#[cfg(unix)]
mod lock;
pub mod plain;
#[cfg(unix)]
mod rpm;
#[cfg(unix)]
mod sources;
pub mod undo;

use std::path::{Path, PathBuf};

#[cfg(unix)]
pub use apt::Apt;
use async_trait::async_trait;
#[cfg(unix)]
pub use either::Either;
use nodeagent_proto::{Package, Problem, Repository, Result, VersionRequest};
#[cfg(unix)]
pub use rpm::Rpm;
use serde::de::DeserializeOwned;

use self::undo::{Incoming, Undo};
use crate::{Say, files, patches::Patcher, unsupported};

/// By the distribution's own word: Debian can have rpm installed, and Fedora dpkg.
#[cfg(unix)]
fn of_distribution(paths: &crate::Paths) -> std::sync::Arc<dyn Packages> {
    let read = |file: &str| files::read_text(&paths.follow(file)).ok().flatten();
    let release = read("/etc/os-release").or_else(|| read("/usr/lib/os-release")).unwrap_or_default();
    let release = crate::services::parse_environment(&release);
    let mut family = ["ID", "ID_LIKE"].iter().filter_map(|key| release.get(*key)).flat_map(|ids| ids.split(' '));
    let names_rpm = family.any(|id| ["fedora", "rhel", "centos", "amzn"].contains(&id));
    let has = |program: &str| crate::command::find(program).is_some();
    if names_rpm || (has("rpm") && !has("dpkg-query")) {
        std::sync::Arc::new(Rpm::new(paths.clone()))
    } else {
        std::sync::Arc::new(Apt::new(paths.clone()))
    }
}

/// A JSON file of ours in `dir`, unless its format is newer than `known`.
pub(crate) fn read_saved<T: DeserializeOwned>(dir: &Path, name: &str, known: u32) -> Result<T> {
    let missing = || Problem::failed(format!("{} is missing", dir.join(name).display()));
    let saved: serde_json::Value = files::read_json(&dir.join(name))?.ok_or_else(missing)?;
    if saved["version"].as_u64().is_some_and(|version| version > known.into()) {
        let detail = format!("{} was saved by a newer nodeagent", dir.join(name).display());
        return Err(Problem::blocked(detail, "install that version again"));
    }
    serde_json::from_value(saved).map_err(|error| Problem::failed(format!("reading {}: {error}", dir.display())))
}

fn cannot_be_patched() -> Problem {
    let what = if cfg!(windows) { "Windows" } else { "a system without apt or dnf" };
    Problem::blocked(format!("patching {what} is not supported"), "leave this node out, and use its own updater")
}

pub const KUBERNETES: [&str; 3] = ["kubeadm", "kubelet", "kubectl"];

/// What installing a version would take.
#[derive(Clone, Debug, Default)]
pub struct Resolution {
    /// The exact package version.
    pub version: String,
    /// Packages that would be installed or replaced, dependencies included.
    pub changes: Vec<String>,
    /// The size of the Kubernetes packages once installed.
    pub bytes: u64,
    /// The repository file that would be switched to the version's minor.
    pub switches: Option<PathBuf>,
    /// The file of a signing key that has expired here, and that the repository has extended.
    pub renews_key: Option<PathBuf>,
}

#[async_trait]
pub trait Packages: Send + Sync {
    /// Those of [`KUBERNETES`] that are on the machine.
    async fn installed(&self) -> Result<Vec<Package>>;
    /// The named packages that are on the machine.
    async fn query(&self, names: &[String]) -> Result<Vec<Package>>;
    /// Fails if the package database needs repair. Returns who is using it now, if anyone.
    async fn check(&self) -> Result<Option<String>>;
    /// Finishes the work of an interrupted installation.
    async fn repair(&self, say: Say<'_>) -> Result<()>;
    /// Changes nothing on the machine, even when the version is in another minor's repository.
    async fn resolve(&self, request: &VersionRequest) -> Result<Resolution>;
    /// Downloads what `version` needs, so that installing it takes no repository.
    async fn stage(&self, version: &str) -> Result<()>;
    fn discard_staged(&self) -> Result<()>;
    /// The directory that `stage` fills.
    fn staged(&self, version: &str) -> PathBuf;
    /// The packages in a staged directory.
    async fn incoming(&self, dir: &Path) -> Result<Vec<Incoming>>;
    /// A program of the staged or saved packages in `dir`, as a file that can be run from `scratch`.
    async fn program(&self, dir: &Path, name: &str, scratch: &Path) -> Result<Option<PathBuf>>;
    async fn switch_repository(&self, series: (u32, u32)) -> Result<()>;
    /// Installs what is staged and not yet in place, except `leave`. Holds are kept.
    async fn install(&self, version: &str, leave: &[&str], say: Say<'_>) -> Result<()>;
    /// Holds or releases the Kubernetes packages, and reads the result back.
    async fn hold(&self, held: bool, say: Say<'_>) -> Result<()>;
    /// Saves into `dir` all that installing `version` would replace: packages, holds and repository.
    async fn save(&self, version: &str, dir: &Path) -> Result<()>;
    /// The packages as `save` found them.
    async fn saved(&self, dir: &Path) -> Result<Vec<Package>>;
    /// Carries out `undo` with what `save` kept. Returns what it had to leave, in words.
    async fn restore(&self, dir: &Path, undo: &Undo, say: Say<'_>) -> Result<Vec<String>>;

    /// Whether the Kubernetes programs are plain files, which no package manager knows of.
    async fn is_plain(&self) -> bool {
        false
    }

    /// Whether some package has installed this file.
    async fn owns(&self, _file: &Path) -> Result<bool> {
        Ok(false)
    }

    /// Takes the repository's later issue of the key that the machine trusts, if only that verifies it.
    async fn renew_key(&self, _series: (u32, u32)) -> Result<()> {
        Ok(())
    }

    /// Fails if `save` could not keep one of these packages, so that no rollback could bring it back.
    async fn check_can_save(&self, _names: &[String]) -> Result<()> {
        Ok(())
    }

    /// Whether an update waits for a reboot, from a package manager that can be asked.
    async fn reboot_need(&self) -> Option<nodeagent_proto::RebootNeed> {
        None
    }

    /// Whether a repository that a node describes is of this package manager's kind.
    fn can_use(&self, _repository: &Repository) -> bool {
        true
    }

    /// Whether some repository of the machine's is known to have Kubernetes.
    async fn offers_kubernetes(&self) -> Result<bool> {
        Ok(true)
    }

    /// Where this machine has Kubernetes from, for a new one to use too.
    fn repository(&self) -> Result<Repository> {
        unsupported("describe its repository")
    }

    async fn add_repository(&self, _repository: &Repository) -> Result<()> {
        unsupported("add a repository")
    }

    fn patcher(&self) -> Result<&dyn Patcher> {
        Err(cannot_be_patched())
    }

    fn runtime(&self) -> Result<&dyn RuntimePackage> {
        unsupported("manage containerd's package")
    }
}

/// containerd's package, whatever its packager calls it.
#[async_trait]
pub trait RuntimePackage: Send + Sync {
    async fn installed(&self) -> Result<Option<Package>>;
    /// The newest version on offer that begins with `request`, or with anything.
    async fn resolve(&self, request: Option<&str>) -> Result<String>;
    async fn stage(&self, version: &str) -> Result<()>;
    /// The directory that `stage` fills.
    fn staged(&self, version: &str) -> PathBuf;
    /// Saves what installing `version` would replace, for [`Packages::restore`].
    async fn save(&self, version: &str, dir: &Path) -> Result<()>;
    /// Installs what is staged.
    async fn install(&self, version: &str, say: Say<'_>) -> Result<()>;
    async fn hold(&self, held: bool, say: Say<'_>) -> Result<()>;

    /// Whether it is a plain file, which no package manager knows of.
    async fn is_plain(&self) -> bool {
        false
    }
}
