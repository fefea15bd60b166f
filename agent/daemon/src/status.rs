//! The machine's status, with what only the agent knows.

use std::time::Instant;

use nodeagent_proto::{
    AgentInfo, Certificate, CurrentOperation, Operation, Problem, Status, Unavailable, VERSION, redact,
};

use crate::Agent;

/// The latest look at the machine, and when it began.
pub type LastLook = tokio::sync::Mutex<Option<(Instant, Status)>>;

impl Agent {
    /// One look at a time, however many ask. Callers share one only if it began after they asked, so none is stale.
    async fn look(&self) -> Status {
        let asked = Instant::now();
        let mut last = self.last_look.lock().await;
        if let Some((_, status)) = last.as_ref().filter(|(began, _)| *began >= asked) {
            return status.clone();
        }
        last.insert((Instant::now(), self.host.status().await)).1.clone()
    }

    pub(crate) async fn status(&self) -> Status {
        let mut status = self.look().await;
        status.agent = Some(AgentInfo { version: VERSION.into(), name: self.name() });
        status.runtime.iter_mut().flat_map(|runtime| &mut runtime.messages).for_each(|text| *text = redact(text));
        if let Some(own) = self.trust.current() {
            let root = own.identity.root_facts().ok().map(|root| ("nodeagent-ca", root.not_after));
            let all = [("nodeagent", own.identity.expires)].into_iter().chain(root);
            status.certificates.extend(all.map(|(name, expires)| Certificate {
                name: name.into(),
                expires,
                worn: false,
            }));
        }
        let mut lacks = |part: &str, problem: Problem| {
            let reason = problem.remedy.as_ref().map_or(problem.to_string(), |remedy| format!("{problem}; {remedy}"));
            status.unavailable.push(Unavailable { part: part.into(), reason });
        };
        self.trust.fault().into_iter().for_each(|problem| lacks("identity", problem));
        let current = self.current().map_err(|problem| lacks("operation", problem)).ok().flatten();
        status.operation = current.map(|Operation { id, plan, caller, mut progress, .. }| CurrentOperation {
            id,
            title: plan.title,
            caller,
            state: progress.state,
            step: progress.steps.pop().map(|step| step.id),
        });
        status
    }
}
