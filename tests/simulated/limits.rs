//! Each cap, over real TLS on loopback.

use std::time::Duration;

use nodeagent_client::Client;
use nodeagent_daemon::Limits;
use nodeagent_pki::{Authority, Expected, Identity, Role, client_config};
use nodeagent_tests::simulated::{RunningAgent, SimulatedCluster, SimulatedMachine};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

struct Limited {
    agent: RunningAgent,
    authority: Authority,
}

impl Limited {
    async fn start(limits: serde_json::Value) -> Self {
        let (machine, authority) =
            (SimulatedMachine::worker("w1", "1.32.3", &SimulatedCluster::new()), Authority::generate().unwrap());
        let limits: Limits = serde_json::from_value(limits).unwrap();
        Self {
            agent: RunningAgent::start_as(&machine, &authority.issue_node("w1", &[]).unwrap(), limits).await,
            authority,
        }
    }

    fn user(&self, role: Role) -> Identity {
        self.authority.issue_user("someone", role, 1).unwrap()
    }

    async fn dial(&self) -> TcpStream {
        TcpStream::connect(self.agent.address.to_string()).await.unwrap()
    }

    /// Sends the text as it is, and returns the connection with the first of its answer.
    async fn send(&self, user: &Identity, text: &str) -> (TlsStream<TcpStream>, String) {
        let tls = client_config(user, Expected { node: "w1".into(), token: None }).unwrap();
        let mut stream = TlsConnector::from(std::sync::Arc::new(tls))
            .connect("w1".try_into().unwrap(), self.dial().await)
            .await
            .unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        let mut answer = Vec::with_capacity(1 << 16);
        stream.read_buf(&mut answer).await.unwrap();
        (stream, String::from_utf8(answer).unwrap())
    }
}

const HEALTH: &str = "GET /healthz HTTP/1.1\r\n\r\n";

fn post(path: &str, length: usize, body: &str) -> String {
    format!("POST {path} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}")
}

#[track_caller]
fn assert_answers(answer: &str, status: u16, words: &str) {
    assert!(answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(words), "{answer}");
}

#[tokio::test]
async fn a_large_deep_or_slow_body_is_refused_with_the_cap_that_it_met() {
    let limited = Limited::start(json!({"body_bytes": 100, "nesting": 2, "handshake_seconds": 2})).await;
    let padded = |length| format!("{:<length$}", "{}");
    for (length, body, status, words) in [
        (100, padded(100), 200, "findings"),
        (5, "\u{feff}{}".into(), 200, "findings"),
        (101, padded(101), 413, "limits.body_bytes"),
        (10, r#"{"a":[[]]}"#.into(), 400, "limits.nesting"),
        (10, "{".into(), 408, "within 2 s"),
    ] {
        assert_answers(
            &limited.send(&limited.user(Role::Viewer), &post("/v1/doctor", length, &body)).await.1,
            status,
            words,
        );
    }
}

#[tokio::test]
async fn an_answer_that_comes_before_the_body_says_that_the_connection_ends() {
    let limited = Limited::start(json!({})).await;
    let viewer = limited.user(Role::Viewer);
    for (path, status) in [("/v1/revocations", 403), ("/v1/status", 405), ("/v1/nothing", 404)] {
        assert_answers(&limited.send(&viewer, &post(path, 2, "")).await.1, status, "connection: close");
    }
    let (mut stream, mut answer) = limited.send(&viewer, &post("/v1/doctor", 2, "[]")).await;
    assert_answers(&answer, 400, "not a JSON object");
    stream.write_all(HEALTH.replace("\r\n\r\n", "\r\nconnection: close\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains("HTTP/1.1 200"), "{answer}");
}

#[tokio::test]
async fn one_role_cannot_use_up_anothers_connections_streams_or_rate() {
    let limited = Limited::start(json!({"connections": 2, "streams": 1, "heavy_requests": 1})).await;
    let (viewer, admin) = (limited.user(Role::Viewer), limited.user(Role::Admin));
    // A body that never ends keeps its place; `expect` makes the agent say when it has got that far.
    let stalled = |path| post(path, 9, "").replace("\r\n\r\n", "\r\nexpect: 100-continue\r\n\r\n");
    let _first = limited.send(&viewer, &stalled("/v1/doctor")).await;
    let second = limited.send(&viewer, &post("/v1/doctor", 2, "{}")).await;
    assert_answers(&second.1, 429, "limits.heavy_requests");
    let mut held = vec![second.0];
    while let (stream, answer) = limited.send(&viewer, HEALTH).await
        && !answer.contains("limits.connections")
    {
        held.push(stream);
        assert!(held.len() <= 2, "{answer}");
    }
    let _streaming = limited.send(&admin, &stalled("/v1/probes")).await;
    assert_answers(&limited.send(&admin, "GET /v1/logs/kubelet HTTP/1.1\r\n\r\n").await.1, 429, "limits.streams");
    assert_answers(
        &limited.send(&limited.user(Role::Operator), "GET /v1/logs/kubelet HTTP/1.1\r\n\r\n").await.1,
        200,
        "",
    );

    let limited = Limited::start(json!({"requests_per_second": 1})).await;
    let (eager, other) = (limited.user(Role::Viewer), limited.user(Role::Viewer));
    let answers = futures::future::join_all([&eager; 8].map(|user| limited.send(user, HEALTH))).await;
    assert!(answers.iter().any(|(_, answer)| answer.contains("429") && answer.contains("retry-after: 1")));
    assert_answers(&limited.send(&other, HEALTH).await.1, 200, "ok");
    // Our own client waits its turn.
    Client::remote(&eager, "w1", &limited.agent.address).unwrap().status().await.unwrap();
}

#[tokio::test]
async fn idle_and_slow_peers_without_a_certificate_starve_nobody() {
    let limited = Limited::start(json!({"handshakes": 8, "handshake_seconds": 5})).await;
    let mut peers = Vec::new();
    for number in 0..200 {
        let mut peer = limited.dial().await;
        // The start of a TLS record whose rest never comes.
        peer.write_all(&b"\x16\x03\x01\x02"[..number % 5]).await.unwrap();
        peers.push(peer);
    }
    assert_answers(&limited.send(&limited.user(Role::Viewer), HEALTH).await.1, 200, "ok");
    let is_closed =
        async |peer: &mut TcpStream, millis| timeout(Duration::from_millis(millis), peer.read_u8()).await.is_ok();
    assert!(is_closed(&mut peers[190], 1000).await && !is_closed(&mut peers[199], 1).await);
    assert!(is_closed(&mut peers[199], 20_000).await);
}
