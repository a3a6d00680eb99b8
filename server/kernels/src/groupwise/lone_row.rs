//! The integer product of one row, which uses each weight once, and so multiplies it straight from its registers.
//!
//! Its groups' sums are exact and are scaled in the same way, so it has the bits that a row has in a batch.

use std::ops::Range;

use super::{
    Activations, Arithmetic, QUADS, SPAN,
    decoding::{Chunk, Codes, Panel, SpanTerms, Terms},
    integer_product::add_scaled,
    lanes::{ByteDots, Lanes, apart},
};
use crate::{Element, simd::Simd, tile::Sums};

/// Returns whether it has a loop for this matrix. Those for rare forms are not worth their compile time.
#[inline(always)]
pub fn multiply<L: Lanes>(lanes: L, panel: &Panel, chunks: Range<usize>, x: &Activations, totals: &mut [f32]) -> bool {
    macro_rules! run {
        ($bits:literal, $maps:literal, $words:literal, $chain:expr) => {
            apart(
                lanes,
                #[inline(always)]
                move || run::<L, $bits, $maps, $words, $chain>(lanes, panel, chunks, *x, totals),
            )
        };
    }
    match (panel.form.bits, panel.maps_codes(), panel.coding.arithmetic) {
        (2, _, Arithmetic::Bytes) => run!(2, false, false, 4),
        (3, _, Arithmetic::Bytes) => run!(3, false, false, 4),
        (4, false, Arithmetic::Bytes) => run!(4, false, false, 4),
        (4, true, Arithmetic::Bytes) if panel.coding.chain >= 4 => run!(4, true, false, 4),
        (5, _, Arithmetic::Bytes) => run!(5, false, false, 4),
        (6, _, Arithmetic::Bytes) => run!(6, false, false, 2),
        (8, _, Arithmetic::Bytes) if const { !matches!(L::BYTE_DOTS, ByteDots::InPairs) } => run!(8, true, false, 4),
        (4, false, Arithmetic::Words) => run!(4, false, true, 4),
        (4, true, Arithmetic::Words) => run!(4, true, true, 4),
        (8, _, Arithmetic::Words) => run!(8, false, true, 4),
        _ => return false,
    }
    true
}

/// `CHAIN` quads are added before their sums are widened.
#[inline(always)]
fn run<L: Lanes, const BITS: usize, const MAPS: bool, const WORDS: bool, const CHAIN: usize>(
    lanes: L,
    panel: &Panel,
    chunks: Range<usize>,
    x: Activations,
    out: &mut [f32],
) {
    let (codes, has_small_groups) = (Codes::<L, BITS, MAPS>::new(lanes, panel), panel.coding.has_small_groups);
    let (mut totals, mut terms): (_, SpanTerms<L>) = (f32::load_row(lanes.simd(), out), [Terms::zero(lanes); _]);
    let (arithmetic, steps) = if WORDS { (Arithmetic::Words, 2 * QUADS) } else { (Arithmetic::Bytes, QUADS) };
    for start in chunks.clone().step_by(SPAN) {
        panel.span_terms(lanes, start, &mut terms);
        for index in 0..SPAN.min(chunks.end - start) {
            let x = &x.at(0, start + index)[..arithmetic.size()];
            let row = Row::<L, BITS, MAPS, WORDS> { lanes, chunk: codes.chunk(start + index), x };
            let first = row.sums::<CHAIN, 0, 1, 2, 3>();
            let second = row.sums::<CHAIN, 4, 5, 6, 7>();
            if has_small_groups {
                totals = add_scaled(lanes, first, &terms[2 * index], (&x[steps..], 0), totals);
                totals = add_scaled(lanes, second, &terms[2 * index + 1], (&x[steps..], 1), totals);
            } else {
                totals = add_scaled(lanes, row.add(first, second), &terms[index], (&x[steps..], 2), totals);
            }
        }
    }
    Sums::<L::Simd, 1>([totals]).store(lanes.simd(), out, L::Simd::PANEL);
}

/// A chunk of both sides.
struct Row<'a, L, const BITS: usize, const MAPS: bool, const WORDS: bool> {
    lanes: L,
    chunk: Chunk<'a, L, BITS, MAPS>,
    x: &'a [f32],
}

impl<L: Lanes, const BITS: usize, const MAPS: bool, const WORDS: bool> Row<'_, L, BITS, MAPS, WORDS> {
    /// Those of four quads, in 32 bits.
    #[inline(always)]
    fn sums<const CHAIN: usize, const A: usize, const B: usize, const C: usize, const D: usize>(
        &self,
    ) -> [L::Lanes; 2] {
        let first = self.quad::<B>(Some(self.quad::<A>(None)));
        if CHAIN == 2 {
            self.add(self.widen(first), self.widen(self.quad::<D>(Some(self.quad::<C>(None)))))
        } else {
            self.widen(self.quad::<D>(Some(self.quad::<C>(Some(first)))))
        }
    }

    #[inline(always)]
    fn quad<const QUAD: usize>(&self, sums: Option<[L::Lanes; 2]>) -> [L::Lanes; 2] {
        let (lanes, bytes) = (self.lanes, self.chunk.quad::<QUAD>());
        if !WORDS {
            return lanes.step::<false>(sums, bytes, self.x[QUAD]);
        }
        let [even, odd] = lanes.to_words(bytes);
        lanes.step::<true>(Some(lanes.step::<true>(sums, even, self.x[2 * QUAD])), odd, self.x[2 * QUAD + 1])
    }

    #[inline(always)]
    fn widen(&self, sums: [L::Lanes; 2]) -> [L::Lanes; 2] {
        if WORDS { sums } else { [self.lanes.widen(sums[0]), self.lanes.widen(sums[1])] }
    }

    #[inline(always)]
    fn add(&self, a: [L::Lanes; 2], b: [L::Lanes; 2]) -> [L::Lanes; 2] {
        [self.lanes.add(a[0], b[0]), self.lanes.add(a[1], b[1])]
    }
}
