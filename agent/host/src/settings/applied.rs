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
    /// Those that were added to the apiserver's certificate.
    pub(super) names: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Component {
    /// By name, each flag as it was before.
    pub flags: BTreeMap<String, Vec<String>>,
    /// By the manifest's list, the names of the entries that were added.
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
