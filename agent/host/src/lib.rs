//! One module for each thing on a machine.
//!
//! Whatever differs between platforms sits behind a small trait, chosen once in [`Host::this_machine`].
//! Plain files are reached through [`Paths`], so tests can root a whole machine in a temporary directory.

pub mod add_ons;
pub mod addresses;
pub mod apiserver;
pub mod archive;
pub mod blueprint;
pub mod boot;
pub mod certificates;
pub mod changes;
mod command;
pub mod control_plane;
pub mod deprecated_apis;
pub mod distribution;
pub mod etcd;
pub mod files;
#[cfg(unix)]
pub mod firewall;
mod grpc;
pub mod kubeadm;
pub mod kubelet;
pub mod launch;
mod logs;
pub mod minors;
pub mod mounts;
pub mod network;
pub mod os;
pub mod owned;
pub mod packages;
pub mod patches;
mod paths;
pub mod processes;
#[cfg(unix)]
mod reboot;
pub mod removed_options;
pub mod route;
pub mod runtime;
pub mod services;
pub mod settings;
pub mod shared_files;
pub mod static_pods;
mod status;
pub mod windows;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
};

pub use logs::last_lines_of_pod;
pub use paths::Paths;
use regex::Regex;

/// Where slow work says what it is doing or waiting for.
pub type Say<'a> = &'a (dyn Fn(&str) + Send + Sync);

#[derive(Clone)]
pub struct Host {
    pub paths: Paths,
    pub services: Arc<dyn services::Services>,
    pub packages: Arc<dyn packages::Packages>,
    pub kubeadm: Arc<dyn kubeadm::Kubeadm>,
    pub kubelet: Arc<dyn kubelet::Kubelet>,
    pub runtime: Arc<dyn runtime::Runtime>,
    pub mounts: Arc<dyn mounts::Mounts>,
    pub network: Arc<dyn network::Network>,
    pub apiserver: Arc<dyn apiserver::ApiServer>,
    pub etcd: Arc<dyn etcd::Etcd>,
}

impl Host {
    pub fn this_machine() -> Self {
        nodeagent_pki::install_crypto_provider();
        let paths = Paths::system();
        #[cfg(unix)]
        let (services, packages, mounts, network) = (
            services::Systemd,
            Arc::new(packages::Either::new(&paths)),
            mounts::MountTable,
            network::Netfilter(paths.clone()),
        );
        #[cfg(windows)]
        let (services, packages, mounts, network) = (
            windows::services::Scm(paths.clone()),
            Arc::new(packages::plain::Programs::new(paths.clone())),
            windows::links::Links(paths.clone()),
            windows::hns::Hns,
        );
        Self {
            services: Arc::new(services),
            packages,
            kubeadm: Arc::new(kubeadm::InstalledKubeadm),
            kubelet: Arc::new(kubelet::InstalledKubelet(paths.clone())),
            runtime: Arc::new(runtime::Cri),
            mounts: Arc::new(mounts),
            network: Arc::new(network),
            apiserver: Arc::new(apiserver::Https(paths.clone())),
            etcd: Arc::new(etcd::LocalMember(paths.clone())),
            paths,
        }
    }
}

/// What a platform answers for a part that it does not have.
fn unsupported<T>(what: &str) -> nodeagent_proto::Result<T> {
    Err(nodeagent_proto::Problem::blocked(format!("this machine's agent cannot {what}"), "do that by hand"))
}

/// Compiled once: a status on an RPM node asks for the same few for every line and section that it reads.
fn pattern(source: &str) -> Regex {
    static COMPILED: Mutex<BTreeMap<String, Regex>> = Mutex::new(BTreeMap::new());
    let compile = || Regex::new(source).expect("patterns are constants, or escaped");
    COMPILED.lock().unwrap_or_else(PoisonError::into_inner).entry(source.into()).or_insert_with(compile).clone()
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
