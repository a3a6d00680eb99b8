//! OpenAI's routes.

mod chat;
mod completion;
mod error;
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
pub use error::{OpenAiError, Refusal};
pub use messages::conversation;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{ApiError, body::read_json};
use crate::engine::{Engine, Error, Gate};

pub type ChatReply<'a> = reply::Envelope<'a, chat::Whole>;
pub type ChatChunk<'a> = reply::Envelope<'a, chat::Chunk>;
pub type CompletionReply<'a> = reply::Envelope<'a, completion::Content>;

// A body is read in parts, since serde's `flatten` would hide which field is at fault.
#[derive(JsonSchema)]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct ChatRequest {
    /// Any name.
    model: Option<String>,
    #[serde(flatten)]
    prompt: messages::PromptFields,
    #[serde(flatten)]
    tools: tools::ToolFields,
    #[serde(flatten)]
    output: chat::OutputFields,
    #[serde(flatten)]
    options: options::Options,
}

#[derive(JsonSchema)]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct CompletionRequest {
    /// Any name.
    model: Option<String>,
    #[serde(flatten)]
    prompt: completion::Body,
    #[serde(flatten)]
    options: options::Options,
}

#[derive(Serialize, JsonSchema)]
pub struct Models {
    #[schemars(extend("const" = "list"))]
    object: &'static str,
    data: [Model; 1],
}

#[derive(Serialize, JsonSchema)]
struct Model {
    id: String,
    #[schemars(extend("const" = "model"))]
    object: &'static str,
    created: u64,
    owned_by: String,
}

pub async fn completions(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, Refusal> {
    answer_completion(&gate, read_json(http, &gate).await?).await
}

pub async fn chat_completions(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, Refusal> {
    answer_chat(&gate, read_json(http, &gate).await?).await
}

pub async fn models(State(gate): State<Arc<Gate>>) -> Result<Json<Models>, Refusal> {
    let id = &gate.engine()?.model.id;
    let model = Model { id: id.clone(), object: "model", created: 0, owned_by: id.clone() };
    Ok(Json(Models { object: "list", data: [model] }))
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
