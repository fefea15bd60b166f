//! Who took a node out, who did what, and the auditor's table.

use nodeagent_tests::lab::{Lab, eventually};

#[test]
fn an_absence_is_expected_until_it_is_overdue_and_the_auditor_sees_who_did_what() {
    let lab = crate::patches::with_updates(Lab::with_worker("1.34.3"), "security", "w1");
    lab.forget_departed();
    lab.run("nodeagent drain w1 --ignore-daemonsets --reason '=new disk' --until 2h --yes; nodeagent label w1 rack=r7")
        .ok();
    for command in ["nodes", "describe w1", "doctor w1", "reboot --all --dry-run"] {
        let ran = lab.run(&format!("nodeagent {command}")).says("taken out by admin until").says("=new disk");
        assert!(!ran.stdout.contains("OVERDUE"), "{ran}");
    }

    let report = lab.run("nodeagent report w1 -o json").exits(0).json()["nodes"][0]["report"].take();
    assert_eq!(report["security_updates"], serde_json::json!(["lab-held", "lab-tied", "lab-tls"]), "{report}");
    let cells = "import csv, sys; print([(row['node'], row['security_updates'], row['drift']) for row in csv.DictReader(sys.stdin)])";
    assert_eq!(
        lab.run(&format!("nodeagent report w1 w2 -o csv | python3 -c \"{cells}\"")).ok(),
        "[('w1', '3', '0'), ('w2', 'unknown', '0')]"
    );
    for command in ["report", "os updates --all", "os patch w1 --dry-run", "audit --since 1h"] {
        let shown = lab
            .run(&format!("script -qec 'stty cols 80 rows 24; NO_COLOR=1 nodeagent {command}' /dev/null </dev/null"))
            .exits(0);
        eprintln!("{shown}");
        assert!(shown.stdout.lines().all(|line| line.trim_end().chars().count() <= 80), "{shown}");
    }

    lab.run("nodeagent cordon w1 --until 2s; nodeagent nodes").exits(0).says("=new disk");
    eventually("it is overdue", || lab.run("nodeagent doctor w1").stdout.contains("absence-overdue"));
    let kured = r#"kubectl run kured --image lab.local/kubereboot/kured:1 --overrides '{"spec": {"nodeName": "w1"}}'"#;
    lab.run(&format!("{kured}; nodeagent doctor w1")).exits(4).says("kured-running");
    lab.run("nodeagent uncordon w1").ok();
    assert!(!lab.run("nodeagent nodes").ok().contains("taken out by"));
    let audit = lab.run("nodeagent audit --since 1h -o json").exits(0).json();
    let records =
        audit["nodes"].as_array().unwrap().iter().find(|it| it["node"] == "w1").unwrap()["audit"]["records"].clone();
    let deeds: Vec<_> = records.as_array().unwrap().iter().filter_map(|it| it["deed"]["kind"].as_str()).collect();
    assert_eq!(deeds, ["drain", "label", "cordon", "uncordon"], "{records}");
}
