//! The left side of a product. A norm is applied as its rows are packed, which saves a trip through memory.

use std::{ops::Range, ptr};

use super::lora::Runs;
use crate::{Adapter, Norm, simd::Simd};

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub rows: usize,
    pub values: &'a [f32],
    pub norm: Option<&'a Norm>,
    /// Which rows of `values` are meant, if not all.
    pub indices: Option<&'a [u32]>,
    /// The rows, ascending, for which 16-bit dot products also multiply what the rounding left out.
    pub precise_rows: &'a [usize],
    /// One for each row, or empty if no row has one.
    pub adapters: &'a [Option<&'a Adapter>],
    /// What those add to the product, which `multiply_all` fills in.
    pub(super) runs: Runs<'a>,
}

impl<'a> Input<'a> {
    pub fn plain(rows: usize, values: &'a [f32]) -> Self {
        Self { rows, values, norm: None, indices: None, precise_rows: &[], adapters: &[], runs: Runs::default() }
    }

    /// Row `i` is row `indices[i]` of `values`.
    pub fn gathered(values: &'a [f32], indices: &'a [u32]) -> Self {
        Self { indices: Some(indices), ..Self::plain(indices.len(), values) }
    }

    pub fn with_norm(self, norm: Option<&'a Norm>) -> Self {
        Self { norm, ..self }
    }

    pub fn with_precise_rows(self, precise_rows: &'a [usize]) -> Self {
        Self { precise_rows, ..self }
    }

    pub fn with_adapters(self, adapters: &'a [Option<&'a Adapter>]) -> Self {
        Self { adapters, ..self }
    }

    /// Whether both are the very same rows.
    pub(super) fn is(&self, other: &Self) -> bool {
        let addresses = |x: &Self| (ptr::from_ref(x.values), x.norm.map(ptr::from_ref), x.indices.map(ptr::from_ref));
        self.rows == other.rows && addresses(self) == addresses(other)
    }

    pub(super) fn precise_in(&self, rows: &Range<usize>) -> &'a [usize] {
        let before = |end: usize| self.precise_rows.partition_point(|&row| row < end);
        &self.precise_rows[before(rows.start)..before(rows.end)]
    }

    pub(super) fn has_width(&self, width: usize) -> bool {
        match self.indices {
            Some(indices) => indices.iter().all(|&row| (row as usize + 1) * width <= self.values.len()),
            None => self.values.len() == self.rows * width,
        }
    }

    /// `spare` is as long as a row, and may come to hold it.
    #[inline(always)]
    pub(super) fn row<'b, S: Simd>(&'b self, simd: S, row: usize, spare: &'b mut [f32]) -> &'b [f32] {
        let row = self.indices.map_or(row, |indices| indices[row] as usize);
        let values = &self.values[row * spare.len()..][..spare.len()];
        let Some(norm) = self.norm else { return values };
        spare.copy_from_slice(values);
        norm.apply(simd, spare);
        spare
    }
}
