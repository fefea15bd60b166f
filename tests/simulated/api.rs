//! The API's promises to other programs: roles, idempotency, fencing, streams and errors.

use std::sync::Arc;

use axum::{
    Extension,
    body::{Body, to_bytes},
    http::{Request, StatusCode},
};
use nodeagent_daemon::{Access, Agent, Caller, router, routes};
use nodeagent_tests::simulated::{SimulatedCluster, SimulatedMachine};
use serde_json::{Value, json};
use tower::ServiceExt;

struct Api(Arc<Agent>, Access);

impl Api {
    fn new() -> Self {
        let machine = SimulatedMachine::worker("w1", "1.32.3", &SimulatedCluster::new());
        Self(Agent::start(machine.host(), None), Access::Admin)
    }

    async fn call(&self, line: &str, header: Option<(&str, &str)>, body: &Value) -> (StatusCode, String) {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(path).header("content-type", "application/json");
        let request = header.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let routes = router(self.0.clone()).layer(Extension(Caller { name: "tester".into(), access: self.1 }));
        let reply = routes.oneshot(request.body(Body::from(body.to_string())).unwrap()).await.unwrap();
        assert!(reply.status().is_success() || reply.headers()["content-type"] == "application/problem+json", "{line}");
        (reply.status(), String::from_utf8(to_bytes(reply.into_body(), 1 << 20).await.unwrap().into()).unwrap())
    }

    async fn submit(&self, key: &str, request: &Value) -> (u16, Value) {
        let (status, body) = self.call("POST /v1/operations", Some(("Idempotency-Key", key)), request).await;
        (status.as_u16(), serde_json::from_str(&body).unwrap())
    }

    async fn events(&self, operation: &Value, after: &str) -> Vec<String> {
        let line = format!("GET /v1/operations/{}/events", operation["id"].as_str().unwrap());
        let (_, stream) = self.call(&line, Some(("Last-Event-ID", after)), &Value::Null).await;
        stream.split_terminator("\n\n").map(Into::into).collect()
    }
}

#[tokio::test]
async fn every_route_admits_its_role_and_none_below() {
    let agent = Api::new().0;
    for route in routes() {
        let line = format!("{} {}", route.method, route.path.replace(['{', '}'], ""));
        for access in [Access::Nothing, Access::Status, Access::Viewer, Access::Operator, Access::Admin] {
            let (status, _) = Api(agent.clone(), access).call(&line, None, &Value::Null).await;
            assert_eq!(status == StatusCode::FORBIDDEN, access < route.access, "{line} as {access:?}");
            assert_ne!(status, StatusCode::METHOD_NOT_ALLOWED, "{line}");
        }
    }
    let operator = Api(agent, Access::Operator);
    assert_eq!(operator.submit("1", &json!({"intent": {"kind": "reset"}})).await.0, 403);
}

#[tokio::test]
async fn a_repeated_key_returns_the_first_operation_and_a_stream_resumes() {
    let (api, request) = (Api::new(), json!({"intent": {"kind": "reset"}}));
    let (status, first) = api.submit("once", &request).await;
    assert_eq!(status, 202);
    let (status, busy) = api.submit("another", &request).await;
    assert!(status == 409 && busy["detail"].as_str().unwrap().contains("begun by tester"), "{busy}");

    let all = api.events(&first, "0").await;
    assert!(all.last().unwrap().contains(r#""state":"succeeded""#), "{all:?}");
    assert_eq!(api.events(&first, "3").await, all[3..]);
    assert_eq!(api.submit("once", &request).await.1["id"], first["id"]);
}

#[tokio::test]
async fn an_older_epoch_is_refused() {
    let api = Api::new();
    let request = |epoch| json!({"intent": {"kind": "unpin-packages"}, "claim": {"rollout": "r", "epoch": epoch}});
    assert!(api.call("PUT /v1/claim", None, &request(2)["claim"]).await.0.is_success());
    assert_eq!(api.submit("old", &request(1)).await.1["code"], "superseded");
    assert_eq!(api.call("GET /v1/operations", None, &Value::Null).await.1, "[]");
    assert_eq!(api.submit("new", &request(2)).await.0, 202);
}

#[tokio::test]
async fn bad_requests_start_nothing() {
    let api = Api::new();
    for (request, code) in [
        (json!({"intent": {"kind": "shell"}}), "invalid-input"),
        (json!({"intent": {"kind": "service", "action": "stop", "unit": "ssh"}}), "invalid-input"),
        (json!({"intent": {"kind": "pin-packages", "version": "1.32; reboot"}}), "invalid-input"),
        (json!({"intent": {"kind": "rollback", "restore_point": "../../etc"}}), "invalid-input"),
        (json!({"intent": {"kind": "reset"}, "dry_run": true}), "invalid-input"),
        (json!({"intent": {"kind": "reset"}, "plan_digest": "of another plan"}), "plan-changed"),
    ] {
        assert_eq!(api.submit("key", &request).await.1["code"], code, "{request}");
    }
    assert_eq!(api.call("GET /v1/operations", None, &Value::Null).await.1, "[]");
}
