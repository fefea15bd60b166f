//! Replacement pods that wait for a drained node, and that the scheduler touches just as it returns.

use nodeagent_fleet::rollout::{Local, Pace};
use serde_json::{Value, json};

use crate::fleet::{Fleet, reboot, stages};

async fn is_renewed_after(mut change: Value) -> bool {
    let fleet = Fleet::of(1).await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true});
    let named = |name: &str| json!({"name": name, "namespace": "default", "ownerReferences": [owner]});
    let waits = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let status = json!({"phase": "Pending", "conditions": [waits]});
    fleet.objects.apply("pods", json!({"metadata": named("old"), "spec": {"nodeName": "w1", "containers": []}}));
    fleet.objects.apply("pods", json!({"metadata": named("new"), "spec": {"containers": []}, "status": status}));
    change["metadata"] = named("new");
    fleet.objects.apply_before_eviction(change);
    assert_eq!(stages(&fleet.run(reboot(), Pace::default(), Local::default()).await), "w1 done");
    fleet.objects.get("pods", "new").is_none()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_that_still_waits_is_renewed_and_one_that_was_placed_is_not() {
    assert!(is_renewed_after(json!({"status": {"message": "another reason"}})).await);
    assert!(!is_renewed_after(json!({"spec": {"nodeName": "w1"}})).await);
}
