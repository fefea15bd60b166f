//! Just enough of an apiserver for an upgrade: reads, paged lists, watches, and writes by compare-and-swap.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    sync::Arc,
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{Query, State},
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use nodeagent_fleet::{Cluster, NAMESPACE};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinHandle};

use super::{
    SimulatedCluster, admission,
    cluster::{COMPACTED, Objects},
};

type Parameters = HashMap<String, String>;

fn is_selected(object: &Value, parameters: &Parameters) -> bool {
    let terms = |kind: &str| parameters.get(kind).into_iter().flat_map(|selector| selector.split(','));
    let holds = |term: &str, read: &dyn Fn(&str) -> Option<Value>| match term.split_once('=') {
        Some((name, wanted)) => read(name).is_some_and(|found| found == wanted),
        None => read(term).is_some(),
    };
    let label = |name: &str| object["metadata"]["labels"].get(name).cloned();
    // A field that is absent is empty, unlike a label.
    let field = |name: &str| object.pointer(&format!("/{}", name.replace('.', "/"))).cloned().or(Some(json!("")));
    terms("labelSelector").all(|term| holds(term, &label)) && terms("fieldSelector").all(|term| holds(term, &field))
}

fn watch(cluster: Arc<SimulatedCluster>, resource: String, parameters: Parameters) -> Body {
    let seen: usize = parameters.get("resourceVersion").and_then(|version| version.parse().ok()).unwrap_or(0);
    Body::from_stream(futures::stream::unfold(Some((cluster.changed.subscribe(), seen)), move |open| {
        let (cluster, resource, parameters) = (cluster.clone(), resource.clone(), parameters.clone());
        async move {
            let (mut changes, seen) = open?;
            loop {
                if let Some((kind, event)) = cluster.look(|objects| objects.history.get(seen).cloned()) {
                    let is_due = kind == COMPACTED || kind == resource && is_selected(&event["object"], &parameters);
                    let line = if is_due { format!("{event}\n") } else { String::new() };
                    return Some((Ok::<_, Infallible>(line), (kind != COMPACTED).then_some((changes, seen + 1))));
                }
                changes.changed().await.ok()?;
            }
        }
    }))
}

/// Counts one off, if any is left.
fn take_one(left: &mut u32) -> bool {
    left.checked_sub(1).map(|fewer| *left = fewer).is_some()
}

fn list(objects: &mut Objects, resource: &str, parameters: &Parameters) -> Result<Value, StatusCode> {
    let number = |name: &str| parameters.get(name).and_then(|text| text.parse::<usize>().ok());
    if number("continue").is_some() && take_one(&mut objects.expired_pages) {
        return Err(StatusCode::GONE);
    }
    let skipped = number("continue").unwrap_or(0);
    let selected = objects.all.iter().filter(|((kind, _), object)| kind == resource && is_selected(object, parameters));
    let mut rest = selected.map(|(_, object)| object).skip(skipped);
    let items: Vec<_> = rest.by_ref().take(number("limit").unwrap_or(usize::MAX)).collect();
    let next = rest.next().map(|_| (skipped + items.len()).to_string());
    objects.longest_list = objects.longest_list.max(items.len());
    Ok(json!({"metadata": {"resourceVersion": objects.history.len().to_string(), "continue": next}, "items": items}))
}

fn change(
    objects: &mut Objects,
    method: &Method,
    resource: &str,
    name: Option<&str>,
    mut body: Value,
) -> Result<Value, StatusCode> {
    let key = (resource.to_owned(), name.or(body["metadata"]["name"].as_str()).unwrap_or_default().to_owned());
    let is_eviction = method == Method::POST && name.is_some();
    if let Some(patch) = objects.races.get_mut(&key.1).filter(|_| is_eviction).and_then(VecDeque::pop_front) {
        objects.apply(resource, &patch);
    }
    let Some(mut found) = objects.all.get(&key).cloned() else {
        return if name.is_none() { Ok(objects.put(resource, body)) } else { Err(StatusCode::NOT_FOUND) };
    };
    let expected = match *method {
        Method::DELETE => &body["preconditions"],
        Method::POST => &body["deleteOptions"]["preconditions"],
        _ => &body["metadata"],
    };
    let is_stale = |field: &str| !expected[field].is_null() && expected[field] != found["metadata"][field];
    if name.is_none() || is_stale("resourceVersion") || is_stale("uid") {
        return Err(StatusCode::CONFLICT);
    }
    Ok(match *method {
        Method::PUT => objects.put(resource, body),
        Method::PATCH => {
            // A Node's conditions are merged by type.
            if let Some(Value::Array(given)) = body.pointer_mut("/status/conditions").filter(|_| resource == "nodes") {
                let others = found["status"]["conditions"].as_array().cloned().unwrap_or_default().into_iter();
                let kept: Vec<_> = others.filter(|old| given.iter().all(|new| new["type"] != old["type"])).collect();
                given.splice(..0, kept);
            }
            json_patch::merge(&mut found, &body);
            objects.put(resource, found)
        }
        // A deletion or an eviction.
        _ => {
            objects.remove(&key);
            json!({"kind": "Status", "apiVersion": "v1", "status": "Success"})
        }
    })
}

async fn answer(
    State(cluster): State<Arc<SimulatedCluster>>,
    method: Method,
    uri: Uri,
    Query(parameters): Query<Parameters>,
    body: Bytes,
) -> Response {
    if cluster.edit(|objects| take_one(&mut objects.denials)) {
        return failure(StatusCode::FORBIDDEN);
    }
    if cluster.edit(|objects| take_one(&mut objects.throttled)) {
        return failure(StatusCode::TOO_MANY_REQUESTS);
    }
    let words: Vec<_> = uri.path().split('/').skip_while(|word| !["v1", "v1alpha1"].contains(word)).skip(1).collect();
    let (resource, name) = match words[..] {
        [] => {
            let config = cluster.get("configmaps", "kubeadm-config").unwrap_or_default();
            let version = config["data"]["kubernetesVersion"].as_str().max(Some("1.32.3")).unwrap_or_default();
            return Json(json!({"gitVersion": format!("v{version}")})).into_response();
        }
        ["namespaces", name] => ("namespaces", Some(name)),
        ["namespaces", _, resource, ref rest @ ..] | [resource, ref rest @ ..] => (resource, rest.first().copied()),
    };
    if cluster.look(|objects| objects.lacks_crds) && uri.path().contains("/v1alpha1/") {
        return failure(StatusCode::NOT_FOUND);
    }
    let is_ours = words.starts_with(&["namespaces", NAMESPACE]) && words.len() > 2;
    if method == Method::POST {
        let object = serde_json::from_slice(&body).unwrap_or_default();
        if let Some((code, why)) = cluster.look(|objects| admission::refusal(objects, is_ours, resource, name, &object))
        {
            let mut status = status(code);
            status["message"] = json!(why);
            return (code, Json(status)).into_response();
        }
    }
    let outcome = match (&method, name) {
        (&Method::GET, Some(name)) => cluster.get(resource, name).ok_or(StatusCode::NOT_FOUND),
        (&Method::GET, None) if parameters.contains_key("watch") => {
            return watch(cluster, resource.into(), parameters).into_response();
        }
        (&Method::GET, None) => cluster.edit(|objects| list(objects, resource, &parameters)),
        _ if parameters.contains_key("dryRun") => Ok(serde_json::from_slice(&body).unwrap_or_default()),
        _ => cluster.edit(|objects| {
            change(objects, &method, resource, name, serde_json::from_slice(&body).unwrap_or_default())
        }),
    };
    outcome.map_or_else(failure, |object| Json(object).into_response())
}

fn status(code: StatusCode) -> Value {
    let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
    json!({"kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason})
}

fn failure(code: StatusCode) -> Response {
    (code, Json(status(code))).into_response()
}

impl SimulatedCluster {
    pub fn restart_apiserver(&self) {
        self.edit(|objects| objects.denials = 12);
    }

    pub fn delete_crds(&self) {
        self.edit(|objects| objects.lacks_crds = true);
    }

    pub fn throttle(&self, requests: u32) {
        self.edit(|objects| objects.throttled = requests);
    }

    pub fn expire_next_page(&self) {
        self.edit(|objects| objects.expired_pages = 1);
    }

    pub fn apply_before_eviction(&self, patch: Value) {
        let pod = patch["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        self.edit(|objects| objects.races.entry(pod).or_default().push_back(patch));
    }

    pub fn refusals_to_come(&self) -> u32 {
        self.look(|objects| objects.denials + objects.throttled + objects.expired_pages)
    }

    pub fn longest_list(&self) -> usize {
        self.look(|objects| objects.longest_list)
    }

    /// Makes the change just after every open watch has expired.
    pub fn apply_unseen(&self, resource: &str, patch: Value) {
        self.edit(|objects| {
            objects.history.push((COMPACTED.into(), json!({"type": "ERROR", "object": status(StatusCode::GONE)})));
            objects.apply(resource, &patch);
        });
    }

    /// Serves on loopback until the task is aborted.
    pub async fn serve(self: &Arc<Self>) -> (Cluster, JoinHandle<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("listening on loopback");
        let url = format!("http://{}", listener.local_addr().expect("a bound port")).parse().expect("a URL");
        let listener = axum::serve::ListenerExt::tap_io(listener, |stream| drop(stream.set_nodelay(true)));
        let routes = Router::new().fallback(answer).with_state(self.clone());
        let server = tokio::spawn(async move { axum::serve(listener, routes).await.expect("serving") });
        (Cluster::new(kube::Config::new(url)).expect("a client"), server)
    }
}
