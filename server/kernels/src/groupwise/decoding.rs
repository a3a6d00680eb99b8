//! Reads a panel's codes and scales into vectors.

use std::slice;

use super::{
    CHUNK, Groupwise, Levels, QUADS, SMALLEST_GROUP, SPAN,
    coding::Coding,
    lanes::{Lanes, Vector, apart, multiply},
    layout::Layout,
    unrolled, with_bits,
};
use crate::{
    Element,
    element::with_element,
    memory::Line,
    simd::{Simd, prefetch},
};

/// How many blocks or groups ahead of its use a record is fetched.
const RECORDS_AHEAD: usize = 32;

/// The bytes of the `Coding` for a chunk, by quad and by half of the panel.
pub type Bytes<L> = [[<L as Lanes>::Lanes; 2]; QUADS];
/// Enough for a span.
pub type SpanTerms<L> = [Terms<L>; SPAN * CHUNK / SMALLEST_GROUP];

/// For both halves of a panel, `weight = byte * scale - offset`.
#[derive(Clone, Copy)]
pub struct Terms<L: Lanes> {
    pub scales: [Vector<L>; 2],
    pub offsets: [Vector<L>; 2],
}

impl<L: Lanes> Terms<L> {
    #[inline(always)]
    pub fn zero(lanes: L) -> Self {
        Self { scales: [lanes.simd().splat(0.0); 2], offsets: [lanes.simd().splat(0.0); 2] }
    }
}

/// One panel of a matrix.
pub struct Panel<'a> {
    pub form: &'a Groupwise,
    pub layout: &'a Layout,
    pub coding: &'a Coding,
    /// From its part of the first stream to its part of the last.
    pub codes: &'a [u8],
    pub blocks: &'a [u8],
    pub groups: &'a [u8],
    pub block_indices: Option<&'a [u32]>,
    pub block_shift: u32,
    pub group_shift: u32,
    /// How many chunks ahead of its use a piece is fetched.
    pub lookahead: usize,
}

/// The pieces of a panel, if its codes have `BITS` bits. With `MAPS` a code differs from its byte.
#[derive(Clone, Copy)]
pub struct Codes<'a, L, const BITS: usize, const MAPS: bool> {
    lanes: L,
    bytes: &'a [u8],
    stride: usize,
    ahead: usize,
    table: [u8; 16],
    flips: i32,
}

impl<'a, L: Lanes, const BITS: usize, const MAPS: bool> Codes<'a, L, BITS, MAPS> {
    const PIECE: usize = 4 * L::Simd::PANEL;

    #[inline(always)]
    pub fn new(lanes: L, panel: &Panel<'a>) -> Self {
        let (stride, ahead) = (panel.layout.stream_stride, panel.lookahead * Self::PIECE);
        let (table, flips) = (panel.coding.table, i32::from_ne_bytes([panel.coding.flip; 4]));
        Self { lanes, bytes: panel.codes, stride, ahead, table, flips }
    }

    #[inline(always)]
    pub fn chunk(&self, chunk: usize) -> Chunk<'_, L, BITS, MAPS> {
        let bytes = &self.bytes[chunk * Self::PIECE..][..(BITS - 1) * self.stride + Self::PIECE];
        for piece in 0..BITS {
            for line in 0..Self::PIECE / size_of::<Line>() {
                prefetch(bytes.as_ptr().wrapping_add(piece * self.stride + self.ahead + line * size_of::<Line>()));
            }
        }
        Chunk(Codes { bytes, ..*self })
    }
}

/// Codes whose bytes were seen to hold all pieces of their first chunk.
pub struct Chunk<'a, L, const BITS: usize, const MAPS: bool>(Codes<'a, L, BITS, MAPS>);

impl<L: Lanes, const BITS: usize, const MAPS: bool> Chunk<'_, L, BITS, MAPS> {
    #[inline(always)]
    pub fn quad<const QUAD: usize>(&self) -> [L::Lanes; 2] {
        [self.half::<QUAD>(0), self.half::<QUAD>(1)]
    }

    #[inline(always)]
    fn half<const QUAD: usize>(&self, half: usize) -> L::Lanes {
        let (Codes { lanes, table, flips, .. }, piece, bit) = (&self.0, QUAD * BITS / 8, QUAD * BITS % 8);
        let low = BITS.min(8 - bit);
        let code = lanes.field(self.load(piece, half), bit, low, 0);
        if const { QUAD * BITS % 8 + BITS > 8 } {
            lanes.xor(code, lanes.field(self.load(piece + 1, half), 0, BITS - low, low))
        } else if const { MAPS && BITS == 4 } {
            lanes.look_up_bytes(table, code)
        } else if const { MAPS && BITS == 8 } {
            lanes.xor(code, lanes.splat_lanes(*flips))
        } else {
            code
        }
    }

    #[inline(always)]
    fn load(&self, piece: usize, half: usize) -> L::Lanes {
        assert!(piece < BITS && half < 2);
        let (start, size) = (piece * self.0.stride + half * 4 * L::Simd::LANES, 4 * L::Simd::LANES);
        // SAFETY: `Codes::chunk` has checked the end of the last piece.
        self.0.lanes.load_lanes(unsafe { self.0.bytes.get_unchecked(start..start + size) })
    }
}

impl Panel<'_> {
    /// Whether a code differs from its byte.
    pub fn maps_codes(&self) -> bool {
        self.coding.flip != 0 || matches!(self.form.levels, Levels::Table(_))
    }

    #[inline(always)]
    pub fn decode<L: Lanes>(&self, lanes: L, chunk: usize, bytes: &mut Bytes<L>) {
        apart(
            lanes,
            #[inline(always)]
            move || {
                with_bits!(self.form.bits, |BITS| {
                    let codes = Codes::<L, BITS, true>::new(lanes, self);
                    let chunk = codes.chunk(chunk);
                    unrolled!(QUADS, |QUAD| bytes[QUAD % QUADS] = chunk.quad::<QUAD>());
                });
            },
        );
    }

    /// That of input `k`. With blocks of 16 the padding may have none, and takes the last.
    #[inline(always)]
    pub fn block(&self, k: usize) -> usize {
        self.block_indices.map_or(k >> self.block_shift, |indices| indices[k] as usize).min(self.layout.blocks - 1)
    }

    /// The terms of each group of the chunks from `first` on, as far as they or the span go.
    #[inline(always)]
    pub fn span_terms<L: Lanes>(&self, lanes: L, first: usize, terms: &mut SpanTerms<L>) {
        let groups = 1 + usize::from(self.coding.has_small_groups);
        self.terms(lanes, first * CHUNK, CHUNK / groups, &mut terms[..groups * SPAN.min(self.layout.chunks - first)]);
    }

    /// The terms of the inputs `first`, `first + step` and so on.
    #[inline(always)]
    pub fn terms<L: Lanes>(&self, lanes: L, first: usize, step: usize, terms: &mut [Terms<L>]) {
        apart(
            lanes,
            #[inline(always)]
            move || with_element!(self.form.scale_dtype, |E| self.read_all::<L, E>(lanes, first, step, terms)),
        );
    }

    #[inline(always)]
    fn read_all<L: Lanes, E: Element>(&self, lanes: L, first: usize, step: usize, terms: &mut [Terms<L>]) {
        let (simd, form, layout, width) = (lanes.simd(), *self.form, *self.layout, L::Simd::PANEL);
        assert!(layout.width == width && layout.blocks > 0 && first + terms.len() * step <= layout.chunks * CHUNK);
        let (group_shift, has_groups, zero) = (self.group_shift, form.group.is_some(), simd.splat(self.coding.zero));
        let (blocks, groups) = (self.blocks.as_ptr(), self.groups.as_ptr());
        let bytes = |record: *const u8, start: usize, half: usize| {
            // SAFETY: `Layout` gives a record this many bytes for each term that the form has, and no other is read.
            lanes.load_signed(unsafe { slice::from_raw_parts(record.add(start + half * width / 2), width / 2) })
        };
        let (mut own, mut zeros, mut end) = (Terms::zero(lanes), [zero; 2], 0);
        let block_inputs = if self.block_indices.is_some() { 1 } else { form.block };
        for (index, terms) in terms.iter_mut().enumerate() {
            let k = first + index * step;
            if k >= end {
                end = (k | (block_inputs - 1)) + 1;
                let record = blocks.wrapping_add(self.block(k) * layout.block_bytes);
                prefetch(record.wrapping_add(RECORDS_AHEAD * layout.block_bytes));
                let floats = |start: usize, count: usize| {
                    // SAFETY: the panel has this record. It starts with these floats, and its size keeps them aligned.
                    unsafe { slice::from_raw_parts(record.cast::<E>().add(start), count) }
                };
                own.scales = match layout.shares_scales {
                    true if size_of::<E>() == 4 => [simd.splat(floats(0, 1)[0].widen()); 2],
                    _ => E::load_row(simd, floats(0, width)),
                };
                if form.offsets {
                    own.offsets = E::load_row(simd, floats(width, width));
                }
                if form.zero_points {
                    for (half, zeros) in zeros.iter_mut().enumerate() {
                        let points = lanes.to_floats(lanes.and(bytes(record, layout.zero_points, half), 255));
                        *zeros = simd.mul_add(points, simd.splat(1.0), zero);
                    }
                }
            }
            let Terms { mut scales, mut offsets } = own;
            if has_groups {
                let record = groups.wrapping_add((k >> group_shift) * layout.group_bytes);
                prefetch(record.wrapping_add(RECORDS_AHEAD * layout.group_bytes));
                let mut multipliers = [bytes(record, 0, 0), bytes(record, 0, 1)];
                if form.offsets {
                    let mut others = multipliers;
                    if form.multiplier_bits == 4 {
                        others = [lanes.and(lanes.shift(others[0], -4), 15), lanes.and(lanes.shift(others[1], -4), 15)];
                        multipliers = [lanes.and(multipliers[0], 15), lanes.and(multipliers[1], 15)];
                    } else {
                        others = [bytes(record, width, 0), bytes(record, width, 1)];
                    }
                    offsets = times(lanes, offsets, others);
                }
                scales = times(lanes, scales, multipliers);
            }
            let offsets =
                [simd.mul_add(scales[0], zeros[0], offsets[0]), simd.mul_add(scales[1], zeros[1], offsets[1])];
            *terms = Terms { scales, offsets };
        }
    }
}

#[inline(always)]
fn times<L: Lanes>(lanes: L, floats: [Vector<L>; 2], [left, right]: [L::Lanes; 2]) -> [Vector<L>; 2] {
    [
        multiply(lanes.simd(), floats[0], lanes.to_floats(left)),
        multiply(lanes.simd(), floats[1], lanes.to_floats(right)),
    ]
}
