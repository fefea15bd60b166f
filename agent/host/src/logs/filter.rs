//! What of a log may leave the node: each record's time, source and message, and the fields that are known to be safe.

use std::sync::LazyLock;

use nodeagent_proto::{REDACTED, has_quotation, is_plain_value, redact, redact_flags, redact_quotation};
use regex::Regex;
use serde_json::Value;

/// Fields that name things, and the prose of messages and errors. Of any other, only a plain value is shown.
const SHOWN_FIELDS: &str = "time ts level caller logger msg err error reason \
    pod pods podUID podName podSandboxID sandboxID namespace name containerName containerID container_id id image \
    node nodeName nodeCondition conditionType event status type kind object reflector controller resourceName \
    probe probeType probeResult volumeName plugin pluginName driver runtime version kubeletVersion apiVersion \
    path file dir device address endpoint socket host IPs CIDR originalPodCIDR newPodCIDR cgroupDriver cgroupRoot \
    checkpoint policy protocol service signal";

/// A line that has no known form and is longer than this is the rest of one that the journal split.
const LONGEST_PROSE: usize = 1000;

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("patterns are constants")
}

fn is_shown(field: &str) -> bool {
    SHOWN_FIELDS.split_whitespace().any(|shown| shown == field)
}

/// `path` also holds the URL path of a hook or probe, where a token may be.
fn is_text_shown(field: &str, text: &str) -> bool {
    static ON_DISK: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^(?:/(?:dev|etc|mnt|opt|proc|run|srv|sys|tmp|usr|var)/|[A-Za-z]:\\)[^?#]*$"));
    is_shown(field) && (field != "path" || ON_DISK.is_match(text))
}

/// Where a whole object is quoted as JSON.
fn object_in(text: &str) -> Option<usize> {
    static OBJECT: LazyLock<Regex> = LazyLock::new(|| pattern(r#"\{\\*"[^"]+":"#));
    OBJECT.find(text).map(|found| found.start())
}

fn prose(text: &str) -> String {
    let text = redact(&redact_flags(text));
    object_in(&text).map_or_else(|| text.clone(), |start| format!("{}{REDACTED}", &text[..start]))
}

/// A field of a record in JSON, or a value in JSON of one in text.
fn filter_json(field: &str, value: &mut Value) {
    match value {
        Value::Object(fields) if is_shown(field) => fields.iter_mut().for_each(|(name, it)| filter_json(name, it)),
        Value::Array(items) if is_shown(field) => items.iter_mut().for_each(|item| filter_json(field, item)),
        Value::String(text) if is_text_shown(field, text) => *text = prose(text),
        Value::Number(_) if is_shown(field) => {}
        _ if is_plain_value(value.to_string().trim_matches('"')) => {}
        _ => *value = REDACTED.into(),
    }
}

/// The content of the quoted string that `text` begins with, still escaped, and what follows it.
fn split_quoted(text: &str) -> Option<(&str, &str)> {
    static QUOTED: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^"(?:[^"\\]|\\.)*""#));
    let end = QUOTED.find(text)?.end();
    Some((&text[1..end - 1], &text[end..]))
}

/// The value that `text` begins with, as it may be shown, and what follows it. `None` if it has no certain end.
fn split_value<'a>(field: &str, text: &'a str) -> Option<(String, &'a str)> {
    let shown =
        |value: &str| if is_text_shown(field, value) || is_plain_value(value) { prose(value) } else { REDACTED.into() };
    if text.starts_with('"') {
        return split_quoted(text).map(|(value, rest)| (format!("\"{}\"", shown(value)), rest));
    }
    if text.starts_with(['[', '{']) {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        let mut value = values.next()?.ok()?;
        filter_json(field, &mut value);
        return Some((value.to_string(), &text[values.byte_offset()..]));
    }
    let (value, rest) = text.split_at(text.find(' ').unwrap_or(text.len()));
    (!value.contains(['[', '{'])).then(|| (shown(value), rest))
}

/// What the next line belongs to, unless it begins a record.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Within {
    #[default]
    Nothing,
    /// A value of several lines, in a field that is shown.
    ShownValue,
    /// A specification or a command inside such a value.
    Quotation,
    /// A field that is not shown, or a record that could not be read to its end.
    HiddenValue,
}

/// Takes the lines of one log in order: klog's, containerd's or JSON, with or without the journal's prefix.
#[derive(Clone, Default)]
pub struct LogFilter(Within);

impl LogFilter {
    pub fn line(&mut self, line: &str) -> String {
        static PREFIX: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"^(?-u:\d{4}-\d\d-\d\dT)\S+ \S+ ([^\s\[]+)(?:\[[0-9]+\])?: ?"));
        let (prefix, source) = PREFIX.captures(line).map_or(("", ""), |found| {
            let (prefix, [source]) = found.extract();
            (prefix, source)
        });
        let text = &line[prefix.len()..];
        format!("{prefix}{}", if source == "systemd" { prose(text) } else { self.text(text) })
    }

    fn text(&mut self, text: &str) -> String {
        static KLOG: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[IWEF][0-9]{4} [0-9:.]+ +[0-9]+ \S+:[0-9]+\] "));
        if let Some(header) = KLOG.find(text) {
            return format!("{}{}", header.as_str(), self.klog(&text[header.end()..]));
        }
        if text.starts_with("time=\"") {
            return self.fields(text);
        }
        if text.starts_with('{')
            && let Ok(Value::Object(mut record)) = serde_json::from_str(text)
        {
            record.iter_mut().for_each(|(field, value)| filter_json(field, value));
            return Value::Object(record).to_string();
        }
        match text.strip_prefix(" >") {
            Some(rest) => format!(" >{}", self.fields(rest)),
            None => self.continuation(text),
        }
    }

    fn klog(&mut self, text: &str) -> String {
        if let Some((message, rest)) = split_quoted(text) {
            return format!("\"{}\"{}", prose(message), self.fields(rest));
        }
        self.0 = if has_quotation(text) { Within::HiddenValue } else { Within::Nothing };
        prose(text)
    }

    fn fields(&mut self, mut rest: &str) -> String {
        static FIELD: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u)^ ?([\w./-]+)="));
        let mut shown = String::new();
        self.0 = Within::Nothing;
        while !rest.trim().is_empty() {
            let Some((label, [field])) = FIELD.captures(rest).map(|found| found.extract()) else { break };
            shown += label;
            rest = &rest[label.len()..];
            if rest == "<" {
                self.0 = if is_shown(field) { Within::ShownValue } else { Within::HiddenValue };
                return shown + rest;
            }
            let Some((value, after)) = split_value(field, rest) else { break };
            shown += &value;
            rest = after;
        }
        if !rest.trim().is_empty() {
            self.0 = Within::HiddenValue;
            shown += REDACTED;
        }
        shown
    }

    /// Also what a program prints as it dies, which has no form.
    fn continuation(&mut self, text: &str) -> String {
        static STACK_FRAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s+\S+\.(?:go|s):[0-9]+(?-u: \+0x\w+)?$"));
        static LAST_WORDS: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:panic|fatal error|Error|containerd): "));
        if LAST_WORDS.is_match(text) {
            self.0 = Within::Nothing;
        }
        // The log may begin in the middle of a value.
        let is_stray = text.len() > LONGEST_PROSE || (text.starts_with(['\t', ' ']) && !STACK_FRAME.is_match(text));
        match self.0 {
            Within::HiddenValue => REDACTED.into(),
            Within::Nothing if is_stray => REDACTED.into(),
            Within::Quotation => prose(&redact_quotation(text)),
            Within::Nothing | Within::ShownValue => {
                if has_quotation(text) || object_in(text).is_some() || text.contains("-----BEGIN") {
                    self.0 = Within::Quotation;
                }
                prose(text)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KLOG: &str = "E0102 03:04:05.678901     12 a.go:3] ";

    fn filtered(log: &str, prefix: &str) -> String {
        let mut filter = LogFilter::default();
        log.replace("KLOG ", KLOG).lines().map(|line| filter.line(&format!("{prefix}{line}")) + "\n").collect()
    }

    #[test]
    fn only_known_fields_leave_and_the_cause_stays() {
        for (log, kept) in [
            (r#"KLOG "ExecSync failed" err="timeout" cmd=["sh","-c","a\"] SECRET"] pod="a/b""#, r#"pod="a/b""#),
            (r#"KLOG "Probe failed" output="SECRET" novel=SECRET exitCode=1"#, "exitCode=1"),
            (r#"KLOG "Hook failed" path="/drain/SECRET?token=SECRET" pod="a/b""#, r#"pod="a/b""#),
            (r#"KLOG "Adding static pod path" path="/etc/kubernetes/manifests""#, "/etc/kubernetes/manifests"),
            (r#"KLOG "Old style" cmd=[sh -c pod=SECRET]"#, "Old style"),
            ("KLOG \"Probe failed\" output=<\n\tSECRET\n > pod=\"a/b\"", r#"pod="a/b""#),
            (
                "KLOG \"Unhandled Error\" err=<\n\tcontainer &Container{Args:[SECRET\n\tSECRET\n\tSECRET],} start failed in pod b: full\n >",
                "start failed in pod b: full",
            ),
            ("\tSECRET\n > pod=\"a/b\"", r#"pod="a/b""#),
            ("KLOG \"Split\" err=\"SECRET\nSECRET\"\nKLOG \"Next\"", "Next"),
            (r#"KLOG "Failed" err="failed to patch status \"{\\\"message\\\":\\\"SECRET\\\"}\"""#, "failed to patch"),
            (r#"KLOG FLAG: --manifest-url-header="a:SECRET""#, "--manifest-url-header"),
            (r#"time="1" level=info msg="starting cri plugin" config="{\"auth\":\"SECRET\"}""#, "starting cri"),
            (r#"{"ts":1.5,"msg":"Probe failed","pod":{"name":"b"},"cmd":["SECRET"]}"#, r#"{"name":"b"}"#),
            ("panic: bad page\n\t/src/db.go:12 +0x1f", "/src/db.go:12"),
            ("KLOG \"command failed\" err=<\n\tno such policy\n\tdelete cpu_manager_state\n >", "cpu_manager_state"),
        ] {
            for prefix in ["", "2026-01-02T03:04:05+00:00 w1 kubelet[12]: "] {
                let text = filtered(log, prefix);
                assert!(!text.contains("SECRET") && text.contains(kept), "{text}");
            }
        }
    }

    #[test]
    fn an_ordinary_record_is_unchanged() {
        let log = format!("{KLOG}\"Error syncing pod, skipping\" err=\"failed to \\\"Start\\\"\" pod=\"a/b\"\n");
        assert_eq!(filtered(&log, ""), log);
    }
}
