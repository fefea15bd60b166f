//! One pass over the resources. It starts nothing on any node.

use std::sync::Arc;

use nodeagent_fleet::rollout::{self as engine, RolloutMeta};
use nodeagent_proto::{Problem, Result};
use serde_json::json;

use crate::{
    controller::Controller,
    driver::inputs,
    resources::{READY, Resource, Rollout, STALLED, Spec, State},
    rollout_status::{Circumstances, status},
    view::{Seen, View},
};

/// In the engine's record, where a person's command has their name.
const BY_SPEC: &str = "its resource";
const MISSING_FOR: jiff::SignedDuration = jiff::SignedDuration::from_secs(30);

impl Controller {
    /// Passes `spec.state` on to the engine. A person's pause is theirs to end.
    async fn steer(&self, resource: Option<&Rollout>, header: &RolloutMeta, view: &View) -> Result<()> {
        let (cluster, id) = (&self.cluster, &header.id);
        let state = resource.map_or(Some(State::Abort), |it| it.spec.as_ref().ok().map(|spec| spec.state));
        let steered = match (state, header.phase) {
            (_, phase) if phase.is_final() => return Ok(()),
            _ if resource.is_some_and(|it| view.restored_since(it.created()).is_some()) => {
                engine::abort(cluster, id, "a restore").await
            }
            (Some(State::Abort), _) => engine::abort(cluster, id, BY_SPEC).await,
            (Some(State::Pause | State::Plan), engine::Phase::Running | engine::Phase::Stopped) => {
                engine::pause(cluster, id, BY_SPEC).await
            }
            (Some(State::Run), engine::Phase::Paused) if header.steered_by.as_deref() == Some(BY_SPEC) => {
                engine::unpause(cluster, id, BY_SPEC).await
            }
            _ => return Ok(()),
        };
        // It may have ended meanwhile.
        steered
            .map(drop)
            .or_else(|problem| if problem.code == nodeagent_proto::Code::Blocked { Ok(()) } else { Err(problem) })
    }

    /// A CRD that has been deleted has taken its resources along. An apiserver that is starting may say so for a moment.
    async fn list<S: Spec>(&self) -> Result<Vec<Resource<S>>> {
        let (listed, now) = (Resource::list(&self.cluster).await, self.now());
        let missing = &mut self.memory().missing_since;
        match listed {
            Err(problem) if problem.code == nodeagent_proto::Code::NotFound => {
                if now < *missing.entry(S::KIND).or_insert(now) + MISSING_FOR { Err(problem) } else { Ok(Vec::new()) }
            }
            listed => listed.inspect(|_| _ = missing.remove(S::KIND)),
        }
    }

    pub(crate) async fn read(&self) -> Result<View> {
        // Before the resources: a record must not seem to have lost one that was made a moment ago.
        let mut headers = engine::headers(&self.cluster).await?;
        headers.retain(|header| header.resource.is_some());
        let (mut policies, resources) = tokio::try_join!(self.list(), self.list())?;
        let mut view = View { policy: policies.pop(), restore: self.memory().restore.clone(), ..View::default() };
        for header in &headers {
            self.steer(resources.iter().find(|it| it.id() == header.id), header, &view).await?;
        }
        for mut resource in resources {
            let is_open = !resource.status.phase.is_final();
            let stored = match if is_open { engine::stored(&self.cluster, &resource.id()).await } else { Ok(None) } {
                // One damaged record must not stop all other work.
                Err(problem) if problem.code == nodeagent_proto::Code::Storage => {
                    resource.spec = Err(problem);
                    None
                }
                stored => stored?,
            };
            view.rollouts.push(Seen { resource, stored: stored.map(Arc::new) });
        }
        Ok(View { headers, ..view })
    }

    pub(crate) async fn write_rollout_statuses(&self, view: &mut View) -> Result<()> {
        // Twice, since the phase of one Rollout may hold another.
        for at in (0..view.rollouts.len()).chain(0..view.rollouts.len()) {
            let (seen, now) = (&view.rollouts[at], self.now());
            if seen.phase().is_final() {
                continue;
            }
            let (uid, before) = (seen.resource.uid(), seen.resource.status.clone());
            let after = {
                let memory = self.memory();
                let around = Circumstances {
                    attempt: memory
                        .attempts
                        .get(uid)
                        .filter(|it| it.inputs == inputs(seen, view, now) || memory.driving.as_deref() == Some(uid)),
                    hold: view.hold(uid, now),
                    is_driven: memory.driving.as_deref() == Some(uid),
                    is_restored: view.restored_since(seen.resource.created()).is_some(),
                };
                status(seen, &around, now)
            };
            let resource = &mut view.rollouts[at].resource;
            resource.set_status(&self.cluster, after).await?;
            if let Some(ready) = resource.status.conditions.get(READY).filter(|_| resource.status.phase != before.phase)
            {
                let problem = resource.status.conditions.holding(STALLED).map(|it| Problem::failed(&it.message));
                let text = if problem.is_some() { "stalled" } else { &ready.message };
                self.cluster.announce_on(resource.reference(), &ready.reason, text, problem.as_ref()).await;
            }
        }
        Ok(())
    }

    /// An edit of the policy has every node's repositories asked again.
    fn publish(&self, view: &View) {
        let spec = view.policy.as_ref().and_then(|policy| policy.spec.as_ref().ok());
        let (asked_for, mut memory) = (crate::digest(&json!(spec)), self.memory());
        if memory.offers_for != asked_for {
            (memory.offers_for, memory.newest_patch) = (asked_for, None);
            memory.facts.values_mut().for_each(|facts| facts.offers = None);
            memory.forget(crate::survey::UPDATES_UNKNOWN);
        }
        memory
            .attempts
            .retain(|uid, _| view.rollouts.iter().any(|seen| seen.resource.uid() == uid && !seen.phase().is_final()));
        memory.wound_down.retain(|id| view.headers.iter().any(|header| header.id == *id));
        memory.view = Some(Arc::new(view.clone()));
    }

    /// Steers the engine as the resources say, lets the policy make and end Rollouts, and writes every status.
    pub(crate) async fn reconcile(&self) -> Result<()> {
        let _one_at_a_time = self.reconciling.lock().await;
        // What the policy changes is read back, so that no work goes by what it has just ended.
        let mut rounds = 0..4;
        let mut view = loop {
            let mut view = self.read().await?;
            self.write_rollout_statuses(&mut view).await?;
            self.publish(&view);
            if rounds.next().is_none() || !(self.follow_policy(&view).await? | self.follow_repairs(&view).await?) {
                break view;
            }
        };
        self.write_policy_status(&mut view).await?;
        self.publish(&view);
        let is_urgent = self.due_fix(&view).is_some()
            || !self.due_renewals(&view).is_empty()
            || self
                .due_rollouts(&view)
                .iter()
                .any(|seen| seen.is_repair() && view.hold(seen.resource.uid(), self.now()).is_none());
        let mut memory = self.memory();
        (memory.is_urgent, memory.reconciled) = (is_urgent, Some(self.now()));
        Ok(())
    }
}
