//! What lies between the APIs and the shards: one kind of request goes in, and one stream of tokens comes out.

mod adapters;
mod admission;
mod checks;
mod detokenizer;
mod error;
mod generation;
mod images;
mod inference_span;
mod input_processor;
mod memory;
mod pool;
mod report;
mod request;
mod sampling;
mod scores;
mod state;
mod submit;

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

pub use adapters::Adapters;
use admission::{AdmissionControl, Permit};
pub use detokenizer::FinishReason;
pub use error::{Error, Overflow};
use futures_util::future::try_join_all;
pub use generation::{Generation, Output, Usage};
use images::Images;
use inference_span::InferenceSpan;
pub use input_processor::{EncodeOptions, InputProcessor, Tokenized};
pub use memory::{Budget, Reservation, check_fits};
use pool::Pool;
pub use pool::SerialWorker;
pub use request::{Dialect, Prompt, Request, Truncate};
pub use sampling::Sampling;
pub use scores::{ScoredToken, Scores};
pub use state::ServerState;
use text_gen_control::Model;
use tokio::sync::Semaphore;

use crate::{
    chat::answer::OutputFormat,
    grammar::{Compiler, Guide, NotCompiled, sandbox::CompileSandbox},
    memory_limit::{self, Use},
    metrics::{Lengths, METRICS},
    shards::{ReplicaInfo, ReplicaSet},
};

/// Large grammars take tenths of a second, and the first one a few seconds more.
const GRAMMAR_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Engine {
    pub model: Model,
    pub adapters: Arc<Adapters>,
    pub info: Arc<ReplicaInfo>,
    replicas: ReplicaSet,
    processor: Arc<InputProcessor>,
    images: Images,
    pool: Pool,
    compiler: Arc<Compiler>,
    /// One for each open sequence, from before it is tokenized.
    admission: Arc<AdmissionControl>,
    prompt_memory: Budget,
    sequence_memory: Budget,
    reply_memory: Budget,
    next_id: AtomicU64,
    lengths: &'static Lengths,
}

impl Engine {
    pub fn new(
        model: Model,
        adapters: Arc<Adapters>,
        processor: Arc<InputProcessor>,
        info: Arc<ReplicaInfo>,
        replicas: ReplicaSet,
        permits: Arc<Semaphore>,
        sandbox: Option<CompileSandbox>,
    ) -> Self {
        memory_limit::measure();
        METRICS.cache_tokens.set(info.limits.cache_tokens.into());
        let lengths = METRICS.lengths(&info.limits);
        let pool = Pool::new(info.limits.flags.validation_workers);
        info.limits.images.iter().for_each(|support| processor.learn_images(support));
        let markers = processor.template.format_tokens();
        let compiler =
            Arc::new(Compiler::new(processor.tokenizer.clone(), &info.shard.eos_token_ids, &markers, sandbox));
        Self {
            admission: AdmissionControl::new(permits, info.limits.flags.max_concurrent_requests),
            prompt_memory: Budget::new(Use::Prompts, "prompts"),
            sequence_memory: Budget::new(Use::Sequences, "sequences"),
            reply_memory: Budget::new(Use::Replies, "replies"),
            next_id: AtomicU64::new(0),
            images: Images::new(&info.limits),
            adapters,
            model,
            info,
            replicas,
            processor,
            pool,
            compiler,
            lengths,
        }
    }

    pub fn supports_chat(&self) -> bool {
        self.processor.template.fault().is_none()
    }

    /// Checks, tokenizes and queues a request: all of it or none. All that is wrong with it is known when this returns.
    ///
    /// The first prompt's copies come first. There is at least one sequence.
    pub async fn generate(&self, request: Request) -> Result<Vec<Generation>, Error> {
        Ok(self.generate_all(vec![request]).await?.remove(0))
    }

    /// As `generate`, for requests that take their permits together.
    pub async fn generate_all(&self, requests: Vec<Request>) -> Result<Vec<Vec<Generation>>, Error> {
        let spans: Vec<_> = requests.iter().map(InferenceSpan::start).collect();
        let queued = self.queue(requests, &spans).await;
        let mut queued = queued.inspect_err(|error| spans.iter().for_each(|span| span.fail(error)))?;
        for (generations, span) in queued.iter_mut().zip(spans) {
            generations.iter_mut().enumerate().for_each(|(index, it)| it.report_to(span.clone(), index));
        }
        Ok(queued)
    }

    async fn queue(&self, requests: Vec<Request>, spans: &[InferenceSpan]) -> Result<Vec<Vec<Generation>>, Error> {
        let (arrived, limits) = (Instant::now(), &self.info.limits);
        let check = |(request, span): (Request, &InferenceSpan)| {
            let sequences = request.prompts.len() * request.check_num_samples(limits)?;
            let choice = self.adapters.choose(request.model.as_deref(), request.adapter_id.as_deref())?;
            let sampling = request.check(limits, self.info.shard.vocab_size)?;
            span.describe(&choice.name, &sampling, sequences);
            Ok(((sampling, choice), sequences, request))
        };
        let checked: Vec<_> = requests.into_iter().zip(spans).map(check).collect::<Result<_, Error>>()?;
        let mut permits = self.admission.take(checked.iter().map(|(_, sequences, _)| sequences).sum()).await?;
        let reservation = self.reply_memory.reserve(0)?;
        let submitted = checked.into_iter().map(|((sampling, choice), sequences, request)| {
            self.submit(request, sampling, choice, permits.split_off(permits.len() - sequences), &reservation, arrived)
        });
        try_join_all(submitted).await
    }

    /// The tokens of a text or a chat, even one that is too long for the model.
    pub async fn tokenize(
        &self,
        mut prompt: Prompt,
        options: EncodeOptions,
    ) -> Result<(Tokenized, Arc<Reservation>), Error> {
        let permit = self.admission.take(1).await?;
        let images = self.read_images(&mut prompt, options, None).await?;
        let (bytes, expansions) = (prompt.size(), Vec::from_iter(images.into_iter().map(|image| image.expansion)));
        let work = move |processor: &InputProcessor| processor.spans(prompt, &expansions, options);
        let (read, _) = self.on_pool(permit, bytes, options.field, work).await?;
        let reservation = self.reply_memory.reserve(read.text.len() + size_of_val(&*read.spans))?;
        Ok((read, reservation))
    }

    /// As `Adapters::load`. It counts as an open request, which bounds how many wait for the shards.
    pub async fn load_adapter(&self, name: &str, path: &str, may_replace: bool) -> Result<(), Error> {
        let _permit = self.admission.take(1).await?;
        self.adapters.load(name, path, may_replace).await
    }

    /// From the first of `sources` that compiles. Without any, there are no guides.
    async fn guides(
        &self,
        field: &'static str,
        sources: Vec<Result<String, String>>,
        format: Option<&OutputFormat>,
        sequences: usize,
    ) -> Result<Vec<Guide>, Error> {
        let (shown, mut outcome) = (format.map(OutputFormat::tokens).unwrap_or_default(), Ok(Vec::new()));
        for source in sources {
            outcome = match source {
                Ok(source) => self.compiler.compile(source, &shown, sequences, GRAMMAR_TIMEOUT).await,
                Err(why) => Err(NotCompiled::Unusable(why)),
            };
            if !matches!(outcome, Err(NotCompiled::Unusable(_))) {
                break;
            }
        }
        let encode = |text: &str| self.processor.tokenizer.encode(text, false).unwrap_or_default();
        let budget = format.and_then(|format| format.thinking_budget(encode));
        outcome.iter_mut().flatten().for_each(|guide| guide.limit_thinking(budget.clone()));
        outcome.map_err(|error| match error {
            NotCompiled::Unusable(why) => Error::invalid(field, format!("cannot be enforced: {why}")),
            NotCompiled::Busy => Error::Overloaded("other requests' grammars are still being compiled".to_owned()),
            NotCompiled::Interrupted => Error::Overloaded("the process that tried the grammar was killed".to_owned()),
        })
    }

    /// The work keeps the permits, so clients that leave cannot pile up prompts to tokenize.
    async fn on_pool<T: Send + 'static>(
        &self,
        permits: Vec<Permit>,
        bytes: usize,
        field: &'static str,
        work: impl FnOnce(&InputProcessor) -> Result<T, Error> + Send + 'static,
    ) -> Result<(T, Vec<Permit>), Error> {
        let (processor, held) = (self.processor.clone(), self.prompt_memory.reserve(bytes)?);
        let task = self.pool.run(bytes, move || {
            let _held = held;
            Ok((work(&processor)?, permits))
        });
        task.await
            .unwrap_or_else(|_| Err(Error::invalid(field, "cannot be tokenized: the tokenizer has crashed on it")))
    }
}
