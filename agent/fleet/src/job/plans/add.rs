//! Adding a bare machine as a worker or a control plane. Its Node is made first, cordoned and with its labels and
//! taints, so that no pod can land before they are there or before the node is verified.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, NodeSpec, Taint};
use kube::{ResourceExt, api::PostParams};
use nodeagent_proto::{
    Blueprint, Code, Disruption, Effect, Intent, NodeRole, OperationRequest, Plan, Problem, Rebooting, Result,
    Settings, Severity, Status, System, Version, Wanted,
};
use serde::{Deserialize, Serialize};

use super::{
    another_control_plane,
    upkeep::{self, Upkeep},
};
use crate::{
    Agents, Cluster,
    cluster::{
        cordon,
        nodes::{CONTROL_PLANE, Summary, UNINITIALISED, some_ready},
        refusal, token,
    },
    job::{
        draft::Draft,
        envelope::{Ending, Impact, Steps},
        family::Family,
        host_facts::HostFacts,
        kind::Kind,
        record::essentials,
        steps::{
            create_node::CreateNode,
            operate::{Model, Operate},
            read_back::ReadBack,
        },
    },
    settings::Pools,
    windows,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Add {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub ignore_findings: Vec<String>,
    pub control_plane: bool,
    /// Names of kubeadm's checks, for a control plane.
    pub ignore_preflight_errors: Vec<String>,
}

/// `KEY=VALUE`. What may be in either is for the apiserver to say.
pub fn parse_label(text: &str) -> Result<(String, String)> {
    match text.trim().split_once('=') {
        Some((CONTROL_PLANE, _)) => Err(Problem::invalid("that label makes no control plane", "add --control-plane")),
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => {
            Err(Problem::invalid(format!("{text:?} is not KEY=VALUE"), "give it as pool=gpu, or as gpu= with no value"))
        }
    }
}

impl Add {
    fn node(&self, name: &str) -> Node {
        let spec = NodeSpec { unschedulable: Some(true), taints: Some(self.taints.clone()), ..NodeSpec::default() };
        let mut node = Node { spec: Some(spec), ..Node::default() };
        (node.metadata.name, node.metadata.labels) = (Some(name.into()), Some(self.labels.clone()));
        node
    }

    /// A member is left as it is, so what it lacks is only pointed out.
    fn note_what_is_missing(&self, node: &Node, plan: &mut Plan) {
        let (wanted, has) = (Summary::of(&self.node("")), Summary::of(node));
        let labels = self.labels.iter().filter(|(key, value)| has.labels.get(*key) != Some(value));
        let labels = labels.map(|(key, value)| format!("the label {key}={value}"));
        let taints =
            wanted.taints.iter().filter(|taint| !has.taints.contains(taint)).map(|taint| format!("the taint {taint}"));
        plan.warnings.extend(
            labels
                .chain(taints)
                .map(|missing| format!("It lacks {missing}, which `nodeagent label` or `taint` can add")),
        );
    }
}

/// The settings of a node that works, and that node. Workers come first, and then the machine's own
/// distribution, whose repository it can use.
async fn find_model(
    cluster: &Cluster,
    agents: &Agents,
    like: &System,
    role: Option<&str>,
) -> Result<(Model, Blueprint)> {
    let system = format!("kubernetes.io/os={}", if like.is_windows() { "windows" } else { "linux" });
    let mut nodes = some_ready(cluster, role.unwrap_or(&system)).await?;
    nodes.sort_by_key(Summary::is_control_plane);
    let mut first = None;
    for node in nodes {
        let Ok(agent) = agents.client(&node.name, node.address.as_deref()) else { continue };
        if let Ok(Status { runtime: Some(_), system, .. }) = agent.status().await {
            let model = (Model { node: node.name, address: node.address }, agent);
            if system.os.split(' ').next() == like.os.split(' ').next() {
                first = Some(model);
                break;
            }
            first.get_or_insert(model);
        }
    }
    let Some((model, agent)) = first else { return Ok((Model::default(), without_model(like))) };
    let mut blueprint =
        agent.blueprint().await.map_err(|problem| problem.during(format!("the model node {}", model.node)))?;
    // An address that only the model, or its static pod, answers on. A control plane stands in until the join.
    let of_pod = blueprint.route.as_ref().and_then(|route| route.address);
    let mut local: Vec<_> =
        blueprint.hosts.values_mut().filter(|it| it.is_loopback() || Some(**it) == of_pod).collect();
    if !local.is_empty() {
        let planes = some_ready(cluster, CONTROL_PLANE).await?;
        let plane = planes.iter().find_map(|node| node.address.as_ref()?.parse().ok());
        let plane =
            plane.ok_or_else(|| Problem::blocked("no control plane is Ready to be joined", "repair one first"))?;
        local.iter_mut().for_each(|address| **address = plane);
    }
    Ok((model, blueprint))
}

/// Every CNI puts its plugins and files there, and neither Debian's containerd nor Windows' looks there by itself.
fn without_model(like: &System) -> Blueprint {
    let drive = if like.is_windows() { "c:" } else { "" };
    Blueprint {
        cni_plugin_dirs: vec![format!("{drive}/opt/cni/bin")],
        cni_config_dir: Some(format!("{drive}/etc/cni/net.d")),
        ..Blueprint::default()
    }
}

/// Has the apiserver judge the labels and taints, and our right to make the Node.
async fn try_creating(cluster: &Cluster, node: &Node) -> Result<()> {
    let (api, options) = (cluster.all::<Node>(), PostParams { dry_run: true, ..PostParams::default() });
    match cluster.write(|| api.create(&options, node)).await? {
        Err(status) if status.code == 422 => Err(Problem::invalid(status.message, "correct --label or --taint")),
        Err(status) if status.code != 409 => Err(refusal("creating the Node", &status)),
        _ => Ok(()),
    }
}

impl Add {
    /// All that takes the machine from bare to joined.
    async fn plan_joining(
        &self,
        draft: &mut Draft,
        steps: &mut Steps,
        version: Version,
        model: &Model,
        blueprint: Blueprint,
        settings: &Settings,
    ) -> Result<()> {
        let (agent, ignore_findings) = (draft.agent()?, self.ignore_findings.clone());
        try_creating(&draft.cluster, &draft.record.node).await?;
        let (external_cloud, route) = (blueprint.external_cloud, blueprint.route.clone());
        let provision = Intent::Provision { blueprint };
        let pin = Intent::PinPackages { version: version.into() };
        let on_host = agent
            .plan(&OperationRequest { ignore_findings: ignore_findings.clone(), ..provision.clone().into() })
            .await?;
        draft.take_remarks(&on_host);
        if external_cloud || HostFacts::of(&on_host).has_external_cloud {
            // A kubelet sets it only on a Node that it makes itself.
            let taint = Taint {
                key: UNINITIALISED.into(),
                value: Some("true".into()),
                effect: "NoSchedule".into(),
                ..Taint::default()
            };
            draft.record.node.spec.get_or_insert_default().taints.get_or_insert_default().push(taint);
            draft.plan().notes.push("It takes pods only once the cloud provider has initialised its Node".into());
        }
        // With no repository or source yet, there is nothing to ask about the packages.
        if on_host.blockers.is_empty()
            && ["add-repository", "set-source", "write-unit"].iter().all(|step| on_host.step(step).is_none())
        {
            draft.take_remarks(&agent.plan(&pin.clone().into()).await?);
        }
        steps.mint_token();
        if !on_host.steps.is_empty() {
            draft.plan().notes.extend(on_host.steps.iter().map(|step| format!("Prerequisite: {}", step.summary)));
            let secrets_from = (provision.reduced() != provision).then(|| model.clone());
            let step =
                Operate::new("provision", "Give the machine its prerequisites", Effect::Changes, provision.reduced());
            steps.operate(Operate { ignore_findings: ignore_findings.clone(), secrets_from, ..step });
        }
        if !settings.registries.is_empty() {
            // A join pulls images.
            let wanted =
                Wanted { settings: Settings { kubelet: Default::default(), ..settings.clone() }, ..Wanted::default() };
            let apply = upkeep::configure(wanted, &draft.record.id, Disruption::Drain, &ignore_findings);
            steps.operate(Operate {
                name: "mirrors".into(),
                summary: "Give it its pool's registries".into(),
                effect: Effect::Changes,
                ..apply
            });
        }
        steps
            .operate(Operate::new("pin", format!("Install and hold Kubernetes {version}"), Effect::Changes, pin))
            .then(CreateNode {});
        let discovery = token::discovery(&draft.cluster).await?;
        let summary = format!("Join {}", discovery.endpoint);
        if self.control_plane {
            let neighbour = model.address.as_ref().and_then(|address| address.parse().ok());
            let join = Intent::JoinControlPlane { discovery, node_name: Some(draft.name.clone()), neighbour };
            let summary = format!(
                "{summary} as a control plane, with the keys of {}; its etcd member is a learner first",
                model.node
            );
            steps.operate(Operate {
                with_token: true,
                external_cloud,
                ignore_findings,
                keys_from: Some(model.clone()),
                ignored_checks: self.ignore_preflight_errors.clone(),
                ..Operate::new("join", summary, Effect::Destroys, join)
            });
            return Ok(());
        }
        let join = Intent::Join { discovery, node_name: Some(draft.name.clone()), cri_socket: None };
        steps.operate(Operate {
            with_token: true,
            external_cloud,
            route,
            ignore_findings,
            ..Operate::new("join", summary, Effect::Destroys, join)
        });
        Ok(())
    }

    /// Those of the pools that its labels put it in. They can be checked only once it has a kubelet, and it is cordoned then.
    async fn settings(&self, draft: &mut Draft, system: &System) -> Result<Settings> {
        let mut node = draft.record.node.clone();
        let architecture = system.architecture.replace("x86_64", "amd64").replace("aarch64", "arm64");
        let own = [("hostname", draft.name.clone()), ("os", "linux".into()), ("arch", architecture)];
        node.labels_mut().extend(own.map(|(key, value)| (format!("kubernetes.io/{key}"), value)));
        node.labels_mut().extend(self.control_plane.then(|| (CONTROL_PLANE.into(), String::new())));
        match Pools::load(&draft.cluster).await {
            _ if system.is_windows() => Ok(Settings::default()),
            Err(problem) if problem.code == Code::Forbidden => {
                draft.plan().warnings.push(format!("It gets no pool's settings: {problem}"));
                Ok(Settings::default())
            }
            pools => pools?.settings_of(&node),
        }
    }

    fn plan_settings(&self, settings: Settings, draft: &Draft, steps: &mut Steps) {
        if !settings.is_empty() {
            let reboots =
                settings.kubelet.keys().any(|key| nodeagent_proto::REBOOTING_KUBELET_SETTINGS.contains(&&**key));
            let (wanted, point) = (Wanted { settings, ..Wanted::default() }, draft.record.id.clone());
            let apply = upkeep::configure(wanted, &point, Disruption::Reboot, &self.ignore_findings);
            steps.operate(Operate { summary: "Apply its pool's settings".into(), ..apply });
            if reboots {
                let upkeep =
                    Upkeep { reboot_seconds: 1200, ignore_findings: self.ignore_findings.clone(), ..Upkeep::default() };
                steps.operate(upkeep.activate(upkeep::ACTIVATE, Rebooting::Always, None));
            }
            steps.then(ReadBack { restore_point: point, asks_kubelet: false });
        }
    }

    async fn check_fit_for_windows(&self, draft: &mut Draft) -> Result<()> {
        for finding in windows::findings(&draft.cluster, &draft.agents, &self.node(&draft.name)).await? {
            match finding.severity == Severity::Error && !self.ignore_findings.contains(&finding.id) {
                true => draft.plan().blockers.push(finding.into_blocker()),
                false => draft.plan().warnings.push(format!("{} [{}]", finding.evidence, finding.id)),
            }
        }
        Ok(())
    }
}

/// Refuses a machine that has joined, but not as this Node.
async fn is_member(draft: &Draft, host: &Status, has_node: bool) -> Result<bool> {
    let Some(member) = &host.membership else { return Ok(false) };
    let ours = token::discovery(&draft.cluster).await?.ca_cert_hashes;
    if has_node && member.node_name == draft.name && member.ca_cert_hashes.iter().any(|hash| ours.contains(hash)) {
        return Ok(true);
    }
    let detail = format!("this machine has already joined {} as {}", member.server, member.node_name);
    Err(Problem::blocked(detail, "run `nodeagent reset` on it first"))
}

impl Kind for Add {
    const NAME: &'static str = "add";
    const FAMILY: Family = Family::Join;

    fn title(&self) -> String {
        "add".into()
    }

    fn command(&self, node: &str) -> String {
        format!("add --agent {node}=ADDRESS{}", if self.control_plane { " --control-plane" } else { "" })
    }

    async fn plan(&self, draft: &mut Draft) -> Result<Steps> {
        let (name, host) = (draft.name.clone(), draft.host().await?);
        let is_retried = draft.earlier_family == Some(Family::Join);
        let is_member = is_member(draft, &host, draft.node_exists || is_retried).await?;
        let version = draft.cluster.oldest_apiserver().await?;
        draft.plan().title = format!("add {name} at {version}");
        // The Node of an earlier try, perhaps for a machine that has been replaced since.
        let has_no_kubelet = draft.record.before.kubelet_version.is_none();
        let is_ours = cordon::is_owned_by(&draft.node, &draft.record.id) && (is_retried || has_no_kubelet);
        if is_member && !(is_retried && draft.holds_node) {
            if self.control_plane && host.membership.as_ref().is_some_and(|it| it.role == NodeRole::Worker) {
                let remedy = format!("take it out with `nodeagent remove {name}` first");
                return Err(Problem::blocked(format!("{name} is a worker of this cluster"), remedy));
            }
            draft.plan().notes.push(format!("{name} is already a member of this cluster"));
            self.note_what_is_missing(&draft.node, &mut draft.record.plan);
            // What another kind of job has left is not for an add to put back into service.
            (draft.earlier, draft.holds_node) = (draft.earlier.take().filter(|_| is_retried), false);
            return Ok(Steps::none());
        }
        if draft.node_exists && !is_member && !is_ours {
            let remedy = format!("if it is this machine's old one, run `kubectl delete node {name}` first");
            return Err(Problem::blocked(format!("the cluster already has a Node {name}"), remedy));
        }

        let (model, blueprint) =
            find_model(&draft.cluster, &draft.agents, &host.system, self.control_plane.then_some(CONTROL_PLANE))
                .await?;
        let mut sandbox_image =
            blueprint.sandbox_image.clone().or(host.runtime.as_ref().and_then(|runtime| runtime.sandbox_image.clone()));
        if host.system.is_windows() {
            // Its probe takes the image that its runtime has by then.
            sandbox_image = Some(String::new());
            self.check_fit_for_windows(draft).await?;
        }
        let mut steps = Steps::new(Impact::TouchesNetwork);
        if !is_member {
            let node = self.node(&name);
            (draft.record.node, draft.record.before) = (essentials(&node), Summary::of(&node));
        }
        let settings = self.settings(draft, &host.system).await?;
        if !is_member {
            draft.record.facts.pod_cidrs.clear();
            draft
                .plan()
                .notes
                .extend((!model.node.is_empty()).then(|| format!("What it lacks is set up as on {}", model.node)));
            if self.control_plane {
                another_control_plane::check(draft, &model, &host.system).await?;
            }
            self.plan_joining(draft, &mut steps, version, &model, blueprint, &settings).await?;
        } else if self.control_plane {
            let discovery = token::discovery(&draft.cluster).await?;
            let join = Intent::JoinControlPlane { discovery, node_name: Some(name.clone()), neighbour: None };
            steps.operate(Operate::new(
                "join",
                "Wait until its etcd member and apiserver serve",
                Effect::Changes,
                join,
            ));
        }
        self.plan_settings(settings, draft, &mut steps);
        let version = draft.record.before.kubelet_version.unwrap_or(version);
        steps.ending =
            Ending::Joined { version, model: Some(model.node).filter(|node| !node.is_empty()), sandbox_image };
        Ok(steps)
    }

    fn examples() -> Vec<Self> {
        let taint = Taint { key: "gateway".into(), effect: "NoSchedule".into(), ..Taint::default() };
        vec![Self { labels: [("team".into(), "edge".into())].into(), taints: vec![taint], ..Self::default() }]
    }

    fn is_same(&self, other: &Self) -> bool {
        self.control_plane == other.control_plane
    }

    fn drains(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::edit::parse_taint;

    #[test]
    fn labels_and_taints_take_kubectls_spelling() {
        assert_eq!(parse_label("example.com/a="), Ok(("example.com/a".into(), String::new())));
        let taint = |text| parse_taint(text).map(|taint| (taint.key, taint.value, taint.effect)).ok();
        assert_eq!(taint("a/b=c:NoExecute"), Some(("a/b".into(), Some("c".into()), "NoExecute".into())));
        assert_eq!(taint(" a:NoSchedule"), Some(("a".into(), None, "NoSchedule".into())));
        assert!(["a=b", "a=b:Never", ":NoSchedule", "a:NoSchedule-"].into_iter().all(|text| taint(text).is_none()));
        assert!(["a", "=b", "node-role.kubernetes.io/control-plane="].iter().all(|text| parse_label(text).is_err()));
    }
}
