//! A control plane's part of `kube-system/kubeadm-config`: each component's extra flags, volumes and variables, and the
//! names of the apiserver's certificate.

use std::collections::{BTreeMap, BTreeSet};

use nodeagent_proto::{Code, Disruption, Problem, Result, redact, redact_flags};
use serde_json::{Value, json};

use super::{
    Draft,
    applied::{Applied, Component},
    manifest_text::{Manifest, VOLUMES},
    text_of,
};
use crate::{
    Paths, certificates,
    control_plane::{self, StaticPod, is_patched, lines_gained, lines_lost},
    files, pattern, static_pods,
};

const SECTIONS: [(&str, &str); 4] = [
    ("etcd", "/etcd/local"),
    ("kube-apiserver", "/apiServer"),
    ("kube-controller-manager", "/controllerManager"),
    ("kube-scheduler", "/scheduler"),
];

type Flags = BTreeMap<String, Vec<String>>;

fn name_of(flag: &str) -> &str {
    flag.split('=').next().unwrap_or(flag)
}

fn by_name<'a>(flags: impl IntoIterator<Item = &'a str>) -> Flags {
    let mut all = Flags::new();
    for flag in flags.into_iter().filter(|word| word.starts_with("--")) {
        all.entry(name_of(flag).into()).or_default().push(flag.into());
    }
    all
}

fn show(flags: &[String]) -> String {
    let value = |flag: &String| redact(&redact_flags(flag.split([' ', '"', '\\']).next().unwrap_or_default()));
    let values: Vec<_> =
        flags.iter().map(|flag| value(flag).split_once('=').map_or("true".into(), |it| it.1.to_owned())).collect();
    if values.is_empty() { "unset".into() } else { values.join(" ") }
}

/// The entries that kubeadm would add to each of the manifest's lists.
fn entries(section: &Value) -> [(&'static str, Vec<Value>); 3] {
    let all = |key: &str| section[key].as_array().cloned().unwrap_or_default().into_iter();
    let volume = |it: Value| json!({"hostPath": {"path": it["hostPath"], "type": it["pathType"].as_str().unwrap_or_default()}, "name": it["name"]});
    let mount = |it: Value| match it["readOnly"] == true {
        true => json!({"mountPath": it["mountPath"], "name": it["name"], "readOnly": true}),
        false => json!({"mountPath": it["mountPath"], "name": it["name"]}),
    };
    [
        (VOLUMES, all("extraVolumes").map(volume).collect()),
        ("volumeMounts", all("extraVolumes").map(mount).collect()),
        ("env", all("extraEnvs").collect()),
    ]
}

fn unusual_layout(component: &str) -> Problem {
    Problem::blocked(
        format!("{component}.yaml is not laid out as kubeadm writes it"),
        "the next `nodeagent upgrade` writes it afresh",
    )
}

/// The names that the apiserver's certificate has, and those that the configuration lists.
fn names(paths: &Paths, config: &Value) -> Result<Option<(BTreeSet<String>, BTreeSet<String>)>> {
    let plainly = |name: &str| name.parse::<std::net::IpAddr>().map_or(name.to_lowercase(), |ip| ip.to_string());
    let listed = config["apiServer"]["certSANs"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let certificate = certificates::read(paths, &paths.pki().join("apiserver.crt"))?;
    Ok(certificate.map(|found| (found.addresses.iter().map(|it| plainly(it)).collect(), listed.map(plainly).collect())))
}

/// Notes what the static pods have of kubeadm-config while that still lists it. Later it would look like a hand edit.
pub fn learn_origins(paths: &Paths, config: &Value) -> Result<()> {
    let mut applied = Applied::read(paths)?;
    for (component, section) in SECTIONS {
        let Some(manifest) = text_of(&control_plane::manifest(paths, component))?.and_then(Manifest::parse) else {
            continue;
        };
        let (section, ours) =
            (config.pointer(section).unwrap_or(&Value::Null), applied.components.entry(component.into()).or_default());
        let now = by_name(manifest.items("command").iter().filter_map(Value::as_str));
        ours.flags.extend(static_pods::extra_flags(section).iter().map(|flag| name_of(flag).into()));
        ours.flags.retain(|name| now.contains_key(name));
        for (list, wanted) in entries(section) {
            let (now, known) = (manifest.items(list), ours.entries.entry(list.into()).or_default());
            known.extend(wanted.iter().filter_map(|it| it["name"].as_str().map(str::to_owned)));
            known.retain(|name| now.iter().any(|it| it["name"] == **name));
        }
    }
    if let Some((has, listed)) = names(paths, config)? {
        applied.names = &(&applied.names | &listed) & &has;
    }
    files::write(&paths.applied_settings(), applied.to_json(), 0o600)
}

impl Draft<'_> {
    /// `diff` is kubeadm's, between the manifests and what it would write.
    fn plan_flags(
        &mut self,
        component: &str,
        section: &Value,
        diff: Option<&str>,
        manifest: &mut Manifest,
        ours: &mut Component,
    ) -> Result<()> {
        let (paths, command) = (&self.host.paths, manifest.items("command"));
        let now = by_name(command.iter().filter_map(Value::as_str));
        let extra = by_name(static_pods::extra_flags(section).iter().map(String::as_str));
        let of_component = |lines: Vec<String>| {
            by_name(lines.iter().filter_map(|line| line.strip_prefix(component)?.strip_prefix(".yaml: ")))
        };
        let (lost, gained) = (
            of_component(diff.map(lines_lost).unwrap_or_default()),
            of_component(diff.map(lines_gained).unwrap_or_default()),
        );
        let names: BTreeSet<_> = extra.keys().chain(&ours.flags).chain(lost.keys()).cloned().collect();
        ours.flags.extend(extra.keys().cloned());
        for name in names {
            let has = now.get(&name).cloned().unwrap_or_default();
            let wanted = match extra.get(&name) {
                _ if has.iter().any(|flag| is_patched(paths, &format!("{component}.yaml: {flag}"))) => continue,
                Some(wanted) => wanted.clone(),
                // Only kubeadm knows its own value, and --authorization-mode with none allows everything.
                None if diff.is_none() => continue,
                None if ours.flags.remove(&name) || self.wanted.discard_manifest_edits => {
                    match lost.contains_key(&name) {
                        true => gained.get(&name).cloned().unwrap_or_default(),
                        false => continue,
                    }
                }
                None => {
                    self.drift
                        .local
                        .push(format!("{component} {name}={} (--discard-manifest-edits drops it)", show(&has)));
                    continue;
                }
            };
            if wanted == has {
                continue;
            }
            if component == "etcd" && pattern("^--(name|data-dir|wal-dir|initial-.*)$").is_match(&name) {
                self.block(
                    format!("etcd's {name} differs from kubeadm-config, and a member cannot change that in place"),
                    "make them agree",
                );
            }
            if name == "--encryption-provider-config" {
                self.drift.warnings.push(
                    "What an apiserver writes with a key can be read only by apiservers that have that key".into(),
                );
            }
            self.differs(format!("{component} {name}"), show(&has), show(&wanted), Disruption::Restart);
            let new: Vec<_> = wanted.into_iter().map(Value::String).collect();
            manifest
                .edit("command", |flag| flag.as_str().map(name_of) == Some(&name), &new)
                .ok_or_else(|| unusual_layout(component))?;
        }
        Ok(())
    }

    fn plan_entries(
        &mut self,
        component: &str,
        section: &Value,
        manifest: &mut Manifest,
        ours: &mut Component,
    ) -> Result<()> {
        for (list, wanted) in entries(section) {
            let (now, added) = (manifest.items(list), ours.entries.entry(list.into()).or_default());
            let names: BTreeSet<_> =
                wanted.iter().filter_map(|it| it["name"].as_str().map(str::to_owned)).chain(added.clone()).collect();
            for name in names {
                let [has, wants] =
                    [&now, &wanted].map(|all| all.iter().filter(|it| it["name"] == *name).cloned().collect::<Vec<_>>());
                if wants.is_empty() {
                    added.remove(&name);
                } else {
                    added.insert(name.clone());
                }
                if has != wants {
                    let (from, to) = (
                        if has.is_empty() { "unset" } else { "as it is" },
                        if wants.is_empty() { "unset" } else { "as in kubeadm-config" },
                    );
                    self.differs(format!("{component} {list}.{name}"), from, to, Disruption::Restart);
                    manifest.edit(list, |it| it["name"] == *name, &wants).ok_or_else(|| unusual_layout(component))?;
                }
            }
        }
        Ok(())
    }

    /// A name that is in the certificate for any other reason stays.
    fn plan_names(&mut self, config: &Value) -> Result<()> {
        let paths = &self.host.paths;
        let Some((has, listed)) = names(paths, config)? else { return Ok(()) };
        let (new, gone) = (&listed - &has, &(&self.applied.names - &listed) & &has);
        self.applied.names = listed;
        for name in &new | &gone {
            let (from, to) = if new.contains(&name) { ("not named", "named") } else { ("named", "not named") };
            // The apiserver watches its certificate.
            self.differs(format!("kube-apiserver certSANs.{name}"), from, to, Disruption::None);
        }
        if !new.is_empty() || !gone.is_empty() {
            self.drift.blockers.extend(certificates::check_authorities(paths).err());
            self.transition.names = (&(&has - &gone) | &new).into_iter().collect();
        }
        Ok(())
    }

    pub(super) async fn plan_control_plane(&mut self) -> Result<()> {
        let (host, paths) = (self.host, &self.host.paths);
        let Some(apiserver) = StaticPod::read(paths, "kube-apiserver")?.filter(|_| self.wanted.control_plane) else {
            return Ok(());
        };
        let config = host.apiserver.cluster_config().await.map_err(|problem| problem.code(Code::Blocked))?;
        if !config.is_object() {
            self.drift.warnings.push("Not compared: the cluster has no kube-system/kubeadm-config".into());
            return Ok(());
        }
        // Another minor of kubeadm has other flags of its own.
        let diff = match (apiserver.version(), host.kubeadm.version().await) {
            (Some(running), Ok(kubeadm)) if running.series() == kubeadm.series() => {
                host.kubeadm.manifest_diff(running).await
            }
            _ => Err(Problem::failed("kubeadm is not of the apiserver's minor")),
        };
        self.drift.warnings.extend(
            diff.as_ref()
                .err()
                .map(|problem| format!("Flags that kubeadm-config does not have are left as they are: {problem}")),
        );
        for (component, section) in SECTIONS {
            let file = control_plane::manifest(paths, component);
            let Some(text) = text_of(&file)? else { continue };
            let mut manifest = Manifest::parse(text.clone()).ok_or_else(|| unusual_layout(component))?;
            let section = config.pointer(section).unwrap_or(&Value::Null);
            let mut ours = self.applied.components.remove(component).unwrap_or_default();
            self.plan_flags(component, section, diff.as_deref().ok(), &mut manifest, &mut ours)?;
            self.plan_entries(component, section, &mut manifest, &mut ours)?;
            self.applied.components.insert(component.into(), ours);
            if manifest.text != text {
                for needed in static_pods::needs(&StaticPod::parse(manifest.text.as_bytes())?, true) {
                    if !paths.join(&needed).exists() {
                        self.block(
                            format!("{component} would need {}, which is missing", needed.display()),
                            "put it on this node first",
                        );
                    }
                }
                self.transition.components.push(component.into());
                self.replace(&file, Some(manifest.text))?;
            }
        }
        self.plan_names(&config)
    }
}
