//! Linear layers: weights packed once into panels, and their product with a batch of rows.

mod product;

use std::io;

use crate::{
    Activation, Cpu, Dtype, Element,
    element::with_element,
    memory::{LINE, Region},
    tile::Order,
};

/// What happens to a product's sums before they are written, in this order.
pub struct Epilogue {
    /// One value for each weight row.
    pub bias: Option<Vec<f32>>,
    pub activation: Activation,
    /// The first half of the weight rows are gates: they alone are activated, and then multiply the second half.
    pub gated: bool,
}

/// The weights of a linear layer or an embedding.
pub struct Matrix {
    /// End to end, and padded with zeros. When gated, panels of gates and of values alternate.
    panels: Region,
    /// In the order of the panels' columns.
    bias: Option<Vec<f32>>,
    dtype: Dtype,
    panel_width: usize,
    activation: Activation,
    gated: bool,
    inputs: usize,
    outputs: usize,
}

impl Matrix {
    /// Packs `rows`, each of `inputs` weights, for `cpu`'s instruction set.
    pub fn pack<E: Element>(cpu: &mut Cpu, rows: &[&[E]], inputs: usize, epilogue: Epilogue) -> io::Result<Self> {
        let Epilogue { bias, activation, gated } = epilogue;
        let halves = if gated { 2 } else { 1 };
        assert!(rows.len().is_multiple_of(halves) && rows.iter().all(|row| row.len() == inputs));
        assert!(bias.as_ref().is_none_or(|bias| bias.len() == rows.len()));
        let (width, outputs) = (cpu.isa.panel(), rows.len() / halves);
        let panel_count = outputs.div_ceil(width) * halves;
        let source_row = |panel: usize, column: usize| {
            let output = panel / halves * width + column;
            (output < outputs).then_some(panel % halves * outputs + output)
        };

        let lines = inputs.div_ceil(LINE);
        let (panel_size, order) = (lines * LINE * width, Order::streams(width, lines));
        let mut panels = cpu.weights.allocate(panel_count * panel_size * size_of::<E>())?;
        cpu.pool.for_each_chunk(panels.get_mut::<E>(), panel_size, |index, panel, _| {
            let columns: Vec<&[E]> = (0..width).map_while(|column| Some(rows[source_row(index, column)?])).collect();
            for k in 0..inputs {
                let to = &mut panel[order.offset(width, k / LINE, k % LINE)..][..width];
                for (column, weights) in columns.iter().enumerate() {
                    to[E::place(column, width)] = weights[k];
                }
            }
        });
        let bias = bias.map(|bias| {
            let at = |index| source_row(index / width, index % width).map_or(0.0, |row| bias[row]);
            (0..panel_count * width).map(at).collect()
        });
        Ok(Self { panels, bias, dtype: E::DTYPE, panel_width: width, activation, gated, inputs, outputs })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The padded length of each sum.
    fn depth(&self) -> usize {
        self.inputs.next_multiple_of(LINE)
    }

    fn order(&self) -> Order {
        Order::streams(self.panel_width, self.depth() / LINE)
    }

    /// Reads back one weight row. Embeddings are looked up so, which lets a tied output head share their memory.
    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(!self.gated && row < self.outputs);
        let width = self.panel_width;
        with_element!(self.dtype, |E| {
            let panel = &self.panels.get::<E>()[row / width * self.depth() * width..];
            let place = E::place(row % width, width);
            for (k, value) in out.iter_mut().enumerate() {
                *value = panel[self.order().offset(width, k / LINE, k % LINE) + place].widen();
            }
        });
    }
}
