//! What the replies of both routes share: the envelope, the usage, the errors and the shape of a stream.

use std::time::SystemTime;

use axum::response::Response;
use futures_util::{StreamExt, future::try_join_all, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    Refusal,
    options::Delivery,
    prompt_logprobs::{self, PromptLogprobs},
};
use crate::{
    api::{events, replies},
    engine::{Engine, Error, FinishReason, Generation, Output, Request},
    request_id::RequestId,
};

const FINGERPRINT: &str = concat!(env!("CARGO_PKG_VERSION"), "-native");

/// Writes one choice of a route's reply.
pub trait Writer: Clone + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Where `prompt_logprobs` stand: in each choice, or once beside them.
    const LISTS_PROMPT_IN_CHOICES: bool;
    type Content: Serialize + Send + 'static;

    /// A copy of a prompt's writer, for one of its sequences.
    fn for_sequence(&self, _: &Generation) -> Self {
        self.clone()
    }

    fn lists_tokens(&self) -> bool;

    /// The route's own fields for the next tokens: one if `is_chunk`, and otherwise all.
    fn write(&mut self, output: Output, is_chunk: bool) -> Self::Content;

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
    let (prompt_top_n, echo) = (request.prompt_top_n.map(|count| count as usize), request.echo);
    let generations = engine.generate(request).await?;
    let (num_samples, lists_tokens) = (generations.len() / writers.len(), writers[0].lists_tokens());
    let parts = generations.iter().enumerate().map(|(index, generation)| Part {
        index,
        writer: writers[index / num_samples].for_sequence(generation),
        prompt_tokens: if index % num_samples == 0 { generation.prompt_length() } else { 0 },
        generated_tokens: 0,
        prompt_top_n,
    });
    let parts: Vec<_> = parts.collect();
    drop(writers);
    if let Delivery::Stream { include_usage } = delivery {
        let head = Head::new(W::ID_PREFIX, W::CHUNK_OBJECT, engine);
        return Ok(stream(head, generations, parts, include_usage, echo));
    }
    let reservation = generations[0].reservation();
    let sequences = try_join_all(generations.into_iter().map(|generation| generation.collect(lists_tokens))).await?;
    let head = Head::new(W::ID_PREFIX, W::OBJECT, engine);
    Ok(replies::json(reservation, move || whole(head, sequences, parts)))
}

fn whole<W: Writer>(head: Head, sequences: Vec<(Output, Generation)>, mut parts: Vec<Part<W>>) -> Envelope<W::Content> {
    let choices = sequences.into_iter().zip(&mut parts);
    let choices = choices.map(|((output, generation), part)| part.choice(output, generation.generated_tokens(), false));
    let mut choices: Vec<_> = choices.collect();
    let mut prompt_logprobs = None;
    if !W::LISTS_PROMPT_IN_CHOICES {
        choices.iter_mut().rev().for_each(|choice| prompt_logprobs = choice.prompt_logprobs.take());
    }
    Envelope { head, choices, usage: Some(Usage::of(&parts)), prompt_logprobs }
}

/// One chunk a token, even one that adds no text, so that clients can time each. An error ends every choice.
fn stream<W: Writer>(
    head: Head,
    generations: Vec<Generation>,
    parts: Vec<Part<W>>,
    with_usage: bool,
    echo: bool,
) -> Response {
    let reservation = generations[0].reservation();
    let choices = generations.into_iter().enumerate().map(|(index, generation)| {
        let numbered = move |generation: &Generation, output: Result<Output, Error>| {
            output.map(|output| (index, output, generation.generated_tokens()))
        };
        events::translated(generation, numbered).boxed()
    });
    let mut choices: Vec<_> = choices.collect();
    // Merging costs an allocation a token, which a lone choice can do without.
    let outputs = if choices.len() == 1 { choices.remove(0) } else { stream::select_all(choices).boxed() };
    let events = stream::unfold(Some((outputs, parts, head, reservation)), move |state| async move {
        let (mut outputs, mut parts, head, reservation) = state?;
        match outputs.next().await {
            Some(Ok((index, output, generated))) => {
                let holds_prompt = echo && output.prompt.is_some();
                let choices = vec![parts[index].choice(output, generated, true)];
                let chunk = Envelope { head: head.clone(), choices, usage: None, prompt_logprobs: None };
                let event = if holds_prompt { events::large_json(&reservation, chunk) } else { events::json(&chunk) };
                Some((event, Some((outputs, parts, head, reservation))))
            }
            Some(Err(error)) => Some((events::json(&Refusal::from(error).body), None)),
            None => {
                let usage = Some(Usage::of(&parts));
                let last = Envelope::<()> { head, choices: Vec::new(), usage, prompt_logprobs: None };
                with_usage.then(|| (events::json(&last), None))
            }
        }
    });
    events::respond(events.chain(stream::iter([events::done()])))
}

/// One sequence's share of a reply.
struct Part<W> {
    index: usize,
    writer: W,
    /// A prompt counts once, however many choices it has.
    prompt_tokens: usize,
    generated_tokens: u32,
    /// Set if `prompt_logprobs` are wanted.
    prompt_top_n: Option<usize>,
}

impl<W: Writer> Part<W> {
    fn choice(&mut self, output: Output, generated_tokens: u32, is_chunk: bool) -> Choice<W::Content> {
        self.generated_tokens = generated_tokens;
        let prompt = output.prompt.as_ref().zip(self.prompt_top_n);
        let prompt_logprobs = prompt.map(|(prompt, top_n)| prompt_logprobs::list(prompt, top_n));
        let finish = output.finish;
        let content = self.writer.write(output, is_chunk);
        let finish_reason = finish.map(|reason| match reason {
            FinishReason::Length => "length",
            FinishReason::EndOfSequence | FinishReason::StopSequence => self.writer.stop_reason(),
        });
        Choice { index: self.index, content, finish_reason, prompt_logprobs }
    }
}

// What all the chunks of a reply have in common.
#[derive(Clone, Serialize, JsonSchema)]
struct Head {
    /// Ends with the `X-Request-Id`, and is the same for all chunks of a stream.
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
            id: format!("{prefix}-{}", RequestId::current()),
            object,
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs()),
            model: engine.model.id.clone(),
            system_fingerprint: FINGERPRINT,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Content}")]
pub struct Envelope<Content> {
    #[serde(flatten)]
    head: Head,
    choices: Vec<Choice<Content>>,
    /// In a stream, only the last chunk has it, and only if asked for.
    usage: Option<Usage>,
    /// Only in a chat that asks for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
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
    /// Only in a completion that asks for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

#[derive(Serialize, JsonSchema)]
struct Usage {
    /// A prompt counts once, however many choices it has.
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

impl Usage {
    fn of<W>(parts: &[Part<W>]) -> Self {
        let prompt_tokens = parts.iter().map(|part| part.prompt_tokens).sum();
        let completion_tokens = parts.iter().map(|part| part.generated_tokens as usize).sum();
        Self { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }
}
