//! One layer's paged keys and values, laid out as the panels that attention multiplies by.

use std::{io, ops::Range};

use memmap2::MmapMut;

use crate::{
    BLOCK_SIZE, Dtype, Element,
    memory::{Disjoint, reserve},
};

pub struct KvCache {
    memory: MmapMut,
    pub(super) dtype: Dtype,
    pub(super) layout: Layout,
}

impl KvCache {
    pub fn new(dtype: Dtype, num_kv_heads: usize, head_dim: usize, blocks: usize) -> io::Result<Self> {
        let memory = reserve(blocks * Self::block_bytes(dtype, num_kv_heads, head_dim))?;
        Ok(Self { memory, dtype, layout: Layout { num_kv_heads, head_dim, blocks } })
    }

    pub fn block_bytes(dtype: Dtype, num_kv_heads: usize, head_dim: usize) -> usize {
        num_kv_heads * Layout { num_kv_heads, head_dim, blocks: 1 }.block_len() * dtype.bytes()
    }

    pub(super) fn elements<E: Element>(&mut self) -> &mut [E] {
        bytemuck::cast_slice_mut(&mut self.memory)
    }
}

/// `[block][head]`, so that memory is taken from one end as the cache fills. Each holds the keys as
/// `[position / PANEL][dimension][position % PANEL]`, followed by the values as
/// `[dimension / PANEL][position][dimension % PANEL]`.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub blocks: usize,
}

impl Layout {
    fn block_len(self) -> usize {
        BLOCK_SIZE * (self.head_dim + self.head_dim.next_multiple_of(BLOCK_SIZE))
    }

    #[inline(always)]
    fn block_start(self, head: usize, table: &[u32], position: usize) -> usize {
        let block = table[position / BLOCK_SIZE] as usize;
        assert!(block < self.blocks);
        (block * self.num_kv_heads + head) * self.block_len()
    }

    /// The panel of keys that holds `position`.
    #[inline(always)]
    pub fn keys(self, panel: usize, head: usize, table: &[u32], position: usize) -> Range<usize> {
        let len = self.head_dim * panel;
        let start = self.block_start(head, table, position) + position % BLOCK_SIZE / panel * len;
        start..start + len
    }

    /// The values at `positions`, which lie in one block, for the panel of dimensions that starts at `dimension`.
    #[inline(always)]
    pub fn values(
        self,
        panel: usize,
        head: usize,
        table: &[u32],
        positions: Range<usize>,
        dimension: usize,
    ) -> Range<usize> {
        let values = self.block_start(head, table, positions.start) + BLOCK_SIZE * self.head_dim;
        let start = values + dimension * BLOCK_SIZE + positions.start % BLOCK_SIZE * panel;
        start..start + positions.len() * panel
    }
}

/// Writes the keys and values of one head from several threads at once.
pub(super) struct Writer<'a, E> {
    pub elements: Disjoint<'a, E>,
    pub layout: Layout,
    pub panel: usize,
}

impl<E: Element> Writer<'_, E> {
    /// # Safety
    /// No other thread may be writing the same position of the same block.
    #[inline(always)]
    pub unsafe fn write(&self, head: usize, table: &[u32], position: usize, key: &[E], value: &[E]) {
        let Self { elements, layout, panel } = self;
        let column = layout.keys(*panel, head, table, position).start + E::place(position % panel, *panel);
        for (dimension, &element) in key.iter().enumerate() {
            let index = column + dimension * panel;
            // SAFETY: this column belongs to the position, which the caller has to itself.
            unsafe { elements.part(index..index + 1)[0] = element };
        }
        for (index, part) in value.chunks(*panel).enumerate() {
            // SAFETY: this row belongs to the position, which the caller has to itself.
            let row =
                unsafe { elements.part(layout.values(*panel, head, table, position..position + 1, index * panel)) };
            for (column, &element) in part.iter().enumerate() {
                row[E::place(column, *panel)] = element;
            }
        }
    }
}
