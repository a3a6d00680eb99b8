//! AVX-512, with VNNI and without.

use std::arch::{asm, x86_64::*};

use super::{ByteDots, FloatTable, Lanes};
use crate::simd::{Avx512Integers, Integers, Simd};

impl<const VNNI: bool> Lanes for Avx512Integers<VNNI> {
    type Lanes = __m512i;
    const BYTE_DOTS: ByteDots = if VNNI { ByteDots::Unsigned } else { ByteDots::InPairs };

    #[inline(always)]
    fn load_lanes(self, from: &[u8]) -> __m512i {
        self.load(from)
    }

    #[inline(always)]
    fn load_signed(self, from: &[u8]) -> __m512i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast())) }
    }

    #[inline(always)]
    fn splat_lanes(self, value: i32) -> __m512i {
        self.splat(value)
    }

    #[inline(always)]
    fn shift(self, lanes: __m512i, bits: i32) -> __m512i {
        let count = self.splat(bits.abs());
        // SAFETY: `self` proves the features.
        unsafe { if bits < 0 { _mm512_srav_epi32(lanes, count) } else { _mm512_sllv_epi32(lanes, count) } }
    }

    #[inline(always)]
    fn and(self, lanes: __m512i, mask: u32) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_and_si512(lanes, self.splat(mask as i32)) }
    }

    #[inline(always)]
    fn xor(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_xor_si512(a, b) }
    }

    #[inline(always)]
    fn add(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_add_epi32(a, b) }
    }

    #[inline(always)]
    fn to_floats(self, lanes: __m512i) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(lanes) }
    }

    #[inline(always)]
    fn as_floats(self, lanes: __m512i) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_castsi512_ps(lanes) }
    }

    #[inline(always)]
    fn look_up_bytes(self, table: &[u8; 16], codes: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_shuffle_epi8(self.table(*table), codes) }
    }

    #[inline(always)]
    fn look_up_floats(self, table: &FloatTable, codes: __m512i) -> [__m512; 4] {
        let values = self.simd().load(&table.values);
        let mut entries = [values; 4];
        for (index, entry) in (0..).zip(&mut entries) {
            // SAFETY: `self` proves the features.
            *entry = unsafe { _mm512_permutexvar_ps(self.shift(codes, -8 * index), values) };
        }
        entries
    }

    #[inline(always)]
    fn dots<const WORDS: bool>(self, sums: Option<__m512i>, weights: __m512i, x: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe {
            if VNNI {
                let sums = sums.unwrap_or(self.splat(0));
                return if WORDS {
                    _mm512_dpwssd_epi32(sums, weights, x)
                } else {
                    _mm512_dpbusd_epi32(sums, weights, x)
                };
            }
            let dots = if WORDS { _mm512_madd_epi16(weights, x) } else { _mm512_maddubs_epi16(weights, x) };
            match sums {
                Some(sums) => add_in_turn::<WORDS>(sums, dots),
                None => dots,
            }
        }
    }

    #[inline(always)]
    fn odd_bytes(self, bytes: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_srli_epi16::<8>(bytes) }
    }

    #[inline(always)]
    fn widen(self, sums: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        if VNNI { sums } else { unsafe { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) } }
    }
}

/// In assembly that is not marked pure. Else the compiler reorders the exact sums, and runs out of registers.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn add_in_turn<const WORDS: bool>(mut sums: __m512i, dots: __m512i) -> __m512i {
    // SAFETY: the instructions are enabled, and touch only the registers named.
    unsafe {
        if WORDS {
            asm!("vpaddd {0}, {0}, {1}", inout(zmm_reg) sums, in(zmm_reg) dots, options(nomem, nostack, preserves_flags));
        } else {
            asm!("vpaddw {0}, {0}, {1}", inout(zmm_reg) sums, in(zmm_reg) dots, options(nomem, nostack, preserves_flags));
        }
    }
    sums
}
