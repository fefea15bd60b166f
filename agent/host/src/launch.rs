//! What the next start of the kubelet or containerd would really run, from the disk.

use std::{
    collections::BTreeSet,
    io::Read,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use nodeagent_proto::{Problem, Result, Unit};
use serde_json::Value;

use crate::{
    Host, Paths, command, files,
    kubelet::{self, Flag, RETIRED_FLAG},
    services::Argument,
};

#[derive(Clone, Debug)]
pub struct Launch {
    /// A bare name where the unit does not decide it.
    pub program: PathBuf,
    pub arguments: Vec<Argument>,
}

/// The file that a process was started from, even if that has since been replaced.
pub(crate) fn program_of(paths: &Paths, pid: u32) -> Option<PathBuf> {
    let link = std::fs::read_link(paths.join(format!("proc/{pid}/exe"))).ok()?;
    Some(link.to_str()?.trim_end_matches(" (deleted)").into())
}

pub(crate) fn is_script(program: &Path) -> bool {
    let mut start = [0; 2];
    std::fs::File::open(program).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"#!"
}

impl Host {
    /// Behind a wrapper only the running process shows what is started, so that must run.
    pub async fn launch(&self, unit: Unit) -> Result<Launch> {
        let (program, arguments) = tokio::try_join!(self.services.program(unit), self.services.arguments(unit))?;
        let is_it = |program: &Path| files::name_of(program).starts_with(&unit.to_string());
        let wrapper = match program {
            None => return Ok(Launch { program: unit.to_string().into(), arguments }),
            Some(program) if is_it(&program) && !is_script(&program) => return Ok(Launch { program, arguments }),
            Some(wrapper) => wrapper,
        };
        let pid = self.services.state(unit).await?.pid;
        let running = pid.and_then(|pid| Some((pid, program_of(&self.paths, pid).filter(|found| is_it(found))?)));
        let (pid, program) = running.ok_or_else(|| {
            let detail = format!("{unit} is started through {}, which hides its program and flags", wrapper.display());
            Problem::blocked(detail, format!("start {unit}, and have that wrapper end with `exec`"))
        })?;
        let line = files::read_text(&self.paths.join(format!("proc/{pid}/cmdline")))?.unwrap_or_default();
        let argument = |text: &str| Argument { text: text.into(), source: wrapper.display().to_string() };
        Ok(Launch { program, arguments: line.split_terminator('\0').skip(1).map(argument).collect() })
    }
}

/// The file that would run in place of the one that the package `name` installs, if there is such a file.
pub fn stand_in_for_package(paths: &Paths, name: &str, program: &Path) -> Option<PathBuf> {
    let (packaged, real) = (paths.join("usr/bin").join(name), |file: &PathBuf| file.canonicalize().ok());
    let program = if program.has_root() { paths.join(program) } else { command::find_under(paths, program)? };
    let is_it = program == packaged || real(&program).is_some_and(|file| Some(file) == real(&packaged));
    (cfg!(unix) && !is_it).then_some(program)
}

impl Launch {
    pub fn flags(&self) -> Vec<Flag> {
        Flag::parse_all(self.arguments.iter().map(|argument| argument.text.clone()))
    }

    /// The files behind a kubelet's flags and settings that have been written since that moment.
    pub fn edited_since(&self, paths: &Paths, start: Timestamp) -> BTreeSet<PathBuf> {
        let drop_ins = Flag::last(&self.flags(), "config-dir").and_then(|dir| files::list(&paths.join(dir)).ok());
        let sources = self.arguments.iter().map(|argument| paths.join(&argument.source));
        let is_later = |file: &PathBuf| {
            let written = file
                .metadata()
                .ok()
                .filter(|it| it.is_file())
                .and_then(|it| Timestamp::try_from(it.modified().ok()?).ok());
            written.is_some_and(|at| at.as_second() > start.as_second() + 1)
        };
        sources
            .chain([self.kubelet_config_file(paths)])
            .chain(drop_ins.into_iter().flatten())
            .filter(is_later)
            .collect()
    }

    pub fn words(&self) -> Vec<String> {
        self.arguments.iter().map(|argument| argument.text.clone()).collect()
    }

    pub fn containerd_config(&self, paths: &Paths) -> PathBuf {
        let flags = self.flags();
        let named = Flag::last(&flags, "config").or(Flag::last(&flags, "c"));
        named.map_or(paths.containerd_config(), |file| paths.join(file))
    }

    pub fn kubelet_config_file(&self, paths: &Paths) -> PathBuf {
        Flag::last(&self.flags(), "config").map_or(paths.kubelet_config(), |file| paths.join(file))
    }

    /// The kubelet's configuration file with its drop-ins laid over it. Flags override both.
    pub fn kubelet_config(&self, paths: &Paths) -> Result<Value> {
        self.with_drop_ins(paths, files::read_yaml(&self.kubelet_config_file(paths))?.unwrap_or_default())
    }

    pub fn with_drop_ins(&self, paths: &Paths, mut config: Value) -> Result<Value> {
        let dir = Flag::last(&self.flags(), "config-dir").filter(|dir| !dir.is_empty()).map(|dir| paths.join(dir));
        let all = dir.into_iter().flat_map(|dir| walkdir::WalkDir::new(dir).sort_by_file_name()).flatten();
        for drop_in in all.filter(|entry| entry.path().is_file() && files::name_of(entry.path()).ends_with(".conf")) {
            let settings = files::read_yaml(drop_in.path())?.filter(Value::is_object);
            settings.iter().for_each(|settings| json_patch::merge(&mut config, settings));
        }
        Ok(config)
    }

    /// As it is once the flag that kubeadm left behind has been taken out of kubeadm's file.
    pub fn without_retired_flag(mut self, paths: &Paths) -> Result<Self> {
        if let Some(value) = Flag::last(&kubelet::kubeadm_flags(paths)?, RETIRED_FLAG) {
            let written = format!("--{RETIRED_FLAG}={value}");
            let at = self.arguments.iter().position(|argument| argument.text == written);
            at.map(|at| self.arguments.remove(at));
        }
        Ok(self)
    }
}

/// One of the kubelet's settings, as text. Its flag overrides its key, which is a JSON pointer.
pub fn setting(flags: &[Flag], config: &Value, flag: &str, key: &str) -> Option<String> {
    let in_file = || match config.pointer(key)? {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    };
    Flag::last(flags, flag).map(Into::into).or_else(in_file)
}

/// Kubernetes 1.35 and later refuse such a machine, unless they are told otherwise.
pub fn has_cgroup_v1(paths: &Paths) -> bool {
    let top = paths.join("sys/fs/cgroup");
    top.join("memory").is_dir() && !top.join("cgroup.controllers").exists()
}
