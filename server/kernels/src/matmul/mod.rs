//! Linear layers: weights packed once into panels, and their product with a batch of rows.

mod division;
mod groupwise_product;
mod input;
#[cfg(target_arch = "x86_64")]
mod int16_product;
mod integer_matrix;
mod integer_product;
mod lora;
mod mixed;
mod output;
mod plan;
mod product;

use std::{io, mem, ops::Range, sync::Arc};

pub(crate) use self::{input::Input, lora::Update};
use self::{integer_matrix::IntegerPanels, lora::Runs, output::Output, product::Floats};
#[cfg(target_arch = "x86_64")]
use crate::int16::Int16Panels;
use crate::{
    Activation, Bf16Dots, Bits, Cpu, Dtype, Element, bf16,
    bfloat16::{Bf16Panels, dispatch_dots},
    element::with_element,
    groupwise::GroupwisePanels,
    memory::{Disjoint, LINE, Region},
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

/// Panels, spread over streams and padded with zeros. When gated, panels of gates and of values alternate.
enum Storage {
    /// Multiplied in float32.
    Widened(Dtype, Region),
    Dots(Bf16Panels),
    #[cfg(target_arch = "x86_64")]
    Int16(Int16Panels),
    Integers(IntegerPanels),
    Groupwise(Box<GroupwisePanels>),
    /// No panels, but a matrix for each run of rows that have one form.
    Mixed(Vec<Arc<Matrix>>),
}

/// `out = epilogue(x * matrix) + residual`.
pub(crate) struct Product<'a> {
    pub matrix: &'a Matrix,
    pub x: Input<'a>,
    pub residual: Option<&'a [f32]>,
    pub out: &'a mut [f32],
}

/// Computes independent products, such as those of the chosen experts, in one parallel loop for each kind of storage.
pub(crate) fn multiply_all<'a>(cpu: &mut Cpu, products: impl IntoIterator<Item = Product<'a>>) {
    let mut products: Vec<Product> = products.into_iter().collect();
    if products.iter().all(|product| product.x.adapters.is_empty()) {
        return multiply_forms(cpu, products);
    }
    let (runs, mut buffer) = (lora::find_runs(&products), mem::take(&mut cpu.shrunk));
    let shrunk = lora::shrink(cpu, &products, &runs, &mut buffer);
    products.iter_mut().zip(&runs).for_each(|(product, runs)| product.x.runs = Runs::new(runs, shrunk));
    multiply_forms(cpu, products);
    cpu.shrunk = buffer;
}

fn multiply_forms(cpu: &mut Cpu, products: Vec<Product>) {
    let (mixed, products): (Vec<_>, Vec<_>) = products.into_iter().partition(|one| !one.matrix.parts().is_empty());
    if mixed.is_empty() {
        return multiply_panels(cpu, products);
    }
    assert!(mixed.iter().all(|one| one.out.len() == one.x.rows * one.matrix.outputs));
    let mut buffer = mem::take(&mut cpu.part_sums);
    let sums = buffer.floats(mixed::sums_len(&mixed));
    let mut products: Vec<Product> = products;
    products.extend(mixed::parts(&mixed, sums));
    multiply_panels(cpu, products);
    mixed::finish(cpu, mixed, sums);
    cpu.part_sums = buffer;
}

fn multiply_panels(cpu: &mut Cpu, products: Vec<Product>) {
    let threads = cpu.pool.threads().div_ceil(products.len().max(1));
    let (mut floats, mut integers, mut groupwise) = (Vec::new(), Vec::new(), Vec::new());
    #[cfg(target_arch = "x86_64")]
    let mut int16 = Vec::new();
    for Product { matrix, x, residual, out } in products {
        assert!(x.has_width(matrix.inputs) && out.len() == x.rows * matrix.outputs);
        assert_eq!(matrix.panel_width, cpu.isa.panel(), "packed for another instruction set");
        let output = Output { matrix, runs: x.runs, residual, out: Disjoint::new(out) };
        let mut push = |weights, output| floats.push(product::Product::new(cpu, threads, weights, x, output));
        match &matrix.storage {
            Storage::Widened(dtype, panels) => push(Floats::Widened(*dtype, panels), output),
            Storage::Dots(panels) => push(Floats::Dots(panels), output),
            #[cfg(target_arch = "x86_64")]
            Storage::Int16(panels) => int16.push(int16_product::Product::new(cpu.isa, threads, panels, x, output)),
            Storage::Integers(panels) => integers.push(integer_product::Product::new(cpu, threads, panels, x, output)),
            Storage::Groupwise(panels) => {
                groupwise.push(groupwise_product::Product::new(cpu, threads, panels, x, output))
            }
            Storage::Mixed(_) => unreachable!("its parts are multiplied"),
        }
    }
    plan::run_all(cpu, &floats);
    #[cfg(target_arch = "x86_64")]
    plan::run_all(cpu, &int16);
    plan::run_all(cpu, &integers);
    plan::run_all(cpu, &groupwise);
}

/// The weights of a linear layer or an embedding.
pub struct Matrix {
    /// In the order of the panels' columns, or if it is mixed in that of its rows.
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
        if let Some(bits) = bits {
            return Self::pack_quantized(cpu, rows, inputs, bits, epilogue);
        }
        #[cfg(target_arch = "x86_64")]
        if let (Dtype::Bf16, Some(dots)) = (E::DTYPE, cpu.int16_dots) {
            let rows: Vec<&[bf16]> = rows.iter().map(|row| bytemuck::cast_slice(row)).collect();
            return Self::from_panels(cpu, &rows, inputs, epilogue, |cpu, panels| {
                Int16Panels::pack(cpu, dots, panels, inputs).map(Storage::Int16)
            });
        }
        Self::pack_floats(cpu, rows, inputs, cpu.bf16_dots, epilogue)
    }

    /// As `pack`, for a matrix whose inputs must never be rounded.
    pub fn pack_exact<E: Element>(cpu: &mut Cpu, rows: &[&[E]], inputs: usize, epilogue: Epilogue) -> io::Result<Self> {
        assert!(rows.iter().all(|row| row.len() == inputs));
        Self::pack_floats(cpu, rows, inputs, None, epilogue)
    }

    fn pack_floats<E: Element>(
        cpu: &mut Cpu,
        rows: &[&[E]],
        inputs: usize,
        dots: Option<Bf16Dots>,
        epilogue: Epilogue,
    ) -> io::Result<Self> {
        if let (Dtype::Bf16, Some(dots)) = (E::DTYPE, dots) {
            let rows: Vec<&[bf16]> = rows.iter().map(|row| bytemuck::cast_slice(row)).collect();
            return Self::from_panels(cpu, &rows, inputs, epilogue, |cpu, panels| {
                Bf16Panels::pack(cpu, dots, panels, inputs).map(Storage::Dots)
            });
        }
        Self::from_panels(cpu, rows, inputs, epilogue, |cpu, panels| {
            Ok(Storage::Widened(E::DTYPE, spread(cpu, panels, inputs)?))
        })
    }

    /// `pack` is given the weight rows of each panel.
    fn from_panels<Row: Copy>(
        cpu: &mut Cpu,
        rows: &[Row],
        inputs: usize,
        epilogue: Epilogue,
        pack: impl FnOnce(&mut Cpu, &[Vec<Row>]) -> io::Result<Storage>,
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
        let storage = pack(cpu, &(0..panel_count).map(columns).collect::<Vec<_>>())?;
        let bias = bias.map(|bias| {
            let at = |index| source_row(index / width, index % width).map_or(0.0, |row| bias[row]);
            (0..panel_count * width).map(at).collect()
        });
        Ok(Self { bias, storage, panel_width: width, activation, gated, inputs, outputs })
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
        multiply_all(cpu, [Product { matrix: self, x, residual, out }]);
    }

    /// The panels that make one panel's worth of outputs.
    fn halves(&self) -> usize {
        if self.gated { 2 } else { 1 }
    }

    fn panel_count(&self) -> usize {
        self.outputs.div_ceil(self.panel_width) * self.halves()
    }

    /// The weight rows that are its columns.
    fn rows_of_panel(&self, panel: usize) -> Range<usize> {
        let (half, first) = (panel % self.halves() * self.outputs, panel / self.halves() * self.panel_width);
        half + first..half + self.outputs.min(first + self.panel_width)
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
            Storage::Widened(dtype, ref panels) => {
                with_element!(dtype, |E| self.read_spread::<E>(panels.get(), row, out))
            }
            Storage::Dots(ref panels) => {
                dispatch_dots!(panels.dots, |dots| panels.read_row(dots, row / width, row % width, out))
            }
            #[cfg(target_arch = "x86_64")]
            Storage::Int16(ref panels) => panels.read_row(row / width, row % width, out),
            Storage::Integers(ref panels) => panels.read_row(row / width, row % width, out),
            Storage::Groupwise(ref panels) => panels.read_row(row / width, row % width, out),
            Storage::Mixed(_) => self.read_mixed_row(row, out),
        }
    }

    fn read_spread<E: Element>(&self, weights: &[E], row: usize, out: &mut [f32]) {
        let (width, order) = (self.panel_width, self.order::<E>());
        let (first_line, place) = (row / width * self.depth() / LINE, E::place(row % width, width));
        for (k, value) in out.iter_mut().enumerate() {
            *value = weights[order.offset(width, first_line + k / LINE, k % LINE) + place].widen();
        }
    }
}

/// Lays the panels out in streams.
fn spread<E: Element>(cpu: &mut Cpu, columns: &[Vec<&[E]>], inputs: usize) -> io::Result<Region> {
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
