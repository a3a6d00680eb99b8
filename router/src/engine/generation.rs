//! The one stream of output that every API translates from.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    Error,
    report::{self, Success},
};
use crate::{
    chat::answer::{Parser, Part},
    metrics::{Lengths, METRICS},
    request_id::RequestId,
    scheduler::{Event, Finish, Sampled, Score},
    shards::Ticket,
    text::{Decoder, StopMatcher, StopMode, Token, Tokenizer},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FinishReason {
    Length,
    EndOfSequence,
    StopSequence,
}

/// One generated token.
#[derive(Debug)]
pub struct Output {
    pub token: Token,
    pub logprob: f32,
    /// The likeliest tokens at this position, best first.
    pub top: Vec<(Token, f32)>,
    /// What the answer grows by. It has no special tokens, and trails `token` while a stop string is undecided.
    pub text: String,
    /// For a chat, that text taken apart. What may be the start of a marker comes later.
    pub parts: Vec<Part>,
    /// Set on the last token.
    pub finish: Option<FinishReason>,
}

/// One token of the prompt.
#[derive(Debug)]
pub struct PromptToken {
    pub token: Token,
    /// Unset for the first token, for an encoder's, and where scores were not asked for.
    pub logprob: Option<f32>,
    pub top: Vec<(Token, f32)>,
}

#[derive(Debug, Clone, Copy)]
pub struct Timings {
    pub total: Duration,
    pub validation: Duration,
    pub queue: Duration,
    pub inference: Duration,
    pub per_token: Duration,
}

/// A request that has been checked and queued.
pub(super) struct Accepted {
    pub prompt: Vec<u32>,
    pub decoder: Decoder,
    pub seed: Option<u64>,
    /// For the log.
    pub parameters: String,
    pub stops: StopMatcher,
    pub parser: Option<Parser>,
    pub arrived: Instant,
    pub queued: Instant,
    pub lengths: &'static Lengths,
    pub ticket: Ticket,
    pub permit: OwnedSemaphorePermit,
}

/// An open request. Dropping it cancels the request and frees its place.
pub struct Generation {
    /// Given up with the last token, so that a client's next request never finds its own place still taken.
    place: Option<(Ticket, OwnedSemaphorePermit)>,
    request_id: RequestId,
    tokenizer: Arc<Tokenizer>,
    decoder: Decoder,
    stops: StopMatcher,
    parser: Option<Parser>,
    prompt: Vec<u32>,
    prompt_scores: Vec<Score>,
    seed: Option<u64>,
    parameters: String,
    generated: u32,
    arrived: Instant,
    queued: Instant,
    started: Option<Instant>,
    last_token: Option<Instant>,
    lengths: &'static Lengths,
}

impl Generation {
    pub(super) fn new(tokenizer: Arc<Tokenizer>, accepted: Accepted) -> Self {
        let Accepted { prompt, decoder, seed, parameters, stops, parser, arrived, queued, lengths, ticket, permit } =
            accepted;
        METRICS.requests.inc();
        Self {
            place: Some((ticket, permit)),
            request_id: RequestId::current(),
            decoder,
            tokenizer,
            stops,
            parser,
            prompt,
            prompt_scores: Vec::new(),
            seed,
            parameters,
            generated: 0,
            arrived,
            queued,
            started: None,
            last_token: None,
            lengths,
        }
    }

    /// The next token. After one with a `finish`, or after an error, there is no more.
    pub async fn next(&mut self) -> Option<Result<Output, Error>> {
        loop {
            let update = self.place.as_mut()?.0.next().await;
            self.started = update.started;
            match update.event {
                Event::PromptScores(scores) => self.prompt_scores.extend(scores),
                Event::Token { sampled, finish } => {
                    match self.last_token.replace(update.at) {
                        Some(last) => METRICS.token_gap.observe((update.at - last).as_secs_f64()),
                        None => METRICS.time_to_first_token.observe((update.at - self.arrived).as_secs_f64()),
                    }
                    let output = self.render(sampled, finish);
                    if let Some(reason) = output.finish {
                        self.place = None;
                        self.record_success(reason);
                    }
                    return Some(Ok(output));
                }
                Event::Failed(message) => {
                    self.place = None;
                    let error = Error::Generation(message);
                    METRICS.count_failure("generation");
                    report::failure(&error, &self.request_id);
                    return Some(Err(error));
                }
            }
        }
    }

    pub fn prompt_length(&self) -> usize {
        self.prompt.len()
    }

    pub fn generated_tokens(&self) -> u32 {
        self.generated
    }

    /// The seed in use, unless the request is greedy.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    /// Their scores are complete once a token has come.
    pub fn prompt_tokens(&self) -> impl Iterator<Item = PromptToken> {
        let mut decoder = Decoder::for_new_text(self.tokenizer.clone());
        self.prompt.iter().enumerate().map(move |(position, &id)| {
            let score = position.checked_sub(1).and_then(|index| self.prompt_scores.get(index));
            // An encoder gives its prompt no logprobs, which the shards write as NaN.
            let score = score.filter(|score| !score.logprob.is_nan());
            let top = score.iter().flat_map(|score| &score.top).map(|&(id, logprob)| (decoder.peek(id), logprob));
            let top = top.collect();
            PromptToken { token: decoder.push(id), logprob: score.map(|score| score.logprob), top }
        })
    }

    /// What a token stands for, even if that is only part of a character.
    pub fn bytes_of(&self, id: u32) -> &[u8] {
        &self.tokenizer.piece(id).bytes
    }

    pub fn timings(&self) -> Timings {
        let now = Instant::now();
        let started = self.started.unwrap_or(now);
        Timings {
            total: now - self.arrived,
            validation: self.queued - self.arrived,
            queue: started - self.queued,
            inference: now - started,
            per_token: (now - started) / self.generated.max(1),
        }
    }

    fn render(&mut self, Sampled { id, score }: Sampled, finish: Option<Finish>) -> Output {
        self.generated += 1;
        let top = score.top.into_iter().map(|(id, logprob)| (self.decoder.peek(id), logprob)).collect();
        let mut token = self.decoder.push(id);
        let is_hidden = token.special && !self.parser.as_ref().is_some_and(|parser| parser.reads(&token.text));
        let (mut text, stopped) =
            if is_hidden { (String::new(), self.stops.is_stop(&token.text)) } else { self.stops.push(&token.text) };
        let finish = match finish {
            // Text that was cut at a stop string was not cut by the length.
            _ if stopped && self.stops.mode() == StopMode::Remove => Some(FinishReason::StopSequence),
            Some(Finish::Length) => Some(FinishReason::Length),
            Some(Finish::EndOfSequence) => Some(FinishReason::EndOfSequence),
            None => stopped.then_some(FinishReason::StopSequence),
        };
        if finish.is_some() {
            text += &self.stops.flush();
            // A character that was cut off shows as U+FFFD, as when all the ids are decoded at once. A special token
            // cannot carry it, as clients leave those out when they join a stream.
            let was_cut_before = stopped && self.stops.mode() == StopMode::Remove;
            if self.decoder.is_mid_character() && !token.special && !was_cut_before {
                token.text.push(char::REPLACEMENT_CHARACTER);
                text.push(char::REPLACEMENT_CHARACTER);
            }
        }
        let parts = self.parser.as_mut().map(|parser| parser.push(&text, finish.is_some())).unwrap_or_default();
        Output { token, logprob: score.logprob, top, text, parts, finish }
    }

    fn record_success(&self, finish_reason: FinishReason) {
        let timings = self.timings();
        METRICS.successes.inc();
        METRICS.duration.observe(timings.total.as_secs_f64());
        METRICS.validation_duration.observe(timings.validation.as_secs_f64());
        METRICS.queue_duration.observe(timings.queue.as_secs_f64());
        METRICS.inference_duration.observe(timings.inference.as_secs_f64());
        METRICS.time_per_token.observe(timings.per_token.as_secs_f64());
        self.lengths.generated.observe(self.generated.into());
        let (parameters, seed, generated_tokens) = (self.parameters.as_str(), self.seed, self.generated);
        Success {
            request_id: &self.request_id,
            parameters,
            seed,
            prompt_tokens: self.prompt.len(),
            generated_tokens,
            finish_reason,
            timings,
        }
        .report();
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if self.place.is_some() {
            METRICS.count_failure("dropped");
            tracing::info!(generated_tokens = self.generated, request_id = %self.request_id, "Cancelled: the client has left");
        }
    }
}
