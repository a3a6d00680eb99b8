//! The softmax, taken for each span alone and then merged. Its peaks are exponents of 2.

use std::{array::from_fn, f32::consts::LOG2_E, ops::Range};

use super::{SPAN, products::Scores};
use crate::{
    BLOCK_SIZE,
    math::softcap,
    memory::{LINE, Line},
    simd::vectors::{EXACT, ROUGH, ROUND, Vectors},
};

/// One query's scores in some blocks of a span. Whatever those blocks, a hidden position adds an exact zero to every
/// sum, so the result is the same in any tile.
pub struct Row<'a> {
    pub scores: &'a mut Scores,
    pub row: usize,
    pub blocks: Range<usize>,
}

/// A block's scores are in two lines, each of which has sums of its own.
const HALVES: usize = BLOCK_SIZE / LINE;
const LARGEST: f32 = i16::MAX as f32;

impl Row<'_> {
    /// Scales the scores by `factor`, caps them and adds ALiBi's bias for a query at `position` in the span.
    #[inline(always)]
    pub fn adjust<S: Vectors>(&mut self, simd: S, factor: f32, cap: Option<f32>, slope: Option<f32>, position: usize) {
        for index in HALVES * self.blocks.start..HALVES * self.blocks.end {
            let Line(scores) = &mut self.scores[index][self.row];
            scores.iter_mut().for_each(|score| *score *= factor);
            if let Some(cap) = cap {
                for score in scores.iter_mut() {
                    *score = softcap(simd, *score, cap);
                }
            }
            if let Some(slope) = slope {
                // 32-bit distances keep this loop in one vector.
                for (distance, score) in ((index * LINE) as i32 - position as i32..).zip(scores) {
                    *score += slope * distance as f32;
                }
            }
        }
    }

    /// Hides all but the `visible` positions, and returns the largest score.
    #[inline(always)]
    pub fn mask<S: Vectors>(&mut self, simd: S, visible: &Range<usize>) -> f32 {
        for hidden in [self.blocks.start * BLOCK_SIZE..visible.start, visible.end..self.blocks.end * BLOCK_SIZE] {
            for index in hidden.start / LINE..hidden.end.div_ceil(LINE) {
                // 32-bit positions keep this loop in one vector.
                let (visible, Line(scores)) =
                    (visible.start as i32..visible.end as i32, &mut self.scores[index][self.row]);
                *scores = from_fn(|lane| {
                    if visible.contains(&((index * LINE + lane) as i32)) { scores[lane] } else { f32::NEG_INFINITY }
                });
            }
        }
        let mut best = [simd.splat(f32::MIN); HALVES];
        for block in &self.scores.as_chunks::<HALVES>().0[self.blocks.clone()] {
            for half in 0..HALVES {
                for scores in block[half][self.row].0.chunks_exact(S::LANES) {
                    best[half] = simd.larger(best[half], simd.load(scores));
                }
            }
        }
        simd.largest_lane(simd.larger(best[0], best[1]))
    }

    /// Turns scores into `exp(factor * (score - best))`, each times its value's scale if there are `scales`.
    #[inline(always)]
    pub fn exponentiate<S: Vectors>(
        &mut self,
        simd: S,
        factor: f32,
        best: f32,
        scales: Option<&[f32; SPAN]>,
    ) -> Totals {
        let peak = best * (factor * LOG2_E);
        let (factor, shift) = (simd.splat(factor * LOG2_E), simd.splat(-peak));
        let (mut totals, mut scaled) = ([simd.splat(0.0); HALVES], [simd.splat(0.0); HALVES]);
        for block in self.blocks.clone() {
            for half in 0..HALVES {
                let line = HALVES * block + half;
                for (index, scores) in self.scores[line][self.row].0.chunks_exact_mut(S::LANES).enumerate() {
                    let exponents = simd.mul_add(simd.load(scores), factor, shift);
                    let mut weights =
                        if scales.is_some() { simd.exp2(exponents, ROUGH) } else { simd.exp2(exponents, EXACT) };
                    totals[half] = simd.plus(totals[half], weights);
                    if let Some(scales) = scales {
                        weights = simd.times(weights, simd.load(&scales[line * LINE + index * S::LANES..]));
                        scaled[half] = simd.plus(scaled[half], weights);
                    }
                    simd.store(weights, scores);
                }
            }
        }
        // The integer weights add up to `LARGEST`, so their products with 16-bit values add up within 32 bits.
        let unit =
            if scales.is_some() { simd.sum_of_lanes(simd.plus(scaled[0], scaled[1])) * (1.0 / LARGEST) } else { 1.0 };
        Totals { peak, total: simd.sum_of_lanes(simd.plus(totals[0], totals[1])), unit }
    }

    /// Rounds each block's weights to multiples of `unit`, as pairs in its first line.
    #[inline(always)]
    pub fn round<S: Vectors>(&mut self, simd: S, unit: f32) {
        let (factor, round) = (simd.splat(1.0 / unit), simd.splat(ROUND));
        for [first, second] in &mut self.scores.as_chunks_mut::<HALVES>().0[self.blocks.clone()] {
            let (lows, highs) = (&mut first[self.row].0, &second[self.row].0);
            for (low, high) in lows.chunks_exact_mut(S::LANES).zip(highs.chunks_exact(S::LANES)) {
                let rounded =
                    (simd.mul_add(simd.load(low), factor, round), simd.mul_add(simd.load(high), factor, round));
                simd.store(simd.pair_up(rounded.0, rounded.1), low);
            }
        }
    }
}

/// The first line of a *partial result*, whose other lines are a query's weighted sum of some values.
#[derive(Clone, Copy)]
pub struct Totals {
    /// The weights are relative to 2 to this power.
    peak: f32,
    /// The sum of the weights.
    pub total: f32,
    /// The weighted sum is in multiples of this.
    pub unit: f32,
}

impl Totals {
    /// Before any key.
    #[inline(always)]
    pub fn start(sink: Option<f32>) -> Self {
        let (peak, total) = sink.map_or((f32::MIN, 0.0), |sink| (sink * LOG2_E, 1.0));
        Self { peak, total, unit: 1.0 }
    }

    #[inline(always)]
    pub fn read(partial: &[Line]) -> Self {
        let [peak, total, unit, ..] = partial[0].0;
        Self { peak, total, unit }
    }

    #[inline(always)]
    pub fn write(self, partial: &mut [Line]) {
        [partial[0].0[0], partial[0].0[1], partial[0].0[2]] = [self.peak, self.total, self.unit];
    }
}

/// Adds the partial result of the `next` span to that of all `earlier` ones.
#[inline(always)]
pub fn merge<S: Vectors>(simd: S, earlier: &mut [Line], next: &[Line]) {
    let (old, new) = (Totals::read(earlier), Totals::read(next));
    let fade = simd.first(simd.exp2(simd.splat(-(old.peak - new.peak).abs()), EXACT));
    let (peak, old_share, new_share) = if old.peak > new.peak { (old.peak, 1.0, fade) } else { (new.peak, fade, 1.0) };
    Totals { peak, total: old.total * old_share + new.total * new_share, unit: 1.0 }.write(earlier);
    let (old_share, new_share) = (simd.splat(old_share), simd.splat(new_share * new.unit));
    for (Line(sums), Line(terms)) in earlier[1..].iter_mut().zip(&next[1..]) {
        for (sums, terms) in sums.chunks_exact_mut(S::LANES).zip(terms.chunks_exact(S::LANES)) {
            simd.store(simd.mul_add(simd.load(terms), new_share, simd.times(simd.load(sums), old_share)), sums);
        }
    }
}
