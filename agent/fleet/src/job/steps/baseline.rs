//! The probe, before any change. Where it cannot work, it would otherwise fail a sound job, and then its undo too.

use std::time::Duration;

use nodeagent_engine::{Action, Notes, StepResult, Stop};
use nodeagent_proto::{Code, Effect, Version};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    DONE,
    daemon_pods::DaemonPods,
    probe::Probed,
    static_pods::StaticPods,
    verify::{ADMISSION_LIMIT, Verdict, Verify},
};
use crate::job::context::JobContext;

#[derive(Serialize, Deserialize)]
pub struct Baseline {
    #[serde(flatten)]
    verify: Verify,
    /// On a node that is sick or new, the pod is only tried on the apiserver.
    #[serde(default)]
    admission_only: bool,
    /// A node that is full has room by the time that it is verified.
    #[serde(default)]
    drain_follows: bool,
}

impl Baseline {
    /// `running` is the kubelet's version on a node that is taken to be well. `None` if no probe runs.
    pub fn of(verify: &Verify, running: Option<Version>, drain_follows: bool) -> Option<Self> {
        let verify = Verify {
            version: running.unwrap_or(verify.version),
            daemon_pods: DaemonPods::default(),
            static_pods: StaticPods::default(),
            probe: Some(verify.probe.clone()?),
            // A node that has not restarted needs less, but a slow one gets its share of a longer limit.
            seconds: verify.seconds.min(90).max(verify.seconds / 2),
        };
        Some(Self { verify, admission_only: running.is_none(), drain_follows })
    }

    /// What shows that the node is as well as it was before the job.
    pub fn into_verify(self) -> Option<Verify> {
        (!self.admission_only).then_some(self.verify)
    }

    async fn try_on_apiserver(&self, context: &JobContext, notes: &Notes) -> Result<Verdict, Stop> {
        let Some(probe) = self.verify.probe.as_ref().filter(|_| !context.options.no_probe) else {
            return Ok(Verdict::Verified);
        };
        let (host, started) = (context.host(notes).await?, Instant::now());
        while let Some(Probed::NotAdmitted(problem)) = probe.create(context, "probe-trial", &host, true).await? {
            if started.elapsed() > ADMISSION_LIMIT.min(Duration::from_secs(self.verify.seconds) / 4) {
                return Ok(Verdict::NotAdmitted(problem));
            }
            sleep(Duration::from_millis(250)).await;
        }
        Ok(Verdict::Verified)
    }
}

impl Action for Baseline {
    type Context = JobContext;
    const NAME: &'static str = "baseline";

    fn summary(&self) -> String {
        if self.admission_only {
            "Check that the cluster admits a probe pod"
        } else {
            "Check that a probe pod on the node can be reached now"
        }
        .into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        self.verify.deadline()
    }

    async fn run(&self, context: &JobContext, notes: &Notes) -> StepResult {
        let verdict = match self.admission_only {
            true => self.try_on_apiserver(context, notes).await,
            false => self.verify.judge(context, true, notes).await,
        };
        match verdict {
            Ok(Verdict::Verified) => DONE,
            Ok(Verdict::NoRoom(_)) if self.drain_follows => {
                notes.say("the node is full, so the probe pod first runs after the drain");
                DONE
            }
            Ok(Verdict::NotAdmitted(problem) | Verdict::NoRoom(problem)) => Err(Stop::Refused(problem)),
            Err(Stop::Failed(problem)) if problem.code == Code::Timeout => Err(Stop::Refused(problem.remedy(format!(
                "see `nodeagent doctor {}`, or rejoin with --clean-network; if a network policy drops ICMP to the probe pod, allow that",
                context.node
            )))),
            Err(stop) => Err(stop),
        }
    }
}
