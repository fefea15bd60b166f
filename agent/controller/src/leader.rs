//! What the leader does, and how often.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::StreamExt;
use jiff::SignedDuration;
use kube::{
    ResourceExt,
    runtime::watcher::{self, Event},
};
use nodeagent_engine::on_heap;
use nodeagent_fleet::cluster::{
    nodes::{self, Node},
    watch,
};
use nodeagent_proto::Result;
use tokio::time::{sleep, timeout};

use crate::{
    controller::Controller,
    homes,
    nodes::{NodeView, Nodes},
    resources::{Policy, Rollout, explain},
};

const SECOND: Duration = Duration::from_secs(1);
/// Windows open, and the engine's records change, with no news.
const RECONCILE_EVERY: Duration = Duration::from_secs(5);

async fn every(pause: impl Fn() -> Duration, work: impl AsyncFn()) -> Infallible {
    loop {
        on_heap(|| work()).await;
        sleep(pause()).await;
    }
}

fn log(what: &str, outcome: Result<()>) {
    outcome.unwrap_or_else(|problem| tracing::warn!("{what}: {}", explain(&problem)));
}

impl Controller {
    fn see(&self, name: &str, now: Option<Arc<NodeView>>) {
        let mut memory = self.memory();
        let before = memory.nodes.get(name).cloned();
        if before == now {
            return;
        }
        let gist = |it: &Arc<NodeView>| (it.is_marked, it.is_ready, it.version, it.containerd, it.address.clone());
        let nodes = Arc::make_mut(&mut memory.nodes);
        match &now {
            Some(now) => nodes.insert(name.into(), now.clone()),
            None => nodes.remove(name),
        };
        if now.is_none() {
            memory.facts.remove(name);
        } else if before.as_ref().map(gist) != now.as_ref().map(gist) {
            memory.outdate(name);
        }
        self.news.notify_one();
    }

    pub(crate) fn see_all(&self, listed: Nodes) {
        let gone: Vec<_> = self.nodes().keys().filter(|name| !listed.contains_key(*name)).cloned().collect();
        gone.iter().for_each(|name| self.see(name, None));
        listed.into_iter().for_each(|(name, node)| self.see(&name, Some(node)));
        self.memory().has_listed_nodes = true;
    }

    async fn watch_nodes(&self) -> Infallible {
        let (mut events, mut listed) =
            (watch::events(self.cluster.all::<Node>(), watcher::Config::default()), Nodes::new());
        loop {
            match events.next().await {
                Some(Ok(Event::Init)) => listed.clear(),
                Some(Ok(Event::InitApply(node))) => drop(listed.insert(node.name_any(), Arc::new(NodeView::of(&node)))),
                Some(Ok(Event::InitDone)) => self.see_all(std::mem::take(&mut listed)),
                Some(Ok(Event::Apply(node))) => self.see(&node.name_any(), Some(Arc::new(NodeView::of(&node)))),
                Some(Ok(Event::Delete(node))) => self.see(&node.name_any(), None),
                Some(Err(error)) => tracing::debug!("watching nodes: {error}"),
                None => sleep(SECOND).await,
            }
        }
    }

    /// Only for the news: each reconcile lists them afresh, so none goes by a cache that lacks its own last write.
    async fn watch_resources(&self) -> Infallible {
        let apis = [Policy::api(&self.cluster), Rollout::api(&self.cluster)];
        let mut events = futures::stream::select_all(apis.map(|api| watch::events(api, watcher::Config::default())));
        loop {
            if let Some(Ok(_)) = events.next().await {
                self.news.notify_one();
            }
        }
    }

    async fn rest(&self) {
        sleep(SECOND / 2).await;
        let _ = timeout(RECONCILE_EVERY, self.news.notified()).await;
    }

    /// One piece of the work that may disrupt, the most pressing first. Says whether there was any.
    async fn work(&self) -> bool {
        let view = self.view();
        let (rollouts, renewals) = (self.due_rollouts(&view), self.due_renewals(&view));
        if let Some(aborted) = self.due_wind_down(&view) {
            let _tried_again_later = self.wind_down(&aborted).await;
        } else if let Some(seen) = rollouts.first().filter(|seen| seen.has_nodes_in_flight()) {
            self.attend(seen).await;
        } else if !renewals.is_empty() {
            on_heap(|| self.renew(&renewals)).await;
        } else if let Some(due) = self.due_fix(&view) {
            on_heap(|| self.fix(&due)).await;
        } else if let Some(seen) = rollouts.first() {
            self.attend(seen).await;
        } else {
            return false;
        }
        true
    }

    /// Nothing is begun unless the resources have just been read.
    async fn reconcile_and_work(&self) {
        if let Err(problem) = on_heap(|| self.reconcile()).await {
            log("reconciling", Err(problem));
            return sleep(RECONCILE_EVERY).await;
        }
        let meanwhile = async {
            loop {
                self.rest().await;
                log("reconciling", on_heap(|| self.reconcile()).await);
            }
        };
        let has_worked = tokio::select! { biased; has_worked = self.work() => has_worked, never = meanwhile => never };
        if has_worked { sleep(SECOND / 10).await } else { self.rest().await }
    }

    async fn keep_homes(&self) {
        let outcome = homes::keep(&self.cluster, &self.agents, &self.nodes()).await.map(drop);
        self.memory().note("NoHome", outcome, self.now(), SignedDuration::ZERO);
    }

    /// Until it is dropped, which is as safe as a crash.
    pub async fn lead(&self, has_own_image: bool) -> Infallible {
        let survey = async |has_asked: bool| {
            if has_asked {
                self.news.notify_one();
            }
        };
        // Each marked node costs a read.
        let for_conditions = || SECOND * (1 + self.nodes().values().filter(|node| node.is_marked).count() as u32 / 20);
        let all = async {
            while !self.memory().has_listed_nodes {
                sleep(SECOND / 10).await;
            }
            self.look_for_restore().await;
            tokio::select! {
                never = every(|| Duration::ZERO, async || self.reconcile_and_work().await) => never,
                never = every(|| SECOND, async || survey(self.check_health().await).await) => never,
                never = every(|| SECOND, async || survey(self.check_offers().await).await) => never,
                never = every(for_conditions, async || log("setting conditions", self.publish_conditions().await)) => never,
                never = every(|| SECOND, async || self.back_up().await) => never,
                never = every(|| SECOND, async || self.notify().await) => never,
                never = every(|| SECOND * 30, async || self.keep_homes().await), if has_own_image => never,
            }
        };
        tokio::select! {
            never = all => never,
            never = self.watch_nodes() => never,
            never = self.watch_resources() => never,
        }
    }

    /// All that [`Self::lead`] does, in turn, until nothing is left to do at this time. For a caller that sets the clock.
    pub async fn settle(&self) -> Result<()> {
        loop {
            let listed = nodes::list(&self.cluster, None).await?;
            self.see_all(listed.iter().map(|node| (node.name_any(), Arc::new(NodeView::of(node)))).collect());
            let has_checked = self.check_health().await;
            on_heap(|| self.reconcile()).await?;
            if has_checked | on_heap(|| self.check_offers()).await {
                continue;
            }
            on_heap(|| self.back_up()).await;
            on_heap(|| self.notify()).await;
            self.publish_conditions().await?;
            let meanwhile = every(|| SECOND / 5, async || log("reconciling", self.reconcile().await));
            if !tokio::select! { biased; has_worked = on_heap(|| self.work()) => has_worked, never = meanwhile => match never {} }
            {
                return on_heap(|| self.reconcile()).await;
            }
        }
    }
}
