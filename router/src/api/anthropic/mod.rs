//! Anthropic's Messages API.

mod error;
mod messages;
mod reply;
mod request;
mod shapes;
mod tools;

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::HeaderName,
    response::Response,
};
pub use error::{AnthropicError, Refusal};
pub use request::{Body, CountBody};
use schemars::JsonSchema;
use serde::Serialize;
pub use shapes::{Message, StreamEvent};

use super::{body::read_json, driver};
use crate::engine::{EncodeOptions, Prompt, ServerState};

/// Where its clients look for a request's id.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokenCount")]
pub struct Count {
    input_tokens: usize,
}

/// Whether a path is one of this API's, so that its errors take this API's shape.
pub fn serves(path: &str) -> bool {
    path.strip_prefix("/v1/messages").is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub async fn create(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, Refusal> {
    let (request, options, hosted_tools) = read_json(http, &server, |body| request::translate(&body)).await?;
    let engine = server.engine()?;
    let generations = engine.generate(request).await?;
    hosted_tools.log();
    let (is_stream, writer) = (options.is_stream, reply::Writer::new(&generations[0], options));
    Ok(driver::respond(generations, is_stream, writer).await?)
}

pub async fn count_tokens(State(server): State<Arc<ServerState>>, http: Request) -> Result<Json<Count>, Refusal> {
    let translate = |body| Ok((request::conversation(&body)?.0, body["add_special_tokens"].as_bool()));
    let (conversation, add_special_tokens) = read_json(http, &server, translate).await?;
    let options = EncodeOptions { field: "messages", add_special_tokens, markdown_images: false };
    let (tokenized, _) = server.engine()?.tokenize(Prompt::Chat(Box::new(conversation)), options).await?;
    Ok(Json(Count { input_tokens: tokenized.spans.len() }))
}
