//! Removing the agent, and nothing else.

use std::path::{Path, PathBuf};

use nodeagent_engine::Store;
use nodeagent_host::{Paths, files, services};
use nodeagent_proto::{LOCAL_SOCKET, Problem, Result};

use crate::{
    install::{BINARY, UNIT_FILE, check_is_root_under_systemd, record},
    state::StateDir,
};

pub struct Removal {
    paths: Paths,
    purge: bool,
}

impl Removal {
    /// Checks all that can be checked, changing nothing.
    pub fn prepare(purge: bool) -> Result<Self> {
        check_is_root_under_systemd()?;
        let removal = Self { paths: Paths::at("/"), purge };
        removal.check_is_idle().map(|()| removal)
    }

    fn check_is_idle(&self) -> Result<()> {
        let journal = StateDir::of(&self.paths).journal();
        // An unusable journal runs nothing, and is no reason to keep the agent.
        match journal.exists().then(|| Store::open(&journal).ok()?.unfinished().ok()?).flatten() {
            Some(entry) => Err(Problem::blocked(
                format!("operation {} ({}) is unfinished", entry.id, entry.plan.title),
                "let it end, or end it with `nodeagent operations cancel`",
            )),
            None => Ok(()),
        }
    }

    /// The binary comes last, so that an interrupted removal can be run again.
    fn doomed(&self) -> Vec<PathBuf> {
        let paths = &self.paths;
        let always = [paths.agent_identity(), paths.agent_cache(), services::JOB_LOGS.into(), LOCAL_SOCKET.into()];
        let data = self.purge.then(|| [paths.agent_config(), paths.agent_state()]);
        always.into_iter().chain(data.into_iter().flatten()).chain([BINARY.into()]).collect()
    }

    pub fn steps(&self) -> Vec<String> {
        let present = self.doomed().into_iter().filter(|path| path.symlink_metadata().is_ok());
        let unit = Path::new(UNIT_FILE).exists().then(|| "Stop, disable and remove nodeagent.service".to_owned());
        unit.into_iter().chain(present.map(|path| format!("Remove {}", path.display()))).collect()
    }

    pub async fn run(&self) -> Result<()> {
        if Path::new(UNIT_FILE).exists() {
            services::stop_agent().await?;
            // One may have begun since the plan was shown.
            if let Err(problem) = self.check_is_idle() {
                return services::start_agent().await.and(Err(problem));
            }
            services::forget_agent(Path::new(UNIT_FILE)).await?;
        }
        if self.paths.agent_state().exists() {
            record(&self.paths, "nodeagent uninstall", "accepted".into());
        }
        self.doomed().iter().try_for_each(|path| files::remove(path))?;
        // Refused while anything of someone else's is in it.
        let _ = self.paths.agent_config().parent().map(std::fs::remove_dir);
        Ok(())
    }
}
