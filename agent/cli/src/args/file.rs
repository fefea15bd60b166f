//! `-f FILE`. Its keys are the command's own flags, and become arguments, so that both are checked by the same rules.

use std::{
    ffi::OsString,
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgMatches, Command, CommandFactory, parser::ValueSource};
use nodeagent_proto::{Problem, Result, without_bom};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Map, Value, json};

use super::{Cli, settings_file};

/// Consent is for whoever runs the command to give.
const ONLY_FLAGS: [&str; 5] = ["yes", "dry-run", "file", "local", "help"];
const SELECTION: [&str; 3] = ["names", "selector", "all"];
/// Room for the names of 5,000 nodes, several times over.
const LIMIT_BYTES: u64 = 1 << 20;

struct Entries(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lines of `key: value`")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            // As a number, 1.30 would be 1.3.
            let value = if key == "to" { Value::String(map.next_value()?) } else { map.next_value()? };
            self.0.push((key, value));
        }
        Ok(self)
    }
}

fn key_of(arg: &Arg) -> Option<&str> {
    let key = if arg.get_id() == "names" { Some("nodes") } else { arg.get_long() };
    key.filter(|key| !arg.is_global_set() && !arg.is_hide_set() && !ONLY_FLAGS.contains(key))
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

/// A list repeats a flag, and so does a mapping of headers or labels.
fn values_of(key: &str, value: &Value) -> Option<Vec<String>> {
    let joint = if key.ends_with("header") { ": " } else { "=" };
    let values: Vec<_> = match value {
        Value::Array(items) => items.iter().map(|item| values_of(key, item)).collect::<Option<Vec<_>>>()?.concat(),
        Value::Object(pairs) => pairs
            .iter()
            .map(|(name, value)| Some(format!("{name}{joint}{}", text_of(value)?)))
            .collect::<Option<_>>()?,
        single => vec![text_of(single)?],
    };
    Some(if ["selector", "canary"].contains(&key) { vec![values.join(",")] } else { values })
}

fn unknown(key: &str, known: &[&str]) -> Problem {
    if ONLY_FLAGS.contains(&key) {
        return Problem::invalid(format!("`{key}` cannot be in a file"), "give it as a flag");
    }
    let nearest = known
        .iter()
        .min_by_key(|known| strsim::levenshtein(known, key))
        .filter(|known| strsim::levenshtein(known, key) <= 3);
    let remedy = nearest.map_or("the keys are this command's flags in `--help`, and `nodes`".into(), |known| {
        format!("write `{known}`")
    });
    Problem::invalid(format!("unknown key `{key}`"), remedy)
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LIMIT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Problem::invalid(error, "name a YAML file that you can read"))?;
    if bytes.len() as u64 > LIMIT_BYTES {
        let detail = format!("it is over the limit of {} MiB", LIMIT_BYTES >> 20);
        return Err(Problem::invalid(detail, "name a YAML file of this command's options"));
    }
    Ok(without_bom(&bytes))
}

/// Without the parser's excerpt of the file, which may hold a header's secret.
fn malformed(error: serde_saphyr::Error) -> Problem {
    use serde_saphyr::{Error, MessageFormatter, UserMessageFormatter};
    let what = match error.without_snippet() {
        Error::MultipleDocuments { .. } => "it holds more than one YAML document".into(),
        Error::Unexpected { .. } => "expected `key: value`, with a flag's name as the key".into(),
        Error::Budget { .. } => "it is nested too deeply, or has too many values".into(),
        other => UserMessageFormatter.format_message(other),
    };
    let place = error.location().map(|at| format!("line {}: ", at.line())).unwrap_or_default();
    Problem::invalid(format!("{place}{what}"), "correct the file")
}

/// The flags that the file stands for, and its node names. `others` are commands whose keys are passed over.
fn arguments(
    path: &Path,
    command: &Command,
    given: &ArgMatches,
    others: &[&Command],
) -> Result<(Vec<String>, Vec<String>)> {
    let Entries(mut entries) = serde_saphyr::from_str(&read(path)?).map_err(malformed)?;
    let has_settings = |command: &Command| command.get_arguments().any(|arg| arg.get_id() == "settings");
    let setting_keys =
        if others.iter().chain([&command]).any(|it| has_settings(it)) { &settings_file::KEYS[..] } else { &[] };
    let sections: Map<_, _> = entries.extract_if(.., |(key, _)| setting_keys.contains(&&**key)).collect();
    let is_given = |arg: &Arg| given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let selects = |arg: &Arg| SELECTION.contains(&arg.get_id().as_str());
    let has_selection = command.get_arguments().any(|arg| selects(arg) && is_given(arg));
    let known: Vec<_> = others
        .iter()
        .chain([&command])
        .flat_map(|command| command.get_arguments())
        .filter_map(key_of)
        .chain(setting_keys.iter().copied())
        .collect();
    let (mut flags, mut names) = (Vec::new(), Vec::new());
    if !sections.is_empty() && has_settings(command) {
        flags.push(format!("--settings={}", json!(settings_file::settings(sections, &path.with_file_name(""), read)?)));
    }
    for (key, value) in &entries {
        if !known.contains(&&**key) {
            return Err(unknown(key, &known));
        }
        let values = values_of(key, value)
            .ok_or_else(|| Problem::invalid(format!("`{key}` has no usable value"), "give it one, or take it out"))?;
        let arg = command.get_arguments().find(|arg| key_of(arg) == Some(key));
        let Some(arg) = arg.filter(|arg| !(is_given(arg) || (selects(arg) && has_selection))) else { continue };
        if selects(arg) && values.iter().all(|value| value.trim().is_empty()) {
            return Err(Problem::invalid(
                format!("`{key}` is empty"),
                "give it a value; for every node, write `all: true`",
            ));
        }
        let is_switch = arg.get_num_args().is_some_and(|count| count.min_values() == 0);
        match value {
            _ if arg.is_positional() => names.extend(values),
            Value::Bool(is_on) if is_switch => flags.extend(is_on.then(|| format!("--{key}"))),
            _ => flags.extend(values.iter().map(|value| format!("--{key}={value}"))),
        }
    }
    Ok((flags, names))
}

/// The command line, with what its `-f FILE` adds.
pub fn expand(mut words: Vec<OsString>) -> Result<Vec<OsString>> {
    // Most commands are spared a second parse.
    if !words.iter().any(|word| word.to_str().is_some_and(|word| word.starts_with('-') && word.contains('f'))) {
        return Ok(words);
    }
    let mut top = Cli::command().ignore_errors(true);
    top.build();
    let Ok(all_given) = top.clone().try_get_matches_from(&words) else { return Ok(words) };
    let (mut command, mut given) = (&top, &all_given);
    while let Some((inner, matches)) =
        given.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)))
    {
        (command, given) = (inner, matches);
    }
    let Ok(Some(path)) = given.try_get_one::<PathBuf>("options_file") else { return Ok(words) };
    // The file that began a rollout also resumes it, which takes only its pace and its gate.
    let beginners: &[&[&str]] = match command.get_name() {
        "resume" => &[&["upgrade"], &["reboot"], &["packages", "pin"], &["os", "patch"]],
        "diff" => &[&["upgrade"], &["os", "patch"]],
        _ => &[],
    };
    let others: Vec<_> = beginners
        .iter()
        .filter_map(|names| names.iter().try_fold(&top, |outer, name| outer.find_subcommand(name)))
        .collect();
    let (flags, names) = arguments(path, command, given, &others).map_err(|problem| problem.during(path.display()))?;
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let rest: Vec<_> = words.drain(end..).skip(1).collect();
    words.extend(
        flags
            .into_iter()
            .chain(["--".into()])
            .map(OsString::from)
            .chain(rest)
            .chain(names.into_iter().map(OsString::from)),
    );
    Ok(words)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::args::{self, Upgrade};

    fn parse(line: &str, file: &[u8]) -> Result<args::Command, String> {
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(path.path(), file).unwrap();
        let words = format!("nodeagent {line} -f {}", path.path().display()).split(' ').map(OsString::from).collect();
        let words = expand(words).map_err(|problem| format!("{problem}; {}", problem.remedy.clone().unwrap()))?;
        Cli::try_parse_from(words).map(|cli| cli.command).map_err(|error| error.to_string())
    }

    fn upgrade(line: &str, file: &str) -> Upgrade {
        let args::Command::Upgrade(upgrade) = parse(line, file.as_bytes()).unwrap() else { panic!("not an upgrade") };
        *upgrade
    }

    #[test]
    fn keys_are_flags_and_a_flag_wins() {
        let file = "\u{feff}---\r\n# ours\r\nto: 1.30\r\nnodes: [w1, w2]\r\nforce: true\r\nagain: false\r\nmax-unavailable: 25%\r\ncanary: true\r\n\
                    max-per: {zone: 1}\r\ngate-url: http://a/\r\ngate-header:\r\n  X-A: b c\r\ngate-command: true\r\ngrace-period: -1\r\n";
        let Upgrade { to, changing, disruption, again, rollout, .. } = upgrade("upgrade", file);
        assert_eq!(
            (to.to_string(), changing.nodes.names, disruption.drain.force, again),
            ("1.30".into(), vec!["w1".into(), "w2".into()], true, false)
        );
        assert_eq!((rollout.max_unavailable, rollout.canary), ("25%".parse().ok(), "1".parse().ok()));
        assert_eq!(
            [&rollout.max_per[0].to_string(), &rollout.gate.gate_header[0], &rollout.gate.gate_command.unwrap()],
            ["zone=1", "X-A: b c", "true"]
        );

        let Upgrade { to, changing, disruption, .. } = upgrade("upgrade --all --force=false --to 1.33", file);
        assert!(
            to.to_string() == "1.33"
                && changing.nodes.all
                && changing.nodes.names.is_empty()
                && !disruption.drain.force
        );
        assert!(parse("rollouts resume", file.as_bytes()).is_ok() && parse("reboot --all", b"# nothing yet\n").is_ok());
    }

    #[test]
    fn settings_are_read_as_people_write_them() {
        let file = "to: 1.33\nall: true\nkubelet:\n  kind: KubeletConfiguration\n  kubeReserved: {cpu: 1}\nsysctls:\n  vm.swappiness: 10\n\
                    registries:\n  docker.io: {mirrors: 'https://m'}\nmodules:\n";
        let expected = json!({"kubelet": {"kubeReserved": {"cpu": "1"}}, "sysctls": {"vm.swappiness": "10"}, "registries": {"docker.io": {"mirrors": ["https://m"]}}});
        assert_eq!(json!(upgrade("upgrade", file).settings.settings), expected);
        assert_eq!(upgrade("upgrade", "to: 1.33").settings.settings, None);
        assert!(parse("config diff", file.as_bytes()).is_ok() && parse("rollouts resume", file.as_bytes()).is_ok());
        for (file, said) in [
            ("sysctl: {a.b: 1}", "unknown key `sysctl`; write `sysctls`"),
            ("registries: {a: {mirror: [x]}}", "unknown key `mirror` in `registries`"),
            ("registries: {a: {ca: none.pem}}", "none.pem"),
            ("modules: {a: b}", "write it as a list"),
            ("settings: {}", "unknown key `settings`"),
        ] {
            let refusal = parse("config apply --all", file.as_bytes()).err().unwrap();
            assert!(refusal.contains(said), "{file}: {refusal}");
        }
        assert!(parse("reboot --all", b"sysctls: {}").err().unwrap().contains("unknown key `sysctls`"));
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for (file, said) in [
            ("maxUnavailable: 2", "unknown key `maxUnavailable`; write `max-unavailable`"),
            ("to: 1.33", "unknown key `to`"),
            ("kubeconfig: other", "unknown key"),
            ("yes: true", "as a flag"),
            ("canary:", "no usable value"),
            ("canary: 1\ncanary: 2", "duplicate"),
            ("canary: 1\n---\ncanary: 2", "more than one YAML document; correct the file"),
            ("- canary", "line 1: expected `key: value`"),
            ("gate-command: ''", "would always pass"),
            (&"# padding\n".repeat(110_000), "over the limit of 1 MiB"),
            ("max-unavailable: 0", "count from 1"),
        ] {
            let refusal = parse("reboot --all", file.as_bytes()).err().unwrap();
            assert!(refusal.contains(said), "{file:.40}: {refusal}");
            assert!(!["Options", "Policy", "from_", "Option<"].iter().any(|word| refusal.contains(word)), "{refusal}");
        }
    }

    #[test]
    fn an_empty_selection_is_refused_unless_a_flag_overrides_it() {
        for file in ["selector: {}", "selector: []", "selector: ' '", "nodes: []", "nodes: ''"] {
            for line in ["reboot", "daemonsets roll kube-system/proxy"] {
                assert!(parse(line, file.as_bytes()).err().unwrap().contains("is empty"), "{line}: {file}");
            }
            assert!(parse("reboot w1", file.as_bytes()).is_ok());
        }
    }
}
