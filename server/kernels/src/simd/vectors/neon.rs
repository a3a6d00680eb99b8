//! NEON.

use std::arch::aarch64::*;

use super::{Pairs, Vectors};
use crate::simd::Neon;

impl Vectors for Neon {
    type Fused = Pairs;

    /// The rows of a tile share the parting of `words`, so a product takes as many instructions as in float32.
    #[inline(always)]
    fn add_pairs(self, word: Self::Vector, words: Self::Vector, sums: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves the feature.
        unsafe {
            let word = vreinterpretq_s16_f32(word[0]);
            let (a, b) = (vreinterpretq_s16_f32(words[0]), vreinterpretq_s16_f32(words[1]));
            let (firsts, seconds) = (vuzp1q_s16(a, b), vuzp2q_s16(a, b));
            let low = vmlal_laneq_s16::<0>(vreinterpretq_s32_f32(sums[0]), vget_low_s16(firsts), word);
            let high = vmlal_high_laneq_s16::<0>(vreinterpretq_s32_f32(sums[1]), firsts, word);
            [
                vreinterpretq_f32_s32(vmlal_laneq_s16::<1>(low, vget_low_s16(seconds), word)),
                vreinterpretq_f32_s32(vmlal_high_laneq_s16::<1>(high, seconds, word)),
            ]
        }
    }
}
