//! Integer dot products in AVX2 and AVX-512.
//!
//! The multiply-adds are assembly that is not marked pure. Else the compiler reorders them, as they are exact, and
//! keeps more values alive than there are registers.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::{Avx2, Avx512, Integers};

impl Integers for Avx2 {
    type Simd = Self;
    type Pairs = __m256i;
    type Sums = __m256i;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn load_pairs(self, from: &[i16]) -> __m256i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm256_loadu_si256(from[..16].as_ptr().cast()) }
    }

    #[inline(always)]
    fn splat_pair(self, pair: [i16; 2]) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_set1_epi32(cast(pair)) }
    }

    #[inline(always)]
    fn shift(self, pairs: __m256i, left: i32, right: i32) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_sra_epi16(_mm256_sll_epi16(pairs, _mm_cvtsi32_si128(left)), _mm_cvtsi32_si128(right)) }
    }

    #[inline(always)]
    fn zero(self) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_setzero_si256() }
    }

    #[inline(always)]
    fn add_dots(self, sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        #[target_feature(enable = "avx2")]
        #[inline]
        fn enabled(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
            let _dots: __m256i;
            // SAFETY: both instructions are AVX2's, and touch only the registers named.
            unsafe {
                asm!(
                    "vpmaddwd {dots}, {a}, {b}",
                    "vpaddd {sums}, {sums}, {dots}",
                    sums = inout(ymm_reg) sums, a = in(ymm_reg) a, b = in(ymm_reg) b, dots = out(ymm_reg) _dots,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(sums, a, b) }
    }

    #[inline(always)]
    fn to_floats(self, sums: __m256i) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cvtepi32_ps(sums) }
    }
}

/// With `VNNI`, holding one proves that the processor has that too.
#[derive(Clone, Copy)]
pub struct Avx512Integers<const VNNI: bool>(Avx512);

impl Avx512 {
    pub(crate) fn vnni(self) -> Option<Avx512Integers<true>> {
        is_x86_feature_detected!("avx512vnni").then_some(Avx512Integers(self))
    }

    pub(crate) fn without_vnni(self) -> Avx512Integers<false> {
        Avx512Integers(self)
    }
}

impl<const VNNI: bool> Integers for Avx512Integers<VNNI> {
    type Simd = Avx512;
    type Pairs = __m512i;
    type Sums = __m512i;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn load_pairs(self, from: &[i16]) -> __m512i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm512_loadu_si512(from[..32].as_ptr().cast()) }
    }

    #[inline(always)]
    fn splat_pair(self, pair: [i16; 2]) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_epi32(cast(pair)) }
    }

    #[inline(always)]
    fn shift(self, pairs: __m512i, left: i32, right: i32) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_sra_epi16(_mm512_sll_epi16(pairs, _mm_cvtsi32_si128(left)), _mm_cvtsi32_si128(right)) }
    }

    #[inline(always)]
    fn zero(self) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_setzero_si512() }
    }

    #[inline(always)]
    fn add_dots(self, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        #[target_feature(enable = "avx512f,avx512bw")]
        #[inline]
        unsafe fn enabled<const VNNI: bool>(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
            // SAFETY: the caller vouches for `VNNI`, and the instructions touch only the registers named.
            unsafe {
                if VNNI {
                    asm!(
                        "vpdpwssd {sums}, {a}, {b}",
                        sums = inout(zmm_reg) sums, a = in(zmm_reg) a, b = in(zmm_reg) b,
                        options(nomem, nostack, preserves_flags),
                    );
                } else {
                    let _dots: __m512i;
                    asm!(
                        "vpmaddwd {dots}, {a}, {b}",
                        "vpaddd {sums}, {sums}, {dots}",
                        sums = inout(zmm_reg) sums, a = in(zmm_reg) a, b = in(zmm_reg) b, dots = out(zmm_reg) _dots,
                        options(nomem, nostack, preserves_flags),
                    );
                }
            }
            sums
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled::<VNNI>(sums, a, b) }
    }

    #[inline(always)]
    fn to_floats(self, sums: __m512i) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(sums) }
    }
}
