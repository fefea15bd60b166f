//! The operating system's updates: what is pending, which of it a patch takes, and the files that it installs from.

mod automatic;
mod choose;
mod point;
mod room;

use std::path::Path;

use async_trait::async_trait;
pub use automatic::automatic_updater;
pub use choose::{Choice, choose, digest};
use jiff::Timestamp;
use nodeagent_proto::{Package, PackageChange, Result, Update};
pub use point::{Point, Stage, Transaction};
pub use room::{check_room, is_kernel};

use crate::{Paths, Say, files, pattern};

#[derive(Default)]
pub struct Pending {
    pub updates: Vec<Update>,
    /// Whether the distribution's repositories say which are security fixes.
    pub marks_security: bool,
}

/// A package manager, as it looks after the whole system. It keeps lists of its own, so looking changes nothing.
#[async_trait]
pub trait Patcher: Send + Sync {
    /// Fails if a repository cannot be read, since its updates would go unseen.
    async fn refresh(&self) -> Result<()>;
    /// By the lists as they are.
    async fn pending(&self) -> Result<Pending>;
    /// Every version of every package.
    async fn all_installed(&self) -> Result<Vec<Package>>;
    /// All that making these changes would change.
    async fn simulate(&self, wanted: &[PackageChange]) -> Result<Vec<PackageChange>>;
    /// Bytes to download, and bytes once installed.
    async fn sizes(&self, changes: &[PackageChange]) -> Result<(u64, u64)>;
    /// With their signatures checked.
    async fn download(&self, changes: &[PackageChange], into: &Path) -> Result<()>;
    /// Keeps what the changes replace. Returns the names of the packages that it could not keep.
    async fn keep_earlier(&self, changes: &[PackageChange], into: &Path) -> Result<Vec<String>>;
    /// As `simulate`, from the files in `dir` alone.
    async fn rehearse(&self, dir: &Path) -> Result<Vec<PackageChange>>;
    /// Installs the files in `dir`, and leaves edited configuration as it is. It may have been cut off before.
    async fn install(&self, work: &Installation<'_>, say: Say<'_>) -> Result<()>;
}

pub struct Installation<'a> {
    pub dir: &'a Path,
    /// An undo's are a patch's in reverse.
    pub changes: &'a [PackageChange],
    /// When its first try began.
    pub began: Timestamp,
    /// No earlier try can have left a package half done.
    pub is_first_try: bool,
    pub is_undo: bool,
}

/// Other commands move these, with checks of their own, so no patch does, whether or not they have a hold.
pub fn is_protected(name: &str) -> bool {
    let names = r"^(kube(adm|let|ctl)|kubernetes(-.*|\d.*)?|cri-(tools|o)[\d.]*|containerd(\.io)?|(rke2|k3s)(-.*)?|nodeagent)(:.*)?$";
    pattern(names).is_match(name)
}

/// Machines of one platform have the same updates.
pub fn platform(paths: &Paths) -> String {
    let read = |file: &str| files::read_text(&paths.follow(file)).ok().flatten();
    let release = read("/etc/os-release").or_else(|| read("/usr/lib/os-release")).unwrap_or_default();
    let release = crate::services::parse_environment(&release);
    let parts = ["ID", "VERSION_ID"].iter().filter_map(|key| release.get(*key)).map(String::as_str);
    parts.chain([std::env::consts::ARCH]).collect::<Vec<_>>().join(" ")
}

/// Whether the machine is as the change leaves it.
pub fn is_made(change: &PackageChange, installed: &[Package]) -> bool {
    let find = |version: &Option<String>| {
        installed.iter().find(|package| package.name == change.name && Some(&package.version) == version.as_ref())
    };
    if change.to.is_some() {
        find(&change.to).is_some_and(|package| package.intact)
    } else {
        find(&change.from).is_none()
    }
}

/// Package managers leave much to the page cache.
#[cfg(unix)]
pub(crate) async fn sync_system() -> Result<()> {
    use nodeagent_proto::Context;
    let sync = |dir: &&str| {
        std::fs::File::open(dir).and_then(|dir| Ok(nix::unistd::syncfs(dir)?)).context(format!("syncing {dir}"))
    };
    let dirs = ["/etc", "/usr", "/boot", "/opt", "/var/lib"];
    files::blocking(move || dirs.iter().filter(|dir| Path::new(dir).exists()).try_for_each(sync)).await
}
