//! Products with bfloat16 weights on dot products of 16-bit integers, which have twice the rate of float32.
//!
//! A sum is cut into *spans*. In each, a row of inputs and a column of weights are integers under a scale of their own.
//! The scales bound the Euclidean norms of both, and so their dot product, which therefore is exact in 32 bits. That
//! leaves an input about 12 bits, where bfloat16 has 8. The spans' sums are scaled and added in float32, in order.

mod inputs;
mod instructions;
mod panels;
mod product;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    inputs::{SPAN_LINES, round_inputs, round_remainders},
    instructions::{Int16Dots, Words, dispatch_words},
    panels::Int16Panels,
    product::{DECODED_LINES, Decoded, Tile, multiply_few, part_bytes},
};
use crate::math::sum_pairs;

/// The steps of a sum that share their scales. The last span may be shorter.
pub const SPAN: usize = 256;
/// As many inputs fill a cache line.
const BLOCK: usize = 32;
const SPAN_BLOCKS: usize = SPAN / BLOCK;

/// The largest norms before rounding, which adds at most `sqrt(SPAN) / 2`. They stay under 2^15 and 2^16.
const INPUT_NORM: f32 = 32_750.0;
const WEIGHT_NORM: f32 = 65_500.0;
/// Weights stay under 2^14 too, so that an input and a weight can be added in 16 bits.
const LARGEST_INPUT: f32 = 16_380.0;

/// Adding this to a smaller number rounds it, and leaves the integer in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The largest magnitude, and the Euclidean norm as a multiple of it, so that no square overflows or vanishes.
#[inline(always)]
fn measure(values: &[f32; SPAN]) -> (f32, f32) {
    // Compared as bits, so that a NaN wins.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let inverse = largest.max(f32::MIN_POSITIVE).recip();
    (largest, sum_pairs(values, values, |value, _| (value * inverse) * (value * inverse)).sqrt())
}

/// Calls `work(span, values)`. The last span is padded with zeros.
#[inline(always)]
fn for_each_span<T: Copy + Default>(values: &[T], mut work: impl FnMut(usize, &[T; SPAN])) {
    let (whole, rest) = values.as_chunks();
    for (span, values) in whole.iter().enumerate() {
        work(span, values);
    }
    if !rest.is_empty() {
        let mut padded = [T::default(); SPAN];
        padded[..rest.len()].copy_from_slice(rest);
        work(whole.len(), &padded);
    }
}
