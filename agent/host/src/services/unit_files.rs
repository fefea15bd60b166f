//! What a systemd service starts, and with which variables.

use std::{collections::BTreeMap, path::Path};

use nodeagent_proto::Result;

use super::{Argument, parse_environment, split_words};
use crate::{Paths, files};

/// A file in an earlier one hides its namesakes in the later ones.
const UNIT_DIRS: [&str; 5] = [
    "etc/systemd/system",
    "run/systemd/system",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Definition {
    /// The program and its words, with variables not yet expanded.
    pub command: Vec<String>,
    /// Each as `NAME=VALUE`.
    pub environment: Vec<String>,
    pub environment_files: Vec<String>,
    /// What the start fails without. Only [`Self::read`] fills it in.
    pub needs: Needs,
    /// Its `LimitNOFILE`, likewise.
    pub open_files: Option<String>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Needs {
    environment_files: Vec<String>,
    programs: Vec<String>,
    pub units: Vec<String>,
}

impl Needs {
    /// A leading `-` makes a file optional, and a pattern or specifier is not worked out.
    pub fn missing_file(&self, paths: &Paths) -> Option<&String> {
        let is_plain = |file: &&String| file.starts_with('/') && !file.contains(['%', '*', '?', '$']);
        let files = self.environment_files.iter().chain(&self.programs);
        files.filter(is_plain).find(|file| paths.join(file).try_exists().is_ok_and(|exists| !exists))
    }

    fn apply(&mut self, key: &str, value: &str) {
        match (key, value) {
            ("EnvironmentFile", "") => self.environment_files.clear(),
            ("EnvironmentFile", file) => self.environment_files.push(file.into()),
            ("ExecStartPre", "") => self.programs.clear(),
            ("ExecStartPre", line) => {
                self.programs.extend(split_words(line.trim_start_matches(['+', '!', ':'])).into_iter().next())
            }
            ("Requires" | "BindsTo", units) => self.units.extend(split_words(units)),
            _ => {}
        }
    }
}

impl Definition {
    /// From the unit's files, for when systemd has an older state loaded.
    pub fn read(paths: &Paths, unit: &str) -> Result<Self> {
        let mut drop_ins = BTreeMap::new();
        for dir in UNIT_DIRS.iter().rev() {
            let found = files::list(&paths.join(dir).join(format!("{unit}.d")))?.into_iter();
            drop_ins
                .extend(found.map(|file| (files::name_of(&file), file)).filter(|(name, _)| name.ends_with(".conf")));
        }
        let main = UNIT_DIRS.iter().map(|dir| paths.join(dir).join(unit)).find(|file| file.exists());
        let mut definition = Self::default();
        for file in main.into_iter().chain(drop_ins.into_values()) {
            definition.apply(&files::read_text(&file)?.unwrap_or_default());
        }
        Ok(definition)
    }

    fn apply(&mut self, text: &str) {
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])).collect();
        for (key, value) in lines.join("\n").replace("\\\n", " ").lines().filter_map(|line| line.split_once('=')) {
            self.needs.apply(key.trim(), value.trim());
            match (key.trim(), value.trim()) {
                ("ExecStart", line) => self.command = split_words(line.trim_start_matches(['-', '+', '!', ':'])),
                ("LimitNOFILE", limit) => self.open_files = (!limit.is_empty()).then(|| limit.into()),
                ("Environment", "") => self.environment.clear(),
                ("Environment", pairs) => self.environment.extend(split_words(pairs)),
                ("EnvironmentFile", "") => self.environment_files.clear(),
                ("EnvironmentFile", file) => self.environment_files.push(file.trim_start_matches('-').into()),
                _ => {}
            }
        }
    }

    /// Each variable's value, and the file that it comes from or else `in_unit`.
    pub fn variables(&self, in_unit: &str) -> Result<BTreeMap<String, (String, String)>> {
        let mut variables = BTreeMap::new();
        for (name, value) in self.environment.iter().filter_map(|pair| pair.split_once('=')) {
            variables.insert(name.to_owned(), (value.to_owned(), in_unit.to_owned()));
        }
        for file in &self.environment_files {
            let assignments = parse_environment(&files::read_text(Path::new(file))?.unwrap_or_default());
            variables.extend(assignments.into_iter().map(|(name, value)| (name, (value, file.clone()))));
        }
        Ok(variables)
    }

    pub fn arguments(&self, unit: &str) -> Result<Vec<Argument>> {
        let in_unit = format!("{unit} or a drop-in");
        let variables = self.variables(&in_unit)?;
        let variable = |name: &str| variables.get(name.trim_matches(['{', '}'])).cloned().unwrap_or_default();
        let expand = |word: &String| match word.strip_prefix('$') {
            Some(name) => {
                let (value, source) = variable(name);
                split_words(&value).into_iter().map(|text| Argument { text, source: source.clone() }).collect()
            }
            None => {
                let text = crate::pattern(r"(?-u)\$\{\w+\}")
                    .replace_all(word, |found: &regex::Captures| variable(&found[0][1..]).0)
                    .into_owned();
                vec![Argument { text, source: in_unit.clone() }]
            }
        };
        Ok(self.command.iter().skip(1).flat_map(expand).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drop_ins_apply_by_name_across_directories() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        for (file, text) in [
            ("usr/lib/systemd/system/k.service", "[Service]\nExecStart=/usr/bin/k\nEnvironment=\"A=-x -y\" IP=1\n"),
            ("usr/lib/systemd/system/k.service.d/10-a.conf", "Environment=HIDDEN=1\n"),
            ("etc/systemd/system/k.service.d/10-a.conf", "ExecStart=\nExecStart=/opt/k\n"),
            ("etc/systemd/system/k.service.d/30-c.conf.bak", "ExecStart=/old/k\n"),
            ("run/systemd/system/k.service.d/20-b.conf", "ExecStart=\r\nExecStart=-/k $A \\\r\n# c\r\n --ip=${IP}\r\n"),
        ] {
            files::write(&paths.join(file), text, 0o644).unwrap();
        }
        let found = Definition::read(&paths, "k.service").unwrap();
        let words: Vec<_> = found.arguments("k").unwrap().into_iter().map(|argument| argument.text).collect();
        assert_eq!((&*found.command[0], found.environment.len()), ("/k", 2));
        assert_eq!(words, ["-x", "-y", "--ip=1"]);
    }

    #[test]
    fn a_missing_file_counts_unless_it_is_optional_or_was_taken_back() {
        let dir = tempfile::tempdir().unwrap();
        for (text, missing) in [
            ("EnvironmentFile=-/a\nExecStartPre=-/b\nExecStartPre=modprobe x\nEnvironmentFile=/%N", None),
            ("ExecStartPre=/b\nExecStartPre=\nEnvironmentFile=/a", Some("/a")),
            ("ExecStartPre=+/b --now", Some("/b")),
        ] {
            let mut definition = Definition::default();
            definition.apply(text);
            assert_eq!(definition.needs.missing_file(&Paths::at(dir.path())).map(|file| &**file), missing);
        }
    }
}
