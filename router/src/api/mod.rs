//! The HTTP routes. Each API is a translation onto the engine's request, and from its stream of tokens.

mod body;
mod error;
mod events;
mod hosted;
mod openai;
mod status;
mod tgi;
mod tokenize;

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
        .route("/", post(tgi::root).get(status::health))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/invocations", post(hosted::invocations))
        .route("/vertex", post(hosted::vertex))
        .route("/tokenize", post(tokenize::text))
        .route("/chat_tokenize", post(tokenize::chat))
        .route("/v1/chat/completions", post(openai::chat_completions))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/models", get(openai::models))
        .route("/health", get(status::health))
        .route("/ping", get(status::health))
        .route("/metrics", get(status::metrics))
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
