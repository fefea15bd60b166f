//! The keys of `-f FILE` that are settings, and no flags.

use std::path::Path;

use nodeagent_proto::{Problem, Result, Settings};
use serde_json::{Map, Value, json};

pub const KEYS: [&str; 4] = ["kubelet", "registries", "sysctls", "modules"];
/// The kubelet takes these only as text, and people write them as numbers.
const TEXTS: [&str; 7] = [
    "kubeReserved",
    "systemReserved",
    "evictionHard",
    "evictionSoft",
    "evictionMinimumReclaim",
    "reservedSystemCPUs",
    "containerLogMaxSize",
];

fn numbers_as_text(value: &mut Value) {
    match value {
        Value::Number(number) => *value = number.to_string().into(),
        Value::Object(inner) => inner.values_mut().for_each(numbers_as_text),
        _ => {}
    }
}

/// A `ca` is the certificate itself, or its file's path from `dir`. One mirror needs no list.
fn tidy_registry(registry: &mut Value, dir: &Path, read: impl Fn(&Path) -> Result<String>) -> Result<()> {
    if let Some(file) = registry["ca"].as_str().filter(|ca| !ca.contains("-----BEGIN")).map(|ca| dir.join(ca)) {
        registry["ca"] =
            read(&file).map_err(|problem| problem.during(file.display()).remedy("name the CA's PEM file"))?.into();
    }
    if let Some(mirror) = registry.get_mut("mirrors").filter(|mirrors| mirrors.is_string()) {
        *mirror = json!([mirror]);
    }
    Ok(())
}

/// A key with nothing under it is an empty section, which removes what was there.
pub fn settings(
    mut sections: Map<String, Value>,
    dir: &Path,
    read: impl Fn(&Path) -> Result<String>,
) -> Result<Settings> {
    sections.retain(|_, section| !section.is_null());
    if let Some(kubelet) = sections.get_mut("kubelet").and_then(Value::as_object_mut) {
        kubelet.retain(|key, _| key != "apiVersion" && key != "kind");
        kubelet.iter_mut().filter(|(key, _)| TEXTS.contains(&&***key)).for_each(|(_, value)| numbers_as_text(value));
    }
    sections.get_mut("sysctls").into_iter().for_each(numbers_as_text);
    for registry in sections.get_mut("registries").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut)
    {
        tidy_registry(registry, dir, &read)?;
    }
    let shapes = [
        ("kubelet", "write KubeletConfiguration's fields under it"),
        ("registries", "write each registry's name under it, and `mirrors` or `ca` under that"),
        ("sysctls", "write lines such as `net.core.somaxconn: 4096` under it"),
        ("modules", "write it as a list, such as [ip_vs]"),
    ];
    for (key, shape) in shapes.into_iter().filter(|(key, _)| sections.contains_key(*key)) {
        // serde's own words would quote a value, which may be a key that was pasted by mistake.
        serde_json::from_value::<Settings>(json!({key: sections[key]})).map_err(|error| {
            let unknown = error
                .to_string()
                .strip_prefix("unknown field ")
                .and_then(|rest| rest.split(',').next())
                .map(str::to_owned);
            Problem::invalid(
                unknown.map_or(format!("`{key}` has the wrong form"), |name| format!("unknown key {name} in `{key}`")),
                shape,
            )
        })?;
    }
    let settings: Settings =
        serde_json::from_value(sections.into()).map_err(|error| Problem::invalid(error, "correct the file"))?;
    settings.check().map(|()| settings)
}
