//! OpenAI's routes.

mod request;

use std::{sync::Arc, time::SystemTime};

use axum::{
    Json,
    extract::{Request, State},
    http::StatusCode,
    response::{IntoResponse, Response, sse::Event},
};
use request::{Body, Delivery};
use serde::Serialize;
use serde_json::{Value, json};

use super::{ApiError, body::read_json, events};
use crate::engine::{FinishReason, Gate, Generation};

const FINGERPRINT: &str = concat!(env!("CARGO_PKG_VERSION"), "-native");

pub async fn completions(State(gate): State<Arc<Gate>>, http: Request) -> Response {
    complete(&gate, http).await.unwrap_or_else(|error| {
        let (status, body) = translate_error(error);
        (status, Json(body)).into_response()
    })
}

async fn complete(gate: &Gate, http: Request) -> Result<Response, ApiError> {
    let body: Body = read_json(http, gate).await?;
    let engine = gate.engine()?;
    let (request, delivery) = body.translate()?;
    let mut generation = engine.generate(request).await?;
    let head = Head::new(engine.model.id.clone());
    if let Delivery::Stream { include_usage } = delivery {
        return Ok(stream(generation, head, include_usage));
    }
    let (mut text, mut finish) = (String::new(), None);
    while let Some(output) = generation.next().await.transpose()? {
        text += &output.text;
        finish = output.finish;
    }
    let usage = Some(Usage::of(&generation));
    Ok(Json(Completion { head: &head, choices: &[Choice::new(&text, finish)], usage }).into_response())
}

/// One chunk a token, even one that adds no text, so that clients can time each.
fn stream(generation: Generation, head: Head, include_usage: bool) -> Response {
    events::respond(generation, move |generation, output| {
        let done = || Event::default().data("[DONE]");
        let output = match output {
            Ok(output) => output,
            Err(error) => return vec![events::json(&translate_error(error.into()).1), done()],
        };
        let choices = &[Choice::new(&output.text, output.finish)];
        let mut chunks = vec![events::json(&Completion { head: &head, choices, usage: None })];
        if output.finish.is_some() {
            if include_usage {
                chunks.push(events::json(&Completion {
                    head: &head,
                    choices: &[],
                    usage: Some(Usage::of(generation)),
                }));
            }
            chunks.push(done());
        }
        chunks
    })
}

fn translate_error(error: ApiError) -> (StatusCode, Value) {
    let (status, kind) = match error.status {
        StatusCode::UNPROCESSABLE_ENTITY => (StatusCode::BAD_REQUEST, "invalid_request_error"),
        StatusCode::TOO_MANY_REQUESTS => (error.status, "rate_limit_error"),
        StatusCode::FAILED_DEPENDENCY | StatusCode::SERVICE_UNAVAILABLE => (error.status, "server_error"),
        status => (status, "invalid_request_error"),
    };
    let details = json!({"message": error.message, "type": kind, "param": error.field, "code": error.kind});
    (status, json!({"error": details, "error_type": error.kind}))
}

/// What all the chunks of a reply have in common.
#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    system_fingerprint: &'static str,
}

#[derive(Serialize)]
struct Completion<'a> {
    #[serde(flatten)]
    head: &'a Head,
    choices: &'a [Choice<'a>],
    usage: Option<Usage>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: u32,
    text: &'a str,
    logprobs: (),
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

impl Head {
    fn new(model: String) -> Self {
        Self {
            id: format!("cmpl-{:032x}", rand::random::<u128>()),
            object: "text_completion",
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs()),
            model,
            system_fingerprint: FINGERPRINT,
        }
    }
}

impl<'a> Choice<'a> {
    fn new(text: &'a str, finish: Option<FinishReason>) -> Self {
        let finish_reason = finish.map(|reason| match reason {
            FinishReason::Length => "length",
            FinishReason::EndOfSequence | FinishReason::StopSequence => "stop",
        });
        Self { index: 0, text, logprobs: (), finish_reason }
    }
}

impl Usage {
    fn of(generation: &Generation) -> Self {
        let (prompt_tokens, completion_tokens) = (generation.prompt_length(), generation.generated_tokens() as usize);
        Self { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }
}
