//! Replacement pods that wait for a drained node, and that the scheduler touches just as it returns.

use nodeagent_fleet::rollout::{Local, Pace};
use serde_json::{Value, json};

use crate::fleet::{Fleet, reboot, stages};

async fn is_renewed_after(changes: &[Value]) -> bool {
    let fleet = Fleet::of(1).await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true});
    let named = |name: &str| json!({"name": name, "namespace": "default", "ownerReferences": [owner]});
    let waits = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let status = json!({"phase": "Pending", "conditions": [waits]});
    fleet.objects.apply("pods", json!({"metadata": named("old"), "spec": {"nodeName": "w1", "containers": []}}));
    fleet.objects.apply("pods", json!({"metadata": named("new"), "spec": {"containers": []}, "status": status}));
    for mut change in changes.iter().cloned() {
        change["metadata"]["name"] = json!("new");
        fleet.objects.apply_before_eviction(change);
    }
    assert_eq!(stages(&fleet.run(reboot(), Pace::default(), Local::default()).await), "w1 done");
    fleet.objects.get("pods", "new").is_none()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_that_still_waits_is_renewed_within_three_tries() {
    let rewritten = vec![json!({"status": {"message": "another reason"}}); 3];
    assert!(is_renewed_after(&rewritten[..2]).await);
    assert!(!is_renewed_after(&rewritten).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_that_was_placed_or_replaced_is_left_alone() {
    assert!(!is_renewed_after(&[json!({"spec": {"nodeName": "w1"}})]).await);
    assert!(!is_renewed_after(&[json!({"metadata": {"uid": "a-successor"}})]).await);
}
