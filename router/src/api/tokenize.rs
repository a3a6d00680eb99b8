//! `/tokenize` and `/chat_tokenize`.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    response::Response,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ApiError,
    body::{fields, read_json},
    lazy::Lazy,
    openai, replies,
};
use crate::{
    engine::{EncodeOptions, Prompt, ServerState, Tokenized},
    text::Span,
};

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "TokenizeRequest")]
pub struct Body {
    inputs: String,
    /// Whether the tokenizer adds its special tokens, such as BOS. Default: true.
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize)]
struct ChatOptions {
    add_special_tokens: Option<bool>,
}

/// `start` and `stop` count bytes of UTF-8, and `text` is what lies between them.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokenSpan")]
pub struct Token {
    id: u32,
    text: String,
    start: u32,
    stop: u32,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatTokens")]
pub struct ChatReply {
    tokenize_response: Lazy<Token>,
    /// The prompt, as the chat template wrote it.
    templated_text: String,
}

pub async fn text(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, ApiError> {
    let Body { inputs, add_special_tokens } = read_json(http, &server, |body| fields(&body)).await?;
    let options = EncodeOptions { field: "inputs", add_special_tokens, markdown_images: true };
    let (Tokenized { text, spans }, reservation) = server.engine()?.tokenize(Prompt::Text(inputs), options).await?;
    Ok(replies::json(reservation, || tokens(text, spans)))
}

pub async fn chat(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, ApiError> {
    let translate = |body| Ok((Prompt::Chat(Box::new(openai::conversation(&body)?)), fields(&body)?));
    let (prompt, ChatOptions { add_special_tokens }) = read_json(http, &server, translate).await?;
    let options = EncodeOptions { field: "messages", add_special_tokens, markdown_images: false };
    let (Tokenized { text, spans }, reservation) = server.engine()?.tokenize(prompt, options).await?;
    Ok(replies::json(reservation, || ChatReply {
        tokenize_response: tokens(text.clone(), spans),
        templated_text: text,
    }))
}

fn tokens(text: String, spans: Vec<Span>) -> Lazy<Token> {
    Lazy::new(spans.into_iter().map(move |Span { id, start, end }| {
        let bytes = text.as_bytes().get(start as usize..end as usize).unwrap_or_default();
        Token { id, text: String::from_utf8_lossy(bytes).into_owned(), start, stop: end }
    }))
}
