//! The inner loop of products in float32.
//!
//! The right side is a *panel*: rows of `Simd::PANEL` columns, one for each step k of the sum. The left side is a
//! *tile* of a few rows, kept as `[k / LINE][row][k % LINE]`. Each sum is a chain over k in a register of its own, so
//! it does not depend on the tile's height or on the row's place in it.

use std::ops::Range;

use crate::{
    Element,
    memory::{LINE, Line},
    simd::{Simd, prefetch},
};

/// `ROWS` by `PANEL` sums.
pub struct Sums<S: Simd, const ROWS: usize>(pub [[S::Vector; 2]; ROWS]);

impl<S: Simd, const ROWS: usize> Sums<S, ROWS> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self([[simd.splat(0.0); 2]; ROWS])
    }

    /// Reads `PANEL` values for each row, `stride` apart.
    #[inline(always)]
    pub fn load(simd: S, from: &[f32], stride: usize) -> Self {
        let mut sums = Self::zero(simd);
        for row in 0..ROWS {
            sums.0[row] = f32::load_row(simd, &from[row * stride..]);
        }
        sums
    }

    #[inline(always)]
    pub fn store(&self, simd: S, to: &mut [f32], stride: usize) {
        for row in 0..ROWS {
            simd.store(self.0[row][0], &mut to[row * stride..]);
            simd.store(self.0[row][1], &mut to[row * stride + S::LANES..]);
        }
    }

    /// Adds `tile * panel`, while it fetches the rows at `ahead`, so that memory and arithmetic overlap.
    #[inline(always)]
    pub fn add_product<E: Element>(&mut self, simd: S, tile: &[Line], panel: Panel<E>, ahead: Ahead<E>) {
        let Panel { elements, steps, order } = panel;
        let (tile, _) = tile.as_chunks::<ROWS>();
        let whole = steps / LINE;
        if whole > 0 {
            assert!(order.offset(S::PANEL, whole - 1, LINE - 1) + S::PANEL <= elements.len());
        }
        for (line, lines) in tile[..whole].iter().enumerate() {
            let (mut start, mut next) =
                (line * order.line_stride, ahead.start.wrapping_add(line * ahead.order.line_stride));
            for pair in 0..STREAMS {
                prefetch(next);
                if const { 2 * S::PANEL * size_of::<E>() > size_of::<Line>() } {
                    prefetch(next.wrapping_add(S::PANEL));
                }
                // SAFETY: `start` grows with `line` and with `pair`, and the end of the last pair was checked.
                let rows = unsafe { elements.get_unchecked(start..start + 2 * S::PANEL) };
                self.add_step(simd, lines, 2 * pair, rows);
                self.add_step(simd, lines, 2 * pair + 1, &rows[S::PANEL..]);
                (start, next) = (start + order.pair_stride, next.wrapping_add(ahead.order.pair_stride));
            }
        }
        for k in 0..steps % LINE {
            self.add_step(simd, &tile[whole], k, &elements[order.offset(S::PANEL, whole, k)..]);
        }
    }

    #[inline(always)]
    fn add_step<E: Element>(&mut self, simd: S, lines: &[Line; ROWS], k: usize, row: &[E]) {
        let [low, high] = E::load_row(simd, row);
        for (sums, line) in self.0.iter_mut().zip(lines) {
            let x = simd.splat(line.0[k]);
            *sums = [simd.mul_add(x, low, sums[0]), simd.mul_add(x, high, sums[1])];
        }
    }
}

/// How many streams a matrix is kept in.
pub const STREAMS: usize = LINE / 2;

/// At least `length`, and such that the streams start evenly spread over the sets of the first-level cache.
#[inline(always)]
pub fn stream_stride<E>(length: usize) -> usize {
    let all_sets = 4096 / size_of::<E>();
    let offset = all_sets / STREAMS;
    length.saturating_sub(offset).next_multiple_of(all_sets) + offset
}

/// Where a panel keeps its rows. They lie in pairs, and a line's worth of steps takes eight pairs.
#[derive(Clone, Copy)]
pub struct Order {
    /// Elements from one pair of a line to the next.
    pub pair_stride: usize,
    /// Elements from one line's first row to the next line's.
    pub line_stride: usize,
}

impl Order {
    /// A stream for each pair of a line, running through all the `lines` of a matrix, panel after panel.
    ///
    /// Reading them by turns keeps more reads in flight than one stream does. They have to be long: on a Zen 3, streams
    /// that began anew in each panel gave half the bandwidth.
    #[inline(always)]
    pub fn streams<E>(width: usize, lines: usize) -> Self {
        Self { pair_stride: stream_stride::<E>(lines * 2 * width), line_stride: 2 * width }
    }

    /// The row for step `line * LINE + k`.
    #[inline(always)]
    pub fn offset(self, width: usize, line: usize, k: usize) -> usize {
        line * self.line_stride + k / 2 * self.pair_stride + k % 2 * width
    }
}

#[derive(Clone, Copy)]
pub struct Panel<'a, E> {
    pub elements: &'a [E],
    pub steps: usize,
    pub order: Order,
}

/// Rows that will be needed soon. They are never read, so they may lie anywhere.
#[derive(Clone, Copy)]
pub struct Ahead<E> {
    pub start: *const E,
    pub order: Order,
}

/// `0..total` cut into the fewest pieces of at most a given size, as equal as can be.
#[derive(Clone, Copy)]
pub struct Pieces {
    total: usize,
    pub count: usize,
}

impl Pieces {
    pub fn new(total: usize, at_most: usize) -> Self {
        Self { total, count: total.div_ceil(at_most) }
    }

    pub fn exactly(total: usize, count: usize) -> Self {
        Self { total, count }
    }

    /// The piece that `item` is in.
    pub fn find(self, item: usize) -> usize {
        ((item + 1) * self.count - 1) / self.total
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> Range<usize> {
        index * self.total / self.count..(index + 1) * self.total / self.count
    }

    /// What some pieces cover together.
    #[inline(always)]
    pub fn span(self, pieces: Range<usize>) -> Range<usize> {
        self.get(pieces.start).start..self.get(pieces.end - 1).end
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |index| self.get(index))
    }
}

/// Runs `body` in a function of its own, with the constant `ROWS` equal to `rows`.
macro_rules! with_rows {
    ($simd:ident: $isa:ty, $rows:expr, |$constant:ident| $body:expr) => {
        with_rows!(@ $simd, $isa, $rows, $constant, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@ $simd:ident, $isa:ty, $rows:expr, $constant:ident, $body:expr, $($height:literal)*) => {
        match $rows {
            $($height if const { $height <= <$isa>::TILE_ROWS } => {
                const $constant: usize = $height;
                $crate::simd::enter!($simd, $body)
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(crate) use with_rows;
