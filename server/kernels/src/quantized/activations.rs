//! The left side of a quantized product.

use bytemuck::{Pod, Zeroable};

use super::{BLOCK, ROUNDER, largest_magnitude};

/// The inputs in a [`Segment`], which is also the largest group.
pub const SEGMENT: usize = 128;

/// A stretch of one row of activations, in one group or several.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// Never -128, so that AVX2 can negate them.
    pub levels: [i8; SEGMENT],
    pub scales: [f32; SEGMENT / BLOCK],
    /// The sum of a group's levels times the weights' zero, negated. Sums with unsigned weights start from it.
    pub starts: [i32; SEGMENT / BLOCK],
}

/// Rounds one segment's `groups` into `rows[0]`. A second row gets what that leaves, and the two hold about 16 bits.
#[inline(always)]
pub fn put_row<const GROUP: usize>(groups: &mut [[f32; GROUP]], zero: u8, rows: &mut [Segment]) {
    for (index, values) in groups.iter_mut().enumerate() {
        let mut scale = largest_magnitude(values) / 127.0;
        let mut factor = 1.0 / scale;
        for row in &mut *rows {
            let mut sum = 0i32;
            for (level, value) in row.levels.as_chunks_mut::<GROUP>().0[index].iter_mut().zip(&mut *values) {
                let scaled = *value * factor;
                let rounded = scaled + ROUNDER;
                *level = rounded.to_bits() as i8;
                sum += i32::from(*level);
                *value = scaled - (rounded - ROUNDER);
            }
            (row.scales[index], row.starts[index]) = (scale, -sum * i32::from(zero));
            (scale, factor) = (scale / 254.0, 254.0);
        }
    }
}
