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

/// The arguments that a process was started with.
fn words_of(paths: &Paths, pid: u32) -> Result<Option<Vec<String>>> {
    let line = files::read_text(&paths.join(format!("proc/{pid}/cmdline")))?.filter(|line| !line.is_empty());
    Ok(line.map(|line| line.split_terminator('\0').skip(1).map(Into::into).collect()))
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
        let argument = |text| Argument { text, source: wrapper.display().to_string() };
        Ok(Launch { program, arguments: words_of(&self.paths, pid)?.into_iter().flatten().map(argument).collect() })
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

    /// The files behind a kubelet's flags and settings that have been written since that moment. A directory of drop-ins
    /// stands for one that was deleted.
    pub fn edited_since(&self, paths: &Paths, start: Timestamp) -> BTreeSet<PathBuf> {
        let sources = self.arguments.iter().map(|argument| paths.join(&argument.source));
        let is_later = |file: &PathBuf| {
            let written = file.metadata().ok().and_then(|it| Timestamp::try_from(it.modified().ok()?).ok());
            written.is_some_and(|at| at.as_second() > start.as_second() + 1)
        };
        let files = sources.chain([self.kubelet_config_file(paths)]).filter(|file| file.is_file());
        files.chain(self.drop_ins(paths)).filter(is_later).collect()
    }

    /// The names of the flags that this process has otherwise, or not at all, or alone.
    pub fn flags_unlike(&self, paths: &Paths, pid: u32) -> BTreeSet<String> {
        let Ok(Some(words)) = words_of(paths, pid) else { return BTreeSet::new() };
        let (running, next) = (Flag::parse_all(words), self.flags());
        let differs = |name: &String| match Flag::last(&next, name) {
            // Only systemd knows what its specifiers come to.
            Some(value) if crate::pattern("%[A-Za-z%]").is_match(value) => false,
            value => value != Flag::last(&running, name),
        };
        running.iter().chain(&next).map(|flag| flag.name.clone()).filter(differs).collect()
    }

    /// In the kubelet's order, with their directories.
    fn drop_ins(&self, paths: &Paths) -> Vec<PathBuf> {
        let dir = Flag::last(&self.flags(), "config-dir").filter(|dir| !dir.is_empty()).map(|dir| paths.join(dir));
        let all = dir.into_iter().flat_map(|dir| walkdir::WalkDir::new(dir).sort_by_file_name()).flatten();
        all.map(|entry| entry.into_path())
            .filter(|path| path.is_dir() || files::name_of(path).ends_with(".conf"))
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
        for drop_in in self.drop_ins(paths).iter().filter(|path| path.is_file()) {
            let settings = files::read_yaml(drop_in)?.filter(Value::is_object);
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

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn launch(line: &str) -> Launch {
        let argument = |text: &str| Argument { text: text.into(), source: String::new() };
        Launch { program: "kubelet".into(), arguments: line.split(' ').map(argument).collect() }
    }

    #[test]
    fn a_restart_would_bring_in_a_flag_or_a_drop_in_that_was_taken_out() {
        let dir = tempfile::tempdir().unwrap();
        let (paths, next) = (
            Paths::at(dir.path()),
            launch("--config-dir=/d --v 2 --node-ip=b --hostname-override=%H --eviction-hard=a<9%,b<5%"),
        );
        let running =
            "kubelet --config-dir=/d --v=2 --max-pods=250 --node-ip=a --hostname-override=w1 --eviction-hard=a<5% ";
        files::write(&paths.join("proc/7/cmdline"), running.replace(' ', "\0"), 0o644).unwrap();
        assert_eq!(Vec::from_iter(next.flags_unlike(&paths, 7)), ["eviction-hard", "max-pods", "node-ip"]);
        assert!(next.flags_unlike(&paths, 8).is_empty());

        files::write(&paths.join("d/more/a.conf"), "", 0o644).unwrap();
        let edited = |start| Vec::from_iter(next.edited_since(&paths, start).iter().map(|file| paths.show(file)));
        assert_eq!(edited(Timestamp::UNIX_EPOCH), ["/d", "/d/more", "/d/more/a.conf"]);
        assert!(edited(Timestamp::now()).is_empty());
    }
}
