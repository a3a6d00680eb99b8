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
};

/// The weights that share a scale. As many 16-bit inputs fill a [`Line`].
pub const GROUP: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bits {
    Four = 4,
    Eight = 8,
}

/// The 16-bit words that hold one group of each of a panel's columns.
///
/// First come the scales, as a panel's row of bfloat16. Then come rows with a pair of words for each column. The two
/// words hold an even step's weight and the next one's in their lowest bits, then the next two steps', and so on.
#[derive(Clone, Copy)]
pub struct Block {
    pub bits: Bits,
    pub width: usize,
}

impl Block {
    #[inline(always)]
    pub fn words(self) -> usize {
        self.width * (1 + GROUP * self.bits as usize / 16)
    }

    /// The word and the first bit of a weight.
    #[inline(always)]
    fn place(self, column: usize, k: usize) -> (usize, usize) {
        let (bits, pair) = (self.bits as usize, k / 2);
        (self.width + (pair * bits / 16 * self.width + column) * 2 + k % 2, pair * bits % 16)
    }

    /// Rounds a column's weights into a block that has zeros there.
    #[inline(always)]
    pub fn write(self, block: &mut [i16], column: usize, weights: &[f32; GROUP]) {
        let (scale, levels) = round_group(weights, self.bits);
        block[bf16::place(column, self.width)] = scale.to_bits() as i16;
        for (k, level) in levels.into_iter().enumerate() {
            let (word, bit) = self.place(column, k);
            block[word] |= (level & ((1 << self.bits as usize) - 1)) << bit;
        }
    }

    pub fn read(self, block: &[i16], column: usize, out: &mut [f32]) {
        let scale = bf16::from_bits(block[bf16::place(column, self.width)] as u16).to_f32();
        let spare = 16 - self.bits as usize;
        for (k, value) in out.iter_mut().enumerate() {
            let (word, bit) = self.place(column, k);
            *value = scale * f32::from(block[word] << (spare - bit) >> spare);
        }
    }
}

/// Words that will be needed soon, `stride` further on at each group. They are never read, so they may lie anywhere.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: *const i16,
    pub stride: usize,
}

/// Writes `tile * panel` to `out`, whose rows are `stride` apart. The tile is kept as `[group][row]`.
#[inline(always)]
pub fn multiply_tile<I: Integers, const BITS: usize, const ROWS: usize>(
    integers: I,
    tile: &[Line],
    panel: &[i16],
    ahead: Ahead,
    (out, stride): (&mut [f32], usize),
) {
    let (simd, width, lanes) = (integers.simd(), I::Simd::PANEL, I::Simd::LANES);
    let block_words = Block { bits: if BITS == 4 { Bits::Four } else { Bits::Eight }, width }.words();
    let mut totals = [[simd.splat(0.0); 2]; ROWS];
    let mut next = ahead.start;
    for (lines, block) in tile.as_chunks::<ROWS>().0.iter().zip(panel.chunks_exact(block_words)) {
        let (scales, words) = block.split_at(width);
        let mut sums = [[integers.zero(); 2]; ROWS];
        for (index, words) in words.chunks_exact(2 * width).enumerate() {
            prefetch(next.wrapping_add(index * 2 * width));
            if width > 16 {
                prefetch(next.wrapping_add(index * 2 * width + width));
            }
            add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 0);
            add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 1);
            if BITS == 4 {
                add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 2);
                add_step::<I, BITS, ROWS>(integers, &mut sums, lines, words, index, 3);
            }
        }
        prefetch(next.wrapping_add(words.len()));
        next = next.wrapping_add(ahead.stride);
        let scales = bf16::load_row(simd, cast_slice(scales));
        for (totals, sums) in totals.iter_mut().zip(sums) {
            totals[0] = simd.mul_add(integers.to_floats(sums[0]), scales[0], totals[0]);
            totals[1] = simd.mul_add(integers.to_floats(sums[1]), scales[1], totals[1]);
        }
    }
    for (row, [low, high]) in totals.into_iter().enumerate() {
        simd.store(low, &mut out[row * stride..]);
        simd.store(high, &mut out[row * stride + lanes..]);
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
