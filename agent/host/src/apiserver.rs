//! The few calls that a node makes to its apiserver, with the kubelet's credentials, a bootstrap token or `admin.conf`.

use std::{net::SocketAddr, time::Duration};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use nodeagent_pki::{CertificateFacts, read_certificates};
use nodeagent_proto::{Code, Context, Discovery, Problem, Result, Token, Version, causes, id};
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, StatusCode};
use serde_json::{Value, json};

use crate::{Paths, files, kubelet::Credentials, unsupported};

const FRESH_TOKEN: &str = "make a new token with `kubeadm token create --print-join-command`";

/// What a node that holds a working token can see.
pub struct Admission {
    pub cluster_version: Option<Version>,
    /// kubeadm refuses to join under the name of a Ready node.
    pub name_is_ready: bool,
}

/// A pod that the cluster has put on this node.
#[derive(Clone, Debug, Default)]
pub struct BoundPod {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub daemonset: Option<String>,
    pub uses_host_network: bool,
    /// It is a CNI's: it mounts the directory of CNI configuration.
    pub writes_cni_config: bool,
    /// By the cluster's last word, which may be stale.
    pub is_running: bool,
}

impl BoundPod {
    fn of(pod: &Value) -> Self {
        let (metadata, spec, text) =
            (&pod["metadata"], &pod["spec"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let owner =
            metadata["ownerReferences"].as_array().into_iter().flatten().find(|owner| owner["kind"] == "DaemonSet");
        let mut host_paths =
            spec["volumes"].as_array().into_iter().flatten().map(|volume| text(&volume["hostPath"]["path"]));
        let uses_host_network = spec["hostNetwork"] == true;
        Self {
            name: format!("{}/{}", text(&metadata["namespace"]), text(&metadata["name"])),
            daemonset: owner.map(|owner| text(&owner["name"])),
            writes_cni_config: uses_host_network
                && host_paths.any(|path| path.contains("cni/net.d") || path.trim_end_matches('/') == "/etc/cni"),
            uses_host_network,
            is_running: pod["status"]["phase"] == "Running" && metadata["deletionTimestamp"].is_null(),
        }
    }
}

#[async_trait]
pub trait ApiServer: Send + Sync {
    /// Checks all that a join depends on: the endpoint, the CA's pin, the token's signature and its login.
    async fn prove(&self, discovery: &Discovery, token: &Token, node: &str) -> Result<Admission>;
    /// Reports, as the stopped kubelet, what the cluster would otherwise take most of a minute to notice.
    async fn mark_not_ready(&self, node: &str) -> Result<()>;
    /// Sets one annotation of the kubelet's own Node, unless that has changed since it was read.
    async fn annotate(&self, node: &Value, key: &str, value: &str) -> Result<()>;
    /// Null if the cluster has none.
    async fn kubelet_config(&self) -> Result<Value>;
    async fn version(&self) -> Result<Option<Version>>;
    /// The time at `server`, a URL. Nothing is verified, since a wrong clock fails every certificate.
    async fn clock(&self, server: &str) -> Result<Option<Timestamp>>;
    /// Null if the cluster has no such Node.
    async fn node(&self, name: &str) -> Result<Value>;
    async fn pods(&self, node: &str) -> Result<Vec<BoundPod>>;

    /// kubeadm's ClusterConfiguration.
    async fn cluster_config(&self) -> Result<Value> {
        unsupported("read the cluster's configuration")
    }

    /// On a control plane, with the credentials that kubeadm uses. Null if there is no such object.
    async fn read_as_admin(&self, _path: &str) -> Result<Value> {
        unsupported("read the cluster's add-ons")
    }

    /// A strategic merge patch.
    async fn patch_as_admin(&self, _path: &str, _patch: &Value) -> Result<()> {
        unsupported("change the cluster's add-ons")
    }

    /// Asks one apiserver itself, past any load balancer.
    async fn check_ready(&self, _address: SocketAddr) -> Result<()> {
        unsupported("check an apiserver")
    }

    /// One apiserver's own, with the credentials that kubeadm uses.
    async fn metrics(&self, _address: SocketAddr) -> Result<String> {
        unsupported("read an apiserver's metrics")
    }

    /// Deletes an object, unless it has changed since it was at that version.
    async fn delete_as_admin(&self, _path: &str, _version: &str) -> Result<()> {
        unsupported("delete the cluster's objects")
    }

    /// The certificate that one of this control plane's own servers presents.
    async fn served_at(&self, _address: SocketAddr) -> Result<CertificateFacts> {
        unsupported("check a server's certificate")
    }

    /// Has the cluster sign a kubelet's request, as in a join. Returns the certificate in PEM.
    async fn certify(&self, _endpoint: Option<&str>, _token: &Token, _request: &str) -> Result<String> {
        unsupported("renew the kubelet's certificate")
    }
}

pub struct Https(pub Paths);

fn builder(ca: &[u8]) -> Result<ClientBuilder> {
    let roots = Certificate::from_pem_bundle(ca).context("reading the cluster's CA")?;
    Ok(Client::builder().no_proxy().timeout(Duration::from_secs(10)).tls_certs_only(roots))
}

fn stranger() -> Result<Client> {
    builder(b"")?.tls_danger_accept_invalid_certs(true).build().context("configuring TLS")
}

fn unreachable(why: String) -> Problem {
    Problem::new(Code::Unreachable, format!("this node cannot reach the apiserver: {why}"))
        .remedy("check the endpoint, and the network between the node and it")
        .finding(id::APISERVER_UNREACHABLE)
}

/// The reply's JSON; null for 404.
async fn send(request: RequestBuilder) -> Result<Value> {
    let reply = request.send().await.map_err(|error| unreachable(causes(&error)))?;
    match reply.status() {
        StatusCode::NOT_FOUND => Ok(Value::Null),
        status if status.is_success() => reply.json().await.map_err(|error| unreachable(causes(&error))),
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            Err(Problem::new(Code::Blocked, format!("the apiserver answers {status} for {}", reply.url().path())))
        }
        status => Err(unreachable(format!("it answers {status}"))),
    }
}

fn embedded_yaml(config_map: &Value, key: &str) -> Value {
    config_map["data"][key].as_str().and_then(|text| serde_saphyr::from_str(text).ok()).unwrap_or_default()
}

async fn version(client: &Client, server: &str) -> Result<Option<Version>> {
    Ok(send(client.get(format!("{server}/version"))).await?["gitVersion"].as_str().and_then(Version::within))
}

fn client_of(credentials: Credentials, whose: &str) -> Result<(Client, String)> {
    let pem = [&credentials.certificate[..], b"\n", &credentials.key].concat();
    let identity = reqwest::Identity::from_pem(&pem).context(format!("reading {whose} key"))?;
    Ok((builder(&credentials.ca)?.identity(identity).build().context("configuring TLS")?, credentials.server))
}

impl Https {
    fn as_kubelet(&self) -> Result<(Client, String)> {
        let missing = || Problem::failed("this machine has not joined a cluster");
        client_of(Credentials::read(&self.0)?.ok_or_else(missing)?, "the kubelet's")
    }

    fn as_admin(&self) -> Result<(Client, String)> {
        let missing = || {
            Problem::blocked("kubeadm needs admin.conf, which is missing", "run `kubeadm init phase kubeconfig admin`")
        };
        client_of(
            Credentials::read_from(&self.0, &self.0.kubernetes().join("admin.conf"))?.ok_or_else(missing)?,
            "admin.conf's",
        )
    }
}

#[async_trait]
impl ApiServer for Https {
    async fn prove(&self, discovery: &Discovery, token: &Token, node: &str) -> Result<Admission> {
        let server = format!("https://{}", discovery.endpoint);
        // As in kubeadm, the first request is anonymous and unverified; the token is sent only once the pin matches.
        let info =
            send(stranger()?.get(format!("{server}/api/v1/namespaces/kube-public/configmaps/cluster-info"))).await?;
        let kubeconfig = embedded_yaml(&info, "kubeconfig");
        let ca = kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"].as_str().unwrap_or_default();
        let no_cluster = |_| {
            Problem::blocked(format!("{} publishes no kubeadm cluster-info", discovery.endpoint), "check the endpoint")
                .finding(id::APISERVER_UNREACHABLE)
        };
        let offered = read_certificates(&BASE64_STANDARD.decode(ca).unwrap_or_default()).map_err(no_cluster)?;
        let is_pinned =
            |der: &[u8]| CertificateFacts::of(der).is_ok_and(|ca| discovery.ca_cert_hashes.contains(&ca.key_hash));
        let pinned = offered.iter().filter(|der| is_pinned(der)).map(|der| Certificate::from_der(der));
        let pinned = pinned.collect::<Result<Vec<_>, _>>().context("reading the cluster's CA")?;
        if pinned.is_empty() {
            let detail = format!("the CA of the cluster at {} does not match the given hash", discovery.endpoint);
            return Err(Problem::blocked(detail, "take a fresh join line from the cluster that you mean")
                .finding(id::CA_HASH_MISMATCH));
        }
        if info["data"][format!("jws-kubeconfig-{}", token.id())].is_null() {
            return Err(Problem::blocked(
                format!("token {} has expired, or the cluster never had it", token.id()),
                FRESH_TOKEN,
            )
            .finding(id::TOKEN_INVALID));
        }
        let client = builder(b"")?.tls_certs_only(pinned).build().context("configuring TLS")?;
        let namesake = send(client.get(format!("{server}/api/v1/nodes/{node}")).bearer_auth(token.expose())).await;
        let namesake = namesake.map_err(|problem| match problem.code {
            Code::Blocked => problem
                .during(format!("token {} is not accepted", token.id()))
                .remedy(FRESH_TOKEN)
                .finding(id::TOKEN_INVALID),
            _ => problem,
        })?;
        let mut conditions = namesake["status"]["conditions"].as_array().into_iter().flatten();
        let name_is_ready = conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        Ok(Admission { cluster_version: version(&client, &server).await.ok().flatten(), name_is_ready })
    }

    async fn mark_not_ready(&self, node: &str) -> Result<()> {
        let (client, server) = self.as_kubelet()?;
        let patch = json!({"status": {"conditions": [{
            "type": "Ready",
            "status": "False",
            "reason": "KubeletStopped",
            "message": "nodeagent stopped the kubelet to reset this node",
            "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
        }]}});
        let request = client.patch(format!("{server}/api/v1/nodes/{node}/status")).body(patch.to_string());
        send(request.header("content-type", "application/strategic-merge-patch+json")).await.map(drop)
    }

    async fn annotate(&self, node: &Value, key: &str, value: &str) -> Result<()> {
        let ((client, server), read) = (self.as_kubelet()?, &node["metadata"]);
        let patch = json!({"metadata": {"resourceVersion": read["resourceVersion"], "annotations": {key: value}}});
        let url = format!("{server}/api/v1/nodes/{}", read["name"].as_str().unwrap_or_default());
        let request = client.patch(url).body(patch.to_string());
        send(request.header("content-type", "application/merge-patch+json")).await.map(drop)
    }

    async fn kubelet_config(&self) -> Result<Value> {
        let (client, server) = self.as_kubelet()?;
        let map = send(client.get(format!("{server}/api/v1/namespaces/kube-system/configmaps/kubelet-config"))).await?;
        Ok(embedded_yaml(&map, "kubelet"))
    }

    async fn cluster_config(&self) -> Result<Value> {
        let (client, server) = self.as_kubelet()?;
        let map = send(client.get(format!("{server}/api/v1/namespaces/kube-system/configmaps/kubeadm-config"))).await?;
        Ok(embedded_yaml(&map, "ClusterConfiguration"))
    }

    async fn read_as_admin(&self, path: &str) -> Result<Value> {
        let (client, server) = self.as_admin()?;
        send(client.get(format!("{server}/{path}"))).await
    }

    async fn patch_as_admin(&self, path: &str, patch: &Value) -> Result<()> {
        let (client, server) = self.as_admin()?;
        let request = client.patch(format!("{server}/{path}?fieldManager=nodeagent")).body(patch.to_string());
        send(request.header("content-type", "application/strategic-merge-patch+json")).await.map(drop)
    }

    async fn check_ready(&self, address: SocketAddr) -> Result<()> {
        const UNREADY: &str = "this node's apiserver is not ready";
        let (client, _) = if Credentials::are_valid(&self.0) { self.as_kubelet() } else { self.as_admin() }?;
        let reply = client.get(format!("https://{address}/readyz")).send().await.context(UNREADY)?;
        let (status, checks) = (reply.status(), reply.text().await.unwrap_or_default());
        let failing = checks.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next());
        let failing: String = failing.take(5).map(|check| format!("; its check {check} fails")).collect();
        status.is_success().then_some(()).ok_or_else(|| Problem::failed(format!("{UNREADY}: {status}{failing}")))
    }

    async fn metrics(&self, address: SocketAddr) -> Result<String> {
        let (client, _) = self.as_admin()?;
        let read =
            async { client.get(format!("https://{address}/metrics")).send().await?.error_for_status()?.text().await };
        read.await.context("reading its metrics")
    }

    async fn delete_as_admin(&self, path: &str, version: &str) -> Result<()> {
        let (client, server) = self.as_admin()?;
        let options = json!({"preconditions": {"resourceVersion": version}});
        send(client.delete(format!("{server}/{path}")).json(&options)).await.map(drop)
    }

    async fn served_at(&self, address: SocketAddr) -> Result<CertificateFacts> {
        let mut client = builder(b"")?.tls_danger_accept_invalid_certs(true).tls_info(true);
        // etcd answers nobody without one.
        let [certificate, key] = ["crt", "key"].map(|end| self.0.pki().join(format!("etcd/healthcheck-client.{end}")));
        if let Some((certificate, key)) = files::read(&certificate)?.zip(files::read(&key)?) {
            let identity = reqwest::Identity::from_pem(&[certificate, key].join(&b'\n'));
            client = client.identity(identity.context("reading etcd's client key")?);
        }
        let asked = client.build().context("configuring TLS")?.get(format!("https://{address}/version")).send();
        let reply = asked.await.context(format!("asking {address}"))?;
        let served = reply.extensions().get::<reqwest::tls::TlsInfo>().and_then(|tls| tls.peer_certificate());
        CertificateFacts::of(served.unwrap_or_default())
    }

    async fn certify(&self, endpoint: Option<&str>, token: &Token, request: &str) -> Result<String> {
        let Credentials { server, ca, .. } =
            Credentials::read(&self.0)?.ok_or_else(|| Problem::failed("this machine has not joined a cluster"))?;
        let server = endpoint.map_or(server, |endpoint| format!("https://{endpoint}"));
        let all = format!("{server}/apis/certificates.k8s.io/v1/certificatesigningrequests");
        let spec = json!({
            "request": BASE64_STANDARD.encode(request),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        });
        let client = builder(&ca)?.build().context("configuring TLS")?;
        let ask = client.post(&all).json(&json!({"metadata": {"generateName": "node-csr-"}, "spec": spec}));
        let made = send(ask.bearer_auth(token.expose())).await?;
        let name = made["metadata"]["name"].as_str().unwrap_or_default();
        for _ in 0..480 {
            let status = &send(client.get(format!("{all}/{name}")).bearer_auth(token.expose())).await?["status"];
            if let Some(pem) = status["certificate"].as_str().and_then(|pem| BASE64_STANDARD.decode(pem).ok()) {
                return Ok(String::from_utf8_lossy(&pem).into_owned());
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Err(Problem::failed(format!("the cluster has not signed the request {name} in two minutes"))
            .remedy("check its controller manager, or approve the next request with `kubectl certificate approve`"))
    }

    async fn version(&self) -> Result<Option<Version>> {
        let (client, server) = self.as_kubelet()?;
        version(&client, &server).await
    }

    async fn clock(&self, server: &str) -> Result<Option<Timestamp>> {
        let reply =
            stranger()?.get(format!("{server}/version")).send().await.map_err(|error| unreachable(causes(&error)))?;
        let date = reply.headers().get("date").and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        Ok(date.and_then(|date| date.try_into().ok()))
    }

    async fn node(&self, name: &str) -> Result<Value> {
        let (client, server) = self.as_kubelet()?;
        send(client.get(format!("{server}/api/v1/nodes/{name}"))).await
    }

    async fn pods(&self, node: &str) -> Result<Vec<BoundPod>> {
        let (client, server) = self.as_kubelet()?;
        // Version 0 is answered from the apiserver's cache, where the selector has an index.
        let list =
            send(client.get(format!("{server}/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{node}")))
                .await?;
        Ok(list["items"].as_array().into_iter().flatten().map(BoundPod::of).collect())
    }
}
