//! From float32 to integers and a scale. Nothing here is fused or reordered, so every processor rounds alike.

use half::bf16;

use super::{Bits, GROUP, as_groups};
use crate::{Cpu, Element, memory::Line, simd::dispatch};

/// Adding this leaves the nearest integer in a float's lowest bits, which vectorizes where `round` and `as` do not.
const ROUNDER: f32 = 12_582_912.0;
/// Anything smaller counts as this large, so that its reciprocal stays finite.
const TINY: f32 = 1e-30;
/// The levels, negated, at which the search tries to put a 4-bit group's largest weight. Past 8 it is clipped.
const REACHES: [f32; 12] = [8.0, 6.8, 7.0, 7.2, 7.4, 7.6, 7.8, 8.2, 8.4, 8.6, 8.8, 9.0];

/// The mean magnitude of the weights that meet each input, to 8 bits, so that the order of the sum hardly ever shows.
pub fn input_scales<E: Element>(cpu: &mut Cpu, rows: &[&[E]], inputs: usize) -> Vec<f32> {
    const TASK_INPUTS: usize = 256;
    let (isa, mut scales) = (cpu.isa, vec![0.0; inputs]);
    cpu.pool.for_each_chunk(&mut scales, TASK_INPUTS, |task, scales, _| {
        let mut sums = [0.0; TASK_INPUTS];
        dispatch!(isa, |_simd| for row in rows {
            let weights = &row[task * TASK_INPUTS..];
            sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += f64::from(weight.widen().abs()));
        });
        for (scale, sum) in scales.iter_mut().zip(sums) {
            *scale = bf16::from_f32(((sum / rows.len() as f64) as f32).max(TINY)).to_f32();
        }
    });
    scales
}

/// Writes `values` as one row of a tile of `rows` rows, padded with zeros to a whole group, and returns their scale.
#[inline(always)]
pub fn put_row(tile: &mut [Line], rows: usize, row: usize, values: &[f32]) -> f32 {
    let scale = largest_magnitude(values) / f32::from(i16::MAX);
    let (inverse, tile) = (1.0 / scale, as_groups(tile));
    let round = |levels: &mut [i16; GROUP], values: &[f32]| {
        levels.iter_mut().zip(values).for_each(|(level, value)| *level = (value * inverse + ROUNDER).to_bits() as i16);
    };
    let (whole, rest) = values.as_chunks::<GROUP>();
    for (index, values) in whole.iter().enumerate() {
        round(&mut tile[index * rows + row], values);
    }
    if !rest.is_empty() {
        tile[whole.len() * rows + row].fill(0);
        round(&mut tile[whole.len() * rows + row], rest);
    }
    scale
}

/// The scale, and the levels that it multiplies.
#[inline(always)]
pub fn round_group(weights: &[f32; GROUP], bits: Bits) -> (bf16, [i16; GROUP]) {
    let largest = largest_magnitude(weights);
    let (scale, top) = match bits {
        Bits::Eight => (largest / 127.0, 127.0),
        Bits::Four => (search_scale(weights, largest), 7.0),
    };
    let scale = bf16::from_f32(scale);
    let inverse = 1.0 / scale.to_f32();
    let mut levels = [0; GROUP];
    for (level, weight) in levels.iter_mut().zip(weights) {
        *level = ((weight * inverse).clamp(-top - 1.0, top) + ROUNDER).to_bits() as i16;
    }
    (scale, levels)
}

/// Tries several roundings, fits a scale to each by least squares, and keeps the one that leaves the least error.
///
/// There is one more level below zero than above, so the scale's sign puts the largest weight on that side. An error
/// counts for more the larger its weight is, since large weights tend to meet large activations.
#[inline(always)]
fn search_scale(weights: &[f32; GROUP], largest: f32) -> f32 {
    let peak = if weights.contains(&largest) { -largest } else { largest };
    let (mut units, mut importance) = ([0.0; GROUP], [0.0; GROUP]);
    for k in 0..GROUP {
        units[k] = weights[k] / peak;
        importance[k] = 0.25 + units[k].abs();
    }
    let (mut best_gain, mut best_scale) = (0.0, 1.0 / REACHES[0]);
    for reach in REACHES {
        let (mut crosses, mut squares) = ([0.0; GROUP], [0.0; GROUP]);
        for k in 0..GROUP {
            let level = (units[k] * reach).clamp(-8.0, 7.0) + ROUNDER - ROUNDER;
            crosses[k] = importance[k] * level * units[k];
            squares[k] = importance[k] * level * level;
        }
        let cross = sum(crosses);
        let scale = cross / sum(squares);
        if cross * scale > best_gain {
            (best_gain, best_scale) = (cross * scale, scale);
        }
    }
    best_scale * peak
}

#[inline(always)]
fn sum(values: [f32; GROUP]) -> f32 {
    let mut lanes = [0.0; 8];
    for lane in 0..8 {
        lanes[lane] = (values[lane] + values[lane + 16]) + (values[lane + 8] + values[lane + 24]);
    }
    ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]))
}

/// Compared as bits, so that a NaN wins, and reaches the output as it would in float32.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(TINY.to_bits(), |largest, value| largest.max(value.abs().to_bits())))
}
