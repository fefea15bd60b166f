//! containerd's configuration file. It is edited in place, and never replaced or deleted.

use nodeagent_proto::{Context, Result};
use toml_edit::{DocumentMut, Value};

use crate::{Paths, files};

fn is_cri(plugin: &Value) -> bool {
    plugin.as_str().is_some_and(|name| name.split('.').any(|word| word == "cri"))
}

fn read(paths: &Paths) -> Result<DocumentMut> {
    let file = paths.containerd_config();
    files::read_text(&file)?.unwrap_or_default().parse().context(format!("reading {}", file.display()))
}

pub fn cri_is_disabled(paths: &Paths) -> bool {
    read(paths).is_ok_and(|config| {
        config.get("disabled_plugins").and_then(|list| list.as_array()).is_some_and(|list| list.iter().any(is_cri))
    })
}

pub fn enable_cri(paths: &Paths) -> Result<()> {
    let mut config = read(paths)?;
    if let Some(list) = config.get_mut("disabled_plugins").and_then(|list| list.as_array_mut()) {
        list.retain(|plugin| !is_cri(plugin));
        files::rewrite(&paths.containerd_config(), config.to_string())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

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
