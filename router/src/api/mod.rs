//! The HTTP routes. Each API is a translation onto the engine's request, and from its stream of tokens.

mod body;
mod error;
mod events;
mod openai;
mod status;
mod tgi;

use std::sync::Arc;

use axum::{
    Router,
    http::{Method, StatusCode, Uri},
    routing::{get, post},
};
use error::ApiError;

use crate::engine::Gate;

pub fn routes(gate: Arc<Gate>) -> Router {
    Router::new()
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/v1/completions", post(openai::completions))
        .route("/health", get(status::health))
        .route("/info", get(status::info))
        .fallback(async |uri: Uri| {
            ApiError::http(StatusCode::NOT_FOUND, "not_found", format!("There is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::http(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        .with_state(gate)
}
