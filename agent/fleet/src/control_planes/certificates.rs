//! Renewing certificates: control planes one at a time, and then the kubelets that have not renewed their own.

use std::path::PathBuf;

use futures::future::join_all;
use nodeagent_client::Client;
use nodeagent_pki::Role;
use nodeagent_proto::{Code, Intent, NodeRole, OperationRequest, Plan, Problem, Result};
use serde::Serialize;

use super::{
    login,
    operate::{Observer, Outline, operate, preview, within_budget},
};
use crate::{Agents, Cluster, ask_each, cluster::token, for_each, random_name};

/// Their pods go on running, and most are NotReady already.
const KUBELETS_AT_ONCE: usize = 16;

type IsDue<'a> = &'a (dyn Fn(&str) -> bool + Sync);

struct Node {
    name: String,
    agent: Client,
    plan: Plan,
}

impl Node {
    fn has(&self, fact: &str) -> bool {
        self.plan.facts.get(fact).is_some_and(|value| value == "true")
    }
}

pub struct Renewal {
    pub outline: Outline,
    control_planes: Vec<Node>,
    workers: Vec<Node>,
    /// Nodes that could not be asked, or have refused. They do not hold up the rest.
    left_out: Vec<(String, Problem)>,
    agents: Agents,
    /// It need not answer yet.
    cluster: Result<Cluster>,
}

#[derive(Default, Serialize)]
pub struct Renewed {
    pub nodes: Vec<String>,
    /// A new one, if yours had expired.
    pub kubeconfig: Option<PathBuf>,
    #[serde(skip)]
    pub failures: Vec<(String, Problem)>,
}

impl Renewal {
    pub async fn plan(agents: Agents, cluster: Result<Cluster>, targets: &[(String, Result<Client>)]) -> Self {
        let look = async |(name, agent): &(String, Result<Client>)| {
            let agent = agent.clone()?;
            let is_control_plane = agent.status().await?.membership.is_some_and(|it| it.role == NodeRole::ControlPlane);
            let intent =
                if is_control_plane { Intent::RenewCertificates {} } else { Intent::RenewKubelet { endpoint: None } };
            let plan = preview(&agent, &intent.into()).await?;
            Ok::<_, Problem>((is_control_plane, Node { name: name.clone(), agent, plan }))
        };
        let (mut control_planes, mut workers, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
        for ((name, _), found) in targets.iter().zip(ask_each(targets, look).await) {
            match found {
                Ok((true, node)) => control_planes.push(node),
                Ok((false, node)) => match node.plan.check_runnable() {
                    Ok(()) => workers.extend((!node.plan.steps.is_empty()).then_some(node)),
                    Err(problem) => left_out.push((name.clone(), problem)),
                },
                Err(problem) => left_out.push((name.clone(), problem)),
            }
        }
        control_planes.sort_by_key(|node| node.has("is_serving"));
        let mut this =
            Self { outline: Outline::new("renew certificates"), control_planes, workers, left_out, agents, cluster };
        this.describe();
        this
    }

    fn login_has_expired(&self) -> bool {
        self.cluster.as_ref().is_ok_and(|cluster| cluster.known_as.login_has_expired)
    }

    fn gets_login(&self) -> bool {
        self.login_has_expired()
            && self.agents.identity.principal.role == Role::Admin
            && !self.control_planes.is_empty()
    }

    fn describe(&mut self) {
        let (gets_login, login_has_expired, outline) = (self.gets_login(), self.login_has_expired(), &mut self.outline);
        self.control_planes.iter().for_each(|node| outline.add(&node.name, &node.plan));
        let down: Vec<_> = self.control_planes.iter().filter(|it| !it.has("is_serving")).map(|it| &*it.name).collect();
        if !down.is_empty() {
            outline.plan.notes.push(format!(
                "These do not serve, and go first and together, as etcd needs them to: {}",
                down.join(", ")
            ));
        } else if self.control_planes.len() == 1 {
            outline
                .plan
                .notes
                .push("Unless there is another control plane, the API is away for a moment; pods go on".into());
        }
        if gets_login {
            outline.steps.push("Fetch a new admin's kubeconfig, since yours has expired".into());
        } else if login_has_expired {
            let advice = "Your kubeconfig has expired. An admin who renews a control plane gets a new one, which kubelets need too";
            outline.plan.warnings.push(advice.into());
        }
        self.workers.iter().for_each(|node| outline.add(&node.name, &node.plan));
        outline
            .plan
            .warnings
            .extend(self.left_out.iter().map(|(name, problem)| format!("{name} is left out: {problem}")));
        if outline.steps.is_empty() {
            outline.plan.blockers.extend(self.left_out.iter().map(|(name, problem)| problem.clone().during(name)));
            outline
                .plan
                .notes
                .push("Nothing to do: a worker's kubelet renews its own, and none has fallen behind".into());
        }
    }

    fn working_cluster(&self) -> Result<&Cluster> {
        let expired = Problem::new(Code::Forbidden, "your kubeconfig has expired")
            .remedy("have an admin run `nodeagent certs renew --all`");
        if self.login_has_expired() { Err(expired) } else { self.cluster.as_ref().map_err(Clone::clone) }
    }

    /// One outcome for each, in their order. One that was down and stays so holds up nobody.
    async fn renew_control_planes(&self, is_due: IsDue<'_>, observer: Observer<'_>) -> Vec<Result<()>> {
        let request = Intent::RenewCertificates {}.into();
        let renew = async |node: &Node| operate(&node.name, &node.agent, &request, observer).await.map(drop);
        let (serving, down): (Vec<_>, Vec<_>) = self.control_planes.iter().partition(|node| node.has("is_serving"));
        let mut outcomes = join_all(down.iter().copied().map(renew)).await;
        if serving.is_empty() {
            return outcomes;
        }
        let one_at_a_time = async {
            for node in &serving {
                if !is_due(&node.name) {
                    return Err(Problem::new(Code::Busy, "its turn has passed"));
                }
                outcomes.push(renew(node).await);
                if let Some(Err(_)) = outcomes.last() {
                    return Err(Problem::failed(format!("not renewed, since {} has failed", node.name)));
                }
            }
            Ok(())
        };
        let rest = within_budget(self.working_cluster(), &self.agents, observer, one_at_a_time).await;
        outcomes.resize(self.control_planes.len(), rest);
        outcomes
    }

    async fn renew_kubelets(&self, cluster: Result<Cluster>, observer: Observer<'_>) -> Result<Vec<Result<()>>> {
        let (id, mut request) = (random_name(6), OperationRequest::from(Intent::RenewKubelet { endpoint: None }));
        let needs_token = self.workers.iter().any(|node| node.has("needs_token"));
        let cluster = needs_token.then_some(cluster).transpose()?.map(|cluster| cluster.patient(|_| {}));
        if let Some(cluster) = &cluster {
            // A proxy on the node itself may need its kubelet.
            request.intent = Intent::RenewKubelet { endpoint: Some(token::discovery(cluster).await?.endpoint) };
            request.token = Some(token::ensure(cluster, &id, "kubelets that have expired").await?);
        }
        let renew = async |node: &Node| operate(&node.name, &node.agent, &request, observer).await.map(drop);
        let outcomes = for_each(&self.workers, KUBELETS_AT_ONCE, renew).await;
        if let Some(cluster) = &cluster {
            token::delete(cluster, &id).await?;
        }
        Ok(outcomes)
    }

    pub async fn run(self, observer: Observer<'_>) -> Result<Renewed> {
        self.run_while(&|_| true, observer).await
    }

    /// `is_due` is asked before each control plane that serves, since the budget may have been long in coming.
    pub async fn run_while(mut self, is_due: IsDue<'_>, observer: Observer<'_>) -> Result<Renewed> {
        let mut done = Renewed { failures: std::mem::take(&mut self.left_out), ..Renewed::default() };
        let mut outcomes = self.renew_control_planes(is_due, observer).await;
        let renewed = self.control_planes.iter().zip(&outcomes).find(|(_, outcome)| outcome.is_ok());
        let cluster = match (&self.cluster, &self.agents.identity.dir, renewed) {
            (Ok(old), Some(home), Some((node, _))) if self.gets_login() => {
                let file = login::fetch(&node.agent, &old.known_as, home).await?;
                Cluster::connect(Some(done.kubeconfig.insert(file)), None).await
            }
            (_, _, None) if !outcomes.is_empty() => Err(Problem::failed("no control plane has been renewed")),
            _ => self.working_cluster().cloned(),
        };
        let no_token =
            |problem: Problem| vec![Err(problem.during("making a token for its kubelet")); self.workers.len()];
        outcomes.extend(self.renew_kubelets(cluster, observer).await.unwrap_or_else(no_token));
        for (node, outcome) in self.control_planes.into_iter().chain(self.workers).zip(outcomes) {
            match outcome {
                Ok(()) => done.nodes.push(node.name),
                Err(problem) => done.failures.push((node.name, problem)),
            }
        }
        Ok(done)
    }
}
