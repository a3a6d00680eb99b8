//! Where a matrix keeps its codes and scales.

use std::ops::Range;

use super::{CHUNK, Groupwise};
use crate::{memory::Line, tile::stream_stride};

/// A chunk of a panel is as many *pieces* as a code has bits, and each piece lies in a stream of its own.
///
/// A piece has four bytes for each column, as the dot product instructions take them. Byte `j` of all pieces, read as one
/// little-endian number, has the codes of the inputs `j`, `j + 4`, `j + 8` and so on from its lowest bits up.
/// Two more streams have a record for each block, and one for each group.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub width: usize,
    pub panels: usize,
    pub chunks: usize,
    pub stream_stride: usize,
    pub blocks: usize,
    /// Whether all columns of a panel have one scale, as in FP8's square blocks.
    pub shares_scales: bool,
    /// A block's record has each column's scale, then the offsets, and then the zero points.
    pub offsets: usize,
    pub zero_points: usize,
    pub block_bytes: usize,
    pub groups: usize,
    /// A group's record has each column's multiplier. Those of the offsets follow, or are the bytes' high halves.
    pub group_bytes: usize,
    pub first_block: usize,
    pub first_group: usize,
}

impl Layout {
    pub fn new(form: &Groupwise, [width, panels, inputs, blocks]: [usize; 4], shares_scales: bool) -> Self {
        let (chunks, floats) = (inputs.div_ceil(CHUNK), form.scale_dtype.bytes());
        let stream_stride = stream_stride::<u8>(panels * chunks * 4 * width);
        let offsets = if shares_scales { floats } else { floats * width };
        let zero_points = offsets * (1 + usize::from(form.offsets));
        let block_bytes = zero_points + width * usize::from(form.zero_points);
        let first_block = form.bits * stream_stride;
        Self {
            width,
            panels,
            chunks,
            stream_stride,
            blocks,
            shares_scales,
            offsets,
            zero_points,
            block_bytes,
            groups: form.group.map_or(0, |group| chunks * CHUNK / group),
            group_bytes: width * (1 + usize::from(form.offsets && form.multiplier_bits == 8)),
            first_block,
            first_group: (first_block + panels * blocks * block_bytes).next_multiple_of(size_of::<Line>()),
        }
    }

    pub fn bytes(&self) -> usize {
        self.groups(self.panels).start
    }

    #[inline(always)]
    pub fn piece(&self, panel: usize, piece: usize) -> Range<usize> {
        nth(piece * self.stream_stride, panel, self.chunks * 4 * self.width)
    }

    #[inline(always)]
    pub fn blocks(&self, panel: usize) -> Range<usize> {
        nth(self.first_block, panel, self.blocks * self.block_bytes)
    }

    #[inline(always)]
    pub fn groups(&self, panel: usize) -> Range<usize> {
        nth(self.first_group, panel, self.groups * self.group_bytes)
    }
}

#[inline(always)]
fn nth(first: usize, index: usize, size: usize) -> Range<usize> {
    first + index * size..first + (index + 1) * size
}
