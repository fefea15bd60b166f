//! A kubelet configuration as single settings, which can be compared, merged and shown one by one.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use serde_json::{Value, json};

/// The keys that lead to a setting. A list is one setting.
pub type Key = Vec<String>;
pub type Leaves = BTreeMap<Key, Value>;

/// Settings whose text may leave the node. Of any other, only a number, a duration or a yes or no is shown.
const SHOWN: [&str; 24] = [
    "allowedUnsafeSysctls",
    "authorization",
    "cgroupDriver",
    "clusterDNS",
    "clusterDomain",
    "containerLogMaxSize",
    "cpuManagerPolicy",
    "cpuManagerPolicyOptions",
    "enforceNodeAllocatable",
    "evictionHard",
    "evictionMinimumReclaim",
    "evictionSoft",
    "hairpinMode",
    "kubeReserved",
    "memoryManagerPolicy",
    "memorySwap",
    "reservedSystemCPUs",
    "resolvConf",
    "staticPodPath",
    "systemReserved",
    "tlsCipherSuites",
    "tlsMinVersion",
    "topologyManagerPolicy",
    "topologyManagerScope",
];

/// Empty, these turn off what the kubelet or kubeadm would do by default.
const MAY_BE_EMPTY: [&str; 3] = ["evictionHard", "resolvConf", "staticPodPath"];

/// Without the placeholders that kubeadm writes for what nobody set.
pub fn of(config: &Value) -> Leaves {
    fn collect(key: &mut Key, value: &Value, into: &mut Leaves) {
        let Some(settings) = value.as_object().filter(|settings| !settings.is_empty()) else {
            let is_empty = *value == "" || value.is_object();
            let may_be_empty = matches!(&key[..], [name] if MAY_BE_EMPTY.contains(&&**name));
            let is_unset = value.is_null() || *value == "0s" || (is_empty && !may_be_empty);
            return into.extend((!is_unset && !key.is_empty()).then(|| (key.clone(), value.clone())));
        };
        for (name, inner) in settings {
            key.push(name.clone());
            collect(key, inner, into);
            key.pop();
        }
    }
    let mut leaves = Leaves::new();
    collect(&mut Key::new(), config, &mut leaves);
    leaves.retain(|key, _| !["apiVersion", "kind"].contains(&&*key[0]));
    leaves
}

/// The nested form. A null stays, so the result can be a merge patch.
pub fn nest(leaves: &Leaves) -> Value {
    let mut config = json!({});
    for (key, value) in leaves {
        let place = key.iter().fold(&mut config, |outer, name| {
            if !outer.is_object() {
                *outer = json!({});
            }
            &mut outer[name]
        });
        *place = value.clone();
    }
    config
}

fn duration(value: &Value) -> Option<SignedDuration> {
    value.as_str()?.parse().ok()
}

/// Whether two values mean the same. kubeadm respells durations, and on Windows gives paths a drive.
pub fn same(one: Option<&Value>, other: Option<&Value>) -> bool {
    let (Some(one), Some(other)) = (one, other) else { return one == other };
    let path = |value: &Value| Some(value.as_str()?.replace('\\', "/").trim_start_matches("C:").to_owned());
    one == other
        || duration(one).is_some_and(|one| Some(one) == duration(other))
        || path(one).is_some_and(|one| Some(one) == path(other))
}

/// A value as it may leave the node.
pub fn show(key: &Key, value: Option<&Value>) -> String {
    let Some(value) = value else { return "unset".into() };
    let is_plain = value.is_number() || value.is_boolean() || duration(value).is_some();
    if SHOWN.contains(&&*key[0]) || (is_plain && key[0] != "staticPodURLHeader") {
        value.to_string()
    } else {
        "(not shown)".into()
    }
}

/// Sets each of these, or unsets it for a null.
pub fn lay_over(config: &mut Value, changes: &Leaves) {
    json_patch::merge(config, &nest(changes));
    // An empty map is not the same as none: it turns off the default evictions.
    let is_emptied = |name: &String, value: &Value| {
        *value == json!({}) && changes.keys().any(|key| key[0] == *name) && !changes.contains_key(&vec![name.clone()])
    };
    config.as_object_mut().into_iter().for_each(|all| all.retain(|name, value| !is_emptied(name, value)));
}

/// The file `now`, with each setting that changed from `before` to `after`, and not since, as it was before.
pub fn revert_config(before: &str, after: &str, now: &str) -> String {
    let [Ok(before), Ok(after), Ok(mut config)] = [before, after, now].map(serde_saphyr::from_str::<Value>) else {
        return now.to_owned();
    };
    let (before, after, current) = (of(&before), of(&after), of(&config));
    let is_ours = |key: &&Key| !same(before.get(*key), after.get(*key)) && same(after.get(*key), current.get(*key));
    let ours = before.keys().chain(after.keys()).filter(is_ours);
    let patch: Leaves = ours.map(|key| (key.clone(), before.get(key).cloned().unwrap_or_default())).collect();
    if patch.is_empty() {
        return now.to_owned();
    }
    lay_over(&mut config, &patch);
    serde_saphyr::to_string(&config).unwrap_or_else(|_| config.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_upgrade_changed_goes_back_and_later_edits_stay() {
        let before = "kind: K\nmaxPods: 110\npodPidsLimit: 1\nreservedSystemCPUs: \"0\"\n";
        let after = "kind: K\nmaxPods: 150\npodPidsLimit: 2\nreservedSystemCPUs: \"0\"\nevictionHard: {a: 1%}\n";
        let now = format!("{}mine: \"on\"\n", after.replace("Limit: 2", "Limit: 3"));
        let reverted: Value = serde_saphyr::from_str(&revert_config(before, after, &now)).unwrap();
        assert_eq!(
            reverted,
            json!({"kind": "K", "maxPods": 110, "podPidsLimit": 3, "reservedSystemCPUs": "0", "mine": "on"})
        );
        assert_eq!(revert_config(before, before, "# mine\nmaxPods: 1\n"), "# mine\nmaxPods: 1\n");
    }
}
