//! Linear layers: weights packed once into panels, and their product with a batch of rows.

mod input;
mod integer_product;
mod output;
mod product;

use std::io;

pub(crate) use self::input::Input;
use self::output::Output;
use crate::{
    Activation, Bits, Cpu, Dtype, Element,
    element::with_element,
    memory::{Disjoint, LINE, Region},
    quantized::{Blocks, GROUP, IntegerRow, input_scales, round_group},
    simd::dispatch,
    tile::{Order, STREAMS},
};

/// What happens to a product's sums before they are written, in this order.
pub struct Epilogue {
    /// One value for each weight row.
    pub bias: Option<Vec<f32>>,
    pub activation: Activation,
    /// The first half of the weight rows are gates: they alone are activated, and then multiply the second half.
    pub gated: bool,
}

enum Storage {
    Floats(Dtype),
    /// With a scale for each input.
    Integers(Blocks, Vec<f32>),
}

/// The weights of a linear layer or an embedding.
pub struct Matrix {
    /// Spread over streams, and padded with zeros. When gated, panels of gates and of values alternate.
    panels: Region,
    /// In the order of the panels' columns.
    bias: Option<Vec<f32>>,
    storage: Storage,
    panel_width: usize,
    activation: Activation,
    gated: bool,
    inputs: usize,
    outputs: usize,
}

impl Matrix {
    /// Packs `rows`, each of `inputs` weights, for `cpu`'s instruction set, and with `bits` quantizes them.
    pub fn pack<E: Element>(
        cpu: &mut Cpu,
        rows: &[&[E]],
        inputs: usize,
        bits: Option<Bits>,
        epilogue: Epilogue,
    ) -> io::Result<Self> {
        assert!(rows.iter().all(|row| row.len() == inputs));
        Self::from_panels(cpu, rows, inputs, epilogue, |cpu, panels| match bits {
            None => Ok((pack_floats(cpu, panels, inputs)?, Storage::Floats(E::DTYPE))),
            Some(bits) => {
                let scales = if bits == Bits::Four { input_scales(cpu, rows, inputs) } else { vec![1.0; inputs] };
                pack_rounded(cpu, panels, bits, scales)
            }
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
        Self::from_panels(cpu, rows, inputs, epilogue, |cpu, panels| pack_stored(cpu, panels, bits, inputs))
    }

    /// `pack` is given the weight rows of each panel.
    fn from_panels<Row: Copy>(
        cpu: &mut Cpu,
        rows: &[Row],
        inputs: usize,
        epilogue: Epilogue,
        pack: impl FnOnce(&mut Cpu, &[Vec<Row>]) -> io::Result<(Region, Storage)>,
    ) -> io::Result<Self> {
        let Epilogue { bias, activation, gated } = epilogue;
        let halves = if gated { 2 } else { 1 };
        assert!(rows.len().is_multiple_of(halves));
        assert!(bias.as_ref().is_none_or(|bias| bias.len() == rows.len()));
        let (width, outputs) = (cpu.isa.panel(), rows.len() / halves);
        let panel_count = outputs.div_ceil(width) * halves;
        let source_row = |panel: usize, column: usize| {
            let output = panel / halves * width + column;
            (output < outputs).then_some(panel % halves * outputs + output)
        };

        let columns = |panel| (0..width).map_while(|column| Some(rows[source_row(panel, column)?])).collect();
        let (panels, storage) = pack(cpu, &(0..panel_count).map(columns).collect::<Vec<_>>())?;
        let bias = bias.map(|bias| {
            let at = |index| source_row(index / width, index % width).map_or(0.0, |row| bias[row]);
            (0..panel_count * width).map(at).collect()
        });
        Ok(Self { panels, bias, storage, panel_width: width, activation, gated, inputs, outputs })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// One value for each output.
    pub(crate) fn bias(&self) -> Option<&[f32]> {
        assert!(!self.gated);
        self.bias.as_ref().map(|bias| &bias[..self.outputs])
    }

    pub(crate) fn activation(&self) -> Activation {
        self.activation
    }

    pub(crate) fn multiply(&self, cpu: &mut Cpu, x: Input, residual: Option<&[f32]>, out: &mut [f32]) {
        assert!(x.values.len() == x.rows * self.inputs && out.len() == x.rows * self.outputs);
        assert_eq!(self.panel_width, cpu.isa.panel(), "packed for another instruction set");
        let output = Output { matrix: self, residual, out: Disjoint::new(out) };
        match self.storage {
            Storage::Floats(dtype) => product::multiply(cpu, dtype, x, output),
            Storage::Integers(blocks, ref scales) => integer_product::multiply(cpu, blocks, scales, x, output),
        }
    }

    /// The panels that make one panel's worth of outputs.
    fn halves(&self) -> usize {
        if self.gated { 2 } else { 1 }
    }

    fn panel_count(&self) -> usize {
        self.outputs.div_ceil(self.panel_width) * self.halves()
    }

    /// The padded length of each sum.
    fn depth(&self) -> usize {
        self.inputs.next_multiple_of(LINE)
    }

    fn order<E>(&self) -> Order {
        Order::streams::<E>(self.panel_width, self.panel_count() * self.depth() / LINE)
    }

    /// Reads back one weight row. Embeddings are looked up so, which lets a tied output head share their memory.
    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(!self.gated && row < self.outputs);
        let width = self.panel_width;
        match self.storage {
            Storage::Floats(dtype) => with_element!(dtype, |E| {
                let (weights, order) = (self.panels.get::<E>(), self.order::<E>());
                let (first_line, place) = (row / width * self.depth() / LINE, E::place(row % width, width));
                for (k, value) in out.iter_mut().enumerate() {
                    *value = weights[order.offset(width, first_line + k / LINE, k % LINE) + place].widen();
                }
            }),
            Storage::Integers(blocks, ref scales) => {
                for (block, out) in (row / width * self.inputs.div_ceil(GROUP)..).zip(out.chunks_mut(GROUP)) {
                    blocks.read(self.panels.get(), block, row % width, out);
                }
                out.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
            }
        }
    }
}

fn pack_floats<E: Element>(cpu: &mut Cpu, columns: &[Vec<&[E]>], inputs: usize) -> io::Result<Region> {
    let count = columns.len();
    let (width, lines) = (cpu.isa.panel(), inputs.div_ceil(LINE));
    let order = Order::streams::<E>(width, count * lines);
    let mut panels = cpu.weights.allocate(STREAMS * order.pair_stride * size_of::<E>())?;
    let elements = Disjoint::new(panels.get_mut::<E>());
    cpu.pool.run(count, |panel, _| {
        let columns = &columns[panel];
        for k in 0..inputs {
            let start = order.offset(width, panel * lines + k / LINE, k % LINE);
            // SAFETY: each step of each panel has a row of its own.
            let to = unsafe { elements.part(start..start + width) };
            for (column, weights) in columns.iter().enumerate() {
                to[E::place(column, width)] = weights[k];
            }
        }
    });
    Ok(panels)
}

fn pack_rounded<E: Element>(
    cpu: &mut Cpu,
    columns: &[Vec<&[E]>],
    bits: Bits,
    scales: Vec<f32>,
) -> io::Result<(Region, Storage)> {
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
    Ok((panels, Storage::Integers(blocks, scales)))
}

fn pack_stored(cpu: &mut Cpu, columns: &[Vec<IntegerRow>], bits: Bits, inputs: usize) -> io::Result<(Region, Storage)> {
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
    Ok((panels, Storage::Integers(blocks, vec![1.0; inputs])))
}
