//! What the replies of both routes share: the envelope, the usage, the errors and the shape of a stream.

use std::{slice, sync::Arc, time::SystemTime};

use axum::{
    Json,
    response::{IntoResponse, Response, sse::Event},
};
use futures_util::{StreamExt, future::try_join_all, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Refusal, options::Delivery};
use crate::{
    api::events,
    engine::{Engine, Error, FinishReason, Generation, Output, Request},
};

const FINGERPRINT: &str = concat!(env!("CARGO_PKG_VERSION"), "-native");

/// Writes one choice of a route's reply.
pub trait Writer: Clone + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Content: Serialize;

    /// The route's own fields for the next tokens: one if `is_chunk`, and otherwise all.
    fn write(&mut self, generation: &Generation, outputs: &[Output], is_chunk: bool) -> Self::Content;

    /// The `finish_reason` of a sequence that was not cut off, once all of it is written.
    fn stop_reason(&self) -> &'static str {
        "stop"
    }
}

/// Runs a request. There is one writer for each of its prompts.
pub async fn respond<W: Writer>(
    engine: &Engine,
    request: Request,
    delivery: Delivery,
    writers: Vec<W>,
) -> Result<Response, Refusal> {
    let generations = engine.generate(request).await?;
    let copies = generations.len() / writers.len();
    let parts = (0..generations.len()).map(|index| Part {
        index,
        writer: writers[index / copies].clone(),
        counts_prompt: index % copies == 0,
    });
    let parts: Vec<_> = parts.collect();
    if let Delivery::Stream { include_usage } = delivery {
        let head = Head::new(W::ID_PREFIX, W::CHUNK_OBJECT, engine);
        return Ok(stream(Arc::new(head), generations, parts, include_usage));
    }
    let sequences = try_join_all(generations.into_iter().map(collect)).await?;
    let mut usage = Usage::default();
    let choices = sequences.iter().zip(parts).map(|((generation, outputs), mut part)| {
        usage.add(part.usage(generation));
        part.choice(generation, outputs, false)
    });
    let choices: Vec<_> = choices.collect();
    let head = &Head::new(W::ID_PREFIX, W::OBJECT, engine);
    Ok(Json(Envelope { head, choices: &choices, usage: Some(usage) }).into_response())
}

pub async fn collect(mut generation: Generation) -> Result<(Generation, Vec<Output>), Error> {
    let mut outputs = Vec::new();
    while let Some(output) = generation.next().await.transpose()? {
        outputs.push(output);
    }
    Ok((generation, outputs))
}

/// One chunk a token, even one that adds no text, so that clients can time each. An error ends every choice.
fn stream<W: Writer>(head: Arc<Head>, generations: Vec<Generation>, parts: Vec<Part<W>>, with_usage: bool) -> Response {
    let choices = generations.into_iter().zip(parts).map(|(generation, mut part)| {
        let head = head.clone();
        let chunks = events::translated(generation, move |generation, output| {
            let output = output?;
            let choices = &[part.choice(generation, slice::from_ref(&output), true)];
            let usage = output.finish.map(|_| part.usage(generation)).unwrap_or_default();
            Ok::<_, Error>((events::json(&Envelope { head: &head, choices, usage: None }), usage))
        });
        chunks.boxed()
    });
    let mut choices: Vec<_> = choices.collect();
    // Merging costs an allocation a token, which a lone choice can do without.
    let chunks = if choices.len() == 1 { choices.remove(0) } else { stream::select_all(choices).boxed() };
    let events = stream::unfold(Some((chunks, head, Usage::default())), move |state| async move {
        let (mut chunks, head, mut total) = state?;
        match chunks.next().await {
            Some(Ok((event, usage))) => {
                total.add(usage);
                Some((event, Some((chunks, head, total))))
            }
            Some(Err(error)) => Some((events::json(&Refusal::from(error).body), None)),
            None => {
                let last = Envelope::<()> { head: &head, choices: &[], usage: Some(total) };
                with_usage.then(|| (events::json(&last), None))
            }
        }
    });
    events::respond(events.chain(stream::iter([Event::default().data("[DONE]")])))
}

/// One sequence's share of a reply.
struct Part<W> {
    index: usize,
    writer: W,
    /// A prompt counts once, however many choices it has.
    counts_prompt: bool,
}

impl<W: Writer> Part<W> {
    fn choice(&mut self, generation: &Generation, outputs: &[Output], is_chunk: bool) -> Choice<W::Content> {
        let content = self.writer.write(generation, outputs, is_chunk);
        let finish_reason = outputs.last().and_then(|output| output.finish).map(|reason| match reason {
            FinishReason::Length => "length",
            FinishReason::EndOfSequence | FinishReason::StopSequence => self.writer.stop_reason(),
        });
        Choice { index: self.index, content, finish_reason }
    }

    fn usage(&self, generation: &Generation) -> Usage {
        let prompt_tokens = if self.counts_prompt { generation.prompt_length() } else { 0 };
        let completion_tokens = generation.generated_tokens() as usize;
        Usage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }
}

// What all the chunks of a reply have in common.
#[derive(Serialize, JsonSchema)]
struct Head {
    /// The same for all chunks of a stream.
    id: String,
    object: &'static str,
    /// Seconds since 1970.
    created: u64,
    model: String,
    system_fingerprint: &'static str,
}

impl Head {
    fn new(prefix: &str, object: &'static str, engine: &Engine) -> Self {
        Self {
            id: format!("{prefix}-{:032x}", rand::random::<u128>()),
            object,
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs()),
            model: engine.model.id.clone(),
            system_fingerprint: FINGERPRINT,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}")]
pub struct Envelope<'a, Content> {
    #[serde(flatten)]
    head: &'a Head,
    choices: &'a [Choice<Content>],
    /// In a stream, only the last chunk has it, and only if asked for.
    usage: Option<Usage>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}Choice")]
struct Choice<Content> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    /// Null until the last token.
    #[schemars(extend("enum" = ["stop", "length", "tool_calls", null]))]
    finish_reason: Option<&'static str>,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
struct Usage {
    /// A prompt counts once, however many choices it has.
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

impl Usage {
    fn add(&mut self, more: Self) {
        self.prompt_tokens += more.prompt_tokens;
        self.completion_tokens += more.completion_tokens;
        self.total_tokens += more.total_tokens;
    }
}
