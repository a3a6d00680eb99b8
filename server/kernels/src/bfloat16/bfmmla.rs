//! Arm's BFMMLA, which adds four steps to the sums of two rows and two columns.

use std::{
    arch::{aarch64::*, asm},
    array::from_fn,
};

use half::bf16;

use super::{Ahead, BLOCK, Dots, PART, Tile, Weights, words::Words};
use crate::{
    simd::{Neon, Simd},
    tile::with_rows,
};

const ROW_PAIRS: usize = Neon::TILE_ROWS / 2;
const COLUMN_PAIRS: usize = Neon::PANEL / 2;

/// Holding one proves that the processor has the instruction.
#[derive(Debug, Clone, Copy)]
pub struct Bfmmla(Neon);

impl Bfmmla {
    pub(super) fn detect(simd: Neon) -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("bf16").then_some(Self(simd))
    }

    /// A last row without a partner is paired with itself.
    #[inline(always)]
    fn multiply_rows<const ROWS: usize>(self, tile: Tile, weights: Weights, ahead: Ahead) {
        let inputs = bytemuck::cast_slice::<_, [bf16; BLOCK]>(tile.inputs);
        let inputs = &inputs.as_chunks::<ROWS>().0[..weights.blocks()];
        let rows_of = |pair: usize| [2 * pair, (2 * pair + 1).min(ROWS - 1)];
        let out = &mut tile.sums.as_chunks_mut::<2>().0[..ROWS * COLUMN_PAIRS];
        let mut sums = [[bytemuck::cast([0.0f32; 4]); COLUMN_PAIRS]; ROW_PAIRS];
        if !tile.is_first {
            for (pair, sums) in sums[..ROWS.div_ceil(2)].iter_mut().enumerate() {
                *sums = from_fn(|columns| bytemuck::cast(rows_of(pair).map(|row| out[row * COLUMN_PAIRS + columns])));
            }
        }
        weights.for_each_group::<_, _, ROWS, false>(
            self.0,
            ahead,
            inputs,
            #[inline(always)]
            |inputs, part, half, words| {
                let weights: [uint16x8_t; COLUMN_PAIRS / 2] = bytemuck::cast(words);
                for (pair, sums) in sums[..ROWS.div_ceil(2)].iter_mut().enumerate() {
                    let x = bytemuck::cast(rows_of(pair).map(|row| inputs[row].as_chunks::<PART>().0[part]));
                    for (sums, weights) in sums[half * COLUMN_PAIRS / 2..].iter_mut().zip(weights) {
                        *sums = self.add_product(*sums, x, weights);
                    }
                }
            },
        );
        for (row, out) in out.chunks_exact_mut(COLUMN_PAIRS).enumerate() {
            for (out, sums) in out.iter_mut().zip(sums[row / 2]) {
                *out = bytemuck::cast::<_, [[f32; 2]; 2]>(sums)[row % 2];
            }
        }
    }

    #[inline(always)]
    fn add_product(self, mut sums: float32x4_t, inputs: uint16x8_t, weights: uint16x8_t) -> float32x4_t {
        // SAFETY: `self` proves the feature, and the assembly touches only the registers named. The intrinsic is not stable.
        unsafe {
            asm!(
                ".arch_extension bf16",
                "bfmmla {:v}.4s, {:v}.8h, {:v}.8h",
                inout(vreg) sums, in(vreg) inputs, in(vreg) weights,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

impl Words for Neon {
    type Words = [uint16x8_t; 2];

    #[inline(always)]
    fn load_words(self, from: &[bf16]) -> Self::Words {
        bytemuck::cast::<[bf16; Self::PANEL], _>(*from.first_chunk().expect("a whole vector"))
    }
}

impl Dots for Bfmmla {
    type Simd = Neon;
    const TILE_ROWS: usize = Neon::TILE_ROWS;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn place(step: usize, column: usize) -> usize {
        column * PART + step
    }

    /// To the nearest, and to even at a tie. Unlike the library's rounding, it has no branch.
    #[inline(always)]
    fn narrow(self, inputs: &[f32; BLOCK]) -> [bf16; BLOCK] {
        from_fn(|step| {
            let bits = inputs[step].to_bits();
            let rounded = if inputs[step].is_nan() { bits | 0x40_0000 } else { bits + 0x7fff + (bits >> 16 & 1) };
            bf16::from_bits((rounded >> 16) as u16)
        })
    }

    #[inline(always)]
    fn multiply(self, tile: Tile, weights: Weights, ahead: Ahead) {
        let simd = self.0;
        with_rows!(simd: Neon, tile.rows, |ROWS| self.multiply_rows::<ROWS>(tile, weights, ahead));
    }
}
