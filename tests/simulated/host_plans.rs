//! Every kind of host operation, exhausted.

use std::{collections::BTreeSet, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use nodeagent_daemon::{Agent, Machine};
use nodeagent_engine::{Entry, OperationJournal, Store};
use nodeagent_host::{certificates, etcd::Member, files};
use nodeagent_proto::{
    Blueprint, Disruption, Intent, OperationRequest, Patching, Plan, Progress, Rebooting, Restore, RestoreStage,
    Result, SecretFiles, ServiceAction, State, Strategy, Unit, Upgrade,
};
use nodeagent_tests::{
    exhaust::{Faults, Observation, World, exhaust},
    simulated::{SimulatedCluster, SimulatedMachine},
};

pub const KINDS: [&str; 45] = [
    "service",
    "snapshot",
    "pin",
    "unpin",
    "reset",
    "clean",
    "join",
    "prepare",
    "prepare-in-place",
    "in-place",
    "rejoin",
    "rollback",
    "fix",
    "fix-runtime",
    "restore",
    "stage",
    "prepare-control-plane",
    "upgrade-control-plane",
    "reset-control-plane",
    "reboot-control-plane",
    "pin-runtime",
    "migrate-runtime",
    "provision",
    "provision-plain",
    "remove-control-plane",
    "leave",
    "leave-control-plane",
    "join-windows",
    "reset-windows",
    "self-update",
    "renew-kubelet",
    "renew-control-plane",
    "defragment-control-plane",
    "build-control-plane",
    "replace-control-plane",
    "finish-control-plane",
    "join-control-plane",
    "stage-patches",
    "install-patches",
    "restore-patches",
    "activate",
    "activate-by-reboot",
    "settings",
    "settings-control-plane",
    "restore-settings",
];

const PATCHING: [&str; 3] = ["stage-patches", "install-patches", "restore-patches"];

const SCHEDULER: &str = "etc/kubernetes/manifests/kube-scheduler.yaml";

const RESTORING: [&str; 3] = ["build-control-plane", "replace-control-plane", "finish-control-plane"];

pub struct HostWorld {
    kind: &'static str,
    pub machine: Arc<SimulatedMachine>,
    pub cluster: Arc<SimulatedCluster>,
    store: Arc<Store>,
}

impl HostWorld {
    pub async fn new(kind: &'static str) -> Self {
        let cluster = SimulatedCluster::new();
        // A pin leaves a running kubelet at its old version, which a power cut would change.
        let machine = match kind {
            "join" | "join-windows" | "join-control-plane" | "pin" => SimulatedMachine::new("w1", "1.31.4", &cluster),
            "provision" | "provision-plain" => SimulatedMachine::bare("w1", &cluster),
            _ if kind.ends_with("control-plane") => SimulatedMachine::control_plane("w1", "1.31.4", &cluster),
            _ => SimulatedMachine::worker("w1", "1.31.4", &cluster),
        };
        let store = Store::open(&machine.paths.join("test-journal.db")).unwrap();
        let world = Self { kind, machine, cluster, store };
        if kind.ends_with("windows") {
            world.machine.make_windows();
        } else if kind == "pin" {
            world.machine.parts().key_has_expired = true;
        } else if kind == "migrate-runtime" {
            let cri = "plugins.'io.containerd.grpc.v1.cri'";
            world.machine.write(
                "etc/containerd/config.toml",
                &format!("version = 2\n[{cri}.registry.configs.a.tls]\nca_file = '/ca'\n"),
            );
        } else if kind == "provision-plain" {
            world.machine.parts().packages.clear();
            world.machine.parts().lacks_kubelet_service = true;
            world.publish_plugins();
        } else if kind == "service" {
            world.machine.host().services.act(Unit::Kubelet, ServiceAction::Stop).await.unwrap();
        } else if kind.starts_with("fix") {
            crate::doctor::sicken(&world.machine, &world.cluster, kind == "fix-runtime");
        } else if kind == "restore" {
            world.run("clean", &Faults::default()).await.unwrap();
        } else if kind == "upgrade-control-plane" {
            world.run("prepare-control-plane", &Faults::default()).await.unwrap();
        } else if kind == "remove-control-plane" {
            world.machine.parts().etcd_members[2].is_healthy = false;
        } else if kind.starts_with("renew") {
            world.machine.write_certificate("var/lib/kubelet/pki/kubelet-client-current.pem", -1);
            if kind == "renew-control-plane" {
                for name in ["ca", "front-proxy-ca", "etcd/ca"] {
                    ["crt", "key"]
                        .map(|end| format!("etc/kubernetes/pki/{name}.{end}"))
                        .iter()
                        .for_each(|file| world.machine.write_certificate(file, 99));
                }
                ["pki/apiserver.crt", "admin.conf"]
                    .iter()
                    .for_each(|file| world.machine.write_certificate(&format!("etc/kubernetes/{file}"), -1));
            }
        } else if kind == "defragment-control-plane" {
            world.machine.parts().etcd_alarms = vec!["NOSPACE".into()];
            world.machine.parts().etcd_unused_bytes = 2 << 30;
        } else if let Some(stage) = RESTORING.iter().position(|stage| *stage == kind) {
            world.machine.write(&format!("var/lib/nodeagent/sent-snapshots/{}.db", "0".repeat(64)), "");
            for earlier in &RESTORING[..stage] {
                assert_eq!(world.run(earlier, &Faults::default()).await.unwrap().1.state, State::Succeeded);
            }
        } else if kind == "join-control-plane" {
            let member =
                |name: &str| Member { name: name.into(), is_own: false, is_healthy: true, votes: true, version: None };
            world.machine.parts().etcd_members = ["cp", "cp2"].map(member).into();
        } else if let Some(stage) = PATCHING.iter().position(|it| *it == kind) {
            for earlier in &PATCHING[..stage] {
                assert_eq!(world.run(earlier, &Faults::default()).await.unwrap().1.state, State::Succeeded);
            }
        } else if kind.contains("settings") {
            world.machine.write("proc/sys/vm/swappiness", "60");
            let config = serde_json::json!({"scheduler": {"extraArgs": [{"name": "v", "value": "3"}]}});
            world
                .cluster
                .apply("configmaps", serde_json::json!({"metadata": {"name": "kubeadm-config"}, "data": config}));
            if kind == "settings-control-plane" {
                let container = serde_json::json!({"ready": true, "state": {"running": {"startedAt": Timestamp::MAX}}});
                // The simulated cluster replaces any other status.
                let status = serde_json::json!({"phase": "Pending", "containerStatuses": [container]});
                world
                    .cluster
                    .apply("pods", serde_json::json!({"metadata": {"name": "kube-scheduler-w1"}, "status": status}));
                world.machine.write(
                    SCHEDULER,
                    "spec:\n  containers:\n  - command:\n    - kube-scheduler\n    image: kube-scheduler:v1.31.4\n",
                );
            } else if kind == "restore-settings" {
                assert_eq!(world.run("settings", &Faults::default()).await.unwrap().1.state, State::Succeeded);
            }
        } else if kind == "rollback" {
            for earlier in ["prepare", "rejoin"] {
                assert_eq!(world.run(earlier, &Faults::default()).await.unwrap().1.state, State::Succeeded);
            }
        }
        world
    }

    fn publish_plugins(&self) {
        let script = "mkdir -p mirror/cni-plugins/v1.7.1; cd mirror/cni-plugins/v1.7.1; echo new >loopback
            for arch in amd64 arm64; do name=cni-plugins-linux-$arch-v1.7.1.tgz; tar -czf $name loopback; sha256sum $name >$name.sha256; done";
        let mut shell = std::process::Command::new("sh");
        assert!(shell.args(["-ec", script]).current_dir(self.machine.paths.root()).status().unwrap().success());
    }

    fn send_agent(&self, content: &str) -> Intent {
        let file = self.machine.paths.join("program");
        files::write(&file, content, 0o600).unwrap();
        let sha256 = files::sha256(&file).unwrap();
        self.machine.write(&format!("var/cache/nodeagent/agent/{sha256}"), content);
        Intent::SelfUpdate { sha256, allow_downgrade: false }
    }

    pub fn request(&self, kind: &str) -> OperationRequest {
        let (version, discovery) = ("1.32.3".parse().unwrap(), self.cluster.discovery());
        let upgrade =
            Upgrade { version, restore_point: "before".into(), no_rollback: false, cluster_kubelet_config: false };
        let members = [("w1".into(), "https://w1:2380".into())].into();
        let (restore, mut files) =
            (Restore { id: "r".into(), sha256: "0".repeat(64), members, bump: 1 }, SecretFiles::default());
        let mut send =
            |name: &str, text: &str| files.0.insert(format!("/etc/kubernetes/{name}"), BASE64_STANDARD.encode(text));
        let intent = match kind {
            "renew-kubelet" => Intent::RenewKubelet { endpoint: None },
            "renew-control-plane" => Intent::RenewCertificates {},
            "defragment-control-plane" => Intent::DefragmentEtcd { name: "w1".into(), clear_alarm: true },
            "build-control-plane" => Intent::RestoreEtcd { restore, stage: RestoreStage::Prepare },
            "replace-control-plane" => {
                send("manifests/kube-apiserver.yaml", "spec: {containers: [{image: kube-apiserver:v1.30.9}]}");
                Intent::RestoreEtcd { restore, stage: RestoreStage::Replace }
            }
            "finish-control-plane" => Intent::RestoreEtcd { restore, stage: RestoreStage::Finish },
            "join-control-plane" => {
                send("pki/ca.key", "the key");
                Intent::JoinControlPlane { discovery, node_name: Some("w1".into()), neighbour: None }
            }
            "stage-patches" => {
                Intent::StagePatches { patching: Patching { restore_point: "before".into(), ..Patching::default() } }
            }
            "install-patches" => Intent::InstallPatches { restore_point: "before".into() },
            "restore-patches" => Intent::RestorePatches { restore_point: None },
            "activate" | "activate-by-reboot" => {
                let reboot = if kind == "activate" { Rebooting::Never } else { Rebooting::Always };
                Intent::Activate { reboot, restore_point: Some("before".into()) }
            }
            "settings" | "settings-control-plane" => {
                let settings = serde_json::json!({"kubelet": {"maxPods": 200}, "sysctls": {"vm.swappiness": "1"}});
                let wanted =
                    serde_json::from_value(serde_json::json!({"settings": settings, "control_plane": true})).unwrap();
                Intent::ApplySettings { wanted, restore_point: "before".into(), up_to: Disruption::Restart }
            }
            "restore-settings" => Intent::RestoreSettings { restore_point: None },
            "service" => Intent::Service { action: ServiceAction::Start, unit: Unit::Kubelet },
            "snapshot" => Intent::EtcdSnapshot {},
            "pin" => Intent::PinPackages { version: upgrade.version },
            "unpin" => Intent::UnpinPackages {},
            "reset" | "reset-control-plane" | "reset-windows" => Intent::Reset {},
            "leave" | "leave-control-plane" => Intent::Leave {},
            "self-update" => self.send_agent("new"),
            "garbage" | "broken" | "0.0.1" => self.send_agent(kind),
            "stage" => Intent::StagePackages { version: upgrade.version, cluster_kubelet_config: false },
            "prepare-control-plane" => {
                Intent::PrepareControlPlane { upgrade, discovery: Some(discovery), overrides: Default::default() }
            }
            "upgrade-control-plane" => Intent::UpgradeControlPlane { upgrade, overrides: Default::default() },
            "reboot-control-plane" => Intent::Reboot {},
            "remove-control-plane" => Intent::RemoveEtcdMember { name: "cp3".into() },
            "pin-runtime" => Intent::PinRuntime { version: "1.7.2".into(), restore_point: None },
            "provision" => {
                let repository = self.machine.host().packages.repository().ok();
                Intent::Provision {
                    blueprint: Blueprint { repository, systemd_cgroups: Some(true), ..Blueprint::default() },
                }
            }
            "provision-plain" => Intent::Provision {
                blueprint: Blueprint {
                    programs_dir: Some("/usr/local/bin".into()),
                    binaries: Some(self.machine.paths.join("mirror").display().to_string()),
                    cni_plugin_dirs: vec!["/opt/cni/bin".into()],
                    pki_dir: Some("/etc/kubernetes/ssl".into()),
                    hosts: [("lb".into(), [192, 0, 2, 10].into())].into(),
                    ..Blueprint::default()
                },
            },
            "migrate-runtime" => Intent::PinRuntime { version: "2.1.5".into(), restore_point: None },
            "clean" => Intent::CleanNetwork {},
            "restore" => Intent::RestoreNetwork { backup: None },
            "fix" | "fix-runtime" => Intent::Fix {},
            "join" | "join-windows" => Intent::Join { discovery, node_name: Some("w1".into()), cri_socket: None },
            "prepare" => Intent::PrepareUpgrade { upgrade, strategy: Strategy::Rejoin, discovery: Some(discovery) },
            "prepare-in-place" => Intent::PrepareUpgrade { upgrade, strategy: Strategy::InPlace, discovery: None },
            "in-place" => Intent::UpgradeInPlace { upgrade },
            "rejoin" => Intent::Rejoin { upgrade, discovery, clean_network: true, pod_cidrs: Vec::new() },
            _ => Intent::Rollback { restore_point: None },
        };
        OperationRequest { token: Some(self.cluster.mint_token()), files, ..intent.into() }
    }

    pub async fn run(&self, kind: &str, faults: &Faults) -> Result<(Plan, Progress)> {
        let (plan, journal, machine) = self.begin(self.request(kind)).await?;
        faults.run(&plan, journal, &machine).await
    }

    /// Does as the agent does, but leaves room for a harness between the runner and the steps.
    pub async fn begin(&self, request: OperationRequest) -> Result<(Plan, Arc<OperationJournal>, Machine)> {
        let host = self.machine.host();
        let entry = match self.store.unfinished()? {
            Some(entry) => entry,
            None => {
                let plan = Agent::start(host.clone(), Default::default()).plan(&request).await?;
                plan.check_runnable()?;
                files::write(&host.paths.agent_state().join("work/token"), request.token.unwrap().expose(), 0o600)?;
                let sent = serde_json::json!(request.files).to_string();
                files::write(&host.paths.agent_state().join("work/files.json"), sent, 0o600)?;
                if let Intent::Provision { blueprint } = &request.intent {
                    let whole = serde_json::json!(blueprint).to_string();
                    files::write(&host.paths.agent_state().join("work/blueprint.json"), whole, 0o600)?;
                }
                let (id, created) = (self.store.entries()?.len().to_string(), Timestamp::now());
                let entry =
                    Entry { id, intent: request.intent, caller: "test".into(), created, plan, identity: String::new() };
                self.store.begin(&entry, None)?;
                entry
            }
        };
        let machine = Machine::new(host, &entry.id, entry.created, Default::default());
        Ok((entry.plan, Arc::new(OperationJournal { store: self.store.clone(), id: entry.id }), machine))
    }
}

impl World for HostWorld {
    async fn command(&self, faults: &Faults) -> Result<(Plan, Progress)> {
        let is_second_half = ["in-place", "rejoin"].contains(&self.kind);
        if is_second_half && self.store.unfinished()?.is_none() {
            self.run("prepare", &Faults::default()).await?;
        }
        // An undo takes the whole patch back, so a retry begins with its download.
        let is_activation = self.kind.starts_with("activate");
        if (is_activation || self.kind == "install-patches") && self.store.unfinished()?.is_none() {
            self.run("restore-patches", &Faults::default()).await?;
            for earlier in &PATCHING[..1 + usize::from(is_activation)] {
                self.run(earlier, &Faults::default()).await?;
            }
        }
        let (plan, progress) = self.run(self.kind, faults).await?;
        // A second half that changed nothing leaves the first for its driver to undo.
        if is_second_half && progress.state == State::Refused {
            self.run("rollback", &Faults::default()).await?;
        }
        Ok((plan, progress))
    }

    fn cut_power(&self) {
        self.machine.cut_power();
    }

    fn observe(&self) -> Observation {
        let mut seen = self.machine.observe();
        // Apart from the rest, because no rollback brings stale rules back.
        if ["clean", "reset", "restore"].contains(&self.kind) {
            seen.insert("stale network".into(), self.machine.parts().stale_network.to_string());
        }
        if ["migrate-runtime", "provision-plain"].contains(&self.kind) {
            for file in [
                "etc/containerd/config.toml",
                "etc/containerd/certs.d/a/hosts.toml",
                "opt/cni/bin/loopback",
                "etc/hosts",
            ] {
                seen.insert(file.into(), format!("{:?}", files::read_text(&self.machine.paths.join(file))));
            }
        }
        if self.kind == "activate-by-reboot" {
            seen.remove("rebooted");
        }
        if self.kind == "settings-control-plane" {
            seen.insert("scheduler".into(), format!("{:?}", files::read_text(&self.machine.paths.join(SCHEDULER))));
        }
        if self.kind.starts_with("renew") {
            let all = certificates::all(&self.machine.paths).into_iter().flatten();
            seen.insert("expired".into(), all.filter(|(_, facts)| facts.has_expired()).map(|(name, _)| name).collect());
        }
        // Nor does a failed join take the rule away, which may have been there before.
        if self.machine.paths.kubeconfig().exists() || self.kind == "reset-windows" {
            seen.insert("firewall rule".into(), self.machine.parts().has_firewall_rule.to_string());
        }
        seen
    }
}

#[tokio::test]
async fn every_fault_in_every_host_plan_is_survived() {
    let mut steps = BTreeSet::new();
    for kind in KINDS {
        steps.extend(exhaust(async || HostWorld::new(kind).await).await);
    }
    assert_eq!(
        steps,
        nodeagent_daemon::STEP_NAMES.iter().map(ToString::to_string).collect(),
        "a step is in no plan here"
    );
}

#[tokio::test]
async fn a_container_that_is_just_starting_only_delays_the_removal_of_its_pod() {
    for kind in ["fix", "reset"] {
        let world = HostWorld::new(kind).await;
        world.machine.parts().container_is_starting = true;
        assert_eq!(world.command(&Faults::default()).await.unwrap().1.state, State::Succeeded, "{kind}");
        assert!(!world.machine.parts().container_is_starting, "{kind} removed no pod");
    }
}

#[tokio::test]
async fn nothing_touches_a_control_plane_that_etcd_cannot_spare() {
    for kind in ["prepare-control-plane", "reset-control-plane", "reboot-control-plane"] {
        let world = HostWorld::new(kind).await;
        world.machine.parts().etcd_members[2].is_healthy = false;
        let before = world.observe();
        let refusal = world.command(&Faults::default()).await.unwrap_err();
        assert!(refusal.detail.contains("no quorum") && refusal.detail.contains("cp3"), "{kind}: {refusal}");
        assert_eq!(world.observe(), before);
    }
}

#[tokio::test]
async fn a_control_plane_is_not_back_while_its_containers_keep_changing() {
    let world = HostWorld::new("upgrade-control-plane").await;
    world.machine.parts().control_plane_restarts = Some(12);
    world.command(&Faults::default()).await.unwrap();
    assert_eq!(world.machine.parts().control_plane_restarts, Some(0));
}

#[tokio::test]
async fn an_agent_that_is_unfit_is_refused_or_taken_back() {
    for (program, state, why) in [
        ("garbage", State::Refused, "does not run here"),
        ("0.0.1", State::Refused, "is only 0.0.1"),
        ("broken", State::RolledBack, "did not come back healthy: it does not answer"),
    ] {
        let world = HostWorld::new(program).await;
        let (before, (_, progress)) = (world.observe(), world.command(&Faults::default()).await.unwrap());
        assert!(progress.state == state && progress.problem.as_ref().unwrap().detail.contains(why), "{progress:?}");
        assert_eq!(world.observe(), before);
    }
}

#[tokio::test]
async fn each_fault_of_windows_has_its_finding_and_the_errors_block_a_join() {
    type Fault = fn(&mut nodeagent_host::windows::Facts);
    let cases: [(Fault, &str, bool); 10] = [
        (|facts| facts.is_server = false, "windows-unsupported", true),
        (|facts| facts.build = 14393, "windows-unsupported", true),
        (|facts| facts.build = 30000, "windows-unsupported", false),
        (|facts| (facts.build, facts.patch) = (17763, 378), "windows-unpatched", true),
        (|facts| (facts.build, facts.patch) = (17763, 379), "", false),
        (|facts| facts.cpus = 1, "machine-too-small", true),
        (|facts| facts.memory_bytes = 1 << 30, "machine-too-small", true),
        (|facts| facts.has_containers_feature = false, "containers-feature-missing", true),
        (|facts| facts.syncs_time = false, "time-sync-off", false),
        (|facts| facts.pending_reboot = Some("an update"), "reboot-pending", true),
    ];
    for (fault, id, blocks) in cases {
        let world = HostWorld::new("join-windows").await;
        fault(world.machine.parts().windows.as_mut().unwrap());
        let found = nodeagent_daemon::diagnose(&world.machine.host(), &Default::default(), None).await.findings;
        assert_eq!(found.iter().map(|finding| &*finding.id).collect::<String>(), id);
        assert_eq!(world.command(&Faults::default()).await.is_err(), blocks, "{id}");
    }
}

#[tokio::test]
async fn a_restore_keeps_the_data_that_it_replaces_until_the_node_leaves() {
    let world = HostWorld::new("replace-control-plane").await;
    let read = |file: &str| files::read_text(&world.machine.paths.join("var/lib/etcd").join(file)).unwrap();
    world.machine.write("var/lib/etcd/member/db", "old");
    world.command(&Faults::default()).await.unwrap();
    nodeagent_host::etcd::data::DataDir::of(&world.machine.paths).unwrap().discard_unused().unwrap();
    assert_eq!([read("member/db"), read("nodeagent-restore-r/member/db")].map(Option::unwrap), ["restored", "old"]);
    assert_eq!(world.run("leave", &Faults::default()).await.err().unwrap().detail, "a restore is unfinished");
    world.run("finish-control-plane", &Faults::default()).await.unwrap();
    assert_eq!(world.run("leave", &Faults::default()).await.unwrap().1.state, State::Succeeded);
    assert_eq!(files::list(&world.machine.paths.join("var/lib/etcd")).unwrap().len(), 0);
}

#[tokio::test]
async fn an_external_or_expired_ca_is_refused() {
    let world = HostWorld::new("renew-control-plane").await;
    world.machine.write_certificate("etc/kubernetes/pki/etcd/ca.crt", -1);
    assert!(world.command(&Faults::default()).await.unwrap_err().detail.contains("etcd/ca.crt expired"));
    files::remove(&world.machine.paths.pki().join("ca.key")).unwrap();
    assert!(world.command(&Faults::default()).await.unwrap_err().detail.contains("external CA"));
}
