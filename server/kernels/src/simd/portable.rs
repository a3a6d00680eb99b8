//! Vectors as plain arrays, for the compiler to make the best of.

use std::array::from_fn;

use half::{bf16, f16};

use super::Simd;

#[derive(Debug, Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = [f32; 8];
    const LANES: usize = 8;
    const TILE_ROWS: usize = 4;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 8] {
        [value; 8]
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 8], b: [f32; 8], sum: [f32; 8]) -> [f32; 8] {
        from_fn(|lane| self.fma(a[lane], b[lane], sum[lane]))
    }

    #[inline(always)]
    fn fma(self, a: f32, b: f32, sum: f32) -> f32 {
        // Without the instruction, a fused multiply-add is a slow library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) { a.mul_add(b, sum) } else { a * b + sum }
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> [f32; 8] {
        from_fn(|lane| from[lane])
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> [f32; 8] {
        from_fn(|lane| from[lane].to_f32())
    }

    #[inline(always)]
    fn load_bf16_pairs(self, from: &[bf16]) -> [[f32; 8]; 2] {
        from_fn(|odd| from_fn(|lane| f32::from_bits(u32::from(from[2 * lane + odd].to_bits()) << 16)))
    }

    #[inline(always)]
    fn store(self, vector: [f32; 8], to: &mut [f32]) {
        to[..8].copy_from_slice(&vector);
    }
}
