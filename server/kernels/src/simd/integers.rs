//! The integer vector operations that quantized products are written in.

use super::Simd;

/// Integer dot products. Each float32 lane of `Self::Simd` has a pair of 16-bit words, and one 32-bit sum.
pub trait Integers: Copy {
    type Simd: Simd;
    type Pairs: Copy;
    type Sums: Copy;

    fn simd(self) -> Self::Simd;
    /// Reads a pair for each lane.
    fn load_pairs(self, from: &[i16]) -> Self::Pairs;
    fn splat_pair(self, pair: [i16; 2]) -> Self::Pairs;
    /// Shifts each word left and then, keeping its sign, right. The counts are constants once this is inlined.
    fn shift(self, pairs: Self::Pairs, left: i32, right: i32) -> Self::Pairs;
    fn zero(self) -> Self::Sums;
    /// Adds `a[0] * b[0] + a[1] * b[1]` in each lane.
    fn add_dots(self, sums: Self::Sums, a: Self::Pairs, b: Self::Pairs) -> Self::Sums;
    fn to_floats(self, sums: Self::Sums) -> <Self::Simd as Simd>::Vector;
}

/// As `dispatch`, with a value that implements [`Integers`].
macro_rules! dispatch_integers {
    ($isa:expr, |$integers:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512(simd) => match simd.vnni() {
                Some($integers) => $crate::simd::enter!(simd, $body),
                None => {
                    let $integers = simd.without_vnni();
                    $crate::simd::enter!(simd, $body)
                }
            },
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2($integers) => $crate::simd::enter!($integers, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon($integers) => $crate::simd::enter!($integers, $body),
            $crate::Isa::Portable($integers) => $crate::simd::enter!($integers, $body),
        }
    };
}
pub(crate) use dispatch_integers;
