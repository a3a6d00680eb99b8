//! The answers to connections that are too many, or too slow.

use std::time::Duration;

use axum::{
    Router,
    extract::Request,
    middleware::{Next, from_fn},
    response::IntoResponse,
};

use super::{ApiError, body::discard, openai::Refusal};
use crate::engine::Error;

/// For connections past the limit: probes and scrapers are answered, and work is refused.
pub fn crowded(routes: Router, limit: u64) -> Router {
    routes.layer(from_fn(move |request: Request, next: Next| async move {
        if request.method().is_safe() {
            return next.run(request).await;
        }
        let is_openai = request.uri().path().starts_with("/v1/");
        discard(request.into_body().into_data_stream()).await;
        let error = ApiError::from(Error::Overloaded(format!("the server holds {limit} connections already")));
        if is_openai { Refusal::from(error).into_response() } else { error.into_response() }
    }))
}

/// A whole HTTP reply, since there is no request to answer.
pub fn late_head(timeout: Duration) -> String {
    let body = serde_json::json!(ApiError::late("headers", timeout).body()).to_string();
    let fields = format!("connection: close\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
    format!("HTTP/1.1 408 Request Timeout\r\n{fields}\r\n\r\n{body}")
}
