//! What released versions stored still opens, whole. The fixtures were written by real nodes in the lab.

use std::{fs, path::PathBuf};

use nodeagent_daemon::{AuditLog, Config, Limits, Order, RestorePoint};
use nodeagent_engine::Store;
use nodeagent_fleet::{cluster::KnownAs, inventory::Inventory, job, rollout};
use nodeagent_host::{
    Paths,
    changes::Changes,
    etcd::data::Note,
    kubelet::Merge,
    network::Manifest,
    packages::{Apt, Packages, Rpm, plain::Programs, undo},
    runtime::migration::Migration,
};
use nodeagent_pki::{Authority, Identity, Ledger, Revoked, Role};
use nodeagent_proto::{AuditChain, Code, State};
use nodeagent_tests::simulated::{SimulatedCluster, SimulatedMachine};
use serde_json::{Value, json};

use crate::job_world::{JobWorld, Scenario, run_as_the_cli};

pub fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures/v1", name].iter().collect()
}

/// Whether everything in `stored` is also in `read`, which may have gained fields.
pub fn is_within(stored: &Value, read: &Value) -> bool {
    match (stored, read) {
        (Value::Object(fields), _) => fields.iter().all(|(name, value)| is_within(value, &read[name])),
        (Value::Array(items), Value::Array(others)) => {
            items.len() == others.len() && items.iter().zip(others).all(|(item, other)| is_within(item, other))
        }
        _ => stored == read,
    }
}

#[test]
fn a_journal_opens_with_every_operation_and_step() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(fixture("journal.db"), dir.path().join("journal.db")).unwrap();
    let store = Store::open(&dir.path().join("journal.db")).unwrap();
    let operations: Vec<_> =
        store.entries().unwrap().into_iter().map(|entry| store.operation(entry).unwrap()).collect();
    let shown: Value = serde_json::from_slice(&fs::read(fixture("operations.json")).unwrap()).unwrap();
    assert!(operations.len() > 5 && is_within(&shown, &json!(operations)));
    for step in operations.iter().flat_map(|operation| operation.plan.steps.iter().chain(&operation.plan.undo)) {
        assert!(nodeagent_daemon::can_read(step), "{step:?}");
    }
}

#[test]
fn an_unfinished_record_opens_and_a_newer_one_is_refused() {
    let text = fs::read_to_string(fixture("record.json")).unwrap();
    let (record, mut stored) = (job::parse_record(&text).unwrap(), serde_json::from_str::<Value>(&text).unwrap());
    let mut read = json!(record);
    (read["version"], read["goal"]) = (json!(1), read["kind"]["goal"].clone());
    assert!(is_within(&stored, &read) && read["kind"]["kind"] == "upgrade");
    assert!(record.progress().state == State::Running && record.progress().is_finished("replace"));
    assert!(record.plan.steps.iter().chain(&record.plan.undo).all(job::can_read));

    stored["version"] = json!(99);
    for unusable in [&stored.to_string(), &text[..text.len() / 2], ""] {
        assert_eq!(job::parse_record(unusable).unwrap_err().code, Code::Storage);
    }
}

#[test]
fn half_done_jobs_of_the_first_release_open_as_their_kinds() {
    for (kind, command) in [
        ("add", "add --agent w1=ADDRESS"),
        ("pin", "packages pin 1.32.3 w1 --max-unavailable 1"),
        ("reboot", "reboot w1"),
        ("remove", "remove w1"),
        ("restart", "service restart kubelet w1 --max-unavailable 1"),
        ("rollback", "rollback w1"),
        ("upgrade", "upgrade w1 --to 1.32.3 --strategy rejoin"),
    ] {
        let text = fs::read_to_string(fixture(&format!("../0.5.0/records/{kind}.json"))).unwrap();
        let (record, stored) = (job::parse_record(&text).unwrap(), serde_json::from_str::<Value>(&text).unwrap());
        assert_eq!(job::JobKind::of(&record).unwrap().command("w1"), command);
        assert!(["plan", "events", "node", "before"].iter().all(|part| is_within(&stored[part], &json!(record)[part])));
        assert!(record.progress().state.is_active(), "{kind}");
        assert!(record.plan.steps.iter().chain(&record.plan.undo).all(job::can_read), "{kind}");
    }
}

#[test]
fn a_record_of_version_2_and_a_nodes_mark_open() {
    let text = fs::read_to_string(fixture("../job-v2/record.json")).unwrap();
    let record = job::parse_record(&text).unwrap();
    assert!(is_within(&serde_json::from_str(&text).unwrap(), &json!(record)));
    assert!(record.plan.steps.iter().chain(&record.plan.undo).all(job::can_read));

    run_as_the_cli(async move || {
        let (world, mark) = (JobWorld::new(&Scenario::of("reboot")).await, fixture("../job-v2/mark.json"));
        world.w1().write("etc/machine-id", &record.facts.machine_id.unwrap());
        let annotations = json!({"nodeagent/job": fs::read_to_string(mark).unwrap()});
        world.objects.apply("nodes", json!({"metadata": {"name": "w1", "annotations": annotations}}));
        let refusal = world.plan("w1", &world.scenario.kind).await.err().unwrap();
        assert!(refusal.remedy.unwrap().contains("`nodeagent upgrade w1 --to 1.32.3 --strategy in-place`"));
    });
}

#[tokio::test]
async fn a_rollout_in_flight_opens_and_a_newer_one_is_refused() {
    let stored: Value = serde_json::from_slice(&fs::read(fixture("rollout.json")).unwrap()).unwrap();
    let objects = SimulatedCluster::new();
    let put = |name: &str, document: &Value| {
        objects
            .apply("configmaps", json!({"metadata": {"name": name}, "data": {"rollout.json": document.to_string()}}));
    };
    stored.as_object().unwrap().iter().for_each(|(name, document)| put(name, document));
    let (cluster, name) =
        (objects.serve().await.0, format!("rollout.{}", stored["rollouts"]["ids"][0].as_str().unwrap()));
    let mut read = json!(rollout::find(&cluster, None).await.unwrap());
    assert_eq!(read["phase"], "interrupted");
    (read["version"], read["phase"]) = (json!(1), json!("running"));
    assert!(is_within(&stored[&name], &read), "{read:#}");
    assert!(is_within(&stored[format!("{name}.0")]["targets"], &read["targets"]) && read["size"] == 4, "{read:#}");

    read["version"] = json!(99);
    put(&name, &read);
    assert_eq!(rollout::find(&cluster, None).await.unwrap_err().code, Code::Storage);
}

#[tokio::test]
async fn a_restore_point_and_a_network_backup_open() {
    let point = RestorePoint(fixture("restore-point"));
    assert!(point.header().unwrap().unwrap().kubelet_enabled);
    let saved = Apt::new(Paths::at(fixture("nowhere"))).saved(&point.packages()).await.unwrap();
    let saved: Vec<_> = saved.iter().map(|package| (&*package.name, &*package.version, package.held)).collect();
    assert_eq!(saved, ["kubeadm", "kubectl", "kubelet"].map(|name| (name, "1.29.4-1.1", true)));

    let stored = serde_json::from_slice(&fs::read(fixture("network-backup/network.json")).unwrap()).unwrap();
    assert!(is_within(&stored, &json!(Manifest::read(&fixture("network-backup")).unwrap())));
}

/// The upgrade brought the cluster's `maxPods: 150`, and its `podPidsLimit: 99` in place of the node's 4321.
#[tokio::test]
async fn what_an_upgrade_changed_and_the_kubelets_base_open() {
    let (point, node) = (fixture("../undo-v1/restore-point"), Paths::at(fixture("../undo-v1/node")));
    let files = Changes::at(&point, &node).plan_undo().unwrap();
    assert_eq!(files.reverted, [Paths::at("").kubelet_config(), Paths::at("").kubelet_base()]);
    assert!(files.left.is_empty() && files.kubelet_config().unwrap().contains("podPidsLimit: 4321"));

    let cluster = json!({"maxPods": 200, "podPidsLimit": 99});
    assert_eq!(Merge::open(&node, Some(&cluster)).unwrap().arriving(), ["maxPods=150 (cluster: 200)"]);
    let mut before = Merge::open(&Paths::at(point.join("files")), Some(&cluster)).unwrap();
    assert_eq!(before.result()["podPidsLimit"], 4321);
    before.settle();
    assert_eq!(before.result()["podPidsLimit"], 99);

    // Only the package manager is simulated, and it has a list of its own.
    let (machine, dir) =
        (SimulatedMachine::worker("w1", "1.32.3", &SimulatedCluster::new()), tempfile::tempdir().unwrap());
    let saved = Apt::new(node).saved(&point.join("packages")).await.unwrap();
    fs::write(dir.path().join("saved.json"), json!([saved, [1, 32]]).to_string()).unwrap();
    for (file, is_settled) in [("installs.json", true), ("holds-to-restore.json", false)] {
        fs::copy(point.join("packages").join(file), dir.path().join(file)).unwrap();
        let packages = undo::plan(&*machine, dir.path()).await.unwrap();
        assert_eq!((&packages.reinstall, packages.from_series), (&saved, Some(vec![(1, 32)])));
        assert_eq!((packages.holds.len(), packages.is_settled), (3, is_settled));
    }
}

#[tokio::test]
async fn saved_rpms_windows_programs_and_an_updates_order_open() {
    let nowhere = || Paths::at(fixture("nowhere"));
    let rpms = Rpm::new(nowhere()).saved(&fixture("rpm-packages")).await.unwrap();
    let programs = Programs::new(nowhere()).saved(&fixture("windows-programs")).await.unwrap();
    let versions: Vec<_> = rpms.iter().chain(&programs).map(|package| &*package.version).collect();
    assert_eq!(versions, [["1.31.4-150500.1.1"; 4].as_slice(), &["1.32.3"; 2]].concat());

    let stored = serde_json::from_slice(&fs::read(fixture("updating/var/lib/nodeagent/work/update.json")).unwrap());
    assert!(is_within(&stored.unwrap(), &json!(Order::read(&Paths::at(fixture("updating"))).unwrap())));
}

#[test]
fn a_migration_of_containerds_file_opens_and_is_undone() {
    let (dir, saved) = (tempfile::tempdir().unwrap(), fixture("../migration-v1"));
    let (paths, migration) = (Paths::at(dir.path()), Migration::recorded(&saved).unwrap().unwrap());
    let stored: Value = serde_json::from_slice(&fs::read(saved.join("migration.json")).unwrap()).unwrap();
    let before = stored["edits"].as_array().unwrap().last().unwrap()["before"].as_str().unwrap();
    nodeagent_host::files::write(&paths.containerd_config(), before, 0o600).unwrap();
    migration.apply(&paths, dir.path()).unwrap();
    assert!(fs::read_to_string(paths.containerd_config()).unwrap().contains("config_path"));
    assert_eq!(Migration::undo(&paths, dir.path()), Ok(Vec::new()));
    assert_eq!(fs::read_to_string(paths.containerd_config()).unwrap(), before);
}

#[test]
fn identities_and_configuration_open() {
    let (admin, node) = (Identity::load(&fixture("home")).unwrap(), Identity::load(&fixture("node")).unwrap());
    assert_eq!((admin.principal.role, node.principal.role, &*node.principal.name), (Role::Admin, Role::Node, "w1"));
    // A copy, since issuing writes to the ledger.
    let home = tempfile::tempdir().unwrap();
    admin.save(home.path()).unwrap();
    fs::copy(fixture("home/ca.key"), home.path().join("ca.key")).unwrap();
    let issued = Authority::load(home.path()).unwrap().issue_user("later", Role::Viewer, 1).unwrap();
    assert_eq!(issued.principal.fleet, node.principal.fleet);
    assert_eq!(Config::load(&fixture("config.toml")).unwrap().listen, Some("192.0.2.11:10280".parse().unwrap()));
}

#[test]
fn an_audit_log_opens_intact_and_carries_on() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(fixture("audit.db"), dir.path().join("audit.db")).unwrap();
    let log = AuditLog::at(dir.path().join("audit.db"));
    let shown: Value = serde_json::from_slice(&fs::read(fixture("audit.json")).unwrap()).unwrap();
    assert!(shown["records"].as_array().unwrap().len() > 5 && is_within(&shown, &json!(log.read(100).unwrap())));

    log.append(AuditChain::Changes, Default::default()).unwrap();
    let chains = log.read(0).unwrap().chains;
    assert!(chains.len() == 2 && chains.iter().all(|chain| chain.damage.is_none()), "{chains:?}");
}

#[test]
fn a_ledger_revocations_and_a_token_open() {
    let (issued, revoked) =
        (Ledger::of(&fixture("ledger")).list().unwrap(), Revoked::load(&fixture("ledger")).unwrap());
    let find = |name: &str, role| {
        issued.iter().find(|issued| issued.principal.name == name && issued.principal.role == role).unwrap()
    };
    assert!(revoked.contains(&find("ci", Role::Operator).facts.serial));
    assert!(!revoked.contains(&find("admin", Role::Admin).facts.serial));

    let token = Identity::from_token(&fs::read_to_string(fixture("enrolment-token")).unwrap()).unwrap();
    let recorded = find("w3", Role::Enrolling);
    assert!(recorded.is_spent && recorded.facts.serial == token.serial && token.revoked == revoked);
}

#[test]
fn the_limits_in_the_manual_are_the_defaults_and_can_all_be_set() {
    let table =
        include_str!("../../docs/configuration.md").split("\n## ").find(|part| part.starts_with("Limits")).unwrap();
    let rows = table.lines().filter(|line| line.starts_with("| `")).map(|row| row.split('|').collect::<Vec<_>>());
    let settings: Vec<_> = rows.map(|cells| format!("{}={}", cells[1].replace('`', ""), cells[2])).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), format!("[limits]\n{}", settings.join("\n"))).unwrap();
    let defaults = format!("{:?}", Limits::default());
    assert_eq!(format!("{:?}", Config::load(file.path()).unwrap().limits), defaults);
    assert_eq!(settings.len(), defaults.matches(':').count());
}

#[test]
fn remembered_nodes_and_a_restores_note_open_and_newer_ones_do_not() {
    let (dir, stored) =
        (tempfile::tempdir().unwrap(), |name| fs::read_to_string(fixture(&format!("../restore-v1/{name}"))).unwrap());
    let (paths, cluster) =
        (Paths::at(dir.path()), KnownAs { key: "k".into(), server: String::new(), login_has_expired: false });
    for (version, opens) in [(1, true), (2, false)] {
        for (name, place) in
            [("cluster.json", paths.join("clusters/k.json")), ("etcd-restore.json", paths.restore_progress())]
        {
            let mut value: Value = serde_json::from_str(&stored(name)).unwrap();
            value["version"] = json!(version);
            nodeagent_host::files::write(&place, value.to_string(), 0o600).unwrap();
        }
        let planes = Inventory::load(dir.path(), &cluster)
            .map(|known| known.select(&[], Some("node-role.kubernetes.io/control-plane")));
        assert_eq!(planes.map(|found| found.unwrap()[0].address.clone().unwrap()), opens.then(|| "10.77.0.10".into()));
        assert_eq!(Note::read(&paths).ok().map(|note| note.unwrap().restore.members.len()), opens.then_some(3));
    }
}
