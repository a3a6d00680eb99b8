//! `/health`, `/live`, `/metrics` and `/info`.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::Serialize;
use text_gen_control::VERSION;

use super::{ApiError, outcome::Probe, tgi};
use crate::{engine::ServerState, speculation::DraftSource};

#[derive(Serialize, JsonSchema)]
pub struct Unhealthy {
    #[schemars(extend("const" = "unhealthy"))]
    error: &'static str,
    #[schemars(extend("const" = "healthcheck"))]
    error_type: &'static str,
    /// What the server is doing.
    stage: String,
}

/// The fields of TGI 1.x and 3.x together.
#[derive(Serialize, JsonSchema)]
pub struct Info {
    model_id: String,
    /// The commit, for a model from the Hub.
    model_sha: Option<String>,
    model_pipeline_tag: &'static str,
    model_dtype: String,
    model_device_type: Option<String>,
    /// Whether the model has a chat template that compiles. TGI has no such field.
    supports_chat: bool,
    /// Images in one request; 0 if the model takes none. TGI has no such field, nor the next two.
    max_images: u32,
    /// The size of an image's file.
    max_image_bytes: u32,
    /// The LoRA adapters that requests can name.
    adapters: Vec<String>,
    /// The tokens that end a generation. TGI has no such field.
    eos_token_ids: Vec<u32>,
    /// Queued and running sequences together.
    max_concurrent_requests: u32,
    /// The cap on TGI's routes.
    max_best_of: u32,
    /// The cap on TGI's routes.
    max_stop_sequences: u32,
    max_input_tokens: u32,
    /// The older name of `max_input_tokens`.
    max_input_length: u32,
    /// Prompt and output together.
    max_total_tokens: u32,
    /// Prompt tokens in one step.
    max_batch_prefill_tokens: u32,
    /// The size of the KV cache.
    max_batch_total_tokens: u32,
    max_batch_size: Option<u32>,
    /// Always 0: prompts join the running batch at once.
    max_waiting_tokens: u32,
    /// Always 0.
    waiting_served_ratio: f32,
    /// The most draft tokens that a step verifies for a request. 0 if speculation is off, or the model cannot use it.
    speculate: u32,
    /// `draft_model` or `mtp`, if that proposes drafts beside the n-gram lookup.
    draft_source: Option<&'static str>,
    validation_workers: u32,
    /// Prompts in one request.
    max_client_batch_size: u32,
    router: &'static str,
    version: &'static str,
    /// Always null.
    sha: Option<String>,
    /// Always null.
    docker_label: Option<String>,
}

/// Takes no place in the queue and sends nothing to the shards, so it is quick under any load.
pub async fn health(State(server): State<Arc<ServerState>>) -> Response {
    probe(server.readiness_failure())
}

/// Fails only when a restart from outside may be the cure. In most such cases the launcher exits by itself.
pub async fn live(State(server): State<Arc<ServerState>>) -> Response {
    probe(server.liveness_failure())
}

fn probe(readiness_failure: Option<String>) -> Response {
    match readiness_failure {
        Some(stage) => {
            let body = Unhealthy { error: "unhealthy", error_type: "healthcheck", stage };
            (StatusCode::SERVICE_UNAVAILABLE, Extension(Probe), Json(body)).into_response()
        }
        None => StatusCode::OK.into_response(),
    }
}

pub async fn metrics() -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], crate::metrics::render())
}

pub async fn info(State(server): State<Arc<ServerState>>) -> Result<Json<Info>, ApiError> {
    let engine = server.engine()?;
    let (limits, shard) = (&engine.info.limits, &engine.info.shard);
    Ok(Json(Info {
        model_id: engine.model.id.clone(),
        model_sha: engine.model.sha.clone(),
        model_pipeline_tag: if shard.is_encoder_decoder { "text2text-generation" } else { "text-generation" },
        model_dtype: shard.dtype.clone(),
        model_device_type: shard.device.split(':').next().map(String::from),
        supports_chat: engine.supports_chat(),
        max_images: limits.images.as_ref().map_or(0, |_| limits.flags.images.max_images),
        max_image_bytes: limits.flags.images.max_image_bytes,
        adapters: engine.adapters.named().iter().map(|adapter| adapter.files.name.clone()).collect(),
        eos_token_ids: shard.eos_token_ids.clone(),
        max_concurrent_requests: limits.flags.max_concurrent_requests,
        max_best_of: tgi::DIALECT.max_num_samples(limits),
        max_stop_sequences: tgi::DIALECT.max_stops(limits),
        max_input_tokens: limits.max_input_tokens,
        max_input_length: limits.max_input_tokens,
        max_total_tokens: limits.max_total_tokens,
        max_batch_prefill_tokens: limits.prefill_tokens,
        max_batch_total_tokens: limits.cache_tokens,
        max_batch_size: limits.flags.max_batch_size,
        max_waiting_tokens: 0,
        waiting_served_ratio: 0.0,
        speculate: limits.max_drafts,
        draft_source: limits.draft_source.map(|source| match source {
            DraftSource::DraftModel => "draft_model",
            DraftSource::MtpHead => "mtp",
        }),
        validation_workers: limits.flags.validation_workers,
        max_client_batch_size: limits.flags.max_client_batch_size,
        router: env!("CARGO_PKG_NAME"),
        version: VERSION,
        sha: None,
        docker_label: None,
    }))
}
