//! Dot products of bytes in NEON, with the dot product instructions and without. Both take signed weights.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{Integers, Neon, STEP};

#[derive(Debug, Clone, Copy)]
pub struct NeonIntegers<const DOTPROD: bool>(Neon);

impl<const DOTPROD: bool> NeonIntegers<DOTPROD> {
    pub(crate) fn detect(simd: Neon) -> Option<Self> {
        (!DOTPROD || is_aarch64_feature_detected!("dotprod")).then_some(Self(simd))
    }
}

impl<const DOTPROD: bool> Integers for NeonIntegers<DOTPROD> {
    type Simd = Neon;
    type Bytes = [uint8x16_t; 2];
    type Sums = [int32x4_t; 2];
    const TILE_ROWS: usize = 4;
    const CENTERS_WIDE: bool = true;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the feature.
        if DOTPROD { unsafe { enabled(work) } } else { super::Simd::enter(self.0, work) }
    }

    #[inline(always)]
    fn load(self, from: &[u8]) -> Self::Bytes {
        // SAFETY: `self` proves the feature, and each slice is as long as its read.
        unsafe { [vld1q_u8(from[..16].as_ptr()), vld1q_u8(from[16..32].as_ptr())] }
    }

    #[inline(always)]
    fn table(self, entries: [u8; 16]) -> Self::Bytes {
        // SAFETY: `self` proves the feature, and the array is as long as the read.
        unsafe { [vld1q_u8(entries.as_ptr()); 2] }
    }

    #[inline(always)]
    fn look_up(self, [table, _]: Self::Bytes, codes: Self::Bytes) -> [Self::Bytes; 2] {
        // SAFETY: `self` proves the feature.
        unsafe {
            let low = |codes| vqtbl1q_u8(table, vandq_u8(codes, vdupq_n_u8(15)));
            let high = |codes| vqtbl1q_u8(table, vshrq_n_u8::<4>(codes));
            [[low(codes[0]), low(codes[1])], [high(codes[0]), high(codes[1])]]
        }
    }

    #[inline(always)]
    fn splat(self, sum: i32) -> Self::Sums {
        // SAFETY: `self` proves the feature.
        unsafe { [vdupq_n_s32(sum); 2] }
    }

    #[inline(always)]
    fn add_dots<const WIDE: bool>(
        self,
        mut sums: [Self::Sums; 2],
        weights: &[[Self::Bytes; 2]; 2],
        x: &[i8; STEP],
    ) -> [Self::Sums; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            let (x, center) =
                (vreinterpretq_s8_s64(vdupq_n_s64(bytemuck::cast(*x))), vdupq_n_u8(if WIDE { 128 } else { 0 }));
            for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                let quad = |quad: usize| vreinterpretq_s8_u8(veorq_u8(weights[quad].as_flattened()[index], center));
                let quads = [quad(0), quad(1)];
                *sum = if DOTPROD { dots(*sum, quads, x) } else { vaddq_s32(*sum, widened_dots(quads, x)) };
            }
        }
        sums
    }

    #[inline(always)]
    fn add_scaled(self, sums: Self::Sums, scales: [float32x4_t; 2], factor: f32, totals: &mut [f32]) {
        for (half, totals) in totals[..8].chunks_exact_mut(4).enumerate() {
            // SAFETY: `self` proves the feature, and the slice is as long as the read and the write.
            unsafe {
                let terms = vmulq_f32(vcvtq_f32_s32(sums[half]), vmulq_n_f32(scales[half], factor));
                vst1q_f32(totals.as_mut_ptr(), vaddq_f32(vld1q_f32(totals.as_ptr()), terms));
            }
        }
    }

    #[inline(always)]
    fn rotate_lanes(self, [mut low, mut high]: [float32x4_t; 2]) -> [float32x4_t; 2] {
        for _ in 0..3 {
            // SAFETY: `self` proves the feature.
            unsafe {
                let (even, odd) = (vuzp1q_f32(low, high), vuzp2q_f32(low, high));
                (low, high) = (vaddq_f32(even, odd), vsubq_f32(even, odd));
            }
        }
        [low, high]
    }
}

/// The intrinsics for this need a newer Rust than we ask for.
#[target_feature(enable = "dotprod")]
#[inline]
fn dots(mut sums: int32x4_t, [a, b]: [int8x16_t; 2], x: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only the registers named.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {x:v}.4b[0]",
            "sdot {sums:v}.4s, {b:v}.16b, {x:v}.4b[1]",
            sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b, x = in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Two products fit in 16 bits, since no activation is -128.
#[target_feature(enable = "neon")]
#[inline]
fn widened_dots([first, second]: [int8x16_t; 2], x: int8x16_t) -> int32x4_t {
    let x = vreinterpretq_s32_s8(x);
    let (a, b) = (vreinterpretq_s8_s32(vdupq_laneq_s32::<0>(x)), vreinterpretq_s8_s32(vdupq_laneq_s32::<1>(x)));
    let low = vmlal_s8(vmull_s8(vget_low_s8(first), vget_low_s8(a)), vget_low_s8(second), vget_low_s8(b));
    let high = vmlal_high_s8(vmull_high_s8(first, a), second, b);
    vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))
}
