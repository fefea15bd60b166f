//! containerd's configuration file. It is edited in place, and never replaced or deleted.

use std::path::{Path, PathBuf};

use nodeagent_proto::{Blueprint, Context, Problem, Result, Version, id};
use toml_edit::{DocumentMut, Item, Table, Value};

use crate::{Paths, files, pattern};

fn is_cri(plugin: &Value) -> bool {
    plugin.as_str().is_some_and(|name| name.split('.').any(|word| word == "cri"))
}

pub(super) fn read(paths: &Paths) -> Result<DocumentMut> {
    let file = paths.containerd_config();
    files::read_text(&file)?.unwrap_or_default().parse().context(format!("reading {}", file.display()))
}

/// The files that `config` imports, in order. One that names no version has the importer's.
pub(super) fn imports(paths: &Paths, file: &Path, config: &DocumentMut) -> Result<Vec<(PathBuf, DocumentMut)>> {
    let named = config.get("imports").and_then(Item::as_array).into_iter().flatten().filter_map(|it| it.as_str());
    let mut found = Vec::new();
    for import in named.map(|it| if it.starts_with('/') { paths.join(it) } else { file.with_file_name(it) }) {
        let glob = regex::escape(&files::name_of(&import)).replace(r"\*", ".*").replace(r"\?", ".");
        let mut matching = files::list(&import.with_file_name(""))?;
        matching.retain(|it| it != file && it.is_file() && pattern(&format!("^{glob}$")).is_match(&files::name_of(it)));
        for imported in matching {
            let Ok(mut part) = files::read_text(&imported)?.unwrap_or_default().parse::<DocumentMut>() else {
                continue;
            };
            part.entry("version").or_insert(config.get("version").cloned().unwrap_or_default());
            found.push((imported, part));
        }
    }
    Ok(found)
}

/// Fails if `file` is in a newer format than that containerd reads. It takes no download to know this.
pub fn check_format(file: &Path, containerd: Version) -> Result<()> {
    let config = files::read_text(file)?.and_then(|text| text.parse::<DocumentMut>().ok());
    match config.and_then(|config| config.get("version")?.as_integer()) {
        Some(format) if format > 2 && containerd.major < 2 => Err(Problem::blocked(
            format!(
                "containerd {containerd} cannot read {}, which is in version {format} of the format",
                file.display()
            ),
            "choose containerd 2, or write that file in version 2 first",
        )
        .finding(id::RUNTIME_CANNOT_START)),
        _ => Ok(()),
    }
}

pub fn cri_is_disabled(paths: &Paths) -> bool {
    read(paths).is_ok_and(|config| {
        config.get("disabled_plugins").and_then(|list| list.as_array()).is_some_and(|list| list.iter().any(is_cri))
    })
}

/// As the file names it, in either format.
pub fn sandbox_image(paths: &Paths) -> Option<String> {
    let config = read(paths).ok()?;
    let at = |keys: &[&str]| keys.iter().try_fold(config.get("plugins")?, |item, key| item.get(key))?.as_str();
    let named = match config.get("version").and_then(Item::as_integer) {
        Some(3..) => at(&["io.containerd.cri.v1.images", "pinned_images", "sandbox"]),
        _ => at(&["io.containerd.grpc.v1.cri", "sandbox_image"]),
    };
    named.filter(|image| !image.is_empty()).map(Into::into)
}

pub fn enable_cri(paths: &Paths) -> Result<()> {
    let mut config = read(paths)?;
    if let Some(list) = config.get_mut("disabled_plugins").and_then(|list| list.as_array_mut()) {
        list.retain(|plugin| !is_cri(plugin));
        files::rewrite(&paths.containerd_config(), config.to_string())?;
    }
    Ok(())
}

/// Whatever its quotes and spacing.
fn plainly(value: &Value) -> String {
    match value {
        Value::String(text) => text.value().clone(),
        Value::Array(items) => format!("{:?}", items.iter().map(plainly).collect::<Vec<_>>()),
        other => other.clone().decorated("", "").to_string(),
    }
}

/// The plugins that hold CRI's settings for the runtime and for images, in that file's format.
pub(super) fn cri_plugins(config: &DocumentMut) -> (&'static str, &'static str) {
    match config.get("version").and_then(Item::as_integer).unwrap_or(1) {
        3.. => ("io.containerd.cri.v1.runtime", "io.containerd.cri.v1.images"),
        2 => ("io.containerd.grpc.v1.cri", "io.containerd.grpc.v1.cri"),
        _ => ("cri", "cri"),
    }
}

pub(super) fn get<'a>(config: &'a DocumentMut, keys: &[&str]) -> Option<&'a Item> {
    keys.iter().try_fold(config.as_item(), |item, key| item.get(key))
}

/// Tables that are missing are made.
pub(crate) fn set(config: &mut DocumentMut, tables: &[&str], key: &str, value: impl Into<Value>) -> Result<()> {
    let (mut table, value): (&mut dyn toml_edit::TableLike, Value) = (config.as_table_mut(), value.into());
    for name in tables {
        let mut fresh = Table::new();
        fresh.set_implicit(true);
        let inner = table.entry(name).or_insert(Item::Table(fresh)).as_table_like_mut();
        table =
            inner.ok_or_else(|| Problem::blocked(format!("containerd's {name} is not a table"), "correct its file"))?;
    }
    let is_same = |old: &Item| old.as_value().is_some_and(|old| plainly(old) == plainly(&value));
    if !table.get(key).is_some_and(is_same) {
        table.insert(key, Item::Value(value));
    }
    Ok(())
}

/// The file's text with CRI on and the blueprint's settings in it; `None` if it has them all.
pub fn adapted(paths: &Paths, blueprint: &Blueprint) -> Result<Option<String>> {
    let mut config = read(paths)?;
    let before = config.to_string();
    if let Some(list) = config.get_mut("disabled_plugins").and_then(|list| list.as_array_mut()) {
        list.retain(|plugin| !is_cri(plugin));
    }
    let version = config.get("version").and_then(Item::as_integer);
    if blueprint.configures_runtime() {
        if version.unwrap_or(1) < 2 && config.contains_key("plugins") {
            let remedy = "rewrite it with `containerd config migrate`, or start from `containerd config default`";
            return Err(Problem::blocked("containerd's configuration is in its first format", remedy));
        }
        set(&mut config, &[], "version", version.unwrap_or(2).max(2))?;
    }
    let (is_split, (plugin, _)) = (version > Some(2), cri_plugins(&config));
    if let Some(systemd) = blueprint.systemd_cgroups {
        let runc = ["plugins", plugin, "containerd", "runtimes", "runc"];
        // A runtime that the file names has no default type in containerd 1.
        if get(&config, &runc).is_none() {
            set(&mut config, &runc, "runtime_type", "io.containerd.runc.v2")?;
        }
        set(&mut config, &[&runc[..], &["options"]].concat(), "SystemdCgroup", systemd)?;
    }
    match (blueprint.sandbox_image.as_deref(), is_split) {
        (Some(image), true) => {
            set(&mut config, &["plugins", "io.containerd.cri.v1.images", "pinned_images"], "sandbox", image)?
        }
        (Some(image), false) => set(&mut config, &["plugins", "io.containerd.grpc.v1.cri"], "sandbox_image", image)?,
        (None, _) => {}
    }
    let cni = ["plugins", plugin, "cni"];
    if let Some(first) = blueprint.cni_plugin_dirs.first() {
        // Only 2.1 and later know the list, and refuse a file that has both.
        match get(&config, &cni).is_some_and(|table| table.get("bin_dirs").is_some()) {
            true => set(&mut config, &cni, "bin_dirs", Value::from_iter(&blueprint.cni_plugin_dirs))?,
            false => set(&mut config, &cni, "bin_dir", first)?,
        }
    }
    blueprint.cni_config_dir.iter().try_for_each(|dir| set(&mut config, &cni, "conf_dir", dir))?;
    blueprint.registry.iter().try_for_each(|table| super::registries::put_table(&mut config, table))?;
    Ok(Some(config.to_string()).filter(|after| *after != before))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blueprint_goes_into_each_packagers_file_once() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        let blueprint = Blueprint {
            systemd_cgroups: Some(true),
            sandbox_image: Some("p\"1".into()),
            cni_plugin_dirs: vec!["/opt/cni/bin".into()],
            ..Blueprint::default()
        };
        let adapt = |text: &str| {
            files::write(&paths.containerd_config(), text, 0o644).unwrap();
            adapted(&paths, &blueprint)
        };
        let debian = "version = 2 # ours\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\nbin_dir = \"/usr/lib/cni\"\n";
        let split = "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.cni]\nbin_dirs = ['/usr/lib/cni']\n";
        for (text, plugin, kept) in [
            ("", "io.containerd.grpc.v1.cri", "version = 2"),
            ("disabled_plugins = [\"cri\"]\n", "io.containerd.grpc.v1.cri", "disabled_plugins = []"),
            (debian, "io.containerd.grpc.v1.cri", "version = 2 # ours"),
            (split, "io.containerd.cri.v1.runtime", "bin_dirs = [\"/opt"),
            ("version = 3\n", "io.containerd.cri.v1.runtime", "pinned_images"),
        ] {
            let after = adapt(text).unwrap().unwrap();
            let runc = &after.parse::<DocumentMut>().unwrap()["plugins"][plugin]["containerd"]["runtimes"]["runc"];
            assert_eq!(runc["options"]["SystemdCgroup"].as_bool(), Some(true));
            assert!(after.contains(kept) && runc.get("runtime_type").is_some(), "{after}");
            assert!(after.contains("/opt/cni/bin") && !after.contains("/usr/lib/cni"), "{after}");
            assert_eq!(adapt(&after), Ok(None));
            assert_eq!(sandbox_image(&paths), blueprint.sandbox_image);
        }
        assert!(adapt("[plugins.cri]\n").unwrap_err().detail.contains("first format"));
    }

    #[test]
    fn only_cri_leaves_the_list_and_comments_stay() {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        for cri in ["\"cri\"", "'io.containerd.grpc.v1.cri'"] {
            let config =
                format!("\u{feff}# ours\r\ndisabled_plugins = [\"zfs\", {cri}] # why\r\n[debug]\r\nlevel = 'info'\r\n");
            files::write(&paths.containerd_config(), config, 0o644).unwrap();
            assert!(cri_is_disabled(&paths));
            enable_cri(&paths).unwrap();
            let after = files::read_text(&paths.containerd_config()).unwrap().unwrap().replace('\r', "");
            assert_eq!(after, "# ours\ndisabled_plugins = [\"zfs\"] # why\n[debug]\nlevel = 'info'\n");
            assert!(!cri_is_disabled(&paths));
        }
    }
}
