//! The simulated machine's system packages: `openssl` has a security fix that needs a new library, and leaves sshd stale.

use std::path::Path;

use async_trait::async_trait;
use nodeagent_host::{
    Say,
    patches::{Installation, Patcher, Pending},
};
use nodeagent_proto::{Code, Package, PackageChange, Problem, Result, Update};

use super::SimulatedMachine;

#[async_trait]
impl Patcher for SimulatedMachine {
    async fn refresh(&self) -> Result<()> {
        Ok(())
    }

    async fn pending(&self) -> Result<Pending> {
        let parts = self.parts();
        let update = |(name, installed): (&String, &String)| {
            let version = parts.offered.get(name)?.last().filter(|newest| *newest > installed)?.clone();
            Some(Update {
                name: name.clone(),
                installed: installed.clone(),
                version,
                security: name != "vim",
                held: name == "held",
            })
        };
        Ok(Pending { updates: parts.system.iter().filter_map(update).collect(), marks_security: true })
    }

    async fn all_installed(&self) -> Result<Vec<Package>> {
        let package = |(name, version): (&String, &String)| Package {
            name: name.clone(),
            version: version.clone(),
            held: name == "held",
            intact: true,
        };
        Ok(self.parts().system.iter().map(package).collect())
    }

    /// `tied` needs a later `held`.
    async fn simulate(&self, wanted: &[PackageChange]) -> Result<Vec<PackageChange>> {
        let (parts, mut all) = (self.parts(), wanted.to_vec());
        let is_offered = |it: &PackageChange| {
            parts.offered.get(&it.name).zip(it.to.as_ref()).is_some_and(|(all, to)| all.contains(to))
        };
        if let Some(gone) = wanted.iter().find(|change| !is_offered(change)) {
            return Err(Problem::new(Code::Blocked, format!("no repository has {gone}")));
        }
        for (name, needs) in [("openssl", "libssl"), ("tied", "held")] {
            let has = |name: &str| wanted.iter().any(|change| change.name == name);
            let (from, to) =
                (parts.system.get(needs).cloned(), parts.offered.get(needs).and_then(|all| all.last().cloned()));
            all.extend((has(name) && !has(needs)).then(|| PackageChange {
                name: needs.into(),
                from,
                to,
                security: false,
            }));
        }
        Ok(all)
    }

    async fn sizes(&self, changes: &[PackageChange]) -> Result<(u64, u64)> {
        self.simulate(changes).await.map(|_| (1, 1))
    }

    async fn download(&self, _: &[PackageChange], _: &Path) -> Result<()> {
        Ok(())
    }

    async fn keep_earlier(&self, _: &[PackageChange], _: &Path) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn rehearse(&self, _: &Path) -> Result<Vec<PackageChange>> {
        Ok(Vec::new())
    }

    async fn install(&self, work: &Installation<'_>, _: Say<'_>) -> Result<()> {
        for PackageChange { name, to, .. } in work.changes {
            match to {
                Some(version) => self.parts().system.insert(name.clone(), version.clone()),
                None => self.parts().system.remove(name),
            };
        }
        self.parts().has_stale_service = true;
        Ok(())
    }
}
