//! Packs quantized weights into panels.

use std::io;

use super::{Epilogue, Matrix, Storage};
use crate::{
    Bits, Cpu, Element,
    memory::{Disjoint, Region, Scratch},
    quantized::{
        Blocks, Coding, IntegerDots, dispatch_integers, input_scales, largest_group, rotate, round_group, with_group,
    },
    simd::{Portable, dispatch},
};

pub struct IntegerPanels {
    pub bytes: Region,
    pub blocks: Blocks,
    pub input_scales: Vec<f32>,
    /// Whether activations take two bytes even when the arithmetic need not be exact.
    pub has_wide_inputs: bool,
}

impl IntegerPanels {
    pub fn read_row(&self, panel: usize, column: usize, out: &mut [f32]) {
        with_group!(self.blocks.group, |GROUP| for (group, out) in out.chunks_mut(GROUP).enumerate() {
            let mut values = [0.0; GROUP];
            self.blocks.read(self.bytes.get(), [panel, column, group], &mut values);
            rotate(Portable, &mut values);
            values.iter_mut().zip(&self.input_scales[group * GROUP..]).for_each(|(value, scale)| *value *= scale);
            out.copy_from_slice(&values[..out.len()]);
        });
    }
}

impl Matrix {
    /// Quantizes `rows`, each of `inputs` weights.
    pub(super) fn pack_quantized<E: Element>(
        cpu: &mut Cpu,
        rows: &[&[E]],
        inputs: usize,
        bits: Bits,
        epilogue: Epilogue,
    ) -> io::Result<Self> {
        Self::from_panels(cpu, rows, inputs, epilogue, |cpu, panels| {
            let (isa, dots, scales) = (cpu.isa, cpu.integer_dots, input_scales(cpu, rows, inputs));
            let blocks = Blocks::new(Coding::rounded(bits), largest_group(inputs), inputs, isa.panel(), panels.len());
            // Rotating both sides multiplies their product by the size of the group.
            let factors: Vec<f32> = scales.iter().map(|scale| 1.0 / (scale * blocks.group as f32)).collect();
            let bytes = pack(cpu, &blocks, |panel, to, scratch| {
                let row = scratch.floats(blocks.inputs);
                for (column, weights) in panels[panel].iter().enumerate() {
                    dispatch!(
                        isa,
                        |_simd| for ((value, weight), factor) in row.iter_mut().zip(*weights).zip(&factors) {
                            *value = weight.widen() * factor;
                        }
                    );
                    row[inputs..].fill(0.0);
                    // SAFETY: each panel has one task.
                    unsafe { round_row(dots, &blocks, to, panel, column, row) };
                }
            })?;
            Ok(Storage::Integers(IntegerPanels { bytes, blocks, input_scales: scales, has_wide_inputs: false }))
        })
    }

    /// Has a quantized matrix always take its activations in 16 bits.
    pub fn widen_inputs(&mut self) {
        if let Storage::Integers(panels) = &mut self.storage {
            panels.has_wide_inputs = true;
        }
    }
}

/// Calls `fill` once for each panel.
fn pack(
    cpu: &mut Cpu,
    blocks: &Blocks,
    fill: impl Fn(usize, &Disjoint<u8>, &mut Scratch) + Sync,
) -> io::Result<Region> {
    let mut region = cpu.weights.allocate(blocks.bytes())?;
    let bytes = Disjoint::new(region.get_mut());
    cpu.pool.run(blocks.panels, |panel, scratch| fill(panel, &bytes, scratch));
    Ok(region)
}

/// # Safety
/// No other thread may use this panel meanwhile.
unsafe fn round_row(
    dots: IntegerDots,
    blocks: &Blocks,
    to: &Disjoint<u8>,
    panel: usize,
    column: usize,
    row: &mut [f32],
) {
    with_group!(blocks.group, |GROUP| dispatch_integers!(dots, |integers| {
        for (group, weights) in row.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            rotate(integers, weights);
            let (scale, codes) = round_group(weights, blocks.coding.bits);
            // SAFETY: the caller vouches for it.
            unsafe { blocks.write(to, [panel, column, group], scale, &codes) };
        }
    }));
}
