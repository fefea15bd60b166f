//! The API's promises to other programs: roles, idempotency, fencing, streams and errors.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode},
};
use nodeagent_client::Client;
use nodeagent_daemon::{Access, Agent, Caller, openapi, router, routes};
use nodeagent_proto::{Code, Intent, OperationRequest};
use nodeagent_tests::simulated::{SimulatedCluster, SimulatedMachine};
use serde_json::{Value, json};
use tower::ServiceExt;

struct Api(Arc<Agent>, Access);

impl Api {
    fn new() -> Self {
        let machine = SimulatedMachine::worker("w1", "1.32.3", &SimulatedCluster::new());
        Self(Agent::start(machine.host(), Default::default()), Access::Admin)
    }

    async fn call(&self, line: &str, header: Option<(&str, &str)>, body: &Value) -> (StatusCode, String) {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(path).header("content-type", "application/json");
        let request = header.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let routes = router(self.0.clone()).layer(Extension(Arc::new(Caller::new("tester", self.1, "local"))));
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
}

#[tokio::test]
async fn the_audit_is_searched_only_for_a_kind_of_deed_that_exists() {
    for (kind, status) in [("drain", 200), ("other", 200), ("drian", 400)] {
        assert_eq!(
            Api::new().call(&format!("GET /v1/audit?deed={kind}"), None, &Value::Null).await.0,
            status,
            "{kind}"
        );
    }
}

fn document() -> Value {
    serde_json::from_str(&openapi()).unwrap()
}

/// The manual's tables are the second opinion: what each row says must be what the agent does.
#[tokio::test]
async fn every_route_and_every_kind_of_operation_has_exactly_the_one_role_in_the_manual() {
    let rows = include_str!("../../docs/api.md").lines().filter_map(|line| line.strip_prefix("| `"));
    let rows: Vec<_> = rows
        .filter_map(|row| row.split_once("` | "))
        .map(|(name, rest)| (name, rest.split(' ').next().unwrap()))
        .collect();
    let listed = |wanted: &str| {
        rows.iter().filter(|(name, _)| name.split('?').next() == Some(wanted)).map(|row| row.1).collect::<Vec<_>>()
    };
    for route in routes() {
        assert_eq!(listed(&format!("{} {}", route.method, route.path)), [route.access.to_string()], "{}", route.path);
    }
    assert_eq!(rows.iter().filter(|(name, _)| name.contains(" /")).count(), routes().len());

    let (agent, schemas) = (Api::new().0, &document()["components"]["schemas"]);
    let samples = json!({
        "action": "restart", "unit": "kubelet", "version": "1.32.3", "strategy": "rejoin", "restore_point": "r",
        "restore": {"id": "r", "sha256": "0", "members": {}, "bump": 1}, "stage": "prepare",
        "patching": {"restore_point": "r"}, "wanted": {}, "up_to": "none", "reboot": "never",
        "sha256": "0", "name": "cp2", "discovery": {"endpoint": "192.0.2.10:6443", "ca_cert_hashes": []}, "upgrade": {"version": "1.32.3", "restore_point": "r"},
    });
    for (kind, target) in schemas["Intent"]["discriminator"]["mapping"].as_object().unwrap() {
        let fields = schemas[target.as_str().unwrap().rsplit('/').next().unwrap()]["required"].as_array().unwrap();
        let mut intent: Value =
            fields.iter().map(|field| field.as_str().unwrap()).map(|field| (field, samples[field].clone())).collect();
        intent["kind"] = json!(kind);
        // The digest matches no plan, so nothing starts.
        let (request, mut admitted) = (json!({"intent": intent, "plan_digest": "none"}), Vec::new());
        for access in [Access::Status, Access::Viewer, Access::Operator, Access::Admin] {
            let api = Api(agent.clone(), access);
            let (planned, submitted) =
                (api.call("POST /v1/plans", None, &request).await, api.submit("key", &request).await);
            assert!(
                !planned.1.contains("deserialize") && (planned.0 == 403) == (submitted.0 == 403),
                "{kind}: {planned:?}"
            );
            admitted.extend((planned.0 != 403).then(|| access.to_string()));
        }
        assert_eq!(listed(kind), admitted[..1], "{kind}");
    }
}

#[test]
fn the_committed_openapi_document_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/openapi.json");
    let committed = std::fs::read_to_string(path).unwrap_or_default();
    assert!(committed == openapi(), "it is stale: run `cargo run -- openapi >proto/openapi.json`");
}

#[tokio::test]
async fn a_change_that_cannot_be_audited_is_not_made() {
    let machine = SimulatedMachine::worker("w1", "1.32.3", &SimulatedCluster::new());
    machine.write("var/lib/nodeagent/audit.db", &"not a database".repeat(100));
    let api = Api(Agent::start(machine.host(), Default::default()), Access::Admin);
    let (status, problem) = api.submit("1", &json!({"intent": {"kind": "reset"}})).await;
    assert!(status == 507 && problem["detail"].as_str().unwrap().contains("audit.db is damaged"), "{problem}");
    assert_eq!(api.call("GET /v1/operations", None, &Value::Null).await.1, "[]");
    assert_eq!(api.call("GET /readyz", None, &Value::Null).await.0, 503);
    assert_eq!(api.call("GET /healthz", None, &Value::Null).await.0, 200);
}

#[tokio::test]
async fn a_request_id_reaches_the_answer_and_the_audit() {
    let api = Api::new();
    let (_, refusal) = api.call("POST /v1/operations/none/cancel", Some(("X-Request-Id", "job-7")), &Value::Null).await;
    let (_, audit) = api.call("GET /v1/audit", None, &Value::Null).await;
    assert!([refusal, audit].iter().all(|text| text.contains(r#""request_id":"job-7""#)));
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
    for other in
        [json!({"intent": {"kind": "unpin-packages"}}), json!({"intent": {"kind": "reset"}, "plan_digest": "0"})]
    {
        let (status, refusal) = api.submit("once", &other).await;
        assert!(status == 422 && refusal["code"] == "key-reused", "{other}: {refusal}");
    }
    let operator = Api(api.0, Access::Operator);
    assert_eq!(operator.submit("once", &json!({"intent": {"kind": "unpin-packages"}})).await.0, 403);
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

/// The stand-in has the document of 0.5.0, and refuses all else without a word of why.
#[tokio::test]
async fn an_older_agents_document_says_what_it_lacks() {
    let answer = async |uri: axum::http::Uri| {
        let (status, body) = match uri.path() {
            "/v1/openapi.json" => {
                (StatusCode::OK, serde_json::from_str(include_str!("../fixtures/0.5.0/openapi.json")).unwrap())
            }
            "/v1/plans" => (StatusCode::UNPROCESSABLE_ENTITY, json!({"code": "invalid-input", "detail": "no"})),
            _ => (StatusCode::NOT_FOUND, json!({"code": "not-found", "detail": "no"})),
        };
        (status, [("server", "nodeagent/0.5.0")], Json(body))
    };
    let dir = tempfile::tempdir().unwrap();
    let listener = tokio::net::UnixListener::bind(dir.path().join("socket")).unwrap();
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    let agent = Client::local(&dir.path().join("socket")).unwrap();
    let new_field = OperationRequest { ignore_preflight_errors: vec!["Swap".into()], ..Intent::Fix {}.into() };
    for (problem, lacks) in [
        (agent.backup_key().await.unwrap_err(), "lacks GET /v1/backup-key"),
        (agent.plan(&Intent::Leave {}.into()).await.unwrap_err(), "lacks leave"),
        (agent.plan(&new_field).await.unwrap_err(), "lacks ignore_preflight_errors"),
    ] {
        assert!(problem.code == Code::Unsupported && problem.detail.ends_with(lacks), "{problem}");
    }
    assert_eq!(agent.operation("unknown").await.unwrap_err().code, Code::NotFound);
    assert_eq!(
        agent.plan(&Intent::PinPackages { version: "1.32".parse().unwrap() }.into()).await.unwrap_err().code,
        Code::InvalidInput
    );
}

#[tokio::test]
async fn an_upload_is_kept_only_under_its_own_checksum() {
    // Of `null`, which is the body.
    const SUM: &str = "74234e98afe7498fb5daf1f36ac2d78acc339464f950703b8c019892f982b90b";
    let api = Api::new();
    for (name, status, words) in
        [(SUM, 200, r#""bytes":4"#), (&"0".repeat(64), 400, SUM), ("..%2Fx", 400, "not a SHA-256")]
    {
        let (found, said) = api.call(&format!("PUT /v1/agent/{name}"), None, &Value::Null).await;
        assert!(found == status && said.contains(words), "{found}: {said}");
    }
}
