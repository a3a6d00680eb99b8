//! The types that weights are stored in.

use bytemuck::Pod;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::simd::Simd;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        with_element!(self, |E| size_of::<E>())
    }
}

/// Evaluates `body` with `E` standing for the element type of `dtype`.
macro_rules! with_element {
    ($dtype:expr, |$element:ident| $body:expr) => {
        match $dtype {
            $crate::Dtype::F32 => {
                type $element = f32;
                $body
            }
            $crate::Dtype::F16 => {
                type $element = half::f16;
                $body
            }
            $crate::Dtype::Bf16 => {
                type $element = half::bf16;
                $body
            }
        }
    };
}
pub(crate) use with_element;

pub trait Element: Pod + Send + Sync {
    const DTYPE: Dtype;

    /// Where in a panel's row of `panel` elements the given column is kept.
    #[inline(always)]
    fn place(column: usize, _panel: usize) -> usize {
        column
    }

    /// Widens one row of a panel, with the columns in their true order.
    fn load_row<S: Simd>(simd: S, row: &[Self]) -> [S::Vector; 2];
    fn widen(self) -> f32;
    fn narrow(from: &[f32], to: &mut [Self]);
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::F32;

    #[inline(always)]
    fn load_row<S: Simd>(simd: S, row: &[Self]) -> [S::Vector; 2] {
        [simd.load(row), simd.load(&row[S::LANES..])]
    }

    fn widen(self) -> f32 {
        self
    }

    fn narrow(from: &[f32], to: &mut [Self]) {
        to.copy_from_slice(from);
    }
}

impl Element for f16 {
    const DTYPE: Dtype = Dtype::F16;

    #[inline(always)]
    fn load_row<S: Simd>(simd: S, row: &[Self]) -> [S::Vector; 2] {
        [simd.load_f16(row), simd.load_f16(&row[S::LANES..])]
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn narrow(from: &[f32], to: &mut [Self]) {
        to.convert_from_f32_slice(from);
    }
}

impl Element for bf16 {
    const DTYPE: Dtype = Dtype::Bf16;

    /// The two halves of the row are interleaved, to suit `load_bf16_pairs`.
    #[inline(always)]
    fn place(column: usize, panel: usize) -> usize {
        if column < panel / 2 { 2 * column } else { 2 * column - panel + 1 }
    }

    #[inline(always)]
    fn load_row<S: Simd>(simd: S, row: &[Self]) -> [S::Vector; 2] {
        simd.load_bf16_pairs(row)
    }

    #[inline]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn narrow(from: &[f32], to: &mut [Self]) {
        to.convert_from_f32_slice(from);
    }
}
