//! Snapshots, proven by real etcd.

use nodeagent_tests::lab::Lab;

#[test]
fn a_snapshot_restores_with_real_etcd_and_a_damaged_one_is_caught() {
    let lab = Lab::shared();
    lab.run("kubectl create configmap canary --from-literal=says=still-here; kubectl create configmap gone; kubectl delete configmap gone").ok();
    let taken = lab.run("nodeagent etcd snapshot cp --out etcd.db -o json").exits(0).json();
    let (snapshot, on_node) = (&taken["snapshot"], taken["nodes"][0]["snapshot"]["path"].as_str().unwrap());
    assert_eq!(lab.run("sha256sum <etcd.db | cut -c-64").ok(), snapshot["sha256"]);
    assert_eq!(lab.run("stat -c '%s %a' etcd.db").ok(), format!("{} 600", snapshot["bytes"]));
    lab.run(&format!("nodeagent etcd verify {on_node} cp")).exits(0).says(snapshot["sha256"].as_str().unwrap());

    let restored = format!(
        "dir=$(mktemp -d); etcdctl snapshot restore {on_node} --data-dir $dir/data >&2
         systemd-run -u restored etcd --data-dir $dir/data --listen-peer-urls http://127.0.0.1:12380 \
           --listen-client-urls http://127.0.0.1:12379 --advertise-client-urls http://127.0.0.1:12379
         trap 'systemctl stop restored' EXIT
         export ETCDCTL_ENDPOINTS=http://127.0.0.1:12379 ETCDCTL_COMMAND_TIMEOUT=60s
         etcdctl get /registry/configmaps/default/canary | grep -a still-here >&2
         etcdctl get '' --from-key --limit 1 -w json"
    );
    let everything = lab.on("cp", &restored).exits(0).json();
    assert_eq!((&everything["count"], &everything["header"]["revision"]), (&snapshot["keys"], &snapshot["revision"]));

    lab.run("head -c 100000 etcd.db >cut.db; nodeagent etcd verify cut.db").exits(1).says("cut.db");
    lab.run("printf x | dd of=etcd.db bs=1 seek=20001 conv=notrunc; nodeagent etcd verify etcd.db")
        .exits(1)
        .says("checksum");
    lab.run("nodeagent etcd snapshot cp --out etcd.db").exits(3).says("already exists");
    lab.run("nodeagent etcd snapshot w2").exits(3).says("runs no etcd member");
    lab.run("kubectl delete configmap canary").ok();
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_fleet_gets_one_backup_key_from_any_home_and_a_lost_one_is_replaced() {
    let lab = Lab::shared();
    // As a fleet is that was adopted before there were backup keys.
    lab.run("rm -f $NODEAGENT_HOME/backup.*; cp -r $NODEAGENT_HOME second; nodeagent identity issue-user nightly --role operator --out ci").ok();
    lab.on("cp", "rm -f /etc/nodeagent/identity/backup.pub").ok();
    lab.run("nodeagent upgrade cp --to 1.34.3 --again --dry-run").exits(3).says("nodeagent identity backup-key");
    lab.run("NODEAGENT_HOME=ci nodeagent identity backup-key --yes").exits(3).says("admin role");
    lab.run("NODEAGENT_HOME=second nodeagent identity backup-key --yes").exits(0).says("Make a new key");
    lab.run("nodeagent identity backup-key --yes").exits(0).says("is not in this directory");
    lab.run("cmp second/backup.pub $NODEAGENT_HOME/backup.pub; test ! -e $NODEAGENT_HOME/backup.key").ok();

    let taken = lab.run("NODEAGENT_HOME=ci nodeagent etcd snapshot cp -o json").exits(0).json();
    let [path, sha256] = ["path", "sha256"].map(|field| taken["nodes"][0]["snapshot"][field].as_str().unwrap());
    let url = format!("https://10.77.0.10:10280/v1/snapshots/{}/backup", path.rsplit('/').next().unwrap());
    let open_with = |home: &str| {
        lab.run(&format!(
            "curl -fsS --cacert ci/ca.crt --cert ci/tls.crt --key ci/tls.key {url} | age -d -i {home}/backup.key | tar -xO etcd.db | sha256sum"
        ))
    };
    open_with("second").exits(0).says(sha256);
    lab.run("nodeagent identity backup-key --replace --yes").exits(0).says("Have cp encrypt");
    open_with("$NODEAGENT_HOME").exits(0).says(sha256);
    open_with("second").says("no identity matched");
    lab.run("NODEAGENT_HOME=second nodeagent identity backup-key --yes").exits(3).says("encrypts to another key");
}
