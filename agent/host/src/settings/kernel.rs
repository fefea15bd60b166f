//! Sysctls and modules: now, and in one file of ours each for the next boot.

use std::collections::{BTreeMap, BTreeSet};

use nodeagent_proto::{Context, Disruption, Problem, Result, Unit};

use super::{Draft, transition::SysctlChange};
use crate::{Paths, boot, files, os};

const SYSCTLS: &str = "/etc/sysctl.d/zz-nodeagent-settings.conf";
const MODULES: &str = "/etc/modules-load.d/nodeagent.conf";
/// Once they have that value, the kernel takes no other.
const ONE_WAY: [(&str, &str); 4] = [
    ("kernel.kexec_load_disabled", "1"),
    ("kernel.modules_disabled", "1"),
    ("kernel.unprivileged_bpf_disabled", "1"),
    ("kernel.yama.ptrace_scope", "3"),
];
/// These exist only while their module is loaded.
const OF_MODULES: [(&str, &str); 3] =
    [("net.netfilter.nf_conntrack", "nf_conntrack"), ("net.bridge.", "br_netfilter"), ("net.ipv4.vs.", "ip_vs")];

const OF_KUBE_PROXY: [&str; 3] = ["max", "tcp_timeout_established", "tcp_timeout_close_wait"];

pub fn same(one: &str, other: &str) -> bool {
    one.split_whitespace().eq(other.split_whitespace())
}

/// One that is built in counts, though it may have no directory.
pub fn is_loaded(paths: &Paths, module: &str) -> bool {
    let (name, release) = (module.replace('-', "_"), boot::sysctl(paths, "kernel.osrelease").unwrap_or_default());
    let built_in = files::read_text(&paths.join(format!("lib/modules/{release}/modules.builtin"))).ok().flatten();
    paths.join("sys/module").join(&name).exists()
        || built_in.is_some_and(|all| all.replace('-', "_").contains(&format!("/{name}.ko")))
}

pub fn set(paths: &Paths, key: &str, value: &str) -> Result<()> {
    if boot::sysctl(paths, key).is_some_and(|now| same(&now, value)) {
        return Ok(());
    }
    let file = std::fs::OpenOptions::new().write(true).truncate(true).open(boot::live_file(paths, key));
    file.and_then(|mut file| std::io::Write::write_all(&mut file, format!("{value}\n").as_bytes()))
        .context(format!("the kernel refuses {key} = {value}"))?;
    match boot::sysctl(paths, key) {
        Some(now) if !same(&now, value) => Err(Problem::blocked(
            format!("the kernel reads {key} = {value} back as {now}"),
            "give it as the kernel does",
        )),
        _ => Ok(()),
    }
}

impl Draft<'_> {
    async fn plan_modules(&mut self) -> Result<()> {
        let (paths, file) = (&self.host.paths, self.host.paths.join(MODULES));
        let (listed, wanted) =
            (self.own_text(&file)?, self.wanted.settings.modules.iter().map(String::as_str).collect::<BTreeSet<_>>());
        let listed: BTreeSet<_> = listed.lines().collect();
        for module in &wanted {
            let is_loaded = is_loaded(paths, module);
            if !is_loaded {
                if let Err(problem) = self.host.services.check_module(module).await {
                    self.block(format!("modules.{module} is unknown to this kernel: {problem}"), "correct its name");
                }
                self.transition.modules.push((*module).into());
            }
            if !is_loaded || !listed.contains(module) {
                let from = if is_loaded { "loaded" } else { "not loaded" };
                self.differs(format!("modules.{module}"), from, "loaded now and at boot", Disruption::None);
            }
        }
        // Nothing tells whether a module is at work: br_netfilter and most drivers count no users.
        for module in listed.difference(&wanted) {
            self.differs(
                format!("modules.{module}"),
                "loaded at boot",
                "loaded only until the next boot",
                Disruption::None,
            );
        }
        self.replace_own(&file, &wanted.iter().map(|module| format!("{module}\n")).collect::<String>())
    }

    fn check_sysctl(&mut self, key: &str, value: &str) {
        let (paths, modules) = (&self.host.paths, &self.wanted.settings.modules);
        let module = OF_MODULES.iter().find(|(prefix, _)| key.starts_with(prefix)).map(|(_, module)| *module);
        let is_listed = |module: &str| modules.iter().any(|it| it.replace('-', "_") == module);
        let found = boot::live_file(paths, key).metadata().ok().filter(|found| found.is_file());
        let later = boot::sysctl_among(paths, key, |file| files::name_of(file) > files::name_of(SYSCTLS.as_ref()));
        let lacking = module.filter(|it| {
            !is_listed(it) && (boot::module_is_lost_at_boot(paths, it) || (found.is_none() && !is_loaded(paths, it)))
        });
        match (lacking, found, later) {
            (Some(module), ..) => self.block(
                format!("sysctls.{key} needs {module}, which is not loaded at boot"),
                format!("add {module} to `modules`"),
            ),
            (_, None, _) if self.transition.modules.is_empty() => self.block(
                format!("sysctls.{key} is unknown to this kernel"),
                "correct its name, or add its module to `modules`",
            ),
            (_, Some(found), _) if os::mode_of(&found) & 0o600 != 0o600 => {
                self.block(format!("sysctls.{key} cannot be both set and read back"), "take it out")
            }
            (_, _, Some((theirs, file))) if !same(&theirs, value) => self.block(
                format!("sysctls.{key} is overridden at boot by {}", file.display()),
                "take it out of one of the two",
            ),
            (_, None, _) => {
                self.drift.warnings.push(format!("sysctls.{key} cannot be checked before the modules are loaded"))
            }
            _ => {}
        }
        if OF_KUBE_PROXY.contains(&key.trim_start_matches("net.netfilter.nf_conntrack_")) {
            self.drift
                .warnings
                .push(format!("kube-proxy sets {key} as it starts, unless its `conntrack` settings are 0"));
        }
    }

    /// `after` is `None` where nothing is known to go back to.
    fn change_sysctl(&mut self, key: &str, after: Option<String>, is_kept: bool) {
        let before = boot::sysctl(&self.host.paths, key);
        let after = after.filter(|after| before.as_ref().is_none_or(|before| !same(before, after)));
        let at_boot = ONE_WAY.iter().any(|(name, last)| *name == key && before.as_deref() == Some(last));
        let needs = match after {
            Some(_) if at_boot => Disruption::Reboot,
            // They come out of the memory that pods have been promised, and the kubelet counts them as it starts.
            Some(_) if key.starts_with("vm.nr_hugepages") => Disruption::Drain,
            _ => Disruption::None,
        };
        if needs == Disruption::Drain {
            self.restart(Unit::Kubelet);
        }
        // Some, such as TCP Fast Open's key, are secrets.
        let is_public =
            boot::live_file(&self.host.paths, key).metadata().is_ok_and(|found| os::mode_of(&found) & 0o004 != 0);
        let show = |value: Option<&String>| {
            value.map_or("unset".into(), |it| {
                if is_public || before.is_none() { it.replace('\t', " ") } else { "(not shown)".into() }
            })
        };
        let to = format!(
            "{}{}",
            show(after.as_ref().or(before.as_ref())),
            if is_kept { ", also at boot" } else { ", no longer set at boot" }
        );
        self.differs(format!("sysctls.{key}"), show(before.as_ref()), to, needs);
        self.transition.sysctls.extend(after.map(|after| SysctlChange { key: key.into(), before, after, at_boot }));
    }

    pub(super) async fn plan_kernel(&mut self) -> Result<()> {
        self.plan_modules().await?;
        let (paths, wanted) = (&self.host.paths, &self.wanted.settings.sysctls);
        let text = self.own_text(&paths.join(SYSCTLS))?;
        let listed: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once(" = ")).collect();
        for (key, value) in wanted {
            self.check_sysctl(key, value);
            let now = boot::sysctl(paths, key);
            if listed.get(&**key) != Some(&&**value) || now.as_ref().is_none_or(|now| !same(now, value)) {
                self.change_sysctl(key, Some(value.clone()), true);
            }
            self.applied.sysctls.entry(key.clone()).or_insert(now);
        }
        let known: BTreeSet<_> =
            listed.keys().map(|key| (*key).to_owned()).chain(self.applied.sysctls.keys().cloned()).collect();
        for key in known.iter().filter(|key| !wanted.contains_key(*key)) {
            let (earlier, now) = (self.applied.sysctls.remove(key).flatten(), boot::sysctl(paths, key));
            let at_boot =
                boot::sysctl_among(paths, key, |file| file != std::path::Path::new(SYSCTLS)).map(|(value, _)| value);
            // A value that someone has set since is theirs.
            let is_ours = now.zip(listed.get(&**key)).is_some_and(|(now, ours)| same(&now, ours));
            self.change_sysctl(key, at_boot.or(earlier).filter(|_| is_ours), false);
        }
        self.replace_own(
            &paths.join(SYSCTLS),
            &wanted.iter().map(|(key, value)| format!("{key} = {value}\n")).collect::<String>(),
        )
    }
}
