//! From names, selectors and addresses to agents.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::future::OptionFuture;
use nodeagent_client::Client;
use nodeagent_daemon::Host;
use nodeagent_fleet::{
    Agents, Cluster, ask_each,
    cluster::{
        KnownAs,
        nodes::{self, Node, Summary},
    },
    deeds,
    inventory::{self, Inventory, Remembered},
};
use nodeagent_pki::Identity;
use nodeagent_proto::{Code, Deed, LOCAL_SOCKET, Problem, Result, Status, Unavailable, Unit};

use crate::{
    args::{Global, ManagementAccess, Nodes, Targets, UnitName},
    render, ui,
};

#[derive(Clone)]
pub struct Target {
    pub name: String,
    /// The fleet, and the address that the Node gives. `None` is this machine.
    remote: Option<(Arc<Agents>, Option<String>)>,
    /// How a later command names it.
    pub spelling: String,
}

impl Target {
    pub fn is_local(&self) -> bool {
        self.remote.is_none()
    }

    pub fn fleet(&self) -> Option<&Agents> {
        self.remote.as_ref().map(|(fleet, _)| &**fleet)
    }

    /// Made anew for each use, so that a large fleet's connections close as its answers come in.
    pub fn client(&self) -> Result<Client> {
        match &self.remote {
            Some((fleet, address)) => fleet.client(&self.name, address.as_deref()),
            None => Client::local(Path::new(LOCAL_SOCKET)),
        }
    }
}

pub fn home() -> PathBuf {
    let set = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    set("NODEAGENT_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".config/nodeagent"))
}

fn warn_of_expiry(identity: &Identity) -> Result<()> {
    let both = [
        ("the fleet's CA", identity.root_facts()?, "replace it with `nodeagent identity rotate`"),
        ("your certificate", identity.facts()?, "`nodeagent identity renew` renews it, where the CA's key is"),
    ];
    if let Some((subject, facts, remedy)) = both.into_iter().find(|(_, facts, _)| facts.is_expiring()) {
        ui::warn(&format!("{subject} expires in {}; {remedy}", render::since(facts.not_after)));
    }
    Ok(())
}

impl Global {
    /// Fails at once if the apiserver has failed this command before.
    pub async fn cluster(&self) -> Result<Cluster> {
        self.outage.get().cloned().map_or(Ok(()), Err)?;
        self.connect().await
    }

    pub async fn connect(&self) -> Result<Cluster> {
        let connect = || Cluster::connect(self.kubeconfig.as_deref(), self.context.as_deref());
        self.connection.get_or_init(connect).await.clone()
    }

    async fn remembered(&self) -> Option<Inventory> {
        let cluster = match self.connect().await {
            Ok(cluster) => cluster.known_as,
            Err(_) => KnownAs::in_kubeconfig(self.kubeconfig.as_deref(), self.context.as_deref()).await?,
        };
        Inventory::load(&home(), &cluster)
    }

    /// The cluster's nodes as they are remembered, and else as it lists them. `None` where `--agent` names some instead.
    pub async fn inventory(&self) -> Result<Option<Inventory>> {
        match self.remembered().await {
            None if self.agents.is_empty() => Inventory::take(&self.cluster().await?).await.map(Some),
            known => Ok(known),
        }
    }

    /// After a command that has used its cluster. A failure costs only the memory.
    pub async fn remember_nodes(&self, is_due: bool) {
        if let (Some(Ok(cluster)), None) = (self.connection.get(), self.outage.get()) {
            let home = home();
            tokio::select! {
                _ = Inventory::refresh(&home, cluster, is_due) => {}
                _ = inventory::outage(cluster) => {}
            }
        }
    }

    pub fn fleet(&self) -> Result<Agents> {
        let agents = self.fleet_quietly()?;
        warn_of_expiry(&agents.identity).map(|()| agents)
    }

    /// For what needs no identity: without one, the login stands in.
    pub fn own_name(&self) -> String {
        let certified = self.fleet_quietly().map(|agents| agents.identity.principal.name);
        certified.ok().or(std::env::var("USER").ok()).unwrap_or("someone".into())
    }

    /// Puts what has been done through the apiserver into the audit. Each deed comes with its node's address.
    pub async fn record(&self, done: &[(Option<String>, Deed)]) {
        if done.is_empty() || !Identity::exists(&home()) {
            return;
        }
        let cluster = self.connection.get().and_then(|connected| connected.as_ref().ok());
        let unrecorded = match self.fleet_quietly() {
            Ok(agents) => deeds::record(cluster, &agents, done).await,
            Err(problem) => Some(problem),
        };
        unrecorded.iter().for_each(|problem| ui::warn(&format!("that is done, but is in no audit: {problem}")));
    }

    /// For a command that may have no use for it.
    pub fn fleet_quietly(&self) -> Result<Agents> {
        let home = home();
        if !Identity::exists(&home) {
            return Err(Problem::new(Code::Certificate, format!("there is no identity in {}", home.display()))
                .remedy("point NODEAGENT_HOME at yours, or start a new fleet with `nodeagent init`"));
        }
        let identity = Identity::load(&home)?;
        identity.check_current()?;
        let proxy = self.proxy.as_deref().filter(|url| !url.is_empty()).map(str::parse).transpose()?;
        Ok(Agents::new(identity).at(self.agents.iter().cloned().collect(), proxy))
    }
}

impl ManagementAccess {
    /// `None` with neither flag.
    pub async fn connect(&self, global: &Global) -> Result<Option<Cluster>> {
        let (file, context) = (self.management_kubeconfig.as_deref(), self.management_context.as_deref());
        if file.is_none() && context.is_none() {
            return Ok(None);
        }
        let connected = Cluster::connect(file.or(global.kubeconfig.as_deref()), context).await;
        connected.map(Some).map_err(|problem| problem.remedy("check --management-kubeconfig and --management-context"))
    }

    /// Has the command's cluster know where its Machines are. It comes before the first use of that.
    pub async fn attach(&self, global: &Global) -> Result<()> {
        let Some(management) = self.connect(global).await? else { return Ok(()) };
        let mut cluster = Cluster::connect(global.kubeconfig.as_deref(), global.context.as_deref()).await?;
        cluster.management = Some(Arc::new(management));
        global.connection.set(Ok(cluster)).map_err(|_| Problem::failed("the cluster is in use already"))
    }
}

impl Nodes {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.selector.is_none() && !self.all
    }

    pub fn unique_names(&self) -> Vec<String> {
        let mut seen = std::collections::HashSet::new();
        self.names.iter().filter(|name| seen.insert(*name)).cloned().collect()
    }

    /// With nothing named, every node.
    pub async fn find(&self, cluster: &Cluster) -> Result<Vec<Node>> {
        match self.unique_names().as_slice() {
            [] => nodes::list(cluster, self.selector.as_deref()).await,
            names => futures::future::try_join_all(names.iter().map(|name| nodes::get(cluster, name))).await,
        }
    }

    /// Takes `node w1` as kubectl does, unless some Node is called that.
    pub async fn without_kind(mut self, cluster: &Cluster) -> Self {
        if let Some(first) = self.names.first().filter(|first| ["node", "nodes", "no"].contains(&first.as_str()))
            && nodes::get(cluster, first).await.is_err_and(|problem| problem.code == Code::NotFound)
        {
            self.names.remove(0);
        }
        self
    }

    pub async fn resolve(&self, cluster: &Cluster) -> Result<Vec<Summary>> {
        Ok(self.find(cluster).await?.iter().map(Summary::of).collect())
    }

    /// From memory, if the apiserver cannot say.
    async fn locate(&self, global: &Global, agents: &Agents) -> Result<Vec<Remembered>> {
        let known = global.remembered().await;
        let ask = async {
            let cluster = global.cluster().await?;
            let is_whole = OptionFuture::from(known.as_ref().map(|known| known.check_is_not_emptied(&cluster)));
            tokio::select! {
                (is_whole, found) = futures::future::join(is_whole, self.resolve(&cluster)) => is_whole.transpose().and(found),
                problem = inventory::outage(&cluster), if known.is_some() => Err(problem),
            }
        };
        let (problem, known) = match (ask.await, known) {
            (Ok(found), _) => return Ok(found.into_iter().map(Into::into).collect()),
            // The apiserver has answered, unless it is the login that has failed.
            (Err(problem), Some(known))
                if matches!(problem.code, Code::Unreachable | Code::Forbidden) || global.connect().await.is_err() =>
            {
                (problem, known)
            }
            (Err(problem), _) => return Err(problem),
        };
        if global.outage.set(problem.clone().code(Code::Unreachable)).is_ok() {
            ui::warn(&format!("{problem}; going by its nodes as they were {} ago", render::since(known.seen)));
        }
        let found = known.select(&self.unique_names(), self.selector.as_deref())?;
        known.check_are_its_own(agents, &found).await.map(|()| found)
    }

    pub fn check_given(&self) -> Result<()> {
        if self.is_empty() {
            Err(Problem::invalid("no node is named", "give a node's name, -l SELECTOR or --all"))
        } else {
            Ok(())
        }
    }
}

impl Targets {
    pub fn is_empty(&self, global: &Global) -> bool {
        self.nodes.is_empty() && global.agents.is_empty() && !self.local
    }

    /// With no target, a reading command looks at this machine.
    pub async fn to_read(&self, global: &Global) -> Result<Vec<Target>> {
        if self.local && !global.agents.is_empty() {
            return Err(Problem::invalid("--local and --agent name different machines", "give one of them"));
        }
        if self.local || self.is_empty(global) {
            return Ok(vec![Target { name: nodeagent_daemon::hostname(), remote: None, spelling: "--local".into() }]);
        }
        let fleet = Arc::new(global.fleet()?);
        let names =
            if self.nodes.is_empty() { fleet.addresses.keys().cloned().collect() } else { self.nodes.unique_names() };
        let (direct, in_cluster): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| fleet.addresses.contains_key(name));
        let mut found: Vec<_> = direct.into_iter().map(|name| (name, None)).collect();
        if found.is_empty() || !in_cluster.is_empty() {
            let nodes = Nodes { names: in_cluster, ..self.nodes.clone() }.locate(global, &fleet).await?;
            found.extend(nodes.into_iter().map(|node| (node.name, node.address)));
        }
        let target = |(name, address): (String, Option<String>)| Target {
            remote: Some((fleet.clone(), address)),
            spelling: fleet.addresses.get(&name).map_or(name.clone(), |address| format!("--agent {name}={address}")),
            name,
        };
        Ok(found.into_iter().map(target).collect())
    }

    /// A unit that is named outright must be the one that each target has: `stop rke2-agent` never stops a server.
    pub async fn check_have(&self, name: UnitName, global: &Global) -> Result<Unit> {
        let Some(own) = name.own else { return Ok(name.unit) };
        let check = async |target: &Target| {
            let status = status_of(target).await.map_err(|problem| problem.during(&target.name))?;
            let has = status.distribution.map_or("kubelet".into(), |found| found.unit);
            let lacks = || {
                Problem::blocked(format!("{} runs {has}, and not {own}", target.name), "name that unit, or other nodes")
            };
            (has == own).then_some(()).ok_or_else(lacks)
        };
        ask_each(&self.to_read(global).await?, check).await.into_iter().collect::<Result<()>>().map(|()| name.unit)
    }

    /// A changing command never guesses its target.
    pub async fn to_change(&self, global: &Global) -> Result<Vec<Target>> {
        if self.is_empty(global) {
            let remedy = "give a node's name, -l SELECTOR, --all or --agent NAME=ADDRESS; for this machine, --local";
            return Err(Problem::blocked("no target is named", remedy));
        }
        self.to_read(global).await
    }
}

pub fn only<T>(mut found: Vec<T>, why: &str) -> Result<T> {
    let count = found.len();
    found
        .pop()
        .filter(|_| count == 1)
        .ok_or_else(|| Problem::invalid(format!("{count} nodes are selected, and {why}"), "name one"))
}

/// With no daemon on this machine, the command looks for itself.
pub async fn status_of(target: &Target) -> Result<Status> {
    match target.client()?.status().await {
        Err(problem) if target.is_local() && problem.code == Code::Unreachable => {
            let mut status = Host::this_machine().status().await;
            let why = match nodeagent_daemon::is_admin() {
                true => "it is not running, so this was read directly",
                false if cfg!(windows) => "only administrators can ask it, so this was read directly",
                false => "it is not running, so this was read directly, without root",
            };
            let missing = |part: &str, reason: String| Unavailable { part: part.into(), reason };
            status.unavailable.push(missing("agent", why.into()));
            status.unavailable.push(missing("operation", "only the agent knows".into()));
            Ok(status)
        }
        reply => reply,
    }
}
