//! OpenAI's routes.

pub mod adapters;
mod chat;
mod completion;
mod error;
mod messages;
pub mod models;
mod options;
mod prompt_logprobs;
mod ranking;
mod reply;
pub mod responses;
mod tools;

use std::sync::{Arc, LazyLock};

use axum::{
    extract::{self, State},
    response::Response,
};
pub use error::{OpenAiError, Refusal};
pub use options::DIALECT;
use options::Delivery;
use schemars::JsonSchema;
use serde_json::Value;
pub use tools::{Function, ToolFields};

use super::{
    ApiError, body::read_json, conversation::TemplateFields, extensions::Extensions, sampling::SamplingFields,
    unsupported::Supported,
};
use crate::{
    chat::Conversation,
    engine::{Error, Request, ServerState},
};

pub type ChatReply = reply::Envelope<chat::Whole>;
pub type ChatChunk = reply::Envelope<chat::Chunk>;
pub type CompletionReply = reply::Envelope<completion::Content>;

static CHAT: LazyLock<Supported> = LazyLock::new(|| Supported::of::<ChatRequest>(&["best_of"]));
static COMPLETION: LazyLock<Supported> = LazyLock::new(|| Supported::of::<CompletionRequest>(&["best_of"]));

// A body is read in parts, since serde's `flatten` would hide which field is at fault.
#[derive(JsonSchema)]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct ChatRequest {
    /// The model or one of its adapters. A server with no adapters takes any name.
    model: Option<String>,
    #[serde(flatten)]
    prompt: messages::PromptFields,
    #[serde(flatten)]
    template: TemplateFields,
    #[serde(flatten)]
    tools: ToolFields,
    #[serde(flatten)]
    output: chat::OutputFields,
    #[serde(flatten)]
    options: options::Options,
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    extensions: Extensions,
}

#[derive(JsonSchema)]
#[allow(dead_code, reason = "it is described, and never built")]
pub struct CompletionRequest {
    /// The model or one of its adapters. A server with no adapters takes any name.
    model: Option<String>,
    #[serde(flatten)]
    prompt: completion::Body,
    #[serde(flatten)]
    options: options::Options,
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    extensions: Extensions,
}

/// A request of either route, with what will write its reply.
pub struct Translated(Request, Delivery, Writers);

enum Writers {
    Completion(Vec<completion::TextWriter>),
    Chat(chat::MessageWriter),
}

pub async fn completions(State(server): State<Arc<ServerState>>, http: extract::Request) -> Result<Response, Refusal> {
    read_json(http, &server, Translated::completion).await?.answer(&server).await
}

pub async fn chat_completions(
    State(server): State<Arc<ServerState>>,
    http: extract::Request,
) -> Result<Response, Refusal> {
    read_json(http, &server, Translated::chat).await?.answer(&server).await
}

impl Translated {
    pub fn completion(body: Value) -> Result<Self, ApiError> {
        COMPLETION.refuse_others(&body)?;
        let (request, delivery, writers) = completion::translate(&body)?;
        Ok(Self(request, delivery, Writers::Completion(writers)))
    }

    pub fn chat(body: Value) -> Result<Self, ApiError> {
        let (request, delivery, writer) = chat::translate(&body, conversation(&body)?)?;
        Ok(Self(request, delivery, Writers::Chat(writer)))
    }

    pub async fn answer(self, server: &ServerState) -> Result<Response, Refusal> {
        let (Self(request, delivery, writers), engine) = (self, server.engine()?);
        match writers {
            Writers::Completion(writers) => reply::respond(&engine, request, delivery, writers).await,
            Writers::Chat(writer) => reply::respond(&engine, request, delivery, vec![writer]).await,
        }
    }
}

/// For a caller that takes one answer, and writes its own reply.
pub fn chat_request(body: &Value) -> Result<Request, ApiError> {
    let (request, ..) = chat::translate(body, conversation(body)?)?;
    Error::refuse_any([("n", request.num_samples > Some(1))])?;
    Ok(request)
}

/// The part of a chat request that decides the prompt.
pub fn conversation(body: &Value) -> Result<Conversation, ApiError> {
    CHAT.refuse_others(body)?;
    messages::conversation(body)
}
