//! From logits to tokens and logprobs. Each row is one task, and depends on nothing but its own request.

mod adjust;
mod bans;
mod filter;
mod noise;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use adjust::Watermark;

use crate::{
    Cpu,
    math::{exp, max, sum, sum_pairs},
    memory::{Disjoint, Scratch},
    simd::{Simd, dispatch},
};

/// The fields of the protocol's `Sampling`, which says what each means.
pub struct SamplingParams {
    pub watermark: Option<Watermark>,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    pub min_new_tokens: usize,
    pub stop_token_ids: Vec<u32>,
    /// In rising order, and each once.
    pub allowed_token_ids: Vec<u32>,
    pub bad_words: Vec<Vec<u32>>,
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub seed: u64,
    pub top_n: usize,
    pub raw_logprobs: bool,
}

pub struct Vocabulary {
    /// Ids from here on are padding that the tokenizer does not know.
    pub known: usize,
    pub end_ids: Vec<u32>,
}

/// A request for the token that follows `tokens`.
pub struct SampleRequest<'a> {
    pub params: &'a SamplingParams,
    pub tokens: &'a [u32],
    pub prompt_length: usize,
    /// A bitset of the ids that may be sampled.
    pub allowed: Option<&'a [u8]>,
    /// A guess at that token. The next request follows on from it, and its output is not read if the guess is wrong.
    pub draft: Option<u32>,
}

pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    /// The likeliest tokens and their logprobs, best first.
    pub top: Vec<(u32, f32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    NotFinite,
    NothingAllowed,
    /// It was not sampled, because a draft before it was rejected.
    Skipped,
}

pub type SamplerOutput = Result<Scored, Fault>;

/// Samples a token from each row of `logits`, which are used up.
pub fn sample(
    cpu: &mut Cpu,
    logits: &mut [f32],
    vocabulary: &Vocabulary,
    requests: &[SampleRequest],
) -> Vec<SamplerOutput> {
    let isa = cpu.isa;
    // Threads take the positions of a sequence at once, so this only saves the work that has not begun.
    let rejected: Vec<AtomicBool> = requests.iter().map(|_| AtomicBool::new(false)).collect();
    map_rows(cpu, logits, requests.len(), |row, logits, scratch| {
        let mut drafts_before = (0..row).rev().take_while(|&earlier| requests[earlier].draft.is_some());
        if drafts_before.any(|earlier| rejected[earlier].load(Relaxed)) {
            return Err(Fault::Skipped);
        }
        let output = dispatch!(isa, |simd| sample_row(simd, logits, vocabulary, &requests[row], scratch));
        rejected[row].store(output.as_ref().ok().map(|scored| scored.token) != requests[row].draft, Relaxed);
        output
    })
}

/// The model's own logprob of a given token in each row of `logits`, which are used up.
pub fn score(cpu: &mut Cpu, logits: &mut [f32], tokens: &[u32], top_n: usize) -> Vec<SamplerOutput> {
    let isa = cpu.isa;
    map_rows(cpu, logits, tokens.len(), |row, logits, scratch| {
        dispatch!(isa, |simd| {
            check_finite(logits)?;
            Ok(score_row(simd, logits, scratch.floats(logits.len()), tokens[row] as usize, top_n))
        })
    })
}

fn map_rows(
    cpu: &mut Cpu,
    logits: &mut [f32],
    rows: usize,
    work: impl Fn(usize, &mut [f32], &mut Scratch) -> SamplerOutput + Sync,
) -> Vec<SamplerOutput> {
    let width = logits.len() / rows.max(1);
    let logits = Disjoint::new(logits);
    let mut outputs: Vec<SamplerOutput> = (0..rows).map(|_| Err(Fault::Skipped)).collect();
    cpu.pool.for_each_chunk(&mut outputs, 1, |row, output, scratch| {
        // SAFETY: each row is one task.
        output[0] = work(row, unsafe { logits.part(row * width..(row + 1) * width) }, scratch);
    });
    outputs
}

#[inline(always)]
fn sample_row<S: Simd>(
    simd: S,
    logits: &mut [f32],
    vocabulary: &Vocabulary,
    request: &SampleRequest,
    scratch: &mut Scratch,
) -> SamplerOutput {
    let params = request.params;
    check_finite(logits)?;
    let size = logits.len();
    let (odds, spare) = scratch.floats((4 + usize::from(params.raw_logprobs)) * size).split_at_mut(size);
    let (spare, raw) = spare.split_at_mut(3 * size);
    if params.raw_logprobs {
        raw.copy_from_slice(logits);
    }
    adjust::apply(logits, request);
    bans::apply(logits, vocabulary, request);
    let best = max(logits);
    if best == f32::NEG_INFINITY {
        return Err(Fault::NothingAllowed);
    }
    let is_greedy = params.temperature == 0.0;
    let token = if is_greedy {
        first_equal(logits, best)
    } else {
        exponentiate(simd, logits, best, params.temperature, odds);
        filter::apply(params, logits, odds, spare);
        noise::gumbel_max(odds, params.seed, request.tokens.len())
    };
    if params.raw_logprobs {
        return Ok(score_row(simd, raw, odds, token, params.top_n));
    }
    if is_greedy {
        exponentiate(simd, logits, best, 1.0, odds);
    }
    Ok(describe(logits, odds, token, params.top_n))
}

#[inline(always)]
fn score_row<S: Simd>(simd: S, logits: &mut [f32], odds: &mut [f32], token: usize, top_n: usize) -> Scored {
    exponentiate(simd, logits, max(logits), 1.0, odds);
    describe(logits, odds, token, top_n)
}

#[inline(always)]
fn check_finite(logits: &[f32]) -> Result<(), Fault> {
    // Zero times an infinity or a NaN is NaN.
    if sum_pairs(logits, logits, |logit, _| logit * 0.0) == 0.0 { Ok(()) } else { Err(Fault::NotFinite) }
}

/// Moves the best logit to zero before dividing, so that no temperature is too small.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, logits: &mut [f32], best: f32, temperature: f32, odds: &mut [f32]) {
    for (logit, odds) in logits.iter_mut().zip(odds) {
        *logit = (*logit - best) / temperature;
        *odds = exp(simd, *logit);
    }
}

#[inline(always)]
fn first_equal(logits: &[f32], best: f32) -> usize {
    // A search that may stop anywhere does not vectorize, so find the stretch first.
    const STRETCH: usize = 256;
    let mut start = 0;
    while !logits[start..logits.len().min(start + STRETCH)].iter().fold(false, |found, &logit| found | (logit == best))
    {
        start += STRETCH;
    }
    start + logits[start..].iter().take_while(|&&logit| logit != best).count()
}

#[inline(always)]
fn describe(logits: &[f32], odds: &[f32], token: usize, top_n: usize) -> Scored {
    let log_total = sum(odds).ln();
    let mut top = likeliest(logits, top_n);
    top.iter_mut().for_each(|(_, logit)| *logit -= log_total);
    Scored { token: token as u32, logprob: logits[token] - log_total, top }
}

/// The `count` largest finite logits. Of equals, the lower id comes first, as in a greedy choice.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top: Vec<(u32, f32)> = Vec::new();
    if count == 0 {
        return top;
    }
    let mut to_beat = f32::NEG_INFINITY;
    for (id, &logit) in (0..).zip(logits) {
        if logit > to_beat {
            top.insert(top.partition_point(|&(_, other)| other >= logit), (id, logit));
            top.truncate(count);
            if top.len() == count {
                to_beat = top[count - 1].1;
            }
        }
    }
    top
}
