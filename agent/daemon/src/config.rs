//! `/etc/nodeagent/config.toml`, which is optional.

use std::{net::SocketAddr, num::NonZeroU32, path::Path, time::Duration};

use nodeagent_host::files;
use nodeagent_proto::{Problem, Result};
use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// By default every address, on the standard port.
    pub listen: Option<SocketAddr>,
    pub limits: Limits,
}

/// Each role has its own connections and streams, so that a viewer cannot crowd out an admin.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub body_bytes: NonZeroU32,
    /// Of JSON objects and arrays.
    pub nesting: NonZeroU32,
    /// For each role.
    pub connections: NonZeroU32,
    /// Event streams, logs and downloads, for each role.
    pub streams: NonZeroU32,
    /// Requests that start programs or read large files, for each role and route.
    pub heavy_requests: NonZeroU32,
    /// Connections that have yet to show a certificate.
    pub handshakes: NonZeroU32,
    /// For a handshake, and again for a request's body.
    pub handshake_seconds: NonZeroU32,
    /// For each caller, who may also use a second's worth at once.
    pub requests_per_second: NonZeroU32,
}

impl Default for Limits {
    fn default() -> Self {
        let of = |number| NonZeroU32::new(number).unwrap_or(NonZeroU32::MIN);
        Self {
            body_bytes: of(256 << 10),
            nesting: of(16),
            connections: of(600),
            streams: of(32),
            heavy_requests: of(4),
            handshakes: of(512),
            handshake_seconds: of(10),
            requests_per_second: of(500),
        }
    }
}

impl Limits {
    pub(crate) fn patience(&self) -> Duration {
        Duration::from_secs(self.handshake_seconds.get().into())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    listen: Option<SocketAddr>,
    limits: Limits,
    /// The source of plain programs, which is read afresh at each use.
    #[serde(rename = "kubernetes_binaries")]
    _binaries: Option<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let file = toml::from_str::<File>(&files::read_text(path)?.unwrap_or_default());
        file.map(|File { listen, limits, .. }| Self { listen, limits }).map_err(|error| {
            let remedy = r#"correct the file; it may have listen = "ADDRESS:PORT", kubernetes_binaries = 'URL or FOLDER', and numbers above 0 under [limits]"#;
            Problem::invalid(format!("{}: {}", path.display(), error.to_string().trim_end()), remedy)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_loads_and_a_misspelt_key_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), "\u{feff}# ours\r\nlisten = \"[::1]:9\"\r\n").unwrap();
        assert_eq!(Config::load(file.path()).unwrap().listen, Some("[::1]:9".parse().unwrap()));
        std::fs::write(file.path(), "lisen = 1").unwrap();
        assert!(Config::load(file.path()).unwrap_err().detail.contains("unknown field `lisen`"));
        std::fs::write(file.path(), "[limits]\nconnections = 0").unwrap();
        assert!(Config::load(file.path()).unwrap_err().detail.contains("nonzero"));
    }
}
