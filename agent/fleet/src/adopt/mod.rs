//! Putting the agent on nodes, and taking it off, with no SSH. The key is always made on the node, and only a direct
//! mTLS call counts as success.

mod binary;
mod enrol;
mod install;
mod pod;

use std::{collections::BTreeSet, path::PathBuf};

use kube::ResourceExt;
use nodeagent_pki::{Authority, Ledger};
use nodeagent_proto::{Code, Problem, Result, Serial, VERSION, Version};

use crate::{
    Agents, ask_each,
    cluster::nodes::{self, Node, Summary},
    etcd::backup_key,
    for_each,
};

pub use binary::{Binaries, Binary, architecture};
pub use pod::Visits;

/// Each holds a stream through the apiserver.
const PODS_AT_ONCE: usize = 10;

pub struct Adopter {
    pub agents: Agents,
    /// The operator's identity directory, with the CA's key and ledger.
    pub home: PathBuf,
    pub binaries: Binaries,
    /// Absent when every machine is reached directly.
    pub visits: Option<Visits>,
    /// Install even where an agent answers, with a new identity, whatever fleet it was in.
    pub force: bool,
}

pub struct Machine {
    pub name: String,
    pub node: Option<Node>,
}

pub enum Way {
    /// With the reason.
    Leave(String),
    /// With the version of the agent that it replaces.
    Pod(Option<String>),
    Token(Serial),
}

impl Machine {
    pub fn of(node: Node) -> Self {
        Self { name: node.name_any(), node: Some(node) }
    }

    fn address(&self) -> Option<String> {
        Summary::of(self.node.as_ref()?).address
    }

    fn info(&self) -> Option<&k8s_openapi::api::core::v1::NodeSystemInfo> {
        self.node.as_ref()?.status.as_ref()?.node_info.as_ref()
    }

    pub fn is_windows(&self) -> bool {
        self.info().is_some_and(|info| info.operating_system == "windows")
    }
}

impl Adopter {
    fn authority(&self) -> Result<Authority> {
        Authority::load(&self.home)
    }

    async fn running_version(&self, machine: &Machine) -> Result<String> {
        let status = self.agents.client(&machine.name, machine.address().as_deref())?.status().await?;
        Ok(status.agent.map(|agent| agent.version).unwrap_or_default())
    }

    fn binary_for(&self, machine: &Machine) -> Result<&binary::Binary> {
        self.binaries.built_for(machine.info().map_or("", |info| &info.architecture))
    }

    async fn choose(&self, machine: &Machine, shut_out: &BTreeSet<String>) -> Result<Way> {
        let (name, by_pod) = (&machine.name, self.visits.as_ref().zip(machine.node.as_ref()));
        let running = self.running_version(machine).await;
        if machine.is_windows() {
            return Ok(match (running, self.find_token(name, machine.address().as_deref()).await) {
                (Ok(version), _) => Way::Leave(format!("its agent already answers, at {version}")),
                (_, Some(Ok(token))) => Way::Token(token),
                _ => Way::Leave("skipped: it runs Windows, which takes the MSI and a token".into()),
            });
        }
        match &running {
            Ok(version)
                if by_pod.is_none() || (!self.force && Version::within(version) >= Version::within(VERSION)) =>
            {
                return Ok(Way::Leave(format!("its agent already answers, at {version}")));
            }
            Ok(_) => {}
            Err(problem) => {
                let has_agent = problem.code == Code::Certificate;
                let token = if has_agent || by_pod.is_none() {
                    self.find_token(name, machine.address().as_deref()).await
                } else {
                    None
                };
                match (token, by_pod) {
                    (Some(Ok(token)), _) => return self.authority().map(|_| Way::Token(token)),
                    (_, Some(_)) if shut_out.contains(name) && !self.force => {
                        let remedy = "if the node can be trusted again, give it a new one with --force";
                        return Err(Problem::blocked("its certificate has been revoked", remedy));
                    }
                    (_, Some(_)) => drop(self.authority()?),
                    (Some(Err(problem)), None) => return Err(problem),
                    (None, None) => {
                        return Err(problem.clone().remedy(format!(
                            "a machine in no cluster needs a token, made in this same NODEAGENT_HOME: see `nodeagent identity token --help`; for a Node, run `nodeagent adopt {name}`"
                        )));
                    }
                }
            }
        }
        self.binary_for(machine)?;
        if let Some((visits, node)) = by_pod {
            visits.check(node).await?;
        }
        Ok(Way::Pod(running.ok()))
    }

    /// What each machine needs, or why it cannot be adopted. Changes nothing.
    pub async fn plan(&self, machines: &[Machine]) -> Result<Vec<Result<Way>>> {
        let shut_out = Ledger::of(&self.home).shut_out(&self.agents.identity.revoked)?;
        Ok(ask_each(machines, async |machine| self.choose(machine, &shut_out).await).await)
    }

    async fn adopt(&self, machine: &Machine, way: &Way, shared: &BTreeSet<String>) -> Result<String> {
        let by_pod = self.visits.as_ref().zip(machine.node.as_ref());
        match (way, by_pod) {
            (Way::Token(token), _) => self.enrol(&machine.name, machine.address().as_deref(), token).await?,
            (Way::Pod(_), Some((visits, node))) => {
                self.install(visits, node, self.binary_for(machine)?, shared).await?
            }
            _ => {}
        }
        let version = self.running_version(machine).await.map_err(|problem| {
            let remedy = format!(
                "open that port to this machine, or go through a bastion with --proxy, or give another address with --agent {}=ADDRESS; then run the same command",
                machine.name
            );
            let problem = problem.state("the agent is installed and running there");
            if problem.code == Code::Unreachable { problem.remedy(remedy) } else { problem }
        })?;
        if matches!(way, Way::Pod(Some(old)) if *old == version && Version::within(old) < Version::within(VERSION)) {
            let detail = format!("its agent stays at {version}, as one from a package does");
            return Err(Problem::blocked(detail, "upgrade the package, or use `nodeagent self-update`"));
        }
        let agent = self.agents.client(&machine.name, machine.address().as_deref())?;
        match backup_key::offer(&self.agents.identity, &agent).await {
            // An older --binary. A plan that needs the key says so.
            Err(problem) if problem.code == Code::Unsupported => {}
            offered => offered?,
        }
        if let Some((visits, _)) = by_pod {
            let text = format!("nodeagent {version} installed by {}", self.agents.identity.principal.name);
            visits.cluster.announce(&machine.name, "AgentInstalled", &text, None).await;
        }
        Ok(version)
    }

    /// Tells `done` each machine's agent version, or its failure, which stops no other.
    pub async fn run(&self, due: &[(&Machine, &Way)], done: impl Fn(&str, Result<String>)) -> Result<()> {
        let shared = match &self.visits {
            Some(visits) => install::shared_addresses(&nodes::list(&visits.cluster, None).await?),
            None => BTreeSet::new(),
        };
        for_each(due, PODS_AT_ONCE, async |(machine, way)| {
            done(&machine.name, self.adopt(machine, way, &shared).await)
        })
        .await;
        Ok(())
    }
}

impl Visits {
    pub async fn check_all(&self, nodes: &[&Node]) -> Vec<Result<()>> {
        ask_each(nodes, async |node| self.check(node).await).await
    }

    /// Has each node's own binary remove itself, which works even where the agent no longer answers.
    pub async fn uninstall(&self, nodes: &[String], binary: &str, purge: bool, done: impl Fn(&str, Result<()>)) {
        const UNINSTALL: &str = r#"for program in "$1" /usr/bin/nodeagent; do [ ! -e "$program" ] || { shift; exec "$program" "$@"; }; done"#;
        let command = [&[binary, "uninstall", "--local", "--yes"][..], if purge { &["--purge"] } else { &[] }].concat();
        let uninstall = async |node: &String| {
            let outcome = self.run(node, (UNINSTALL, &command), async |_, _| Ok::<_, Problem>(())).await;
            if outcome.is_ok() {
                self.cluster.announce(node, "AgentRemoved", "nodeagent uninstalled", None).await;
            }
            done(node, outcome);
        };
        for_each(nodes, PODS_AT_ONCE, uninstall).await;
    }
}
