//! A package database's lock. Neither dpkg nor rpm waits for it, so we do. Its holder is never disturbed.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use nix::{fcntl, libc};
use nodeagent_proto::{Code, Problem, Result};

use crate::{Say, command::Command, services::run_job};

const PATIENCE: Duration = Duration::from_secs(300);

pub struct Lock {
    pub of: &'static str,
    pub files: &'static [&'static str],
    /// What the program says when it has lost a race for the lock.
    pub complaint: &'static str,
}

impl Lock {
    pub fn holder(&self) -> Option<String> {
        self.files.iter().find_map(|path| {
            let mut lock = libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
            fcntl::fcntl(File::open(path).ok()?, fcntl::F_GETLK(&mut lock)).ok()?;
            let name = std::fs::read_to_string(format!("/proc/{}/comm", lock.l_pid)).unwrap_or_default();
            (lock.l_type != libc::F_UNLCK as i16).then(|| format!("process {} ({})", lock.l_pid, name.trim()))
        })
    }

    pub async fn run(&self, command: Command, say: Say<'_>) -> Result<()> {
        let started = Instant::now();
        loop {
            if let Some(holder) = self.holder() {
                if started.elapsed() > PATIENCE {
                    let detail = format!("{holder} has held {}'s lock for over {} s", self.of, PATIENCE.as_secs());
                    return Err(
                        Problem::new(Code::Busy, detail).remedy("let it finish, then run the same command again")
                    );
                }
                say(&format!("waiting for {holder}, which holds {}'s lock", self.of));
            } else {
                match run_job(&command, None).await {
                    Err(lost_race) if lost_race.detail.contains(self.complaint) && started.elapsed() < PATIENCE => {}
                    outcome => return outcome,
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
