//! On Windows a volume is a junction or a link to a directory, so those are its mounts.

use std::{
    fs,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use nodeagent_proto::Result;
use walkdir::{DirEntry, WalkDir};

use crate::{Paths, archive::copyable, files, mounts::Mounts};

pub struct Links(pub Paths);

/// Never looks behind a link.
fn links_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let is_link = |entry: &walkdir::Result<DirEntry>| entry.as_ref().map_or(true, DirEntry::path_is_symlink);
    let mut links = copyable(dir, WalkDir::new(dir).min_depth(1).into_iter().filter(is_link))?;
    // The kubelet's certificate is a link to a file beside it. The pki link leads only to what a reset empties anyway.
    links.retain(|link| !link.ends_with("etc/kubernetes/pki") && link.extension().is_none_or(|it| it != "pem"));
    Ok(links)
}

#[async_trait]
impl Mounts for Links {
    fn all(&self) -> Result<Vec<PathBuf>> {
        Ok([links_in(&self.0.kubelet_dir())?, links_in(&self.0.kubernetes())?].concat())
    }

    fn below(&self, dir: &Path) -> Result<Vec<PathBuf>> {
        let mut links = links_in(&dir.canonicalize().unwrap_or_else(|_| dir.to_owned()))?;
        links.retain(|link| !link.is_file());
        Ok(links)
    }

    async fn unmount(&self, point: &Path) -> Result<()> {
        if fs::symlink_metadata(point).is_ok_and(|found| found.is_symlink()) { files::remove(point) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volumes_link_goes_and_its_data_stays() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path().canonicalize().unwrap());
        let (data, volume) = (paths.join("disk/data"), paths.kubelet_dir().join("pods/a/volume"));
        for file in [&data, &volume.with_file_name("hosts"), &paths.cluster_ca(), &paths.pki_link().with_file_name("x")]
        {
            files::write(file, "", 0o600).unwrap();
        }
        crate::os::symlink(&paths.join("disk"), &volume, true).unwrap();
        crate::os::symlink(&paths.pki(), &paths.pki_link(), true).unwrap();
        let links = Links(paths.clone());
        assert_eq!(links.below(&paths.kubelet_dir()).unwrap(), [&*volume]);
        futures::executor::block_on(links.unmount(&volume)).unwrap();
        assert!(links.all().unwrap().is_empty() && data.exists());
    }
}
