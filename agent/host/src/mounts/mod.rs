//! What is mounted. Nothing here looks inside a mount: a dead network volume would hang the caller.

#[cfg(unix)]
mod table;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use nodeagent_proto::Result;
#[cfg(unix)]
pub use table::MountTable;

#[async_trait]
pub trait Mounts: Send + Sync {
    /// Every mount point, in the order that they were mounted.
    fn all(&self) -> Result<Vec<PathBuf>>;
    /// Succeeds if nothing is mounted there. Never lazy: a detached volume would still be in use.
    async fn unmount(&self, point: &Path) -> Result<()>;

    /// The mounts inside `dir`, not `dir` itself, in an order that they can be unmounted in.
    fn below(&self, dir: &Path) -> Result<Vec<PathBuf>> {
        let dir = dir.canonicalize().unwrap_or_else(|_| dir.to_owned());
        let mut points: Vec<_> =
            self.all()?.into_iter().rev().filter(|point| point.starts_with(&dir) && *point != dir).collect();
        points.sort_by_key(|point| std::cmp::Reverse(point.components().count()));
        Ok(points)
    }
}
