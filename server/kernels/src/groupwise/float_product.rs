//! The inner loops of products in float32. Each sum is one chain over the inputs.

use std::ops::Range;

use super::{
    Activations, CHUNK, Levels, QUADS, ROW_STEP, SMALLEST_GROUP, SPAN,
    decoding::{Bytes, Panel, SpanTerms, Terms},
    lanes::{Lanes, Vector, multiply as times},
};
use crate::{Element, simd::Simd, tile::Sums};

/// The bits of a float32 that FP8's are moved to. Its exponent has more bias, which the factor makes up for.
pub const FP8_BITS: u32 = 0x87f0_0000;
pub const FP8_FACTOR: f32 = f32::from_bits((127 + 120) << 23);

type Weights<L> = [[Vector<L>; 2]; CHUNK];

#[inline(always)]
pub fn multiply<L: Lanes>(lanes: L, panel: &Panel, chunks: Range<usize>, x: &Activations, totals: &mut [f32]) {
    let (simd, is_scattered) = (lanes.simd(), panel.block_indices.is_some());
    let mut bytes: Bytes<L> = [[lanes.splat_lanes(0); 2]; QUADS];
    let mut weights: Weights<L> = [[simd.splat(0.0); 2]; CHUNK];
    let mut terms: SpanTerms<L> = [Terms::zero(lanes); _];
    // With scattered blocks each input has terms of its own, which are applied afterwards.
    let unscaled = Terms { scales: [simd.splat(1.0); 2], ..Terms::zero(lanes) };
    for (index, chunk) in chunks.enumerate() {
        panel.decode(lanes, chunk, &mut bytes);
        let mut halves = [&unscaled; 2];
        if !is_scattered {
            if index.is_multiple_of(SPAN) {
                panel.span_terms(lanes, chunk, &mut terms);
            }
            let groups = 1 + usize::from(panel.coding.has_small_groups);
            halves = [&terms[index % SPAN * groups], &terms[index % SPAN * groups + groups - 1]];
        }
        if x.rows == 1 && !is_scattered {
            // One row waits for each addition in turn, and the widening fits in between.
            let (x, mut sums) = (&x.at(0, chunk).as_chunks::<CHUNK>().0[0], f32::load_row(simd, totals));
            widen(
                lanes,
                panel,
                &bytes,
                halves,
                #[inline(always)]
                |k, half, weights| sums[half] = simd.mul_add(simd.splat(x[k % CHUNK]), weights, sums[half]),
            );
            Sums::<L::Simd, 1>([sums]).store(simd, totals, L::Simd::PANEL);
            continue;
        }
        widen(
            lanes,
            panel,
            &bytes,
            halves,
            #[inline(always)]
            |k, half, widened| weights[k % CHUNK][half] = widened,
        );
        if is_scattered {
            for (first, weights) in (chunk * CHUNK..).step_by(terms.len()).zip(weights.chunks_mut(terms.len())) {
                panel.terms(lanes, first, 1, &mut terms);
                for (levels, terms) in weights.iter_mut().zip(&terms) {
                    *levels = [scaled(lanes, levels[0], terms, 0), scaled(lanes, levels[1], terms, 1)];
                }
            }
        }
        for (step, totals) in totals.chunks_mut(ROW_STEP * L::Simd::PANEL).enumerate() {
            let mut rest = (x.at(step, chunk).as_chunks().0, totals);
            if const { L::TILE_ROWS == 8 } {
                rest = add_tiles::<_, 8>(simd, &weights, rest);
            }
            add_tiles::<_, 1>(
                simd,
                &weights,
                add_tiles::<_, 2>(simd, &weights, add_tiles::<_, 4>(simd, &weights, rest)),
            );
        }
    }
}

#[inline(always)]
fn scaled<L: Lanes>(lanes: L, levels: Vector<L>, terms: &Terms<L>, half: usize) -> Vector<L> {
    let simd = lanes.simd();
    simd.mul_add(levels, terms.scales[half], times(simd, terms.offsets[half], simd.splat(-1.0)))
}

/// Calls `put(k, half, weights)` for a chunk's inputs, in their order. `terms` are for its first and its last 16.
#[inline(always)]
fn widen<L: Lanes>(
    lanes: L,
    panel: &Panel,
    bytes: &Bytes<L>,
    terms: [&Terms<L>; 2],
    mut put: impl FnMut(usize, usize, Vector<L>),
) {
    let simd = lanes.simd();
    // A loop for each kind of level, so that none has a branch.
    macro_rules! with_levels {
        (|$bytes:ident| $levels:expr) => {
            for (quad, halves) in bytes.iter().enumerate() {
                let terms = *terms[4 * quad / SMALLEST_GROUP];
                for (half, &$bytes) in halves.iter().enumerate() {
                    for (index, levels) in $levels.into_iter().enumerate() {
                        put(4 * quad + index, half, scaled(lanes, levels, &terms, half));
                    }
                }
            }
        };
    }
    macro_rules! each_byte {
        (|$bit:ident| $level:expr) => {{
            let mut levels = [simd.splat(0.0); 4];
            for (level, $bit) in levels.iter_mut().zip([0, 8, 16, 24]) {
                *level = $level;
            }
            levels
        }};
    }
    if let Some(table) = &panel.coding.floats {
        with_levels!(|bytes| lanes.look_up_floats(table, bytes));
    } else if matches!(panel.form.levels, Levels::Fp8) {
        with_levels!(|bytes| each_byte!(|bit| {
            let bits = lanes.and(lanes.shift(lanes.shift(bytes, 24 - bit), -4), FP8_BITS);
            times(simd, lanes.as_floats(bits), simd.splat(FP8_FACTOR))
        }));
    } else {
        with_levels!(|bytes| each_byte!(|bit| lanes.to_floats(lanes.and(lanes.shift(bytes, -bit), 255))));
    }
}

/// Adds a chunk's products in tiles of `ROWS` rows, and returns the rows that are left.
#[inline(always)]
fn add_tiles<'x, 't, S: Simd, const ROWS: usize>(
    simd: S,
    weights: &[[S::Vector; 2]; CHUNK],
    (mut x, mut totals): (&'x [[f32; CHUNK]], &'t mut [f32]),
) -> (&'x [[f32; CHUNK]], &'t mut [f32]) {
    while totals.len() >= ROWS * S::PANEL {
        let (tile, own);
        ((tile, x), (own, totals)) = (x.split_at(ROWS), totals.split_at_mut(ROWS * S::PANEL));
        let mut sums = Sums::<S, ROWS>::load(simd, own, S::PANEL);
        for (k, &[low, high]) in weights.iter().enumerate() {
            for (sums, x) in sums.0.iter_mut().zip(tile) {
                let x = simd.splat(x[k]);
                *sums = [simd.mul_add(x, low, sums[0]), simd.mul_add(x, high, sums[1])];
            }
        }
        sums.store(simd, own, S::PANEL);
    }
    (x, totals)
}
