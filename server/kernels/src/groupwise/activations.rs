//! The left side of a product.

use std::array::from_fn;

use bytemuck::cast;

use super::{Arithmetic, CHUNK, SMALLEST_GROUP};
use crate::quantized::{ROUNDER, largest_magnitude};

/// Rows are packed as `[row / ROW_STEP][chunk][row % ROW_STEP]`, so that a task reads a few long streams.
pub const ROW_STEP: usize = 16;
/// A chunk's integers are followed by their scale, and by the negated sums of each half and of all.
const TRAILER: usize = 4;

/// Packed rows. Integers are kept in the bits of floats.
#[derive(Clone, Copy)]
pub struct Activations<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    /// The values from one chunk to the next, and from one `ROW_STEP` of rows to the next.
    pub chunk_stride: usize,
    pub step_stride: usize,
}

impl<'a> Activations<'a> {
    /// One chunk of the rows of a step.
    #[inline(always)]
    pub(super) fn at(&self, step: usize, chunk: usize) -> &'a [f32] {
        &self.values[step * self.step_stride + chunk * self.chunk_stride..]
    }
}

impl Arithmetic {
    /// The values that one chunk of one row takes.
    #[inline(always)]
    pub const fn size(self) -> usize {
        match self {
            Self::Bytes => CHUNK / 4 + TRAILER,
            Self::Words => CHUNK / 2 + TRAILER,
            Self::Floats => CHUNK,
        }
    }

    #[inline(always)]
    pub fn pack(self, values: &[f32; CHUNK], to: &mut [f32]) {
        match self {
            Self::Bytes => {
                let (levels, trailer) = round(values, 127.0);
                let bytes: [i8; CHUNK] = from_fn(|k| levels[k] as i8);
                to[..CHUNK / 4].copy_from_slice(&cast::<_, [f32; CHUNK / 4]>(bytes));
                to[CHUNK / 4..].copy_from_slice(&trailer);
            }
            Self::Words => {
                // A multiple of 127, so that what bytes hold exactly, words do too.
                let (levels, trailer) = round(values, 127.0 * 256.0);
                // The even inputs of each four come first, as the weights' even bytes do.
                let words: [i16; CHUNK] = from_fn(|k| levels[k / 4 * 4 + k % 2 * 2 + k % 4 / 2] as i16);
                to[..CHUNK / 2].copy_from_slice(&cast::<_, [f32; CHUNK / 2]>(words));
                to[CHUNK / 2..].copy_from_slice(&trailer);
            }
            Self::Floats => to.copy_from_slice(values),
        }
    }
}

#[inline(always)]
fn round(values: &[f32; CHUNK], largest_level: f32) -> ([i32; CHUNK], [f32; TRAILER]) {
    let scale = largest_magnitude(values) / largest_level;
    let (factor, mut levels) = (1.0 / scale, [0; CHUNK]);
    for (level, value) in levels.iter_mut().zip(values) {
        *level = i32::from((value * factor + ROUNDER).to_bits() as i16);
    }
    let (first, second) = levels.split_at(SMALLEST_GROUP);
    let (first, second): (i32, i32) = (first.iter().sum(), second.iter().sum());
    (levels, [scale, -first as f32, -second as f32, -(first + second) as f32])
}
