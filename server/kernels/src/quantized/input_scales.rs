//! A scale for each input, by which its weights are divided and its activations multiplied.
//!
//! An error in a weight costs most where activations are large, and training leaves small weights there. So the weights
//! show, with no calibration data, which inputs to round more finely.

use half::bf16;

use super::TINY;
use crate::{Cpu, Element, simd::dispatch};

const TASK_INPUTS: usize = 256;
/// In a fused matrix only some rows shrink for a large input: those of V and not Q or K, and of up more than gate. So the
/// rows are measured in bands, and the band with the smallest weights has half the say.
const MOST_BANDS: usize = 8;
const FEWEST_BAND_ROWS: usize = 64;
/// A scale is at least this share of its weights' root mean square, so that a lone large weight does not swamp its group.
const FLOOR: f64 = 1.0 / 16.0;

/// They have 8 bits, so that the order of the sums hardly ever shows.
pub fn input_scales<E: Element>(cpu: &mut Cpu, rows: &[&[E]], inputs: usize) -> Vec<f32> {
    let count = (rows.len() / FEWEST_BAND_ROWS).clamp(1, MOST_BANDS);
    let bands: Vec<_> =
        (0..count).map(|band| &rows[band * rows.len() / count..(band + 1) * rows.len() / count]).collect();
    let (isa, spans) = (cpu.isa, inputs.div_ceil(TASK_INPUTS));
    // The sums of magnitudes and of squares.
    let mut sums = vec![[[0.0; TASK_INPUTS]; 2]; bands.len() * spans];
    cpu.pool.for_each_chunk(&mut sums, 1, |task, sums, _| {
        let [magnitudes, squares] = &mut sums[0];
        dispatch!(isa, |_simd| for row in bands[task / spans] {
            let weights = &row[task % spans * TASK_INPUTS..];
            for ((magnitude, square), weight) in magnitudes.iter_mut().zip(&mut *squares).zip(weights) {
                let weight = f64::from(weight.widen());
                *magnitude += weight.abs();
                *square += weight * weight;
            }
        });
    });

    let sum = |band: usize, kind: usize, k: usize| sums[band * spans + k / TASK_INPUTS][kind][k % TASK_INPUTS];
    let band_mean = |band| ((0..inputs).map(|k| sum(band, 0, k)).sum::<f64>() / inputs as f64).max(TINY.into());
    let band_means: Vec<f64> = (0..bands.len()).map(band_mean).collect();
    let mean: f64 = band_means.iter().sum();
    let scale = |k: usize| {
        let total = |kind| (0..bands.len()).map(|band| sum(band, kind, k)).sum::<f64>();
        let smallest = (0..bands.len()).map(|band| sum(band, 0, k) / band_means[band]).fold(f64::INFINITY, f64::min);
        let floor = (total(1) * rows.len() as f64).sqrt() / mean * FLOOR;
        // Large weights do not mean small activations: in an output head they meet the largest.
        let scale = ((total(0) / mean * smallest).sqrt().max(floor).min(1.0) as f32).max(TINY);
        // The signs are the Rudin-Shapiro sequence. Without them the rotation would gather a group's mean in one value.
        let sign = if (k & (k >> 1)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        sign * bf16::from_f32(scale).to_f32()
    };
    (0..inputs).map(scale).collect()
}
