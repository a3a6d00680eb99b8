//! NEON, which every 64-bit Arm processor has. A vector is two registers, so that a panel's row is a cache line.

use std::arch::{aarch64::*, asm};

use half::{bf16, f16};

use super::Simd;

#[derive(Debug, Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    type Vector = [float32x4_t; 2];
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: `self` proves the feature.
        unsafe { [vdupq_n_f32(value); 2] }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves the feature.
        unsafe { [vfmaq_f32(sum[0], a[0], b[0]), vfmaq_f32(sum[1], a[1], b[1])] }
    }

    #[inline(always)]
    fn fma(self, a: f32, b: f32, sum: f32) -> f32 {
        a.mul_add(b, sum)
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Vector {
        // SAFETY: `self` proves the feature, and each slice is as long as its read.
        unsafe { [vld1q_f32(from[..4].as_ptr()), vld1q_f32(from[4..8].as_ptr())] }
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> Self::Vector {
        let (low, high);
        // SAFETY: `self` proves the feature, the slice is as long as the read, and the assembly touches only the
        // registers named. The intrinsics for it need a newer Rust than we ask for.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) vld1q_u16(from[..8].as_ptr().cast()), low = out(vreg) low, high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline(always)]
    fn load_bf16_pairs(self, from: &[bf16]) -> [Self::Vector; 2] {
        // SAFETY: `self` proves the feature, and each slice is as long as its read.
        unsafe {
            let load = |from: &[bf16]| vreinterpretq_u32_u16(vld1q_u16(from[..8].as_ptr().cast()));
            let even = |pairs| vreinterpretq_f32_u32(vshlq_n_u32::<16>(pairs));
            let odd = |pairs| vreinterpretq_f32_u32(vandq_u32(pairs, vdupq_n_u32(0xffff_0000)));
            let (low, high) = (load(from), load(&from[8..]));
            [[even(low), even(high)], [odd(low), odd(high)]]
        }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector, to: &mut [f32]) {
        // SAFETY: `self` proves the feature, and each slice is as long as its write.
        unsafe {
            vst1q_f32(to[..4].as_mut_ptr(), vector[0]);
            vst1q_f32(to[4..8].as_mut_ptr(), vector[1]);
        }
    }
}
