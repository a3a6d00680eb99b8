//! OpenAI's routes.

mod chat;
mod completion;
mod messages;
mod options;
mod reply;
mod tools;

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    response::Response,
};
pub use messages::conversation;
use reply::Refusal;
use serde_json::{Value, json};

use super::{ApiError, body::read_json};
use crate::engine::{Engine, Error, Gate};

pub async fn completions(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, Refusal> {
    answer_completion(&gate, read_json(http, &gate).await?).await
}

pub async fn chat_completions(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, Refusal> {
    answer_chat(&gate, read_json(http, &gate).await?).await
}

pub async fn models(State(gate): State<Arc<Gate>>) -> Result<Json<Value>, Refusal> {
    let id = &gate.engine()?.model.id;
    Ok(Json(json!({"object": "list", "data": [{"id": id, "object": "model", "created": 0, "owned_by": id}]})))
}

pub async fn answer_completion(gate: &Gate, body: Value) -> Result<Response, Refusal> {
    let (request, delivery, writers) = completion::translate(&body)?;
    drop(body);
    reply::respond(&*gate.engine()?, request, delivery, writers).await
}

pub async fn answer_chat(gate: &Gate, body: Value) -> Result<Response, Refusal> {
    let (request, delivery, writer) = chat::translate(&body)?;
    drop(body);
    reply::respond(&*gate.engine()?, request, delivery, vec![writer]).await
}

/// Only the text of the answer to a chat request.
pub async fn chat_text(engine: &Engine, body: &Value) -> Result<String, ApiError> {
    let (request, ..) = chat::translate(body)?;
    Error::refuse_any([("n", request.copies > Some(1))])?;
    let (_, outputs) = reply::collect(engine.generate(request).await?.remove(0)).await?;
    Ok(outputs.iter().map(|output| output.text.as_str()).collect())
}
