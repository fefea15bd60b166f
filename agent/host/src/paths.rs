//! Where things are, beneath a root: `/`, an archive, or a test's directory.

use std::{
    fs,
    path::{Path, PathBuf},
};

#[derive(Clone, Debug)]
pub struct Paths {
    root: PathBuf,
}

macro_rules! locations {
    ($($name:ident = $path:literal),* $(,)?) => {
        impl Paths {
            $(pub fn $name(&self) -> PathBuf { self.join($path) })*
        }
    };
}

locations! {
    agent_config = "etc/nodeagent/config.toml",
    agent_identity = "etc/nodeagent/identity",
    agent_state = "var/lib/nodeagent",
    agent_cache = "var/cache/nodeagent",
    kubernetes = "etc/kubernetes",
    manifests = "etc/kubernetes/manifests",
    pki = "etc/kubernetes/pki",
    cluster_ca = "etc/kubernetes/pki/ca.crt",
    kubeconfig = "etc/kubernetes/kubelet.conf",
    bootstrap_kubeconfig = "etc/kubernetes/bootstrap-kubelet.conf",
    kubelet_dir = "var/lib/kubelet",
    kubelet_config = "var/lib/kubelet/config.yaml",
    kubelet_instance_config = "var/lib/kubelet/instance-config.yaml",
    kubelet_flags = "var/lib/kubelet/kubeadm-flags.env",
    kubelet_defaults = "etc/default/kubelet",
    cni_configs = "etc/cni/net.d",
    cni_state = "var/lib/cni",
}

impl Paths {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    /// Like `join`, but a link to an absolute path stays beneath the root.
    pub fn follow(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.join(path);
        match fs::read_link(&path) {
            Ok(target) if target.is_absolute() => self.join(target),
            _ => path,
        }
    }
}
