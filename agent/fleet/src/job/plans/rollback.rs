//! Taking a worker's upgrade back: a finished one, a failed one, or one that was stopped halfway.

use nodeagent_proto::{Code, Effect, Intent, Problem, Result};
use serde::{Deserialize, Serialize};

use super::{
    sparing,
    upgrade::{Upgrade, check_static_pods},
};
use crate::{
    cluster::marks,
    job::{
        draft::Draft,
        envelope::{Ending, Impact, Steps},
        family::Family,
        host_facts::{HostFacts, is_reset_and_idle},
        kind::Kind,
        record::Record,
        steps::{
            host::{Replace, RestoreHost},
            under_pods::Mark,
        },
    },
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rollback {
    /// Within one minor, as the upgrade did.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spares_pods: bool,
}

/// For a rollback that brings no credentials back.
async fn check_was_not_reset(draft: &Draft) -> Result<()> {
    let name = &draft.name;
    if is_reset_and_idle(&draft.host().await?) {
        return Err(Problem::blocked(
            format!("{name} has been reset, so nothing is left to roll back to"),
            format!("run `nodeagent remove {name}`; `nodeagent add` can then bring it back"),
        ));
    }
    Ok(())
}

impl Kind for Rollback {
    const NAME: &'static str = "rollback";
    const FAMILY: Family = Family::Upgrade;

    fn title(&self) -> String {
        "roll back".into()
    }

    fn command(&self, node: &str) -> String {
        format!("rollback {node}")
    }

    async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
        let name = draft.name.clone();
        // Other jobs save no restore point, so after one of those it is the upgrade before it that is meant.
        let earlier =
            draft.earlier.clone().filter(|earlier| Upgrade::of(earlier).is_some() || Self::of(earlier).is_some());
        let intent = Intent::Rollback { restore_point: earlier.as_ref().map(|earlier| earlier.restore_point.clone()) };
        let on_host = match draft.agent()?.plan(&intent.into()).await {
            Err(problem) if problem.code == Code::Busy => {
                return Err(problem.remedy("the node finishes that by itself; run this command again when it has"));
            }
            Err(problem) if problem.code == Code::NotFound && draft.holds_node => {
                check_was_not_reset(draft).await?;
                draft.record.plan.title = format!("return {name} to service");
                draft.plan().warnings.push(format!("Nothing is rolled back: {problem}"));
                return Ok(Steps::none());
            }
            planned => planned?,
        };
        let facts = HostFacts::of(&on_host);
        let version = facts.kubelet_version.map_or_else(|| draft.running_version(), Ok)?;
        let apiserver = draft.cluster.version().await?;
        // A failed upgrade may always go back to where it began.
        if earlier.is_none() && apiserver.has_outrun(version.series()) {
            let detail =
                format!("the restore point has {version}, over three minors behind the apiserver's {apiserver}");
            return Err(Problem::blocked(detail, "use `nodeagent upgrade --to VERSION` instead"));
        }
        if let Some(restore_point) =
            facts.restore_point.or(earlier.as_ref().map(|earlier| earlier.restore_point.clone()))
        {
            draft.record.restore_point = restore_point;
        }
        draft.record.plan.title = format!("roll {name} back to {version}");
        let restarts_kubelet = on_host.effect() >= Effect::Disrupts;
        if !restarts_kubelet {
            check_was_not_reset(draft).await?;
        }
        if earlier.is_none() && !restarts_kubelet && facts.packages_differ == Some(false) {
            draft.plan().notes.push(format!("{name} is already as it was before its last upgrade"));
            draft.plan().warnings.extend(on_host.warnings);
            return Ok(Steps::none());
        }
        draft.take_remarks(&on_host);
        // Nothing may hold up the rescue of a node whose upgrade has failed.
        if earlier.is_none() && draft.running_version().is_ok_and(|runs| runs.series() != version.series()) {
            check_static_pods(draft).await?;
        }
        let was_replaced = |earlier: &Record| {
            Self::of(earlier).is_some() || earlier.facts.follows_failure || earlier.has_begun::<Replace>()
        };
        // The job that failed has left the pods there, and a kubelet that it broke could not end them.
        let has_kept_pods = earlier.is_some()
            && !marks::is_hidden(&draft.node)
            && (marks::has(&draft.node) || earlier.as_ref().is_some_and(Record::has_begun::<Mark>));
        let mut steps = Steps::new(match restarts_kubelet {
            true if has_kept_pods || (self.spares_pods && draft.running_version()?.series() == version.series()) => {
                sparing::under_pods(draft, version).await?
            }
            true => Impact::Drains,
            false if earlier.as_ref().is_some_and(was_replaced) => Impact::TouchesNetwork,
            false => Impact::None,
        });
        steps.then(RestoreHost {});
        let is_untouched = !restarts_kubelet && !earlier.as_ref().is_some_and(was_replaced);
        steps.ending = if is_untouched { Ending::AsBefore } else { Ending::At(version) };
        steps.may_be_sick = true;
        Ok(steps)
    }

    fn examples() -> Vec<Self> {
        vec![Self::default()]
    }

    fn is_same(&self, _: &Self) -> bool {
        true
    }

    fn gives_up(&self, unfinished: Family) -> bool {
        unfinished == Family::Upgrade
    }
}
