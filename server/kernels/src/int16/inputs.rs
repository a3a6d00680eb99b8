//! Rounds inputs to 16-bit integers.

use super::{BLOCK, INPUT_NORM, ROUNDER, SPAN_BLOCKS, for_each_span, norm};
use crate::memory::{LINE, Line};

/// A span of a row is a line for each block, and then one that holds its scale.
pub const SPAN_LINES: usize = SPAN_BLOCKS + 1;

/// Calls `put(index, line)` for each line of a row. A span with a value that is not finite gets such a scale.
#[inline(always)]
pub fn round_inputs(row: &[f32], mut put: impl FnMut(usize, Line)) {
    for_each_span(
        row,
        #[inline(always)]
        |span, values| {
            let scale = (norm(values) / INPUT_NORM) as f32;
            let inverse = scale.max(f32::MIN_POSITIVE).recip();
            for (block, values) in values.as_chunks::<BLOCK>().0.iter().enumerate() {
                let mut integers = [0; BLOCK];
                for (integer, value) in integers.iter_mut().zip(values) {
                    *integer = value.mul_add(inverse, ROUNDER).to_bits() as u16;
                }
                put(span * SPAN_LINES + block, bytemuck::cast(integers));
            }
            put(span * SPAN_LINES + SPAN_BLOCKS, Line([scale; LINE]));
        },
    );
}
