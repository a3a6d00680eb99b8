//! A matrix whose rows have several forms. Each part is a product of its own, and the epilogue comes after them all.

use std::sync::Arc;

use super::{Epilogue, Input, Matrix, Product, Storage, lora::Runs};
use crate::{
    Activation, Cpu,
    simd::{Simd, dispatch},
};

impl Matrix {
    /// Stacks `parts`, which have no epilogue of their own.
    pub fn mixed(parts: Vec<Arc<Self>>, Epilogue { bias, activation, gated }: Epilogue) -> Self {
        let (inputs, panel_width) = (parts[0].inputs, parts[0].panel_width);
        let is_plain =
            |part: &Self| part.bias.is_none() && !part.gated && matches!(part.activation, Activation::Identity);
        assert!(parts.iter().all(|part| part.inputs == inputs && part.parts().is_empty() && is_plain(part)));
        let (rows, halves) = (parts.iter().map(|part| part.outputs).sum::<usize>(), 1 + usize::from(gated));
        assert!(rows.is_multiple_of(halves) && bias.as_ref().is_none_or(|bias| bias.len() == rows));
        Self { bias, storage: Storage::Mixed(parts), panel_width, activation, gated, inputs, outputs: rows / halves }
    }

    /// None unless it is mixed.
    pub(super) fn parts(&self) -> &[Arc<Self>] {
        if let Storage::Mixed(parts) = &self.storage { parts } else { &[] }
    }

    pub(super) fn read_mixed_row(&self, mut row: usize, out: &mut [f32]) {
        for part in self.parts() {
            if row < part.outputs {
                return part.read_row(row, out);
            }
            row -= part.outputs;
        }
    }
}

/// How many sums the parts of these products have.
pub fn sums_len(products: &[Product]) -> usize {
    products.iter().map(|product| product.out.len() * product.matrix.halves()).sum()
}

/// The products of their parts, which write one after another to `sums`.
pub fn parts<'a>(products: &'a [Product], mut sums: &'a mut [f32]) -> impl Iterator<Item = Product<'a>> {
    let parts = products.iter().flat_map(|product| product.matrix.parts().iter().map(|part| (part, product.x)));
    parts.map(move |(matrix, x)| {
        let out = sums.split_off_mut(..x.rows * matrix.outputs).expect("the sums were counted");
        Product { matrix, x: Input { runs: Runs::default(), ..x }, residual: None, out }
    })
}

/// Writes `out = epilogue(sums) + residual`.
pub fn finish(cpu: &mut Cpu, products: Vec<Product>, mut sums: &[f32]) {
    let (isa, mut rows) = (cpu.isa, Vec::new());
    for Product { matrix, x, residual, out } in products {
        let sums = sums.split_off(..out.len() * matrix.halves()).expect("the sums were counted");
        let outs = out.chunks_mut(matrix.outputs.max(1)).enumerate();
        rows.extend(outs.map(|(row, out)| (matrix, sums, row, x.rows, x.runs, residual, out)));
    }
    cpu.pool.for_each_chunk(&mut rows, 1, |_, own, scratch| {
        let (matrix, sums, row, rows, runs, residual, ref mut out) = own[0];
        let (len, mut first) = (out.len() * matrix.halves(), 0);
        let (values, spare) = scratch.floats(len + matrix.panel_count() * matrix.panel_width).split_at_mut(len);
        for part in matrix.parts() {
            values[first..][..part.outputs].copy_from_slice(&sums[first * rows + row * part.outputs..][..part.outputs]);
            first += part.outputs;
        }
        dispatch!(isa, |simd| {
            if !runs.is_empty() {
                expand(simd, matrix, runs, row, values, spare);
            }
            if let Some(bias) = &matrix.bias {
                values.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
            }
            let (values, gated_values) = values.split_at_mut(out.len());
            matrix.activation.apply_gated(simd, values, gated_values);
            if let Some(residual) = residual {
                values.iter_mut().zip(&residual[row * out.len()..]).for_each(|(value, residual)| *value += residual);
            }
            out.copy_from_slice(values);
        });
    });
}

/// Adds a row's adapter to its `values`, by way of the order that panels would have.
#[inline(always)]
fn expand<S: Simd>(simd: S, matrix: &Matrix, runs: Runs, row: usize, values: &mut [f32], panels: &mut [f32]) {
    for (panel, columns) in panels.chunks_exact_mut(S::PANEL).enumerate() {
        let own = &values[matrix.rows_of_panel(panel)];
        columns[..own.len()].copy_from_slice(own);
    }
    runs.expand(simd, matrix, row..row + 1, 0, panels);
    for (panel, columns) in panels.chunks_exact(S::PANEL).enumerate() {
        let own = &mut values[matrix.rows_of_panel(panel)];
        own.copy_from_slice(&columns[..own.len()]);
    }
}
