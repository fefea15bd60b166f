//! The one router behind both listeners.

mod access;
mod machine;
mod operations;
mod problems;

use std::sync::Arc;

pub use access::{Access, Caller};
use axum::{
    Extension, Router,
    extract::{DefaultBodyLimit, Request},
    middleware::{Next, from_fn},
    routing::{MethodRouter, get, post, put},
};
use problems::Reply;

use crate::Agent;

pub struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub access: Access,
    handler: MethodRouter<Arc<Agent>>,
}

/// A route cannot exist without its role. Plans and operations also need the role of their intent.
pub fn routes() -> Vec<Route> {
    use Access::{Admin, Operator, Status, Viewer};
    let route = |method, path, access, handler| Route { method, path, access, handler };
    vec![
        route("GET", "/v1/status", Status, get(machine::status)),
        route("POST", "/v1/doctor", Viewer, post(machine::doctor)),
        route("GET", "/v1/bundle", Operator, get(machine::bundle)),
        route("GET", "/v1/containers", Viewer, get(machine::running_containers)),
        route("GET", "/v1/logs/{unit}", Operator, get(machine::logs)),
        route("POST", "/v1/probes", Operator, post(machine::probe)),
        route("GET", "/v1/snapshots/{name}", Operator, get(machine::verify_snapshot)),
        route("GET", "/v1/snapshots/{name}/file", Admin, get(machine::download_snapshot)),
        route("POST", "/v1/plans", Operator, post(operations::plan)),
        route("PUT", "/v1/claim", Operator, put(operations::claim)),
        route("POST", "/v1/operations", Operator, post(operations::submit)),
        route("GET", "/v1/operations", Viewer, get(operations::list)),
        route("GET", "/v1/operations/{id}", Viewer, get(operations::show)),
        route("GET", "/v1/operations/{id}/events", Viewer, get(operations::events)),
        route("POST", "/v1/operations/{id}/resume", Operator, post(operations::resume)),
        route("POST", "/v1/operations/{id}/cancel", Operator, post(operations::cancel)),
    ]
}

/// Expects each request to carry a [`Caller`] extension, which the listener sets.
pub fn router(agent: Arc<Agent>) -> Router {
    let guarded = routes().into_iter().fold(Router::new(), |router, Route { path, access, handler, .. }| {
        let guard = move |Extension(caller): Extension<Caller>, request: Request, next: Next| async move {
            caller.require(access)?;
            Reply::Ok(next.run(request).await)
        };
        router.route(path, handler.route_layer(from_fn(guard)))
    });
    guarded.layer(DefaultBodyLimit::max(64 << 10)).layer(from_fn(problems::standardise)).with_state(agent)
}
