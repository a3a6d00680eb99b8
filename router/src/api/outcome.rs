//! What every reply gets, whichever route or check made it: its id and, if it is a refusal, a line in the log.

use axum::{
    extract::{MatchedPath, Request},
    http::{HeaderName, HeaderValue, StatusCode, header::RETRY_AFTER},
    middleware::Next,
    response::Response,
};

use super::{anthropic, refusals};
use crate::request_id::RequestId;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Marks a probe's answer, which refuses nothing, whatever its status.
#[derive(Clone)]
pub struct Probe;

pub async fn record(request: Request, next: Next) -> Response {
    let chosen = request.headers().get(REQUEST_ID).and_then(|id| RequestId::chosen(id.to_str().ok()?));
    let id = chosen.unwrap_or_else(RequestId::random);
    let id_headers = [Some(REQUEST_ID), anthropic::serves(request.uri().path()).then_some(anthropic::REQUEST_ID)];
    let route = request.extensions().get::<MatchedPath>().cloned();

    let mut response = id.clone().scope(next.run(request)).await;
    let status = response.status();
    for name in id_headers.into_iter().flatten() {
        response.headers_mut().insert(name, id.as_str().parse().expect("an id is visible ASCII"));
    }
    if let Some(seconds) = retry_after(status) {
        response.headers_mut().entry(RETRY_AFTER).or_insert(HeaderValue::from(seconds));
    }
    if status >= StatusCode::BAD_REQUEST && response.extensions().get::<Probe>().is_none() {
        refusals::log(status, response.extensions().get(), route.as_ref().map(MatchedPath::as_str), Some(&id));
    }
    response
}

/// In seconds. A permit may be free after any step, but a start takes a while.
pub fn retry_after(status: StatusCode) -> Option<u32> {
    match status {
        StatusCode::TOO_MANY_REQUESTS => Some(1),
        StatusCode::SERVICE_UNAVAILABLE => Some(5),
        _ => None,
    }
}
