//! One layer's paged keys and values, laid out as the panels that attention multiplies by.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::{
    fetch,
    rounding::{Sizes, hadamard, round_pairs},
};
use crate::{
    BLOCK_SIZE,
    cache::Storage,
    memory::LINE,
    simd::vectors::{ROUND, Vectors},
};

/// With integers, a step of a product takes two numbers, half its length apart. In 16 bits such a pair is a word, and
/// in 8 bits half of one.
impl Storage {
    #[inline(always)]
    fn steps(self, numbers: usize) -> usize {
        if self.is_integer() { numbers.div_ceil(2) } else { numbers }
    }

    /// What so many lanes of a panel take in the cache.
    #[inline(always)]
    fn words(self, lanes: usize) -> usize {
        if self == Self::Int8 { lanes / 2 } else { lanes }
    }

    #[inline(always)]
    fn scales(self) -> usize {
        if self.is_integer() { BLOCK_SIZE } else { 0 }
    }
}

/// The words of one head in a block: the scales of keys and of values, then the keys as
/// `[position / PANEL][step][position % PANEL]`, then the values as `[dimension / PANEL][step][dimension % PANEL]`.
#[derive(Clone, Copy)]
pub struct Layout {
    pub head_dim: usize,
    pub keys: Storage,
    pub values: Storage,
}

impl Layout {
    /// In the product of a query and a key.
    #[inline(always)]
    pub fn key_steps(self) -> usize {
        self.keys.steps(self.head_dim)
    }

    /// In the weighted sum of a block's values.
    #[inline(always)]
    pub fn value_steps(self) -> usize {
        self.values.steps(BLOCK_SIZE)
    }

    /// Values are padded to whole panels on every instruction set.
    #[inline(always)]
    pub fn value_dim(self) -> usize {
        self.head_dim.next_multiple_of(BLOCK_SIZE)
    }

    /// The room that a head needs, padded with zeros, on its way to the cache.
    #[inline(always)]
    pub fn padded_dim(self) -> usize {
        self.value_dim() + LINE
    }

    #[inline(always)]
    pub fn value_scales(self) -> Range<usize> {
        self.keys.scales()..self.keys_start()
    }

    #[inline(always)]
    pub fn keys_start(self) -> usize {
        self.keys.scales() + self.values.scales()
    }

    #[inline(always)]
    pub fn values_start(self) -> usize {
        self.keys_start() + self.keys.words(BLOCK_SIZE * self.key_steps())
    }

    #[inline(always)]
    pub fn head_len(self) -> usize {
        self.values_start() + self.values.words(self.value_steps() * self.value_dim())
    }

    /// With 8-bit keys, queries and keys go through `hadamard` in groups of this many dimensions. Otherwise it is 1.
    #[inline(always)]
    pub fn hadamard_group(self) -> usize {
        if self.keys == Storage::Int8 { 1 << self.head_dim.trailing_zeros().min(7) } else { 1 }
    }

    /// Fetches what `write` will change in the head that starts at `head`.
    #[inline(always)]
    pub fn fetch_for_write(self, head: *const f32, column: usize, panel: usize) {
        fetch(head, self.values_start());
        for dimension in (0..self.value_dim()).step_by(panel) {
            let row = dimension * self.value_steps() + column % self.value_steps() * panel;
            fetch(head.wrapping_add(self.values_start() + self.values.words(row)), self.values.words(panel));
        }
    }

    /// Writes position `column` of a block. `key` and `value` have `padded_dim` numbers, and are left changed.
    #[inline(always)]
    pub fn write<S: Vectors>(self, simd: S, head: &mut [f32], column: usize, key: &mut [f32], value: &mut [f32]) {
        let mut sizes = Sizes::of(simd, value);
        if !sizes.are_finite() {
            // Even at weight zero, an infinity would spoil the earlier queries of its tile, and with them a prefix that
            // others share. A key spoils only the queries that see it.
            key[0] = f32::NAN;
            value.fill(0.0);
            sizes = Sizes::default();
        }

        if self.keys.is_integer() {
            hadamard(&mut key[..self.head_dim], self.hadamard_group());
            head[column] = round_pairs(simd, key, self.key_steps(), self.keys);
        }
        let (key, lane) = (&key[..self.key_steps()], column % S::PANEL);
        let panel = &mut head[self.keys_start() + self.keys.words((column - lane) * key.len())..];
        if self.keys == Storage::Int8 {
            for (row, word) in cast_slice_mut::<_, [u8; 2]>(panel).chunks_exact_mut(S::PANEL).zip(key) {
                row[lane] = [word.to_bits() as u8, (word.to_bits() >> 16) as u8];
            }
        } else {
            for (row, &word) in panel.chunks_exact_mut(S::PANEL).zip(key) {
                row[lane] = word;
            }
        }

        let (scale, steps) = (sizes.scale_by_largest(self.values), self.value_steps());
        if self.values.is_integer() {
            head[self.value_scales().start + column] = scale;
        }
        let (factor, half, width) = (1.0 / scale, column / steps, self.values.words(S::PANEL));
        let panels = head[self.values_start()..].chunks_exact_mut(steps * width);
        for (panel, numbers) in panels.zip(value.chunks_exact(S::PANEL)) {
            let row = &mut panel[column % steps * width..][..width];
            match self.values {
                Storage::Float32 => row.copy_from_slice(numbers),
                Storage::Int16 => {
                    for (word, &number) in row.iter_mut().zip(numbers) {
                        let rounded = simd.fma(number, factor, ROUND).to_bits() & 0xffff;
                        *word = f32::from_bits(word.to_bits() & !(0xffff << (16 * half)) | rounded << (16 * half));
                    }
                }
                Storage::Int8 => {
                    for (pair, &number) in cast_slice_mut::<_, u16>(row).iter_mut().zip(numbers) {
                        let rounded = simd.fma(number, factor, ROUND).to_bits() as u16 & 0xff;
                        *pair = *pair & !(0xff << (8 * half)) | rounded << (8 * half);
                    }
                }
            }
        }
    }
}
