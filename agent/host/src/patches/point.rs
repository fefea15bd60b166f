//! One patch on disk: its downloads, the packages that they replace, and how far it has got.

use std::{collections::BTreeSet, path::PathBuf};

use jiff::Timestamp;
use nodeagent_proto::{Package, PackageChange, Problem, Result, Undone};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{Choice, Installation, Patcher, is_made};
use crate::{Say, files};

const FORMAT_VERSION: u32 = 1;
const FILE: &str = "transaction.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Staged,
    Installing,
    Installed,
    Restoring,
    Restored,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transaction {
    version: u32,
    pub stage: Stage,
    /// When it came to that stage.
    since: Timestamp,
    #[serde(flatten)]
    pub choice: Choice,
    /// Packages whose earlier version could not be kept.
    pub not_kept: Vec<String>,
    /// Of the installed packages when it was staged.
    fingerprint: String,
    /// The services that ran when installing began.
    pub services: BTreeSet<String>,
}

fn fingerprint(installed: &[Package]) -> String {
    hex::encode(Sha256::digest(json!(installed).to_string()))
}

fn reversed(change: &PackageChange) -> PackageChange {
    PackageChange { from: change.to.clone(), to: change.from.clone(), ..change.clone() }
}

/// A new kernel is installed beside the old one, which does not undo it.
fn is_undone(change: &PackageChange, installed: &[Package]) -> bool {
    is_made(&reversed(change), installed)
        && (change.to.is_none() || is_made(&PackageChange { to: None, ..reversed(change) }, installed))
}

/// Debian has the release in the package's name, and RPM distributions in its version.
fn is_of_kernel(change: &PackageChange, release: &str) -> bool {
    let by_version = |to: &String| change.name.starts_with("kernel") && release.starts_with(&format!("{to}."));
    !release.is_empty()
        && ((change.from.is_none() && change.name.ends_with(release)) || change.to.as_ref().is_some_and(by_version))
}

fn is_beside_kernel(change: &PackageChange) -> bool {
    change.name.starts_with("linux-") || change.name.starts_with("kernel")
}

/// rpm knows no half-installed state: a transaction that died leaves both versions listed.
fn is_torn(change: &PackageChange, installed: &[Package]) -> bool {
    let own: Vec<_> = installed.iter().filter(|has| has.name == change.name).collect();
    own.iter().any(|has| !has.intact) || (own.len() > 1 && !is_beside_kernel(change))
}

pub struct Point(pub PathBuf);

impl Point {
    pub fn read(&self) -> Result<Option<Transaction>> {
        self.0.join(FILE).exists().then(|| crate::packages::read_saved(&self.0, FILE, FORMAT_VERSION)).transpose()
    }

    fn advance(&self, transaction: &mut Transaction, stage: Stage) -> Result<()> {
        if transaction.stage != stage {
            (transaction.stage, transaction.since) = (stage, Timestamp::now());
        }
        files::write(&self.0.join(FILE), json!(transaction).to_string(), 0o600)
    }

    fn existing(&self) -> Result<Transaction> {
        self.read()?.ok_or_else(|| Problem::blocked("the patch's downloads are gone", "run the same command again"))
    }

    /// Takes the place of any other patch.
    pub async fn stage(&self, patcher: &dyn Patcher, choice: &Choice) -> Result<Vec<String>> {
        let changes = &choice.changes;
        // A service that an earlier try has left down must not count as down before the patch.
        let ran = self.read()?.map(|earlier| earlier.services).unwrap_or_default();
        files::remove(self.0.parent().unwrap_or(&self.0))?;
        let fill = async |dir: &std::path::Path| {
            let fingerprint = fingerprint(&patcher.all_installed().await?);
            ["new", "old"].iter().try_for_each(|name| files::make_dir(&dir.join(name), 0o700))?;
            patcher.download(changes, &dir.join("new")).await?;
            let transaction = Transaction {
                version: FORMAT_VERSION,
                stage: Stage::Staged,
                since: Timestamp::now(),
                choice: choice.clone(),
                not_kept: patcher.keep_earlier(changes, &dir.join("old")).await?,
                fingerprint,
                services: ran.clone(),
            };
            files::write(&dir.join(FILE), json!(transaction).to_string(), 0o600)
        };
        files::build_dir(&self.0, fill).await?;
        Ok(self.existing()?.not_kept)
    }

    /// Fails if someone has changed the machine's packages since, so that the downloads would now do something else.
    pub async fn check_still_fits(&self, patcher: &dyn Patcher) -> Result<()> {
        let (transaction, installed) = (self.existing()?, patcher.all_installed().await?);
        if transaction.stage != Stage::Staged {
            return Ok(());
        }
        let changed =
            |what: String| Problem::blocked(format!("since the download, {what}"), "run the same command again");
        let is_held = |change: &&PackageChange| installed.iter().any(|has| has.name == change.name && has.held);
        if let Some(held) = transaction.choice.changes.iter().find(is_held) {
            return Err(changed(format!("{} has been held", held.name)));
        }
        if fingerprint(&installed) == transaction.fingerprint {
            return Ok(());
        }
        let gist = |all: &[PackageChange]| all.iter().map(ToString::to_string).collect::<BTreeSet<_>>();
        let now = patcher.rehearse(&self.0.join("new")).await.map_err(|problem| changed(problem.detail))?;
        let (now, then) = (gist(&now), gist(&transaction.choice.changes));
        now.symmetric_difference(&then)
            .next()
            .map_or(Ok(()), |it| Err(changed(format!("the packages have changed: see {it}"))))
    }

    /// `services` are those that run now.
    pub async fn install(&self, patcher: &dyn Patcher, services: Vec<String>, say: Say<'_>) -> Result<()> {
        let mut transaction = self.existing()?;
        let is_first_try = match transaction.stage {
            Stage::Installed => return files::remove(&self.0.join("new")),
            Stage::Staged => true,
            Stage::Installing => false,
            Stage::Restoring | Stage::Restored => return Err(Problem::failed("the patch has been taken back")),
        };
        if is_first_try {
            transaction.services.extend(services);
        }
        self.advance(&mut transaction, Stage::Installing)?;
        let (dir, Transaction { choice: Choice { changes, .. }, since, .. }) = (self.0.join("new"), &transaction);
        patcher.install(&Installation { dir: &dir, changes, began: *since, is_first_try, is_undo: false }, say).await?;
        let installed = patcher.all_installed().await?;
        if let Some(change) = changes.iter().find(|change| !is_made(change, &installed)) {
            return Err(Problem::failed(format!(
                "the package manager succeeded, but has not made this change: {change}"
            )));
        }
        self.advance(&mut transaction, Stage::Installed)?;
        files::remove(&dir)
    }

    /// Puts back what it can, and says how each package then stands. The kernel that runs is never removed, and a package
    /// that someone has moved or held since stays.
    pub async fn restore(&self, patcher: &dyn Patcher, running_kernel: &str, say: Say<'_>) -> Result<Undone> {
        let Some(mut transaction) = self.read()?.filter(|it| it.stage != Stage::Staged) else {
            return Ok(Undone::default());
        };
        let (changes, not_kept) = (transaction.choice.changes.clone(), transaction.not_kept.clone());
        let runs_new_kernel = changes.iter().any(|change| is_of_kernel(change, running_kernel));
        let obstacle = |change: &PackageChange, installed: &[Package]| {
            let own: Vec<_> = installed.iter().filter(|has| has.name == change.name).collect();
            let is_ours =
                |has: &&Package| [&change.from, &change.to].iter().any(|it| it.as_ref() == Some(&has.version));
            let obstacles = [
                (runs_new_kernel && is_beside_kernel(change), "the new kernel runs"),
                (change.to.is_some() && !own.is_empty() && !own.iter().any(is_ours), "it has been changed since"),
                (own.iter().any(|has| has.held), "it has been held since"),
                (not_kept.contains(&change.name), "its earlier version could not be kept"),
            ];
            obstacles.into_iter().find_map(|(holds, why)| holds.then_some(why))
        };
        let mut failure = None;
        if transaction.stage != Stage::Restored {
            let (installed, is_first_try) = (patcher.all_installed().await?, transaction.stage == Stage::Installed);
            let due: Vec<_> = changes.iter().filter(|it| obstacle(it, &installed).is_none()).map(reversed).collect();
            self.advance(&mut transaction, Stage::Restoring)?;
            let dir = self.0.join("old");
            let work = Installation { dir: &dir, changes: &due, began: transaction.since, is_first_try, is_undo: true };
            failure = patcher.install(&work, say).await.err();
            if failure.is_none() {
                self.advance(&mut transaction, Stage::Restored)?;
            }
        }
        let (installed, mut undone) = (patcher.all_installed().await?, Undone::default());
        for change in &changes {
            let why = match obstacle(change, &installed) {
                _ if is_torn(change, &installed) => "it is half installed",
                Some(why) => why,
                None if failure.is_some() => "the package manager failed",
                None => "a package that stays needs it",
            };
            match (is_undone(change, &installed), &change.from) {
                (true, Some(from)) => undone.put_back.push(format!("{} {from}", change.name)),
                (true, None) => undone.put_back.push(format!("{} (removed again)", change.name)),
                (false, _) if change.to.is_none() => undone.not_put_back.push(format!("the removed {change} ({why})")),
                (false, _) => undone.not_put_back.push(format!("{change} ({why})")),
            }
        }
        // A node in that state is not one to return to service.
        let torn = changes.iter().find(|change| is_torn(change, &installed));
        match failure.or(torn.map(|change| Problem::failed(format!("{} is half installed", change.name)))) {
            Some(problem) => {
                Err(problem.during(undone.to_string()).remedy("repair its packages by hand, then run the same command"))
            }
            None => Ok(undone),
        }
    }

    /// The earlier packages can take gigabytes. Downloads last longer, since a rollout may wait for its windows.
    pub fn remove_if_old(&self) -> Result<()> {
        let is_old = |it: Transaction| {
            let days = Timestamp::now().duration_since(it.since).as_hours() / 24;
            matches!((it.stage, days), (Stage::Installed | Stage::Restored, 7..) | (Stage::Staged, 30..))
        };
        if self.read()?.is_some_and(is_old) { files::remove(&self.0) } else { Ok(()) }
    }
}
