//! Telling the settings' webhook of each Rollout that has stalled: once, or twice if the leader dies just then.

use std::time::Duration;

use jiff::SignedDuration;
use nodeagent_fleet::rollout::HttpHeader;
use nodeagent_proto::{Context, Problem, Result, causes};
use serde_json::{Value, json};

use crate::{controller::Controller, resources::STALLED, settings::Endpoint};

const CALLING: &str = "WebhookFailed";
/// Its value is the time of the stall that has been told.
const TOLD: &str = "nodeagent.internal/notified";

/// No error quotes the URL, which is often the secret.
async fn post(webhook: &Endpoint, body: &Value) -> Result<()> {
    let client =
        reqwest::Client::builder().timeout(Duration::from_secs(10)).redirect(reqwest::redirect::Policy::none());
    let client = if webhook.url.trim().starts_with("http:") { client.tls_certs_only([]) } else { client };
    let request = client.build().context("setting up TLS")?.post(webhook.url.trim()).json(body);
    let request =
        webhook.headers()?.into_iter().fold(request, |request, HttpHeader(name, value)| request.header(name, value));
    let answer = request
        .send()
        .await
        .map_err(|error| Problem::failed(format!("the webhook does not answer: {}", causes(&error.without_url()))))?;
    answer
        .status()
        .is_success()
        .then_some(())
        .ok_or_else(|| Problem::failed(format!("the webhook answers {}", answer.status())))
}

impl Controller {
    pub(crate) async fn notify(&self) {
        let Some(webhook) = self.settings.webhook.as_ref().filter(|_| !self.memory().is_waiting(CALLING, self.now()))
        else {
            return;
        };
        let tell_all = async {
            // Whoever has aborted one knows.
            for rollout in self.view().rollouts.iter().map(|seen| &seen.resource) {
                let stall = rollout.status.conditions.holding(STALLED);
                let Some(stall) = stall.filter(|it| it.reason != "Aborted") else { continue };
                let since = stall.last_transition_time.to_string();
                if rollout.annotation(TOLD) != Some(&since) {
                    let text = format!("nodeagent: Rollout {} has stalled. {}", rollout.name(), stall.message);
                    post(webhook, &json!({"text": text, "rollout": rollout.name(), "reason": stall.reason, "since": since, "status": rollout.status})).await?;
                    rollout.patch(&self.cluster, json!({"metadata": {"annotations": {TOLD: since}}})).await?;
                    // The next look must see that annotation.
                    self.reconcile().await?;
                }
            }
            Ok(())
        };
        let outcome = tell_all.await;
        self.memory().note(CALLING, outcome, self.now(), SignedDuration::from_mins(10));
    }
}
