//! Gumbel-max sampling. Its noise is a function of seed, position and token id, so there is no generator state to lose
//! in a preemption or a crash, and another device samples the same. torch's sampler has it in `noise.py`.

/// Samples an index in proportion to `odds`: the one whose odds, divided by exponential noise, are highest.
#[inline(always)]
pub(super) fn gumbel_max(odds: &[f32], seed: u64, position: usize) -> usize {
    const STRETCH: usize = 64;
    let key = mix64(mix64(seed).wrapping_add(position as u64));
    let ratio = |id: usize| odds[id] / -(-uniform(key, id as u32)).ln_1p();
    let (mut winner, mut best) = (0, -1.0);
    let mut bounds = [0.0; STRETCH];
    for (first, stretch) in (0..).step_by(STRETCH).zip(odds.chunks(STRETCH)) {
        if !exceeds(stretch, 0.0) {
            continue;
        }
        // The noise is at least the uniform number, which bounds a token's ratio with no logarithm.
        let bounds = &mut bounds[..stretch.len()];
        for (offset, (bound, odds)) in bounds.iter_mut().zip(stretch).enumerate() {
            *bound = odds / uniform(key, (first + offset) as u32);
        }
        if !exceeds(bounds, best) {
            continue;
        }
        for (id, &bound) in (first..).zip(&*bounds) {
            if bound > best && ratio(id) > best {
                (winner, best) = (id, ratio(id));
            }
        }
    }
    winner
}

/// Unlike `any`, this vectorizes.
#[inline(always)]
fn exceeds(values: &[f32], limit: f32) -> bool {
    values.iter().fold(false, |found, &value| found | (value > limit))
}

/// In (0, 1), and finest near 0, where it decides whether an unlikely token wins.
#[inline(always)]
fn uniform(key: u64, id: u32) -> f32 {
    let bits = mix32(mix32(id ^ key as u32).wrapping_add((key >> 32) as u32));
    let uniform = ((bits >> 1) as i32 as f32 + 0.5) / (1u32 << 31) as f32;
    if uniform < 1.0 { uniform } else { 1.0 - f32::EPSILON / 2.0 }
}

/// SplitMix64's step.
#[inline(always)]
fn mix64(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// MurmurHash3's finalizer.
#[inline(always)]
fn mix32(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}
