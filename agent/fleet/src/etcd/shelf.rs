//! Where backups are kept: a folder, a prefix in an S3 bucket, or the cluster's own nodes.

use std::{
    fmt,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use futures::TryStreamExt;
use nodeagent_proto::{Code, Context, Problem, Result, causes, is_backup_name};
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path as Key,
};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::keepers::Keepers;

#[derive(Clone, Debug)]
pub enum Shelf {
    Folder(PathBuf),
    Bucket {
        name: String,
        prefix: Key,
    },
    /// Text names no keepers, and [`Shelf::kept_by`] does.
    Nodes {
        keepers: Keepers,
        prefix: Key,
    },
}

impl FromStr for Shelf {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || {
            Problem::invalid(format!("{text:?} is no place for backups"), "give a path, s3://BUCKET/PREFIX or nodes://")
        };
        match text.split_once("://") {
            None if !text.trim().is_empty() => Ok(Self::Folder(text.into())),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => {
                let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
                let prefix = Key::parse(prefix).ok().filter(|_| is_name).ok_or_else(invalid)?;
                Ok(Self::Bucket { name: name.into(), prefix })
            }
            Some(("nodes", rest)) => {
                Ok(Self::Nodes { keepers: Keepers::default(), prefix: Key::parse(rest).map_err(|_| invalid())? })
            }
            _ => Err(invalid()),
        }
    }
}

impl fmt::Display for Shelf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket { name, prefix } => write!(f, "s3://{name}/{prefix}"),
            Self::Nodes { prefix, .. } => write!(f, "nodes://{prefix}"),
        }
    }
}

/// With the variables that AWS's own tools read.
fn open(bucket: &str) -> Result<AmazonS3> {
    nodeagent_pki::install_crypto_provider();
    // A backup is encrypted already, and a large one takes its time.
    let client = ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(3600));
    let retry = RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::new().with_client_options(client).with_retry(retry).with_bucket_name(bucket);
    for (name, value) in
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
    {
        if let Some(key) = name.starts_with("AWS_").then(|| name.to_lowercase().parse().ok()).flatten() {
            builder = builder.with_config(key, value);
        }
    }
    builder.with_bucket_name(bucket).build().context("setting up S3")
}

/// A file on this machine, which goes with this value if it is only a copy.
pub(crate) enum Local {
    Own(PathBuf),
    Copy(TempPath),
}

impl Local {
    pub fn path(&self) -> &Path {
        match self {
            Self::Own(path) => path,
            Self::Copy(path) => path,
        }
    }
}

impl Shelf {
    /// Any other place stays as it is.
    pub fn kept_by(self, keepers: impl FnOnce() -> Keepers) -> Self {
        match self {
            Self::Nodes { prefix, .. } => Self::Nodes { keepers: keepers(), prefix },
            other => other,
        }
    }

    fn moved(&self, of_folder: impl FnOnce(&Path) -> PathBuf, of_prefix: impl FnOnce(&Key) -> Key) -> Self {
        let mut moved = self.clone();
        match &mut moved {
            Self::Folder(path) => *path = of_folder(path),
            Self::Bucket { prefix, .. } | Self::Nodes { prefix, .. } => *prefix = of_prefix(prefix),
        }
        moved
    }

    /// `below` has `/` between its parts.
    pub(crate) fn join(&self, below: &str) -> Self {
        self.moved(|path| path.join(below), |prefix| prefix.parts().chain(below.split('/').map(Into::into)).collect())
    }

    pub(crate) fn name(&self) -> String {
        match self {
            Self::Folder(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            Self::Bucket { prefix, .. } | Self::Nodes { prefix, .. } => prefix.filename().unwrap_or_default().into(),
        }
    }

    pub(crate) fn parent(&self) -> Self {
        self.moved(
            |path| std::path::absolute(path).ok().and_then(|it| it.parent().map(Into::into)).unwrap_or_default(),
            |prefix| prefix.parts().take(prefix.parts().count().saturating_sub(1)).collect(),
        )
    }

    /// Where a backup for this place is written first.
    pub(crate) fn draft(&self) -> Result<Local> {
        match self {
            Self::Folder(path) => Ok(Local::Own(path.clone())),
            _ => Ok(Local::Copy(tempfile::NamedTempFile::new().context("making a temporary file")?.into_temp_path())),
        }
    }

    fn explain(&self, error: &object_store::Error) -> Problem {
        let code = if matches!(error, object_store::Error::NotFound { .. }) { Code::NotFound } else { Code::Failed };
        Problem::new(code, format!("{self}: {}", causes(error))).remedy(
            "check the bucket, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and, for another server, AWS_ENDPOINT_URL",
        )
    }

    /// The backups in it and up to two levels below, oldest first. Nothing else is ever listed, and so never deleted.
    pub(crate) async fn list(&self) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        match self {
            Self::Folder(path) if !path.exists() => {}
            Self::Folder(path) => {
                for entry in walkdir::WalkDir::new(path).max_depth(3) {
                    // A disk of its own has a lost+found that only root may read.
                    match entry {
                        Err(error) if error.depth() == 0 => return Err(error).context("listing backups"),
                        entry => found.extend(
                            entry.ok().filter(|it| it.file_type().is_file()).map(|it| Self::Folder(it.into_path())),
                        ),
                    }
                }
            }
            Self::Bucket { name, prefix } => {
                let all: Vec<_> =
                    open(name)?.list(Some(prefix)).try_collect().await.map_err(|error| self.explain(&error))?;
                found
                    .extend(all.into_iter().map(|object| Self::Bucket { name: name.clone(), prefix: object.location }));
            }
            Self::Nodes { keepers, prefix } => {
                let places = keepers.list().await?.into_iter().filter_map(|place| Key::parse(place).ok());
                let here = places.filter(|place| place.prefix_matches(prefix));
                found.extend(here.map(|prefix| Self::Nodes { keepers: keepers.clone(), prefix }));
            }
        }
        found.retain(|file| is_backup_name(&file.name()));
        found.sort_by_key(Self::name);
        Ok(found)
    }

    pub(crate) async fn fetch(&self) -> Result<Local> {
        let (name, key) = match self {
            Self::Folder(path) => return Ok(Local::Own(path.clone())),
            Self::Bucket { name, prefix } => (name, prefix),
            Self::Nodes { keepers, prefix } => {
                let copy = self.draft()?;
                return keepers.fetch(prefix.as_ref(), copy.path()).await.map(|()| copy);
            }
        };
        let mut copy = tempfile::NamedTempFile::new().context("making a temporary file")?;
        let mut chunks = open(name)?.get(key).await.map_err(|error| self.explain(&error))?.into_stream();
        while let Some(chunk) = chunks.try_next().await.map_err(|error| self.explain(&error))? {
            copy.write_all(&chunk).context(format!("writing {}", copy.path().display()))?;
        }
        Ok(Local::Copy(copy.into_temp_path()))
    }

    /// Whether fewer nodes keep this file than should.
    pub(crate) async fn is_at_risk(&self) -> Result<bool> {
        let Self::Nodes { keepers, prefix } = self else { return Ok(false) };
        keepers.is_at_risk(prefix.as_ref()).await
    }

    /// Puts the [`Self::draft`] in its place, and makes sure that it is whole there.
    pub(crate) async fn upload(&self, file: &Path) -> Result<()> {
        let (name, key) = match self {
            Self::Folder(_) => return Ok(()),
            Self::Bucket { name, prefix } => (name, prefix),
            Self::Nodes { keepers, prefix } => return keepers.store(prefix.as_ref(), file).await,
        };
        let (bucket, explain, reading) =
            (open(name)?, |error| self.explain(&error), format!("reading {}", file.display()));
        let (mut input, mut part) = (File::open(file).context(&reading)?, vec![0; 1 << 20]);
        let (mut upload, mut sent) =
            (WriteMultipart::new(bucket.put_multipart(key).await.map_err(explain)?), Sha256::new());
        while let count @ 1.. = input.read(&mut part).context(&reading)? {
            upload.wait_for_capacity(4).await.map_err(explain)?;
            sent.update(&part[..count]);
            upload.write(&part[..count]);
        }
        upload.finish().await.map_err(explain)?;
        let stored = bucket.get(key).await.map_err(explain)?.into_stream();
        let stored =
            stored.try_fold(Sha256::new(), async |hash, chunk| Ok(hash.chain_update(chunk))).await.map_err(explain)?;
        if stored.finalize() != sent.finalize() {
            self.delete().await?;
            return Err(Problem::failed(format!("{self} did not come back as it was sent")));
        }
        Ok(())
    }

    pub(crate) async fn delete(&self) -> Result<()> {
        match self {
            Self::Folder(path) => std::fs::remove_file(path).context(format!("removing {self}")),
            Self::Bucket { name, prefix } => open(name)?.delete(prefix).await.map_err(|error| self.explain(&error)),
            Self::Nodes { keepers, prefix } => keepers.delete(prefix.as_ref()).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_a_path_or_a_bucket() {
        let shown = |text: &str| text.parse::<Shelf>().map(|shelf| shelf.join("a/b").parent().to_string()).ok();
        assert_eq!(shown("S3://keep/etcd/").as_deref(), Some("s3://keep/etcd/a"));
        assert_eq!(shown("s3://keep").as_deref(), Some("s3://keep/a"));
        assert!(["", "s3://", "s3://a/../b", "s3://key:secret@a", "gs://a"].iter().all(|text| shown(text).is_none()));
    }
}
