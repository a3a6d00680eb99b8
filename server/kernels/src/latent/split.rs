//! The attention of a tile of queries to one split of their context, and the joining of splits.
//!
//! Each query has a lane of the vectors, and cached values are broadcast. So the scores and the weighted sums both read
//! the latent in the order in which it is stored, and no arithmetic crosses from one query to another.

use std::ops::Range;

use super::entry::Entry;
use crate::{
    BLOCK_SIZE,
    math::exp,
    memory::LINE,
    simd::{Simd, larger, prefetch},
};

/// The most queries in a tile, on any instruction set.
pub const MOST_QUERIES: usize = 32;
/// An unfinished softmax is rows of `Simd::PANEL` lanes: the largest score, the sum of the weights, and after these
/// the weighted sum of each dimension.
pub const SOFTMAX_ROWS: usize = 2;

/// A layer's part of a block has one position's entry after another.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    /// From the layer's part of the first block on.
    pub bytes: &'a [u8],
    pub block_stride: usize,
    pub entry: Entry,
    pub latent_dim: usize,
    /// The latent and the rope key together.
    pub width: usize,
}

pub struct Split<'a> {
    pub table: &'a [u32],
    /// They start at a block's edge, and end no later than the tile's last query.
    pub positions: Range<usize>,
    /// `[dimension][lane]`.
    pub queries: &'a [f32],
    /// By lane. 32 bits keep the comparison in one vector.
    pub query_positions: &'a [i32; MOST_QUERIES],
}

impl Cache<'_> {
    pub fn scratch_len(&self) -> usize {
        BLOCK_SIZE * (MOST_QUERIES + self.width)
    }

    #[inline(always)]
    fn block(&self, table: &[u32], position: usize) -> &[u8] {
        let start = table[position / BLOCK_SIZE] as usize * self.block_stride;
        &self.bytes[start..start + BLOCK_SIZE * self.entry.bytes()]
    }

    /// Writes an unfinished softmax, in the first `VECTORS` vectors of each row.
    ///
    /// A position that a query does not see gets weight zero, and a block of them a fade of one. Both leave its sums as
    /// they were, so its result is the same in any tile.
    #[inline(always)]
    pub fn attend<S: Simd, const VECTORS: usize>(&self, simd: S, split: &Split, out: &mut [f32], scratch: &mut [f32]) {
        // Enough sums to hide the latency of a multiplication, and few enough for the registers.
        if const { S::LANES > 8 || VECTORS == 1 } {
            self.attend_in::<S, 8, VECTORS>(simd, split, out, scratch);
        } else {
            self.attend_in::<S, 4, VECTORS>(simd, split, out, scratch);
        }
    }

    #[inline(always)]
    fn attend_in<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        split: &Split,
        out: &mut [f32],
        scratch: &mut [f32],
    ) {
        out.fill(0.0);
        let (softmax, sums) = out.split_at_mut(SOFTMAX_ROWS * S::PANEL);
        // Finite, so that a query which sees nothing of the split gets zeros and not NaN.
        softmax[..S::PANEL].fill(f32::MIN);
        let (scores, widened) = scratch.split_at_mut(BLOCK_SIZE * S::PANEL);
        for first in split.positions.clone().step_by(BLOCK_SIZE) {
            let block = self.entry.widen(self.block(split.table, first), widened);
            let next = self.block(split.table, (first + BLOCK_SIZE).min(split.positions.end - 1));
            // Past these a block holds what an earlier request left, perhaps NaN. It may be scored, but never summed.
            let count = BLOCK_SIZE.min(split.positions.end - first);
            for position in (0..count).step_by(ROWS) {
                let mut tile = Tile::<S, ROWS, VECTORS>([[simd.splat(0.0); VECTORS]; ROWS]);
                tile.add_product(simd, &block[position * self.width..], (self.width, 1), split.queries);
                tile.store(simd, &mut scores[position * S::PANEL..]);
            }
            let weights = &mut scores[..count * S::PANEL];
            let fades = exponentiate::<S, VECTORS>(simd, weights, first, split.query_positions, softmax);

            let whole = self.latent_dim / ROWS;
            let fetched = next.len().div_ceil(whole.max(1));
            for (index, sums) in sums.chunks_exact_mut(ROWS * S::PANEL).enumerate() {
                for offset in (0..fetched).step_by(LINE * size_of::<f32>()) {
                    prefetch(next.as_ptr().wrapping_add(index * fetched + offset));
                }
                self.mix::<S, ROWS, VECTORS>(simd, &block[index * ROWS..], weights, &fades, sums);
            }
            for (dimension, sums) in sums.chunks_exact_mut(S::PANEL).enumerate().skip(whole * ROWS) {
                self.mix::<S, 1, VECTORS>(simd, &block[dimension..], weights, &fades, sums);
            }
        }
    }

    /// `sums = fades * sums + latents * weights`, for the first `ROWS` dimensions of `latents`.
    #[inline(always)]
    fn mix<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        latents: &[f32],
        weights: &[f32],
        fades: &[f32],
        sums: &mut [f32],
    ) {
        let mut tile = Tile::<S, ROWS, VECTORS>([[simd.splat(0.0); VECTORS]; ROWS]);
        for (row, vectors) in tile.0.iter_mut().enumerate() {
            for (index, vector) in vectors.iter_mut().enumerate() {
                let earlier = simd.load(&sums[row * S::PANEL + index * S::LANES..]);
                *vector = simd.mul_add(earlier, simd.load(&fades[index * S::LANES..]), *vector);
            }
        }
        tile.add_product(simd, latents, (1, self.width), weights);
        tile.store(simd, sums);
    }
}

/// Turns the scores of the positions from `first` on into weights, and returns the factors for the earlier sums.
#[inline(always)]
fn exponentiate<S: Simd, const VECTORS: usize>(
    simd: S,
    scores: &mut [f32],
    first: usize,
    query_positions: &[i32; MOST_QUERIES],
    softmax: &mut [f32],
) -> [f32; MOST_QUERIES] {
    let lanes = VECTORS * S::LANES;
    let (mut peaks, mut totals, mut fades) = ([0.0; MOST_QUERIES], [0.0; MOST_QUERIES], [0.0; MOST_QUERIES]);
    peaks[..lanes].copy_from_slice(&softmax[..lanes]);
    for (position, scores) in (first as i32..).zip(scores.chunks_exact_mut(S::PANEL)) {
        for lane in 0..lanes {
            scores[lane] = if position <= query_positions[lane] { scores[lane] } else { f32::NEG_INFINITY };
            peaks[lane] = larger(peaks[lane], scores[lane]);
        }
    }
    for lane in 0..lanes {
        fades[lane] = exp(simd, softmax[lane] - peaks[lane]);
        totals[lane] = softmax[S::PANEL + lane] * fades[lane];
    }
    for scores in scores.chunks_exact_mut(S::PANEL) {
        for lane in 0..lanes {
            scores[lane] = exp(simd, scores[lane] - peaks[lane]);
            totals[lane] += scores[lane];
        }
    }
    softmax[..lanes].copy_from_slice(&peaks[..lanes]);
    softmax[S::PANEL..][..lanes].copy_from_slice(&totals[..lanes]);
    fades
}

/// Adds a later split to `joined`, which is an unfinished softmax of the dimensions from `first_dimension` on.
#[inline(always)]
pub fn join<S: Simd>(simd: S, joined: &mut [f32], later: &[f32], first_dimension: usize) {
    let (peaks, rest) = joined.split_at_mut(S::PANEL);
    let (mut kept, mut added) = ([0.0; MOST_QUERIES], [0.0; MOST_QUERIES]);
    for lane in 0..S::PANEL {
        let peak = larger(peaks[lane], later[lane]);
        (kept[lane], added[lane]) = (exp(simd, peaks[lane] - peak), exp(simd, later[lane] - peak));
        peaks[lane] = peak;
    }
    let (totals, sums) = rest.split_at_mut(S::PANEL);
    let later_sums = &later[(SOFTMAX_ROWS + first_dimension) * S::PANEL..];
    for (rows, later) in [(totals, &later[S::PANEL..]), (sums, later_sums)] {
        for (row, later) in rows.chunks_exact_mut(S::PANEL).zip(later.chunks_exact(S::PANEL)) {
            for lane in 0..S::PANEL {
                row[lane] = simd.fma(later[lane], added[lane], row[lane] * kept[lane]);
            }
        }
    }
}

struct Tile<S: Simd, const ROWS: usize, const VECTORS: usize>([[S::Vector; VECTORS]; ROWS]);

impl<S: Simd, const ROWS: usize, const VECTORS: usize> Tile<S, ROWS, VECTORS> {
    /// `right` has a row of lanes for each step of the sum. `left` has these strides between rows and between steps.
    #[inline(always)]
    fn add_product(&mut self, simd: S, left: &[f32], (row_stride, step_stride): (usize, usize), right: &[f32]) {
        assert!((ROWS - 1) * row_stride + (right.len() / S::PANEL - 1) * step_stride < left.len());
        for (step, lanes) in right.chunks_exact(S::PANEL).enumerate() {
            let mut vectors = [simd.splat(0.0); VECTORS];
            for (index, vector) in vectors.iter_mut().enumerate() {
                *vector = simd.load(&lanes[index * S::LANES..]);
            }
            for (row, sums) in self.0.iter_mut().enumerate() {
                // SAFETY: the index grows with `row` and with `step`, and the last one was checked.
                let value = simd.splat(unsafe { *left.get_unchecked(row * row_stride + step * step_stride) });
                for index in 0..VECTORS {
                    sums[index] = simd.mul_add(value, vectors[index], sums[index]);
                }
            }
        }
    }

    #[inline(always)]
    fn store(&self, simd: S, to: &mut [f32]) {
        for (row, vectors) in self.0.iter().enumerate() {
            for (index, &vector) in vectors.iter().enumerate() {
                simd.store(vector, &mut to[row * S::PANEL + index * S::LANES..]);
            }
        }
    }
}
