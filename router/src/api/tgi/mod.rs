//! TGI's native routes.

mod reply;
mod request;

use std::{mem, sync::Arc};

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use reply::{Details, Reply, StreamDetails, StreamEvent, finish_reason};
pub use request::DIALECT;
use request::{Body, Wishes};

use super::{ApiError, body::read_json, events};
use crate::engine::{Engine, Error, Gate, Generation};

pub async fn generate(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    let body: Body = read_json(http, &gate).await?;
    let engine = gate.engine()?;
    let (request, wishes) = body.translate()?;
    let mut generation = engine.generate(request).await?;
    let headers = compute_headers(&engine, &wishes);

    let mut reply = Reply { generated_text: wishes.preamble, details: None };
    let (mut tokens, mut top_tokens) = (Vec::new(), Vec::new());
    while let Some(output) = generation.next().await.transpose()? {
        reply.generated_text += &output.text;
        if !wishes.details {
            continue;
        }
        tokens.push((output.token, output.logprob).into());
        if wishes.top_tokens {
            top_tokens.push(output.top.into_iter().map(Into::into).collect());
        }
        reply.details = output.finish.map(|reason| Details {
            finish_reason: finish_reason(reason),
            generated_tokens: generation.generated_tokens(),
            seed: generation.seed(),
            prefill: if wishes.prefill { generation.scored_prompt().map(Into::into).collect() } else { Vec::new() },
            tokens: mem::take(&mut tokens),
            top_tokens: mem::take(&mut top_tokens),
        });
    }
    Ok((headers, usage_headers(&generation), Json(reply)).into_response())
}

pub async fn generate_stream(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    let body: Body = read_json(http, &gate).await?;
    let engine = gate.engine()?;
    let (request, wishes) = body.translate()?;
    if wishes.prefill {
        return Err(Error::invalid("decoder_input_details", "cannot be streamed. Use /generate").into());
    }
    let generation = engine.generate(request).await?;
    let headers = compute_headers(&engine, &wishes);

    let mut text = wishes.preamble;
    let stream = events::respond(generation, move |generation, output| {
        let output = match output {
            Ok(output) => output,
            Err(error) => return [events::json(&ApiError::from(error).body())],
        };
        text += &output.text;
        [events::json(&StreamEvent {
            index: generation.generated_tokens(),
            token: (output.token, output.logprob).into(),
            top_tokens: output.top.into_iter().map(Into::into).collect(),
            generated_text: output.finish.map(|_| mem::take(&mut text)),
            details: output.finish.filter(|_| wishes.details).map(|reason| StreamDetails {
                finish_reason: finish_reason(reason),
                generated_tokens: generation.generated_tokens(),
                seed: generation.seed(),
                input_length: generation.prompt_length(),
            }),
        })]
    });
    Ok((headers, stream).into_response())
}

fn compute_headers(engine: &Engine, wishes: &Wishes) -> [(&'static str, String); 2] {
    let device = engine.group.facts.device.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    [
        ("x-compute-type", format!("{}-{device}", engine.group.ranks)),
        ("x-compute-characters", wishes.input_characters.to_string()),
    ]
}

fn usage_headers(generation: &Generation) -> [(&'static str, String); 8] {
    let timings = generation.timings();
    [
        ("x-compute-time", timings.total.as_secs_f64().to_string()),
        ("x-prompt-tokens", generation.prompt_length().to_string()),
        ("x-generated-tokens", generation.generated_tokens().to_string()),
        ("x-total-time", timings.total.as_millis().to_string()),
        ("x-validation-time", timings.validation.as_millis().to_string()),
        ("x-queue-time", timings.queue.as_millis().to_string()),
        ("x-inference-time", timings.inference.as_millis().to_string()),
        ("x-time-per-token", timings.per_token.as_millis().to_string()),
    ]
}
