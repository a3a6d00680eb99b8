//! Rounding a head to integers with one scale.

use crate::simd::vectors::{ROUND, Vectors};
use crate::{cache::Storage, simd::larger};

/// The dot product of two vectors of this length fits in 32 bits, with room for the rounding of 4,096 dimensions.
const LONGEST: f32 = 46_300.0;
/// Above zero, and large enough for numbers whose squares underflow.
const SMALLEST_SCALE: f32 = 1e-18;

#[derive(Default)]
pub struct Sizes {
    length: f32,
    largest: f32,
}

impl Sizes {
    /// Of whole vectors of numbers.
    #[inline(always)]
    pub fn of<S: Vectors>(simd: S, numbers: &[f32]) -> Self {
        let (mut sum, mut best) = (simd.splat(0.0), simd.splat(0.0));
        for part in numbers.chunks_exact(S::LANES) {
            let squares = simd.times(simd.load(part), simd.load(part));
            (sum, best) = (simd.plus(sum, squares), simd.larger(best, squares));
        }
        Self { length: simd.sum_of_lanes(sum).sqrt(), largest: simd.largest_lane(best).sqrt() }
    }

    #[inline(always)]
    pub fn are_finite(&self) -> bool {
        self.length.is_finite()
    }

    #[inline(always)]
    pub fn scale_by_largest(&self, storage: Storage) -> f32 {
        larger(SMALLEST_SCALE, self.largest * (1.0 / storage.largest()))
    }
}

/// The Walsh-Hadamard transform of each `group`, which multiplies the product of a query and a key by that number.
///
/// A few channels of a key are far larger than the rest, and would set its scale. This spreads them over the group.
#[inline(always)]
pub fn hadamard(head: &mut [f32], group: usize) {
    #[inline(always)]
    fn stage(head: &mut [f32], distance: usize) {
        for part in head.chunks_exact_mut(2 * distance) {
            let (first, second) = part.split_at_mut(distance);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    for power in 0..group.ilog2() {
        // Runs that are shorter than a few vectors are only vectorized if their length is a constant.
        match power {
            0 => stage(head, 1),
            1 => stage(head, 2),
            2 => stage(head, 4),
            3 => stage(head, 8),
            4 => stage(head, 16),
            _ => stage(head, 1 << power),
        }
    }
}

/// Turns a query or key, padded with zeros, into `words` pairs of integers that fit `storage`, and returns their scale.
///
/// The scale is NaN if any number is not finite.
#[inline(always)]
pub fn round_pairs<S: Vectors>(simd: S, head: &mut [f32], words: usize, storage: Storage) -> f32 {
    let sizes = Sizes::of(simd, head);
    let scale = larger(sizes.scale_by_largest(storage), sizes.length * (1.0 / LONGEST));
    let (factor, round) = (simd.splat(1.0 / scale), simd.splat(ROUND));
    for start in (0..words).step_by(S::LANES) {
        let low = simd.mul_add(simd.load(&head[start..]), factor, round);
        let high = simd.mul_add(simd.load(&head[words + start..]), factor, round);
        simd.store(simd.pair_up(low, high), &mut head[start..]);
    }
    if sizes.are_finite() { scale } else { f32::NAN }
}
