//! The left side of a product. A norm is applied as its rows are packed, which saves a trip through memory.

use crate::{Norm, simd::Simd};

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub rows: usize,
    pub values: &'a [f32],
    pub norm: Option<&'a Norm>,
}

impl<'a> Input<'a> {
    pub fn plain(rows: usize, values: &'a [f32]) -> Self {
        Self { rows, values, norm: None }
    }

    /// `spare` is as long as a row, and may come to hold it.
    #[inline(always)]
    pub(super) fn row<'b, S: Simd>(&'b self, simd: S, row: usize, spare: &'b mut [f32]) -> &'b [f32] {
        let values = &self.values[row * spare.len()..][..spare.len()];
        let Some(norm) = self.norm else { return values };
        spare.copy_from_slice(values);
        norm.apply(simd, spare);
        spare
    }
}
