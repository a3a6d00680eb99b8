//! Weights as small integers, with a bfloat16 scale for each group of 32, 64 or 128 along a row.
//!
//! Activations are rounded to bytes, with a scale for each such group, and a group's products are summed exactly. The
//! groups are added in order and nothing is fused, so a result depends on neither the batch nor the instruction set.
//!
//! These are the weights that `--quantize` rounds. They are first scaled by input and rotated, and the activations are
//! changed to match. Those that a checkpoint has quantized are in `groupwise`.

mod activations;
#[cfg(target_arch = "x86_64")]
mod amx;
mod blocks;
mod input_scales;
mod instructions;
mod product;
mod rotation;
mod rounding;
#[cfg(test)]
mod tests;

pub use activations::{SEGMENT, Segment, put_row};
pub use blocks::Blocks;
pub use input_scales::input_scales;
pub use instructions::IntegerDots;
pub(crate) use instructions::dispatch_integers;
pub use product::Panel;
pub use rotation::rotate;
pub use rounding::round_group;

/// The smallest group. Rows are padded to a multiple of it.
pub const BLOCK: usize = 32;
/// Adding this leaves the nearest integer in a float's lowest bits, which vectorizes where `round` and `as` do not.
pub const ROUNDER: f32 = 12_582_912.0;
/// Anything smaller counts as this large, so that its reciprocal stays finite.
const TINY: f32 = 1e-30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bits {
    Four = 4,
    Eight = 8,
}

/// What a matrix's codes stand for: `scale * (byte - zero)`, where a code of 4 bits finds its byte in the table.
#[derive(Clone, Copy)]
pub struct Coding {
    pub bits: Bits,
    /// Below 64, so that AVX2 can add four products in 16 bits.
    pub table: [u8; 16],
    pub zero: u8,
}

impl Coding {
    /// Evenly spaced levels, whose codes are offset by half their range.
    pub fn uniform(bits: Bits) -> Self {
        Self { bits, table: std::array::from_fn(|code| code as u8), zero: 1 << (bits as u8 - 1) }
    }

    /// That of `round_group`.
    pub fn rounded(bits: Bits) -> Self {
        match bits {
            Bits::Four => Self { bits, table: rounding::LEVELS.map(|level| (level + 32) as u8), zero: 32 },
            Bits::Eight => Self::uniform(bits),
        }
    }

    pub fn level(self, code: u8) -> i32 {
        let byte = if self.bits == Bits::Four { self.table[usize::from(code)] } else { code };
        i32::from(byte) - i32::from(self.zero)
    }
}

/// Adds `x * panel` to `totals`, row after row. The rows of `x` are adjacent, and its segments `stride` apart.
pub fn multiply_panel(dots: IntegerDots, x: &[Segment], stride: usize, panel: &Panel, totals: &mut [f32]) {
    let done = match dots {
        #[cfg(target_arch = "x86_64")]
        IntegerDots::Avx512Vnni(vnni, Some(instructions::Amx::Hardware(tiles))) => {
            amx::multiply_panel(vnni, tiles, x, stride, panel, totals)
        }
        #[cfg(all(test, target_arch = "x86_64"))]
        IntegerDots::Avx512Vnni(vnni, Some(instructions::Amx::Model(tiles))) => {
            amx::multiply_panel(vnni, tiles, x, stride, panel, totals)
        }
        _ => 0,
    };
    let totals = &mut totals[done * panel.blocks.width..];
    if !totals.is_empty() && !panel.groups.is_empty() {
        dispatch_integers!(dots, |integers| product::multiply_panel(integers, &x[done..], stride, panel, totals));
    }
}

/// The largest group that divides a padded row. Each group costs a scale's bytes, and some work in floating point.
pub fn largest_group(inputs: usize) -> usize {
    1 << (inputs.next_multiple_of(BLOCK) | SEGMENT).trailing_zeros()
}

/// Compared as bits, so that a NaN wins, and reaches the output as it would in float32.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(TINY.to_bits(), |largest, value| largest.max(value.abs().to_bits())))
}

/// Runs `body` with the constant `GROUP` equal to `group`, so that loops over a group are unrolled into vectors.
macro_rules! with_group {
    ($group:expr, |$constant:ident| $body:expr) => {
        $crate::quantized::with_group!(@ $group, $constant, $body, 32 64 128)
    };
    (@ $group:expr, $constant:ident, $body:expr, $($size:literal)*) => {
        match $group {
            $($size => {
                const $constant: usize = $size;
                $body
            })*
            group => unreachable!("a group of {group}"),
        }
    };
}
pub(crate) use with_group;
