//! One layer's paged keys and values, laid out as the panels that attention multiplies by.

use std::ops::Range;

use super::{
    fetch,
    rounding::{Sizes, round_pairs},
    vectors::{ROUND, Vectors},
};
use crate::{BLOCK_SIZE, memory::LINE};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Float32,
    /// With a scale for each position and head. A word holds two steps of a product, half its length apart.
    Int16,
}

impl Storage {
    #[inline(always)]
    fn words(self, numbers: usize) -> usize {
        if self == Self::Int16 { numbers.div_ceil(2) } else { numbers }
    }

    #[inline(always)]
    fn scales(self) -> usize {
        if self == Self::Int16 { BLOCK_SIZE } else { 0 }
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
    /// The words of one key.
    #[inline(always)]
    pub fn key_steps(self) -> usize {
        self.keys.words(self.head_dim)
    }

    /// The words of one dimension of a block's values.
    #[inline(always)]
    pub fn value_steps(self) -> usize {
        self.values.words(BLOCK_SIZE)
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
        self.keys_start() + BLOCK_SIZE * self.key_steps()
    }

    #[inline(always)]
    pub fn head_len(self) -> usize {
        self.values_start() + self.value_steps() * self.value_dim()
    }

    /// Fetches what `write` will change in the head that starts at `head`.
    #[inline(always)]
    pub fn fetch_for_write(self, head: *const f32, column: usize, panel: usize) {
        fetch(head, self.values_start());
        for dimension in (0..self.value_dim()).step_by(panel) {
            let row = dimension * self.value_steps() + column % self.value_steps() * panel;
            fetch(head.wrapping_add(self.values_start() + row), panel);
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

        if self.keys == Storage::Int16 {
            head[column] = round_pairs(simd, key, self.key_steps());
        }
        let panel = &mut head[self.keys_start() + column / S::PANEL * S::PANEL * self.key_steps()..];
        for (row, &word) in panel.chunks_exact_mut(S::PANEL).zip(&key[..self.key_steps()]) {
            row[column % S::PANEL] = word;
        }

        let (scale, steps) = (sizes.scale_by_largest(), self.value_steps());
        if self.values == Storage::Int16 {
            head[self.value_scales().start + column] = scale;
        }
        let panels = head[self.values_start()..].chunks_exact_mut(steps * S::PANEL);
        for (panel, numbers) in panels.zip(value.chunks_exact(S::PANEL)) {
            let row = &mut panel[column % steps * S::PANEL..][..S::PANEL];
            if self.values == Storage::Float32 {
                row.copy_from_slice(numbers);
                continue;
            }
            let (factor, shift) = (1.0 / scale, column / steps * 16);
            for (word, &number) in row.iter_mut().zip(numbers) {
                let rounded = simd.fma(number, factor, ROUND).to_bits() & 0xffff;
                *word = f32::from_bits(word.to_bits() & !(0xffff << shift) | rounded << shift);
            }
        }
    }
}
