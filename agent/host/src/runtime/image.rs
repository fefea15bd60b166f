//! The controller's image: this program alone, as an OCI archive, and its import into containerd.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use nodeagent_proto::{CONTROLLER_IMAGE, Context, Problem, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{Paths, command::Command, files, kubelet, pattern};

const OCI: &str = "application/vnd.oci.image";
const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";
/// On the image, with the checksum of its program.
const PROGRAM_LABEL: &str = "nodeagent.internal/program";

/// A program for one architecture, as Kubernetes names that.
pub struct Program {
    pub file: PathBuf,
    pub architecture: String,
    /// None for a static one.
    pub libraries: Vec<PathBuf>,
}

type Archive<'a> = tar::Builder<&'a mut dyn Write>;

/// With no time or owner of this machine's, so that the same program gives the same image.
fn append(archive: &mut Archive<'_>, name: &str, mode: u32, bytes: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(if name.ends_with('/') { tar::EntryType::Directory } else { tar::EntryType::Regular });
    header.set_size(bytes);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, name.trim_start_matches('/'), content)
}

/// Returns its descriptor.
fn add_blob(archive: &mut Archive<'_>, kind: &str, mut content: impl Read + Seek) -> io::Result<Value> {
    let mut hash = Sha256::new();
    let bytes = content.rewind().and_then(|()| io::copy(&mut content, &mut hash))?;
    let digest = hex::encode(hash.finalize());
    content.rewind().and_then(|()| append(archive, &format!("blobs/sha256/{digest}"), 0o644, bytes, content))?;
    Ok(json!({"mediaType": format!("{OCI}.{kind}"), "digest": format!("sha256:{digest}"), "size": bytes}))
}

fn add_json(archive: &mut Archive<'_>, kind: &str, document: &Value) -> io::Result<Value> {
    add_blob(archive, kind, io::Cursor::new(document.to_string()))
}

fn layer(program: &Program, scratch: &Path) -> io::Result<File> {
    // Webhooks, gates and buckets are trusted as this machine trusts them.
    let roots = [ROOTS, "/etc/pki/tls/certs/ca-bundle.crt"].map(Path::new).into_iter().find(|file| file.exists());
    let libraries = program.libraries.iter().map(|file| (file.display().to_string(), &**file));
    let all = [("nodeagent".to_owned(), &*program.file)].into_iter().chain(libraries);
    let mut layer = tempfile::tempfile_in(scratch)?;
    let mut archive = Archive::new(&mut layer);
    append(&mut archive, "tmp/", 0o1777, 0, io::empty())?;
    for (name, file) in all.chain(roots.map(|file| (ROOTS.into(), file))) {
        let file = File::open(file)?;
        append(&mut archive, &name, 0o755, file.metadata()?.len(), file)?;
    }
    archive.into_inner()?;
    Ok(layer)
}

fn pack(programs: &[Program], name: &str, scratch: &Path, output: &mut dyn Write) -> io::Result<()> {
    let (mut archive, mut manifests) = (Archive::new(output), Vec::new());
    for program in programs {
        let layer = add_blob(&mut archive, "layer.v1.tar", layer(program, scratch)?)?;
        let config = json!({
            "os": "linux",
            "architecture": program.architecture,
            "config": {"Entrypoint": ["/nodeagent"], "Cmd": ["controller", "run"], "User": "65532:65532"},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = add_json(&mut archive, "config.v1+json", &config)?;
        let manifest = json!({"schemaVersion": 2, "mediaType": format!("{OCI}.manifest.v1+json"), "config": config, "layers": [layer]});
        let mut descriptor = add_json(&mut archive, "manifest.v1+json", &manifest)?;
        descriptor["platform"] = json!({"os": "linux", "architecture": program.architecture});
        manifests.push(descriptor);
    }
    let index =
        |manifests| json!({"schemaVersion": 2, "mediaType": format!("{OCI}.index.v1+json"), "manifests": manifests});
    let mut image = add_json(&mut archive, "index.v1+json", &index(manifests))?;
    let tag = name.rsplit(':').next();
    image["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag});
    for (file, document) in [("index.json", index(vec![image])), ("oci-layout", json!({"imageLayoutVersion": "1.0.0"}))]
    {
        let text = document.to_string();
        append(&mut archive, file, 0o644, text.len() as u64, text.as_bytes())?;
    }
    archive.finish()
}

/// One image for all of their architectures.
pub fn write(programs: &[Program], name: &str, file: &Path) -> Result<()> {
    let scratch = std::path::absolute(file).context("finding its directory")?.with_file_name("");
    File::create(file)
        .and_then(|mut output| pack(programs, name, &scratch, &mut output))
        .context(format!("writing {}", file.display()))
}

impl Program {
    /// It runs here, so `ldd` can tell what a build that is not static needs.
    pub async fn of_this_machine(file: &Path) -> Result<Self> {
        let listed = Command::new("ldd", [file]).output().await.map(|ldd| ldd.stdout).unwrap_or_default();
        let libraries = pattern(r"(/\S+) \(0x").captures_iter(&listed).map(|found| found[1].into()).collect();
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "powerpc64" => "ppc64le",
            same => same,
        };
        Ok(Self { file: file.into(), architecture: architecture.into(), libraries })
    }
}

/// The images that the kubelet can use.
pub struct Store(String);

impl Store {
    pub fn of(paths: &Paths) -> Result<Self> {
        let socket = kubelet::cri_socket(paths);
        let address = socket.strip_prefix("unix://").filter(|path| path.contains("containerd"));
        address.map(|path| Self(path.into())).ok_or_else(|| {
            Problem::blocked("only containerd on Linux can be given an image", "install the controller's Helm chart")
        })
    }

    fn images(&self, arguments: &[&str]) -> Command {
        Command::new("ctr", ["--address", &self.0, "--namespace", "k8s.io", "images"]).args(arguments).limit(300)
    }

    /// Names and digests.
    async fn list(&self, filter: &str) -> Result<Vec<(String, String)>> {
        let table = self.images(&["list", filter]).run().await?;
        let row = pattern(r"(?m)^(\S+)\s+\S+\s+(sha256:\S+)");
        Ok(row.captures_iter(&table).map(|found| (found[1].into(), found[2].into())).collect())
    }

    async fn digest(&self, more: &str) -> Result<Option<String>> {
        Ok(self.list(&format!("name==\"{CONTROLLER_IMAGE}\"{more}")).await?.pop().map(|(_, digest)| digest))
    }

    pub async fn has(&self, program_sha256: &str) -> Result<bool> {
        Ok(self.digest(&format!(",labels.\"{PROGRAM_LABEL}\"=={program_sha256}")).await?.is_some())
    }

    /// containerd also knows an image by its id. A container that runs from it goes on.
    async fn forget(&self, digest: &str) -> Result<()> {
        for (name, _) in self.list(&format!("target.digest==\"{digest}\"")).await? {
            self.images(&["remove", &name]).run().await?;
        }
        Ok(())
    }

    /// Pinned, since no registry has it once the kubelet has cleared it away.
    pub async fn import(&self, program: Program, sha256: &str, scratch: &Path) -> Result<()> {
        let (earlier, file) = (self.digest("").await?, scratch.join("image.tar"));
        let bytes = program.file.metadata().context("measuring the agent")?.len();
        files::make_dir(scratch, 0o700).and_then(|()| files::check_space(&[(scratch.into(), bytes * 5)]))?;
        let import = async {
            let archive = file.clone();
            files::blocking(move || write(&[program], CONTROLLER_IMAGE, &archive)).await?;
            self.images(&["import"]).arg(&file).run().await
        };
        import.await.and(files::remove(&file))?;
        let labels = ["io.cri-containerd.pinned=pinned", &format!("{PROGRAM_LABEL}={sha256}")];
        self.images(&["label", CONTROLLER_IMAGE]).args(labels).run().await?;
        match earlier {
            Some(earlier) if self.digest("").await?.as_ref() != Some(&earlier) => self.forget(&earlier).await,
            _ => Ok(()),
        }
    }

    pub async fn remove(&self) -> Result<()> {
        match self.digest("").await? {
            Some(digest) => self.forget(&digest).await,
            None => Ok(()),
        }
    }
}
