//! What the replies of chat completions and completions share: the envelope, the usage, the errors and the shape of a stream.

use std::{sync::Arc, time::SystemTime};

use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    Refusal,
    options::Delivery,
    prompt_logprobs::{self, PromptLogprobs},
};
use crate::{
    api::{
        driver::{self, Events, Reply},
        events,
    },
    engine::{self, Engine, Error, FinishReason, Generation, Output, Request, Reservation},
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
    let num_samples = generations.len() / writers.len();
    let parts = generations.iter().enumerate().map(|(index, generation)| Part {
        index,
        writer: writers[index / num_samples].for_sequence(generation),
        is_first_of_prompt: index % num_samples == 0,
        usage: generation.usage(),
        prompt_top_n,
    });
    let parts = parts.collect();
    drop(writers);
    let is_stream = delivery != Delivery::Whole;
    let reply = Choices {
        head: Head::new(W::ID_PREFIX, if is_stream { W::CHUNK_OBJECT } else { W::OBJECT }, generations[0].model()),
        parts,
        streams_usage: delivery == Delivery::Stream { include_usage: true },
        echo_reservation: echo.then(|| generations[0].reservation()),
    };
    Ok(driver::respond(generations, is_stream, reply).await?)
}

struct Choices<W> {
    head: Head,
    parts: Vec<Part<W>>,
    streams_usage: bool,
    /// Set if the first chunk of each choice holds its prompt.
    echo_reservation: Option<Arc<Reservation>>,
}

impl<W: Writer> Reply for Choices<W> {
    type Whole = Envelope<W::Content>;

    fn id(&self) -> String {
        self.head.id.clone()
    }

    fn lists_tokens(&self) -> bool {
        self.parts[0].writer.lists_tokens()
    }

    fn whole(mut self, sequences: Vec<(Output, engine::Usage)>) -> Self::Whole {
        let choices = sequences.into_iter().zip(&mut self.parts);
        let mut choices: Vec<_> = choices.map(|((output, usage), part)| part.choice(output, usage, false)).collect();
        let mut prompt_logprobs = None;
        if !W::LISTS_PROMPT_IN_CHOICES {
            choices.iter_mut().rev().for_each(|choice| prompt_logprobs = choice.prompt_logprobs.take());
        }
        Envelope { head: self.head, choices, usage: Some(Usage::of(&self.parts)), prompt_logprobs }
    }

    /// One chunk a token, even one that adds no text, so that clients can time each.
    fn push(&mut self, index: usize, output: Output, usage: engine::Usage, events: &mut Events) {
        let holds_prompt = output.prompt.is_some();
        let choices = vec![self.parts[index].choice(output, usage, true)];
        let chunk = Envelope { head: self.head.clone(), choices, usage: None, prompt_logprobs: None };
        events.push_back(match self.echo_reservation.as_ref().filter(|_| holds_prompt) {
            Some(reservation) => events::large(reservation, None, chunk),
            None => events::json(&chunk),
        });
    }

    fn end(self, error: Option<Error>, events: &mut Events) {
        if let Some(error) = error {
            events.push_back(events::json(&Refusal::from(error).body));
        } else if self.streams_usage {
            let usage = Some(Usage::of(&self.parts));
            let last = Envelope::<()> { head: self.head, choices: Vec::new(), usage, prompt_logprobs: None };
            events.push_back(events::json(&last));
        }
        events.push_back(events::done());
    }
}

/// One sequence's share of a reply.
struct Part<W> {
    index: usize,
    writer: W,
    /// A prompt counts once, however many choices it has.
    is_first_of_prompt: bool,
    usage: engine::Usage,
    /// Set if `prompt_logprobs` are wanted.
    prompt_top_n: Option<usize>,
}

impl<W: Writer> Part<W> {
    fn choice(&mut self, output: Output, usage: engine::Usage, is_chunk: bool) -> Choice<W::Content> {
        self.usage = usage;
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
    fn new(prefix: &str, object: &'static str, model: &str) -> Self {
        Self {
            id: format!("{prefix}-{}", RequestId::current()),
            object,
            created: now(),
            model: model.to_owned(),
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
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: OutputDetails,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct PromptDetails {
    /// Those that the prefix cache had.
    cached_tokens: usize,
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(inline)]
pub struct OutputDetails {
    /// Those that are thinking.
    pub reasoning_tokens: usize,
}

impl Usage {
    fn of<W>(parts: &[Part<W>]) -> Self {
        let prompts = || parts.iter().filter(|part| part.is_first_of_prompt).map(|part| part.usage);
        let prompt_tokens = prompts().map(|usage| usage.prompt).sum();
        let completion_tokens = parts.iter().map(|part| part.usage.generated).sum();
        let reasoning_tokens = parts.iter().map(|part| part.usage.reasoning).sum();
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens: prompts().map(|usage| usage.cached).sum() },
            completion_tokens_details: OutputDetails { reasoning_tokens },
        }
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
