//! The routes that SageMaker and Vertex AI call.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures_util::future::try_join_all;
use schemars::JsonSchema;
use serde::Serialize;

use super::{ApiError, body::read_json, openai, tgi};
use crate::engine::{Error, Gate};

#[derive(Serialize, JsonSchema)]
pub struct Predictions {
    /// The text for each instance, in order.
    predictions: Vec<String>,
}

pub async fn invocations(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    let body = read_json(http, &gate).await?;
    match ["inputs", "messages", "prompt"].into_iter().find(|field| !body[field].is_null()) {
        Some("inputs") => tgi::answer_as_root(&gate, body).await,
        Some("messages") => Ok(openai::answer_chat(&gate, body).await.into_response()),
        Some(_) => Ok(openai::answer_completion(&gate, body).await.into_response()),
        None => Err(Error::invalid("inputs", "is missing. Send it, `messages` or `prompt`").into()),
    }
}

pub async fn vertex(State(gate): State<Arc<Gate>>, http: Request) -> Result<Json<Predictions>, ApiError> {
    let body = read_json(http, &gate).await?;
    let engine = gate.engine()?;
    let flags = &engine.profile.limits.flags;
    let most = flags.max_client_batch_size.min(flags.max_concurrent_requests) as usize;
    let instances = body["instances"].as_array().filter(|instances| (1..=most).contains(&instances.len()));
    let instances = instances.ok_or_else(|| Error::invalid("instances", format!("must list 1 to {most} requests")))?;
    let predictions = instances.iter().map(|instance| async {
        if instance["inputs"].is_null() && !instance["messages"].is_null() {
            openai::chat_text(&engine, instance).await
        } else {
            tgi::text(&engine, instance).await
        }
    });
    Ok(Json(Predictions { predictions: try_join_all(predictions).await? }))
}
