//! 16-bit words in AVX2 and AVX-512.

use std::arch::{asm, x86_64::*};

use half::bf16;

use super::{Avx2, Avx512, SHUFFLE_BYTES, Words};

impl Words for Avx2 {
    type Words = __m256i;
    const DECODES: bool = true;

    #[inline(always)]
    fn load_words(self, from: &[bf16]) -> __m256i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm256_loadu_si256(from[..16].as_ptr().cast()) }
    }

    #[inline(always)]
    fn store_words(self, words: __m256i, to: &mut [bf16]) {
        // SAFETY: `self` proves the features, and the slice is as long as the write.
        unsafe { _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), words) }
    }

    #[inline(always)]
    fn widen(self, words: __m256i) -> [__m256; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            let odd = _mm256_and_si256(words, _mm256_set1_epi32(-1 << 16));
            [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)), _mm256_castsi256_ps(odd)]
        }
    }

    #[inline(always)]
    fn pin(self, sum: __m256) -> __m256 {
        #[target_feature(enable = "avx")]
        #[inline]
        fn enabled(mut sum: __m256) -> __m256 {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
        // SAFETY: `self` proves the feature.
        unsafe { enabled(sum) }
    }

    #[inline(always)]
    fn decode(self, table: &[u8; SHUFFLE_BYTES], low: &[u8], codes: &[u8], is_upper: bool) -> [__m256i; 2] {
        // SAFETY: `self` proves the features, and each slice is as long as its read.
        unsafe {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            let codes = _mm256_loadu_si256(codes[..32].as_ptr().cast());
            let codes = if is_upper { _mm256_srli_epi16::<4>(codes) } else { codes };
            let high = _mm256_shuffle_epi8(table, _mm256_and_si256(codes, _mm256_set1_epi8(15)));
            let low = _mm256_loadu_si256(low[..32].as_ptr().cast());
            [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
        }
    }
}

impl Words for Avx512 {
    type Words = __m512i;
    const DECODES: bool = true;

    #[inline(always)]
    fn load_words(self, from: &[bf16]) -> __m512i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm512_loadu_si512(from[..32].as_ptr().cast()) }
    }

    #[inline(always)]
    fn store_words(self, words: __m512i, to: &mut [bf16]) {
        // SAFETY: `self` proves the features, and the slice is as long as the write.
        unsafe { _mm512_storeu_si512(to[..32].as_mut_ptr().cast(), words) }
    }

    #[inline(always)]
    fn widen(self, words: __m512i) -> [__m512; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            let odd = _mm512_and_si512(words, _mm512_set1_epi32(-1 << 16));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)), _mm512_castsi512_ps(odd)]
        }
    }

    #[inline(always)]
    fn pin(self, sum: __m512) -> __m512 {
        #[target_feature(enable = "avx512f")]
        #[inline]
        fn enabled(mut sum: __m512) -> __m512 {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
        // SAFETY: `self` proves the feature.
        unsafe { enabled(sum) }
    }

    #[inline(always)]
    fn decode(self, table: &[u8; SHUFFLE_BYTES], low: &[u8], codes: &[u8], is_upper: bool) -> [__m512i; 2] {
        // SAFETY: `self` proves the features, and each slice is as long as its read.
        unsafe {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            let codes = _mm512_loadu_si512(codes[..64].as_ptr().cast());
            let codes = if is_upper { _mm512_srli_epi16::<4>(codes) } else { codes };
            let high = _mm512_shuffle_epi8(table, _mm512_and_si512(codes, _mm512_set1_epi8(15)));
            let low = _mm512_loadu_si512(low[..64].as_ptr().cast());
            [_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]
        }
    }
}
