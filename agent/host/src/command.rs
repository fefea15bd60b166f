//! Short-lived programs that are children of the agent and end with it.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use nodeagent_proto::{Code, Context, Problem, Result, is_proxy_variable};
use tokio::io::AsyncWriteExt;

#[cfg(unix)]
const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";
/// kubeadm looks for the kubelet on it too.
#[cfg(windows)]
const SEARCH_PATH: &str =
    r"C:\Windows\System32;C:\Windows\System32\WindowsPowerShell\v1.0;C:\k;C:\Program Files\containerd";

/// Untranslated output, no prompts, and no restarts behind our back.
pub const ENVIRONMENT: [(&str, &str); 7] = [
    ("PATH", SEARCH_PATH),
    ("LC_ALL", "C"),
    ("LANGUAGE", ""),
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("UCF_FORCE_CONFFOLD", "1"),
    ("NEEDRESTART_SUSPEND", "1"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
];

pub fn find(program: impl AsRef<Path>) -> Option<PathBuf> {
    let program = if cfg!(windows) { program.as_ref().with_extension("exe") } else { program.as_ref().into() };
    std::env::split_paths(SEARCH_PATH).map(|dir| dir.join(&program)).find(|path| path.is_file())
}

/// As [`find`], for a bare name on the machine at `paths`.
pub fn find_under(paths: &crate::Paths, name: &Path) -> Option<PathBuf> {
    std::env::split_paths(SEARCH_PATH).map(|dir| paths.join(dir).join(name)).find(|path| path.is_file())
}

/// Whether programs are looked for in `dir`.
pub fn searches(paths: &crate::Paths, dir: &Path) -> bool {
    std::env::split_paths(SEARCH_PATH).any(|searched| paths.join(searched) == dir)
}

/// A login gets the proxy in `/etc/environment`, and a service does not. None, if the agent has one of its own.
pub fn proxies_of_logins(paths: &crate::Paths) -> Vec<(String, String)> {
    if std::env::vars_os().any(|(name, _)| is_proxy_variable(&name.to_string_lossy())) {
        return Vec::new();
    }
    let text = crate::files::read_text(&paths.follow("/etc/environment")).ok().flatten().unwrap_or_default();
    let all = crate::services::parse_environment(&text).into_iter();
    let all = all.map(|(name, value)| (name.trim_start_matches("export ").trim().to_owned(), value));
    all.filter(|(name, _)| is_proxy_variable(name)).collect()
}

pub struct Command {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub limit: Duration,
    input: Vec<u8>,
    variables: Vec<(String, String)>,
    dir: Option<PathBuf>,
}

pub struct Output {
    pub success: bool,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// The end of a program's output, which is where it says what went wrong.
pub fn last_words(output: &str) -> String {
    let is_news = |line: &&str| !line.is_empty() && !line.starts_with("To see the stack trace");
    let lines: Vec<_> = output.lines().map(str::trim).filter(is_news).collect();
    // A Go program that panics gives the cause first, and then its stack.
    let panic = lines.iter().position(|line| line.starts_with("panic: "));
    let last = panic.map_or(&lines[lines.len().saturating_sub(6)..], |at| &lines[at..=at]);
    last.iter().map(|line| line.chars().take(400).collect::<String>()).collect::<Vec<_>>().join("\n")
}

impl Command {
    pub fn new(program: impl Into<PathBuf>, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self {
            program: program.into(),
            arguments: Vec::new(),
            limit: Duration::from_secs(30),
            input: Vec::new(),
            variables: Vec::new(),
            dir: None,
        }
        .args(arguments)
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn limit(self, seconds: u64) -> Self {
        Self { limit: Duration::from_secs(seconds), ..self }
    }

    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// For a download.
    #[cfg(unix)]
    pub fn through_proxy(mut self, paths: &crate::Paths) -> Self {
        self.variables.extend(proxies_of_logins(paths));
        self
    }

    #[cfg(unix)]
    pub fn with(mut self, variable: &str, value: &str) -> Self {
        self.variables.push((variable.into(), value.into()));
        self
    }

    #[cfg(unix)]
    pub fn within(self, dir: &Path) -> Self {
        Self { dir: Some(dir.into()), ..self }
    }

    pub fn name(&self) -> String {
        crate::files::name_of(&self.program)
    }

    pub fn locate(&self) -> Result<PathBuf> {
        find(&self.program).ok_or_else(|| Problem::new(Code::NotFound, format!("{} is not installed", self.name())))
    }

    pub fn spawn(&self) -> Result<tokio::process::Child> {
        let mut command = tokio::process::Command::new(self.locate()?);
        command
            .args(&self.arguments)
            .envs(ENVIRONMENT)
            .envs(self.variables.clone())
            .env_remove("NOTIFY_SOCKET")
            .kill_on_drop(true);
        if let Some(dir) = &self.dir {
            command.current_dir(dir);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().context(format!("starting {}", self.name()))
    }

    /// Runs it, whatever its exit status.
    pub async fn output(&self) -> Result<Output> {
        let mut child = self.spawn()?;
        let stdin = child.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A program that stops reading says why in its exit status.
                let _ = stdin.write_all(&self.input).await;
            }
        };
        let finished = tokio::time::timeout(self.limit, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
        let late = || format!("{} did not finish within {} s", self.name(), self.limit.as_secs());
        let output = finished.map_err(|_| Problem::new(Code::Timeout, late()))?.context(self.name())?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (success, code) = (output.status.success(), output.status.code());
        Ok(Output { success, code, stdout: text(&output.stdout), stderr: text(&output.stderr) })
    }

    /// Its standard output, if it succeeds.
    pub async fn run(&self) -> Result<String> {
        let Output { success, code, stdout, stderr } = self.output().await?;
        if success {
            return Ok(stdout);
        }
        let said = if stderr.trim().is_empty() { stdout } else { stderr };
        let said = if said.trim().is_empty() { format!("exit code {}", code.unwrap_or(-1)) } else { last_words(&said) };
        Err(Problem::failed(format!("{} failed: {said}", self.name())))
    }
}
