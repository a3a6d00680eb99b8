//! Products with bfloat16 weights on dot products of 16-bit integers, which have twice the rate of float32.
//!
//! A sum is cut into *spans*. In each, a row of inputs and a column of weights are integers under a scale of their own.
//! The scales bound the Euclidean norms of both, and so their dot product, which therefore is exact in 32 bits. That
//! leaves an input about 12 bits, where bfloat16 has 8. The spans' sums are scaled and added in float32, in order.

mod inputs;
mod panels;
#[cfg(test)]
mod tests;
mod vnni;

pub use self::{
    inputs::{SPAN_LINES, round_inputs},
    panels::Int16Panels,
    vnni::{Tile, Vnni},
};

/// The steps of a sum that share their scales. The last span may be shorter.
pub const SPAN: usize = 256;
/// As many inputs fill a cache line.
const BLOCK: usize = 32;
const SPAN_BLOCKS: usize = SPAN / BLOCK;
/// The columns of a panel.
const PANEL: usize = 32;

/// The largest norms before rounding, which adds at most `sqrt(SPAN) / 2`. They stay under 2^15 and 2^16.
const INPUT_NORM: f64 = 32_750.0;
const WEIGHT_NORM: f64 = 65_500.0;

/// Adding this to a smaller number rounds it, and leaves the integer in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// In float64 no square overflows or vanishes.
#[inline(always)]
fn norm(values: &[f32; SPAN]) -> f64 {
    let mut sums = [0.0; 32];
    for values in values.as_chunks::<32>().0 {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum = f64::from(value).mul_add(value.into(), *sum);
        }
    }
    let sums: [f64; 8] =
        std::array::from_fn(|lane| (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24]));
    sums.iter().sum::<f64>().sqrt()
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
