//! What a restore starts from: an encrypted backup, a plain snapshot, or a backup of 0.5.0. A backup is only ever
//! decrypted on its way to a node, so no Secret lies on this machine's disk.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{Stream, stream};
use nodeagent_proto::{Code, Context, Problem, Result, SecretFiles, Version};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    backups::cluster_dir,
    shelf::{Local, Shelf},
};

const FORMAT_VERSION: u64 = 1;
const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const CA: &str = "kubernetes/pki/ca.crt";
const CA_KEY: &str = "kubernetes/pki/ca.key";
const HEADER: &str = "backup.json";

fn manifest(component: &str) -> String {
    format!("kubernetes/manifests/{component}.yaml")
}

fn wanted() -> Vec<String> {
    COMPONENTS.map(manifest).into_iter().chain([CA, CA_KEY, HEADER].map(Into::into)).collect()
}

/// The few files of a backup that a restore looks at, by name.
#[derive(Default)]
pub struct Files(BTreeMap<String, Vec<u8>>);

impl Files {
    fn container(&self, component: &str) -> Option<Value> {
        let pod: Value = serde_saphyr::from_slice(self.0.get(&manifest(component))?).ok()?;
        Some(pod["spec"]["containers"][0].clone())
    }

    /// Whose they are.
    pub fn member(&self) -> Option<String> {
        self.container("etcd")?["command"]
            .as_array()?
            .iter()
            .find_map(|word| Some(word.as_str()?.strip_prefix("--name=")?.into()))
    }

    pub fn apiserver_version(&self) -> Option<Version> {
        Version::of_image(self.container("kube-apiserver")?["image"].as_str()?)
    }

    pub fn ca_hashes(&self) -> Vec<String> {
        self.0.get(CA).and_then(|pem| nodeagent_pki::key_hashes(pem).ok()).unwrap_or_default()
    }

    pub fn manifests(&self) -> SecretFiles {
        let one = |name: String| Some((format!("/etc/{name}"), BASE64_STANDARD.encode(self.0.get(&name)?)));
        SecretFiles(COMPONENTS.map(manifest).into_iter().filter_map(one).collect())
    }
}

#[derive(Clone)]
enum Form {
    /// With the directory of the key.
    Encrypted(PathBuf),
    Plain,
    /// A directory with `etcd.db` and `kubernetes/`.
    Unpacked,
}

#[derive(Clone)]
pub struct Source {
    pub place: Shelf,
    local: Arc<Local>,
    form: Form,
}

fn is_unpacked(place: &Shelf) -> bool {
    matches!(place, Shelf::Folder(dir) if dir.join("etcd.db").is_file())
}

impl Source {
    /// Of a directory, it takes this cluster's newest backup; of an upgrade's series, the earliest.
    pub async fn find(given: &Shelf, ca_hash: &str, home: &Path) -> Result<Self> {
        let is_file = match given {
            Shelf::Folder(path) => path.is_file() || is_unpacked(given),
            _ => [".age", ".db"].iter().any(|end| given.name().ends_with(end)),
        };
        if is_file {
            return Self::open(given.clone(), home).await;
        }
        let mut all = given.list().await?;
        let is_anothers = |dir: String| dir.starts_with("cluster-") && dir != cluster_dir(ca_hash);
        all.retain(|file| !is_anothers(file.parent().parent().name()));
        let chosen = if given.name().starts_with("from-") { all.first() } else { all.last() };
        let none = || {
            Problem::new(Code::NotFound, format!("{given} is no file, and holds no backup of this cluster"))
                .remedy("name a backup, a snapshot, or where `nodeagent etcd backup` puts them")
        };
        Self::open(chosen.ok_or_else(none)?.clone(), home).await
    }

    pub async fn open(place: Shelf, home: &Path) -> Result<Self> {
        let (local, mut start) = (Arc::new(place.fetch().await?), Vec::new());
        if is_unpacked(&place) {
            return Ok(Self { place, local, form: Form::Unpacked });
        }
        File::open(local.path())
            .and_then(|file| file.take(18).read_to_end(&mut start))
            .context(format!("reading {place}"))?;
        let form = if start == b"age-encryption.org" { Form::Encrypted(home.into()) } else { Form::Plain };
        Ok(Self { place, local, form })
    }

    /// The other backups in the same directory, oldest first. Each control plane's manifests are in one of its own.
    pub async fn neighbours(&self) -> Result<Vec<Shelf>> {
        match (&self.form, self.place.parent()) {
            (Form::Encrypted(_), dir) => dir.list().await,
            (Form::Unpacked, Shelf::Folder(dir)) => {
                let entries = fs::read_dir(&dir).context(format!("listing {}", dir.display()))?.flatten();
                let mut all: Vec<_> = entries.map(|entry| Shelf::Folder(entry.path())).filter(is_unpacked).collect();
                all.sort_by_key(Shelf::name);
                Ok(all)
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Gives `read` the snapshot, and returns what that makes of it.
    fn walk<T>(&self, read: impl FnOnce(&mut dyn Read) -> io::Result<T>) -> Result<(Files, T)> {
        let (path, mut files, reading) = (self.local.path(), Files::default(), format!("reading {}", self.place));
        let Form::Encrypted(home) = &self.form else {
            let is_dir = matches!(self.form, Form::Unpacked);
            files
                .0
                .extend(wanted().into_iter().filter_map(|name| Some((name.clone(), fs::read(path.join(name)).ok()?))));
            let snapshot = File::open(if is_dir { path.join("etcd.db") } else { path.into() });
            return Ok((files, snapshot.and_then(|mut file| read(&mut file)).context(reading)?));
        };
        let encrypted = BufReader::new(File::open(path).context(&reading)?);
        let clear = nodeagent_pki::decrypt(home, encrypted).map_err(|problem| problem.during(&self.place))?;
        let unpack = || {
            for entry in tar::Archive::new(clear).entries()? {
                let (mut entry, mut content) = (entry?, Vec::new());
                let name = entry.path()?.display().to_string();
                if name == "etcd.db" {
                    return read(&mut entry);
                } else if wanted().contains(&name) {
                    entry.take(1 << 20).read_to_end(&mut content)?;
                    files.0.insert(name, content);
                }
            }
            Err(io::Error::other("it holds no etcd.db"))
        };
        let made = unpack()
            .map_err(|error| Problem::blocked(format!("{} is damaged: {error}", self.place), "name another backup"))?;
        Ok((files, made))
    }

    /// An operator can put a file on a node, and encrypt it. Only a control plane can put the cluster's key in one.
    fn check_origin(&self, files: &Files) -> Result<()> {
        let is_proven =
            files.0.get(CA_KEY).zip(files.0.get(CA)).is_some_and(|(key, ca)| nodeagent_pki::is_key_of(key, ca));
        if is_proven || !matches!(self.place, Shelf::Nodes { .. }) {
            return Ok(());
        }
        Err(Problem::blocked(
            format!(
                "{} lacks the key of the cluster's one CA, so nothing shows that a control plane made it",
                self.place
            ),
            "name another; or, if you trust it, copy it from a node's /var/lib/nodeagent/cluster-backups and name that file",
        ))
    }

    pub fn files(&self) -> Result<Files> {
        let (files, ()) = self.walk(|_| Ok(()))?;
        self.check_origin(&files).map(|()| files)
    }

    /// Reads all of it. Returns the snapshot's checksum and size too.
    pub fn check(&self) -> Result<(Files, String, u64)> {
        let mut hash = Sha256::new();
        let (files, bytes) = self.walk(|snapshot| io::copy(snapshot, &mut hash))?;
        self.check_origin(&files)?;
        let sha256 = hex::encode(hash.finalize());
        let header: Value = files.0.get(HEADER).and_then(|text| serde_json::from_slice(text).ok()).unwrap_or_default();
        if header["version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            return Err(Problem::blocked(format!("{} was made by a newer nodeagent", self.place), "use that version"));
        }
        if header["sha256"].as_str().is_some_and(|recorded| recorded != sha256) {
            return Err(Problem::blocked(
                format!("{} is damaged: its checksum differs", self.place),
                "name another backup",
            ));
        }
        Ok((files, sha256, bytes))
    }

    /// The snapshot's bytes. If they break off, the node finds another checksum.
    pub fn stream(&self) -> impl Stream<Item = io::Result<Vec<u8>>> + Send + use<> {
        let (source, (sender, mut receiver)) = (self.clone(), tokio::sync::mpsc::channel(4));
        let send = move |snapshot: &mut dyn Read| loop {
            let mut chunk = Vec::new();
            if snapshot.take(1 << 18).read_to_end(&mut chunk)? == 0 || sender.blocking_send(Ok(chunk)).is_err() {
                return Ok(());
            }
        };
        tokio::task::spawn_blocking(move || source.walk(send).map(drop));
        stream::poll_fn(move |context| receiver.poll_recv(context))
    }
}
