//! A job while it is being planned.

use k8s_openapi::api::core::v1::{Node, Pod};
use nodeagent_client::Client;
use nodeagent_proto::{Intent, Plan, Problem, Result, State, Status, Version, kubelet_version};
use tokio::sync::OnceCell;

use super::{
    family::Family,
    options::{DisruptionOptions, PlanContext},
    record::Record,
};
use crate::{Agents, Cluster, cluster::nodes};

/// All that a kind of job plans from, and the plan so far. Planning changes nothing outside this.
pub struct Draft {
    pub cluster: Cluster,
    pub agents: Agents,
    pub name: String,
    /// As the cluster has it; as the earlier job saved it, if it has been deleted since; or else just the name.
    pub node: Node,
    pub node_exists: bool,
    /// The node's last job, if that failed or is being given up.
    pub earlier: Option<Record>,
    /// `None` also for marks that do not say whose they are.
    pub earlier_family: Option<Family>,
    /// That job left the node out of service.
    pub holds_node: bool,
    pub options: DisruptionOptions,
    pub refresh_daemonsets: bool,
    pub context: PlanContext,
    /// The kind gives its plan a title, and adds notes, warnings and blockers. The envelope adds the steps.
    pub record: Record,
    pub(super) host: OnceCell<Result<Status>>,
    pub(super) pods: OnceCell<Result<Vec<Pod>>>,
}

impl Draft {
    pub fn plan(&mut self) -> &mut Plan {
        &mut self.record.plan
    }

    pub fn agent(&self) -> Result<Client> {
        self.agents.client(&self.name, self.record.before.address.as_deref())
    }

    /// The agent is asked once.
    pub async fn host(&self) -> Result<Status> {
        self.host.get_or_init(async || self.agent()?.status().await).await.clone()
    }

    /// Those on the node, which are listed once.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        self.pods.get_or_init(|| nodes::pods(&self.cluster, &self.name)).await.clone()
    }

    /// Takes over what the agent has to say about its own part.
    pub fn take_remarks(&mut self, on_host: &Plan) {
        let plan = self.plan();
        plan.notes.extend(on_host.notes.clone());
        plan.warnings.extend(on_host.warnings.clone());
        plan.blockers.extend(on_host.blockers.clone());
    }

    /// For a job that is one host operation: the agent's plan, whose title, remarks and facts become the job's.
    pub async fn ask_agent_to_plan(&mut self, intent: &Intent) -> Result<Plan> {
        let on_host = self.agent()?.plan(&intent.clone().into()).await?;
        self.record.plan.title = format!("{} on {}", on_host.title, self.name);
        self.record.plan.facts.extend(on_host.facts.clone());
        self.take_remarks(&on_host);
        Ok(on_host)
    }

    pub fn running_version(&self) -> Result<Version> {
        self.record.before.kubelet_version.ok_or_else(|| {
            Problem::blocked(format!("{} has never reported a kubelet version", self.name), "use `nodeagent join`")
        })
    }

    /// What a restart of the kubelet brings up, which after a pin is not what runs now.
    pub async fn installed_version(&self) -> Result<Version> {
        kubelet_version(&self.host().await?.packages).map_or_else(|| self.running_version(), Ok)
    }

    /// For a job whose record was lost: whether the agent's journal shows that this step of it succeeded.
    pub async fn was_done_before_record_was_lost(&self, step: &str) -> Result<bool> {
        let Some(lost) = self.earlier.as_ref().filter(|earlier| earlier.facts.is_recovered) else { return Ok(false) };
        let operation = self.agent()?.operation_with_key(&lost.key(step)).await?;
        Ok(operation.is_some_and(|operation| operation.progress.state == State::Succeeded))
    }
}
