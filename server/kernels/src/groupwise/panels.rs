//! A packed matrix.

use std::ops::Range;

use bytemuck::pod_read_unaligned;

use super::{
    Activations, Arithmetic, CHUNK, Groupwise, Levels, SMALLEST_GROUP,
    coding::Coding,
    decoding::Panel,
    float_product::{self, FP8_BITS, FP8_FACTOR},
    integer_product,
    layout::Layout,
};
use crate::{Element, IntegerDots, element::with_element, memory::Region, quantized::dispatch_integers};

/// One row fetches this many pieces ahead, over all streams.
const LOOKAHEAD: usize = 64;

/// Which block an input belongs to.
pub(super) enum Blocks {
    InOrder,
    /// They were scattered, and are kept in order. This has the input at each place.
    Sorted(Vec<u32>),
    /// This has each input's block. Only a rank's share of scattered blocks needs it, since they differ in size.
    Scattered(Vec<u32>),
}

pub struct GroupwisePanels {
    pub(super) bytes: Region,
    pub(super) form: Groupwise,
    pub(super) layout: Layout,
    pub(super) dots: IntegerDots,
    pub(super) coding: Coding,
    pub(super) blocks: Blocks,
    /// In the order of the panels' columns.
    pub(super) row_scales: Option<Vec<f32>>,
}

impl GroupwisePanels {
    pub fn arithmetic(&self) -> Arithmetic {
        self.coding.arithmetic
    }

    /// The input that belongs at each place of a packed row, unless they are in order.
    pub fn order(&self) -> Option<&[u32]> {
        if let Blocks::Sorted(order) = &self.blocks { Some(order) } else { None }
    }

    /// Adds some chunks of `x * panel` to `totals`, row after row. The last chunk completes them.
    pub fn multiply(&self, index: usize, chunks: Range<usize>, x: &Activations, totals: &mut [f32]) {
        let Layout { width, chunks: count, .. } = self.layout;
        assert!(index < self.layout.panels && chunks.end <= count && totals.len() == x.rows * width);
        let (panel, is_last) = (self.panel(index), chunks.end == count);
        match self.arithmetic() {
            Arithmetic::Floats => {
                dispatch_integers!(self.dots, |lanes| float_product::multiply(lanes, &panel, chunks, x, totals))
            }
            _ => dispatch_integers!(self.dots, |lanes| integer_product::multiply(lanes, &panel, chunks, x, totals)),
        }
        if let (Some(scales), true) = (&self.row_scales, is_last) {
            for row in totals.chunks_exact_mut(width) {
                row.iter_mut().zip(&scales[index * width..]).for_each(|(total, scale)| *total *= scale);
            }
        }
    }

    fn panel(&self, index: usize) -> Panel<'_> {
        let (bytes, Self { form, layout, coding, .. }) = (self.bytes.get::<u8>(), self);
        Panel {
            form,
            layout,
            coding,
            codes: &bytes[layout.piece(index, 0).start..layout.piece(index, form.bits - 1).end],
            blocks: &bytes[layout.blocks(index)],
            groups: &bytes[layout.groups(index)],
            block_indices: if let Blocks::Scattered(indices) = &self.blocks { Some(indices) } else { None },
            block_shift: form.block.ilog2(),
            group_shift: form.group.unwrap_or(CHUNK).ilog2(),
            lookahead: LOOKAHEAD / form.bits,
        }
    }

    /// The plain version of what products decode. It has the very bits of `GroupwiseRows.widened`.
    pub fn read_row(&self, index: usize, column: usize, out: &mut [f32]) {
        let (panel, Self { form, layout, .. }) = (self.panel(index), self);
        let row_scale = self.row_scales.as_ref().map_or(1.0, |scales| scales[index * layout.width + column]);
        let (mut terms, stretch) = ([0.0; 3], if panel.block_indices.is_some() { 1 } else { SMALLEST_GROUP });
        for k in 0..out.len() {
            if k % stretch == 0 {
                terms = panel.read_terms(column, k);
            }
            let (code, [scale, zero_point, offset]) = (panel.read_code(column, k), terms);
            let level = match form.levels {
                Levels::Uniform { zero } => (i32::from(code) - zero) as f32,
                Levels::Table(levels) => levels[usize::from(code)],
                Levels::Fp8 => f32::from_bits((i32::from(code as i8) << 20) as u32 & FP8_BITS) * FP8_FACTOR,
            };
            out[self.order().map_or(k, |order| order[k] as usize)] =
                ((level - zero_point) * scale - offset) * row_scale;
        }
    }
}

impl Panel<'_> {
    fn read_code(&self, column: usize, k: usize) -> u8 {
        let (first, bits) = ((k / CHUNK * self.layout.width + column) * 4 + k % 4, self.form.bits);
        let (start, byte) =
            (k % CHUNK / 4 * bits, |bit: usize| self.codes[bit / 8 * self.layout.stream_stride + first]);
        (u16::from_le_bytes([byte(start), byte(start + bits - 1)]) >> (start % 8)) as u8 & u8::MAX >> (8 - bits)
    }

    /// The scale, the zero point and the offset, with their multipliers.
    fn read_terms(&self, column: usize, k: usize) -> [f32; 3] {
        let (Self { form, layout, .. }, block) = (self, self.block(k) * self.layout.block_bytes);
        let group = (k >> self.group_shift) * layout.group_bytes;
        let float = |start: usize| {
            with_element!(form.scale_dtype, |E| {
                let place = if layout.shares_scales { 0 } else { E::place(column, layout.width) };
                pod_read_unaligned::<E>(&self.blocks[block + start + place * size_of::<E>()..][..size_of::<E>()])
                    .widen()
            })
        };
        let [multiplier, offset_multiplier] = match form.group.map(|_| &self.groups[group + column..]) {
            None => [1, 1],
            Some(bytes) if !form.offsets => [bytes[0], 1],
            Some(bytes) if form.multiplier_bits == 4 => [bytes[0] & 15, bytes[0] >> 4],
            Some(bytes) => [bytes[0], bytes[layout.width]],
        };
        [
            float(0) * f32::from(multiplier as i8),
            if form.zero_points { self.blocks[block + layout.zero_points + column].into() } else { 0.0 },
            if form.offsets { float(layout.offsets) * f32::from(offset_multiplier) } else { 0.0 },
        ]
    }
}
