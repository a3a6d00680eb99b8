//! The end of a product: `out = epilogue(sums) + residual`.

use std::ops::Range;

use super::{Matrix, lora::Runs};
use crate::{
    memory::{Disjoint, LINE},
    simd::{Simd, prefetch},
};

pub struct Output<'a> {
    pub matrix: &'a Matrix,
    pub runs: Runs<'a>,
    pub residual: Option<&'a [f32]>,
    pub out: Disjoint<'a, f32>,
}

impl Output<'_> {
    /// A task writes a short piece of many rows, which the processor does not see coming.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>, first_column: usize, columns: usize) {
        if !self.runs.is_empty() {
            self.runs.prefetch(self.matrix, rows.clone(), first_column);
        }
        for row in rows {
            for column in (first_column..first_column + columns).step_by(LINE) {
                let index = row * self.matrix.outputs + column;
                prefetch(self.out.address(index));
                if let Some(residual) = self.residual {
                    prefetch(residual.as_ptr().wrapping_add(index));
                }
            }
        }
    }

    /// `sums` is `[panel][row][column]`, so that the activation runs over one long stretch.
    #[inline(always)]
    pub fn finish<S: Simd>(&self, simd: S, rows: Range<usize>, first_panel: usize, sums: &mut [f32]) {
        let (matrix, panel_len) = (self.matrix, rows.len() * S::PANEL);
        if !self.runs.is_empty() {
            self.runs.expand(simd, matrix, rows.clone(), first_panel, sums);
        }
        if let Some(bias) = &matrix.bias {
            for (sums, bias) in sums.chunks_mut(panel_len).zip(bias[first_panel * S::PANEL..].chunks_exact(S::PANEL)) {
                for row in sums.chunks_exact_mut(S::PANEL) {
                    row.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
                }
            }
        }
        for (panel, sums) in (first_panel / matrix.halves()..).zip(sums.chunks_mut(matrix.halves() * panel_len)) {
            let (values, gated_values) = sums.split_at_mut(panel_len);
            matrix.activation.apply_gated(simd, values, gated_values);

            let columns = S::PANEL.min(matrix.outputs - panel * S::PANEL);
            for (row, values) in rows.clone().zip(values.chunks_exact(S::PANEL)) {
                let start = row * matrix.outputs + panel * S::PANEL;
                // The usual length is a constant, which makes the write two stores and not a loop.
                if columns == S::PANEL { self.write(start, values) } else { self.write(start, &values[..columns]) }
            }
        }
    }

    #[inline(always)]
    fn write(&self, start: usize, values: &[f32]) {
        let place = start..start + values.len();
        // SAFETY: each task has its own rectangle of rows and panels.
        let out = unsafe { self.out.part(place.clone()) };
        match self.residual {
            Some(residual) => add(values, &residual[place], out),
            None => out.copy_from_slice(values),
        }
    }
}

#[inline(always)]
fn add(a: &[f32], b: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(a.iter().zip(b)).for_each(|(out, (a, b))| *out = a + b);
}
