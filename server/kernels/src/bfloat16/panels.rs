//! Bfloat16 weights in about 12 bits each, with no loss.
//!
//! A weight's high byte holds its sign and all but one bit of its exponent. In a trained matrix, 16 such bytes cover all
//! but a few in 10,000 weights. So a weight is kept as its low byte and a 4-bit code, which a byte shuffle looks up.
//!
//! The weights that are decoded at once, two vectors of them, are a *group*. A group with a weight that has no code is
//! *raw*: it is kept whole in a list beside the others. A matrix that does not compress has only raw groups.
//!
//! A part is the low bytes of two groups and then their codes, in the lower and the upper halves of the same bytes.
//! The parts of a block lie in different streams, for the reason that `Order::streams` gives.

use half::bf16;

use super::{
    BLOCK, Bf16Dots, Dots, PART,
    words::{Table, Words, byte_of_word, decode_word},
};
use crate::{
    memory::{Line, Region},
    simd::{Simd, prefetch},
};

pub(super) const PARTS: usize = BLOCK / PART;
pub(super) const GROUPS: usize = 2 * PARTS;

pub(super) const fn part_bytes(panel: usize) -> usize {
    PART * panel * 3 / 2
}

pub struct Bf16Panels {
    /// The instructions that the weights are ordered for.
    pub dots: Bf16Dots,
    /// In each panel.
    pub blocks: usize,
    pub(super) width: usize,
    pub(super) table: Table,
    /// Empty if all groups are raw.
    pub(super) streams: Region,
    /// A `u16` for each block, with a bit set for each of its raw groups.
    pub(super) masks: Region,
    /// A `usize` for each panel: the raw groups before it.
    pub(super) raw_before: Region,
    pub(super) raw: Region,
}

impl Bf16Panels {
    fn stream_stride(&self) -> usize {
        self.streams.get::<u8>().len() / PARTS
    }

    /// These blocks of a panel. `S` is the instruction set that the matrix was packed for.
    #[inline(always)]
    pub fn get<S: Words>(&self, panel: usize, blocks: std::ops::Range<usize>) -> Weights<'_> {
        assert!(self.width == S::PANEL && (S::DECODES || self.stream_stride() == 0));
        let masks = &self.masks.get::<u16>()[panel * self.blocks..][..self.blocks];
        let skipped: u32 = masks[..blocks.start].iter().map(|mask| mask.count_ones()).sum();
        let raw = &self.raw.get::<bf16>()[(self.raw_before.get::<usize>()[panel] + skipped as usize) * 2 * S::PANEL..];
        let first_byte = (panel * self.blocks + blocks.start) * part_bytes(S::PANEL);
        let streams = self.streams.get::<u8>().get(first_byte..).unwrap_or_default();
        // Far enough to hide a read from memory: a compressed matrix has a raw group only now and then.
        let raw_lead = if streams.is_empty() { 4096 / size_of::<bf16>() } else { 8 * S::PANEL };
        for word in (0..8 * S::PANEL).step_by(size_of::<Line>() / size_of::<bf16>()) {
            prefetch(raw.as_ptr().wrapping_add(word));
        }
        let stream_stride = self.stream_stride();
        Weights { table: self.table, streams, stream_stride, masks: &masks[blocks], raw, raw_lead }
    }

    /// The share that tile `turn` of `turns` fetches of the `blocks` from `first` on, which are counted through all panels.
    #[inline(always)]
    pub fn ahead<S: Simd>(&self, first: usize, blocks: usize, turn: usize, turns: usize) -> Ahead {
        let stride = part_bytes(S::PANEL).div_ceil(turns);
        let offset = first * part_bytes(S::PANEL) + turn * blocks * stride;
        let streams = self.streams.get::<u8>();
        // With no streams there is nothing to fetch, and an address that is not mapped would cost a page walk each time.
        if streams.is_empty() {
            return Ahead { start: self.table.as_ptr(), stride: 0, stream_stride: 0 };
        }
        Ahead { start: streams.as_ptr().wrapping_add(offset), stride, stream_stride: self.stream_stride() }
    }

    /// Reads back one column of a panel.
    pub fn read_row<D: Dots>(&self, _dots: D, panel: usize, column: usize, out: &mut [f32]) {
        let width = 2 * D::Simd::PANEL;
        let Weights { table, streams, stream_stride, masks, mut raw, .. } = self.get::<D::Simd>(panel, 0..self.blocks);
        for (block, (out, mask)) in out.chunks_mut(BLOCK).zip(masks).enumerate() {
            for (step, value) in out.iter_mut().enumerate() {
                let (part, place) = (step / PART, D::place(step % PART, column));
                let (half, word) = (place / width, place % width);
                let bit = 1 << (2 * part + half);
                let weight = if mask & bit == 0 {
                    let first = part * stream_stride + block * part_bytes(D::Simd::PANEL);
                    let bytes = &streams[first + byte_of_word(word, D::Simd::PANEL)..];
                    decode_word(&table, bytes[half * width], bytes[2 * width], half == 1)
                } else {
                    raw[(mask & (bit - 1)).count_ones() as usize * width + word]
                };
                *value = weight.to_f32();
            }
            raw = &raw[mask.count_ones() as usize * width..];
        }
    }
}

/// Bytes that will be needed soon. They are never read, so they may lie anywhere.
#[derive(Clone, Copy)]
pub struct Ahead {
    start: *const u8,
    /// From one block to the next.
    stride: usize,
    stream_stride: usize,
}

impl Ahead {
    /// Whether so many tiles take turns that each fetches no more than a line for each part.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn is_one_line(self) -> bool {
        self.stride <= size_of::<Line>()
    }

    #[inline(always)]
    fn fetch(self, block: usize, part: usize, bytes: usize) {
        let start = self.start.wrapping_add(block * self.stride + part * self.stream_stride);
        for line in 0..bytes.div_ceil(size_of::<Line>()) {
            prefetch(start.wrapping_add(line * size_of::<Line>()));
        }
    }
}

/// Moves the branch that calls it out of the way of the other.
#[cold]
#[inline]
fn rarely() {}

/// Some blocks of one panel.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    table: Table,
    /// Has the part of every group that `masks` does not mark.
    streams: &'a [u8],
    stream_stride: usize,
    masks: &'a [u16],
    /// Has every group that it marks.
    raw: &'a [bf16],
    raw_lead: usize,
}

impl Weights<'_> {
    #[inline(always)]
    pub(super) fn blocks(&self) -> usize {
        self.masks.len()
    }

    /// Calls `work(block, part, half, group)` in order, with an item of `blocks` for each block. Meanwhile it fetches
    /// `ahead`, so that memory and arithmetic overlap. `ROWS` is about how many rows `work` multiplies.
    #[inline(always)]
    pub(super) fn for_each_group<S: Words, B: Copy, const ROWS: usize, const FETCHES_ONE_LINE: bool>(
        self,
        simd: S,
        ahead: Ahead,
        blocks: impl IntoIterator<Item = B>,
        mut work: impl FnMut(B, usize, usize, [S::Words; 2]),
    ) {
        let Self { table, streams, stream_stride, masks, mut raw, raw_lead } = self;
        let width = 2 * S::PANEL;
        for (index, (mask, block)) in masks.iter().zip(blocks).enumerate() {
            prefetch(std::ptr::from_ref(mask).wrapping_add(size_of::<Line>()));
            let (mut start, mut mask) = (index * part_bytes(S::PANEL), u32::from(*mask));
            // Macros, since `work` has to be inlined with a constant `half`.
            macro_rules! group {
                ($part:expr, $half:literal, $may_be_raw:literal) => {
                    let words = if S::DECODES && !($may_be_raw && mask & (1 << $half) != 0) {
                        // SAFETY: the group is not raw, so the streams have its part.
                        let bytes = unsafe { streams.get_unchecked(start..start + part_bytes(S::PANEL)) };
                        simd.decode(&table, &bytes[$half * width..], &bytes[2 * width..], $half == 1)
                    } else {
                        if S::DECODES {
                            rarely();
                        }
                        let group;
                        // SAFETY: `raw` has a group for each bit of `masks`, and without `DECODES` all bits are set.
                        (group, raw) = unsafe { raw.split_at_unchecked(width) };
                        for word in (0..width).step_by(size_of::<Line>() / size_of::<bf16>()) {
                            prefetch(group.as_ptr().wrapping_add(raw_lead + word));
                        }
                        [simd.load_words(group), simd.load_words(&group[S::PANEL..])]
                    };
                    work(block, $part, $half, words);
                };
            }
            macro_rules! parts {
                (may_be_raw: $may_be_raw:literal) => {
                    for part in 0..PARTS {
                        if S::DECODES {
                            ahead.fetch(index, part, if FETCHES_ONE_LINE { 1 } else { part_bytes(S::PANEL) });
                        }
                        group!(part, 0, $may_be_raw);
                        group!(part, 1, $may_be_raw);
                        (start, mask) = (start + stream_stride, mask >> 2);
                    }
                };
            }
            // With few rows, the tests of the mask would be a good part of all instructions.
            if S::DECODES && ROWS <= 4 && mask == 0 { parts!(may_be_raw: false) } else { parts!(may_be_raw: true) }
        }
    }
}
