//! The directory of backups: `cluster-ID/from-VERSION/TIME-OPERATION-NODE.tar.age`.
//!
//! A restore needs the earliest backups of an upgrade, however often that was tried again. So all that were made on the
//! way from one version form a series, and only whole series are pruned.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::Path,
};

use futures::TryStreamExt;
use nodeagent_client::Client;
use nodeagent_proto::{Context, Problem, Result, Version, is_backup_name};
use serde::{Deserialize, Serialize};

use super::shelf::Shelf;

/// The upgrade under way, the last one, and one to spare.
pub const KEPT_SERIES: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Series {
    /// From the hash of the cluster's CA, since clusters may share a directory and their nodes' names.
    cluster: String,
    from: Version,
}

/// The name of a node's backup of this snapshot. That comes from the node, and must not lead out of the directory.
pub fn file_name(node: &str, snapshot: &str) -> Result<String> {
    let name = format!("{}-{node}.tar.age", snapshot.trim_start_matches("etcd-").trim_end_matches(".db"));
    is_backup_name(&name)
        .then_some(name)
        .ok_or_else(|| Problem::failed(format!("the agent names its snapshot {snapshot:?}")))
}

/// `file` exists only once it is whole and on disk.
pub(crate) async fn download(agent: &Client, snapshot: &str, sha256: &str, file: &Path) -> Result<()> {
    let (dir, draft) = (file.parent().unwrap_or(file), file.with_extension("part"));
    let attempt = format!("writing {}", file.display());
    let mut chunks = std::pin::pin!(agent.download_backup(snapshot, sha256).await?);
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    nodeagent_pki::make_private_dir(dir).context(&attempt)?;
    let mut output = options.write(true).create(true).truncate(true).open(&draft).context(&attempt)?;
    let fill = async {
        while let Some(chunk) = chunks.try_next().await? {
            output.write_all(&chunk).context(&attempt)?;
        }
        output.sync_all().context(&attempt)
    };
    fill.await.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    fs::rename(&draft, file).context(&attempt)?;
    // The directories above may be new too. One that cannot be opened, as none can on Windows, is not ours to sync.
    dir.ancestors().take(3).filter_map(|dir| File::open(dir).ok()).try_for_each(|dir| dir.sync_all()).context(&attempt)
}

/// The directory of a cluster's backups, by its CA.
pub(crate) fn cluster_dir(ca_hash: &str) -> String {
    // It may be read from a record in the cluster.
    format!(
        "cluster-{}",
        String::from_iter(ca_hash.trim_start_matches("sha256:").chars().filter(char::is_ascii_hexdigit).take(12))
    )
}

impl Series {
    pub fn new(ca_hash: &str, from: Version) -> Self {
        Self { cluster: ca_hash.trim_start_matches("sha256:").chars().take(12).collect(), from }
    }

    fn name(&self) -> String {
        format!("from-{}", self.from)
    }

    pub fn dir(&self, top: &Shelf) -> Shelf {
        top.join(&cluster_dir(&self.cluster)).join(&self.name())
    }

    /// Deletes this cluster's backups but for this series and the newest others, and returns them. It touches nothing
    /// that is not named and placed as ours are.
    pub async fn prune(&self, top: &Shelf) -> Result<Vec<Shelf>> {
        let is_other_series = |name: &str| {
            name != self.name()
                && name.strip_prefix("from-").is_some_and(|version| Version::try_from(version.to_owned()).is_ok())
        };
        let (cluster, mut others) = (top.join(&cluster_dir(&self.cluster)), BTreeMap::<_, Vec<_>>::new());
        for backup in cluster.list().await? {
            if is_other_series(&backup.parent().name()) && backup.parent().parent().name() == cluster.name() {
                others.entry(backup.parent().name()).or_default().push(backup);
            }
        }
        let mut others: Vec<_> = others.into_values().collect();
        others.sort_by_key(|backups| backups.last().map(Shelf::name));
        let doomed: Vec<_> = others.into_iter().rev().skip(KEPT_SERIES - 1).flatten().collect();
        for backup in &doomed {
            backup.delete().await?;
            if let Shelf::Folder(dir) = backup.parent() {
                // Refused while anything else is in it.
                let _ = fs::remove_dir(dir);
            }
        }
        Ok(doomed)
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    #[test]
    fn no_name_leads_out_of_the_directory() {
        assert_eq!(file_name("cp", "etcd-20260102T030405Z-ab.db").unwrap(), "20260102T030405Z-ab-cp.tar.age");
        assert!(["../x", "etcd-20260102T030405Z-/../../x.db", ""].iter().all(|name| file_name("cp", name).is_err()));
        assert_eq!(
            Series::new("/../ab", Version::within("1.32.3").unwrap()).dir(&Shelf::Folder("b".into())).to_string(),
            "b/cluster-ab/from-1.32.3"
        );
    }

    #[tokio::test]
    async fn only_old_series_of_the_same_cluster_are_pruned_however_often_one_is_tried() {
        let top = tempfile::tempdir().unwrap();
        let shelf = Shelf::Folder(top.path().into());
        let dir = |series: Series| PathBuf::from(series.dir(&shelf).to_string());
        let series =
            |cluster: &str, minor: u32| Series::new(cluster, Version::within(&format!("1.{minor}.0")).unwrap());
        let plant = |path: PathBuf| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, "").map(|()| path).unwrap()
        };
        let backup = |series: Series, day: u32| plant(dir(series).join(format!("202601{day:02}T000000Z-1-cp.tar.age")));
        let old = [backup(series("aa", 29), 1), backup(series("aa", 30), 2)];
        let mut kept = vec![
            backup(series("aa", 31), 3),
            backup(series("aa", 32), 4),
            backup(series("bb", 28), 1),
            plant(dir(series("aa", 29)).join("etcd.db")),
            plant(top.path().join("cp-20250101T000000Z-1/etcd.db")),
        ];
        // The node's clock has gone back, too.
        kept.extend((0..9).map(|day| backup(series("aa", 33), day / 4)));
        let deleted = series("aa", 33).prune(&shelf).await.unwrap();
        let mut deleted: Vec<_> = deleted.iter().map(|place| PathBuf::from(place.to_string())).collect();
        deleted.sort();
        assert_eq!(deleted, old);
        assert!(kept.iter().all(|path| path.exists()) && !dir(series("aa", 30)).exists());
    }
}
