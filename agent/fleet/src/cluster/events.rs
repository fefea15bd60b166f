//! Kubernetes Events on a Node, which `kubectl describe node` shows.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::{ObjectMeta, PostParams};
use nodeagent_proto::{Problem, redact};

use crate::{Cluster, random_name};

impl Cluster {
    /// A courtesy: nothing fails, or waits long, for want of an Event.
    pub async fn announce(&self, node: &str, reason: &str, text: &str, problem: Option<&Problem>) {
        // The name stands for the uid, as in the kubelet's own Events, so they outlast a recreated Node.
        let (kind, name) = (Some("Node".into()), Some(node.to_owned()));
        let subject = ObjectReference { kind, uid: name.clone(), name, ..ObjectReference::default() };
        self.announce_on(subject, reason, text, problem).await;
    }

    /// The same, on any object that has no namespace.
    pub async fn announce_on(&self, subject: ObjectReference, reason: &str, text: &str, problem: Option<&Problem>) {
        let message = problem.map_or(text.to_owned(), |problem| format!("{text}: {problem}"));
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { name: Some(format!("nodeagent.{}", random_name(16))), ..ObjectMeta::default() },
            involved_object: subject,
            reason: Some(reason.into()),
            message: Some(redact(&message).chars().take(1000).collect()),
            type_: Some(if problem.is_some() { "Warning" } else { "Normal" }.into()),
            source: Some(EventSource { component: Some("nodeagent".into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        let api = self.within::<Event>("default");
        let _ = tokio::time::timeout(Duration::from_secs(2), api.create(&PostParams::default(), &event)).await;
    }
}
