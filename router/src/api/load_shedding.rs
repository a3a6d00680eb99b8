//! Load shedding: the answers to connections that are too many, too slow, or do not speak HTTP.

use std::time::Duration;

use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode, header::CONNECTION},
    middleware::Next,
    response::Response,
};
use serde_json::json;

use super::{
    ApiError, ErrorShape,
    anthropic::AnthropicError,
    openai,
    outcome::{REQUEST_ID, retry_after},
    refusals::{self, Reason},
    reject,
};
use crate::{engine::Error, request_id::RequestId};

/// Marks a request that came while this many connections were busy, which is the limit.
#[derive(Clone, Copy)]
pub struct OverConnectionLimit(pub u64);

/// Past the limit, probes and scrapers are answered, and work is refused.
pub async fn shed_load(request: Request, next: Next) -> Response {
    let Some(&OverConnectionLimit(limit)) = request.extensions().get() else { return next.run(request).await };
    let mut response =
        if request.method().is_safe() { next.run(request).await } else { reject(request, full(limit)).await };
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

fn full(limit: u64) -> ApiError {
    Error::Overloaded(format!("the server holds {limit} connections already")).into()
}

pub fn late_head(timeout: Duration) -> String {
    raw_reply(ApiError::late("headers", timeout), "")
}

/// For a client that has paused in the middle of its request, and whose connection has to make room.
/// `path` is empty if its headers have not all come.
pub fn evicted(limit: u64, path: &str) -> String {
    raw_reply(full(limit), path)
}

/// A whole HTTP reply, since no handler is there to answer.
fn raw_reply(error: ApiError, path: &str) -> String {
    let (status, id) = (error.status, RequestId::random());
    refusals::log(status, Some(&error.reason), None, Some(&id));
    let body = match ErrorShape::of(path) {
        ErrorShape::Anthropic => json!(AnthropicError::new(&error, &id)),
        ErrorShape::OpenAi => json!(openai::Refusal::from(error).body),
        ErrorShape::Tgi => json!(error.body()),
    };
    let body = body.to_string();
    let retry = retry_after(status).map(|seconds| format!("retry-after: {seconds}\r\n")).unwrap_or_default();
    let content = format!("content-type: application/json\r\ncontent-length: {}", body.len());
    format!("HTTP/1.1 {status}\r\nconnection: close\r\n{REQUEST_ID}: {id}\r\n{retry}{content}\r\n\r\n{body}")
}

/// hyper answers these itself.
pub fn log_unreadable_head(error: &hyper::Error) {
    let is_large = error.is_parse_too_large();
    let status = if is_large { StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE } else { StatusCode::BAD_REQUEST };
    refusals::log(status, Some(&Reason::new(format!("the request cannot be read as HTTP/1: {error}"))), None, None);
}
