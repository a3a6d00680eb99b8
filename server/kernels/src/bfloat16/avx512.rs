//! AVX-512 BF16, whose instruction adds two steps to each of 16 sums.
//!
//! Every tile decodes the weights for itself, in the vector units that the dot products leave idle. On a Zen 4 that is
//! faster than decoding them once into memory, for any number of rows.

use std::{
    arch::{asm, x86_64::*},
    mem::transmute,
};

use half::bf16;

use super::{
    Ahead, BLOCK, Dots, Tile, Weights, enter,
    panels::PARTS,
    words::{Table, Words},
};
use crate::{
    simd::{Avx512, Simd},
    tile::Sums,
};

/// Holding one proves that the processor has the instructions.
#[derive(Debug, Clone, Copy)]
pub struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub(super) fn detect(simd: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self(simd))
    }

    /// This has no target features, which keeps each loop in a function of its own, with all the registers to itself.
    #[inline(never)]
    fn multiply_tile(self, tile: Tile, weights: Weights, ahead: Ahead) {
        macro_rules! for_heights {
            ($($rows:literal)*, one of many: $($tall:literal)*) => {
                match tile.rows {
                    $($tall if ahead.is_one_line() => enter!(self, self.multiply_rows::<$tall, true>(tile, weights, ahead)),)*
                    $($rows => enter!(self, self.multiply_rows::<$rows, false>(tile, weights, ahead)),)*
                    rows => unreachable!("a tile of {rows} rows"),
                }
            };
        }
        for_heights!(1 2 3 4 5 6 7 8 9 10 11 12, one of many: 8 9 10 11 12);
    }

    /// One of many tiles has few weights to fetch, but finds its inputs in the second-level cache.
    #[inline(always)]
    fn multiply_rows<const ROWS: usize, const IS_ONE_OF_MANY: bool>(self, tile: Tile, weights: Weights, ahead: Ahead) {
        let simd = self.0;
        let inputs = &tile.inputs.as_chunks::<ROWS>().0[..weights.blocks()];
        let mut sums =
            if tile.is_first { Sums::<_, ROWS>::zero(simd) } else { Sums::load(simd, tile.sums, Avx512::PANEL) };
        weights.for_each_group::<_, _, ROWS, IS_ONE_OF_MANY>(
            simd,
            ahead,
            inputs,
            #[inline(always)]
            |lines, part, half, words| {
                if IS_ONE_OF_MANY && half * PARTS < ROWS {
                    let next = lines.as_ptr().wrapping_add(2 * ROWS + half * PARTS + part);
                    // SAFETY: a prefetch never faults.
                    unsafe { _mm_prefetch::<_MM_HINT_T0>(next.cast()) };
                }
                for (sums, line) in sums.0.iter_mut().zip(lines) {
                    // Two inputs are as wide as a float32.
                    let pair = simd.splat(line.0[2 * part + half]);
                    // SAFETY: `self` proves the features.
                    *sums = unsafe { [add_dots(sums[0], words[0], pair), add_dots(sums[1], words[1], pair)] };
                }
            },
        );
        sums.store(simd, tile.sums, Avx512::PANEL);
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
#[inline]
fn add_dots(sums: __m512, weights: __m512i, inputs: __m512) -> __m512 {
    // SAFETY: any bits are a valid vector, and the assembly has no instruction.
    unsafe {
        let (weights, inputs) = (transmute::<__m512i, __m512bh>(weights), transmute::<__m512, __m512bh>(inputs));
        let mut sums = _mm512_dpbf16_ps(sums, weights, inputs);
        // Without this, the compiler puts the product off until after the next branch, and spills its operands.
        asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags));
        sums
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
    fn decode(self, table: &Table, low: &[u8], codes: &[u8], is_upper: bool) -> [__m512i; 2] {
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

impl Dots for Avx512Bf16 {
    type Simd = Avx512;
    const TILE_ROWS: usize = 12;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    /// Each column's weights for two steps lie side by side.
    #[inline(always)]
    fn place(step: usize, column: usize) -> usize {
        step / 2 * 2 * Avx512::PANEL + 2 * column + step % 2
    }

    #[inline(always)]
    fn narrow(self, inputs: &[f32; BLOCK]) -> [bf16; BLOCK] {
        let (low, high) = (self.0.load(inputs), self.0.load(&inputs[Avx512::LANES..]));
        // SAFETY: `self` proves the feature, and any bits are valid bfloat16.
        unsafe { transmute::<__m512bh, [bf16; BLOCK]>(_mm512_cvtne2ps_pbh(high, low)) }
    }

    #[inline(always)]
    fn multiply(self, tile: Tile, weights: Weights, ahead: Ahead) {
        self.multiply_tile(tile, weights, ahead);
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }
}
