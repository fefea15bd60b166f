//! What would fail at a later minor, found before the first change.

use nodeagent_host::{deprecated_apis, removed_options};
use nodeagent_proto::{Code, Plan, Problem, Result, id};

use super::Planner;

/// More than there have been minors of kubeadm's present configuration.
const LONGEST_PATH: usize = 16;

impl Planner<'_> {
    /// Each must be on offer.
    pub(super) async fn check_later_versions(&self, plan: &mut Plan) -> Result<()> {
        if self.later_versions.len() > LONGEST_PATH {
            return Err(Problem::invalid(format!("over {LONGEST_PATH} later versions are named"), "name fewer"));
        }
        for version in self.later_versions {
            match self.host.packages.resolve(version).await {
                Err(problem) if problem.code == Code::VersionUnavailable => plan.blockers.push(problem),
                resolved => drop(resolved?),
            }
        }
        Ok(())
    }

    pub(super) async fn check_removed_options(&self, plan: &mut Plan, target: (u32, u32)) -> Result<()> {
        let config = self.host.apiserver.cluster_config().await?;
        for removed in removed_options::in_use(&self.host.paths, &config, target)? {
            let (major, minor) = removed.series;
            let detail =
                format!("{} {major}.{minor} would not start: it no longer has {}", removed.component, removed.what);
            let problem =
                Problem::blocked(detail, format!("take it out of {}, then run the same command again", removed.place));
            self.require_unless_ignored(plan, Err(problem.finding(id::STATIC_POD_CANNOT_START)));
        }
        Ok(())
    }

    pub(super) async fn check_removed_apis(&self, plan: &mut Plan, target: (u32, u32)) {
        let unknown = |whose: String, problem: Problem| {
            let detail = format!("it is not known which removed APIs {whose} is asked for: {problem}");
            Err(Problem::blocked(detail, format!("fix that, or add --ignore-finding {}", id::REMOVED_API_IN_USE))
                .finding(id::REMOVED_API_IN_USE))
        };
        let all = match deprecated_apis::of_each_apiserver(self.host).await {
            Ok(all) => all,
            Err(problem) => return self.require_unless_ignored(plan, unknown("the cluster".into(), problem)),
        };
        for (address, calls) in all {
            let whose = format!("the apiserver at {address}");
            let calls = match calls {
                Ok(calls) => calls,
                Err(problem) => {
                    self.require_unless_ignored(plan, unknown(whose, problem));
                    continue;
                }
            };
            let start =
                calls.since.map(|at| format!(" on {}", at.strftime("%Y-%m-%d at %H:%M UTC"))).unwrap_or_default();
            let removed: Vec<_> = calls.apis.iter().filter(|(series, _)| *series <= target).collect();
            if removed.is_empty() {
                let (major, minor) = target;
                plan.notes.push(format!(
                    "Since its start{start}, {whose} has had no call of an API that {major}.{minor} lacks"
                ));
            }
            for ((major, minor), api) in removed {
                let problem = Problem::blocked(
                    format!("{major}.{minor} removes {api}, which {whose} has been asked for since its start{start}"),
                    format!(
                        "move its callers, which the audit log marks with k8s.io/removed-release; then restart that apiserver, which forgets them, or add --ignore-finding {}",
                        id::REMOVED_API_IN_USE
                    ),
                );
                self.require_unless_ignored(plan, Err(problem.finding(id::REMOVED_API_IN_USE)));
            }
        }
    }
}
