//! Takes a request that has been checked and has its permits, and queues a job for each of its sequences.

use std::{
    collections::HashSet,
    mem,
    sync::{Arc, atomic::Ordering},
    time::Instant,
};

use text_gen_proto::{self as proto, TokenSequence};

use super::{
    Engine, Error, Generation, InputProcessor, Prompt, Request, Reservation, Scores, adapters::Choice,
    admission::Permit, check_fits, detokenizer::Detokenizer, generation::Accepted, images::RequestImage,
    input_processor::Encoded, memory::MAX_REQUEST_BYTES, report, scores::Tokens,
};
use crate::{
    chat::answer::OutputFormat,
    memory_limit::Use,
    metrics::METRICS,
    request_id::RequestId,
    scheduler,
    shards::{Inputs, Job},
    telemetry,
    text::{Decoder, StopMatcher},
};

/// A prompt's tokens are kept by the scheduler, whose list doubles with the first output, and by the reply.
const BYTES_PER_TOKEN: usize = 3 * size_of::<u32>();

/// What the tokenizer and the chat template make of a request.
struct ProcessedInputs {
    prompts: Vec<Encoded>,
    /// Only a chat has one, and a chat comes alone.
    format: Option<OutputFormat>,
    grammar_sources: Vec<Result<String, String>>,
    bad_words: Vec<TokenSequence>,
}

impl Engine {
    pub(super) async fn submit(
        &self,
        mut request: Request,
        mut sampling: proto::Sampling,
        choice: Choice,
        permits: Vec<Permit>,
        reservation: &Arc<Reservation>,
        arrived: Instant,
    ) -> Result<Vec<Generation>, Error> {
        let (dialect, limits, constraint) = (request.dialect, &self.info.limits, request.constraint());
        let (num_samples, bytes) =
            (permits.len() / request.prompts.len(), request.prompts.iter().map(Prompt::size).sum());
        let options = request.encode_options();
        // A prompt that may have images comes alone.
        let images = self.read_images(&mut request.prompts[0], options, request.cache_salt.as_deref()).await?;
        let (size, work) = (request.size(), self.processing(&mut request, &images));
        let (inputs, permits) = self.on_pool(permits, size, dialect.prompt, work).await?;
        let ProcessedInputs { prompts, format, grammar_sources, bad_words } = inputs;
        sampling.bad_words.extend(bad_words);
        self.check_some_token_is_allowed(&sampling)?;
        if dialect.takes_model_defaults {
            request.stop.extend_from_slice(&limits.sampling_defaults.stop_strings);
        }
        let fit = |Encoded { ids, images, .. }: &Encoded| {
            dialect.check_prompt(ids, limits, self.info.shard.vocab_size)?;
            self.room_beside_images(dialect.prompt, images, ids.len(), request.room_after(ids.len(), limits)?)
        };
        let rooms: Vec<_> = prompts.iter().map(fit).collect::<Result<_, Error>>()?;
        let prompt_tokens = prompts.iter().map(|prompt| prompt.ids.len()).sum();
        reservation.extend(reply_bytes(&request, &sampling, num_samples, (bytes, prompt_tokens), &rooms)?)?;
        let sequence_memory = self.sequence_memory.reserve(num_samples * prompt_tokens * BYTES_PER_TOKEN)?;
        let mut guides = match constraint {
            Some(field) => self.guides(field, grammar_sources, format.as_ref(), permits.len()).await?,
            None => Vec::new(),
        };

        let (traceparent, salt) = (telemetry::traceparent(), request.cache_salt.as_deref().map(Arc::from));
        let mut jobs = Vec::new();
        for (Encoded { ids: prompt, images: placements, was_truncated }, room) in prompts.into_iter().zip(rooms) {
            let (placed, keys) = self.encode_images(dialect.prompt, &images, placements).await?;
            let adapter = choice.adapter.as_ref().map(|adapter| adapter.id);
            let first_seed = request.sampling.seed.unwrap_or_else(rand::random);
            jobs.extend((0..num_samples as u64).map(|copy| {
                let job = Job {
                    request: scheduler::Request {
                        id: self.next_id.fetch_add(1, Ordering::Relaxed),
                        tokens: prompt.clone(),
                        prompt_length: prompt.len(),
                        max_new_tokens: room.max(1),
                        ignore_eos: request.ignore_eos,
                        scored: request.score_prompt.then_some(0),
                        extra_keys: scheduler::ExtraKeys { salt: salt.clone(), adapter, images: keys.clone() },
                    },
                    inputs: Inputs { adapter: choice.adapter.clone(), images: placed.clone() },
                    sampling: proto::Sampling { seed: first_seed.wrapping_add(copy), ..sampling.clone() },
                    guide: guides.pop(),
                    traceparent: traceparent.clone(),
                };
                (job, was_truncated, room)
            }));
        }
        jobs.iter().try_for_each(|(job, ..)| self.replicas.check_denylist(job)).map_err(|why| {
            METRICS.requests.inc();
            METRICS.count_failure("generation");
            Error::Generation(why)
        })?;

        let stop_token_ids: Arc<[u32]> = sampling.stop_token_ids.as_slice().into();
        let generations = jobs.into_iter().zip(permits).map(|((job, was_truncated, room), permit)| {
            self.lengths.input.observe(job.request.prompt_length as f64);
            self.lengths.max_new.observe(room as f64);
            let accepted = Accepted {
                request_id: RequestId::current(),
                model: choice.name.clone(),
                prompt_length: job.request.prompt_length,
                was_truncated,
                wants_tokens: room > 0,
                seed: (sampling.temperature > 0.0).then_some(job.sampling.seed),
                parameters: report::parameters(&sampling, room, request.stop.len(), constraint.is_some()),
                arrived,
                queued: Instant::now(),
                lengths: self.lengths,
                reservation: reservation.clone(),
                _sequence_memory: sequence_memory.clone(),
            };
            let (ids, new_text) = (job.request.tokens.clone(), Decoder::for_new_text(self.processor.tokenizer.clone()));
            let detokenizer = Detokenizer {
                decoder: match self.info.shard.is_encoder_decoder {
                    true => new_text.clone(),
                    false => Decoder::new(self.processor.tokenizer.clone(), &ids),
                },
                stops: StopMatcher::new(request.stop.clone(), request.stop_mode),
                stop_token_ids: stop_token_ids.clone(),
                skip_special_tokens: request.skip_special_tokens,
                min_tokens: sampling.min_new_tokens,
                parser: format.as_ref().map(OutputFormat::parser),
            };
            let prompt = Tokens { decoder: new_text, ids, scores: Vec::new(), is_cut: false };
            Generation::new(accepted, prompt, detokenizer, (self.replicas.submit(job), permit))
        });
        Ok(generations.collect())
    }

    fn check_some_token_is_allowed(&self, sampling: &proto::Sampling) -> Result<(), Error> {
        if sampling.allowed_token_ids.is_empty() {
            return Ok(());
        }
        let words = sampling.bad_words.iter().filter(|word| word.ids.len() == 1).map(|word| &word.ids[0]);
        let ends = sampling.stop_token_ids.iter().chain(&self.info.shard.eos_token_ids);
        let barred: HashSet<_> = words.chain(ends.filter(|_| sampling.min_new_tokens > 0)).collect();
        if sampling.allowed_token_ids.iter().any(|id| *id < self.processor.tokenizer.size() && !barred.contains(id)) {
            return Ok(());
        }
        let problem = "leaves no token: each is a bad word, would end the output too early, or has no text";
        Err(Error::invalid("allowed_token_ids", problem))
    }

    /// Takes from the request what has to be read on the pool.
    fn processing(
        &self,
        request: &mut Request,
        images: &[RequestImage],
    ) -> impl FnOnce(&InputProcessor) -> Result<ProcessedInputs, Error> + Send + use<> {
        let (options, expansions) =
            (request.encode_options(), Vec::from_iter(images.iter().map(|it| it.expansion.clone())));
        let keep = request.kept_tokens(&self.info.limits);
        let most = keep.is_none().then_some(self.info.limits.max_input_tokens as usize);
        let (given, words) = (mem::take(&mut request.prompts), mem::take(&mut request.sampling.bad_words));
        let grammar = request.grammar.take();
        move |processor| {
            // A schema is copied as its grammar is written out.
            check_fits(Use::Tokenizing, grammar.as_ref().map_or(0, |grammar| 2 * grammar.size()))?;
            let (mut prompts, mut format, mut bad_words) = (Vec::new(), None, Vec::new());
            for prompt in given {
                let mut encoded;
                (encoded, format) = processor.ids(prompt, &expansions, options, most)?;
                processor.truncate(&mut encoded, keep.unwrap_or(usize::MAX));
                prompts.push(encoded);
            }
            for word in words {
                bad_words.extend(processor.spellings(&word, "bad_words")?.into_iter().map(|ids| TokenSequence { ids }));
            }
            let grammar_sources = format.as_mut().unwrap_or(&mut OutputFormat::default()).constrain(grammar.as_ref());
            Ok(ProcessedInputs { prompts, format, grammar_sources, bad_words })
        }
    }
}

/// What the reply will hold of the prompts. One that is sure to grow too large is refused now.
fn reply_bytes(
    request: &Request,
    sampling: &proto::Sampling,
    num_samples: usize,
    (prompt_bytes, prompt_tokens): (usize, usize),
    rooms: &[usize],
) -> Result<usize, Error> {
    let each = Scores::bytes_each(sampling.top_n as usize);
    let echoed = if request.echo { prompt_bytes.max(prompt_tokens * 2 * size_of::<u32>()) } else { 0 };
    let held =
        request.kept_bytes + num_samples * (echoed + if request.score_prompt { prompt_tokens * each } else { 0 });
    let least = if request.ignore_eos { usize::MAX } else { sampling.min_new_tokens as usize };
    let outputs: usize = rooms.iter().map(|room| least.min(*room)).sum();
    let needed = held + if sampling.top_n > 0 { num_samples * outputs * each } else { 0 };
    if needed > MAX_REQUEST_BYTES {
        let problem = format!(
            "would need {} MiB for its reply, and the limit is {}. Ask for fewer prompts, choices or logprobs at once",
            needed.div_ceil(1 << 20),
            MAX_REQUEST_BYTES >> 20
        );
        return Err(Error::invalid(request.dialect.prompt, problem));
    }
    Ok(held)
}
