//! Planning one node's part in the roll of a DaemonSet.

use nodeagent_engine::PlanBuilder;
use nodeagent_proto::{Problem, Result};

use super::{
    Care, Job, Setting,
    care::{plan_baseline, plan_drain, plan_verify, sandbox_image},
    record::Record,
    steps::{
        node::{Cordon, Uncordon},
        refresh::Refresh,
    },
};
use crate::daemonsets;

pub(super) struct Roll<'a> {
    pub daemonset: &'a str,
    pub hash: &'a str,
    pub drain: bool,
    /// The node's last job, if that failed.
    pub failed: Option<&'a Record>,
}

impl Roll<'_> {
    pub async fn plan(&self, mut job: Job, care: &Care, setting: &Setting) -> Result<Job> {
        let (before, plan) = (job.record.before.clone(), &mut job.record.plan);
        plan.title = format!("roll {} on {}", self.daemonset, before.name);
        let is_outdated = daemonsets::plan_roll(&job.cluster, &before.name, self.daemonset, self.hash, plan).await?;
        // After a roll that failed here, even a pod that is up to date has yet to prove itself.
        let is_retried =
            self.failed.and_then(Record::chore).is_some_and(|words| words.contains(&format!(" {} ", self.daemonset)));
        if !is_outdated && !is_retried {
            return Ok(job);
        }
        let never_ran = || Problem::blocked("the node has never reported a kubelet version", "leave it out");
        let version = before.kubelet_version.ok_or_else(never_ran)?;
        let image = sandbox_image(&job.agents.client(&before.name, before.address.as_deref())?).await?;
        let verify = plan_verify(&mut job, image, care, version, self.failed).await?;
        if before.ready && self.failed.is_none() {
            plan_baseline(&mut job.record.plan, &verify, version);
        }
        if self.drain {
            let drain = plan_drain(&mut job, care).await?;
            job.record.plan.then(Cordon { balancer_seconds: setting.balancer_seconds }).then(drain);
        }
        let (daemonsets, eviction) = (vec![self.daemonset.into()], care.drain.clone());
        job.record.plan.then(Refresh {
            daemonsets,
            previewed: Some(self.hash.into()),
            eviction,
            verify,
            is_beside_other_work: false,
        });
        if self.drain || self.failed.is_some() {
            job.record.plan.then(Uncordon {});
        }
        Ok(job)
    }
}
