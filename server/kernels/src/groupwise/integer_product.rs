//! The inner loops of products in integers. A group's sums are exact, and are then scaled in float32.

use std::ops::Range;

use super::{
    Activations, Arithmetic, QUADS, ROW_STEP, SPAN,
    decoding::{Bytes, Panel, SpanTerms, Terms},
    lanes::{ByteDots, Lanes, Vector, apart, multiply as times},
    lone_row, unrolled,
};
use crate::simd::Simd;

#[inline(always)]
pub fn multiply<L: Lanes>(lanes: L, panel: &Panel, chunks: Range<usize>, x: &Activations, totals: &mut [f32]) {
    if x.rows == 1 && lone_row::multiply(lanes, panel, chunks.clone(), x, totals) {
        return;
    }
    macro_rules! run {
        ($words:literal, $steps:literal, $chain:literal) => {
            apart(
                lanes,
                #[inline(always)]
                move || Kernel::<L, $words, $steps, $chain>(lanes).run(panel, chunks, *x, totals),
            )
        };
    }
    match (panel.coding.arithmetic, panel.coding.has_small_groups) {
        (Arithmetic::Words, false) => run!(true, 16, 16),
        (Arithmetic::Words, true) => run!(true, 8, 8),
        (_, false) if const { matches!(L::BYTE_DOTS, ByteDots::InPairs) } && panel.coding.chain == 4 => {
            run!(false, 8, 4)
        }
        (_, false) => run!(false, 8, 8),
        _ if const { matches!(L::BYTE_DOTS, ByteDots::InPairs) } && panel.coding.chain == 2 => run!(false, 4, 2),
        _ => run!(false, 4, 4),
    }
}

/// Adds a group's `sums` to one row's `totals`. `trailer` follows the row's integers, and `part` finds their sum in it.
#[inline(always)]
pub fn add_scaled<L: Lanes>(
    lanes: L,
    sums: [L::Lanes; 2],
    terms: &Terms<L>,
    (trailer, part): (&[f32], usize),
    totals: [Vector<L>; 2],
) -> [Vector<L>; 2] {
    let simd = lanes.simd();
    let (scale, negated_sum) = (simd.splat(trailer[0]), simd.splat(trailer[1 + part]));
    let left = simd.mul_add(terms.offsets[0], negated_sum, times(simd, lanes.to_floats(sums[0]), terms.scales[0]));
    let right = simd.mul_add(terms.offsets[1], negated_sum, times(simd, lanes.to_floats(sums[1]), terms.scales[1]));
    [simd.mul_add(left, scale, totals[0]), simd.mul_add(right, scale, totals[1])]
}

/// A step is four inputs in bytes, or two in words. A group has `STEPS`, and `CHAIN`, which is all or half of them, are added
/// before they are widened.
#[derive(Clone, Copy)]
struct Kernel<L, const WORDS: bool, const STEPS: usize, const CHAIN: usize>(L);

impl<L: Lanes, const WORDS: bool, const STEPS: usize, const CHAIN: usize> Kernel<L, WORDS, STEPS, CHAIN> {
    const SIZE: usize = if WORDS { Arithmetic::Words } else { Arithmetic::Bytes }.size();
    const CHUNK_STEPS: usize = if WORDS { 2 * QUADS } else { QUADS };
    const GROUPS: usize = Self::CHUNK_STEPS / STEPS;

    #[inline(always)]
    fn run(self, panel: &Panel, chunks: Range<usize>, x: Activations, totals: &mut [f32]) {
        let (lanes, zero) = (self.0, [self.0.splat_lanes(0); 2]);
        let (mut bytes, mut words): (Bytes<L>, _) = ([zero; QUADS], [zero; 2 * QUADS]);
        let mut terms: SpanTerms<L> = [Terms::zero(lanes); _];
        for (index, chunk) in chunks.enumerate() {
            if index.is_multiple_of(SPAN) {
                panel.span_terms(lanes, chunk, &mut terms);
            }
            panel.decode(lanes, chunk, &mut bytes);
            if WORDS {
                for (words, bytes) in words.as_chunks_mut().0.iter_mut().zip(&bytes) {
                    *words = lanes.to_words(*bytes);
                }
            }
            for group in 0..Self::GROUPS {
                let weights = if WORDS { &words[group * STEPS..] } else { &bytes[group * STEPS..] };
                let terms = &terms[index % SPAN * Self::GROUPS + group];
                for (step, totals) in totals.chunks_mut(ROW_STEP * L::Simd::PANEL).enumerate() {
                    let mut rest = (x.at(step, chunk), totals);
                    if const { L::TILE_ROWS == 8 } {
                        rest = self.add_tiles::<8>(weights, terms, group, rest);
                    }
                    rest = self.add_tiles::<4>(weights, terms, group, rest);
                    if !rest.1.is_empty() {
                        rest = self.add_tiles::<2>(weights, terms, group, rest);
                        self.add_tiles::<1>(weights, terms, group, rest);
                    }
                }
            }
        }
    }

    /// Adds one group's products in tiles of `ROWS` rows, and returns the rows that are left.
    #[inline(always)]
    fn add_tiles<'x, 't, const ROWS: usize>(
        self,
        weights: &[[L::Lanes; 2]],
        terms: &Terms<L>,
        group: usize,
        (mut x, mut totals): (&'x [f32], &'t mut [f32]),
    ) -> (&'x [f32], &'t mut [f32]) {
        let (lanes, simd, weights) = (self.0, self.0.simd(), &weights[..STEPS]);
        while totals.len() >= ROWS * L::Simd::PANEL {
            let (tile, own);
            ((tile, x), (own, totals)) = (x.split_at(ROWS * Self::SIZE), totals.split_at_mut(ROWS * L::Simd::PANEL));
            let mut sums = self.chain::<ROWS>(weights, tile, group * STEPS);
            if const { CHAIN < STEPS } {
                let more = self.chain::<ROWS>(&weights[CHAIN..], tile, group * STEPS + CHAIN);
                for (sums, more) in sums.iter_mut().zip(more) {
                    *sums = [lanes.add(sums[0], more[0]), lanes.add(sums[1], more[1])];
                }
            }
            for (row, sums) in sums.into_iter().enumerate() {
                let (left, right) = own[row * L::Simd::PANEL..].split_at_mut(L::Simd::LANES);
                let trailer =
                    (&tile[row * Self::SIZE + Self::CHUNK_STEPS..], if Self::GROUPS == 1 { 2 } else { group });
                let new = add_scaled(lanes, sums, terms, trailer, [simd.load(left), simd.load(right)]);
                simd.store(new[0], left);
                simd.store(new[1], right);
            }
        }
        (x, totals)
    }

    /// The sums of `CHAIN` steps, in 32 bits. `x` is read from step `first` on.
    #[inline(always)]
    fn chain<const ROWS: usize>(self, weights: &[[L::Lanes; 2]], x: &[f32], first: usize) -> [[L::Lanes; 2]; ROWS] {
        let lanes = self.0;
        let mut sums = [[lanes.splat_lanes(0); 2]; ROWS];
        unrolled!(CHAIN, |STEP| for (row, sums) in sums.iter_mut().enumerate() {
            *sums =
                lanes.step::<WORDS>((STEP != 0).then_some(*sums), weights[STEP], x[row * Self::SIZE + first + STEP]);
        });
        if !WORDS {
            for sums in &mut sums {
                *sums = [lanes.widen(sums[0]), lanes.widen(sums[1])];
            }
        }
        sums
    }
}
