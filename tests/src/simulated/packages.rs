//! The simulated machine's package manager.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use nodeagent_host::{
    Say, files,
    packages::{Packages, Resolution},
};
use nodeagent_proto::{Code, Package, Problem, Result, VersionRequest};
use serde_json::json;

use super::{SimulatedMachine, machine::write};

const OFFERED: [&str; 3] = ["1.32.3-1.1", "1.32.2-1.1", "1.31.4-1.1"];

fn read_saved(dir: &Path) -> Result<(Vec<Package>, (u32, u32))> {
    files::read_json(&dir.join("saved.json"))?.ok_or_else(|| Problem::failed("nothing was saved"))
}

#[async_trait]
impl Packages for SimulatedMachine {
    async fn installed(&self) -> Result<Vec<Package>> {
        Ok(self.parts().packages.clone())
    }

    async fn check(&self) -> Result<Option<String>> {
        let broken = Problem::blocked("dpkg was interrupted", "repair it").finding(nodeagent_proto::id::DPKG_BROKEN);
        if self.parts().dpkg_was_interrupted { Err(broken) } else { Ok(None) }
    }

    async fn repair(&self, _: Say<'_>) -> Result<()> {
        self.parts().dpkg_was_interrupted = false;
        Ok(())
    }

    async fn resolve(&self, request: &VersionRequest) -> Result<Resolution> {
        let version = OFFERED.into_iter().find(|version| request.matches(version));
        let (version, parts) =
            (version.ok_or_else(|| Problem::new(Code::VersionUnavailable, "not offered"))?, self.parts());
        Ok(Resolution {
            version: version.into(),
            changes: parts.packages.iter().filter(|has| has.version != version).map(|has| has.name.clone()).collect(),
            bytes: 0,
            switches: (parts.repository != request.series()).then(|| "kubernetes.list".into()),
        })
    }

    async fn stage(&self, version: &str) -> Result<()> {
        self.parts().staged = Some(version.into());
        Ok(())
    }

    fn discard_staged(&self) -> Result<()> {
        self.parts().staged = None;
        Ok(())
    }

    async fn staged_kubelet(&self, _: &str, scratch: &Path) -> Result<PathBuf> {
        Ok(scratch.into())
    }

    async fn switch_repository(&self, series: (u32, u32)) -> Result<()> {
        self.parts().repository = series;
        Ok(())
    }

    async fn install(&self, version: &str, leave: &[&str], _: Say<'_>) -> Result<()> {
        let parts = &mut *self.parts();
        for package in parts.packages.iter_mut().filter(|has| has.version != version && !leave.contains(&&*has.name)) {
            let staged = parts.staged.clone().filter(|staged| staged == version);
            package.version = staged.ok_or_else(|| Problem::failed(format!("{version} is not downloaded")))?;
        }
        Ok(())
    }

    async fn hold(&self, held: bool, _: Say<'_>) -> Result<()> {
        self.parts().packages.iter_mut().for_each(|package| package.held = held);
        Ok(())
    }

    async fn save(&self, _: &str, dir: &Path) -> Result<()> {
        let parts = self.parts();
        write(&dir.join("saved.json"), json!([parts.packages, parts.repository]).to_string());
        Ok(())
    }

    async fn saved(&self, dir: &Path) -> Result<Vec<Package>> {
        Ok(read_saved(dir)?.0)
    }

    async fn restore(&self, dir: &Path, _: Say<'_>) -> Result<()> {
        let parts = &mut *self.parts();
        (parts.packages, parts.repository) = read_saved(dir)?;
        Ok(())
    }
}
