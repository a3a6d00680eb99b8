//! What lies between the APIs and the shards: one kind of request goes in, and one stream of tokens comes out.

mod error;
mod gate;
mod generation;
mod pool;
mod reader;
mod report;
mod request;

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

pub use error::Error;
pub use gate::Gate;
use generation::Accepted;
pub use generation::{FinishReason, Generation, Output, PromptToken};
use pool::Pool;
pub use reader::{Reader, Tokenized};
pub use request::{Dialect, Prompt, Request, Sampling};
use text_gen_control::Model;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    chat::answer::{MARKERS, Shape},
    grammar::{Compiler, Guide, NotCompiled, trial::Trials},
    metrics::{Lengths, METRICS},
    scheduler,
    shards::{Fleet, Job, Profile},
    telemetry,
    text::{Decoder, StopMatcher},
};

/// Large grammars take tenths of a second, and the first one a few seconds more.
const GRAMMAR_PATIENCE: Duration = Duration::from_secs(30);

pub struct Engine {
    pub model: Model,
    pub profile: Arc<Profile>,
    fleet: Fleet,
    reader: Arc<Reader>,
    pool: Pool,
    compiler: Arc<Compiler>,
    /// One for each open sequence, from before it is tokenized.
    places: Arc<Semaphore>,
    next_id: AtomicU64,
    lengths: &'static Lengths,
}

impl Engine {
    pub fn new(
        model: Model,
        reader: Arc<Reader>,
        profile: Arc<Profile>,
        fleet: Fleet,
        places: Arc<Semaphore>,
        trials: Option<Trials>,
    ) -> Self {
        METRICS.cache_tokens.set(profile.limits.cache_tokens.into());
        let lengths = METRICS.lengths(&profile.limits);
        let pool = Pool::new(profile.limits.flags.validation_workers);
        let compiler =
            Arc::new(Compiler::new(reader.tokenizer.clone(), &profile.facts.eos_token_ids, &MARKERS, trials));
        Self { model, profile, fleet, reader, pool, compiler, places, next_id: AtomicU64::new(0), lengths }
    }

    pub fn supports_chat(&self) -> bool {
        self.reader.template.fault().is_none()
    }

    /// Checks, tokenizes and queues a request: all of it or none. All that is wrong with it is known when this returns.
    ///
    /// The first prompt's copies come first. There is at least one sequence.
    pub async fn generate(&self, mut request: Request) -> Result<Vec<Generation>, Error> {
        let arrived = Instant::now();
        let (limits, vocab_size) = (&self.profile.limits, self.profile.facts.vocab_size);
        let (dialect, copies) = (request.dialect, request.count_copies(limits)?);
        let sampling = request.check(limits, vocab_size)?;
        let permits = self.take_places(request.prompts.len() * copies)?;

        let (constraint, prompts) = (request.constraint(), mem::take(&mut request.prompts));
        let bytes = prompts.iter().map(Prompt::size).sum();
        let most = request.truncate.is_none().then_some(limits.max_input_tokens as usize);
        let grammar = request.grammar.take();
        let read = move |reader: &Reader| -> Result<_, Error> {
            let prompts = prompts.into_iter().map(|prompt| reader.ids(prompt, dialect.prompt, most));
            let (prompts, mut shapes): (Vec<_>, Vec<_>) = prompts.collect::<Result<_, _>>()?;
            // Only a chat has one, and a chat comes alone.
            let shape = shapes.swap_remove(0);
            let source = constraint.map(|_| shape.as_ref().unwrap_or(&Shape::default()).grammar(grammar.as_ref()));
            Ok((prompts, shape, source))
        };
        let ((prompts, shape, source), mut permits) = self.on_pool(permits, bytes, dialect.prompt, read).await?;
        let fit = |mut prompt| {
            dialect.fit_prompt(&mut prompt, request.truncate, limits, vocab_size)?;
            let new_tokens = dialect.fit_output(request.max_new_tokens, prompt.len(), limits)?;
            Ok((new_tokens.min(request.room_after(prompt.len())?), prompt))
        };
        let fitted: Vec<_> = prompts.into_iter().map(fit).collect::<Result<_, Error>>()?;
        let mut guides = match constraint.zip(source) {
            Some((field, source)) => self.guides(field, source, shape.as_ref(), fitted.len() * copies).await?,
            None => Vec::new(),
        };

        let traceparent = telemetry::traceparent();
        let mut jobs = Vec::new();
        for (max_new_tokens, prompt) in fitted {
            let first_seed = request.sampling.seed.unwrap_or_else(rand::random);
            jobs.extend((0..copies as u64).map(|copy| Job {
                request: scheduler::Request {
                    id: self.next_id.fetch_add(1, Ordering::Relaxed),
                    tokens: prompt.clone(),
                    prompt_length: prompt.len(),
                    max_new_tokens,
                    ignore_eos: request.ignore_eos,
                    scored: request.score_prompt.then_some(0),
                    salt: None,
                },
                sampling: text_gen_proto::Sampling { seed: first_seed.wrapping_add(copy), ..sampling.clone() },
                guide: guides.pop(),
                traceparent: traceparent.clone(),
            }));
        }
        jobs.iter().try_for_each(|job| self.fleet.vet(job)).map_err(|why| {
            METRICS.requests.inc();
            METRICS.count_failure("generation");
            Error::Generation(why)
        })?;

        let generations = jobs.into_iter().map(|job| {
            self.lengths.input.observe(job.request.prompt_length as f64);
            self.lengths.max_new.observe(job.request.max_new_tokens as f64);
            let accepted = Accepted {
                prompt: job.request.tokens.clone(),
                decoder: self.decoder(&job.request.tokens),
                seed: (sampling.temperature > 0.0).then_some(job.sampling.seed),
                parameters: report::parameters(
                    &sampling,
                    job.request.max_new_tokens,
                    request.stop.len(),
                    constraint.is_some(),
                ),
                stops: StopMatcher::new(request.stop.clone(), dialect.stop_mode),
                parser: shape.as_ref().map(Shape::parser),
                arrived,
                queued: Instant::now(),
                lengths: self.lengths,
                ticket: self.fleet.submit(job),
                permit: permits.split(1).expect("there is a place for each sequence"),
            };
            Generation::new(self.reader.tokenizer.clone(), accepted)
        });
        Ok(generations.collect())
    }

    /// Shows the tokens of a text or a chat, however long it is. `field` names it in errors.
    ///
    /// `write` runs on the pool too, as it has as much to do.
    pub async fn tokenize(
        &self,
        prompt: Prompt,
        field: &'static str,
        write: fn(&Tokenized) -> Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        let bytes = prompt.size();
        let work =
            self.on_pool(self.take_places(1)?, bytes, field, move |reader| Ok(write(&reader.spans(prompt, field)?)));
        Ok(work.await?.0)
    }

    async fn guides(
        &self,
        field: &'static str,
        source: Result<String, String>,
        shape: Option<&Shape>,
        sequences: usize,
    ) -> Result<Vec<Guide>, Error> {
        let unusable = |why| Error::invalid(field, format!("cannot be enforced: {why}"));
        let (source, shown) = (source.map_err(unusable)?, shape.map(Shape::markers).unwrap_or_default());
        self.compiler.compile(source, &shown, sequences, GRAMMAR_PATIENCE).await.map_err(|error| match error {
            NotCompiled::Unusable(why) => unusable(why),
            NotCompiled::Busy => Error::Overloaded("other requests' grammars are still being compiled".to_owned()),
            NotCompiled::Interrupted => Error::Overloaded("the process that tried the grammar was killed".to_owned()),
        })
    }

    fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit, Error> {
        let limit = self.profile.limits.flags.max_concurrent_requests;
        let overloaded = |_| Error::Overloaded(format!("--max-concurrent-requests allows {limit} open requests"));
        self.places.clone().try_acquire_many_owned(count as u32).map_err(overloaded)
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
        if self.profile.facts.is_encoder_decoder {
            Decoder::for_new_text(tokenizer)
        } else {
            Decoder::new(tokenizer, prompt)
        }
    }
}
