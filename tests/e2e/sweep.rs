//! Real upgrades, interrupted at every step in three ways, each before the judge. The steps are read from an
//! uninterrupted run, so a new one is swept without new code. `tests/run --sweep` runs it all; a sample always runs.

use std::{
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
};

use nix::sys::signal::Signal;
use nodeagent_tests::lab::{Background, Lab};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    ClientKilled,
    AgentKilled,
    PowerCut,
}

/// A program of a step, and a file that shows it to be halfway.
type Middle = (&'static str, &'static str);

const MIDDLES: [(&str, Middle); 4] = [
    ("install-tools", ("dpkg", "/usr/bin/kubeadm.dpkg-new")),
    ("install", ("dpkg", "/usr/bin/kubelet.dpkg-new")),
    ("join", ("kubeadm", "/etc/kubernetes/bootstrap-kubelet.conf")),
    ("join", ("kubeadm", "/etc/kubernetes/kubelet.conf")),
];

/// A step of the driver; within that, perhaps one of the agent; and within that, perhaps the middle of a program.
#[derive(Clone, Debug)]
struct Place(String, Option<String>, Option<Middle>);

fn place(step: &str, inner: Option<&str>, middle: Option<Middle>) -> Place {
    Place(step.into(), inner.map(Into::into), middle)
}

/// Runs go back and forth between two versions, so that one node serves for all of them.
struct Job {
    flags: &'static str,
    versions: [&'static str; 2],
    /// The steps to sweep; all, if empty.
    only: &'static [&'static str],
}

const REJOIN: Job = Job { flags: "--strategy rejoin", versions: ["1.33.4", "1.34.3"], only: &[] };
const IN_PLACE: Job = Job { flags: "--strategy in-place", versions: ["1.34.0", "1.34.3"], only: &[] };
const NO_DRAIN: Job = Job { flags: "--no-drain", ..IN_PLACE };
const RECREATE: Job = Job {
    flags: "--strategy rejoin --recreate-node --clean-network",
    only: &["recreate-node", "replace", "clean-network"],
    ..REJOIN
};

impl Job {
    /// The command that takes `w1` to the version that it is not at, and that version.
    fn next(&self, lab: &Lab) -> (String, &'static str) {
        let current = lab.on("w1", "kubelet --version").ok();
        let version = self.versions[usize::from(current.ends_with(self.versions[0]))];
        (format!("nodeagent upgrade w1 --to {version} {} --yes", self.flags), version)
    }

    fn places(&self, lab: &Lab) -> Vec<Place> {
        let ids = |steps: &Value| {
            steps.as_array().unwrap().iter().map(|step| step["id"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
        };
        let ran = lab.run(&format!("{} -o json", self.next(lab).0)).exits(0).json();
        let (steps, mut places) = (&ran["nodes"][0]["report"]["steps"], Vec::new());
        for (step, id) in steps.as_array().unwrap().iter().zip(ids(steps)) {
            places.push(place(&id, None, None));
            let Some(operation) = step["output"]["operation"].as_str() else { continue };
            let shown = lab.run(&format!("nodeagent operations show {operation} w1 -o json")).exits(0).json();
            for inner in ids(&shown["nodes"][0]["operation"]["steps"]) {
                let middles = MIDDLES.iter().filter(|(name, _)| *name == inner).map(|(_, middle)| Some(*middle));
                places.extend([None].into_iter().chain(middles).map(|middle| place(&id, Some(&inner), middle)));
            }
        }
        places.retain(|Place(step, inner, _)| {
            self.only.is_empty() || self.only.contains(&&**inner.as_ref().unwrap_or(step))
        });
        places
    }
}

fn run_to(lab: &Lab, command: &str, Place(step, inner, middle): &Place) -> Background {
    let Some(inner) = inner else { return lab.start_held(command, step) };
    let client = lab.start_held_on_node(command, step, inner);
    if let Some((program, file)) = middle {
        // Only shell builtins run between seeing the file and the signal, or the moment would pass.
        let freeze = format!(
            "rm /run/hold/{inner}
             until pid=$(pgrep -f '^[^ ]*/{program} (join|--force-confdef)'); do [ $SECONDS -lt 60 ]; done
             until [ -e {file} ]; do [ $SECONDS -lt 60 ]; done
             kill -STOP $pid; echo $pid >/run/frozen"
        );
        lab.on("w1", &freeze).ok();
    }
    client
}

fn interrupt(lab: &Lab, job: &Job, way: Way, at: &Place) {
    let (command, version) = job.next(lab);
    let (ran, verdict) = lab.judged(version, || {
        let client = run_to(lab, &command, at);
        match way {
            Way::ClientKilled => client.signal(Signal::SIGKILL),
            Way::AgentKilled => {
                for node in if at.0 == "snapshot" { &["w1", "cp"][..] } else { &["w1"] } {
                    lab.on(node, "systemctl kill --kill-whom=main -s KILL nodeagent").ok();
                }
            }
            Way::PowerCut => {
                // As a host's firewall service would, but only with the rules that have survived so far.
                let rules = lab.on("w1", "iptables -S | sed -n /f2b-sshd/p").ok();
                lab.lab(&["power_on", "w1"]);
                lab.on("w1", &format!("echo '{rules}' | xargs -rL1 iptables -w")).ok();
            }
        }
        lab.on("w1", "[ ! -e /run/frozen ] || { kill -CONT $(cat /run/frozen); rm /run/frozen; }").ok();
        lab.release_on_node();
        if at.1.is_none() {
            lab.release(&at.0);
        }
        let first = client.wait();
        if way == Way::ClientKilled { lab.run(&command).says("Unfinished plan") } else { first }
    });
    // Written past the test's capture, so that a sweep shows its runs.
    let _ = writeln!(std::io::stderr(), "sweep: {} | {way:?} | {at:?} | {verdict:?}", job.flags);
    ran.exits(0);
    // Pods that are serving die with the power, whatever tool is running, and so do the requests sent to them.
    let was_serving = job.flags == NO_DRAIN.flags
        || ["baseline", "snapshot", "mint-token", "prepare", "cordon", "drain"].contains(&&*at.0);
    let unavoidable = |loss: &String| way == Way::PowerCut && was_serving && loss == "requests";
    assert!(verdict.lost.iter().all(unavoidable), "{verdict:?}");
    lab.assert_nothing_is_left_over();
}

fn sweep(job: &Job, way: Way) {
    let start = || Lab::with_worker(job.versions[0]);
    let (mut lab, mut failed) = (Some(start()), Vec::new());
    let places = job.places(lab.as_ref().unwrap());
    assert!(places.len() == job.only.len() || places.iter().any(|Place(_, _, middle)| middle.is_some()));
    for at in places {
        let used = lab.take().unwrap_or_else(start);
        lab = catch_unwind(AssertUnwindSafe(|| {
            let used = used;
            interrupt(&used, job, way, &at);
            used
        }))
        .ok();
        failed.extend(lab.is_none().then_some(at));
    }
    assert!(failed.is_empty(), "{failed:?}");
}

macro_rules! sweeps {
    ($($name:ident: $job:ident, $way:ident;)*) => {$(
        #[test]
        #[ignore = "slow: run tests/run --sweep"]
        fn $name() {
            sweep(&$job, Way::$way);
        }
    )*};
}

sweeps! {
    slowest_a_rejoin_with_the_power_cut: REJOIN, PowerCut;
    slowest_a_rejoin_with_the_client_killed: REJOIN, ClientKilled;
    slowest_a_rejoin_with_the_agent_killed: REJOIN, AgentKilled;
    slowest_in_place_with_the_power_cut: IN_PLACE, PowerCut;
    slowest_in_place_with_the_client_killed: IN_PLACE, ClientKilled;
    slowest_in_place_with_the_agent_killed: IN_PLACE, AgentKilled;
    slowest_with_no_drain_and_the_power_cut: NO_DRAIN, PowerCut;
    slowest_with_no_drain_and_the_client_killed: NO_DRAIN, ClientKilled;
    slowest_with_no_drain_and_the_agent_killed: NO_DRAIN, AgentKilled;
    slowest_recreating_with_the_power_cut: RECREATE, PowerCut;
    slowest_recreating_with_the_client_killed: RECREATE, ClientKilled;
    slowest_recreating_with_the_agent_killed: RECREATE, AgentKilled;
}

#[test]
fn a_sample_of_rejoins() {
    let lab = Lab::with_worker(REJOIN.versions[0]);
    interrupt(&lab, &REJOIN, Way::PowerCut, &place("replace", Some("join"), Some(MIDDLES[3].1)));
    interrupt(&lab, &REJOIN, Way::AgentKilled, &place("replace", Some("join"), Some(MIDDLES[2].1)));
}

/// The state of the moment before kubeadm ends, and of a power cut just after: a new key, and neither token nor receipt.
#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_rejoin_that_is_cut_off_as_kubeadm_ends_goes_on_by_itself() {
    let lab = Lab::with_worker(REJOIN.versions[0]);
    let (command, version) = REJOIN.next(&lab);
    let (ran, verdict) = lab.judged(version, || {
        let client = run_to(&lab, &command, &place("replace", Some("join"), Some(MIDDLES[2].1)));
        let cut_off = "systemctl kill --kill-whom=main -s STOP nodeagent; kill -CONT $(cat /run/frozen); rm /run/frozen
             until rm /var/lib/nodeagent/work/joined; do [ $SECONDS -lt 60 ]; sleep 0.2; done
             test ! -e /etc/kubernetes/bootstrap-kubelet.conf
             systemctl kill --kill-whom=main -s KILL nodeagent";
        lab.on("w1", cut_off).ok();
        lab.release_on_node();
        client.wait()
    });
    ran.exits(0);
    assert!(verdict.lost.is_empty(), "{verdict:?}");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_slow_join_does_not_take_its_own_pods_for_a_repair() {
    let lab = Lab::with_worker(REJOIN.versions[0]);
    let (command, version) = REJOIN.next(&lab);
    let client = run_to(&lab, &command, &place("replace", Some("join"), Some(MIDDLES[3].1)));
    let cut_off = "sleep 65; touch /var/lib/kubelet/pods/*
         systemctl kill --kill-whom=main -s KILL nodeagent; kill -CONT $(cat /run/frozen); rm /run/frozen";
    lab.on("w1", cut_off).ok();
    lab.release_on_node();
    client.wait().exits(0);
    lab.assert_serves("w1", version);
}

/// Someone stops a rejoin halfway, mends the node with `repair`, and gives it a pod with data.
fn parks_once_back_at_work(middle: Middle, repair: &str, why: &str) {
    let lab = Lab::with_worker(IN_PLACE.versions[0]);
    lab.on("w1", "tar cPf /root/kubelet.tar /etc/kubernetes /var/lib/kubelet/{pki,config.yaml,kubeadm-flags.env}").ok();
    let command = "nodeagent upgrade w1 --to 1.34.3 --strategy rejoin --yes";
    run_to(&lab, command, &place("replace", Some("join"), Some(middle))).signal(Signal::SIGKILL);
    let stop = "systemctl kill --kill-whom=main -s STOP nodeagent; systemctl stop --no-block nodeagent
         systemctl kill --kill-whom=main -s KILL nodeagent; kill -KILL $(cat /run/frozen); sleep 65";
    lab.on("w1", &format!("{stop}\n{repair}")).ok();
    let container = json!({"name": "it", "image": "lab.local/busybox:1", "command": ["sleep", "3600"],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let spec = json!({"nodeName": "w1", "restartPolicy": "Never", "terminationGracePeriodSeconds": 0,
        "containers": [container], "volumes": [{"name": "data", "emptyDir": {}}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "data"}, "spec": spec});
    lab.run(&format!("kubectl uncordon w1; echo '{pod}' | kubectl create -f -")).ok();
    lab.run("kubectl wait pod/data --for=condition=Ready --timeout=120s").ok();
    let kept = lab.on("w1", "cd /var/lib/kubelet/pods/*/volumes/*/data; touch kept; realpath kept").ok();
    lab.release_on_node();
    lab.on("w1", "systemctl start nodeagent").ok();
    lab.run(command).exits(1).says("is parked").says(why);
    lab.on("w1", &format!("test -e {kept}; pgrep -fx 'sleep 3600'")).ok();
    lab.run("kubectl delete pod data").ok();
    lab.run("nodeagent operations resume w1 --yes").exits(0);
    lab.run(command).exits(0);
    lab.assert_serves("w1", "1.34.3");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_half_joined_node_that_someone_has_put_back_to_work_keeps_its_pods() {
    parks_once_back_at_work(MIDDLES[3].1, "systemctl restart kubelet", "new pods have come");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_half_joined_node_that_someone_has_restored_from_a_backup_keeps_its_pods() {
    let restore = "systemctl stop kubelet; rm -rf /etc/kubernetes/*.conf /var/lib/kubelet/pki
         tar xPf /root/kubelet.tar; systemctl start kubelet";
    parks_once_back_at_work(MIDDLES[2].1, restore, "identity has changed");
}

#[test]
#[ignore = "`tests/run --all` runs it"]
fn a_sample_of_upgrades_in_place() {
    let lab = Lab::with_worker(IN_PLACE.versions[0]);
    interrupt(&lab, &IN_PLACE, Way::PowerCut, &place("replace", Some("install"), Some(MIDDLES[1].1)));
    interrupt(&lab, &IN_PLACE, Way::ClientKilled, &place("drain", None, None));
}
