//! What lies between the APIs and the shards: one kind of request goes in, and one stream of tokens comes out.

mod error;
mod generation;
mod request;

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

pub use error::Error;
use generation::Accepted;
pub use generation::{FinishReason, Generation, Output};
pub use request::{Dialect, Prompt, Request, Sampling};
use text_gen_control::Model;
use tokio::sync::Semaphore;

use crate::{
    scheduler::{self, Event},
    shards::Group,
    text::{Decoder, StopMatcher, Tokenizer},
};

/// Two, so that one huge prompt does not hold up the others.
pub const TOKENIZER_THREADS: usize = 2;

/// The engine if there is one, and otherwise the reason why not.
pub struct Gate(Mutex<Result<Arc<Engine>, String>>);

impl Gate {
    pub fn closed(stage: &str) -> Self {
        Self(Mutex::new(Err(stage.to_owned())))
    }

    pub fn open(&self, engine: Arc<Engine>) {
        *self.state() = Ok(engine);
    }

    pub fn close(&self, stage: &str) {
        *self.state() = Err(stage.to_owned());
    }

    pub fn engine(&self) -> Result<Arc<Engine>, Error> {
        self.state().clone().map_err(|stage| Error::Unavailable { stage })
    }

    fn state(&self) -> MutexGuard<'_, Result<Arc<Engine>, String>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

pub struct Engine {
    pub model: Model,
    pub group: Group,
    tokenizer: Arc<Tokenizer>,
    /// One for each open request, from before it is tokenized.
    places: Arc<Semaphore>,
    next_id: AtomicU64,
}

impl Engine {
    pub fn new(model: Model, tokenizer: Arc<Tokenizer>, group: Group, places: Arc<Semaphore>) -> Self {
        Self { model, group, tokenizer, places, next_id: AtomicU64::new(0) }
    }

    /// Checks, tokenizes and queues a request. All that is wrong with it is known when this returns.
    pub async fn generate(&self, request: Request) -> Result<Generation, Error> {
        let arrived = Instant::now();
        let (limits, vocab_size) = (&self.group.limits, self.group.facts.vocab_size);
        let sampling = request.check(limits, vocab_size)?;
        let overloaded = Error::Overloaded { limit: limits.flags.max_concurrent_requests };
        let permit = self.places.clone().try_acquire_owned().map_err(|_| overloaded)?;

        let dialect = request.dialect;
        let (mut prompt, permit) = match request.prompt {
            Prompt::Tokens(tokens) => (tokens, permit),
            Prompt::Text(text) => {
                let tokenizer = self.tokenizer.clone();
                // The work keeps the place, so clients that leave cannot pile up prompts to tokenize.
                let work = tokio::task::spawn_blocking(move || tokenizer.encode(&text).map(|ids| (ids, permit)));
                let encoded = work.await.unwrap_or_else(|panic| Err(panic.into()));
                encoded.map_err(|error| Error::invalid(dialect.prompt, format!("cannot be tokenized: {error}")))?
            }
        };
        dialect.fit_prompt(&mut prompt, request.truncate, limits, vocab_size)?;
        let job = scheduler::Request {
            ignore_eos: request.ignore_eos,
            scored: request.score_prompt.then_some(0),
            ..self.job(prompt.clone(), dialect.fit_output(request.max_new_tokens, prompt.len(), limits)?)
        };
        let seed = (sampling.temperature > 0.0).then_some(sampling.seed);
        let stops = StopMatcher::new(request.stop, dialect.stop_mode);
        let decoder = if self.group.facts.is_encoder_decoder {
            Decoder::for_new_text(self.tokenizer.clone())
        } else {
            Decoder::new(self.tokenizer.clone(), &prompt)
        };
        let queued = Instant::now();
        let ticket = self.group.submit(job, sampling);
        Ok(Generation::new(
            self.tokenizer.clone(),
            Accepted { prompt, decoder, seed, stops, arrived, ticket, permit },
            queued,
        ))
    }

    /// Runs a prompt and a decode through the real path. The error is the shards' reason.
    pub async fn warm_up(&self) -> Result<(), String> {
        let limits = &self.group.limits;
        let mut prompt = self.tokenizer.encode("Is the model ready?").unwrap_or_default();
        prompt.retain(|&id| id < self.group.facts.vocab_size);
        prompt.resize(prompt.len().clamp(1, limits.max_input_tokens as usize), 0);
        let new_tokens = (limits.max_total_tokens as usize - prompt.len()).min(2);
        let greedy = text_gen_proto::Sampling { repetition_penalty: 1.0, top_p: 1.0, typical_p: 1.0, ..<_>::default() };
        let mut ticket = self.group.submit(self.job(prompt, new_tokens), greedy);
        loop {
            match ticket.next().await.event {
                Event::Failed(message) => return Err(message),
                event if event.is_last() => return Ok(()),
                _ => {}
            }
        }
    }

    fn job(&self, tokens: Vec<u32>, max_new_tokens: usize) -> scheduler::Request {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        scheduler::Request { id, prompt_length: tokens.len(), tokens, max_new_tokens, ignore_eos: true, scored: None }
    }
}
