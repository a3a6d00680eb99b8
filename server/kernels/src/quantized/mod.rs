//! Weights as small integers, with a bfloat16 scale for each group of 32 along a row.
//!
//! With 4 bits each input has a scale too, which evens out the weights that meet it. Training leaves small weights on
//! the inputs whose activations are large, and it is there that an error costs most. With 8 bits, which the output head
//! has, these scales are 1: fitted ones moved SmolLM2's logprobs more.
//!
//! The other side of a product is rounded to 16-bit integers, with a scale for each row. Language models have a few
//! activations that are hundreds of times the rest, which 8 bits would have to meet with a scale for each group. And
//! without VNNI, x86 multiplies 16-bit words as fast as it does bytes of full range.
//!
//! A group's sum is exact, and the groups are added in order, so a result does not depend on the batch.

mod rounding;

use bytemuck::{cast_ref, cast_slice, cast_slice_mut};
use half::bf16;
pub use rounding::{input_scales, put_row, round_group};

use crate::{
    Element,
    memory::Line,
    simd::{Integers, Simd, prefetch},
    tile::stream_stride,
};

/// The weights that share a scale. As many 16-bit inputs fill a [`Line`].
pub const GROUP: usize = 32;

/// A scale, and the levels that it multiplies.
pub type Group = (bf16, [i16; GROUP]);

/// A row of weights that a checkpoint has quantized already.
#[derive(Clone, Copy)]
pub struct IntegerRow<'a> {
    /// In two's complement, padded to whole groups. With 4 bits, the low half of a byte comes first.
    pub levels: &'a [u8],
    /// One for each group.
    pub scales: &'a [bf16],
}

impl IntegerRow<'_> {
    pub(crate) fn group(self, index: usize, bits: Bits) -> Group {
        let (bits, first) = (bits as usize, index * GROUP);
        let level = |k: usize| {
            let bit = (first + k) * bits;
            i16::from((self.levels[bit / 8] as i8) << (8 - bits - bit % 8) >> (8 - bits))
        };
        (self.scales[index], std::array::from_fn(level))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bits {
    Four = 4,
    Eight = 8,
}

impl Bits {
    /// The rows of words in a block.
    #[inline(always)]
    const fn rows(self) -> usize {
        GROUP * self as usize / 32
    }
}

/// Where a matrix keeps its 16-bit words. A *block* is one group of each of a panel's columns.
///
/// A block's rows have a pair of words for each column. The two words hold an even step's weight and the next one's in
/// their lowest bits, then the next two steps', and so on. As with floats, each row lies in a stream of its own that runs
/// through all blocks. The last stream has the scales, as panels' rows of bfloat16.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub bits: Bits,
    width: usize,
    count: usize,
    stream_stride: usize,
}

impl Blocks {
    pub fn new(bits: Bits, width: usize, count: usize) -> Self {
        Self { bits, width, count, stream_stride: stream_stride::<i16>(count * 2 * width) }
    }

    pub fn words(self) -> usize {
        self.scales(self.count)
    }

    #[inline(always)]
    fn scales(self, block: usize) -> usize {
        self.bits.rows() * self.stream_stride + block * self.width
    }

    /// The word and the first bit of a weight.
    #[inline(always)]
    fn place(self, block: usize, column: usize, k: usize) -> (usize, usize) {
        let bit = k / 2 * self.bits as usize;
        (bit / 16 * self.stream_stride + (block * self.width + column) * 2 + k % 2, bit % 16)
    }

    /// Writes a column's group by calling `set(word, bits)` for the bits to set in words that start as zeros.
    #[inline(always)]
    pub fn write(self, block: usize, column: usize, (scale, levels): Group, mut set: impl FnMut(usize, i16)) {
        set(self.scales(block) + bf16::place(column, self.width), scale.to_bits() as i16);
        for (k, level) in levels.into_iter().enumerate() {
            let (word, bit) = self.place(block, column, k);
            set(word, (level & ((1 << self.bits as usize) - 1)) << bit);
        }
    }

    pub fn read(self, words: &[i16], block: usize, column: usize, out: &mut [f32]) {
        let scale = bf16::from_bits(words[self.scales(block) + bf16::place(column, self.width)] as u16).to_f32();
        let spare = 16 - self.bits as usize;
        for (k, value) in out.iter_mut().enumerate() {
            let (word, bit) = self.place(block, column, k);
            *value = scale * f32::from(words[word] << (spare - bit) >> spare);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub words: &'a [i16],
    pub blocks: Blocks,
    pub first_block: usize,
}

/// Words of the first stream that will be needed soon, `stride` further on at each group. They are never read, so they
/// may lie anywhere.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: usize,
    pub stride: usize,
}

/// Writes `tile * panel` to `out`, row after row. The tile is kept as `[group][row]`.
#[inline(always)]
pub fn multiply_tile<I: Integers, const BITS: usize, const ROWS: usize>(
    integers: I,
    tile: &[Line],
    panel: Panel,
    ahead: Ahead,
    out: &mut [f32],
) {
    let (simd, width, lanes) = (integers.simd(), I::Simd::PANEL, I::Simd::LANES);
    let Panel { words: all, blocks, first_block } = panel;
    let (tile, rows) = (tile.as_chunks::<ROWS>().0, const { if BITS == 4 { Bits::Four } else { Bits::Eight }.rows() });
    assert!(blocks.width == width && blocks.bits as usize == BITS);
    assert!(first_block + tile.len() <= blocks.count && blocks.words() <= all.len());
    let mut totals = [[simd.splat(0.0); 2]; ROWS];
    let mut next = ahead.start;
    for (block, lines) in (first_block..).zip(tile) {
        let mut sums = [[integers.zero(); 2]; ROWS];
        for index in 0..rows {
            let stream = index * blocks.stream_stride;
            prefetch(all.as_ptr().wrapping_add(stream + next));
            if width > 16 {
                prefetch(all.as_ptr().wrapping_add(stream + next + width));
            }
            let start = stream + block * 2 * width;
            // SAFETY: a stream has room for every block, and `all` was seen to hold every stream.
            let words = unsafe { all.get_unchecked(start..start + 2 * width) };
            add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 0);
            add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 1);
            if BITS == 4 {
                add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 2);
                add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 3);
            }
        }
        prefetch(all.as_ptr().wrapping_add(blocks.scales(0) + next / 2));
        next += ahead.stride;
        let scales = &all[blocks.scales(block)..][..width];
        let scales = bf16::load_row(simd, cast_slice(scales));
        for (totals, sums) in totals.iter_mut().zip(sums) {
            totals[0] = simd.mul_add(integers.to_floats(sums[0]), scales[0], totals[0]);
            totals[1] = simd.mul_add(integers.to_floats(sums[1]), scales[1], totals[1]);
        }
    }
    for (row, [low, high]) in totals.into_iter().enumerate() {
        simd.store(low, &mut out[row * width..]);
        simd.store(high, &mut out[row * width + lanes..]);
    }
}

/// Adds the pair of steps that a block's row number `index` holds in the given field of its `words`.
#[inline(always)]
fn add_step<I: Integers, const BITS: usize, const ROWS: usize>(
    integers: I,
    sums: &mut [[I::Sums; 2]; ROWS],
    lines: &[Line; ROWS],
    words: &[i16],
    index: usize,
    field: usize,
) {
    let (left, right) = ((16 - BITS * (field + 1)) as i32, (16 - BITS) as i32);
    let low = integers.shift(integers.load_pairs(words), left, right);
    let high = integers.shift(integers.load_pairs(&words[I::Simd::PANEL..]), left, right);
    for (sums, line) in sums.iter_mut().zip(lines) {
        let x = integers.splat_pair(cast_ref::<_, [[i16; 2]; GROUP / 2]>(line)[index * (16 / BITS) + field]);
        *sums = [integers.add_dots(sums[0], low, x), integers.add_dots(sums[1], high, x)];
    }
}

#[inline(always)]
fn as_groups(lines: &mut [Line]) -> &mut [[i16; GROUP]] {
    cast_slice_mut(lines)
}
