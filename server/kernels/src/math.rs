//! Elementwise functions and reductions, written without branches or library calls so that loops over them vectorize.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use crate::{
    memory::LINE,
    simd::{Simd, larger},
};

/// `e^x` within 3e-7 of its value. Exactly 0 below -87, capped at `e^88`, and NaN for NaN.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUND: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, the first so short that its product with a whole number is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = if x > 88.0 { 88.0 } else { x };
    let shifted = simd.fma(x, LOG2_E, ROUND);
    let whole = shifted - ROUND;
    let rest = simd.fma(whole, -LN_2_LOW, simd.fma(whole, -LN_2_HIGH, x));
    let series = polynomial(simd, rest, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power_of_two }
}

/// The highest power's coefficient comes first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = simd.fma(sum, x, coefficient);
    }
    sum
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub fn softcap<S: Simd>(simd: S, x: f32, cap: f32) -> f32 {
    let grown = exp(simd, x * (2.0 / cap));
    cap * ((grown - 1.0) / (grown + 1.0))
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: f32) -> f32 {
    1.0 / (1.0 + exp(simd, -x))
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Identity,
    Silu,
    Gelu,
    GeluTanh,
    Relu,
    ReluSquared,
    Sigmoid,
    Softcap(f32),
    /// gpt-oss's, which also changes the values that the gates multiply.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

impl Activation {
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, simd: S, values: &mut [f32]) {
        macro_rules! each {
            (|$x:ident| $body:expr) => {
                for value in values {
                    let $x = *value;
                    *value = $body;
                }
            };
        }
        match self {
            Self::Identity => {}
            Self::Silu => each!(|x| x / (1.0 + exp(simd, -x))),
            Self::Gelu => each!(|x| x * normal_cdf(simd, x)),
            // (1 + tanh u) / 2 is the logistic function of 2u, and 1.595769 is 2 sqrt(2 / pi).
            Self::GeluTanh => each!(|x| x / (1.0 + exp(simd, -1.595_769 * (x + 0.044_715 * x * x * x)))),
            Self::Relu => each!(|x| if x < 0.0 { 0.0 } else { x }),
            Self::ReluSquared => each!(|x| if x < 0.0 { 0.0 } else { x * x }),
            Self::Sigmoid => each!(|x| sigmoid(simd, x)),
            Self::Softcap(cap) => each!(|x| softcap(simd, x, cap)),
            Self::ClampedSwiglu { alpha, limit } => each!(|x| {
                // `f32::min` would hide a NaN.
                let x = if x > limit { limit } else { x };
                x / (1.0 + exp(simd, -alpha * x))
            }),
        }
    }

    /// Activates `gates`, and multiplies them by `values`. Without a gate, `values` is empty.
    #[inline(always)]
    pub(crate) fn apply_gated<S: Simd>(self, simd: S, gates: &mut [f32], values: &[f32]) {
        self.apply(simd, gates);
        let pairs = gates.iter_mut().zip(values);
        match self {
            Self::ClampedSwiglu { limit, .. } => {
                pairs.for_each(|(gate, value)| *gate *= value.clamp(-limit, limit) + 1.0)
            }
            _ => pairs.for_each(|(gate, value)| *gate *= value),
        }
    }
}

/// By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of the error function.
#[inline(always)]
fn normal_cdf<S: Simd>(simd: S, x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / simd.fma(0.327_591_1, z, 1.0);
    let series = polynomial(simd, t, [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
    let tail = 0.5 * series * exp(simd, -z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Combines the lanes of a vector pairwise.
#[inline(always)]
pub fn across_lanes(mut lanes: [f32; LINE], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// Folds `term(a[i], b[i])` in an order that depends only on the length.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a_lines, a_rest), (b_lines, b_rest)) = (a.as_chunks::<LINE>(), b.as_chunks::<LINE>());
    let mut lanes = [start; LINE];
    for (a, b) in a_lines.iter().zip(b_lines) {
        for lane in 0..LINE {
            lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
        }
    }
    let mut total = across_lanes(std::hint::black_box(lanes), &combine);
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total = combine(total, term(a, b));
    }
    total
}

#[inline(always)]
pub fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    reduce(a, b, 0.0, term, |sum, term| sum + term)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    sum_pairs(values, values, |value, _| value)
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |value, _| value, larger)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Isa, simd::dispatch};

    #[test]
    fn exp_keeps_its_promises() {
        for isa in Isa::available() {
            let exp = |x| dispatch!(isa, |simd| exp(simd, x));
            for step in -87_000..88_000 {
                let x = step as f32 / 1000.0;
                assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{isa:?} at {x}");
            }
            assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::INFINITY).is_finite() && exp(f32::NAN).is_nan());
        }
    }
}
