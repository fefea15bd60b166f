//! Changes of identity that must be refused, or must survive a cut.

use std::fs;

use nodeagent_client::Client;
use nodeagent_pki::{Authority, Identity, NodeKey, Role, Rotation};
use nodeagent_proto::{Code, Grant, Revocation};
use nodeagent_tests::simulated::{RunningAgent, SimulatedCluster, SimulatedMachine};
use serde_json::json;

#[tokio::test]
async fn an_agent_refuses_a_change_that_would_cut_it_off() {
    let (machine, ours, theirs) = (
        SimulatedMachine::new("w1", "1.32.3", &SimulatedCluster::new()),
        Authority::generate().unwrap(),
        Authority::generate().unwrap(),
    );
    let (running, admin) = (RunningAgent::start(&machine, &ours).await, ours.issue_user("me", Role::Admin, 1).unwrap());
    let agent = Client::remote(&admin, "w1", &running.address).unwrap();
    let (before, request) = (agent.identity().await.unwrap(), agent.request_key().await.unwrap());
    let foreign = theirs.grant_node("w1", &[], &request).unwrap();
    for (grant, why) in [
        (ours.grant_node("w2", &[], &request).unwrap(), "not for node w1"),
        (ours.grant_node("w1", &[], &NodeKey::generate().unwrap().request().unwrap()).unwrap(), "does not belong"),
        (Grant { certificate: None, ..foreign.clone() }, "not a valid server certificate"),
        (foreign, "not for node w1"),
        (Grant { ca: "nonsense".into(), ..admin.grant(None) }, "no PEM certificate"),
        (
            Grant { revoked: vec![Revocation { serial: admin.serial.clone(), name: None }], ..admin.grant(None) },
            "lock you out",
        ),
    ] {
        let problem = agent.grant(&grant).await.unwrap_err();
        assert!(problem.code == Code::Blocked && problem.detail.contains(why), "{problem}");
    }
    assert_eq!(json!(agent.identity().await.unwrap()), json!(before));
    agent.grant(&ours.grant_node("w1", &[], &request).unwrap()).await.unwrap();
    assert_eq!(
        json!(Identity::load(&machine.paths.agent_identity()).unwrap().public()),
        json!(agent.identity().await.unwrap())
    );
}

#[tokio::test]
async fn a_revoked_node_is_not_called() {
    let (machine, authority) =
        (SimulatedMachine::new("w1", "1.32.3", &SimulatedCluster::new()), Authority::generate().unwrap());
    let (running, mut user) =
        (RunningAgent::start(&machine, &authority).await, authority.issue_user("me", Role::Viewer, 1).unwrap());
    user.revoked
        .add([Revocation { serial: Identity::load(&machine.paths.agent_identity()).unwrap().serial, name: None }]);
    let problem = Client::remote(&user, "w1", &running.address).unwrap().status().await.unwrap_err();
    assert!(problem.detail.contains("the agent's certificate has been revoked"), "{problem}");
}

#[test]
fn an_identity_cut_off_between_its_key_and_its_certificate_still_loads() {
    let (dir, other, authority) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), Authority::generate().unwrap());
    let [old, new] = [&dir, &other].map(|dir| {
        let identity = authority.issue_node("w1", &[]).unwrap();
        identity.save(dir.path()).map(|()| identity.serial).unwrap()
    });
    let keys = [&other, &dir].map(|dir| fs::read_to_string(dir.path().join("tls.key")).unwrap());
    fs::write(dir.path().join("tls.key"), keys.concat()).unwrap();
    assert_eq!(Identity::load(dir.path()).unwrap().serial, old);
    fs::copy(other.path().join("tls.crt"), dir.path().join("tls.crt")).unwrap();
    assert_eq!(Identity::load(dir.path()).unwrap().serial, new);

    fs::write(dir.path().join("revoked.json"), "{").unwrap();
    assert!(Identity::load(dir.path()).err().unwrap().detail.contains("revoked.json is damaged"));
}

#[test]
fn an_interrupted_rotation_carries_on_with_the_same_ca_and_needs_no_old_key() {
    let home = tempfile::tempdir().unwrap();
    let first = Authority::found(home.path()).unwrap();
    fs::remove_file(home.path().join("ca.key")).unwrap();
    let roots = Rotation::begin(home.path()).unwrap().roots().to_owned();
    assert!(!Rotation::is_overlapping(home.path()).unwrap());
    Rotation::begin(home.path()).unwrap().switch().unwrap();
    assert!(Rotation::is_overlapping(home.path()).unwrap());
    assert_eq!(Authority::load(home.path()).unwrap().issue_node("w1", &[]).unwrap().public().ca, roots);
    assert!(
        first.is_trusted_under(&roots) && !Identity::load(home.path()).unwrap().is_trusted_under(&first.public().ca)
    );
}
