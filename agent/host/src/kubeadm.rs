//! Running kubeadm, and writing the configuration that it is given.

use std::{net::IpAddr, path::Path};

use async_trait::async_trait;
use nodeagent_proto::{Context, Discovery, Problem, Result, Token, Version};
use serde_json::{Map, Value, json};

use crate::{
    Paths,
    add_ons::AddOn,
    command::Command,
    control_plane::StaticPod,
    files,
    kubelet::{Credentials, Flag},
    services::run_job,
    unsupported,
};

#[async_trait]
pub trait Kubeadm: Send + Sync {
    async fn version(&self) -> Result<Version>;
    /// Runs the checks of a join, but for the `ignored` ones, and changes nothing.
    async fn check_join(&self, config: &Path, ignored: &[String]) -> Result<()>;
    /// Creates `receipt` on success, even if the agent is no longer there to see it.
    async fn join(&self, config: &Path, receipt: &Path, ignored: &[String]) -> Result<()>;
    /// Has the kubeadm at `program` run the checks of `upgrade node`, and changes nothing.
    async fn check_upgrade_node(&self, program: &Path, ignored: &[String]) -> Result<()>;
    async fn upgrade_node(&self, patches: &Path, ignored: &[String]) -> Result<()>;

    /// Runs the checks of the cluster's upgrade, but for the `ignored` ones, and changes nothing.
    async fn check_upgrade(&self, _version: Version, _ignored: &[String]) -> Result<()> {
        unsupported("upgrade a control plane")
    }

    /// The first control plane names the cluster's new version, and the others follow it.
    async fn upgrade_control_plane(
        &self,
        _first: Option<Version>,
        _patches: &Path,
        _ignored: &[String],
        _skipped: &[AddOn],
    ) -> Result<()> {
        unsupported("upgrade a control plane")
    }

    /// The images of the control plane that this ClusterConfiguration describes.
    async fn images(&self, _config: &Path) -> Result<Vec<String>> {
        unsupported("list a control plane's images")
    }

    /// From the static pods, now at `running`, to what kubeadm would write. It leaves out etcd's.
    async fn manifest_diff(&self, _running: Version) -> Result<String> {
        unsupported("compare a control plane's manifests")
    }

    /// As [`Self::join`]. It adds an etcd learner, and promotes that once it has caught up.
    async fn join_control_plane(&self, _config: &Path, _receipt: &Path, _ignored: &[String]) -> Result<()> {
        unsupported("join as a control plane")
    }

    /// Takes a configuration from [`offline_configuration`], as does the next.
    async fn renew_certificates(&self, _config: &Path) -> Result<()> {
        unsupported("renew certificates")
    }

    /// Makes `apiserver.crt` and its key in the configuration's `certificatesDir`, which has only the CA.
    async fn issue_for_apiserver(&self, _config: &Path) -> Result<()> {
        unsupported("renew certificates")
    }

    /// A client certificate for this node's kubelet with its key, in PEM, signed here.
    async fn issue_for_kubelet(&self, _config: &Path, _node: &str) -> Result<String> {
        unsupported("renew certificates")
    }
}

pub struct InstalledKubeadm;

/// Before 1.31, kubeadm.exe cannot tell that SYSTEM is privileged.
const AS_SYSTEM: Option<&str> = if cfg!(windows) { Some("--ignore-preflight-errors=IsPrivilegedUser") } else { None };

fn ignoring(command: Command, ignored: &[String]) -> Command {
    command.args(ignored.iter().map(|check| format!("--ignore-preflight-errors={check}"))).args(AS_SYSTEM)
}

async fn run_upgrade(command: Command, ignored: &[String]) -> Result<()> {
    let command = ignoring(command, ignored);
    match run_job(&command, None).await {
        // kubeadm checks CoreDNS's migration even in a cluster that has none, and then leaves it alone.
        Err(problem) if problem.detail.contains("start version '' not supported") => {
            run_job(&command.arg("--ignore-preflight-errors=CoreDNSUnsupportedPlugins,CoreDNSMigration"), None).await
        }
        outcome => outcome,
    }
}

#[async_trait]
impl Kubeadm for InstalledKubeadm {
    async fn version(&self) -> Result<Version> {
        let said = Command::new("kubeadm", ["version", "--output=short"]).run().await?;
        Version::within(&said).ok_or_else(|| Problem::failed(format!("kubeadm gives its version as {said:?}")))
    }

    async fn check_join(&self, config: &Path, ignored: &[String]) -> Result<()> {
        // What a reset and an install will have put right by then.
        let files = ["kubelet.conf", "bootstrap-kubelet.conf", "pki-ca.crt"]
            .map(|file| format!("FileAvailable--etc-kubernetes-{file}"));
        let mut ignore = format!("--ignore-preflight-errors=Port-10250,KubeletVersion,{}", files.join(","));
        if cfg!(windows) {
            // A check is named after its path, in which only forward slashes are replaced.
            ignore +=
                r",FileAvailable-\etc\kubernetes\kubelet.conf,FileAvailable-\etc\kubernetes\bootstrap-kubelet.conf";
            ignore += r",FileAvailable-C:-etc-kubernetes-pki-ca.crt,FileAvailable-\etc\kubernetes\pki\ca.crt";
        }
        let check = Command::new("kubeadm", ["join", "phase", "preflight", &ignore, "--config"]).arg(config);
        run_job(&ignoring(check, ignored).limit(120), None).await
    }

    async fn join(&self, config: &Path, receipt: &Path, ignored: &[String]) -> Result<()> {
        let join = Command::new("kubeadm", ["join", "--config"]).arg(config);
        run_job(&ignoring(join, ignored).limit(300), Some(receipt)).await
    }

    async fn check_upgrade_node(&self, program: &Path, ignored: &[String]) -> Result<()> {
        let check = Command::new(program, ["upgrade", "node", "phase", "preflight"]);
        run_job(&ignoring(check, ignored).limit(300), None).await
    }

    async fn upgrade_node(&self, patches: &Path, ignored: &[String]) -> Result<()> {
        let upgrade = Command::new("kubeadm", ["upgrade", "node", "--patches"]).arg(patches);
        run_job(&ignoring(upgrade, ignored).limit(120), None).await
    }

    async fn check_upgrade(&self, version: Version, ignored: &[String]) -> Result<()> {
        run_upgrade(Command::new("kubeadm", ["upgrade", "plan", &format!("v{version}")]).limit(180), ignored).await
    }

    async fn upgrade_control_plane(
        &self,
        first: Option<Version>,
        patches: &Path,
        ignored: &[String],
        skipped: &[AddOn],
    ) -> Result<()> {
        let upgrade = match first {
            Some(version) => Command::new("kubeadm", ["upgrade", "apply", &format!("v{version}"), "--yes"]),
            None => Command::new("kubeadm", ["upgrade", "node"]),
        };
        let upgrade = upgrade.args(skipped.iter().map(|add_on| format!("--skip-phases=addon/{}", add_on.name())));
        // kubeadm gives each of four components five minutes, and puts the old one back if that is not enough.
        run_upgrade(upgrade.arg("--patches").arg(patches).limit(1800), ignored).await
    }

    async fn join_control_plane(&self, config: &Path, receipt: &Path, ignored: &[String]) -> Result<()> {
        let join = Command::new("kubeadm", ["join", "--config"]).arg(config);
        run_job(&ignoring(join, ignored).limit(1200), Some(receipt)).await
    }

    async fn renew_certificates(&self, config: &Path) -> Result<()> {
        run_job(&Command::new("kubeadm", ["certs", "renew", "all", "--config"]).arg(config).limit(300), None).await
    }

    async fn issue_for_kubelet(&self, config: &Path, node: &str) -> Result<String> {
        let name = format!("--client-name=system:node:{node}");
        let issue = Command::new("kubeadm", ["kubeconfig", "user", "--org=system:nodes", &name, "--config"]);
        let printed = serde_saphyr::from_str(&issue.arg(config).limit(120).run().await?).unwrap_or_default();
        let Credentials { certificate, key, .. } = Credentials::within(&Paths::system(), "kubeadm's answer", &printed)?;
        String::from_utf8([certificate, key].concat()).context("reading kubeadm's answer")
    }

    async fn images(&self, config: &Path) -> Result<Vec<String>> {
        let listed = Command::new("kubeadm", ["config", "images", "list", "--config"]).arg(config).run().await?;
        Ok(listed.split_whitespace().map(Into::into).collect())
    }

    async fn manifest_diff(&self, running: Version) -> Result<String> {
        Command::new("kubeadm", ["upgrade", "diff", &format!("v{running}")]).run().await
    }

    async fn issue_for_apiserver(&self, config: &Path) -> Result<()> {
        Command::new("kubeadm", ["init", "phase", "certs", "apiserver", "--config"])
            .arg(config)
            .limit(120)
            .run()
            .await
            .map(drop)
    }
}

/// Writes a directory for kubeadm's `--patches` that lays `settings` over the cluster's kubelet configuration.
pub fn write_patches(dir: &Path, settings: &Value) -> Result<()> {
    files::write(&dir.join("kubeletconfiguration+merge.json"), settings.to_string(), 0o600)
}

/// All that kubeadm needs to sign certificates without asking the cluster. `cluster` is the ClusterConfiguration, or null,
/// and `more` is laid over what is taken from it.
pub fn offline_configuration(paths: &Paths, kubeadm: Version, cluster: &Value, more: &Value) -> Result<String> {
    let (api, choices): (_, &[&str]) = match kubeadm.series() >= (1, 31) {
        true => ("kubeadm.k8s.io/v1beta4", &["certificateValidityPeriod", "encryptionAlgorithm"]),
        false => ("kubeadm.k8s.io/v1beta3", &[]),
    };
    let mut config =
        json!({"apiVersion": api, "kind": "ClusterConfiguration", "kubernetesVersion": format!("v{kubeadm}")});
    choices.iter().filter(|key| cluster[key].is_string()).for_each(|key| config[key] = cluster[key].clone());
    json_patch::merge(&mut config, more);
    // Left to itself, kubeadm wants a default route.
    let address = StaticPod::read(paths, "kube-apiserver")?.and_then(|pod| pod.flag("advertise-address"));
    let own =
        json!({"apiVersion": api, "kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": address}});
    Ok(format!("{config}\n---\n{own}\n"))
}

const MANIFESTS_CHECK: &str =
    if cfg!(windows) { r"DirAvailable-\etc\kubernetes\manifests" } else { "DirAvailable--etc-kubernetes-manifests" };

pub struct JoinConfiguration<'a> {
    pub discovery: &'a Discovery,
    pub token: &'a Token,
    pub node_name: &'a str,
    pub cri_socket: &'a str,
    pub kubelet_flags: &'a [Flag],
    pub patches: &'a Path,
}

impl JoinConfiguration<'_> {
    pub fn render_for_control_plane(&self, kubeadm: Version, address: Option<IpAddr>) -> Value {
        let mut config = self.render(kubeadm);
        config["controlPlane"] = json!({"localAPIEndpoint": {"advertiseAddress": address}});
        config
    }

    /// In the API version that this kubeadm accepts. JSON is YAML, and keeps every value as text.
    pub fn render(&self, kubeadm: Version) -> Value {
        let flags = self.kubelet_flags.iter();
        let mut config = json!({
            "kind": "JoinConfiguration",
            "discovery": {"bootstrapToken": {
                "apiServerEndpoint": self.discovery.endpoint,
                "token": self.token,
                "caCertHashes": self.discovery.ca_cert_hashes,
            }},
            "nodeRegistration": {
                "name": self.node_name,
                "criSocket": self.cri_socket,
                // Static pods stay through a reset; older kubeadm wants crictl, but a join never runs it.
                "ignorePreflightErrors": [MANIFESTS_CHECK, "FileExisting-crictl"],
            },
            "patches": {"directory": self.patches},
        });
        if kubeadm.series() >= (1, 31) {
            config["apiVersion"] = "kubeadm.k8s.io/v1beta4".into();
            config["nodeRegistration"]["kubeletExtraArgs"] =
                flags.map(|flag| json!({"name": flag.name, "value": flag.value})).collect();
            config["timeouts"] = json!({"discovery": "1m", "kubeletHealthCheck": "1m", "tlsBootstrap": "2m"});
        } else {
            config["apiVersion"] = "kubeadm.k8s.io/v1beta3".into();
            let flags: Map<_, _> = flags.map(|flag| (flag.name.clone(), flag.value.clone().into())).collect();
            config["nodeRegistration"]["kubeletExtraArgs"] = flags.into();
            config["discovery"]["timeout"] = "1m".into();
        }
        config
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_arguments_take_the_shape_of_each_api_version() {
        let config = JoinConfiguration {
            discovery: &Discovery { endpoint: "cp:6443".into(), ca_cert_hashes: vec![] },
            token: &"abcdef.0123456789abcdef".parse().unwrap(),
            node_name: "123",
            cri_socket: "unix:///c.sock",
            kubelet_flags: &[Flag { name: "max-pods".into(), value: "50".into() }],
            patches: Path::new("/p"),
        };
        let [old, new] = ["1.30.3", "1.31.0"].map(|version| config.render(Version::within(version).unwrap()));
        assert_eq!(old["apiVersion"], "kubeadm.k8s.io/v1beta3");
        assert_eq!(old["nodeRegistration"]["kubeletExtraArgs"], json!({"max-pods": "50"}));
        assert_eq!(new["apiVersion"], "kubeadm.k8s.io/v1beta4");
        assert_eq!(new["nodeRegistration"]["kubeletExtraArgs"], json!([{"name": "max-pods", "value": "50"}]));
    }
}
