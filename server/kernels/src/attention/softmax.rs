//! From one query's scores to its weights.

use std::ops::Range;

use crate::{
    math::{across_lanes, exp, larger, softcap},
    memory::{LINE, Line},
    simd::Simd,
};

pub(super) struct Row {
    /// The query is at the last of these.
    pub visible: Range<usize>,
    pub softcap: Option<f32>,
    pub alibi_slope: Option<f32>,
    pub sink: f32,
}

impl Row {
    /// Turns every `stride`th line into `exp(score - best)`, or 0 where not visible, and returns their sum.
    #[inline(always)]
    pub fn exponentiate<S: Simd>(&self, simd: S, lines: &mut [Line], stride: usize) -> f32 {
        let mut best = [self.sink; LINE];
        for (index, Line(scores)) in lines.iter_mut().step_by(stride).enumerate() {
            self.adjust(simd, index * LINE, scores);
            for lane in 0..LINE {
                best[lane] = larger(best[lane], scores[lane]);
            }
        }
        let best = across_lanes(std::hint::black_box(best), larger);
        let mut totals = [0.0; LINE];
        for Line(scores) in lines.iter_mut().step_by(stride) {
            for lane in 0..LINE {
                scores[lane] = exp(simd, scores[lane] - best);
                totals[lane] += scores[lane];
            }
        }
        across_lanes(std::hint::black_box(totals), |a, b| a + b) + exp(simd, self.sink - best)
    }

    #[inline(always)]
    fn adjust<S: Simd>(&self, simd: S, first: usize, scores: &mut [f32; LINE]) {
        // 32-bit positions keep these loops in one vector.
        let (start, end, first) = (self.visible.start as i32, self.visible.end as i32, first as i32);
        if let Some(cap) = self.softcap {
            for score in scores.iter_mut() {
                *score = softcap(simd, *score, cap);
            }
        }
        if let Some(slope) = self.alibi_slope {
            for (position, score) in (first..).zip(scores.iter_mut()) {
                *score += slope * (position + 1 - end) as f32;
            }
        }
        if first < start || first + LINE as i32 > end {
            for (position, score) in (first..).zip(scores.iter_mut()) {
                *score = if (start..end).contains(&position) { *score } else { f32::NEG_INFINITY };
            }
        }
    }
}
