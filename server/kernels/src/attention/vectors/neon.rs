//! NEON.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::{Pairs, Vectors};
use crate::simd::Neon;

impl Vectors for Neon {
    type Fused = Pairs;

    /// The rows of a tile share the parting of `words`, so a product takes as many instructions as in float32.
    #[inline(always)]
    fn add_pairs(self, word: Self::Vector, words: Self::Vector, sums: Self::Vector) -> Self::Vector {
        let (word, [a, b], [low, high]): (int16x8_t, [int16x8_t; 2], [int32x4_t; 2]) =
            (cast(word[0]), cast(words), cast(sums));
        // SAFETY: `self` proves the feature.
        unsafe {
            let (firsts, seconds) = (vuzp1q_s16(a, b), vuzp2q_s16(a, b));
            let low = vmlal_laneq_s16::<0>(low, vget_low_s16(firsts), word);
            let high = vmlal_high_laneq_s16::<0>(high, firsts, word);
            cast([
                vmlal_laneq_s16::<1>(low, vget_low_s16(seconds), word),
                vmlal_high_laneq_s16::<1>(high, seconds, word),
            ])
        }
    }
}
