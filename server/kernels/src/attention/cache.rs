//! One layer's paged keys and values, laid out as the panels that attention multiplies by.

use std::ops::Range;

use crate::{BLOCK_SIZE, Element, memory::Disjoint};

/// The layer's part of a block has one head after another. Each holds the keys as
/// `[position / PANEL][dimension][position % PANEL]`, followed by the values as
/// `[dimension / PANEL][position][dimension % PANEL]`.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub head_dim: usize,
    /// Elements from one block of the pool to the next.
    pub block_stride: usize,
    /// Elements from the start of a block to the layer's part.
    pub offset: usize,
}

/// The elements that one head has in a block.
#[inline(always)]
pub(super) fn head_len(head_dim: usize) -> usize {
    BLOCK_SIZE * (head_dim + head_dim.next_multiple_of(BLOCK_SIZE))
}

impl Layout {
    #[inline(always)]
    fn block_start(self, head: usize, table: &[u32], position: usize) -> usize {
        table[position / BLOCK_SIZE] as usize * self.block_stride + self.offset + head * head_len(self.head_dim)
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
