//! From rotated weights to codes and a scale. The search is in integers, so every processor, and torch, rounds alike.

use std::{array::from_fn, sync::LazyLock};

use half::bf16;

use super::{Bits, ROUNDER, largest_magnitude};

/// The levels of 4 bits, fitted to groups of 128 normally distributed weights. They leave a fifth less squared error than
/// evenly spaced ones. The two sides differ, so that a negative scale offers a second set.
pub const LEVELS: [i32; 16] = [-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 29];
const CANDIDATES: usize = 32;

/// For each candidate scale, what becomes of a weight that is given as a byte, with its group's largest at 127.
struct Search {
    errors: [[u16; CANDIDATES]; 256],
    /// The level in the high byte, and its code in the low one.
    nearest: [[i16; 256]; CANDIDATES],
}

static SEARCH: LazyLock<Search> = LazyLock::new(|| {
    let round = |byte: usize, candidate: usize| {
        // Where the largest weight lands among the levels. Past their ends it is clipped.
        let reach = (26 + candidate as i32 / 2) * if candidate.is_multiple_of(2) { 1 } else { -1 };
        let distance = |code: usize| (i32::from(byte as i8) * reach - 127 * LEVELS[code]).abs();
        let code = (0..LEVELS.len()).min_by_key(|&code| distance(code)).expect("there are levels");
        ((4 * distance(code).pow(2) / reach.pow(2)) as u16, (LEVELS[code] << 8 | code as i32) as i16)
    };
    Search {
        errors: from_fn(|byte| from_fn(|candidate| round(byte, candidate).0)),
        nearest: from_fn(|candidate| from_fn(|byte| round(byte, candidate).1)),
    }
});

/// The scale, and the codes of `Coding::rounded`.
#[inline(always)]
pub fn round_group<const GROUP: usize>(weights: &[f32; GROUP], bits: Bits) -> (bf16, [u8; GROUP]) {
    let step = largest_magnitude(weights) / 127.0;
    let inverse = 1.0 / if bits == Bits::Four { step } else { bf16::from_f32(step).to_f32() };
    let mut bytes = [0; GROUP];
    for (byte, weight) in bytes.iter_mut().zip(weights) {
        *byte = ((weight * inverse).clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8;
    }
    let factor = match bits {
        Bits::Four => search(&mut bytes),
        Bits::Eight => {
            bytes.iter_mut().for_each(|byte| *byte ^= 128);
            1.0
        }
    };
    (bf16::from_f32(step * factor), bytes)
}

/// Replaces signed bytes by the codes that leave the least error, and returns the scale of their levels.
#[inline(always)]
fn search<const GROUP: usize>(bytes: &mut [u8; GROUP]) -> f32 {
    let (search, mut errors) = (&*SEARCH, [0u16; CANDIDATES]);
    for &byte in &*bytes {
        for (sum, &error) in errors.iter_mut().zip(&search.errors[usize::from(byte)]) {
            *sum = sum.saturating_add(error);
        }
    }
    let ranks = errors.iter().zip(0..).map(|(&error, candidate)| u32::from(error) << 8 | candidate);
    let nearest = &search.nearest[ranks.fold(u32::MAX, u32::min) as usize % CANDIDATES];
    let mut found = [0; GROUP];
    found.iter_mut().zip(&*bytes).for_each(|(found, &byte)| *found = nearest[usize::from(byte)]);
    let (mut squares, mut cross) = (0, 0);
    for (byte, found) in bytes.iter_mut().zip(found) {
        let weight = i32::from(*byte as i8);
        squares += weight * weight;
        cross += weight * i32::from(found >> 8);
        *byte = found as u8;
    }
    // This leaves an error at right angles to the weights. Least squares would shrink every layer's output by 1%.
    if cross == 0 { 0.0 } else { squares as f32 / cross as f32 }
}
