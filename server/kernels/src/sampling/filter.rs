//! Top-k, top-p, min-p and typical-p. Each finds a threshold without sorting, and keeps whatever ties with it.

use super::Settings;
use crate::math::{max, sum, sum_pairs};

/// `logits` are at most 0, and `odds` are their exponentials. Dropped tokens get minus infinity and 0.
#[inline(always)]
pub(super) fn apply(settings: &Settings, logits: &mut [f32], odds: &mut [f32], keys: &mut [f32]) {
    if (1..logits.len()).contains(&settings.top_k) {
        keys.copy_from_slice(logits);
        let least = threshold(keys, odds, |_| 1.0, settings.top_k as f32);
        keep_from(least, keys, logits, odds);
    }
    if settings.top_p < 1.0 {
        keys.copy_from_slice(logits);
        let least = threshold(keys, odds, |odds| odds, settings.top_p * sum(odds));
        keep_from(least, keys, logits, odds);
    }
    if settings.min_p > 0.0 {
        keys.copy_from_slice(odds);
        keep_from(settings.min_p.min(1.0), keys, logits, odds);
    }
    if settings.typical_p < 1.0 {
        // A token is typical when its surprise is near the entropy, that is, when its logit is near the mean logit.
        let total = sum(odds);
        let mean = sum_pairs(logits, odds, |logit, odds| if odds > 0.0 { logit * odds } else { 0.0 }) / total;
        keys.iter_mut().zip(&*logits).for_each(|(key, logit)| *key = -(logit - mean).abs());
        let least = threshold(keys, odds, |odds| odds, settings.typical_p * total);
        keep_from(least, keys, logits, odds);
    }
}

/// The highest key at which the weight of all keys from there up reaches `target`. Keys are at most 0.
#[inline(always)]
fn threshold(keys: &[f32], odds: &[f32], weight: impl Fn(f32) -> f32, target: f32) -> f32 {
    // Magnitudes are in the order of their bits, so bisecting on those ends within 31 passes.
    let (mut low, mut high) = (max(keys).abs().to_bits(), f32::INFINITY.to_bits());
    while low < high {
        let middle = low + (high - low) / 2;
        let least = -f32::from_bits(middle);
        let kept = sum_pairs(keys, odds, |key, odds| if key >= least { weight(odds) } else { 0.0 });
        if kept >= target { high = middle } else { low = middle + 1 }
    }
    -f32::from_bits(low)
}

#[inline(always)]
fn keep_from(least: f32, keys: &[f32], logits: &mut [f32], odds: &mut [f32]) {
    for ((&key, logit), odds) in keys.iter().zip(logits).zip(odds) {
        (*logit, *odds) = if key >= least { (*logit, *odds) } else { (f32::NEG_INFINITY, 0.0) };
    }
}
