//! What `-o json` prints at the end. The nodes' parts are kept as text, which takes a fifth of the memory.

use std::collections::{BTreeMap, HashMap};

use serde::{Serialize, Serializer, ser::Error};
use serde_json::{Value, json};

struct Text(Box<str>);

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<Value>(&self.0).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl Text {
    fn of(value: impl Serialize) -> Self {
        Self(json!(value).to_string().into())
    }
}

#[derive(Default, Serialize)]
pub struct Document {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<BTreeMap<String, Text>>,
    #[serde(skip)]
    places: HashMap<String, usize>,
    #[serde(flatten)]
    fields: BTreeMap<String, Text>,
}

impl Document {
    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.fields.insert(key.into(), Text::of(value));
    }

    pub fn set_for(&mut self, node: &str, key: &str, value: impl Serialize) {
        let at = *self.places.entry(node.into()).or_insert_with(|| {
            self.nodes.push([("node".into(), Text::of(node))].into());
            self.nodes.len() - 1
        });
        self.nodes[at].insert(key.into(), Text::of(value));
    }
}
