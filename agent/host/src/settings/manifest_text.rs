//! Editing the lists of a static pod's manifest line by line. Its comments stay, and so does kubeadm's layout, by which
//! a later upgrade tells hand edits.

use serde_json::{Value, json};

use crate::pattern;

pub const VOLUMES: &str = "volumes";

fn pointer(list: &str) -> String {
    if list == VOLUMES { "/spec".into() } else { "/spec/containers/0".into() }
}

fn indent_of(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}

fn as_lines(items: &[Value], indent: usize) -> Option<String> {
    let as_text = |item: &Value| match item.as_str() {
        // A serialiser would quote or fold what kubeadm leaves plain.
        Some(text) if serde_saphyr::from_str::<Value>(&format!("- {text}")).is_ok_and(|read| read == json!([text])) => {
            Some(format!("- {text}"))
        }
        Some(_) => Some(format!("- {item}")),
        None => serde_saphyr::to_string(&[item]).ok(),
    };
    let texts = items.iter().map(as_text).collect::<Option<Vec<_>>>()?;
    Some(texts.iter().flat_map(|text| text.lines()).map(|line| format!("{:indent$}{line}\n", "")).collect())
}

pub struct Manifest {
    pub text: String,
    pod: Value,
}

impl Manifest {
    pub fn parse(text: String) -> Option<Self> {
        Some(Self { pod: serde_saphyr::from_str(&text).ok()?, text })
    }

    /// `volumes`, or a list of the first container's.
    pub fn items(&self, list: &str) -> Vec<Value> {
        self.pod.pointer(&pointer(list)).and_then(|outer| outer[list].as_array()).cloned().unwrap_or_default()
    }

    fn edited(&self, list: &str, goes: &[bool], new: &[Value]) -> Option<String> {
        let Some(key) = pattern(&format!(r"(?m)^( *(?:- )?){list}:\s*?\n")).captures(&self.text) else {
            let beside = pattern(if list == VOLUMES { r"(?m)^( +)containers:" } else { r"(?m)^( +)image:" })
                .captures(&self.text)?;
            let (before, after) = self.text.split_at(beside.get(0)?.start());
            return Some(format!("{before}{}{list}:\n{}{after}", &beside[1], as_lines(new, beside[1].len())?));
        };
        let (depth, (head, rest)) = (key[1].len(), self.text.split_at(key.get(0)?.end()));
        let is_remark = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
        let is_item = |line: &str| line.trim_start().starts_with("- ");
        let is_within =
            |line: &&str| is_remark(line) || indent_of(line) > depth || (indent_of(line) == depth && is_item(line));
        let lines: Vec<_> = rest.split_inclusive('\n').take_while(is_within).collect();
        let indent = lines.iter().find(|line| is_item(line)).map_or(depth, |line| indent_of(line));
        let (mut kept, mut items) = (String::new(), 0_usize);
        for line in &lines {
            items += usize::from(is_item(line) && indent_of(line) == indent);
            kept.extend((is_remark(line) || goes.get(items.wrapping_sub(1)) != Some(&true)).then_some(*line));
        }
        let is_emptied = new.is_empty() && goes.iter().all(|goes| *goes);
        let head = if is_emptied { &head[..key.get(0)?.start()] } else { head };
        Some(format!("{head}{kept}{}{}", as_lines(new, indent)?, &rest[lines.concat().len()..]))
    }

    /// Takes out the items that `go`, and adds `new`. `None` if the text is laid out in a way that this would get wrong.
    pub fn edit(&mut self, list: &str, go: impl Fn(&Value) -> bool, new: &[Value]) -> Option<()> {
        let goes: Vec<_> = self.items(list).iter().map(&go).collect();
        let items: Vec<_> = self.items(list).into_iter().filter(|item| !go(item)).chain(new.iter().cloned()).collect();
        let mut expected = self.pod.clone();
        json_patch::merge(
            expected.pointer_mut(&pointer(list))?,
            &json!({list: Some(items).filter(|all| !all.is_empty())}),
        );
        *self = Self::parse(self.edited(list, &goes, new)?).filter(|edited| edited.pod == expected)?;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "spec:\n  containers:\n  - command:\n    - kube-apiserver\n    # why\n    - --v=1\n    - --b=2\n    image: a\n  volumes:\n  - hostPath:\n      path: /a\n    name: a\nstatus: {}\n";

    #[test]
    fn all_else_stays_as_it_is_written_and_each_edit_can_be_taken_back() {
        let mut manifest = Manifest::parse(POD.into()).unwrap();
        let flags = [json!("--v=3"), json!("--prefix=oidc: #1")];
        manifest.edit("command", |flag| flag == "--v=1", &flags).unwrap();
        let with_flags =
            POD.replace("    - --v=1\n", "").replace("--b=2\n", "--b=2\n    - --v=3\n    - \"--prefix=oidc: #1\"\n");
        assert_eq!(manifest.text, with_flags);
        for (list, item) in
            [("env", json!({"name": "n", "value": "1"})), (VOLUMES, json!({"hostPath": {"path": "/n"}, "name": "n"}))]
        {
            manifest.edit(list, |_| false, &[item]).unwrap();
            manifest.edit(list, |item| item["name"] == "n", &[]).unwrap();
            assert_eq!(manifest.text, with_flags);
        }
    }

    #[test]
    fn a_layout_that_it_would_get_wrong_is_left_alone() {
        let mut manifest = Manifest::parse("spec:\n  containers:\n  - command: [a]\n    image: a\n".into()).unwrap();
        assert_eq!(manifest.edit("command", |_| false, &[json!("--v=3")]), None);
    }
}
