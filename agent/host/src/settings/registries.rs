//! Mirrors and CAs, as containerd's `hosts.toml` files. It reads them at each pull.

use std::{collections::BTreeSet, path::Path};

use nodeagent_proto::{Disruption, Registry, Result, Unit};
use toml_edit::{DocumentMut, Value};

use super::{Draft, MARK, text_of};
use crate::{
    files, kubelet,
    runtime::{containerd, registries},
};

pub(super) const CA: &str = "nodeagent-ca.pem";

/// Whether a registry's directory is of our making.
pub(crate) fn is_ours(dir: &Path) -> bool {
    text_of(&dir.join("hosts.toml")).ok().flatten().is_some_and(|text| text.starts_with(MARK))
}

fn hosts_file(registry: &Registry) -> Result<String> {
    let mut hosts = DocumentMut::new();
    let trust = |hosts: &mut DocumentMut, tables: &[&str]| {
        registry.ca.iter().try_for_each(|_| containerd::set(hosts, tables, "ca", CA))
    };
    trust(&mut hosts, &[])?;
    for url in registry.mirrors.iter().map(|url| url.trim_end_matches('/')) {
        containerd::set(&mut hosts, &["host", url], "capabilities", Value::from_iter(["pull", "resolve"]))?;
        trust(&mut hosts, &["host", url])?;
        // containerd would add /v2 to a path that has it already.
        if url.contains("/v2/") {
            containerd::set(&mut hosts, &["host", url], "override_path", true)?;
        }
    }
    // containerd 1 ignores a file that has no such table.
    hosts.entry("host").or_insert(toml_edit::table());
    Ok(hosts.to_string())
}

fn describe(hosts: &str, ca: Option<&String>) -> String {
    let hosts: DocumentMut = hosts.parse().unwrap_or_default();
    let mirrors = hosts
        .get("host")
        .and_then(|all| all.as_table())
        .into_iter()
        .flatten()
        .map(|(url, _)| nodeagent_proto::redact(url));
    let name = |pem: &String| {
        nodeagent_pki::CertificateFacts::of_pem(pem.as_bytes()).map(|ca| format!("{} {}", ca.common_name, ca.serial))
    };
    let parts: Vec<_> = mirrors.chain(ca.map(|pem| format!("the CA {}", name(pem).unwrap_or_default()))).collect();
    if parts.is_empty() { "unset".into() } else { parts.join(", ") }
}

impl Draft<'_> {
    fn plan_registry(&mut self, name: &str, dir: &Path) -> Result<()> {
        let (wanted, shown) = (self.wanted.settings.registries.get(name), self.host.paths.show(dir));
        // With a hosts.toml, containerd would no longer read the other files there.
        if !is_ours(dir) && files::list(dir)?.iter().any(|file| !file.ends_with(CA)) {
            let detail = format!("{shown} was not written by nodeagent, and stays as it is");
            self.block(detail, format!("take {name} out of `registries`, or move that directory away"));
            return Ok(());
        }
        let ca = wanted.and_then(|registry| registry.ca.clone());
        if let Some(Err(problem)) = ca.as_ref().map(|pem| nodeagent_pki::CertificateFacts::of_pem(pem.as_bytes())) {
            self.block(format!("the ca of {name} cannot be read: {problem}"), "give the CA's certificate in PEM");
        }
        let (before, after) =
            (self.own_text(&dir.join("hosts.toml"))?, wanted.map(hosts_file).transpose()?.unwrap_or_default());
        let earlier_ca = text_of(&dir.join(CA))?;
        if (&before, &earlier_ca) != (&after, &ca) {
            let (from, to) = (describe(&before, earlier_ca.as_ref()), describe(&after, ca.as_ref()));
            self.differs(format!("registries.{name}"), from, to, Disruption::None);
        }
        // No pull must find a file that names a CA which is not there.
        if ca.is_some() {
            self.replace(&dir.join(CA), ca.clone())?;
        }
        self.replace_own(&dir.join("hosts.toml"), &after)?;
        if ca.is_none() { self.replace(&dir.join(CA), None) } else { Ok(()) }
    }

    /// containerd 1 reads those files only if its configuration names their directory.
    async fn plan_config_path(&mut self, is_needed: bool) -> Result<()> {
        let (host, file) = (self.host, self.host.paths.containerd_config());
        let after = match (is_needed, self.applied.config_path) {
            (true, _) => {
                let runtime = host.runtime.status(&kubelet::cri_socket(&host.paths)).await?;
                if runtime.name != "containerd"
                    || host.launch(Unit::Containerd).await?.containerd_config(&host.paths) != file
                {
                    let detail = format!("the runtime is not a containerd that reads {}", host.paths.show(&file));
                    self.block(detail, "take `registries` out for this pool");
                    return Ok(());
                }
                let is_first_major = runtime.version.trim_start_matches('v').starts_with("1.");
                match registries::reading_files(&host.paths, is_first_major) {
                    Err(problem) => {
                        self.drift.blockers.push(problem);
                        return Ok(());
                    }
                    Ok(None) => return Ok(()),
                    Ok(Some((text, was_empty))) => {
                        self.applied.config_path = Some(was_empty);
                        text
                    }
                }
            }
            (false, None) => return Ok(()),
            (false, Some(was_empty)) => {
                // Others may have come to rely on it.
                let is_relied_on = files::list(&registries::dir(&host.paths)?)?.iter().any(|dir| !is_ours(dir));
                self.applied.config_path = None;
                let Some(text) = registries::not_reading_files(&host.paths, was_empty)?.filter(|_| !is_relied_on)
                else {
                    return Ok(());
                };
                text
            }
        };
        let (from, to) = if is_needed { ("unset", registries::USUAL_DIR) } else { (registries::USUAL_DIR, "unset") };
        self.differs(format!("config_path in {}", host.paths.show(&file)), from, to, Disruption::Restart);
        self.restart(Unit::Containerd);
        self.replace(&file, Some(after))
    }

    pub(super) async fn plan_registries(&mut self) -> Result<()> {
        let wanted = &self.wanted.settings.registries;
        let top = match registries::dir(&self.host.paths) {
            Err(_) if wanted.is_empty() => return Ok(()),
            found => found?,
        };
        let ours = files::list(&top)?.into_iter().filter(|dir| is_ours(dir)).map(|dir| files::name_of(&dir));
        for name in ours.chain(wanted.keys().cloned()).collect::<BTreeSet<_>>() {
            self.plan_registry(&name, &top.join(&name))?;
        }
        self.plan_config_path(!wanted.is_empty()).await
    }
}
