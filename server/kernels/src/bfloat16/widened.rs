//! The exact arithmetic: weights are widened in registers, and each sum is a float32 chain over its steps.

use half::bf16;

use super::{Ahead, BLOCK, Dots, PART, Tile, Weights, apart};
use crate::{
    Element,
    simd::Words,
    tile::{Sums, with_rows},
};

#[derive(Clone, Copy)]
pub struct Widened<S>(pub S);

impl<S: Words> Dots for Widened<S> {
    type Simd = S;
    type Input = f32;
    const TILE_ROWS: usize = S::TILE_ROWS;
    const TILES_TO_DECODE_ONCE: usize = 6;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn place(step: usize, column: usize) -> usize {
        step * S::PANEL + bf16::place(column, S::PANEL)
    }

    #[inline(always)]
    fn narrow(self, inputs: &[f32; BLOCK]) -> [f32; BLOCK] {
        *inputs
    }

    #[inline(always)]
    fn multiply(self, tile: Tile, weights: Weights, ahead: Ahead) {
        let simd = self.0;
        apart(|| with_rows!(simd: S, tile.rows, |ROWS| multiply::<S, ROWS>(simd, tile, weights, ahead)));
    }
}

#[inline(always)]
fn multiply<S: Words, const ROWS: usize>(simd: S, tile: Tile, weights: Weights, ahead: Ahead) {
    let inputs = &bytemuck::cast_slice::<_, [f32; BLOCK]>(&tile.inputs[..2 * ROWS * weights.blocks()])
        .as_chunks::<ROWS>()
        .0[..weights.blocks()];
    let mut sums = if tile.is_first { Sums::<S, ROWS>::zero(simd) } else { Sums::load(simd, tile.sums, S::PANEL) };
    weights.for_each_group(
        simd,
        ahead,
        #[inline(always)]
        |block, part, half, words| {
            for (step, words) in (part * PART + 2 * half..).zip(words) {
                let [left, right] = simd.widen(words);
                for (sums, inputs) in sums.0.iter_mut().zip(&inputs[block]) {
                    let x = simd.splat(inputs[step]);
                    *sums = [simd.pin(simd.mul_add(x, left, sums[0])), simd.pin(simd.mul_add(x, right, sums[1]))];
                }
            }
        },
    );
    sums.store(simd, tile.sums, S::PANEL);
}
