//! Top-k, top-p, min-p and typical-p. Each finds a threshold without sorting, and keeps whatever ties with it.

use super::SamplingParams;
use crate::{
    math::{max, sum, sum_pairs},
    memory::LINE,
};

/// `logits` are at most 0, and `odds` are their exponentials. Dropped tokens get minus infinity and 0. `spare` is
/// three times as long as either.
#[inline(always)]
pub(super) fn apply(params: &SamplingParams, logits: &mut [f32], odds: &mut [f32], spare: &mut [f32]) {
    let (keys, spare) = spare.split_at_mut(logits.len());
    if (1..logits.len()).contains(&params.top_k) {
        let least = threshold(logits, odds, |_| 1.0, params.top_k as f32, spare);
        keep(logits, odds, |_, logit, _| logit >= least);
    }
    if params.top_p < 1.0 {
        let least = threshold(logits, odds, |odds| odds, params.top_p * sum(odds), spare);
        keep(logits, odds, |_, logit, _| logit >= least);
    }
    if params.min_p > 0.0 {
        let least = params.min_p.min(1.0);
        keep(logits, odds, |_, _, odds| odds >= least);
    }
    if params.typical_p < 1.0 {
        // A token is typical when its surprise is near the entropy, that is, when its logit is near the mean logit.
        let total = sum(odds);
        let mean = sum_pairs(logits, odds, |logit, odds| if odds > 0.0 { logit * odds } else { 0.0 }) / total;
        keys.iter_mut().zip(&*logits).for_each(|(key, logit)| *key = -(logit - mean).abs());
        let least = threshold(keys, odds, |odds| odds, params.typical_p * total, spare);
        keep(logits, odds, |token, _, _| keys[token] >= least);
    }
}

/// The highest key at which the weight of all keys from there up reaches `target`. Keys are at most 0.
#[inline(always)]
fn threshold(keys: &[f32], odds: &[f32], weight: impl Fn(f32) -> f32, target: f32, spare: &mut [f32]) -> f32 {
    macro_rules! reaches {
        ($keys:expr, $odds:expr, $least:expr) => {
            sum_pairs($keys, $odds, |key, odds| if key >= $least { weight(odds) } else { 0.0 }) >= target
        };
    }
    // Few tokens are likely, so a few passes over all of them leave a short list for the many passes below.
    let mut floor = f32::NEG_INFINITY;
    for least in [-4.0, -6.0, -9.0, -14.0, -22.0] {
        if reaches!(keys, odds, least) {
            floor = least;
            break;
        }
    }
    let (keys, odds) = shortlist(keys, odds, floor, spare);

    // Magnitudes are in the order of their bits, so bisecting on those ends within 31 passes.
    let (mut low, mut high) = (max(keys).abs().to_bits(), floor.abs().to_bits());
    while low < high {
        let middle = low + (high - low) / 2;
        let least = -f32::from_bits(middle);
        if reaches!(keys, odds, least) { high = middle } else { low = middle + 1 }
    }
    -f32::from_bits(high)
}

/// The keys from `floor` up, and their odds.
#[inline(always)]
fn shortlist<'a>(keys: &[f32], odds: &[f32], floor: f32, spare: &'a mut [f32]) -> (&'a [f32], &'a [f32]) {
    let (kept_keys, kept_odds) = spare.split_at_mut(keys.len());
    let ((key_lines, key_rest), (odds_lines, odds_rest)) = (keys.as_chunks::<LINE>(), odds.as_chunks::<LINE>());
    let mut count = 0;
    let mut take = |keys: &[f32], odds: &[f32]| {
        for (&key, &odds) in keys.iter().zip(odds) {
            (kept_keys[count], kept_odds[count]) = (key, odds);
            count += usize::from(key >= floor);
        }
    };
    for (keys, odds) in key_lines.iter().zip(odds_lines) {
        if keys.iter().fold(false, |any, &key| any | (key >= floor)) {
            take(keys, odds);
        }
    }
    take(key_rest, odds_rest);
    (&kept_keys[..count], &kept_odds[..count])
}

/// Drops the tokens for which `kept(token, logit, odds)` is false.
#[inline(always)]
fn keep(logits: &mut [f32], odds: &mut [f32], kept: impl Fn(usize, f32, f32) -> bool) {
    for (token, (logit, odds)) in logits.iter_mut().zip(odds).enumerate() {
        (*logit, *odds) = if kept(token, *logit, *odds) { (*logit, *odds) } else { (f32::NEG_INFINITY, 0.0) };
    }
}
