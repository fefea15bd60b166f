//! The kubelet's configuration: the cluster's, with the node's own settings and then its pool's laid over it.

use std::collections::BTreeSet;

use nodeagent_proto::{
    Code, Context, Disruption, Problem, REBOOTING_KUBELET_SETTINGS, Result, Unit, quantity::thousandths,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Draft;
use crate::{
    files,
    kubelet::{
        self, Merge,
        leaves::{self, Key, Leaves, same, show},
    },
    launch::Launch,
};

/// A kubelet that starts admits its pods again, and may refuse or restart them under other values of these.
const NEED_A_DRAIN: [&str; 14] = [
    "allowedUnsafeSysctls",
    "cpuManagerPolicy",
    "cpuManagerPolicyOptions",
    "enforceNodeAllocatable",
    "featureGates",
    "localStorageCapacityIsolation",
    "memoryManagerPolicy",
    "memorySwap",
    "podLogsDir",
    "podsPerCore",
    "reservedMemory",
    "reservedSystemCPUs",
    "topologyManagerPolicy",
    "topologyManagerScope",
];
/// More of these leaves less for the pods that are there.
const TAKE_ROOM: [&str; 4] = ["kubeReserved", "systemReserved", "evictionHard", "evictionSoft"];
/// Flags whose names are not their keys'.
const FLAGS: [(&str, &str); 6] = [
    ("reservedSystemCPUs", "reserved-cpus"),
    ("podPidsLimit", "pod-max-pids"),
    ("imageGCHighThresholdPercent", "image-gc-high-threshold"),
    ("imageGCLowThresholdPercent", "image-gc-low-threshold"),
    ("registryPullQPS", "registry-qps"),
    ("staticPodPath", "pod-manifest-path"),
];

fn needs(key: &Key, from: Option<&Value>, to: Option<&Value>) -> Disruption {
    let text = |value: Option<&Value>| value.map(|it| it.as_str().map_or(it.to_string(), Into::into));
    let amount = |text: &str| (text.ends_with('%'), thousandths(text.trim_end_matches('%')));
    let pods = |value: Option<&Value>| value.and_then(Value::as_u64).filter(|count| *count > 0).unwrap_or(110);
    let takes_less = match (text(from), text(to)) {
        (Some(from), Some(to)) => amount(&from).0 == amount(&to).0 && amount(&to) <= amount(&from),
        // Without it, an eviction threshold may be back at its default.
        (_, to) => to.is_none() && key[0] != "evictionHard",
    };
    match &*key[0] {
        name if REBOOTING_KUBELET_SETTINGS.contains(&name) => Disruption::Reboot,
        name if NEED_A_DRAIN.contains(&name) || (TAKE_ROOM.contains(&name) && !takes_less) => Disruption::Drain,
        "maxPods" if pods(to) < pods(from) => Disruption::Drain,
        _ => Disruption::Restart,
    }
}

/// The settings that differ between two configurations in a way that running pods may not outlive.
pub fn changes_that_need_a_drain(from: &Value, to: &Value) -> Vec<String> {
    let (from, to) = (leaves::of(from), leaves::of(to));
    let keys: BTreeSet<_> = from.keys().chain(to.keys()).filter(|key| !same(from.get(*key), to.get(*key))).collect();
    let is_harsh = |key: &&Key| needs(key, from.get(*key), to.get(*key)) >= Disruption::Drain;
    keys.into_iter().filter(is_harsh).map(|key| key.join(".")).collect()
}

/// A value that the running kubelet must report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Expected {
    key: Key,
    value: Value,
    /// The cluster's configuration may be for a later kubelet, which has settings that this one lacks.
    may_be_unknown: bool,
}

impl Expected {
    pub fn mismatch(&self, running: &Value) -> Option<String> {
        let found = self.key.iter().try_fold(running, |outer, name| outer.get(name)).filter(|it| !it.is_null());
        let is_zero = [json!(0), json!(false), json!(""), json!([])].contains(&self.value);
        let holds = match (found, &self.value) {
            (None, _) => is_zero || self.may_be_unknown,
            // The kubelet respells what is inside these.
            (Some(Value::Array(found)), Value::Array(items)) if items.iter().any(Value::is_object) => {
                found.len() == items.len()
            }
            (Some(Value::Number(found)), Value::Number(number)) => {
                found.as_f64() == number.as_f64() || (is_zero && self.may_be_unknown)
            }
            (Some(found), value) => {
                same(Some(found), Some(value)) || (self.key[0] == "logging" && found.is_number() != value.is_number())
            }
        };
        let (name, found, wanted) = (self.key.join("."), show(&self.key, found), show(&self.key, Some(&self.value)));
        (!holds).then(|| format!("the kubelet runs with {name}={found}, and not {wanted}"))
    }
}

/// What would win over the file.
fn overridden_by(launch: &Launch, drop_ins: &Leaves, key: &Key, value: &Value) -> Option<String> {
    let name =
        FLAGS.iter().find(|(own, _)| *own == key[0]).map_or(key[0].to_lowercase(), |(_, flag)| flag.replace('-', ""));
    let flag = launch.arguments.iter().find(|argument| {
        let (flag, rest) = argument.text.split_once('=').unwrap_or((&argument.text, ""));
        // Gates are merged one by one.
        flag.starts_with("--")
            && flag.replace('-', "") == name
            && (key[0] != "featureGates" || key.last().is_some_and(|gate| rest.contains(gate)))
    });
    let by_flag =
        flag.map(|found| format!("the flag {} in {}", found.text.split('=').next().unwrap_or_default(), found.source));
    by_flag.or(drop_ins
        .get(key)
        .filter(|theirs| !same(Some(theirs), Some(value)))
        .map(|_| "a file in its --config-dir".into()))
}

impl Draft<'_> {
    /// The value of each setting that follows the cluster or the pool, or that the pool lets go of. Null unsets it.
    fn targets(&mut self, mut merge: Merge, now: &Leaves, pool: &Leaves) -> Result<Leaves> {
        let (earlier, mut displaced) = (leaves::of(&self.applied.kubelet), leaves::of(&self.applied.displaced));
        displaced.extend(
            pool.keys()
                .filter(|key| !earlier.contains_key(*key))
                .filter_map(|key| Some((key.clone(), merge.own(key)?))),
        );
        merge.pin(earlier.keys().chain(pool.keys()).cloned());
        if self.wanted.cluster_kubelet_config {
            merge.drop_local();
            displaced.clear();
        }
        merge.choose(self.wanted.kubelet_config_conflicts);
        merge.settle();
        if !merge.conflicts().is_empty() {
            self.drift.blockers.push(merge.refusal());
        }
        self.drift.local.extend(merge.made_here().into_iter().map(|setting| format!("kubelet.{setting}")));
        self.keep_own(&self.host.paths.kubelet_base(), Some(merge.to_json()))?;
        let mut targets = merge.following();
        for (key, value) in earlier.iter().filter(|(key, _)| !pool.contains_key(*key)) {
            let back = displaced.remove(key).or_else(|| merge.of_cluster(key).cloned());
            // A value that someone has set since is theirs.
            let back = if same(now.get(key), Some(value)) { back } else { now.get(key).cloned() };
            if same(now.get(key), back.as_ref()) {
                self.differs(
                    format!("kubelet.{}", key.join(".")),
                    show(key, now.get(key)),
                    "the same, no longer kept",
                    Disruption::None,
                );
            }
            targets.insert(key.clone(), back.unwrap_or_default());
        }
        for (key, value) in
            pool.iter().filter(|(key, value)| same(now.get(*key), Some(value)) && !same(earlier.get(*key), Some(value)))
        {
            self.differs(
                format!("kubelet.{}", key.join(".")),
                show(key, Some(value)),
                "the same, kept from now on",
                Disruption::None,
            );
        }
        targets.extend(pool.clone());
        (self.applied.kubelet, self.applied.displaced) = (leaves::nest(pool), leaves::nest(&displaced));
        Ok(targets)
    }

    pub(super) async fn plan_kubelet(&mut self) -> Result<()> {
        let (host, paths, pool) = (self.host, &self.host.paths, leaves::of(&json!(self.wanted.settings.kubelet)));
        let (file, own) = (paths.kubelet_config(), kubelet::config_file(paths));
        if own != file {
            let detail = format!("the kubelet reads {}, which is not kubeadm's, and stays as it is", paths.show(&own));
            match pool.is_empty() {
                true => self.drift.warnings.push(format!("Not compared: {detail}")),
                false => {
                    self.block(detail, "take `kubelet` out for this pool, and set it through the node's installer")
                }
            }
            return Ok(());
        }
        if pool.is_empty() && !paths.kubeconfig().exists() {
            return Ok(());
        }
        let unjoined = || {
            Problem::blocked("this machine has not joined a cluster", "`nodeagent add` gives it its pool's settings")
        };
        let mut config = files::read_yaml(&file)?.filter(Value::is_object).ok_or_else(unjoined)?;
        let (now, cluster) =
            (leaves::of(&config), host.apiserver.kubelet_config().await.map_err(|it| it.code(Code::Blocked))?);
        let mut changes = self.targets(Merge::open(paths, Some(&cluster))?, &now, &pool)?;
        changes.retain(|key, value| !same(now.get(key), Some(&*value).filter(|it| !it.is_null())));
        if changes.is_empty() && pool.is_empty() {
            return Ok(());
        }
        let launch = host.launch(Unit::Kubelet).await?;
        let drop_ins = leaves::of(&launch.with_drop_ins(paths, json!({}))?);
        let arriving = changes.iter().filter(|(key, value)| !value.is_null() && !pool.contains_key(*key));
        for (key, value) in pool.iter().chain(arriving) {
            match (overridden_by(&launch, &drop_ins, key, value), pool.contains_key(key)) {
                (None, is_pools) => self.transition.kubelet.push(Expected {
                    key: key.clone(),
                    value: value.clone(),
                    may_be_unknown: !is_pools,
                }),
                (Some(by), true) => self
                    .block(format!("kubelet.{} is overridden by {by}", key.join(".")), "take it out of one of the two"),
                (Some(by), false) => {
                    self.drift.warnings.push(format!("kubelet.{} stays overridden by {by}", key.join(".")))
                }
            }
        }
        for (key, value) in &changes {
            let (from, to) = (now.get(key), Some(value).filter(|it| !it.is_null()));
            self.differs(format!("kubelet.{}", key.join(".")), show(key, from), show(key, to), needs(key, from, to));
        }
        if changes.is_empty() {
            return Ok(());
        }
        if changes.keys().any(|key| key[0] == "staticPodPath") {
            let dir =
                paths.join(config["staticPodPath"].as_str().filter(|dir| !dir.is_empty()).unwrap_or("dev/null/none"));
            if let Some(pod) =
                files::list(&dir).unwrap_or_default().iter().find(|file| !files::name_of(file).starts_with('.'))
            {
                let detail = format!("another kubelet.staticPodPath would stop the static pod {}", paths.show(pod));
                self.block(detail, "set it only for a pool whose nodes have no static pods");
            }
        }
        let had_thresholds = config["evictionHard"].is_object();
        leaves::lay_over(&mut config, &changes);
        if !had_thresholds
            && config["evictionHard"].as_object().is_some_and(|all| all.len() < 4)
            && config["mergeDefaultEvictionSettings"] != true
        {
            self.drift.warnings.push(
                "With evictionHard set, the kubelet drops its defaults for the signals that are not named".into(),
            );
        }
        self.restart(Unit::Kubelet);
        self.replace(&file, Some(serde_saphyr::to_string(&config).context("writing the kubelet's configuration")?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_turn_a_running_pod_away_needs_a_drain() {
        use Disruption::{Drain, Reboot, Restart};
        for (key, from, to, expected) in [
            ("maxPods", json!(null), json!(200), Restart),
            ("maxPods", json!(null), json!(100), Drain),
            ("maxPods", json!(200), json!(null), Drain),
            ("kubeReserved", json!("1Gi"), json!("900Mi"), Restart),
            ("kubeReserved", json!(null), json!("900Mi"), Drain),
            ("kubeReserved", json!("1Gi"), json!(null), Restart),
            ("evictionHard", json!("1Gi"), json!("5%"), Drain),
            ("containerLogMaxFiles", json!(5), json!(2), Restart),
            ("cgroupDriver", json!("cgroupfs"), json!("systemd"), Reboot),
        ] {
            let [from, to] = [&from, &to].map(|value| Some(value).filter(|it| !it.is_null()));
            assert_eq!(needs(&vec![key.into()], from, to), expected, "{key} from {from:?} to {to:?}");
        }
    }
}
