//! The probe pod. It runs the runtime's own sandbox image, so nothing is pulled; that listens on no port, so another
//! node's agent proves the route with an ICMP echo.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
    core::Status as Refusal,
};
use nodeagent_proto::{Code, Context, Problem, Result, Status};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Cluster, NAMESPACE,
    cluster::{
        nodes,
        pods::{is_finished, phase, warnings},
    },
    job::context::JobContext,
};

const LABEL: &str = "nodeagent/probe";

#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    /// Empty for a new machine whose runtime was not running yet: it names its own by then.
    pub image: String,
    /// Names and addresses of the nodes to try from.
    pub from: Vec<(String, Option<String>)>,
}

/// How far the probe has got.
pub enum Probed {
    Reached,
    /// If this lasts, the node is at fault.
    NotYet(String),
    /// The apiserver will not have the pod, which says nothing about the node.
    NotAdmitted(Problem),
    /// Nor does it that the kubelet has no room for it.
    NoRoom(Problem),
}

pub fn is_probe(pod: &Pod) -> bool {
    pod.labels().contains_key(LABEL) && pod.metadata.namespace.as_deref() == Some(NAMESPACE)
}

fn not_admitted(refusal: &Refusal) -> Problem {
    Problem::blocked(
        format!("the cluster does not admit the probe pod: {}", refusal.message),
        format!(
            "exempt the namespace {NAMESPACE} from that rule, or add --no-probe to leave the pod network unverified"
        ),
    )
}

impl Probe {
    /// Bound to the node directly, which passes the cordon. It has what policies commonly ask of every pod: the
    /// restricted Pod Security level, requests and limits, and the recommended labels.
    fn manifest(&self, name: &str, node: &str, host: &Status) -> Result<Option<Pod>> {
        let own = host.runtime.as_ref().and_then(|runtime| runtime.sandbox_image.as_ref());
        let Some(image) = Some(&self.image).filter(|image| !image.is_empty()).or(own) else { return Ok(None) };
        let labels = json!({LABEL: "true", "app": "nodeagent-probe", "app.kubernetes.io/name": "nodeagent-probe"});
        let mut pod = json!({
            "metadata": {"name": name, "namespace": NAMESPACE, "labels": labels},
            "spec": {
                "nodeName": node,
                "tolerations": [{"operator": "Exists"}],
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 0,
                "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "runAsGroup": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [{
                    "name": "probe",
                    "image": image,
                    "imagePullPolicy": "IfNotPresent",
                    // The limits are for the runtime's own start-up, which runs inside them.
                    "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}},
                    "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
                }],
            },
        });
        if host.system.is_windows() {
            // The apiserver refuses Linux's settings in a pod that names Windows.
            pod["spec"]["os"] = json!({"name": "windows"});
            pod["spec"]["securityContext"] = json!({"runAsNonRoot": true});
            pod["spec"]["containers"][0]["securityContext"].take();
        }
        serde_json::from_value(pod).map(Some).context("building the probe pod")
    }

    /// Asks the apiserver whether it would have the pod, and changes nothing. Until our namespace exists, it cannot say.
    pub async fn preview(&self, cluster: &Cluster, node: &str, host: &Status) -> Result<()> {
        let Some(pod) = self.manifest("probe-trial", node, host)? else { return Ok(()) };
        let (api, options) = (cluster.within::<Pod>(NAMESPACE), PostParams { dry_run: true, ..PostParams::default() });
        match cluster.write(|| api.create(&options, &pod)).await? {
            Err(refusal) if ![404, 409].contains(&refusal.code) && cluster.has_settled_namespace().await? => {
                Err(not_admitted(&refusal))
            }
            _ => Ok(()),
        }
    }

    /// `None` if the pod was created or, in a dry run, would be.
    pub(super) async fn create(
        &self,
        context: &JobContext,
        name: &str,
        host: &Status,
        dry_run: bool,
    ) -> Result<Option<Probed>> {
        let Some(pod) = self.manifest(name, &context.node, host)? else {
            return Ok((!dry_run).then(|| Probed::NotYet("the runtime does not name its sandbox image".into())));
        };
        let answer = context.cluster.create_own(&pod, &PostParams { dry_run, ..PostParams::default() }).await?;
        Ok(answer
            .err()
            .filter(|refusal| refusal.code != 409)
            .map(|refusal| Probed::NotAdmitted(not_admitted(&refusal))))
    }

    /// One witness is enough. After a Node was replaced, a stale route can still lead one of them there, so then it takes
    /// every witness that is in service.
    async fn reach(&self, context: &JobContext, address: IpAddr) -> Result<Probed> {
        let takes_all = context.record.get().await.facts.node_was_replaced;
        let (mut is_reached, mut miss, mut failure) = (false, None, None);
        for (peer, at) in &self.from {
            match context.agents.client(peer, at.as_deref())?.probe(address).await {
                Ok(true) if takes_all => is_reached = true,
                Ok(true) => return Ok(Probed::Reached),
                Ok(false) => {
                    let witness = context.cluster.get::<Node>(&context.cluster.all(), peer).await?;
                    let is_in_service =
                        witness.is_some_and(|node| nodes::is_ready(&node) && !nodes::is_cordoned(&node));
                    miss = miss.max(Some((is_in_service, peer)));
                }
                Err(problem) => failure = failure.or(Some(problem)),
            }
        }
        match miss {
            Some((is_in_service, peer)) if is_in_service || !is_reached => {
                Ok(Probed::NotYet(format!("the probe pod at {address} does not answer an ICMP echo from {peer}")))
            }
            _ if is_reached => Ok(Probed::Reached),
            _ => Err(failure.unwrap_or_else(|| Problem::new(Code::Unreachable, "the probe has no witness"))),
        }
    }

    /// Takes the probe one step further.
    pub(super) async fn advance(
        &self,
        context: &JobContext,
        name: &str,
        pods: &[Pod],
        host: &Status,
    ) -> Result<Probed> {
        let starting = || Probed::NotYet("the probe pod is starting".into());
        let Some(pod) = pods.iter().find(|pod| pod.name_any() == name) else {
            return Ok(self.create(context, name, host, false).await?.unwrap_or_else(starting));
        };
        let status = pod.status.clone().unwrap_or_default();
        if is_finished(pod) {
            Self::remove_all(context).await?;
            let why = status.message.unwrap_or_default();
            return Ok(match status.reason.is_some_and(|reason| reason.starts_with("OutOf")) {
                true => Probed::NoRoom(Problem::blocked(
                    format!("the node has no room for the probe pod: {why}"),
                    "move a pod away, or add --no-probe to leave the pod network unverified",
                )),
                false => Probed::NotYet(format!("the probe pod ended: {why}")),
            });
        }
        // The runtime knows the address sooner, but only this shows that the kubelet's pods can become endpoints.
        match status.pod_ip.and_then(|ip| ip.parse().ok()).filter(|_| phase(pod) == "Running") {
            Some(address) => self.reach(context, address).await,
            None => Ok(starting()),
        }
    }

    /// Also those that an interrupted driver left.
    pub(super) async fn remove_all(context: &JobContext) -> Result<()> {
        let filter = ListParams::default().labels(LABEL).fields(&format!("spec.nodeName={}", context.node));
        Self::remove_among(context, &context.cluster.list(&context.cluster.within(NAMESPACE), filter).await?).await
    }

    pub(super) async fn remove_among(context: &JobContext, pods: &[Pod]) -> Result<()> {
        let (api, now) = (context.cluster.within::<Pod>(NAMESPACE), DeleteParams::default().grace_period(0));
        for pod in pods.iter().filter(|pod| is_probe(pod)) {
            let name = pod.name_any();
            context.cluster.ensure("deleting the probe pod", &[404], || api.delete(&name, &now)).await?;
        }
        Ok(())
    }

    /// Why a sandbox cannot be set up is told only in events.
    pub(super) async fn last_warning(context: &JobContext, name: &str) -> Option<String> {
        warnings(&context.cluster, NAMESPACE, "name", name).await.ok()?.pop()?.message
    }
}
