//! Dot products of bytes in AVX2 and AVX-512, with VNNI and without.
//!
//! Without it, `maddubs` adds two products in 16 bits and saturates. Weights below 64 leave room to add two such sums.
//! Wider ones are made signed and give their sign to the activation, which leaves room for one.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::{Avx2, Avx512, Integers, STEP, Simd};

/// -1 in the lanes whose number has this bit, and 1 in the others.
const fn signs<const LANES: usize>(bit: usize) -> [f32; LANES] {
    let (mut signs, mut lane) = ([1.0; LANES], bit);
    while lane < LANES {
        signs[lane] = -1.0;
        lane = (lane + 1) | bit;
    }
    signs
}

#[derive(Debug, Clone, Copy)]
pub struct Avx2Integers<const VNNI: bool>(Avx2);

impl<const VNNI: bool> Avx2Integers<VNNI> {
    pub(crate) fn detect(simd: Avx2) -> Option<Self> {
        (!VNNI || is_x86_feature_detected!("avxvnni")).then_some(Self(simd))
    }
}

impl<const VNNI: bool> Integers for Avx2Integers<VNNI> {
    type Simd = Avx2;
    type Bytes = __m256i;
    type Sums = __m256i;
    const TILE_ROWS: usize = 4;
    const CENTERS_WIDE: bool = !VNNI;

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        if VNNI { unsafe { enabled(work) } } else { self.0.enter(work) }
    }

    #[inline(always)]
    fn load(self, from: &[u8]) -> __m256i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm256_loadu_si256(from[..32].as_ptr().cast()) }
    }

    #[inline(always)]
    fn table(self, entries: [u8; 16]) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_broadcastsi128_si256(cast(entries)) }
    }

    #[inline(always)]
    fn look_up(self, table: __m256i, codes: __m256i) -> [__m256i; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            let low = _mm256_and_si256(codes, _mm256_set1_epi8(15));
            let high = _mm256_and_si256(_mm256_srli_epi16::<4>(codes), _mm256_set1_epi8(15));
            [_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)]
        }
    }

    #[inline(always)]
    fn splat(self, sum: i32) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_set1_epi32(sum) }
    }

    #[inline(always)]
    fn add_dots<const WIDE: bool>(
        self,
        mut sums: [__m256i; 2],
        weights: &[[__m256i; 2]; 2],
        x: &[i8; STEP],
    ) -> [__m256i; 2] {
        let quads = x.as_chunks::<4>().0;
        let (a, b) = (self.splat(cast(quads[0])), self.splat(cast(quads[1])));
        for (half, sum) in sums.iter_mut().enumerate() {
            let (first, second) = (weights[0][half], weights[1][half]);
            // SAFETY: `self` proves the features.
            *sum = unsafe {
                if VNNI {
                    _mm256_dpbusd_avx_epi32(_mm256_dpbusd_avx_epi32(*sum, first, a), second, b)
                } else if WIDE {
                    self.add_pairs(self.add_pairs(*sum, self.signed_pairs(first, a)), self.signed_pairs(second, b))
                } else {
                    let pairs = _mm256_add_epi16(_mm256_maddubs_epi16(first, a), _mm256_maddubs_epi16(second, b));
                    self.add_pairs(*sum, pairs)
                }
            };
        }
        sums
    }

    #[inline(always)]
    fn add_scaled(self, sums: __m256i, scales: __m256, factor: f32, totals: &mut [f32]) {
        // SAFETY: `self` proves the features, and the slice is as long as the read and the write.
        unsafe {
            let terms = _mm256_mul_ps(_mm256_cvtepi32_ps(sums), _mm256_mul_ps(scales, _mm256_set1_ps(factor)));
            let totals = totals[..8].as_mut_ptr();
            _mm256_storeu_ps(totals, _mm256_add_ps(_mm256_loadu_ps(totals), terms));
        }
    }

    #[inline(always)]
    fn rotate_lanes(self, v: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe {
            let v = _mm256_fmadd_ps(v, self.0.load(&const { signs::<8>(1) }), _mm256_permute_ps::<0b10_11_00_01>(v));
            let v = _mm256_fmadd_ps(v, self.0.load(&const { signs::<8>(2) }), _mm256_permute_ps::<0b01_00_11_10>(v));
            _mm256_fmadd_ps(v, self.0.load(&const { signs::<8>(4) }), _mm256_permute2f128_ps::<1>(v, v))
        }
    }
}

impl<const VNNI: bool> Avx2Integers<VNNI> {
    /// The sums of pairs of products, with 128 taken from each weight.
    #[inline(always)]
    fn signed_pairs(self, weights: __m256i, x: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe {
            let weights = _mm256_xor_si256(weights, _mm256_set1_epi8(i8::MIN));
            let x = _mm256_sign_epi8(x, weights);
            _mm256_maddubs_epi16(_mm256_abs_epi8(weights), x)
        }
    }

    /// In assembly that is not marked pure. Else the compiler reorders the exact sums, and runs out of registers.
    #[inline(always)]
    fn add_pairs(self, sums: __m256i, pairs: __m256i) -> __m256i {
        #[target_feature(enable = "avx2")]
        #[inline]
        fn enabled(mut sums: __m256i, pairs: __m256i) -> __m256i {
            let dots = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            // SAFETY: the instruction is enabled, and touches only the registers named.
            unsafe {
                asm!("vpaddd {0}, {0}, {1}", inout(ymm_reg) sums, in(ymm_reg) dots, options(nomem, nostack, preserves_flags));
            }
            sums
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(sums, pairs) }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Avx512Integers<const VNNI: bool>(Avx512);

impl<const VNNI: bool> Avx512Integers<VNNI> {
    pub(crate) fn detect(simd: Avx512) -> Option<Self> {
        (!VNNI || is_x86_feature_detected!("avx512vnni")).then_some(Self(simd))
    }
}

impl<const VNNI: bool> Integers for Avx512Integers<VNNI> {
    type Simd = Avx512;
    type Bytes = __m512i;
    type Sums = __m512i;
    const TILE_ROWS: usize = 8;
    const CENTERS_WIDE: bool = !VNNI;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        if VNNI { unsafe { enabled(work) } } else { self.0.enter(work) }
    }

    #[inline(always)]
    fn load(self, from: &[u8]) -> __m512i {
        // SAFETY: `self` proves the features, and the slice is as long as the read.
        unsafe { _mm512_loadu_si512(from[..64].as_ptr().cast()) }
    }

    #[inline(always)]
    fn table(self, entries: [u8; 16]) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_broadcast_i32x4(cast(entries)) }
    }

    #[inline(always)]
    fn look_up(self, table: __m512i, codes: __m512i) -> [__m512i; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            let low = _mm512_and_si512(codes, _mm512_set1_epi8(15));
            let high = _mm512_and_si512(_mm512_srli_epi16::<4>(codes), _mm512_set1_epi8(15));
            [_mm512_shuffle_epi8(table, low), _mm512_shuffle_epi8(table, high)]
        }
    }

    #[inline(always)]
    fn splat(self, sum: i32) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_epi32(sum) }
    }

    #[inline(always)]
    fn add_dots<const WIDE: bool>(
        self,
        mut sums: [__m512i; 2],
        weights: &[[__m512i; 2]; 2],
        x: &[i8; STEP],
    ) -> [__m512i; 2] {
        let quads = x.as_chunks::<4>().0;
        let (a, b) = (self.splat(cast(quads[0])), self.splat(cast(quads[1])));
        for (half, sum) in sums.iter_mut().enumerate() {
            let (first, second) = (weights[0][half], weights[1][half]);
            // SAFETY: `self` proves the features.
            *sum = unsafe {
                if VNNI {
                    _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(*sum, first, a), second, b)
                } else if WIDE {
                    self.add_pairs(self.add_pairs(*sum, self.signed_pairs(first, a)), self.signed_pairs(second, b))
                } else {
                    let pairs = _mm512_add_epi16(_mm512_maddubs_epi16(first, a), _mm512_maddubs_epi16(second, b));
                    self.add_pairs(*sum, pairs)
                }
            };
        }
        sums
    }

    #[inline(always)]
    fn add_scaled(self, sums: __m512i, scales: __m512, factor: f32, totals: &mut [f32]) {
        // SAFETY: `self` proves the features, and the slice is as long as the read and the write.
        unsafe {
            let terms = _mm512_mul_ps(_mm512_cvtepi32_ps(sums), _mm512_mul_ps(scales, _mm512_set1_ps(factor)));
            let totals = totals[..16].as_mut_ptr();
            _mm512_storeu_ps(totals, _mm512_add_ps(_mm512_loadu_ps(totals), terms));
        }
    }

    #[inline(always)]
    fn rotate_lanes(self, v: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            let v = _mm512_fmadd_ps(v, self.0.load(&const { signs::<16>(1) }), _mm512_permute_ps::<0b10_11_00_01>(v));
            let v = _mm512_fmadd_ps(v, self.0.load(&const { signs::<16>(2) }), _mm512_permute_ps::<0b01_00_11_10>(v));
            let v =
                _mm512_fmadd_ps(v, self.0.load(&const { signs::<16>(4) }), _mm512_shuffle_f32x4::<0b10_11_00_01>(v, v));
            _mm512_fmadd_ps(v, self.0.load(&const { signs::<16>(8) }), _mm512_shuffle_f32x4::<0b01_00_11_10>(v, v))
        }
    }
}

impl<const VNNI: bool> Avx512Integers<VNNI> {
    /// The sums of pairs of products, with 128 taken from each weight.
    #[inline(always)]
    fn signed_pairs(self, weights: __m512i, x: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe {
            let weights = _mm512_xor_si512(weights, _mm512_set1_epi8(i8::MIN));
            let x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), x);
            _mm512_maddubs_epi16(_mm512_abs_epi8(weights), x)
        }
    }

    /// In assembly that is not marked pure. Else the compiler reorders the exact sums, and runs out of registers.
    #[inline(always)]
    fn add_pairs(self, sums: __m512i, pairs: __m512i) -> __m512i {
        #[target_feature(enable = "avx512f,avx512bw")]
        #[inline]
        fn enabled(mut sums: __m512i, pairs: __m512i) -> __m512i {
            let dots = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
            // SAFETY: the instruction is enabled, and touches only the registers named.
            unsafe {
                asm!("vpaddd {0}, {0}, {1}", inout(zmm_reg) sums, in(zmm_reg) dots, options(nomem, nostack, preserves_flags));
            }
            sums
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(sums, pairs) }
    }
}
