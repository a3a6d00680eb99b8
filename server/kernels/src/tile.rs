//! The one inner loop, shared by matrix products and both halves of attention.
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

    /// Adds `tile * panel`, for as many steps as the panel has rows.
    #[inline(always)]
    pub fn add_product<E: Element>(&mut self, simd: S, tile: &[Line], panel: &[E], mut ahead: Prefetch) {
        let (tile, _) = tile.as_chunks::<ROWS>();
        let whole = panel.chunks_exact(LINE * S::PANEL);
        let (last, whole_count) = (whole.remainder(), whole.len());
        for (lines, rows) in tile[..whole_count].iter().zip(whole) {
            for k in 0..LINE {
                ahead.step();
                self.add_step(simd, lines, k, &rows[k * S::PANEL..]);
            }
        }
        for (k, row) in last.chunks_exact(S::PANEL).enumerate() {
            self.add_step(simd, &tile[whole_count], k, row);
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

/// Fetches what will be needed next, a little at each step of a product, so that memory and arithmetic overlap.
#[derive(Clone, Copy)]
pub struct Prefetch {
    address: *const u8,
    bytes_per_step: usize,
}

impl Prefetch {
    pub fn new<T>(start: *const T, bytes_per_step: usize) -> Self {
        Self { address: start.cast(), bytes_per_step }
    }

    #[inline(always)]
    fn step(&mut self) {
        prefetch(self.address);
        self.address = self.address.wrapping_add(self.bytes_per_step);
    }
}

/// Writes `values` as one row of a tile of `rows` rows, padded with zeros to a whole line.
#[inline(always)]
pub fn put_row(tile: &mut [Line], rows: usize, row: usize, values: &[f32]) {
    let (whole, rest) = values.as_chunks::<LINE>();
    for (index, &line) in whole.iter().enumerate() {
        tile[index * rows + row] = Line(line);
    }
    if !rest.is_empty() {
        let line = &mut tile[whole.len() * rows + row].0;
        line.fill(0.0);
        line[..rest.len()].copy_from_slice(rest);
    }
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

    #[inline(always)]
    pub fn get(self, index: usize) -> Range<usize> {
        index * self.total / self.count..(index + 1) * self.total / self.count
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
