//! NEON, with the dot product instructions and without. The lanes take two registers.

use std::arch::{aarch64::*, asm};

use bytemuck::cast;

use super::{ByteDots, FloatTable, Lanes};
use crate::simd::{Integers, NeonIntegers};

type Pair = [int32x4_t; 2];

impl<const DOTPROD: bool> Lanes for NeonIntegers<DOTPROD> {
    type Lanes = Pair;
    const BYTE_DOTS: ByteDots = ByteDots::Signed;

    #[inline(always)]
    fn load_lanes(self, from: &[u8]) -> Pair {
        cast(self.load(from))
    }

    #[inline(always)]
    fn load_signed(self, from: &[u8]) -> Pair {
        // SAFETY: `self` proves the feature, and the slice is as long as the read.
        unsafe {
            let words = vmovl_s8(vld1_s8(from[..8].as_ptr().cast()));
            [vmovl_s16(vget_low_s16(words)), vmovl_high_s16(words)]
        }
    }

    #[inline(always)]
    fn splat_lanes(self, value: i32) -> Pair {
        self.splat(value)
    }

    #[inline(always)]
    fn shift(self, [low, high]: Pair, bits: i32) -> Pair {
        // SAFETY: `self` proves the feature.
        unsafe { [vshlq_s32(low, vdupq_n_s32(bits)), vshlq_s32(high, vdupq_n_s32(bits))] }
    }

    #[inline(always)]
    fn and(self, [low, high]: Pair, mask: u32) -> Pair {
        // SAFETY: `self` proves the feature.
        unsafe { [vandq_s32(low, vdupq_n_s32(mask as i32)), vandq_s32(high, vdupq_n_s32(mask as i32))] }
    }

    #[inline(always)]
    fn xor(self, a: Pair, b: Pair) -> Pair {
        // SAFETY: `self` proves the feature.
        unsafe { [veorq_s32(a[0], b[0]), veorq_s32(a[1], b[1])] }
    }

    #[inline(always)]
    fn add(self, a: Pair, b: Pair) -> Pair {
        // SAFETY: `self` proves the feature.
        unsafe { [vaddq_s32(a[0], b[0]), vaddq_s32(a[1], b[1])] }
    }

    #[inline(always)]
    fn to_floats(self, [low, high]: Pair) -> [float32x4_t; 2] {
        // SAFETY: `self` proves the feature.
        unsafe { [vcvtq_f32_s32(low), vcvtq_f32_s32(high)] }
    }

    #[inline(always)]
    fn as_floats(self, lanes: Pair) -> [float32x4_t; 2] {
        cast(lanes)
    }

    #[inline(always)]
    fn look_up_bytes(self, table: &[u8; 16], [low, high]: Pair) -> Pair {
        // SAFETY: `self` proves the feature.
        cast(unsafe { [vqtbl1q_u8(cast(*table), cast(low)), vqtbl1q_u8(cast(*table), cast(high))] })
    }

    #[inline(always)]
    fn look_up_floats(self, table: &FloatTable, codes: Pair) -> [[float32x4_t; 2]; 4] {
        let mut entries = [self.as_floats(codes); 4];
        for (index, entries) in (0..).zip(&mut entries) {
            for (entries, codes) in entries.iter_mut().zip(self.and(self.shift(codes, -8 * index), 15)) {
                // SAFETY: `self` proves the feature, and the table is as long as the read.
                *entries = cast(unsafe {
                    // The places of an entry's four bytes.
                    let places = vmlaq_n_s32(vdupq_n_s32(0x0302_0100), codes, 0x0404_0404);
                    vqtbl4q_u8(vld1q_u8_x4(table.values.as_ptr().cast()), cast(places))
                });
            }
        }
        entries
    }

    #[inline(always)]
    fn dots<const WORDS: bool>(self, sums: Option<Pair>, weights: Pair, x: Pair) -> Pair {
        let mut sums = sums.unwrap_or(self.splat(0));
        for ((sums, weights), x) in sums.iter_mut().zip(weights).zip(x) {
            // SAFETY: `self` proves the features.
            *sums = unsafe {
                if WORDS {
                    let (weights, x): (int16x8_t, int16x8_t) = (cast(weights), cast(x));
                    let low = vmull_s16(vget_low_s16(weights), vget_low_s16(x));
                    vaddq_s32(*sums, vpaddq_s32(low, vmull_high_s16(weights, x)))
                } else if DOTPROD {
                    add_dots(*sums, weights, x)
                } else {
                    // Two products fit in 16 bits, since no activation is -128.
                    let (weights, x): (int8x16_t, int8x16_t) = (cast(weights), cast(x));
                    let low = vmull_s8(vget_low_s8(weights), vget_low_s8(x));
                    vpadalq_s16(*sums, vpaddq_s16(low, vmull_high_s8(weights, x)))
                }
            };
        }
        sums
    }
}

/// The intrinsic for this needs a newer Rust than we ask for.
#[target_feature(enable = "dotprod")]
#[inline]
fn add_dots(mut sums: int32x4_t, weights: int32x4_t, x: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only the registers named.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) weights, in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
