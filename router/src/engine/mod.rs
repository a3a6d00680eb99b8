//! What lies between the APIs and the shards: one kind of request goes in, and one stream of tokens comes out.

mod error;
mod generation;
mod pool;
mod reader;
mod report;
mod request;

use std::{
    mem,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

pub use error::Error;
use generation::Accepted;
pub use generation::{FinishReason, Generation, Output, PromptToken};
use pool::Pool;
pub use reader::{Reader, Tokenized};
pub use request::{Dialect, Prompt, Request, Sampling};
use text_gen_control::Model;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    chat::answer::{MARKERS, Shape},
    grammar::{Compiler, Grammar, Guide},
    metrics::{Lengths, METRICS},
    scheduler::{self, Event},
    shards::{Group, Job},
    telemetry,
    text::{Decoder, StopMatcher},
};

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
    reader: Arc<Reader>,
    pool: Pool,
    compiler: Arc<Compiler>,
    /// One for each open sequence, from before it is tokenized.
    places: Arc<Semaphore>,
    next_id: AtomicU64,
    lengths: &'static Lengths,
}

impl Engine {
    pub fn new(model: Model, reader: Arc<Reader>, group: Group, places: Arc<Semaphore>) -> Self {
        METRICS.cache_tokens.set(group.limits.cache_tokens.into());
        let lengths = METRICS.lengths(&group.limits);
        let pool = Pool::new(group.limits.flags.validation_workers);
        let compiler = Arc::new(Compiler::new(reader.tokenizer.clone(), &group.facts.eos_token_ids, &MARKERS));
        Self { model, group, reader, pool, compiler, places, next_id: AtomicU64::new(0), lengths }
    }

    /// Checks, tokenizes and queues a request: all of it or none. All that is wrong with it is known when this returns.
    ///
    /// The first prompt's copies come first. There is at least one sequence.
    pub async fn generate(&self, mut request: Request) -> Result<Vec<Generation>, Error> {
        let arrived = Instant::now();
        let (limits, vocab_size) = (&self.group.limits, self.group.facts.vocab_size);
        let (dialect, copies) = (request.dialect, request.count_copies(limits)?);
        let sampling = request.check(limits, vocab_size)?;
        let permits = self.take_places(request.prompts.len() * copies)?;

        let (constraint, prompts) = (request.constraint(), mem::take(&mut request.prompts));
        let bytes = prompts.iter().map(Prompt::size).sum();
        let read = move |reader: &Reader| -> Result<Vec<_>, Error> {
            prompts.into_iter().map(|prompt| reader.ids(prompt, dialect.prompt)).collect()
        };
        let (prompts, mut permits) = self.on_pool(permits, bytes, dialect.prompt, read).await?;
        let (prompts, mut shapes): (Vec<_>, Vec<_>) = prompts.into_iter().unzip();
        // Only a chat has one, and a chat comes alone.
        let shape = shapes.swap_remove(0);
        let fit = |mut prompt| {
            dialect.fit_prompt(&mut prompt, request.truncate, limits, vocab_size)?;
            Ok((dialect.fit_output(request.max_new_tokens, prompt.len(), limits)?, prompt))
        };
        let fitted: Vec<_> = prompts.into_iter().map(fit).collect::<Result<_, Error>>()?;
        let guide = match constraint {
            Some(field) => Some(self.guide(field, shape.as_ref(), request.grammar.as_ref()).await?),
            None => None,
        };

        let traceparent = telemetry::traceparent();
        let mut generations = Vec::new();
        for (max_new_tokens, prompt) in fitted {
            let first_seed = request.sampling.seed.unwrap_or_else(rand::random);
            for copy in 0..copies {
                let sequence = scheduler::Request {
                    ignore_eos: request.ignore_eos,
                    scored: request.score_prompt.then_some(0),
                    ..self.sequence(prompt.clone(), max_new_tokens)
                };
                self.lengths.input.observe(prompt.len() as f64);
                self.lengths.max_new.observe(max_new_tokens as f64);
                let seed = first_seed.wrapping_add(copy as u64);
                let accepted = Accepted {
                    prompt: prompt.clone(),
                    decoder: self.decoder(&prompt),
                    seed: (sampling.temperature > 0.0).then_some(seed),
                    parameters: report::parameters(&sampling, max_new_tokens, request.stop.len(), guide.is_some()),
                    stops: StopMatcher::new(request.stop.clone(), dialect.stop_mode),
                    parser: shape.as_ref().map(Shape::parser),
                    arrived,
                    queued: Instant::now(),
                    lengths: self.lengths,
                    ticket: self.group.submit(Job {
                        request: sequence,
                        sampling: text_gen_proto::Sampling { seed, ..sampling.clone() },
                        guide: guide.clone(),
                        traceparent: traceparent.clone(),
                    }),
                    permit: permits.split(1).expect("there is a place for each sequence"),
                };
                generations.push(Generation::new(self.reader.tokenizer.clone(), accepted));
            }
        }
        Ok(generations)
    }

    /// Shows the tokens of a text or a chat, however long it is. `field` names it in errors.
    pub async fn tokenize(&self, prompt: Prompt, field: &'static str) -> Result<Tokenized, Error> {
        let work = self.on_pool(self.take_places(1)?, prompt.size(), field, move |reader| reader.spans(prompt, field));
        Ok(work.await?.0)
    }

    /// Runs a prompt and a decode through the real path. The error is the shards' reason.
    pub async fn warm_up(&self) -> Result<(), String> {
        let limits = &self.group.limits;
        let mut prompt = self.reader.tokenizer.encode("Is the model ready?", true).unwrap_or_default();
        prompt.retain(|&id| id < self.group.facts.vocab_size);
        prompt.resize(prompt.len().clamp(1, limits.max_input_tokens as usize), 0);
        let new_tokens = (limits.max_total_tokens as usize - prompt.len()).min(2);
        let greedy = text_gen_proto::Sampling { repetition_penalty: 1.0, top_p: 1.0, typical_p: 1.0, ..<_>::default() };
        let mut ticket = self.group.submit(Job {
            request: self.sequence(prompt, new_tokens),
            sampling: greedy,
            guide: None,
            traceparent: String::new(),
        });
        loop {
            match ticket.next().await.event {
                Event::Failed(message) => return Err(message),
                event if event.is_last() => return Ok(()),
                _ => {}
            }
        }
    }

    async fn guide(&self, field: &'static str, shape: Option<&Shape>, given: Option<&Grammar>) -> Result<Guide, Error> {
        let unusable = |why| Error::invalid(field, format!("cannot be enforced: {why}"));
        let plain = Shape::default();
        let shape = shape.unwrap_or(&plain);
        self.compiler.compile(shape.grammar(given).map_err(unusable)?, &shape.markers()).await.map_err(unusable)
    }

    fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit, Error> {
        let overloaded = Error::Overloaded { limit: self.group.limits.flags.max_concurrent_requests };
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| overloaded)
    }

    /// The work keeps the places, so clients that leave cannot pile up prompts to tokenize.
    async fn on_pool<T: Send + 'static>(
        &self,
        places: OwnedSemaphorePermit,
        bytes: usize,
        field: &'static str,
        work: impl FnOnce(&Reader) -> Result<T, Error> + Send + 'static,
    ) -> Result<(T, OwnedSemaphorePermit), Error> {
        let reader = self.reader.clone();
        let task = self.pool.run(bytes, move || Ok((work(&reader)?, places)));
        task.await.unwrap_or_else(|panic| Err(Error::invalid(field, format!("cannot be tokenized: {panic}"))))
    }

    fn decoder(&self, prompt: &[u32]) -> Decoder {
        let tokenizer = self.reader.tokenizer.clone();
        if self.group.facts.is_encoder_decoder {
            Decoder::for_new_text(tokenizer)
        } else {
            Decoder::new(tokenizer, prompt)
        }
    }

    fn sequence(&self, tokens: Vec<u32>, max_new_tokens: usize) -> scheduler::Request {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        scheduler::Request { id, prompt_length: tokens.len(), tokens, max_new_tokens, ignore_eos: true, scored: None }
    }
}
