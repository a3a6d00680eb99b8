//! Where a quantized matrix keeps its codes and scales.

use half::bf16;

use super::{BLOCK, Bits, Coding};
use crate::{memory::Disjoint, tile::stream_stride};

/// A *block* is 32 inputs of each of a panel's columns, and is cut into pieces that have four bytes for each column.
///
/// With 8 bits, those are four inputs in a row, as the dot product instructions take them. With 4 bits, the bytes' high
/// halves hold the next four. As with floats, each piece lies in a stream of its own that runs through all blocks. The
/// last stream has the scales.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub coding: Coding,
    /// The inputs that share a scale.
    pub group: usize,
    /// Those of a padded row.
    pub inputs: usize,
    pub(super) width: usize,
    pub panels: usize,
    /// In bytes, like all places here.
    pub(super) stream_stride: usize,
}

impl Blocks {
    pub fn new(coding: Coding, group: usize, inputs: usize, width: usize, panels: usize) -> Self {
        let inputs = inputs.next_multiple_of(BLOCK);
        assert!(inputs.is_multiple_of(group) && coding.table.iter().all(|&byte| byte < 64));
        assert!(coding.bits == Bits::Four || coding.zero == 128);
        Self { coding, group, inputs, width, panels, stream_stride: stream_stride::<u8>(panels * inputs / 8 * width) }
    }

    pub fn bytes(&self) -> usize {
        self.scales(self.panels, 0)
    }

    #[inline(always)]
    pub fn groups(&self) -> usize {
        self.inputs >> self.group.trailing_zeros()
    }

    /// The first piece of the block that starts at input `k`.
    #[inline(always)]
    pub(super) fn codes(&self, panel: usize, k: usize) -> usize {
        (panel * self.inputs + k) / BLOCK * 4 * self.width
    }

    #[inline(always)]
    pub(super) fn scales(&self, panel: usize, group: usize) -> usize {
        self.coding.bits as usize * self.stream_stride + (panel * self.groups() + group) * 2 * self.width
    }

    /// The two halves of the columns alternate, as `Simd::load_bf16_pairs` reads them.
    #[inline(always)]
    fn scale(&self, panel: usize, group: usize, column: usize) -> usize {
        let place = if column < self.width / 2 { 2 * column } else { 2 * column + 1 - self.width };
        self.scales(panel, group) + 2 * place
    }

    /// Writes one group of one column.
    ///
    /// # Safety
    /// No other thread may use this panel meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, to: &Disjoint<u8>, [panel, column, group]: [usize; 3], scale: bf16, codes: &[u8]) {
        // SAFETY: all these places are in the panel.
        let put = |at: usize, bytes: &[u8]| unsafe { to.part(at..at + bytes.len()) }.copy_from_slice(bytes);
        put(self.scale(panel, group, column), &scale.to_ne_bytes());
        for (index, block) in codes.as_chunks::<BLOCK>().0.iter().enumerate() {
            let first = self.codes(panel, group * self.group + index * BLOCK) + 4 * column;
            let quads: [u32; BLOCK / 4] = bytemuck::cast(*block);
            let put_piece = |piece: usize, quad: u32| put(first + piece * self.stream_stride, &quad.to_ne_bytes());
            match self.coding.bits {
                Bits::Four => (0..4).for_each(|piece| put_piece(piece, quads[2 * piece] | quads[2 * piece + 1] << 4)),
                Bits::Eight => (0..8).for_each(|piece| put_piece(piece, quads[piece])),
            }
        }
    }

    /// The values of one group of one column.
    pub fn read(&self, from: &[u8], [panel, column, group]: [usize; 3], out: &mut [f32]) {
        let at = self.scale(panel, group, column);
        let scale = bf16::from_ne_bytes([from[at], from[at + 1]]).to_f32();
        for (index, block) in out.chunks_exact_mut(BLOCK).enumerate() {
            let first = self.codes(panel, group * self.group + index * BLOCK) + 4 * column;
            for (k, value) in block.iter_mut().enumerate() {
                let byte = |piece: usize| from[first + piece * self.stream_stride + k % 4];
                let code = if self.coding.bits == Bits::Four { byte(k / 8) >> (k & 4) & 15 } else { byte(k / 4) };
                *value = scale * self.coding.level(code) as f32;
            }
        }
    }
}
