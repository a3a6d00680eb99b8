//! Bfloat16 weights as 16-bit integers, kept in 12 bits each.
//!
//! A weight is a byte times a signed power of two, which a 4-bit code names. A span's scale is a power of two too, so
//! the integer is the weight itself unless it is under 128. Those are rounded, by at most 2^-14 of the span's norm.
//!
//! A *part* is four steps of a panel, and decodes to four vectors: the two halves of the columns for the first pair of
//! steps, and then for the second. It is three vectors. Each 16 bits of the first have the bytes of two vectors, the
//! second has those of the other two, and the third has the codes of all four. The parts of a block lie in different streams,
//! for the reason that `Order::streams` gives.

use std::{array::from_fn, io};

use half::bf16;

use super::{BLOCK, Int16Dots, ROUNDER, SPAN, SPAN_BLOCKS, WEIGHT_NORM, for_each_span, measure};
use crate::{
    Cpu,
    memory::{Disjoint, Region},
    simd::{Simd, dispatch, prefetch},
    tile::{STREAMS, stream_stride},
};

pub(super) const PART_VECTORS: usize = 3;
const PART_STEPS: usize = BLOCK / STREAMS;
const WIDEST_PANEL: usize = 32;

/// What each code multiplies the byte by. The highest bit is the sign, and no weight needs 128.
pub(super) const FACTORS: [i8; 16] = [1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0];

pub struct Int16Panels {
    pub dots: Int16Dots,
    /// The columns of a panel.
    width: usize,
    /// In each panel.
    pub(super) blocks: usize,
    pub(super) streams: Region,
    /// The scales, as the exponent fields of float32: `[panel][span][column]`.
    pub(super) exponents: Region,
}

impl Int16Panels {
    /// `panels` has the weight rows of each panel.
    pub fn pack(cpu: &mut Cpu, dots: Int16Dots, panels: &[Vec<&[bf16]>], inputs: usize) -> io::Result<Self> {
        let (isa, width, blocks, spans) = (cpu.isa, cpu.isa.panel(), inputs.div_ceil(BLOCK), inputs.div_ceil(SPAN));
        let length = blocks * PART_VECTORS * width / 2 * size_of::<u32>();
        let stride = stream_stride::<u8>(panels.len() * length);
        let mut streams = cpu.weights.allocate(STREAMS * stride)?;
        let mut exponents = cpu.weights.allocate(panels.len() * spans * width)?;
        let (bytes, all_exponents) = (Disjoint::new(streams.get_mut::<u8>()), Disjoint::new(exponents.get_mut()));
        cpu.pool.run(panels.len(), |panel, _| {
            let place = |stream| stream * stride + panel * length;
            // SAFETY: each panel has its own piece of each stream.
            let parts = from_fn(|stream| unsafe { bytes.part(place(stream)..place(stream) + length) });
            // SAFETY: and its own exponents.
            let exponents = unsafe { all_exponents.part(panel * spans * width..(panel + 1) * spans * width) };
            dispatch!(isa, |simd| pack_panel(simd, &panels[panel], parts.map(bytemuck::cast_slice_mut), exponents));
        });
        Ok(Self { dots, width, blocks, streams, exponents })
    }

    pub fn spans(&self) -> usize {
        self.blocks.div_ceil(SPAN_BLOCKS)
    }

    /// In bytes.
    pub(super) fn stream_stride(&self) -> usize {
        self.streams.get::<u8>().len() / STREAMS
    }

    /// Reads back one column of a panel.
    pub fn read_row(&self, panel: usize, column: usize, out: &mut [f32]) {
        let (streams, exponents, lanes) = (self.streams.get::<u32>(), self.exponents.get::<u8>(), self.width / 2);
        let (stride, half, lane) = (streams.len() / STREAMS, column / lanes, column % lanes);
        for (index, out) in out.chunks_mut(PART_STEPS).enumerate() {
            let part =
                &streams[index % STREAMS * stride + (panel * self.blocks + index / STREAMS) * PART_VECTORS * lanes..];
            let scale = scale(exponents[(panel * self.spans() + index * PART_STEPS / SPAN) * self.width + column]);
            for (step, value) in out.iter_mut().enumerate() {
                let byte = |vector: usize| part[vector * lanes + lane] >> (step % 2 * 16 + 8 * half) & 255;
                let factor = FACTORS[(byte(2) >> (step / 2 * 4) & 15) as usize];
                *value = byte(step / 2) as f32 * f32::from(factor) * scale;
            }
        }
    }
}

#[inline(always)]
fn scale(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << 23)
}

/// A lane of the `streams` holds one column's weights for a pair of steps.
#[inline(always)]
fn pack_panel<S: Simd>(_: S, columns: &[&[bf16]], streams: [&mut [u32]; STREAMS], exponents: &mut [u8]) {
    // `[pair of steps][column]`. Columns past the last stay zero.
    let mut pairs = [[0; WIDEST_PANEL]; SPAN / 2];
    for (span, exponents) in exponents.chunks_exact_mut(S::PANEL).enumerate() {
        for (column, (weights, exponent)) in columns.iter().zip(exponents).enumerate() {
            let weights = &weights[span * SPAN..weights.len().min((span + 1) * SPAN)];
            (0..SPAN_BLOCKS).for_each(|block| prefetch(weights.as_ptr().wrapping_add(SPAN + block * BLOCK)));
            let mut words = [0u32; SPAN / 2];
            for_each_span(
                weights,
                #[inline(always)]
                |_, weights| *exponent = encode(weights, bytemuck::cast_mut(&mut words)),
            );
            pairs.iter_mut().zip(words).for_each(|(pairs, pair)| pairs[column] = pair);
        }
        for (index, pairs) in pairs.as_chunks::<2>().0.iter().enumerate() {
            let start = (span * SPAN_BLOCKS + index / STREAMS) * PART_VECTORS * S::LANES;
            let Some(part) = streams[index % STREAMS].get_mut(start..start + PART_VECTORS * S::LANES) else { break };
            for lane in 0..S::LANES {
                let word = |vector: usize| pairs[vector / 2][vector % 2 * S::LANES + lane];
                let (byte, code) = (|vector| word(vector) & 0x00ff_00ff, |vector| word(vector) >> 8 & 0x000f_000f);
                part[lane] = byte(0) | byte(1) << 8;
                part[S::LANES + lane] = byte(2) | byte(3) << 8;
                part[2 * S::LANES + lane] = code(0) | code(2) << 4 | code(1) << 8 | code(3) << 12;
            }
        }
    }
}

/// Writes each weight's byte with its code above it, and returns the exponent of their scale.
#[inline(always)]
fn encode(weights: &[bf16; SPAN], words: &mut [u16; SPAN]) -> u8 {
    let mut values = [0.0; SPAN];
    for (value, weight) in values.iter_mut().zip(weights) {
        *value = f32::from_bits(u32::from(weight.to_bits()) << 16);
    }
    let (largest, norm) = measure(&values);
    if !largest.is_finite() {
        // An infinite scale over zeros makes every sum NaN.
        return u8::MAX;
    }
    // The least power of two that keeps the norm in bounds, and each integer under 2^14.
    let for_norm = (largest * (norm / WEIGHT_NORM)).to_bits().div_ceil(1 << 23) as u8;
    let exponent = for_norm.max(((largest.to_bits() >> 23) as u8).saturating_sub(13)).max(1);
    let inverse = scale(exponent).recip();
    for (word, value) in words.iter_mut().zip(values) {
        let bits = (value.abs() * inverse).to_bits();
        let shift = (bits >> 23).saturating_sub(127 + 7);
        let byte = (f32::from_bits(bits - (shift << 23)) + ROUNDER).to_bits() & 255;
        *word = (byte | shift << 8 | (value.to_bits() >> 31) << 11) as u16;
    }
    // Subnormal products are slow, and a scale of zero makes none.
    if largest == 0.0 { 0 } else { exponent }
}
