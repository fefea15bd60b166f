//! The simulated machine's package manager.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use nodeagent_host::{
    Say, files,
    packages::{
        KUBERNETES, Packages, Resolution, RuntimePackage,
        undo::{Incoming, Undo},
    },
};
use nodeagent_proto::{Code, Package, Problem, Repository, Result, VersionRequest};
use serde_json::json;

use super::{SimulatedMachine, machine::write};

/// Of a mirror that takes a token in the path.
pub const REPOSITORY: &str = "http://192.0.2.1/m1rr0rt0ken/core:/stable:/v1.32/deb/";
const OFFERED: [&str; 7] =
    ["1.35.1-1.1", "1.34.3-1.1", "1.33.4-1.1", "1.32.3-1.1", "1.32.2-1.1", "1.31.9-1.1", "1.31.4-1.1"];

/// What kubeadm needs from 1.32 on.
const DEPENDENCY: &str = "conntrack";

fn read_saved(dir: &Path) -> Result<(Vec<Package>, (u32, u32))> {
    files::read_json(&dir.join("saved.json"))?.ok_or_else(|| Problem::failed("nothing was saved"))
}

#[async_trait]
impl Packages for SimulatedMachine {
    fn patcher(&self) -> Result<&dyn nodeagent_host::patches::Patcher> {
        Ok(self)
    }

    async fn installed(&self) -> Result<Vec<Package>> {
        Ok(self.parts().packages.clone())
    }

    async fn query(&self, names: &[String]) -> Result<Vec<Package>> {
        let parts = self.parts();
        let all = parts.packages.iter().chain(&parts.dependency).chain(&parts.containerd);
        Ok(all.filter(|package| names.contains(&package.name)).cloned().collect())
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
        let version = OFFERED.into_iter().find(|version| request.matches(version) && !self.parts().lacks_repository);
        let (version, parts) =
            (version.ok_or_else(|| Problem::new(Code::VersionUnavailable, "not offered"))?, self.parts());
        Ok(Resolution {
            version: version.into(),
            changes: parts.packages.iter().filter(|has| has.version != version).map(|has| has.name.clone()).collect(),
            bytes: 0,
            switches: (parts.repository != request.series()).then(|| "kubernetes.list".into()),
            renews_key: parts.key_has_expired.then(|| "kubernetes.gpg".into()),
        })
    }

    async fn stage(&self, version: &str) -> Result<()> {
        self.discard_staged()?;
        files::make_dir(&Packages::staged(self, version), 0o700)
    }

    fn discard_staged(&self) -> Result<()> {
        files::remove(&self.paths.agent_cache().join("packages"))
    }

    fn staged(&self, version: &str) -> PathBuf {
        self.paths.agent_cache().join("packages").join(version)
    }

    async fn incoming(&self, dir: &Path) -> Result<Vec<Incoming>> {
        let incoming = |name: &str, is_new| Incoming { name: name.into(), version: files::name_of(dir), is_new };
        if dir.starts_with(self.paths.agent_cache().join("runtime")) {
            return Ok(vec![incoming("containerd", false)]);
        }
        let dependency = incoming(DEPENDENCY, self.parts().dependency.is_none());
        Ok(KUBERNETES.map(|name| incoming(name, false)).into_iter().chain([dependency]).collect())
    }

    async fn program(&self, _: &Path, name: &str, scratch: &Path) -> Result<Option<PathBuf>> {
        Ok(Some(scratch.join(name)))
    }

    async fn renew_key(&self, _: (u32, u32)) -> Result<()> {
        self.parts().key_has_expired = false;
        Ok(())
    }

    async fn switch_repository(&self, series: (u32, u32)) -> Result<()> {
        self.parts().repository = series;
        Ok(())
    }

    async fn install(&self, version: &str, leave: &[&str], _: Say<'_>) -> Result<()> {
        let parts = &mut *self.parts();
        if parts.install_fails && !leave.contains(&"kubelet") {
            return Err(Problem::failed("dpkg failed"));
        }
        for package in parts.packages.iter_mut().filter(|has| has.version != version && !leave.contains(&&*has.name)) {
            let staged = Packages::staged(self, version).exists().then(|| version.to_owned());
            package.version = staged.ok_or_else(|| Problem::failed(format!("{version} is not downloaded")))?;
            if version.starts_with("1.32") && parts.dependency.is_none() {
                parts.dependency = Some(Package { name: DEPENDENCY.into(), held: false, ..package.clone() });
            }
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
        files::read_json(&dir.join("containerd.json"))?.map_or_else(|| Ok(read_saved(dir)?.0), |one| Ok(vec![one]))
    }

    async fn restore(&self, dir: &Path, undo: &Undo, _: Say<'_>) -> Result<Vec<String>> {
        let parts = &mut *self.parts();
        for package in parts.packages.iter_mut().chain(&mut parts.containerd) {
            *package = undo.reinstall.iter().find(|then| then.name == package.name).unwrap_or(package).clone();
            package.held = undo.holds.iter().find(|(name, _)| *name == package.name).map_or(package.held, |it| it.1);
        }
        parts.dependency.take_if(|package| undo.remove.contains(&package.name));
        let is_ours = undo.from_series.as_ref().is_none_or(|ours| ours.contains(&parts.repository));
        if let Some((_, repository)) = read_saved(dir).ok().filter(|_| is_ours) {
            parts.repository = repository;
        }
        Ok(Vec::new())
    }

    async fn offers_kubernetes(&self) -> Result<bool> {
        Ok(!self.parts().lacks_repository)
    }

    fn repository(&self) -> Result<Repository> {
        Ok(Repository { url: REPOSITORY.into(), key: String::new() })
    }

    async fn add_repository(&self, repository: &Repository) -> Result<()> {
        if repository.url != REPOSITORY {
            return Err(Problem::failed(format!("{}: 403 Forbidden", repository.url)));
        }
        self.parts().lacks_repository = false;
        Ok(())
    }

    fn runtime(&self) -> Result<&dyn RuntimePackage> {
        Ok(self)
    }
}

#[async_trait]
impl RuntimePackage for SimulatedMachine {
    async fn installed(&self) -> Result<Option<Package>> {
        Ok(self.parts().containerd.clone())
    }

    async fn resolve(&self, request: Option<&str>) -> Result<String> {
        Ok(request.unwrap_or("1.7.2").into())
    }

    async fn stage(&self, version: &str) -> Result<()> {
        self.parts().staged_containerd = Some(version.into());
        Ok(())
    }

    fn staged(&self, version: &str) -> PathBuf {
        self.paths.agent_cache().join("runtime").join(version)
    }

    async fn save(&self, _: &str, dir: &Path) -> Result<()> {
        write(&dir.join("containerd.json"), json!(self.parts().containerd).to_string());
        Ok(())
    }

    /// As Debian's package does, it starts what it has installed.
    async fn install(&self, version: &str, _: Say<'_>) -> Result<()> {
        let parts = &mut *self.parts();
        let staged = parts.staged_containerd.clone().filter(|staged| staged == version);
        let version = staged.ok_or_else(|| Problem::failed("containerd is not downloaded"))?;
        parts.running_containerd = Some(version.clone());
        if parts.containerd.is_none() {
            parts.cgroup_driver = Some("cgroupfs".into());
        }
        parts.containerd = Some(Package { name: "containerd".into(), version, held: false, intact: true });
        Ok(())
    }

    async fn hold(&self, held: bool, _: Say<'_>) -> Result<()> {
        self.parts().containerd.iter_mut().for_each(|package| package.held = held);
        Ok(())
    }
}
