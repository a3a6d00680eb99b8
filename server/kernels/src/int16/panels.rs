//! Bfloat16 weights as 16-bit integers, kept in 12 bits each.
//!
//! A weight is a byte times a signed power of two, which a 4-bit code names. A span's scale is a power of two too, so
//! the integer is the weight itself unless it is under 128. Those are rounded, by at most 2^-15 of the span's norm.
//!
//! A *part* is four steps of a panel, and decodes to four vectors: the two halves of the columns for the first pair of
//! steps, and then for the second. It is three lines. Each word of the first has the bytes of two vectors, the second
//! has those of the other two, and the third has the codes of all four. The parts of a block lie in different streams,
//! for the reason that `Order::streams` gives.

use std::{array::from_fn, io};

use half::bf16;

use super::{BLOCK, PANEL, ROUNDER, SPAN, SPAN_BLOCKS, Vnni, WEIGHT_NORM, for_each_span, norm};
use crate::{
    Cpu,
    memory::{Disjoint, Region},
    simd::prefetch,
    tile::{STREAMS, stream_stride},
};

/// Each holds two words: one column's, for a pair of steps.
type Lanes = [u32; PANEL / 2];
pub(super) type Part = [Lanes; 3];
const PART_STEPS: usize = BLOCK / STREAMS;

/// What each code multiplies the byte by.
pub(super) const FACTORS: [i16; 16] = [1, 2, 4, 8, 16, 32, 64, 128, -1, -2, -4, -8, -16, -32, -64, -128];

pub struct Int16Panels {
    pub vnni: Vnni,
    /// In each panel.
    pub(super) blocks: usize,
    pub(super) streams: Region,
    /// The scales, as the exponent fields of float32: `[panel][span][column]`.
    pub(super) exponents: Region,
}

impl Int16Panels {
    /// `panels` has the weight rows of each panel.
    pub fn pack(cpu: &mut Cpu, vnni: Vnni, panels: &[Vec<&[bf16]>], inputs: usize) -> io::Result<Self> {
        let (blocks, spans) = (inputs.div_ceil(BLOCK), inputs.div_ceil(SPAN));
        let length = blocks * size_of::<Part>();
        let stride = stream_stride::<u8>(panels.len() * length);
        let mut streams = cpu.weights.allocate(STREAMS * stride)?;
        let mut exponents = cpu.weights.allocate(panels.len() * spans * PANEL)?;
        let (bytes, all_exponents) = (Disjoint::new(streams.get_mut::<u8>()), Disjoint::new(exponents.get_mut()));
        cpu.pool.run(panels.len(), |panel, _| {
            let place = |stream| stream * stride + panel * length;
            // SAFETY: each panel has its own piece of each stream.
            let parts = from_fn(|stream| unsafe { bytes.part(place(stream)..place(stream) + length) });
            // SAFETY: and its own exponents.
            let exponents = unsafe { all_exponents.part(panel * spans..(panel + 1) * spans) };
            vnni.enter(
                #[inline(always)]
                || pack_panel(&panels[panel], parts.map(bytemuck::cast_slice_mut), exponents),
            );
        });
        Ok(Self { vnni, blocks, streams, exponents })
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
        let (streams, exponents) = (self.streams.get::<u8>(), self.exponents.get::<[u8; PANEL]>());
        let (stride, half, lane) = (self.stream_stride(), column / (PANEL / 2), column % (PANEL / 2));
        for (index, out) in out.chunks_mut(PART_STEPS).enumerate() {
            let start = index % STREAMS * stride + (panel * self.blocks + index / STREAMS) * size_of::<Part>();
            let part: &Part = bytemuck::from_bytes(&streams[start..][..size_of::<Part>()]);
            let scale = scale(exponents[panel * self.spans() + index * PART_STEPS / SPAN][column]);
            for (step, value) in out.iter_mut().enumerate() {
                let word = |line: usize| part[line][lane] >> (step % 2 * 16);
                let (byte, code) = (word(step / 2) >> (8 * half) & 255, word(2) >> (step / 2 * 8 + 4 * half) & 15);
                *value = f32::from(byte as i16 * FACTORS[code as usize]) * scale;
            }
        }
    }
}

#[inline(always)]
fn scale(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << 23)
}

#[inline(always)]
fn pack_panel(columns: &[&[bf16]], streams: [&mut [Part]; STREAMS], exponents: &mut [[u8; PANEL]]) {
    // `[pair of steps][column]`. Columns past the last stay zero.
    let mut pairs = [[0; PANEL]; SPAN / 2];
    for (span, exponents) in exponents.iter_mut().enumerate() {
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
        for (index, vectors) in bytemuck::cast_slice::<_, [Lanes; 4]>(&pairs).iter().enumerate() {
            let Some(part) = streams[index % STREAMS].get_mut(span * SPAN_BLOCKS + index / STREAMS) else { break };
            for lane in 0..PANEL / 2 {
                let byte = |vector: usize| vectors[vector][lane] & 0x00ff_00ff;
                let code = |vector: usize| vectors[vector][lane] >> 8 & 0x000f_000f;
                part[0][lane] = byte(0) | byte(1) << 8;
                part[1][lane] = byte(2) | byte(3) << 8;
                part[2][lane] = code(0) | code(1) << 4 | code(2) << 8 | code(3) << 12;
            }
        }
    }
}

/// Writes each weight's byte with its code above it, and returns the exponent of their scale.
#[inline(always)]
fn encode(weights: &[bf16; SPAN], words: &mut [u16; SPAN]) -> u8 {
    let (mut values, mut largest) = ([0.0; SPAN], 0);
    for (value, weight) in values.iter_mut().zip(weights) {
        *value = f32::from_bits(u32::from(weight.to_bits()) << 16);
        largest = largest.max(weight.to_bits() & 0x7fff);
    }
    if !bf16::from_bits(largest).is_finite() {
        // An infinite scale over zeros makes every sum NaN.
        return u8::MAX;
    }
    // The least power of two that keeps the norm in bounds, and each integer under 2^15.
    let for_norm = ((norm(&values) / WEIGHT_NORM) as f32).to_bits().div_ceil(1 << 23) as u8;
    let exponent = for_norm.max(((largest >> 7) as u8).saturating_sub(14)).max(1);
    let inverse = scale(exponent).recip();
    for (word, value) in words.iter_mut().zip(values) {
        let bits = (value.abs() * inverse).to_bits();
        let shift = (bits >> 23).saturating_sub(127 + 7);
        let byte = (f32::from_bits(bits - (shift << 23)) + ROUNDER).to_bits() & 255;
        *word = (byte | shift << 8 | (value.to_bits() >> 31) << 11) as u16;
    }
    // Subnormal products are slow, and a scale of zero makes none.
    if largest == 0 { 0 } else { exponent }
}
