//! One route: its role, its cost, its handler, and all that the OpenAPI document says of it.

use std::sync::{Arc, atomic::Ordering};

use axum::{
    Extension,
    extract::Request,
    handler::Handler,
    middleware::{Next, from_fn, from_fn_with_state},
    routing::{MethodFilter, MethodRouter, on},
};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::{Access, Call, Reply, limits, limits::Pool};
use crate::Agent;

const JSON: &str = "application/json";

pub type Shape = fn(&mut SchemaGenerator) -> Schema;

pub struct Parameter {
    /// `path`, `query` or `header`.
    pub place: &'static str,
    pub name: &'static str,
    pub shape: Shape,
}

pub struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub access: Access,
    pub(super) name: &'static str,
    pub(super) summary: &'static str,
    pub(super) parameters: Vec<Parameter>,
    /// Its media type and shape.
    pub(super) body: Option<(&'static str, Shape)>,
    /// Status, media type and shape of a success.
    pub(super) answer: (u16, &'static str, Shape),
    pool: Option<Pool>,
    changes: bool,
    handler: MethodRouter<Arc<Agent>>,
}

impl Route {
    /// `line` is a method and a path.
    pub(super) fn new<T: 'static>(line: &'static str, access: Access, handler: impl Handler<T, Arc<Agent>>) -> Self {
        let (method, path) = line.split_once(' ').expect("routes are constants");
        let filter = method.parse::<axum::http::Method>().ok().and_then(|method| MethodFilter::try_from(method).ok());
        Self {
            method,
            path,
            access,
            name: "",
            summary: "",
            parameters: Vec::new(),
            body: None,
            answer: (200, "text/plain", SchemaGenerator::subschema_for::<String>),
            pool: None,
            changes: false,
            handler: on(filter.expect("routes are constants"), handler),
        }
    }

    /// Generated clients call it by this name, so it never changes.
    pub(super) fn named(self, name: &'static str, summary: &'static str) -> Self {
        Self { name, summary, ..self }
    }

    pub(super) fn with<T: JsonSchema>(mut self, place: &'static str, name: &'static str) -> Self {
        self.parameters.push(Parameter { place, name, shape: SchemaGenerator::subschema_for::<T> });
        self
    }

    pub(super) fn takes<T: JsonSchema>(self) -> Self {
        Self { body: Some((JSON, SchemaGenerator::subschema_for::<T>)), ..self }
    }

    /// The handler reads the body itself, within caps of its own.
    pub(super) fn takes_bytes(self) -> Self {
        Self {
            body: Some(("application/octet-stream", SchemaGenerator::subschema_for::<super::openapi::Bytes>)),
            ..self
        }
    }

    pub(super) fn gives<T: JsonSchema>(self) -> Self {
        self.answers::<T>(200, JSON)
    }

    pub(super) fn answers<T: JsonSchema>(self, status: u16, media_type: &'static str) -> Self {
        Self { answer: (status, media_type, SchemaGenerator::subschema_for::<T>), ..self }
    }

    pub(super) fn heavy(self) -> Self {
        Self { pool: Some(Pool::Heavy(self.name)), ..self }
    }

    pub(super) fn streams(self) -> Self {
        Self { pool: Some(Pool::Streams), ..self }
    }

    pub(super) fn changes(self) -> Self {
        Self { changes: true, ..self }
    }

    /// The handler behind its layers. From outside in: the role, the pool, the body.
    pub(super) fn guarded(self, agent: &Arc<Agent>) -> MethodRouter<Arc<Agent>> {
        let Self { access, changes, mut handler, .. } = self;
        if self.body.is_some_and(|(media_type, _)| media_type == JSON) {
            handler = handler.route_layer(from_fn_with_state(agent.clone(), limits::read_body));
        }
        if let Some(pool) = self.pool {
            handler = handler.route_layer(from_fn_with_state((agent.clone(), pool), limits::hold));
        }
        handler.route_layer(from_fn(
            move |Extension(call): Extension<Arc<Call>>, request: Request, next: Next| async move {
                call.would_change.store(changes, Ordering::Relaxed);
                call.caller.require(access)?;
                Reply::Ok(next.run(request).await)
            },
        ))
    }
}
