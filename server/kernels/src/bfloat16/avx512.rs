//! AVX-512 BF16, whose instruction adds two steps to each of 16 sums.

use std::{arch::x86_64::*, mem::transmute};

use half::bf16;

use super::{Ahead, BLOCK, Dots, Tile, Weights, apart, enter, place_in_pairs};
use crate::{
    simd::{Avx512, Simd, Words},
    tile::Sums,
};

/// Holding one proves that the processor has the instructions.
#[derive(Debug, Clone, Copy)]
pub struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub(super) fn detect(simd: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self(simd))
    }

    #[inline(always)]
    fn multiply_rows<const ROWS: usize>(self, tile: Tile, weights: Weights, ahead: Ahead) {
        let simd = self.0;
        let inputs = &tile.inputs.as_chunks::<ROWS>().0[..weights.blocks()];
        let mut sums =
            if tile.is_first { Sums::<_, ROWS>::zero(simd) } else { Sums::load(simd, tile.sums, Avx512::PANEL) };
        weights.for_each_group(
            simd,
            ahead,
            #[inline(always)]
            |block, part, half, words| {
                for (sums, line) in sums.0.iter_mut().zip(&inputs[block]) {
                    // Two inputs are as wide as a float32.
                    let pair = simd.splat(line.0[2 * part + half]);
                    *sums = [self.add_dots(sums[0], words[0], pair), self.add_dots(sums[1], words[1], pair)];
                }
            },
        );
        sums.store(simd, tile.sums, Avx512::PANEL);
    }

    #[inline(always)]
    fn add_dots(self, sums: __m512, weights: __m512i, inputs: __m512) -> __m512 {
        // SAFETY: `self` proves the feature, and any bits are a valid vector.
        self.0.pin(unsafe {
            _mm512_dpbf16_ps(sums, transmute::<__m512i, __m512bh>(weights), transmute::<__m512, __m512bh>(inputs))
        })
    }
}

impl Dots for Avx512Bf16 {
    type Simd = Avx512;
    type Input = bf16;
    const TILE_ROWS: usize = 12;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn place(step: usize, column: usize) -> usize {
        place_in_pairs(step, column, Avx512::PANEL)
    }

    #[inline(always)]
    fn narrow(self, inputs: &[f32; BLOCK]) -> [bf16; BLOCK] {
        let (low, high) = (self.0.load(inputs), self.0.load(&inputs[Avx512::LANES..]));
        // SAFETY: `self` proves the feature, and any bits are valid bfloat16.
        unsafe { transmute::<__m512bh, [bf16; BLOCK]>(_mm512_cvtne2ps_pbh(high, low)) }
    }

    #[inline(always)]
    fn multiply(self, tile: Tile, weights: Weights, ahead: Ahead) {
        macro_rules! for_heights {
            ($($rows:literal)*) => {
                match tile.rows {
                    $($rows => enter!(self, self.multiply_rows::<$rows>(tile, weights, ahead)),)*
                    rows => unreachable!("a tile of {rows} rows"),
                }
            };
        }
        apart(|| for_heights!(1 2 3 4 5 6 7 8 9 10 11 12));
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }
}
