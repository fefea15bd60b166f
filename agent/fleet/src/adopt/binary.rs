//! The programs that can be sent to nodes, by the architecture that each was built for.

use std::{collections::BTreeMap, path::PathBuf};

use nodeagent_proto::{Context, Problem, Result, System};
use sha2::{Digest, Sha256};

pub struct Binary {
    pub bytes: Vec<u8>,
    pub sha256: String,
}

pub struct Binaries(BTreeMap<&'static str, Binary>);

const WINDOWS: &str = "Windows on amd64";

/// As Kubernetes names it, read from the file's header: its name can lie.
pub fn architecture(program: &[u8]) -> Option<&'static str> {
    if program.starts_with(b"MZ") {
        let header = u32::from_le_bytes(*program.get(60..)?.first_chunk()?) as usize;
        return program.get(header..)?.starts_with(b"PE\0\0\x64\x86").then_some(WINDOWS);
    }
    let header = program.get(..20).filter(|header| header.starts_with(b"\x7fELF"))?;
    Some(match (header[5], header[18], header[19]) {
        (1, 62, 0) => "amd64",
        (1, 183, 0) => "arm64",
        (1, 40, 0) => "arm",
        (1, 21, 0) => "ppc64le",
        (1, 243, 0) => "riscv64",
        (2, 0, 22) => "s390x",
        _ => return None,
    })
}

impl Binaries {
    /// This program, and `files`, each of which replaces it for its own architecture.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let mut all = BTreeMap::new();
        let own = std::env::current_exe().context("finding this program")?;
        for file in files.iter().chain([&own]) {
            let unusable =
                |why| Problem::invalid(why, "give --binary a release's bare program, not a package or an archive");
            let bytes = std::fs::read(file)
                .context(format!("reading {}", file.display()))
                .map_err(|why| unusable(why.detail))?;
            match architecture(&bytes) {
                Some(found) => {
                    all.entry(found).or_insert_with(|| Binary { sha256: hex::encode(Sha256::digest(&bytes)), bytes });
                }
                None if *file == own => {}
                None => return Err(unusable(format!("{} is not a program for a node", file.display()))),
            }
        }
        Ok(Self(all))
    }

    pub fn suited_to(&self, system: &System) -> Result<&Binary> {
        self.built_for(match &*system.architecture {
            _ if system.is_windows() => WINDOWS,
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "armv7l" => "arm",
            same => same,
        })
    }

    pub fn built_for(&self, architecture: &str) -> Result<&Binary> {
        self.0.get(architecture).ok_or_else(|| {
            let detail =
                format!("the node's architecture is {architecture:?}, and there is no nodeagent for that here");
            Problem::blocked(detail, "add --binary FILE, with a build for it")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_serves_the_architecture_in_its_header() {
        let dir = tempfile::tempdir().unwrap();
        let (s390x, archive) = (dir.path().join("nodeagent-amd64"), dir.path().join("release.tar.gz"));
        std::fs::write(&s390x, b"\x7fELF\x02\x02\x01\0\0\0\0\0\0\0\0\0\0\x03\0\x16").unwrap();
        std::fs::write(&archive, b"\x1f\x8b").unwrap();
        assert!(Binaries::load(&[]).unwrap().built_for("s390x").is_err());
        assert_eq!(Binaries::load(&[s390x]).unwrap().built_for("s390x").unwrap().bytes.len(), 20);
        assert!(Binaries::load(&[archive]).err().unwrap().detail.contains("is not a program for a node"));
    }
}
