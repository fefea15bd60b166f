//! Control planes' backups: who can open them, and where they go. The stock `age` is the judge.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use futures::TryStreamExt;
use nodeagent_fleet::{
    Agents, Cluster,
    etcd::shelf::Shelf,
    rollout::{self, Local, Pace, Planned, Request, Selection},
};
use nodeagent_pki::{Authority, Identity, Recipient, Role};
use nodeagent_proto::Code;
use nodeagent_tests::simulated::{RunningAgent, SimulatedCluster, SimulatedMachine};
use tempfile::TempDir;

use crate::fleet::{drive, kill, upgrade};

const SECRET: &str = "the key of the cluster's CA";

pub fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures/backup-v1", name].iter().collect()
}

/// One file of a backup, if that key opens it.
fn open(backup: &Path, key: &Path, file: &str) -> Option<String> {
    Command::new("age").arg("--version").output().expect("this needs age, which `tests/run` installs");
    let mut shell = Command::new("bash");
    shell.args(["-o", "pipefail", "-c", r#"age -d -i "$1" "$2" | tar -xO "$3""#, "-"]).arg(key).arg(backup).arg(file);
    Some(shell.output().unwrap()).filter(|ran| ran.status.success()).map(|ran| String::from_utf8(ran.stdout).unwrap())
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// A control plane that was adopted before there were backup keys, and a home that has one.
struct World {
    dir: TempDir,
    cluster: Cluster,
    running: RunningAgent,
}

impl World {
    async fn new() -> Self {
        let (dir, objects) = (tempfile::tempdir().unwrap(), SimulatedCluster::new());
        let (home, machine) = (dir.path().join("home"), SimulatedMachine::control_plane("cp", "1.31.4", &objects));
        fs::write(machine.paths.kubernetes().join("pki/ca.key"), SECRET).unwrap();
        Authority::found(&home).unwrap();
        let authority = Authority::load(&home).unwrap();
        authority.issue_user("ci", Role::Operator, 1).unwrap().save(&dir.path().join("ci")).unwrap();
        let running = RunningAgent::start(&machine, &authority).await;
        Recipient::discard_from(&machine.paths.agent_identity()).unwrap();
        Self { dir, cluster: objects.serve().await.0, running }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn agents(&self, home: &str) -> Agents {
        let addresses = [("cp".into(), self.running.address.clone())].into();
        Agents::new(Identity::load(&self.path(home)).unwrap()).at(addresses, None)
    }

    async fn plan(&self, home: &str, backups: &str) -> Planned {
        let backup_dir = Some(self.path(backups).display().to_string());
        let local = Local { backups: Some(Shelf::Folder(self.path("default"))), backup_dir, ..Local::default() };
        let request = Request { selection: Selection::All, work: upgrade(), pace: Pace::default(), local };
        Box::pin(rollout::plan(&self.cluster, &self.agents(home), request)).await.unwrap()
    }

    async fn refusal(&self, home: &str, backups: &str) -> String {
        self.plan(home, backups).await.check_runnable().unwrap_err().1.detail
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_fetches_a_backup_that_only_the_fleets_key_opens() {
    let world = World::new().await;
    let [admin, operator] = ["home", "ci"].map(|home| world.agents(home).client("cp", None).unwrap());
    assert!(world.refusal("ci", "backups").await.contains("no key to encrypt"));
    assert!(world.refusal("home", "home/backups").await.contains("inside the directory that holds the key"));
    let foreign = Recipient::generate_in(&world.path("other")).unwrap().to_string();
    assert_eq!(operator.set_backup_key(&foreign).await.unwrap_err().code, Code::Forbidden);
    admin.set_backup_key(&foreign).await.unwrap();
    assert!(world.refusal("ci", "backups").await.contains("but your backup.pub has"));
    admin.set_backup_key(&Recipient::load(&world.path("home")).unwrap().unwrap().to_string()).await.unwrap();

    let planned = world.plan("ci", "backups").await;
    assert!(planned.plans["cp"].warnings.iter().any(|warning| warning.contains("cannot open that backup")));
    assert_eq!(drive(planned, |_| false, async |_| ()).await.unwrap().outcome(), Ok(()));
    let [backup] = &files_in(&world.path("backups"))[..] else { panic!("one file is expected") };
    assert!(!String::from_utf8_lossy(&fs::read(backup).unwrap()).contains(SECRET));
    assert!(!world.path("ci/backup.key").exists());
    assert_eq!(open(backup, &world.path("other/backup.key"), "etcd.db"), None);
    Recipient::generate_in(&world.path("home")).unwrap();
    assert_eq!(open(backup, &world.path("home/backup.key"), "kubernetes/pki/ca.key").as_deref(), Some(SECRET));

    let header = open(backup, &world.path("home/backup.key"), "backup.json").unwrap();
    let header: serde_json::Value = serde_json::from_str(&header).unwrap();
    let [snapshot, sha256] = ["snapshot", "sha256"].map(|field| header[field].as_str().unwrap());
    operator.download_backup(snapshot, sha256).await.unwrap().try_concat().await.unwrap();
    assert!(operator.download_backup(snapshot, "0").await.err().unwrap().detail.contains("has changed"));
    assert_eq!(operator.download_snapshot(snapshot).await.err().unwrap().code, Code::Forbidden);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_abort_uses_the_rollouts_directory_and_prunes_it() {
    let world = World::new().await;
    let planned = world.plan("home", "backups").await;
    let note = planned.plans["cp"].notes.iter().find_map(|note| note.strip_prefix("Its backup goes to ")).unwrap();
    let series = PathBuf::from(note.split(',').next().unwrap());
    let earlier = [28, 29, 30].map(|minor| {
        let file = series.with_file_name(format!("from-1.{minor}.0/202501{minor}T000000Z-1-cp.tar.age"));
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, "")).map(|()| file).unwrap()
    });
    assert!(kill(planned, |text| text.contains("Take a verified etcd snapshot")).await);
    assert_eq!(files_in(&series), [""; 0].map(PathBuf::from));

    let id = rollout::find(&world.cluster, None).await.unwrap().header.id;
    let aborted = rollout::abort(&world.cluster, &id, "colleague").await.unwrap();
    let rest = rollout::wind_down(
        &world.cluster,
        Ok(world.agents("home")),
        &aborted,
        Some(Shelf::Folder(world.path("default"))),
    )
    .await;
    let Ok(rollout::WindDown::Planned(planned)) = rest else { panic!("its control plane is in flight") };
    drive(*planned, |_| false, async |_| ()).await.unwrap();
    assert!(files_in(&series).len() == 1 && !world.path("default").exists());
    assert_eq!(earlier.map(|file| file.exists()), [false, true, true]);
}

#[test]
fn a_stored_key_opens_a_stored_backup() {
    let (dir, key) = (fixture(""), fixture("backup.key"));
    assert_eq!(Recipient::held_in(&dir).unwrap().first(), Recipient::load(&dir).unwrap().as_ref());
    assert!(open(&fixture("backup.tar.age"), &key, "backup.json").unwrap().contains(r#""version": 1"#));
    assert!(open(&fixture("backup.tar.age"), &key, "kubernetes/manifests/etcd.yaml").is_some());
}
