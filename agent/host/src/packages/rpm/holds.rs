//! The two ways to hold an rpm: versionlock, and `exclude=`. Their files are edited directly, which is atomic, and
//! unlike `dnf versionlock` needs no repository.

use std::path::PathBuf;

use nodeagent_proto::{Context, Package, Problem, Result};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, value};

use super::{
    ini::{Section, sections},
    manager::Flavour,
};
use crate::{Paths, files, packages::sources, pattern};

const EXCLUDE: &str = "exclude|excludepkgs";

pub struct Locks {
    flavour: Flavour,
    file: PathBuf,
    text: String,
}

/// The name and version in dnf's `name-0:1-2.*` and yum's `0:name-1-2.*`. A `!` line is an exclusion, and not ours.
fn entry(line: &str) -> Option<(String, String)> {
    let form = pattern(r"^(?:\d+:)?([^!#\s]\S*?)-(?:\d+:)?(\d[^-\s]*(?:-\S+?)?)(?:\.\*|\.x86_64|\.aarch64|\.noarch)?$");
    form.captures(line.trim()).map(|found| (found[1].into(), found[2].into()))
}

fn without_epoch(version: &str) -> &str {
    version.split_once(':').map_or(version, |(_, rest)| rest)
}

/// The name and version of a table that is a lock.
fn locked_in(table: &Table) -> Option<(String, String)> {
    let mut conditions = table.get("conditions")?.as_array_of_tables()?.iter();
    let is = |condition: &Table, key: &str, wanted: &str| condition.get(key).and_then(Item::as_str) == Some(wanted);
    let lock = conditions.find(|condition| is(condition, "key", "evr") && is(condition, "comparator", "="))?;
    Some((table.get("name")?.as_str()?.into(), without_epoch(lock.get("value")?.as_str()?).into()))
}

impl Locks {
    /// `None` where the plugin is not installed, or is turned off.
    pub fn open(paths: &Paths, flavour: Flavour) -> Result<Option<Self>> {
        let file = match flavour {
            Flavour::Dnf5 => Some(paths.join("etc/dnf/versionlock.toml")),
            Flavour::Dnf4 | Flavour::Yum => {
                let dir = if flavour == Flavour::Yum { "etc/yum/pluginconf.d" } else { "etc/dnf/plugins" };
                let settings = files::read_text(&paths.join(dir).join("versionlock.conf"))?.unwrap_or_default();
                let main = sections(&settings).into_iter().find(|main| main.name == "main" && main.is_enabled());
                main.and_then(|main| main.list("locklist").first().map(|list| paths.join(list)))
            }
        };
        file.map(|file| Ok(Self { flavour, text: files::read_text(&file)?.unwrap_or_default(), file })).transpose()
    }

    fn document(&self) -> Result<DocumentMut> {
        self.text.parse().context(format!("reading {}", self.file.display()))
    }

    fn all(&self) -> Result<Vec<(String, String)>> {
        if self.flavour != Flavour::Dnf5 {
            return Ok(self.text.lines().filter_map(entry).collect());
        }
        let document = self.document()?;
        Ok(document
            .get("packages")
            .and_then(Item::as_array_of_tables)
            .into_iter()
            .flatten()
            .filter_map(locked_in)
            .collect())
    }

    /// At whatever version.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.all()?.into_iter().map(|(name, _)| name).collect())
    }

    /// Entries for one name are alternatives, so one for another version would let that in.
    pub fn holds(&self, package: &Package) -> Result<bool> {
        let own: Vec<_> = self.all()?.into_iter().filter(|(name, _)| *name == package.name).collect();
        Ok(!own.is_empty() && own.iter().all(|(_, version)| version == without_epoch(&package.version)))
    }

    /// Replaces the package's entries with one for its version, or with none.
    pub fn set(&mut self, package: &Package, locked: bool) -> Result<()> {
        let Package { name, version, .. } = package;
        if if locked { self.holds(package)? } else { !self.names()?.contains(name) } {
            return Ok(());
        }
        let is_other = |found: Option<(String, String)>| found.is_none_or(|(found, _)| found != *name);
        self.text = if self.flavour == Flavour::Dnf5 {
            let mut document = self.document()?;
            document.entry("version").or_insert(value("1.0"));
            let packages = document.entry("packages").or_insert(Item::ArrayOfTables(ArrayOfTables::new()));
            if packages.as_array().is_some_and(|none| none.is_empty()) {
                *packages = Item::ArrayOfTables(ArrayOfTables::new());
            }
            let unusable =
                || Problem::blocked(format!("{} has no list of packages", self.file.display()), "correct it");
            let packages = packages.as_array_of_tables_mut().ok_or_else(unusable)?;
            packages.retain(|table| is_other(locked_in(table)));
            let condition = Table::from_iter([("key", "evr"), ("comparator", "="), ("value", version.as_str())]);
            let conditions = Item::ArrayOfTables([condition].into_iter().collect());
            packages.extend(locked.then(|| Table::from_iter([("name", value(name)), ("conditions", conditions)])));
            document.to_string()
        } else {
            let (epoch, rest) = version.split_once(':').unwrap_or(("0", version));
            let line = match self.flavour {
                Flavour::Yum => format!("{epoch}:{name}-{rest}.*"),
                _ => format!("{name}-{epoch}:{rest}.*"),
            };
            // Where the old one stood, beneath whatever comment it has.
            let mut new = locked.then_some(&*line);
            let kept = self.text.lines().filter_map(|old| if is_other(entry(old)) { Some(old) } else { new.take() });
            kept.collect::<Vec<_>>().into_iter().chain(new).flat_map(|line| [line, "\n"]).collect()
        };
        files::write(&self.file, &self.text, 0o644)
    }
}

fn covers(glob: &str, name: &str) -> bool {
    pattern(&format!("^{}$", regex::escape(glob).replace(r"\*", ".*").replace(r"\?", "."))).is_match(name)
}

fn excludes(section: &Section<'_>, name: &str) -> bool {
    section.list(EXCLUDE).iter().any(|glob| covers(glob, name))
}

/// The `exclude=` of the main settings, and of the Kubernetes repositories.
pub struct Excludes(Vec<(PathBuf, String)>);

impl Excludes {
    pub fn open(paths: &Paths, flavour: Flavour) -> Result<Self> {
        let main = paths.join(if flavour == Flavour::Yum { "etc/yum.conf" } else { "etc/dnf/dnf.conf" });
        let all = sources::read_repos(paths)?.into_iter().map(|source| (source.path, source.text));
        let all = all.chain(files::read(&main)?.map(|text| (main, text)));
        // One that is not UTF-8 could not be written back as it was.
        Ok(Self(all.filter_map(|(path, text)| Some((path, String::from_utf8(text).ok()?))).collect()))
    }

    pub fn hold(&self, name: &str) -> bool {
        let all: Vec<_> = self.0.iter().flat_map(|(_, text)| sections(text)).collect();
        let ours: Vec<_> = all.iter().filter(|section| section.is_kubernetes()).collect();
        let is_from_ours = crate::packages::KUBERNETES.contains(&name) && !ours.is_empty();
        all.iter().any(|section| section.name == "main" && excludes(section, name))
            || (is_from_ours && ours.iter().all(|section| excludes(section, name)))
    }

    /// Releasing takes away a pattern such as `kube*` whole. Holding names the package in the Kubernetes
    /// repositories, or in the main settings if it is not from those.
    pub fn set(&mut self, name: &str, held: bool) -> Result<()> {
        if held && self.hold(name) {
            return Ok(());
        }
        let is_from_ours = crate::packages::KUBERNETES.contains(&name)
            && self.0.iter().any(|(_, text)| sections(text).iter().any(Section::is_kubernetes));
        for (path, text) in &mut self.0 {
            let mut edited = text.clone();
            for section in sections(text).iter().rev().filter(|section| excludes(section, name) != held) {
                let (is_main, is_ours) = (section.name == "main", section.is_kubernetes());
                if !if held && is_from_ours { is_ours } else { is_main || (is_ours && !held) } {
                    continue;
                }
                let others = section.list(EXCLUDE).into_iter().filter(|glob| !covers(glob, name));
                let list = others.chain(held.then_some(name)).collect::<Vec<_>>().join(" ");
                match section.find(EXCLUDE) {
                    Some(place) => edited.replace_range(place, &list),
                    None => edited.insert_str(section.place.start, &format!("\nexclude={list}")),
                }
            }
            if edited != *text {
                files::rewrite(path, &edited)?;
                *text = edited;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(present: &[(&str, &str)]) -> (tempfile::TempDir, Paths) {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        present.iter().for_each(|(file, text)| files::write(&paths.join(file), text, 0o644).unwrap());
        (dir, paths)
    }

    #[test]
    fn an_old_lock_is_replaced_in_each_managers_form_and_others_stay() {
        let table = |name: &str, version: &str| {
            format!(
                "\n[[packages]]\nname = \"{name}\"\n\n[[packages.conditions]]\nkey = \"evr\"\ncomparator = \"=\"\nvalue = \"{version}\"\n"
            )
        };
        let settings = "[main]\r\nenabled = 1\r\nlocklist = /locks\r\n";
        let dnf = "# why\nkubelet-extra-0:1-1.*\n!kubelet-0:1.32.0-1.*\n";
        let dnf5 = format!("version = \"1.0\"\n{}", table("bash", "5-1"));
        for (flavour, file, kept, old, new) in [
            (Flavour::Dnf4, "locks", dnf, "kubelet-0:1.31.4-9.1.*\nkubelet-1.30*\n", "kubelet-0:1.32.3-9.1.*\n"),
            (Flavour::Yum, "locks", "0:bash-4-1.el7.*\n", "0:kubelet-1.31.4-9.1.*\r\n", "0:kubelet-1.32.3-9.1.*\n"),
            (
                Flavour::Dnf5,
                "etc/dnf/versionlock.toml",
                &dnf5,
                &table("kubelet", "1.31.4-9.1"),
                &table("kubelet", "1.32.3-9.1"),
            ),
        ] {
            let (_dir, paths) = machine(&[
                ("etc/dnf/plugins/versionlock.conf", settings),
                ("etc/yum/pluginconf.d/versionlock.conf", settings),
                (file, &format!("{kept}{old}")),
            ]);
            let package = Package { name: "kubelet".into(), version: "1.32.3-9.1".into(), held: false, intact: true };
            let open = || Locks::open(&paths, flavour).unwrap().unwrap();
            assert!(!open().holds(&package).unwrap());
            open().set(&package, true).unwrap();
            assert_eq!((open().text, open().holds(&package).unwrap()), (format!("{kept}{new}"), true));
            open().set(&package, false).unwrap();
            assert_eq!(open().text, kept);
        }
        assert!(Locks::open(&machine(&[]).1, Flavour::Dnf4).unwrap().is_none());
    }

    #[test]
    fn an_exclusion_comes_and_goes_and_the_rest_of_the_file_stays() {
        let file = |list: &str| format!("[other]\r\nexclude=kubelet\r\n[kubernetes]\r\nexclude = {list}\r\n# end\r\n");
        let (_dir, paths) = machine(&[
            ("etc/yum.repos.d/k.repo", &file("cri-tools,\r\n  kubel*")),
            ("etc/dnf/dnf.conf", "[main]\ngpgcheck=1\n"),
        ]);
        let open = || Excludes::open(&paths, Flavour::Dnf4).unwrap();
        assert!(open().hold("kubelet") && !open().hold("kubeadm"));
        for (name, held) in [("kubelet", false), ("kubeadm", true), ("containerd", true)] {
            open().set(name, held).unwrap();
            assert_eq!(open().hold(name), held);
        }
        let texts: Vec<_> = open().0.into_iter().map(|(_, text)| text).collect();
        assert_eq!(texts, [&*file("cri-tools kubeadm"), "[main]\nexclude=containerd\ngpgcheck=1\n"]);
    }
}
