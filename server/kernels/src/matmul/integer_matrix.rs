//! Packs quantized weights into panels.

use std::io;

use super::{Epilogue, Matrix, Storage};
use crate::{
    Bits, Cpu, Element,
    memory::{Disjoint, Region},
    quantized::{Blocks, GROUP, IntegerRow, input_scales, round_group},
    simd::dispatch,
};

pub struct IntegerPanels {
    pub words: Region,
    pub blocks: Blocks,
    pub input_scales: Vec<f32>,
}

impl IntegerPanels {
    pub fn read_row(&self, panel: usize, column: usize, out: &mut [f32]) {
        for (block, out) in (panel * out.len().div_ceil(GROUP)..).zip(out.chunks_mut(GROUP)) {
            self.blocks.read(self.words.get(), block, column, out);
        }
        out.iter_mut().zip(&self.input_scales).for_each(|(value, scale)| *value *= scale);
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
            let scales = if bits == Bits::Four { input_scales(cpu, rows, inputs) } else { vec![1.0; inputs] };
            pack_rounded(cpu, panels, bits, scales).map(Storage::Integers)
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
        let groups = inputs.div_ceil(GROUP);
        assert!(
            rows.iter().all(|row| row.scales.len() == groups && row.levels.len() * 8 == groups * GROUP * bits as usize)
        );
        Self::from_panels(cpu, rows, inputs, epilogue, |cpu, panels| {
            pack_stored(cpu, panels, bits, inputs).map(Storage::Integers)
        })
    }
}

fn pack_rounded<E: Element>(
    cpu: &mut Cpu,
    columns: &[Vec<&[E]>],
    bits: Bits,
    scales: Vec<f32>,
) -> io::Result<IntegerPanels> {
    let (isa, groups) = (cpu.isa, scales.len().div_ceil(GROUP));
    let blocks = Blocks::new(bits, isa.panel(), columns.len() * groups);
    let mut panels = cpu.weights.allocate(blocks.words() * size_of::<i16>())?;
    let words = Disjoint::new(panels.get_mut::<i16>());
    cpu.pool.run(columns.len(), |panel, scratch| {
        // SAFETY: a word belongs to one block, and a block to one panel.
        let set = |word: usize, bits: i16| unsafe { words.part(word..word + 1)[0] |= bits };
        let row = scratch.floats(groups * GROUP);
        row[scales.len()..].fill(0.0);
        for (column, weights) in columns[panel].iter().enumerate() {
            for ((value, weight), scale) in row.iter_mut().zip(*weights).zip(&scales) {
                *value = weight.widen() / scale;
            }
            dispatch!(isa, |_simd| for (block, weights) in (panel * groups..).zip(row.as_chunks().0) {
                blocks.write(block, column, round_group(weights, bits), set);
            });
        }
    });
    Ok(IntegerPanels { words: panels, blocks, input_scales: scales })
}

fn pack_stored(cpu: &mut Cpu, columns: &[Vec<IntegerRow>], bits: Bits, inputs: usize) -> io::Result<IntegerPanels> {
    let groups = inputs.div_ceil(GROUP);
    let blocks = Blocks::new(bits, cpu.isa.panel(), columns.len() * groups);
    let mut panels = cpu.weights.allocate(blocks.words() * size_of::<i16>())?;
    let words = Disjoint::new(panels.get_mut::<i16>());
    cpu.pool.run(columns.len(), |panel, _| {
        // SAFETY: a word belongs to one block, and a block to one panel.
        let set = |word: usize, bits: i16| unsafe { words.part(word..word + 1)[0] |= bits };
        for (column, row) in columns[panel].iter().enumerate() {
            for group in 0..groups {
                blocks.write(panel * groups + group, column, row.group(group, bits), set);
            }
        }
    });
    Ok(IntegerPanels { words: panels, blocks, input_scales: vec![1.0; inputs] })
}
