//! `/tokenize` and `/chat_tokenize`.

use std::{borrow::Cow, sync::Arc};

use axum::{
    Extension,
    extract::{Request, State},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ApiError,
    body::{Intake, fields, read_json},
    openai,
};
use crate::engine::{Gate, Prompt, Tokenized};

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "TokenizeRequest")]
pub struct Body {
    /// The tokenizer adds its special tokens.
    inputs: String,
}

/// `start` and `stop` count bytes of UTF-8, and `text` is what lies between them.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokenSpan")]
pub struct Token<'a> {
    id: u32,
    text: Cow<'a, str>,
    start: usize,
    stop: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatTokens")]
pub struct ChatReply<'a> {
    tokenize_response: Vec<Token<'a>>,
    /// The prompt, as the chat template wrote it.
    templated_text: &'a str,
}

pub async fn text(
    State(gate): State<Arc<Gate>>,
    Extension(intake): Extension<Intake>,
    http: Request,
) -> Result<Response, ApiError> {
    let Body { inputs } = fields(&read_json(http, &gate).await?)?;
    respond(&intake, gate.engine()?.tokenize(Prompt::Text(inputs), "inputs", |read| json(tokens(read))).await?)
}

pub async fn chat(
    State(gate): State<Arc<Gate>>,
    Extension(intake): Extension<Intake>,
    http: Request,
) -> Result<Response, ApiError> {
    let prompt = Prompt::Chat(openai::conversation(&read_json(http, &gate).await?)?);
    let write = |read: &Tokenized| json(ChatReply { tokenize_response: tokens(read), templated_text: &read.text });
    respond(&intake, gate.engine()?.tokenize(prompt, "messages", write).await?)
}

fn json(reply: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&reply).expect("replies have only string keys")
}

/// A reply can be fifty times the size of its request, and its client may never read it.
fn respond(intake: &Intake, reply: Vec<u8>) -> Result<Response, ApiError> {
    Ok(([(CONTENT_TYPE, "application/json")], intake.hold(reply)?).into_response())
}

fn tokens(Tokenized { text, spans }: &Tokenized) -> Vec<Token<'_>> {
    let tokens = spans.iter().map(|span| Token {
        id: span.id,
        text: String::from_utf8_lossy(text.as_bytes().get(span.bytes.clone()).unwrap_or_default()),
        start: span.bytes.start,
        stop: span.bytes.end,
    });
    tokens.collect()
}
