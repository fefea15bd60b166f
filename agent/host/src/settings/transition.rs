//! One change of settings, with all that it takes to carry it out, check it and undo it.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nodeagent_proto::{Difference, Disruption, Problem, Result, Undone, Unit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{kernel, kubelet::Expected, text_of};
use crate::{Host, Paths, boot, files, kubelet::revert_config, os, packages::read_saved};

const FORMAT_VERSION: u32 = 1;
const FILE: &str = "transition.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct FileChange {
    /// Relative to the root.
    pub path: PathBuf,
    pub before: Option<String>,
    pub after: Option<String>,
    pub mode: u32,
    pub is_state: bool,
}

impl FileChange {
    pub fn of(paths: &Paths, file: &Path, after: Option<String>) -> Result<Self> {
        let mode = file.metadata().map_or(0o644, |found| os::mode_of(&found));
        Ok(Self { path: paths.relative(file).into(), before: text_of(file)?, after, mode, is_state: false })
    }

    /// How the names of the settings that it holds begin.
    fn settings_in_it(&self) -> String {
        let stem = self.path.file_stem().unwrap_or_default().to_string_lossy();
        match &*files::name_of(self.path.parent().unwrap_or(&self.path)) {
            "sysctl.d" => "sysctls.".into(),
            "modules-load.d" => "modules.".into(),
            "kubelet" => "kubelet.".into(),
            "containerd" => "config_path".into(),
            "manifests" => format!("{stem} "),
            "pki" | "ssl" => "kube-apiserver certSANs".into(),
            registry => format!("registries.{registry}"),
        }
    }

    fn put(&self, paths: &Paths, text: Option<&String>) -> Result<()> {
        let file = paths.join(&self.path);
        if text_of(&file)?.as_ref() == text {
            return Ok(());
        }
        let Some(text) = text else {
            let dir = file.with_file_name("");
            files::remove(&file).and_then(|()| files::sync(&dir))?;
            // An empty directory would hide containerd's `_default`.
            if file.ends_with("hosts.toml") || file.ends_with(super::registries::CA) {
                let _ = std::fs::remove_dir(dir);
            }
            return Ok(());
        };
        files::write(&file, text, if self.is_state { 0o600 } else { self.mode })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SysctlChange {
    pub key: String,
    /// `None` while its module is not loaded.
    pub before: Option<String>,
    pub after: String,
    /// The kernel takes it only at boot.
    pub at_boot: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transition {
    pub began: Option<Timestamp>,
    pub undone: Option<Undone>,
    pub differences: Vec<Difference>,
    pub restarts: Vec<Unit>,
    /// The static pods whose manifests change.
    pub components: Vec<String>,
    /// The names that the apiserver's new certificate is to have, if it gets one.
    pub names: Vec<String>,
    pub(super) files: Vec<FileChange>,
    pub(super) sysctls: Vec<SysctlChange>,
    /// Those that are not loaded yet.
    pub(super) modules: Vec<String>,
    pub(super) kubelet: Vec<Expected>,
}

impl Transition {
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        dir.join(FILE).exists().then(|| read_saved(dir, FILE, FORMAT_VERSION)).transpose()
    }

    pub fn store(&self, dir: &Path) -> Result<()> {
        let mut document = json!(self);
        document["version"] = FORMAT_VERSION.into();
        files::make_dir(dir, 0o700).and_then(|()| files::write(&dir.join(FILE), document.to_string(), 0o600))
    }

    pub fn needs(&self) -> Disruption {
        self.differences.iter().map(|difference| difference.needs).max().unwrap_or_default()
    }

    /// What the file will hold, if it changes.
    pub fn text_after(&self, paths: &Paths, file: &Path) -> Option<&str> {
        self.files.iter().find(|change| change.path == paths.relative(file))?.after.as_deref()
    }

    pub fn add_file(&mut self, paths: &Paths, file: &Path, text: String) -> Result<()> {
        FileChange::of(paths, file, Some(text)).map(|change| self.files.push(change))
    }

    /// The kernel comes first, so that a value which it refuses reaches no file.
    pub async fn carry_out(&mut self, host: &Host, dir: &Path) -> Result<()> {
        self.began.get_or_insert_with(Timestamp::now);
        self.store(dir)?;
        for module in &self.modules {
            host.services.load_module(module).await?;
        }
        for SysctlChange { key, after, .. } in self.sysctls.iter().filter(|change| !change.at_boot) {
            kernel::set(&host.paths, key, after)?;
        }
        for change in &self.files {
            let file = host.paths.join(&change.path);
            if !change.is_state && ![&change.before, &change.after].contains(&&text_of(&file)?) {
                let detail = format!("{} has just been changed by someone else", host.paths.show(&file));
                return Err(Problem::blocked(detail, "run the same command again"));
            }
            change.put(&host.paths, change.after.as_ref())?;
        }
        Ok(())
    }

    /// What someone has changed since stays. The caller restarts what must be.
    pub async fn undo(&self, host: &Host) -> Result<Undone> {
        let (paths, mut left, mut in_left_files) = (&host.paths, Vec::new(), Vec::new());
        if self.began.is_none() {
            return Ok(Undone::default());
        }
        for change in self.files.iter().rev() {
            let file = paths.join(&change.path);
            match (text_of(&file)?, &change.before, &change.after) {
                (now, before, _) if now == *before => {}
                (now, before, after) if now == *after || change.is_state => change.put(paths, before.as_ref())?,
                (Some(now), Some(before), Some(after)) if file == paths.kubelet_config() => {
                    change.put(paths, Some(&revert_config(before, after, &now)))?;
                }
                _ => {
                    left.push(format!("{} (someone has changed it since)", paths.show(&file)));
                    in_left_files.push(change.settings_in_it());
                }
            }
        }
        for SysctlChange { key, before, .. } in self.sysctls.iter().rev() {
            if before.as_ref().is_some_and(|before| kernel::set(paths, key, before).is_err()) {
                left.push(format!("sysctls.{key} (the kernel keeps it until the next boot)"));
            }
        }
        for module in self.modules.iter().rev().filter(|module| kernel::is_loaded(paths, module)) {
            if host.services.unload_module(module).await.is_err() {
                left.push(format!("modules.{module} (it is in use, and stays loaded until the next boot)"));
            }
        }
        let is_left = |setting: &String| {
            left.iter().any(|it| it.starts_with(&format!("{setting} ")))
                || in_left_files.iter().any(|start| setting.starts_with(start))
        };
        let put_back = self.differences.iter().map(|it| it.setting.clone()).filter(|it| !is_left(it)).collect();
        Ok(Undone { put_back, not_put_back: left })
    }

    /// Each setting that is not in effect. `kubelet` is the configuration that the running kubelet reports.
    pub fn read_back(&self, paths: &Paths, kubelet: Option<&Value>) -> Vec<String> {
        let sysctls = self.sysctls.iter().filter_map(|SysctlChange { key, after, .. }| {
            let now = boot::sysctl(paths, key).unwrap_or("missing".into());
            (!kernel::same(&now, after)).then(|| format!("the kernel has {key} = {now}, and not {after}"))
        });
        let modules = self.modules.iter().filter(|module| !kernel::is_loaded(paths, module));
        let of_kubelet = kubelet.iter().flat_map(|running| self.kubelet.iter().filter_map(|it| it.mismatch(running)));
        sysctls.chain(modules.map(|module| format!("the module {module} is not loaded"))).chain(of_kubelet).collect()
    }
}
