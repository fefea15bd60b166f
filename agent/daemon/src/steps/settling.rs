//! Knowing that a control plane is back for good. Being healthy now is not enough: a kubelet that has just started may
//! yet replace every static pod, and a leader that ends with them has no successor until its Lease runs out.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use nodeagent_engine::{Action, Notes, StepResult};
use nodeagent_host::{
    Host,
    control_plane::{COMPONENTS, manifest},
    kubelet,
};
use nodeagent_proto::{Effect, Problem, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{sync::Mutex, time::Instant};

use super::{DONE, MINUTE, Machine, control_plane::check_health, patiently};

const LEADERS: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];
/// A new leader starts its controllers and fills their caches in less.
const LEADING_FOR_SECONDS: i64 = 4;

/// A kubelet's very first word on a pod is that it is ready. It takes that back a moment later, until it has probed it.
const HOLDING_FOR: Duration = Duration::from_secs(4);

/// When each of [`LEADERS`] last renewed its Lease.
type Renewals = Vec<Timestamp>;

/// Whether the kubelet that runs now has taken these containers for its own pods', and has probed them itself.
fn has_adopted(pods: &Value, component: &str, node: &str, containers: &BTreeSet<String>) -> bool {
    let is_named = |pod: &&Value| {
        pod["metadata"]["name"] == format!("{component}-{node}") && pod["metadata"]["namespace"] == "kube-system"
    };
    let is_adopted = |status: &Value| {
        let id = status["containerID"].as_str().and_then(|id| id.rsplit('/').next());
        status["ready"] == true && id.is_some_and(|id| containers.contains(id))
    };
    let pod = pods["items"].as_array().into_iter().flatten().find(is_named);
    let statuses = pod.and_then(|pod| pod["status"]["containerStatuses"].as_array());
    statuses.is_some_and(|all| !all.is_empty() && all.iter().all(is_adopted))
}

/// `None` while it is lacking, and where it cannot be had, as with leader election off.
async fn evidence(host: &Host, containers: &BTreeSet<String>) -> Option<Renewals> {
    let node = kubelet::membership(&host.paths).ok()??.node_name;
    // A mirror pod may still have the word of the kubelet before.
    let pods = host.apiserver.read_as_admin(&format!("api/v1/nodes/{node}/proxy/pods")).await.ok()?;
    let mut own = COMPONENTS.into_iter().filter(|component| manifest(&host.paths, component).exists());
    own.all(|component| has_adopted(&pods, component, &node, containers)).then_some(())?;
    let mut renewals = Vec::new();
    for leader in LEADERS {
        let path = format!("apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{leader}");
        let lease = host.apiserver.read_as_admin(&path).await.ok()?;
        let time = |name: &str| lease["spec"][name].as_str()?.parse::<Timestamp>().ok();
        let (acquired, renewed) = time("acquireTime").zip(time("renewTime"))?;
        renewals.push((renewed.duration_since(acquired).as_secs() >= LEADING_FOR_SECONDS).then_some(renewed)?);
    }
    Some(renewals)
}

struct Streak {
    containers: BTreeSet<String>,
    since: Instant,
    /// The first that were seen in it, and when. They may be a dead leader's last.
    renewals: Option<(Renewals, Instant)>,
}

/// Waits until the same containers have been healthy while every leader has renewed its Lease, or else for all of `span`.
async fn until_settled<F: Future<Output = Result<(BTreeSet<String>, Option<Renewals>)>>>(
    span: Duration,
    notes: &Notes,
    check: impl Fn() -> F,
) -> Result<()> {
    let streak = Mutex::new(None::<Streak>);
    let is_settled = || async {
        let mut streak = streak.lock().await;
        let (earlier, (containers, renewals)) = (streak.take(), check().await?);
        let earlier = earlier.filter(|earlier| earlier.containers == containers);
        let (since, first) = earlier.map_or((Instant::now(), None), |earlier| (earlier.since, earlier.renewals));
        let have_renewed = (first.as_ref().zip(renewals.as_ref())).is_some_and(|((first, at), now)| {
            at.elapsed() >= HOLDING_FOR && first.iter().zip(now).all(|(first, now)| first != now)
        });
        *streak =
            Some(Streak { containers, since, renewals: renewals.map(|now| first.unwrap_or((now, Instant::now()))) });
        if have_renewed {
            notes.say("the kubelet has taken its control plane over, and the controllers have their leaders");
        } else if since.elapsed() < span {
            return Err(Problem::failed(format!(
                "the control plane has yet to show its leaders at work, or to run unchanged for {} s",
                span.as_secs()
            )));
        }
        Ok(())
    };
    patiently(MINUTE * 10, notes, is_settled).await
}

#[derive(Serialize, Deserialize)]
pub struct AwaitControlPlane {}

impl Action for AwaitControlPlane {
    type Context = Machine;
    const NAME: &'static str = "await-control-plane";

    fn summary(&self) -> String {
        "Wait until this node's etcd member and apiserver serve, and stay up".into()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn deadline(&self) -> Duration {
        MINUTE * 15
    }

    async fn run(&self, Machine { host, .. }: &Machine, notes: &Notes) -> StepResult {
        let check = || async {
            let containers = check_health(host).await?;
            let renewals = evidence(host, &containers).await;
            Ok((containers, renewals))
        };
        until_settled(host.runtime.settling_time(), notes, check).await?;
        DONE
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// At each second, `running` gives the one healthy container, if any, and `renewed` the leader's last renewal.
    async fn seconds_to_settle(
        running: impl Fn(u64) -> Option<u64>,
        renewed: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64> {
        let started = Instant::now();
        let check = || async {
            let second = started.elapsed().as_secs();
            let id = running(second).ok_or_else(|| Problem::failed("etcd is not running"))?;
            Ok(([id.to_string()].into(), renewed(second).map(|at| vec![Timestamp::from_second(at as i64).unwrap()])))
        };
        until_settled(Duration::from_secs(20), &Notes::new(|_| ()), check).await.map(|()| started.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn with_no_evidence_a_restart_or_a_lapse_begins_the_wait_again() {
        let none = |_| None;
        assert_eq!(seconds_to_settle(|_| Some(1), none).await.unwrap(), 20);
        assert!((25..=27).contains(&seconds_to_settle(|second| Some(u64::from(second >= 5)), none).await.unwrap()));
        let lapse = seconds_to_settle(|second| (!(10..15).contains(&second)).then_some(1), none);
        assert!((35..=37).contains(&lapse.await.unwrap()));
        let crash_loop = seconds_to_settle(|second| Some(second / 10), none).await;
        assert!(crash_loop.unwrap_err().detail.contains("unchanged for 20 s"));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_leader_that_renews_while_the_containers_last_ends_it_sooner() {
        let alive = |second| Some(second / 2);
        assert!((4..=5).contains(&seconds_to_settle(|_| Some(1), alive).await.unwrap()));
        assert_eq!(seconds_to_settle(|_| Some(1), |_| Some(0)).await.unwrap(), 20);
        assert!((10..=12).contains(&seconds_to_settle(|second| Some(second.min(6)), alive).await.unwrap()));
    }

    #[test]
    fn a_container_that_the_kubelet_has_not_probed_or_is_about_to_replace_is_not_adopted() {
        let adopted = |statuses| {
            let pod = json!({"metadata": {"name": "etcd-cp", "namespace": "kube-system"}, "status": {"containerStatuses": statuses}});
            has_adopted(&json!({"items": [pod]}), "etcd", "cp", &["a".into()].into())
        };
        let status = |id, ready| json!([{"containerID": format!("containerd://{id}"), "ready": ready}]);
        assert_eq!(
            [status("a", true), status("a", false), status("b", true), json!(null)].map(adopted),
            [true, false, false, false]
        );
    }
}
