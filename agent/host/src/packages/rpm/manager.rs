//! dnf4, dnf5 and yum, with repository files of their own: they look into another minor, and past every hold,
//! without changing the machine. They only resolve and download.

use std::path::Path;

use nodeagent_proto::{Code, Problem, Result};

use super::{
    database,
    ini::{Section, sections},
    table,
};
use crate::{
    Paths,
    command::{self, Command, last_words},
    files,
    packages::sources::{self, Series},
    pattern,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    Dnf4,
    Dnf5,
    Yum,
}

impl Flavour {
    pub fn program(self) -> &'static str {
        match self {
            Self::Dnf4 => "dnf",
            Self::Dnf5 => "dnf5",
            Self::Yum => "yum",
        }
    }

    /// dnf5 can be installed beside dnf4, and `dnf` then says which is in charge.
    pub fn of_machine() -> Self {
        match command::find("dnf").and_then(|path| path.canonicalize().ok()) {
            Some(dnf) if files::name_of(&dnf) == "dnf5" => Self::Dnf5,
            Some(_) => Self::Dnf4,
            None if command::find("dnf5").is_some() => Self::Dnf5,
            None => Self::Yum,
        }
    }

    pub fn past_holds(self) -> &'static [&'static str] {
        match self {
            // That turns versionlock off too.
            Self::Dnf5 => &["--setopt=disable_excludes=*"],
            Self::Dnf4 | Self::Yum => &["--disableexcludes=all", "--disableplugin=versionlock"],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Install,
    Downgrade,
    Reinstall,
}

/// The versions of `name` under "Available Packages", newest first. yum breaks a long row over lines.
fn offers(listing: &str, name: &str, architecture: &str) -> Vec<String> {
    let available = pattern("(?i)available packages").split(listing).nth(1).unwrap_or_default();
    let row = pattern(&format!(r"(?m)^{}\.(?:noarch|{architecture})\s+(?:0:)?(\S+)", regex::escape(name)));
    let mut versions: Vec<String> = row.captures_iter(available).map(|found| found[1].into()).collect();
    versions.dedup();
    versions.into_iter().rev().collect()
}

/// The packages in a transaction's table, each with its repository, whose name dnf5 may cut short.
fn changes(table: &str) -> Vec<(&str, &str)> {
    let row = pattern(r"(?m)^ (\S+)\s+(?:noarch|x86_64|aarch64|ppc64le|s390x|i686)\s+\S+\s+(\S+)");
    row.captures_iter(table).map(|found| found.extract().1.into()).collect()
}

pub struct Scratch {
    flavour: Flavour,
    /// Past the holds, or else from the lists as they are.
    flags: &'static [&'static str],
    settings: Vec<String>,
    paths: Paths,
    /// Each repository, and its keys unless it is set to go unchecked.
    keys: Vec<(String, Option<Vec<String>>)>,
}

impl Scratch {
    /// With no `series`, the repositories are as the machine has them. The caller has one open at a time.
    pub fn open(paths: &Paths, flavour: Flavour, series: Option<Series>) -> Result<Self> {
        let (dir, all) = (paths.agent_cache().join("repos"), sources::read_repos(paths)?);
        // Root-only: a repository's file may hold a password.
        files::remove(&dir).and_then(|()| files::make_dir(&dir, 0o700))?;
        let mut settings = vec![format!("reposdir={}", dir.display())];
        // Some other repository that is down must not stop an upgrade. dnf5 refuses a pattern that matches none.
        settings.extend((!all.is_empty()).then(|| "*.skip_if_unavailable=1".into()));
        let mut keys = Vec::new();
        for source in if let Some(series) = series { sources::offering(all, series) } else { all } {
            files::write(&dir.join(files::name_of(&source.path)), &source.text, 0o600)?;
            for section in sections(&String::from_utf8_lossy(&source.text)).into_iter().filter(Section::is_enabled) {
                settings.extend(section.is_kubernetes().then(|| format!("{}.metadata_expire=0", section.name)));
                let own = section.list("gpgkey").into_iter().map(str::to_owned).collect();
                keys.push((section.name.to_owned(), (section.flag("gpgcheck") != Some(false)).then_some(own)));
            }
        }
        // yum files a repository's lists under its name alone, whatever its address.
        if let (Flavour::Yum, Some((major, minor))) = (flavour, series) {
            settings.push(format!("cachedir={}/yum/{major}.{minor}", paths.agent_cache().display()));
        }
        Ok(Self { flavour, flags: flavour.past_holds(), settings, keys, paths: paths.clone() })
    }

    /// Keeps to the holds, and has lists of its own, which change only when they are refreshed. Every repository must
    /// answer, but for Kubernetes' own.
    pub fn for_updates(paths: &Paths, flavour: Flavour) -> Result<Self> {
        let own = Self::open(paths, flavour, None)?;
        let lists = paths.agent_cache().join("updates");
        let mut settings = ["cachedir", "system_cachedir"].map(|name| format!("{name}={}", lists.display())).to_vec();
        settings.truncate(if flavour == Flavour::Dnf5 { 2 } else { 1 });
        for source in sources::read_repos(paths)? {
            for section in sections(&String::from_utf8_lossy(&source.text)).into_iter().filter(Section::is_enabled) {
                let may_fail = u8::from(section.is_kubernetes());
                settings.push(format!("{}.skip_if_unavailable={may_fail}", section.name));
                settings.push(format!("{}.metadata_expire=7d", section.name));
            }
        }
        Ok(Self { flags: &[], settings, ..own })
    }

    /// The repositories that have advisories. CentOS Stream's and some mirrors do not. dnf keeps each under `ID-HASH`.
    pub fn with_advisories(&self) -> Vec<String> {
        let top = self.paths.agent_cache().join("updates");
        let repository = |entry: walkdir::DirEntry| {
            let dir =
                entry.path().ancestors().nth(2).filter(|_| files::name_of(entry.path()).contains("updateinfo.xml"))?;
            files::name_of(dir).rsplit_once('-').map(|(id, _)| id.to_owned())
        };
        walkdir::WalkDir::new(top).into_iter().flatten().filter_map(repository).collect()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let settings = self.settings.iter().map(|setting| format!("--setopt={setting}"));
        table::uncut(Command::new(self.flavour.program(), self.flags))
            .args(settings)
            .args(arguments)
            .through_proxy(&self.paths)
            .limit(180)
    }

    /// Newest first, for each name. Fails if one is missing and a repository could not be read.
    pub async fn versions(&self, names: &[&str]) -> Result<Vec<Vec<String>>> {
        let listed = self.command(&["--assumeyes", "list", "--showduplicates"]).args(names).output().await?;
        let architecture = if cfg!(target_arch = "powerpc64") { "ppc64le" } else { std::env::consts::ARCH };
        let found: Vec<_> = names.iter().map(|name| offers(&listed.stdout, name, architecture)).collect();
        let trouble = pattern(r"(?im)^.*(errno|curl error|status code|failed to download|config error).*$");
        let trouble: Vec<_> = trouble.find_iter(&listed.stderr).map(|line| line.as_str()).collect();
        if found.iter().all(Vec::is_empty) && !trouble.is_empty() {
            let said = last_words(&trouble.join("\n"));
            let code = if pattern(r"\b40[34]\b").is_match(&said) { Code::VersionUnavailable } else { Code::Blocked };
            let detail = format!("{} cannot read a repository: {said}", self.flavour.program());
            return Err(Problem::new(code, detail).remedy("check the version, and that your mirror carries it"));
        }
        Ok(found)
    }

    pub fn transaction(&self, verb: Verb, wanted: &[String], flag: &str) -> Command {
        let verb = match verb {
            Verb::Reinstall => "reinstall",
            // dnf's install goes down as well as up.
            Verb::Downgrade if self.flavour == Flavour::Yum => "downgrade",
            Verb::Downgrade | Verb::Install => "install",
        };
        self.command(&[flag, "--setopt=install_weak_deps=0", verb]).args(wanted)
    }

    /// Every package that this would put in place. `wanted` are each `NAME-VERSION`.
    pub async fn simulate(&self, verb: Verb, wanted: &[String]) -> Result<Vec<String>> {
        let output = self.transaction(verb, wanted, "--assumeno").output().await?;
        let said = output.stdout + &output.stderr;
        if said.contains("Transaction Summary") && !said.contains("\nRemoving") {
            return Ok(changes(&said).into_iter().map(|(name, _)| name.into()).collect());
        }
        // That complaint goes on with all of a repository's settings, its password too.
        let said = match said.contains("You have enabled checking of packages") {
            true => "a repository has gpgcheck on and no gpgkey, and rpm has no key".into(),
            false => last_words(&said),
        };
        let detail = format!("{} cannot be installed: {said}", wanted.join(", "));
        Err(Problem::blocked(detail, "correct what it names, then run the same command again"))
    }

    /// With its signature checked. What is in `into` already stays.
    pub async fn download(&self, verb: Verb, wanted: &[String], into: &Path) -> Result<()> {
        let option = match self.flavour {
            Flavour::Dnf4 => "--destdir",
            Flavour::Dnf5 => "--setopt=destdir",
            Flavour::Yum => "--downloaddir",
        };
        files::make_dir(into, 0o700)?;
        let earlier = files::list(into)?;
        let command = self.transaction(verb, wanted, "--assumeyes").arg("--downloadonly");
        let table = command.arg(format!("{option}={}", into.display())).limit(1500).run().await?;
        let origins = changes(&table);
        for file in database::files_in(into).await? {
            let origin = origins.iter().find(|(name, _)| *name == file.name).map(|(_, repository)| *repository);
            if !earlier.contains(&file.path) {
                self.check_signature(&file.path, origin).await?;
            }
        }
        Ok(())
    }

    /// Only dnf4 checks what it merely downloads, so it is done here for all.
    async fn check_signature(&self, file: &Path, origin: Option<&str>) -> Result<()> {
        let named: Vec<_> =
            self.keys.iter().filter(|(name, _)| origin.is_some_and(|origin| name.starts_with(origin))).collect();
        let exact = named.iter().find(|(name, _)| Some(&**name) == origin);
        let keys = match exact.or(named.first().filter(|_| named.len() == 1)) {
            Some((_, None)) => return Ok(()),
            Some((_, Some(keys))) => &keys[..],
            None => &[],
        };
        if database::is_signed(file).await? {
            return Ok(());
        }
        // As `dnf -y` would, on the first use of a repository.
        for key in keys {
            Command::new("rpm", ["--import", key.trim_start_matches("file://")]).output().await?;
        }
        database::is_signed(file).await?.then_some(()).ok_or_else(|| {
            let detail = format!("{} is not signed by a key that rpm trusts", files::name_of(file));
            Problem::blocked(detail, "import the repository's key with `rpm --import`")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_managers_list_gives_this_architectures_versions() {
        for heading in ["Available Packages", "Available packages"] {
            let listing = format!(
                "Installed Packages\nkubelet.x86_64 1.30.0-1 @k\n{heading}\nkubelet.aarch64 1.32.9-1 k\nkubelet.src 1.32.9-1 k\n\
                 kubelet.x86_64   1.32.2-150500.1.1   k\nkubelet.x86_64\n      0:1.32.10-150500.1.1   k\nkubelet-x.x86_64 2-1 k\n"
            );
            assert_eq!(offers(&listing, "kubelet", "x86_64"), ["1.32.10-150500.1.1", "1.32.2-150500.1.1"]);
        }
    }

    #[test]
    fn a_table_names_what_is_installed_and_not_what_it_replaces() {
        let table = " Package  Arch  Version\nUpgrading:\n kubelet  x86_64  1.32.3-1  k  15 M\n   replacing kubelet x86_64 1.31.4-1 k\n\
                     Installing dependencies:\n a-name-too-long-for-its-column\n     noarch  1-1  base  9 k\n\nTransaction Summary\n";
        assert_eq!(changes(table), [("kubelet", "k"), ("a-name-too-long-for-its-column", "base")]);
    }

    #[test]
    fn each_manager_gets_its_own_flags() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let line = |flavour| {
            let scratch = Scratch::open(&paths, flavour, Some((1, 32))).unwrap();
            let command = scratch.transaction(Verb::Downgrade, &["kubelet-1".into()], "--assumeno");
            format!("{} {}", command.name(), command.arguments.join(" ".as_ref()).display())
        };
        let [dnf4, dnf5, yum] = [Flavour::Dnf4, Flavour::Dnf5, Flavour::Yum].map(line);
        assert!(
            dnf4.starts_with("dnf --disableexcludes=all --disableplugin=versionlock")
                && dnf4.ends_with(" install kubelet-1")
        );
        assert!(dnf5.starts_with("dnf5 --setopt=disable_excludes=") && !dnf5.contains("--disableexcludes"));
        assert!(yum.contains("/yum/1.32") && yum.ends_with(" downgrade kubelet-1"), "{yum}");
    }
}
