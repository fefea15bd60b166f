//! Revocation, rotation and the audit, against real agents.

use nodeagent_tests::lab::{Lab, eventually};

#[test]
fn a_revocation_cuts_open_connections_outlasts_a_restart_and_is_audited() {
    let lab = Lab::with_worker("1.34.3");
    lab.forget_departed();
    let issue = |name: &str, out: &str| {
        let issued = lab.run(&format!("nodeagent identity issue-user {name} --role operator --out {out} -o json"));
        issued.json()["identity"]["serial"].as_str().unwrap().to_owned()
    };
    let (stolen, _) = (issue("leaver", "stolen"), issue("leaver", "kept"));
    lab.run("NODEAGENT_HOME=stolen nodeagent packages unpin w1 --yes").ok();
    lab.run("NODEAGENT_HOME=stolen nodeagent reset w1 --yes").exits(3);
    let mut following = lab.spawn("NODEAGENT_HOME=stolen nodeagent logs kubelet w2 -f");
    following.wait_for("kubelet");

    let revoke = format!("nodeagent identity revoke --serial {stolen} --yes");
    lab.on("w1", "systemctl stop nodeagent").ok();
    lab.run(&revoke).exits(1).says("Revoked on 2 of 3 nodes").says("still accepting it: w1");
    following.wait().exits(1);
    lab.on("w1", "systemctl start nodeagent").ok();
    lab.run("nodeagent identity issue-node elsewhere --out elsewhere").ok();
    lab.run(&revoke).exits(1).says("still accepting it: elsewhere");
    lab.run("nodeagent identity revoke elsewhere --yes").ok();
    lab.run(&format!("nodeagent identity revoke --serial {} --yes", &stolen[..8])).exits(2).says("only the start");
    lab.run(&revoke).exits(0).says("Revoked on 3 of 3 nodes");
    lab.on(
        "w1",
        "cd /etc/nodeagent/identity; rm revoked.json; timeout 20 sh -c 'until [ -e revoked.json ]; do sleep 0.2; done'",
    )
    .ok();
    lab.on("w1", "systemctl restart nodeagent").ok();
    for node in ["cp", "w1", "w2"] {
        lab.run(&format!("NODEAGENT_HOME=stolen nodeagent status {node}")).exits(1).says("has been revoked");
    }
    lab.run("NODEAGENT_HOME=kept nodeagent status --all").ok();
    lab.run("nodeagent identity revoke admin --yes").exits(3).says("the certificate that you are using");
    lab.run("nodeagent identity revoke nobody --yes").exits(3).says("identity list");
    lab.run(&format!("nodeagent identity list | grep {stolen}")).exits(0).says("revoked");

    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    lab.on("w1", &format!("{nobody} nodeagent status")).exits(0).says("serving as w1");
    for command in ["audit", "operations list", "logs kubelet", "service stop kubelet --local --yes"] {
        lab.on("w1", &format!("! {nobody} nodeagent {command}")).exits(0).says("may only read status");
    }
    // While another user holds every connection that it can get, and strangers crowd the port, root gets through.
    let crowd = "import os, socket, subprocess\n\
                 os.seteuid(65534)\n\
                 held = [socket.socket(socket.AF_UNIX) for _ in range(200)]\n\
                 for each in held: each.connect('/run/nodeagent.sock')\n\
                 held += [socket.create_connection(('127.0.0.1', 10280)) for _ in range(700)]\n\
                 os.seteuid(0)\n\
                 subprocess.run(['timeout', '5', 'nodeagent', 'operations', 'list'], check=True)";
    lab.on("w1", &format!("python3 -c \"{crowd}\"")).exits(0).says("unpin");
    lab.run("! curl -sk https://10.77.0.11:10280/v1/status").ok();

    let audit = lab.run("nodeagent audit w1 -o json").exits(0).json();
    let records = audit["nodes"][0]["audit"]["records"].as_array().unwrap();
    for (caller, role, address, request, result) in [
        ("leaver", "operator", "10.77.0.1:", "unpin-packages", "accepted"),
        ("leaver", "operator", "10.77.0.1:", "unpin-packages", "succeeded"),
        ("leaver", "operator", "10.77.0.1:", "reset", "denied, forbidden"),
        ("admin", "admin", "10.77.0.1:", &*stolen, "accepted"),
        ("leaver", "none", "10.77.0.1:", "GET /v1/status", "has been revoked"),
        ("uid 65534 (local)", "local-user", "local", "GET /v1/audit", "denied"),
        ("no certificate", "none", "10.77.0.1:", "TLS handshake", "denied"),
    ] {
        let wanted =
            [("caller", caller), ("role", role), ("address", address), ("request", request), ("result", result)];
        let found = records
            .iter()
            .find(|record| wanted.iter().all(|(field, text)| record[field].as_str().unwrap().contains(text)));
        assert!(found.is_some_and(|found| caller != "leaver" || found["serial"] == *stolen), "{wanted:?} in {audit:#}");
    }
    let forge = "import sqlite3; db = sqlite3.connect('/var/lib/nodeagent/audit.db'); \
                 db.execute('UPDATE records SET record = replace(record, ?, ?)', ('leaver', 'admin')); db.commit()";
    lab.on("w1", &format!("python3 -c \"{forge}\"")).ok();
    lab.run("nodeagent audit w1").exits(4).says("has been altered");
}

#[test]
fn the_ca_is_replaced_with_no_failed_call_and_no_restart() {
    let lab = Lab::shared();
    lab.forget_departed();
    // Alternates two TLS libraries, and makes a new connection for each call.
    let calls = "for _ in $(seq 600); do
          [ ! -e stop-$1 ] || exit 0
          for host in 10 12; do curl -fsS --cacert $1/ca.crt --cert $1/tls.crt --key $1/tls.key https://10.77.0.$host:10280/healthz || exit; done
          NODEAGENT_HOME=$1 nodeagent operations list --agent cp=10.77.0.10 --agent w2=10.77.0.12 || exit
        done; exit 1";
    std::fs::write(lab.dir.path().join("calls"), calls).unwrap();
    let keep_calling = |user: &str| {
        lab.run(&format!("nodeagent identity issue-user {user} --role viewer --out {user}")).ok();
        let mut calling = lab.spawn(&format!("bash calls {user}"));
        calling.wait_for("OPERATION");
        calling
    };
    let state = || ["pidof nodeagent", "cat /etc/nodeagent/identity/tls.key"].map(|look| lab.on("w2", look).ok());
    let (before, early) = (state(), keep_calling("early"));

    lab.run("nodeagent identity rotate --finish --yes").exits(3).says("no rotation waits");
    lab.run("nodeagent identity rotate --yes --agent w2=10.77.0.12:9").exits(3).says("--skip-unreachable");
    lab.run("nodeagent identity rotate --yes").exits(0).says("Both CAs are trusted on 2 nodes");
    let late = keep_calling("late");
    lab.run("nodeagent identity rotate --finish --dry-run").exits(0).says("will be shut out").says("early");
    lab.run("touch stop-early").ok();
    early.wait().exits(0);
    lab.run("nodeagent identity rotate --finish --yes").exits(0).says("retired on 2 nodes");
    lab.run("nodeagent identity renew w2 --yes; nodeagent identity renew; nodeagent status --all; touch stop-late")
        .ok();
    late.wait().exits(0);

    let after = state();
    assert!(after[0] == before[0] && after[1] != before[1]);
    lab.run("curl -sSk --cert early/tls.crt --key early/tls.key https://10.77.0.12:10280/healthz").says("alert");
    assert_eq!(lab.run("grep -c BEGIN $NODEAGENT_HOME/ca.crt").ok(), "1");
    let backup_key = lab.run("age-keygen -y $NODEAGENT_HOME/backup.key | sed -n 1p").ok();
    assert_eq!(lab.on("cp", "cat /etc/nodeagent/identity/backup.pub").ok(), backup_key);
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn certificates_from_an_outside_ca_are_taken_up_without_a_restart() {
    let lab = Lab::with_machine("1.34.3");
    lab.run(
        r#"make() { openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=$1 -keyout $1.key -out $1.crt -days $2 "${@:3}" 2>/dev/null; }
           make root 900; make issuing 900 -CA root.crt -CAkey root.key
           for leaf in node/w1 admin/them; do
             name=${leaf#*/}
             make $name 90 -CA issuing.crt -CAkey issuing.key -addext basicConstraints=CA:FALSE -addext subjectAltName=URI:nodeagent://corp/$leaf
             mkdir $name; cp root.crt $name/ca.crt; cat $name.crt issuing.crt >$name/tls.crt; cp $name.key $name/tls.key
           done"#,
    )
    .ok();
    let (status, pid) = ("nodeagent status --agent w1=10.77.0.11", lab.on("w1", "pidof nodeagent").ok());
    let deliver =
        |files: &str| lab.run(&format!("tar -c -C w1 {files} | lab on w1 tar -x -C /etc/nodeagent/identity")).ok();
    deliver("tls.crt");
    eventually("the agent has seen half of the new files", || lab.run(status).exits(0).stdout.contains("NOT IN USE"));
    deliver("tls.key ca.crt");
    eventually("it serves the new ones", || lab.run(&format!("NODEAGENT_HOME=them {status}")).code == 0);
    lab.run(status).exits(1).says("not issued by your fleet's CA");
    assert_eq!(lab.on("w1", "pidof nodeagent").ok(), pid);
    lab.run("NODEAGENT_HOME=them nodeagent audit --agent w1=10.77.0.11").exits(0).says("reloaded: node w1");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_revocation_from_one_home_reaches_nodes_that_another_adopts() {
    let lab = Lab::with_worker("1.34.3");
    lab.forget_departed();
    let is_shut_out =
        |user: &str| lab.run(&format!("NODEAGENT_HOME={user} nodeagent status w1")).exits(1).says("has been revoked");
    lab.run(
        "for user in early late; do nodeagent identity issue-user $user-admin --role admin --out $user; done
         for home in second third; do cp -r $NODEAGENT_HOME $home; done
         nodeagent identity revoke early-admin --yes",
    )
    .ok();
    lab.on("w1", "nodeagent uninstall --local --yes").ok();
    lab.run("NODEAGENT_HOME=second nodeagent adopt w1 --yes").ok();
    is_shut_out("early");
    lab.run("cp second/issued/* $NODEAGENT_HOME/issued/").ok();
    lab.on("w1", "cat /etc/nodeagent/identity/backup.pub").exits(0).says(&lab.run("cat second/backup.pub").ok());
    lab.run("NODEAGENT_HOME=third nodeagent identity issue-node w7 --out w7; cat w7/revoked.json")
        .exits(0)
        .says("early-admin");

    lab.on("w1", "systemctl stop nodeagent").ok();
    lab.run("nodeagent identity revoke late-admin --yes").exits(1);
    lab.run("NODEAGENT_HOME=second nodeagent identity sync --dry-run").exits(1).says("not known to be up to date: w1");
    lab.on("w1", "systemctl start nodeagent").ok();
    lab.run("NODEAGENT_HOME=second nodeagent doctor w1").exits(4).says("revocations-lagging").says("late-admin");
    lab.run("NODEAGENT_HOME=second nodeagent identity sync --yes").exits(0).says("Send the whole list to w1");
    is_shut_out("late");
    assert!(!lab.run("nodeagent doctor --all").stdout.contains("revocations"));
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn removing_a_dead_node_revokes_it_and_not_its_successor() {
    let lab = Lab::with_worker("1.34.3");
    let serial = lab.on("w1", "openssl x509 -noout -serial -in /etc/nodeagent/identity/tls.crt | cut -d= -f2").ok();
    let serial = serial.trim_start_matches('0').to_lowercase();
    lab.lab(&["power_off", "w1"]);
    eventually("the cluster has noticed", || lab.run("nodeagent remove w1 --gone --dry-run").code == 0);
    let successor = lab.run("sleep 1; nodeagent identity issue-node w1 --out successor -o json").json();
    lab.run("nodeagent remove w1 --gone --yes").ok();
    for node in ["cp", "w2"] {
        let revoked = lab.on(node, "cat /etc/nodeagent/identity/revoked.json").exits(0).says(&serial);
        assert!(!revoked.stdout.contains(successor["identity"]["serial"].as_str().unwrap()));
    }
}
