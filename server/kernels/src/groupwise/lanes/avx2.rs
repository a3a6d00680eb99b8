//! AVX2, with VNNI and without.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::{ByteDots, FloatTable, Lanes};
use crate::simd::{Avx2Integers, Integers};

impl<const VNNI: bool> Lanes for Avx2Integers<VNNI> {
    type Lanes = __m256i;
    const BYTE_DOTS: ByteDots = if VNNI { ByteDots::Unsigned } else { ByteDots::InPairs };

    #[inline(always)]
    fn load_lanes(self, from: &[u8]) -> __m256i {
        self.load(from)
    }

    #[inline(always)]
    fn load_signed(self, from: &[u8]) -> __m256i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(from[..8].as_ptr().cast())) }
    }

    #[inline(always)]
    fn splat_lanes(self, value: i32) -> __m256i {
        self.splat(value)
    }

    #[inline(always)]
    fn shift(self, lanes: __m256i, bits: i32) -> __m256i {
        let count = self.splat(bits.abs());
        // SAFETY: `self` proves the features.
        unsafe { if bits < 0 { _mm256_srav_epi32(lanes, count) } else { _mm256_sllv_epi32(lanes, count) } }
    }

    #[inline(always)]
    fn and(self, lanes: __m256i, mask: u32) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_and_si256(lanes, self.splat(mask as i32)) }
    }

    #[inline(always)]
    fn xor(self, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_xor_si256(a, b) }
    }

    #[inline(always)]
    fn add(self, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_add_epi32(a, b) }
    }

    #[inline(always)]
    fn to_floats(self, lanes: __m256i) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cvtepi32_ps(lanes) }
    }

    #[inline(always)]
    fn as_floats(self, lanes: __m256i) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_castsi256_ps(lanes) }
    }

    #[inline(always)]
    fn look_up_bytes(self, table: &[u8; 16], codes: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_shuffle_epi8(self.table(*table), codes) }
    }

    /// A byte of the entries at a time, since AVX2's permutations of floats are slow and take only 8 entries.
    #[inline(always)]
    fn look_up_floats(self, table: &FloatTable, codes: __m256i) -> [__m256; 4] {
        let by_input = self.table([0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]);
        // SAFETY: `self` proves the features.
        unsafe {
            let codes = _mm256_shuffle_epi8(codes, by_input);
            let (a, b) = (self.look_up_bytes(&table.bytes[0], codes), self.look_up_bytes(&table.bytes[1], codes));
            let (c, d) = (self.look_up_bytes(&table.bytes[2], codes), self.look_up_bytes(&table.bytes[3], codes));
            let low = [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)];
            let high = [_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d)];
            cast([
                _mm256_unpacklo_epi16(low[0], high[0]),
                _mm256_unpackhi_epi16(low[0], high[0]),
                _mm256_unpacklo_epi16(low[1], high[1]),
                _mm256_unpackhi_epi16(low[1], high[1]),
            ])
        }
    }

    #[inline(always)]
    fn dots<const WORDS: bool>(self, sums: Option<__m256i>, weights: __m256i, x: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe {
            if VNNI {
                let sums = sums.unwrap_or(self.splat(0));
                return if WORDS {
                    _mm256_dpwssd_avx_epi32(sums, weights, x)
                } else {
                    _mm256_dpbusd_avx_epi32(sums, weights, x)
                };
            }
            let dots = if WORDS { _mm256_madd_epi16(weights, x) } else { _mm256_maddubs_epi16(weights, x) };
            match sums {
                Some(sums) => add_in_turn::<WORDS>(sums, dots),
                None => dots,
            }
        }
    }

    /// A Zen 3 broadcasts floats as it loads them, but takes a vector unit for integers. So the compiler must not see
    /// that they are integers.
    #[inline(always)]
    fn splat_bits(self, value: f32) -> __m256i {
        #[target_feature(enable = "avx2")]
        #[inline]
        fn enabled(value: f32) -> __m256i {
            let mut lanes = _mm256_set1_ps(value);
            // SAFETY: it has no instruction.
            unsafe { asm!("/* {0} */", inout(ymm_reg) lanes, options(pure, nomem, nostack, preserves_flags)) };
            _mm256_castps_si256(lanes)
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(value) }
    }

    #[inline(always)]
    fn odd_bytes(self, bytes: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_srli_epi16::<8>(bytes) }
    }

    #[inline(always)]
    fn widen(self, sums: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        if VNNI { sums } else { unsafe { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) } }
    }
}

/// In assembly that is not marked pure. Else the compiler reorders the exact sums, and runs out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn add_in_turn<const WORDS: bool>(mut sums: __m256i, dots: __m256i) -> __m256i {
    // SAFETY: the instructions are enabled, and touch only the registers named.
    unsafe {
        if WORDS {
            asm!("vpaddd {0}, {0}, {1}", inout(ymm_reg) sums, in(ymm_reg) dots, options(nomem, nostack, preserves_flags));
        } else {
            asm!("vpaddw {0}, {0}, {1}", inout(ymm_reg) sums, in(ymm_reg) dots, options(nomem, nostack, preserves_flags));
        }
    }
    sums
}
