//! containerd's mirrors, their CAs and their logins: from its old tables to files, and from a model node to a new one.

use std::{collections::BTreeMap, path::PathBuf};

use nodeagent_proto::{Problem, Result};
use toml_edit::{DocumentMut, Item, Value};

use super::containerd::{cri_plugins, get, imports, read, set};
use crate::{Paths, files, pattern};

pub const USUAL_DIR: &str = "/etc/containerd/certs.d";

fn table(config: &DocumentMut) -> Option<&Item> {
    get(config, &["plugins", cri_plugins(config).1, "registry"])
}

/// The table as containerd has it, with what imported files say laid over it.
fn table_in_force(paths: &Paths) -> Result<Item> {
    let (config, mut merged) = (read(paths)?, toml_edit::Table::new());
    let imported = imports(paths, &paths.containerd_config(), &config)?;
    for part in [&config].into_iter().chain(imported.iter().map(|(_, part)| part)) {
        for (key, item) in entries(table(part)) {
            match merged.get_mut(&key).and_then(Item::as_table_like_mut).filter(|_| item.is_table_like()) {
                Some(earlier) => {
                    entries(Some(&item)).into_iter().for_each(|(name, it)| drop(earlier.insert(&name, it)))
                }
                None => drop(merged.insert(&key, item)),
            }
        }
    }
    Ok(Item::Table(merged))
}

pub(super) fn has_entries(table: &Item, key: &str) -> bool {
    table.get(key).and_then(Item::as_table_like).is_some_and(|entries| !entries.is_empty())
}

pub(super) fn text<'a>(item: Option<&'a Item>, key: &str) -> Option<&'a str> {
    item?.get(key)?.as_str().filter(|text| !text.is_empty())
}

pub(super) fn entries(item: Option<&Item>) -> Vec<(String, Item)> {
    let all = item.and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter());
    all.map(|(name, entry)| (name.to_owned(), entry.clone())).collect()
}

/// A `tls` table's settings, as `hosts.toml` has them.
fn put_tls(hosts: &mut DocumentMut, tables: &[&str], tls: Option<&Item>) -> Result<()> {
    text(tls, "ca_file").iter().try_for_each(|ca| set(hosts, tables, "ca", *ca))?;
    if let Some((certificate, key)) = text(tls, "cert_file").zip(text(tls, "key_file")) {
        set(hosts, tables, "client", Value::from_iter([Value::from_iter([certificate, key])]))?;
    }
    let skips = tls.and_then(|tls| tls.get("insecure_skip_verify")?.as_bool()) == Some(true);
    if skips { set(hosts, tables, "skip_verify", true) } else { Ok(()) }
}

fn hosts_file(registry: &Item, name: &str) -> Result<String> {
    let tls = |host: &str| registry.get("configs")?.get(host)?.get("tls");
    let mirrors = |name: &str| registry.get("mirrors")?.get(name)?.get("endpoint")?.as_array();
    let mut hosts = DocumentMut::new();
    put_tls(&mut hosts, &[], tls(if name == "docker.io" { "registry-1.docker.io" } else { name }))?;
    for endpoint in mirrors(name).or(mirrors("*")).into_iter().flatten().filter_map(Value::as_str) {
        let is_local = pattern(r"^(localhost|127\.0\.0\.1|\[::1\])([:/]|$)").is_match(endpoint);
        let (scheme, rest) = endpoint.split_once("://").unwrap_or((if is_local { "http" } else { "https" }, endpoint));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let url = format!("{scheme}://{rest}");
        set(&mut hosts, &["host", &url], "capabilities", Value::from_iter(["pull", "resolve"]))?;
        put_tls(&mut hosts, &["host", &url], tls(host))?;
        if !path.is_empty() {
            set(&mut hosts, &["host", &url], "override_path", true)?;
        }
    }
    // containerd 1 ignores a file that has no such table.
    hosts.entry("host").or_insert(toml_edit::table());
    Ok(hosts.to_string())
}

/// What `mirrors` and `configs.*.tls` say, as the `hosts.toml` of each registry's directory.
pub(super) fn as_hosts_files(registry: &Item) -> Result<BTreeMap<String, String>> {
    let with_tls = entries(registry.get("configs")).into_iter().filter(|(_, settings)| has_entries(settings, "tls"));
    let named = entries(registry.get("mirrors")).into_iter().chain(with_tls).map(|(name, _)| name);
    let named = named.map(|name| if name == "registry-1.docker.io" { "docker.io".into() } else { name });
    let dir = |name: &str| if name == "*" { "_default" } else { name }.to_owned();
    named.map(|name| Ok((dir(&name), hosts_file(registry, &name)?))).collect()
}

/// The first of a list, which Windows parts with semicolons.
fn dir_in(table: Option<&Item>) -> Option<&str> {
    let list = table?.get("config_path")?.as_str()?;
    list.split(if cfg!(windows) { ';' } else { ':' }).find(|dir| !dir.is_empty())
}

/// Where the files for each registry are. containerd 2 looks there unless it is told otherwise.
pub fn dir(paths: &Paths) -> Result<PathBuf> {
    Ok(paths.join(dir_in(Some(&table_in_force(paths)?)).unwrap_or(USUAL_DIR)))
}

/// containerd's configuration with a `config_path`, and whether it had an empty one. `None` if it reads the files as it is.
pub(crate) fn reading_files(paths: &Paths, is_first_major: bool) -> Result<Option<(String, bool)>> {
    let (mut config, in_force) = (read(paths)?, table_in_force(paths)?);
    if dir_in(Some(&in_force)).is_some() {
        return Ok(None);
    }
    if !as_hosts_files(&in_force)?.is_empty() {
        return Err(Problem::blocked(
            "containerd's configuration has the old `mirrors` or `tls` tables, beside which it reads no hosts.toml",
            "`nodeagent packages pin --containerd 2` migrates them",
        ));
    }
    if !is_first_major {
        return Ok(None);
    }
    if config.is_empty() {
        set(&mut config, &[], "version", 2)?;
    }
    let (was_empty, plugin) =
        (table(&config).is_some_and(|own| own.get("config_path").is_some()), cri_plugins(&config).1);
    set(&mut config, &["plugins", plugin, "registry"], "config_path", USUAL_DIR)?;
    Ok(Some((config.to_string(), was_empty)))
}

/// The reverse. `None` if that setting has been changed since.
pub(crate) fn not_reading_files(paths: &Paths, was_empty: bool) -> Result<Option<String>> {
    let mut config = read(paths)?;
    let plugin = cri_plugins(&config).1;
    if dir_in(table(&config)) != Some(USUAL_DIR) {
        return Ok(None);
    }
    if was_empty {
        set(&mut config, &["plugins", plugin, "registry"], "config_path", "")?;
    } else if let Some(own) = config["plugins"][plugin]["registry"].as_table_mut() {
        own.remove("config_path");
        own.set_implicit(true);
    }
    Ok(Some(config.to_string()))
}

/// The `registry` table as TOML, if it says anything, and the files by `REGISTRY/FILE`. The old tables become files,
/// which every containerd reads, but for Windows, where a directory cannot be named after a port.
pub fn describe(paths: &Paths) -> Result<(Option<String>, BTreeMap<String, String>)> {
    let (config, mut own) = (read(paths)?, DocumentMut::new());
    let table = table_in_force(paths)?;
    for key in ["mirrors", "configs", "auths", "headers"].into_iter().filter(|key| has_entries(&table, key)) {
        own[key] = table[key].clone();
    }
    let converted =
        if cfg!(unix) && dir_in(Some(&table)).is_none() { as_hosts_files(&table)? } else { BTreeMap::new() };
    let mut found = if converted.is_empty() { describe_files(paths)? } else { BTreeMap::new() };
    for (registry, text) in &converted {
        put_with_keys(paths, &mut found, registry, "hosts.toml", text.clone());
    }
    if !converted.is_empty() {
        own.remove("mirrors");
        for (_, settings) in
            own.get_mut("configs").and_then(Item::as_table_like_mut).into_iter().flat_map(|it| it.iter_mut())
        {
            settings.as_table_like_mut().map(|settings| settings.remove("tls"));
        }
    }
    let is_read_by_default = config.get("version").and_then(Item::as_integer) > Some(2) && dir(paths)?.is_dir();
    let implied = (cfg!(unix) && (is_read_by_default || !converted.is_empty())).then_some(USUAL_DIR);
    if let Some(dir) = dir_in(Some(&table)).or(implied) {
        own["config_path"] = toml_edit::value(dir);
    }
    Ok(((!own.is_empty()).then(|| own.to_string()), found))
}

/// A machine that has mirrors or logins of its own keeps those.
pub(super) fn put_table(config: &mut DocumentMut, text: &str) -> Result<()> {
    // A parser's error would quote the text, which may hold a password.
    let given: DocumentMut =
        text.parse().map_err(|_| Problem::invalid("the registry table is not TOML", "correct it"))?;
    if table(config).is_some_and(|own| ["mirrors", "configs", "auths"].iter().any(|key| has_entries(own, key))) {
        return Ok(());
    }
    let place = ["plugins", cri_plugins(config).1, "registry"];
    for (key, item) in given.iter() {
        let is_own = key == "config_path" && dir_in(table(config)).is_some();
        if let Some(value) = item.clone().into_value().ok().filter(|_| !is_own) {
            set(config, &place, key, value)?;
        }
    }
    // CRI does not load with both.
    if given.contains_key("mirrors") && dir_in(table(config)).is_some() {
        set(config, &place, "config_path", "")?;
    }
    Ok(())
}

/// A certificate or key that the file names elsewhere is brought in beside it.
fn put_with_keys(paths: &Paths, all: &mut BTreeMap<String, String>, registry: &str, name: &str, mut text: String) {
    for quoted in pattern(r#"["'](/[^"'\n]+)["']"#).captures_iter(&text.clone()) {
        let pem = files::read_text(&paths.follow(&quoted[1])).ok().flatten();
        if let Some(pem) = pem.filter(|pem| pem.contains("-----BEGIN ")) {
            let beside = pattern(r"[^-\w.]").replace_all(quoted[1].trim_start_matches('/'), "_");
            text = text.replace(&quoted[0], &format!("\"{beside}\""));
            all.insert(format!("{registry}/{beside}"), pem);
        }
    }
    all.insert(format!("{registry}/{name}"), text);
}

fn describe_files(paths: &Paths) -> Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    // A new node gets the settings of its own pool, and not those of the model's.
    for registry in
        files::list(&dir(paths)?)?.into_iter().filter(|it| it.is_dir() && !crate::settings::is_our_registry(it))
    {
        let is_read = |file: &PathBuf| pattern(r"^hosts\.toml$|\.(crt|cert|key|pem)$").is_match(&files::name_of(file));
        for file in files::list(&registry)?.into_iter().filter(is_read) {
            let Some(text) = files::read_text(&file)? else { continue };
            put_with_keys(paths, &mut found, &files::name_of(&registry), &files::name_of(&file), text);
        }
    }
    Ok(found)
}

/// Those of `given` that the machine lacks. It keeps a `hosts.toml` of its own, with nothing put beside it.
pub fn lacking<'a>(paths: &Paths, given: &'a BTreeMap<String, String>) -> Result<Vec<(PathBuf, &'a String)>> {
    let dir = dir(paths)?;
    let mut lacking: Vec<_> = given.iter().map(|(name, text)| (dir.join(name), text)).collect();
    lacking.retain(|(file, _)| !file.exists() && !file.with_file_name("hosts.toml").exists());
    lacking.sort_by_key(|(file, _)| file.ends_with("hosts.toml"));
    Ok(lacking)
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use nodeagent_proto::Blueprint;

    use super::{super::containerd::adapted, *};

    fn machine(present: &[(&str, &str)]) -> (tempfile::TempDir, Paths) {
        let dir = tempfile::tempdir().unwrap();
        let paths = Paths::at(dir.path());
        present.iter().for_each(|(file, text)| files::write(&paths.join(file), text, 0o600).unwrap());
        (dir, paths)
    }

    #[test]
    fn mirrors_and_logins_cross_from_one_format_to_the_other() {
        let old = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry.mirrors.'docker.io']\nendpoint = ['https://m']\n\
                   [plugins.'io.containerd.grpc.v1.cri'.registry.configs.m.auth]\npassword = 'hunter2'\n\
                   [plugins.'io.containerd.grpc.v1.cri'.registry.configs.m.tls]\nca_file = '/etc/m:1/ca'\n";
        let new =
            "version = 3\n[plugins.'io.containerd.cri.v1.images'.registry]\nconfig_path = '/etc/containerd/certs.d'\n";
        let model = machine(&[("etc/containerd/config.toml", old), ("etc/m:1/ca", "-----BEGIN CERTIFICATE-----")]);
        let (registry, given) = describe(&model.1).unwrap();
        let hosts: DocumentMut = given["docker.io/hosts.toml"].parse().unwrap();
        assert_eq!(hosts["host"]["https://m"]["ca"].as_str(), Some("etc_m_1_ca"));
        assert!(given.contains_key("docker.io/etc_m_1_ca"));
        let (blueprint, (_dir, paths)) =
            (Blueprint { registry, ..Blueprint::default() }, machine(&[("etc/containerd/config.toml", new)]));
        let after = adapted(&paths, &blueprint).unwrap().unwrap();
        let config: DocumentMut = after.parse().unwrap();
        let own = table(&config).unwrap();
        assert!(!after.contains("mirrors") && !after.contains("tls"), "{after}");
        assert_eq!(
            (own["configs"]["m"]["auth"]["password"].as_str(), dir_in(Some(own))),
            (Some("hunter2"), Some(USUAL_DIR))
        );
        files::write(&paths.containerd_config(), after, 0o600).unwrap();
        assert_eq!(adapted(&paths, &blueprint), Ok(None));
    }

    #[test]
    fn imported_settings_count_and_converted_files_mean_the_same() {
        let part = "[plugins.'io.containerd.grpc.v1.cri'.registry]\nmirrors.a.endpoint = ['localhost:5000', 'localhost.example']\n\
                    configs.b.tls.insecure_skip_verify = true\nconfigs.b.auth.username = 'u'\n";
        let own = "version = 2\nimports = ['conf.d/*.toml']\n[plugins.'io.containerd.grpc.v1.cri'.registry.configs.c.auth]\nusername = 'v'";
        let (_dir, paths) = machine(&[("etc/containerd/config.toml", own), ("etc/containerd/conf.d/r.toml", part)]);
        let (registry, given) = describe(&paths).unwrap();
        let registry: DocumentMut = registry.unwrap().parse().unwrap();
        assert_eq!(["b", "c"].map(|it| registry["configs"][it]["auth"]["username"].as_str()), [Some("u"), Some("v")]);
        let hosts = |name: &str| entries(Some(&given[name].parse::<DocumentMut>().unwrap()["host"]));
        let urls: Vec<_> = hosts("a/hosts.toml").into_iter().map(|(url, _)| url).collect();
        assert_eq!(urls, ["http://localhost:5000", "https://localhost.example"]);
        assert!(given["b/hosts.toml"].contains("[host]"), "{given:?}");
    }

    #[test]
    fn a_ca_from_elsewhere_comes_along_and_a_machines_own_registry_stays() {
        let (_dir, model) = machine(&[
            ("etc/containerd/certs.d/a/hosts.toml", "ca = '/etc/ssl/a.crt'\nx = '/etc/shadow'"),
            ("etc/containerd/certs.d/a/notes", ""),
            ("etc/containerd/certs.d/b/hosts.toml", ""),
            ("etc/ssl/a.crt", "-----BEGIN CERTIFICATE-----"),
            ("etc/shadow", "root:x"),
        ]);
        let (given, (_dir, paths)) =
            (describe_files(&model).unwrap(), machine(&[("etc/containerd/certs.d/b/hosts.toml", "own")]));
        assert_eq!(given["a/hosts.toml"], "ca = \"etc_ssl_a.crt\"\nx = '/etc/shadow'");
        let names: Vec<_> = lacking(&paths, &given).unwrap().iter().map(|(file, _)| files::name_of(file)).collect();
        assert_eq!(names, ["etc_ssl_a.crt", "hosts.toml"]);
    }
}
