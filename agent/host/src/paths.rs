//! Where things are, beneath a root: `/`, an archive, or a test's directory.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

#[derive(Clone, Debug)]
pub struct Paths {
    root: PathBuf,
    /// The root of the machine that this is a copy from, or else the same.
    origin: PathBuf,
}

/// The second path, where there is one, is Windows'.
macro_rules! locations {
    ($($name:ident = $path:literal $(| $windows:literal)?),* $(,)?) => {
        impl Paths {
            $(pub fn $name(&self) -> PathBuf { self.join($(if cfg!(windows) { $windows } else)? { $path }) })*
        }
    };
}

locations! {
    agent_config = "etc/nodeagent/config.toml" | "ProgramData/nodeagent/config.toml",
    agent_identity = "etc/nodeagent/identity" | "ProgramData/nodeagent/identity",
    agent_state = "var/lib/nodeagent" | "ProgramData/nodeagent/state",
    etcd_peers = "var/lib/nodeagent/etcd-peers",
    restore_progress = "var/lib/nodeagent/etcd-restore.json",
    sent_snapshots = "var/lib/nodeagent/sent-snapshots",
    kubelet_base = "var/lib/nodeagent/kubelet-base.json" | "ProgramData/nodeagent/state/kubelet-base.json",
    applied_settings = "var/lib/nodeagent/settings.json" | "ProgramData/nodeagent/state/settings.json",
    agent_cache = "var/cache/nodeagent" | "ProgramData/nodeagent/cache",
    kubernetes = "etc/kubernetes",
    manifests = "etc/kubernetes/manifests",
    kubeadm_patches = "etc/kubernetes/patches",
    pki = "etc/kubernetes/pki",
    cluster_ca = "etc/kubernetes/pki/ca.crt",
    kubeconfig = "etc/kubernetes/kubelet.conf",
    bootstrap_kubeconfig = "etc/kubernetes/bootstrap-kubelet.conf",
    kubelet_dir = "var/lib/kubelet",
    kubelet_config = "var/lib/kubelet/config.yaml",
    kubelet_instance_config = "var/lib/kubelet/instance-config.yaml",
    kubelet_flags = "var/lib/kubelet/kubeadm-flags.env",
    kubelet_defaults = "etc/default/kubelet" | "k/kubelet.env",
    kubelet_sysconfig = "etc/sysconfig/kubelet",
    pki_link = "var/lib/kubelet/etc/kubernetes/pki",
    containerd_config = "etc/containerd/config.toml" | "Program Files/containerd/config.toml",
    cni_configs = "etc/cni/net.d",
    cni_state = "var/lib/cni",
}

impl Paths {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        Self { origin: root.clone(), root }
    }

    /// A copy of some of this machine's files, such as a backup.
    pub fn copy_at(&self, root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), origin: self.origin.clone() }
    }

    pub fn origin(&self) -> Self {
        Self::at(&self.origin)
    }

    /// This machine's own. Kubernetes on Windows knows no other drive.
    pub fn system() -> Self {
        Self::at(if cfg!(windows) { r"C:\" } else { "/" })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        let beneath =
            path.as_ref().components().filter(|part| !matches!(part, Component::Prefix(_) | Component::RootDir));
        self.root.components().chain(beneath).collect()
    }

    pub fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }

    /// A path beneath the root, as the machine itself knows it.
    pub fn show(&self, path: &Path) -> String {
        Self::system().join(self.relative(path)).display().to_string()
    }

    /// Whether this process owns the root, and so can read all of it.
    pub fn is_ours(&self) -> bool {
        crate::os::can_read_all_of(&self.root)
    }

    /// Like `join`, but a link to an absolute path stays beneath the root.
    pub fn follow(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.join(path);
        match fs::read_link(&path) {
            Ok(target) if target.has_root() => self.join(target),
            _ => path,
        }
    }
}
