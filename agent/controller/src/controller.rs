//! The leader's means, which every part of the controller shares.

use std::sync::{Arc, Mutex, MutexGuard};

use jiff::Timestamp;
use nodeagent_client::Client;
use nodeagent_fleet::{
    Agents, Cluster,
    etcd::{keepers::Keepers, shelf::Shelf},
    lock,
    rollout::RolloutRunner,
};
use nodeagent_proto::Result;
use tokio::sync::Notify;

use crate::{
    nodes::{NodeView, Nodes},
    settings::Settings,
    view::{Memory, View},
};

/// Windows, freezes, cool-downs and ages all go by it, so that a test can play a year.
pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

/// One term of a leader.
pub struct Controller {
    pub(crate) cluster: Cluster,
    pub(crate) agents: Agents,
    pub(crate) settings: Settings,
    pub(crate) may_rejoin: bool,
    pub(crate) clock: Clock,
    pub(crate) memory: Arc<Mutex<Memory>>,
    /// Something has changed that a reconcile should see.
    pub(crate) news: Arc<Notify>,
    pub(crate) reconciling: tokio::sync::Mutex<()>,
    pub(crate) runner: Mutex<Option<Arc<RolloutRunner>>>,
}

impl Controller {
    pub fn new(cluster: Cluster, agents: Agents, settings: Settings, may_rejoin: bool, clock: Clock) -> Self {
        let cluster = cluster.patient(|text| tracing::debug!("{text}"));
        Self {
            cluster,
            agents,
            settings,
            may_rejoin,
            clock,
            memory: Arc::default(),
            news: Arc::default(),
            reconciling: Default::default(),
            runner: Mutex::default(),
        }
    }

    /// After its work has been dropped: lets the next leader take a rollout over at once.
    pub async fn release(&self) {
        let runner = lock(&self.runner).take();
        if let Some(runner) = runner {
            runner.release().await;
        }
    }

    pub(crate) fn now(&self) -> Timestamp {
        (self.clock)()
    }

    pub(crate) fn memory(&self) -> MutexGuard<'_, Memory> {
        lock(&self.memory)
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.memory().view.clone().unwrap_or_default()
    }

    pub(crate) fn nodes(&self) -> Arc<Nodes> {
        self.memory().nodes.clone()
    }

    pub(crate) fn agent(&self, node: &NodeView) -> Result<Client> {
        self.agents.client(&node.name, node.address.as_deref())
    }

    pub(crate) fn shelf(&self) -> Result<Shelf> {
        let keepers = || Keepers::few(&self.agents, self.nodes().values().map(|node| node.remembered()).collect());
        Ok(self.settings.shelf()?.kept_by(keepers))
    }
}
