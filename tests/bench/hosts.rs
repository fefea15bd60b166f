//! Real agents on simulated machines, for Nodes of a real apiserver: `simulated-hosts CLUSTER_CA NAME=ADDRESS...`.
//!
//! It also plays their kubelets: it posts each machine's status to its Node, and says that probe pods run.

use std::{collections::HashSet, net::IpAddr, path::Path};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use nodeagent_daemon::Limits;
use nodeagent_pki::Authority;
use nodeagent_proto::DEFAULT_PORT;
use nodeagent_tests::simulated::{RunningAgent, SimulatedCluster, SimulatedMachine};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Duration, sleep};

/// The lab's control plane, in case a real agent is asked to reach a probe pod.
const POD_ADDRESS: &str = "10.77.0.10";

/// Tries for a minute, since the benchmark may restart the apiserver.
async fn post_status<K: Clone + DeserializeOwned + std::fmt::Debug>(api: &Api<K>, name: &str, status: &Value) {
    for _ in 0..120 {
        match api.patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await {
            Ok(_) => return,
            Err(kube::Error::Api(refusal)) if refusal.code == 404 => return,
            Err(_) => sleep(Duration::from_millis(500)).await,
        }
    }
    panic!("the status of {name} cannot be posted");
}

async fn post_heartbeats(client: Client, simulated: &SimulatedCluster) {
    let nodes = Api::<Node>::all(client);
    for number in 0.. {
        let (resource, node) = simulated.write_number(number).await;
        if let ("nodes", Some(name)) = (&*resource, node["metadata"]["name"].as_str()) {
            post_status(&nodes, name, &node["status"]).await;
        }
    }
}

async fn run_probe_pods(client: Client, names: &HashSet<&str>) {
    let pods = Api::<Pod>::namespaced(client, nodeagent_fleet::NAMESPACE);
    let mut changes = watcher(pods.clone(), watcher::Config::default()).default_backoff().applied_objects().boxed();
    loop {
        let Ok(Some(pod)) = changes.try_next().await else { continue };
        let is_here = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).is_some_and(|at| names.contains(at));
        if is_here && pod.status.as_ref().is_none_or(|status| status.pod_ip.is_none()) {
            post_status(&pods, &pod.name_any(), &json!({"phase": "Running", "podIP": POD_ADDRESS})).await;
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    rlimit::increase_nofile_limit(16_384)?;
    nodeagent_pki::install_crypto_provider();
    let words: Vec<_> = std::env::args().skip(1).collect();
    let (ca, hosts) = words.split_first().ok_or("give the cluster's CA, then NAME=ADDRESS for each host")?;
    let hosts: Vec<_> = hosts.iter().filter_map(|host| host.split_once('=')).collect();
    let authority = Authority::load(Path::new(&std::env::var("NODEAGENT_HOME")?))?;
    let (simulated, mut agents) = (SimulatedCluster::with_ca(std::fs::read_to_string(ca)?), Vec::new());
    for (name, address) in &hosts {
        let (machine, identity) =
            (SimulatedMachine::worker(name, "1.32.2", &simulated), authority.issue_node(name, &[])?);
        let at = (address.parse::<IpAddr>()?, DEFAULT_PORT).into();
        agents.push(RunningAgent::start_at(&machine, &identity, Limits::default(), at).await);
    }
    let (client, names) = (Client::try_default().await?, hosts.iter().map(|(name, _)| *name).collect());
    println!("ready");
    // It ends with whoever started it, and so removes its machines' files.
    let input_closes = tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()));
    tokio::select! {
        () = post_heartbeats(client.clone(), &simulated) => {}
        () = run_probe_pods(client, &names) => {}
        _ = input_closes => {}
    }
    Ok(())
}
