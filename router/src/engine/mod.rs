//! What lies between the APIs and the shards: one kind of request goes in, and one stream of tokens comes out.

mod checks;
mod detokenizer;
mod error;
mod gate;
mod generation;
mod memory;
mod places;
mod pool;
mod reader;
mod report;
mod request;
mod sampling;
mod scores;
mod submit;

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

pub use detokenizer::FinishReason;
pub use error::Error;
use futures_util::future::try_join_all;
pub use gate::Gate;
pub use generation::{Generation, Output};
pub use memory::Reservation;
use memory::{Budget, MAX_REQUEST_BYTES};
use places::{Place, Places};
use pool::Pool;
pub use reader::{Reader, Reading, Tokenized};
pub use request::{Dialect, Prompt, Request, Truncate};
pub use sampling::Sampling;
pub use scores::{ScoredToken, Scores};
use text_gen_control::Model;
use tokio::sync::Semaphore;

use crate::{
    chat::answer::{MARKERS, Shape},
    grammar::{Compiler, Guide, NotCompiled, trial::Trials},
    metrics::{Lengths, METRICS},
    shards::{Fleet, Profile},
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
    places: Arc<Places>,
    prompt_memory: Budget,
    reply_memory: Budget,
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
        Self {
            places: Places::new(places, profile.limits.flags.max_concurrent_requests),
            prompt_memory: Budget::new("prompts"),
            reply_memory: Budget::new("replies"),
            next_id: AtomicU64::new(0),
            model,
            profile,
            fleet,
            reader,
            pool,
            compiler,
            lengths,
        }
    }

    pub fn supports_chat(&self) -> bool {
        self.reader.template.fault().is_none()
    }

    /// Checks, tokenizes and queues a request: all of it or none. All that is wrong with it is known when this returns.
    ///
    /// The first prompt's copies come first. There is at least one sequence.
    pub async fn generate(&self, request: Request) -> Result<Vec<Generation>, Error> {
        Ok(self.generate_all(vec![request]).await?.remove(0))
    }

    /// As `generate`, for requests that take their places together.
    pub async fn generate_all(&self, requests: Vec<Request>) -> Result<Vec<Vec<Generation>>, Error> {
        let (arrived, limits) = (Instant::now(), &self.profile.limits);
        let check = |request: Request| {
            let sequences = request.prompts.len() * request.count_copies(limits)?;
            Ok((request.check(limits, self.profile.facts.vocab_size)?, sequences, request))
        };
        let checked: Vec<_> = requests.into_iter().map(check).collect::<Result<_, Error>>()?;
        let mut places = self.places.take(checked.iter().map(|(_, sequences, _)| sequences).sum()).await?;
        let reservation = self.reply_memory.reserve(0)?;
        let submitted = checked.into_iter().map(|(sampling, sequences, request)| {
            self.submit(request, sampling, places.split_off(places.len() - sequences), &reservation, arrived)
        });
        try_join_all(submitted).await
    }

    /// The tokens of a text or a chat, even one that is too long for the model.
    pub async fn tokenize(&self, prompt: Prompt, reading: Reading) -> Result<(Tokenized, Arc<Reservation>), Error> {
        let (bytes, place) = (prompt.size(), self.places.take(1).await?);
        let (read, _) = self.on_pool(place, bytes, reading.field, move |reader| reader.spans(prompt, reading)).await?;
        let reservation = self.reply_memory.reserve(read.text.len() + size_of_val(&*read.spans))?;
        Ok((read, reservation))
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

    /// The work keeps the places, so clients that leave cannot pile up prompts to tokenize.
    async fn on_pool<T: Send + 'static>(
        &self,
        places: Vec<Place>,
        bytes: usize,
        field: &'static str,
        work: impl FnOnce(&Reader) -> Result<T, Error> + Send + 'static,
    ) -> Result<(T, Vec<Place>), Error> {
        let (reader, held) = (self.reader.clone(), self.prompt_memory.reserve(bytes.min(MAX_REQUEST_BYTES))?);
        let task = self.pool.run(bytes, move || {
            let _held = held;
            Ok((work(&reader)?, places))
        });
        task.await.unwrap_or_else(|panic| Err(Error::invalid(field, format!("cannot be tokenized: {panic}"))))
    }
}
