//! The inner loops. A span of a panel is decoded into the first-level cache, and all tiles go through it. A few rows
//! skip the cache, and multiply from the registers.
//!
//! Winograd's inner product (1968) trades half of the multiplications for additions:
//! `x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1`. The last two terms belong to a row and to a column alone, so they
//! are summed once. In integers that is exact, so any row may take either way and get the same bits.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use bytemuck::cast_slice_mut;

use super::{
    Int16Panels, SPAN_BLOCKS, SPAN_LINES,
    inputs::{OWN_TERM, SCALE},
    instructions::{Vector, Words},
    panels::PART_VECTORS,
};
use crate::{
    memory::{LINE, Line},
    simd::{Simd, enter, prefetch, vectors::Vectors},
    tile::{STREAMS, with_rows},
};

/// A lone tile waits on memory, and fetches this many bytes ahead in each of its streams.
const LONE_TILE_LOOKAHEAD: usize = 768;
/// The space that a decoded span may take: its parts, and the columns' terms.
pub const DECODED_LINES: usize = 4 * SPAN_BLOCKS * STREAMS + 2;

/// Writes `body` out for each row. The compiler would keep so long a loop, and its sums in memory.
macro_rules! each_row {
    ($rows:expr, |$row:ident| $body:expr) => {
        each_row!(@ $rows, $row, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    (@ $rows:expr, $row:ident, $body:expr, $($number:literal)*) => {
        $(if const { $number < $rows } {
            let $row = $number % $rows;
            $body;
        })*
    };
}

/// Writes `body` out for each stream. A Zen 5 prefetches by load instruction, and one that goes round all the streams
/// got under half of the bandwidth.
macro_rules! each_stream {
    (|$stream:ident| $body:expr) => {
        each_row!(STREAMS, |$stream| $body)
    };
}

/// Some rows, and their sums for one panel.
pub struct Tile<'a> {
    pub rows: usize,
    /// `[span][line][row]`.
    pub inputs: &'a [Line],
    /// `[row][column]`. The product is added to them.
    pub sums: &'a mut [f32],
}

/// Takes a tile of few rows through all the spans of a panel.
#[inline(never)]
pub fn multiply_few<W: Words>(words: W, panels: &Int16Panels, panel: usize, tile: Tile) {
    let simd = words.simd();
    with_rows!(simd: W, tile.rows, |ROWS| {
        if const { ROWS > W::FEW_ROWS } {
            unreachable!("the rows are few");
        }
        let (inputs, _) = tile.inputs.as_chunks::<ROWS>().0.as_chunks::<SPAN_LINES>();
        for (span, lines) in inputs[..panels.spans()].iter().enumerate() {
            let stored = Stored::new(words, panels, (panel, span));
            let mut dots = [[simd.splat(0.0); 2]; ROWS];
            for (block, lines) in lines[..stored.blocks].iter().enumerate() {
                let ahead = stored.address(block).wrapping_add(LONE_TILE_LOOKAHEAD);
                each_stream!(|stream| {
                    fetch(ahead.wrapping_add(stream * stored.stride), part_bytes::<W>());
                    // SAFETY: both loops keep to their bounds.
                    let weights = unsafe { stored.decode(block, stream) };
                    add_plainly(words, &mut dots, lines, 2 * stream, [weights[0], weights[1]]);
                    add_plainly(words, &mut dots, lines, 2 * stream + 1, [weights[2], weights[3]]);
                });
            }
            add_scaled(words, dots, &lines[SPAN_BLOCKS], stored.scales(), tile.sums);
        }
    });
}

/// One span of a panel, as 16-bit integers.
pub struct Decoded<'a, W: Words> {
    words: W,
    /// `[block][stream][vector]`.
    weights: &'a [f32],
    /// What Winograd's sums have too much, for each column.
    terms: &'a [f32],
    stored: Stored<'a, W>,
    /// The span to fetch meanwhile.
    next: *const u8,
}

impl<'a, W: Words> Decoded<'a, W> {
    /// `own` and `next` are each a panel and a span.
    #[inline(always)]
    pub fn new(
        words: W,
        panels: &'a Int16Panels,
        own: (usize, usize),
        next: (usize, usize),
        space: &'a mut [Line],
    ) -> Self {
        let (simd, lanes, stored) = (words.simd(), W::Simd::LANES, Stored::new(words, panels, own));
        let (terms, weights) = cast_slice_mut::<_, f32>(space).split_at_mut(2 * LINE);
        let weights = &mut weights[..stored.blocks * STREAMS * 4 * lanes];
        enter!(simd, {
            let mut sums = [simd.splat(0.0); 2];
            for (block, parts) in weights.chunks_exact_mut(STREAMS * 4 * lanes).enumerate() {
                each_stream!(|stream| {
                    // SAFETY: both loops keep to their bounds.
                    let part = unsafe { stored.decode(block, stream) };
                    for vector in 0..4 {
                        simd.store(part[vector], &mut parts[(4 * stream + vector) * lanes..]);
                    }
                    if W::WINOGRAD_ROWS > 0 {
                        sums = [
                            words.add_product(sums[0], part[0], part[2]),
                            words.add_product(sums[1], part[1], part[3]),
                        ];
                    }
                });
            }
            simd.store(sums[0], terms);
            simd.store(sums[1], &mut terms[lanes..]);
        });
        let next = panels.streams.get::<u8>().as_ptr().wrapping_add(start::<W>(panels, next));
        Self { words, weights, terms, stored, next }
    }

    /// The tiles take turns at fetching the next span, `share` bytes of each part each. The inputs start with this span's.
    #[inline(always)]
    pub fn multiply(&self, tile: Tile, turn: usize, share: usize) {
        let simd = self.words.simd();
        let ahead = self.next.wrapping_add(turn * SPAN_BLOCKS * share);
        // Tall tiles are the usual ones, and the only ones that are worth a second loop.
        if share <= size_of::<Line>() && tile.rows >= (2 * W::TILE_ROWS).div_ceil(3) {
            with_rows!(simd: W, tile.rows, |ROWS| if const { ROWS >= (2 * W::TILE_ROWS).div_ceil(3) } {
                self.multiply_rows::<ROWS, true>(tile, ahead, share)
            })
        } else {
            with_rows!(simd: W, tile.rows, |ROWS| if const { ROWS >= W::TILE_ROWS / 2 } {
                self.multiply_rows::<ROWS, false>(tile, ahead, share)
            } else {
                unreachable!("a tile of several has at least half of the most rows")
            })
        }
    }

    /// One of many tiles has few weights to fetch, but finds its inputs in the second-level cache.
    #[inline(always)]
    fn multiply_rows<const ROWS: usize, const IS_ONE_OF_MANY: bool>(
        &self,
        tile: Tile,
        mut ahead: *const u8,
        share: usize,
    ) {
        let (words, simd, lanes) = (self.words, self.words.simd(), W::Simd::LANES);
        let lines = &tile.inputs.as_chunks::<ROWS>().0[..SPAN_LINES];
        let mut dots = [[simd.splat(0.0); 2]; ROWS];
        for (lines, parts) in lines.iter().zip(self.weights.chunks_exact(STREAMS * 4 * lanes)) {
            each_stream!(|stream| {
                let ahead = ahead.wrapping_add(stream * self.stored.stride);
                if !IS_ONE_OF_MANY && W::FETCHES_TO_L1 {
                    for line in 0..part_bytes::<W>().div_ceil(size_of::<Line>()) {
                        fetch_to_l1(ahead.cast(), line);
                    }
                } else {
                    fetch(ahead, if IS_ONE_OF_MANY { 1 } else { part_bytes::<W>() });
                }
                if IS_ONE_OF_MANY && stream < ROWS {
                    // Those of the block after the next, which may be the next tile's.
                    for first in (0..ROWS).step_by(STREAMS) {
                        fetch_to_l1(lines.as_ptr(), 2 * ROWS + first + stream);
                    }
                }
                let load = |vector: usize| simd.load(&parts[(4 * stream + vector) * lanes..]);
                add_both_ways(words, &mut dots, lines, stream, [load(0), load(1), load(2), load(3)]);
            });
            ahead = ahead.wrapping_add(share);
        }
        let terms = [simd.load(self.terms), simd.load(&self.terms[lanes..])];
        each_row!(ROWS, |row| {
            if IS_ONE_OF_MANY {
                fetch_to_l1(lines[SPAN_BLOCKS].as_ptr(), 2 * ROWS + row);
            }
            if takes_winograd::<W>(row) {
                let own = simd.splat(lines[SPAN_BLOCKS][row].0[OWN_TERM]);
                for half in 0..2 {
                    dots[row][half] = words.subtract(words.subtract(dots[row][half], own), terms[half]);
                }
            }
        });
        add_scaled(words, dots, &lines[SPAN_BLOCKS], self.stored.scales(), tile.sums);
    }
}

/// One span of a panel, as it is kept.
struct Stored<'a, W> {
    words: W,
    /// From the span's first part on. It was seen to hold all the others.
    bytes: &'a [u8],
    stride: usize,
    blocks: usize,
    exponents: &'a [u8],
}

impl<'a, W: Words> Stored<'a, W> {
    #[inline(always)]
    fn new(words: W, panels: &'a Int16Panels, (panel, span): (usize, usize)) -> Self {
        let (width, stride) = (W::Simd::PANEL, panels.stream_stride());
        let blocks = SPAN_BLOCKS.min(panels.blocks - span * SPAN_BLOCKS);
        let bytes = &panels.streams.get()[start::<W>(panels, (panel, span))..];
        assert!((STREAMS - 1) * stride + blocks * part_bytes::<W>() <= bytes.len());
        let exponents = &panels.exponents.get::<u8>()[(panel * panels.spans() + span) * width..][..width];
        prefetch(exponents.as_ptr().wrapping_add(8 * width));
        Self { words, bytes, stride, blocks, exponents }
    }

    #[inline(always)]
    fn address(&self, block: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(block * part_bytes::<W>())
    }

    /// # Safety
    /// `block` must be below `self.blocks`, and `stream` below `STREAMS`.
    #[inline(always)]
    unsafe fn decode(&self, block: usize, stream: usize) -> [Vector<W>; 4] {
        // SAFETY: `new` has checked the end of the last stream's last part, and any bits make a vector.
        self.words.decode(unsafe {
            self.address(block).add(stream * self.stride).cast::<[_; PART_VECTORS]>().read_unaligned()
        })
    }

    #[inline(always)]
    fn scales(&self) -> [Vector<W>; 2] {
        [self.words.scales(self.exponents), self.words.scales(&self.exponents[W::Simd::LANES..])]
    }
}

pub const fn part_bytes<W: Words>() -> usize {
    PART_VECTORS * size_of::<Vector<W>>()
}

/// Where a span of a panel starts in each stream.
#[inline(always)]
fn start<W: Words>(panels: &Int16Panels, (panel, span): (usize, usize)) -> usize {
    (panel * panels.blocks + span * SPAN_BLOCKS) * part_bytes::<W>()
}

const fn takes_winograd<W: Words>(row: usize) -> bool {
    row % 3 < W::WINOGRAD_ROWS
}

#[inline(always)]
fn add_plainly<W: Words, const ROWS: usize>(
    words: W,
    dots: &mut [[Vector<W>; 2]; ROWS],
    lines: &[Line; ROWS],
    step: usize,
    [low, high]: [Vector<W>; 2],
) {
    each_row!(ROWS, |row| {
        // Two inputs are as wide as a float32.
        let x = words.simd().splat(lines[row].0[step]);
        dots[row] = [words.add_product(dots[row][0], x, low), words.add_product(dots[row][1], x, high)];
    });
}

#[inline(always)]
fn add_both_ways<W: Words, const ROWS: usize>(
    words: W,
    dots: &mut [[Vector<W>; 2]; ROWS],
    lines: &[Line; ROWS],
    stream: usize,
    weights: [Vector<W>; 4],
) {
    each_row!(ROWS, |row| {
        let x = [words.simd().splat(lines[row].0[2 * stream]), words.simd().splat(lines[row].0[2 * stream + 1])];
        let [low, high] = dots[row];
        dots[row] = if takes_winograd::<W>(row) {
            words.add_products_of_sums([low, high], x, weights)
        } else {
            let (low, high) = (words.add_product(low, x[0], weights[0]), words.add_product(high, x[0], weights[1]));
            [words.add_product(low, x[1], weights[2]), words.add_product(high, x[1], weights[3])]
        };
    });
}

#[inline(always)]
fn add_scaled<W: Words, const ROWS: usize>(
    words: W,
    dots: [[Vector<W>; 2]; ROWS],
    last_lines: &[Line; ROWS],
    scales: [Vector<W>; 2],
    sums: &mut [f32],
) {
    let (simd, sums) = (words.simd(), &mut sums[..ROWS * W::Simd::PANEL]);
    each_row!(ROWS, |row| {
        let input_scale = simd.splat(last_lines[row].0[SCALE]);
        for half in 0..2 {
            let sums = &mut sums[(2 * row + half) * W::Simd::LANES..];
            let scale = simd.times(input_scale, scales[half]);
            simd.store(simd.mul_add(simd.sums_to_floats(dots[row][half]), scale, simd.load(sums)), sums);
        }
    });
}

#[inline(always)]
fn fetch(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(size_of::<Line>()) {
        prefetch(start.wrapping_add(line * size_of::<Line>()));
    }
}

#[inline(always)]
fn fetch_to_l1(lines: *const Line, index: usize) {
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(lines.wrapping_add(index).cast()) };
}
