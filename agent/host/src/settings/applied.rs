//! What has been applied here, and what it took the place of, so that it can be removed again.

use std::collections::{BTreeMap, BTreeSet};

use nodeagent_proto::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Paths, files, packages::read_saved};

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    pub kubelet: Value,
    /// The node's own values of those.
    pub(super) displaced: Value,
    /// The kernel's value before each was set.
    pub(super) sysctls: BTreeMap<String, Option<String>>,
    /// Set while containerd's `config_path` is our doing: whether it had been there, and empty.
    pub(super) config_path: Option<bool>,
    pub(super) components: BTreeMap<String, Component>,
    /// Those in the apiserver's certificate that came from kubeadm-config.
    pub(super) names: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Component {
    /// The names of the flags that came from kubeadm-config, and so go when they leave it.
    pub flags: BTreeSet<String>,
    /// The same for entries, by the manifest's list.
    pub entries: BTreeMap<String, BTreeSet<String>>,
}

impl Applied {
    pub fn read(paths: &Paths) -> Result<Self> {
        let file = paths.applied_settings();
        if file.exists() {
            read_saved(&paths.agent_state(), &files::name_of(&file), FORMAT_VERSION)
        } else {
            Ok(Self::default())
        }
    }

    pub(super) fn to_json(&self) -> String {
        let mut document = json!(self);
        document["version"] = FORMAT_VERSION.into();
        document.to_string()
    }
}
