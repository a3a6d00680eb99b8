//! `/health`, `/live`, `/metrics` and `/info`.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use text_gen_control::VERSION;

use super::{ApiError, tgi};
use crate::engine::Gate;

/// Takes no place in the queue and sends nothing to the shards, so it is quick under any load.
pub async fn health(State(gate): State<Arc<Gate>>) -> Response {
    match gate.ailment() {
        Some(stage) => {
            let body = json!({"error": "unhealthy", "error_type": "healthcheck", "stage": stage});
            (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
        }
        None => StatusCode::OK.into_response(),
    }
}

/// The launcher exits when a restart from outside is the only cure, so any answer means that none is needed.
pub async fn live() {}

pub async fn metrics() -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], crate::metrics::render())
}

pub async fn info(State(gate): State<Arc<Gate>>) -> Result<Json<Value>, ApiError> {
    let engine = gate.engine()?;
    let (limits, facts) = (&engine.profile.limits, &engine.profile.facts);
    Ok(Json(json!({
        "model_id": engine.model.id,
        "model_sha": engine.model.sha,
        "model_pipeline_tag": if facts.is_encoder_decoder { "text2text-generation" } else { "text-generation" },
        "model_dtype": facts.dtype,
        "model_device_type": facts.device.split(':').next(),
        "max_concurrent_requests": limits.flags.max_concurrent_requests,
        "max_best_of": tgi::DIALECT.max_copies(limits),
        "max_stop_sequences": tgi::DIALECT.max_stops(limits),
        "max_input_tokens": limits.max_input_tokens,
        "max_input_length": limits.max_input_tokens,
        "max_total_tokens": limits.max_total_tokens,
        "max_batch_prefill_tokens": limits.prefill_tokens,
        "max_batch_total_tokens": limits.cache_tokens,
        "max_batch_size": limits.flags.max_batch_size,
        // TGI 1.x clients require these two. Prompts join the running batch at once, which is what 0 says.
        "max_waiting_tokens": 0,
        "waiting_served_ratio": 0.0,
        "validation_workers": limits.flags.validation_workers,
        "max_client_batch_size": limits.flags.max_client_batch_size,
        "router": env!("CARGO_PKG_NAME"),
        "version": VERSION,
        "sha": null,
        "docker_label": null,
    })))
}
