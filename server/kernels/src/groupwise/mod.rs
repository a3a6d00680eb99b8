//! Weights that a checkpoint has quantized, kept as its own codes and scales.
//!
//! `weight = row_scale * (scale * multiplier * (level(code) - zero_point) - offset * offset_multiplier)`
//!
//! A product goes through a panel in chunks of 32 inputs. It decodes a chunk into the first-level cache and takes all
//! rows through it, so decoding and multiplying are written apart, and each knows little of the other's variants.
//! Chunks are added in order, and a row's activations are rounded by themselves, so no result depends on the batch.

mod activations;
mod coding;
mod decoding;
mod float_product;
mod integer_product;
mod lanes;
mod layout;
mod lone_row;
mod packing;
mod panels;
mod source;
#[cfg(test)]
mod tests;

pub use activations::{Activations, ROW_STEP};
pub use coding::Arithmetic;
pub use panels::GroupwisePanels;
pub use source::{BitPlane, ByteArray, GroupwiseRows};

use crate::Dtype;

/// The inputs that are decoded at once. Rows are padded to a multiple of it.
pub const CHUNK: usize = 32;
/// A chunk's fours of inputs. Each takes one lane of a vector.
const QUADS: usize = CHUNK / 4;
/// The chunks whose scales are decoded at once.
const SPAN: usize = 8;
/// The fewest inputs that share a scale.
const SMALLEST_GROUP: usize = 16;

/// What a code stands for.
#[derive(Debug, Clone, Copy)]
pub enum Levels {
    /// `code - zero`.
    Uniform { zero: i32 },
    /// Only for 4 bits.
    Table([f32; 16]),
    /// e4m3.
    Fp8,
}

/// `text_gen.layers.groupwise.Groupwise`, which explains the fields.
#[derive(Debug, Clone, Copy)]
pub struct Groupwise {
    pub bits: usize,
    /// Any power of two from 16 up.
    pub block: usize,
    pub scale_dtype: Dtype,
    pub levels: Levels,
    pub zero_points: bool,
    pub offsets: bool,
    pub group: Option<usize>,
    pub multiplier_bits: usize,
    pub row_scales: bool,
    pub wide_inputs: bool,
}

impl Groupwise {
    /// FP8 with a float32 scale for each `block` inputs.
    pub const fn fp8(block: usize) -> Self {
        Self {
            bits: 8,
            block,
            scale_dtype: Dtype::F32,
            levels: Levels::Fp8,
            zero_points: false,
            offsets: false,
            group: None,
            multiplier_bits: 8,
            row_scales: false,
            wide_inputs: true,
        }
    }
}

/// Runs `body` with the constant `BITS` equal to `bits`.
macro_rules! with_bits {
    ($bits:expr, |$constant:ident| $body:expr) => {
        $crate::groupwise::with_bits!(@ $bits, $constant, $body, 2 3 4 5 6 8)
    };
    (@ $bits:expr, $constant:ident, $body:expr, $($size:literal)*) => {
        match $bits {
            $($size => {
                const $constant: usize = $size;
                $body
            })*
            bits => unreachable!("codes of {bits} bits"),
        }
    };
}

/// Repeats `body` for each constant `INDEX` below `count`. The compiler does not unroll loops with this much in them.
macro_rules! unrolled {
    ($count:expr, |$index:ident| $body:expr) => {
        $crate::groupwise::unrolled!(@ $count, $index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $count:expr, $index:ident, $body:expr, $($value:literal)*) => {{
        $(if const { $count > $value } {
            const $index: usize = $value;
            $body;
        })*
    }};
}
use {unrolled, with_bits};
