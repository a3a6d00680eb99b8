//! The one stream of output that every API translates from.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Error, FinishReason, Reservation, Scores,
    admission::Permit,
    detokenizer::Detokenizer,
    inference_span::InferenceSpan,
    report::{self, Success, Timings},
    scores::Tokens,
};
use crate::{
    chat::answer::Part,
    metrics::{Lengths, METRICS},
    request_id::RequestId,
    scheduler::{Event, Score},
    shards::JobHandle,
    text::Decoder,
};

/// One generated token, or all of them.
pub struct Output {
    /// Only the first output has it.
    pub prompt: Option<Scores>,
    pub tokens: Scores,
    /// What the answer grows by. It trails `tokens` while a stop string or a marker is undecided.
    pub parts: Vec<Part>,
    /// Set with the last token.
    pub finish: Option<FinishReason>,
    /// The stop string that has ended it.
    pub stop: Option<String>,
}

/// A sequence's tokens so far.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// Those of the prompt that the prefix cache had. It is known from the first token on.
    pub cached: usize,
    pub generated: usize,
    /// Those generated that are thinking.
    pub reasoning: usize,
}

impl Output {
    /// Without a chat's thinking and calls.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| if let Part::Content(words) = part { Some(&**words) } else { None })
    }
}

/// A request that has been checked and queued.
pub(super) struct Accepted {
    pub request_id: RequestId,
    pub model: Arc<str>,
    pub prompt_length: usize,
    pub was_truncated: bool,
    /// The shards always sample a token. Where none was asked for, it is dropped.
    pub wants_tokens: bool,
    pub seed: Option<u64>,
    /// For the log.
    pub parameters: String,
    pub arrived: Instant,
    pub queued: Instant,
    pub lengths: &'static Lengths,
    pub reservation: Arc<Reservation>,
    pub _sequence_memory: Arc<Reservation>,
}

/// An open request. Dropping it cancels the request and frees its permit.
pub struct Generation {
    accepted: Accepted,
    /// Given up with the last token, so that a client's next request never finds its own permit still taken.
    permit: Option<(JobHandle, Permit)>,
    prompt: Option<Tokens>,
    detokenizer: Detokenizer,
    cached: usize,
    generated: u32,
    reasoning: u32,
    logprob_sum: f64,
    started: Option<Instant>,
    /// When the last token came, and its part of the wait for it.
    last_token: Option<(Instant, Duration)>,
    /// The request's, and this sequence's place in it.
    span: (InferenceSpan, usize),
    has_calls: bool,
}

impl Generation {
    pub(super) fn new(
        accepted: Accepted,
        prompt: Tokens,
        detokenizer: Detokenizer,
        permit: (JobHandle, Permit),
    ) -> Self {
        METRICS.requests.inc();
        let (permit, prompt) = (Some(permit), Some(prompt));
        Self {
            accepted,
            permit,
            prompt,
            detokenizer,
            cached: 0,
            generated: 0,
            reasoning: 0,
            logprob_sum: 0.0,
            started: None,
            last_token: None,
            span: Default::default(),
            has_calls: false,
        }
    }

    pub(super) fn report_to(&mut self, span: InferenceSpan, index: usize) {
        self.span = (span, index);
    }

    /// Tells the request's span, if there is one, the id of the reply.
    pub fn set_response_id(&self, id: impl FnOnce() -> String) {
        self.span.0.set_response_id(id);
    }

    /// The next token. After one with a `finish`, or after an error, there is no more.
    pub async fn next(&mut self) -> Option<Result<Output, Error>> {
        self.permit.as_ref()?;
        let (mut tokens, mut parts) = (self.no_tokens(), Vec::new());
        let first = self.last_token.is_none().then(|| self.span.0.clone());
        let finish = self.advance(Some(&mut tokens), &mut parts).await;
        first.filter(|_| finish.is_ok()).iter().for_each(InferenceSpan::note_chunk);
        Some(finish.map(|finish| self.output(tokens, parts, finish)))
    }

    /// All of the output at once. Its tokens are kept only if the reply is to list them.
    pub async fn collect(mut self, lists_tokens: bool) -> Result<(Output, Self), Error> {
        let (mut tokens, mut parts) = (self.no_tokens(), Vec::new());
        loop {
            let finish = self.advance(lists_tokens.then_some(&mut tokens), &mut parts).await?;
            if finish.is_some() {
                self.accepted.reservation.add(parts.iter().map(|part| part.text().len()).sum());
                return Ok((self.output(tokens, parts, finish), self));
            }
            if let Some(score) = tokens.scores.last() {
                let grown = self.accepted.reservation.grow(Scores::bytes_each(score.top.len()));
                grown.map_err(|error| self.fail(error))?;
            }
        }
    }

    /// The name of the model or the adapter that answers.
    pub fn model(&self) -> &str {
        &self.accepted.model
    }

    pub fn prompt_length(&self) -> usize {
        self.accepted.prompt_length
    }

    pub fn was_truncated(&self) -> bool {
        self.accepted.was_truncated
    }

    pub fn generated_tokens(&self) -> u32 {
        self.generated
    }

    pub fn usage(&self) -> Usage {
        let (generated, reasoning) = (self.generated as usize, self.reasoning as usize);
        Usage { prompt: self.accepted.prompt_length, cached: self.cached, generated, reasoning }
    }

    pub fn mean_logprob(&self) -> f64 {
        self.logprob_sum / f64::from(self.generated)
    }

    /// The seed in use, unless the request is greedy.
    pub fn seed(&self) -> Option<u64> {
        self.accepted.seed
    }

    /// The same for all sequences of a request.
    pub fn reservation(&self) -> Arc<Reservation> {
        self.accepted.reservation.clone()
    }

    pub fn timings(&self) -> Timings {
        let (Accepted { arrived, queued, .. }, now) = (&self.accepted, Instant::now());
        let started = self.started.unwrap_or(now);
        Timings {
            total: now - *arrived,
            validation: *queued - *arrived,
            queue: started - *queued,
            inference: now - started,
            per_token: (now - started) / self.generated.max(1),
        }
    }

    /// Waits for one token, and adds it to `tokens` and `parts`.
    async fn advance(
        &mut self,
        tokens: Option<&mut Tokens>,
        parts: &mut Vec<Part>,
    ) -> Result<Option<FinishReason>, Error> {
        let (sampled, finish, at, burst) = loop {
            let update = self.permit.as_mut().expect("the sequence has not ended").0.next().await;
            self.started = update.started;
            match update.event {
                Event::PromptScores(scores) => self.keep_prompt_scores(scores),
                Event::CacheHit(tokens) => self.cached = tokens,
                Event::Token { sampled, finish } => break (sampled, finish, update.at, update.burst),
                Event::Failed(message) => return Err(self.fail(Error::Generation(message))),
            }
        };
        // Tokens that come together share the wait, so that the gaps tell the rate and add up to the time.
        let gap = self.last_token.map(|(last, gap)| if at == last { gap } else { (at - last) / burst });
        self.last_token = Some((at, gap.unwrap_or_default()));
        match gap {
            Some(gap) => METRICS.token_gap.observe(gap.as_secs_f64()),
            None => METRICS.time_to_first_token.observe((at - self.accepted.arrived).as_secs_f64()),
        }
        let mut reason = Some(FinishReason::Length);
        if self.accepted.wants_tokens {
            self.generated += 1;
            self.logprob_sum += f64::from(sampled.score.logprob);
            let delta = self.detokenizer.push(sampled.id, finish);
            self.reasoning += u32::from(delta.is_reasoning);
            self.has_calls |= delta.parts.iter().any(|part| matches!(part, Part::Call(_)));
            delta.parts.into_iter().for_each(|part| part.append_to(parts));
            if let Some(tokens) = tokens {
                tokens.ids.push(sampled.id);
                tokens.scores.push(sampled.score);
                tokens.is_cut = delta.is_cut;
            }
            reason = delta.finish;
        }
        if let Some(reason) = reason {
            self.permit = None;
            self.record_success(reason);
            self.leave_span(Some(reason));
        }
        Ok(reason)
    }

    fn keep_prompt_scores(&mut self, scores: Vec<Score>) {
        if let Some(prompt) = &mut self.prompt {
            prompt.scores.reserve_exact(prompt.ids.len().saturating_sub(prompt.scores.len()));
            prompt.scores.extend(scores);
        }
    }

    fn no_tokens(&self) -> Tokens {
        let decoder = Decoder::clone(&self.detokenizer.decoder);
        Tokens { decoder, ids: Vec::new(), scores: Vec::new(), is_cut: false }
    }

    fn output(&mut self, tokens: Tokens, parts: Vec<Part>, finish: Option<FinishReason>) -> Output {
        let stop = self.detokenizer.stops.found().filter(|_| finish == Some(FinishReason::StopSequence));
        let stop = stop.map(String::from);
        Output {
            prompt: mem::take(&mut self.prompt).map(Scores::new),
            tokens: Scores::new(tokens),
            parts,
            finish,
            stop,
        }
    }

    fn fail(&mut self, error: Error) -> Error {
        self.permit = None;
        METRICS.count_failure("generation");
        report::failure(&error, &self.accepted.request_id);
        self.span.0.fail(&error);
        self.leave_span(None);
        error
    }

    fn leave_span(&mut self, reason: Option<FinishReason>) {
        let (span, index) = mem::take(&mut self.span);
        span.end_sequence(index, self.usage(), reason, self.has_calls);
    }

    fn record_success(&self, finish_reason: FinishReason) {
        let (timings, accepted) = (self.timings(), &self.accepted);
        METRICS.successes.inc();
        METRICS.duration.observe(timings.total.as_secs_f64());
        METRICS.validation_duration.observe(timings.validation.as_secs_f64());
        METRICS.queue_duration.observe(timings.queue.as_secs_f64());
        METRICS.inference_duration.observe(timings.inference.as_secs_f64());
        METRICS.time_per_token.observe(timings.per_token.as_secs_f64());
        accepted.lengths.generated.observe(self.generated.into());
        let (parameters, seed, generated_tokens) = (accepted.parameters.as_str(), accepted.seed, self.generated);
        Success {
            request_id: &accepted.request_id,
            parameters,
            seed,
            prompt_tokens: accepted.prompt_length,
            generated_tokens,
            finish_reason,
            timings,
        }
        .report();
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if self.permit.is_some() {
            METRICS.count_failure("dropped");
            self.leave_span(None);
            tracing::info!(generated_tokens = self.generated, request_id = %self.accepted.request_id, "Cancelled: the client has left");
        }
    }
}
