//! apt with its own sources and lists, to look into another minor's repository without changing the machine.
//! Keys and settings are the machine's, so signatures are verified as always.

use std::path::{Path, PathBuf};

use nodeagent_proto::{Code, Context, Problem, Result};
use regex::bytes::Regex;

use super::{openpgp, policy, repository};
use crate::{
    Paths,
    command::{Command, last_words},
    files,
    packages::sources::{self, Source},
};

pub const NO_HOOKS: &str =
    "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n";

pub struct Scratch {
    dir: PathBuf,
    /// The directory of sources in force: at first only those whose lists are fetched.
    sources: &'static str,
    paths: Paths,
    /// What the repository was verified with, where the machine's own issue of that key would not do.
    pub renewed: Option<RenewedKey>,
}

pub struct RenewedKey {
    pub file: PathBuf,
    pub content: Vec<u8>,
}

/// `apt-cache madison` rows: version and repository, newest first.
fn offers(madison: &str) -> Vec<(&str, &str)> {
    let rows = madison.lines().filter(|row| row.ends_with("Packages")).map(|row| row.split('|').map(str::trim).skip(1));
    rows.filter_map(|mut row| Some((row.next()?, row.next()?.split(' ').next()?))).collect()
}

/// The sources that the machine last saw `package` in; all of them, if it knows of none.
async fn sources_of(package: &str, all: &[Source]) -> Result<Vec<Source>> {
    let known = Command::new("apt-cache", ["madison", package]).run().await?;
    let mentions =
        |source: &&Source| offers(&known).iter().any(|(_, url)| String::from_utf8_lossy(&source.text).contains(url));
    let chosen: Vec<_> = all.iter().filter(mentions).cloned().collect();
    Ok(if chosen.is_empty() { all.to_vec() } else { chosen })
}

/// `subject` is what was looked for.
pub fn explain_update(output: &str, subject: &str) -> Problem {
    let complaints: Vec<_> = output.lines().filter(|line| line.starts_with("W:") || line.starts_with("E:")).collect();
    let said = last_words(&complaints.join("\n"));
    let lower = output.to_lowercase();
    if ["expkeysig", "expired", "no_pubkey", "missing key", "not signed", "signature"]
        .iter()
        .any(|sign| lower.contains(sign))
    {
        let remedy = "install the repository's current Release.key at the path that its source names as signed-by";
        Problem::blocked(format!("apt cannot verify the repository of {subject}: {said}"), remedy)
    } else if output.contains("does not have a Release file") || output.contains(" 403 ") {
        Problem::new(Code::VersionUnavailable, format!("there is no repository for {subject}: {said}"))
            .remedy("check the version, and that your mirror carries it")
    } else {
        Problem::blocked(
            format!("apt cannot read the repository of {subject}: {said}"),
            "fix that, then run the same command again",
        )
    }
}

/// The key that these sources name, as their repository has it now. Upstream extends its key before that expires.
async fn later_issue(paths: &Paths, sources: &[Source]) -> Option<RenewedKey> {
    const LARGEST: u64 = 1 << 20;
    let (url, file) = sources.iter().find_map(repository::signed_by)?;
    let offered = paths.agent_cache().join("apt/lists/partial/Release.key");
    // Through apt, which has the machine's proxies, CAs and passwords.
    let download = Command::new(
        "/usr/lib/apt/apt-helper",
        ["download-file", &format!("{}/Release.key", url.trim_end_matches('/'))],
    );
    download.arg(&offered).through_proxy(paths).run().await.ok()?;
    offered.metadata().ok().filter(|offered| offered.len() <= LARGEST)?;
    let content = openpgp::renewed(&files::read(&paths.follow(&file)).ok()??, &files::read(&offered).ok()??)?;
    Some(RenewedKey { file: file.into(), content })
}

impl Scratch {
    /// Fetches fresh lists for `series`. The caller makes sure that there is one at a time.
    pub async fn open(paths: &Paths, series: (u32, u32)) -> Result<Self> {
        let all = sources::offering(sources::read_all(paths)?, series);
        let offers_series = |source: &&Source| source.minors().iter().any(|found| found.0 == series);
        let mut fresh: Vec<_> = all.iter().filter(offers_series).cloned().collect();
        if fresh.is_empty() {
            fresh = sources_of("kubelet", &all).await?;
        }
        let subject = format!("Kubernetes {}.{}", series.0, series.1);
        match Self::fetch(paths, &fresh, &all, &subject, None).await {
            Err(problem) => match later_issue(paths, &fresh).await {
                Some(key) => Self::fetch(paths, &fresh, &all, &subject, Some(key)).await.map_err(|_| problem),
                None => Err(problem),
            },
            opened => opened,
        }
    }

    /// Fetches fresh lists of the repositories that are known to have `package`. If their versions are not `enough`, it
    /// tries all, since one may have been added and never read.
    pub async fn open_for(paths: &Paths, package: &str, enough: impl Fn(&[String]) -> bool) -> Result<Self> {
        let all = sources::read_all(paths)?;
        let known = sources_of(package, &all).await?;
        let scratch = Self::fetch(paths, &known, &all, package, None).await?;
        if known.len() == all.len() || enough(&scratch.versions(package).await?) {
            return Ok(scratch);
        }
        // Kubernetes' own has no runtime, and may have a key that has expired.
        let others: Vec<_> = all
            .iter()
            .filter(|source| source.minors().is_empty())
            .chain(known.iter().filter(|source| !source.minors().is_empty()))
            .cloned()
            .collect();
        Self::fetch(paths, &others, &all, package, None).await
    }

    async fn fetch(
        paths: &Paths,
        fresh: &[Source],
        all: &[Source],
        subject: &str,
        renewed: Option<RenewedKey>,
    ) -> Result<Self> {
        let mut scratch =
            Self { dir: paths.agent_cache().join("apt"), sources: "fresh.d", paths: paths.clone(), renewed };
        files::remove(&scratch.dir)?;
        files::make_dir(&scratch.dir.join("lists/partial"), 0o755)?;
        scratch.write_sources("fresh.d", fresh)?;
        scratch.write_sources("all.d", all)?;
        std::fs::write(scratch.dir.join("apt.conf"), NO_HOOKS).context("writing apt's scratch settings")?;

        let update =
            scratch.apt("apt-get").args(["update", "-o", "APT::Update::Error-Mode=any"]).limit(120).output().await?;
        // Older apt exits 0 after a failed fetch or signature check.
        if !update.success || update.stdout.lines().any(|line| line.starts_with("Err:")) {
            return Err(explain_update(&(update.stdout + &update.stderr), subject));
        }
        // Dependencies come from the machine's other repositories, as it last saw them.
        for list in files::list(&paths.join("var/lib/apt/lists"))?
            .iter()
            .filter(|list| list.is_file() && !list.ends_with("lock"))
        {
            let link = scratch.dir.join("lists").join(files::name_of(list));
            if !link.exists() {
                std::os::unix::fs::symlink(list, &link).context("linking apt's lists")?;
            }
        }
        scratch.sources = "all.d";
        Ok(scratch)
    }

    /// A source's text, naming our copy of the renewed key in place of the machine's.
    fn with_renewed_key(&self, text: &[u8]) -> Result<Vec<u8>> {
        let Some(RenewedKey { file, content }) = &self.renewed else { return Ok(text.into()) };
        let copy = self.dir.join(files::name_of(file));
        files::write(&copy, content, 0o644)?;
        let own =
            Regex::new(&format!(r"{}([\s\],]|$)", regex::escape(&file.to_string_lossy()))).context("the key's path")?;
        Ok(own.replace_all(text, format!("{}$1", copy.display()).as_bytes()).into())
    }

    fn write_sources(&self, name: &str, sources: &[Source]) -> Result<()> {
        // Root-only: a source's URL may hold a password.
        files::make_dir(&self.dir.join(name), 0o700)?;
        sources.iter().enumerate().try_for_each(|(index, source)| {
            let copy = self.dir.join(name).join(format!("{index}-{}", files::name_of(&source.path)));
            std::fs::write(&copy, self.with_renewed_key(&source.text)?).context(format!("writing {}", copy.display()))
        })
    }

    fn apt(&self, program: &str) -> Command {
        let dir = self.dir.display();
        let settings = [
            "Dir::Etc::sourcelist=/dev/null".to_owned(),
            format!("Dir::Etc::sourceparts={dir}/{}", self.sources),
            format!("Dir::State::lists={dir}/lists"),
            format!("Dir::Cache::pkgcache={dir}/pkgcache.bin"),
            "Dir::Cache::srcpkgcache=".to_owned(),
            "Debug::NoLocking=true".to_owned(),
        ];
        let settings = settings.iter().flat_map(|setting| ["-o", setting]);
        Command::new(program, ["-c"]).arg(self.dir.join("apt.conf")).args(settings).through_proxy(&self.paths).limit(60)
    }

    /// Newest first.
    pub async fn versions(&self, package: &str) -> Result<Vec<String>> {
        let madison = self.apt("apt-cache").args(["madison", package]).run().await?;
        Ok(offers(&madison).into_iter().map(|(version, _)| version.to_owned()).collect())
    }

    fn install(&self, names: &[&str], version: &str) -> Command {
        let flags = ["install", "--yes", "--reinstall", "--no-remove", "--no-install-recommends"];
        let overrides = ["--allow-downgrades", "--allow-change-held-packages"];
        self.apt("apt-get").args(flags).args(overrides).args(names.iter().map(|name| format!("{name}={version}")))
    }

    /// Every package that installing these would put in place, with its version.
    pub async fn simulate(&self, names: &[&str], version: &str) -> Result<Vec<(String, String)>> {
        let plan = self.install(names, version).arg("--simulate").run().await;
        let plan =
            plan.map_err(|problem| problem.during(format!("{version} cannot be installed")).code(Code::Blocked))?;
        Ok(policy::changes(&plan).into_iter().filter_map(|change| Some((change.name, change.to?))).collect())
    }

    pub async fn installed_bytes(&self, names: &[&str], version: &str) -> Result<u64> {
        let shown =
            self.apt("apt-cache").arg("show").args(names.iter().map(|name| format!("{name}={version}"))).run().await?;
        let size =
            |record: &str, field: &str| record.lines().find_map(|line| line.strip_prefix(field)?.parse::<u64>().ok());
        // The field is optional; these programs compress about fourfold.
        let bytes = |record| {
            size(record, "Installed-Size: ").map(|kib| kib << 10).or(size(record, "Size: ").map(|deb| deb * 4))
        };
        Ok(shown.split("\n\n").filter_map(bytes).sum())
    }

    pub async fn download(&self, names: &[&str], version: &str, into: &Path) -> Result<()> {
        files::make_dir(&into.join("partial"), 0o755)?;
        let archives = format!("Dir::Cache::archives={}", into.display());
        self.install(names, version).args(["--download-only", "-o", &archives]).limit(1500).run().await.map(drop)
    }
}
