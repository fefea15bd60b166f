//! Rules for text that comes from outside.

use std::sync::LazyLock;

use regex::Regex;

use crate::{Problem, Result};

pub(crate) fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("patterns are constants")
}

/// Hides the secret half of bootstrap tokens, enrolment tokens, and passwords in URLs.
pub fn redact(text: &str) -> String {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"\b(?:([a-z0-9]{6})\.[a-z0-9]{16}\b|(nodeagent-enrol)\.[-_A-Za-z0-9]+)"));
    static PASSWORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"(://(?:[^/\s:@]*:)?)[^/\s]+@"));
    PASSWORD.replace_all(&TOKEN.replace_all(text, "$1$2.[redacted]"), "$1[redacted]@").into_owned()
}

/// Escapes whatever could steer a terminal, keeping line breaks and tabs.
pub fn printable(text: &str) -> String {
    let steers = |c: char| {
        (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().map(|c| if steers(c) { c.escape_unicode().to_string() } else { c.to_string() }).collect()
}

/// Decodes a text file however an editor saved it: UTF-8 or UTF-16, with or without a byte order mark.
pub fn without_bom(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

pub fn check_node_name(name: &str) -> Result<()> {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"));
    if name.len() <= 253 && NAME.is_match(name) {
        return Ok(());
    }
    Err(Problem::invalid(
        format!("{name:?} is not a node name"),
        "use the name that Kubernetes uses: lower-case letters, digits, '-' and '.'",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_and_their_context_kept() {
        assert_eq!(redact("--token=abcdef.0123456789abcdef,"), "--token=abcdef.[redacted],");
        assert_eq!(redact("echo nodeagent-enrol.eyJ2-_x |"), "echo nodeagent-enrol.[redacted] |");
        assert_eq!(redact("GET https://ci:p@ss@mirror/deb"), "GET https://ci:[redacted]@mirror/deb");
        assert_eq!(redact("https://mirror:8443/core:/stable:/v1.32"), "https://mirror:8443/core:/stable:/v1.32");
    }

    #[test]
    fn escape_sequences_become_visible() {
        assert_eq!(printable("a\x1b[2J\tb\n\u{202e}é"), "a\\u{1b}[2J\tb\n\\u{202e}é");
    }

    #[test]
    fn files_decode_with_any_byte_order_mark() {
        for bytes in [&b"ok"[..], b"\xef\xbb\xbfok", b"\xff\xfeo\0k\0", b"\xfe\xff\0o\0k"] {
            assert_eq!(without_bom(bytes), "ok");
        }
    }

    #[test]
    fn node_names_follow_kubernetes() {
        assert!(check_node_name("ip-10-0-0-1.ec2.internal").is_ok());
        for name in ["", "W1", "-w", "w1/../cp", "a..b", "w1\n"] {
            assert!(check_node_name(name).is_err(), "{name:?}");
        }
    }
}
