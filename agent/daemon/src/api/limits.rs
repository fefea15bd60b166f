//! The caps on what a caller may ask, as tower layers. Past one, the answer is a refusal at once, never a queue.

use std::{
    collections::HashMap,
    num::NonZeroU32,
    sync::{Arc, Mutex, atomic::Ordering},
};

use axum::{
    Extension,
    body::{Body, Bytes, to_bytes},
    extract::{Request, State},
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use governor::{DefaultKeyedRateLimiter, Quota};
use http_body_util::BodyExt;
use nodeagent_proto::{Code, Problem, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::Instrument;

use super::{Access, Call, Reply, problems::ApiError};
use crate::{Agent, Limits, lock};

/// For all local users other than root together.
const LOCAL_USER_CONNECTIONS: NonZeroU32 = NonZeroU32::new(64).expect("it is not zero");

/// Something that only so many callers of one role may hold at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    Connections,
    LocalConnections,
    Streams,
    /// With the route's name.
    Heavy(&'static str),
}

pub struct Gates {
    pub limits: Limits,
    rate: DefaultKeyedRateLimiter<String>,
    pools: Mutex<HashMap<(Pool, Access), Arc<Semaphore>>>,
}

fn overloaded(what: String, setting: &str) -> Problem {
    Problem::new(Code::Overloaded, format!("the agent allows {what}"))
        .remedy(format!("try again shortly, or raise limits.{setting} in /etc/nodeagent/config.toml"))
}

impl Gates {
    pub fn new(limits: Limits) -> Self {
        let rate = DefaultKeyedRateLimiter::keyed(Quota::per_second(limits.requests_per_second));
        Self { limits, rate, pools: Mutex::default() }
    }

    pub fn take(&self, pool: Pool, access: Access) -> Result<OwnedSemaphorePermit> {
        let Limits { connections, streams, heavy_requests, .. } = self.limits;
        let (size, things, setting) = match pool {
            Pool::LocalConnections if access < Access::Admin => {
                (connections.min(LOCAL_USER_CONNECTIONS), "connections", "connections")
            }
            Pool::Connections | Pool::LocalConnections => (connections, "connections", "connections"),
            Pool::Streams => (streams, "streams", "streams"),
            Pool::Heavy(_) => (heavy_requests, "such requests", "heavy_requests"),
        };
        let fresh = || Arc::new(Semaphore::new(size.get() as usize));
        let free = lock(&self.pools).entry((pool, access)).or_insert_with(fresh).clone();
        free.try_acquire_owned()
            .map_err(|_| overloaded(format!("{size} {things} at once for the {access} role"), setting))
    }

    /// Forgets the callers who have been quiet.
    pub fn tidy(&self) {
        self.rate.retain_recent();
    }
}

/// Comes first, so that not even denials can be had faster.
pub async fn pace(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    request: Request,
    next: Next,
) -> Reply<Response> {
    let (gates, caller) = (&agent.gates, &call.caller);
    // By certificate, not by name: a revoked one must not use up the allowance of its successor.
    if gates.rate.check_key(&caller.serial.as_ref().map_or(caller.name.clone(), ToString::to_string)).is_err() {
        let what = format!("each caller {} requests a second", gates.limits.requests_per_second);
        return Err(overloaded(what, "requests_per_second").into());
    }
    caller.refusal.clone().map_or(Ok(()), Err)?;
    Ok(next.run(request).await)
}

/// Holds a place in the pool until the answer has been sent.
pub async fn hold(
    State((agent, pool)): State<(Arc<Agent>, Pool)>,
    Extension(call): Extension<Arc<Call>>,
    request: Request,
    next: Next,
) -> Reply<Response> {
    let place = Arc::new(agent.gates.take(pool, call.caller.access)?);
    // A task of its own, so that hanging up does not free the place while the work goes on.
    let work = async move {
        let held = move |data| Bytes::from_owner(Held { data, _place: place.clone() });
        next.run(request).await.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&held))))
    };
    Ok(tokio::spawn(work.in_current_span()).await.map_err(Problem::failed)?)
}

/// Part of an answer. A caller who does not read it keeps its place, and so cannot pile up more.
struct Held {
    data: Bytes,
    _place: Arc<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

fn depth(json: &[u8]) -> u32 {
    let (mut deepest, mut open, mut is_in_string, mut bytes) = (0, 0u32, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'\\', true) => drop(bytes.next()),
            (b'"', _) => is_in_string = !is_in_string,
            (b'{' | b'[', false) => open += 1,
            (b'}' | b']', false) => open = open.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(open);
    }
    deepest
}

/// Reads the whole body, within the caps on its size, time and nesting.
pub async fn read_body(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    request: Request,
    next: Next,
) -> Reply<Response> {
    let (limits, (head, body)) = (&agent.gates.limits, request.into_parts());
    let refuse = |status, detail: String, setting: &str| {
        ApiError(status, Problem::invalid(detail, format!("the cap is limits.{setting} in /etc/nodeagent/config.toml")))
    };
    let late = format!("the request's body did not arrive within {} s", limits.handshake_seconds);
    let large = format!("the request's body is over {} bytes, or was cut short", limits.body_bytes);
    let body = tokio::time::timeout(limits.patience(), to_bytes(body, limits.body_bytes.get() as usize))
        .await
        .map_err(|_| refuse(StatusCode::REQUEST_TIMEOUT, late, "handshake_seconds"))?
        .map_err(|_| refuse(StatusCode::PAYLOAD_TOO_LARGE, large, "body_bytes"))?;
    call.may_have_unread_body.store(false, Ordering::Relaxed);
    if depth(&body) > limits.nesting.get() {
        let detail = format!("the request's JSON is nested over {} deep", limits.nesting);
        return Err(refuse(StatusCode::BAD_REQUEST, detail, "nesting"));
    }
    // Windows tools put a byte order mark first. And serde would take a list for a struct's fields in order.
    let body = body.slice(if body.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 }..);
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::invalid("the request's body is not a JSON object", "see /v1/openapi.json").into());
    }
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

#[cfg(test)]
mod tests {
    #[test]
    fn brackets_in_strings_are_not_nesting() {
        assert_eq!(super::depth(br#"{"a": "[[\"[[\\", "b": [[1], [2]]}"#), 3);
    }
}
