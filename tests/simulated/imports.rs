//! No two modules of `cli`, `controller` or `fleet` need each other, at any depth.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

type Module = Vec<String>;

/// The paths of one `use` tree.
fn flatten(prefix: &str, tree: &str) -> Vec<String> {
    let Some((head, body)) = tree.split_once('{') else { return vec![format!("{prefix}{}", tree.trim())] };
    let (mut depth, body) = (0, body.trim_end().strip_suffix('}').unwrap());
    let is_outer_comma = |letter: char| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        letter == ',' && depth == 0
    };
    body.split(is_outer_comma)
        .filter(|part| !part.trim().is_empty())
        .flat_map(|part| flatten(&format!("{prefix}{}", head.trim()), part))
        .collect()
}

#[derive(Default)]
struct Crate {
    modules: BTreeSet<Module>,
    uses: Vec<(Module, Module)>,
    /// Where a name that a module hands on is from. `*` stands for all of a child's.
    exports: Vec<(Module, String, Module)>,
    sources: BTreeMap<Module, String>,
}

impl Crate {
    fn read(&mut self, path: &Path, module: Module) {
        if path.is_dir() {
            for entry in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
                let stem = entry.file_stem().unwrap().to_str().unwrap();
                let own = (!["mod", "lib", "main"].contains(&stem)).then(|| stem.to_owned());
                self.read(&entry, module.iter().cloned().chain(own).collect());
            }
            return;
        }
        let text = fs::read_to_string(path).unwrap();
        let code: Vec<_> = text
            .split("#[cfg(test)]")
            .next()
            .unwrap()
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        let code = code.join("\n");
        let resolve = |path: &str| {
            let mut whole = module.clone();
            for word in path.split(" as ").next().unwrap().split("::") {
                match word {
                    "crate" => whole.clear(),
                    "super" => drop(whole.pop()),
                    "self" => {}
                    word => whole.push(word.into()),
                }
            }
            whole
        };
        for statement in code.split(';').map(str::trim) {
            let Some((before, tree)) =
                statement.split_once("use ").filter(|(before, _)| before.is_empty() || before.starts_with("pub"))
            else {
                continue;
            };
            for path in flatten("", tree).iter().map(|path| resolve(path)) {
                match before {
                    "" => self.uses.push((module.clone(), path)),
                    _ => self.exports.push((module.clone(), path.last().unwrap().clone(), path)),
                }
            }
        }
        let words = code.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
        let inline =
            words.filter(|word| (word.starts_with("crate::") || word.starts_with("super::")) && !word.ends_with(':'));
        self.uses.extend(inline.map(|path| (module.clone(), resolve(path))));
        self.modules.insert(module.clone());
        self.sources.insert(module, code);
    }

    /// The module that defines what the path names.
    fn home(&self, path: &[String]) -> Module {
        let known = (0..=path.len()).rev().find(|length| self.modules.contains(&path[..*length])).unwrap();
        let Some(name) = path.get(known) else { return path.to_vec() };
        let defines = |from: &Module| {
            let source = self.sources.get(&from[..from.len() - 1]);
            source.is_some_and(|source| {
                ["struct", "enum", "fn"].iter().any(|kind| source.contains(&format!("pub {kind} {name} ")))
            })
        };
        let export = self
            .exports
            .iter()
            .find(|(by, own, from)| *by == path[..known] && (own == name || (own == "*" && defines(from))));
        export.map_or(path[..known].to_vec(), |(_, _, from)| self.home(from))
    }

    /// Between the children of one module.
    fn cycles(&self) -> BTreeSet<String> {
        let mut edges = BTreeSet::new();
        for (from, to) in self.uses.iter().map(|(from, path)| (from, self.home(path))) {
            if let Some(split) = from.iter().zip(&to).position(|(own, other)| own != other) {
                edges.insert((from[..=split].join("::"), to[..=split].join("::")));
            }
        }
        // What is left once every module that needs none of the rest, or that none needs, has been taken away.
        loop {
            let (needing, needed): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            let before = edges.len();
            edges.retain(|(from, to)| needing.contains(to) && needed.contains(from));
            if edges.len() == before {
                return edges.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
            }
        }
    }
}

fn cycles(dir: &Path) -> BTreeSet<String> {
    let mut found = Crate::default();
    found.read(dir, Vec::new());
    assert!(found.uses.len() > 1);
    found.cycles()
}

#[test]
fn cli_controller_and_fleet_have_no_import_cycle() {
    for name in ["cli", "controller", "fleet"] {
        assert_eq!(
            cycles(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../agent/{name}/src"))),
            BTreeSet::new()
        );
    }
}

#[test]
fn a_cycle_through_a_re_export_is_found() {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in
        [("lib", "pub use b::B;"), ("a", "use crate::{B, c};"), ("b", "fn f() { super::a::g() }"), ("c", "")]
    {
        fs::write(dir.path().join(format!("{name}.rs")), text).unwrap();
    }
    assert_eq!(cycles(dir.path()), ["a -> b".to_owned(), "b -> a".to_owned()].into());
}
