//! Updating the agent itself.

use nodeagent_engine::{Action, PlanBuilder};
use nodeagent_proto::{Plan, Result};

use super::Planner;
use crate::{
    steps::update::{self, ReplaceAgent, RestoreAgent, TryAgent},
    update::uploaded,
};

impl Planner<'_> {
    /// The program need not have been sent yet.
    pub(super) async fn self_update(&self, sha256: &str, allow_downgrade: bool) -> Result<Plan> {
        uploaded(&self.host.paths, sha256)?;
        let (service, mut plan) = (self.host.services.own()?, Plan::new("update the agent"));
        let (program, name) = (service.program().await?, self.agent_name.map(String::from));
        if update::sha256(&program).await? == sha256 {
            plan.notes.push("The agent is that program already".into());
            return Ok(plan);
        }
        if service.is_packaged() {
            plan.notes.push(
                "Its package's record keeps the old version, and the package's next upgrade replaces the program"
                    .into(),
            );
        }
        plan.then(TryAgent { program: program.clone(), sha256: sha256.into(), allow_downgrade })
            .then(ReplaceAgent { program: program.clone(), name: name.clone() })
            .undo(ReplaceAgent::NAME, RestoreAgent(ReplaceAgent { program, name }));
        Ok(plan)
    }
}
