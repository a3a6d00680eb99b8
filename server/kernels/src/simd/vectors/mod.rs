//! The vector operations that attention and products of 16-bit integers need beyond `Simd`'s.
//!
//! A lane is a *word*: a float32, or the same 32 bits holding a pair of 16-bit integers or their 32-bit sum.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::{cast, cast_slice, cast_slice_mut};
#[cfg(target_arch = "x86_64")]
pub use x86::Vnni;

use crate::{
    memory::LINE,
    simd::{Portable, Simd, larger},
};

/// `2^x` for x in `0..1`, with the highest power first, within 3e-7 of its value.
pub const EXACT: [f32; 6] = [1.877_576_7e-3, 8.989_34e-3, 5.582_631_8e-2, 0.240_153_61, 0.693_153_1, 0.999_999_94];
/// Likewise within 8e-5, for a result that is then rounded to 16 bits.
pub const ROUGH: [f32; 4] = [7.802_452e-2, 0.226_067_16, 0.695_833_56, 0.999_925_2];
/// Adding this rounds to a whole number, and leaves that number in the low bits.
pub const ROUND: f32 = 1.5 * (1 << 23) as f32;

/// One step of a product.
pub trait Dot<S: Simd>: Copy {
    /// Whether its words are pairs of integers, and its sums integers.
    const PAIRS: bool;
    /// How many lanes one word of the cache fills.
    const LANES_PER_WORD: usize = 1;

    /// Reads the cache.
    #[inline(always)]
    fn load(self, simd: S, words: &[f32]) -> S::Vector {
        simd.load(words)
    }

    /// Adds `word * words` to `sums`. The first has the same word in every lane.
    fn add(self, simd: S, word: S::Vector, words: S::Vector, sums: S::Vector) -> S::Vector;
}

#[derive(Clone, Copy)]
pub struct Floats;

impl<S: Simd> Dot<S> for Floats {
    const PAIRS: bool = false;

    #[inline(always)]
    fn add(self, simd: S, word: S::Vector, words: S::Vector, sums: S::Vector) -> S::Vector {
        simd.mul_add(word, words, sums)
    }
}

#[derive(Clone, Copy)]
pub struct Pairs;

impl<S: Vectors> Dot<S> for Pairs {
    const PAIRS: bool = true;

    #[inline(always)]
    fn add(self, simd: S, word: S::Vector, words: S::Vector, sums: S::Vector) -> S::Vector {
        simd.add_pairs(word, words, sums)
    }
}

/// A product of pairs, for a cache that holds them in 8 bits.
#[derive(Clone, Copy)]
pub struct Bytes<D>(pub D);

impl<S: Vectors, D: Dot<S>> Dot<S> for Bytes<D> {
    const PAIRS: bool = true;
    const LANES_PER_WORD: usize = 2;

    #[inline(always)]
    fn load(self, simd: S, words: &[f32]) -> S::Vector {
        simd.load_bytes(words)
    }

    #[inline(always)]
    fn add(self, simd: S, word: S::Vector, words: S::Vector, sums: S::Vector) -> S::Vector {
        self.0.add(simd, word, words, sums)
    }
}

/// The provided methods go lane by lane, for the compiler to vectorize.
pub trait Vectors: Simd {
    type Fused: Dot<Self>;

    /// `Pairs` in one instruction, if this processor has it.
    #[inline(always)]
    fn fused(self) -> Option<Self::Fused> {
        None
    }

    /// As `Dot::add`. Sums wrap around, since a stale part of a block may hold anything.
    #[inline(always)]
    fn add_pairs(self, word: Self::Vector, words: Self::Vector, sums: Self::Vector) -> Self::Vector {
        let word: [i16; 2] = cast(self.first(word));
        zip(self, words, sums, |pair, sum| {
            let product = |half: usize| i32::from(word[half]) * i32::from(cast::<_, [i16; 2]>(pair)[half]);
            cast(cast::<_, i32>(sum).wrapping_add(product(0)).wrapping_add(product(1)))
        })
    }

    /// Widens the signed bytes of the first `LANES / 2` words to 16 bits.
    #[inline(always)]
    fn load_bytes(self, words: &[f32]) -> Self::Vector {
        let (bytes, mut pairs) = (cast_slice::<_, i8>(&words[..Self::LANES / 2]), [0.0; LINE]);
        for (wide, &byte) in cast_slice_mut::<f32, i16>(&mut pairs).iter_mut().zip(bytes) {
            *wide = byte.into();
        }
        self.load(&pairs)
    }

    /// Pairs of the low 16 bits of each.
    #[inline(always)]
    fn pair_up(self, low: Self::Vector, high: Self::Vector) -> Self::Vector {
        zip(self, low, high, |low, high| f32::from_bits(low.to_bits() & 0xffff | high.to_bits() << 16))
    }

    #[inline(always)]
    fn sums_to_floats(self, sums: Self::Vector) -> Self::Vector {
        zip(self, sums, sums, |sum, _| cast::<_, i32>(sum) as f32)
    }

    #[inline(always)]
    fn plus(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        zip(self, a, b, |a, b| a + b)
    }

    #[inline(always)]
    fn times(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        zip(self, a, b, |a, b| a * b)
    }

    /// A NaN in `values` is passed over.
    #[inline(always)]
    fn larger(self, best: Self::Vector, values: Self::Vector) -> Self::Vector {
        zip(self, best, values, larger)
    }

    /// `2^x` for x below 127, by `EXACT` or `ROUGH`. It is exactly 0 at and below -127, and NaN for NaN.
    #[inline(always)]
    fn exp2<const N: usize>(self, x: Self::Vector, series: [f32; N]) -> Self::Vector {
        let x = zip(self, x, x, |x, _| if x < -127.0 { -127.0 } else { x });
        // Without an instruction for it, `floor` is a library call.
        let shifted = zip(self, x, x, |x, _| x + ROUND - f32::from(x + ROUND - ROUND > x));
        let fraction = zip(self, x, shifted, |x, shifted| x - (shifted - ROUND));
        let power = |shifted: f32| f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
        zip(self, polynomial(self, fraction, series), shifted, |value, shifted| value * power(shifted))
    }

    #[inline(always)]
    fn first(self, vector: Self::Vector) -> f32 {
        lanes(self, vector)[0]
    }

    #[inline(always)]
    fn sum_of_lanes(self, vector: Self::Vector) -> f32 {
        lanes(self, vector)[..Self::LANES].iter().sum()
    }

    #[inline(always)]
    fn largest_lane(self, vector: Self::Vector) -> f32 {
        lanes(self, vector)[..Self::LANES].iter().copied().fold(f32::NEG_INFINITY, larger)
    }
}

impl Vectors for Portable {
    type Fused = Pairs;
}

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}

#[inline(always)]
fn lanes<S: Simd>(simd: S, vector: S::Vector) -> [f32; LINE] {
    let mut lanes = [0.0; LINE];
    simd.store(vector, &mut lanes);
    lanes
}

#[inline(always)]
fn zip<S: Simd>(simd: S, a: S::Vector, b: S::Vector, combine: impl Fn(f32, f32) -> f32) -> S::Vector {
    let (mut a, b) = (lanes(simd, a), lanes(simd, b));
    for lane in 0..S::LANES {
        a[lane] = combine(a[lane], b[lane]);
    }
    simd.load(&a)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Isa, simd::dispatch};

    #[test]
    fn exp2_keeps_its_promises() {
        for isa in Isa::available() {
            let exact = |x| dispatch!(isa, |simd| simd.first(simd.exp2(simd.splat(x), EXACT)));
            let rough = |x| dispatch!(isa, |simd| simd.first(simd.exp2(simd.splat(x), ROUGH)));
            for step in -99_000..1000 {
                let x = step as f32 / 1000.0;
                let error = |value: f32| (f64::from(value) / f64::from(x).exp2() - 1.0).abs();
                assert!(error(exact(x)) < 3e-7 && error(rough(x)) < 8e-5, "{isa:?} at {x}");
            }
            assert_eq!([exact(-127.0), exact(f32::MIN), exact(f32::NEG_INFINITY)], [0.0; 3]);
            assert!(exact(f32::NAN).is_nan());
        }
    }
}
