//! The probe pod. It runs the runtime's own sandbox image, so nothing is pulled; that listens on no port, so another
//! node's agent proves the route with an ICMP echo.

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use nodeagent_proto::{Code, Context, Problem, Result, Status};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::verify::not_yet;
use crate::{NAMESPACE, drain::rules::phase, upgrade::Driver};

const LABEL: &str = "nodeagent/probe";

#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    /// Empty for a new machine whose runtime was not running yet: it names its own by then.
    pub image: String,
    /// Names and addresses of the nodes to try from. One is enough.
    pub from: Vec<(String, Option<String>)>,
}

impl Probe {
    /// Bound to the node directly, which passes the cordon, and fit for the restricted Pod Security level.
    fn manifest(&self, name: &str, node: &str, host: &Status) -> Result<Pod> {
        let own = host.runtime.as_ref().and_then(|runtime| runtime.sandbox_image.as_ref());
        let image = Some(&self.image).filter(|image| !image.is_empty()).or(own);
        let image = image.ok_or_else(|| not_yet("the runtime does not name its sandbox image"))?;
        let mut pod = json!({
            "metadata": {"name": name, "labels": {LABEL: "true"}},
            "spec": {
                "nodeName": node,
                "tolerations": [{"operator": "Exists"}],
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 0,
                "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [{
                    "name": "probe",
                    "image": image,
                    "imagePullPolicy": "IfNotPresent",
                    "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                }],
            },
        });
        if host.system.is_windows() {
            // The apiserver refuses Linux's settings in a pod that names Windows.
            pod["spec"]["os"] = json!({"name": "windows"});
            pod["spec"]["securityContext"] = json!({"runAsNonRoot": true});
            pod["spec"]["containers"][0]["securityContext"].take();
        }
        serde_json::from_value(pod).context("building the probe pod")
    }

    /// Takes the probe one step further, and succeeds once it has been reached.
    pub(super) async fn check(&self, driver: &Driver, name: &str, pods: &[Pod], host: &Status) -> Result<()> {
        let (cluster, api) = (&driver.cluster, driver.cluster.within::<Pod>(NAMESPACE));
        let starting = || not_yet("the probe pod is starting");
        let Some(pod) = pods.iter().find(|pod| pod.name_any() == name) else {
            let (pod, options) = (self.manifest(name, &driver.node, host)?, PostParams::default());
            // A new namespace gets its service account a moment after it is made, so a refusal is tried again.
            let created = cluster.ensure("creating the probe pod", &[409], || api.create(&options, &pod)).await;
            return Err(created.map_or_else(
                |problem| if problem.code == Code::Forbidden { not_yet(problem) } else { problem },
                |()| starting(),
            ));
        };
        let status = pod.status.clone().unwrap_or_default();
        if matches!(phase(pod), "Failed" | "Succeeded") {
            Self::remove_all(driver).await?;
            return Err(not_yet(format!("the probe pod ended: {}", status.message.unwrap_or_default())));
        }
        let address =
            status.pod_ip.and_then(|ip| ip.parse().ok()).filter(|_| phase(pod) == "Running").ok_or_else(starting)?;
        let mut failure: Option<Problem> = None;
        for (peer, at) in &self.from {
            match driver.agents.client(peer, at.as_deref())?.probe(address).await {
                Ok(true) => return Ok(()),
                Ok(false) => failure = Some(not_yet(format!("the probe pod at {address} does not answer from {peer}"))),
                Err(problem) => failure = failure.or(Some(problem)),
            }
        }
        Err(failure.unwrap_or_else(starting))
    }

    /// Also those that an interrupted driver left.
    pub(super) async fn remove_all(driver: &Driver) -> Result<()> {
        let (api, now) = (driver.cluster.within::<Pod>(NAMESPACE), DeleteParams::default().grace_period(0));
        for pod in driver
            .cluster
            .list(&api, ListParams::default().labels(LABEL).fields(&format!("spec.nodeName={}", driver.node)))
            .await?
        {
            let name = pod.name_any();
            driver.cluster.ensure("deleting the probe pod", &[404], || api.delete(&name, &now)).await?;
        }
        Ok(())
    }

    /// Why a sandbox cannot be set up is told only in events.
    pub(super) async fn last_warning(driver: &Driver, name: &str) -> Option<String> {
        let filter = ListParams::default().fields(&format!("involvedObject.name={name},type=Warning"));
        driver.cluster.list::<Event>(&driver.cluster.within(NAMESPACE), filter).await.ok()?.pop()?.message
    }
}
