//! The Walsh-Hadamard transform of a group.
//!
//! Applied to both sides of a product, it changes the result only by a constant factor. But it spreads each outlier over
//! its whole group, which leaves weights and activations close to normally distributed. So large groups lose little, one
//! table of levels suits all weights, and a byte is enough for an activation.

use super::SEGMENT;
use crate::simd::{Integers, Simd};

/// Doing it twice multiplies the values by `GROUP`. Each stage pairs values twice as far apart as the last did.
#[inline(always)]
pub fn rotate<I: Integers, const GROUP: usize>(integers: I, values: &mut [f32; GROUP]) {
    let (simd, lanes) = (integers.simd(), I::Simd::LANES);
    let (mut vectors, count) = ([simd.splat(0.0); SEGMENT / 8], GROUP / lanes);
    for index in 0..count {
        vectors[index] = integers.rotate_lanes(simd.load(&values[index * lanes..]));
    }
    for stage in 0..count.ilog2() {
        for pair in 0..count / 2 {
            let first = pair + (pair >> stage << stage);
            let (a, b) = (vectors[first], vectors[first + (1 << stage)]);
            vectors[first] = simd.mul_add(b, simd.splat(1.0), a);
            vectors[first + (1 << stage)] = simd.mul_add(b, simd.splat(-1.0), a);
        }
    }
    for index in 0..count {
        simd.store(vectors[index], &mut values[index * lanes..]);
    }
}
