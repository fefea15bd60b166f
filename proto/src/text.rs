//! Rules for text that comes from outside.

use std::sync::LazyLock;

use regex::Regex;

use crate::{Problem, Result};

/// What is compiled stays in the daemon, and each `\w` may take hundreds of KiB unless `(?-u)` keeps it to ASCII.
pub(crate) fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("patterns are constants")
}

/// Escapes whatever could steer a terminal, keeping line breaks and tabs.
pub fn printable(text: &str) -> String {
    let steers = |c: char| {
        (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().map(|c| if steers(c) { c.escape_unicode().to_string() } else { c.to_string() }).collect()
}

/// Decodes a text file as UTF-8, or as its byte order mark says.
pub fn without_bom(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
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
    fn escape_sequences_become_visible() {
        assert_eq!(printable("a\x1b[2J\tb\n\u{202e}é"), "a\\u{1b}[2J\tb\n\\u{202e}é");
    }

    #[test]
    fn files_decode_with_any_byte_order_mark() {
        for bytes in [&b"ok"[..], b"\xef\xbb\xbfok", b"\xff\xfeo\0k\0", b"\xfe\xff\0o\0k"] {
            assert_eq!(without_bom(bytes), "ok");
        }
        assert_eq!(without_bom(b"\xff\xfeo\0k"), "o\u{fffd}", "half a character must not vanish");
    }

    #[test]
    fn node_names_follow_kubernetes() {
        assert!(check_node_name("ip-10-0-0-1.ec2.internal").is_ok());
        for name in ["", "W1", "-w", "w1/../cp", "a..b", "w1\n"] {
            assert!(check_node_name(name).is_err(), "{name:?}");
        }
    }
}
