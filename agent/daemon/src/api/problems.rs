//! Every error leaves as an RFC 9457 problem document.

use axum::{
    Json,
    extract::Request,
    http::{HeaderValue, StatusCode, header::CONTENT_TYPE},
    middleware::Next,
    response::{IntoResponse, Response},
};
use nodeagent_proto::{Code, Problem};
use serde_json::json;

const MEDIA_TYPE: HeaderValue = HeaderValue::from_static("application/problem+json");

pub struct ApiError(Problem);
pub type Reply<T> = Result<T, ApiError>;

impl From<Problem> for ApiError {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

fn document(status: StatusCode, problem: &Problem) -> Response {
    let mut body = json!(problem);
    (body["type"], body["title"], body["status"]) =
        (json!("about:blank"), json!(status.canonical_reason()), json!(status.as_u16()));
    (status, [(CONTENT_TYPE, MEDIA_TYPE)], Json(body)).into_response()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::InvalidInput => StatusCode::BAD_REQUEST,
            Code::Forbidden | Code::Certificate => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Busy | Code::Parked | Code::PlanChanged | Code::Superseded => StatusCode::CONFLICT,
            Code::Blocked | Code::VersionUnavailable => StatusCode::UNPROCESSABLE_ENTITY,
            Code::Unreachable => StatusCode::BAD_GATEWAY,
            Code::Timeout => StatusCode::GATEWAY_TIMEOUT,
            Code::Storage => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        document(status, &self.0)
    }
}

/// Rewrites the plain-text refusals of axum's router and extractors.
pub async fn standardise(request: Request, next: Next) -> Response {
    let call = format!("{} {}", request.method(), request.uri().path());
    let response = next.run(request).await;
    let status = response.status();
    if !status.is_client_error() || response.headers().get(CONTENT_TYPE) == Some(&MEDIA_TYPE) {
        return response;
    }
    let said = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let problem = match status {
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => {
            Problem::new(Code::NotFound, format!("this agent has no {call}"))
        }
        _ => Problem::new(Code::InvalidInput, String::from_utf8_lossy(&said)),
    };
    document(status, &problem)
}
