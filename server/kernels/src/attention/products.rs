//! The two products of attention, for a tile of queries and the blocks of one span.

use std::ops::Range;

use super::{SPAN, SPAN_BLOCKS, cache::Layout};
use crate::{
    BLOCK_SIZE,
    cache::Storage,
    memory::{LINE, Line},
    simd::{
        enter, prefetch,
        vectors::{Bytes, Dot, Floats, Pairs, Vectors},
    },
};

pub const MOST_ROWS: usize = 12;
/// A line of each row of a tile.
pub type Lines = [Line; MOST_ROWS];
/// By position in the span.
pub type Scores = [Lines; SPAN / LINE];
/// How many blocks ahead of a product the cache is fetched.
pub const AHEAD: usize = 2;

/// One head's part of a span.
pub struct Blocks<'a> {
    pub cache: &'a [f32],
    pub layout: Layout,
    /// Where the head starts in each block of the span, and then in those that the thread will read next.
    pub starts: [usize; SPAN_BLOCKS + AHEAD],
}

/// Evaluates `body` in a function of its own, with `dot` for the `storage` and the constant `ROWS` equal to `rows`.
macro_rules! specialized {
    ($simd:ident, $storage:expr, $rows:expr, |$dot:ident, $constant:ident| $body:expr) => {
        match ($storage, $simd.fused()) {
            (Storage::Float32, _) => specialized!(@ $simd, $rows, $dot = Floats, $constant, $body),
            (Storage::Int16, Some(fused)) => specialized!(@ $simd, $rows, $dot = fused, $constant, $body),
            (Storage::Int16, None) => specialized!(@ $simd, $rows, $dot = Pairs, $constant, $body),
            (Storage::Int8, Some(fused)) => specialized!(@ $simd, $rows, $dot = Bytes(fused), $constant, $body),
            (Storage::Int8, None) => specialized!(@ $simd, $rows, $dot = Bytes(Pairs), $constant, $body),
        }
    };
    (@ $simd:ident, $rows:expr, $dot:ident = $value:expr, $constant:ident, $body:expr) => {{
        let $dot = $value;
        specialized!(@@ $simd, $rows, $constant, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    }};
    (@@ $simd:ident, $rows:expr, $constant:ident, $body:expr, $($height:literal)*) => {
        match $rows {
            $($height if const { $height <= S::TILE_ROWS } => {
                const $constant: usize = $height;
                enter!($simd, $body)
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}

impl Blocks<'_> {
    /// `scores = queries * keys`, for the whole blocks that hold the span's positions `seen`.
    #[inline(always)]
    pub fn score<S: Vectors>(&self, simd: S, rows: usize, seen: &Range<usize>, queries: &[Lines], scores: &mut Scores) {
        specialized!(simd, self.layout.keys, rows, |dot, ROWS| {
            self.score_rows::<S, _, ROWS>(simd, dot, seen, queries, scores)
        });
    }

    /// The scales of the values in the blocks that hold `seen`. Those past its end, which may be stale, become zero.
    #[inline(always)]
    pub fn value_scales(&self, seen: &Range<usize>, scales: &mut [f32; SPAN]) {
        for block in blocks_of(seen) {
            let stored = &self.head(block).0[self.layout.value_scales().start..][..BLOCK_SIZE];
            scales[block * BLOCK_SIZE..][..BLOCK_SIZE].copy_from_slice(stored);
        }
        scales[seen.end..seen.end.next_multiple_of(BLOCK_SIZE)].fill(0.0);
    }

    /// `mixed = weights * values`, with `stride` numbers from one row to the next.
    #[inline(always)]
    pub fn mix<S: Vectors>(
        &self,
        simd: S,
        rows: usize,
        seen: &Range<usize>,
        weights: &Scores,
        mixed: &mut [f32],
        stride: usize,
    ) {
        specialized!(simd, self.layout.values, rows, |dot, ROWS| {
            self.mix_rows::<S, _, ROWS>(simd, dot, seen, weights, mixed, stride)
        });
    }

    #[inline(always)]
    fn score_rows<S: Vectors, D: Dot<S>, const ROWS: usize>(
        &self,
        simd: S,
        dot: D,
        seen: &Range<usize>,
        queries: &[Lines],
        scores: &mut Scores,
    ) {
        let (keys, steps) = (self.layout.keys_start(), self.layout.key_steps());
        for block in blocks_of(seen) {
            let (head, ahead) = self.head(block);
            for scales in (0..keys).step_by(LINE) {
                prefetch(ahead.wrapping_add(scales));
            }
            for column in (0..BLOCK_SIZE).step_by(S::PANEL) {
                let (start, mut sums) = (keys + column * steps / D::LANES_PER_WORD, [[simd.splat(0.0); 2]; ROWS]);
                add_product(
                    simd,
                    dot,
                    &mut sums,
                    queries,
                    &head[start..][..steps * S::PANEL / D::LANES_PER_WORD],
                    ahead.wrapping_add(start),
                );
                for (half, column) in [column, column + S::LANES].into_iter().enumerate() {
                    let lines = &mut scores[(block * BLOCK_SIZE + column) / LINE];
                    let scales = simd.load(&head[column..]);
                    for row in 0..ROWS {
                        let sum = sums[row][half];
                        let score = if D::PAIRS { simd.times(simd.sums_to_floats(sum), scales) } else { sum };
                        simd.store(score, &mut lines[row].0[column % LINE..]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn mix_rows<S: Vectors, D: Dot<S>, const ROWS: usize>(
        &self,
        simd: S,
        dot: D,
        seen: &Range<usize>,
        weights: &Scores,
        mixed: &mut [f32],
        stride: usize,
    ) {
        let steps = if D::PAIRS { BLOCK_SIZE / 2 } else { BLOCK_SIZE };
        for dimension in (0..self.layout.head_dim).step_by(S::PANEL) {
            let start = self.layout.values_start() + dimension * steps / D::LANES_PER_WORD;
            let mut sums = [[simd.splat(0.0); 2]; ROWS];
            for block in blocks_of(seen) {
                let (head, ahead) = self.head(block);
                // Past `seen`, another request may have left a NaN, which a weight of zero would not hide.
                let used = if D::PAIRS { steps } else { steps.min(seen.end - block * BLOCK_SIZE) };
                let panel = &head[start..][..used * S::PANEL / D::LANES_PER_WORD];
                add_product(
                    simd,
                    dot,
                    &mut sums,
                    &weights[block * BLOCK_SIZE / LINE..],
                    panel,
                    ahead.wrapping_add(start),
                );
            }
            for row in 0..ROWS {
                let mixed = &mut mixed[row * stride + dimension..][..S::PANEL];
                for half in 0..2 {
                    let sum = sums[row][half];
                    simd.store(if D::PAIRS { simd.sums_to_floats(sum) } else { sum }, &mut mixed[half * S::LANES..]);
                }
            }
        }
    }

    /// The head in a block, and the one to fetch meanwhile.
    #[inline(always)]
    fn head(&self, block: usize) -> (&[f32], *const f32) {
        (&self.cache[self.starts[block]..], self.cache.as_ptr().wrapping_add(self.starts[block + AHEAD]))
    }
}

#[inline(always)]
pub fn blocks_of(positions: &Range<usize>) -> Range<usize> {
    positions.start / BLOCK_SIZE..positions.end.div_ceil(BLOCK_SIZE)
}

/// Adds `tile * panel`, while it fetches as much from `ahead`. Each sum is a chain over the steps in a register of its
/// own, so it does not depend on the tile's height or on the row's place in it.
#[inline(always)]
fn add_product<S: Vectors, D: Dot<S>, const ROWS: usize>(
    simd: S,
    dot: D,
    sums: &mut [[S::Vector; 2]; ROWS],
    tile: &[Lines],
    panel: &[f32],
    mut ahead: *const f32,
) {
    let width = S::PANEL / D::LANES_PER_WORD;
    let whole = panel.len() / (LINE * width);
    for (lines, part) in tile[..whole].iter().zip(panel.chunks_exact(LINE * width)) {
        for step in 0..LINE {
            add_step(simd, dot, sums, lines, step, &part[step * width..], &mut ahead);
        }
    }
    for (step, words) in panel[whole * LINE * width..].chunks_exact(width).enumerate() {
        add_step(simd, dot, sums, &tile[whole], step % LINE, words, &mut ahead);
    }
}

#[inline(always)]
fn add_step<S: Vectors, D: Dot<S>, const ROWS: usize>(
    simd: S,
    dot: D,
    sums: &mut [[S::Vector; 2]; ROWS],
    lines: &Lines,
    step: usize,
    words: &[f32],
    ahead: &mut *const f32,
) {
    let width = S::PANEL / D::LANES_PER_WORD;
    for line in 0..width.div_ceil(LINE) {
        prefetch(ahead.wrapping_add(line * LINE));
    }
    *ahead = ahead.wrapping_add(width);
    let (low, high) = (dot.load(simd, words), dot.load(simd, &words[width / 2..]));
    for (sums, line) in sums.iter_mut().zip(lines) {
        let word = simd.splat(line.0[step]);
        *sums = [dot.add(simd, word, low, sums[0]), dot.add(simd, word, high, sums[1])];
    }
}
