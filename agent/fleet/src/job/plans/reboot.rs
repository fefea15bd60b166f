//! Rebooting.

use std::time::Duration;

use nodeagent_client::Client;
use nodeagent_proto::{
    Code, Effect, Intent, OperationRequest, Plan, Problem, RebootAnswer, Result, Status, StepState, id,
};
use serde::{Deserialize, Serialize};

use crate::job::{
    draft::Draft,
    envelope::{Ending, Impact, Steps},
    kind::Kind,
    record::Record,
    steps::operate::Operate,
};
use crate::machines::shield;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reboot {
    pub if_required: bool,
    /// How long the node has to come back.
    pub seconds: u64,
    pub ignore_findings: Vec<String>,
}

/// Only a node that is known to need none is spared. The plan says why any other is not.
async fn needs_no_reboot(agent: &Client, host: &Status, plan: &mut Plan) -> Result<bool> {
    let (mut need, mut tries) = (host.system.reboot.clone(), 0..120);
    while need.as_ref().is_some_and(|need| need.answer == RebootAnswer::Pending) && tries.next().is_some() {
        tokio::time::sleep(Duration::from_millis(500)).await;
        need = agent.status().await?.system.reboot;
    }
    match need {
        Some(need) if need.answer == RebootAnswer::NotRequired => return Ok(true),
        Some(need) if need.answer == RebootAnswer::Required => {
            plan.notes.push(format!("It needs a reboot: {}", need.reason))
        }
        Some(need) => plan.warnings.push(format!("It is rebooted, since it may need to be: {}", need.reason)),
        None if host.system.reboot_required => {}
        None => plan.blockers.push(Problem::blocked(
            "its agent is too old to tell whether a reboot is required",
            "run `nodeagent self-update`, or leave out --if-required",
        )),
    }
    Ok(false)
}

/// Whether an earlier try rebooted the node, which then came back too late for it.
fn has_rebooted(earlier: &Record, host: &Status) -> bool {
    let may_have_begun = earlier.facts.is_recovered
        || earlier.progress().step("reboot").is_some_and(|step| step.state != StepState::Refused);
    let is_new_boot = earlier.facts.boot_id.as_ref().is_some_and(|then| *then != host.system.boot_id);
    Reboot::of(earlier).is_some() && (earlier.facts.has_rebooted || (may_have_begun && is_new_boot))
}

pub(super) async fn plan_shield(draft: &mut Draft, ignored: &[String]) -> Result<()> {
    match shield::plan(&draft.cluster, &draft.node).await {
        Ok(None) => {}
        Ok(Some(machine)) => {
            draft.plan().notes.push(format!("Health checks skip its Machine {machine} for as long as it is cordoned"));
            draft.record.facts.shielded_machine = Some(machine);
        }
        Err(problem) if problem.code == Code::Unreachable => return Err(problem),
        Err(problem) if ignored.iter().any(|it| it == id::MACHINE_UNSHIELDED) => {
            draft.plan().warnings.push(problem.detail)
        }
        Err(problem) => draft.plan().blockers.push(problem.finding(id::MACHINE_UNSHIELDED)),
    }
    Ok(())
}

impl Kind for Reboot {
    const NAME: &'static str = "reboot";

    fn title(&self) -> String {
        if self.if_required { "reboot where required" } else { "reboot" }.into()
    }

    fn command(&self, node: &str) -> String {
        format!("reboot {node}")
    }

    async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
        let (agent, host) = (draft.agent()?, draft.host().await?);
        draft.record.plan.title = format!("reboot {}", draft.name);
        // A kubelet that has not had the time to come up is no reason for another reboot.
        let may_be_well = draft.record.before.ready || host.system.uptime_seconds < draft.options.verify_seconds;
        let is_back = may_be_well && draft.earlier.as_ref().is_some_and(|earlier| has_rebooted(earlier, &host));
        let mut steps = Steps::none();
        if is_back {
            steps.ending = Ending::At(draft.installed_version().await?);
        }
        if (is_back && !host.system.reboot_required)
            || (self.if_required && needs_no_reboot(&agent, &host, draft.plan()).await?)
        {
            draft.record.facts.has_rebooted = is_back;
            if is_back {
                plan_shield(draft, &self.ignore_findings).await?;
            }
            draft.plan().notes.push("It needs no reboot".into());
            return Ok(steps);
        }
        plan_shield(draft, &self.ignore_findings).await?;
        let ignore_findings = self.ignore_findings.clone();
        let on_host = agent
            .plan(&OperationRequest { ignore_findings: ignore_findings.clone(), ..Intent::Reboot {}.into() })
            .await?;
        draft.take_remarks(&on_host);
        let reboot = Operate::new(
            "reboot",
            "Reboot through logind, and wait for a new boot id",
            Effect::Disrupts,
            Intent::Reboot {},
        );
        steps.operate(Operate { ignore_findings, absence_seconds: Some(self.seconds.clamp(1, 24 * 3600)), ..reboot });
        (steps.impact, steps.ending) = (Impact::StopsPods, Ending::At(draft.installed_version().await?));
        Ok(steps)
    }

    fn examples() -> Vec<Self> {
        vec![Self { if_required: false, seconds: 20, ignore_findings: Vec::new() }]
    }

    fn is_same(&self, _: &Self) -> bool {
        true
    }

    fn is_conditional(&self) -> bool {
        self.if_required
    }

    fn repeats(&self) -> bool {
        true
    }
}
