//! Rounds inputs to 16-bit integers.

use super::{BLOCK, INPUT_NORM, LARGEST_INPUT, ROUNDER, SPAN, SPAN_BLOCKS, for_each_span, measure};
use crate::{
    memory::{LINE, Line},
    simd::larger,
};

/// A span of a row is a line for each block, and then one that holds its scale and its own term of Winograd's sums.
pub const SPAN_LINES: usize = SPAN_BLOCKS + 1;
pub(super) const SCALE: usize = 0;
pub(super) const OWN_TERM: usize = 1;

/// Calls `put(span, index, line)` for each line of a row. A span with a value that is not finite gets such a scale.
#[inline(always)]
pub fn round_inputs(row: &[f32], mut put: impl FnMut(usize, usize, Line)) {
    for_each_span(
        row,
        #[inline(always)]
        |span, values| put_lines(round(values), |index, line| put(span, index, line)),
    );
}

/// Writes the lines of what `round_inputs` leaves out of a row.
#[inline(always)]
pub fn round_remainders(row: &[f32], lines: &mut [Line]) {
    for_each_span(
        row,
        #[inline(always)]
        |span, values| {
            let ((scale, integers), mut rest) = (round(values), *values);
            for (value, integer) in rest.iter_mut().zip(integers) {
                *value = f32::from(integer).mul_add(-scale, *value);
            }
            put_lines(round(&rest), |index, line| lines[span * SPAN_LINES + index] = line);
        },
    );
}

/// A scale, and the integers that it multiplies.
#[inline(always)]
fn round(values: &[f32; SPAN]) -> (f32, [i16; SPAN]) {
    let (largest, norm) = measure(values);
    let scale = largest * larger(norm / INPUT_NORM, 1.0 / LARGEST_INPUT);
    let inverse = scale.max(f32::MIN_POSITIVE).recip();
    let mut integers = [0i16; SPAN];
    for (integer, value) in integers.iter_mut().zip(values) {
        *integer = value.mul_add(inverse, ROUNDER).to_bits() as i16;
    }
    (scale, integers)
}

#[inline(always)]
fn put_lines((scale, integers): (f32, [i16; SPAN]), mut put: impl FnMut(usize, Line)) {
    for (block, integers) in integers.as_chunks::<BLOCK>().0.iter().enumerate() {
        put(block, bytemuck::cast(*integers));
    }
    let mut last = [0.0; LINE];
    (last[SCALE], last[OWN_TERM]) = (scale, bytemuck::cast(own_term(&integers)));
    put(SPAN_BLOCKS, Line(last));
}

/// The sum of each input times the one two steps on, over the first two of every four steps.
#[inline(always)]
fn own_term(integers: &[i16; SPAN]) -> i32 {
    let mut sum = 0i32;
    for quad in bytemuck::cast::<_, [u64; SPAN / 4]>(*integers) {
        let (first, second) = (quad as i32, (quad >> 32) as i32);
        let term = (first as i16 as i32 * (second as i16 as i32)).wrapping_add((first >> 16) * (second >> 16));
        sum = sum.wrapping_add(term);
    }
    sum
}
