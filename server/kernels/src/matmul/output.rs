//! The end of a product: `out = epilogue(sums) + residual`.

use std::ops::Range;

use super::Matrix;
use crate::{
    memory::{Disjoint, LINE},
    simd::{Simd, prefetch},
};

pub struct Output<'a> {
    pub matrix: &'a Matrix,
    pub residual: Option<&'a [f32]>,
    pub out: Disjoint<'a, f32>,
}

impl Output<'_> {
    /// A task writes a short piece of many rows, which the processor does not see coming.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>, first_column: usize, columns: usize) {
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

    #[inline(always)]
    pub fn finish_row<S: Simd>(&self, simd: S, row: usize, first_panel: usize, sums: &mut [f32]) {
        let Matrix { bias, activation, gated, outputs, .. } = self.matrix;
        if let Some(bias) = bias {
            sums.iter_mut().zip(&bias[first_panel * S::PANEL..]).for_each(|(sum, bias)| *sum += bias);
        }
        let halves = if *gated { 2 } else { 1 };
        for (index, sums) in sums.chunks_exact_mut(halves * S::PANEL).enumerate() {
            let (values, gated_values) = sums.split_at_mut(S::PANEL);
            activation.apply(simd, values);
            values.iter_mut().zip(gated_values).for_each(|(gate, value)| *gate *= *value);

            let column = (first_panel / halves + index) * S::PANEL;
            let place = row * outputs + column..row * outputs + (column + S::PANEL).min(*outputs);
            if let Some(residual) = self.residual {
                values.iter_mut().zip(&residual[place.clone()]).for_each(|(value, residual)| *value += residual);
            }
            // SAFETY: each task has its own rectangle of rows and panels.
            let out = unsafe { self.out.part(place) };
            // The usual length is a constant, which makes the copy two stores and not a call.
            if out.len() == S::PANEL { out.copy_from_slice(values) } else { out.copy_from_slice(&values[..out.len()]) }
        }
    }
}
