//! How a matrix is multiplied, and what its codes are decoded to for that.

use std::array::from_fn;

use super::{
    CHUNK, Groupwise, Levels, QUADS,
    lanes::{ByteDots, FloatTable, Lanes},
};
use crate::{IntegerDots, quantized::dispatch_integers};

/// The type of the activations. Integers have a scale for each chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    Bytes,
    /// Integers of 16 bits.
    Words,
    Floats,
}

/// An integer level is decoded to a byte, which is `zero` more than it.
pub(super) struct Coding {
    pub arithmetic: Arithmetic,
    /// The bytes of the codes of 4 bits.
    pub table: [u8; 16],
    /// XORed with the codes of 8 bits.
    pub flip: u8,
    pub zero: f32,
    /// How many steps of four inputs can be added before their sums are widened to 32 bits: 2, 4 or all 8.
    pub chain: usize,
    /// Whether the halves of a chunk are scaled apart.
    pub has_small_groups: bool,
    /// For levels that are not such integers. `table` then leaves a code as it is.
    pub floats: Option<FloatTable>,
}

impl Coding {
    /// With `needs_floats` the arithmetic is float32 whatever the levels.
    pub fn new(form: &Groupwise, dots: IntegerDots, needs_floats: bool) -> Self {
        fn byte_dots<L: Lanes>(_: L) -> ByteDots {
            L::BYTE_DOTS
        }
        let (table, mut largest) = (from_fn(|code| code as u8), u8::MAX >> (8 - form.bits));
        let (arithmetic, has_small_groups) = (Arithmetic::Floats, form.block.min(form.group.unwrap_or(CHUNK)) < CHUNK);
        let mut coding = Self { arithmetic, table, flip: 0, zero: 0.0, chain: QUADS, has_small_groups, floats: None };
        match form.levels {
            Levels::Uniform { zero } => coding.zero = zero as f32,
            Levels::Table(levels) => {
                coding.zero = -levels.into_iter().fold(f32::INFINITY, f32::min);
                coding.table = levels.map(|level| (level + coding.zero) as u8);
                largest = coding.table.into_iter().fold(0, u8::max);
                if levels.iter().any(|level| level.fract() != 0.0 || level + coding.zero > 255.0) {
                    return Self { table, zero: 0.0, floats: Some(FloatTable::new(levels)), ..coding };
                }
            }
            Levels::Fp8 => return coding,
        }
        let byte_dots = dispatch_integers!(dots, |lanes| byte_dots(lanes));
        coding.arithmetic = match byte_dots {
            _ if needs_floats => Arithmetic::Floats,
            _ if form.wide_inputs => Arithmetic::Words,
            // Any way to multiply such large bytes takes as many instructions as words do, and those are more exact.
            ByteDots::InPairs if largest > 64 => Arithmetic::Words,
            _ => Arithmetic::Bytes,
        };
        match (coding.arithmetic, byte_dots) {
            // A step adds two products with activations up to 127, so `chain * largest` may be up to 128.
            (Arithmetic::Bytes, ByteDots::InPairs) if largest > 32 => {
                (coding.chain, coding.has_small_groups) = (2, true)
            }
            (Arithmetic::Bytes, ByteDots::InPairs) if largest > 16 => coding.chain = 4,
            (Arithmetic::Bytes, ByteDots::Signed) if largest > 127 => {
                (coding.table, coding.flip, coding.zero) =
                    (coding.table.map(|byte| byte ^ 128), 128, coding.zero - 128.0);
            }
            _ => {}
        }
        coding
    }
}
