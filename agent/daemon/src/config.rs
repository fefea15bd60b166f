//! `/etc/nodeagent/config.toml`, which is optional.

use std::{net::SocketAddr, path::Path};

use nodeagent_host::files;
use nodeagent_proto::{Problem, Result};
use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// By default every address, on the standard port.
    pub listen: Option<SocketAddr>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        toml::from_str(&files::read_text(path)?.unwrap_or_default()).map_err(|error| {
            let remedy = r#"correct the file; its one setting is listen = "ADDRESS:PORT""#;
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
    }
}
