//! Packs quantized weights into panels.

use std::io;

use super::{Epilogue, Matrix, Storage};
use crate::{
    Bits, Cpu, Element,
    memory::{Disjoint, Region, Scratch},
    quantized::{
        BLOCK, Blocks, Coding, IntegerDots, IntegerRow, SEGMENT, dispatch_integers, input_scales, largest_group,
        rotate, round_group, with_group,
    },
    simd::{Portable, dispatch},
};

pub struct IntegerPanels {
    pub bytes: Region,
    pub blocks: Blocks,
    /// Only rotated weights have them.
    pub input_scales: Option<Vec<f32>>,
    /// Whether activations take two bytes even when the arithmetic need not be exact.
    pub has_wide_inputs: bool,
}

impl IntegerPanels {
    pub fn read_row(&self, panel: usize, column: usize, out: &mut [f32]) {
        with_group!(self.blocks.group, |GROUP| for (group, out) in out.chunks_mut(GROUP).enumerate() {
            let mut values = [0.0; GROUP];
            self.blocks.read(self.bytes.get(), [panel, column, group], &mut values);
            if let Some(scales) = &self.input_scales {
                rotate(Portable, &mut values);
                values.iter_mut().zip(&scales[group * GROUP..]).for_each(|(value, scale)| *value *= scale);
            }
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
            Ok(Storage::Integers(IntegerPanels { bytes, blocks, input_scales: Some(scales), has_wide_inputs: false }))
        })
    }

    /// Packs rows that are quantized already, and changes no value.
    pub fn pack_integers(
        cpu: &mut Cpu,
        rows: &[IntegerRow],
        inputs: usize,
        bits: Bits,
        epilogue: Epilogue,
    ) -> io::Result<Self> {
        let count = inputs.div_ceil(BLOCK);
        assert!(
            rows.iter().all(|row| row.scales.len() == count && row.levels.len() * 8 == count * BLOCK * bits as usize)
        );
        // The file's own groups are found again, since larger ones are quicker.
        let mut group = largest_group(inputs);
        for row in rows {
            while !row.scales.chunks(group / BLOCK).all(|run| run.iter().all(|one| one.to_bits() == run[0].to_bits())) {
                group /= 2;
            }
        }
        Self::from_panels(cpu, rows, inputs, epilogue, |cpu, panels| {
            let blocks = Blocks::new(Coding::uniform(bits), group, inputs, cpu.isa.panel(), panels.len());
            let bytes = pack(cpu, &blocks, |panel, to, _| {
                let codes = &mut [0; SEGMENT][..group];
                for (column, row) in panels[panel].iter().enumerate() {
                    for (index, &scale) in row.scales.iter().step_by(group / BLOCK).enumerate() {
                        row.read_codes(index * group, bits, codes);
                        // SAFETY: each panel has one task.
                        unsafe { blocks.write(to, [panel, column, index], scale, codes) };
                    }
                }
            })?;
            Ok(Storage::Integers(IntegerPanels { bytes, blocks, input_scales: None, has_wide_inputs: true }))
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
