//! TGI's native routes.

mod reply;
mod request;

use std::{
    env, mem,
    sync::{Arc, LazyLock},
};

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures_util::future::try_join_all;
use reply::{Details, Sequence, StreamDetails, finish_reason};
pub use reply::{Reply, StreamEvent};
use request::Wishes;
pub use request::{Body, DIALECT};
use serde::Serialize;
use serde_json::Value;

use super::{
    ApiError,
    body::{fields, read_json},
    events,
};
use crate::engine::{Engine, Error, Gate, Generation};

/// Hosts name their hardware with this. What a header cannot hold is left out.
static COMPUTE_TYPE: LazyLock<Option<String>> = LazyLock::new(|| {
    let name = env::var("COMPUTE_TYPE").ok()?.replace(|letter| !matches!(letter, ' '..='~'), "");
    Some(name.trim().to_owned()).filter(|name| !name.is_empty())
});

pub async fn generate(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    let body = fields(&read_json(http, &gate).await?)?;
    whole(&*gate.engine()?, body, false, |reply| reply).await
}

pub async fn generate_stream(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    let body = fields(&read_json(http, &gate).await?)?;
    stream(&*gate.engine()?, body, false).await
}

pub async fn root(State(gate): State<Arc<Gate>>, http: Request) -> Result<Response, ApiError> {
    answer_as_root(&gate, read_json(http, &gate).await?).await
}

/// As a pipeline of transformers answers: with a list, and with the prompt before a text that continues it.
pub async fn answer_as_root(gate: &Gate, json: Value) -> Result<Response, ApiError> {
    let (body, engine): (Body, _) = (fields(&json)?, gate.engine()?);
    // Parsed, a body can take many times its length.
    drop(json);
    let full_text = !engine.profile.facts.is_encoder_decoder;
    if body.stream == Some(true) {
        return stream(&engine, body, full_text).await;
    }
    whole(&engine, body, full_text, |reply| [reply]).await
}

/// Only the text that `/generate` would give.
pub async fn text(engine: &Engine, body: &Value) -> Result<String, ApiError> {
    let (request, wishes) = fields::<Body>(body)?.translate(false)?;
    Ok(best(engine.generate(request).await?, &wishes).await?.0.generated_text)
}

async fn whole<T: Serialize>(
    engine: &Engine,
    body: Body,
    full_text: bool,
    wrap: fn(Reply) -> T,
) -> Result<Response, ApiError> {
    let (request, wishes) = body.translate(full_text)?;
    let (reply, generation) = best(engine.generate(request).await?, &wishes).await?;
    Ok((compute_headers(engine, &wishes), usage_headers(&generation), Json(wrap(reply))).into_response())
}

/// The reply of the sequence with the highest mean logprob.
async fn best(generations: Vec<Generation>, wishes: &Wishes) -> Result<(Reply, Generation), Error> {
    let mut ranked = try_join_all(generations.into_iter().map(|generation| collect(generation, wishes))).await?;
    ranked.sort_by(|(a, _), (b, _)| b.details.mean_logprob().total_cmp(&a.details.mean_logprob()));
    let (Sequence { generated_text, mut details }, generation) = ranked.remove(0);
    details.best_of_sequences = ranked.into_iter().map(|(sequence, _)| sequence).collect();
    Ok((Reply { generated_text, details: wishes.details.then_some(details) }, generation))
}

async fn collect(mut generation: Generation, wishes: &Wishes) -> Result<(Sequence, Generation), Error> {
    let mut generated_text = wishes.preamble.clone();
    let (mut tokens, mut top_tokens, mut finish) = (Vec::new(), Vec::new(), None);
    while let Some(output) = generation.next().await.transpose()? {
        generated_text += &output.text;
        tokens.push((output.token, output.logprob).into());
        if wishes.top_tokens {
            top_tokens.push(output.top.into_iter().map(Into::into).collect());
        }
        finish = output.finish;
    }
    let details = Details {
        finish_reason: finish_reason(finish.expect("a sequence ends with a reason or an error")),
        generated_tokens: generation.generated_tokens(),
        seed: generation.seed(),
        prefill: if wishes.prefill { generation.prompt_tokens().map(Into::into).collect() } else { Vec::new() },
        tokens,
        top_tokens,
        best_of_sequences: Vec::new(),
    };
    Ok((Sequence { generated_text, details }, generation))
}

async fn stream(engine: &Engine, body: Body, full_text: bool) -> Result<Response, ApiError> {
    let (request, wishes) = body.translate(full_text)?;
    let needs_whole = [("decoder_input_details", wishes.prefill), ("best_of", request.copies > Some(1))];
    if let Some((field, _)) = needs_whole.into_iter().find(|(_, is_used)| *is_used) {
        return Err(Error::invalid(field, "cannot be streamed. Use /generate").into());
    }
    let generation = engine.generate(request).await?.remove(0);
    let headers = compute_headers(engine, &wishes);

    let mut text = wishes.preamble;
    let stream = events::translated(generation, move |generation, output| {
        let output = match output {
            Ok(output) => output,
            Err(error) => return events::json(&ApiError::from(error).body()),
        };
        text += &output.text;
        events::json(&StreamEvent {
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
        })
    });
    Ok((headers, events::respond(stream)).into_response())
}

fn compute_headers(engine: &Engine, wishes: &Wishes) -> [(&'static str, String); 2] {
    let device = engine.profile.facts.device.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    [
        ("x-compute-type", COMPUTE_TYPE.clone().unwrap_or_else(|| format!("{}-{device}", engine.profile.ranks))),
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
