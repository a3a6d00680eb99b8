//! TGI's native routes.

mod reply;
mod request;

use std::{
    env, mem,
    sync::{Arc, LazyLock},
};

use axum::{
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures_util::future::try_join_all;
pub use reply::{Reply, StreamEvent};
use reply::{Sequence, StreamDetails, finish_reason};
pub use request::{Body, DIALECT, ReplyOptions, translate};
use serde::Serialize;

use super::{ApiError, body::read_json, events, replies};
use crate::engine::{self, Engine, Error, Generation, Output, ServerState};

/// Hosts name their hardware with this. What a header cannot hold is left out.
static COMPUTE_TYPE: LazyLock<Option<String>> = LazyLock::new(|| {
    let name = env::var("COMPUTE_TYPE").ok()?.replace(|letter| !matches!(letter, ' '..='~'), "");
    Some(name.trim().to_owned()).filter(|name| !name.is_empty())
});

pub async fn generate(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, ApiError> {
    let (request, reply_options) = read_json(http, &server, |body| translate(body, false)).await?;
    whole(&*server.engine()?, request, reply_options, |reply| reply).await
}

pub async fn generate_stream(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, ApiError> {
    let (request, reply_options) = read_json(http, &server, |body| translate(body, false)).await?;
    stream(&*server.engine()?, request, reply_options).await
}

pub async fn root(State(server): State<Arc<ServerState>>, http: Request) -> Result<Response, ApiError> {
    let full_text = root_full_text(&server);
    let (request, reply_options) = read_json(http, &server, move |body| translate(body, full_text)).await?;
    answer_as_root(&*server.engine()?, request, reply_options).await
}

/// A pipeline of transformers puts the prompt before a text that continues it.
pub fn root_full_text(server: &ServerState) -> bool {
    server.engine().is_ok_and(|engine| !engine.info.shard.is_encoder_decoder)
}

/// As a pipeline of transformers answers: with a list.
pub async fn answer_as_root(
    engine: &Engine,
    request: engine::Request,
    reply_options: ReplyOptions,
) -> Result<Response, ApiError> {
    if reply_options.stream {
        return stream(engine, request, reply_options).await;
    }
    whole(engine, request, reply_options, |reply| [reply]).await
}

/// Whole sequences, from the highest mean logprob down.
pub async fn ranked(generations: Vec<Generation>, lists_tokens: bool) -> Result<Vec<(Output, Generation)>, Error> {
    let mut sequences =
        try_join_all(generations.into_iter().map(|generation| generation.collect(lists_tokens))).await?;
    sequences.sort_by(|(_, a), (_, b)| b.mean_logprob().total_cmp(&a.mean_logprob()));
    Ok(sequences)
}

async fn whole<T: Serialize + 'static>(
    engine: &Engine,
    request: engine::Request,
    reply_options: ReplyOptions,
    wrap: fn(Reply) -> T,
) -> Result<Response, ApiError> {
    let mut others = ranked(engine.generate(request).await?, reply_options.details).await?;
    let best = others.remove(0);
    let headers = (compute_headers(engine, &reply_options), usage_headers(&best.1));
    let body = replies::json(best.1.reservation(), move || {
        let Sequence { generated_text, mut details } = Sequence::new(best, &reply_options);
        details.best_of_sequences = others.into_iter().map(|other| Sequence::new(other, &reply_options)).collect();
        wrap(Reply { generated_text, details: reply_options.details.then_some(details) })
    });
    Ok((headers.0, headers.1, body).into_response())
}

async fn stream(engine: &Engine, request: engine::Request, reply_options: ReplyOptions) -> Result<Response, ApiError> {
    let needs_whole = [("decoder_input_details", reply_options.prefill), ("best_of", request.num_samples > Some(1))];
    if let Some((field, _)) = needs_whole.into_iter().find(|(_, is_used)| *is_used) {
        return Err(Error::invalid(field, "cannot be streamed. Use /generate").into());
    }
    let generation = engine.generate(request).await?.remove(0);
    let headers = compute_headers(engine, &reply_options);

    let mut text = reply_options.preamble;
    let stream = events::translated(generation, move |generation, output| {
        let output = match output {
            Ok(output) => output,
            Err(error) => return events::json(&ApiError::from(error).body()),
        };
        text.extend(output.words());
        let mut scored = output.tokens.iter(usize::MAX).next().expect("a stream's output is one token");
        events::json(&StreamEvent {
            index: generation.generated_tokens(),
            top_tokens: mem::take(&mut scored.top).into_iter().map(Into::into).collect(),
            token: scored.into(),
            generated_text: output.finish.map(|_| mem::take(&mut text)),
            details: output.finish.filter(|_| reply_options.details).map(|reason| StreamDetails {
                finish_reason: finish_reason(reason),
                generated_tokens: generation.generated_tokens(),
                seed: generation.seed(),
                input_length: generation.prompt_length(),
            }),
        })
    });
    Ok((headers, events::respond(stream)).into_response())
}

fn compute_headers(engine: &Engine, reply_options: &ReplyOptions) -> [(&'static str, String); 2] {
    let device = engine.info.shard.device.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    [
        ("x-compute-type", COMPUTE_TYPE.clone().unwrap_or_else(|| format!("{}-{device}", engine.info.ranks))),
        ("x-compute-characters", reply_options.input_characters.to_string()),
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
