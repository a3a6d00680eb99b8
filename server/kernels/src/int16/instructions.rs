//! The instructions that the products are written in, and the choice among them.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::panels::FACTORS;
use crate::{
    Isa,
    simd::{
        Avx2, Avx512, Simd,
        vectors::{Dot, Pairs, Vectors, Vnni},
    },
};

/// Dot products of 16-bit integers that this processor has. All give the same bits.
#[derive(Debug, Clone, Copy)]
pub enum Int16Dots {
    Winograd(WithVnni<true>),
    Vnni(WithVnni<false>),
    Avx2(Avx2),
}

impl Int16Dots {
    /// Those that work beside `isa`, the fastest first.
    pub fn available(isa: Isa) -> Vec<Self> {
        match isa {
            Isa::Avx512(simd) => {
                let Some(vnni) = simd.fused() else { return Vec::new() };
                let (winograd, plain) = (Self::Winograd(WithVnni(simd, vnni)), Self::Vnni(WithVnni(simd, vnni)));
                // AMD's cores add on four ports and multiply on two. Intel's do both on the same two.
                if is_amd() { vec![winograd, plain] } else { vec![plain, winograd] }
            }
            Isa::Avx2(simd) => vec![Self::Avx2(simd)],
            Isa::Portable(_) => Vec::new(),
        }
    }

    pub fn tile_rows(self) -> usize {
        fn of<W: Words>(_: W) -> usize {
            W::TILE_ROWS
        }
        dispatch_words!(self, |words| of(words))
    }
}

/// Asked once, since a virtual machine traps the instruction.
fn is_amd() -> bool {
    static IS_AMD: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers need the block")]
        // SAFETY: every x86-64 processor has the instruction.
        let vendor = unsafe { __cpuid(0) };
        bytemuck::bytes_of(&[vendor.ebx, vendor.edx, vendor.ecx]) == b"AuthenticAMD"
    });
    *IS_AMD
}

/// Evaluates `body` with a value that implements [`Words`]. It gets no target features, since the compiler would then
/// inline the inner loops, which need all the registers to themselves.
macro_rules! dispatch_words {
    ($dots:expr, |$words:ident| $body:expr) => {
        $crate::int16::dispatch_words!(@ $dots, $words, $body, Winograd Vnni Avx2)
    };
    (@ $dots:expr, $words:ident, $body:expr, $($variant:ident)*) => {
        match $dots {
            $($crate::int16::Int16Dots::$variant($words) => $body,)*
        }
    };
}
pub(crate) use dispatch_words;

pub type Vector<W> = <<W as Words>::Simd as Simd>::Vector;

/// A lane is a pair of 16-bit integers, or a 32-bit sum that wraps around.
pub trait Words: Copy {
    type Simd: Vectors;
    /// The most rows of a tile.
    const TILE_ROWS: usize;
    /// So few rows wait on memory even if they decode as they multiply.
    const FEW_ROWS: usize;
    /// Of every three rows of a tile, so many take `add_products_of_sums`.
    const WINOGRAD_ROWS: usize;
    /// Whether a product of few tiles fetches its next span into the first-level cache, and not the second.
    const FETCHES_TO_L1: bool = false;

    fn simd(self) -> Self::Simd;
    /// The four vectors of weights in a part.
    fn decode(self, part: [Vector<Self>; 3]) -> [Vector<Self>; 4];
    fn add_product(self, sums: Vector<Self>, a: Vector<Self>, b: Vector<Self>) -> Vector<Self>;
    /// Adds `(x[0] + part[2 + half]) * (x[1] + part[half])` to each half. It is assembly, since the compiler
    /// would move the additions ahead and run out of registers.
    fn add_products_of_sums(
        self,
        sums: [Vector<Self>; 2],
        x: [Vector<Self>; 2],
        part: [Vector<Self>; 4],
    ) -> [Vector<Self>; 2];
    fn subtract(self, sums: Vector<Self>, terms: Vector<Self>) -> Vector<Self>;
    /// The powers of two with the first `LANES` of these exponent fields.
    fn scales(self, exponents: &[u8]) -> Vector<Self>;
}

/// Multiplies each byte by its factor, with the other byte of its 16 bits multiplied by zero.
macro_rules! decode {
    ($part:expr, $table:expr, $splat:ident, $and:ident, $shift:ident, $look_up:ident, $multiply:ident) => {{
        let ([first, second, codes], table) = ($part, $table);
        let (nibbles, low, high) = ($splat(0x0f0f), $splat(0x00ff), $splat(!0x00ff));
        let factors = [$look_up(table, $and(codes, nibbles)), $look_up(table, $and($shift::<4>(codes), nibbles))];
        [
            $multiply(first, $and(factors[0], low)),
            $multiply(first, $and(factors[0], high)),
            $multiply(second, $and(factors[1], low)),
            $multiply(second, $and(factors[1], high)),
        ]
    }};
}

#[derive(Debug, Clone, Copy)]
pub struct WithVnni<const WINOGRAD: bool>(Avx512, Vnni);

impl<const WINOGRAD: bool> Words for WithVnni<WINOGRAD> {
    type Simd = Avx512;
    const TILE_ROWS: usize = 12;
    const FEW_ROWS: usize = 6;
    /// With two, a Zen 5 keeps all four of its ports busy.
    const WINOGRAD_ROWS: usize = if WINOGRAD { 2 } else { 0 };
    /// It saves a Zen 5 about a twentieth at 16 rows. No other processor has been timed with it.
    const FETCHES_TO_L1: bool = WINOGRAD;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn decode(self, part: [__m512; 3]) -> [__m512; 4] {
        // SAFETY: `self` proves the features, and arrays of vectors hold any bits.
        unsafe {
            let weights = decode!(
                std::mem::transmute::<[__m512; 3], [__m512i; 3]>(part),
                _mm512_broadcast_i32x4(cast(FACTORS)),
                _mm512_set1_epi16,
                _mm512_and_si512,
                _mm512_srli_epi16,
                _mm512_shuffle_epi8,
                _mm512_maddubs_epi16
            );
            std::mem::transmute::<[__m512i; 4], [__m512; 4]>(weights)
        }
    }

    #[inline(always)]
    fn add_product(self, sums: __m512, a: __m512, b: __m512) -> __m512 {
        self.1.add(self.0, a, b, sums)
    }

    #[inline(always)]
    fn add_products_of_sums(self, sums: [__m512; 2], x: [__m512; 2], part: [__m512; 4]) -> [__m512; 2] {
        #[target_feature(enable = "avx512f")]
        #[inline]
        unsafe fn enabled(mut sums: __m512, x: [__m512; 2], weights: [__m512; 2]) -> __m512 {
            let (_first, _second): (__m512, __m512);
            // SAFETY: the caller vouches for AVX-512 BW and VNNI, and the instructions touch only the registers named.
            unsafe {
                asm!(
                    "vpaddw {first}, {x0}, {w1}",
                    "vpaddw {second}, {x1}, {w0}",
                    "vpdpwssd {sums}, {first}, {second}",
                    sums = inout(zmm_reg) sums, first = out(zmm_reg) _first, second = lateout(zmm_reg) _second,
                    x0 = in(zmm_reg) x[0], x1 = in(zmm_reg) x[1], w0 = in(zmm_reg) weights[0], w1 = in(zmm_reg) weights[1],
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` proves the features.
        unsafe { [enabled(sums[0], x, [part[0], part[2]]), enabled(sums[1], x, [part[1], part[3]])] }
    }

    #[inline(always)]
    fn subtract(self, sums: __m512, terms: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_castsi512_ps(_mm512_sub_epi32(_mm512_castps_si512(sums), _mm512_castps_si512(terms))) }
    }

    #[inline(always)]
    fn scales(self, exponents: &[u8]) -> __m512 {
        let exponents = cast(*exponents.first_chunk::<16>().expect("a panel has whole vectors"));
        // SAFETY: `self` proves the features.
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(exponents))) }
    }
}

impl Words for Avx2 {
    type Simd = Self;
    const TILE_ROWS: usize = 4;
    const FEW_ROWS: usize = 4;
    /// Both ways take as many instructions, but more ports can add than can multiply.
    const WINOGRAD_ROWS: usize = 3;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn decode(self, part: [__m256; 3]) -> [__m256; 4] {
        // SAFETY: `self` proves the features.
        cast(unsafe {
            decode!(
                cast::<_, [__m256i; 3]>(part),
                _mm256_broadcastsi128_si256(cast(FACTORS)),
                _mm256_set1_epi16,
                _mm256_and_si256,
                _mm256_srli_epi16,
                _mm256_shuffle_epi8,
                _mm256_maddubs_epi16
            )
        })
    }

    #[inline(always)]
    fn add_product(self, sums: __m256, a: __m256, b: __m256) -> __m256 {
        Pairs.add(self, a, b, sums)
    }

    #[inline(always)]
    fn add_products_of_sums(self, sums: [__m256; 2], x: [__m256; 2], part: [__m256; 4]) -> [__m256; 2] {
        #[target_feature(enable = "avx2")]
        #[inline]
        fn enabled([mut low, mut high]: [__m256; 2], x: [__m256; 2], part: [__m256; 4]) -> [__m256; 2] {
            let (_first, _second, _x0, _x1): (__m256, __m256, __m256, __m256);
            // SAFETY: the function has the feature for these instructions, which touch only the registers named.
            unsafe {
                asm!(
                    "vpaddw {first}, {x0}, {w2}",
                    "vpaddw {second}, {x1}, {w0}",
                    "vpaddw {x0}, {x0}, {w3}",
                    "vpaddw {x1}, {x1}, {w1}",
                    "vpmaddwd {first}, {first}, {second}",
                    "vpmaddwd {x0}, {x0}, {x1}",
                    "vpaddd {low}, {low}, {first}",
                    "vpaddd {high}, {high}, {x0}",
                    low = inout(ymm_reg) low, high = inout(ymm_reg) high,
                    first = out(ymm_reg) _first, second = out(ymm_reg) _second,
                    x0 = inout(ymm_reg) x[0] => _x0, x1 = inout(ymm_reg) x[1] => _x1,
                    w0 = in(ymm_reg) part[0], w1 = in(ymm_reg) part[1], w2 = in(ymm_reg) part[2], w3 = in(ymm_reg) part[3],
                    options(nomem, nostack, preserves_flags),
                );
            }
            [low, high]
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(sums, x, part) }
    }

    #[inline(always)]
    fn subtract(self, sums: __m256, terms: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm256_sub_epi32(cast(sums), cast(terms)) })
    }

    #[inline(always)]
    fn scales(self, exponents: &[u8]) -> __m256 {
        let exponents = cast(*exponents.first_chunk::<8>().expect("a panel has whole vectors"));
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(exponents))) })
    }
}
