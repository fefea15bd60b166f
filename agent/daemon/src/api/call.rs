//! What every request passes through: it gets an id, its refusal becomes a problem document, and both are recorded.

use std::{
    fmt::Display,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    Extension,
    body::HttpBody,
    extract::{Request, State},
    http::{
        HeaderValue, StatusCode,
        header::{CONNECTION, SERVER},
    },
    middleware::Next,
    response::Response,
};
use nodeagent_proto::{AuditChain, AuditEntry, Result, redact};
use serde::Serialize;
use tracing::Instrument;

use super::{Caller, problems};
use crate::{Agent, AuditLog};

pub const REQUEST_ID: &str = "x-request-id";

pub struct Call {
    pub caller: Arc<Caller>,
    id: String,
    line: String,
    subject: OnceLock<String>,
    /// Whether it asks for a change, and so is recorded however it is refused.
    pub(super) would_change: AtomicBool,
    pub(super) may_have_unread_body: AtomicBool,
    was_accepted: AtomicBool,
}

impl Call {
    /// Says what the body asked for. It must hold no secret.
    pub fn is_about(&self, subject: &impl Serialize) {
        self.subject.get_or_init(|| serde_json::json!(subject).to_string());
    }

    fn entry(&self, result: String) -> AuditEntry {
        let request = self.subject.get().map_or(self.line.clone(), |subject| format!("{} {subject}", self.line));
        AuditEntry { request_id: Some(self.id.clone()), ..self.caller.did(request, result) }
    }

    pub fn record_deed(&self, audit: &AuditLog, deed: nodeagent_proto::Deed) -> Result<()> {
        audit.append(AuditChain::Changes, AuditEntry { deed: Some(deed), ..self.entry("reported".into()) })
    }

    /// Comes before the change itself, which must not be made if this fails.
    pub fn record_change(&self, audit: &AuditLog, operation: Option<&str>, result: impl Display) -> Result<()> {
        let entry = AuditEntry { operation: operation.map(Into::into), ..self.entry(result.to_string()) };
        audit.append(AuditChain::Changes, entry).inspect(|()| self.was_accepted.store(true, Ordering::Relaxed))
    }
}

/// The caller's own, if it is fit for a log.
fn request_id(request: &Request) -> String {
    let is_fit = |id: &&str| {
        (1..=64).contains(&id.len())
            && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
            && redact(id) == *id
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_fit);
    given.map_or_else(|| format!("{:016x}", rand::random::<u64>()), Into::into)
}

pub async fn attend(
    State(agent): State<Arc<Agent>>,
    Extension(caller): Extension<Arc<Caller>>,
    mut request: Request,
    next: Next,
) -> Response {
    let call = Arc::new(Call {
        caller,
        id: request_id(&request),
        line: format!("{} {}", request.method(), request.uri().path()),
        subject: OnceLock::new(),
        would_change: AtomicBool::new(false),
        may_have_unread_body: AtomicBool::new(!request.body().is_end_stream()),
        was_accepted: AtomicBool::new(false),
    });
    request.extensions_mut().insert(call.clone());
    let span = tracing::info_span!("request", request_id = call.id);
    let mut response = next.run(request).instrument(span).await;
    let status = response.status();
    if !status.is_success() {
        let problem;
        (response, problem) = problems::document(response, &call.line, &call.id).await;
        let result = |verdict| call.entry(format!("{verdict}, {}: {problem}", problem.code));
        if call.was_accepted.load(Ordering::Relaxed) {
            agent.audit.note(AuditChain::Changes, result("failed"));
        } else if status == StatusCode::FORBIDDEN {
            agent.audit.note(AuditChain::Denials, result("denied"));
        } else if call.would_change.load(Ordering::Relaxed) {
            agent.audit.note(AuditChain::Denials, result("refused"));
        } else if status.is_server_error() {
            tracing::warn!(request_id = call.id, "{}: {problem}", redact(&call.line));
        }
    }
    agent.metrics.answered(status.as_str());
    let headers = response.headers_mut();
    // hyper would close such a connection unannounced, and the caller's next request would be lost in it.
    if call.may_have_unread_body.load(Ordering::Relaxed) {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    headers.insert(SERVER, HeaderValue::from_static(concat!("nodeagent/", env!("CARGO_PKG_VERSION"))));
    headers.extend(HeaderValue::from_str(&call.id).map(|id| (axum::http::HeaderName::from_static(REQUEST_ID), id)));
    response
}
