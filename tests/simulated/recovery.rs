//! What a restarted agent does with an operation that it finds unfinished.

use jiff::{SignedDuration, Timestamp};
use nodeagent_client::Client;
use nodeagent_daemon::Agent;
use nodeagent_engine::{Entry, Store};
use nodeagent_host::{files, kubelet::Credentials};
use nodeagent_pki::{Authority, Role};
use nodeagent_proto::{Code, Intent, Operation, State};
use nodeagent_tests::simulated::{RunningAgent, SimulatedCluster, SimulatedMachine};

struct Restarted {
    machine: std::sync::Arc<SimulatedMachine>,
    client: Client,
    _agent: RunningAgent,
}

impl Restarted {
    /// The operation was accepted `minutes` ago, on the machine with this id.
    async fn with(intent: Intent, minutes: i64, machine_id: &str) -> Self {
        Self::after(intent, minutes, machine_id, |_| {}).await
    }

    async fn after(intent: Intent, minutes: i64, machine_id: &str, meanwhile: impl Fn(&SimulatedMachine)) -> Self {
        let (machine, authority) =
            (SimulatedMachine::worker("w1", "1.32.3", &SimulatedCluster::new()), Authority::generate().unwrap());
        let plan = Agent::start(machine.host(), Default::default()).plan(&intent.clone().into()).await.unwrap();
        let key = Credentials::read(&machine.paths).unwrap().unwrap().facts().unwrap().key_hash;
        let (created, identity) =
            (Timestamp::now() - SignedDuration::from_mins(minutes), format!("{machine_id} {key}"));
        let entry = Entry { id: "1".into(), intent, caller: "test".into(), created, plan, identity };
        Store::open(&machine.paths.agent_state().join("journal.db")).unwrap().begin(&entry, None).unwrap();
        for pod in files::list(&machine.paths.kubelet_dir().join("pods")).unwrap() {
            std::fs::File::open(pod).unwrap().set_modified(created.into()).unwrap();
        }
        meanwhile(&machine);
        let agent = RunningAgent::start(&machine, &authority).await;
        let client =
            Client::remote(&authority.issue_user("root", Role::Admin, 1).unwrap(), "w1", &agent.address).unwrap();
        Self { machine, client, _agent: agent }
    }

    async fn settled(&self) -> Operation {
        self.client.follow("1", &|_| {}, &|_| {}).await.unwrap()
    }
}

#[tokio::test]
async fn only_destructive_work_that_is_stale_or_on_another_machine_parks() {
    for (intent, minutes, machine_id, state) in [
        (Intent::Reset {}, 59, "w1", State::Succeeded),
        (Intent::Reset {}, 61, "w1", State::Parked),
        (Intent::Reset {}, -61, "w1", State::Parked),
        (Intent::Reset {}, 1, "a-clone", State::Parked),
        (Intent::UnpinPackages {}, 9999, "a-clone", State::Succeeded),
    ] {
        let restarted = Restarted::with(intent.clone(), minutes, machine_id).await;
        assert_eq!(restarted.settled().await.progress.state, state, "{intent:?} after {minutes} min on {machine_id}");
        assert_eq!(restarted.machine.paths.kubeconfig().exists(), intent != Intent::Reset {} || state == State::Parked);
    }
}

#[tokio::test]
async fn a_new_key_that_no_receipt_names_is_ours_only_if_it_came_with_our_join() {
    // How many seconds after our note the CA, kubelet.conf and kubeadm's empty receipt were written.
    for (note, ca, kubeconfig, receipt, state) in [
        ("joining", 2, 5, None, State::Succeeded),
        ("joining", 2, 90, None, State::Parked),
        ("joining", 2, 90, Some(95), State::Succeeded),
        ("joining", 85, 90, Some(10), State::Parked),
        ("joining", -900, -900, None, State::Parked),
        ("joining-control-plane", -1, 200, None, State::Succeeded),
        ("joining-control-plane", 30, 40, None, State::Parked),
        ("joining-control-plane", -900, 40, None, State::Parked),
        ("no-note", -1, 5, None, State::Parked),
    ] {
        let join = |machine: &SimulatedMachine| {
            let (paths, note) = (&machine.paths, machine.paths.agent_state().join("work").join(note));
            machine.write_joined_files(&serde_json::json!({}), "");
            let begun = Timestamp::now() - SignedDuration::from_mins(4);
            let ours = receipt.map(|at| (note.with_file_name("joined"), at)).into_iter().chain([(note, 0)]);
            let ours = ours.inspect(|(file, _)| files::write(file, "", 0o600).unwrap());
            for (file, seconds) in ours.chain([(paths.cluster_ca(), ca), (paths.kubeconfig(), kubeconfig)]) {
                let written = begun + SignedDuration::from_secs(seconds);
                std::fs::File::open(file).unwrap().set_modified(written.into()).unwrap();
            }
        };
        let restarted = Restarted::after(Intent::Reset {}, 5, "w1", join).await;
        assert_eq!(restarted.settled().await.progress.state, state, "{note}, {ca}, {kubeconfig}");
    }
}

#[tokio::test]
async fn a_node_that_has_taken_pods_meanwhile_is_not_reset() {
    // How many minutes ago the pods came, and the agent last had a pulse. Its journal ends ten minutes ago.
    for (pods_came, pulse, state) in [(20, 10, State::Succeeded), (3, 10, State::Parked), (3, 3, State::Succeeded)] {
        let come = |machine: &SimulatedMachine| {
            let pods = machine.paths.kubelet_dir().join("pods");
            files::write(&pods.join("new/volumes/kubernetes.io~empty-dir/data/file"), "", 0o600).unwrap();
            let pulse = (machine.paths.agent_state().join("work/pulse"), pulse);
            files::write(&pulse.0, "", 0o600).unwrap();
            for (file, minutes) in files::list(&pods).unwrap().into_iter().map(|pod| (pod, pods_came)).chain([pulse]) {
                let written = Timestamp::now() - SignedDuration::from_mins(minutes);
                std::fs::File::open(file).unwrap().set_modified(written.into()).unwrap();
            }
        };
        let restarted = Restarted::after(Intent::Reset {}, 10, "w1", come).await;
        assert_eq!(restarted.settled().await.progress.state, state);
        assert_eq!(restarted.machine.paths.kubelet_dir().join("pods/new").exists(), state == State::Parked);
    }
}

#[tokio::test]
async fn a_parked_operation_holds_the_node_until_it_is_resumed_or_cancelled() {
    for (resume, state) in [(true, State::Succeeded), (false, State::Cancelled)] {
        let restarted = Restarted::with(Intent::Reset {}, 120, "w1").await;
        let (client, other) = (&restarted.client, Intent::UnpinPackages {}.into());
        assert_eq!(client.submit(&other, "key").await.unwrap_err().code, Code::Parked);
        let answer = if resume { client.resume("1").await } else { client.cancel("1").await }.unwrap();
        assert_ne!(answer.progress.state, State::Parked, "after a decision to resume: {resume}");
        assert_eq!(restarted.settled().await.progress.state, state);
        assert_eq!(restarted.machine.paths.kubeconfig().exists(), !resume);
        client.submit(&other, "key").await.unwrap();
    }
}
