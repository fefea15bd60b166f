//! Getting the controller into a cluster with no registry. The same command brings it up to date.

pub(crate) mod manifests;

use std::{io::Read, path::Path, time::Duration};

use k8s_openapi::{
    ByteString,
    api::{
        apps::v1::Deployment,
        authorization::v1::{ResourceAttributes, SelfSubjectAccessReview},
        core::v1::Pod,
    },
};
use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
};
use manifests::{CRDS, MANAGED_BY, NAME, RBAC, REJOIN, REJOIN_FLAG, VERSION_LABEL, apply, items};
use nodeagent_fleet::{
    Agents, CONTROLLER_NAMESPACE, Cluster, ask_each,
    cluster::{lease, nodes},
    etcd::backup_key,
    rollout::CONTROLLER_LEASE,
    trust::{self, identities::some_names},
};
use nodeagent_pki::{Authority, Identity, Role};
use nodeagent_proto::{Code, Context, Plan, Problem, Result, VERSION, Version, without_bom};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    homes,
    nodes::{NodeView, Nodes},
    settings::{self, Settings},
};

const START_LIMIT: Duration = Duration::from_secs(180);

/// What is left out stays as it is.
#[derive(Default)]
pub struct Request<'a> {
    pub settings: Option<&'a Path>,
    pub may_rejoin: Option<bool>,
    /// A directory with an operator's identity, in place of one that is issued here.
    pub identity: Option<&'a Path>,
    /// For the Helm chart, which brings the rest.
    pub identity_only: bool,
}

enum Credential {
    Ready(Box<Identity>),
    ToIssue,
}

pub struct Installation<'a> {
    /// Its title and remarks.
    pub plan: Plan,
    pub steps: Vec<String>,
    cluster: &'a Cluster,
    agents: &'a Agents,
    nodes: Nodes,
    credential: Credential,
    settings: Option<String>,
    may_rejoin: bool,
    identity_only: bool,
}

pub(crate) async fn deployment(cluster: &Cluster) -> Result<Option<Deployment>> {
    cluster.get(&cluster.within(CONTROLLER_NAMESPACE), NAME).await
}

pub(crate) fn is_ours(deployment: &Deployment) -> bool {
    deployment.labels().get(MANAGED_BY).is_some_and(|by| by == "nodeagent")
}

fn may_rejoin(deployment: &Deployment) -> bool {
    let containers = deployment.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| &pod.containers);
    containers.flat_map(|container| container.args.iter().flatten()).any(|argument| argument == REJOIN_FLAG)
}

pub(crate) async fn all_nodes(cluster: &Cluster) -> Result<Nodes> {
    Ok(nodes::list(cluster, None).await?.iter().map(|node| (node.name_any(), NodeView::of(node).into())).collect())
}

/// Nobody may grant what they do not hold, so it takes a cluster's admin.
pub(crate) async fn check_is_cluster_admin(cluster: &Cluster) -> Result<()> {
    let (mut review, every) = (SelfSubjectAccessReview::default(), Some("*".to_owned()));
    review.spec.resource_attributes =
        Some(ResourceAttributes { group: every.clone(), resource: every.clone(), verb: every, ..Default::default() });
    let (api, options) = (cluster.all::<SelfSubjectAccessReview>(), PostParams::default());
    let answer = cluster.read("asking what this kubeconfig may do", || api.create(&options, &review)).await?;
    let refusal =
        || Problem::new(Code::Forbidden, "this kubeconfig is not a cluster admin's").remedy("use one that is");
    answer.status.is_some_and(|status| status.allowed).then_some(()).ok_or_else(refusal)
}

fn read_settings(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file).and_then(|file| file.take(settings::LIMIT_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| {
        Problem::invalid(format!("{}: {error}", file.display()), "name a YAML file that you can read")
    })?;
    if bytes.len() as u64 > settings::LIMIT_BYTES {
        let detail = format!("{} is over the limit of {} KiB", file.display(), settings::LIMIT_BYTES >> 10);
        return Err(Problem::invalid(detail, "name a file of the controller's settings"));
    }
    let text = without_bom(&bytes);
    Settings::parse(&text).map(|_| text)
}

async fn credential(cluster: &Cluster, own: &Identity, given: Option<&Path>) -> Result<Credential> {
    if let Some(dir) = given {
        let identity = Identity::load(dir)?;
        if identity.principal.role != Role::Operator || identity.principal.fleet != own.principal.fleet {
            return Err(Problem::invalid(
                format!("{} is not the identity of an operator of this fleet", dir.display()),
                "give one that is",
            ));
        }
        return identity.check_current().map(|()| Credential::Ready(identity.into()));
    }
    match trust::controller::load(cluster).await.ok().flatten() {
        Some(held) if trust::controller::is_fit(&held, own)? => Ok(Credential::Ready(held.informed_by(own).into())),
        _ => Authority::load(own.dir.as_deref().unwrap_or(Path::new("."))).map(|_| Credential::ToIssue).map_err(
            |problem| {
                let remedy = format!("{}; or give --identity DIR", problem.remedy.as_deref().unwrap_or_default());
                problem.remedy(remedy)
            },
        ),
    }
}

async fn apply_the_rest(cluster: &Cluster, may_rejoin: bool) -> Result<()> {
    apply(cluster, &[items(CRDS)?, items(RBAC)?].concat()).await?;
    if may_rejoin {
        apply(cluster, &items(REJOIN)?).await?
    } else {
        manifests::delete(cluster, &items(REJOIN)?).await?
    }
    apply(cluster, &manifests::workload(may_rejoin)?).await
}

/// After a `self-update`: gives a controller of an earlier release this one's CRDs and rights. Says whether it did.
pub async fn refresh(cluster: &Cluster) -> Result<bool> {
    let version = |it: &Deployment| Version::within(it.labels().get(VERSION_LABEL)?);
    match deployment(cluster).await?.filter(|it| is_ours(it) && version(it) < Version::within(VERSION)) {
        Some(found) => apply_the_rest(cluster, may_rejoin(&found)).await.map(|()| true),
        None => Ok(false),
    }
}

impl<'a> Installation<'a> {
    /// Changes nothing.
    pub async fn plan(cluster: &'a Cluster, agents: &'a Agents, request: Request<'_>) -> Result<Self> {
        let settings = request.settings.map(read_settings).transpose()?;
        check_is_cluster_admin(cluster).await?;
        let found = deployment(cluster).await?;
        let mut this = Self {
            plan: Plan::new(if found.is_some() { "update the controller" } else { "install the controller" }),
            steps: Vec::new(),
            nodes: all_nodes(cluster).await?,
            credential: credential(cluster, &agents.identity, request.identity).await?,
            may_rejoin: request.may_rejoin.unwrap_or(found.as_ref().is_some_and(may_rejoin)),
            identity_only: request.identity_only,
            cluster,
            agents,
            settings,
        };
        if found.as_ref().is_some_and(|it| !is_ours(it)) && !this.identity_only {
            this.plan.blockers.push(Problem::blocked(
                "the controller there was installed by Helm, or by hand",
                "update it the same way, or add --identity-only",
            ));
        }
        let installed = found.as_ref().and_then(|it| Version::within(it.labels().get(VERSION_LABEL)?));
        if let Some(newer) = installed.filter(|it| Some(*it) > Version::within(VERSION) && !this.identity_only) {
            this.plan.blockers.push(Problem::blocked(
                format!("the controller is of release {newer}, and this command of {VERSION}"),
                "use that version",
            ));
        }
        this.describe().await;
        Ok(this)
    }

    async fn describe(&mut self) {
        let all: Vec<_> = self.nodes.values().collect();
        let ask = async |node: &&std::sync::Arc<NodeView>| {
            self.agents.client(&node.name, node.address.as_deref())?.identity().await
        };
        let answers = ask_each(&all, ask).await;
        let silent: Vec<_> =
            all.iter().zip(&answers).filter(|(_, answer)| answer.is_err()).map(|(node, _)| &*node.name).collect();
        if !silent.is_empty() {
            let names = some_names(silent.iter().copied());
            self.plan.warnings.push(format!(
                "No agent answers on {names}. The controller reports such nodes, and cannot maintain them"
            ));
        }
        self.steps.push(format!(
            "Make the namespaces nodeagent-system and {CONTROLLER_NAMESPACE}, under Pod Security restricted"
        ));
        self.steps.push(match &self.credential {
            Credential::Ready(identity) => format!(
                "Store its identity: operator {}, until {}",
                identity.principal.name,
                identity.expires.strftime("%Y-%m-%d")
            ),
            Credential::ToIssue => {
                "Issue it an operator's identity, `controller`, which lasts as long as the fleet's CA".into()
            }
        });
        self.steps.extend(self.settings.as_ref().map(|_| "Store its settings".into()));
        if self.identity_only {
            return;
        }
        let mut homes = homes::candidates(&self.nodes);
        homes.retain(|node| !silent.contains(&&*node.name));
        match homes.len() {
            0 => self.plan.blockers.push(Problem::blocked(
                "no node can run it: that takes a Ready Linux node with containerd, an agent and no taint but a control plane's",
                "run `nodeagent adopt --all`, or install the Helm chart",
            )),
            1 => self.plan.warnings.push(format!("Only {} can run it, so it cannot drain that node", homes[0].name)),
            _ => {}
        }
        let names = some_names(homes.iter().take(homes::WANTED).map(|node| &*node.name));
        self.steps.push(format!("Have the agents of {names} give containerd an image of their own program"));
        self.steps.push("Apply the two CRDs and its RBAC".into());
        self.steps.push("Run two replicas, and wait until one leads".into());
        if self.may_rejoin {
            self.plan.warnings.push("It may make bootstrap tokens, and so read every Secret in kube-system".into());
        }
        self.plan.notes.push("It changes no node until there is a MaintenancePolicy or a Rollout".into());
    }

    /// Says what it is waiting for, if anything.
    async fn why_not_running(&self) -> Result<Option<String>> {
        let found = deployment(self.cluster).await?.unwrap_or_default();
        let (status, wanted) = (found.status.unwrap_or_default(), found.spec.and_then(|spec| spec.replicas));
        let is_whole =
            [status.replicas, status.updated_replicas, status.available_replicas].iter().all(|count| *count == wanted);
        if is_whole && status.observed_generation == found.metadata.generation {
            return Ok((!lease::is_held(self.cluster, CONTROLLER_LEASE).await?).then(|| "no replica leads".into()));
        }
        let pods = self.cluster.list::<Pod>(&self.cluster.within(CONTROLLER_NAMESPACE), ListParams::default()).await?;
        let of_pods = pods.into_iter().filter_map(|pod| pod.status).find_map(|status| {
            let waiting = status.container_statuses.into_iter().flatten().find_map(|it| it.state?.waiting?.message);
            waiting.or(status
                .conditions
                .into_iter()
                .flatten()
                .find_map(|it| it.message.filter(|_| it.status != "True")))
        });
        let refused =
            status.conditions.into_iter().flatten().find(|it| it.type_ == "ReplicaFailure").and_then(|it| it.message);
        Ok(Some(refused.or(of_pods).unwrap_or("its pods are starting".into())))
    }

    /// Wherever it stops, the same command does the rest.
    pub async fn run(self, say: impl Fn(&str)) -> Result<()> {
        let (cluster, own) = (self.cluster, &self.agents.identity);
        if !self.identity_only {
            say(&format!("the image is on {}", homes::keep(cluster, self.agents, &self.nodes).await?.join(", ")));
        }
        apply(cluster, &manifests::namespaces()).await?;
        let identity = match &self.credential {
            Credential::Ready(identity) => (**identity).clone(),
            Credential::ToIssue => trust::controller::issue(own.dir.as_deref().unwrap_or(Path::new(".")))?,
        };
        trust::controller::store(cluster, &identity).await?;
        if let Some(text) = &self.settings {
            let mut secret = manifests::secret(settings::SECRET);
            secret["data"] = json!({settings::KEY: serde_json::to_value(ByteString(text.clone().into())).context("encoding the settings")?});
            apply(cluster, &[secret]).await?;
        }
        // An operator cannot give a control plane the backup key. One that is away says so at its first backup.
        for node in self.nodes.values().filter(|node| node.is_control_plane) {
            let _ =
                async { backup_key::offer(own, &self.agents.client(&node.name, node.address.as_deref())?).await }.await;
        }
        if self.identity_only {
            return Ok(());
        }
        apply_the_rest(cluster, self.may_rejoin).await?;
        let (started, mut said) = (Instant::now(), String::new());
        while let Some(why) = self.why_not_running().await? {
            if started.elapsed() > START_LIMIT {
                let remedy =
                    format!("see `kubectl -n {CONTROLLER_NAMESPACE} logs deploy/{NAME}`, and run the same command");
                return Err(Problem::new(Code::Timeout, format!("the controller does not start: {why}")).remedy(remedy));
            }
            if why != said && started.elapsed() > Duration::from_secs(15) {
                say(&format!("waiting: {why}"));
                said = why;
            }
            sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }
}
