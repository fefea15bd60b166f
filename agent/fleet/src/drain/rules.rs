//! Which pods a drain removes, skips or refuses: kubectl's filters, in kubectl's order.

use jiff::Timestamp;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{ResourceExt, api::ListParams};
use nodeagent_proto::{Problem, Result};

use super::Options;
use crate::{
    Cluster,
    cluster::pods::{controller, full_name, is_finished, is_mirror, volumes},
};

pub(super) fn is_given_up_on(pod: &Pod, options: &Options) -> bool {
    let overdue =
        pod.metadata.deletion_timestamp.as_ref().map(|deleted| Timestamp::now().duration_since(deleted.0).as_secs());
    let overdue = overdue.and_then(|seconds| u64::try_from(seconds).ok());
    options.skip_wait_for_delete_seconds > 0
        && overdue.is_some_and(|seconds| seconds > options.skip_wait_for_delete_seconds)
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Remove,
    Skip,
    /// What the pod is, and the flag that would allow it.
    Refuse(&'static str, &'static str),
}

fn judge(pod: &Pod, daemonset_exists: bool, options: &Options) -> Verdict {
    let is_live = !is_finished(pod);
    if is_given_up_on(pod, options) {
        return Verdict::Skip;
    }
    if is_live && controller(pod).is_some_and(|owner| owner.kind == "DaemonSet") {
        match daemonset_exists {
            true if options.ignore_daemonsets => return Verdict::Skip,
            true => return Verdict::Refuse("belongs to a DaemonSet", "--ignore-daemonsets"),
            false if options.force => {}
            false => return Verdict::Refuse("belongs to a DaemonSet that no longer exists", "--force"),
        }
    }
    if is_mirror(pod) {
        Verdict::Skip
    } else if is_live && volumes(pod).any(|volume| volume.empty_dir.is_some()) && !options.delete_emptydir_data {
        Verdict::Refuse("has emptyDir data, which would be deleted", "--delete-emptydir-data")
    } else if is_live && controller(pod).is_none() && !options.force {
        Verdict::Refuse("is a bare pod, which nothing would recreate", "--force")
    } else {
        Verdict::Remove
    }
}

#[derive(Default)]
pub(super) struct Sorted {
    pub removed: Vec<Pod>,
    pub skipped: Vec<Pod>,
    pub refusals: Vec<Problem>,
}

pub(super) async fn sort_pods(cluster: &Cluster, node: &str, options: &Options) -> Result<Sorted> {
    let filter = ListParams { label_selector: options.pod_selector.clone(), ..ListParams::default() };
    let pods = cluster.list(&cluster.all(), filter.fields(&format!("spec.nodeName={node}"))).await?;
    sort(cluster, pods, options).await
}

pub(super) async fn sort(cluster: &Cluster, pods: Vec<Pod>, options: &Options) -> Result<Sorted> {
    let mut sorted = Sorted::default();
    for pod in pods {
        let daemonset_exists = match controller(&pod).filter(|owner| owner.kind == "DaemonSet") {
            Some(owner) => {
                let api = cluster.within::<DaemonSet>(&pod.namespace().unwrap_or_default());
                let look = async { cluster.get(&api, &owner.name).await.map(|set| set.is_some()) };
                cluster.recently(format!("{}/{}", api.resource_url(), owner.name), look).await?
            }
            None => false,
        };
        match judge(&pod, daemonset_exists, options) {
            Verdict::Remove => sorted.removed.push(pod),
            Verdict::Skip => sorted.skipped.push(pod),
            Verdict::Refuse(what, flag) => {
                sorted.refusals.push(Problem::blocked(
                    format!("pod {} {what}", full_name(&pod)),
                    format!("add {flag} to go on regardless"),
                ));
            }
        }
    }
    Ok(sorted)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(owner: Option<&str>, phase: &str, empty_dir: bool) -> Pod {
        let owners: Vec<_> = owner
            .iter()
            .map(|kind| json!({"apiVersion": "v1", "kind": kind, "name": "o", "uid": "u", "controller": true}))
            .collect();
        let volumes: Vec<_> = empty_dir.then(|| json!({"name": "v", "emptyDir": {}})).into_iter().collect();
        let pod = json!({"metadata": {"ownerReferences": owners}, "spec": {"containers": [], "volumes": volumes}, "status": {"phase": phase}});
        serde_json::from_value(pod).unwrap()
    }

    fn flag_needed(pod: &Pod, daemonset_exists: bool, options: &Options) -> &'static str {
        match judge(pod, daemonset_exists, options) {
            Verdict::Remove => "removed",
            Verdict::Skip => "skipped",
            Verdict::Refuse(_, flag) => flag,
        }
    }

    #[test]
    fn pods_are_filtered_as_kubectl_does() {
        let none = Options::default();
        let all = Options { force: true, ignore_daemonsets: true, delete_emptydir_data: true, ..none.clone() };
        for (pod, daemonset_exists, without_flags, with_flags) in [
            (pod(Some("Anything"), "Running", false), false, "removed", "removed"),
            (pod(Some("DaemonSet"), "Running", true), true, "--ignore-daemonsets", "skipped"),
            (pod(Some("DaemonSet"), "Running", false), false, "--force", "removed"),
            (pod(Some("DaemonSet"), "Failed", false), true, "removed", "removed"),
            (pod(None, "Running", true), false, "--delete-emptydir-data", "removed"),
            (pod(None, "Pending", false), false, "--force", "removed"),
            (pod(None, "Succeeded", true), false, "removed", "removed"),
        ] {
            assert_eq!(flag_needed(&pod, daemonset_exists, &none), without_flags);
            assert_eq!(flag_needed(&pod, daemonset_exists, &all), with_flags);
        }
        let mut mirror = pod(None, "Running", true);
        mirror.annotations_mut().insert("kubernetes.io/config.mirror".into(), String::new());
        assert_eq!(flag_needed(&mirror, false, &none), "skipped");
    }
}
