//! AVX2 and AVX-512.
//!
//! The integer products are assembly that is not marked pure. Else the compiler reorders them, as they are exact, and
//! keeps more values alive than there are registers.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::{Dot, Pairs, Vectors, polynomial};
use crate::simd::{Avx2, Avx512};

/// Methods whose bodies call only intrinsics of the instruction set that `self` stands for.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::Vector),*) -> $result {
            // SAFETY: `self` proves the features.
            unsafe { $body }
        }
    )*};
}

/// Defines a function that adds the products of pairs in two instructions.
macro_rules! add_pairs {
    ($name:ident, $features:literal, $vector:ty, $register:ident) => {
        #[target_feature(enable = $features)]
        #[inline]
        fn $name(a: $vector, b: $vector, mut sums: $vector) -> $vector {
            let _products: $vector;
            // SAFETY: the function has the features for both instructions, which touch only the registers named.
            unsafe {
                asm!(
                    "vpmaddwd {products}, {a}, {b}",
                    "vpaddd {sums}, {sums}, {products}",
                    sums = inout($register) sums, a = in($register) a, b = in($register) b,
                    products = out($register) _products,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}

add_pairs!(add_8_pairs, "avx2", __m256, ymm_reg);
add_pairs!(add_16_pairs, "avx512f,avx512bw", __m512, zmm_reg);

impl Vectors for Avx2 {
    type Fused = Pairs;

    #[inline(always)]
    fn load_bytes(self, words: &[f32]) -> __m256 {
        let bytes = cast(*words.first_chunk::<4>().expect("a panel has whole vectors"));
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm256_cvtepi8_epi16(bytes) })
    }

    intrinsics! {
        fn add_pairs(word, words, sums) -> __m256 { add_8_pairs(word, words, sums) }
        fn pair_up(low, high) -> __m256 {
            cast(_mm256_blend_epi16::<0xaa>(cast(low), _mm256_slli_epi32::<16>(cast(high))))
        }
        fn sums_to_floats(sums) -> __m256 { _mm256_cvtepi32_ps(cast(sums)) }
        fn plus(a, b) -> __m256 { _mm256_add_ps(a, b) }
        fn times(a, b) -> __m256 { _mm256_mul_ps(a, b) }
        fn larger(best, values) -> __m256 { _mm256_max_ps(values, best) }
        fn sum_of_lanes(vector) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest_lane(vector) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn exp2<const N: usize>(self, x: __m256, series: [f32; N]) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe {
            // Of two operands, this takes the second if it is NaN.
            let x = _mm256_max_ps(_mm256_set1_ps(-127.0), x);
            let whole = _mm256_floor_ps(x);
            let power = _mm256_slli_epi32::<23>(_mm256_add_epi32(_mm256_cvtps_epi32(whole), _mm256_set1_epi32(127)));
            _mm256_mul_ps(polynomial(self, _mm256_sub_ps(x, whole), series), cast(power))
        }
    }
}

impl Vectors for Avx512 {
    type Fused = Vnni;

    #[inline(always)]
    fn fused(self) -> Option<Vnni> {
        is_x86_feature_detected!("avx512vnni").then_some(Vnni(()))
    }

    #[inline(always)]
    fn load_bytes(self, words: &[f32]) -> __m512 {
        let bytes = cast(*words.first_chunk::<8>().expect("a panel has whole vectors"));
        // SAFETY: `self` proves the features.
        unsafe { _mm512_castsi512_ps(_mm512_cvtepi8_epi16(bytes)) }
    }

    intrinsics! {
        fn add_pairs(word, words, sums) -> __m512 { add_16_pairs(word, words, sums) }
        fn pair_up(low, high) -> __m512 {
            let high = _mm512_slli_epi32::<16>(_mm512_castps_si512(high));
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_castps_si512(low), high))
        }
        fn sums_to_floats(sums) -> __m512 { _mm512_cvtepi32_ps(_mm512_castps_si512(sums)) }
        fn plus(a, b) -> __m512 { _mm512_add_ps(a, b) }
        fn times(a, b) -> __m512 { _mm512_mul_ps(a, b) }
        fn larger(best, values) -> __m512 { _mm512_max_ps(values, best) }
        fn sum_of_lanes(vector) -> f32 { _mm512_reduce_add_ps(vector) }
        fn largest_lane(vector) -> f32 { _mm512_reduce_max_ps(vector) }
    }

    #[inline(always)]
    fn exp2<const N: usize>(self, x: __m512, series: [f32; N]) -> __m512 {
        const TO_FLOOR: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
        // SAFETY: `self` proves the features.
        unsafe {
            // Subnormal numbers are very slow on Intel's processors.
            let matters = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, _mm512_set1_ps(-100.0));
            _mm512_maskz_scalef_ps(matters, polynomial(self, _mm512_reduce_ps::<TO_FLOOR>(x), series), x)
        }
    }
}

/// Holding one proves that the processor has AVX-512 VNNI.
#[derive(Debug, Clone, Copy)]
pub struct Vnni(());

impl Dot<Avx512> for Vnni {
    const PAIRS: bool = true;

    #[inline(always)]
    fn add(self, _: Avx512, word: __m512, words: __m512, sums: __m512) -> __m512 {
        #[target_feature(enable = "avx512f")]
        #[inline]
        unsafe fn enabled(a: __m512, b: __m512, mut sums: __m512) -> __m512 {
            // SAFETY: the caller vouches for VNNI, and the instruction touches only the registers named.
            unsafe {
                asm!(
                    "vpdpwssd {sums}, {a}, {b}",
                    sums = inout(zmm_reg) sums, a = in(zmm_reg) a, b = in(zmm_reg) b,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` and the instruction set prove the features.
        unsafe { enabled(word, words, sums) }
    }
}
