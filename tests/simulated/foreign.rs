//! Other people's files and secrets, around a node that goes through every plan and its undo.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Mutex,
};

use async_trait::async_trait;
use nodeagent_daemon::{Machine, bundle, diagnose};
use nodeagent_engine::{Executor, Journal, Notes, StepResult};
use nodeagent_host::{Paths, files};
use nodeagent_proto::{Problem, State, Step};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::json;

use crate::host_plans::{HostWorld, KINDS};

const PLACES: [&str; 14] = [
    "etc/kubernetes",
    "etc/kubernetes/audit",
    "etc/kubernetes/manifests",
    "etc/kubernetes/pki",
    "etc/kubernetes/pki/etcd",
    "etc/kubernetes/tmp",
    "var/lib/etcd",
    "var/lib/kubelet",
    "var/lib/kubelet/checkpoints",
    "var/lib/kubelet/device-plugins",
    "var/lib/kubelet/local-pv/db",
    "var/lib/kubelet/pki",
    "var/lib/kubelet/plugins/driver.example",
    "k",
];
/// Each is close to a name of Kubernetes' own.
const NAMES: [&str; 8] =
    ["data", "my_state", "config.yaml.orig", "kubelet.conf.bak", "oidc-ca.crt", "a b\n", ".hidden", "StartKubelet.ps1"];
/// A pod's own, which last until the node leaves its cluster.
const EMPTY_DIR: &str = "var/lib/kubelet/pods/shipper/volumes/kubernetes.io~empty-dir/buffer";
const FOREIGN: &str = "not-ours";
const SECRET: &str = "s3cr3t";

/// Someone who works on the node meanwhile.
struct Owner {
    random: StdRng,
    paths: Paths,
    places: Vec<&'static str>,
    /// Each file as it was last left; `None` once deleted.
    files: BTreeMap<PathBuf, Option<String>>,
    /// The kubelet settings that were added, if this node keeps its kubelet.
    settings: Option<Vec<String>>,
}

impl Owner {
    fn work(&mut self, edits: usize) {
        for _ in 0..edits {
            let known: Vec<_> = self.files.keys().cloned().collect();
            let fresh =
                Path::new(self.places.choose(&mut self.random).unwrap()).join(NAMES.choose(&mut self.random).unwrap());
            let file =
                known.choose(&mut self.random).filter(|_| self.random.random_bool(0.5)).cloned().unwrap_or(fresh);
            let content =
                self.random.random_bool(0.8).then(|| format!("{FOREIGN} {SECRET} {}", self.random.random::<u32>()));
            match &content {
                Some(content) => files::write(&self.paths.join(&file), content, 0o600).unwrap(),
                None => files::remove(&self.paths.join(&file)).unwrap(),
            }
            self.files.insert(file, content);
        }
        if let Some(added) = self.settings.as_mut().filter(|_| self.random.random_bool(0.3)) {
            let mut config = files::read_yaml(&self.paths.kubelet_config()).unwrap().unwrap();
            added.push(format!("setting{}", added.len()));
            config[added.last().unwrap()] = SECRET.into();
            files::rewrite(&self.paths.kubelet_config(), config.to_string()).unwrap();
        }
    }

    fn check(&self, case: &str) {
        for (file, content) in &self.files {
            assert_eq!(&files::read_text(&self.paths.join(file)).unwrap(), content, "{case}: {file:?}");
        }
        for key in self.settings.iter().flatten() {
            let config = files::read_yaml(&self.paths.kubelet_config()).unwrap().unwrap();
            assert_eq!(config[key], SECRET, "{case}: {key} in {config}");
        }
        assert_eq!(holding(&self.paths.agent_state(), FOREIGN), [] as [PathBuf; 0], "{case}: copied");
    }
}

/// The files in `dir` that have `text` in them.
pub fn holding(dir: &Path, text: &str) -> Vec<PathBuf> {
    let inside = |path: PathBuf| match path.is_dir() {
        true => holding(&path, text),
        false => Vec::from_iter(files::read_text(&path).unwrap().filter(|found| found.contains(text)).map(|_| path)),
    };
    files::list(dir).unwrap().into_iter().flat_map(inside).collect()
}

struct Meanwhile<'a> {
    machine: Machine,
    owner: &'a Mutex<Owner>,
    failing: Option<String>,
}

#[async_trait]
impl Executor for Meanwhile<'_> {
    async fn execute(&self, step: &Step, notes: &Notes) -> StepResult {
        self.owner.lock().unwrap().work(2);
        let output = self.machine.execute(step, notes).await?;
        if self.failing.as_ref() == Some(&step.id) { Err(Problem::failed("injected").into()) } else { Ok(output) }
    }
}

/// Returns how it ended, and all that it told its caller.
async fn run(world: &HostWorld, kind: &str, owner: &Mutex<Owner>, fails: bool) -> (State, String) {
    let (plan, journal, machine) = world.begin(world.request(kind)).await.unwrap();
    let failing = plan.steps.choose(&mut owner.lock().unwrap().random).filter(|_| fails).map(|step| step.id.clone());
    let progress = nodeagent_engine::run(&plan, journal.clone(), &Meanwhile { machine, owner, failing }).await.unwrap();
    // Settings give way to an owner who edits the kubelet's file at that very moment.
    let gave_way = |problem: &Problem| kind.starts_with("settings") && problem.detail.contains(" just ");
    assert!(
        progress.undo_problem.is_none() && (fails || progress.problem.as_ref().is_none_or(gave_way)),
        "{kind}: {progress:?}"
    );
    (progress.state, json!([plan, progress, journal.events().await.unwrap()]).to_string())
}

fn plant_secrets(world: &HostWorld) {
    let (machine, url) = (&world.machine, format!("https://pods.example/{SECRET}?sig={SECRET}"));
    if let Some(mut config) = files::read_yaml(&machine.paths.kubelet_config()).unwrap() {
        config["staticPodURLHeader"] = json!({"X-Own": [SECRET]});
        config["staticPodURL"] = url.clone().into();
        files::rewrite(&machine.paths.kubelet_config(), config.to_string()).unwrap();
    }
    let container = json!({"name": "a", "args": ["-p", SECRET], "env": [{"name": "A", "value": SECRET}]});
    let pod = json!({"metadata": {"name": "secretive"}, "spec": {"containers": [container]}});
    machine.write("etc/kubernetes/manifests/secretive.json", &pod.to_string());
    let mut parts = machine.parts();
    parts.environment.insert("OWN".into(), SECRET.into());
    parts.log = vec![
        format!(
            r#"E0101 kuberuntime_manager.go:1] "Unhandled Error" err="container &Container{{Name:a,Command:[/a {SECRET}],Args:[{SECRET}],WorkingDir:,Env:[]EnvVar{{EnvVar{{Name:A,Value:{SECRET},ValueFrom:nil,}},}},}} start failed in pod a""#
        ),
        format!(r#"E0101 http.go:1] "Failed to read pods from URL" err="Get \"{url}\": EOF""#),
    ];
}

async fn one_case(kind: &'static str, seed: u64) {
    let (world, case, fails) = (HostWorld::new(kind).await, format!("{kind} with seed {seed}"), seed % 2 == 1);
    let (paths, leaves) = (world.machine.paths.clone(), kind.starts_with("reset") || kind.starts_with("leave"));
    plant_secrets(&world);
    let owner = Mutex::new(Owner {
        random: StdRng::seed_from_u64(seed * 100 + KINDS.iter().position(|other| *other == kind).unwrap() as u64),
        places: PLACES.into_iter().chain((!leaves).then_some(EMPTY_DIR)).collect(),
        files: BTreeMap::new(),
        settings: (!leaves && paths.kubelet_config().exists()).then(Vec::new),
        paths,
    });
    owner.lock().unwrap().work(20);
    // What an upgrade then writes, and its undo must take back from between the owner's settings.
    world.machine.parts().cluster_settings = Some(json!({"podPidsLimit": 99}));

    let is_upgrade = ["in-place", "rejoin"].contains(&kind);
    let mut said = if is_upgrade { run(&world, "prepare", &owner, false).await.1 } else { String::new() };
    let (state, more) = run(&world, kind, &owner, fails).await;
    said += &more;
    owner.lock().unwrap().check(&case);
    if is_upgrade {
        let arrived =
            || files::read_yaml(&world.machine.paths.kubelet_config()).unwrap().unwrap()["podPidsLimit"] == 99;
        assert_eq!(arrived(), state == State::Succeeded, "{case}");
        said += &run(&world, "rollback", &owner, false).await.1;
        owner.lock().unwrap().check(&case);
        assert!(!arrived(), "{case}");
    }
    let host = world.machine.host();
    said += &json!([host.status().await, diagnose(&host, &Default::default(), None).await, bundle(&host).await])
        .to_string();
    let leak = said.find(SECRET).map(|at| &said[at.saturating_sub(200)..at + SECRET.len()]);
    assert_eq!(leak, None, "{case}");
}

#[tokio::test]
async fn every_plan_and_undo_leaves_foreign_files_as_their_owner_did_and_tells_no_secret() {
    let seeds = if std::env::var_os("NODEAGENT_ALL_FAULTS").is_some() { 60 } else { 6 };
    for kind in KINDS {
        let seeds = if ["in-place", "rejoin"].contains(&kind) { seeds * 4 } else { seeds };
        for seed in 0..seeds {
            one_case(kind, seed).await;
        }
    }
}
